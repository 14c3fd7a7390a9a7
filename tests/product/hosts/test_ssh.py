"""What only SSH hosts can do to a cluster."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import zipfile

import psutil
import pytest

from clusterctl.launch.folders import NodeFolder
from tests.product.hosts.sites import Site
from tests.screen import screen
from tests.servers import wait_until
from tests.shell import CLUSTERCTL
from tests.sshd import ssh_hosts


@contextlib.contextmanager
def switched_off(hosts, name):
    hosts.switch_off(name)
    try:
        yield
    finally:
        hosts.switch_on(name)


def test_a_host_that_is_off_fails_up_unless_enough_others_start(ssh):
    with switched_off(ssh.hosts, "host2"):
        refusal = ssh(*ssh.up(), expect=125).stderr.partition("error: ")[2]
        assert refusal.startswith("host2: logging in: ssh: connect to host 127.0.0.1 port")
        assert "add --min-nodes 1" in refusal
        ssh.assert_nothing_is_left()

        assert "is degraded" in ssh(*ssh.up(), "--min-nodes", "1").stderr
        [status] = ssh.json("status", expect=1)
        assert status["nodes"][1]["reason"].startswith("never joined")
        assert ssh("submit", "math:factorial", "5").stdout == "120\n"
    ssh.wait_for("state", lambda states: states["host2"] == "healthy")


def test_a_dropped_tunnel_costs_nothing_and_a_rebooted_host_rejoins(ssh):
    ssh(*ssh.up(1))
    job, pids = ssh.start_gated("host1"), ssh.nodes("pid")
    [login] = psutil.Process(ssh.status()["head"]["pid"]).children()
    login.kill()
    assert ssh.finish_gated(job) == ("host1", 1)
    assert ssh.nodes("pid") == pids

    job = ssh.start_gated("host1")
    ssh.hosts.switch_off("host1")
    ssh.hosts.switch_on("host1")
    assert ssh.finish_gated(job) == ("host1", 2)


def test_down_names_a_host_that_it_could_not_check_and_tries_it_again(ssh):
    ssh(*ssh.up())
    with switched_off(ssh.hosts, "host2"):
        assert "could not check host2" in ssh("down", expect=125).stderr
    ssh("down")
    ssh.assert_nothing_is_left()


def test_run_brings_requirements_to_the_hosts(ssh):
    with zipfile.ZipFile(ssh.folder / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "def greet(): return 'hello'")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    ssh.write("requirements.txt", "--no-index\n./greeting-1.0-py3-none-any.whl\n")
    options = ["--hosts", "host1", "--ssh-config", str(ssh.hosts.config), "-r", "requirements.txt"]
    assert ssh("run", *options, "greeting:greet").stdout == "hello\n"
    ssh.assert_nothing_is_left()


def test_the_hosts_of_a_killed_run_are_left_clean(ssh):
    options = ["--hosts", "host1", "--ssh-config", str(ssh.hosts.config)]
    with ssh.start("run", *options, "--shell", "echo started; sleep 600") as run:
        assert run.stdout.readline() == "started\n"
        run.send_signal(signal.SIGKILL)
    wait_until(lambda: not ssh.clusters())
    ssh.assert_nothing_is_left()


def test_a_node_connects_directly_where_forwarding_is_forbidden(tmp_path, runtimes):
    with ssh_hosts(tmp_path / "hosts", 1, AllowTcpForwarding="no") as strict, Site(tmp_path, strict) as site:
        strict.keep_runtimes_in(runtimes)
        [report] = site.json("doctor", "host1", "--ssh-config", str(strict.config))
        assert [check["check"] for check in report["checks"] if check["state"] == "warning"].count("tunnel") == 1
        assert not strict.node_folders("host1")
        site(*site.up(1))
        site.write("here.py", "import os\ndef folder(): return os.getcwd()")
        assert site("submit", "here.py:folder").stdout == f"{site.folder}\n"  # This host sees the very same folder.


def test_doctor_tells_each_host_apart(ssh):
    with switched_off(ssh.hosts, "host2"):
        report = ssh("doctor", "host[1-2]", "--ssh-config", str(ssh.hosts.config), expect=125).stdout
    first, second = report.split("host2: failed\n")
    assert "a reverse tunnel works" in first
    assert "Connection refused" in second


def with_settings(ssh, *lines):
    """Give a configuration in which those lines come first."""
    return str(ssh.write("../ssh_config", "\n".join([*lines, ssh.hosts.config.read_text()])))


def test_the_users_open_master_is_used_and_left_as_it_was(ssh):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        config = with_settings(ssh, "PubkeyAuthentication no", "ControlMaster auto", f"ControlPath {folder}/%n")
        command = ["ssh", "-F", config, "host1"]
        with subprocess.Popen([*command, "-oPubkeyAuthentication=yes", "-N"]) as master:  # This stands for a code.
            try:
                wait_until(lambda: os.listdir(folder))
                ssh("up", "-n", "1", "--ssh-config", config, "host1")
                [node] = ssh.hosts.node_folders("host1")
                tunnel = "127.0.0.1", int(NodeFolder.read_config(node).head.rpartition(":")[2])
                assert ssh("submit", "--", "printenv", "CLUSTERCTL_NODE").stdout == "host1\n"
                ssh("down")
                subprocess.run([*command, "true"], check=True)
                with pytest.raises(ConnectionRefusedError):
                    socket.create_connection(tunnel)
            finally:
                master.kill()


def test_on_a_terminal_ssh_asks_for_what_it_needs_once(ssh):
    key = shutil.copy(ssh.hosts.folder / "id", ssh.folder.parent / "locked")
    subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", "sesame", "-f", key], check=True)
    config = ssh.write("../config", ssh.hosts.config.read_text().replace(f"{ssh.hosts.folder}/id", str(key)))
    words = "up", "-n", "1", "--ssh-config", str(config), "host1"
    assert "Permission denied" in ssh(*words, expect=125).stderr
    with screen(ssh, *CLUSTERCTL, *words) as terminal:
        terminal.wait_for("Enter passphrase")
        terminal.type("sesame\n")
        terminal.wait_for("is healthy", "exit 0")
    os.kill(ssh.nodes("pid")["host1"], signal.SIGKILL)
    ssh.wait_for("restarts", lambda restarts: restarts == {"host1": 1})
    ssh("down")
    ssh.assert_nothing_is_left()


def test_ssh_gets_the_users_timeout_and_no_option_that_it_may_not_know(ssh, tmp_path):
    """OpenSSH 7.4 has no RemoteCommand."""
    (old := tmp_path / "ssh").write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/said\nexec {shutil.which("ssh")} "$@"')
    old.chmod(0o755)
    ssh.environment["PATH"] = f"{tmp_path}:{ssh.environment['PATH']}"
    ssh("doctor", "host1", "--ssh-config", with_settings(ssh, "ConnectTimeout 47"))
    said = (tmp_path / "said").read_text()
    assert "-oConnectTimeout=47" in said and "RemoteCommand" not in said
    ssh("doctor", "host1", "--ssh-config", with_settings(ssh, "RemoteCommand false"))


def test_up_after_down_says_which_hosts_there_were(ssh):
    ssh(*ssh.up())
    ssh("down")
    assert "`clusterctl up host1 host2` adds them again" in ssh("up", "-n", "1").stderr
