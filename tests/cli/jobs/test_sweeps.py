"""A sweep can be steered while it runs, and ranked."""

import re
import subprocess
import sys
import time
from pathlib import Path

import clusterctl
from tests.servers import wait_until

MODEL = """
    import time, clusterctl
    def train(lr, name):
        clusterctl.report(progress=0.5, loss=lr * 2)
        time.sleep(600 * (name == "slow"))
        return {"score": -lr} if name != "odd" else {}
"""


def test_a_stopped_task_succeeds_with_its_metrics_and_results_are_ranked(lab):
    lab.write("model.py", MODEL)
    lab.write("rows.csv", "lr,name\n9,a\n10,slow\n1,odd\n2,b")
    job = lab("submit", "--detach", "model:train", "--each", "rows.csv").stdout.strip()
    wait_until(lambda: lab.json("inspect", f"{job}.2")[0]["metrics"])
    lab("stop", f"{job}.2")
    assert lab.json("wait", job)[1]["value"] == {"progress": 0.5, "loss": 20}

    def names(*options):
        return [row["args"]["named"]["name"] for row in lab.json("results", job, *options)]

    assert names("--sort", "lr") == ["odd", "b", "a", "slow"]
    assert names("--sort", "-loss", "-n", "2") == ["slow", "a"]
    assert [names("--sort", "score")[:2], names("--sort", "-score")[:2]] == [["a", "b"], ["b", "a"]]
    assert lab("results", job, "--sort", "-name", "-n", "1").stdout.splitlines()[1].startswith("10,slow")
    assert "Did you mean score?" in lab("results", job, "--sort", "scor", expect=2).stderr


def test_a_task_is_not_stopped_if_that_would_pass_off_a_missing_output(lab):
    work = "--out", "{}", "--shell", "sleep 600 > {out}", ":::", "a", "b"
    job = lab("submit", "--detach", "-j", "1", *work).stdout.strip()
    wait_until(lambda: lab.json("tasks", job, "--running"))
    assert "without its --out" in lab("stop", f"{job}.1", expect=2).stderr
    assert "not running" in lab("stop", f"{job}.2", expect=2).stderr
    lab("cancel", job)


def test_python_sees_a_calls_progress_and_stops_it(lab):
    with clusterctl.connect() as cluster:
        run = cluster.submit(lambda: clusterctl.report(progress=0.25, loss=3) or time.sleep(600))
        after = cluster.submit(lambda metrics: metrics["loss"], run)
        wait_until(lambda: run.info().progress == 0.25)
        cluster.stop(run)
        assert (after.result(), run.result(), run.info().metrics) == (3, *[{"progress": 0.25, "loss": 3}] * 2)


def test_the_optuna_example_prunes_some_runs(shell):
    example = Path(__file__).parents[3] / "examples/pruning.py"
    printed = subprocess.check_output([sys.executable, example], cwd=shell.folder, env=shell.environment, text=True)
    assert 0 < int(re.search(r"(\d+) of 12 runs pruned", printed)[1]) < 12
