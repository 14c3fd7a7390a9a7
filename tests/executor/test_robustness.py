"""A client stays right through Ctrl-C, forks, awkward callbacks and being dropped."""

import concurrent.futures as futures
import gc
import os
import sys
import threading
import traceback

import joblib
import numpy as np
import pytest

import clusterctl
import clusterctl.joblib
from tests.executor.test_scripts import python
from tests.servers import wait_until


def test_ctrl_c_at_any_moment_leaves_the_client_usable(lab):
    program = """
        import faulthandler, signal, sys, clusterctl

        faulthandler.dump_traceback_later(30, exit=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None

        def schedule_until_interrupted(seconds):  # Python 3.13.0 leaves a loop's jump outside a `try` round it.
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                cluster.schedule(abs, (1,)).done()
            signal.setitimer(signal.ITIMER_REAL, 0)

        with clusterctl.connect() as cluster:
            for n in range(80):
                cluster.schedule(abs, (0,)).result()
                try:
                    schedule_until_interrupted(1e-5 + n * 2e-6)
                except KeyboardInterrupt:
                    pass
                cluster.join()
                assert cluster.submit(abs, cluster.submit(abs, -n)).result() == n
        print("whole")
    """
    assert python(lab, program).communicate()[0] == "whole\n"


def test_a_gang_that_ctrl_c_cut_short_does_not_wait_for_its_other_ranks(cluster, monkeypatch):
    job, members = cluster._session.job, []

    def submit_two(call, submit=job.submit):
        if len(members) == 2:
            raise KeyboardInterrupt
        members.extend(submit(call))
        return members[-1:]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "submit", submit_two)
        cluster.run_on_all(clusterctl.barrier)
    assert not futures.wait(members, 20).not_done
    assert cluster.gather(cluster.run_on_all(clusterctl.all_reduce, 1)) == [4] * 4


def test_a_forked_child_is_refused_and_can_connect_for_itself(lab):
    program = """
        import faulthandler, os, sys, time, clusterctl

        with clusterctl.connect() as cluster:
            small, large = cluster.submit(abs, -1), cluster.submit(bytes, 1 << 20)
            small.result(), large.exception()
            sleeper = cluster.submit(time.sleep, 600)
            if not os.fork():
                faulthandler.dump_traceback_later(30, exit=True)
                for use in (sleeper.result, large.result, lambda: cluster.submit(abs, 1)):
                    try:
                        use()
                    except clusterctl.ClusterUnavailable as error:
                        print("fork" in str(error) and not hasattr(error, "__notes__"))
                print(clusterctl.connect().submit(abs, -small.result()).result())
                sys.exit()
            os.wait()
            print(sleeper.done(), cluster.submit(abs, -2).result())
            cluster.cancel(sleeper)
    """
    assert python(lab, program).communicate()[0].split() == ["True", "True", "True", "1", "False", "2"]


def test_a_result_does_not_change_the_callers_class(cluster):
    factor = 1

    class Scaled(Exception):
        def get(self):
            return factor

    def fail():
        raise Scaled

    returned = [cluster.submit(Scaled).result(), cluster.submit(fail).exception()]
    factor = 2
    assert [each.get() for each in returned] == [2, 2]
    assert cluster.submit(Scaled().get).result() == 2
    assert cluster.submit(lambda: type("Made", (), {"n": 3})()).result().n == 3


def test_a_lambdas_traceback_shows_its_file_and_source(cluster):
    exception = cluster.submit(lambda: {}["absent"]).exception()
    shown = "".join(traceback.format_exception(exception))
    assert __file__ in shown
    assert 'lambda: {}["absent"]' in shown


def test_awkward_exceptions_are_raised_as_themselves(cluster):
    class Empty(Exception):
        def __len__(self):
            return 0

    def fail(kind):
        raise kind(object())

    for kind in (Empty, KeyError):
        with pytest.raises(kind):
            cluster.submit(fail, kind).result()


def test_a_callback_that_exits_does_not_stop_the_others(cluster, gate):
    handle, called = cluster.submit(gate), threading.Event()
    handle.add_done_callback(sys.exit)
    handle.add_done_callback(lambda _: called.set())
    gate.open()
    assert called.wait(20)


def test_an_executors_callback_can_wait_for_a_large_value_and_shut_down(shell, gate):
    sizes = []

    def callback(_):
        sizes.append(len(large.result(20)))
        executor.shutdown()

    with clusterctl.ClusterExecutor(1, max_tasks_per_child=1) as executor:
        executor.submit(gate).add_done_callback(callback)
        large, pid = executor.submit(bytes, 1 << 20), executor.submit(os.getpid)
        gate.open()
    assert (sizes, large.info().state) == ([1 << 20], "ready")
    assert pid.result() not in gate.arrivals()


def test_a_local_cluster_serves_joblib_and_ends_with_its_last_reference(shell):
    cluster = clusterctl.local(1)
    with joblib.parallel_config(backend="clusterctl"):
        assert joblib.Parallel()([joblib.delayed(clusterctl.worker_index)()]) == [0]
    handle = cluster.submit(bytes, 1 << 20)
    del cluster
    gc.collect()
    assert len(handle.result()) == 1 << 20
    del handle
    wait_until(lambda: gc.collect() >= 0 and not shell.clusters())


def test_gather_looks_into_a_dicts_views(cluster):
    handles = {"a": cluster.submit(abs, -1)}
    assert cluster.gather([handles.values(), handles.items()]) == [[1], [("a", 1)]]


def test_numbers_are_not_silently_changed(cluster):
    with pytest.raises(clusterctl.OutputMismatch, match="do not fit"):
        cluster.options(returns="int8").submit(abs, 300).result()
    with pytest.raises(ValueError, match="cotangent has shape"):
        cluster.vjp(lambda x: x * x, 3.0)[1](np.ones(3)).result()
    mean = cluster.run_on_all(clusterctl.all_reduce, np.float16(60000), "mean")[0].result()
    assert (mean, mean.dtype) == (60000, "float16")


def test_collectives_carry_what_calls_do(cluster):
    gang = cluster.run_on_all(lambda: clusterctl.broadcast(lambda: 5)())
    assert cluster.gather(gang) == [5] * 4
