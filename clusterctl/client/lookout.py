"""Asking for a cluster's status, again and again, while heads come and go."""

import queue
import time
from typing import Self

from clusterctl.client.connection import Connection
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.clusters import ClusterFolder
from clusterctl.processes import Process
from clusterctl.protocol.questions import GetStatus, Status
from clusterctl.protocol.work import Error


class Lookout:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder
        self._head: Process | None = None
        self._connection: Connection | None = None
        self._answers: queue.SimpleQueue[Status | Error] = queue.SimpleQueue()
        self._asked: float | None = None  # When, if the question is still open. A hung head is not asked twice.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()

    def look(self, seconds: float) -> Status:
        """Raises `ClusterUnavailable` if there is no head, or no answer within that time."""
        if (head := self._folder.head()) != self._head:
            self._hang_up()
        self._head = head
        self._connection = self._connection or Connection(self._folder)
        if self._asked is None:
            self._asked = time.monotonic()
            self._connection.request(GetStatus(), self._answers.put)
        try:
            answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            problem = (
                f"the head of cluster {self._folder.name} has not answered for {time.monotonic() - self._asked:.0f} s"
            )
            raise ClusterUnavailable(f"{problem}\nIts log is {self._folder.head_log}.") from None
        self._asked = None
        if isinstance(answer, Error):
            self._hang_up()
            raise ClusterUnavailable(answer.message)
        return answer

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._answers, self._asked = None, queue.SimpleQueue(), None
