"""Only the owner gets in, with no flag."""

import contextlib
import stat
from pathlib import Path

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from clusterctl.transport.sockets import Keys

REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


@pytest.fixture(scope="module")
def site(new_site):
    with new_site("ssh") as site:
        site(*site.up())
        site("submit", "--all-nodes", "--", "env")
        yield site


def keys(site):
    return {each.holder: Keys(each.public, each.secret) for each in site.clusters()[0].config().passes}


def listeners(pid):
    return [each.laddr for each in psutil.Process(pid).net_connections("tcp") if each.status == psutil.CONN_LISTEN]


def admitted(port, server=None, client=None):
    """Whether ZeroMQ's handshake succeeds, without which no message passes."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        if client:
            socket.curve_serverkey = server.public.encode()
            socket.curve_publickey, socket.curve_secretkey = (key.encode() for key in client)
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | REFUSED) as monitor:
            socket.connect(f"tcp://127.0.0.1:{port}")
            event = recv_monitor_message(monitor)["event"]
            socket.disable_monitor()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_the_head_listens_only_on_loopback_and_admits_only_its_nodes(site):
    [(address, port)] = listeners(site.status()["head"]["pid"])
    ours = keys(site)
    assert address == "127.0.0.1"
    assert admitted(port, ours["head"], ours["host1"])
    assert not admitted(port)
    assert not admitted(port, ours["head"], Keys.make())  # As any other cluster makes its keys.
    assert not admitted(port, ours["head"], ours[""])


def test_a_node_admits_only_its_peers(site):
    [(_, port)] = listeners(site.nodes("pid")["host1"])
    peers = keys(site)[""]
    assert admitted(port, peers, peers)
    assert not admitted(port)
    assert not admitted(port, peers, Keys.make())


def test_no_key_is_in_a_command_line_an_environment_or_a_log(site):
    texts = [site("logs", "last").stdout, site("status", "--json").stdout]
    for process in {*site.processes(), *site.hosts.processes("host1")}:
        with contextlib.suppress(psutil.NoSuchProcess):
            texts += [*psutil.Process(process.pid).cmdline(), *psutil.Process(process.pid).environ().values()]
    texts += [log.read_text() for folder in (site.home, site.hosts.folder) for log in folder.rglob("*.log")]
    assert any("CLUSTERCTL_NODE=host1" in text for text in texts)
    assert not [text for text in texts for pair in keys(site).values() for key in pair if key in text]


def test_state_sockets_and_keys_are_closed_to_other_users(site):
    [cluster], [node] = site.clusters(), site.hosts.node_folders("host1")
    private = [cluster.path, cluster.path / "cluster", Path(cluster.config().sockets)]
    private += [node.parent.parent, node / "node.json", *Path("/dev/shm").glob(f"clusterctl-{cluster.config().id}-*")]
    assert not [path for path in private if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)]


@pytest.mark.parametrize("host", ["-oProxyCommand=true", "-luser@host1", "host1 -v"])
def test_a_host_cannot_become_an_option_of_ssh(site, host):
    assert "is not a host" in site("up", "--", host, expect=2).stderr
