"""A client whose head is on another machine pushes there what tasks will read, and collects what they have written."""

import contextlib
import filecmp
import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import Stamp, current_umask, hidden_name, is_folder, private_folder, remove, stamp, tree
from clusterctl.client.blobs import FileRange
from clusterctl.client.connection import Connection
from clusterctl.data.blobs import apply_metadata, checked, describe
from clusterctl.data.datasets import entries
from clusterctl.data.outputs import is_within
from clusterctl.data.snapshots import version_key
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import home
from clusterctl.protocol.client import Data, GetClusterId, JobStatus
from clusterctl.protocol.codec import pack, unpack_all
from clusterctl.protocol.mirror import Listing, ListOutputs, Push, WaitingOutputs
from clusterctl.protocol.stored import CHECKPOINT, File, Output

_FILES_PER_PUSH = 1000
# Outputs that keep changing while they are pulled, as a running task's checkpoint may, are asked for this often.
_ATTEMPTS = 5


class _Landed(NamedTuple):
    """An output has been put in place. This is a stored format."""

    path: str
    theirs: File  # This is how the head has it.
    ours: Stamp | None  # It looked so here afterwards. With None, the head has been told that it has changed since.


class MirrorClient:
    """This remembers what has landed here, so that no output is taken twice or mistaken for the user's own work."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._log = home() / "remotes" / f"{checked(connection.ask(GetClusterId(), Data).data.decode())}.landed"
        earlier = unpack_all(self._log.read_bytes(), _Landed) if self._log.exists() else ()
        self._landed = {each.path: each for each in earlier}
        self._pushed: dict[str, Stamp | None] = {}  # Each of these files was pushed with that stamp.
        self._doomed: dict[str, Stamp | None] = {}  # A call that is to write each of these found it so.
        self._places: dict[int, int] = {}  # Each job's outputs have been collected up to there.
        self._lock = threading.RLock()

    # Pushing.

    def push(self, paths: Iterable[str], outputs: Iterable[Output], whole: bool) -> None:
        """Give the head these files and folders as they are now, and what it needs to know of anchored outputs.

        It is also told of the outputs that have landed and changed since: all if `whole`, or else those at these paths.
        """
        plain = [output for output in outputs if not output.glob]
        tops = list(dict.fromkeys([*paths, *(output.pattern for output in plain if output.role == CHECKPOINT)]))
        links = [_link_at(output.pattern) for output in plain if os.path.islink(output.pattern)]
        with self._lock:
            self._doomed |= {path: stamp(path, False) for each in plain if not whole for path in tree(each.pattern)}
            known = self._landed.values() if whole else filter(None, map(self._landed.get, tops))
            changed = [each for each in known if each.ours and _has_changed(each)]
            tops += [each.path for each in changed]
            stamps = {top: stamp(top) for top in tops}
            tops = [top for top in stamps if os.path.isdir(top) or self._pushed.get(top, ()) != stamps[top]]
            absent = [top for top in tops if not stamps[top]]
            question = Push(self._connection.holder, (), (), absent, [each.theirs for each in changed], links)
            try:
                self._send(question, (file for top in tops if stamps[top] for file in _files_in(top)))
            except OSError as error:
                raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
            self._note([each._replace(ours=None) for each in changed])
            self._pushed |= stamps

    def _send(self, question: Push, files: Iterator[File]) -> None:
        while (page := list(islice(files, _FILES_PER_PUSH))) or question.absent or question.discarded or question.links:
            listings = [Listing(file.path, os.listdir(file.path)) for file in page if file.is_folder]
            blobs = {file.key: [FileRange(Path(file.path), 0, file.size)] for file in page if file.key}
            self._connection.offer(blobs, question._replace(files=page, listings=listings))
            question = Push(question.holder, ())

    # Collecting.

    def waiting(self, job: int, folder: str) -> int:
        """Count a job's outputs that have not landed here."""
        start, paths = 0, set()
        while (page := self._connection.ask(ListOutputs(job, start), WaitingOutputs)).next != start:
            files = (file for file in page.files if not file.is_folder)
            paths |= {file.path for file in files if not self._has_landed(relocated(file.path, folder), file)}
            start = page.next
        return len(paths)

    def collect(self, job: JobStatus, folder: str, again: bool = False) -> list[str]:
        """Put a job's outputs in place, and say which had to be put beside a file that has changed here.

        If this machine lacks the job's `folder`, the current one takes its place. What has landed before and has
        been deleted comes only if it is wanted `again`.
        """
        beside = []
        with self._lock:
            start, attempts = self._places.get(job.id, 0), 0
            while (page := self._connection.ask(ListOutputs(job.id, start), WaitingOutputs)).next != start:
                # In another folder, nothing that is there already can be the job's to replace.
                submitted = job.created + time.time() - page.now if os.path.isdir(folder) else 0.0
                files = {path: file for file in page.files if (path := relocated(file.path, folder))}
                files = {
                    path: file
                    for path, file in files.items()
                    if not self._has_landed(path, file) or (again and not os.path.lexists(path))
                }
                try:
                    displaced, is_whole = self._land(files, submitted, f".job{job.id}")
                    self._remove(
                        (relocated(path, folder) for path in page.removed), submitted, job.finished or page.now
                    )
                except OSError as error:
                    problem = f"cannot write the output {error.filename}: {error.strerror}"
                    raise ClusterUnavailable(f"{problem}\nIt still waits at the head.") from None
                beside += displaced
                start, attempts = (page.next, 0) if is_whole else (start, attempts + 1)
                if attempts == _ATTEMPTS:
                    raise ClusterUnavailable(f"the outputs of job {job.id} keep changing or cannot be pulled")
            self._places[job.id] = start
        return beside

    def _land(self, files: dict[str, File], submitted: float, suffix: str) -> tuple[list[str], bool]:
        """Put files at those paths. Give the paths that were used instead, and whether every file arrived."""
        for path, file in files.items():
            os.makedirs(path if file.is_folder else os.path.dirname(path), exist_ok=True)
        landed = [_Landed(path, file, stamp(path)) for path, file in files.items() if file.is_folder]
        files = {path: file for path, file in files.items() if not file.is_folder}
        partials, beside = {path: Path(path).with_name(hidden_name()) for path in files}, []
        try:
            places = {file.key: (partials[path], file.size) for path, file in files.items() if file.key}
            failed = self._connection.download_to(places)
            for path, file in ((path, file) for path, file in files.items() if file.key not in failed):
                if file.link:
                    partials[path].symlink_to(file.link)
                apply_metadata(partials[path], file, current_umask())
                is_taken = is_folder(path) or (
                    self._is_the_users(path, submitted) and not _are_equal(path, partials[path])
                )
                partials[path].replace(place := path + suffix * is_taken)
                beside += [place] * is_taken
                landed.append(_Landed(path, file, stamp(place, follow=False)))
        finally:
            for partial in partials.values():
                remove(partial)
            self._note(landed)
        return beside, not failed

    def _has_landed(self, path: str, file: File) -> bool:
        earlier = self._landed.get(path)
        return earlier is not None and earlier.theirs == file and (earlier.ours is not None or bool(file.key))

    def _is_the_users(self, path: str, submitted: float) -> bool:
        """Say whether what is at a path has been changed since the job was submitted, and not by landing there."""
        now, earlier = stamp(path, follow=False), self._landed.get(path)
        if now is None or now in (earlier and earlier.ours, self._doomed.get(path)):
            return False
        return now.changed_ns / 1e9 > submitted

    def _remove(self, paths: Iterable[str], submitted: float, finished: float) -> None:
        """Remove what a task has taken out of its checkpoint, unless the user or a later job has changed that since."""
        for path in sorted(filter(None, paths), reverse=True):
            is_later = path in self._landed and (self._landed[path].theirs.modified_ns or 0) / 1e9 > finished
            if is_folder(path) or not (is_later or self._is_the_users(path, submitted)):
                with contextlib.suppress(OSError):
                    (os.rmdir if is_folder(path) else os.unlink)(path)

    def _note(self, landed: Sequence[_Landed]) -> None:
        if landed:
            self._landed.update((each.path, each) for each in landed)
            with (private_folder(self._log.parent) / self._log.name).open("ab") as file:
                file.writelines(map(pack, landed))


def relocated(path: str, folder: str) -> str:
    """Give a job's path as it is meant here. On a machine that lacks its folder, nothing outside that has a place."""
    if os.path.isdir(folder):
        return path
    return os.getcwd() + path.removeprefix(folder) if is_within(path, folder) else ""


def _has_changed(landed: _Landed) -> bool:
    return not os.path.isdir(landed.path) if landed.theirs.is_folder else stamp(landed.path, False) != landed.ours


def _link_at(path: str) -> File:
    return File(path, "", 0, link=os.path.relpath(os.path.realpath(path), os.path.dirname(path)))


def _are_equal(path: str, other: Path) -> bool:
    return os.path.isfile(path) and other.is_file() and filecmp.cmp(path, other, shallow=False)


def _files_in(top: str) -> Iterator[File]:
    """Describe a file or all that is in a folder. A link that stays within it is made relative."""
    real = os.path.realpath(top)
    for path, found in entries(top):
        key = f"{version_key(path, found)}-{os.urandom(4).hex()}"
        file = describe(path, found, key if stat.S_ISREG(found.st_mode) else "")
        if file.link and is_within(target := os.path.realpath(path), real):
            file = file._replace(link=os.path.relpath(top + target[len(real) :], os.path.dirname(path)))
        yield file
