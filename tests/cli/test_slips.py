"""What new users type: formats in templates, numbers that are ids, and options in the wrong place."""

import datetime
import re
from decimal import Decimal
from types import SimpleNamespace

import pytest

from clusterctl.admin.lifecycle import ClusterRequest, await_nodes
from clusterctl.cli.commands.submit import retry, submit
from clusterctl.cli.parsing import build
from clusterctl.cli.views import starting, terminal
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.executor.call_files import filled
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import NodeStatus, Status
from clusterctl.protocol.stored import NodeSpec, Output, Settings
from clusterctl.runner.parameters import describe
from clusterctl.sweep.plan import JobPlan
from clusterctl.sweep.request import Request, Sources
from clusterctl.sweep.templates import Template
from tests.cli.making import bind, grid, items


def fit(seed: int, lr=0.5, name="a", day: datetime.date = datetime.date(2026, 3, 14), cost: Decimal = Decimal("2.665")):
    pass


def plain(v):
    pass


def out_of(template, *words, grids=()):
    plan = JobPlan(Request(target="f.py:fit", words=words, outs=[template], sources=Sources(grids=grids)))
    return next(plan.tasks(plan.bind(describe(fit), str))).invocation.outputs[0].pattern


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("p/{seed:03d}.txt", "p/001.txt"),
        ("{lr:.2f}-{name!r}-{seed!s:_>3}", "0.50-'a'-__1"),
        ("{day:%Y/%m}-{cost:.2f}", "2026/03-2.66"),
        ("{{seed:03d}}{{{seed}}}", "{seed:03d}{1}"),
    ],
)
def test_a_functions_output_is_formatted_as_an_f_string(template, name):
    assert out_of(template, "seed=1") == out_of(template, grids=["seed=01"]) == name
    assert filled([Output(template)], fit, [1], {})[0].pattern == name


@pytest.mark.parametrize("template", ["{seed+1}", "{seed.real}", "{a,b}", "{seed", "{seed:0{lr}d}", "{name:d}", "{0}"])
def test_other_braces_in_an_output_are_refused(template):
    for words, grids in (["seed=1"], []), ([], ["seed=1"]):
        with pytest.raises(InvalidRequest):
            out_of(template, *words, grids=grids)
    with pytest.raises(InvalidRequest):
        filled([Output(template)], fit, [1], {})


def test_a_command_formats_numbers_and_keeps_its_own_braces():
    template = Template(["x", "{n:03d} {#:02d} {{n:03d}} {t:.2f} {n: .n}"], grid("n=7"), outs=["{:.1f}"])
    assert template.expand(("7",), 1) == (["x", "007 01 {n:03d} {t:.2f} {n: .n}"], ["7.0"])
    for word, advice in ("{:03d}", "Write {item:03d}"), ("{item!r}", "Write {item} "), ("{item:d}", "Write {item} "):
        with pytest.raises(InvalidRequest, match=re.escape(advice)):
            Template(["x", word], items(["a"])).check()


def test_a_functions_variable_refuses_a_parameter_that_is_no_column():
    with pytest.raises(InvalidRequest, match="--grid v=VALUE"):
        Template([], None, variables=["X={v}"])
    assert Template([], None, variables=["X={{v}}"]).filled_variables((), 1) == ["X={v}"]


@pytest.mark.parametrize(
    ("cells", "first", "notice"),
    [
        ("3.10,3.11", 3.1, "'3.10' is passed as the number 3.1"),
        ("250.00,3.50", 250.0, "`v: str`"),
        ("1e-3,1.0,2,1E-2", 0.001, ""),
        ("1E2,2E10", "1E2", ""),
    ],
)
def test_dropped_digits_get_one_notice_and_ids_stay_text(cells, first, notice):
    binding = bind(plain, [], grid(f"v={cells}"))
    assert next(binding.rows()).named == {"v": first}
    assert [notice in each for each in binding.notices] == ([True] if notice else [])


def test_text_for_a_numeric_default_names_the_annotation():
    with pytest.raises(InvalidRequest, match=re.escape("`lr: float | str`")):
        bind(fit, ["1"], grid("lr=scale,0.001"))


@pytest.mark.parametrize(
    ("command", "line", "advice"),
    [
        (submit, "--env A=1 B=2 -- printenv B", "Write --env B=2."),
        (submit, "--out=a b f.py:one", "Write --out b."),
        (submit, "--shell true --send a b", "Write --send b."),
        (retry, "7 --env A=1 B=2", "Write --env B=2."),
        (submit, "f.py:one --v 3", "write v=3."),
        (submit, "f.py:one --pause=3", "write pause=3."),
    ],
)
def test_a_slip_gets_the_form_that_works(command, line, advice):
    with pytest.raises(InvalidRequest, match=re.escape(advice)):
        build(command.__name__, command).run(line.split())


def test_an_option_among_the_items_gets_a_notice(capsys):
    build("submit", submit).run(["--dry-run", "--", "echo", "{}", ":::", "a", "--retries", "2"])
    assert "--retries is an item" in capsys.readouterr().err


def test_utf8_that_an_ascii_locale_could_not_decode_is_shown():
    assert terminal.harmless("M\udcc3\udcbcller \udcff \udcc2\udc9b") == "Müller \\udcff \\x9b"


def test_a_node_is_ready_only_once_its_trial_has_answered(capsys):
    nodes = [NodeStatus(name, "ssh", "healthy", "", 1, "3.12", 0, 0, [], None, [], "") for name in ("on", "off")]
    status = Status(*[None] * len(Status._fields))._replace(nodes=nodes, closed=True)
    settings = SimpleNamespace(start_timeout=Settings().start_timeout)

    def ask(*_):
        settings.start_timeout = 0 if answered else settings.start_timeout
        return status

    def request(trial, on_answer):
        if "on" in trial:
            answered.append(on_answer(Ok()))

    answered, lines = [], starting._PlainLines()
    asked = ClusterRequest([NodeSpec(node.name, "ssh") for node in nodes], settings)
    with pytest.raises(ClusterUnavailable):
        await_nodes(
            SimpleNamespace(ask=ask, request=request), asked, lambda now: lines.show(now.nodes), lambda _, why: why
        )
    said = capsys.readouterr().err
    assert "on: ready" in said and "off: ready" not in said
    assert said.splitlines()[-1].startswith("off: failed: not ready")
