import glob
import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from clusterctl.base.files import staging_path
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.templates import Template
from tests.cli.making import REPEATABLE, grid, items, table

AWKWARD = ["$(echo x)", "`echo x`", "$HOME", "${", "a,b", "..", "EOF", "if", "2", "\udcff", "\x01", "\x7f"]
VALUES = st.lists(st.sampled_from([*AWKWARD, *"a é'\"\\\n\t\r*?[]{}()~#!&|;<>=-%"]), max_size=6).map("".join)


def first(command, inputs, outs=()):
    """The template, and its first task. A string is a script."""
    shell = isinstance(command, str)
    template = Template([command] if shell else command, inputs, shell=shell, outs=outs)
    template.check()
    return template, template.expand(next(iter(inputs)) if inputs else (), 1)


def output(argv):
    return os.fsdecode(subprocess.run(argv, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout)


@pytest.mark.parametrize(
    ("word", "path", "expected"),
    [
        ("{} {.} {/} {//} {/.} {#}", "a.d/b.tar.gz", "a.d/b.tar.gz a.d/b.tar b.tar.gz a.d b.tar 1"),
        ("{.} {//}", "b", "b ."),
        ("{/} {//}", "a/b/", "b a"),
        ("{item/.}-{1}", "a/b.c", "b-a/b.c"),
        ("{}", "{#} {out}", "{#} {out}"),
        ("{} ${HOME} ${#} {a,b} {1..3} {print $1} [0-9]{4}", "v", "v ${HOME} ${#} {a,b} {1..3} {print $1} [0-9]{4}"),
        ('{{name}} {{}} {{.Id}} {"a":{}}', "v", '{name} {} {{.Id}} {"a":v}'),
    ],
)
def test_placeholders(word, path, expected):
    assert first(["echo", word], items([path]))[1].argv == ["echo", expected]


def test_items_are_appended_if_there_is_no_placeholder():
    assert first(["cp", "-r"], items(["a b"], ["c"]))[1].argv == ["cp", "-r", "a b", "c"]
    assert first(["cp", "{}", "{2}"], items(["a b"], ["c"]))[1].argv == ["cp", "a b", "c", "c"]
    assert output(first("printf '<%s>'\n", items(["a b"], ["c"]))[1].argv) == "<a b><c>"


def test_commands_get_cells_as_written():
    inputs = table("Learning Rate;id\n0,10;007\n")
    assert first(["run", "{learning_rate}", "--id={id}"], inputs)[1].argv == ["run", "0,10", "--id=007"]
    inputs = table('{"a": [true], "b": null}', "jsonl")
    assert first(["run", "{a}", "{b}"], inputs)[1].argv == ["run", "[true]", ""]


def test_without_inputs_only_out_is_special():
    argv = ["find", "{}", "{name}", "{{name}}", "{#}"]
    assert first(argv, None)[1].argv == argv
    assert first(["touch", "{out}"], None, ["a/{{}}.txt"])[1] == (
        ["touch", staging_path("a/{}.txt", "\0")],
        ["a/{}.txt"],
    )


@pytest.mark.parametrize(
    ("command", "inputs", "outs", "message"),
    [
        (["echo", "{sed}"], grid("seed=1"), [], r"Did you mean \{seed\}\? .* write \{\{sed\}\}"),
        (["echo", "{}"], grid("a=1", "b=1"), [], "several columns"),
        (["echo", "{out}"], None, [], "has an --out"),
        (["echo", "{out}"], None, ["a", "b"], "exactly one"),
        (["echo", "{out}"], None, ["*.txt"], "exactly one"),
        ([], items(["a/x", "b/y", "c/x"]), ["{/}"], "tasks 1 and 3 would both write 'x'"),
        ([], None, ["a", "./b/../a"], "task 1 names"),
        ([], items([""]), ["out/{}/.."], "does not name a file"),
        (["echo"], table("a,b\n1,2\n3,x\0y\n"), [], "line 3, column b: it holds a NUL"),
        (["echo"], items(["x" * 200_000]), [], "128 KiB"),
        ("cat <<'E'\n{}\nE", items(["a"]), [], "quoted here-document"),
        ("cat <<{}\nx", items(["a"]), [], "delimiter"),
        ("echo ${x:-{}}", items(["a"]), [], "Set a variable first"),
        (r"echo \{}", items(["a"]), [], "after a backslash"),
        (r"echo `echo \"{}\"`", items(["a"]), [], "backticks"),
        ("echo hello;", items(["a"]), [], "would not be an argument"),
        ("echo # hello", items(["a"]), [], "would not be an argument"),
    ],
)
def test_refusals(command, inputs, outs, message):
    with pytest.raises(InvalidRequest, match=message):
        first(command, inputs, outs)


def test_only_the_template_makes_a_glob(tmp_path):
    (tmp_path / "a[1]-x.png").touch()
    template, task = first([], items([f"{tmp_path}/a[1]"]), ["{}.txt", "{}-*.png"])
    assert template.globs == (False, True)
    assert task.outs[0] == f"{tmp_path}/a[1].txt"
    assert glob.glob(task.outs[1]) == [f"{tmp_path}/a[1]-x.png"]


def test_a_task_is_shown_with_its_real_output():
    template, task = first("sort {} > {out}", items(["in/a.txt"]), ["out/{/.}.sorted"])
    assert task.argv == ["bash", "-o", "pipefail", "-c", "sort in/a.txt > out/.attempt\0.a.sorted/a.sorted"]
    assert template.shown(task) == "sort in/a.txt > out/a.sorted"
    template, task = first(["cp", "{}", "--to={out}"], items(["a b"]), ["{}.bak"])
    assert template.shown(task) == "cp 'a b' '--to=a b.bak'"


def test_a_staging_path_is_hidden_keeps_its_name_and_fits():
    assert staging_path("out/a.tar.gz", "3") == "out/.attempt3.a.tar.gz/a.tar.gz"
    one, other = (staging_path(start + "é" * 123 + ".tar.gz", "9" * 20) for start in "ab")
    assert os.path.dirname(one) != os.path.dirname(other)
    assert one.endswith("é.tar.gz")
    assert max(map(len, os.fsencode(one).split(b"/"))) <= 255


# Each script prints the value between angle brackets.
SCRIPTS = [
    "printf '<%s>' {}",
    "printf %s '<{}>'",
    'printf %s "<{}>"',
    'e=; printf %s "<$e{}>"',
    "e=; printf '<%s>' $e{}",
    r"printf %s $'\x3c{}>'",
    "x={}; printf '<%s>' \"$x\"",
    "printf '<%s>' {}>/dev/stdout",
    "printf '<%s>%.0s' {{},x}",
    "printf %s \"$(printf '<%s>' {})\"",
    'printf %s "$(printf %s "<{}>")"',
    "printf %s \"`printf '<%s>' {}`\"",
    "printf %s \"`printf %s '<{}>'`\"",
    "printf %s \"$(case a in a) printf '<%s>' {};; esac)\"",
    "cat <(printf '<%s>' {})",
    "head -c -1 <<< '<{}>'",
    "head -c -1 <<EOF\n<{}>\nEOF",
    "head -c -1 <<-EOF\n\t$(printf '<%s>' {})\n\tEOF",
    ": <<'EOF'\nit's\nEOF\nprintf '<%s>' {}",
    "# it's {}\nprintf '<%s>' {} # \"{}",
    "[[ {} == \"{}\" && $((1 << 2)) -eq 4 ]] && printf '<%s>' {}",
    ": $(( $(printf %s {} | wc -c) + 1 )); printf '<%s>' {}",
]


@pytest.mark.parametrize("script", SCRIPTS)
@settings(REPEATABLE, max_examples=8)
@given(value=VALUES)
@example(value="2")
@example(value="a,b")
@example(value=" * '\"`echo x`$(echo x)\\\nEOF\n\udcff")
def test_a_value_stays_text_wherever_it_stands(script, value):
    assert output(first(script, items([value]))[1].argv) == f"<{value}>"


@pytest.mark.parametrize(
    "script",
    [
        "echo $(( {} + 1 ))",
        'echo "$[{} + 1]"',
        "(( n = {} + 1 )); echo $n",
        "let n={}+1; echo $n",
        "declare -i n={}+1; echo $n",
        "[[ {} -gt 1 ]] && echo 3",
        '[[ -n x && 1 -lt " {}" ]] && echo 3',
        "a[{}]=3; echo ${a[2]}",
        "echo >&{}; echo 3",
    ],
)
def test_only_integers_go_where_bash_evaluates(script):
    assert output(first(script, items(["2"]))[1].argv) == "3\n"
    with pytest.raises(InvalidRequest, match=r"item 2: 'a\[\$\(echo x\)\]' is not an integer"):
        first(script, items(["2", "a[$(echo x)]"]))


@pytest.mark.parametrize(
    "command", [["printf", "<%s>", "{}", "{out}"], "printf '<%s>' {} \"{out}\"", "(:)\nprintf '<%s>' {} {out}"]
)
@settings(REPEATABLE, max_examples=20)
@given(value=VALUES)
def test_what_is_shown_is_one_line_that_does_the_same(command, value):
    template, task = first(command, items([value]), ["{}.txt"])
    line = template.shown(task)
    assert line.isprintable()
    assert output(["bash", "-c", line]) == f"<{value}><{value}.txt>"


HOSTILE = ["a b", "$(touch RAN)", "x[$(touch RAN)]", "';touch RAN;'"]


@pytest.mark.parametrize(
    "script",
    [
        "trap 'echo {}' EXIT",
        'trap "echo {}" EXIT',
        "eval echo {}",
        "command eval echo {}",
        'eval "$(echo echo {})"',
        "[ -v {} ] || echo {}",
        "if ! test -v {}; then echo {}; fi",
        "read {} <<< 1; echo {}",
        "unset {}; echo {}",
        "printf -v {} %s 1; echo {}",
        "declare {}=1; echo {}",
        "declare -a x={}; echo {}",
        "compgen -W {}",
        "bash -c 'echo {}'",
        'timeout 9 sh -ec "echo {}"',
        "prlimit bash -euo pipefail -c 'echo {}'",
        "exec setarch \"$(uname -m)\" /bin/sh '-c' -- 'echo {}'",
        "echo echo {} | prlimit sh",
        "xargs sh -c 'echo {}'",
        "echo echo {} | bash",
        "bash <<EOF\necho {}\nEOF",
        "source <(echo echo {})",
        "x={}; eval echo $x",
        """again() { "$@" || "$@"; }; again bash -c 'echo {}'""",
        'run() { "$@"; }; run eval "echo {}"',
        '"$BASH" -c "echo {}"',
        'T="timeout 9"; $T bash -c "echo {}"',
        "echo {} | xargs -I@ sh -c 'echo @'",
        """awk -v f={} 'BEGIN { print "echo " f }' | sh""",
        "n=$(wc -l {} 2>&-); : $((n)); echo {}",
        "bash -s {} <<'EOF'\n: $(($1)); echo $1\nEOF",
        'f() { shift; eval "echo $1"; }; f 1 {}',
        "x={}; y=$x; : $((y + 1)); echo {}",
        "for x in {}; do [[ $x -eq 1 ]] || echo {}; done",
        'f() { eval "echo $1"; }; f {}',
        'read -r x <<< {}; : "${!x}"; echo {}',
        "declare -i n; n={}; echo {}",
        ": $(( $(echo {}) )); echo {}",
        'f() { echo {}; }; env -i bash -c "$(declare -f f); f"',
    ],
)
def test_only_plain_words_go_where_text_is_read_again(script):
    assert output(first(script, items(["data_1"]))[1].argv) == "data_1\n"
    for value in HOSTILE:
        with pytest.raises(InvalidRequest, match=r"could be read as code\n.*\nx=\{\}; trap"):
            first(script, items([value]))


@pytest.mark.parametrize(
    "script",
    [
        """x={}; trap 'printf "<%s>" "$x"' EXIT""",
        """bash -c 'printf "<%s>" "$1"' _ {}""",
        """grep -qs ssh {}; cat {} 2>&- | grep -q bash; printf '<%s>' {}""",
        """f() { printf '<%s>' {}; }; export -f f; timeout 9 bash -c f""",
        """f() { local x="$1"; printf '<%s>' "$x"; }; f {}""",
        """again() { local n=$1; shift; for ((i = 0; i < n; i++)); do "$@"; done; }; again 1 printf '<%s>' {}""",
        """f={}; eval "printf '<%s>' $(printf %q "$f")" """,
        """f={}; bash -c "printf '<%s>' ${f@Q}" """,
        """read -r x 0<<< {}; printf '<%s>' "$x" """,
        """export X={}; sh -c 'printf "<%s>" "$X"'""",
        """x={}; n=$(printf %s "$x" | wc -c); : $((n + 1)); printf '<%s>' "$x" """,
        """trap ': done' EXIT; eval "$(echo :)"; [ -f {} ] || [ {} = x ] || printf '<%s>' {}""",
        """a=(x {}); for i in 1; do printf '<%s>' "${a[i]}"; done""",
        """case {} in eval) ;; *) printf -v x %s {}; printf '<%s>' "$x" 2>&1;; esac""",
        """echo {} | while IFS= read -r x; do printf '<%s>' "$x"; done""",
    ],
)
@pytest.mark.parametrize("value", HOSTILE)
def test_any_value_goes_where_it_is_known_to_stay_text(script, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert output(first(script, items([value]))[1].argv) == f"<{value}>"
    assert not os.listdir()


def test_numbers_are_the_columns_of_a_table_but_not_in_a_pattern():
    template, task = first(["run", "{2}", "{1/.}", "[0-9]{2}", "{0}-{1}"], table("a,b\nin/x.fq,y\n"))
    assert task.argv == ["run", "y", "x", "[0-9]{2}", "{0}-{1}"]
    assert "line 1 ('a, b') is taken as the header" in template.notices[0]
    assert "--no-header" in template.notices[0]
    assert "{3} is not the number" in first(["run", "{a}", "{3}"], table("a,b\nx,y\n"))[0].notices[0]
    assert first(["run", "{a}", "{2}"], table("a,b\nx,y\n"))[0].notices == []


@pytest.mark.parametrize("word", ["{= s/a/b/ =}", "{-1}", "{+/}", "{..}", "{##}", "{%.gz}", "{:-x}", "{/a/b}"])
def test_replacement_strings_that_we_lack_are_refused_by_name(word):
    with pytest.raises(InvalidRequest, match="GNU parallel") as raised:
        first(["echo", word], items(["a"]))
    assert str(raised.value).startswith(word)
    assert first(["echo", f"{{{word}}}", "{}"], items(["a"]))[1].argv == ["echo", word, "a"]


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        (["printf", "<%s>"], ["<a b><1><c><1>", "<d><1>"]),
        (["printf", "<%s>", "{1.}", "{#}", "{2}"], ["<a b><c><1><1><1>", "<d><2><1>"]),
        (["printf '<%s>' {} {#}"], ["<a b><1><c><1><1>", "<d><1><2>"]),
        (["for x in {1}; do printf '<%s>' \"$x\"; done"], ["<a b><c>", "<d>"]),
    ],
)
def test_a_batch_gives_each_item_as_an_argument(command, printed):
    template = Template(command, items(["a b", "c", "d"], ["1"]), shell=len(command) == 1, batch=2)
    assert [output(template.expand(cells, n).argv) for n, cells in enumerate(template.tasks(), 1)] == printed


