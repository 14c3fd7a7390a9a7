"""Artifacts, checkpoints, data sets and pipelines work on hosts that see nothing of the user's disk."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from clusterctl.base.limits import BLOCK_BYTES
from tests.folders import picture
from tests.servers import unavailable, wait_until


@pytest.fixture
def site(project_on):
    return project_on("bare")


def texts(folder):
    return {name: details[2].decode() for name, details in picture(folder).items() if details[0] == "file"}


def python(site, program):
    site.write("client.py", program)
    done = subprocess.run(
        [sys.executable, "client.py", *site.names],
        cwd=site.folder,
        env=site.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


# What goes out.


def test_a_task_that_takes_a_handle_finds_the_output_behind_it_and_the_code_as_submitted(site):
    site.write(".gitignore", "mid.txt")
    program = """
        import os, pathlib, time
        def one(gate):
            while not os.path.exists(gate): time.sleep(0.02)
            pathlib.Path("mid.txt").write_text("new")
        def two(_): return pathlib.Path("mid.txt").read_text() + " " + pathlib.Path("steps.py").read_text()[-4:]
        # v1"""
    steps = site.write("steps.py", program)
    first = site("submit", "--detach", "--on", "host1", "--out", "mid.txt", "steps:one", str(site.gate)).stdout.strip()
    second = site("submit", "--detach", "--on", "host2", "steps:two", f"@{first}").stdout.strip()
    steps.write_text("# v2")
    site.gate.touch()
    assert site("wait", second).stdout == "new # v1\n"


def test_the_tasks_of_a_host_that_cannot_stage_them_run_elsewhere_and_status_says_why(site):
    site.write("input", os.urandom(16).hex())
    cache = site.hosts.home("host1") / ".cache/clusterctl/files"
    cache.mkdir(exist_ok=True)
    cache.rename(aside := cache.with_name("aside"))
    cache.touch()
    try:
        tasks = site.json("submit", "--at-most-once", "--", "cat", "input", "{}", ":::", *["/dev/null"] * 6)
        assert {(task["node"], task["attempts"]) for task in tasks} == {("host2", 1)}
        assert "cannot copy the project" in site.nodes("reason")["host1"]
        assert "cannot copy the project" in site("submit", "--on", "host1", "--", "true", expect=1).stderr
    finally:
        cache.unlink()
        aside.rename(cache)
        site("up")


# What comes back.


def test_a_staged_folder_beside_a_shared_project_keeps_its_other_files(project_on):
    site = project_on("shared")
    site.write("../results/old", "precious")
    site("submit", "--out", "../results", "--shell", "mkdir {out}; printf new > {out}/new")
    assert texts(site.folder.parent / "results") == {"old": "precious", "new": "new"}


@pytest.mark.parametrize(
    "writing", ["echo half > out/slow; {wait}; echo whole > out/slow", "exec > out/slow; echo half; {wait}; exit 1"]
)
def test_a_file_that_a_neighbour_has_open_stays_and_one_that_it_writes_again_is_replaced(site, writing):
    slow = writing.format(wait=f"until [ -e {site.gate} ]; do sleep 0.02; done")
    site.write("slow.sh", slow)
    site.write(
        "quick.sh", "until [ -s out/slow ]; do sleep 0.02; done; echo half >> out/quick; cat out/slow > /dev/null"
    )
    site.write("late.sh", "until [ -e out/begun ]; do sleep 0.02; done; . ./slow.sh")
    site.write("early.sh", "touch out/begun; . ./quick.sh")
    job = site(
        "submit", "--detach", "--on", "host1", "--out", "out/*", "--", "sh", ":::", "early.sh", "late.sh"
    ).stdout.strip()
    wait_until(lambda: site.json("results", job, expect=1)[0]["state"] == "done")
    assert (site.folder / "out/slow").exists() == ("exec" not in slow)
    site.gate.touch()
    site("wait", job, expect=int("exit" in slow))
    assert texts(site.folder / "out") == {"begun": "", "quick": "half\n"} | (
        {} if "exit" in slow else {"slow": "whole\n"}
    )


