"""A task submits calls to its own cluster, from whichever node it is on."""

import subprocess
import sys

import pytest

from tests.servers import wait_until

MODEL = """
    import concurrent.futures, functools, glob, importlib, os, pathlib, sys, time
    import clusterctl

    def fib(n: int):
        if n < 2:
            return n
        with clusterctl.connect() as cluster:
            return sum(cluster.map(fib, [n - 1, n - 2]))

    def where(*_):
        return [clusterctl.context().node, os.environ.get("WORD")]

    @functools.cache
    def cluster():
        return clusterctl.connect()

    def everything(other: str):
        import numpy
        there = cluster().options(on=other)
        doubled = there.submit(numpy.multiply, cluster().put(numpy.ones(200_000)), 2)
        concurrent.futures.wait([doubled])
        ranks = cluster().run_on_all(lambda: int(clusterctl.all_reduce(1)))
        return [float(doubled.result().sum()), there.submit(where).result(), cluster().gather(ranks)]

    def read(name):
        return pathlib.Path(name).read_text()

    def write_then_read(name: str):
        pending = cluster().options(on="host1").submit(time.sleep, 600)
        cluster().submit(read, "settings").result()
        pathlib.Path(name).write_text("new")
        call = functools.partial(read, name) if name != "ignored" else read
        return sorted(set(cluster().gather([cluster().submit(call, *[name] * (call is read)) for _ in range(8)])))

    def generate(number: int):
        pathlib.Path("made.py").write_text(f"def number(_): return {number}" + " " * number)
        sys.modules.pop("made", None)
        importlib.invalidate_caches()
        return sorted(set(cluster().map(importlib.import_module("made").number, range(8))))

    def write_folds():
        def write(n):
            os.makedirs("folds", exist_ok=True)
            print("fold", n)
            pathlib.Path(f"folds/{n}").touch()
        list(cluster().map(write, range(8)))

    def wander(*steps):
        here = os.path.basename(os.getcwd())
        if not steps:
            return [here, os.environ["WORD"]]
        os.chdir(steps[0])
        return [here, *clusterctl.connect().options(env={"OTHER": "1"}).submit(wander, *steps[1:]).result()]

    def spread(name: str, gate: str):
        def meet(name):
            pathlib.Path(f"{gate}.{clusterctl.context().node}").touch()
            while len(glob.glob(f"{gate}.*")) < 2:
                time.sleep(0.01)
            return clusterctl.context().node, read(name)
        return sorted(cluster().options(cpus=2).map(meet, [name, name]))

    def sleep_below(depth: int, started: str):
        if depth:
            return cluster().submit(sleep_below, depth - 1, started).result()
        pathlib.Path(started + ".partial").write_text(str(os.getpid()))
        os.rename(started + ".partial", started)
        time.sleep(600)

    def overreach(id: str):
        refusals = []
        for attempt in lambda: cluster().handle(id), lambda: cluster().options(out="x").submit(abs, 1):
            try:
                attempt()
            except clusterctl.ClusterError as error:
                refusals.append(str(error))
        return refusals
"""


@pytest.fixture
def model_on(project_on):
    def project(place):
        site = project_on(place)
        site.write("model.py", MODEL)
        return site

    return project


def value(site, *words):
    return site.json("submit", *words)[0]["value"]


@pytest.mark.parametrize("place", ["local", "bare"])
def test_recursion_with_more_waiting_tasks_than_workers_gives_the_local_result(model_on, place):
    site = model_on(place)
    assert value(site, "--name", "outer", "model.py:fib", "5") == 5
    jobs = site.json("jobs")
    [outer] = [job for job in jobs if job["name"] == "outer"][-1:]
    children = [job for job in jobs if job["id"] > outer["id"]]
    assert (len(children), children[0]["parent"]) == (7, f"{outer['id']}.1")
    assert site("results", "last").stdout == "5\n"


@pytest.mark.parametrize("place", ["local", "shared", "bare"])
def test_children_have_their_parents_variables_and_all_that_a_client_has(model_on, place):
    site = model_on(place)
    here, other = site.names
    words = "--on", here, "--max-parallel", "1", "--env", "WORD=yes", "model:everything", ":::", other, here
    # The second task finds the first one's `Cluster` in its runner.
    assert [row["value"] for row in site.json("submit", *words)] == [
        [400_000.0, [node, "yes"], [4] * 4] for node in (other, here)
    ]


