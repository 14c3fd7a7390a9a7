"""Notes the many ways in which a task of `--cache` touches each path, and sums up what came of them.

What a task has written before it read it is only an output. What it has read first is an input, and must have stayed
as it was, or nobody knows any more what the task has read.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator

from clusterctl.base.files import is_ours, stamp, tree
from clusterctl.data.sightings import APPENDED, LISTED, PROBED, READ, STATTED, WRITTEN, names_in
from clusterctl.protocol.cache import Touch

ARRIVED = "arrived"  # A file or a whole folder was renamed to it.
UNSEEN = "unseen"  # A process has done something that could not be seen.
_THROUGH_PROCESS = re.compile(rb"(/proc/[0-9]+/(?:cwd|fd/[0-9]+))(/.*)?", re.DOTALL)
_WEIGHT = {PROBED: 0, STATTED: 1, READ: 2, LISTED: 3, APPENDED: 4, WRITTEN: 5}


class Touches:
    """The first touch of each kind on each path. Note a touch while its process is still waiting."""

    def __init__(self) -> None:
        self.first: dict[tuple[str, str], Touch] = {}

    def note(self, spelled: bytes, use: str) -> None:
        if through := _THROUGH_PROCESS.fullmatch(spelled):
            try:
                spelled = os.readlink(through[1]) + (through[2] or b"")
            except OSError:
                return
        path = os.fsdecode(spelled).replace("/./", "/").replace("//", "/").removesuffix("/.").rstrip("/")
        if (path, use) not in self.first and (path.startswith("/") or use == UNSEEN):
            found = stamp(path) if use in (READ, STATTED) else None
            names = names_in(path) if use == LISTED else ""
            self.first[path, use] = Touch(time.monotonic_ns(), path, use, found or (), names)

    def note_open(self, spelled: bytes, flags: int) -> None:
        access = flags & os.O_ACCMODE
        if flags & (os.O_DIRECTORY | os.O_PATH):
            self.note(spelled, PROBED if flags & os.O_DIRECTORY else STATTED)
            return
        if access != os.O_WRONLY and not flags & os.O_TRUNC:
            self.note(spelled, READ)
        if access != os.O_RDONLY or flags & os.O_CREAT:
            self.note(spelled, APPENDED if flags & os.O_APPEND and not flags & os.O_TRUNC else WRITTEN)


def summed_up(touches: Iterable[Touch]) -> Iterator[Touch]:
    """Give, for each path, the touches that say what it was to the task."""
    by_path: dict[str, list[Touch]] = {}
    for touch in sorted(touches):
        by_path.setdefault(touch.path, []).append(touch)
        if touch.use == ARRIVED:
            by_path[touch.path][-1] = touch._replace(use=WRITTEN)
            with contextlib.suppress(OSError):
                for path in tree(touch.path):
                    by_path.setdefault(path, []).append(Touch(touch.at, path, WRITTEN))
    for own in by_path.values():
        writes = [touch for touch in own if touch.use in (WRITTEN, APPENDED)]
        before = [touch for touch in own if not writes or touch.at < writes[0].at]
        if writes:
            yield from (touch for touch in before if touch.use == READ and touch.stamp)
            yield from (touch for touch in own if touch.use == LISTED and not any(map(is_ours, touch.path.split("/"))))
            if any(touch.use == READ for touch in own):  # It has seen what others have appended, too.
                writes = [writes[0]._replace(use=WRITTEN)]
        yield max(writes or before, key=lambda touch: _WEIGHT[touch.use])
