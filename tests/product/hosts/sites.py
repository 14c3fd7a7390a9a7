"""A user with two nodes at hand, on this machine or over SSH."""

import os

from tests.servers import wait_until
from tests.shell import Shell

# A task that tells that it has started, and ends when the gate is opened.
GATED = 'echo started; until [ -e "$0" ]; do sleep 0.02; done; echo "$CLUSTERCTL_NODE $CLUSTERCTL_ATTEMPT"'


class Site(Shell):
    def __init__(self, folder, hosts=None):
        super().__init__(folder / "project", folder / "state")
        self.hosts = hosts
        self.names = hosts.names if hosts else ["local1", "local2"]
        self.gate = (hosts.folder if hosts else folder) / f"gate-{os.urandom(4).hex()}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def up(self, count=2):
        """The words that bring up that many nodes, of one worker each."""
        nodes = ["--ssh-config", str(self.hosts.config), *self.names[:count]] if self.hosts else [f"--nodes={count}"]
        return ["up", "-n", "1", *nodes]

    def status(self):
        return self.json("status", expect=None)[0]

    def nodes(self, field):
        return {node["name"]: node[field] for node in self.status()["nodes"]}

    def wait_for(self, field, condition):
        """Until that holds of the nodes' field, given by node."""
        wait_until(lambda: condition(self.nodes(field)), lambda: self("status", expect=None).stdout)

    def start_gated(self, node):
        job = self("submit", "--detach", "--on", node, "--", "sh", "-c", GATED, str(self.gate)).stdout.strip()
        wait_until(lambda: "started" in self("logs", job).stdout)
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
