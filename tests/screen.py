"""A real terminal for tests: tmux, with a server of its own."""

import contextlib
import os
import shlex
import subprocess
import tempfile

from tests.servers import required, wait_until


class Screen:
    def __init__(self, socket, environment):
        self._command = [required("tmux"), "-u", "-f", os.devnull, "-S", socket]
        self._environment = environment

    def tmux(self, *words):
        return subprocess.check_output([*self._command, *words], env=self._environment, text=True)

    def text(self):
        return self.tmux("capture-pane", "-p")

    def type(self, text):
        self.tmux("send-keys", "-l", "--", text)

    def resize(self, columns, rows):
        self.tmux("resize-window", "-x", str(columns), "-y", str(rows))

    def wait_for(self, *texts):
        wait_until(lambda: all(map(self.text().__contains__, texts)), self.text)


@contextlib.contextmanager
def screen(shell, *command):
    """The command at 80x24, in the shell's folder. When it ends, the screen shows `exit STATUS` and stays."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        terminal = Screen(f"{folder}/tmux", {**shell.environment, "SHELL": "/bin/sh", "LC_ALL": "C.UTF-8"})
        script = f'{shlex.join(map(str, command))}; echo "exit $?"; read -r nothing'
        terminal.tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", shell.folder, script)
        try:
            yield terminal
        finally:
            terminal.tmux("kill-server")
