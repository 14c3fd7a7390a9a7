"""Values that stay on the workers."""

import concurrent.futures
import dataclasses
import gc
import glob
import os
import pickle
from collections import namedtuple

import numpy as np
import pytest

import clusterctl
from clusterctl.executor.handles import in_order
from tests.servers import wait_until

Pair = namedtuple("Pair", "left right")
LARGE = 50_000  # Numbers, which is well past what travels inline.


@dataclasses.dataclass(frozen=True)
class Holder:
    item: object


def where(*_):
    return clusterctl.context().node


def stored(lab):
    """The names of the large values in the cluster's stores."""
    [folder] = lab.clusters()
    return sorted(glob.glob(f"/dev/shm/clusterctl-{folder.config().id}-*/*") + glob.glob(f"{folder.values}/*"))


def arrays(n):
    return {
        "fortran": np.asfortranarray(np.arange(2.0 * n).reshape(2, n)),
        "strided": np.arange(3 * n)[::-3],
        "empty": np.empty((0, n)),
        "scalar": np.array(7),
        "big-endian": np.arange(n, dtype=">i4"),
        "structured": np.ones(n, dtype=[("a", "i2"), ("b", "f8", (2,))]),
        "datetime": np.arange(n).astype("datetime64[ms]"),
        "object": np.array([{"n": i} for i in range(n)], dtype=object),
        "text": np.full(n, "é"),
    }


@pytest.mark.parametrize("n", [3, LARGE])
def test_every_array_arrives_whole(cluster, n):
    for name, array in arrays(n).items():
        made = cluster.options(on="local1").submit(lambda x: x, array)
        back = cluster.options(on="local2").submit(lambda x: x, made).result()
        assert (back.dtype, back.shape) == (array.dtype, array.shape), name
        assert (back == array).all(), name
        assert back.flags.writeable, name
        assert back.flags.f_contiguous >= array.flags.f_contiguous, name


def test_handles_become_values_at_any_depth_and_containers_keep_their_types(cluster, gate):
    one = cluster.submit(gate, 1)
    nested = {"a": [Pair(one, Holder((one, 2)))]}
    echo = cluster.submit(lambda x, y: (x, y), nested, y=one)
    gate.open()
    expected = {"a": [Pair(1, Holder((1, 2)))]}
    assert echo.result() == (expected, 1)
    assert type(cluster.gather(nested)["a"][0]) is Pair
    assert cluster.gather(nested) == expected


def test_info_describes_a_value_without_moving_it(cluster):
    handle = cluster.options(on="local2").submit(np.zeros, (LARGE, 2), "f4")
    handle.exception()
    info = handle.info()
    assert info[1:7] == ("ready", "ndarray", "float32", (LARGE, 2), 8 * LARGE, ["local2"])
    assert len(pickled := pickle.dumps(handle)) < 500
    assert pickle.loads(pickled).result().shape == (LARGE, 2)


def test_a_task_runs_where_its_input_is_and_changes_only_its_own_copy(cluster):
    def spoil(x):
        x += 1
        return where()

    for node in ("local1", "local2"):
        zeros = cluster.options(on=node).submit(np.zeros, 20 * LARGE)
        assert cluster.submit(spoil, zeros).result() == node
        assert cluster.submit(np.sum, zeros).result() == 0


def test_a_large_argument_of_many_calls_is_stored_once(cluster, lab):
    before = set(stored(lab))
    array, words = np.arange(LARGE), [str(n) for n in range(LARGE)]
    handles = [cluster.submit(lambda a, w, n: int(a[n]) + int(w[n]), array, words, n) for n in range(20)]
    assert cluster.gather(handles) == [2 * n for n in range(20)]
    assert len(set(stored(lab)) - before) == 2
    array[0] = 100
    assert cluster.submit(lambda: int(array[0])).result() == 100


def test_large_arguments_that_differ_in_one_byte_are_told_apart_and_each_stored_once(cluster, lab):
    before = set(stored(lab))
    arrays = [np.zeros(LARGE, "u8") for _ in range(3)]
    for n, array in enumerate(arrays):
        array[2] = n
    order = [0, 1, 1, 0, 2, 0, 0, 2, 1]
    assert cluster.gather([cluster.submit(np.sum, arrays[n]) for n in order]) == order
    assert len(set(stored(lab)) - before) == 3


