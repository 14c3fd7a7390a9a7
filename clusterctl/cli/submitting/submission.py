"""Turning a draft into the specs and calls of a job, and handing those to the head."""

import contextlib
import json
import os
import queue
from collections.abc import Iterable, Iterator, Sequence

from clusterctl.cli import terminal
from clusterctl.cli.planning.arguments import Binding, bind
from clusterctl.cli.reporting.lookup import Lookup
from clusterctl.cli.request import ALL_NODES, Request
from clusterctl.cli.submitting.drafts import Draft, Planned
from clusterctl.cli.submitting.stdin import frozen_stdin
from clusterctl.cli.submitting.successes import Successes, fingerprint
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.clusters import ClusterFolder
from clusterctl.limits import TASKS_PER_JOB
from clusterctl.protocol.codec import Message, pack, packer
from clusterctl.protocol.disk import private_folder
from clusterctl.protocol.ids import handle_text, task_id
from clusterctl.protocol.questions import Errand, GetStatus, Located, NewJob, Status, Survey, Surveyed
from clusterctl.protocol.work import ALIAS, COMMAND, DESCRIBE, SLOT_MARK, TARGET, Call, Environment, Error, Spec
from clusterctl.record import spool
from clusterctl.record.shelf import Shelf
from clusterctl.record.snapshots import Snapshots

_RUN, _SHARE = 1, 2  # The ids of a job's specs.
# Past this, the user is told what the wait is for.
_IMPORT_SECONDS = 10.0
_GUARD_ADVICE = 'Put what should run only as a script under `if __name__ == "__main__":`.'


