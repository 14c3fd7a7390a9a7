"""Holding a program's `open` until another process has seen its path, with Linux's seccomp, as any user.

A process puts a filter on itself, which all its descendants inherit, and hands the filter's listener to whoever is to
answer. If that one goes away, the held calls fail.

A held call may end with EINTR if a signal comes. Programs repeat an `open`, but `glob` and `os.path.exists` would take
that error for "nothing there". So `stat` and the opening of a folder are never held.
"""

import fcntl
import os
import socket
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from clusterctl.base import system


class _Syscall(NamedTuple):
    """Which of a system call's arguments are which."""

    folder: int | None  # The descriptor that a relative path starts from.
    path: int
    flags: int | None = None
    executes: bool = False
    implied: int = 0  # It acts as an `open` with these flags.


class _Processor(NamedTuple):
    audit: int
    seccomp: int
    calls: dict[int, _Syscall]


_OPENAT, _OPENAT2, _TRUNCATE = _Syscall(0, 1, flags=2), _Syscall(0, 1), _Syscall(None, 0, implied=os.O_RDWR)
_EXECVE, _EXECVEAT = _Syscall(None, 0, executes=True), _Syscall(0, 1, executes=True)
_OPEN, _CREAT = _Syscall(None, 0, flags=1), _Syscall(None, 0, implied=os.O_WRONLY | os.O_TRUNC)
_ONLY_X86 = {2: _OPEN, 85: _CREAT}
_PROCESSORS = {
    "x86_64": _Processor(
        0xC000003E, 317, {257: _OPENAT, 437: _OPENAT2, 59: _EXECVE, 322: _EXECVEAT, 76: _TRUNCATE, **_ONLY_X86}
    ),
    "aarch64": _Processor(0xC00000B7, 277, {56: _OPENAT, 437: _OPENAT2, 221: _EXECVE, 281: _EXECVEAT, 45: _TRUNCATE}),
}
_IO_URING_SETUP = 425  # A ring opens files without a system call, so it is refused, as on an older Linux.
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _HOLD, _ENOSYS = 0x7FFF0000, 0x7FC00000, 0x50000 | 38
_NO_NEW_PRIVS, _SET_FILTER = 38, 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 4, 8, 32
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_NOTE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD = 0xFFFFFF9C
_PATH_BYTES = 4096


class HeldSyscall(NamedTuple):
    """A call that waits for its answer."""

    id: int
    path: bytes  # It leads to the same file from the listener's process. It is empty if it could not be read.
    flags: int
    executes: bool


def program_for(machine: str) -> bytes:
    """Give the filter for a processor. A program of another one, such as 32-bit x86, is not held."""
    calls = _PROCESSORS[machine].calls
    exceptions = {number: (call.flags, os.O_DIRECTORY) for number, call in calls.items() if call.flags is not None}
    return filter_for(machine, calls, exceptions, _HOLD, foreign=_ALLOW)


def filter_for(
    machine: str, calls: Iterable[int], exceptions: Mapping[int, tuple[int, int]], verdict: int, foreign: int
) -> bytes:
    """Give those calls that verdict. An exception names an argument, and the bits in it that let the call pass."""
    allow, stop = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, verdict)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, audit_number(machine)), (_RETURN, 0, 0, foreign), (_LOAD, 0, 0, 0)]
    steps += [(_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _ENOSYS)]
    for number in calls:
        ending = [stop]
        if number in exceptions:
            argument, bits = exceptions[number]
            ending = [(_LOAD, 0, 0, 16 + 8 * argument), (_IF_ANY, 0, 1, bits), allow, stop]
        steps += [(_IF_EQUAL, 0, len(ending), number), *ending]
    return b"".join(struct.pack("HBBI", *step) for step in (*steps, allow))


def audit_number(machine: str) -> int:
    return _PROCESSORS[machine].audit


def this_machine() -> str:
    if not system.LINUX or (machine := os.uname().machine) not in _PROCESSORS:
        raise OSError("that needs Linux on x86-64 or aarch64")
    return machine


def put_on(program: bytes, flags: int = 0) -> int:
    """Filter this process, which must have one thread, and its descendants from now on. Give what seccomp does."""
    import ctypes

    code, libc = ctypes.create_string_buffer(program), system.libc()
    libc.prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    arguments = _PROCESSORS[this_machine()].seccomp, _SET_FILTER, _SPEC_ALLOW | flags
    described = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    return int(libc.syscall(*map(ctypes.c_long, arguments), described))


def install() -> int:
    """Have this process and its descendants held from now on. Give the listener."""
    program = program_for(this_machine())
    for newer in _WAIT_KILLABLE, 0:  # It came with Linux 5.19, and makes EINTR rarer.
        if (listener := put_on(program, _NEW_LISTENER | newer)) >= 0:
            return listener
    raise OSError(f"seccomp has no listener to give: {os.strerror(system.last_errno())}")


def seen_from_outside(pid: int, folder: int | None, path: bytes) -> bytes:
    """Give a path that leads another process to the file which a call has named, from that descriptor if any."""
    if path.startswith(b"/proc/self/"):
        return b"/proc/%d/%s" % (pid, path[len(b"/proc/self/") :])
    if path.startswith(b"/"):
        return path
    folder = _AT_FDCWD if folder is None else folder & 0xFFFFFFFF
    return b"/proc/%d/%s/%s" % (pid, b"cwd" if folder == _AT_FDCWD else b"fd/%d" % folder, path)


class Listener:
    """The answering end of a filter."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._calls = _PROCESSORS[os.uname().machine].calls
        system.libc().ioctl(descriptor, _SET_FLAGS, _SYNC_WAKE_UP)  # From Linux 6.6, both ends then share a CPU.

    def receive(self) -> HeldSyscall | None:
        """Give the call that waits, unless a signal has just withdrawn it."""
        try:
            id, pid, _, number, _, _, *arguments = _NOTE.unpack(fcntl.ioctl(self.descriptor, _RECEIVE, bytes(80)))
        except OSError:
            return None
        call = self._calls[number]
        flags = call.implied if call.flags is None else arguments[call.flags]
        try:
            memory = os.open(b"/proc/%d/mem" % pid, os.O_RDONLY)
            try:
                path = os.pread(memory, _PATH_BYTES, arguments[call.path]).partition(b"\0")[0]
            finally:
                os.close(memory)
        except (OSError, OverflowError):
            return HeldSyscall(id, b"", flags, call.executes)
        path = seen_from_outside(pid, None if call.folder is None else arguments[call.folder], path)
        return HeldSyscall(id, path, flags, call.executes)

    def answer(self, held: HeldSyscall, error: int = 0) -> None:
        """Let a call go on, or have it fail with that errno."""
        try:
            fcntl.ioctl(self.descriptor, _SEND, _ANSWER.pack(held.id, 0, -error, 0 if error else _CONTINUE))
        except FileNotFoundError:  # Its process has been killed or interrupted meanwhile.
            return


def hand_over(channel: int) -> None:
    """Install the filter, and send its listener on that socket."""
    with socket.socket(fileno=os.dup(channel)) as ours:
        socket.send_fds(ours, [b"."], [listener := install()])
    os.close(listener)


def main(channel: str = "0", *command: str) -> None:
    """Become a command whose opens are held from its very start. With none, be a node's trial of all this."""
    try:
        hand_over(int(channel))
        if command:
            os.execv(command[0], command)
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        os.write(2, str(error).encode())
    os._exit(1 if command else 0)
