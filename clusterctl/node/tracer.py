"""Files on demand: a task sees all of its project and environment, and a file travels only when it is opened.

Nobody can say beforehand which files a task will read. So a file whose content has yet to come is a *stand-in*: a hole
with the right name, size and time. A runner that may meet one puts a seccomp filter on itself, which its descendants
inherit. That holds each `open` until the node's *tracer* has seen the path, and has filled it if it is a stand-in. FUSE
would need root or a helper, and a preloaded library misses static programs. A hole must never pass for content: a task
fails if a fetch does, or if a process outside the filter opens a stand-in of the project. A host that cannot trace
refuses a project's stand-ins, and fetches all packages at once.

The other parts (`runner/tracing.py` is not one: it records what a task of `--cache` touches, with ptrace):

    base/seccomp.py                           The filter and its listener
    data/names.py, trees/listings.py          List the files that do not go ahead, as `UNREAD`
    node/stand_ins.py, node/workspace.py      Make and fill a project's stand-ins, and notice untraced opens
    node/prefix.py, environments/shelf.py     The stand-ins of packages, which are filled a package at a time
    node/copies.py, head/projects.py          Ask for content and give it, by `FindContent`
    head/submitters.py                        Gets the content from a client, for a head elsewhere
    runner/main.py, node/runner_process.py    Install the filter: once configured, or before Python starts
    node/pool.py, node/slot.py                Start a tracer, fail its task, and keep waits out of the timeout
"""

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
    """Answers the held calls of one runner and its descendants. Its threads write the fields, for the loop to read."""

    def __init__(self, workspace: Workspace | None, prefix: Prefix | None) -> None:
        self._prefix = prefix
        self.failure: Unfilled | None = None  # A call has been refused for this reason, so its task must fail.
        self.fetching: list[str] = []  # Calls are waiting for these paths and packages.
        self.touches: Touches | None = None  # Set for a task of `--cache`, whose own tracing misses the held calls.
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
        if not (touches := self.touches):
            return
        if held.path:
            touches.note_open(held.path, held.flags)
        else:
            touches.note(b"", UNSEEN)

    def _may_go_on(self, held: HeldSyscall) -> bool:
        if self._workspace:
            self._workspace.is_watched = True
        try:
            if held.flags & os.O_APPEND and self._workspace:
                self._workspace.appended.add(os.fsdecode(os.path.realpath(held.path)))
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
            self._fill_path(held.path, held.flags)
            if held.executes:  # The system opens a script's interpreter by itself.
                self._fill_path(_interpreter(held.path), 0)
            self._note(held)
            error = 0
        except Unfilled as failure:
            self.failure = self.failure or failure
        finally:
            if error:
                self.failure = self.failure or Unfilled(f"cannot fetch {os.fsdecode(held.path)}")
            listener.answer(held, error)
            os.close(listener.descriptor)

    def _fill_path(self, path: bytes, flags: int) -> None:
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
                    self._fill_path(path, flags)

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
            # A relative interpreter is found from where the script's path starts, as `/proc/PID/cwd`.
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
    if listener:
        return problem
    return said or "its trial failed"
