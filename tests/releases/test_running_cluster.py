"""A cluster that the last release left running is taken down with nothing lost, and refuses everything else."""

import shutil
from pathlib import Path

import numpy
import pytest

import clusterctl
from clusterctl.launch import daemons
from tests.releases.installations import python, shell_of
from tests.servers import wait_until
from tests.shell import Shell
from tests.sshd import ssh_hosts

KEEP_A_VALUE = """
    import numpy
    with clusterctl.connect() as cluster:
        array = cluster.submit(lambda: numpy.random.default_rng().random(200_000)).keep()
        print(json.dumps([array.id, cluster.submit(lambda array: float(array.sum()), array).result()]))
"""


class Upgrade:
    """The last release is installed on a laptop, and a cluster of it holds a value that no second run would give."""

    def __init__(self, release, laptop):
        self.installed = laptop / "site-packages"
        shutil.copytree(release, self.installed)
        self.shell = shell_of(self.installed, Shell(laptop / "project", laptop / "state"))

    def start(self, *nodes):
        self.shell("up", "-n", "1", *nodes)
        self.handle, self.total = python(self.shell, KEEP_A_VALUE)

    def install(self):
        """Replace the files under the running daemons, as pip does."""
        shutil.rmtree(self.installed / "clusterctl")
        shutil.copytree(Path(clusterctl.__file__).parent, self.installed / "clusterctl")

    def assert_the_value_is_whole(self):
        self.shell("get", self.handle, "-o", "saved.npy")
        assert numpy.load(self.shell.folder / "saved.npy").sum() == self.total

    def assert_refuses(self, *commands):
        for words in commands:
            refused = self.shell(*words.split(), expect=125)
            assert "`clusterctl down`, and then `clusterctl up`" in refused.stdout + refused.stderr


@pytest.fixture
def upgrade(last_release, tmp_path):
    upgrade = Upgrade(last_release, tmp_path / "laptop")
    yield upgrade
    upgrade.shell.close()


@pytest.fixture
def host(tmp_path, runtimes):
    with ssh_hosts(tmp_path / "hosts", 1, tmp_path / "laptop") as hosts:
        hosts.keep_runtimes_in(runtimes)
        yield hosts


def test_down_saves_the_values_on_a_host_and_every_other_command_says_to_run_it(upgrade, host):
    upgrade.start("--ssh-config", str(host.config), "host1")
    shell = upgrade.shell
    shell("submit", "--detach", "--", "sleep", "600")
    upgrade.install()
    upgrade.assert_refuses("up", "status", "jobs", "submit math:sqrt 4", "down host1")

    assert "not saved" not in shell("down").stderr
    assert not shell.processes() and not host.node_folders("host1")
    wait_until(lambda: not host.processes("host1"))
    upgrade.assert_the_value_is_whole()
    assert shell.json("jobs")[-1]["state"] == "cancelled"


def test_without_their_head_the_values_on_this_machine_are_saved_from_disk(upgrade):
    upgrade.start()
    daemons.kill_head(upgrade.shell.clusters()[0])
    upgrade.install()
    upgrade.assert_refuses("up")
    assert "not saved" not in upgrade.shell("down").stderr
    assert not upgrade.shell.processes()
    upgrade.shell("up", "-n", "1")
    upgrade.assert_the_value_is_whole()


def test_without_their_head_the_values_on_a_host_are_given_up_only_on_request(upgrade, host):
    upgrade.start("--ssh-config", str(host.config), "host1")
    daemons.kill_head(upgrade.shell.clusters()[0])
    upgrade.install()
    assert upgrade.handle in upgrade.shell("down", expect=125).stderr
    assert host.node_folders("host1")
    upgrade.shell("down", "--discard")
    assert not host.node_folders("host1")


def test_down_saves_the_values_behind_a_head_elsewhere(upgrade, host):
    upgrade.start("--ssh-config", str(host.config), "--head", "host1", "host1")
    upgrade.install()
    upgrade.assert_refuses("up", "jobs")
    assert "not saved" not in upgrade.shell("down").stderr
    wait_until(lambda: not host.processes("host1"))
    upgrade.assert_the_value_is_whole()
    upgrade.shell("down")
