"""`--port` makes a task's server reachable here."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.product.hosts.manual import with_programs
from tests.product.hosts.test_remote_head import head_on_host1
from tests.servers import required, unavailable, wait_until
from tests.sshd import _free_ports

# Each connection begins with a letter that says what the server is to do.
SERVER = """
    import os, socket, struct, sys, threading

    def serve(peer):
        with peer:
            what = peer.recv(1)
            if what == b"w":  # Where are you?
                peer.sendall("{CLUSTERCTL_NODE} {CLUSTERCTL_ATTEMPT}".format_map(os.environ).encode())
            elif what == b"e":  # Echo, and add a last word once the input has ended.
                while data := peer.recv(1 << 16):
                    peer.sendall(data)
                peer.sendall(b"bye")
            elif what == b"h":  # End the output first, and then go on reading.
                peer.shutdown(socket.SHUT_WR)
                print("heard", peer.makefile("rb").read().decode(), flush=True)
            elif what == b"f":  # Flood, and say how far that came before it was held up.
                peer.settimeout(0.5)
                sent = 0
                try:
                    while sent < 1 << 28:
                        sent += peer.send(bytes(1 << 16))
                except TimeoutError:
                    pass
                print("sent", sent, flush=True)
            elif what == b"r":
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            elif what == b"x":
                os._exit(1)
            elif what == b"q":
                peer.sendall(bytes(1 << 20))
                peer.close()
                os._exit(0)

    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]]).start()
