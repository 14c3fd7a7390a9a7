"""How much memory a task's processes use together: their own pages, and the shared memory that they can write to.

The sum of their resident sizes is too high in three ways. It has the pages of mapped files, which the system can drop.
It has a page once for each process that shares it, as forked children do. And it has all of a process again for each
child that is between vfork and exec, as every child of `subprocess` is for a moment.

Linux's smaps settles the first two, but is slow, so it is read only if a quick sum is over the limit. It is no snapshot
either: a page's shares add up to more than one if a process lets go of it between two readings. So the processes are
read twice, and each counts with the lesser of its readings.
"""

import contextlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from clusterctl.base import system
from clusterctl.base.limits import KIB

_MAPPING = re.compile(
    rb"^[0-9a-f]+-[0-9a-f]+ (\S+) \S+ (\w+):(\w+) \d+ *(.*)\n(?:.*\n)*?Pss: +(\d+).*\n(?:.*\n)*?Anonymous: +(\d+)",
    re.MULTILINE,
)
_TMPFS_MOUNT = re.compile(rb"^\d+ \d+ (\d+):(\d+) .* - tmpfs ", re.MULTILINE)
# Shared memory that is in no mounted file system has one of these names.
_UNMOUNTED = (b"/dev/zero", b"/memfd:", b"/SYSV", b"[anon_shmem:")
# A child of vfork has had fewer page faults than this, unless its arguments are very long.
_FEW_FAULTS = 64


def in_use(pids: Sequence[int], limit: int) -> int:
    """Return the bytes that the processes use. A figure that is within the limit may be too high."""
    quick = sum(map(system.resident_bytes, pids))
    if quick <= limit:
        return quick
    first = _shares(pids)
    if sum(first) <= limit:
        return sum(first)
    return sum(map(min, first, _shares(pids)))


def _shares(pids: Sequence[int]) -> list[int]:
    if not system.LINUX:
        return list(map(_unique_bytes, pids))
    tmpfs = {(int(major), int(minor)) for major, minor in _TMPFS_MOUNT.findall(_proc("self", "mountinfo"))}
    return [0 if _is_in_parents_memory(pid) else _share(pid, tmpfs) for pid in pids]


def _share(pid: int, tmpfs: Collection[tuple[int, int]]) -> int:
    """Return a process's part of the pages that count. One that hides its mappings counts with all that it has."""
    mappings = _MAPPING.findall(_proc(pid, "smaps"))
    if not mappings:
        return system.resident_bytes(pid)
    kib = 0
    for access, major, minor, name, proportional, anonymous in mappings:
        is_memory = name.startswith(_UNMOUNTED) or (int(major, 16), int(minor, 16)) in tmpfs
        if is_memory and access.startswith(b"rw") and access.endswith(b"s"):
            kib += int(proportional)
        else:  # Of a private mapping of a file, the pages that have been written to are anonymous.
            kib += min(int(proportional), int(anonymous))
    return kib * KIB


def _is_in_parents_memory(pid: int) -> bool:
    """Say whether a process is between vfork and exec. The call that would tell, kcmp, is forbidden in containers."""
    fields = _stat(pid)
    if not fields or not _has_sizes_of(pid, parent := int(fields[1])):
        return False
    # A fork of a fork can have those by chance, but it has had to fault in its pages, and nothing waits for it.
    if int(fields[7]) < _FEW_FAULTS:
        return True
    return any(_stat(thread.name)[:1] == [b"D"] for thread in Path(f"/proc/{parent}/task").glob("*"))


def _has_sizes_of(pid: int, other: int) -> bool:
    """Compare all sizes of two processes. The other's threads go on, so it is read both before and after."""
    before, own, after = ([*map(int, _proc(each, "statm").split())] for each in (other, pid, other))
    if not (before and own and after):
        return False
    return all(min(ends) <= size <= max(ends) for size, *ends in zip(own, before, after, strict=True))


def _stat(process: int | str) -> list[bytes]:
    """Return the fields of a process's or a thread's `stat`, from its state on."""
    return _proc(process, "stat").rpartition(b")")[2].split()


def _unique_bytes(pid: int) -> int:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_full_info().uss
    return system.resident_bytes(pid)


def _proc(process: int | str, name: str) -> bytes:
    try:
        return Path(f"/proc/{process}/{name}").read_bytes()
    except OSError:
        return b""
