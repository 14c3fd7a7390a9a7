"""Reaching a host, up to the point of starting a node."""

import contextlib
import os
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clusterctl.environments.packages import Member
from clusterctl.launch.bundles import Bundle, RuntimeBundles, send_bundle
from clusterctl.launch.launcher import LaunchError, LaunchStep
from clusterctl.launch.ssh import Login, SshLauncher
from clusterctl.protocol.stored import NodeSpec
from tests.servers import wait_until
from tests.sshd import ssh_hosts


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def node_spec(hosts, **options):
    return NodeSpec("host1", "ssh", "host1", ssh_config=str(hosts.config), **options)


@contextlib.contextmanager
def agent_on(spec, sockets, progress=None):
    login = Login(spec, sockets)
    client = login.open(LaunchStep(progress))
    with contextlib.closing(login):
        yield client, client.start_agent(spec, "node")


def test_the_runtime_travels_once_and_again_only_if_it_is_damaged(hosts, sockets, tmp_path):
    stages = []
    with agent_on(node_spec(hosts), sockets, stages.append) as (client, host):
        assert not host.has_numpy
        bundles = RuntimeBundles(host, tmp_path).runtime()
        folder = hosts.home("host1") / ".cache/clusterctl/runtimes" / send_bundle(client, bundles, "first")
        send_bundle(client, bundles, "second")
        (folder / "zmq/__init__.py").write_text("")
        send_bundle(client, bundles, "third")
    assert {"first", "second", "third"} & {stage.text for stage in stages} == {"first", "third"}
    assert folder.parent.parent.stat().st_mode & 0o777 == 0o700
    program = "import clusterctl.launch.remote_node, zmq; print(zmq.has('curve'))"
    assert subprocess.check_output([hosts.python, "-c", program], cwd=folder) == b"True\n"


def test_a_bundle_that_does_not_load_gives_way_to_the_next(hosts, sockets):
    broken, good = Bundle("broken", ["absent"], False, lambda _: []), Bundle("good", ["json"], True, lambda _: [])
    with agent_on(node_spec(hosts), sockets) as (client, _):
        with pytest.raises(LaunchError, match="No module named 'absent'"):
            send_bundle(client, [broken], "sending")
        assert send_bundle(client, [broken, good], "sending") == "good"


@pytest.mark.parametrize("size", [9216, 100_000])  # At 9216 bytes, the archive's end spans two records.
def test_a_bundle_keeps_modes_and_times_and_the_agent_keeps_in_step(hosts, sockets, tmp_path, size):
    (tool := tmp_path / "tool").write_bytes(b"\n" * size)
    tool.chmod(0o755)
    os.utime(tool, (0, 1000))
    bundle = Bundle("tools", [], False, lambda _: [Member("bin/tool", str(tool))])
    with agent_on(node_spec(hosts), sockets) as (client, _):
        send_bundle(client, [bundle], "sending")
        assert client.ask("find", bundles=["tools"]) == "tools"
    status = (hosts.home("host1") / ".cache/clusterctl/runtimes/tools/bin/tool").stat()
    assert (status.st_size, status.st_mode & 0o777, status.st_mtime) == (size, 0o700, 1000)


def test_setup_chooses_the_python_despite_a_chatty_profile_and_a_meddling_configuration(hosts, sockets):
    home = hosts.home("host1")
    for profile in (".bashrc", ".profile"):
        (home / profile).write_text("printf 'Welcome!'; printf 'Quota low' >&2\n")
    (home / "mine").mkdir()
    (home / "mine/python3").symlink_to(hosts.python)
    with hosts.config.open("a") as config:
        config.write("  RemoteCommand false\n  RequestTTY force\n  ControlMaster auto\n  ControlPersist yes\n")
    setup = "cat; printf 'it'\\''s loaded'; export PATH=~/mine:$PATH"
    with agent_on(node_spec(hosts, setup=setup), sockets) as (_, host):
        assert host.python == str(home / "mine/python3")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"python": "~/old"}, r"finding Python: no Python 3\.11 or later here \(.*/old: Python 3\.6"),
        ({"python": "python9"}, "finding Python: .*not found: python9"),
        ({"setup": "echo no such module; false"}, "^running --setup: no such module$"),
    ],
)
def test_a_host_without_a_python_says_why_and_has_nothing_to_stop(hosts, sockets, attachment, options, complaint):
    (hosts.home("host1") / "old").write_text("#!/bin/sh\necho Python 3.6 >&2; exit 1\n")
    (hosts.home("host1") / "old").chmod(0o755)
    launcher = SshLauncher(node_spec(hosts, **options), "c1", sockets, sockets)
    with pytest.raises(LaunchError, match=complaint):
        launcher.attach(attachment)
    launcher.stop()
    assert list(sockets.iterdir()) == []


def test_an_unknown_host_key_is_refused_without_a_prompt(hosts, sockets, attachment):
    (hosts.folder / "known_hosts").write_text("")
    with pytest.raises(LaunchError, match="logging in: Host key verification failed"):
        SshLauncher(node_spec(hosts), "c1", sockets, sockets).attach(attachment)


def test_a_password_is_never_asked_for(tmp_path, sockets, attachment):
    with (
        ssh_hosts(tmp_path, 1, PubkeyAuthentication="no", PasswordAuthentication="yes") as hosts,
        pytest.raises(LaunchError, match=r"logging in: .*Permission denied"),
    ):
        SshLauncher(node_spec(hosts), "c1", sockets, sockets).attach(attachment)


def test_a_host_that_is_off_cannot_be_checked(hosts, sockets):
    hosts.switch_off("host1")
    with pytest.raises(LaunchError, match=r"logging in: .*Connection refused"):
        SshLauncher(node_spec(hosts), "c1", sockets, sockets).stop()


def test_a_login_that_hangs_can_be_interrupted(hosts, sockets, attachment):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as threads:
        launcher = SshLauncher(node_spec(hosts, port=silent.getsockname()[1]), "c1", sockets, sockets)
        attach = threads.submit(launcher.attach, attachment)
        with silent.accept()[0]:
            launcher.interrupt()
            assert str(attach.exception()) == "logging in: interrupted"


def test_the_agent_leaves_with_its_login(hosts, sockets):
    with agent_on(node_spec(hosts), sockets):
        assert hosts.processes("host1")
    wait_until(lambda: not hosts.processes("host1"))
