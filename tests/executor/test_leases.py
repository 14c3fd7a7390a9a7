"""Quick calls go straight to runners. That shows in nothing but their speed, whatever happens meanwhile."""

import asyncio
import concurrent.futures as futures
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import numpy
import pytest

import clusterctl
from clusterctl.base.processes import Process
from tests.servers import wait_until


def lease(cluster):
    """Make quick calls until all the workers are leased."""
    leases, workers = cluster._session.job.leases, cluster._max_workers

    def is_leased():
        leases._needed = min(leases._needed, 32)  # On a busy machine, it may take many tries.
        assert [cluster.submit(abs, -n).result() for n in range(100)] == list(range(100))
        return 0 in leases._lanes and len(leases._lanes[0].idle) == workers

    wait_until(is_leased)
    return cluster


def task_of(handle):
    return handle.id.partition(":")[0]


def noted(log, n, what=None):
    with open(log, "a") as file:
        file.write(f"{n}\n")
    return what() if what else n


def starts(log):
    return Counter(map(int, log.read_text().split()))


def test_leased_calls_go_on_while_the_head_and_the_node_are_stopped(shell):
    shell("up", "-n", "2")
    [status] = shell.json("status")
    daemons = [status["head"]["pid"], status["nodes"][0]["pid"]]
    with clusterctl.connect() as cluster:
        lease(cluster)
        try:
            for pid in daemons:
                os.kill(pid, signal.SIGSTOP)
            assert [each.result(20) for each in [cluster.submit(abs, -n) for n in range(500)]] == list(range(500))
        finally:
            for pid in daemons:
                os.kill(pid, signal.SIGCONT)
    wait_until(lambda: shell.json("jobs")[-1]["state"] == "done")


@pytest.mark.parametrize("size", [3, 3000, 20_000, 200_000, 1_000_000])
def test_a_result_is_a_value_like_any_other(cluster, lab, size):
    array = numpy.arange(size)
    lease(cluster)
    read, unread = cluster.submit(numpy.copy, array), cluster.submit(numpy.negative, array)
    other = cluster.submit(dict, {"a": array.reshape(-1, 3 if size < 9 else 2).T})
    array[:] = 0
    read.result()[:] = 7
    futures.wait([unread, other])
    expected = size * (size - 1) // 2
    assert cluster.submit(lambda *values: [int(numpy.sum(each)) for each in values], read, unread).result() == [
        expected,
        -expected,
    ]
    assert (int(unread.result().sum()), int(other.result()["a"].sum()), read.result()[0]) == (-expected, expected, 7)
    assert (read.info().state, read.info().shape) == ("ready", (size,))


def test_results_that_are_held_outlast_the_reuse_of_shared_memory(cluster):
    lease(cluster)
    held = {}
    for n in range(700):  # That is more than the arenas hold, whichever runners take the calls.
        handle = cluster.submit(numpy.full, 250_000, n)
        handle.exception() if n % 5 else held.setdefault(n, handle)
    assert all(set(cluster.submit(numpy.unique, handle).result()) == {n} for n, handle in held.items())


def test_a_function_with_a_large_global_is_leased_and_sees_it_change(cluster):
    weights = numpy.zeros(100_000)
    weigh = lambda then: (weights[-1], then and then())[0]  # noqa: E731
    leases = lease(cluster)._session.job.leases
    wait_until(lambda: {cluster.submit(weigh, None).result() for _ in range(200)} == {0} and leases.is_on)
    with pytest.raises(TypeError):
        cluster.submit(weigh, 1).result()
    weights[-1] = 3
    assert {cluster.submit(weigh, None).result() for _ in range(200)} == {3}


@pytest.mark.parametrize("size", [8, 80_000, 8_000_000])
def test_a_call_may_change_its_copy_of_a_read_only_array(cluster, size):
    array = numpy.frombuffer(bytes(size))
    for each in cluster, lease(cluster):
        assert each.submit(lambda x: x.__iadd__(1)[0], array).result() == 1


def test_the_command_line_and_other_clients_know_the_calls_at_once(cluster, lab):
    kept = lease(cluster).submit(str.upper, "kept")
    assert (kept.result(), lab("get", kept.id).stdout) == ("KEPT", "KEPT\n")
    last = lease(cluster).submit(int)
    last.result()
    tasks = {task["id"]: task for task in lab.json("tasks", task_of(kept).split(".")[0])}
    assert (tasks[task_of(last)]["state"], tasks[task_of(last)]["node"][:5]) == ("done", "local")
    with clusterctl.connect() as other:
        assert other.submit(len, kept).result() == 4
    assert lab.json("jobs")[-2]["tasks"]["done"] == int(task_of(last).split(".")[1])


