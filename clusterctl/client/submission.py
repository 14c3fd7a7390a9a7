"""Turning a draft into the specs and calls of a job, and handing those to the head.

Which of an earlier job's successes a retry keeps.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import queue
from collections.abc import Iterable, Iterator, Sequence

from clusterctl.base.files import private_folder
from clusterctl.base.limits import TASKS_PER_JOB
from clusterctl.cli.stdin import frozen_stdin
from clusterctl.cli.views import terminal
from clusterctl.cli.views.values import handle_state
from clusterctl.client.api import Client
from clusterctl.core.rows import JobRow
from clusterctl.data.blobs import BlobDirectory
from clusterctl.data.snapshots import Snapshots
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import CheckSharedFolder, GetStatus, Located, NewJob, RunAtOnce, SharedFolder, Status
from clusterctl.protocol.codec import Message, pack, packer
from clusterctl.protocol.ids import handle_text, job_of, task_id
from clusterctl.protocol.model import (
    ALIAS,
    COMMAND,
    DESCRIBE,
    SLOT_MARK,
    TARGET,
    Call,
    Environment,
    Error,
    Invocation,
    Spec,
)
from clusterctl.record import spool
from clusterctl.sweep.arguments import Binding, bind
from clusterctl.sweep.plan import JobPlan, Planned
from clusterctl.sweep.request import ALL_NODES, Request

_RUN, _SHARE = 1, 2  # The ids of a job's specs.
# Past this, the user is told what the wait is for.
_IMPORT_SECONDS = 10.0
_GUARD_ADVICE = 'Put what should run only as a script under `if __name__ == "__main__":`.'


class Submission:
    """Building one checks the function and every row against it."""

    def __init__(self, lookup: Client, draft: JobPlan) -> None:
        self._lookup = lookup
        self._draft = draft
        self.request = request = draft.request
        if request.name and request.name in lookup.node_names():
            raise InvalidRequest(f"--name {request.name}: a node has that name\nChoose another.")
        self.spec = self._spec()
        self._binding = self._bind() if request.target else None

    def tasks(self) -> Iterator[Planned]:
        return self._draft.tasks(self._binding, len(self.spec.ranks))

    def spool(self, successes: ReusableResults | None = None) -> NewJob:
        """Write the calls where the head will find them. Those of `successes` are not run again."""
        token, size = spooled(self._lookup.folder, self.request, self._calls(successes))
        specs = [self.spec, Spec(_SHARE, ALIAS, self.spec.name)]
        return NewJob(token, self.request.name, self._draft.what, size, specs, successes.lenders if successes else ())

    def _calls(self, successes: ReusableResults | None) -> Iterator[Call]:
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
        copying, current = connection.ask(CheckSharedFolder(request.folder), SharedFolder)
        if not current and (request.stdin is not None or self._draft.uses_slots):
            raise self._lookup.folder.outdated()
        code, file = _locate(request.target, request.folder) if request.target else ("", None)
        with writing_state(self._lookup.folder):
            snapshots = Snapshots(BlobDirectory(self._lookup.folder.files))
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
        errand = RunAtOnce(Spec(0, DESCRIBE, spec.name, spec.code, spec.environment), on if isinstance(on, str) else "")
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


def fingerprint(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


class ReusableResults:
    """Those whose value and files are still there. Each stands in for one task, as a repeated row runs again."""

    def __init__(self, lookup: Client, job: JobRow) -> None:
        self.kept = 0
        self._lookup = lookup
        self._lenders: set[int] = set()
        self._ids: dict[bytes, list[int]] = {}
        live = {id: task for lender in (job.id, *job.borrows) for id, task in (lookup.live(lender) or {}).items()}
        for task in lookup.tasks(job, live=live):
            if handle_state(lookup, task)[0] == "ready" and _files_remain(invocation := task.invocation):
                self._ids.setdefault(_by_value(invocation), []).append(task.id)
        for ids in self._ids.values():
            ids.reverse()

    @property
    def lenders(self) -> list[int]:
        """The jobs whose results were taken."""
        return sorted(self._lenders)

    def take(self, invocation: Invocation) -> int | None:
        if not (ids := self._ids.get(_by_value(invocation))):
            return None
        self.kept += 1
        self._lenders.add(job_of(ids[-1]))
        return ids.pop()

    def tell(self, size: int, spec: Spec, request: Request) -> None:
        """What was kept, and whether it came from other code than today's."""
        kept = f"keeping {terminal.counted(self.kept, 'result')}" if self.kept else "there is no result to keep"
        terminal.notice(f"{kept}; {terminal.counted(size - self.kept, 'task')} to run")
        lookup = self._lookup
        stale = [
            str(id)
            for id in self.lenders
            if next(iter(lookup.record.specs(id).values())).environment.code != spec.environment.code
            or list(lookup.request(lookup.job(id)).stamps) != list(request.stamps)
        ]
        if stale:
            mixture = "mix code versions" if self.kept < size else "are all from an earlier code version"
            terminal.notice(
                f"the code has changed since job {', '.join(stale)}, so the results {mixture}\n"
                "To run every task with today's code, add --all."
            )


def _by_value(invocation: Invocation) -> bytes:
    """A new row of 0.5 makes floats of a whole column of integers, and columns may change places."""
    arguments = json.loads(invocation.arguments or "[]", parse_float=_number)
    return fingerprint(pack((invocation.argv, json.dumps(arguments, sort_keys=True), invocation.outputs)))


def _number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _files_remain(invocation: Invocation) -> bool:
    return all(
        any(glob.iglob(out.pattern, recursive=True)) if out.glob else os.path.exists(out.pattern)
        for out in invocation.outputs
    )
