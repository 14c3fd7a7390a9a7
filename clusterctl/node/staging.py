"""An attempt at a task on this node, from bringing its inputs to reporting its end."""

import os
from collections.abc import Sequence
from pathlib import Path

from clusterctl.base.limits import UNCONFIRMED_BYTES
from clusterctl.node.store import NodeStore
from clusterctl.node.workspaces import JobDirectories, JobDirectory
from clusterctl.protocol.codec import Message, unpack
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.model import Error, File, Invocation, RequestError, Spec
from clusterctl.protocol.node import (
    Assign,
    Attempt,
    Deliver,
    Done,
    Dropped,
    HeldAttempt,
    Input,
    Peer,
    Printed,
    Returned,
    Stored,
)
from clusterctl.protocol.runner import Collect
from clusterctl.transport.coroutines import Coroutine, called_back
from clusterctl.transport.link import Uplink
from clusterctl.transport.transfers import PullFailed, Transfers


class LocalAttempt:
    supplied = False  # Its inputs and files are here.
    supplying = False
    stopping: Error | None = None
    grace_ends = 0.0
    verdict: Error | None = None  # Why it has been interrupted...
    kill_at = 0.0  # ...and when its runner is killed if that has not ended it.
    leftover: int | None = None  # The memory in its runner that is not its own, once it has started with a limit.
    parts = 0  # Of its output.
    reserved: Sequence[str] = ()
    borrowed: Sequence[File] = ()
    outputs: Sequence[Collect] = ()

    def __init__(self, run: Attempt, assign: Assign, spec: Spec, site: JobDirectory) -> None:
        self.run = run
        self.assign = assign
        self.spec = spec
        self.site = site

    def holding(self) -> HeldAttempt:
        run = self.run
        return HeldAttempt(run.id, run.task, run.attempt, self.assign.worker, self.assign.gpus, run.after)

    def self_contained(self) -> bool:
        """Whether all that it needs has come with it."""
        inputs = self.run.inputs
        return not self.spec.files and not (inputs and any(each.value.key for each in inputs))


