import os
import signal

from tests.cli.jobs.reading import detached, reached
from tests.servers import wait_until


def test_a_function_prints_its_value_on_stdout_and_its_log_on_stderr(lab):
    done = lab("submit", "model.py:score", "-0.5", "seed=3")
    assert (done.stdout, done.stderr) == ('{"loss": -1.5}\n', "scoring -0.5 3\n")
    assert lab("submit", "model:same", "007").stdout == "007\n"


def test_a_line_of_json_has_the_whole_story(lab):
    [line] = lab.json("submit", "--name", "[b]\x1b[2J", "model:same", "x=nan")
    job = line["id"].removesuffix(".1")
    assert min(map(line.pop, ["seconds", "cpu_seconds", "peak_bytes"])) >= 0
    assert line.pop("node") in ("local1", "local2")
    assert line == {
        "id": f"{job}.1",
        "state": "done",
        "args": {"positional": [], "named": {"x": "NaN"}},
        "value": "NaN",
        "handle": f"{job}.1:0",
        "error": None,
        "attempts": 1,
        "peak_gpu_bytes": None,
        "progress": None,
        "metrics": {},
    }
    assert "[b]\\x1b[2J" in lab("jobs").stdout.splitlines()[-1]


def test_an_exception_shows_the_users_frames_only(lab):
    lab.write("broken-1", "")
    failed = lab("submit", "model:score", "1", "1", expect=1)
    assert not failed.stdout
    assert 'raise ValueError(f"seed {seed} diverged")' in failed.stderr
    assert "clusterctl/" not in failed.stderr
    assert "seed 1 diverged" in lab("why", "last").stdout


def test_a_bad_target_or_argument_runs_nothing(lab):
    lab.write("typo.py", "def f(:\n")
    before = lab.json("jobs")
    for words, message in [
        (["model:scor"], "Did you mean score?"),
        (["typo.py:f"], "line 1"),
        (["model:score", "fast"], "lr needs a number"),
        (["model:same", "@99999.1"], "never existed"),
        (["--cpus", "3", "--", "true"], "needs 3 CPUs"),
        (["--name", "local1", "--", "true"], "a node has that name"),
    ]:
        assert message in lab("submit", *words, expect=2).stderr
    assert len(lab.json("jobs")) == len(before)


def test_a_command_keeps_its_streams_its_bytes_and_its_status(lab):
    script = 'printf "%s" "$1"; echo "$GREETING" >&2; exit 7'
    odd = os.fsdecode(b"a b\xff\n--json")
    done = lab("submit", "--env", "GREETING=hi", "--", "sh", "-c", script, "sh", odd, expect=7)
    assert (done.stdout, done.stderr) == (odd, "hi\n")
    assert "command not found" in lab("submit", "--", "no-such-program", expect=127).stderr


def test_a_timeout_is_124(lab):
    [line] = lab.json("submit", "--timeout", "0.1", "--", "sleep", "600", expect=124)
    assert line["error"]["kind"] == "timeout"


def test_stdout_is_the_last_attempts_only(lab):
    script = "echo attempt $CLUSTERCTL_ATTEMPT; test -e tried || { touch tried; exit 1; }"
    assert lab("submit", "--retries", "1", "--shell", script).stdout == "attempt 2\n"
    assert lab("logs", "last").stdout == "attempt 1\nattempt 2\n"
    assert "was retried after it failed" in lab("why", "last").stdout


def test_output_that_a_lost_attempt_streamed_is_continued_or_else_an_error(shell):
    shell("up", "-n", "1")
    for first_line, stdout, status in ("same", "same\nend\n", 0), ("$CLUSTERCTL_ATTEMPT", "1\n", 1):
        node = shell.json("status")[0]["nodes"][0]["pid"]
        with shell.start(
            "submit", "--shell", f"echo {first_line}; ((CLUSTERCTL_ATTEMPT > 1)) || sleep 600; echo end"
        ) as p:
            start = p.stdout.readline()
            os.kill(node, signal.SIGKILL)
            assert (start + p.stdout.read(), p.wait()) == (stdout, status)
            assert ("an attempt that was lost" in p.stderr.read()) == bool(status)


def test_a_detached_job_can_be_watched_inspected_and_waited_for(lab):
    job = detached(lab, "model:gated", "gate")
    with lab.start("logs", "-f", job) as logs:
        assert logs.stdout.readline() == "at the gate gate\n"
        assert "in gated" in lab("inspect", "--stack", job).stdout
        assert lab.json("wait", job, "--timeout", "0.05", expect=124)[-1]["error"]["kind"] == "timeout"
        assert lab.json("results", job, expect=1)[0]["state"] == "running"
        lab.write("gate", "")
        assert logs.wait() == 0
    assert lab("wait", job).stdout == "gate\n"


def test_the_stack_of_a_built_in_function_says_why_it_has_no_frames(lab):
    job = detached(lab, "time:sleep", "600")
    wait_until(lambda: "its function is built in" in lab("inspect", "--stack", job, expect=None).stdout)
    lab("cancel", job)


def test_a_removed_name_is_not_said_never_to_have_existed(lab):
    lab("submit", "--name", "brief", "math:sqrt", "4")
    lab("rm", "brief")
    assert "has no job named brief" in lab("why", "brief", expect=2).stderr


def test_why_says_what_a_task_waits_for_and_cancel_ends_it(lab):
    ahead = detached(lab, "model:gated", "never")
    behind = detached(lab, "model:same", "@last")
    assert f"needs the value of {ahead}.1:0" in lab("why", behind).stdout
    assert lab.json("cancel", f"{ahead}.1") == [{"id": f"{ahead}.1", "state": "cancelled"}]
    [line] = lab.json("wait", behind, expect=1)
    assert (line["error"]["derived"], line["error"]["task"]) == (True, f"{ahead}.1")


def test_a_closed_terminal_leaves_the_job_running_but_a_closed_pipe_does_not(lab):
    with lab.start("submit", "model:gated", "gate") as submit:
        reached(lab, "gate")
        submit.send_signal(signal.SIGHUP)
    lab.write("gate", "")
    assert lab("wait", "last").stdout == "gate\n"
    with lab.start("submit", "--shell", "while echo y; do sleep 0.01; done") as submit:
        submit.stdout.readline()
        submit.stdout.close()
        assert "Traceback" not in submit.stderr.read()
    assert lab.json("jobs")[-1]["state"] == "cancelled"


def test_a_script_that_changes_under_its_job_is_pointed_out(lab):
    script = lab.write("job.sh", "{ touch started; until test -e gate; do sleep 0.01; done; exit; }\n")
    with lab.start("submit", "--", "sh", "job.sh") as submit:
        wait_until((lab.folder / "started").exists)
        script.write_text("# edited\n")
        lab.write("gate", "")
        assert "job.sh changed while job" in submit.stderr.read()
