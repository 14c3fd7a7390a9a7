"""Completion scripts, which know the commands and options, and ask `--complete` for values."""

import contextlib
import shlex
from collections.abc import Callable, Sequence

from typer.core import TyperArgument, TyperOption

from clusterctl.cli.parsing import Command, describe, spellings_of
from clusterctl.cli.views.terminal import one_line
from clusterctl.errors import InvalidRequest

_BASH = r"""# Written by `clusterctl --completion bash`. Source it, or install it for bash-completion.
_clusterctl() {
    local line=${COMP_LINE:0:COMP_POINT} names= words value
    read -ra words <<<"$line"  # COMP_WORDS is also split at every : = and @.
    [[ $line == *[[:space:]] ]] && words+=("")
    local last=${words[${#words[@]}-1]}
    COMPREPLY=()
    if ((${#words[@]} == 2)); then
        names="%(commands)s --help --version"
    elif [[ $last == -* && $last != *=* && $line != *" -- "* && $line != *" ::: "* ]]; then
        case ${words[1]} in
%(options)s
        esac
    else
        while IFS=$'\t' read -r value _; do
            COMPREPLY+=("${value:${#last}-${#2}}")
        done < <(clusterctl --complete "${words[@]:1}" 2>/dev/null)
        return
    fi
    COMPREPLY=($(compgen -W "$names" -- "$last"))
}
complete -o default -F _clusterctl clusterctl
"""

_ZSH = r"""#compdef clusterctl
# Written by `clusterctl --completion zsh`. Put it in a folder of $fpath, as _clusterctl.
local -a choices
local line
if ((CURRENT == 2)); then
    choices=(
%(commands)s
    )
elif [[ $PREFIX == -* && $PREFIX != *=* ]] && ((${words[(i)(--|:::)]} >= CURRENT)); then
    case $words[2] in
%(options)s
    esac
else
    for line in ${(f)"$(clusterctl --complete "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)"}; do
        choices+=("${${line//:/\\:}/$'\t'/:}")
    done
fi
_describe clusterctl choices || _files
"""

_FISH = r"""# Written by `clusterctl --completion fish`. Put it in ~/.config/fish/completions/.
function __clusterctl_in
    set -l words (commandline -opc)
    test "$words[2]" = "$argv[1]"; and not contains -- -- $words; and not contains -- ::: $words
end

function __clusterctl_has_values
    set -l words (commandline -opc) (commandline -ct)
    set -g __clusterctl_values
    set -q words[3]; and set __clusterctl_values (clusterctl --complete $words[2..-1] 2>/dev/null)
    set -q __clusterctl_values[1]
end

complete -c clusterctl -n __clusterctl_has_values -fa '$__clusterctl_values'
%(commands)s
%(options)s
"""


def script(shell: str, commands: Sequence[Command]) -> str:
    """Return the completion script for that shell."""
    writers: dict[str, Callable[[Sequence[Command]], str]] = {"bash": _bash, "zsh": _zsh, "fish": _fish}
    if shell not in writers:
        raise InvalidRequest("--completion takes bash, zsh or fish")
    return writers[shell](commands)


def values(command: Command, words: Sequence[str]) -> list[str]:
    """List what the last word could become, each with any description after a tab. With none, shells offer files."""
    *before, last = words
    start = ""
    if last.startswith("--") and "=" in last:
        name, _, last = last.partition("=")
        before, start = [*before, name], f"{name}="
    options, arguments, tail, unfinished = command.sort(before)
    parameter: TyperOption | TyperArgument | None = unfinished
    if not unfinished and tail.command is None and not tail.items and not last.startswith("-"):
        places = enumerate(command.arguments)
        parameter = next((argument for n, argument in places if n == len(arguments) or argument.nargs == -1), None)
    if parameter:
        with contextlib.suppress(InvalidRequest), command.make_context("", options, resilient_parsing=True) as context:
            items = parameter.shell_complete(context, last)
            return [f"{start}{one_line(item.value)}\t{one_line(item.help or '')}".rstrip() for item in items]
    return []


def _purpose(command: Command) -> str:
    return describe(command).paragraphs[0].removesuffix(".")


def _spellings(command: Command) -> list[tuple[str, str]]:
    """List the spellings of a command's options, each with the first sentence of its help."""
    shown = [option for option in command.options if not option.hidden]
    meanings = [(option.help or "").partition(". ")[0].removesuffix(".") for option in shown]
    pairs = [(name, meaning) for option, meaning in zip(shown, meanings, strict=True) for name in spellings_of(option)]
    return [*pairs, ("--help", "Show the help")]


def _bash(commands: Sequence[Command]) -> str:
    cases = [f'{" " * 8}{each.name}) names="{" ".join(dict(_spellings(each)))}" ;;' for each in commands]
    return _BASH % {"commands": " ".join(str(command.name) for command in commands), "options": "\n".join(cases)}


def _zsh(commands: Sequence[Command]) -> str:
    cases = []
    for command in commands:
        choices = [" " * 8 + shlex.quote(f"{spelling}:{meaning}") for spelling, meaning in _spellings(command)]
        cases += [f"    {command.name}) choices=(", *choices, "    ) ;;"]
    names = [" " * 8 + shlex.quote(f"{command.name}:{_purpose(command)}") for command in commands]
    return _ZSH % {"commands": "\n".join(names), "options": "\n".join(cases)}


def _fish(commands: Sequence[Command]) -> str:
    names = [
        f"complete -c clusterctl -n '__clusterctl_in \"\"' -fa {command.name} -d {shlex.quote(_purpose(command))}"
        for command in commands
    ]
    options = [
        f"complete -c clusterctl -n '__clusterctl_in {command.name}' "
        f"{'-l' if spelling.startswith('--') else '-s'} {spelling.lstrip('-')} -d {shlex.quote(meaning)}"
        for command in commands
        for spelling, meaning in _spellings(command)
    ]
    return _FISH % {"commands": "\n".join(names), "options": "\n".join(options)}
