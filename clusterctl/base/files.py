"""Writing files so that others cannot read them and nobody sees half of one, and looking at files."""

import contextlib
import errno
import fcntl
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from clusterctl.base import system
from clusterctl.base.units import format_size

NAME_MAX_BYTES = 255
# Room is kept for any 64-bit number, so that a stand-in for the attempt can be replaced later.
_ATTEMPT_BYTES = 20
_PREFIX = ".attempt"
_TAIL_LINES = 10
# More files than this are flushed with all of their disk, which waits for other programs' writes too, but only once.
_FLUSHED_SINGLY = 32
# Files' times move in steps: a few milliseconds on most disks, and whole seconds on Lustre or FAT.
_FINE_STEP_SECONDS, _COARSE_STEP_SECONDS = 0.02, 2.0
_NO_HARD_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOSYS, errno.ENOTSUP)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_OURS = re.compile(r"\.attempt[0-9]+[-.].*|\.clusterctl-[0-9a-f]{16}", re.DOTALL)


class NoRoom(OSError):
    """Something was not even begun, because its disk lacks that many bytes."""

    def __init__(self, problem: str, lacking: int) -> None:
        super().__init__(problem)
        self.lacking = lacking


class Stamp(NamedTuple):
    """What changes whenever a file does."""

    changed_ns: int
    size: int
    inode: int
    modified_ns: int


def private_folder(path: Path, parents: bool = True) -> Path:
    """Make a folder that only its owner can enter, or check that the one there is ours."""
    path.mkdir(mode=0o700, parents=parents, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    path.chmod(0o700)
    return path


def lasting_folder(path: Path) -> Path:
    """Make a private folder whose own name outlasts a power cut, as the names in it are to."""
    grown = folders_to_gain(str(path))
    private_folder(path)
    flush(grown)
    return path


def folders_to_gain(path: str) -> list[str]:
    """Give the folders that will gain a name when that one is made."""
    above = os.path.dirname(path)
    return [] if os.path.isdir(path) or above == path else [above, *folders_to_gain(above)]


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o600, flushed: bool = True) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. Unless it is `flushed`, a power cut may leave it empty."""
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        if flushed:
            flush([partial])
        partial.replace(path)
        if flushed:
            flush([path.parent])
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def flush(paths: Iterable[str | Path]) -> None:
    """Return once these files, and the names in these folders, would outlast a power cut."""
    paths = list(paths)
    sync: Callable[[int], None] = os.fsync
    if len(paths) > _FLUSHED_SINGLY and system.LINUX:
        on_each_disk = {os.stat(folder).st_dev: folder for folder in set(map(os.path.dirname, paths))}
        paths, sync = list(on_each_disk.values()), system.flush_disk
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK if sync is os.fsync else os.O_RDONLY)
            try:
                sync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:  # A link has no content, and some disks cannot flush a folder.
            if error.errno not in (errno.ELOOP, errno.EACCES, errno.EINVAL, errno.ENOTSUP):
                raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def link_or_copy(source: str, target: str) -> None:
    """Give a file a second name, or copy it on a disk that has no hard links."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        import shutil

        shutil.copy2(source, target, follow_symlinks=False)


def take_lock(path: Path, wait: bool = True) -> int:
    """Lock a file until the descriptor is closed. Without `wait`, raise `BlockingIOError` if someone else has it.

    Some network disks have no locks. A stand-in on this machine then keeps out at least this machine's processes.
    """

    def locked(path: Path) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    try:
        return locked(path)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    found = path.stat()
    return locked(private_folder(Path(f"/tmp/clusterctl-{os.getuid()}-locks")) / f"{found.st_dev}-{found.st_ino}")


def stamp(path: str | Path, follow: bool = True) -> Stamp | None:
    """Return a file's stamp, or None if there is no file."""
    try:
        return stamp_of(os.stat(path, follow_symlinks=follow))
    except (OSError, ValueError):
        return None


def stamp_of(found: os.stat_result) -> Stamp:
    return Stamp(found.st_ctime_ns, found.st_size, found.st_ino, found.st_mtime_ns)


def clock_step(found: Stamp) -> float:
    """Give how long after its last change a file could change again, and keep its stamp."""
    return _FINE_STEP_SECONDS if found.changed_ns % 10**9 else _COARSE_STEP_SECONDS


