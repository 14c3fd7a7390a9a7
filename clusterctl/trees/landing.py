"""Landing: putting what a task has changed among the user's own files, without losing either's work.

One rule decides for each path, from three versions: what the job's copy began with, what it has now, and what is here.

    Here it is as the copy began, or as the copy last left it     the change is made
    It equals the new version                                     nothing
    Both have only added to the end of a file that was there      the additions are joined
    Anything else                                                 ours stays, and the new one lands beside it

Versions are compared by content. Judging by times instead would take two clocks that agree, and a backup or a `chmod`
for an edit.

A landing has two steps, and a note in a folder of ours says which it is in. First the new files are staged under hidden
names and flushed: if it is killed then, the next landing removes them. Then each is judged and renamed: if it is killed
then, the next one finishes that. A checkpoint folder is rebuilt beside the real one and exchanged with it in one step,
so nobody ever sees a mix of two versions.
"""

import contextlib
import enum
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from clusterctl.base import system
from clusterctl.base.files import (
    NAME_MAX_BYTES,
    flush,
    folders_to_gain,
    is_folder,
    lasting_folder,
    link_or_copy,
    remove,
    tree,
)
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import UNREAD, Change, Delivery, File
from clusterctl.trees.checkout import write_file
from clusterctl.trees.entries import Block, apply_metadata, blocks_in, describe, is_same_version, key_of, with_content
from clusterctl.trees.scan import Scanner, StampIndex, read_blocks

_STAGING, _COMMITTED = ".staging", ".committed"


class Verdict(enum.Enum):
    MAKE = enum.auto()
    NOTHING = enum.auto()
    JOIN = enum.auto()
    CLASH = enum.auto()


