"""Other libraries on top of a cluster."""

import os
import subprocess
import sys
import time

import dask
import dask.array
import dask.dataframe
import joblib
import pandas
import psutil
import pytest
from joblib import Parallel, delayed

import clusterctl
import clusterctl.joblib
from tests.executor.test_scripts import python
from tests.servers import unavailable, wait_until


def test_joblib_finds_the_running_cluster_and_uses_all_of_it(lab, gate):
    with joblib.parallel_config(backend="clusterctl"):
        results = Parallel(n_jobs=-1, return_as="generator")(delayed(gate)(n) for n in range(10))
        gate.wait_for(4)
        gate.open()
        assert list(results) == list(range(10))


def test_joblib_calls_can_nest(cluster):
    def inner(n):
        return sum(Parallel(n_jobs=2)(delayed(abs)(-k) for k in range(n))), clusterctl.context().size

    with joblib.parallel_config(backend="clusterctl", cluster=cluster):
        assert Parallel(n_jobs=2)(delayed(inner)(n) for n in (3, 4)) == [(3, 1), (6, 1)]


def test_a_joblib_error_or_timeout_stops_what_is_running(cluster, gate):
    def fail_later():
        gate.wait_for()
        raise KeyError("abort")

    with joblib.parallel_config(backend="clusterctl", cluster=cluster):
        with pytest.raises(KeyError, match="abort"):
            Parallel(n_jobs=-1)([delayed(gate)(), delayed(fail_later)()])
        wait_until(lambda: not any(map(psutil.pid_exists, gate.arrivals())))
        with pytest.raises(Exception, match=r"^$") as raised:
            Parallel(n_jobs=-1, timeout=0.1)([delayed(time.sleep)(600)])
    assert raised.typename == "TimeoutError"
    assert not cluster._session.own_calls()


def test_a_dask_graph_keeps_every_worker_busy(cluster, gate):
    def meet(n):
        (gate.folder / f"{n}-here").touch()
        gate.wait_for(4)
        return n

    assert dask.compute(dask.delayed(sum)([dask.delayed(meet)(n) for n in range(8)]), scheduler=cluster) == (28,)


def test_a_joblib_initializer_prepares_runners_of_its_own(cluster):
    def modes(**settings):
        return set(Parallel(n_jobs=2, **settings)(delayed(os.getenv)("MODE") for _ in range(6)))

    def prepare(mode):
        os.environ["MODE"] = mode

    with joblib.parallel_config(backend="clusterctl", cluster=cluster, initializer=prepare, initargs=("context",)):
        assert modes() == {"context"}
    with joblib.parallel_config(backend="clusterctl", cluster=cluster):
        assert (modes(initializer=prepare, initargs=("call",)), modes()) == ({"call"}, {None})


@pytest.mark.parametrize("method", [None, "disk"])
def test_a_dask_merge_keeps_its_rows_on_nodes_that_share_no_disk(shell, tmp_path, method):
    # Each node has the same name for its temporary folder, and another folder by that name, as hosts do.
    mount = f'mount -t tmpfs none {tmp_path}/tmp && exec "$@"'
    private = shell.write("python", f"#!/bin/sh\nexec unshare -rm sh -c '{mount}' - {sys.executable} \"$@\"")
    private.chmod(0o700)
    (tmp_path / "tmp").mkdir()
    if subprocess.run([private, "-c", ""]).returncode:
        unavailable("this machine allows no mount namespaces")
    shell.environment["TMPDIR"] = str(tmp_path / "tmp")
    shell("up", "-n", "1", "--nodes", "2", "--python", str(private))
    program = f"""
        import clusterctl
        with clusterctl.connect() as cluster:
            import dask.dataframe, pandas
            frame = dask.dataframe.from_pandas(pandas.DataFrame({{"key": range(1000)}}), npartitions=4)
            merged = frame.merge(frame, on="key", broadcast=False, shuffle_method={method!r})
            print(len(merged.compute(scheduler=cluster)), dask.config.get("dataframe.shuffle.method"))
    """
    assert python(shell, program).communicate()[0] == "1000 tasks\n"


def test_a_dask_graph_as_handles_gives_the_local_results_and_fetches_only_those(cluster, monkeypatch):
    fetched, fetch = [], cluster._session.job.client.fetch
    monkeypatch.setattr(cluster._session.job.client, "fetch", lambda *args: fetched.append(args) or fetch(*args))
    x = dask.array.random.default_rng(1).random((600, 600), chunks=200)
    frame = dask.dataframe.from_pandas(pandas.DataFrame({"key": [1, 2, 3] * 50, "n": range(150)}), npartitions=3)
    work = (x + x.T).mean(), frame.shuffle("key").groupby("key").n.sum().max(), dask.delayed(sum)([1, 2])
    for each in work:
        assert each.compute(scheduler=cluster.get) == each.compute(scheduler="sync")
    assert fetched == []


def test_an_error_in_a_dask_graph_is_raised_and_stops_the_rest(cluster):
    tasks = dask.delayed(int)("x"), dask.delayed(time.sleep)(600)
    with pytest.raises(ValueError, match="invalid literal"):
        dask.compute(*tasks, scheduler=cluster.get)
    assert not cluster._session.own_calls()


def test_a_dask_graph_that_has_failed_reads_its_input_afresh(cluster, tmp_path):
    (path := tmp_path / "number").write_text("x")
    text = dask.delayed(path.read_text)()
    work = text, dask.delayed(int)(text)
    with pytest.raises(ValueError, match="invalid literal") as kept:
        dask.compute(*work, scheduler=cluster.get)
    path.write_text("4")
    assert dask.compute(*work, scheduler=cluster.get) == ("4", 4) and kept.value
