"""Bad peers, full disks and stale code."""

import os
import resource
import subprocess
import sys

import psutil
import pytest

import clusterctl
from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.launch.folders import head_address
from clusterctl.protocol.client import ClientHello, Submit
from clusterctl.protocol.codec import PROTOCOL, encode
from clusterctl.protocol.node import Done
from clusterctl.protocol.stored import Call
from clusterctl.transport import sockets
from clusterctl.transport.link import HEADER, PING, RESET, Ask
from clusterctl.transport.loop import EventLoop
from tests.gates import Gate
from tests.servers import wait_until


def frame(number, body, version=PROTOCOL):
    return HEADER.pack(version, PING, number, 0) + body


HELLO = frame(1, encode([ClientHello(0)]))
NONSENSE = {
    "no header": [b"\1"],
    "another version": [frame(1, b"", version=PROTOCOL + 1)],
    "not msgpack": [frame(1, b"\xc1")],
    "no greeting": [frame(1, encode([Submit(1, [])]))],
    "a gap": [HELLO, frame(3, b"")],
    "a node's message": [HELLO, frame(2, encode([Done(1, 1, 0.0)]))],
    "calls without a job": [HELLO, frame(2, encode([Submit(1, [Call(1, b"")])]))],
    "not a question": [HELLO, frame(2, encode([Ask(1, b"\x90")]))],
}


def test_a_malformed_message_costs_only_its_sender_the_connection(lab):
    [folder] = lab.clusters()
    head, reactor = folder.head(), EventLoop()
    with clusterctl.connect() as bystander:
        sockets.dial(reactor, head_address(folder.config()), b"oversized").send(bytes(2 * CHUNK_BYTES))
        for name, frames in NONSENSE.items():
            peer = sockets.dial(reactor, head_address(folder.config()), name.encode())
            for each in frames:
                peer.send(each)
            while peer.poll(30_000) and (kind := peer.recv()[1]) != RESET:
                pass
            assert kind == RESET, name
            kind = None
        assert bystander.submit(abs, -1).result() == 1
    reactor.close()
    assert folder.head() == head


@pytest.mark.skipif(sys.platform != "linux", reason="changes another process's limits")
def test_a_function_is_refused_at_once_while_only_the_record_cannot_grow(shell, tmp_path):
    shell("up", "-n", "1")
    head, gate = psutil.Process(shell.clusters()[0].head().pid), Gate(tmp_path / "gate")
    with clusterctl.connect() as cluster:
        cluster.submit(gate)
        gate.wait_for()
        head.rlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        gate.open()
        wait_until(lambda: "cannot write" in shell("status", expect=None).stdout)
        assert "takes no new work" in shell("submit", "math:factorial", "5", expect=125).stderr
        head.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="changes another process's limits")
def test_a_full_disk_refuses_new_work_and_loses_none(shell, tmp_path):
    shell("up", "-n", "1")
    head, gate = psutil.Process(shell.clusters()[0].head().pid), Gate(tmp_path / "gate")
    with clusterctl.connect() as cluster:
        accepted = [cluster.submit(gate, n) for n in range(3)]
        gate.wait_for()
        head.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        gate.open()
        wait_until(lambda: "cannot write" in shell("status", expect=None).stdout)
        assert "Free some space" in shell("submit", "--", "true", expect=125).stderr
        assert not accepted[0].done()
        head.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert cluster.gather(accepted) == [0, 1, 2]
    assert len(gate.arrivals()) == 3


def test_each_job_runs_the_code_it_was_submitted_with(lab):
    program = """
        import os, time
        def run():
            while not os.path.exists("go"):
                time.sleep(0.01)
            import helper
            return helper.N
    """
    lab.write("main.py", program)
    for version in (1, 2):
        os.utime(lab.write("helper.py", f"N = {version}"), (1000, 1000))
        lab("submit", "--detach", "--name", f"version{version}", "main.py:run")
    os.remove("helper.py")
    lab.write("go", "")
    assert [lab("wait", f"version{version}").stdout for version in (1, 2)] == ["1\n", "2\n"]


def test_a_warm_runner_is_not_used_once_a_library_outside_the_project_has_changed(lab, tmp_path):
    (tmp_path / "site").mkdir()
    program = "import clusterctl, sys; sys.path.append('../site'); c = clusterctl.connect()\n"
    program += "print(c.options(on=0).submit(lambda: __import__('library').N).result())"
    for version in (1, 22):
        (tmp_path / "site/library.py").write_text(f"N = {version}")
        assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{version}\n"
