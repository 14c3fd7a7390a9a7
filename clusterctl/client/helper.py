"""A thread for work that may block, which the thread that talks to the head must never do."""

import logging
import queue
import threading
from collections.abc import Callable


class SerialExecutor:
    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.later = self._queue.put  # Safe from any thread, and from a finalizer.
        self._thread = threading.Thread(target=self._run, name=f"clusterctl {name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """After the work that it has been given."""
        self._queue.put(None)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while work := self._queue.get():
            try:
                work()
            except BaseException:  # A callback that calls `sys.exit` must not take the later ones with it.
                logging.getLogger("concurrent.futures").exception("exception on thread %s", self._thread.name)
            del work
