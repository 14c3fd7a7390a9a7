"""A cell keeps its meaning on its way to outputs and variables, and a slip on the command line is refused."""

import datetime
import enum
import json
import shlex
from pathlib import Path

import pytest

from clusterctl.cli.app import load
from clusterctl.errors import InvalidRequest
from clusterctl.runner.parameters import describe, restore
from clusterctl.sweep.plan import JobPlan
from clusterctl.sweep.request import Request, Sources


class Mode(enum.Enum):
    FAST = "f"


def fit(lr: float, flag=False, shape=(1,), mode=Mode.FAST, data=Path("d"), at: datetime.datetime | None = None):
    return f"{lr}_{flag}_{shape}_{mode}_{data}_{at}.pt"


def planned(out, *words, **sources):
    plan = JobPlan(Request(folder="/", target="fit", words=words, outs=[out], sources=Sources(**sources)))
    return [task.invocation for task in plan.tasks(plan.bind(describe(fit), str))]


@pytest.mark.parametrize(
    ("words", "sources"),
    [
        ([], {"grids": ["lr=1e-3,2", "flag=yes,", "shape=[2,3]", "mode=f", "data=./a/", "at=14 Mar 2026"]}),
        (["flag=1"], {"items": [["1e-3", "0.10"]]}),
        (["1e-3"], {}),
    ],
)
def test_a_functions_output_is_named_by_the_values_that_it_gets(words, sources):
    tasks = planned("{lr}_{flag}_{shape}_{mode}_{data}_{at}.pt", *words, **sources)
    assert tasks[0].outputs[0].pattern.startswith("0.001_")
    for task in tasks:
        positional, named = restore(fit, *json.loads(task.arguments), str)
        assert task.outputs[0].pattern == fit(*positional, **named)


def test_a_functions_outputs_are_checked_by_those_values():
    with pytest.raises(InvalidRequest, match=r"would both write '0\.001\.pt'"):
        planned("{lr}.pt", grids=["lr=1e-3,0.001"])
    with pytest.raises(InvalidRequest, match=r"Did you mean \{shape\}"):
        planned("{shapes}.pt", "1")


def test_a_function_has_its_variables_from_its_start_and_they_count_at_a_retry(lab):
    lab.write("seeded.py", "import os\nSEED = os.environ['SEED']\ndef f(): return SEED + os.environ['FORMAT']")
    lab.write("seeds.csv", "seed\n1\n2\n")
    lab.environment["FORMAT"] = "{seed}"
    rows = lab.json("submit", "--env", "SEED={seed}", "--env", "FORMAT", "seeded.py:f", "--each", "seeds.csv")
    assert [row["value"] for row in rows] == ["1{seed}", "2{seed}"]

    lab.write("seeds.csv", "seed\n3\n1\n")
    again = lab.json("retry", rows[0]["id"].partition(".")[0])
    assert [row["value"] for row in again] == ["3{seed}", "1{seed}"]
    assert again[1]["id"] == rows[0]["id"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model:same --grid a=1,2 b=3,4", "Write --grid b=3,4"),
        ("--grid=a=1,2 c=5 b=1..3 -- echo", r"Write --grid b=1\.\.3"),
        ("--memory 4000 -- true", "4000M"),
        ("'sort a | head'", r"--shell 'sort a \| head'"),
        ("-- 'gzip {}' ::: a", r"--shell 'gzip \{\}'"),
        ("--hosts lab1 -- true", "clusterctl run --hosts"),
        ("--env X={sed} --grid seed=1 -- true", r"--env X: .*\nDid you mean \{seed\}"),
        ("--env X={%} model:same ::: 1", "only to a command"),
    ],
)
def test_a_slip_is_refused_with_the_form_that_works(shell, line, message):
    with pytest.raises(InvalidRequest, match=message):
        load("submit").run(shlex.split(line))


def test_piped_items_need_a_source_unless_the_braces_are_the_commands_own(shell):
    assert "add --each -" in shell("submit", "--dry-run", "--shell", "touch {}.done", stdin=b"a\n", expect=2).stderr
    find = ["find", "-exec", "wc", "{}", "+"]
    assert shlex.split(shell("submit", "--dry-run", "--", *find, stdin=b"a\n").stdout) == find


def test_a_table_is_utf8_under_an_ascii_locale(lab):
    lab.environment |= {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    lab.write("towns.jsonl", json.dumps({"x": "Łódź"}))
    assert lab("submit", "model:same", "--each", "towns.jsonl").stdout.splitlines()[1].startswith("Łódź,Łódź,")