def test_a_file_that_the_user_edits_while_the_task_runs_is_not_overwritten(site):
    for name in "edited", "log", "touched":
        site.write(name, "old\n")
    script = (
        f"touch {site.gate}.up; until [ -e {site.gate} ]; do sleep 0.02; done; echo new | tee edited touched >> log"
    )
    outputs = "--out", "edited", "--out", "log", "--out", "touched"
    job = site("submit", "--detach", "--on", "host1", *outputs, "--shell", script).stdout.strip()
    wait_until(site.gate.with_suffix(".up").exists)
    site.write("edited", "own\n")
    site.write("log", "old\nown\n")
    (site.folder / "touched").chmod(0o600)
    site.gate.touch()
    assert (beside := f"edited.job{job}.host1") in site("wait", job, expect=1).stderr
    assert texts(site.folder) == {"edited": "own\n", beside: "new\n", "log": "old\nown\nnew\n", "touched": "new\n"}


def test_holes_stay_holes_on_the_way_out_and_back(site):
    os.truncate(site.write("sparse", "start"), 20 * BLOCK_BYTES)
    script = "test $(du -k sparse | cut -f1) -lt 1024 && cp --sparse=always sparse copy && echo end >> copy"
    site("submit", "--out", "copy", "--shell", script)
    assert (copy := site.folder / "copy").stat().st_blocks < 2048
    assert copy.read_bytes() == (site.folder / "sparse").read_bytes() + b"end\n"


def test_a_cached_file_that_a_power_cut_has_emptied_on_a_host_is_fetched_again(site):
    site.write("m.py", f"def f(): return open('answer').read()  # {os.urandom(4).hex()}")
    site.write("answer", answer := os.urandom(8).hex())
    assert site("submit", "--on", "host1", "m:f").stdout == f"{answer}\n"
    packs = list((site.hosts.home("host1") / ".cache/clusterctl/files").glob("*.pack"))
    for pack in (damaged := [pack for pack in packs if answer.encode() in pack.read_bytes()]):
        os.truncate(pack, 0)
    site.write("answer", "other")
    site("submit", "--on", "host1", "--", "true")
    site.write("answer", answer)
    assert damaged and site("submit", "--on", "host1", "m:f").stdout == f"{answer}\n"


def test_artifacts_come_back_however_the_attempt_ends(site):
    site.write("plots/stale.png", "from before")
    script = """
        case {} in none) exit;; esac; printf {} > plots/{}.png; printf half > {out}
        case {} in fail) exit 1;; crash) kill -9 $PPID;; slow) sleep 60;; esac
    """
    words = "--artifact", "plots/{}*.png", "--out", "{}.out", "--timeout", "1s", "--at-most-once", "--shell", script
    tasks = site.json("submit", *words, ":::", "ok", "fail", "crash", "slow", "none", expect=1)
    assert [task["error"] and task["error"]["kind"] for task in tasks] == [
        None,
        "exited",
        "crashed",
        "timeout",
        "invalid",
    ]
    plots = {f"plots/{name}.png": name for name in ("ok", "fail", "crash", "slow")}
    assert texts(site.folder) == {**plots, "plots/stale.png": "from before", "ok.out": "half"}


@pytest.mark.parametrize("place", ["local", "bare"])
def test_a_detached_job_merges_the_reports_of_its_shards_and_marks_what_was_flaky(project_on, place):
    site = project_on(place)
    site.write("reports/stale.xml", '<testsuite><testcase name="stale"/></testsuite>')
    shard = """
        case $1$CLUSTERCTL_ATTEMPT in crash*) exit 3;; bad*|flaky1) fault='<failure message="no">trace</failure>';; esac
        cases="<testcase name='one'>$fault</testcase><testcase name='two'/>"
        echo "<testsuite name='$1'>$cases</testsuite>" > reports/$1.xml
        [ -z "$fault" ]
    """
    site.write("shard.sh", shard)
    words = "--retries", "1", "--junit", "all.xml", "--junit-from", "reports/*.xml", "-o", "table.csv"
    site("submit", "--detach", *words, "--", "sh", "shard.sh", ":::", "good", "bad", "flaky", "crash")
    wait_until((site.folder / "table.csv").exists)
    suite = ElementTree.parse(site.folder / "all.xml").find("testsuite")
    cases = sorted((case.get("classname"), case.get("name"), [child.tag for child in case]) for case in suite)
    own = [case for case in cases if case[0] == "sh shard.sh"]
    assert [case for case in cases if case not in own] == [
        ("bad", "one", ["failure"]),
        ("bad", "two", []),
        ("flaky", "one", ["flakyFailure"]),
        ("flaky", "two", []),
        ("good", "one", []),
        ("good", "two", []),
    ]
    assert ("sh shard.sh", "crash", ["failure"]) in own


