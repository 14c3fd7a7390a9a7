"""Items, tables and stdin as the whole command takes them."""

import subprocess

import pytest

from tests.shell import CLUSTERCTL


def test_gnu_parallels_sources_also_come_back_on_a_retry(lab):
    lab.write("list", "1\n2\n")
    words = ["--", "echo", ":::", "a", "b", "::::+", "list", "::::", "-"]
    assert lab("submit", "-j2", *words, stdin=b"x\n").stdout == "a 1 x\nb 2 x\n"
    lab.write("list", "3\n4\n")
    job = lab("submit", "--detach", *words, stdin=b"x\n").stdout.strip()
    lab("wait", job)
    assert lab("retry", job, "--all").stdout == "a 3 x\nb 4 x\n"


@pytest.mark.parametrize("words", [["--colsep", ","], ["-N2"], ["-j", "50%"], ["-j+1"], ["--halt=now,fail=1"]])
def test_its_options_that_we_lack_are_refused_by_name(lab, words):
    said = lab("submit", *words, "--", "echo", ":::", "a", expect=2).stderr
    assert words[0][:2] in said
    assert "GNU parallel" in said


def test_running_tasks_have_different_slots_within_the_limit(lab):
    script = "mkdir slot{%} && touch seen-{} && until [ -e seen-2 ]; do sleep 0.01; done && rmdir slot{%} && echo {%}"
    assert set(lab("submit", "-j", "2", "--shell", script, ":::", *"123456").stdout.split()) == {"1", "2"}


def test_a_table_without_a_header_feeds_a_function_by_position(lab):
    lab.write("p.csv", "2,3\n4,5\n")
    tasks = lab.json("submit", "--each", "p.csv", "--no-header", "model:score")
    assert [task["value"]["loss"] for task in tasks] == [6, 20]


def test_rs_missing_value_is_none_only_for_an_optional_number(lab):
    lab.write("na.py", "def f(x: float | None, name: str | None): return [x, name]")
    lab.write("p.csv", '"x","name"\nNA,"NA"\n1.5,"b"\n')
    assert [task["value"] for task in lab.json("submit", "--each", "p.csv", "na:f")] == [[None, "NA"], [1.5, "b"]]


def test_a_batch_must_write_the_output_of_each_of_its_items(lab):
    script = 'for x in {}; do [ "$x" = c ] || touch "$x.done"; done'
    tasks = lab.json("submit", "--batch", "2", "--out", "{}.done", "--shell", script, ":::", *"abcd", expect=1)
    assert [(task["state"], task["args"]["positional"]) for task in tasks] == [
        ("done", [["a", "b"]]),
        ("failed", [["c", "d"]]),
    ]


def test_stdin_reaches_a_lone_command_on_every_attempt_or_is_said_to_go_unread(lab):
    data = bytes(range(256)) * 10_000
    script = "wc -c; [ -e again ] || { touch again; false; }"
    assert lab("submit", "--stdin", "--retries", "1", "--shell", script, stdin=data).stdout.split() == ["2560000"]
    unread = lab("submit", "--", "wc", "-c", stdin=b"lost")
    assert (unread.stdout.split(), "--stdin" in unread.stderr) == (["0"], True)
    assert not lab("submit", "--", "true").stderr
    assert "one command" in lab("submit", "--stdin", "--", "cat", ":::", "a", expect=2).stderr


@pytest.mark.parametrize(
    ("source", "options", "limit"),
    [
        ("yes", "", "10,000,000"),
        ("yes a,b | gzip -1", "--each-format csv", "10,000,000"),
        ("cat /dev/zero", "", "1 MiB"),
        ("yes $(printf %02000d 0)", "", "1 GiB"),
    ],
)
def test_endless_input_is_refused_at_a_limit_in_little_memory(shell, source, options, limit):
    script = f'{source} | (ulimit -v 600000; "$@" run --each - {options} -- echo)'
    done = subprocess.run(["bash", "-c", script, "-", *CLUSTERCTL], capture_output=True, text=True)
    assert (done.returncode, limit in done.stderr) == (2, True), done.stderr


def test_equal_pure_tasks_end_as_the_one_that_runs(lab):
    lab.write("items", "-1\n4\n" * 1500)
    job = lab("submit", "--detach", "--pure", "math:sqrt", "--each", "items").stdout.strip()
    lab("wait", job, expect=1)
    [counts] = [each["tasks"] for each in lab.json("jobs") if each["id"] == int(job)]
    assert (counts["done"], counts["failed"]) == (1500, 1500)
