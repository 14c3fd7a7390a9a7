"""Using clusterctl as a user does: from a folder, with a state folder of one's own."""

import json
import os
import subprocess
import sys
import textwrap

from clusterctl.base import processes
from clusterctl.launch.folders import ClusterFolder
from tests import warm

CLUSTERCTL = [sys.executable, "-m", "clusterctl"]


class Shell:
    def __init__(self, folder, home):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.home = home
        self.command = CLUSTERCTL
        self.prefix = []  # A command that runs clusterctl somewhere else.
        self.environment = {**os.environ, "CLUSTERCTL_HOME": str(home)}
        for name in ("CLUSTERCTL_CLUSTER", "PYTEST_CURRENT_TEST"):  # The second would give each test new runners.
            self.environment.pop(name, None)

    def __call__(self, *words, expect=0, stdin=b""):
        """Run a command, check its exit status unless `expect` is None, and give it with its output as text."""
        if self.command == CLUSTERCTL and not self.prefix and warm.suits(self.environment):
            done = warm.run(words, self.folder, self.environment, stdin)
        else:
            command = [*self.prefix, *self.command, *words]
            done = subprocess.run(command, cwd=self.folder, env=self.environment, input=stdin, capture_output=True)
        done.stdout, done.stderr = (data.decode(errors="surrogateescape") for data in (done.stdout, done.stderr))
        assert expect in (None, done.returncode), f"{words} exited {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def json(self, command, *words, expect=0):
        """The lines that a command prints with --json."""
        return [json.loads(line) for line in self(command, "--json", *words, expect=expect).stdout.splitlines()]

    def start(self, *words):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*self.prefix, *self.command, *words]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, **pipes)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def shorten(self, constant, seconds):
        """Give a deadline, such as `head.head._SAVING_SECONDS`, that value in the processes that start from now on."""
        module, _, name = constant.rpartition(".")
        text = f"import clusterctl.{module} as module\nassert module.{name} > {seconds}\nmodule.{name} = {seconds}"
        self.environment["PYTHONPATH"] = str(self.write("../shortened/sitecustomize.py", text).parent)

    def clusters(self):
        return [ClusterFolder(path.parent) for path in self.home.glob("clusters/*/cluster")]

    def processes(self):
        """Every process on this machine that belongs to one of these clusters."""
        return [process for folder in self.clusters() for process in processes.trees(mark=f"{folder.config().id}/")]

    def close(self):
        for folder in self.clusters():
            if folder.head() or folder.config().members:
                self("down", "--cluster", folder.name, "--discard", "--force")
        assert not self.processes()
