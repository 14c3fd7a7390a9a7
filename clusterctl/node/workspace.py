"""A workspace is one job's copy of its project, on a node that does not see the real folder.

It mirrors absolute paths under its own root, so that `../data` means what it does at home. It knows, for each path, the
version that was last both here and at home. Whatever differs from that here is a task's work, which a rescan sends home
(`node/rescan.py`), an update from home leaves alone, and the next job does not find.

A workspace is reset, not made again: a job takes one that no attempt is in, and only what differs is copied. Looking at
every file for that, or after every task, would cost as much as the project is large. So inotify says what tasks have
touched (`data/watcher.py`), and only those paths are looked at.

Paths are those at home, and `here` is a path with the root before it.
"""

import contextlib
import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import Stamp, clock_step, has_stamp, is_folder, remove, stamp, stamp_of, tree
from clusterctl.data.outputs import is_within
from clusterctl.data.reach import Inherited, Reach, has_marker, real_folders
from clusterctl.data.watcher import Watcher
from clusterctl.node.stand_ins import StandIns, opened_untraced
from clusterctl.node.versions import Versions
from clusterctl.protocol.stored import UNREAD, Bounds, Change, File
from clusterctl.trees.checkout import write_content, write_file
from clusterctl.trees.entries import Block, apply_metadata, blocks_in, is_same_version
from clusterctl.trees.listings import bounds_in, files_listed, is_listing
from clusterctl.trees.scan import Scanner

Fetch = Callable[[Iterable[Block]], Iterator[bytes]]


class Known(NamedTuple):
    """A version, and the stamp that it had here. A stamp too young to show a later write has `changed_ns` 0."""

    file: File
    stamp: Stamp | None = None


class Holders(NamedTuple):
    """The paths here that processes have open."""

    writing: Container[str] = ()  # A running task may be in the middle of a change.
    idle: Container[str] = ()  # No task is running, but the next may read on from where the last did.