def test_arguments_can_expire_while_a_garbage_collection_lets_another_thread_store_one(cluster):
    store, serials = cluster._session.call_maker.arguments, iter(range(1, 1 << 30))
    store.share(np.zeros(LARGE))
    [template] = store._recent.values()
    store._recent.update({b"%d" % -n: template for n in range(5000)})

    def store_one(*_):
        store._recent[b"%d" % next(serials)] = template

    gc.callbacks.append(store_one)
    try:
        store.expire(everything=True)
    finally:
        gc.callbacks.remove(store_one)
    assert b"-1" not in store._recent


def test_values_that_are_read_in_order_are_asked_for_together_and_keep_their_own_errors(cluster, monkeypatch):
    handles = [cluster.submit(lambda n: np.full(LARGE, 1 // (3 - n) + n), n) for n in range(6)]
    concurrent.futures.wait(handles)
    client, steps = cluster._session.job.client, []
    for name in ("locate", "fetch"):
        step = getattr(client, name)
        monkeypatch.setattr(client, name, lambda *args, name=name, step=step: steps.append(name) or step(*args))
    with pytest.raises(ZeroDivisionError):
        cluster.gather(handles)
    assert [each[0] for each in cluster.gather(handles[:3] + handles[4:])] == [0, 1, 3, 3, 4]
    assert steps == ["locate"] * 5 + ["fetch"] * 5


def test_a_value_that_is_read_in_order_does_not_wait_for_a_later_one_to_be_computed_again(cluster, lab, gate):
    gate.open()
    before = set(stored(lab))
    second = cluster.submit(lambda: (gate(), np.ones(LARGE))[1])
    second.exception()
    [path] = set(stored(lab)) - before
    first = cluster.submit(np.zeros, LARGE)
    first.exception()
    (gate.folder / "open").unlink()
    os.unlink(path)
    items = in_order([first, second])
    assert next(items).result().sum() == 0
    gate.open()
    assert next(items).result().sum() == LARGE


def test_a_value_is_freed_with_its_last_reference_but_not_before_its_use(cluster, lab, gate):
    before = set(stored(lab))
    ones = cluster.submit(np.ones, LARGE)
    id, total = ones.id, cluster.submit(lambda x, _: x.sum(), ones, cluster.submit(gate))
    ones.exception()
    twin = cluster.handle(id)
    del ones
    assert twin.result().sum() == LARGE
    del twin
    gate.open()
    assert total.result() == LARGE
    wait_until(lambda: set(stored(lab)) <= before)
    with pytest.raises(clusterctl.HandleNotFound, match="was freed"):
        cluster.handle(id)
    with pytest.raises(clusterctl.HandleNotFound, match="never existed"):
        cluster.handle(id.split(".")[0] + ".99")


def test_a_kept_value_outlives_its_client(cluster, lab):
    with clusterctl.connect() as other:
        ids = [other.put(np.arange(LARGE)).keep().id, other.submit(np.arange, LARGE).keep().id]
        outliving = other.submit(np.ones, LARGE)
    assert outliving.result().sum() == LARGE
    assert [cluster.submit(len, cluster.handle(id)).result() for id in ids] == [LARGE, LARGE]
    with pytest.raises(clusterctl.HandleNotFound, match="was freed"):
        cluster.handle(outliving.id)


def test_a_failure_reaches_every_dependant_with_its_origin(cluster):
    root = tail = cluster.submit(lambda: 1 / 0)
    for _ in range(3):
        tail = cluster.submit(abs, tail)
    with pytest.raises(ZeroDivisionError) as raised:
        tail.result()
    assert f"comes from task {root.id.removesuffix(':0')}" in raised.value.__notes__[0]
    assert tail.info().error["derived"]


def test_long_chains_and_wide_fan_ins(cluster):
    count = cluster.put(0)
    for _ in range(500):
        count = cluster.submit(lambda n: n + 1, count)
    assert count.result() == 500
    assert cluster.submit(sum, [cluster.submit(int, n) for n in range(3000)]).result() == sum(range(3000))


def test_a_chain_that_runs_ahead_of_the_head_stops_for_a_large_value_and_at_a_failure(cluster):
    def step(previous, n):
        assert np.max(previous) == n - 1 < 700
        return np.full(LARGE, n) if n % 300 == 0 else n

    links = [0]
    for n in range(1, 800):
        links.append(cluster.submit(step, links[-1], n))
    assert links[700].result() == 700
    assert f"from task {links[701].id.removesuffix(':0')} " in links[-1].exception().__notes__[0]


def test_outputs_and_returns_are_held_to_their_declaration(cluster):
    quotient, remainder = cluster.options(outputs=2).submit(divmod, 7, 2)
    assert (quotient.result(), remainder.result(), remainder.id[-2:]) == (3, 1, ":1")
    assert cluster.options(returns="float32[?,2]").submit(np.ones, (3, 2)).result().dtype == np.float32
    for view, call, words in [
        (cluster.options(outputs=3), (divmod, 7, 2), "3 outputs were declared, but the function returned 2"),
        (cluster.options(returns="int32"), (float, 1), "does not convert"),
        (cluster.options(returns="float64[3]"), (np.ones, 4), r"the shape is \[4\]"),
    ]:
        with pytest.raises(clusterctl.OutputMismatch, match=words):
            cluster.gather(view.submit(*call))


def test_equal_pure_calls_share_one_run(cluster):
    pure = cluster.options(pure=True)
    first, second, other = pure.submit(os.urandom, 8), pure.submit(os.urandom, 8), pure.submit(os.urandom, 9)
    assert first.result() == second.result() != other.result()


def test_a_handle_of_another_cluster_is_refused(cluster):
    with clusterctl.local(1) as other, pytest.raises(clusterctl.HandleNotFound, match="another cluster"):
        cluster.submit(abs, other.put(1))


def test_values_spill_to_disk_and_none_outlives_the_cluster(shell):
    shell("up", "-n", "1", "--store-memory", "1M")
    [folder] = shell.clusters()
    with clusterctl.connect() as cluster:
        parts = [cluster.submit(np.full, LARGE, float(n)) for n in range(25)]
        assert cluster.submit(lambda parts: sum(part[-1] for part in parts), parts).result() == sum(range(25))
        assert len(stored(shell)) == 2
        assert len(list(folder.node("local1").glob("scratch/values/*"))) == 23
        kept = parts[24].keep().id
    shell("down")
    assert [path.rpartition("/")[0] for path in stored(shell)] == [str(folder.values)]
    shell("up", "-n", "1")
    with clusterctl.connect() as cluster:
        assert cluster.submit(np.mean, cluster.handle(kept)).result() == 24


def test_the_command_line_sees_the_calls_and_values_of_a_local_cluster(shell, gate):
    with clusterctl.local(1) as cluster:
        done, failed = cluster.submit(pow, 2, 10), cluster.submit(int, "x")
        assert isinstance(failed.exception(), ValueError)
        assert shell("get", done.id, "--cluster", cluster.name).stdout == "1024\n"
        later = cluster.submit(gate)
        wait_until(later.running)
        tasks = shell.json("tasks", "1", "--cluster", cluster.name)
        gate.open()
    assert [task["state"] for task in tasks] == ["done", "failed", "running"]


def test_calls_on_a_resident_value_run_in_the_order_of_submission(cluster, lab, gate):
    log, first = cluster.options(resident=True, on=0).submit(list), cluster.options(on=2).submit(gate)
    doomed = cluster.submit(list.append, log, cluster.submit(lambda _: 1 / 0, first))
    cluster.submit(list.append, log, first)
    second = cluster.submit(list.append, log, "second")
    wait_until(lambda: "same resident value" in lab("why", second.id.partition(":")[0]).stdout)
    gate.open()
    assert (log.result(), type(doomed.exception())) == ([None, "second"], ZeroDivisionError)
