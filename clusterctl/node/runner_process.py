"""One runner process, as its node sees it."""

import contextlib
import fcntl
import mmap
import os
import signal
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from clusterctl.base import processes
from clusterctl.base.processes import Process
from clusterctl.node.workspaces import HOME
from clusterctl.protocol.codec import Malformed, Message, Vocabulary
from clusterctl.protocol.model import Environment, Error
from clusterctl.protocol.node import Done, Returned
from clusterctl.protocol.runner import (
    ORDERS,
    REPORTS,
    STACKS,
    TICKET,
    TICKETS,
    UNREAD_STDERR,
    UNREAD_STDOUT,
    Collect,
    Discarded,
    Drain,
    Leftover,
    Ready,
    Reserve,
    Reusable,
    Spent,
    Unframer,
    Want,
    Withdraw,
    Wrote,
    frame,
)
from clusterctl.transport.loop import EventLoop

_PIPE_BYTES = 16 * mmap.PAGESIZE  # The most that one holds.
_REPORTS = Vocabulary(Done, Returned, Ready, Reserve, Wrote, Want, Collect, Drain, Spent, Reusable, Leftover, Discarded)


class RunnerKey(NamedTuple):
    """Tasks share a runner only if all of this is equal."""

    environment: Environment
    root: str
    cpus: int
    gpus: Sequence[str]
    commands: bool


class User(Protocol):
    def on_reports(self, reports: list[Message]) -> None: ...
    def on_output(self, stream: int, data: bytes) -> None: ...
    def on_runner_ended(self, runner: "RunnerProcess") -> None: ...


