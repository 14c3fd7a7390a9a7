"""The calls that only Linux has, each with a fallback for other systems."""

import contextlib
import functools
import math
import os
import re
import resource
import signal
import struct
import sys
import time
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ctypes
    import socket

LINUX = sys.platform == "linux"
_AT_FDCWD, _RENAME_EXCHANGE, _STATX_BIRTH = -100, 2, 0x800
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_START_WRITING = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KEPT_BYTES = 4 << 20


@functools.cache
def libc() -> "ctypes.CDLL":
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


@functools.cache
def has_locale(name: str) -> bool:
    """Tell whether a locale is installed, without changing this process's own."""
    return bool(libc().newlocale(1, os.fsencode(name), None))  # The mask names one category, on any system.


def is_on_own_disk(path: str) -> bool:
    """Tell whether a path is known to lie on a file system that only this machine writes to."""
    import ctypes

    ext, xfs, btrfs, zfs, tmpfs, overlay = 0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630
    description = (ctypes.c_ulong * 32)()
    is_described = LINUX and libc().statfs(os.fsencode(path), description) == 0
    return is_described and description[0] in (ext, xfs, btrfs, zfs, tmpfs, overlay)


def last_errno() -> int:
    import ctypes

    return ctypes.get_errno()


def _prctl(option: int, value: int) -> None:
    if LINUX:
        import ctypes

        libc().prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def birth_ns(path: str | bytes) -> int | None:
    """Give the time at which a file was made, if its disk keeps that."""
    import ctypes

    found = ctypes.create_string_buffer(256)
    if not hasattr(libc(), "statx") or libc().statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BIRTH, found):
        return None
    seconds, nanoseconds = struct.unpack_from("qI", found, 80)
    return int(seconds * 10**9 + nanoseconds) if struct.unpack_from("I", found)[0] & _STATX_BIRTH else None


def flush_disk(descriptor: int) -> None:
    """Flush all that has been written to the disk that a file is on. Only Linux can."""
    if libc().syncfs(descriptor):
        raise OSError(last_errno(), os.strerror(last_errno()))


def start_flush(descriptor: int, start: int, size: int) -> None:
    """Have the disk begin to write that stretch of a file, so that a later flush has less to wait for."""
    if LINUX:
        import ctypes

        ctypes.CDLL(None).sync_file_range(descriptor, ctypes.c_int64(start), ctypes.c_int64(size), _START_WRITING)


def swap(one: str, other: str) -> bool:
    """Exchange two paths in one step, and say whether this system and disk could."""
    library, paths = libc(), (os.fsencode(one), os.fsencode(other))
    if hasattr(library, "renameat2"):
        return not library.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE)
    return hasattr(library, "renamex_np") and not library.renamex_np(*paths, _RENAME_EXCHANGE)


def adopt_orphans() -> None:
    """Keep descendants in this process's tree when their parents exit. Elsewhere only their mark finds them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Be killed when the parent exits, even while stuck in C code."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_descriptor(pid: int) -> int | None:
    """Return a descriptor that becomes readable when the process exits, or None where the caller must poll."""
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None


def start_time(pid: int) -> float | None:
    """Return when a process started, which tells it from a later one with the same id, or None if it has exited."""
    if LINUX:  # These are ticks since boot, which unlike psutil's figure do not move when the clock is set.
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except OSError:
            return None
        exited = not fields or (fields[0] in b"ZX" and fields[17] in b"01")  # A zombie's other threads may live.
        return None if exited else float(fields[19])
    import psutil

    try:
        process = psutil.Process(pid)
        # The public `create_time` is shifted when the clock is set. This is the figure that psutil itself compares.
        started: float = process._ident[1]  # type: ignore[attr-defined]
        return None if process.status() == psutil.STATUS_ZOMBIE else started
    except psutil.Error:
        return None


def start_time_now() -> float:
    """Give what `start_time` would for a process that started at this moment."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS_PER_SECOND // 1 if LINUX else time.time()