class Submission:
    """Building one checks the function and every row against it."""

    def __init__(self, lookup: Lookup, draft: Draft) -> None:
        self._lookup = lookup
        self._draft = draft
        self.request = request = draft.request
        if request.name and request.name in lookup.node_names():
            raise InvalidRequest(f"--name {request.name}: a node has that name\nChoose another.")
        self.spec = self._spec()
        self._binding = self._bind() if request.target else None

    def tasks(self) -> Iterator[Planned]:
        return self._draft.tasks(self._binding, len(self.spec.ranks))

    def spool(self, successes: Successes | None = None) -> NewJob:
        """Write the calls where the head will find them. Those of `successes` are not run again."""
        token, size = spooled(self._lookup.folder, self.request, self._calls(successes))
        specs = [self.spec, Spec(_SHARE, ALIAS, self.spec.name)]
        return NewJob(token, self.request.name, self._draft.what, size, specs, successes.lenders if successes else ())

    def _calls(self, successes: Successes | None) -> Iterator[Call]:
        inputs = [int(handle) for handle in self._binding.handles] if self._binding else []
        sharing = self.request.options.pure and not self.request.gang
        firsts: dict[bytes, int] = {}
        pack = packer()
        for number, task in enumerate(self.tasks(), start=1):
            payload = pack(task.invocation)
            earlier = successes.take(task.invocation) if successes else None
            if sharing and not earlier:  # Not by value, which would take 1 for 1.0.
                first = firsts.setdefault(fingerprint(payload), number)
                earlier = task_id(0, first) if first != number else None
            if earlier:
                yield Call(_SHARE, b"%d" % earlier, (), task.label)
                continue
            if not self.spec.files and (task.invocation.outputs or task.invocation.sends):
                self.spec = self.spec._replace(files=True)
            yield Call(_RUN, payload, inputs, task.label)

    def _spec(self) -> Spec:
        request, connection = self.request, self._lookup.connection
        environment = Environment(request.folder, variables=request.variables, sends=request.sends)
        copying, current = connection.ask(Survey(request.folder), Surveyed)
        if not current and (request.stdin is not None or self._draft.uses_slots):
            raise self._lookup.folder.outdated()
        code, file = _locate(request.target, request.folder) if request.target else ("", None)
        with writing_state(self._lookup.folder):
            snapshots = Snapshots(Shelf(self._lookup.folder.files))
            if request.target:
                folders = [os.path.dirname(file)] if file and code.startswith("/") else []
                environment = environment._replace(path=list(dict.fromkeys([*folders, request.folder])))
                environment = snapshots.with_code(environment, [file] if file else [])
            if copying:
                environment = snapshots.with_data(environment)
            if request.stdin is not None:
                environment = environment._replace(code=frozen_stdin(request, snapshots))
                self.request = request._replace(stdin=environment.code)
        options = request.options
        if self._draft.uses_slots:  # A limit keeps tasks from being sent ahead, when they would have no slot.
            code = SLOT_MARK
            options = options._replace(max_parallel=options.max_parallel or TASKS_PER_JOB)
        kind, name = (TARGET, request.target) if request.target else (COMMAND, self._draft.what)
        return Spec(_RUN, kind, name, os.fsencode(code), environment, options, ranks=self._ranks())

    def _ranks(self) -> Sequence[int | str]:
        if not self.request.gang:
            return ()
        nodes = self._lookup.connection.ask(GetStatus(), Status).nodes
        if not (healthy := [node for node in nodes if node.state == "healthy"]):
            advice = f"`{self._lookup.command('status')}` shows why."
            raise ClusterUnavailable(f"{self.request.gang}: the cluster has no healthy node\n{advice}")
        for node in nodes:
            if node.state != "healthy":
                terminal.notice(f"{node.name} is {node.state}, so the gang leaves it out")
        if self.request.gang == ALL_NODES:
            return [node.name for node in healthy]
        # A rank that takes several workers leaves room for fewer.
        cpus = self.request.options.cpus
        return [w.number for node in healthy for w in node.workers[: max(1, len(node.workers) - cpus + 1) : cpus]]

    def _bind(self) -> Binding:
        request = self.request
        binding = bind(self._signature(), request.target, request.words, self._draft.inputs, self._resolve)
        for notice in binding.notices:
            terminal.notice(notice)
        return binding

    def _resolve(self, text: str) -> str:
        """`@last` or a name could mean another handle by the time of a retry, so the request keeps the id."""
        handle, typed = self._lookup.find_handle(text), f"@{text}"
        words = [
            word.removesuffix(typed) + f"@{handle_text(handle)}" if typed in (word, word.partition("=")[2]) else word
            for word in self.request.words
        ]
        self.request = self.request._replace(words=words)
        return str(handle)

    def _signature(self) -> str:
        spec, on = self.spec, self.request.options.on
        errand = Errand(Spec(0, DESCRIBE, spec.name, spec.code, spec.environment), on if isinstance(on, str) else "")
        if errand.node and errand.node not in {member.name for member in self._lookup.config.members}:
            known = ", ".join(member.name for member in self._lookup.config.members)
            raise InvalidRequest(f"--on {on}: there is no such node\nThe nodes are {known}.")
        answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._lookup.connection.request(errand, answers.put)
        try:
            answer = answers.get(timeout=_IMPORT_SECONDS)
        except queue.Empty:
            terminal.notice(f"waiting for a node to import {spec.name}")
            answer = answers.get()
        if isinstance(answer, Error):
            doing = "" if answer.kind == "invalid" else f"cannot import {spec.name}: "
            advice = _GUARD_ADVICE if answer.type == "SystemExit" else ""
            problem = "\n".join(filter(None, (doing + answer.message, answer.traceback.rstrip(), advice)))
            raise (ClusterUnavailable if answer.kind in ("unavailable", "lost") else InvalidRequest)(problem)
        assert isinstance(answer, Located)
        return str(json.loads(answer.value.data))


def spooled(folder: ClusterFolder, request: Request, calls: Iterable[Call]) -> tuple[str, int]:
    """The token that a `NewJob` names, and the number of calls."""
    token = os.urandom(12).hex()
    with writing_state(folder):
        return token, spool.write(private_folder(folder.spool) / token, pack(request), calls)


@contextlib.contextmanager
def writing_state(folder: ClusterFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise folder.unwritable(error) from None


def _locate(target: str, folder: str) -> tuple[str, str | None]:
    """How a runner is to find the function, and its file if that is on this machine."""
    home, _, function = target.rpartition(":")
    if home.endswith(".py"):
        if not os.path.isfile(file := os.path.abspath(os.path.expanduser(home))):
            raise InvalidRequest(f"{target}: there is no file {home}")
        return f"{file}:{function}", file
    stem = os.path.join(folder, *home.split("."))
    return target, next(filter(os.path.isfile, (f"{stem}.py", os.path.join(stem, "__init__.py"))), None)
