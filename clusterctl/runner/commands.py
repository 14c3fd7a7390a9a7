"""A runner runs a command as its child, with the runner's own stdout and stderr.

A command may leave processes behind. They would print into the next task's log, or finish an output after it has been
collected. Killing them at once would cut short a `tee` or a background `gzip`. So they get a moment, and longer if they
may be writing an output. If any is still there then, the runner takes no further task, and they end with it.
"""

import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from clusterctl.base import attempts, processes, system
from clusterctl.base.files import stamp
from clusterctl.data import values
from clusterctl.data.copy_paths import CopyPaths, moved_in
from clusterctl.errors import OutputMismatch
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import RankAssignment
from clusterctl.protocol.runner import Configure
from clusterctl.protocol.stored import DATA_MARK, QUOTED_DATA_MARK, STDIN, Error
from clusterctl.runner.context import context, current
from clusterctl.runner.exceptions import Failure
from clusterctl.runner.frozen import sitecustomize
from clusterctl.runner.imports import frozen_files

if TYPE_CHECKING:
    from clusterctl.runner.outputs import AttemptOutputs

# What a command leaves running, such as a `tee` on its output, gets this long before it is ended.
LEFTOVER_SECONDS = 1.0
# It gets this long if the task has outputs, since it may be about to write one, and this long once it is seen to.
BYSTANDER_SECONDS, WRITER_SECONDS = 10.0, 60.0
# An earlier release wrote this into the path of a staged `{out}`.
_EARLIER_OUT = b".attempt\0-"
_BROKEN_PIPE = (
    ", which stands for SIGPIPE\n"
    "Under pipefail, which --shell sets, a pipeline fails when a reader such as `head` stops early. "
    "Put `set +o pipefail;` before that pipeline."
)


