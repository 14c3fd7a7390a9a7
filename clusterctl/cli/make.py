"""`make SHELL=clusterctl .SHELLFLAGS='submit --shell'` hands us every script, but two kinds are better run here.

The output of `$(shell ...)` becomes part of the makefile, so it must describe this machine: a host's `pwd` is a copy
that will be gone. A sub-make only hands out work, and here it can share the jobserver and submit to every node.
A wrong guess costs only time, since running a script here is what make would have done without us.
"""

import contextlib
import os
import re
import shlex
import signal
import stat
import sys

# This tells a sub-make's shells the folder of the outermost make.
_TOP = "CLUSTERCTL_MAKE_FOLDER"


def as_shell_of_make(script: str) -> str:
    """Give the script to submit. If this process is make's shell, and the script belongs here, become bash instead."""
    has_pipe = stat.S_ISFIFO(os.fstat(1).st_mode)
    if not (has_pipe or "MAKELEVEL" in os.environ) or not (make := _calling_make()):
        return script
    top = os.environ.setdefault(_TOP, os.getcwd())
    if re.search(rf"(?<![^\s;&|(]){re.escape(make)}(?![^\s;&|)])", script) or (has_pipe and _make_reads_stdout()):
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and programs would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.execvp("bash", ["bash", "-o", "pipefail", "-c", script])
    # make hands its own stdin to some recipe or other, which is not worth a notice from each.
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return _from_folder(top, script)


def _from_folder(top: str, script: str) -> str:
    """Submit from the outermost make's folder, since a sub-make's recipes use files above their own, as in `../lib`."""
    below = os.path.relpath(os.getcwd(), top)
    if below.split(os.sep)[0] in (".", ".."):
        return script
    os.chdir(top)
    os.environ["PWD"] = top
    return f"cd {shlex.quote(f'./{below}')} || exit; {script}"


def _calling_make() -> str:
    """Give the parent's program, if that is a make which has our very options as its `.SHELLFLAGS`."""
    import psutil

    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        words, inherited = parent.cmdline(), parent.environ().get("MAKEFLAGS", "").replace("\\ ", " ")
        flags = f".SHELLFLAGS={' '.join(sys.argv[1:-1])}"
        if flags in words or f"{flags} " in f"{inherited} ":
            return words[0]
    return ""


def _make_reads_stdout() -> bool:
    """A recipe has make's own stdout, while `$(shell ...)` has a pipe to make. Only Linux can tell."""
    try:
        return not os.path.samestat(os.fstat(1), os.stat(f"/proc/{os.getppid()}/fd/1"))
    except OSError:
        return False