class Landing:
    """One delivery on its way into place. Its id must be the same whenever it is tried again."""

    def __init__(self, notes: Path, id: str, delivery: Delivery) -> None:
        """`notes` is our folder of landings. Deleted files of the user's are kept there, until their job is removed."""
        self._notes = notes
        self.id = id
        self._delivery = delivery
        self._index = StampIndex()
        self.is_resumed = self._note(_COMMITTED).exists()  # An earlier try has begun to put it in place.
        self._is_finished = False

    @classmethod
    def interrupted(cls, notes: Path) -> Iterator["Landing"]:
        """Give the landings that have a note. Nobody else may be landing."""
        for note in sorted([*notes.glob(f"*{_STAGING}"), *notes.glob(f"*{_COMMITTED}")]):
            try:
                yield cls(notes, note.stem, unpack(note.read_bytes(), Delivery))
            except Malformed:  # The power failed before anything was flushed.
                note.unlink()

    def stage(self, fetch: Callable[[Iterable[Block]], Iterator[bytes]]) -> None:
        """Write the new files under hidden names, unless an earlier try has got further."""
        if self.is_resumed:
            return
        changes = self._delivery.changes
        if not self._delivery.whole or not self._clashes():
            changes = [change for change in changes if change.is_real or not os.path.lexists(change.path)]
        files = [change.new._replace(path=change.path) for change in changes if change.new]
        lasting_folder(self._notes)
        self._note(_STAGING).write_bytes(pack(self._delivery))
        content, now, staged = fetch(blocks_in(files)), time.time_ns(), []
        folders: set[str] = set()
        if self._delivery.whole:
            with _naming(self._delivery.whole):
                _make_folder(File(self._staging_folder(), "", 0), folders)
        for file in files:
            with _naming(file.path):
                if file.is_folder and not self._delivery.whole:
                    _make_folder(file, folders)
                elif not file.is_folder:
                    staged.append(hidden := self._hidden(file.path))
                    _make_folder(File(os.path.dirname(hidden), "", 0), folders)
                    remove(hidden)
                    # A host's clock may be ahead, and `make` would trust such a file for too long.
                    modified = file.modified_ns and min(file.modified_ns, now)
                    write_file(hidden, file._replace(modified_ns=modified), content)
        flush([*staged, *folders, self._note(_STAGING)])

    def commit(self) -> list[str]:
        """Put the staged files in place. Give the paths of those that have landed beside something of the user's."""
        if not self.is_resumed:
            self._note(_STAGING).replace(self._note(_COMMITTED))
            flush([self._notes])
        whole, changes = self._delivery.whole, self._delivery.changes
        if tops := [change for change in changes if change.path == whole and change.new and change.new.is_folder]:
            with _naming(whole):
                self._swap_in(whole, self._beside(tops[0]))
        else:
            for change in sorted(changes, key=lambda change: change.path, reverse=True):
                with _naming(change.path):
                    self._apply(change)
            tops = list(changes)
        self._unstage()
        flush(filter(os.path.isdir, {os.path.dirname(change.path) for change in tops}))
        self._is_finished = True
        return list(filter(os.path.lexists, map(self._beside, tops)))

    def forget(self) -> None:
        """End it, once its sender will not ask again. Whatever is only staged is removed."""
        if not self._is_finished:
            self._unstage()
        for step in _STAGING, _COMMITTED:
            self._note(step).unlink(missing_ok=True)

    # The rule.

    def _judge(self, change: Change) -> Verdict:
        try:
            found = os.lstat(change.path)
        except (FileNotFoundError, NotADirectoryError):
            return Verdict.MAKE if change.new else Verdict.NOTHING
        ours = describe(change.path, found)
        if any(version.size == ours.size and version.key for version in filter(None, (*change.bases, change.new))):
            with contextlib.suppress(PermissionError):
                ours = Scanner(self._index).entry(change.path, found)
        if any(is_same_version(ours, base) for base in change.bases):
            return Verdict.MAKE
        if change.new is None or is_same_version(ours, change.new):
            return Verdict.NOTHING
        return Verdict.JOIN if ours.key and self._can_join(change) else Verdict.CLASH

    def _can_join(self, change: Change) -> bool:
        new, origin = self._hidden(change.path), change.origin
        if origin is None or change.path != (self._delivery.whole or change.path):
            return False
        return all(_begins_with(*pair) for pair in ((change.path, origin), (new, origin), (new, change.bases[-1])))

    def _clashes(self) -> bool:
        return any(self._judge(change) is Verdict.CLASH for change in self._delivery.changes if change.is_real)

    # A file at a time.

    def _apply(self, change: Change) -> None:
        hidden = self._hidden(change.path)
        if change.new is None:
            if self._judge(change) is Verdict.MAKE:
                self._delete(change, change.path)
        elif not change.new.is_folder and os.path.lexists(hidden):
            verdict = self._judge(change)
            if verdict is Verdict.MAKE and not is_folder(change.path):
                os.replace(hidden, change.path)
            elif verdict is Verdict.JOIN:
                self._join(hidden, change.path, change.bases[-1].size)
            elif verdict is not Verdict.NOTHING:
                os.replace(hidden, self._beside(change))

    def _join(self, hidden: str, path: str, start: int) -> None:
        """Append in place, since another program may be appending too."""
        with open(hidden, "rb") as new, open(path, "a+b") as ours:
            new.seek(start)
            if not (self.is_resumed and _ends_with(ours, new)):
                shutil.copyfileobj(new, ours)
        flush([path])
        os.unlink(hidden)

    def _delete(self, change: Change, path: str) -> None:
        if is_folder(path):
            with contextlib.suppress(OSError):  # It stays while it holds anything.
                os.rmdir(path)
            return
        if change.origin and change.bases[-1] == change.origin:
            kept = f"{kept_folder(self._notes, self._delivery.job)}{change.path}"
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            remove(kept)
            link_or_copy(path, kept)
        os.unlink(path)

    # A checkpoint folder.

    def _swap_in(self, whole: str, beside: str) -> None:
        """Build the folder anew from hard links, and exchange it with the one that is there."""
        if not os.path.isdir(self._staging_folder()):
            return
        new, changes = os.path.join(self._staging_folder(), "new"), self._delivery.changes
        old = {whole: f"{new}-was-whole", beside: f"{new}-was-beside"}
        for target, path in old.items():
            if os.path.lexists(path) and not os.path.lexists(target):  # It was killed between the two renames below.
                os.rename(path, target)
            remove(path)
        clashes = self._clashes()
        target = beside if clashes else whole
        remove(new)
        if is_folder(whole) and not clashes:
            shutil.copytree(whole, new, symlinks=True, copy_function=link_or_copy)
        for change in sorted(changes, key=lambda change: change.path):
            place, hidden = new + change.path[len(whole) :], self._hidden(change.path)
            if change.new and change.new.is_folder:
                _make_folder(change.new._replace(path=place), set())
            elif change.new and (clashes or (os.path.lexists(hidden) and self._judge(change) is Verdict.MAKE)):
                remove(place)
                link_or_copy(hidden if os.path.lexists(hidden) else change.path, place)
        for change in sorted(changes, key=lambda change: change.path, reverse=True):
            if change.new is None and not clashes and self._judge(change) is Verdict.MAKE:
                self._delete(change, new + change.path[len(whole) :])
        flush(tree(new))
        if not os.path.lexists(target):
            os.rename(new, target)
        elif not system.swap(new, target):
            os.rename(target, old[target])
            os.rename(new, target)
        flush([os.path.dirname(target)])

    # Names.

    def _note(self, step: str) -> Path:
        return self._notes / f"{self.id}{step}"

    def _staging_folder(self) -> str:
        whole = self._delivery.whole
        return os.path.join(os.path.dirname(whole), self._hidden_name(whole))

    def _hidden(self, path: str) -> str:
        """Give the name under which a file is staged: beside it, or with the rest of its checkpoint."""
        folder = self._staging_folder() if self._delivery.whole else os.path.dirname(path)
        return os.path.join(folder, self._hidden_name(path))

    def _hidden_name(self, path: str) -> str:
        return f".clusterctl-{key_of(os.fsencode(self.id + path))[2:18]}"

    def _beside(self, change: Change) -> str:
        folder, name = os.path.split(change.path)
        suffix = f".job{self._delivery.job}.{change.node}".replace("/", "_").rstrip(".")
        return os.path.join(folder, os.fsdecode(os.fsencode(name)[: NAME_MAX_BYTES - len(suffix.encode())]) + suffix)

    def _unstage(self) -> None:
        if self._delivery.whole:
            remove(self._spent_folder())
            with contextlib.suppress(FileNotFoundError):  # In one step, since a part would pass for all of it.
                os.rename(self._staging_folder(), self._spent_folder())
            remove(self._spent_folder())
        else:
            for change in self._delivery.changes:
                remove(self._hidden(change.path))

    def _spent_folder(self) -> str:
        return os.path.join(os.path.dirname(self._delivery.whole), self._hidden_name("spent"))


def kept_folder(notes: Path, job: int) -> Path:
    """Give the folder that has the user's files which a job has deleted, under their whole paths."""
    return notes / "deleted" / str(job)


def _make_folder(folder: File, made: set[str]) -> None:
    if folder.path not in made and not os.path.isdir(folder.path):
        made.update(folders_to_gain(folder.path))
        os.makedirs(folder.path)
        if folder.mode is not None:
            apply_metadata(folder.path, folder._replace(mode=folder.mode | 0o700))
    made.add(folder.path)


def _begins_with(path: str, version: File) -> bool:
    if version.key in ("", UNREAD) or os.path.islink(path) or not os.path.isfile(path):
        return False
    return os.path.getsize(path) >= version.size and with_content(version, read_blocks(path, version.size)) == version


def _ends_with(file: BinaryIO, rest: BinaryIO) -> bool:
    """Say whether a file ends with what is left to read of another, which stays where it is."""
    start, tail = rest.tell(), rest.read()
    rest.seek(start)
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(tail)))
    return file.read() == tail


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Have an error of the disk name the output, and not a hidden file or nothing."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) if error.errno else error from None
