import json
import signal
from xml.etree import ElementTree

from tests.cli.jobs.reading import column, detached, reached, rows
from tests.screen import screen
from tests.servers import wait_until
from tests.shell import CLUSTERCTL


def ran(lab):
    """The calls of `model.score` that succeeded since the last look."""
    path = lab.folder / "ran"
    lines = path.read_text().splitlines()
    path.write_text("")
    return sorted(lines)


def test_a_sweep_gives_one_table_in_input_order_with_failed_rows_kept(lab):
    lab.write("params.csv", "LR;note\n0,5;=cmd\n2;b\n")
    lab.write("broken-2", "")
    failed = lab("submit", "model.py:score", "--each", "params.csv", "--grid", "seed=1..2", expect=1)
    job = column(failed.stdout, "_task")[0].removesuffix(".1")
    assert failed.stdout.splitlines() == [
        "LR,note,seed,loss,_task,_state,_error",
        f"0.5,'=cmd,1,0.5,{job}.1,done,",
        f"0.5,'=cmd,2,,{job}.2,failed,ValueError: seed 2 diverged",
        f"2.0,b,1,2.0,{job}.3,done,",
        f"2.0,b,2,,{job}.4,failed,ValueError: seed 2 diverged",
    ]
    assert "2 tasks failed: ValueError: seed 2 diverged" in failed.stderr
    assert f"{job}.4  LR=2.0 note=b seed=2  on local" in failed.stderr
    assert f"clusterctl retry {job}" in failed.stderr
    assert column(lab("results", job, "--verbatim", expect=1).stdout, "note")[0] == "=cmd"
    assert lab("logs", job, "--failed", "--tail", "1").stdout.splitlines()[:2] == [
        f"{job}.2\tscoring 0.5 2",
        f"{job}.2\tValueError: seed 2 diverged",
    ]


def test_results_become_columns_whatever_their_shape(lab):
    values = [{"x": {"x": 1, "_state": 2}}, {"x": "text"}, {"x": {"late": [1, 2]}}]
    stdin = "\n".join(map(json.dumps, values)).encode()
    lab("submit", "model:same", "--each", "-", "--each-format", "jsonl", "-o", "new/table.jsonl", stdin=stdin)
    table = [json.loads(line) for line in (lab.folder / "new/table.jsonl").read_text().splitlines()]
    assert list(table[0]) == ["x", "result.x", "result._state", "result", "late", "_task", "_state", "_error"]
    assert [(row["result.x"], row["result"], row["late"]) for row in table] == [
        (1, None, None),
        (None, "text", None),
        (None, None, [1, 2]),
    ]


def test_a_retry_runs_only_what_has_no_success_even_after_rows_and_code_change(lab):
    lab.write("params.csv", "lr,seed\n1,1\n1,2\n1,1\n")
    broken = lab.write("broken-2", "")
    lab("submit", "model:score", "--each", "params.csv", "-o", "table.csv", expect=1)
    first = column((lab.folder / "table.csv").read_text(), "_task")
    assert ran(lab) == ["1.0 1", "1.0 1"]

    broken.unlink()
    lab.write("helper.py", "")
    lab.write("params.csv", "seed,lr\n3,0.5\n1,1\n2,1\n1,1\n")
    assert "mix code versions" in lab("retry", "last").stderr
    table = (lab.folder / "table.csv").read_text()
    assert ran(lab) == ["0.5 3", "1.0 2"]
    assert column(table, "loss") == ["1.5", "1.0", "2.0", "1.0"]
    assert column(table, "_task")[1::2] == first[::2]

    lab("rm", first[0].removesuffix(".1"))
    lab("retry", "last")
    assert (ran(lab), (lab.folder / "table.csv").read_text()) == ([], table)
    lab("retry", "last", "--all")
    assert len(ran(lab)) == 4


def test_outputs_land_in_place_and_a_retry_remakes_one_that_has_vanished(lab):
    names = ["a b", "it's", "new\nline", "$(touch x)"]
    for name in names:
        lab.write(f"in/{name}.txt", "2\n1\n")
    stdin = "\0".join(f"in/{name}.txt" for name in names).encode()
    script = "sort {} > {out}; echo {#} >> ran"
    lab("submit", "--out", "out/{/.}.sorted", "--each", "-", "-0", "--shell", script, stdin=stdin)
    assert {path.name: path.read_text() for path in (lab.folder / "out").iterdir()} == {
        f"{name}.sorted": "1\n2\n" for name in names
    }
    assert ran(lab) == ["1", "2", "3", "4"]
    (lab.folder / "out/it's.sorted").unlink()
    lab("retry", "last")
    assert ran(lab) == ["2"]
    assert "did not write" in lab("submit", "--out", "out/a b.sorted", "--", "true", expect=1).stderr


