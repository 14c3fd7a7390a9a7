"""Starts real runners, and carries orders, tickets, reports and output over their pipes.

Output is one pipe for each stream of a runner, and metrics are a third. The pipes last as long as the runner, and
nothing in them marks where a task ends. Instead a task that leaves output unread waits for the node to read it before
the next one starts (`runner/channel.py`). So every byte has one owner, as long as the node takes waiting reports before
it reads output, and a task that prints nothing never waits.
"""

import contextlib
import fcntl
import functools
import itertools
import mmap
import os
import signal
import socket
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from clusterctl.base import attempts, processes, system
from clusterctl.base.files import private_folder, remove
from clusterctl.base.limits import EXIT_SECONDS, MIB
from clusterctl.base.processes import Process
from clusterctl.environments.variables import values_in
from clusterctl.node.pool import RunnerHandle
from clusterctl.node.tracer import Tracer
from clusterctl.protocol.codec import Malformed, Message, Vocabulary
from clusterctl.protocol.runner import (
    ORDERS,
    REPORT_KINDS,
    REPORTS,
    STACKS,
    TICKET,
    TICKETS,
    TOKEN_IN,
    TOKEN_OUT,
    UNREAD_STDERR,
    UNREAD_STDOUT,
    Unframer,
    frame,
)
from clusterctl.protocol.stored import METRICS, STDERR, STDOUT
from clusterctl.transport.loop import EventLoop