# Checkpoints.

TRAINING = """
    epoch=$(cat ckpt/last 2> /dev/null || echo 0); echo "from $epoch"
    while [ $epoch -lt 5 ]; do
        rm -f ckpt/weights-$epoch; epoch=$((epoch + 1)); mkdir -p ckpt
        echo $epoch | tee ckpt/weights-$epoch > ckpt/last
        if [ $epoch = 3 ]; then eval "$1"; fi
    done
"""


def test_a_task_whose_node_is_lost_goes_on_from_its_checkpoint(ssh):
    if not ssh.hosts.hidden:
        unavailable("hiding a folder from the hosts needs a mount namespace, which needs root")
    ssh(*ssh.up())
    ssh.write("train.sh", TRAINING)
    ssh.write(".gitignore", "ckpt")
    ssh("submit", "--detach", "--checkpoint", "ckpt", "--checkpoint-every", "0.2s", "--", "sh", "train.sh", "sleep 100")
    wait_until((ssh.folder / "ckpt/weights-3").exists)
    [host] = {task["node"] for task in ssh.json("results", "1", expect=1)}
    # Switching the host off would also end the nodes of other tests' clusters.
    ssh("down", "--force", host)
    assert ssh("wait", "1").stdout == "from 3\n"
    assert texts(ssh.folder / "ckpt") == {"last": "5\n", "weights-5": "5\n"}


def test_retry_goes_on_from_the_checkpoint_of_a_failed_attempt(site):
    site.write("train.sh", TRAINING)
    site.write(".gitignore", "ckpt")
    site("submit", "--on", "host1", "--checkpoint", "ckpt", "--", "sh", "train.sh", "exit 1", expect=1)
    assert site("retry", "last", "--on", "host2").stdout == "from 3\n"


def test_an_absolute_link_in_a_checkpoint_leads_home_and_its_files_are_no_inputs(site):
    site.write("ck/step", "0")
    done = site("submit", "--checkpoint", "ck", "--shell", "cat ck/step; echo 1 > ck/step; ln -s $PWD/ck/step ck/last")
    assert os.readlink(site.folder / "ck/last") == str(site.folder / "ck/step")
    assert "changed while" not in done.stderr


def test_a_checkpoint_that_is_being_written_never_comes_home(site):
    script = f"""
        if [ $CLUSTERCTL_ATTEMPT = 2 ]; then exec cat ckpt; fi
        echo whole > ckpt; until [ -e {site.gate} ]; do sleep 0.02; done
        exec > ckpt; echo half; sleep 0.5; sleep 5 >&- & kill -9 $$
    """
    words = "--detach", "--on", "host1", "--retries", "1", "--checkpoint", "ckpt", "--checkpoint-every", "0.1s"
    job = site("submit", *words, "--", "sh", "-c", script).stdout.strip()
    wait_until((site.folder / "ckpt").exists)
    site.gate.touch()
    assert site("wait", job).stdout == (site.folder / "ckpt").read_text() == "whole\n"


