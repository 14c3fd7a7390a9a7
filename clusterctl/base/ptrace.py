"""Seeing each path that a process and its descendants use, with Linux's ptrace, as any user.

A seccomp filter stops only the calls that take a path, and only as they begin. Unlike a call that `base/seccomp.py`
holds, a stopped one never fails with EINTR, so `stat` and listings can be seen this way. The price is that a traced
process cannot be debugged. A call that is also held is not stopped, so whoever holds it must note it.
"""

import contextlib
import ctypes
import errno
import functools
import os
import signal
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from clusterctl.base import seccomp, system

# A call does one of these to a path. A program of another processor does what is `UNKNOWN`.
PROBE, STAT, OPEN, RUN, LIST, WRITE, MOVE, ARRIVE, UNKNOWN = range(9)


class _Effect(NamedTuple):
    """What a call does, and which of its arguments say to what."""

    verb: int
    folder: int | None
    path: int | None  # With None, it uses the folder itself.
    flags: int | None = None


class Use(NamedTuple):
    verb: int
    path: bytes  # This leads the tracer to the same file, but only while the process is stopped.
    flags: int = 0


def _plain(verb: int) -> tuple[_Effect]:
    return (_Effect(verb, None, 0),)


def _at(verb: int) -> tuple[_Effect]:
    return (_Effect(verb, 0, 1),)


_RENAME_AT = _Effect(MOVE, 0, 1), _Effect(ARRIVE, 2, 3)
# Each call has its numbers on x86-64 and on aarch64.
_CALLS: dict[str, tuple[int, int | None, tuple[_Effect, ...]]] = {
    "open": (2, None, (_Effect(OPEN, None, 0, flags=1),)),
    "openat": (257, 56, (_Effect(OPEN, 0, 1, flags=2),)),
    "openat2": (437, 437, _at(OPEN)),
    "creat": (85, None, _plain(WRITE)),
    "truncate": (76, 45, _plain(MOVE)),
    "execve": (59, 221, _plain(RUN)),
    "execveat": (322, 281, _at(RUN)),
    "stat": (4, None, _plain(STAT)),
    "lstat": (6, None, _plain(STAT)),
    "newfstatat": (262, 79, _at(STAT)),
    "statx": (332, 291, _at(STAT)),
    "access": (21, None, _plain(PROBE)),
    "faccessat": (269, 48, _at(PROBE)),
    "faccessat2": (439, 439, _at(PROBE)),
    "readlink": (89, None, _plain(PROBE)),
    "readlinkat": (267, 78, _at(PROBE)),
    "chdir": (80, 49, _plain(PROBE)),
    "getdents": (78, None, (_Effect(LIST, 0, None),)),
    "getdents64": (217, 61, (_Effect(LIST, 0, None),)),
    "mkdir": (83, None, _plain(WRITE)),
    "mkdirat": (258, 34, _at(WRITE)),
    "rmdir": (84, None, _plain(WRITE)),
    "unlink": (87, None, _plain(WRITE)),
    "unlinkat": (263, 35, _at(WRITE)),
    "chmod": (90, None, _plain(WRITE)),
    "fchmodat": (268, 53, _at(WRITE)),
    "utimensat": (280, 88, _at(WRITE)),
    "rename": (82, None, (_Effect(MOVE, None, 0), _Effect(ARRIVE, None, 1))),
    "renameat": (264, 38, _RENAME_AT),
    "renameat2": (316, 276, _RENAME_AT),
    "link": (86, None, (_Effect(RUN, None, 0), _Effect(WRITE, None, 1))),
    "linkat": (265, 37, (_Effect(RUN, 0, 1), _Effect(WRITE, 2, 3))),
    "symlink": (88, None, (_Effect(WRITE, None, 1),)),
    "symlinkat": (266, 36, (_Effect(WRITE, 1, 2),)),
}
_AT_EMPTY_PATH = 0x1000  # libc's `fstat` is one of these calls with this flag.
_EXCEPTIONS = {"newfstatat": (3, _AT_EMPTY_PATH), "statx": (2, _AT_EMPTY_PATH)}
_CONTINUE, _SEIZE, _LISTEN, _GET_CALL = 7, 0x4206, 0x4208, 0x420E
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000  # Follow forks, threads and programs, and kill them if we die.
_EXEC, _SECCOMP, _STOP = 4, 7, 128
_TRACE, _ALL_CHILDREN = 0x7FF00000, 0x40000000
_CALL = struct.Struct("B3xI16xQ6Q")
_PATH_BYTES = 4096


