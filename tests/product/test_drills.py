"""Faults with real processes, in the middle of a job. Each must end with all results."""

import ctypes
import os
import signal
from collections import Counter

import numpy as np
import pytest

import clusterctl
from clusterctl.client.address import HeadAddress
from clusterctl.client.connection import Connection
from clusterctl.protocol.client import GetStatus, Status
from tests.gates import Gate
from tests.servers import wait_until

TASKS = 9


class Drill:
    """Three nodes of one worker, each held in a task."""

    def __init__(self, shell, gate, dead_after):
        shell("up", "--nodes", "3", "-n", "1", "--dead-after", dead_after)
        [self.folder] = shell.clusters()
        self.gate = gate
        self.cluster = clusterctl.connect()
        self.connection = Connection(HeadAddress(self.folder))

    def begin(self):
        gate = self.gate

        def work(n):
            with open("starts", "a") as starts:
                starts.write(f"{n}\n")
            return gate(n)

        self.handles = [self.cluster.submit(work, n) for n in range(TASKS)]
        gate.wait_for(3)
        return self

    def status(self):
        return self.connection.ask(GetStatus(), Status)

    def node(self, name):
        return next(node for node in self.status().nodes if node.name == name)

    def await_state(self, name, state):
        wait_until(lambda: self.node(name).state == state, lambda: str(self.node(name)))

    def reruns(self):
        self.gate.open()
        assert self.cluster.gather(self.handles) == list(range(TASKS))
        with open("starts") as starts:
            return sum(count - 1 for count in Counter(starts).values())


@pytest.fixture
def drill(shell, tmp_path):
    drills = []
    yield lambda dead_after="60s": drills.append(Drill(shell, Gate(tmp_path / "gate"), dead_after)) or drills[-1]
    for each in drills:
        each.connection.close()
        each.cluster._session.end()


def test_a_killed_node_reruns_only_its_running_task_and_comes_back_as_it_was(drill):
    lab = drill().begin()
    before = lab.node("local2")
    os.kill(before.pid, signal.SIGKILL)
    wait_until(lambda: lab.node("local2").restarts == 1)
    assert lab.reruns() == 1
    assert [worker.number for worker in lab.node("local2").workers] == [worker.number for worker in before.workers]
    wait_until(lambda: lab.status().closed and list(lab.status().order) == ["head", "local1", "local2", "local3"])


def test_a_node_that_is_silent_for_a_while_loses_nothing(drill):
    lab = drill().begin()
    pid = lab.node("local2").pid
    os.kill(pid, signal.SIGSTOP)
    lab.await_state("local2", "suspect")
    wait_until(lambda: lab.status().closed and "local2" not in lab.status().order)
    os.kill(pid, signal.SIGCONT)
    lab.await_state("local2", "healthy")
    assert (lab.reruns(), lab.node("local2").pid) == (0, pid)


def test_a_node_that_is_silent_for_good_is_replaced(drill):
    lab = drill("2.5s").begin()
    os.kill(lab.node("local3").pid, signal.SIGSTOP)
    wait_until(lambda: lab.node("local3").restarts == 1)
    assert lab.reruns() == 1
    assert [notice.text.split(":")[0] for notice in lab.status().notices if notice.subject == "local3"] == [
        *("joined", "suspect", "dead", "restarted")
    ]


def test_a_killed_head_loses_nothing_and_adopts_its_nodes(drill, shell):
    lab = drill().begin()
    large = lab.cluster.options(priority=1).submit(np.ones, 100_000)
    pids = [node.pid for node in lab.status().nodes]
    head = lab.folder.head()
    head.send(signal.SIGKILL)
    head.wait(10)
    lab.gate.open()
    meanwhile = lab.cluster.submit(np.sum, large)
    shell("status", expect=125)
    shell("up")
    assert (lab.reruns(), meanwhile.result()) == (0, 100_000)
    assert [node.pid for node in lab.status().nodes] == pids


