"""A workspace is one job's copy of its project, on a node that does not see the real folder.

It mirrors absolute paths under its own root, so that `../data` means what it does at home.
"""

import contextlib
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from clusterctl.base.files import Stamp, clock_step, has_stamp, is_folder, remove, stamp, tree
from clusterctl.data.outputs import is_within
from clusterctl.node.versions import Versions
from clusterctl.protocol.stored import File
from clusterctl.trees.checkout import write_file
from clusterctl.trees.entries import Block, apply_metadata, blocks_in, is_same_version
from clusterctl.trees.scan import Scanner

Fetch = Callable[[Iterable[Block]], Iterator[bytes]]


class Workspace:
    """Its methods block, except those that only take a note, and may be called from several threads."""

    def __init__(self, root: Path) -> None:
        self.root = str(root)
        self.manifest = ""
        self.job = 0  # This job was the last to use it.
        self.listed: dict[str, File] = {}  # This is its manifest, by path.
        self.versions = Versions()
        # Each path has the version that it last had both here and at home, and its stamp here at that time.
        self._known: dict[str, tuple[File, Stamp | None]] = {}
        self._borrowers: Counter[str] = Counter()
        self._lent: set[str] = set()  # These files are here only for the tasks that have borrowed them.
        self._lock = threading.Lock()
        # The node's loop cannot wait for the lock, which a long copy may hold, so it leaves its notes here.
        self._notes: deque[Callable[[], object]] = deque()

    def here(self, path: str) -> str:
        return self.root + _normal(path)

    def reset(self, files: Sequence[File], fetch: Fetch, folder: str) -> None:
        """Make it a copy of these files and nothing else, for a new job. Only what differs is copied."""
        with self._locked():
            self.listed = listed = {_normal(file.path): file for file in files}
            above = {
                str(parent)
                for path in {folder, *(path[: path.rindex("/")] for path in listed)}
                for parent in _and_up(path)
            }
            self._clear_all_but(above | {path for path in listed if listed[path].is_folder})
            due, self.versions = {path: listed[path] for path in listed.keys() - self._known.keys()}, Versions()
            self._lent.clear()
            os.makedirs(self.here(folder), exist_ok=True)
            self._place_all(due, fetch, folders_too=True)
            self.versions.note_brought(files)

    def update(self, files: Sequence[File], fetch: Fetch) -> None:
        """Follow what has changed at home, between two rounds of one job. What its tasks have written stays."""
        with self._locked():
            before, self.listed = self.listed, {_normal(file.path): file for file in files}
            for path in sorted(before.keys() - self.listed.keys(), reverse=True):
                with contextlib.suppress(OSError):  # A folder that still holds anything stays.
                    if before[path].is_folder:
                        os.rmdir(self.here(path))
                    else:
                        self._take_out(path)
            self._place_all(self.listed, fetch)

    def lacking(self, files: Iterable[File], checkpoint: str = "") -> list[File]:
        """Give those of the files whose content `lend` would need."""
        with self._locked():
            top = self._resolved(checkpoint) if checkpoint else ""
            return [file for file in self._located(files) if file.key and not self._has(file, top)]

    def lend(self, files: Sequence[File], fetch: Fetch, checkpoint: str = "") -> list[str]:
        """Add a task's own files, and give the paths to take back.

        Its checkpoint becomes just as it is at home, unless another rank is using it.
        """
        with self._locked():
            as_named, files, top = files, self._located(files), self._resolved(checkpoint) if checkpoint else ""
            if checkpoint and not top:
                raise OSError(f"the checkpoint {checkpoint} lies behind a link that leads out of the project's copy")
            is_first = bool(top) and not self._borrowers[top]
            if top and not is_first:
                files = [file for file in files if not is_within(file.path, top)]
            if is_first:
                at_home = {file.path for file in files}
                for here in list(tree(self.here(top))):
                    path = here[len(self.root) :]
                    if path not in at_home or not (is_folder(here) or self._is_untouched(path)):
                        remove(here)
                self._known = {
                    path: known
                    for path, known in self._known.items()
                    if not is_within(path, top) or self._is_untouched(path)
                }
            new = [file.path for file in files if file.key and not os.path.lexists(self.here(file.path))]
            self._place_all({_normal(file.path): file for file in files}, fetch)
            if is_first:
                self.versions.begin_anew(checkpoint, as_named)
            # This comes last, or a failed copy would pass for a made one.
            self._lent.update(path for path in new if not (top and is_within(path, top)))
            self._borrowers.update(paths := list({top, *(file.path for file in files)}))
            return paths

    def note_returned(self, paths: Sequence[str], keep: bool = False) -> None:
        """Note that a task is done with the files that were added for it. They go unless they have been changed."""

        def take_back() -> None:
            for path in paths:
                self._borrowers[path] -= 1
                if self._borrowers[path] <= 0:
                    del self._borrowers[path]
                    if path in self._lent and path not in self.listed and not keep:
                        self._take_out(path)
                    self._lent.discard(path)

        self._notes.append(take_back)

    def catch_up(self) -> None:
        """Act on the notes so far."""
        with self._locked():
            pass

    def note_sent(self, file: File, then: Stamp | None) -> None:
        """Note that this version has gone home from here, so that it is not brought back over a newer one."""
        self._notes.append(lambda: self._known.update({file.path: (file, then)}))

    def remove(self) -> None:
        remove(self.root)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            while self._notes:
                self._notes.popleft()()
            yield

    def _clear_all_but(self, folders: set[str]) -> None:
        """Leave only those folders, and the files that are known to be as they are listed."""
        known, self._known = self._known, {}
        unvisited = [self.root] if os.path.isdir(self.root) else []
        while unvisited:
            for entry in list(os.scandir(unvisited.pop())):
                home = entry.path[len(self.root) :]
                if home in folders and entry.is_dir(follow_symlinks=False):
                    os.chmod(entry.path, 0o700)
                    unvisited.append(entry.path)
                elif (last := known.get(home)) and last[0] == self.listed.get(home) and _is(entry.path, *last):
                    self._known[home] = last
                else:
                    remove(entry.path)

    def _resolved(self, path: str) -> str:
        """Give the path that this one leads to through the links here, or nothing if that is outside the root."""
        real = os.path.realpath(self.here(path))
        return real[len(self.root) :] or "/" if is_within(real, self.root) else ""

    def _located(self, files: Iterable[File]) -> list[File]:
        """Give the files under the paths that they have behind the links here, less any that would lie outside."""
        located = []
        for file in files:
            folder, name = os.path.split(file.path)
            if path := self._resolved(folder if file.link else file.path):
                located.append(file._replace(path=os.path.join(path, name) if file.link else path))
        return located

    def _has(self, file: File, checkpoint: str = "") -> bool:
        """Say whether this version has been here. A task may have changed it since, except in a checkpoint."""
        path = _normal(file.path)
        known = self._known[path][0] if path in self._known else None
        if known is None or (known.key, known.link) != (file.key, file.link):
            return False
        if checkpoint and is_within(path, checkpoint):
            return known == file and self._is_untouched(path)
        return known == file or not self._is_untouched(path)

    def _is_untouched(self, path: str) -> bool:
        return path in self._known and _is(self.here(path), *self._known[path])

    def _take_out(self, path: str) -> None:
        if self._is_untouched(path):
            remove(self.here(path))
        self._known.pop(path, None)

    def _place_all(self, wanted: dict[str, File], fetch: Fetch, folders_too: bool = False) -> None:
        """Place the versions that have not been here. Folders get their modes and times last."""
        due = [(path, file) for path, file in sorted(wanted.items()) if file.is_folder or not self._has(file)]
        content, folders, now = fetch(blocks_in(file for _, file in due)), [], time.time()
        for path, file in due:
            here = self.root + path
            if not file.is_folder:
                if _is_among(file.link, wanted) or _is_among(file.link, self.listed):
                    self._place(here, file._replace(link=self.root + file.link), content)
                else:
                    self._place(here, file, content)
                self._known[path] = file, _stamp_to_trust(here, now)
                self.versions.note_brought([file])
            elif folders_too or not is_folder(here):
                folders.append((here, file))
                with _room_for(here):
                    if not is_folder(here):
                        remove(here)
                        os.mkdir(here)
        next(content, None)  # This lets the fetch finish.
        for here, file in folders:
            apply_metadata(here, file)

    def _place(self, here: str, file: File, content: Iterator[bytes]) -> None:
        """Replace a file by a rename, since a task may be reading it. Before a job's first task, none is."""
        if not self.job:
            try:
                write_file(here, file, content)
                return
            except OSError as error:
                if here not in (error.filename, error.filename2):  # Otherwise it could not even be created.
                    raise
        remove(partial := f"{self.root}.partial")
        write_file(partial, file, content)
        with _room_for(here):
            if is_folder(here):
                remove(here)
            os.replace(partial, here)