def test_an_error_a_line_and_a_metric_belong_to_their_own_call(cluster, lab):
    with pytest.raises(ZeroDivisionError) as caught:
        lease(cluster).submit(lambda: 1 / 0).result()
    assert "1 / 0" in str(caught.value.__cause__)
    calls = [lease(cluster).submit(int), cluster.submit(print, "one"), cluster.submit(int)]
    futures.wait(calls)
    assert [lab("logs", task_of(each)).stdout for each in calls] == ["", "one\n", ""]
    (reporter := lease(cluster).submit(clusterctl.report, loss=0.5)).result()
    assert lab.json("inspect", task_of(reporter))[0]["metrics"] == {"loss": 0.5}


def test_only_the_call_that_crashes_is_charged_and_no_other_runs_twice(cluster, tmp_path):
    log = tmp_path / "log"
    lease(cluster)
    calls = [cluster.submit(noted, str(log), n, os.abort if n == 150 else None) for n in range(300)]
    assert [each.result() for each in calls if not each.exception()] == [n for n in range(300) if n != 150]
    assert isinstance(calls[150].exception(), clusterctl.WorkerLost)
    assert starts(log) == Counter([*range(300), 150, 150])


def test_a_slow_call_becomes_an_ordinary_one_without_starting_again(cluster, lab, gate, tmp_path):
    log = tmp_path / "log"
    lease(cluster)
    calls = [cluster.submit(noted, str(log), n, gate if n == 50 else None) for n in range(200)]
    assert all(each.result() == n for n, each in enumerate(calls) if n != 50)
    assert calls[50].running() and not calls[50].cancel()
    assert lab.json("inspect", task_of(calls[50]))[0]["state"] == "running"
    gate.open()
    assert (calls[50].result(), starts(log)) == (None, Counter(range(200)))


def test_cancel_stops_a_running_call_and_those_that_wait(cluster, lab, tmp_path):
    log = tmp_path / "log"
    call = lease(cluster).submit(lambda: noted(log, os.getpid(), lambda: time.sleep(600)))
    wait_until(lambda: log.exists() and log.read_text())
    cluster.cancel(call)
    assert call.cancelled() and Process.find(int(log.read_text())) is None
    calls = [lease(cluster).submit(time.sleep, 600), *(cluster.submit(time.sleep, 600) for _ in range(9))]
    lab("cancel", task_of(call).split(".")[0])
    wait_until(lambda: all(each.cancelled() for each in calls))


@pytest.mark.parametrize("paused", ["job", "nodes"])
def test_nothing_starts_after_a_pause(cluster, lab, paused):
    job = task_of(lease(cluster).submit(int)).split(".")[0]
    names = [job] if paused == "job" else ["local1", "local2"]
    for name in names:
        lab("pause", name)
    try:
        call = cluster.submit(int)
        assert not call.running()
        assert "paused" in lab("why", task_of(call)).stdout
    finally:
        for name in names:
            lab("resume", name)
    assert call.result() == 0


def test_other_work_gets_the_workers_of_a_client_that_is_busy_or_stopped(lab):
    program = """
        import clusterctl
        cluster = clusterctl.connect()
        while True:
            assert cluster.gather([cluster.submit(abs, -n) for n in range(100)]) == list(range(100))
            if cluster._session.job.leases._runners:
                print(flush=True)
    """
    with subprocess.Popen([sys.executable, lab.write("busy.py", program)], stdout=subprocess.PIPE) as client:
        try:
            client.stdout.readline()
            assert lab("submit", "--all-workers", "--", "echo", "x").stdout.count("x") == 4
            assert client.poll() is None
            client.send_signal(signal.SIGSTOP)
            assert lab("submit", "--", "echo", "x").stdout == "x\n"
        finally:
            client.kill()
    wait_until(lambda: all(job["state"] != "running" for job in lab.json("jobs")))


def test_a_call_to_a_runner_that_was_taken_back_is_not_left_to_wait(cluster, lab, monkeypatch):
    lease(cluster)
    monkeypatch.setattr("clusterctl.executor.leases._PATIENCE_SECONDS", 600)
    lab("submit", "--all-workers", "--", "true")
    assert cluster.submit(abs, -1).result(30) == 1