"""


def connect(port):
    return socket.create_connection(("127.0.0.1", port), 30)


def rest_of(peer):
    with peer.makefile("rb") as file:
        return file.read()


def ask(port, what):
    with connect(port) as peer:
        peer.sendall(what)
        return rest_of(peer)


def await_server(port, answer=b""):
    def answers():
        with contextlib.suppress(ConnectionError):
            return (found := ask(port, b"w")) and answer in found

    wait_until(answers)


def line_with(word, pipe):
    return next(line for line in pipe if word in line)


@contextlib.contextmanager
def running(site, *words):
    with site.start(*words) as command:
        try:
            yield command
        finally:
            command.send_signal(signal.SIGINT)
            command.communicate()


@contextlib.contextmanager
def serving(site, *words):
    """Give the command, and the port here that leads to its server."""
    site.write("server.py", SERVER)
    here, there = _free_ports(2)
    with running(site, *words, "--port", f"{here}:{there}", "--", "python3", "server.py", str(there)) as command:
        await_server(here)
        yield command, here


@pytest.fixture
def site(project_on):
    return project_on("bare")


def test_connections_are_carried_side_by_side_and_each_direction_ends_by_itself(site):
    def echoed(data):
        with connect(port) as peer, ThreadPoolExecutor(1) as reader:
            answer = reader.submit(rest_of, peer)
            peer.sendall(b"e" + data)
            peer.shutdown(socket.SHUT_WR)
            return answer.result() == data + b"bye"

    with serving(site, "submit", "--on", "host2") as (command, port), connect(port) as chat:
        listening = [each.laddr for each in psutil.Process(command.pid).net_connections() if each.status == "LISTEN"]
        assert listening == [("127.0.0.1", port)]
        chat.sendall(b"e1")
        assert chat.recv(1) == b"1"
        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(echoed, [os.urandom(size) for size in (0, 1, 70_000, 1 << 20, 1 << 20, 3 << 20)]))
        with connect(port) as peer:
            peer.sendall(b"h")
            assert peer.recv(1) == b""
            peer.sendall(b"afterwards")
        assert line_with("heard", command.stdout) == "heard afterwards\n"
        with pytest.raises(ConnectionResetError):
            ask(port, b"r")
        chat.sendall(b"2")
        assert chat.recv(1) == b"2"
        assert ask(port, b"q") == bytes(1 << 20)
        assert command.wait() == 0


def test_a_reader_that_pauses_holds_the_server_up_and_loses_nothing(site):
    with serving(site, "submit") as (command, port), connect(port) as peer:
        peer.sendall(b"f")
        sent = int(line_with("sent", command.stdout).split()[1])
        assert sent < 1 << 26
        assert len(rest_of(peer)) == sent


def test_a_connection_that_is_reset_here_is_reset_for_the_server(site):
    with serving(site, "submit") as (command, port):
        with connect(port) as peer:
            peer.sendall(b"e1")
            assert peer.recv(1) == b"1"
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert line_with("ConnectionResetError", command.stderr)


def test_new_connections_follow_a_task_that_is_retried(site):
    with serving(site, "submit", "--retries", "1") as (_, port):
        with contextlib.suppress(ConnectionResetError):
            ask(port, b"x")
        await_server(port, b" 2")


def test_connections_go_to_the_first_running_task_and_fail_with_the_reason_while_nothing_listens(site):
    def is_reset_by(task):
        with pytest.raises(ConnectionResetError), connect(here) as peer:
            peer.recv(1)
        return f"--port: {task['node']}: nothing answers on port {there}" in said.read_text()

    here, there = _free_ports(2)
    job = site("submit", "--detach", "--cpus", "2", "--", "sleep", ":::", "600", "601").stdout.strip()
    said = site.folder.parent / "said"
    try:
        wait_until(lambda: [task["state"] for task in site.json("tasks", job)] == ["running"] * 2)
        first, second = site.json("tasks", job)
        site.prefix = ["sh", "-c", 'exec "$@" 2>"$0"', str(said)]
        with running(site, "wait", job, "--port", f"{here}:{there}"):
            site.prefix = []
            wait_until(lambda: said.exists() and "leads to" in said.read_text())
            wait_until(lambda: is_reset_by(first), said.read_text)
            assert second["node"] not in said.read_text()
            site("cancel", first["id"])
            wait_until(lambda: is_reset_by(second), said.read_text)
    finally:
        site("cancel", job)


def test_connections_outlast_the_head(shell):
    shell("up", "-n", "1")
    with serving(shell, "submit") as (_, port), connect(port) as chat:
        chat.sendall(b"e1")
        assert chat.recv(1) == b"1"
        shell.clusters()[0].head().send(signal.SIGKILL)
        chat.sendall(b"2")
        chat.shutdown(socket.SHUT_WR)
        assert rest_of(chat) == b"2bye"
        await_server(port)


def test_behind_a_head_elsewhere(ssh):
    with head_on_host1(ssh, can_log_in=True) as up:
        ssh(*(word for word in up if word != "host2"))
        with serving(ssh, "submit") as (command, port):
            assert ask(port, b"q") == bytes(1 << 20)
            assert command.wait() == 0


def test_a_task_on_this_machine_has_its_port_to_itself(shell):
    shell.write("server.py", SERVER)
    [port] = _free_ports(1)
    with running(shell, "run", "-n", "1", "--port", str(port), "--", "python3", "server.py", str(port)) as command:
        await_server(port)
        ask(port, b"q")
        assert command.wait() == 0


def test_wait_uses_the_same_number_from_another_network_and_leaves_it_alone_on_the_tasks_own(site):
    if subprocess.run([required("unshare"), "--net", required("ip"), "link", "set", "lo", "up"]).returncode:
        unavailable("a network namespace needs root")
    site.write("server.py", SERVER)
    [port] = _free_ports(1)
    job = site("submit", "--detach", "--", "python3", "server.py", str(port)).stdout.strip()
    try:
        await_server(port)
        site("wait", job, "--port", str(port), "--timeout", "0.1", expect=124)
        site.prefix = ["unshare", "--net", "sh", "-c", f'{required("ip")} link set lo up && exec "$@"', "sh"]
        with running(site, "wait", job, "--port", str(port)) as command:
            line_with("leads to", command.stderr)
            code = f"import socket; s = socket.create_connection(('127.0.0.1', {port})); s.send(b'w'); print(s.recv(4))"
            there = [required("nsenter"), f"--net=/proc/{command.pid}/ns/net", sys.executable, "-c", code]
            assert subprocess.run(there, capture_output=True).stdout == b"b'host'\n"
    finally:
        site.prefix = []
        site("cancel", job)


def test_a_port_that_is_taken_or_mistyped_starts_nothing(site):
    before = site.json("jobs")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for command in "submit", "run":
            assert f"cannot listen on port {port}" in site(command, "--port", str(port), "--", "true", expect=2).stderr
    for words, problem in [
        ("--port 65536", "from 1 to 65535"),
        ("--port lab1:80", "from 1 to 65535"),
        ("--port 7000:1 --port 7000:2", "only one port"),
        ("--port 7000:7001 --port 7001:7000", "for itself"),
        ("--port 7000 --detach", "excludes --detach"),
    ]:
        assert problem in site("submit", *words.split(), "--", "true", expect=2).stderr
    assert site.json("jobs") == before


def test_a_task_on_a_host_cannot_forward(site):
    here, there = _free_ports(2)
    inner = ["clusterctl", "submit", "--port", f"{here}:{there}", "--", "true"]
    assert "does not take --port" in with_programs(site)("submit", "--", *inner, expect=2).stderr
