"""A sighting says how a path was when a task used it, as far as that use could tell.

| Use | What must be the same |
| --- | --- |
| `PROBED` | Whether there is a file, a program, a folder or nothing, and where it leads |
| `STATTED` | That, and a file's size and time |
| `READ`, `WRITTEN` | That, and a file's content. It is not read again if the system has not stamped the file since. |
| `LISTED` | That, and a folder's names |
| `APPENDED` | That, and the file is no shorter, since other tasks may add to it too |
"""

import os
import stat
from collections.abc import Callable, Iterable

from clusterctl.base.files import is_ours
from clusterctl.base.limits import MIB
from clusterctl.data.reach import CACHES
from clusterctl.protocol.stored import Sighting
from clusterctl.trees.entries import key_of

PROBED, STATTED, READ, LISTED, WRITTEN, APPENDED = "probed", "statted", "read", "listed", "written", "appended"
FILE, PROGRAM, FOLDER, OTHER = "file", "program", "folder", "other"


def sight(path: str, use: str, here: str) -> Sighting:
    """Look at a path, which lies `here`, without reading it. Its link is as it is spelled here."""
    try:
        found = os.lstat(here)
        link = os.readlink(here) if stat.S_ISLNK(found.st_mode) else ""
    except (OSError, ValueError):
        return Sighting(path, use, "")
    try:
        found = os.stat(here) if link else found
    except OSError:
        return Sighting(path, use, OTHER, link=link)
    if stat.S_ISDIR(found.st_mode):  # A task may have entered it, and then we know only where the way led.
        real = os.path.realpath(here)
        return Sighting(path, use, FOLDER, link=real if real != os.path.normpath(here) else "")
    if not stat.S_ISREG(found.st_mode):
        return Sighting(path, use, OTHER, link=link)
    kind = PROGRAM if found.st_mode & stat.S_IXUSR else FILE
    return Sighting(path, use, kind, found.st_size, found.st_mtime_ns, found.st_ctime_ns, "", link, found.st_ino)


def names_in(folder: str, more: Iterable[str] = ()) -> str:
    """Give a key that sums up a folder's names, less caches and our own hidden files."""
    try:
        names = sorted(name for name in {*os.listdir(folder), *more} if not (is_ours(name) or name in CACHES))
    except OSError:
        return ""
    return key_of(os.fsencode("/".join(names)))


def has_content(sighting: Sighting) -> bool:
    return sighting.kind in (FILE, PROGRAM) and sighting.use in (READ, WRITTEN)


def change_between(then: Sighting, now: Sighting, key_now: Callable[[], str]) -> str:
    """Say what has become of a path, if that matters to its use."""
    if bool(then.kind) != bool(now.kind):
        return "has gone" if then.kind else "has appeared"
    is_same = (then.kind, then.link) == (now.kind, now.link)
    if has_content(then):
        is_same = is_same and then.size == now.size and _has_same_content(then, now, key_now)
    elif then.use == STATTED:
        is_same = is_same and (then.size, then.modified_ns) == (now.size, now.modified_ns)
    elif then.use == APPENDED:
        is_same = is_same and then.size <= now.size
    elif then.use == LISTED and is_same and then.key != key_now():
        return "has other names in it"
    return "" if is_same else "has changed"


def _has_same_content(then: Sighting, now: Sighting, key_now: Callable[[], str]) -> bool:
    """Compare by stamps where those can tell. Without inodes they may be another file's, so a small one is read."""
    has_same_stamp = bool(then.changed_ns) and (then.modified_ns, then.changed_ns) == (now.modified_ns, now.changed_ns)
    if then.inode and now.inode:
        has_same_stamp = has_same_stamp and then.inode == now.inode
    elif then.key and then.size <= MIB and (key := key_now()):
        return key == then.key
    return has_same_stamp or (bool(then.key) and then.key == key_now())
