"""What a node sends the head about a running attempt: its output, its activity and its attachments.

Each piece is numbered within its attempt, and the link keeps it until the head has recorded it, so a lost connection
loses no output. That would fill the node's memory while the head is away. So once `has_room` says no, the node stops
reading its runners' pipes, which holds up the tasks that print and drops nothing.
"""

from collections.abc import Sequence

from clusterctl.base.limits import KIB, UNCONFIRMED_BYTES
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.views import at_home
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import attachments_of
from clusterctl.protocol.node import Printed
from clusterctl.protocol.stored import (
    MATCHED,
    METRICS,
    NAMED,
    STDERR,
    Attachment,
    Sighting,
)
from clusterctl.transport.link import Link

# This much of what a task printed last is searched for the names of variables that it lacked.
_LAST_WORDS_BYTES = 4 * KIB


class AttemptLogs:
    """The logs of all of a node's attempts."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._unsent_bytes = 0  # Printed while there was no connection.

    def printed(self, attempt: LocalAttempt, stream: int, data: bytes) -> None:
        """Add to an attempt's log on the head."""
        if attempt.masker and not (data := attempt.masker.feed(stream, data)):
            return
        attempt.last_words = (attempt.last_words + data[-_LAST_WORDS_BYTES:])[-_LAST_WORDS_BYTES:]
        self.record(attempt, attempt.task, stream, data)

    def tell_activity(self, attempt: LocalAttempt, age: float, last: bool = False) -> None:
        """Record the next point of an attempt's curves, and tell the head how it is doing, if those are due."""
        activity = attempt.observed()
        if point := activity.next_point(age, last):
            self.record(attempt, attachments_of(attempt.task), METRICS, pack(point))
        if self._link.connected and not last and (news := activity.news(attempt.id, attempt.task, age)):
            self._link.send(news)

    def attach(self, attempt: LocalAttempt, stream: int, attachments: Sequence[Attachment]) -> None:
        self.record(attempt, attachments_of(attempt.task), stream, pack(attachments))

    def on_globbed(self, attempt: LocalAttempt, paths: Sequence[str]) -> None:
        self.attach(attempt, MATCHED, list(map(Attachment, paths)))

    def on_named(self, attempt: LocalAttempt, sightings: Sequence[Sighting]) -> None:
        if workspace := attempt.directory.workspace:
            sightings = [at_home(each, workspace) for each in sightings]
        if sightings:
            self.record(attempt, attachments_of(attempt.task), NAMED, pack(sightings))

    def remark(self, attempt: LocalAttempt, text: str) -> None:
        """Add a line of the node's own to an attempt's stderr."""
        self.record(attempt, attempt.task, STDERR, f"clusterctl: {text}\n".encode(errors="replace"))

    def record(self, attempt: LocalAttempt, id: int, stream: int, data: bytes) -> None:
        """Send the next piece of a stream, under the id of the task or of its attachments."""
        attempt.printed_parts += 1
        self._link.keep(Printed(id, attempt.id, attempt.printed_parts, stream, data))
        if not self._link.connected:
            self._unsent_bytes += len(data)

    def has_room(self) -> bool:
        """Return whether the node can hold more output until the head has recorded it."""
        if self._link.connected:
            self._unsent_bytes = 0
        return self._link.unconfirmed_bytes + self._unsent_bytes < UNCONFIRMED_BYTES