def _is(path: str, file: File, then: Stamp | None) -> bool:
    """Say whether what is at a path is still that version, which had that stamp unless it was too young for one."""
    try:
        if then:
            return has_stamp(os.lstat(path), then)
    except OSError:
        return False
    found = [now for now in Scanner().scan([path]) if is_same_version(now, file)]
    return any(file.mode in (None, now.mode) and file.modified_ns in (None, now.modified_ns) for now in found)


def _stamp_to_trust(path: str, now: float) -> Stamp | None:
    """Give a stamp that any later write will change. One that dates the file to this moment might not."""
    found = stamp(path, follow=False)
    return None if found and abs(now - found.modified_ns / 1e9) < clock_step(found) else found


def _normal(path: str) -> str:
    is_normal = path.startswith("/") and not path.endswith("/") and "/." not in path and "//" not in path
    return path if is_normal else os.path.normpath("/" + path.lstrip("/"))


def _and_up(path: str) -> list[PurePath]:
    return [PurePath(path), *PurePath(path).parents]


def _is_among(link: str, files: dict[str, File]) -> bool:
    """Say whether an absolute link leads to any of the files. Any other, as to /dev/null, means the host's own."""
    if not link.startswith("/"):
        return False
    target = _normal(link)
    behind_a_link = any(str(up) in files and files[str(up)].link for up in _and_up(target))
    return target in files or behind_a_link or (target != "/" and any(is_within(path, target) for path in files))


@contextlib.contextmanager
def _room_for(path: str) -> Iterator[None]:
    """Make the folder above a path, and keep it writable for a moment."""
    folder = os.path.dirname(path)
    if not (is_writable := os.access(folder, os.W_OK)) and not os.path.isdir(folder):
        with _room_for(folder):
            os.makedirs(folder, exist_ok=True)
        is_writable = True
    if is_writable:
        yield
        return
    os.chmod(folder, (mode := os.stat(folder).st_mode) | 0o200)
    try:
        yield
    finally:
        os.chmod(folder, mode)
