"""A login for which ssh had to ask is closed with its node, and one that is refused is not repeated."""

import os
import shutil
import subprocess

import psutil
import pytest

from tests.product.hosts.sites import Site
from tests.screen import screen
from tests.servers import wait_until
from tests.shell import CLUSTERCTL
from tests.sshd import ssh_hosts


@pytest.fixture
def locked(ssh):
    """The words for `up` with a key that has a passphrase, which stands for a password or a code."""
    ssh.environment["CLUSTERCTL_CLUSTER"] = f"locked-{os.urandom(3).hex()}"  # A head leaves its record on the host.
    key = shutil.copy(ssh.hosts.folder / "id", ssh.folder.parent / "locked")
    subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", "sesame", "-f", key], check=True)
    config = ssh.write("../config", ssh.hosts.config.read_text().replace(f"{ssh.hosts.folder}/id", str(key)))
    before = {name: logins(ssh, name) for name in ssh.names}
    ssh.logins = lambda name: logins(ssh, name) - before[name]
    return ["up", "-n", "1", "--ssh-config", str(config)]


def logins(site, name):
    """The processes that are connected to a host's sshd. They are found by that alone."""
    connections = psutil.net_connections("tcp")
    return {each.pid for each in connections if each.pid and each.raddr == site.hosts.addresses[name]}


def answering(site, *words, prompts=1, status=0):
    with screen(site, *CLUSTERCTL, *words) as terminal:

        def asks(count):
            """An answered prompt may be drawn over, so a later one is known by the notice above it."""
            parts = terminal.text().split("logging in again")
            return "Enter passphrase" in "".join(parts[count:] if count > 1 else parts)

        for count in range(1, prompts + 1):
            wait_until(lambda count=count: asks(count), terminal.text)
            terminal.type("sesame\n")
        terminal.wait_for(f"exit {status}")


def test_a_dropped_login_waits_for_up_and_down_closes_each(ssh, locked):
    answering(ssh, *locked, "host1", "host2", prompts=2)
    ssh("down", "host2")
    wait_until(lambda: not ssh.logins("host2"))

    [master] = ssh.logins("host1")
    psutil.Process(master).kill()
    ssh.wait_for("reason", lambda reasons: "Only `clusterctl up host1` tries again" in (reasons["host1"] or ""))
    answering(ssh, "up", "host1")
    ssh("down")
    wait_until(lambda: not ssh.logins("host1"))


def test_a_failed_up_closes_its_login(ssh, locked):
    answering(ssh, *locked, "--setup", "false", "host1", status=125)
    wait_until(lambda: not ssh.logins("host1"))


def test_so_does_one_whose_head_was_to_be_elsewhere(ssh, locked):
    answering(ssh, *locked, "--setup", "false", "--head", "host1", "host1", status=125)
    wait_until(lambda: not ssh.logins("host1"))


def test_down_closes_the_login_to_a_head_elsewhere(ssh, locked):
    answering(ssh, *locked, "--head", "host1", "host1")
    assert ssh.logins("host1")
    ssh("down")
    wait_until(lambda: not ssh.logins("host1"))


def test_up_leaves_no_head_on_a_host_that_forwards_nothing(tmp_path, runtimes):
    with ssh_hosts(tmp_path / "hosts", 1, AllowTcpForwarding="no") as strict, Site(tmp_path, strict) as site:
        strict.keep_runtimes_in(runtimes)
        assert "AllowTcpForwarding" in site(*site.up(1), "--head", "host1", expect=125).stderr
        wait_until(lambda: not strict.processes("host1") and not logins(site, "host1"), seconds=10)
