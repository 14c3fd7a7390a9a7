"""Staging moves what an attempt needs before it runs, and tells the head what it printed and how it ended."""

import functools
from collections.abc import Sequence

from clusterctl.base.limits import UNCONFIRMED_BYTES
from clusterctl.node.store import NodeStore
from clusterctl.node.workspaces import JobDirectories, JobDirectory, cannot
from clusterctl.protocol.codec import Message, unpack
from clusterctl.protocol.ids import handle_text, output_key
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
from clusterctl.transport.link import Link
from clusterctl.transport.transfers import PullFailed, Transfers

# An attempt that lacks inputs or files is STAGING while they are brought. One that lacks none stays UNSTAGED.
UNSTAGED, STAGING, STAGED = range(3)


class InputLost(Exception):
    """An input cannot be had. The attempt goes back to the head, which knows whether the input can be made again."""


class LocalAttempt:
    """This is an attempt on its node. Fields that few attempts change have their defaults on the class, for speed."""

    stage = UNSTAGED
    aborted: Error | None = None  # The head has given this reason to stop it, by `grace_ends` at the latest.
    grace_ends = 0.0
    interruption: Error | None = None  # Its call was interrupted for this reason. At `kill_at` its runner is killed.
    kill_at = 0.0
    leftover: int | None = None  # Once it has started with a memory limit, this much in its runner is not its own.
    printed_parts = 0
    reserved: Sequence[str] = ()  # These are the keys of the values that it has begun to store.
    borrowed: Sequence[File] = ()
    outputs: Sequence[Collect] = ()

    def __init__(self, message: Attempt, assign: Assign, spec: Spec, directory: JobDirectory) -> None:
        self.id = message.id
        self.task = message.task
        self.message = message
        self.assign = assign
        self.spec = spec
        self.directory = directory

    def as_held(self) -> HeldAttempt:
        """Describe it for a greeting."""
        message, assign = self.message, self.assign
        return HeldAttempt(self.id, self.task, message.attempt, assign.worker, assign.gpus, message.after)

    def self_contained(self) -> bool:
        """Return whether all that it needs has come with it."""
        inputs = self.message.inputs
        return not self.spec.files and not (inputs and any(each.value.key for each in inputs))

    def lacking(self) -> dict[str, Input]:
        """Return, by key, the large inputs that have not been found on this node."""
        return {each.value.key: each for each in self.message.inputs if each.value.stored and not each.path}