class Tracee:
    """A forked child that is traced. In the child `pid` is 0, and in the parent `uses` must be run to its end.

    Where tracing is not to be had, the child runs all the same, and `is_traced` is false in the parent.
    """

    def __init__(self) -> None:
        self.status: int | None = None  # The child has ended with this.
        self._calls: dict[int, tuple[_Effect, ...]] = {}
        self._call, self._path = ctypes.create_string_buffer(_CALL.size), ctypes.create_string_buffer(_PATH_BYTES)
        self._here = struct.pack("PN", ctypes.addressof(self._path), _PATH_BYTES)
        program = b""
        with contextlib.suppress(OSError):
            program = self._filter(seccomp.this_machine())
        reader, writer = os.pipe()
        self.pid = os.fork()
        self.is_traced = bool(self.pid and program and self._seize())
        if self.is_traced:
            os.write(writer, b"!")
        os.close(writer)
        if not self.pid and os.read(reader, 1) and seccomp.put_on(program) < 0:
            raise OSError("seccomp has refused a filter")
        os.close(reader)

    def uses(self, is_awaited: Callable[[], bool]) -> Iterator[Use]:
        """Yield each use while its process is stopped, until the child has ended and nothing else `is_awaited`."""
        while self.status is None or is_awaited():
            try:
                pid, status = os.waitpid(-1, _ALL_CHILDREN if self.is_traced else 0)
            except ChildProcessError:
                return
            if not os.WIFSTOPPED(status):
                if pid == self.pid:
                    self.status = os.waitstatus_to_exitcode(status)
                continue
            event, number = status >> 16, os.WSTOPSIG(status)
            if event == _SECCOMP:
                yield from self._uses_in(pid)
            elif event == _EXEC:  # A script's interpreter, which the system has opened by itself.
                with contextlib.suppress(OSError):
                    yield Use(RUN, os.readlink(b"/proc/%d/exe" % pid))
            is_suspended = event == _STOP and number != signal.SIGTRAP
            _ptrace(_LISTEN if is_suspended else _CONTINUE, pid, 0, 0 if event else number)

    def _filter(self, machine: str) -> bytes:
        numbers = {name: x86 if machine == "x86_64" else arm for name, (x86, arm, _) in _CALLS.items()}
        self._calls = {number: _CALLS[name][2] for name, number in numbers.items() if number is not None}
        self._audit = seccomp.audit_number(machine)
        exceptions = {numbers[name] or 0: exception for name, exception in _EXCEPTIONS.items()}
        return seccomp.filter_for(machine, self._calls, exceptions, _TRACE, foreign=_TRACE)

    def _seize(self) -> bool:
        return _ptrace(_SEIZE, self.pid, 0, _OPTIONS) == 0

    def _uses_in(self, pid: int) -> Iterator[Use]:
        if _ptrace(_GET_CALL, pid, _CALL.size, ctypes.addressof(self._call)) < 0:
            if system.last_errno() != errno.ESRCH:  # Otherwise it has just been killed.
                yield Use(UNKNOWN, b"")
            return
        _, audit, number, *arguments = _CALL.unpack(self._call.raw)
        if audit != self._audit:
            yield Use(UNKNOWN, b"")
            return
        for verb, folder, place, flags in self._calls[number]:
            path = self._text_at(pid, arguments[place]) if place is not None and arguments[place] else b""
            if path is None:
                yield Use(UNKNOWN, b"")
            else:
                path = seccomp.seen_from_outside(pid, None if folder is None else arguments[folder], path)
                yield Use(verb, path, 0 if flags is None else arguments[flags])

    def _text_at(self, pid: int, address: int) -> bytes | None:
        there = struct.pack("PN", address, _PATH_BYTES)
        one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
        if system.libc().process_vm_readv(pid, self._here, one, there, one, none) > 0:
            return self._path.value
        return b"" if system.last_errno() == errno.ESRCH else None


@functools.cache
def _typed_ptrace() -> Callable[..., int]:
    function = system.libc().ptrace
    function.argtypes = [ctypes.c_long] * 4
    return function


def _ptrace(request: int, pid: int, address: int, data: int) -> int:
    return _typed_ptrace()(request, pid, address, data)
