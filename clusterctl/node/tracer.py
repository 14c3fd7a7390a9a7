"""The tracer answers the held `open`s of one runner and its descendants, and fills each stand-in before it is read."""

import contextlib
import errno
import functools
import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Iterator

from clusterctl.base import processes
from clusterctl.base.seccomp import HeldSyscall, Listener
from clusterctl.data.touches import UNSEEN, Touches
from clusterctl.node.prefix import Prefix
from clusterctl.node.stand_ins import Unfilled
from clusterctl.node.workspace import Workspace

_POLL_MILLISECONDS = 2000
_TRIAL_SECONDS = 30.0


class Tracer:
    """The node's loop reads its fields, which its threads write."""

    def __init__(self, workspace: Workspace | None, prefix: Prefix | None) -> None:
        self._prefix = prefix
        self.failure: Unfilled | None = None  # A call has been refused for this reason, so its task must fail.
        self.fetching: list[str] = []  # Calls are waiting for these paths and packages.
        self.touches: Touches | None = None  # A task of `--cache` is running, whose own tracer misses the held calls.
        self._workspace = workspace
        self._lock = threading.Lock()
        self._waited = self._waiting_since = 0.0
        self._is_closed = False

    def start(self, channel: int) -> None:
        """Serve the listener that the runner is about to send on that socket."""
        threading.Thread(target=self._serve, args=[socket.socket(fileno=os.dup(channel))], daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    def waited(self) -> float:
        """Give the seconds for which calls have waited for files so far."""
        with self._lock:
            return self._waited + (time.monotonic() - self._waiting_since if self.fetching else 0)

    def _serve(self, channel: socket.socket) -> None:
        if (listener := _listener_from(channel)) is None:
            return
        poll = select.poll()
        poll.register(listener.descriptor, select.POLLIN)
        while not self._is_closed:
            events = poll.poll(_POLL_MILLISECONDS)
            if events and not events[0][1] & select.POLLIN:
                break
            if events and (held := listener.receive()):
                if self._may_go_on(held):
                    self._note(held)
                    listener.answer(held)
                else:  # Other processes of the task go on meanwhile.
                    threading.Thread(target=self._fill, args=[Listener(os.dup(listener.descriptor)), held]).start()
        os.close(listener.descriptor)

    def _note(self, held: HeldSyscall) -> None:
        if touches := self.touches:
            touches.note_open(held.path, held.flags) if held.path else touches.note(b"", UNSEEN)

    def _may_go_on(self, held: HeldSyscall) -> bool:
        try:
            inode = os.stat(held.path).st_ino
            if held.flags & os.O_TRUNC and self._workspace:
                self._workspace.emptied.add(inode)
            if self._may_stand_in(inode):
                return False
            return not (held.executes and self._may_stand_in(os.stat(_interpreter(held.path)).st_ino))
        except (OSError, ValueError):
            return True

    def _may_stand_in(self, inode: int) -> bool:
        if self._prefix and inode in self._prefix.stand_ins:
            return True
        return self._workspace is not None and inode in self._workspace.stand_ins.by_inode

    def _fill(self, listener: Listener, held: HeldSyscall) -> None:
        error = errno.EIO
        try:
            self._prepare(held.path, held.flags)
            if held.executes:  # The system opens a script's interpreter by itself.
                self._prepare(_interpreter(held.path), 0)
            self._note(held)
            error = 0
        except Unfilled as failure:
            self.failure = self.failure or failure
        finally:
            if error:
                self.failure = self.failure or Unfilled(f"cannot fetch {os.fsdecode(held.path)}")
            listener.answer(held, error)
            os.close(listener.descriptor)

    def _prepare(self, path: bytes, flags: int) -> None:
        try:
            found = os.stat(path)
        except OSError:
            return
        if self._prefix and (package := self._prefix.package_of(found)):
            with self._waiting_for(f"{package.name} {package.version}".strip()):
                self._prefix.load(package, path)
        elif self._workspace:
            self._workspace.check_opens()
            if not (stand_in := self._workspace.stand_ins.find(path, found)):
                return
            if flags & os.O_TRUNC and not stand_in.filling:
                stand_in.was_held, stand_in.may_be_emptied = True, (found.st_size, found.st_mtime_ns)
            else:
                try:
                    with self._waiting_for(stand_in.file.path):
                        self._workspace.stand_ins.fill(path, stand_in)
                except (FileNotFoundError, NotADirectoryError):  # Another stand-in may have taken its place.
                    self._prepare(path, flags)

    @contextlib.contextmanager
    def _waiting_for(self, name: str) -> Iterator[None]:
        with self._lock:
            if not self.fetching:
                self._waiting_since = time.monotonic()
            self.fetching.append(name)
        try:
            yield
        finally:
            with self._lock:
                self.fetching.remove(name)
                if not self.fetching:
                    self._waited += time.monotonic() - self._waiting_since


def _interpreter(path: bytes) -> bytes:
    """Give the path of a script's interpreter, or nothing."""
    with contextlib.suppress(OSError, IndexError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            start = os.pread(descriptor, 256, 0)
        finally:
            os.close(descriptor)
        if start.startswith(b"#!"):
            return os.path.join(b"/".join(path.split(b"/")[:4]), start[2:].split()[0])
    return b""


def _listener_from(channel: socket.socket) -> Listener | None:
    with channel, contextlib.suppress(OSError, IndexError):
        poll = select.poll()
        poll.register(channel, select.POLLIN)
        poll.poll()
        os.set_inheritable(descriptor := socket.recv_fds(channel, 1, 1)[1][0], False)
        return Listener(descriptor)
    return None


@functools.cache
def why_untraceable() -> str:
    """Try once whether this host lets us hold a call, read its path and let it go on. Give the obstacle, if any."""
    ours, theirs = socket.socketpair()
    command = processes.command("base.seccomp")
    with theirs:
        trial = subprocess.Popen(command, stdin=theirs.fileno(), stderr=subprocess.PIPE, text=True)
    problem = ""
    if listener := _listener_from(ours):
        try:
            held = listener.receive()
            problem = "" if held and held.path else "it may not read the memory of its own processes"
            if held:
                listener.answer(held)
        except OSError:
            problem = "its Linux is older than 5.5"
        os.close(listener.descriptor)
    said = trial.communicate(timeout=_TRIAL_SECONDS)[1].strip()
    return problem if listener else said or "its trial failed"
