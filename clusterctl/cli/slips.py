"""Slips that people make on a command line, each answered with the line that they meant.

Typer would only say that it has no such option, or would take the words for something else and run that. These checks
come before it, and each either raises or gives a hint to add to typer's error. None ever changes what the words mean.
"""

import re
import shlex
from collections.abc import Mapping, Sequence

from typer.core import TyperOption

from clusterctl.cli.views import terminal
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.request import FUNCTION_NAME, MARKS

# People type these options of GNU parallel from habit. Each has what to write here instead.
_INSTEAD = {
    "-a --arg-file": "Use --each FILE, or :::: FILE.",
    "-C --colsep --csv": "Use --each FILE --each-format csv or tsv, with --no-header if it has none.",
    "--header": "A table's first line is its header already: write {name} for a column.",
    "--link --xapply": "Write :::+ or ::::+ before the source that is linked.",
    "-N -L -X -m --max-args --max-lines --max-replace-args --xargs": "Use --batch N.",
    "--group": "Output is in input order already.",
    "-u --ungroup --lb --line-buffer --tagstring": "Use --tag.",
    "--pipepart --pipe-part --spreadstdin": "Use --pipe, with the file as stdin.",
    "--block-size": "Use --block SIZE.",
    "--halt --halt-on-error": "Use --fail-fast.",
    "--joblog --results": "Use -o FILE, or --json.",
    "--resume --resume-failed --retry-failed": "Use `clusterctl retry JOB`.",
    "-S --sshlogin --sshloginfile --slf": "Use `clusterctl up HOST...`, or `run --hosts`.",
    "--trc --return --transfer --transferfile --basefile": "Use --out and --send.",
    "--bar --eta --progress": "Progress is shown on a terminal already.",
    "-I --replace --plus --rpl": "The placeholders are {} {.} {/} {//} {/.} {#} {%} and columns.",
    "-q --quote": "Values are always quoted.",
    "-P --max-procs": "Use -j N.",
    "--dryrun": "Use --dry-run.",
    "--nice": "Use `clusterctl up --nice N`.",
    "--shuf --load --memfree --workdir --wd": "It has no counterpart.",
}
_ADVICE = {spelling: advice for spellings, advice in _INSTEAD.items() for spelling in spellings.split()}
# These options of `run` and `up` say which nodes to start.
_FOR_NEW_NODES = ("--hosts", "--hostfile", "--nodes", "--slurm", "--workers", "-n")
_SEVERAL_VALUES = re.compile(r"[^=]+=(?:[^\[{(].*,.*|.+[]}],.*|[-+]?[0-9]+\.\.[-+]?[0-9.]+)", re.DOTALL)

# A command's options, by each of their spellings.
Spellings = Mapping[str, TyperOption]


def argument_hint(words: Sequence[str], arguments: Sequence[str], ours: Spellings) -> str:
    """If a function is named, say how the first option that is not ours would be written as its argument."""
    if not arguments or not FUNCTION_NAME.fullmatch(function := arguments[0]):
        return ""
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        name, equals, value = word.partition("=")
        if re.fullmatch(r"--?[^\W\d][\w-]*", name) and name not in ours:
            if not equals:
                value = "true" if following.startswith(("--", ":::")) or following == function else following
            argument = shlex.quote(f"{name.lstrip('-')}={value}")
            return f"\nIf it is an argument of {function}, write {argument}."
    return ""


def dashes_hint(command: str, words: Sequence[str], arguments: Sequence[str], ours: Spellings) -> str:
    """If a program is named with no `--` before it, say how an option that is not ours would be given to it."""
    if not arguments or ":" in (program := arguments[0]):
        return ""
    if any(word in _FOR_NEW_NODES and word not in ours for word in words[: words.index(program)]):
        return ""  # It is that option's value, and no program.
    return f"\nIf it is {program}'s own option, put -- before the command: `{_with_dashes(command, words, program)}`"


