"""Failing fast, resident and per-worker values, streams, gangs and collectives."""

import glob
import os
import signal
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest

import clusterctl
from clusterctl import all_gather, all_reduce, barrier, broadcast, context
from tests.servers import wait_until


def fail(message="first"):
    raise ValueError(message)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_first_scheduled_error_cancels_the_rest_and_is_raised_once(cluster, gate):
    bystander = cluster.submit(gate, "untouched")
    slow = cluster.schedule(time.sleep, (600,))
    cluster.schedule(fail)
    with pytest.raises(ValueError, match="first"):
        cluster.join()
    assert slow.cancelled()
    assert cluster.done()
    again = cluster.schedule(gate, kwargs={"value": 8})
    assert not cluster.done()
    with pytest.raises(TimeoutError):
        cluster.join(timeout=0.01)
    gate.open()
    cluster.join()
    assert cluster.gather([again, bystander]) == [8, "untouched"]


def test_a_resident_value_is_live_and_is_lost_with_its_runner(cluster):
    log = cluster.options(resident=True).submit(list)
    cluster.gather([cluster.submit(list.append, log, n) for n in range(50)])
    assert sorted(log.result()) == list(range(50))
    home = cluster.submit(lambda _: clusterctl.worker_index(), log).result()
    with pytest.raises(clusterctl.ClusterError, match=f"lives on worker {home}"):
        cluster.options(on=(home + 1) % 4).submit(len, log).result()
    with pytest.raises(clusterctl.WorkerLost):
        cluster.submit(die, log).result()
    with pytest.raises(clusterctl.HandleLost, match="resident"):
        cluster.submit(len, log).result()


def test_each_worker_has_its_own_part_which_is_built_again_after_a_crash(cluster):
    parts = cluster.per_worker(lambda base: np.array([base + context().rank, context().size]), 10)
    cluster.submit(lambda part: part.fill(0), parts[2]).result()
    assert [part.tolist() for part in cluster.gather(parts)] == [[10, 4], [11, 4], [0, 0], [13, 4]]
    assert cluster.options(on=1).submit(lambda deep: int(deep["x"][0][0]), {"x": [parts]}).result() == 11
    cluster.options(on=2, at_most_once=True).submit(die, parts).exception()
    assert cluster.options(on=2).submit(np.ndarray.tolist, parts).result() == [12, 4]
    assert parts[2].result().tolist() == [12, 4]


def test_a_builders_failure_matters_only_to_those_who_use_it(cluster):
    parts = cluster.per_worker(lambda: fail("no part") if context().rank == 1 else "part")
    assert cluster.options(on=0).submit(len, parts).result() == 4
    assert cluster.options(on=1).submit(len, "ok").result() == 2
    with pytest.raises(ValueError, match="no part"):
        cluster.options(on=1).submit(len, parts).result()


def test_a_pack_gives_each_worker_its_member(cluster):
    packed = cluster.pack([cluster.put(np.full(2, n)) for n in range(4)])
    assert cluster.gather(cluster.run_on_all(lambda mine: int(mine[0]), packed)) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="one dtype and shape"):
        cluster.pack([cluster.put(np.zeros(n)) for n in range(4)])
    with pytest.raises(ValueError, match="each of the 4 workers"):
        cluster.pack([packed[0]])


def test_a_stream_runs_in_order_on_one_worker_until_a_failure(cluster, gate):
    stream = cluster.options(stream="s")
    stream.submit(gate)
    steps = [stream.submit(lambda: (clusterctl.worker_index(), time.monotonic())) for _ in range(10)]
    failed, behind = stream.submit(fail), stream.submit(int)
    assert cluster.options(stream="other").submit(int).result() == 0
    gate.open()
    workers, times = zip(*cluster.gather(steps), strict=True)
    assert len(set(workers)) == 1
    assert list(times) == sorted(times)
    assert isinstance(failed.exception(), ValueError)
    with pytest.raises(CancelledError, match="ahead of it in its stream"):
        behind.result()