class Commands:
    """Runs the commands of one runner, one at a time."""

    def __init__(self, configuration: Configure, paths: CopyPaths | None = None) -> None:
        self.has_leftovers = False  # A command has left processes behind, which end with this runner.
        self.peak_bytes = 0  # The largest process of the last command had this much memory.
        self._host = configuration.host
        self._paths = paths
        self._places = configuration.places
        self._scratch = configuration.scratch
        stdin = [file for file in frozen_files(configuration) if file.path == STDIN]
        self._actions = [
            (os.POSIX_SPAWN_OPEN, 0, f"{configuration.files}/{file.key}", os.O_RDONLY, 0) for file in stdin
        ]
        # Python would otherwise trust a .pyc that was made from another version of a file in the same second.
        self._variables = {b"PYTHONDONTWRITEBYTECODE": b"1", **os.environb}

    def run(
        self,
        argv: Sequence[bytes],
        run: int,
        in_terminal: bool,
        outputs: "AttemptOutputs | None",
        ok: Sequence[int] = (),
    ) -> int | None:
        """Run the current attempt's command, and raise `Failure` unless it succeeds. Give a status that is `ok`."""
        assert current.task is not None
        assign, attempt = current.task
        self.peak_bytes = 0
        argv = self._arguments(argv, run)
        variables = self._variables_for(attempt.task, assign.gang)
        is_task = bool(attempt.task)
        if in_terminal:
            variables = _for_debugging(variables) if is_task else _outside_tasks(self._variables)
        try:
            pid = os.posix_spawnp(
                argv[0],
                argv,
                variables,
                file_actions=self._actions if is_task else (),
                setpgroup=os.getpgrp() if in_terminal else 0,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError as error:
            status, why = (127, "command not found") if isinstance(error, FileNotFoundError) else (126, error.strerror)
            message = f"{os.fsdecode(argv[0])}: {why}"
            raise Failure(Error("exited", "CommandFailed", message, "task", status=status)) from None
        _, raw_status, usage = os.wait4(pid, 0)
        status, self.peak_bytes = os.waitstatus_to_exitcode(raw_status), system.peak_in(usage)
        self.has_leftovers = _any_left_after(pid, LEFTOVER_SECONDS)
        try:
            if self.has_leftovers and outputs and outputs.has_required and status in (0, *ok):
                self._await_writers(pid, outputs)
        finally:
            if self.has_leftovers and not system.LINUX:  # The node could not tell that they are this runner's.
                processes.end(lambda: _leftovers(pid))
        if status not in (0, *ok):
            kind, code = ("exited", status) if status > 0 else ("crashed", 128 - status)
            message = f"it {processes.describe_exit(status)}"
            if status == 128 + signal.SIGPIPE:
                message += _BROKEN_PIPE
            raise Failure(Error(kind, "CommandFailed", message, "task", status=code))
        return status or None

    def _arguments(self, argv: Sequence[bytes], run: int) -> list[bytes]:
        """Have a command's paths lead to their places on this node. A NUL stands for the attempt's id."""
        if any(_EARLIER_OUT in word for word in argv):
            raise OutputMismatch("an earlier release chose the path of its {out}\n`clusterctl retry` runs it anew.")
        if self._places:
            argv = [os.fsencode(moved_in(os.fsdecode(word), self._places)) for word in argv]
        if self._paths:
            argv = self._paths.in_command(argv)
        for name, place in values.data_places.items():
            marks = {DATA_MARK: place, QUOTED_DATA_MARK: place.replace("'", "'\\''")}
            for mark, text in marks.items():
                argv = [word.replace(mark.format(name).encode(), os.fsencode(text)) for word in argv]
        return [word.replace(b"\0", b"%d" % run) for word in argv]

    def _variables_for(self, task: int, gang: RankAssignment | None) -> dict[bytes, bytes]:
        ours = {f"CLUSTERCTL_{name.upper()}": value for name, value in context()._asdict().items()}
        if sitecustomize.INDEX.encode() in self._variables:
            ours[sitecustomize.REWRITTEN] = f"{self._scratch}/rewritten-{job_of(task)}"
            ours[sitecustomize.BEGAN] = time.time_ns()
        if gang:
            ours |= torchrun_variables(gang, self._host)
        return self._variables | {name.encode(): os.fsencode(str(value)) for name, value in ours.items()}

    def pass_on(self, *names: str) -> None:
        """Give later commands those of this process's variables."""
        self._variables |= {name: os.environb[name] for name in map(os.fsencode, names)}

    def look_for_leftovers(self) -> None:
        self.has_leftovers = system.LINUX and _any_left_after(0, 0.001)

    def _await_writers(self, group: int, outputs: "AttemptOutputs") -> None:
        """Wait for what a command has left running, and fail if a process that writes an output has to be killed.

        A daemon, which has left the command's process group, is waited for only while it holds an output open.
        """
        began, output = time.monotonic(), ""
        before = {path: stamp(path) for path in outputs.written()}
        while self.has_leftovers:
            leftovers, written = _leftovers(group), outputs.written()
            held = processes.open_for_writing(leftovers).keys() & written.keys()
            if not held and not any(processes.is_in_group(process.pid, group) for process in leftovers):
                return
            output = next(
                (written[path] for path in written if path in held or stamp(path) != before.get(path)), output
            )
            if (waited := time.monotonic() - began) > (WRITER_SECONDS if output else BYSTANDER_SECONDS):
                killed = f"was killed {waited:.0f} s after the command ended"
                advice = "End the script with `wait` to let it finish, or stop it there."
                if output:
                    raise OutputMismatch(f"a background process was still writing {output}, and {killed}\n{advice}")
                print(f"clusterctl: a background process {killed}. {advice}", file=sys.stderr)
                return
            self.has_leftovers = _any_left_after(group, 0.25)


def torchrun_variables(gang: RankAssignment, own_host: str) -> dict[str, object]:
    """Return torchrun's variables for the place of this rank, whose node has that address. See `node/torchrun.py`."""
    import socket

    from clusterctl.runner.collectives import broadcast

    with socket.socket() as probe:  # It is bound only to find a port that is free.
        probe.bind(("", 0))
        mine = own_host, socket.gethostname(), probe.getsockname()[1]
    host, hostname, port = broadcast(mine, root=0)
    if not host:  # Rank 0 is on the head's machine.
        host = hostname if own_host else "127.0.0.1"
    node, groups = gang.nodes[gang.rank], list(dict.fromkeys(gang.nodes))
    return {
        "RANK": gang.rank,
        "WORLD_SIZE": len(gang.nodes),
        "LOCAL_RANK": gang.nodes[: gang.rank].count(node),
        "LOCAL_WORLD_SIZE": gang.nodes.count(node),
        "GROUP_RANK": groups.index(node),
        "GROUP_WORLD_SIZE": len(groups),
        "ROLE_NAME": "default",
        "ROLE_RANK": gang.rank,
        "ROLE_WORLD_SIZE": len(gang.nodes),
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }


def _for_debugging(variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Have each Python that the command starts stop in the debugger at an exception that it does not catch."""
    path = [os.fsencode(os.path.dirname(sitecustomize.__file__)), *filter(None, [variables.get(b"PYTHONPATH")])]
    return variables | {b"PYTHONPATH": b":".join(path), sitecustomize.DEBUG.encode(): b"1"}


def _outside_tasks(variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """What a user runs in a terminal is no task, and knows only its node."""
    kept = {name: value for name, value in variables.items() if name != attempts.RUNNER.encode()}
    return kept | {b"CLUSTERCTL_NODE": os.fsencode(current.node)}


def _leftovers(group: int) -> list[processes.Process]:
    """List what a command that has ended has left running. Only Linux hands such processes to the runner."""
    return processes.descendants() if system.LINUX else processes.in_group(group)


def _any_left_after(group: int, seconds: float) -> bool:
    """Reap this process's children, and return whether any of them or of the group is left after that time."""
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            if system.LINUX:
                reaped = os.waitpid(-1, os.WNOHANG)[0]
            else:
                reaped = 0
                os.killpg(group, 0)
            if not reaped:
                time.sleep(0.005)
    except (ChildProcessError, ProcessLookupError, PermissionError):
        return False
    return True
