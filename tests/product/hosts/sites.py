"""A user with two nodes at hand, on this machine or over SSH."""

import os
import subprocess

from clusterctl.admin.lifecycle import take_down
from clusterctl.cli.views.status import status_data
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import StatusPoller
from tests.servers import wait_until
from tests.shell import Shell

# A task that tells that it has started, and ends when the gate is opened.
GATED = 'touch "$0.started"; until [ -e "$0" ]; do sleep 0.1; done; echo "$CLUSTERCTL_NODE $CLUSTERCTL_ATTEMPT"'


class Site(Shell):
    def __init__(self, folder, hosts=None):
        super().__init__(folder / "project", folder / "state")
        self.hosts = hosts
        self.names = hosts.names if hosts else ["local1", "local2"]
        self.gate = (hosts.folder if hosts else folder) / f"gate-{os.urandom(4).hex()}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for folder in self.clusters():
            take_down(folder, discard=True, force=True)
        self.close()

    def up(self, count=2, workers=1):
        """The words that bring up that many nodes, of that many workers each."""
        nodes = ["--ssh-config", str(self.hosts.config), *self.names[:count]] if self.hosts else [f"--nodes={count}"]
        return ["up", "-n", str(workers), *nodes]

    def status(self):
        """What `status --json` prints. Where it can, it spares starting a program for each look."""
        if self.prefix:
            return self.json("status", expect=None)[0]
        with StatusPoller(HeadAddress(self.clusters()[0])) as poller:
            return status_data("default", poller.look(30))

    def nodes(self, field):
        return {node["name"]: node[field] for node in self.status()["nodes"]}

    def wait_for(self, field, condition):
        """Until that holds of the nodes' field, given by node."""
        wait_until(lambda: condition(self.nodes(field)), lambda: self("status", expect=None).stdout)

    def start_gated(self, node):
        started = self.gate.with_suffix(".started")
        for path in (self.gate, started):
            path.unlink(missing_ok=True)
        job = self("submit", "--detach", "--on", node, "--", "sh", "-c", GATED, str(self.gate)).stdout.strip()
        wait_until(started.exists)
        return job

    def finish_gated(self, job):
        """Gives the node that it ended on, and which attempt that was."""
        self.gate.touch()
        node, attempt = self("wait", job).stdout.split()[-2:]
        return node, int(attempt)

    def assert_nothing_is_left(self):
        assert not self.processes()
        for name in self.names if self.hosts else ():
            assert not self.hosts.node_folders(name)
            wait_until(lambda name=name: not self.hosts.processes(name))


def check_that_a_stream_sees_new_files(site, *words, line):
    """Write files one by one, and have `--follow` print each, for that `line` with the file's name in it."""
    site.write("old", "stale\n")
    command = [*site.command, "submit", "--follow", "--on", "host2", *words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=site.folder, env=site.environment, text=True, **pipes) as submit:
        for name, text in ("new", "first\n"), ("old", "second\n"), ("old", "the third\n"), ("newer", "fourth\n"):
            site.write(name, text)
            print(line.format(name), file=submit.stdin, flush=True)
            assert submit.stdout.readline() == text
    assert submit.returncode == 0
