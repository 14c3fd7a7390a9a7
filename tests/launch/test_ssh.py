"""Reaching a host, up to the point of starting a node."""

import contextlib
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clusterctl.launch.bundles import Bundle, RuntimeBundles, supply
from clusterctl.launch.launcher import LaunchError
from clusterctl.launch.ssh import Login, SshLauncher
from clusterctl.launch.steps import LaunchStep
from clusterctl.protocol.model import NodeSpec
from tests.servers import wait_until
from tests.sshd import ssh_hosts


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def member(hosts, **options):
    return NodeSpec("host1", "ssh", "host1", ssh_config=str(hosts.config), **options)


@contextlib.contextmanager
def agent_on(member, sockets, progress=None):
    login = Login(member, sockets)
    conversation = login.open(LaunchStep(progress), "node")
    with contextlib.closing(login):
        yield conversation, conversation.start_agent(member, "node")


def test_the_runtime_travels_once_and_again_only_if_it_is_damaged(hosts, sockets, tmp_path):
    stages = []
    with agent_on(member(hosts), sockets, stages.append) as (conversation, host):
        assert not host.has_numpy
        bundles = RuntimeBundles(host, tmp_path).runtime()
        folder = hosts.home("host1") / ".cache/clusterctl/runtimes" / supply(conversation, bundles, "first")
        supply(conversation, bundles, "second")
        (folder / "zmq/__init__.py").write_text("")
        supply(conversation, bundles, "third")
    assert {"first", "second", "third"} & set(stages) == {"first", "third"}
    assert folder.parent.parent.stat().st_mode & 0o777 == 0o700
    program = "import clusterctl.launch.remote_node, zmq; print(zmq.has('curve'))"
    assert subprocess.check_output([hosts.python, "-c", program], cwd=folder) == b"True\n"


def test_a_bundle_that_does_not_load_gives_way_to_the_next(hosts, sockets):
    broken, good = Bundle("broken", ["absent"], False, lambda _: []), Bundle("good", ["json"], True, lambda _: [])
    with agent_on(member(hosts), sockets) as (conversation, _):
        with pytest.raises(LaunchError, match="No module named 'absent'"):
            supply(conversation, [broken], "sending")
        assert supply(conversation, [broken, good], "sending") == "good"


def test_setup_chooses_the_python_despite_a_chatty_profile_and_a_meddling_configuration(hosts, sockets):
    home = hosts.home("host1")
    for profile in (".bashrc", ".profile"):
        (home / profile).write_text("printf 'Welcome!'; printf 'Quota low' >&2\n")
    (home / "mine").mkdir()
    (home / "mine/python3").symlink_to(hosts.python)
    with hosts.config.open("a") as config:
        config.write("  RemoteCommand false\n  RequestTTY force\n  ControlMaster auto\n  ControlPersist yes\n")
    setup = "cat; printf 'it'\\''s loaded'; export PATH=~/mine:$PATH"
    with agent_on(member(hosts, setup=setup), sockets) as (_, host):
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
    launcher = SshLauncher(member(hosts, **options), "c1", sockets, sockets)
    with pytest.raises(LaunchError, match=complaint):
        launcher.attach(attachment)
    launcher.stop()
    assert list(sockets.iterdir()) == []


def test_an_unknown_host_key_is_refused_without_a_prompt(hosts, sockets, attachment):
    (hosts.folder / "known_hosts").write_text("")
    with pytest.raises(LaunchError, match="logging in: Host key verification failed"):
        SshLauncher(member(hosts), "c1", sockets, sockets).attach(attachment)


def test_a_password_is_never_asked_for(tmp_path, sockets, attachment):
    with (
        ssh_hosts(tmp_path, 1, PubkeyAuthentication="no", PasswordAuthentication="yes") as hosts,
        pytest.raises(LaunchError, match=r"logging in: .*Permission denied"),
    ):
        SshLauncher(member(hosts), "c1", sockets, sockets).attach(attachment)


def test_a_host_that_is_off_cannot_be_checked(hosts, sockets):
    hosts.switch_off("host1")
    with pytest.raises(LaunchError, match=r"logging in: .*Connection refused"):
        SshLauncher(member(hosts), "c1", sockets, sockets).stop()


def test_a_login_that_hangs_can_be_interrupted(hosts, sockets, attachment):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as threads:
        launcher = SshLauncher(member(hosts, port=silent.getsockname()[1]), "c1", sockets, sockets)
        attach = threads.submit(launcher.attach, attachment)
        with silent.accept()[0]:
            launcher.interrupt()
            assert str(attach.exception()) == "logging in: interrupted"


def test_the_agent_leaves_with_its_login(hosts, sockets):
    with agent_on(member(hosts), sockets):
        assert hosts.processes("host1")
    wait_until(lambda: not hosts.processes("host1"))