class Workspace:
    """One copy's files. Its methods block, except those that only take a note. Any thread may call them."""

    def __init__(self, root: Path) -> None:
        self.root = str(root)
        self.spool = str(root.parent)  # Copies of files wait on this disk while they travel.
        self.manifest = ""  # The key of the tree that it was last made to match.
        self.job = 0  # This job was the last to use it.
        self.is_traced = False  # It has had stand-ins in this job.
        self.reach = Reach(Bounds(()))
        self.listed: dict[str, File] = {}  # What that tree has.
        self.known: dict[str, Known] = {}  # The version that was last both here and at home.
        self.unsent: set[str] = set()  # These may have changed, and the next rescan looks at them again.
        self.left_out: dict[str, Stamp | None] = {}  # Changed, but not to go home unless they change again.
        self.emptied: set[int] = set()  # The tracer has seen these inodes opened with O_TRUNC.
        self.appended: set[str] = set()  # It has seen these real paths opened with O_APPEND.
        self.is_watched = False  # It has seen any open at all in this job, so those two can be relied on.
        self.links: dict[str, str] = {}  # These lead to the job's environment, where the project has its own at home.
        self.data_paths: dict[str, str] = {}  # The place of each data set here has its path at home.
        self.versions = Versions()
        self.stand_ins = StandIns(self.root, self._on_filled)
        self.watcher = Watcher(self.root, self.stand_ins.by_path)
        self.lock = threading.Lock()
        self._listings: dict[File, list[File]] = {}
        self._into = ""
        self._just_sent: set[str] = set()
        self._checkpoints: Counter[str] = Counter()  # This many attempts are using each.

    def here(self, path: str) -> str:
        return self.root + _normal(path)

    def remove(self) -> None:
        self.watcher.close()
        remove(self.root)

    # Following the folder at home.

    def reset(self, entries: Sequence[File], fetch: Fetch, folder: str, into: str = "") -> None:
        """Make it a copy of a project's tree and nothing else, for a new job. Only what differs is copied."""
        with self.lock:
            self._into = into
            self._list(entries, fetch, folder)
            is_real = real_folders()
            for path in sorted(self.maybe_changed(self.listed.__contains__) | self.left_out.keys() | self.links.keys()):
                if not (is_real[os.path.dirname(self.root + path)] and self.is_untouched(path)):
                    self._drop(path, is_real)
            known, listed = self.known, self.listed
            for path in [path for path in known if not _can_stay(known[path].file, listed.get(path))]:
                self._drop(path, is_real)
            due = {path: listed[path] for path in listed.keys() - known.keys()}
            self.unsent, self.left_out, self.links, self.versions = set(), {}, {}, Versions()
            self.emptied.clear()
            self.appended.clear()
            self.is_watched = False
            self.stand_ins.keep(known.__contains__)
            self._place_all(due, fetch)
            self._date_folders()
            self.versions.note_brought(each.file for each in known.values())
            self.is_traced = bool(self.stand_ins.by_inode)
            self.watcher.take()
            self.watcher.take_opened()

    def expect_update(self) -> None:
        """Note that a tree is being asked for, which may lack whatever is sent from now on."""
        self._just_sent = set()

    def update(self, entries: Sequence[File], fetch: Fetch, folder: str, holders: Callable[[], Holders]) -> None:
        """Follow what has changed at home. What the job's tasks have changed here, or are writing, stays."""
        with self.lock:
            self._list(entries, fetch, folder)
            known, listed = self.known.copy(), self.listed
            differing = [
                path for path in listed if path not in known or not _is_up_to_date(known[path].file, listed[path])
            ]
            gone = [path for path in known.keys() - listed.keys() if self.reach.may_write(path)]
            held, kept_open = holders() if differing or gone else Holders()

            def is_free(path: str) -> bool:
                return path not in self._just_sent and self.root + path not in held and self._may_replace(path)

            for path in sorted(filter(is_free, gone), reverse=True):
                with contextlib.suppress(OSError):  # A folder that still holds anything stays.
                    if known[path].file.is_folder:
                        os.rmdir(self.root + path)
                    else:
                        os.unlink(self.root + path)
                    del self.known[path]
                    self.versions.forget(path)
            due = {path: listed[path] for path in differing if is_free(path)}
            for path in [path for path in due if self.root + path in kept_open and due[path].key and path in known]:
                self._overwrite(due.pop(path)._replace(path=path), fetch)
            self._place_all(due, fetch, is_free)

    def bring(self, files: Sequence[File], fetch: Fetch, checkpoint: str = "") -> str:
        """Add a task's own files. Its checkpoint becomes just as it is at home, unless another rank is using it.

        Give the checkpoint's real path, for `note_released`.
        """
        with self.lock:
            as_named, files = files, self._located(files)
            top = self.resolved(checkpoint) if checkpoint else ""
            if checkpoint and not top:
                raise OSError(f"the checkpoint {checkpoint} lies behind a link that leads out of the project's copy")
            is_first = bool(top) and self._checkpoints[top] <= 0
            if is_first:
                at_home = {file.path for file in files}
                for path in {*(here[len(self.root) :] for here in tree(self.root + top)), *self._known_within([top])}:
                    if path not in at_home or not self.is_untouched(path):
                        self._drop(path, real_folders())
            elif top:
                files = [file for file in files if not is_within(file.path, top)]
            self._place_all({file.path: file for file in self.lacking(files) if self._may_replace(file.path)}, fetch)
            if is_first:
                self.versions.begin_anew(checkpoint, as_named)
            self._checkpoints[top] += 1
            return top

    def add_missing(self, files: Iterable[File], fetch: Fetch) -> None:
        """Add those of the files that lie where the project does not reach."""
        with self.lock:
            beyond = (file for file in self._located(files) if file.path not in self.listed)
            self._place_all({file.path: file for file in beyond if not os.path.lexists(self.here(file.path))}, fetch)

    def link(self, links: Iterable[tuple[str, str]]) -> None:
        """Have paths that no copy has, such as that of `.venv`, lead to folders of the node's."""
        with self.lock:
            for path, target in links:
                if self.links.get(path) != target and path not in self.known:
                    remove(self.root + path)
                    with _writable_folder_of(self.root + path):
                        os.symlink(target, self.root + path)
                self.links[path] = target

    def lacking(self, files: Iterable[File]) -> list[File]:
        """Give those of the files that have not been here."""
        pairs = ((file, self.known.get(file.path)) for file in files)
        return [file for file, had in pairs if not had or (had.file.key, had.file.link) != (file.key, file.link)]

    # Notes.

    def note_released(self, checkpoint: str) -> None:
        self._checkpoints[checkpoint] -= 1

    def note_sent(self, path: str, file: File | None, then: Stamp | None) -> None:
        """Note that this version, or with None a deletion, has gone home from here."""
        self._just_sent.add(path)
        self.left_out.pop(path, None)
        self.stand_ins.note_replaced(path)
        if file:
            self.known[path] = Known(file._replace(path=path), then)
        else:
            self.known.pop(path, None)

    def _on_filled(self, file: File, then: Stamp | None) -> None:
        if (had := self.known.get(file.path)) and had.file.key == UNREAD:
            self.known[file.path] = Known(file, then)
            self.versions.note_brought([file])

    # Looking.

    def maybe_changed(self, is_entered: Callable[[str], bool]) -> set[str]:
        """Give the paths that may have changed since the last look, and watch the new folders that are entered."""
        paths, tops = self.watcher.take()
        paths, self.unsent = paths | self.unsent, set()
        if any(_has_other_names(self.root + path) for path in paths):  # A hard link's other names have changed too.
            tops.add("")
        paths.update(self._known_within([top for top in tops if not top or top in self.known]))
        folders = [""] if "" in tops else list(tops)
        for folder in folders:
            paths.add(folder)
            if is_folder(self.root + folder) and (not folder or is_entered(folder)):
                self.watcher.watch(folder)
                with contextlib.suppress(OSError):
                    for entry in list(os.scandir(self.root + folder)):
                        path = entry.path[len(self.root) :]
                        if entry.is_dir(follow_symlinks=False):
                            folders.append(path)
                        else:
                            paths.add(path)
        return paths - {""}

    def is_untouched(self, path: str) -> bool:
        """Say whether what is at a path is still the version that is known."""
        try:
            (file, then), found = self.known[path], os.lstat(self.root + path)
        except (KeyError, OSError):
            return False
        if file.is_folder:
            return stat.S_ISDIR(found.st_mode) and file.mode in (None, stat.S_IMODE(found.st_mode))
        if then and then.changed_ns:
            return has_stamp(found, then)
        if found.st_size != file.size:
            return False
        same = [now for now in Scanner().entries([(self.root + path, found)]) if is_same_version(now, file)]
        return any(file.mode in (None, now.mode) and file.modified_ns in (None, now.modified_ns) for now in same)

    def read(self, here: str, scanner: Scanner, copy: bool = False) -> tuple[File, Stamp | None]:
        """Describe what a task has left at a path here, and give a stamp to know it by."""
        if stand_in := self.stand_ins.find(here, found := os.lstat(here)):  # It has been moved there, or the like.
            self.stand_ins.fill(here, stand_in)
            found = os.lstat(here)
        now, file = time.time(), scanner.entry(here, found, copy)
        if not file.link:
            return file, _trusted(stamp_of(found), now)
        for place, path in (*self.data_paths.items(), (self.root, "")):
            if is_within(file.link, place):
                return file._replace(link=path + file.link[len(place) :]), stamp_of(found)
        return file, stamp_of(found)

    def marked_folders(self) -> Inherited[bool]:
        """Say of each folder whether it is, or lies in, an environment or a cache that a task has made."""

        def is_marked(folder: str, is_above: bool) -> bool:
            return is_above or (folder not in self.listed and has_marker(self.root + folder))

        return Inherited(False, is_marked)

    def change(self, path: str, file: File, real: str, found: Stamp | None) -> Change:
        """Describe a new version, which lies at the `real` path. One that was made anew adds to no other."""
        had = self.known.get(real)
        is_rewritten = bool(had and had.stamp and found and had.stamp.inode != found.inode)
        if found and found.inode in self.emptied:
            self.emptied.discard(found.inode)
            is_rewritten = True
        return self.versions.change(path, file._replace(path=path), real)._replace(is_rewritten=is_rewritten)

    def was_appended_to(self, path: str) -> bool:
        return bool(self.appended) and os.path.realpath(self.root + path) in self.appended

    def fill_moved(self, paths: Iterable[str]) -> None:
        """Fill the stand-ins that have left those paths, while their content is still at those paths at home."""
        there = ((self.stand_ins.by_path.get(path), stamp(self.root + path, follow=False)) for path in paths)
        left = {each.stamp.inode for each, now in there if each and not (now and now.inode == each.stamp.inode)}
        if not left:
            return
        for here in tree(self.root):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if (found := os.lstat(here)).st_ino in left and (stand_in := self.stand_ins.find(here, found)):
                    self.stand_ins.fill(here, stand_in)

    def check_opens(self) -> None:
        """Raise if a process that the tracer does not cover has opened a stand-in."""
        for path in self.watcher.take_opened():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                stand_in = self.stand_ins.find(self.root + path, os.lstat(self.root + path))
                if stand_in and not stand_in.was_held:
                    raise opened_untraced(stand_in)

    def _may_replace(self, path: str) -> bool:
        """Say whether a path has nothing that a task has made and that is still to go home."""
        if path in self.left_out and self.left_out[path] == stamp(self.root + path, follow=False):
            return True
        if path in self.known:
            return self.is_untouched(path)
        return not os.path.lexists(self.root + path) and os.path.realpath(self.root + path) == self.root + path

    def _known_within(self, tops: Collection[str]) -> list[str]:
        starts = tuple(f"{top}/" for top in tops)
        return [path for path in self.known.copy() if path.startswith(starts) or path in tops] if tops else []

    def resolved(self, path: str) -> str:
        """Give the path that this one leads to through the links here, or nothing if that is outside the root."""
        real = os.path.realpath(self.here(path))
        if not is_within(real, self.root):
            return ""
        return real[len(self.root) :] or "/"

    def _located(self, files: Iterable[File]) -> list[File]:
        """Give the files under the paths that they have behind the links here, less any that would lie outside."""
        located = []
        for file in files:
            folder, name = os.path.split(file.path)
            if path := self.resolved(folder if file.link else file.path):
                located.append(file._replace(path=os.path.join(path, name) if file.link else path))
        return located

    # Placing.

    def _list(self, entries: Sequence[File], fetch: Fetch, folder: str) -> None:
        """Take in a project's tree, with an entry for each folder that leads to anything in it."""
        listings = {entry: self._listings.get(entry) for entry in entries if is_listing(entry)}
        # The entry with no path has the project's bounds.
        unread = [entry for entry in entries if not entry.path or (entry in listings and not listings[entry])]
        blocks = dict(zip((entry.key for entry in unread), list(fetch(blocks_in(unread))), strict=True))
        self.reach = Reach(bounds_in(entries, blocks.__getitem__))
        self._listings = {each: files or files_listed(each, blocks[each.key]) for each, files in listings.items()}
        own = {_normal(entry.path): entry for entry in entries if entry.path and entry not in listings}
        self.listed = {file.path: file for files in self._listings.values() for file in files} | own
        sent = _with_those_above(path for path in own if own[path].key not in ("", UNREAD))
        self.stand_ins.sent_folders = sent | _with_those_above([f"{folder}/"])
        for path in _with_those_above([*own, *(entry.path for entry in listings), f"{_normal(folder)}/"]):
            self.listed.setdefault(path, File(path, "", 0))
        self.listed.pop("", None)
        # A task with a folder of its own finds what it has written there before under the names that it gave.
        earlier = [path for path in self.listed if path.startswith(f"{self._into}/")] if self._into else []
        self.stand_ins.sources = {folder + path.removeprefix(self._into): path for path in earlier}
        self.listed |= {
            path: self.listed[source]._replace(path=path) for path, source in self.stand_ins.sources.items()
        }

    def _drop(self, path: str, is_real: Inherited[bool]) -> None:
        """Remove a path. Nothing is removed through a link that has taken the place of a folder."""
        if is_real[os.path.dirname(self.root + path)]:
            here = self.root + path
            if is_folder(here) and path in self.listed and self.listed[path].is_folder:
                os.chmod(here, 0o700)
            elif os.path.lexists(here):
                with _writable_folder_of(here):
                    remove(here)
        self.known.pop(path, None)

    def _place_all(self, due: dict[str, File], fetch: Fetch, is_free: Callable[[str], bool] | None = None) -> None:
        """Put those versions in place, unless a path is no longer free by then. Folders get their modes last."""
        paths, now = sorted(due), time.time()
        content, with_stand_ins = fetch(blocks_in(due[path] for path in paths)), set()
        os.makedirs(self.root, exist_ok=True)
        for path in paths:
            file = due[path] if due[path].path == path else due[path]._replace(path=path)
            if file.is_folder:
                self._make_folder(path)
                self.known[path] = Known(file)
            elif found := self._place(file, content, is_free):
                self.known[path] = Known(file, found if file.key == UNREAD or file.link else _trusted(found, now))
                if file.key == UNREAD:
                    with_stand_ins.add(path[: path.rindex("/")])
        next(content, None)  # This lets the fetch finish.
        self.versions.note_brought(self.known[path].file for path in paths if self._has_placed(path, due))
        for folder in {"", *with_stand_ins, *(path for path in paths if due[path].is_folder)}:
            self.watcher.watch(folder, opens=folder in with_stand_ins)
        for path in reversed(paths):
            if due[path].is_folder and due[path].mode is not None:
                apply_metadata(self.root + path, due[path])
        if with_stand_ins:
            self.is_traced = True
        self.stand_ins.settle()

    def _overwrite(self, file: File, fetch: Fetch) -> None:
        """Give a new version to the very file that is here, for the sake of those who have it open."""
        if file.key == UNREAD:
            file = next(iter(self.stand_ins.home.look_up([file.path])), file)
        if file.key != UNREAD:
            os.chmod(here := self.root + file.path, 0o600)
            with open(here, "wb") as emptied:
                write_content(emptied.fileno(), file, content := fetch(blocks_in([file])))
                next(content, None)
            apply_metadata(here, file)
            self.known[file.path] = Known(file, _trusted(stamp_of(os.stat(here)), time.time()))
            self.versions.note_brought([file])

    def _has_placed(self, path: str, due: dict[str, File]) -> bool:
        """Say whether the known version is the one that was due, in all but its path."""
        return path in self.known and self.known[path].file[1:] == due[path][1:]

    def _make_folder(self, path: str) -> None:
        if not is_folder(here := self.root + path):
            with _writable_folder_of(here):
                remove(here)
                os.mkdir(here)

    def _date_folders(self) -> None:
        for path, file in self.listed.items():
            if not file.key and file.is_folder and file.modified_ns is not None:
                os.utime(self.root + path, ns=(file.modified_ns, file.modified_ns))

    def _place(self, file: File, content: Iterator[bytes], is_free: Callable[[str], bool] | None) -> Stamp | None:
        """Replace a file by a rename, since a task may be reading it. Before a job's first task, none is."""
        here = self.root + file.path
        if file.link and _is_among(file.link, self.listed):
            file = file._replace(link=self.root + file.link)
        if not self.job:
            try:
                return self._write(here, file, content)
            except OSError as error:
                if here not in (error.filename, error.filename2):  # Otherwise it could not even be created.
                    remove(here)
                    raise
        remove(partial := f"{self.root}.partial")
        self._write(partial, file, content)
        if is_free and not is_free(file.path):
            return None
        with _writable_folder_of(here):
            if is_folder(here):
                remove(here)
            os.replace(partial, here)
        self.watcher.forget_opens(file.path)  # They were of the file that was there.
        return stamp(here, follow=False)

    def _write(self, path: str, file: File, content: Iterator[bytes]) -> Stamp | None:
        if file.key == UNREAD:
            return self.stand_ins.make(path, file)
        write_file(path, file, content)
        return stamp(path, follow=False)


