"""Talks to the agent through a command that gives a shell: `ssh HOST sh`, or plain `sh`.

It first sends a script that runs `--setup`, finds or takes in a Python, and becomes the agent. The script reaches `sh`
on stdin, so the user's login shell, which may be fish or tcsh, has nothing to parse.
"""

import contextlib
import json
import os
import select
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from clusterctl.base import processes
from clusterctl.base.limits import OLDEST_MINOR
from clusterctl.environments.installations import probe_source
from clusterctl.environments.variables import BEFORE_SETUP
from clusterctl.launch.folders import ANSWER_MARK
from clusterctl.launch.launcher import POLL_SECONDS, LaunchStep, end_group
from clusterctl.protocol.stored import NodeSpec, Platform

# ssh notices a dead link by itself. This is for a host that is connected but stuck, as on a dead NFS mount.
SILENCE_SECONDS = 120.0
# On a sound link, the far end finishes and ssh removes its socket within this time.
EXIT_SECONDS = 1.0
ERROR_BYTES = 4096
ERROR_LINES = 12

NEWEST_MINOR = max(16, sys.version_info.minor)

# This is valid in every Python, since it has to turn down the old ones.
_VERSION_CHECK = (
    f'import sys; sys.exit(sys.version_info < (3, {OLDEST_MINOR}) and "Python %d.%d" % sys.version_info[:2])'
)
_READ_AGENT = "import sys; exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"
# Debian's .bashrc ends early unless the shell is interactive, before the lines that `conda init` has added.
_CONDA_INIT = "eval \"$(sed -n '/^# >>> .* initialize >>>/,/^# <<< .* initialize <<</p' ~/.bashrc 2>/dev/null)\""
_AGENT = Path(__file__).with_name("agent.py").read_bytes()


class HostInfo(NamedTuple):
    """What the agent finds where it runs."""

    python: str
    platform: Platform
    has_numpy: bool
    has_node: bool
    client_address: str  # Our own address, as the host sees it.
    address: str

    @property
    def has_sent_python(self) -> bool:
        return "/clusterctl/runtimes/python3." in self.python