_PIPE_BYTES = 16 * mmap.PAGESIZE  # A new pipe holds no more.
# A pipe of reports that fills up is made this large. All of a user's pipes together may have only 64 MiB.
_WIDE_PIPE_BYTES = max(_PIPE_BYTES, min(MIB, 8 * MIB // (os.cpu_count() or 1)))
_REPORTS = Vocabulary(*REPORT_KINDS)


class ProcessSpawner:
    """Starts runners as children of the node, each with a mark by which its own descendants can be found."""

    def __init__(self, loop: EventLoop, node: str, mark: str, nice: int = 0) -> None:
        """`node` is the path of the node's folder."""
        self._loop = loop
        self._node = node
        self._mark = mark
        self._nice = nice
        self._serials = itertools.count(1)

    def spawn(self, handle: RunnerHandle) -> "RunnerProcess":
        environment = values_in(handle.launch.variables)
        environment[processes.MARK] = f"{self._mark}{os.getpid()}.{next(self._serials)}/"
        runner = RunnerProcess(self._loop, self._node, environment, handle)
        if self._nice and self._nice > os.getpriority(os.PRIO_PROCESS, 0):
            with contextlib.suppress(ProcessLookupError):  # Naming its group covers the threads that it has by now.
                os.setpriority(os.PRIO_PGRP, runner.pid, self._nice)
        return runner

    def reap(self) -> Iterator[tuple[int, int]]:
        """Yield the id and status of each child that has exited. The orphans of tasks are among them."""
        with contextlib.suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                yield exited[0], os.waitstatus_to_exitcode(exited[1])


class RunnerProcess:
    """One runner's process, with the node's ends of its pipes. Only `wait` blocks."""

    def __init__(self, loop: EventLoop, node: str, variables: Mapping[str, str], handle: RunnerHandle) -> None:
        self._loop = loop
        self._node = node
        self._handle = handle
        self._mark = variables[processes.MARK]
        self._unsent = bytearray()
        self._unframer = Unframer(_REPORTS)
        self._report_bytes = _PIPE_BYTES
        self._descriptors: list[int] = []
        self._spawn(variables)
        loop.watch(self._reports, self.read_reports)

    def _spawn(self, variables: Mapping[str, str]) -> None:
        opened: list[int] = []
        launch = self._handle.launch

        def noted(*descriptors: int) -> tuple[int, ...]:
            opened.extend(descriptors)
            return descriptors

        try:
            self._socket, far = noted(*(end.detach() for end in socket.socketpair()))
            self._reports, report = noted(*os.pipe())
            self._stacks, stack = noted(*os.pipe())
            self._ticket_out, self._ticket_in = noted(*os.pipe())
            self._token_out, self._token_in = noted(*os.pipe())
            stdout, far_stdout = noted(*os.pipe())
            stderr, far_stderr = noted(*os.pipe())
            places = {STDOUT: far_stdout, STDERR: far_stderr, ORDERS: far, REPORTS: report, TICKETS: self._ticket_out}
            places |= {STACKS: stack, UNREAD_STDOUT: stdout, UNREAD_STDERR: stderr}
            places |= {TOKEN_OUT: self._token_out, TOKEN_IN: self._token_in}
            actions = []
            for place, source in places.items():
                # The copy is above all of those places, so that putting one in its place cannot overwrite another.
                [copy] = noted(fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, 16))
                actions.append((os.POSIX_SPAWN_DUP2, copy, place))
            python, *arguments = processes.command("runner", python=launch.python, package=launch.package)
            command = [python, "-u", *arguments]
            if launch.is_held:  # Our own Python installs the filter, and then becomes the job's.
                ours, *holder = processes.command("base.seccomp", str(ORDERS))
                command = [ours, "-E", "-S", *holder, *command]
            self.pid = os.posix_spawn(command[0], command, variables, file_actions=actions, setpgroup=0)
            self._descriptors = [self._socket, self._reports, self._stacks, self._ticket_out, self._ticket_in]
            self._descriptors += stdout, stderr, self._token_out, self._token_in
        finally:
            for descriptor in set(opened) - set(self._descriptors):
                os.close(descriptor)
        self._outputs = {STDOUT: stdout, STDERR: stderr}
        self._pipe = Path(attempts.pipe_path(self._node, self.pid))
        with contextlib.suppress(OSError):  # A full disk then costs only the metrics.
            self._outputs[METRICS] = open_pipe(self._pipe)
            self._descriptors.append(self._outputs[METRICS])
        self._process = Process.find(self.pid) or Process(self.pid, 0.0)
        for descriptor in self._descriptors:
            os.set_blocking(descriptor, False)

    # Orders and tickets.

    def send(self, orders: Sequence[Message]) -> None:
        self._unsent += frame(orders)
        self._write()

    def put_tickets(self, tickets: Sequence[int]) -> int:
        """Write tickets, and return how many fitted. A user with many pipes open gets small ones."""
        try:
            return os.write(self._ticket_in, struct.pack(f"={len(tickets)}q", *tickets)) // TICKET.size
        except BlockingIOError:
            return 0

    def take_tickets(self) -> Sequence[int]:
        """Read the tickets that the runner has not."""
        data = self._read(self._ticket_out)
        return struct.unpack(f"={len(data) // TICKET.size}q", data)

    def take_token(self) -> int | None:
        """Read the token of its lease. There is none before the lease has begun, or while the runner swaps it."""
        data = self._read(self._token_out, TICKET.size)
        return TICKET.unpack(data)[0] if data else None

    def put_token(self, token: int) -> None:
        os.write(self._token_in, TICKET.pack(token))

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._socket, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It has died, which the node will hear of.
            self._unsent.clear()
        if self._unsent:
            self._loop.watch(self._socket, self._write, writable=True)
        else:
            self._loop.ignore(self._socket)

    # Reports and output.

    def read_reports(self) -> None:
        data = self._read(self._reports, self._report_bytes)
        if len(data) > _PIPE_BYTES // 2 and self._report_bytes < _WIDE_PIPE_BYTES and system.LINUX:
            with contextlib.suppress(OSError):
                self._report_bytes = fcntl.fcntl(self._reports, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)
        try:
            reports = self._unframer.feed(data)
        except Malformed:  # The task has written to a descriptor that is not its own.
            self.signal(signal.SIGKILL)
            return
        if reports:
            self._handle.on_reports(reports)

    def listen(self, wanted: bool) -> None:
        """Start or stop reading its output as it comes."""
        for stream, descriptor in self._outputs.items():
            if wanted:
                self._loop.watch(descriptor, functools.partial(self._on_output, stream))
            else:
                self._loop.ignore(descriptor)

    def read_output(self, streams: Sequence[int] = (STDOUT, STDERR, METRICS)) -> None:
        if self._handle.user:  # Once its output has been read, a leased runner is free to go on to another call.
            self._handle.user.claim()
        for stream in streams:
            if stream in self._outputs and (data := self._read(self._outputs[stream])):
                self._handle.on_output(stream, data)

    def read_stack(self) -> str:
        """Return what it has written in answer to `STACK_SIGNAL`. This may be called from any thread."""
        with contextlib.suppress(BlockingIOError):
            if self._descriptors:
                return os.read(self._stacks, _PIPE_BYTES).decode(errors="replace")
        return ""

    def trace(self, tracer: Tracer) -> None:
        tracer.start(self._socket)

    def _on_output(self, stream: int) -> None:
        # The task that wrote this cannot end until it is read, so any reports that wait are of earlier tasks.
        self.read_reports()
        self.read_output([stream])

    def _read(self, descriptor: int, most: int = _PIPE_BYTES) -> bytes:
        """Return all that a pipe holds, and stop watching it at its end."""
        try:
            data = os.read(descriptor, most)
        except BlockingIOError:
            return b""
        if not data:
            self._loop.ignore(descriptor)
        return data

    # Ending.

    def signal(self, number: int) -> None:
        self._process.send(number)

    def wait(self, seconds: float) -> bool:
        return self._process.wait(seconds)

    def end(self, grace: float, then: Callable[[], object]) -> None:
        """Kill it and all that it started, and call back once they are gone."""

        def kill() -> None:
            processes.end(lambda: processes.trees([self._process], self._mark), grace)

        self._loop.in_thread(kill, lambda _: then())

    def retire(self, ask_to_exit: Callable[[], object], then: Callable[[bool], object]) -> None:
        """Give it time to exit, kill what is left, and call back with whether it overran that time."""

        def await_exit() -> bool:
            known = processes.trees([self._process])  # Once it has gone, only their marks would tell its children.
            self._loop.soon(ask_to_exit)
            exited = self.wait(EXIT_SECONDS)
            processes.end(lambda: processes.trees(known, self._mark))
            return exited

        self._loop.in_thread(await_exit, lambda exited: then(exited is False))

    def close(self) -> None:
        descriptors, self._descriptors = self._descriptors, []
        for descriptor in descriptors:
            self._loop.ignore(descriptor)
            os.close(descriptor)
        remove(self._pipe)


def open_pipe(path: Path) -> int:
    """Make a named pipe, and open it. It is open for writing too, so it has no end while writers come and go."""
    os.mkfifo(private_folder(path.parent, parents=False) / path.name, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)