def test_a_checkpoint_comes_home_though_a_function_keeps_a_log_open_in_it_and_goes_when_it_is_removed(site):
    program = """
        import logging, os, pathlib, shutil, time
        def step(gate):
            os.makedirs("run", exist_ok=True)
            logging.basicConfig(filename="run/log", force=True)
            logging.error("step")
            steps = pathlib.Path("run/steps")
            steps.write_text(steps.read_text() + "x" if steps.exists() else "x")
            while not os.path.exists(gate): time.sleep(0.02)
        def finish(): shutil.rmtree("run")
    """
    site.write("m.py", program)
    site("submit", "--detach", "--checkpoint", "run", "--checkpoint-every", "0.1s", "m:step", str(site.gate))
    wait_until((site.folder / "run/steps").exists)
    site.gate.touch()
    site("wait", "last")
    site("submit", "--checkpoint", "run", "m:step", str(site.gate))
    assert texts(site.folder / "run") == {"steps": "xx", "log": "ERROR:root:step\n" * 2}
    site("submit", "--checkpoint", "run", "m:finish")
    assert not (site.folder / "run").exists()


# Data sets.

SUMS = 'cd {set}; find -L . -type f | sort | xargs -d "\\n" cksum'


@pytest.fixture
def data(site):
    (folder := site.folder.parent / "it's $my data").mkdir()
    (folder / "big").write_bytes(os.urandom(2 * BLOCK_BYTES) + bytes(2 * BLOCK_BYTES + 5))
    for number in range(30):
        site.write(f"../it's $my data/small/{number}", os.urandom(number).hex())
    (folder / "inside").symlink_to(folder / "small/3")
    (folder / "outside").symlink_to(site.write("../far", "far"))
    return folder


def sums(folder):
    return subprocess.check_output(["sh", "-c", SUMS.format(set='"$0"'), folder], text=True)


def test_a_data_set_is_stored_once_on_each_host_and_follows_its_changes(site, data):
    def on_all(script):
        return [
            task["stdout"] for task in site.json("submit", "--all-nodes", "--data", f"set={data}", "--shell", script)
        ]

    assert on_all(SUMS) == [sums(data)] * 2
    inodes = on_all("stat -c '%i %a' {set}/big {set}/small/9")
    assert all(line.endswith(" 444") for lines in inodes for line in lines.splitlines())
    on_all("chmod u+w {set} {set}/small/7; echo spoilt > {set}/small/7; touch {set}/extra")
    assert on_all(SUMS) == [sums(data)] * 2
    (data / "small/1").unlink()
    (data / "small/2").write_text("changed")
    assert on_all(SUMS) == [sums(data)] * 2
    assert on_all("stat -c '%i %a' {set}/big {set}/small/9") == inodes
    with open(data / "big", "r+b") as file:
        file.write(b"edit")
    assert on_all(SUMS) == [sums(data)] * 2


@pytest.mark.parametrize("place", ["local", "shared"])
def test_a_node_that_sees_a_data_set_uses_it_in_place(project_on, place):
    site = project_on(place)
    path = site.write("../table.csv", "1")
    site.write("f.py", "def f(x, a, b: str): return [x, str(a), type(a).__name__, type(b).__name__]")
    [task] = site.json("submit", "--data", "a=../table.csv", "--data", "b=../table.csv", "f:f", "7")
    assert task["value"] == [7, os.path.normpath(path), "PosixPath", "str"]
    assert site("submit", "--data", "a=../table.csv", "--", "cat", "{a}", ":::", "/dev/null").stdout == "1"


# Pipelines.


def test_a_failed_stage_cancels_those_after_it_until_all_are_retried(site):
    site.write("stage.sh", f"until [ -e {site.gate} ]; do sleep 0.02; done; exit 1")
    first = site("submit", "--detach", "--out", "a", "--", "sh", "stage.sh").stdout.strip()
    second = site("submit", "--detach", "--after", first, "--out", "b", "--", "cp", "a", "b").stdout.strip()
    third = site("submit", "--detach", "--after", second, "--", "cat", "b").stdout.strip()
    assert f"it comes after job {second}" in site("why", third).stdout
    site.gate.touch()
    [task] = site.json("wait", third, expect=1)
    assert (task["state"], task["error"]["derived"], task["error"]["task"]) == ("cancelled", True, f"{first}.1")
    site.write("stage.sh", "echo mended > a")
    site("retry", "--detach", first)
    site("retry", "--detach", second)
    assert site("retry", third).stdout == "mended\n"


