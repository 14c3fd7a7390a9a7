"""A runner is a well-behaved process, and its job's code stays as it was submitted."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import clusterctl
from clusterctl.base.processes import Process
from tests.gates import Gate
from tests.servers import wait_until

LOOK = """
    import decimal, glob, functools, logging, os, random, sys
    random.seed(0)
    SEEN = []
    def remember(seen=[]): return seen
    @functools.cache
    def tables(): return glob.glob("*.csv")
    def change(code: str):
        exec(code)
    def look():
        logging.getLogger("model").info("hidden")
        print("printed")
        settings = os.environ["PRECISION"], os.getcwd(), os.umask(0o22), decimal.getcontext().prec
        return [*settings, SEEN, remember(), random.random(), tables() == glob.glob("*.csv")]
"""


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['PRECISION'] = 'half'",
        "sys.stdout = open(os.devnull, 'w')",
        "logging.basicConfig(level='INFO')",
        "os.chdir('/'); os.umask(0)",
        "random.random = float",
        "tables(); open('new.csv', 'w').close()",
    ],
)
def test_a_job_finds_nothing_that_the_last_one_changed(lab, change):
    lab.write("model.py", LOOK)
    submit = ["submit", "--on", "0", "--env", "PRECISION=double"]
    first = lab(*submit, "model.py:look")
    lab(*submit, "model.py:change", change)
    second = lab(*submit, "model.py:look")
    assert (second.stdout, second.stderr) == (first.stdout, "printed\n")


def test_what_one_modules_import_changes_does_not_reach_another_modules_job(lab):
    lab.write("one.py", "import os\nos.environ['MODE'] = 'one'\ndef run(): pass")
    lab.write("other.py", "import os\ndef run(): return os.getenv('MODE', 'unset')")
    lab("submit", "--on", "0", "one:run")
    assert lab("submit", "--on", "0", "other:run").stdout == "unset\n"


def test_a_submission_that_is_refused_leaves_its_import_to_no_later_one(lab):
    lab.write("model.py", "TEXT = open('setting').read()\ndef run(n: int): return TEXT")
    lab.write("setting", "old")
    lab("submit", "--on", "local1", "model:run", "one", expect=2)
    lab.write("setting", "new")
    assert lab("submit", "--on", "local1", "model:run", "1").stdout == "new\n"


def test_an_iterator_starts_again_for_each_job(lab):
    lab.write("model.py", "ids = (n for n in range(9))\ndef run(): return next(ids)")
    assert [lab("submit", "--on", "0", "model:run").stdout for _ in range(2)] == ["0\n"] * 2


def test_a_module_with_awkward_globals_is_imported_once_and_its_data_is_not_copied(lab):
    program = """
        import numpy, resource
        class Lazy:
            __class__ = property(lambda self: 1 / 0)
        SETTINGS, TABLE = Lazy(), {"same": lambda x: x}
        DATA = numpy.memmap("data", mode="w+", shape=1 << 30)
        with open("imports", "a") as file: file.write("x")
        def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    """
    lab.write("model.py", program)
    assert int(lab("submit", "--on", "local1", "model:peak").stdout) < 500_000
    assert (lab.folder / "imports").read_text() == "x"


def test_clients_that_take_turns_keep_their_runners(lab):
    clients = [clusterctl.connect().options(on=0) for _ in range(5)]
    pids = [client.submit(os.getpid).result() for client in clients]
    round = lab.json("status")[0]["ring"]["round"]
    wait_until(lambda: lab.json("status")[0]["ring"]["round"] > round + 2)  # The node has tidied up since.
    assert [client.submit(os.getpid).result() for client in clients] == pids
    for client in clients:
        client.shutdown()


def test_ctrl_c_while_a_runner_is_slow_to_exit_leaves_nothing(shell):
    program = """
        import os, signal, threading, clusterctl
        def linger(caller):
            threading.main_thread().join()
            os.kill(caller, signal.SIGINT)
            threading.Event().wait()
        with clusterctl.local(1) as cluster:
            cluster.submit(lambda pid: threading.Thread(target=linger, args=[pid]).start(), os.getpid())
    """
    done = subprocess.run([sys.executable, shell.write("main.py", program)], capture_output=True, text=True)
    assert (done.stderr.splitlines()[-1], shell.clusters()) == ("KeyboardInterrupt", [])


def test_two_open_clients_do_not_share_a_runner(lab):
    with clusterctl.connect().options(on=0) as one, clusterctl.connect().options(on=0) as other:
        one.submit(lambda: os.environ.update(MODE="one")).result()
        assert [client.submit(os.getenv, "MODE").result() for client in (other, one)] == [None, "one"]


@pytest.mark.parametrize("command", [["submit", "--on", "0"], ["submit", "--on", "0", "--fresh"], ["run", "-n", "1"]])
def test_what_tasks_leave_for_exit_is_done_before_the_command_returns(lab, command):
    program = """
        import atexit, gzip, os, threading
        log, packed = open("log", "a"), gzip.open("log.gz", "at")
        def run(n: int):
            print(n, file=log), print(n, file=packed)
            atexit.register(os.mkdir, f"exit{n}")
            threading.Timer(0.2, os.mkdir, [f"thread{n}"]).start()
    """
    lab.write("model.py", program)
    lab(*command, "model.py:run", ":::", "1", "2")
    written = subprocess.run("cat log; zcat log.gz", shell=True, capture_output=True, text=True).stdout
    assert sorted(written.split()) == ["1", "1", "2", "2"]
    assert {"exit1", "exit2", "thread1", "thread2"} <= set(os.listdir())


def test_a_runner_that_will_not_exit_is_killed_and_that_is_said(shell):
    shell.shorten("base.limits.EXIT_SECONDS", 1.0)
    shell.write("model.py", "import os, threading\ndef run(): threading.Timer(600, id).start(); return os.getpid()")
    shell("up", "-n", "1")
    done = shell("submit", "model.py:run")
    assert "was killed 1 s after the job's last task" in done.stderr
    assert not os.path.exists(f"/proc/{done.stdout.strip()}")


def test_a_task_is_charged_only_for_its_own_memory(lab):
    lab.write("leaky.py", "import time\nkept = []\ndef run(mb: int): kept.append(b'x' * (mb << 20)); time.sleep(0.3)")
    tasks = lab.json("submit", "--on", "0", "--memory", "200M", "leaky:run", ":::", "80", "130", "130", "250", expect=1)
    assert [(task["state"], task["attempts"]) for task in tasks] == [("done", 1)] * 3 + [("failed", 1)]


def test_files_named_like_standard_modules_are_the_projects_own_and_break_nothing(lab):
    for name in ("inspect", "signal", "json", "select", "token", "asyncio"):
        lab.write(f"{name}.py", f"NAME = 'our {name}'")
    lab.write("model.py", "import numpy, signal\nasync def run(n: int): return {signal.NAME: numpy.arange(n).sum()}")
    lab.environment["PYTHONSAFEPATH"] = "1"
    assert json.loads(lab("submit", "model.py:run", "3").stdout) == {"our signal": 3}


# Frozen code.


def run_edited(lab, model, **others):
    """Submit `model.run`, which calls `wait`, and multiply by 2,000 instead of 10 in every file while it does."""
    waiting = "import os, time\ndef wait():\n os.mkdir('waits')\n while not os.path.exists('go'): time.sleep(0.01)\n"
    files = [lab.write(f"{name}.py", text) for name, text in {"gate": waiting, "model": model, **others}.items()]
    job = lab("submit", "--detach", "model.py:run").stdout.strip()
    wait_until((lab.folder / "waits").exists)
    for file in files:
        file.write_text(file.read_text().replace("* 10", "* 2000"))
    lab.write("go", "")
    return lab.json("wait", job)[0]["value"]


def test_every_kind_of_child_process_runs_the_submitted_code(lab):
    model = """
        import gate, multiprocessing, subprocess, sys
        def score(x): return x * 10
        def run():
            gate.wait()
            scores = []
            for method in ("spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool: scores.append(pool.apply(score, [1]))
            for words in (["tool.py"], ["-m", "tool"], ["-c", "import tool"]):
                scores.append(int(subprocess.check_output([sys.executable, *words])) // 10)
            return scores
    """
    assert run_edited(lab, model, tool="import model\nprint(model.score(1) * 10)") == [10] * 5


KERNELS = {
    "numba": "import numba\n@numba.njit(cache=True)\ndef scale(x): return x * 10\n",
    "joblib": "import joblib\n@joblib.Memory('cache', verbose=0).cache\ndef scale(x): return x * 10\n",
}


@pytest.mark.parametrize("library", KERNELS)
@pytest.mark.parametrize("steps", ["gate.wait(); import kernel", "import kernel; gate.wait()"])
def test_old_code_does_not_poison_a_cache_that_is_keyed_on_the_source(lab, library, steps):
    assert run_edited(lab, f"import gate\ndef run(): {steps}; return kernel.scale(1)", kernel=KERNELS[library]) == 10
    plain = [sys.executable, "-B", "-c", "import kernel; print(kernel.scale(1))"]
    assert subprocess.check_output(plain, text=True) == "2000\n"


def test_code_that_a_task_generates_is_read_back_as_it_wrote_it(lab):
    for name in ("made.py", "sibling.py", "shell.py"):
        lab.write(name, "print('old')")
    program = """
        import pathlib, subprocess, sys
        def run():
            pathlib.Path("made.py").write_text("print('new')")
            subprocess.run([sys.executable, "-c", "open('sibling.py', 'w').write('print(2)')"])
            subprocess.run("echo 'print(3)' > shell.py", shell=True)
            return [subprocess.check_output([sys.executable, name], text=True) for name in NAMES]
        NAMES = "made.py", "sibling.py", "shell.py"
    """
    lab.write("model.py", program)
    done = lab("submit", "model.py:run")
    assert json.loads(done.stdout) == ["new\n", "2\n", "old\n"]
    assert "shell.py has changed, but the job runs it as it was submitted" in done.stderr


# Stopping a call beside values that live in its runner.


@pytest.fixture
def lists(lab):
    """A client, and a per-worker list that has been changed on worker 0."""
    with clusterctl.connect() as client:
        cluster = client.options(clean_env=True)  # pytest changes a variable before the test, which means new runners.
        lists = cluster.per_worker(list)
        cluster.submit(list.append, lists[0], "changed").result()
        yield cluster, lists


def fail_fast(cluster, gate, function, *args):
    """Schedule the function on worker 0, and fail once it has come to the gate. Give the notes of the error."""
    cluster.options(on=0).schedule(function, args)
    gate.wait_for()
    cluster.options(on=1).schedule(int, ["one"])
    with pytest.raises(ValueError, match="one") as raised:
        cluster.join()
    return " ".join(getattr(raised.value, "__notes__", ()))


def test_fail_fast_spares_the_values_that_the_call_never_took_but_not_its_processes(lists, tmp_path):
    (cluster, lists), gate = lists, Gate(tmp_path / "gate")

    def start_and_wait():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        gate()

    assert fail_fast(cluster, gate, start_and_wait) == ""
    assert Process.find(int((tmp_path / "pid").read_text())) is None
    with pytest.raises(clusterctl.TaskTimeout):
        cluster.options(on=0, timeout=0.1).submit(time.sleep, 600).result()
    assert cluster.submit(list, lists[0]).result() == ["changed"]


@pytest.mark.parametrize("why", ["interrupted", "killed"])
def test_it_is_said_when_per_worker_values_are_rebuilt(lists, tmp_path, why):
    (cluster, lists), gate = lists, Gate(tmp_path / "gate")

    def deaf():
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        gate()

    notes = fail_fast(cluster, gate, deaf) if why == "killed" else fail_fast(cluster, gate, gate, lists)
    assert "on worker 0 are rebuilt" in notes
    assert why in notes
    assert cluster.submit(list, lists[0]).result() == []
