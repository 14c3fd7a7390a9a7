"""A daemon or a client has one event loop, whose thread waits on sockets and descriptors and calls back."""

import contextlib
import math
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import zmq

T = TypeVar("T")
Socket = zmq.Socket[bytes]
_READ, _WRITE = int(zmq.POLLIN), int(zmq.POLLOUT)


class EventLoop:
    """An event loop owns a ZeroMQ context. Only `wake` and `soon` may be called from other threads."""

    def __init__(self) -> None:
        self.context: zmq.Context[Socket] = zmq.Context()
        self.context.setsockopt(zmq.LINGER, 0)
        self._poller = zmq.Poller()
        self._callbacks: dict[Any, Callable[[], object]] = {}
        self._soon: deque[Callable[[], object]] = deque()
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self.watch(self._wake_reader, lambda: os.read(self._wake_reader, 4096))

    def watch(self, source: Socket | int, callback: Callable[[], object], writable: bool = False) -> None:
        """Call back in each turn in which the source is readable, or else writable."""
        self._callbacks[source] = callback
        self._poller.register(source, _WRITE if writable else _READ)

    def ignore(self, source: Socket | int) -> None:
        if self._callbacks.pop(source, None):
            self._poller.unregister(source)

    def turn(self, seconds: float) -> None:
        """Wait at most that long, then call back for everything that is ready."""
        for source, _ in self._poller.poll(0 if self._soon else max(0, math.ceil(seconds * 1000))):
            if callback := self._callbacks.get(source):
                callback()
        for _ in range(len(self._soon)):
            self._soon.popleft()()

    def wake(self) -> None:
        """End the wait. This is safe from any thread, signal handler or finaliser."""
        with contextlib.suppress(OSError):
            os.write(self._wake_writer, b"!")

    def soon(self, callback: Callable[[], object]) -> None:
        """From any thread, have the loop call this."""
        self._soon.append(callback)
        self.wake()

    def in_thread(self, work: Callable[[], T], then: Callable[[T | Exception], object] = lambda _: None) -> None:
        """Do blocking work in a thread, so that the heartbeat goes on. `then` runs in the loop."""

        def run() -> None:
            result: T | Exception
            try:
                result = work()
            except Exception as error:
                result = error
            self.soon(lambda: then(result))

        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:  # Tasks have used up the user's processes, and this may be what ends them.
            run()

    def on_signal(self, number: int, callback: Callable[[], object]) -> None:
        """Have the loop call back when this signal arrives."""
        signal.signal(number, lambda *_: self.soon(callback))
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)

    def close(self, linger_ms: int = 0) -> None:
        self.context.destroy(linger_ms)
        writer, self._wake_writer = self._wake_writer, -1
        os.close(writer)
        os.close(self._wake_reader)
