"""A runner's end of its node's pipes: orders and tickets come in, and reports go out.

A runner waits for its node only where it must: for a place in the store, for a rank's message, and at the end of a task
whose output is still unread. That last wait is what gives every printed byte one owner (`node/runner_process.py`).
"""

import contextlib
import os
import select
from collections.abc import Callable, Sequence
from typing import Any

from clusterctl.base.limits import KIB
from clusterctl.data import valuefile
from clusterctl.errors import ClusterUnavailable
from clusterctl.protocol.codec import Message, Vocabulary
from clusterctl.protocol.runner import (
    ORDERS,
    REPORTS,
    TICKET,
    TICKETS,
    TOKEN_IN,
    UNREAD_STDERR,
    UNREAD_STDOUT,
    Drain,
    Proceed,
    Reserve,
    StorePath,
    Unframer,
    Wrote,
    frame,
)

# glibc would map a larger buffer afresh for each read, which takes many times as long as the read.
_READ_BYTES = 120 * KIB


class Channel:
    """Passes each order to its handler, and ends the process if the node has gone."""

    def __init__(self, handlers: dict[type, Callable[[Any], object]]) -> None:
        self.talking = False  # An interruption now would lose part of a message.
        self._answers: list[Message] = []
        self._later: list[Message] = []  # These go with the next report.
        self._handlers = {**handlers, StorePath: self._answers.append, Proceed: self._answers.append}
        self._unframer = Unframer(Vocabulary(*self._handlers))
        self._incoming, self._unread = select.poll(), select.poll()
        for descriptor in range(ORDERS, TOKEN_IN + 1):
            os.set_inheritable(descriptor, False)
        for descriptor in (ORDERS, TICKETS):
            self._incoming.register(descriptor, select.POLLIN)
        for descriptor in (UNREAD_STDOUT, UNREAD_STDERR):
            self._unread.register(descriptor, select.POLLIN)

    def watch_metrics(self, pipe: str) -> None:
        """Have what a task writes to that named pipe read before its end, like what it prints."""
        with contextlib.suppress(OSError):
            self._unread.register(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), select.POLLIN)

    def ticket(self) -> int:
        """Wait for the right to start an attempt, and return its id."""
        while True:
            try:
                data = os.read(TICKETS, TICKET.size)
            except BlockingIOError:
                if any(descriptor == ORDERS for descriptor, _ in self._incoming.poll()):
                    self.receive()
                continue
            if not data:
                os._exit(0)
            return int(TICKET.unpack(data)[0])

    def receive(self) -> None:
        """Wait for orders, and carry them out."""
        if not (data := os.read(ORDERS, _READ_BYTES)):
            os._exit(0)
        for order in self._unframer.feed(data):
            self._handlers[type(order)](order)

    def tell(self, *reports: Message) -> None:
        if self._later:
            reports, self._later = (*self._later, *reports), []
        data = frame(reports)
        outer, self.talking = self.talking, True
        while (written := os.write(REPORTS, data)) < len(data):
            data = data[written:]
        self.talking = outer

    def has_unread(self) -> bool:
        """Say whether the node has yet to read something that was printed or reported."""
        return bool(self._unread.poll(0))

    def conclude(self, *reports: Message) -> None:
        """End a task. What it printed must be read before the next one prints."""
        if self.has_unread():
            self._ask(Drain(), *reports)
        else:
            self.tell(*reports)

    def path(self, request: Message) -> StorePath:
        """Send `Reserve` or `Want`, and wait for its answer."""
        answer = self._ask(request)
        assert isinstance(answer, StorePath)
        return answer

    def store(self, key: str, parts: Sequence[valuefile.Part]) -> str:
        """Write a blob into the node's store, and return its key. The node has it with the next report."""
        size = sum(map(len, parts))
        for on_disk in (False, True):  # Someone else may fill the shared memory first.
            path, error = self.path(Reserve(key, size, on_disk))
            problem = error and error.message
            try:
                if path:
                    valuefile.write(path, parts)
                    self._later.append(Wrote(key))
                    return key
            except OSError as failure:
                problem = f"{failure.strerror} in {os.path.dirname(path)}"
        raise ClusterUnavailable(f"the node cannot store a value of {size:,} bytes: {problem}")

    def _ask(self, *reports: Message) -> Message:
        self.talking = True
        try:
            self.tell(*reports)
            while not self._answers:
                self.receive()
            return self._answers.pop()
        finally:
            self.talking = False
