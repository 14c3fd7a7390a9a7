"""What a task has used, reported and last printed, while it runs and afterwards."""

import sys

import pytest

import clusterctl
from clusterctl.base.limits import MIB
from tests.servers import wait_until

MODEL = """
    import multiprocessing, os, subprocess, sys, time
    import clusterctl, numpy

    def burn(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass

    def wait(gate):
        while not os.path.exists(gate):
            time.sleep(0.01)

    def use(mib: int, where: str):
        if where == "child":
            subprocess.run([sys.executable, "-c", f"import model; model.use({mib}, 'here')"], check=True)
        else:
            block = b"x" * (mib << 20)
            burn(0.3 if mib else 0)

    def hold(gate):
        block = b"x" * (100 << 20)
        wait(gate)

    def together(gate: str):
        children = [multiprocessing.Process(target=hold, args=[gate]) for _ in range(3)]
        [child.start() for child in children], [child.join() for child in children]

    def train(gate: str):
        for step in range(1, 200_001):
            clusterctl.report(progress=step / 400_000, step=step)
        print("epoch 1\\n\\r10%", "\\r50%", end="", file=sys.stderr)
        wait(gate)
        clusterctl.report(loss=numpy.float32(0.25))

    def odd():
        clusterctl.report(progress=7, nan=float("nan"), huge=10**400, text="\\x1b[2J" * 10**6, array=numpy.ones(9))
        clusterctl.report(**{f"m{n}": n for n in range(10_000)})
        return "fine"

    def some(n: int):
        if n % 3 == 0:
            clusterctl.report(n=n)

    def steps(n):
        for step in range(3 * (n % 2)):
            clusterctl.report(n=n, step=step)

    def pooled(n: int):
        with multiprocessing.Pool(1) as pool:
            pool.apply(steps, [n])

    def flaky():
        if clusterctl.context().attempt == 1:
            use(100, "here"), clusterctl.report(first=True)
            raise ValueError
"""


@pytest.fixture
def site(project_on):
    site = project_on("local")
    site.write("model.py", MODEL)
    return site


def test_usage_is_each_tasks_own_and_covers_its_children(site):
    site.write("rows.csv", "mib,where\n200,here\n0,here\n150,child\n")
    done = site("submit", "--on", "0", "model:use", "--each", "rows.csv")
    large, small, child = site.json("tasks")
    assert 200 < large["peak_bytes"] / MIB < 300 and large["cpu_seconds"] >= 0.3
    assert small["peak_bytes"] / MIB < 100 and small["cpu_seconds"] < 0.1
    assert 150 < child["peak_bytes"] / MIB < 200 and child["cpu_seconds"] >= 0.3
    assert [task["id"] for task in site.json("tasks", "--sort", "memory")] == [large["id"], child["id"], small["id"]]
    fitting = done.stderr.partition("--memory ")[2].split()[0]
    assert large["peak_bytes"] / MIB < int(fitting.removesuffix("M")) < 400


def test_a_commands_usage_is_what_it_took_itself(site):
    [task] = site.json("submit", "--", sys.executable, "-c", "import model; model.use(120, 'here')")
    assert 120 < task["peak_bytes"] / MIB < 200 and 0.3 <= task["cpu_seconds"] <= task["seconds"] * 2


def test_processes_that_run_together_add_up_also_in_a_task_that_is_killed(site):
    site("submit", "--detach", "model:together", str(site.gate))
    wait_until(lambda: (site.json("tasks")[0]["peak_bytes"] or 0) > 300 * MIB)
    site("cancel", "last")
    [task] = site.json("tasks")
    assert "--memory" not in site("tasks").stderr
    assert task["state"] == "cancelled" and 300 < task["peak_bytes"] / MIB < 450


@pytest.mark.parametrize(
    "how", [["model:train"], ["--", "python3", "-c", "import model, sys; model.train(sys.argv[1])"]]
)
def test_a_hosts_task_shows_its_latest_report_and_line_while_it_runs(project_on, how):
    site = project_on("bare")
    site.write("model.py", MODEL)
    site.gate = site.hosts.folder / f"gate-{site.folder.parent.name}"
    site("submit", "--detach", *how, str(site.gate))

    def live():
        return [(each["progress"], each["metrics"], each["last_line"]) for each in site.json("tasks", "--running")]

    wait_until(lambda: live() == [(0.5, {"step": 200_000}, "50%")], lambda: str(live()))
    assert site("logs", "--tail", "2").stdout == "epoch 1\n50%"
    site.gate.touch()
    assert site.json("wait", "last")[0]["metrics"] == {"step": 200_000, "loss": 0.25}


def test_odd_metrics_cost_nothing_but_themselves(site):
    [task] = site.json("submit", "model:odd")
    metrics = task["metrics"]
    assert (task["value"], task["progress"], metrics["progress"], metrics["nan"]) == ("fine", None, 7, "NaN")
    assert metrics["huge"].startswith("1000") and metrics["array"].startswith("array(")
    assert (len(metrics), len(metrics["text"])) == (50, 100)
    assert "\x1b" not in site("tasks").stdout + site("inspect", task["id"]).stdout


def test_short_tasks_do_not_get_each_others_metrics(site):
    tasks = site.json("submit", "model:some", "--grid", "n=0..599")
    assert [task["metrics"] for task in tasks] == [{"n": n} if n % 3 == 0 else {} for n in range(600)]


def test_the_last_report_of_a_pools_process_counts(site):
    tasks = site.json("submit", "model:pooled", "--grid", "n=1..4")
    assert [task["metrics"] for task in tasks] == [{"n": 1, "step": 2}, {}, {"n": 3, "step": 2}, {}]