def resident_bytes(pid: int) -> int:
    """Give the memory that a process has in use, or 0 if it has exited. Linux leaves out the pages of files on disk."""
    if LINUX and (sizes := re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", _read(f"/proc/{pid}/status"), re.MULTILINE)):
        return sum(map(int, sizes)) * 1024
    return resident_with_files(pid)


def resident_with_files(pid: int) -> int:
    """Give a process's resident size as the system's peaks count it, or 0 if it has exited."""
    if LINUX:
        words = _read(f"/proc/{pid}/statm").split()
        return int(words[1]) * resource.getpagesize() if words else 0
    import psutil

    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def cpu_seconds(pid: int) -> tuple[float, float]:
    """Give the CPU time of a process, and that of the children it has reaped. One that has gone has none."""
    if LINUX:
        ticks = [int(field) for field in _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[11:15]]
        return sum(ticks[:2]) / _TICKS_PER_SECOND, sum(ticks[2:]) / _TICKS_PER_SECOND
    import psutil

    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0.0, 0.0
    return times.user + times.system, times.children_user + times.children_system


def peak_in(usage: resource.struct_rusage) -> int:
    """Give the bytes of the largest process that a usage covers."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def take_peak() -> int:
    """Give the most memory that this process has had since the last call. Elsewhere it is since its start."""
    if not LINUX:
        return peak_in(resource.getrusage(resource.RUSAGE_SELF))
    words = _read("/proc/self/status").partition("VmHWM:")[2].split(maxsplit=1)
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")
    return int(words[0]) * 1024 if words else 0


def every_process(variable: str | None) -> Iterator[tuple[int, int, str]]:
    """Yield each process's id, its parent's and, if it is our user's, what that variable was when it started."""
    if LINUX:  # This is several times quicker than psutil, and every node looks when it stops.
        assignment, user = os.fsencode(f"\0{variable}="), os.getuid()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            value = b""
            try:
                with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                    parent = int(file.read(512).rpartition(b")")[2].split(maxsplit=2)[1])
                    ours = variable and os.fstat(file.fileno()).st_uid == user
            except (OSError, IndexError):
                continue
            if ours:
                with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                    value = (b"\0" + file.readall()).partition(assignment)[2].partition(b"\0")[0]
            yield int(pid), parent, os.fsdecode(value)
        return
    import psutil

    for each in psutil.process_iter(["ppid", "uids", *(["environ"] if variable else [])]):
        ours = each.info["uids"] and each.info["uids"].real == os.getuid()
        parent = each.info["ppid"]
        if ours and parent == 1:  # Nothing adopts an orphan there, so it counts as a child of its group's leader.
            with contextlib.suppress(OSError):
                parent = os.getpgid(each.pid)
        yield each.pid, parent, (each.info.get("environ") or {}).get(variable, "") if ours else ""


@functools.cache
def machine_id() -> int:
    """Give a number that processes share if they see one process table. It is never 0, and outlasts a reboot."""
    marks = [_host_uuid() if sys.platform == "darwin" else os.fsencode(os.uname().nodename)]
    with contextlib.suppress(OSError), open("/etc/machine-id", "rb") as file:
        marks.append(file.read())
    with contextlib.suppress(OSError):
        marks.append(os.readlink(b"/proc/self/ns/pid"))
    return zlib.crc32(b" ".join(marks)) + 1


def _host_uuid() -> bytes:
    """A Mac's name changes with its network."""
    import ctypes

    uuid, timeout = ctypes.create_string_buffer(16), (ctypes.c_long * 2)(5, 0)
    ctypes.CDLL(None).gethostuuid(uuid, timeout)
    return uuid.raw


def shared_memory_folder() -> str | None:
    return "/dev/shm" if LINUX and os.access("/dev/shm", os.W_OK) else None


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in 65536, 10240:  # macOS may refuse more than the second, though its hard limit is infinite.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), hard))
            return


def keep_freed_memory() -> None:
    """Spare a daemon the page faults for each chunk that it moves.

    Once glibc has freed a block of this size, it keeps up to twice as much for later, instead of giving it back.
    """
    bytes(_KEPT_BYTES)


def usable_cpus() -> int:
    """Count the CPUs that affinity and cgroup quotas leave to this process."""
    counts = [len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1]
    quotas = [words for words in _cgroup_settings("", "cpu.max") if words[0] != "max"]
    version_1 = zip(*(_cgroup_settings("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period")), strict=False)
    quotas += [quota + period for quota, period in version_1 if quota != ["-1"]]
    return min(counts + [math.ceil(int(quota) / int(period)) for quota, period in quotas])


def usable_memory() -> int:
    """Return the bytes of memory that the machine and cgroup limits leave to this process."""
    limits = _cgroup_settings("", "memory.max") + _cgroup_settings("memory", "memory.limit_in_bytes")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(words[0]) for words in limits if words[0] != "max")])


def _cgroup_settings(controller: str, name: str) -> list[list[str]]:
    """Return the words of a setting in our cgroup and in each above it. Version 2 has no controller name."""
    found = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            parts = path.rstrip("/").split("/")
            for depth in range(1, len(parts) + 1):
                found.append(_read(f"/sys/fs/cgroup/{controller}{'/'.join(parts[:depth])}/{name}").split())
    return [words for words in found if words]


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def network_id() -> str:
    """Give a text that two processes have alike if they have the same loopback."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return os.uname().nodename


def reset_connection(connection: "socket.socket") -> None:
    """Close a connection so that its other end gets an error, and cannot take what it has had for the whole."""
    import socket

    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
