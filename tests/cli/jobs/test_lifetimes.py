"""Jobs on clusters that end: `run`, `down`, and a head or a node that is lost."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from tests.cli.jobs.reading import column, detached, reached, rows
from tests.servers import wait_until

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_sweep_example_leaves_a_table_and_nothing_else(shell):
    target, params = f"{EXAMPLES}/sweep/model.py:simulate", f"{EXAMPLES}/sweep/params.csv"
    shell("run", target, "--each", params, "--grid", "seed=1..3", "-o", "results.csv")
    table = rows((shell.folder / "results.csv").read_text())
    assert [row["scenario"] for row in table[::3]] == ["no measures", "masks", "masks and treatment", "lockdown"]
    assert int(table[0]["peak"]) > 10 * int(table[-1]["peak"])
    assert not shell.clusters()


def test_the_ci_example_fails_the_build_and_says_why(shell):
    shell.write("test_sums.py", "def test_sum(): assert 1 + 1 == 3")
    programs = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    environment = {**shell.environment, "PATH": programs, "PYTHON": sys.executable, "HOSTS": ""}
    done = subprocess.run(["sh", EXAMPLES / "ci.sh", "test_sums.py"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "| FAILED test_sums.py::test_sum" in done.stderr
    assert ElementTree.parse(shell.folder / "report.xml").getroot().get("failures") == "1"
    assert not shell.processes()


def test_sigterm_ends_a_run_whose_record_can_then_be_retried(shell):
    shell.write("open", "")
    with shell.start("run", "-n", "1", "model:gated", ":::", "open", "shut") as run:
        reached(shell, "shut")
        run.terminate()
        run.terminate()
        stdout, stderr = run.communicate()
    [kept] = shell.clusters()
    assert (run.returncode, column(stdout, "_state")) == (143, ["done", "cancelled"])
    assert f"clusterctl retry 1 --cluster {kept.name}" in stderr
    assert not shell.processes()
    shell.write("shut", "")
    assert column(shell("retry", "1", "--cluster", kept.name).stdout, "_task") == ["1.1", "2.2"]
    assert not shell.processes()


def test_a_value_that_run_could_only_summarise_can_be_read_after_it(shell):
    summarised = shell("run", "-n", "1", "model:opaque", "100000")
    [kept] = shell.clusters()
    cluster = "--cluster", kept.name
    assert f"clusterctl get 1.1:0 -o value.pkl --cluster {kept.name}" in summarised.stderr
    assert shell.json("handles", *cluster)[0]["nodes"] == ["head"]
    shell("get", "1", "-o", "value.pkl", *cluster)
    assert pickle.loads((shell.folder / "value.pkl").read_bytes())[1j][-1] == 99999
    assert shell.json("inspect", "1", *cluster)[0]["tasks"]["done"] == 1
    assert "local1 is down" in shell("why", "local1", *cluster).stdout
    assert "joined" in shell("logs", "head", *cluster).stdout
    shell("rm", "1", *cluster)
    assert not shell.json("jobs", *cluster)
    assert not list(kept.values.iterdir())
    assert not shell.processes()


def test_wait_outlasts_a_killed_head(shell):
    shell("up", "-n", "1")
    job = detached(shell, "model:gated", "gate")
    reached(shell, "gate")
    [head] = [folder.head() for folder in shell.clusters()]
    head.send(signal.SIGKILL)
    head.wait(30)
    with shell.start("wait", job) as wait:
        assert "is not running" in shell("why", job).stdout
        shell.write("gate", "")
        shell("up")
        assert (wait.stdout.read(), wait.wait()) == ("gate\n", 0)


def test_what_a_dead_head_cannot_vouch_for_is_not_claimed(shell):
    shell("up", "-n", "1")
    shell("submit", "model:count", "100000")
    shell("submit", "--detach", "model:gated", ":::", "gate")
    wait_until(lambda: shell.json("jobs")[1]["tasks"]["running"])
    [folder] = shell.clusters()
    folder.head().send(signal.SIGKILL)
    wait_until(lambda: not folder.head())
    shown = shell("results", "2", expect=1)
    assert ",waiting," in shown.stdout
    assert "1 waiting" in shown.stderr
    shell("down", "--discard")
    assert "was lost" in shell("get", "1", expect=1).stderr


def test_removing_the_last_node_twice_leaves_the_cluster_and_its_jobs(shell):
    shell("up", "-n", "1")
    shell("down", "local1")
    detached(shell, "--", "true")
    assert "there is no node named local1" in shell("down", "local1", expect=2).stderr
    assert [job["state"] for job in shell.json("jobs")] == ["waiting"]