def test_an_earlier_jobs_large_child_does_not_hide_a_later_ones(site):
    site.write(
        "brief.py",
        "import subprocess, sys\ndef run(mib): subprocess.run([sys.executable, '-c', f'b\"x\" * ({mib} << 20)'])",
    )
    peaks = [site.json("submit", "--on", "0", "brief:run", size)[0]["peak_bytes"] / MIB for size in ("120", "80")]
    assert peaks[0] > 120 > peaks[1] > 80


def test_each_attempt_has_its_own_usage_and_metrics(site):
    [task] = site.json("submit", "--retries", "1", "--fresh", "model:flaky")
    [earlier] = [event for event in site.json("inspect", task["id"])[0]["history"] if "peak_bytes" in event]
    assert earlier["peak_bytes"] > 100 * MIB > task["peak_bytes"] and task["metrics"] == {}


def test_report_does_nothing_outside_a_task():
    assert clusterctl.report(progress=0.5, loss=object()) is None


def test_tasks_and_jobs_can_be_narrowed_down(site):
    site("submit", "--name", "mixed", "--shell", "echo line {}; exit {}", ":::", "0", "3", "0", expect=1)
    site("submit", "--", "true")
    [failed] = site.json("tasks", "mixed", "--failed")
    assert (failed["args"]["positional"], failed["exit_code"], failed["last_line"]) == (["3"], 3, "line 3")
    assert [[job["name"] for job in site.json("jobs", *flags, "-n", "1")] for flags in (["--failed"], [])] == [
        ["mixed"],
        [None],
    ]
    assert (site.json("jobs", "--since", "2999-01-01"), len(site.json("jobs", "--since", "1h", "-n", "2"))) == ([], 2)
    assert "no such key" in site("tasks", "--sort", "colour", expect=2).stderr
    assert ["0 handles" in site("handles", "mixed", *flags).stdout for flags in ([], ["--all"])] == [True, False]
    assert len(site.json("handles", "mixed", "--all")) == 3


def test_a_secret_reaches_its_task_on_a_host_and_no_log_report_or_record(project_on):
    site = project_on("bare")
    program = """
        import os, sys, time, clusterctl
        TOKEN = os.environ["TOKEN"]
        def leak():
            print("it is", TOKEN[:5], end="", flush=True), time.sleep(0.05), print(TOKEN[5:])
            clusterctl.report(token=TOKEN, cut="x" * 85 + TOKEN, inside={"key": "is " + TOKEN + " y" * 9})
            raise ValueError(f"{TOKEN} has {len(TOKEN)}")
    """
    site.write("model.py", program)
    site.environment = {**site.environment, "TOKEN": "correct-horse-battery"}
    [task] = site.json("submit", "--secret", "TOKEN", "--junit", "report.xml", "model:leak", expect=1)
    assert task["error"]["message"] == "*** has 21"
    assert task["metrics"] == {"token": "***", "cut": "x" * 85 + "…", "inside": str({"key": "is ***" + " y" * 9})}
    logs = site("logs")
    assert logs.stdout.startswith("it is ***\n") and "*** stands for a --secret" in logs.stdout + logs.stderr
    assert "*** has 9" in site("retry", "last", "--secret", "TOKEN=other-one", expect=1).stderr
    files = [path for folder in (site.home, site.folder) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if b"horse" in path.read_bytes()]
    del site.environment["TOKEN"]
    assert "--secret TOKEN: you have no such variable" in site("retry", "last", expect=2).stderr


def test_on_done_runs_after_the_results_are_saved_and_its_failure_is_an_event(site):
    script = 'echo "$CLUSTERCTL_JOB $CLUSTERCTL_JOB_STATE $WHO $(wc -l < t.csv)" > part; mv part told; exit 3'
    words = "--env", "WHO=me", "--on-done", script, "-o", "t.csv", "math:sqrt", ":::", "4", "-1"
    job = site("submit", "--detach", *words).stdout.strip()
    wait_until((site.folder / "told").exists)
    assert (site.folder / "told").read_text() == f"{job} failed me 3\n"
    wait_until(lambda: f"--on-done of job {job} exited with status 3" in site("why", "head").stdout)


def test_an_on_done_that_outlasts_down_is_not_run_again(shell):
    shell.shorten("head.head._SAVING_SECONDS", 0.3)
    shell("up", "-n", "1")
    shell("submit", "--detach", "--on-done", "echo ran >> runs; sleep 600", "--", "true")
    wait_until((shell.folder / "runs").exists)
    shell("down"), shell("up", "-n", "1"), shell("submit", "--", "true")
    assert (shell.folder / "runs").read_text() == "ran\n"
    assert not list(shell.clusters()[0].endings.iterdir())


def test_pause_resume_and_set_from_the_command_line(site):
    assert site.json("pause", "local1") == [{"name": "local1", "paused": True}]
    try:
        job = site("submit", "--detach", "--on", "local1", "--", "true").stdout.strip()
        assert (site.nodes("state")["local1"], site.status()["state"]) == ("paused", "healthy")
        site("pause", job)
        text = site("status", "--prometheus").stdout
        assert 'clusterctl_node_state{cluster="default",node="local1",state="paused"} 1\n' in text
        assert f'clusterctl_job_tasks{{cluster="default",job_id="{job}",name="",state="waiting"}} 1\n' in text
    finally:
        site("resume", "local1")
    [changed] = site.json("set", job, "--priority", "-2", "-j", "3")
    assert [changed[key] for key in ("state", "paused", "priority", "max_parallel")] == ["waiting", True, -2, 3]
    assert f"`clusterctl resume {job}`" in site("why").stdout
    site("resume", job), site("wait", job)
    assert "has finished" in site("pause", job, expect=2).stderr
