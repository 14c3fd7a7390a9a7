"""The fallbacks for macOS work, as far as Linux can stand in for it."""

import os
import subprocess
import sys

from tests.servers import wait_until


def without_linux(shell):
    """Have every process of the shell's clusters take the paths that it would take on another system."""
    folder = shell.write(
        "../stand-in/sitecustomize.py", "from clusterctl.base import system\nsystem.LINUX = False"
    ).parent
    shell.environment["PYTHONPATH"] = str(folder)
    program = "from clusterctl.base import system; print(system.LINUX)"
    assert subprocess.check_output([sys.executable, "-c", program], env=shell.environment) == b"False\n"


def test_a_background_writer_is_waited_for_and_a_leftover_is_ended_with_no_subreaper(shell):
    without_linux(shell)
    shell("up", "-n", "1")
    shell("submit", "--out", "log", "--shell", "(echo a; sleep 1.5; echo b) > log &")
    assert (shell.folder / "log").read_text() == "a\nb\n"
    pid = shell("submit", "--shell", "env -i sleep 600 > /dev/null & echo $!").stdout.strip()
    wait_until(lambda: not os.path.exists(f"/proc/{pid}/fd/0"))
