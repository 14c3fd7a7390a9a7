"""The shell script that runs `--setup`, finds a Python and becomes the agent.

It reaches `sh` on stdin, so the user's login shell, which may be fish or tcsh, has nothing to parse.
"""

import shlex
import sys

from clusterctl.protocol.members import Member

OLDEST_MINOR = 11
NEWEST_MINOR = max(16, sys.version_info.minor)

# Valid in every Python, since it has to turn down the old ones.
_VERSION_CHECK = (
    f'import sys; sys.exit(sys.version_info < (3, {OLDEST_MINOR}) and "Python %d.%d" % sys.version_info[:2])'
)
_READ_AGENT = "import sys; exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"


def program(path: str) -> str:
    """A path as a shell word, in which `~/` means the home folder where it runs."""
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)


def script(member: Member, marker: str, node: str) -> str:
    """One compound command, so the shell has read all of it, and will read no more, by the time it says `hello`."""
    rest = _setup_and_search(member, marker, node)
    if member.setup:  # `module` and its kin are defined by login shells, and `source` by bash.
        rest = f'exec "$(command -v bash || echo sh)" -l -c {shlex.quote(rest)}'
    return f"{{\nexec 3<&0 </dev/null\necho {marker} >&2\n{_say(marker, 'hello')}\n{rest}\n}}\n"


def _say(marker: str, kind: str) -> str:
    return f"printf '\\n%s\\n' '{marker} {kind} null'"


def _setup_and_search(member: Member, marker: str, node: str) -> str:
    others = [f"python3.{minor}" for minor in range(NEWEST_MINOR, OLDEST_MINOR - 1, -1)]
    usual = dict.fromkeys([f"python3.{sys.version_info.minor}", "python3", "python", *others])
    # A Python that the setup put on the PATH is the one that the user wants, whatever its version.
    candidates = program(member.python) if member.python else f"$chosen {' '.join(usual)}"
    return f"""
        vacant() {{
            [ -d "${{XDG_CACHE_HOME:-$HOME/.cache}}"/clusterctl/nodes/{shlex.quote(node)} ] || {_say(marker, "vacant")}
        }}
        trap vacant EXIT
        clusterctl_python=$(command -v python3)
        echo {marker} >&2
        eval {shlex.quote(member.setup or ":")} >&2 3<&- || exit
        set +eu
        echo {marker} >&2
        {_say(marker, "ready")}
        unset chosen tried missing python words
        [ "$(command -v python3)" = "$clusterctl_python" ] || chosen=python3
        for python in {candidates}; do
            if ! command -v "$python" >/dev/null; then
                missing="$missing $python"
            elif words=$("$python" -S -c {shlex.quote(_VERSION_CHECK)} 2>&1 3<&-); then
                exec "$python" -P -c {shlex.quote(_READ_AGENT)} {marker} <&3 3<&-
            else
                tried="$tried$python: $(printf '%s\\n' "$words" | head -n 1); "
            fi
        done
        tried="$tried${{missing:+not found:}}$missing"
        printf '%s\\n' "no Python 3.{OLDEST_MINOR} or later here (${{tried%; }})" >&2
        echo "Name one with --python PATH, or load one with --setup." >&2
        exit 1
    """