def test_neither_a_paused_head_nor_a_held_gil_gets_a_node_blamed(drill):
    lab = drill("2.5s")
    holder = lab.cluster.submit(lambda: os.system("touch holder") or ctypes.PyDLL(None).sleep(4))
    lab.cluster.submit(os.system, "touch clock; sleep 3; touch later")
    wait_until(lambda: os.path.exists("clock") and os.path.exists("holder"))  # Their code comes from the head.
    lab.folder.head().send(signal.SIGSTOP)
    wait_until(lambda: os.path.exists("later"))
    lab.folder.head().send(signal.SIGCONT)
    assert holder.result() == 0
    assert {notice.text for notice in lab.status().notices} == {"joined"}


def test_a_lost_value_is_computed_again_only_if_no_one_could_tell(drill):
    lab = drill()
    there = lab.cluster.options(on="local1")
    unread, read = there.submit(np.ones, 100_000), there.submit(np.ones, 100_000)
    pure = there.options(pure=True).submit(np.ones, 100_000)
    assert there.submit(lambda *arrays: len(arrays), read, pure).result() == 2
    os.kill(lab.node("local1").pid, signal.SIGKILL)
    wait_until(lambda: read.info().state == "lost")
    assert lab.cluster.submit(lambda a, b: a.sum() + b.sum(), unread, pure).result() == 200_000
    with pytest.raises(clusterctl.HandleLost, match="local1"):
        read.result()


def silence_with_a_kept_value(lab):
    kept = lab.cluster.options(on="local2").submit(np.ones, 100_000).keep()
    kept.exception()
    os.kill(pid := lab.node("local2").pid, signal.SIGSTOP)
    lab.await_state("local2", "suspect")
    return kept.id, pid


def test_down_waits_for_a_silent_node_that_has_a_kept_value(drill, shell):
    lab = drill()
    kept, pid = silence_with_a_kept_value(lab)
    lab.cluster.options(on="local1").submit(lab.gate, 0)
    lab.gate.wait_for(1)
    with shell.start("down") as down:
        wait_until(lambda: not lab.node("local1").workers[0].task)  # It has cancelled the jobs, and saving comes next.
        os.kill(pid, signal.SIGCONT)
        assert (down.stderr.read(), down.wait()) == ("cluster default is down\n", 0)
    shell("get", kept, "-o", "kept.npy")
    assert np.load("kept.npy").sum() == 100_000


def test_down_names_a_kept_value_that_it_could_not_save(drill, shell):
    kept, _ = silence_with_a_kept_value(drill("4s"))
    assert f"not saved, because their nodes did not answer: {kept}" in shell("down").stderr


def test_a_death_aborts_a_waiting_collective_and_the_next_gang_works(drill):
    lab = drill()
    gate = lab.gate
    ranks = lab.cluster.run_on_all(lambda: clusterctl.all_reduce(gate() if clusterctl.context().rank == 1 else 0))
    gate.wait_for()
    os.kill(lab.node("local2").pid, signal.SIGKILL)
    with pytest.raises(clusterctl.PeerFailed, match=r"rank 1 .* on local2"):
        ranks[0].result()
    with pytest.raises(clusterctl.WorkerLost):
        lab.cluster.gather(ranks)
    lab.await_state("local2", "healthy")
    assert lab.cluster.gather(lab.cluster.run_on_all(clusterctl.all_reduce, 1)) == [3, 3, 3]


def test_an_at_most_once_task_in_doubt_is_lost_and_not_repeated(drill):
    lab = drill()
    handle = lab.cluster.options(at_most_once=True, on="local1").submit(lab.gate)
    lab.gate.wait_for()
    os.kill(lab.node("local1").pid, signal.SIGKILL)
    with pytest.raises(clusterctl.WorkerLost, match="at-most-once"):
        handle.result()
    assert len(lab.gate.arrivals()) == 1
