"""Handles behave as concurrent.futures documents."""

import asyncio
import concurrent.futures as futures
import gc
import os
import signal
import subprocess
import threading
import time
import traceback
import weakref

import psutil
import pytest

import clusterctl
from tests.servers import wait_until


class Stubborn(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.first = first


class Box:
    pass


def fail():
    raise KeyError("mine")


def gone(pid):
    return not psutil.pid_exists(pid)


def test_lambdas_closures_and_coroutines_run(cluster):
    async def later(x):
        await asyncio.sleep(0)
        return x

    k = 3
    assert cluster.submit(lambda x, fn: x * k + fn, 2, fn=1).result() == 7
    assert cluster.submit(later, "é\udc80").result() == "é\udc80"
    assert list(cluster.map(pow, [2, 3, 4], [2, 2])) == [4, 9]
    assert list(cluster.map(abs, range(-50, 0), buffersize=2)) == list(range(50, 0, -1))


@pytest.mark.parametrize(
    "value",
    [None, True, -(10**5000), float("inf"), b"\0" * 100_000, "x" * 100_000, (1, [2]), {3}],
    ids=lambda v: type(v).__name__,
)
def test_a_value_comes_back_as_itself(cluster, value):
    result = cluster.submit(lambda x: x, value).result()
    assert result == value
    assert type(result) is type(value)


def test_a_call_sees_things_as_they_were_and_changes_only_its_own_copy(cluster):
    items, k = [1], 1

    def grow():
        items.append(0)
        return len(items)

    def read():
        return k

    first = [cluster.submit(grow) for _ in range(8)] + [cluster.submit(read)]
    items.append(2)
    k = 5
    assert cluster.gather([*first, cluster.submit(grow), cluster.submit(read)]) == [2] * 8 + [1, 3, 5]


def test_an_exception_is_raised_as_itself_with_only_the_users_frames(cluster):
    with pytest.raises(KeyError, match="mine") as raised:
        cluster.submit(fail).result()
    remote = "".join(traceback.format_exception(raised.value.__cause__))
    assert 'raise KeyError("mine")' in remote
    assert "/runner/" not in remote


def test_an_exception_with_its_own_parameters_travels(cluster):
    def stubborn():
        raise Stubborn(1, 2)

    error = cluster.submit(stubborn).exception()
    assert (type(error), str(error), error.first) == (Stubborn, "1 and 2", 1)


def test_what_cannot_be_pickled_fails_only_its_own_task(cluster):
    def locked():
        raise ValueError(threading.Lock())

    argument = cluster.submit(id, threading.Lock())
    assert "cannot pickle" in str(argument.exception())
    assert "cannot pickle" in str(cluster.submit(id, argument).exception())
    assert "the result, a lock, cannot be pickled" in str(cluster.submit(threading.Lock).exception())
    with pytest.raises(clusterctl.TaskError, match="ValueError: <unlocked"):
        cluster.submit(locked).result()
    assert cluster.submit(id, 1).exception() is None


def test_wait_as_completed_and_asyncio(cluster, gate):
    slow, quick, bad = cluster.submit(gate, "slow"), cluster.submit(str, "quick"), cluster.submit(fail)
    assert bad in futures.wait([slow, bad], return_when=futures.FIRST_EXCEPTION).done
    order = futures.as_completed([slow, quick])
    assert next(order) is quick
    with pytest.raises(TimeoutError):
        slow.result(timeout=0.01)
    gate.open()
    assert next(order) is slow

    async def main():
        return await asyncio.get_running_loop().run_in_executor(cluster, pow, 2, 5)

    assert asyncio.run(main()) == 32


def test_a_map_that_times_out_cancels_what_has_not_started(cluster, gate):
    results = cluster.map(gate, range(30), timeout=0.05)
    gate.wait_for(4)
    with pytest.raises(TimeoutError):
        list(results)
    cluster.submit(int).info()
    gate.open()
    cluster.shutdown()
    assert len(gate.arrivals()) == 4


def test_cancel_is_true_only_for_a_call_that_will_never_start(cluster, gate):
    handles = [cluster.submit(gate, n) for n in range(5)]
    gate.wait_for(4)
    assert (handles[0].running(), handles[0].cancel()) == (True, False)
    assert (handles[4].running(), handles[4].cancel(), handles[4].cancelled()) == (False, True, True)
    with pytest.raises(futures.CancelledError):
        handles[4].result()
    gate.open()
    assert cluster.gather(handles[:4]) == [0, 1, 2, 3]
    assert len(gate.arrivals()) == 4


def test_among_short_calls_none_that_was_cancelled_runs(cluster, tmp_path):
    handles = [cluster.submit(os.mkdir, str(tmp_path / f"ran-{n}")) for n in range(1500)]
    cluster.shutdown(cancel_futures=True)
    assert {f"ran-{n}" for n, h in enumerate(handles) if not h.cancelled()} == {p.name for p in tmp_path.glob("ran-*")}
    with pytest.raises(RuntimeError, match="after shutdown"):
        cluster.submit(int)


def test_cancelling_ends_a_tree_that_ignores_sigterm(cluster, gate):
    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.run("setsid sleep 600 & echo $! > child", shell=True)
        gate()

    handle = cluster.submit(stubborn)
    [runner] = gate.wait_for()
    cluster.cancel(handle)
    assert handle.cancelled()
    with open("child") as child:
        pid = int(child.read())
    wait_until(lambda: gone(runner) and gone(pid))


def test_a_timeout_and_a_crash_are_told_apart_and_harm_no_neighbour(cluster):
    late = cluster.options(timeout=0.2).submit(time.sleep, 600)
    handles = [cluster.submit(lambda n: n if n != 150 else os.kill(os.getpid(), signal.SIGSEGV), n) for n in range(300)]
    with pytest.raises(clusterctl.TaskTimeout):
        late.result()
    with pytest.raises(clusterctl.WorkerLost, match=r"on local\d, its runner was killed by SIGSEGV"):
        handles.pop(150).result()
    assert cluster.gather(handles) == [n for n in range(300) if n != 150]


def test_retries_run_a_failed_call_again(cluster):
    def third_time():
        assert clusterctl.context().attempt == 3
        return "lucky"

    assert cluster.options(retries=2).submit(third_time).result() == "lucky"
    assert isinstance(cluster.options(retries=1).submit(third_time).exception(), AssertionError)


def test_short_calls_do_not_wait_behind_a_long_one(cluster, gate):
    def maybe(n):
        return gate(n) if n == 500 else n

    handles = [cluster.submit(maybe, n) for n in range(2000)]
    assert sum(cluster.gather(handles[:500] + handles[501:])) == sum(range(2000)) - 500


def test_a_callback_may_use_the_cluster(cluster, gate):
    results = []
    cluster.submit(gate, 4).add_done_callback(lambda done: results.append(cluster.submit(pow, done, 2).result()))
    gate.open()
    wait_until(lambda: results == [16])


def test_neither_arguments_nor_results_are_held(cluster):
    argument = Box()
    result = cluster.submit(lambda box: box, argument).result()
    references = [weakref.ref(argument), weakref.ref(result)]
    del argument, result
    wait_until(lambda: gc.collect() is not None and not any(reference() for reference in references))


def test_a_task_knows_where_it_is(cluster):
    handle = cluster.options(on=3).submit(clusterctl.context)
    assert handle.result() == (3, 4, 0, 1, "local2", handle.id.removesuffix(":0"), 1)
    assert cluster.options(on="local1").submit(clusterctl.worker_index).result() in (0, 1)
    assert cluster.options(cpus=2).submit(os.getenv, "OMP_NUM_THREADS").result() == "2"
    with pytest.raises(RuntimeError, match="inside a task"):
        clusterctl.worker_index()


@pytest.mark.parametrize(
    ("choices", "error", "words"),
    [
        ({"colour": 1}, TypeError, "no option 'colour'"),
        ({"retries": -1}, ValueError, "at least 0"),
        ({"cpus": 1.5}, TypeError, "whole number"),
        ({"timeout": "soon"}, ValueError, "soon"),
        ({"returns": "float33"}, ValueError, "not a dtype"),
        ({"at_most_once": True, "retries": 1}, ValueError, "excludes"),
    ],
)
def test_bad_options_are_refused_at_once(cluster, choices, error, words):
    with pytest.raises(error, match=words):
        cluster.options(**choices)


def test_a_call_that_no_node_can_take_fails_with_both_numbers(cluster):
    with pytest.raises(clusterctl.ClusterError, match="needs 9 CPUs, and local1 has 2"):
        cluster.options(cpus=9).submit(int).result()


def test_memory_is_enforced(cluster):
    def hog():
        held = b"x" * (200 << 20)
        time.sleep(600)
        return held

    with pytest.raises(clusterctl.WorkerLost, match="its limit is 100 MiB"):
        cluster.options(memory="100M").submit(hog).result()
