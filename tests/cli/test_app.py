import json
import os
import subprocess
import sys
from typing import Annotated, NamedTuple

import pytest
import typer

import clusterctl
from clusterctl.cli.parsing import Tail, build
from clusterctl.cli.views import terminal
from tests.screen import screen
from tests.shell import CLUSTERCTL


class Shared(NamedTuple):
    name: Annotated[str | None, typer.Option("--name")] = None
    null: Annotated[bool, typer.Option("-0")] = False


def parsed(*words):
    seen = []

    def example(shared: Shared, tail: Tail, arguments: Annotated[list[str] | None, typer.Argument()] = None):
        seen.extend([shared, arguments, tail])

    build("example", example).run(words)
    return seen


def test_negative_numbers_are_arguments_unless_they_are_options():
    assert parsed("f", "-3", "-0", "-0.5", "-.5e3", "-inf", "-", "--name", "-1") == [
        Shared("-1", True),
        ["f", "-3", "-0.5", "-.5e3", "-inf", "-"],
        Tail(None, []),
    ]


def test_a_command_and_items_arrive_intact():
    assert parsed("--name", "--", "--", "grep", "--help", "--", "", ":::", "--name", "-x", ":::") == [
        Shared("--"),
        None,
        Tail(["grep", "--help", "--", ""], [["--name", "-x"], []]),
    ]
    assert parsed("f", ":::", "a", "--", "b")[2] == Tail(None, [["a", "--", "b"]])


def test_words_need_not_be_utf8():
    assert parsed("caf\udce9", "--name", "\udcff")[:2] == [Shared("\udcff"), ["caf\udce9"]]


@pytest.mark.parametrize("words", [["f", "--nmae", "x"], ["-x"], ["f", "--name"]])
def test_a_mistyped_option_is_an_error(words):
    with pytest.raises(typer.TyperException):
        parsed(*words)


def test_numbers_and_required_arguments_are_checked_and_extra_ones_refused():
    def example(job: str, count: Annotated[int, typer.Option("-n", min=1)] = 5):
        return count

    command = build("example", example)
    assert (command.run(["a"]), command.run([""]), command.run(["a", "-n", "3"])) == (5, 5, 3)
    for words in [], ["a", "b"], ["a", "-n", "0"], ["a", "-n", "x"]:
        with pytest.raises(typer.TyperException):
            command.run(words)


def test_bad_usage_is_one_message_and_status_2(shell):
    assert shell("stauts", expect=2).stderr.startswith("error: there is no command 'stauts'\n  Did you mean `status`?")
    assert "--workers" in shell("up", "--wrkers", "2", expect=2).stderr
    [line] = shell("up", "--json", "--dead-after", "soon", expect=2).stdout.splitlines()
    assert json.loads(line)["error"]["kind"] == "invalid"
    assert not shell.clusters()


def test_version(shell):
    assert shell("--version").stdout == f"clusterctl {clusterctl.__version__}\n"


def test_a_closed_pipe_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*CLUSTERCTL, "up", "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_under_stdout_is_one_message():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*CLUSTERCTL, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"error: cannot write the output: No space left on device\n")


def test_status_loads_nothing_heavy(shell):
    program = "import sys; from clusterctl.cli.app import load; load('status').run(['--all']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"rich", "numpy", "sqlite3", "psutil", "cloudpickle", "pydantic.main"} & set(loaded)


def test_text_and_numbers_in_range_do_not_load_the_validators(shell):
    words = ["logs", "1", "--cluster=a", "--tail=0"]
    program = f"import sys; from clusterctl.cli.app import _run; _run({words}); print(*sys.modules)"
    assert "pydantic" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()


@pytest.mark.parametrize("number", ["0", "4097", "-1", "1x", ""])
def test_any_other_number_is_refused(shell, number):
    assert "--nodes" in shell("up", f"--nodes={number}", expect=2).stderr


def test_escapes_are_spelled_out():
    assert terminal.harmless("a\x1b[2J\r\u202e\udcff\tb\n") == "a\\x1b[2J\\r\\u202e\\udcff\tb\n"


def test_tables_line_up_with_wide_characters():
    lines = terminal.table(["NAME", "N"], [["日本語", 1], ["a\nb", 100], [None, 5]], right=["N"])
    assert lines == ["NAME      N", "日本語    1", "a\\nb    100", "          5"]


def test_a_table_on_a_terminal_shows_markup_as_text_and_cuts_only_its_last_column(shell):
    rows = [["[red]a :smile:", 1, "x" * 100], ["b", 100, "y"]]
    program = f"from clusterctl.cli.views.terminal import print_table; print_table(['[b]', 'N', 'WHY'], {rows}, ['N'])"
    with screen(shell, sys.executable, "-c", program) as shown:
        shown.wait_for("exit 0")
        assert shown.text().splitlines()[:3] == [
            "[b]               N  WHY",
            "[red]a :smile:    1  " + "x" * 58 + "…",
            "b               100  y",
        ]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("ps", "`tasks --running`"),
        ("kill 7", "`cancel ID`"),
        ("drain lab1", "`pause NODE`"),
        ("submit ls -l", "-- ls -l"),
    ],
)
def test_a_habit_from_another_tool_gets_the_right_command(shell, words, advice):
    assert advice in shell(*words.split(), expect=2).stderr
