"""Landing: putting what a task has changed among the user's own files, without losing either's work.

One rule decides for each path, from three versions: what the job's copy began with, what it has now, and what is here.

    Here it is as the copy began, or as the copy last left it     the change is made
    It equals the new version, and the task did not append        nothing
    Both have only added to the end of a file that was there      the additions are joined
    Anything else                                                 ours stays, and the new one lands beside it

Versions are compared by content. Judging by times instead would take two clocks that agree, and a backup or a `chmod`
for an edit.

A landing has two steps, and a note in a folder of ours says which it is in. First the new files are staged under hidden
names and flushed: if it is killed then, the next landing removes them. Then each is judged and renamed: if it is killed
then, the next one finishes that.

Nobody should see a mix of two versions of a checkpoint folder. So while several of its files change, a finished copy of
hard links takes its place, and then the real folder returns, since a shell may be in it. What others have written into
the copy meanwhile is carried over. A folder that others evidently write in, or that cannot move, is changed in place.
"""

import contextlib
import enum
import functools
import itertools
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from clusterctl.base.files import flush, is_folder, lasting_folder, link_or_copy, remove, size_of, tree
from clusterctl.base.limits import MIB
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import Change, Delivery, File
from clusterctl.trees.checkout import Fetch, write_file
from clusterctl.trees.clashes import BesideNames, NewFolders
from clusterctl.trees.entries import blocks_in, describe, is_same_version, is_version_in, key_of
from clusterctl.trees.journals import database_of, is_database, partners_of
from clusterctl.trees.lent import Lent
from clusterctl.trees.placing import above, exchange, extend, join, make_folder, put, writable
from clusterctl.trees.scan import Scanner, begins_with