class Staging:
    """What has to travel before and after an attempt runs."""

    def __init__(
        self, peer: Peer, uplink: Uplink, store: NodeStore, transfers: Transfers, sites: JobDirectories
    ) -> None:
        self.peer = peer
        self._unsent_bytes = 0  # Printed while there was no connection.
        self._uplink = uplink
        self._store = store
        self._transfers = transfers
        self._sites = sites
        self._delivering: dict[int, LocalAttempt] = {}
        self._reported: list[LocalAttempt] = []

    # Before.

    def needs_supplies(self, attempt: LocalAttempt) -> bool:
        """Finds the inputs that are here already."""
        if attempt.self_contained():
            return False
        attempt.run = attempt.run._replace(inputs=list(map(self._located, attempt.run.inputs)))
        lacking = any(each.value.stored and not each.path for each in attempt.run.inputs)
        return lacking or (attempt.spec.files and attempt.site.workspace is not None)

    def supply(self, attempt: LocalAttempt) -> Coroutine[bool | Error]:
        """False: an input could not be had, and the head must think again."""
        verdict: bool | Error = True
        lacking = {each.value.key: each for each in attempt.run.inputs if each.value.stored and not each.path}
        outcomes: dict[str, PullFailed | None] = {}
        for key, each in lacking.items():
            holders = [holder for holder in each.holders if holder.name != self.peer.name]
            self._transfers.pull(key, holders, lambda failure, key=key: self._on_pulled(key, failure, outcomes))  # type: ignore[misc]
        while len(outcomes) < len(lacking):
            yield
        for key, failure in outcomes.items():
            if failure and failure.error:
                message = f"cannot store the input {handle_text(lacking[key].handle)}: {failure.error}"
                verdict = Error("unavailable", "ClusterUnavailable", message, "node")
            elif failure and verdict is True:
                verdict = False
        try:
            if verdict is True and attempt.spec.files:
                sends = unpack(attempt.run.payload, Invocation).sends
                attempt.borrowed = yield from self._sites.borrow(attempt.site, sends)
        except RequestError as refusal:
            verdict = refusal.error
        except OSError as error:
            verdict = Error("unavailable", "ClusterUnavailable", f"cannot copy the task's files: {error}", "node")
        self.needs_supplies(attempt)
        return all(each.path for each in attempt.run.inputs if each.value.stored) if verdict is True else verdict

    def _located(self, input: Input) -> Input:
        path = self._store.find(input.value.key) if input.value.stored else None
        return input._replace(path=str(path)) if path else input

    def _on_pulled(self, key: str, failure: PullFailed | None, outcomes: dict[str, PullFailed | None]) -> None:
        outcomes[key] = failure
        if failure is None:
            self._uplink.send(Stored(key))
        for place in [*failure.missing, self.peer.name] if failure else ():
            self._uplink.send(Dropped([key], place, f"{place} no longer has it"))

    # During and after.

    def printed(self, attempt: LocalAttempt, stream: int, data: bytes) -> None:
        attempt.parts += 1
        self._uplink.keep(Printed(attempt.run.task, attempt.run.id, attempt.parts, stream, data))
        if not self._uplink.connected:
            self._unsent_bytes += len(data)

    def has_room(self) -> bool:
        """For more output."""
        if self._uplink.connected:
            self._unsent_bytes = 0
        return self._uplink.unconfirmed_bytes + self._unsent_bytes < UNCONFIRMED_BYTES

    def disown(self, keys: list[str], why: str = "") -> None:
        """Say that resident values are gone. Until the head knows, it keeps sending the tasks that take them."""
        self._uplink.send(Dropped(keys, self.peer.name, why or f"its runner on {self.peer.name} ended"))

    def give_back(self, attempt: LocalAttempt) -> None:
        self.release(attempt)
        self._uplink.send(Returned(attempt.run.id, attempt.run.task))

    def report(self, attempt: LocalAttempt, done: Done) -> None:
        if done.error:
            for key in attempt.reserved:
                self._store.discard(key)
        if attempt.borrowed:
            self.release(attempt)
        self._reported.append(attempt)
        self._uplink.keep(done)

    def deliver(self, attempt: LocalAttempt, done: Done) -> Coroutine[None]:
        """Have the head fetch the output files, and only then report."""
        self._delivering[attempt.run.id] = attempt  # At once: a greeting that left it out would have it run again.
        return self._deliver(attempt, done)

    def _deliver(self, attempt: LocalAttempt, done: Done) -> Coroutine[None]:
        run, files = attempt.run, []
        try:
            for n, (path, destination) in enumerate(attempt.outputs):
                stat, key = os.stat(path), "" if os.path.isdir(path) else f"o-{run.id}-{n}"
                files.append(File(destination, key, stat.st_size, bool(stat.st_mode & 0o100)))
                self._store.exports[key] = Path(path)
            answer: Message = yield from called_back(
                lambda then: self._uplink.ask(Deliver(run.id, run.task, files, self.peer), then)
            )
        except OSError as error:
            answer = Error("invalid", "OutputMismatch", f"cannot read the output {error.filename}: {error.strerror}")
        for file in files:
            self._store.exports.pop(file.key, None)
        del self._delivering[run.id]
        done = done._replace(staged=[*done.staged, *(file.path for file in files)])
        self.report(attempt, done._replace(values=(), error=answer) if isinstance(answer, Error) else done)

    def unconfirmed(self) -> list[LocalAttempt]:
        """Attempts that have ended, as far as the head's record may not know."""
        kept = {message.run for message in self._uplink.kept() if type(message) is Done}
        self._reported = [attempt for attempt in self._reported if attempt.run.id in kept]
        return [*self._reported, *self._delivering.values()]

    def release(self, attempt: LocalAttempt) -> None:
        if attempt.borrowed:
            self._sites.give_back(attempt.site, attempt.borrowed)
            attempt.borrowed = ()
