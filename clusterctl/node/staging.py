"""Staging brings what an attempt needs before it can start: large inputs, data sets, and its own files.

Most attempts need nothing, and `is_needed` finds that out on the node's loop with no coroutine. For the others,
`bring_inputs` pulls the values, brings the job's copy up to date, fetches the files, and last asks whether `--cache`
lets the task be skipped, since that must see what the task would see.
"""

import functools

from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.cache import NodeCache
from clusterctl.node.copies import FileIO
from clusterctl.node.datasets import DataSetCache
from clusterctl.node.directories import JobDirectories
from clusterctl.node.logs import AttemptLogs
from clusterctl.node.store import NodeStore
from clusterctl.protocol.answers import RequestError, host_trouble
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.node import Dropped, Stored
from clusterctl.protocol.stored import (
    RERUN,
    UNREAD,
    Attachment,
)
from clusterctl.protocol.trees import FindFiles, HearParents
from clusterctl.transport.coroutines import Coroutine, Coroutines, answer_to, run_in_thread
from clusterctl.transport.transfers import PullFailed, Transfers


class InputLost(Exception):
    """An input cannot be had. The attempt goes back to the head, which knows whether the input can be made again."""


class Staging:
    """Stages attempts for all of a node's slots."""

    def __init__(
        self,
        io: FileIO,
        store: NodeStore,
        transfers: Transfers,
        directories: JobDirectories,
        datasets: DataSetCache,
        cache: NodeCache,
        logs: AttemptLogs,
        coroutines: Coroutines,
    ) -> None:
        self._io = io
        self._store = store
        self._transfers = transfers
        self._directories = directories
        self._datasets = datasets
        self._cache = cache
        self._logs = logs
        self._coroutines = coroutines

    def is_needed(self, attempt: LocalAttempt) -> bool:
        """Find the inputs that are here already, and return whether anything has to be brought."""
        if attempt.after_parents or attempt.spec.takes_cached:
            return True
        if (workspace := attempt.directory.workspace) and attempt.environment.links - workspace.links.items():
            return True
        if attempt.generation and (copy := attempt.directory.copy) and copy.generation < attempt.generation:
            return True
        if attempt.self_contained():
            return False
        self._locate_inputs(attempt)
        spec = attempt.spec
        if attempt.lacking() or spec.watched:
            return True
        if (spec.data or spec.taken) and not self._directories.is_in_place(spec):
            return True
        return bool(spec.files and attempt.directory.workspace and self._own_files(attempt))

    def bring_inputs(self, attempt: LocalAttempt) -> Coroutine[None]:
        """Bring an attempt's large inputs and its own files here, or raise `InputLost` or `RequestError`."""
        self._locate_inputs(attempt)
        lacking = attempt.lacking()
        failures: dict[str, PullFailed | None] = {}
        for key, each in lacking.items():
            holders = [holder for holder in each.holders if holder.name != self._io.blocks.itself.name]
            self._transfers.pull(key, holders, functools.partial(self._on_pulled, key, failures))
        while len(failures) < len(lacking):
            yield
        for key, failure in failures.items():
            if failure and failure.error:
                raise RequestError(host_trouble(f"store the input {handle_text(lacking[key].handle)}", failure.error))
        if any(failures.values()):
            raise InputLost
        if attempt.after_parents:
            follow = yield from answer_to(self._io.link, HearParents(attempt.spec.id))
            attempt.generation = max(attempt.generation, follow.generation)
        try:
            if copy := attempt.directory.copy:
                yield from copy.catch_up(attempt.spec, attempt.generation)
                if links := attempt.environment.links - copy.workspace.links.items():
                    yield from run_in_thread(self._io.loop, lambda: copy.workspace.link(links))
            if attempt.spec.files:
                yield from self._bring_files(attempt)
            if attempt.spec.takes_cached and not attempt.spec.terminal:
                attempt.cached_task, reason = yield from self._cache.judge(attempt)
                if reason:
                    self._logs.attach(attempt, RERUN, [Attachment(reason)])
        except OSError as error:
            raise RequestError(host_trouble("copy the task's files", error)) from None
        self._locate_inputs(attempt)
        if attempt.lacking():
            raise InputLost

    def _bring_files(self, attempt: LocalAttempt) -> Coroutine[None]:
        files, workspace = attempt.task_files(self._io), attempt.directory.workspace
        if not self._directories.is_in_place(attempt.spec):
            attempt.data_places = yield from self._datasets.places(attempt.spec)
        if workspace:
            workspace.data_paths |= zip(attempt.data_places, (data.path for data in attempt.spec.data), strict=True)
        if attempt.spec.taken and not self._directories.is_in_place(attempt.spec):
            yield from self._directories.note_taken(attempt.directory, attempt.spec.taken)
        if workspace and (question := self._own_files(attempt)):
            attempt.checkpoint = yield from self._directories.bring(workspace, question, files.checkpoint)
        if attempt.spec.watched:
            yield from files.begin()
        if files.checkpointer:
            every, complain = attempt.spec.options.checkpoint_every, functools.partial(self._logs.remark, attempt)
            self._coroutines.start(files.checkpointer.keep_saving(every, complain))

    def _own_files(self, attempt: LocalAttempt) -> FindFiles | None:
        """Give the question for the files that this attempt needs beyond its job's copy, if there are any."""
        files, workspace = attempt.task_files(self._io), attempt.directory.workspace
        listed = workspace.listed if workspace else {}
        paths = [path for path in files.invocation.sends if path not in listed or listed[path].key == UNREAD]
        return FindFiles(paths, attempt.task) if paths or files.checkpoint or files.invocation.awaits else None

    def _locate_inputs(self, attempt: LocalAttempt) -> None:
        """Write into the attempt's message the path of each large input that is on this node."""
        inputs = []
        for each in attempt.message.inputs:
            path = self._store.find(each.value.key) if each.value.stored else None
            inputs.append(each._replace(path=str(path)) if path else each)
        attempt.message = attempt.message._replace(inputs=inputs)

    def _on_pulled(self, key: str, failures: dict[str, PullFailed | None], failure: PullFailed | None) -> None:
        failures[key] = failure
        if failure is None:
            self._io.link.send(Stored(key))
        else:
            for place in (*failure.missing, self._io.blocks.itself.name):
                self._io.link.send(Dropped([key], place, f"{place} no longer has it"))