class AgentClient:
    """Our end of the agent's pipes. A failure is a `LaunchError` at the step's stage, and is final."""

    def __init__(self, command: Sequence[str], step: LaunchStep) -> None:
        self.step = step
        self.received: dict[str, Any] = {}  # This has the latest message of each kind, until it is taken.
        self._marker = os.urandom(8).hex()
        self._unfinished_line = b""
        self._stray_line = b""
        self._open = True
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        try:
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                cwd="/",
                # With no terminal and no askpass, not even a jump host can prompt.
                env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise step.failure(f"cannot run {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)

    def greet(self, seconds: float, then: str = "") -> None:
        """Wait until the shell answers. It `then` runs those commands, which spares a round trip."""
        self.write(os.fsencode(f"echo {self._marker} >&2; {_say(self._marker, 'hello')}\n{then}\n"))
        self.expect("hello", seconds)

    def start_agent(
        self, spec: NodeSpec, node: str, send_python: Callable[[str], str] | None = None, only_sent: bool = False
    ) -> HostInfo:
        """Run the setup, send the agent's source, and return what it finds.

        If there is no Python, `send_python` is told what the shell says of its machine, and gives the path of one.
        With `only_sent`, the host's own Pythons are passed over.
        """
        self.write(os.fsencode(script(spec, self._marker, node, only_sent)))
        self.step.begin("running --setup" if spec.setup else "finding Python")
        self.expect("ready")
        self.step.begin("finding Python")
        if machine := self.expect("python"):
            self.run_in_shell(f"become_agent {send_python(machine)}" if send_python else "break", "python")
        self.write(b"%d\n%s" % (len(_AGENT), _AGENT))
        facts = self.ask("describe", node=node, probe=probe_source())
        return HostInfo(**facts | {"platform": Platform(*facts["platform"])})

    def run_in_shell(self, line: str, reply: str) -> Any:
        """Have a shell that has found no Python run a line of commands, and wait for a message of that kind."""
        self.write(os.fsencode(line) + b"\n")
        return self.expect(reply)

    def ask(self, method: str, *, seconds: float = SILENCE_SECONDS, **arguments: Any) -> Any:
        """Call a method of the agent and return its result."""
        self.request(method, **arguments)
        return self.expect("reply", seconds)

    def request(self, method: str, **arguments: Any) -> None:
        self.write(json.dumps([method, arguments]).encode() + b"\n")

    def expect(self, kind: str, seconds: float = SILENCE_SECONDS) -> Any:
        """Wait for a message of that kind, and take it."""
        deadline = time.monotonic() + seconds
        while kind not in self.received:
            self._check(deadline, seconds)
            self.listen()
        return self.received.pop(kind)

    def listen(self, or_writable: bool = False) -> bool:
        """Wait briefly, take in what arrives, and return whether the far end is still there."""
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        if or_writable:
            poll.register(self._input, select.POLLOUT)
        if self._open and self._output.fileno() in dict(poll.poll(POLL_SECONDS * 1000)):
            data = os.read(self._output.fileno(), 1 << 16)
            self._open = bool(data)
            *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
            for line in lines:
                self._take(line)
        return self._open

    def exit_reason(self) -> str:
        """Return why the far end has gone, in the words of ssh, the shell or the agent."""
        if "failed" in self.received:
            return str(self.received["failed"])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        size = os.fstat(self._errors.fileno()).st_size
        errors = os.pread(self._errors.fileno(), ERROR_BYTES, max(0, size - ERROR_BYTES))
        # The script marks stderr at each stage, which cuts off whatever profiles printed earlier.
        words = errors.rpartition(self._marker.encode())[2].strip() or self._stray_line
        lines = [line.strip() for line in words.decode(errors="replace").splitlines() if line.strip("@ ")]
        if lines:
            return "\n".join(lines[-ERROR_LINES:])
        if self.is_cut():
            return "the connection was lost"
        return f"the shell {processes.describe_exit(self._process.returncode)}"

    def is_cut(self) -> bool:
        """Tell after a failure whether it was the connection's, rather than the far end's."""
        return self._process.returncode in (None, 255)

    def leave_master(self) -> None:
        """End the session alone. A master that it has started needs its helpers, such as the ssh to a jump host."""
        self._process.kill()
        self._process.wait()

    def close(self, graceful: bool = False) -> None:
        self._input.close()
        if graceful:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        end_group(self._process)
        self._output.close()
        self._errors.close()

    def _take(self, line: bytes) -> None:
        text = line.decode(errors="replace")
        if text.startswith((f"{self._marker} ", ANSWER_MARK)):
            kind, _, value = text.partition(" ")[2].partition(" ")
            self.received[kind] = json.loads(value)
            self._stray_line = b""
        elif line:
            self._stray_line = line  # A shell that refuses logins says so on stdout.

    def write(self, data: bytes) -> None:
        """Send the bytes, and keep reading meanwhile so that neither end blocks the other."""
        unsent = memoryview(data)
        deadline = time.monotonic() + SILENCE_SECONDS
        while unsent:
            self._check(deadline, SILENCE_SECONDS)
            try:
                unsent = unsent[os.write(self._input.fileno(), unsent) :]
                deadline = time.monotonic() + SILENCE_SECONDS
            except BlockingIOError:
                self.listen(or_writable=True)
            except BrokenPipeError:
                self.listen()  # The far end may have said why it left.

    def _check(self, deadline: float, seconds: float) -> None:
        self.step.pause()
        if not self._open or "failed" in self.received:
            raise self.step.failure(self.exit_reason())
        if time.monotonic() > deadline:
            raise self.step.failure(f"no answer within {seconds:.0f} s")


def program(path: str) -> str:
    """Return a path as a shell word, in which `~/` means the home folder where it runs."""
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)