def _trusted(found: Stamp, now: float) -> Stamp:
    """Clear the time of change in a stamp that is so young that a further write might leave it as it is."""
    is_young = now - found.modified_ns / 1e9 < clock_step(found) and found.modified_ns <= found.changed_ns
    return found._replace(changed_ns=0) if is_young else found


def _can_stay(had: File, wanted: File | None) -> bool:
    """Say whether what an earlier job has left is what a new one is to find."""
    if had is wanted or wanted is None:
        return had is wanted
    if had.is_folder:
        return wanted.is_folder and had.mode == wanted.mode
    if wanted.key == UNREAD and had.key != UNREAD:  # Only the time of its last change at home tells it from another.
        return bool(wanted.changed_ns) and had._replace(key=UNREAD, blocks=()) == wanted
    return had == wanted


def _is_up_to_date(had: File, wanted: File) -> bool:
    if had is wanted or had.is_folder or wanted.is_folder:
        return had.is_folder == wanted.is_folder
    return is_same_version(had, wanted) and wanted.mode in (None, had.mode)


def _has_other_names(path: str) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return found.st_nlink > 1 and stat.S_ISREG(found.st_mode)


def _normal(path: str) -> str:
    is_normal = path.startswith("/") and not path.endswith("/") and "/." not in path and "//" not in path
    return path if is_normal else os.path.normpath("/" + path.lstrip("/"))


def _with_those_above(paths: Iterable[str]) -> set[str]:
    """Give the folders that those paths lie in, at any depth. The outermost is the empty path."""
    folders: set[str] = set()
    for path in paths:
        while path and (path := path[: path.rindex("/")]) not in folders:
            folders.add(path)
    return folders


def _is_among(link: str, files: dict[str, File]) -> bool:
    """Say whether an absolute link leads to any of the files. Any other, as to /dev/null, means the host's own."""
    if not link.startswith("/"):
        return False
    target = _normal(link)
    return target in files or any(files[above].link for above in _with_those_above([target]) if above in files)


@contextlib.contextmanager
def _writable_folder_of(path: str) -> Iterator[None]:
    """Make the folder above a path, and keep it writable for a moment."""
    folder = os.path.dirname(path)
    if not (is_writable := os.access(folder, os.W_OK)) and not os.path.isdir(folder):
        with _writable_folder_of(folder):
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