class RunnerProcess:
    def __init__(self, reactor: EventLoop, variables: Mapping[str, str], now: float) -> None:
        self.mark = variables[processes.MARK]
        self.character: RunnerKey | None = None  # None while it is blank.
        self.site = HOME
        self.worker: object = None  # Whose it is.
        self.user: User | None = None  # Who has runs in it now.
        self.job = 0  # No other job's tasks go to it, until it has found that this one left nothing behind.
        self.on_verdict: Callable[[bool], object] | None = None  # It has been asked whether that is so.
        self.on_late_output: Callable[[int, bytes], object] | None = None  # Adds to the log of its last task.
        self.overran = False  # It was asked to exit, and had to be killed.
        self.ready = False
        self.ending = False
        self.verdict: Error | None = None  # Why it is being ended, if that is its task's fault.
        self.status: int | None = None
        self.used = now
        self.specs: set[int] = set()
        self.keys: set[str] = set()  # Of the values that are resident in it.
        self.preface: list[tuple[int, bytes]] = []  # What it printed in an errand, which its next task is to show.
        self._reactor = reactor
        self._orders: list[Message] = []
        self._unsent = bytearray()
        self._tickets: list[int] = []
        self._unframer = Unframer(_REPORTS)
        self._spawn(variables)
        reactor.watch(self._reports, self.read_reports)
        self.listen(True)

    def _spawn(self, variables: Mapping[str, str]) -> None:
        opened: list[int] = []
        self._ours: list[int] = []

        def noted(*descriptors: int) -> tuple[int, ...]:
            opened.extend(descriptors)
            return descriptors

        try:
            self._socket, far = noted(*(end.detach() for end in socket.socketpair()))
            self._reports, report = noted(*os.pipe())
            self._stacks, stack = noted(*os.pipe())
            self._ticket_out, self._ticket_in = noted(*os.pipe())
            (stdout, one), (stderr, two) = noted(*os.pipe()), noted(*os.pipe())
            places = {1: one, 2: two, ORDERS: far, REPORTS: report, TICKETS: self._ticket_out}
            places |= {STACKS: stack, UNREAD_STDOUT: stdout, UNREAD_STDERR: stderr}
            actions = []
            for place, source in places.items():
                # A copy above all of those places, so that putting one in its place cannot overwrite another.
                [copy] = noted(fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, 16))
                actions.append((os.POSIX_SPAWN_DUP2, copy, place))
            python, *arguments = processes.command("runner")
            self.pid = os.posix_spawn(python, [python, "-u", *arguments], variables, file_actions=actions, setpgroup=0)
            self._ours = [self._socket, self._reports, self._stacks, self._ticket_out, self._ticket_in, stdout, stderr]
        finally:
            for descriptor in set(opened) - set(self._ours):
                os.close(descriptor)
        self._outputs = {1: stdout, 2: stderr}
        self.process = Process.find(self.pid) or Process(self.pid, 0.0)
        for descriptor in self._ours:
            os.set_blocking(descriptor, False)

    # Orders.

    def order(self, message: Message) -> None:
        self._orders.append(message)

    def issue(self, runs: Sequence[int]) -> None:
        self._tickets += runs

    def revoke(self, keep: int = 0) -> set[int]:
        """Take back the tickets of all the runs that have not started, except perhaps one."""
        data = _read(self._ticket_out)
        runs, self._tickets = {*struct.unpack(f"={len(data) // TICKET.size}q", data), *self._tickets}, []
        if keep in runs:
            runs.remove(keep)
            self._tickets.append(keep)
        if runs:
            self.order(Withdraw(list(runs)))
        return runs

    def flush(self) -> None:
        if self._orders:
            self._unsent += frame(self._orders)
            self._orders = []
            self._write()
        if self._tickets and not self.ending:
            try:  # A user with many pipes open gets small ones, so the rest may have to wait for a later turn.
                written = os.write(self._ticket_in, struct.pack(f"={len(self._tickets)}q", *self._tickets))
            except BlockingIOError:
                return
            del self._tickets[: written // TICKET.size]

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._socket, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It has died, which the node will hear of.
            self._unsent.clear()
        if self._unsent:
            self._reactor.watch(self._socket, self._write, writable=True)
        else:
            self._reactor.ignore(self._socket)

    # Reports and output.

    def read_reports(self) -> None:
        data = _read(self._reports, self._reactor)
        try:
            reports = self._unframer.feed(data)
        except Malformed:  # The task has written to a descriptor that is not its own.
            self.process.send(signal.SIGKILL)
            return
        if reports and not self.ready:
            self.ready = True
        if reports and self.user:
            self.user.on_reports(reports)
        elif reports and self.on_verdict and isinstance(reports[-1], Reusable | Spent):
            on_verdict, self.on_verdict = self.on_verdict, None
            on_verdict(isinstance(reports[-1], Reusable))

    def listen(self, wanted: bool) -> None:
        """While its output is not read, a task that prints is held up."""
        for stream, descriptor in self._outputs.items():
            if wanted:
                self._reactor.watch(descriptor, lambda stream=stream: self._on_output(stream))  # type: ignore[misc]
            else:
                self._reactor.ignore(descriptor)

    def _on_output(self, stream: int) -> None:
        """The task that wrote this cannot end until it is read, so any reports that wait are of earlier tasks."""
        self.read_reports()
        self.read_output([stream])

    def read_output(self, streams: Sequence[int] = (1, 2)) -> None:
        for stream in streams:
            if data := _read(self._outputs[stream], self._reactor):
                if self.user:
                    self.user.on_output(stream, data)
                elif not self.ready:
                    self.preface.append((stream, data))
                elif self.on_late_output:
                    self.on_late_output(stream, data)

    def read_stack(self) -> str:
        return _read(self._stacks).decode(errors="replace") if self._ours else ""

    def close(self) -> None:
        ours, self._ours = self._ours, []
        for descriptor in ours:
            self._reactor.ignore(descriptor)
            os.close(descriptor)


def _read(descriptor: int, reactor: EventLoop | None = None) -> bytes:
    """All that a pipe holds. At its end, it is no longer watched."""
    with contextlib.suppress(BlockingIOError):
        data = os.read(descriptor, _PIPE_BYTES)
        if not data and reactor:
            reactor.ignore(descriptor)
        return data
    return b""