@pytest.mark.parametrize("command", [["cat", "in/{}"], ['cat "{}"'], ["cat {}.txt"], ["cat < {}"]])
def test_a_batch_is_refused_where_its_items_would_run_together(command):
    with pytest.raises(InvalidRequest, match="an argument by itself"):
        Template(command, items(["a", "b"]), shell=len(command) == 1, batch=2)


@pytest.mark.parametrize(
    "shell",
    [
        "sh -c",
        "bash -ec",
        "bash --norc -o pipefail -c",
        "/bin/sh -c -e",
        "xargs sh -c",
        "prlimit bash -euo pipefail -c",
        "env -u sh timeout 9 sh -c",
    ],
)
@pytest.mark.parametrize("script", ["printf '<%s>' {}", 'printf %s "<{}>"', 'printf %s "$(printf %s "<{}>")"'])
def test_a_value_stays_text_in_the_script_of_a_shell_after_the_dashes(shell, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in HOSTILE:
        assert output(first([*shell.split(), script], items([value]))[1].argv) == f"<{value}>"
    assert not os.listdir()


@pytest.mark.parametrize("words", ["docker run --rm image sh -c", "docker run --entrypoint=sh -w /data image -c"])
def test_a_value_is_quoted_for_the_shell_of_a_container(words):
    assert first([*words.split(), "wc {}"], items(["a;b"]))[1].argv[-1] == "wc 'a;b'"


@pytest.mark.parametrize(
    "command",
    [
        ["fish", "-c", "wc {}"],
        ["ssh", "lab1", "sh", "-c", "wc {}"],
        ["flock", "lock", "-c", "wc {}"],
        ["sh", "-c", "eval wc {}"],
        ["sh", "-c", "wc ${x:-{}}"],
    ],
)
def test_only_plain_words_go_where_no_quoting_is_safe(command):
    assert "data_1" in first(command, items(["data_1"]))[1].argv[-1]
    with pytest.raises(InvalidRequest, match="could be read as code"):
        first(command, items(["a;b"]))


@pytest.mark.parametrize(
    "command", ["rsync -ave ssh {} lab1:", "train --mode parallel --in {}", "bash run.sh -c in/{}", "grep -c bash {}"]
)
def test_an_argument_that_only_looks_like_a_script_is_left_alone(command):
    words = command.split()
    assert first(words, items(["a b"]))[1].argv == [word.replace("{}", "a b") for word in words]


@pytest.mark.parametrize("command", [["sh", "-c", "{}"], ["nice", "bash", "-c"], "{}", "nice sh -c {}", 'sh -c "{}"'])
def test_a_placeholder_that_is_the_whole_script_is_code(command):
    assert output(first(command, items(["echo a; echo b"]))[1].argv) == "a\nb\n"


def test_a_grid_must_be_used_unless_it_is_there_to_repeat():
    with pytest.raises(InvalidRequest, match=r"--grid seed: no placeholder uses it.*\n.*--grid _seed="):
        first(["train", "{lr}"], grid("lr=1", "seed=1..3"))
    assert first(["train", "{lr}"], grid("lr=1", "seed=2"), ["{seed}.pt"])[1] == (["train", "1"], ["2.pt"])
    assert first(["train", "{lr}"], grid("lr=1", "_seed=2"))[1].argv == ["train", "1"]
    assert first(["train"], grid("lr=1", "_seed=2"))[1].argv == ["train", "1"]


@pytest.mark.parametrize(
    ("variable", "printed"), [("X={}", "in/a b.py|"), ("X={#}-{/.}", "1-a b|in/a b.py"), ("X={{}}", "{}|in/a b.py")]
)
def test_a_variable_is_filled_and_an_item_that_it_passes_on_whole_is_not_appended(variable, printed):
    template = Template(['printf "%s|%s" "$X"'], items(["in/a b.py"]), shell=True, variables=[variable])
    task = template.expand(("in/a b.py",), 1)
    assert output(task.argv) == output(["bash", "-c", template.shown(task)]) == printed


@pytest.mark.parametrize("names", [["bert", "BERT"], ["caf\u00e9", "cafe\u0301"]])
def test_outputs_collide_if_the_disk_does_not_tell_their_names_apart(names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / names[0]).touch()
    if not (tmp_path / names[1]).exists():
        first([], items(names), ["out/{}.csv"])
        assert os.listdir() == names[:1]
        monkeypatch.setattr("clusterctl.sweep.outputs._what_disk_ignores", lambda folder: (True, True))
    with pytest.raises(InvalidRequest, match=r"tasks 1 and 2 would both write .* this disk does not tell from"):
        first([], items(names), ["out/{}.csv"])


def test_brackets_in_an_output_are_said_to_make_a_glob(tmp_path):
    with pytest.raises(InvalidRequest, match=r"is a glob.*\n.*write 'table\[\[\]1\].txt'"):
        first([], None, ["table[1].txt"])
    (tmp_path / "table[1].txt").touch()
    template, task = first([], None, ["table[[]1].txt", "part[0-9]"])
    assert (glob.glob(task.outs[0], root_dir=tmp_path), template.notices) == (["table[1].txt"], [])
    assert "is a glob" in first([], None, ["loss[train].png"])[0].notices[0]


@pytest.mark.parametrize(
    ("command", "inputs", "last_words"),
    [
        (["make", "-j{cpus}", "{{cpus}}", "${cpus}"], None, ["-j4", "{cpus}", "${cpus}"]),
        (["gzip", "-p", "{cpus}"], items(["a"]), ["4", "a"]),
        ("gzip -p {cpus}", items(["a"]), ["gzip -p 4 a"]),
        (["echo", "{cpus}"], grid("cpus=7"), ["echo", "7"]),
    ],
)
def test_cpus_is_a_placeholder_unless_it_is_a_column_and_the_item_is_still_appended(command, inputs, last_words):
    shell = isinstance(command, str)
    template = Template([command] if shell else command, inputs, shell=shell, cpus=4)
    assert template.expand(next(template.tasks()), 1).argv[-len(last_words) :] == last_words