def test_a_script_on_a_host_submits_its_own_functions(model_on):
    site = model_on("bare")
    site.write("work/offset", "1")
    site.write("work/helper.py", "def square(x): return x * x")
    program = """
        import clusterctl, helper
        def shifted(x):
            return helper.square(x) + int(open("offset").read())
        print(clusterctl.connect("default").options(on="host2").submit(shifted, 3).result())
    """
    site.write("work/main.py", program)
    for sync in [], ["--no-sync"]:
        assert site("submit", *sync, "--on", "host1", "--shell", "cd work && python main.py").stdout == "10\n"


def test_a_notebooks_function_recurses_on_a_private_cluster_and_prints_here(shell):
    program = """
        import clusterctl
        def down(n):
            print("at", n, flush=True)
            return n and n + clusterctl.connect().submit(down, n - 1).result()
        with clusterctl.local(1) as cluster:
            print(cluster.submit(down, 2).result())
    """
    assert subprocess.check_output([sys.executable, shell.write("main.py", program)]) == b"at 2\nat 1\nat 0\n3\n"


def test_a_child_sees_the_files_that_its_parent_has_written(model_on):
    site = model_on("bare")
    site.write("settings", "old")
    assert value(site, "model:spread", "settings", str(site.gate)) == [["host1", "old"], ["host2", "old"]]
    site.write(".gitignore", "ignored")
    for name in "settings", "made", "ignored":
        done = site("submit", "--on", "host1", "model:write_then_read", name)
        assert done.stdout == '["new"]\n'
        assert "calls stay" not in done.stderr


@pytest.mark.parametrize("place", ["local", "bare"])
def test_children_run_the_module_that_their_parent_has_generated(model_on, place):
    site = model_on(place)
    for numbers in ["1", "2"], ["3"]:
        rows = site.json("submit", "--max-parallel", "1", "model:generate", ":::", *numbers)
        assert [row["value"] for row in rows] == [[int(number)] for number in numbers]
        if place == "bare":  # It has come home, and a task on a host may not rewrite a module that the project has.
            (site.folder / "made.py").unlink()


def test_all_that_children_write_in_an_output_folder_comes_home_and_what_they_print_is_kept(model_on):
    site = model_on("bare")
    [row] = site.json("submit", "--out", "folds", "model:write_folds")
    assert len(list((site.folder / "folds").iterdir())) == 8
    children = site.json("jobs")[-1]["id"]
    assert f"its children are job {children}: 8 done" in site("why", row["id"]).stdout
    assert site("logs", str(children)).stdout == "".join(f"{children}.{n + 1}\tfold {n}\n" for n in range(8))
    assert site("logs", f"{children}.3").stdout == "fold 2\n"


@pytest.mark.parametrize("place", ["local", "bare"])
def test_a_child_starts_where_its_parent_is(model_on, place):
    site = model_on(place)
    site.write("sub/file", "")
    assert value(site, "--env", "WORD=yes", "model:wander", "sub", "..") == ["project", "sub", "project", "yes"]


def test_cancelling_a_task_ends_its_descendants(model_on):
    site = model_on("bare")
    job = site("submit", "--detach", "model:sleep_below", "2", str(site.gate)).stdout.strip()
    wait_until(site.gate.exists)
    assert f"until its children end: 1 in job {int(job) + 1}" in site("why", job).stdout
    assert "in sleep_below" in site("inspect", "--stack", job).stdout
    site("cancel", job)
    assert [row["state"] for row in site.json("jobs")[-3:]] == ["cancelled"] * 3
    assert int(site.gate.read_text()) not in [
        process.pid for name in site.names for process in site.hosts.processes(name)
    ]


def test_a_task_on_a_host_reaches_neither_other_jobs_nor_the_heads_files(model_on):
    site = model_on("bare")
    other = site.json("submit", "math:sqrt", "4")[0]["id"]
    handle, outputs = value(site, "model:overreach", other)
    assert "can reach only the job that it descends from" in handle
    assert "cannot declare outputs" in outputs
