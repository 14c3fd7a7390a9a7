"""Quick calls on an actor go straight to its runner. Each still runs once, and in the order of submission."""

import os
import random
import signal
import tempfile
import time

import pytest

import clusterctl
from clusterctl.base.wire import Wire
from tests.servers import wait_until


def diary(cluster, **options):
    class Diary:
        def __init__(self):
            self.entries = []

        def note(self, entry, what=None, *_):
            self.entries.append(entry)
            return what() if what else len(self.entries)

        def read(self):
            return self.entries

        def hold(self, folder):
            self.file = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
            return self.file.name

        def pid(self):
            return os.getpid()

    return cluster.options(**options).actor(Diary)


def lease(cluster, *actors):
    """Make quick calls until those actors' runners are leased."""
    leases = cluster._session.job.leases

    def is_leased():
        leases._needed = min(leases._needed, 32)  # On a busy machine, it may take many tries.
        for actor in actors * 50:
            actor.pid().result()
        lanes = [leases._lanes.get(actor._handle._key) for actor in actors]
        return leases.is_on and all(lane and lane.idle for lane in lanes)

    wait_until(is_leased)


def test_two_actors_answer_while_the_head_and_the_node_are_stopped(shell):
    shell("up", "-n", "2")
    [status] = shell.json("status")
    daemons = [status["head"]["pid"], status["nodes"][0]["pid"]]
    with clusterctl.connect() as cluster:
        lease(cluster, even := diary(cluster, on=0), odd := diary(cluster, on=1))
        try:
            for pid in daemons:
                os.kill(pid, signal.SIGSTOP)
            calls = [(even, odd)[n % 2].note(n) for n in range(200)]
            assert [each.result(20) for each in calls] == [n // 2 + 1 for n in range(200)]
        finally:
            for pid in daemons:
                os.kill(pid, signal.SIGCONT)
        assert odd.read().result() == list(range(1, 200, 2))


def test_no_call_overtakes_one_that_waits_for_an_input(cluster, gate):
    actor = diary(cluster, on=0)
    lease(cluster, actor)
    actor.note("first", None, cluster.options(on=1).submit(gate))
    cluster._session.job.leases._needed = 32
    while not cluster._session.job.leases.is_wanted:
        cluster.options(on=0).submit(int).result()
    second = actor.note("second")
    wait_until(lambda: not cluster._session.job.leases.is_active or second.done())
    gate.open()
    assert actor.read().result() == ["first", "second"]


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_call_whose_answer_is_lost_does_not_run_again(cluster, monkeypatch, size):
    def lose(wire):
        receive(wire)
        monkeypatch.undo()
        raise OSError

    receive, actor = Wire.receive, diary(cluster)
    lease(cluster, actor)
    monkeypatch.setattr(Wire, "receive", lose)
    call = actor.note("once", lambda: bytes(size))
    if size == 1:
        assert call.result() == bytes(1)
    else:
        assert "it has run, but its result was lost" in str(call.exception())
    assert actor.read().result() == ["once"]


def test_ctrl_c_as_an_answer_is_taken_in_loses_nothing(cluster, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    lease(cluster, actor := diary(cluster))
    leases = cluster._session.job.leases
    with leases._reading, pytest.raises(KeyboardInterrupt):  # No other thread reads the answer meanwhile.
        monkeypatch.setattr(cluster._session.job, "on_leased_result", interrupt)
        call = actor.note("once")
        leases._pump(30_000)
    leases.recover()
    assert (call.result(30), actor.read().result(30)) == (1, ["once"])


def test_a_leased_actor_that_is_dropped_is_freed_after_its_calls(cluster, tmp_path):
    lease(cluster, actor := diary(cluster))
    path = actor.hold(tmp_path).result()
    lease(cluster, actor)
    last = [actor.note(n) for n in range(100)][-1]
    assert os.path.exists(path)
    del actor
    assert last.result() == 100
    wait_until(lambda: not os.path.exists(path), seconds=20)


def test_the_calls_after_a_crash_fail_and_say_why(cluster):
    lease(cluster, actor := diary(cluster))
    before, crash, after = actor.note(0), actor.note(1, lambda: os._exit(3)), actor.note(2)
    assert before.result() == 1
    assert isinstance(crash.exception(), clusterctl.WorkerLost) and isinstance(after.exception(), clusterctl.HandleLost)


def test_each_call_runs_once_though_the_head_is_killed(shell):
    shell("up", "-n", "2")
    [status] = shell.json("status")
    with clusterctl.connect() as cluster:
        lease(cluster, actor := diary(cluster))
        calls = [actor.note(n, (lambda: time.sleep(0.5)) if n == 100 else None) for n in range(200)]
        os.kill(status["head"]["pid"], signal.SIGKILL)
        calls += [actor.note(n) for n in range(200, 400)]
        assert actor.read().result() == list(range(400))


@pytest.mark.parametrize("seed", range(3))
def test_in_any_mixture_each_actor_gets_its_calls_once_and_in_order(cluster, monkeypatch, seed):
    monkeypatch.setattr("clusterctl.executor.leases._MOST_QUICK", 4)
    monkeypatch.setattr("clusterctl.executor.leases._FEWEST_QUICK", 4)
    monkeypatch.setattr("clusterctl.executor.leases._TELLING_SECONDS", 0.01)
    draw, actors = random.Random(seed), [diary(cluster, on=0), diary(cluster, on=1), diary(cluster, on=0)]
    odd = [lambda: time.sleep(0.06), print, lambda: 1 / 0, lambda: bytes(100_000), lambda: bytes(4_000_000)]
    expected = [[], [], []]
    for n in range(2000):
        [which] = draw.choices(range(3), [100, 50, 1])
        inputs = [cluster.submit(int)] if draw.random() < 0.005 else []
        call = actors[which].note(n, draw.choice(odd) if draw.random() < 0.02 else None, *inputs)
        expected[which].append(n)
        if draw.random() < 0.2:
            call.exception()
    assert [actor.read().result() for actor in actors] == expected
    assert cluster._session.job.leases._round > 3