def test_commands_output_is_grouped_in_input_order(lab):
    script = "echo {} begins; if test {} = a; then until test -e b; do sleep 0.01; done; fi; echo {} ends; touch {}"
    assert lab("submit", "--shell", script, ":::", "a", "b").stdout == "a begins\na ends\nb begins\nb ends\n"
    assert [(row["item"], row["exit_code"], row["stdout"]) for row in rows(lab("results", "last").stdout)] == [
        ("a", "0", "a begins\na ends"),
        ("b", "0", "b begins\nb ends"),
    ]


def test_tagged_output_is_live(lab):
    script = "echo begins; until test -e gate; do sleep 0.01; done; printf ends"
    with lab.start("submit", "--tag", "--grid", "n=1,2", "--shell", f"{script} # {{n}}") as submit:
        assert {submit.stdout.readline() for _ in range(2)} == {"n=1\tbegins\n", "n=2\tbegins\n"}
        lab.write("gate", "")
        assert sorted(submit.stdout) == ["n=1\tends\n", "n=2\tends\n"]


def test_failing_fast_reports_the_cause_once_and_writes_valid_junit(lab):
    script = r"if test {} = bad; then printf '\033[31m<oops>\0\n'; exit 3; fi; sleep 600"
    failed = lab("submit", "--fail-fast", "--junit", "r.xml", "--shell", script, ":::", "bad", "x", "y", expect=1)
    assert "    | <oops>" in failed.stderr
    assert "2 tasks cancelled as a result of task" in failed.stderr
    cases = ElementTree.parse(lab.folder / "r.xml").findall("*/testcase")
    assert [(case.get("name"), case[0].tag) for case in cases] == [
        ("bad", "failure"),
        ("x", "skipped"),
        ("y", "skipped"),
    ]


def test_ctrl_c_cancels_the_job_and_keeps_the_finished_rows(lab):
    lab.write("open", "")
    with lab.start("submit", "--max-parallel", "1", "model:gated", ":::", "open", "shut", "later") as submit:
        reached(lab, "shut")
        assert "--max-parallel 1" in lab("why", "last").stdout
        submit.send_signal(signal.SIGINT)
        stdout, stderr = submit.communicate()
    assert submit.returncode == 130
    assert column(stdout, "_state") == ["done", "cancelled", "cancelled"]
    assert "clusterctl retry" in stderr


def test_wait_writes_the_table_that_a_detached_job_asked_for(lab):
    job = detached(lab, "-o", "table.tsv", "--pure", "model:score", ":::", "1", "2", "1")
    assert not lab("wait", job).stdout
    lines = (lab.folder / "table.tsv").read_text().splitlines()
    assert [line.split("\t")[2] for line in lines] == ["_task", f"{job}.1", f"{job}.2", f"{job}.1"]
    assert ran(lab) == ["1.0 0", "2.0 0"]


def test_a_gang_has_a_rank_on_each_worker_or_node(lab):
    script = "echo $RANK/$WORLD_SIZE $CLUSTERCTL_NODE"
    stdout = lab("submit", "--all-workers", "--shell", script).stdout
    assert stdout == "0/4 local1\n1/4 local1\n2/4 local2\n3/4 local2\n"
    assert [line["node"] for line in lab.json("submit", "--all-nodes", "os:getpid")] == ["local1", "local2"]


def test_a_terminal_gets_a_progress_bar_and_then_an_aligned_table(lab):
    lab.write("first", "")
    with screen(lab, *CLUSTERCTL, "submit", "model:gated", ":::", "first", "\x1b[2Jsecond") as terminal:
        terminal.wait_for("█░", "1/2, 1 running")
        lab.write("\x1b[2Jsecond", "")
        wait_until(lambda: "exit 0" in terminal.text())
        header, first, second, _, summary = terminal.text().splitlines()[:5]
    assert header.split() == ["item", "result", "_task", "_state", "_error"]
    assert second.startswith("\\x1b[2Jsecond  \\x1b[2Jsecond")
    assert first.index("done") == second.index("done") == header.index("_state")
    assert "2 done" in summary