def test_a_later_job_waits_for_the_table_of_a_detached_one_and_runs_its_code_as_submitted(site):
    site("submit", "--detach", "-o", "t.csv", "--shell", f"until [ -e {site.gate} ]; do sleep 0.02; done; echo new")
    script = site.write("show.py", "print(open('t.csv').read())")
    site("submit", "--detach", "--after", "last", "--", "python3", "show.py")
    script.write_text("raise SystemExit(1)")
    site.gate.touch()
    assert ",new," in site("wait", "last").stdout


def test_odd_errors_and_deep_or_vanishing_files_harm_no_daemon_and_no_neighbour(site):
    site.write("m.py", "def f(n): raise ValueError(['cut \\ud83d a?b', '[' + 'a/' * 1200 + ']'][n])")
    assert [task["error"]["type"] for task in site.json("submit", "m:f", ":::", "0", "1", expect=1)] == [
        "ValueError"
    ] * 2
    site("submit", "--on", "host1", "--shell", "mkdir -p $(printf 'a/%.0s' $(seq 1100))")
    assert (site.folder / ("a/" * 1100)).is_dir()
    site("submit", "--on", "host1", "--shell", "rm -r a")
    assert not (site.folder / "a").exists()
    churn = f"""
        if [ {{}} = 0 ]; then until [ -e {site.gate} ]; do echo > logs/tmp$RANDOM; rm logs/tmp*; done; fi
        if [ {{}} = 9 ]; then touch {site.gate}; fi
    """
    site("submit", "--on", "host1", "--artifact", "logs/*", "--shell", churn, "--grid", "n=0..9")
    assert set(site.nodes("restarts").values()) == {0}


# From Python.


def test_python_calls_have_variables_files_and_data(site, data):
    site.write(".gitignore", "runs/\nlogs/\n*.local\nckpt")
    site.write("a.local", "sent")
    site.write("b.local", "named")
    program = f"""
        import os, sys, time
        from pathlib import Path
        import clusterctl

        def fit(seed, data):
            Path(f"runs/{{seed}}").write_text(os.environ["MODE"] + " " + Path("a.local").read_text())
            return type(data["set"]).__name__, (data["set"] / "outside").read_text()

        def count(attempts):
            attempts.write_text(attempts.read_text() + "x" if attempts.exists() else "x")
            Path("logs/why").write_text("because")
            raise ValueError

        with clusterctl.connect() as cluster:
            one, two = (cluster.options(on=node) for node in sys.argv[1:])
            view = one.options(out="runs/{{seed}}", env={{"MODE": 1}}, send="a.local")
            first = view.submit(fit, 7, {{"set": clusterctl.Data({str(data)!r})}})
            second = one.submit(len, first)
            print(two.submit(lambda _: Path("runs/7").read_text(), second).result(), *first.result())
            print(two.submit(lambda name: open(name).read(), "b.local").result())
            print(type(view.submit(lambda seed: None, 8).exception()).__name__)
            cluster.options(retries=2, checkpoint="{{}}", artifact="logs/*").submit(count, Path("ckpt")).exception()
            print(Path("ckpt").read_text(), Path("logs/why").read_text())
            busy = cluster.submit(time.sleep, 60)
            for text in "12":
                for name in {str(data / "small/0")!r}, "a.local", "b.local":
                    Path(name).write_text(text)
                read = lambda data, name: (data / "small/0").read_text() + open("a.local").read() + open(name).read()
                print(two.options(send="a.local").submit(read, clusterctl.Data({str(data)!r}), "b.local").result())
            cluster.cancel(busy)
            sizes = cluster.per_worker(lambda folder: len(os.listdir(folder)), clusterctl.Data({str(data)!r}))
            print(*cluster.gather(sizes))
    """
    assert python(site, program) == [
        "1 sent PosixPath far",
        "named",
        "OutputMismatch",
        "xxx because",
        "111",
        "222",
        "4 4 4 4",
    ]
