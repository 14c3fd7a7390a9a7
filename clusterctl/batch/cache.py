"""A submitter says which tasks are equal for `--cache`, and what they all depend on (`protocol/cache.py`).

Variables may be secret, so the record has only hashes of them, under a key that stays in the submitter's own folder.
"""

import contextlib
import glob
import hmac
import os
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence

from clusterctl.base.files import private_folder, replacing
from clusterctl.environments.distributions import Distributions
from clusterctl.environments.installations import Installation
from clusterctl.environments.programs import users_folders
from clusterctl.environments.variables import PATHS, SYSTEM_ZONE, is_of_the_machine, values_in
from clusterctl.launch.folders import home
from clusterctl.protocol.cache import KEY_CHARACTERS
from clusterctl.protocol.codec import pack
from clusterctl.protocol.stored import Fact, Interpreter
from clusterctl.sweep.plan import Planned
from clusterctl.sweep.request import Request

_FACT_BYTES = 8
# These describe a machine, but say where a task on the submitter's own is to look for files.
_PLACES = ("HOME", "PYTHONHOME")


class CacheKeys:
    """The digests of a job's tasks, and the facts that they all depend on."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._key = _own_key()
        self._repeats: Counter[bytes] = Counter()

    def with_digest(self, task: Planned) -> Planned:
        """A row that is repeated runs again, so each repeat has a digest of its own."""
        request, call = self._request, task.invocation
        digest = self._digest(
            request.folder, request.target, call.argv, call.arguments, call.outputs, task.variables, task.into
        )
        self._repeats[digest] += 1
        digest = self._digest(digest, self._repeats[digest])
        return task._replace(invocation=task.invocation._replace(digest=digest.hex()[:KEY_CHARACTERS]))

    def facts(self, python: Interpreter, variables: Sequence[str]) -> list[Fact]:
        """`variables` has all that the job is given, each as NAME=VALUE, with those that win last."""
        return [Fact(name, self._digest(value)[:_FACT_BYTES]) for name, value in self._facts(python, variables)]

    def _facts(self, python: Interpreter, variables: Sequence[str]) -> Iterator[tuple[str, object]]:
        request = self._request
        named = {*values_in(request.variables), *request.secrets, *_PLACES}
        for name, value in values_in(variables).items():
            if name in named or not (name == PATHS or is_of_the_machine(name)):
                yield "the time zone" if name == SYSTEM_ZONE else f"the variable {name}", value
        # A host's PATH lacks those of the user's folders that have nothing to send, so no task can look there in vain.
        folders = users_folders(os.environ.get("PATH", ""), request.folder)
        yield "the PATH's programs", list(filter(_has_programs, folders))
        for distribution in Distributions(Installation(python.path)).values():
            yield f"the package {distribution.name}", distribution.identity()
        yield "conda's packages", sorted(glob.glob("conda-meta/*.json", root_dir=python.prefix))
        yield "the Python", (python.prefix, python.version, request.sync)
        yield "the stdin", request.stdin
        yield "--requirements", request.requirements and request.environment
        yield "--data", [each[:2] for each in request.data]
        options = request.options
        yield "an option", (options.returns, options.ok_statuses, options.cpus, options.gpu_need.cards)

    def _digest(self, *parts: object) -> bytes:
        return hmac.digest(self._key, pack(parts), "sha256")


def _has_programs(folder: str) -> bool:
    return any(os.path.isfile(path) and os.access(path, os.X_OK) for path in glob.iglob(f"{glob.escape(folder)}/*"))


def _own_key() -> bytes:
    path = private_folder(home()) / "cache-key"
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    with replacing(partial := path.with_suffix(f".{os.getpid()}")) as file:
        file.write(secrets.token_bytes(32))
    with contextlib.suppress(FileExistsError):  # Another submitter has been quicker.
        os.link(partial, path)
    partial.unlink()
    return path.read_bytes()
