"""A client whose head is on another machine pushes there what tasks will read, and collects what they have written."""

import filecmp
import os
import stat
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import current_umask, private_folder, remove, stamp
from clusterctl.client.blobs import FileRange
from clusterctl.client.connection import Connection
from clusterctl.data.blobs import FILE_PREFIX, apply_metadata, describe
from clusterctl.data.datasets import entries
from clusterctl.data.outputs import is_within
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import home
from clusterctl.protocol.client import JobStatus
from clusterctl.protocol.codec import pack, unpack_all
from clusterctl.protocol.mirror import Listing, ListOutputs, Push, WaitingOutputs
from clusterctl.protocol.model import File

_FILES_PER_PUSH = 1000
# Outputs that keep changing while they are pulled, as a running task's checkpoint may, are asked for this often.
_ATTEMPTS = 5


class _Landed(NamedTuple):
    """An output was put at this path as it was then. With no key, that no longer matters. This is a stored format."""

    path: str
    key: str
    size: int = 0
    modified_ns: int = 0


class Mirror:
    """This remembers what has landed here, so that no output is taken twice or mistaken for the user's own work."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._log = home() / "remotes" / f"{zlib.crc32(connection.address.name.encode()):x}.landed"
        earlier = unpack_all(self._log.read_bytes(), _Landed) if self._log.exists() else ()
        self._landed = {each.path: each for each in earlier}
        self._pushed: dict[str, object] = {}  # Each of these files was pushed with that stamp.
        self._places: dict[int, int] = {}  # Each job's outputs have been collected up to there.
        self._lock = threading.Lock()

    # Pushing.

    def push(self, paths: Iterable[str], checkpoints: Sequence[str] = ()) -> None:
        """Give the head these files and folders as they are now. A checkpoint that the user has deleted goes too."""
        tops = [path for path in dict.fromkeys([*paths, *checkpoints]) if self._pushed.get(path, 0) != stamp(path)]
        stamps = {top: stamp(top) for top in tops if not os.path.isdir(top)}
        absent = [top for top in tops if not os.path.exists(top)]
        discarded = [top for top in checkpoints if not os.path.exists(top) and self._landed.get(top, (0, ""))[1]]
        files = (file for top in tops if os.path.exists(top) for file in _files_in(top))
        try:
            while (page := list(islice(files, _FILES_PER_PUSH))) or absent or discarded:
                listings = [Listing(file.path, os.listdir(file.path)) for file in page if file.is_folder]
                blobs = {file.key: [FileRange(Path(file.path), 0, file.size)] for file in page if file.key}
                self._connection.offer(blobs, Push(self._connection.holder, page, listings, absent, discarded))
                self._note([_Landed(path, "") for path in discarded])
                absent, discarded = [], []
        except OSError as error:
            raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
        self._pushed |= stamps

    # Collecting.

    def collect(self, job: JobStatus, folder: str) -> list[str]:
        """Put a job's outputs in place, and say which had to be put beside a file that has changed here.

        If this machine lacks the job's `folder`, the current one takes its place.
        """
        beside = []
        with self._lock:
            start, attempts = self._places.get(job.id, 0), 0
            while (page := self._connection.ask(ListOutputs(job.id, start), WaitingOutputs)).next != start:
                submitted = job.created + time.time() - page.now
                files = [file._replace(path=path) for file in page.files if (path := relocated(file.path, folder))]
                try:
                    displaced, is_whole = self._land(files, submitted, f".job{job.id}")
                except OSError as error:
                    problem = f"cannot write the output {error.filename}: {error.strerror}"
                    raise ClusterUnavailable(f"{problem}\nIt still waits at the head.") from None
                beside += displaced
                start, attempts = (page.next, 0) if is_whole else (start, attempts + 1)
                if attempts == _ATTEMPTS:
                    raise ClusterUnavailable(f"the outputs of job {job.id} keep changing or cannot be pulled")
            self._places[job.id] = start
        return beside

    def _land(self, files: Sequence[File], submitted: float, suffix: str) -> tuple[list[str], bool]:
        """Give the paths that were used in place of files' own, and whether every file arrived."""
        fresh = {file.path: file for file in files if self._landed.get(file.path, (0, ""))[1] != _version(file)}
        for file in fresh.values():
            os.makedirs(file.path if file.is_folder else os.path.dirname(file.path), exist_ok=True)
        wanted = [file for file in fresh.values() if not file.is_folder]
        partials = {file: Path(file.path).with_name(f".clusterctl-{os.urandom(8).hex()}") for file in wanted}
        landed, beside = [_Landed(file.path, _version(file)) for file in fresh.values() if file.is_folder], []
        try:
            failed = self._connection.download_to(
                {file.key: (partials[file], file.size) for file in wanted if file.key}
            )
            for file in (file for file in wanted if file.key not in failed):
                if file.link:
                    partials[file].symlink_to(file.link)
                apply_metadata(partials[file], file, current_umask())
                if self._is_the_users(file.path, submitted) and not _are_equal(file.path, partials[file]):
                    beside.append(partials[file].replace(file.path + suffix).as_posix())
                else:
                    partials[file].replace(file.path)
                landed.append(_Landed(file.path, _version(file), file.size, file.modified_ns or 0))
        finally:
            for partial in partials.values():
                remove(partial)
            self._note(landed)
        return beside, not failed

    def _is_the_users(self, path: str, submitted: float) -> bool:
        """Say whether what is at a path has been changed since the job was submitted, and not by landing there."""
        now, ours = stamp(path, follow=False), self._landed.get(path)
        if now is None or (ours and ours.modified_ns == now.modified_ns):
            return False
        return now.changed_ns / 1e9 > submitted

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


def _version(file: File) -> str:
    return file.key or f"{file.link} {file.modified_ns}"


def _are_equal(path: str, other: Path) -> bool:
    return os.path.isfile(path) and other.is_file() and filecmp.cmp(path, other, shallow=False)


def _files_in(top: str) -> Iterator[File]:
    """Describe a file or all that is in a folder. A link that stays within it is made relative."""
    real = os.path.realpath(top)
    for path, found in entries(top):
        file = describe(path, found, FILE_PREFIX + os.urandom(16).hex() if stat.S_ISREG(found.st_mode) else "")
        if file.link and is_within(target := os.path.realpath(path), real):
            file = file._replace(link=os.path.relpath(top + target[len(real) :], os.path.dirname(path)))
        yield file
