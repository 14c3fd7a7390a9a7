"""Inputs that have no end, files of commands, and what else counts as success."""

import json
import signal
import subprocess

import pytest

from tests.servers import wait_until


def fed_by_hand(lab, *words):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*lab.command, "submit", *words], cwd=lab.folder, env=lab.environment, text=True, **pipes)


def say(process, line):
    print(line, file=process.stdin, flush=True)


def test_follow_answers_each_line_before_the_next_has_come_and_cancel_ends_it(lab):
    with fed_by_hand(lab, "--follow", "--each", "-", "--name", "endless", "--", "echo", "{#}", "{}") as submit:
        for number, word in enumerate(["one", "two words"], start=1):
            say(submit, word)
            assert submit.stdout.readline() == f"{number} {word}\n"
        assert "reads a stream" in lab("wait", "endless", expect=2).stderr
        assert "reads a stream" in lab("submit", "--after", "endless", "--", "true", expect=2).stderr
        lab("cancel", "endless")
        assert submit.wait() == 1
        assert "the rest of the input was not run" in submit.stderr.read()


def test_after_ctrl_c_a_stream_keeps_the_rows_that_were_shown(lab):
    with fed_by_hand(lab, "--follow", "--each", "-", "--json", "-o", "table.csv", "model.py:gated") as submit:
        lab.write("open", "")
        say(submit, "open")
        assert json.loads(submit.stdout.readline())["value"] == "open"
        say(submit, "shut")
        wait_until((lab.folder / "reached-shut").exists)
        submit.send_signal(signal.SIGINT)
        assert submit.wait() == 130
    assert [row.split(",")[1] for row in (lab.folder / "table.csv").read_text().split()] == ["result", "open"]
    assert lab.json("jobs")[-1]["state"] == "cancelled"


@pytest.mark.parametrize(
    ("format", "rows", "problems"),
    [
        ("csv", "lr,seed\r\n2,3\n4\nfast,1\n\n5,2", ["line 3: the row has 1 cell", "line 4, column lr"]),
        (
            "jsonl",
            '{"lr": 2, "seed": 3}\n{lr}\n{"lr": 1, "x": 1}\n{"seed": 2, "lr": 5}\n',
            ["line 2: not valid JSON", "line 3: its columns"],
        ),
    ],
)
def test_a_bad_row_fails_only_its_own_task(lab, format, rows, problems):
    words = "submit", "--follow", "--each", "-", "--each-format", format, "--json", "model.py:score"
    first, *bad, last = map(json.loads, lab(*words, stdin=rows.encode(), expect=1).stdout.splitlines())
    assert (first["value"], last["value"]) == ({"loss": 6}, {"loss": 10})
    assert all(problem in task["error"]["message"] for problem, task in zip(problems, bad, strict=True))
    assert lab.json("jobs")[-1]["state"] == "failed"


def test_a_line_without_end_is_not_kept(lab):
    done = lab("submit", "--follow", "--each", "-", "--", "echo", stdin=b"a\n%s\nb" % (b"x" * (5 << 20)), expect=1)
    assert done.stdout == "a\nb\n"
    assert "line 2: a cell is larger" in done.stderr


def test_fail_fast_stops_reading(lab):
    with fed_by_hand(lab, "--follow", "--commands", "-", "--fail-fast") as submit:
        say(submit, "exit 3")
        assert submit.wait() == 1


def test_pipe_keeps_every_byte_in_order_and_cuts_no_line(lab):
    data = b"".join(b"%d \xff\n" % n for n in range(40_000)) + b"long" * 100_000 + b"\nno end"
    script = "cat /dev/stdin; printf '|'"
    blocks = lab("submit", "--pipe", "--block", "100K", "-k", "--shell", script, stdin=data).stdout.split("|")
    assert "".join(blocks).encode(errors="surrogateescape") == data
    assert blocks[-2:] == ["no end", ""]
    assert len(blocks) == 6 and all(len(block) >= 100 << 10 and block[-1] == "\n" for block in blocks[:-2])


def test_a_block_is_printed_once_however_it_ends(lab):
    script = (
        "read line; echo {#} $CLUSTERCTL_ATTEMPT; [ {#} = 1 ] && [ $CLUSTERCTL_ATTEMPT = 2 ] || exit $(( {#} + 2 ))"
    )
    words = "submit", "--pipe", "--block", "1K", "--retries", "1", "--ok-status", "4", "--shell", script
    done = lab(*words, stdin=(b"x" * 1024 + b"\n") * 3, expect=1)
    assert done.stdout == "1 2\n2 1\n3 2\n"
    assert "(block=3) failed" in done.stderr and "2 done, 1 failed" in done.stderr


def test_a_secret_is_masked_in_a_blocks_output(lab):
    assert lab("submit", "--pipe", "--secret", "WORD=hidden", "--", "cat", stdin=b"a hidden b\n").stdout == "a *** b\n"


def test_an_endless_pipe_leaves_no_blocks_behind_it(lab):
    stored = lab.clusters()[0].values
    before = set(stored.glob("*"))
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as yes:
        command = [*lab.command, "submit", "--pipe", "--block", "100K", "--", "cat"]
        with subprocess.Popen(command, env=lab.environment, stdin=yes.stdout, stdout=subprocess.PIPE) as submit:
            assert submit.stdout.read(10 << 20) == b"y\n" * (5 << 20)
            wait_until(lambda: len(set(stored.glob("*")) - before) <= 16)
            submit.stdout.close()
            assert submit.wait() == 128 + signal.SIGPIPE
        yes.kill()


def test_each_line_of_commands_is_a_script_and_other_statuses_may_succeed(lab):
    lab.write("jobs.txt", "echo {} 'a  b' | tr a c\n\necho none; exit 5\n")
    assert lab("submit", "--commands", "jobs.txt", expect=1).stdout == "{} c  b\nnone\n"
    tasks = lab.json("submit", "--commands", "jobs.txt", "--ok-status", "1,5")
    assert [(task["state"], task["exit_code"]) for task in tasks] == [("done", 0), ("done", 5)]
    assert "did not write" in lab("submit", "--ok-status", "1", "--out", "absent", "--", "false", expect=1).stderr


@pytest.mark.parametrize(
    "words",
    [
        ("--each", "-", "--each-format", "csv", "--", "echo", "{name}"),
        ("--each", "-", "--follow", "model.py:score"),
        ("--pipe", "--", "cat"),
        ("--", "echo", ":::"),
    ],
)
def test_no_input_is_an_error_unless_it_is_allowed(lab, words):
    assert "nothing to run" in lab("submit", *words, expect=2).stderr
    table = lab.write("table.csv", "an earlier run's\nrow\n")
    assert lab("submit", "--allow-empty", "-o", "table.csv", *words).stdout == ""
    assert table.read_text().endswith("_task,_state,_error\n")


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--follow -- echo ::: a", "needs one --each"),
        ("--follow --each - --detach -- echo", "excludes --detach"),
        ("--follow --each - -- echo {nmae}", "no such column"),
        ("--follow --each - model.py:same y=1", "no parameter y"),
        ("--pipe model.py:same", "to a command"),
        ("--pipe -- xargs -I{} echo", "write {{}}"),
        ("--block 1M -- cat", "Add --pipe"),
        ("--commands - -- echo", "no other command"),
        ("--ok-status 256 -- true", "no exit status"),
        ("--ok-status 1 model.py:same 1", "only a command"),
    ],
)
def test_what_cannot_work_is_refused(lab, words, problem):
    assert problem in lab("submit", *words.split(), stdin=b"a\n", expect=2).stderr