def test_a_leased_call_can_have_children_and_a_context(cluster):
    def parent():
        return clusterctl.context().task, clusterctl.connect().submit(abs, -2).result()

    call = lease(cluster).submit(parent)
    assert call.result() == (task_of(call), 2)


def test_every_way_of_waiting_works(cluster):
    async def awaited():
        return await asyncio.wrap_future(cluster.submit(abs, -1))

    assert asyncio.run(lease(cluster) and awaited()) == 1
    assert sorted(each.result() for each in futures.as_completed([cluster.submit(abs, n) for n in range(9)])) == [
        *range(9)
    ]
    wait_until(cluster.submit(int).done)
    with futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: cluster.submit(abs, -n).result(), range(2000))) == list(range(2000))
    with pytest.raises(TimeoutError):
        lease(cluster).submit(time.sleep, 1).result(0.01)


def test_a_changed_variable_or_global_reaches_the_next_call(cluster, monkeypatch):
    lease(cluster)
    assert [cluster.submit(lambda n=n: n).result() for n in range(3)] == [0, 1, 2]
    monkeypatch.setenv("MODE", "new")
    assert cluster.submit(os.getenv, "MODE").result() == "new"


@pytest.mark.parametrize("victim", ["head", "node"])
def test_every_call_has_its_result_when_a_daemon_is_killed(shell, gate, victim):
    shell("up", "-n", "2")
    [status] = shell.json("status")
    with clusterctl.connect() as cluster:
        calls = [lease(cluster).submit(gate), *(cluster.submit(abs, -n) for n in range(1000))]
        os.kill(status["head"]["pid"] if victim == "head" else status["nodes"][0]["pid"], signal.SIGKILL)
        calls += [cluster.submit(abs, -n) for n in range(1000, 2000)]
        gate.open()
        assert cluster.gather(calls) == [None, *range(2000)]
        assert cluster.submit(sum, calls[1:50]).result() == sum(range(49))


@pytest.mark.parametrize("seed", range(3))
def test_in_any_mixture_each_call_runs_once_and_has_its_own_outcome(cluster, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("clusterctl.executor.leases._MOST_QUICK", 4)
    monkeypatch.setattr("clusterctl.executor.leases._FEWEST_QUICK", 4)
    monkeypatch.setattr("clusterctl.executor.leases._TELLING_SECONDS", 0.01)
    draw, log, calls = random.Random(seed), tmp_path / "log", {}

    def call(n, kind, *inputs):
        noted(log_path, n)
        if kind == "slow":
            time.sleep(0.06)
        if kind == "prints":
            print(n)
        return 1 / 0 if kind == "raises" else (n, bytes(100_000 * (kind == "large")))

    log_path = str(log)
    kinds = ["quick"] * 200 + ["slow", "prints", "raises", "large", "large", "takes", "pinned", "asks"]
    for n in range(3000):
        kind, good = draw.choice(kinds), [each for its, each in list(calls.values())[-9:] if its != "raises"]
        options = cluster.options(on=0) if kind == "pinned" else cluster
        calls[n] = kind, options.submit(call, n, kind, *good * (kind == "takes"))
        if kind == "asks":
            calls[n][1].info()
        if draw.random() < 0.1:
            futures.wait([calls[n][1]]) if n % 2 else calls[n][1].exception()
        if draw.random() < 0.5:
            del calls[n]
    for n, (kind, handle) in calls.items():
        assert isinstance(handle.exception(), ZeroDivisionError) if kind == "raises" else handle.result()[0] == n
    assert cluster._session.job.leases._round > 3
    cluster.shutdown()
    assert starts(log) == Counter(range(3000))


def test_ctrl_c_among_leased_calls_loses_none(cluster):
    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    calls, is_armed, before = {}, False, signal.signal(signal.SIGUSR1, interrupt)
    try:
        for round in range(8):
            lease(cluster)
            timer = threading.Timer(0.002 * round + 0.001, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
            try:
                is_armed = True
                timer.start()
                for n in range(len(calls), len(calls) + 3000):
                    calls[n] = cluster.submit(abs, -n)
                    calls[n].result() if round % 2 else None
                is_armed = False
            except KeyboardInterrupt:
                is_armed = False
    finally:
        wait_until(lambda: not timer.is_alive())
        signal.signal(signal.SIGUSR1, before)
    assert all(each.result(30) == n for n, each in calls.items())