def check_command_follows(
    name: str, words: Sequence[str], arguments: Sequence[str], command: Sequence[str] | None
) -> None:
    """Check the words of a command such as `exec`, which takes only options before its `--`."""
    if not command:
        meant = _with_dashes(name, words, arguments[0]) if arguments else f"clusterctl {name} -- uptime"
        raise InvalidRequest(f"there is no command after --\nWrite it like `{meant}`.")
    if arguments:
        advice = "The command goes after --, and several nodes are written like --on lab1,lab2."
        raise InvalidRequest(f"{arguments[0]} comes before --, but is not an option\n{advice}")


def note_option_among_items(groups: Sequence[Sequence[str]], ours: Spellings) -> None:
    if item := next((item for group in groups for item in group if item.partition("=")[0] in ours), None):
        terminal.notice(f"{item} is an item, like all that follows :::\nOur options go before ::: and before any --.")


def strays_before_work(arguments: Sequence[str], command: Sequence[str] | None, *, is_script: bool) -> Sequence[str]:
    """Give the arguments of `submit` or `run` that can be no part of what is to run."""
    if is_script:
        is_one_word = len(arguments) + len(command or ()) <= 1
        return [] if is_one_word else [word for word in arguments if " " not in word]
    if not arguments or FUNCTION_NAME.fullmatch(arguments[0]):
        return []
    work_follows = command or (len(arguments) > 1 and FUNCTION_NAME.fullmatch(arguments[1]))
    return arguments[:1] if work_follows or "=" in arguments[0] else []


def refuse_second_value(words: Sequence[str], strays: Sequence[str], ours: Spellings) -> None:
    """Refuse `--env A=1 B=2` where B=2 is a stray, since a repeatable option takes one value each time."""
    end = words.index("--") if "--" in words else len(words)
    for n in reversed(range(1, end)):
        if words[n] not in strays:
            continue
        flag = words[n - 2] if n > 1 else ""
        if words[n - 1].startswith("--"):  # As in --env=A=1.
            flag = words[n - 1].partition("=")[0]
        if flag in ours and ours[flag].multiple:
            raise InvalidRequest(
                f"{words[n]} follows {flag}, which takes one value each time\nWrite {flag} {shlex.quote(words[n])}."
            )


def _with_dashes(name: str, words: Sequence[str], program: str) -> str:
    """Spell a command line with the `--` that it lacks before a program."""
    start = words.index(program)
    return shlex.join(["clusterctl", name, *words[:start], "--", *words[start:]])


def refuse_grid_without_flag(words: Sequence[str]) -> None:
    """Refuse `--grid a=1,2 b=3,4`, in which b would be one argument."""
    remaining, follows_grid = iter(words), False
    for word in remaining:
        if word in ("--", *MARKS):
            return
        if word.partition("=")[0] == "--grid":
            follows_grid = "=" in word or bool(next(remaining, ""))
        elif word.startswith("-") or "=" not in word:
            follows_grid = False
        elif follows_grid and _SEVERAL_VALUES.fullmatch(word):
            raise InvalidRequest(
                f"{word} follows a --grid, which takes only one column\n"
                f"Write --grid {shlex.quote(word)}. If it is one argument of the function, put it before --grid."
            )


def refuse_foreign_options(words: Sequence[str], ours: Spellings, hint: str) -> None:
    """Refuse the options of GNU parallel and of `run` by name."""
    remaining = iter(words)
    for word in remaining:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        value = next(remaining, "") if word in ours and not ours[word].is_flag else word[len(name) :].removeprefix("=")
        if name in ("-j", "--jobs") and name in ours and re.fullmatch(r"0|[-+][0-9]+|[0-9]+%", value):
            problem = f"{name} {value}: GNU parallel's counts that are relative to the CPUs are not supported"
            raise InvalidRequest(f"{problem}\nGive a number, or leave it out to use every worker.")
        if name not in ours and name in _FOR_NEW_NODES:
            raise InvalidRequest(
                f"{name}: `submit` uses the nodes of a cluster that is up, and --on NODE picks one of them\n"
                f"For nodes that last only for this job, use `clusterctl run {name} ...` instead.{hint}"
            )
        if name not in ours and name in _ADVICE:
            problem = f"{name} is an option of GNU parallel that clusterctl does not have"
            raise InvalidRequest(f"{problem}\n{_ADVICE[name]}{hint}")
