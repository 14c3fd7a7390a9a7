"""Ctrl-C and SIGTERM, for a command that has a job to cancel before it ends."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

# `timeout` and CI servers signal both a process and its group, and that is not a request to skip the cleaning up.
_REPEAT_SECONDS = 1.0


class Interrupts:
    """A block in which the signals raise `KeyboardInterrupt` as ever, but not twice in quick succession."""

    def __enter__(self) -> Self:
        self._at: float | None = None
        self._deferring = False
        self._pending: int | None = None
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self._usual: dict[int, Callable[[int, FrameType | None], Any]] = {
            number: handler for number, handler in handlers.items() if callable(handler)
        }
        for number in self._usual:
            signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Raise the first interrupt only at the end of this block."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self._pending:
            self._usual[self._pending](self._pending, None)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        first, now = self._at is None, time.monotonic()
        if self._at is not None and now - self._at < _REPEAT_SECONDS:
            return
        self._at = now
        if first and self._deferring:
            self._pending = number
        else:
            self._usual[number](number, frame)