_STEPS = _STAGING, _COMMITTED, _FINISHED = ".staging", ".committed", ".finished"
# A file of the user's that a task replaces without declaring it is kept if it is this small, as source code is.
_KEPT_BYTES = MIB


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
        self.delivery = delivery
        self._checkpoint = delivery.whole  # Its path, if the delivery is one.
        self._new_folders = NewFolders(kept_folder(notes, delivery.job))
        changes = self._new_folders.redirected(delivery.changes) if delivery.is_rescan else delivery.changes
        self._changes = {change.path: change for change in sorted(changes, key=lambda change: change.path)}
        self._is_finished = self._note(_FINISHED).exists()
        self.is_resumed = self._is_finished or self._note(_COMMITTED).exists()  # An earlier try has begun to commit.
        self._besides = BesideNames(kept_folder(notes, delivery.job) / ".beside", id, delivery.job)
        self._read: dict[tuple[int, int, int], File] = {}  # By inode, size and time.
        self._made: set[str] = set()  # These folders were not here.
        self._listed: dict[str, list[str]] = {}  # By folder, the changes' paths at or above it.
        self._hidden_names: dict[str, str] = {}
        self._unflushed: set[str] = set()

    @classmethod
    def interrupted(cls, notes: Path) -> Iterator["Landing"]:
        """Give the landings that have a note. Nobody else may be landing."""
        for note in sorted(note for step in _STEPS for note in notes.glob(f"*{step}")):
            try:
                yield cls(notes, note.stem, unpack(note.read_bytes(), Delivery))
            except Malformed:  # The power failed before anything was flushed.
                note.unlink()

    def stage(self, fetch: Fetch) -> None:
        """Write the new files under hidden names, unless an earlier try has got further."""
        if self.is_resumed:
            return
        changes = list(self._changes.values())
        if not self._checkpoint or Verdict.CLASH not in self._verdicts():  # One that clashes is needed in full.
            changes = [change for change in changes if change.is_real or not os.path.lexists(change.path)]
        files = [change.new._replace(path=change.path) for change in changes if change.new]
        here = Lent()
        for change in changes:
            if change.bases and os.path.isfile(change.path):
                here.add_file(change.bases[-1], change.path)
        lasting_folder(self._notes)
        self._note(_STAGING).write_bytes(pack(self.delivery))
        content, now = fetch(blocks_in(files), here), time.time_ns()
        with self._writable():
            if self._checkpoint:
                with _errors_naming(self._checkpoint):
                    self._make_folder(self._staging_folder)
            for file in files:
                with _errors_naming(file.path):
                    # A host's clock may be ahead, and `make` would trust such a file for too long.
                    self._stage(file._replace(modified_ns=file.modified_ns and min(file.modified_ns, now)), content)
        self._unflushed.add(str(self._note(_STAGING)))
        self._flush()

    def commit(self) -> list[str]:
        """Put the staged files in place. Give the paths of those that have landed beside something of the user's.

        A file that cannot land holds up no other. Its error is raised last, and another try takes up what is left.
        """
        if not self._is_finished:
            if not self.is_resumed:
                self._note(_STAGING).replace(self._note(_COMMITTED))
                flush([self._notes])
            self._read.clear()
            top, root = self._changes.get(self._checkpoint), self._checkpoint
            with self._writable():
                if top and top.new and top.new.is_folder:
                    with _errors_naming(root):
                        root = self._commit_folder(top)
                else:
                    self._apply_all(root)
                self._unstage()
            self._set_modes(root)
            self._flush()
            self._new_folders.settle(self._changes.values(), self._besides.names.copy(), self._besides.name)
            self._note(_COMMITTED).replace(self._note(_FINISHED))
            self._is_finished = True
        return self._besides.written() if self.is_resumed or self._besides.names else []

    def forget(self) -> None:
        """End it, once its sender will not ask again. Whatever is only staged is removed."""
        if not self._is_finished:
            with self._writable():
                self._unstage()
        for step in _STEPS:
            self._note(step).unlink(missing_ok=True)

    # The rule. A change's `place` is its path, except while its checkpoint folder has another name.

    def _judge(self, change: Change, place: str) -> Verdict:
        new = change.new
        try:
            found = os.lstat(place)
        except (FileNotFoundError, NotADirectoryError):
            found = None
        if (link := self._link_above(change, place)) and (self._checkpoint or not new or new.is_folder):
            return Verdict.MAKE if new and link.is_folder else Verdict.NOTHING
        if found is None:
            return Verdict.MAKE if new else Verdict.NOTHING
        if stat.S_ISDIR(found.st_mode):
            if new is None:
                return Verdict.MAKE if any(base.is_folder for base in change.bases) else Verdict.NOTHING
            if new.is_folder:
                return Verdict.NOTHING
            return Verdict.MAKE if self._is_cleared(change, place) else Verdict.CLASH
        if new and new.is_folder and not self._checkpoint and os.path.isdir(place):
            return Verdict.NOTHING  # The task has written through a link.
        ours = self._version(place, found, change)
        if not ours.is_folder and any(is_same_version(ours, base) for base in change.bases):
            return Verdict.MAKE
        if new is None:
            return Verdict.NOTHING
        if not ours.is_folder and is_same_version(ours, new) and not change.is_appended:
            return Verdict.CLASH if change.is_unwatched and ours.key and self._can_join(change) else Verdict.NOTHING
        return Verdict.JOIN if ours.key and self._can_join(change) else Verdict.CLASH

    def _version(self, place: str, found: os.stat_result, change: Change) -> File:
        """Describe what is here. It is read only if it could be one of the change's versions."""
        ours, key = describe(place, found), (found.st_ino, found.st_size, found.st_mtime_ns)
        versions = filter(None, (*change.bases, change.new))
        if key not in self._read and any(version.size == ours.size and version.key for version in versions):
            with contextlib.suppress(PermissionError):
                self._read[key] = Scanner().entry(place, found)
        return self._read.get(key, ours)

    def _link_above(self, change: Change, place: str) -> File | None:
        """Give what the delivery makes of a link that is above a place, unless that is merely written through."""
        for path in self._listed_above(change.path):
            new, folder = self._changes[path].new, place[: len(path) - len(change.path)]
            if new and (new.link or self._checkpoint) and os.path.islink(folder):
                return new
        return None

    def _is_cleared(self, change: Change, folder: str) -> bool:
        """Say whether the delivery leaves nothing in a folder but empty ones."""
        for place in itertools.islice(tree(folder), 1, None):
            inner = self._changes.get(change.path + place[len(folder) :])
            if inner and inner.new:
                return False
            if not is_folder(place) and not (inner and self._judge(inner, place) is Verdict.MAKE):
                return False
        return os.access(folder, os.R_OK)

    def _can_join(self, change: Change) -> bool:
        """Say whether both sides have only added to a file. The files in a checkpoint's folder are never joined."""
        if change.origin is None or change.is_rewritten or (self._checkpoint and change.path != self._checkpoint):
            return False
        new, origin = self._hidden(change.path), change.origin
        return all(begins_with(*pair) for pair in ((change.path, origin), (new, origin), (new, change.bases[-1])))

    def _would_mix(self, change: Change, verdict: Verdict) -> bool:
        """Say whether a change would pair one writer's database with another's journal."""
        if change.new and not change.new.size:
            return False
        database = database_of(change.path)
        is_mixed = verdict is Verdict.JOIN or any(
            self._is_another_writers(path, change) for path in partners_of(change.path)
        )
        return is_mixed and os.path.isfile(database) and is_database(database)

    def _is_another_writers(self, partner: str, change: Change) -> bool:
        """Say whether a change's partner is here in a version that the copy has never had."""
        if not os.path.isfile(partner) or not (found := os.lstat(partner)).st_size:
            return False
        own = self._changes.get(partner, Change(partner, None))
        own = own._replace(earlier=[*change.partners, *own.earlier])
        return not is_version_in(self._version(partner, found, own), own)

    def _verdicts(self) -> list[Verdict]:
        return [self._judge(change, path) for path, change in self._changes.items() if change.is_real]

    def _blocker(self, path: str) -> str:
        """Give the file that is here where the delivery has a folder above that path, if there is one."""
        if os.path.isdir(os.path.dirname(path)):
            return ""
        return next(
            (each for each in self._listed_above(path) if not os.path.isdir(each) and os.path.lexists(each)), ""
        )

    def _listed_above(self, path: str) -> list[str]:
        if (folder := path.rpartition("/")[0]) not in self._listed:
            self._listed[folder] = [each for each in above(path) if each in self._changes]
        return self._listed[folder]

    # A file at a time.

    def _stage(self, file: File, content: Iterator[bytes]) -> None:
        blocker = "" if self._checkpoint else self._blocker(file.path)
        if not file.is_folder:
            folder = self._staging_folder if self._checkpoint else os.path.dirname(blocker or file.path)
            self._make_folder(folder)
            remove(hidden := os.path.join(folder, self._hidden_name(file.path)))
            write_file(hidden, file, content)
            self._unflushed.add(hidden)
        elif not self._checkpoint and not blocker and not os.path.lexists(file.path):
            self._make_folder(file.path, file)

    def _apply_all(self, root: str) -> None:
        """Deletions clear the way. Links come last, so that nothing is written through one that nobody has checked."""
        changes, errors = list(self._changes.values()), []
        deletions = [change for change in reversed(changes) if change.new is None]
        links = [change for change in reversed(changes) if change.new and change.new.link]
        for change in (*deletions, *(change for change in changes if change.new and not change.new.link), *links):
            try:
                with _errors_naming(change.path):
                    self._apply(change, root + change.path[len(self._checkpoint) :])
            except OSError as error:
                errors.append(error)
        self._flush()
        if errors:
            raise errors[0]

    def _apply(self, change: Change, place: str) -> None:
        new, hidden = change.new, self._hidden(change.path)
        if new and not new.is_folder and not os.path.lexists(hidden):
            if self.is_resumed:  # An earlier try may have renamed it, and not flushed its folder.
                self._unflushed.add(os.path.dirname(place))
            return
        verdict = self._judge(change, place)
        if verdict in (Verdict.MAKE, Verdict.JOIN) and not self._checkpoint and self._would_mix(change, verdict):
            verdict = Verdict.CLASH if new else Verdict.NOTHING
        if new and not self._checkpoint and (blocker := self._blocker(place)):
            self._put(change, self._besides.name(blocker, change.node) + place[len(blocker) :])
        elif self._extends(change, hidden, verdict):
            os.unlink(hidden)
        elif verdict is Verdict.MAKE:
            if os.path.lexists(place) and (new is None or new.is_folder or is_folder(place)):
                self._delete(change, place)
            elif self.delivery.is_rescan and os.path.isfile(place) and os.path.getsize(place) <= _KEPT_BYTES:
                self._keep(change, place)
            self._put(change, place)
        elif verdict is Verdict.JOIN:
            join(hidden, place, change.bases[-1].size, self.is_resumed)
            os.unlink(hidden)
        elif verdict is Verdict.CLASH and change.is_real:
            beside = self._besides.name(change.path, change.node, functools.partial(self._may_replace, change))
            if new and os.path.lexists(beside) and new.is_folder != is_folder(beside):
                remove(beside)
            self._put(change, beside)
        self._unflushed.add(os.path.dirname(place))

    def _may_replace(self, change: Change, beside: str) -> bool:
        """Say whether a file that has landed beside another may go. A rescan's may hold lines found nowhere else."""
        if not self.delivery.is_rescan or not stat.S_ISREG((found := os.lstat(beside)).st_mode):
            return True
        return is_version_in(self._version(beside, found, change), change)

    def _extends(self, change: Change, hidden: str, verdict: Verdict) -> bool:
        """Append a rescan's addition in place, for those who follow the file. An earlier try may have added a part."""
        if not self.delivery.is_rescan or self._checkpoint or change.is_rewritten or not change.bases:
            return False
        if verdict is not Verdict.MAKE and not self.is_resumed:
            return False
        return extend(hidden, change.path, min(base.size for base in change.bases), self.is_resumed)

    def _put(self, change: Change, place: str) -> None:
        if change.new and change.new.is_folder:
            self._make_folder(place, change.new._replace(path=change.path))
        elif change.new:
            self._make_folder(os.path.dirname(place))
            put(self._hidden(change.path), place)

    def _delete(self, change: Change, place: str) -> None:
        if is_folder(place):
            folders = list(tree(place)) if change.new else [place]
            for folder in reversed(folders):
                with contextlib.suppress(OSError):  # It stays while it holds anything.
                    os.rmdir(folder)
            return
        self._keep(change, place)
        os.unlink(place)

    def _keep(self, change: Change, place: str) -> None:
        """Keep a file that is about to go, if it is the user's own."""
        if change.origin and change.bases[-1] == change.origin:
            kept = f"{kept_folder(self._notes, self.delivery.job)}{change.path}"
            # If the other kind has been kept at this path, that was the user's, and this is the job's own.
            is_own = is_folder(kept) or any(map(os.path.isfile, above(kept)))
            if not is_own and (not os.path.lexists(kept) or size_of(Path(kept)) != size_of(Path(place))):
                os.makedirs(os.path.dirname(kept), exist_ok=True)
                remove(kept)
                link_or_copy(place, kept)

    def _make_folder(self, place: str, like: File | None = None) -> None:
        grown = make_folder(place, like)
        self._unflushed.update(grown, [place])
        if grown and like:
            self._made.add(like.path)

    def _set_modes(self, root: str) -> None:
        """Give folders their modes, now that they are full. One whose mode has changed here keeps that."""
        for path, change in reversed(self._changes.items()):
            new, place = change.new, root + path[len(self._checkpoint) :]
            if not new or not new.is_folder or new.mode is None or self._link_above(change, place):
                continue
            modes = [base.mode for base in change.bases if base.is_folder]
            if path in self._made or not modes:
                modes = [new.mode | 0o700]
            with contextlib.suppress(OSError):  # It may be another user's.
                mode = stat.S_IMODE(os.stat(place).st_mode)
                if os.path.isdir(place) and mode != new.mode and mode in modes and new.mode != modes[-1]:
                    os.chmod(place, new.mode)
                    self._unflushed.add(place)

    def _writable(self) -> contextlib.AbstractContextManager[None]:
        return writable(map(os.path.dirname, self._changes))

    def _flush(self) -> None:
        flush(filter(os.path.lexists, self._unflushed))
        self._unflushed.clear()

    # A checkpoint folder.

    def _commit_folder(self, top: Change) -> str:
        """Land a checkpoint that is a folder, and give the path at which it has landed."""
        whole, staging = self._checkpoint, self._staging_folder
        if not os.path.isdir(staging):
            return whole
        self._carry_over(top)
        verdicts = self._verdicts()
        if Verdict.CLASH in verdicts:
            return self._build(top, self._besides.name(whole, top.node))
        if not is_folder(whole):
            return self._build(top, whole)
        are_others_files = (path not in self._changes and not is_folder(path) for path in tree(whole))
        if verdicts.count(Verdict.MAKE) < 2 or any(are_others_files):
            self._apply_all(whole)
            return whole
        copy, aside = os.path.join(staging, "copy"), os.path.join(staging, "aside")
        try:
            with contextlib.suppress(OSError):  # The disk has no hard links, or the folder is a mount point.
                shutil.copytree(whole, copy, symlinks=True, copy_function=os.link)
                self._unflushed.update(filter(is_folder, (staging, *tree(copy))))
                self._apply_all(copy)
                exchange(copy, whole, aside)
                self._apply_all(copy)  # That name now has the real folder.
                exchange(copy, whole, aside)
                return whole
        finally:
            self._carry_over(top)
        self._apply_all(whole)
        return whole

    def _build(self, top: Change, target: str) -> str:
        """Make all of the checkpoint under a hidden name, and rename it."""
        new, old = (os.path.join(self._staging_folder, name) for name in ("new", "old"))
        remove(new)
        remove(old)
        for path, change in sorted(self._changes.items(), key=lambda each: bool(each[1].new and each[1].new.link)):
            place, hidden = new + path[len(self._checkpoint) :], self._hidden(path)
            if change.new and change.new.is_folder:
                self._put(change, place)
            elif change.new and not self._link_above(change, place):
                self._make_folder(os.path.dirname(place))
                link_or_copy(hidden if os.path.lexists(hidden) else path, place)
                self._unflushed.add(place)
        self._flush()
        if target == self._checkpoint and os.path.lexists(target):
            self._delete(top, target)
        elif os.path.lexists(target):
            shutil.move(target, old)
        shutil.move(new, target)
        flush([os.path.dirname(target)])
        return target

    def _carry_over(self, top: Change) -> None:
        """Remove the folder that is not in the checkpoint's place, but first take from it what others have written."""
        copy, aside = (os.path.join(self._staging_folder, name) for name in ("copy", "aside"))
        if is_folder(aside) and not os.path.lexists(self._checkpoint):
            os.rename(aside, self._checkpoint)
        for folder in filter(is_folder, (aside, copy)):
            unplaced = set(map(self._hidden_name, self._changes))
            for place in list(tree(folder)):
                path, found = self._checkpoint + place[len(folder) :], os.lstat(place)
                if os.path.basename(place) in unplaced:
                    continue
                if not stat.S_ISDIR(found.st_mode) and not self._is_known(path, place, found):
                    self._make_folder(os.path.dirname(path))
                    os.rename(place, self._besides.name(path, top.node) if os.path.lexists(path) else path)
                elif stat.S_ISDIR(found.st_mode) and path not in self._changes:
                    self._make_folder(path)
            self._flush()
            remove(folder)

    def _is_known(self, path: str, place: str, found: os.stat_result) -> bool:
        """Say whether the file at a place is the one at that path, or a version that the delivery has for it."""
        if os.path.lexists(path) and os.path.samestat(found, os.lstat(path)):
            return True
        change = self._changes.get(path, Change(path, None))
        if is_version_in(self._version(place, found, change), change):
            return True
        return any(is_same_version(Scanner().entry(place, found), each) for each in Scanner().scan([path]))

    # Names.

    def _note(self, step: str) -> Path:
        return self._notes / f"{self.id}{step}"

    @functools.cached_property
    def _staging_folder(self) -> str:
        folder = self._checkpoint if os.path.ismount(self._checkpoint) else os.path.dirname(self._checkpoint)
        return os.path.join(folder, self._hidden_name("staging"))

    def _hidden(self, path: str) -> str:
        """Give the name under which a file is staged: with its checkpoint, or beside it or what was in its way."""
        name = self._hidden_name(path)
        if self._checkpoint:
            return os.path.join(self._staging_folder, name)
        is_staged = (new := self._changes[path].new) and not new.is_folder
        nearby = (path, *self._listed_above(path)) if is_staged else [path]
        places = [f"{each.rpartition('/')[0]}/{name}" for each in nearby]
        return next(filter(os.path.lexists, places), places[0])

    def _hidden_name(self, path: str) -> str:
        if path not in self._hidden_names:
            self._hidden_names[path] = f".clusterctl-{key_of(os.fsencode(self.id + path))[2:18]}"
        return self._hidden_names[path]

    def _unstage(self) -> None:
        if self._checkpoint:
            staging = self._staging_folder
            remove(spent := os.path.join(os.path.dirname(staging), self._hidden_name("spent")))
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.rename(staging, spent)  # In one step, since a part would pass for all of it.
            remove(spent)
            self._unflushed.add(os.path.dirname(staging))
        else:
            for path in self._changes:
                if os.path.lexists(hidden := self._hidden(path)):
                    remove(hidden)
                    self._unflushed.add(os.path.dirname(hidden))


def kept_folder(notes: Path, job: int) -> Path:
    """Give the folder that has the user's files which a job has deleted, under their whole paths.

    It is removed with its job, so what else has to be remembered of that job's landings is there too, in hidden files.
    """
    return notes / "deleted" / str(job)


@contextlib.contextmanager
def _errors_naming(path: str) -> Iterator[None]:
    """Have an error of the disk name the output, and not a hidden file or nothing."""
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, error.strerror, path) from None
