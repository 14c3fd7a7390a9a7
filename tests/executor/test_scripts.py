"""Whole programs, as users write them."""

import subprocess
import sys

import psutil
import pytest

import clusterctl
from clusterctl.base import processes
from tests.servers import wait_until


def python(shell, text, **popen):
    return subprocess.Popen([sys.executable, shell.write("main.py", text)], stdout=subprocess.PIPE, text=True, **popen)


def test_the_executor_is_a_drop_in_with_no_main_guard(shell):
    program = """
        import multiprocessing
        import dataclasses
        from clusterctl import ClusterExecutor

        @dataclasses.dataclass
        class Point:
            x: int

        BASE = None

        def setup(base):
            global BASE
            BASE = base

        def shout():
            print("printed é", end=" ")

        def square(n):
            return n * n

        def work(n):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return Point(BASE + sum(pool.map(square, [n])))

        with ClusterExecutor(2, initializer=setup, initargs=(100,)) as executor:
            points = list(executor.map(work, [2, 3], chunksize=5))
            executor.submit(shout).result()
            large = executor.submit(bytes, 1 << 20)
        print(points == [Point(104), Point(109)], len(large.result()))
    """
    assert python(shell, program).communicate()[0] == "printed é True 1048576\n"
    assert not shell.clusters()


def test_bad_arguments_get_the_standard_errors(shell):
    with pytest.raises(ValueError, match="greater than 0"):
        clusterctl.ClusterExecutor(0)
    with pytest.raises(TypeError, match="callable"):
        clusterctl.ClusterExecutor(1, initializer=5)
    with pytest.raises(clusterctl.ClusterUnavailable, match="no cluster named nowhere"):
        clusterctl.connect("nowhere")


def test_a_local_cluster_ends_with_an_owner_that_is_killed(shell):
    program = """
        import os, time, clusterctl
        cluster = clusterctl.local(1)
        cluster.submit(os.system, "setsid sleep 600 &").result()
        print("started", flush=True)
        cluster.submit(time.sleep, 600).result()
    """
    with python(shell, program) as owner:
        owner.stdout.readline()
        started = shell.processes()
        assert "sleep" in [psutil.Process(process.pid).name() for process in started]
        owner.kill()
    wait_until(lambda: not any(map(processes.Process.alive, started)) and not shell.clusters())


def test_calls_use_the_code_that_their_client_has_loaded(lab):
    lab.write("helper.py", "def version(): return 1")
    program = """
        import importlib, pathlib, sys, clusterctl, helper
        sys.dont_write_bytecode = True
        with clusterctl.connect() as cluster:
            first = cluster.options(on=0).submit(helper.version).result()
            pathlib.Path("helper.py").write_text("def version(): return 20")
            frozen = cluster.options(on=3).submit(helper.version).result()
            importlib.reload(helper)
            print(first, frozen, cluster.options(on=0).submit(helper.version).result())
    """
    assert python(lab, program).communicate()[0] == "1 1 20\n"


def test_a_module_that_is_loaded_again_is_never_stale_wherever_it_lives(lab, tmp_path):
    (tmp_path / "far.py").write_text("def version(): return 1")
    program = """
        import importlib, pathlib, sys, clusterctl
        sys.dont_write_bytecode = True
        sys.path.append("..")
        import far
        with clusterctl.connect().options(on=0) as cluster:
            print(cluster.submit(far.version).result())
            pathlib.Path(far.__file__).write_text("def version(): return 20")
            print(cluster.submit(importlib.reload(far).version).result())
            pathlib.Path(far.__file__).write_text("def version(): return 300")
            del sys.modules["far"]
            print(cluster.submit(importlib.import_module("far").version).result())
    """
    assert python(lab, program).communicate()[0].split() == ["1", "20", "300"]


def test_a_killed_clients_tasks_and_values_go_with_it(lab):
    program = """
        import time, clusterctl
        cluster = clusterctl.connect()
        value, sleeper = cluster.put(bytes(1 << 20)), cluster.submit(time.sleep, 600)
        print(value.info().id, flush=True)
        sleeper.result()
    """
    with python(lab, program) as client:
        id = client.stdout.readline().strip()
        client.kill()
    wait_until(lambda: lab.json("jobs")[-1]["state"] == "cancelled")
    assert "freed" in lab("get", id, expect=2).stderr


NOTEBOOK = "sys.modules['ipykernel'] = sys"


@pytest.mark.parametrize(
    ("before", "options", "shown"), [("", "", ""), ("", "echo=True", "hi\n"), (NOTEBOOK, "", "hi\n")]
)
def test_what_tasks_print_is_echoed_on_request_and_in_a_notebook(lab, before, options, shown):
    call = f"with clusterctl.connect({options}) as cluster: cluster.submit(print, 'hi').result()"
    program = f"import clusterctl, sys\n{before}\n{call}"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == shown