def test_collectives_give_every_rank_the_same_bits_and_leave_nothing(cluster):
    def data(rank, n):
        return np.random.default_rng(rank).normal(size=n).astype("f4")

    def work():
        rank = context().rank
        barrier()
        sums = [all_reduce(data(rank, n)) for n in (0, 1, 5, 100_003)]
        scalars = [all_reduce(rank, op) for op in ("sum", "mean", "min", "max")]
        return sums, scalars, all_gather(rank * rank), broadcast(np.full((2, 2), rank), root=3).tolist()

    results = cluster.gather(cluster.run_on_all(work))
    for sums, *rest in results:
        assert rest == [[6, 1.5, 0, 3], [0, 1, 4, 9], [[3, 3], [3, 3]]]
        for total, first in zip(sums, results[0][0], strict=True):
            assert total.tobytes() == first.tobytes()
            np.testing.assert_allclose(total, sum(data(rank, len(total)) for rank in range(4)), atol=1e-5)
    wait_until(lambda: not glob.glob(f"/dev/shm/clusterctl-{cluster._session.job.cluster}-*/g-*"))


def test_shared_memory_gives_the_bits_that_the_ring_does(cluster):
    def work():
        from clusterctl.runner import collectives, windows

        windows._WINDOW_BYTES, totals = 1 << 16, []
        arrays = [np.random.default_rng(context().rank).random(size, "f4") for size in (3, 16_384, 16_387, 100_001)]
        for collectives._LARGE_BYTES in (1 << 60, 0):
            totals.append([all_reduce(array, op).tobytes() for array in arrays for op in ("sum", "max")])
        return totals[0] == totals[1], len(collectives._active.windows)

    assert cluster.gather(cluster.run_on_all(work)) == [(True, 4)] * 4


def test_the_root_error_of_a_gang_is_seen_once_with_a_count_of_the_others(cluster):
    ranks = cluster.run_on_all(lambda: fail("root") if context().rank == 2 else barrier())
    with pytest.raises(ValueError, match="root") as raised:
        cluster.gather(ranks)
    assert "3 more ranks failed as a result." in raised.value.__notes__
    with pytest.raises(clusterctl.PeerFailed, match="rank 2"):
        ranks[0].result()
    assert cluster.gather(cluster.run_on_all(all_reduce, 1)) == [4] * 4


def test_several_real_causes_are_all_listed(cluster):
    def work():
        fail(f"cause {context().rank}") if context().rank < 2 else barrier()

    with pytest.raises(ValueError, match="cause 0") as raised:
        cluster.gather(cluster.run_on_all(work))
    assert "Rank 1 also failed: ValueError: cause 1" in raised.value.__notes__


@pytest.mark.parametrize(
    ("odd_one", "words"),
    [
        (lambda: all_reduce(np.zeros(3)), r"float64\[3\]"),
        (lambda: all_reduce(np.zeros(2, "f4")), r"float32\[2\]"),
        (lambda: all_reduce(np.zeros(2), "max"), r"all_reduce\(max\)"),
        (lambda: broadcast(0), "broadcast"),
        (lambda: None, "rank 1 returned"),
    ],
)
def test_ranks_that_disagree_fail_instead_of_hanging(cluster, odd_one, words):
    ranks = cluster.run_on_all(lambda: odd_one() if context().rank == 1 else all_reduce(np.zeros(2)))
    with pytest.raises(clusterctl.PeerFailed, match=words):
        cluster.gather(ranks)


def test_a_gang_is_retried_whole(cluster):
    def work():
        if context().attempt == 1 and context().rank == 0:
            die()
        return all_gather(context().attempt)

    assert cluster.gather(cluster.options(retries=1).run_on_all(work)) == [[2] * 4] * 4


def test_a_collective_needs_a_gang_and_a_gang_must_fit(cluster):
    with pytest.raises(RuntimeError, match="only in a gang"):
        cluster.submit(barrier).result()
    with pytest.raises(clusterctl.ClusterError, match="the gang needs 4 CPUs"):
        cluster.gather(cluster.options(cpus=2).run_on_all(int))


def test_a_pullback_runs_where_its_tape_is(cluster):
    value, pullback = cluster.vjp(lambda x, y: x**2 + y**2, 3, 4)
    _, other = cluster.vjp(lambda x, y: x**2 + y**2, 1.0, 0.0)
    assert (value.result(), pullback(1).result(), other(2).result()) == (25, (6, 8), (4, 0))
