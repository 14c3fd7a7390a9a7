"""The shelf keeps a submitter's packages as they were, without reading them, until a task needs one.

Most of an environment is never touched, so hashing and copying all of it would be wasted. But a job must not see what
is installed after its submission. Installers replace files and never write into them, so a hard link is as good as a
copy. Where none can be made, and where a file is edited in place, its size and time show the change, and the task
fails.

A package's folder has its list, a link for each member by its number, and its tree once that has been read.
"""

import contextlib
import os
import stat
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import private_folder, remove, replacing, stamp
from clusterctl.environments.packages import Member, is_metadata, portable
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import UNREAD, File, Package
from clusterctl.trees.entries import files_in, manifest_of, with_content
from clusterctl.trees.lent import Lent
from clusterctl.trees.scan import read_blocks

_LIST, _TREE = "list", "tree"
_UNUSED_SECONDS = 30 * 86400
# A file whose content we have made has this time, so that a task's change to it shows.
_MADE_NS = 10**18


class Changed(OSError):
    """A package is no longer as it was put on the shelf."""


class _Item(NamedTuple):
    file: File  # It keeps its time, since bytecode is valid only beside a source of the same age.
    source: str  # It was found here, unless we have made its content.


class _List(NamedTuple):
    items: Sequence[_Item]


class Shelf:
    """All of a machine's clusters share one. Its methods block."""

    def __init__(self, cache: Path) -> None:
        self._path = cache / "shelf"
        self._unlinked: dict[str, Sequence[_Item]] = {}

    def renew(self, name: str) -> bool:
        """Mark a package as used just now, and say whether it is there."""
        try:
            os.utime(f"{self._path}/{name}")
        except OSError:
            return False
        return True

    def was_read(self, name: str) -> bool:
        return (self._path / name / _TREE).exists()

    def add(self, name: str, members: Iterable[Member]) -> None:
        """List a package, which can be read from then on. `link` must follow."""
        partial = private_folder(private_folder(self._path) / f".{os.urandom(8).hex()}")
        try:
            items: list[_Item] = []
            for member in {member.name: member for member in members}.values():
                if item := _listed(member, f"{partial}/{len(items)}"):
                    items.append(item)
            (partial / _LIST).write_bytes(pack(_List(items)))
            with contextlib.suppress(OSError):  # Another submitter may have been quicker.
                partial.rename(self._path / name)
                self._unlinked[name] = items
        finally:
            remove(partial)

    def link(self, waits: bool) -> None:
        """Link to the files of the packages that were added. That takes a while, so a job may start meanwhile."""

        def link_all(unlinked: dict[str, Sequence[_Item]]) -> None:
            for name, items in unlinked.items():
                for number, item in enumerate(items):
                    with contextlib.suppress(OSError):  # It may be on another disk, or another user's.
                        os.link(item.source, f"{self._path}/{name}/{number}")

        thread, self._unlinked = threading.Thread(target=link_all, args=[self._unlinked]), {}
        thread.start()  # This process cannot end before it.
        if waits:
            thread.join()

    def read(self, name: str, lent: Lent, is_outline: bool = False) -> Package:
        """Give a package's tree, and lend its blocks. An outline has only those of its metadata."""
        folder = self._path / name
        try:
            items = unpack((folder / _LIST).read_bytes(), _List).items
            known: dict[str, File] = {}
            with contextlib.suppress(OSError, Malformed):
                known = {} if is_outline else {file.path: file for file in files_in((folder / _TREE).read_bytes())}
            files = [_read(item, f"{folder}/{at}", lent, known, is_outline) for at, item in enumerate(items)]
        except (OSError, Malformed) as error:
            remove(folder)  # The next submission then takes it as it is.
            raise Changed(str(error)) from None
        manifest = manifest_of(files)
        if not (known or is_outline):
            with contextlib.suppress(OSError), replacing(folder / _TREE, flushed=False) as file:
                file.write(manifest)
        return Package("", "", lent.add_bytes(manifest), sum(file.size for file in files), list_size=len(manifest))

    def trim(self) -> None:
        """Let go of the files of packages that may long have been uninstalled."""
        for path in self._path.glob("*"):
            if (found := stamp(path)) and found.modified_ns / 1e9 < time.time() - _UNUSED_SECONDS:
                remove(path)


def _listed(member: Member, own: str) -> _Item | None:
    """Describe a member. Content that is not a file's own is written to that path."""
    if member.link:
        return _Item(File(member.name, "", 0, link=member.link), "")
    size, is_executable, modified_ns, source = 0, True, _MADE_NS, member.path
    if source:
        try:
            if stat.S_ISLNK((found := os.lstat(source)).st_mode):
                found = os.stat(source := os.path.realpath(source))
            if not stat.S_ISREG(found.st_mode):
                return None
            member = portable(member)
        except OSError:  # A record may list what has since been removed.
            return None
        size, is_executable, modified_ns = found.st_size, bool(found.st_mode & stat.S_IXUSR), found.st_mtime_ns
    if member.content is not None:
        size, modified_ns, source = Path(own).write_bytes(member.content), _MADE_NS, ""
        os.utime(own, ns=(_MADE_NS, _MADE_NS))
    return _Item(File(member.name, UNREAD, size, is_executable, None, modified_ns), source)


def _read(item: _Item, link: str, lent: Lent, known: dict[str, File], is_outline: bool) -> File:
    file = item.file
    if file.link or (is_outline and not is_metadata(file.path)):
        return file
    found = os.stat(path := link if os.path.exists(link) else item.source)
    if (found.st_size, found.st_mtime_ns) != (file.size, file.modified_ns):
        raise Changed(f"{file.path} has changed")
    file = known.get(file.path) or with_content(file, read_blocks(path))
    lent.add_file(file, path)
    return file