class Staging:
    """This class does the staging for all of a node's slots. `peer` is the node itself."""

    def __init__(
        self, peer: Peer, link: Link, store: NodeStore, transfers: Transfers, directories: JobDirectories
    ) -> None:
        self._peer = peer
        self._link = link
        self._store = store
        self._transfers = transfers
        self._directories = directories
        self._unsent_bytes = 0  # This much was printed while there was no connection.
        self._delivering: dict[int, LocalAttempt] = {}
        self._reported: list[LocalAttempt] = []

    # Before an attempt runs.

    def is_needed(self, attempt: LocalAttempt) -> bool:
        """Find the inputs that are here already, and return whether anything has to be brought."""
        if attempt.self_contained():
            return False
        self._locate_inputs(attempt)
        return bool(attempt.lacking()) or (attempt.spec.files and attempt.directory.workspace is not None)

    def bring_inputs(self, attempt: LocalAttempt) -> Coroutine[None]:
        """Bring an attempt's large inputs and its own files here, or raise `InputLost` or `RequestError`."""
        lacking = attempt.lacking()
        failures: dict[str, PullFailed | None] = {}
        for key, each in lacking.items():
            holders = [holder for holder in each.holders if holder.name != self._peer.name]
            self._transfers.pull(key, holders, functools.partial(self._on_pulled, key, failures))
        while len(failures) < len(lacking):
            yield
        for key, failure in failures.items():
            if failure and failure.error:
                raise RequestError(cannot(f"store the input {handle_text(lacking[key].handle)}", failure.error))
        if any(failures.values()):
            raise InputLost
        if attempt.spec.files:
            paths = unpack(attempt.message.payload, Invocation).sends
            try:
                attempt.borrowed = yield from self._directories.borrow(attempt.directory, paths)
            except OSError as error:
                raise RequestError(cannot("copy the task's files", error)) from None
        self._locate_inputs(attempt)
        if attempt.lacking():
            raise InputLost

    def _locate_inputs(self, attempt: LocalAttempt) -> None:
        inputs = []
        for each in attempt.message.inputs:
            path = self._store.find(each.value.key) if each.value.stored else None
            inputs.append(each._replace(path=str(path)) if path else each)
        attempt.message = attempt.message._replace(inputs=inputs)

    def _on_pulled(self, key: str, failures: dict[str, PullFailed | None], failure: PullFailed | None) -> None:
        failures[key] = failure
        if failure is None:
            self._link.send(Stored(key))
        else:
            for place in (*failure.missing, self._peer.name):
                self._link.send(Dropped([key], place, f"{place} no longer has it"))

    # While it runs.

    def printed(self, attempt: LocalAttempt, stream: int, data: bytes) -> None:
        """Add to an attempt's log on the head."""
        attempt.printed_parts += 1
        self._link.keep(Printed(attempt.task, attempt.id, attempt.printed_parts, stream, data))
        if not self._link.connected:
            self._unsent_bytes += len(data)

    def has_room(self) -> bool:
        """Return whether the node can hold more output until the head has recorded it."""
        if self._link.connected:
            self._unsent_bytes = 0
        return self._link.unconfirmed_bytes + self._unsent_bytes < UNCONFIRMED_BYTES

    def disown(self, keys: list[str], why: str = "") -> None:
        """Say that resident values are gone. Until the head knows, it keeps sending the tasks that take them."""
        self._link.send(Dropped(keys, self._peer.name, why or f"its runner on {self._peer.name} ended"))

    # When it ends.

    def give_back(self, attempt: LocalAttempt) -> None:
        """Tell the head that an attempt never started and never will."""
        self.release(attempt)
        self._link.send(Returned(attempt.id, attempt.task))

    def report(self, attempt: LocalAttempt, done: Done) -> None:
        """Tell the head how an attempt ended. One that failed leaves no value behind."""
        if done.error:
            for key in attempt.reserved:
                self._store.discard(key)
        if attempt.borrowed:
            self.release(attempt)
        self._reported.append(attempt)
        self._link.keep(done)

    def deliver(self, attempt: LocalAttempt, done: Done) -> Coroutine[None]:
        """Have the head fetch the output files, and only then report."""
        # This cannot wait for the coroutine's first step, since a greeting that left it out would have it run again.
        self._delivering[attempt.id] = attempt
        return self._deliver(attempt, done)

    def _deliver(self, attempt: LocalAttempt, done: Done) -> Coroutine[None]:
        files = []
        try:
            for index, (path, destination) in enumerate(attempt.outputs):
                files.append(self._store.export(output_key(attempt.id, index), path, destination))
            question = Deliver(attempt.id, attempt.task, files, self._peer)
            answer: Message = yield from called_back(lambda then: self._link.ask(question, then))
        except OSError as error:
            answer = Error("invalid", "OutputMismatch", f"cannot read the output {error.filename}: {error.strerror}")
        for file in files:
            self._store.exports.pop(file.key, None)
        del self._delivering[attempt.id]
        done = done._replace(staged=[*done.staged, *(file.path for file in files)])
        self.report(attempt, done._replace(values=(), error=answer) if isinstance(answer, Error) else done)

    def unconfirmed(self) -> list[LocalAttempt]:
        """Return the attempts that have ended, but whose end the head may not have recorded."""
        kept = {message.run for message in self._link.kept() if type(message) is Done}
        self._reported = [attempt for attempt in self._reported if attempt.id in kept]
        return [*self._reported, *self._delivering.values()]

    def release(self, attempt: LocalAttempt) -> None:
        """Let go of the files that were brought for this attempt alone."""
        if attempt.borrowed:
            self._directories.give_back(attempt.directory, attempt.borrowed)
            attempt.borrowed = ()