def evaluating(setup: str) -> str:
    """Return the shell command that runs `--setup`, so that the node can tell what that has set."""
    command = f"eval {shlex.quote(setup)}"
    if "conda" in setup or "mamba" in setup:
        command = f"{_CONDA_INIT}; {command}"
    return f'{{ export {BEFORE_SETUP}="$(env)"; {command}; }}'


def script(spec: NodeSpec, marker: str, node: str, only_sent: bool) -> str:
    """Return the script as one compound command, so that the shell has read all of it when it says `ready`."""
    rest = _setup_and_search(spec, marker, node, only_sent)
    if spec.setup:  # `module` and its kin are defined by login shells, and `source` by bash.
        rest = f'exec "$(command -v bash || echo sh)" -l -c {shlex.quote(rest)}'
    return f"{{\nexec 3<&0 </dev/null\n{rest}\n}}\n"


def _say(marker: str, kind: str) -> str:
    return f"printf '\\n%s\\n' '{marker} {kind} null'"


def _setup_and_search(spec: NodeSpec, marker: str, node: str, only_sent: bool) -> str:
    others = [f"python3.{minor}" for minor in range(NEWEST_MINOR, OLDEST_MINOR - 1, -1)]
    usual = dict.fromkeys([f"python3.{sys.version_info.minor}", "python3", "python", *others])
    sent = f'"$bundles"/python3.{sys.version_info.minor}-*/bin/python3'
    # A Python that the setup put on the PATH is the one that the user wants, whatever its version.
    found = sent if only_sent else f'$chosen {" ".join(usual)} {sent} "$bundles"/python3.*/bin/python3'
    candidates = program(spec.python) if spec.python else found
    return f"""
        vacant() {{
            [ -d "${{XDG_CACHE_HOME:-$HOME/.cache}}"/clusterctl/nodes/{shlex.quote(node)} ] || {_say(marker, "vacant")}
        }}
        trap vacant EXIT
        clusterctl_python=$(command -v python3)
        echo {marker} >&2
        {evaluating(spec.setup) if spec.setup else ":"} >&2 3<&- || exit
        set +eu
        echo {marker} >&2
        {_say(marker, "ready")}
        unset chosen tried missing python words
        bundles="${{XDG_CACHE_HOME:-$HOME/.cache}}/clusterctl/runtimes"
        say() {{
            printf '\\n%s\\n' "{marker} $1 \\"$(printf '%s\\n' "$2" | tail -n 1 | tr -cd ' !#-[]-~')\\""
        }}
        become_agent() {{
            {_say(marker, "python")}
            exec "$1" -P -c {shlex.quote(_READ_AGENT)} {marker} <&3 3<&-
        }}
        [ "$(command -v python3)" = "$clusterctl_python" ] || chosen=python3
        for python in {candidates}; do
            if ! command -v "$python" >/dev/null; then
                [ "${{python#"$bundles"}}" != "$python" ] || missing="$missing $python"
            elif words=$("$python" -S -c {shlex.quote(_VERSION_CHECK)} 2>&1 3<&-); then
                become_agent "$python"
            else
                tried="$tried$python: $(printf '%s\\n' "$words" | head -n 1); "
            fi
        done
        if [ -z {shlex.quote(spec.python or "")} ]; then
            say python "$(uname -sm) $(getconf GNU_LIBC_VERSION 2>/dev/null || sw_vers -productVersion 2>/dev/null)"
            while read -r line <&3; do eval "$line"; done
        fi
        tried="$tried${{missing:+not found:}}$missing"
        printf '%s\\n' "no Python 3.{OLDEST_MINOR} or later here (${{tried%; }})" >&2
        echo "Name one with --python PATH, or load one with --setup." >&2
        exit 1
    """