def is_young(found: Stamp, now: float) -> bool:
    """Say whether it is too early to remember a file by its stamp. This allows for a file server's clock too."""
    return now - found.changed_ns / 1e9 < _COARSE_STEP_SECONDS


def current_umask() -> int:
    os.umask(umask := os.umask(0o077))
    return umask


def is_folder(path: str | Path) -> bool:
    """Tell whether the path is a folder, and not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def tree(top: str) -> Iterator[str]:
    """Yield the path and all that is below it, each folder before what it holds. Only `top` is followed as a link."""
    yield top
    folders = [top]
    for folder in folders:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(folder)):
                yield entry.path
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def remove(path: str | Path) -> None:
    """Remove a file, a link or a whole folder as far as possible, even if its folders are read-only."""
    with contextlib.suppress(OSError, ValueError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        folders = [os.fspath(path)]
        for folder in folders:
            with contextlib.suppress(OSError):
                os.chmod(folder, 0o700)
                for entry in list(os.scandir(folder)):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        remove(entry.path)
        for folder in reversed(folders):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def merge(source: str, destination: str) -> None:
    """Rename a file or a folder into place. A folder that is there already keeps its other files."""
    if is_folder(source) and os.path.isdir(destination):
        for name in os.listdir(source):
            merge(os.path.join(source, name), os.path.join(destination, name))
        os.rmdir(source)
    else:
        os.replace(source, destination)


def exists(path: Path) -> bool:
    """Tell whether the path is there, and raise if it cannot be looked at, which `Path.exists` hides from 3.14."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def free_bytes(folder: Path) -> int:
    """Return the room on the disk that holds a folder, or that will once the folder is made."""
    disk = os.statvfs(next(each for each in (folder, *folder.parents) if each.exists()))
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize  # Some network disks do not say.


def check_room(folder: Path, size: int) -> None:
    """Raise before filling a disk with something that will not fit."""
    if (free := free_bytes(folder)) < size:
        problem = f"no space left in {folder}: it takes {format_size(size)}, and {format_size(free)} is free"
        raise NoRoom(problem, size - free)


def size_of(path: Path) -> int:
    """Return the file's size, or 0 if it is not there."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def log(text: str) -> str:
    """Add a line to a daemon's log, which is its stderr, and return that line. A full disk only loses it."""
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n"
    with contextlib.suppress(OSError):
        os.write(2, line.encode(errors="replace"))
    return line


def tail(path: Path, start: int = 0) -> str:
    """Return the end of a text file past that offset, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - 8192))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
    except OSError:
        return ""


def is_ours(name: str) -> bool:
    """Tell whether this is the name of a staged output or a probe, which we put among the user's files for a while."""
    return name.startswith(".") and bool(_OURS.fullmatch(name))


def hidden_name() -> str:
    """Make up a name for a probe or a partial file, which `is_ours` knows."""
    return f".clusterctl-{os.urandom(8).hex()}"


def staging_path(path: str, attempt: str) -> str:
    """Return where an attempt writes an output until that is accepted: under its own name, in a hidden folder."""
    return os.path.join(staging_folder(path, attempt), os.path.basename(path.rstrip("/")))


def unstage(path: str, attempt: str) -> None:
    """Put in place what an attempt has written beside an output, and then the output."""
    hidden, (folder, output) = staging_folder(path, attempt), os.path.split(path)
    for name in sorted(os.listdir(hidden), key=lambda name: name == output):
        try:
            merge(os.path.join(hidden, name), os.path.join(folder, name))
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.path.join(folder, name)) from None
    os.rmdir(hidden)


def staging_folder(path: str, attempt: str) -> str:
    """Return the hidden folder beside an output, which is that attempt's alone."""
    folder, name = os.path.split(path.rstrip("/"))
    room = NAME_MAX_BYTES - len(_PREFIX) - _ATTEMPT_BYTES - len(".")
    if len(encoded := os.fsencode(name)) > room:
        checksum = f"{zlib.crc32(encoded):08x}"  # This keeps apart the names that differ only in what is cut.
        name = name[-room:]
        while len(os.fsencode(checksum + name)) > room:
            name = name[1:]
        name = checksum + name
    return os.path.join(folder, f"{_PREFIX}{attempt}.{name}")


def has_stamp(found: os.stat_result, then: Stamp | None) -> bool:
    """Compare without making a `Stamp`, which takes longer than the system's own look at the file."""
    return then == (found.st_ctime_ns, found.st_size, found.st_ino, found.st_mtime_ns)
