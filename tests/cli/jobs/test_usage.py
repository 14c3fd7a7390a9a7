"""What is refused, or printed, before any cluster is needed."""

import json
import shlex

import pytest

from clusterctl.cli.app import load
from clusterctl.errors import InvalidRequest


def submit(line):
    return load("submit").run(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "nothing to run"),
        ("echo hello", "put -- before a command"),
        ("model.py", "model.py:FUNCTION"),
        ("--shell echo hello", "takes one script"),
        ("--timeout soon -- true", "not a duration"),
        ("--memory lots -- true", "not a usable size"),
        ("--name 12 -- true", "another id"),
        ("--name last -- true", "another id"),
        ("--name v1.2 -- true", "another id"),
        ("--env NO_SUCH_VARIABLE -- true", "no such variable"),
        ("--at-most-once --retries 1 -- true", "excludes --retries"),
        ("--all-workers --all-nodes -- true", "excludes --all-nodes"),
        ("--all-workers -- true ::: a", "excludes --each"),
        ("--all-nodes --on local1 -- true", "excludes --on"),
        ("--returns int64 -- true", "no value"),
        ("--returns nonsense model:same 1", "not a dtype"),
        ("--send absent -- true", "no such file"),
        ("--each absent.csv model:same", "No such file"),
        ("--out same.txt -- touch {out} ::: a b", "would both write"),
        ("--out x.txt model:same {out}", "only a command has placeholders"),
        ("--junit - -- true", "does not name a file"),
        ("-o table.xlsx model:same ::: 1", r"must end in \.csv"),
        ("-o sorted.txt -- sort", "use --out"),
        ("-o model.py/table.csv model:same ::: 1", "not a folder"),
        ("--each rows.csv -o ./rows.csv model:same", "overwrite the input"),
        ("--grid a=1..5000 --grid b=1..5000 model:same", "more than the 10,000,000"),
    ],
)
def test_bad_usage_is_refused_with_its_cause(shell, line, message):
    shell.write("rows.csv", "x\n1\n")
    with pytest.raises(InvalidRequest, match=message):
        submit(line)


def test_a_dry_run_of_commands_needs_no_cluster(shell, capsys):
    assert submit("--dry-run --out 'out/{/.}.n' --shell 'wc -l {} > {out}' ::: 'in/a b.txt' c.txt") == 0
    assert capsys.readouterr().out == "wc -l 'in/a b.txt' > 'out/a b.n'\nwc -l c.txt > out/c.n\n"
    submit("--dry-run --json --grid n=1 -- echo {n}")
    assert json.loads(capsys.readouterr().out)["command"] == ["echo", "1"]


def test_an_option_among_the_items_is_pointed_out(shell, capsys):
    submit("--dry-run -- echo ::: a -o")
    printed = capsys.readouterr()
    assert printed.out == "echo a\necho -o\n"
    assert "options go before :::" in printed.err and printed.err.count("is an item") == 1


def test_a_glob_that_tasks_share_is_pointed_out(shell, capsys):
    submit("--dry-run --out 'plots/{}-*.png' -- draw ::: a b")
    assert not capsys.readouterr().err
    submit("--dry-run --out 'plots/*.png' -- draw ::: a b c")
    assert capsys.readouterr().err.count("tasks 1 and 2 share") == 1


def test_without_a_cluster_the_status_is_125(shell):
    [line] = shell.json("submit", "math:sqrt", "4", expect=125)
    assert line["error"]["kind"] == "unavailable"
