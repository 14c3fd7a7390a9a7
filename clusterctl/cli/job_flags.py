"""The options of `submit` and `run` that say what the tasks are, and the request that they make.

Everything here is checked without a cluster. `control_flags.py` and `report_flags.py` have the options that `retry` can
change.
"""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from clusterctl.base.limits import GIB, MIB, STREAM_BYTES
from clusterctl.base.units import parse_size
from clusterctl.cli.declaring import (
    argument,
    control_option,
    environment_option,
    files_option,
    many_tasks_option,
    option,
)
from clusterctl.cli.parsing import Tail
from clusterctl.cli.shared_flags import MOST
from clusterctl.cli.suggestions import complete_targets
from clusterctl.client.options import data_path, requirements_path
from clusterctl.data.declarations import parse_returns
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import ARTIFACT, CHECKPOINT, INTO, REPORT, DataSet, Options, Output
from clusterctl.sweep.request import (
    ALL_NODES,
    ALL_WORKERS,
    FUNCTION_NAME,
    TORCHRUN,
    Request,
    Sources,
    given_options,
)

Arguments = Annotated[
    list[str] | None,
    argument(
        "FUNCTION [ARGUMENT]",
        "module:function or file.py:function, then positional and NAME=VALUE arguments. @7.3 is a handle.",
        complete_targets,
    ),
]
Detach = Annotated[bool, option("--detach", "Print the job's id and do not wait.")]
DryRun = Annotated[bool, option("--dry-run", "Check and print the tasks, and run nothing.")]


class WorkFlags(NamedTuple):
    """What the tasks are, which `retry` cannot change."""

    shell: Annotated[bool, option("--shell", "The argument is a script for bash, with pipefail.")] = False
    each: Annotated[
        list[str] | None,
        many_tasks_option("--each FILE", "A task for each row of a table, JSON line or line. `-` is stdin."),
    ] = None
    each_format: Annotated[
        str | None,
        many_tasks_option("--each-format FORMAT", "csv, tsv, xlsx, jsonl or lines. By default, by extension."),
    ] = None
    no_header: Annotated[
        bool, many_tasks_option("--no-header", "The table's first line is a row. Its columns are {1}, {2}...")
    ] = False
    null: Annotated[bool, many_tasks_option("-0 --null", "The items of --each end with NUL.")] = False
    grid: Annotated[
        list[str] | None,
        many_tasks_option("--grid NAME=VALUES", "A task for each value, as in lr=0.1,0.01 or seed=1..5."),
    ] = None
    batch: Annotated[
        int | None,
        many_tasks_option("--batch N", "Give a command N items at once.", min=1, max=MOST),
    ] = None
    commands: Annotated[
        str | None, many_tasks_option("--commands FILE", "Run each line as a script, as --shell does. `-` is stdin.")
    ] = None
    follow: Annotated[
        bool, many_tasks_option("--follow", "Start tasks as the lines of --each or --commands arrive.")
    ] = False
    pipe: Annotated[
        bool,
        many_tasks_option("--pipe", "Cut stdin at line ends, and give each block to a command."),
    ] = False
    block: Annotated[str | None, many_tasks_option("--block SIZE", "The size of those blocks. By default 1M.")] = None
    allow_empty: Annotated[
        bool,
        many_tasks_option("--allow-empty", "Having no input is a success, with no tasks."),
    ] = False
    keep_order: Annotated[
        bool, many_tasks_option("-k --keep-order", "No effect: output is in input order already.")
    ] = False
    all_workers: Annotated[
        bool,
        many_tasks_option("--all-workers", "A gang: one task on each worker, together."),
    ] = False
    all_nodes: Annotated[bool, many_tasks_option("--all-nodes", "A gang: one task on each node, together.")] = False
    torchrun: Annotated[
        bool, many_tasks_option("--torchrun", "A gang as torchrun starts it: a rank for each GPU, or worker.")
    ] = False
    out: Annotated[
        list[str] | None, files_option("--out TEMPLATE", "A file that each task must write. May be a glob.")
    ] = None
    artifact: Annotated[
        list[str] | None, files_option("--artifact GLOB", "Files to bring back whatever the outcome, if any.")
    ] = None
    junit_from: Annotated[
        list[str] | None, files_option("--junit-from GLOB", "Artifacts whose test cases go into --junit.")
    ] = None
    checkpoint: Annotated[
        list[str] | None, files_option("--checkpoint TEMPLATE", "A file or folder from which a later attempt goes on.")
    ] = None
    data: Annotated[
        list[str] | None, files_option("--data NAME=PATH", "Read-only files of any size, as {NAME} or NAME=.")
    ] = None
    into: Annotated[
        str | None, files_option("--into TEMPLATE", "Give each task a copy, and put all that it writes here.")
    ] = None
    eager: Annotated[
        bool, files_option("--eager", "Send all files and packages first, and not as tasks open them.")
    ] = False
    send: Annotated[
        list[str] | None, files_option("--send PATH", "Send this ahead. It may be a glob, with placeholders.")
    ] = None
    stdin: Annotated[bool, files_option("--stdin", "Pass what is piped in to the one command.")] = False
    returns: Annotated[
        str | None, control_option("--returns TYPE", "The dtype and shape of the value, as in 'float32[3]'.")
    ] = None
    ok_status: Annotated[
        list[str] | None, control_option("--ok-status N", "Count this exit status as success too, as in 5 or 1,5.")
    ] = None
    pure: Annotated[
        bool, control_option("--pure", "Equal tasks share one run, and a lost value is computed again.")
    ] = False


JobRequirements = Annotated[
    str | None,
    environment_option("-r --requirements FILE", "Requirements, pyproject.toml, a lock file or a PEP 723 script."),
]


def request_for(words: Sequence[str], tail: Tail, work: WorkFlags) -> Request:
    if work.commands is not None:
        words, work = ["{}"], _as_each(work.commands, words, tail, work)
    target, words = _what_to_run(words, tail, shell=work.shell)
    if target and work.out and any("{out}" in word for word in words):
        advice = "Have the function build the name that --out gives from its own arguments."
        raise InvalidRequest(f"{{out}}: only a command has placeholders\n{advice}")
    sources = Sources(
        each=work.each or (),
        each_format=work.each_format,
        null=work.null,
        grids=work.grid or (),
        items=tail.items,
        marks=tail.marks,
        no_header=work.no_header,
        batch=work.batch or 0,
        follow=work.follow,
        allow_empty=work.allow_empty,
    )
    sources = sources._replace(block=_block(work, target, sources))
    many = sources.has_rows or work.pipe
    if work.follow and (len(sources.each) != 1 or sources.grids or sources.items):
        raise InvalidRequest(
            "--follow: it needs one --each or --commands, and no other source\nFor stdin, add --each -."
        )
    if work.batch and (target or not many):
        raise InvalidRequest(
            "--batch: it needs a command, and items for it\nPut the command after --, then ::: ITEM..."
        )
    if work.stdin and (target or many or work.all_workers or work.all_nodes or work.torchrun):
        raise InvalidRequest("--stdin: it is for one command with no items\nFor a task a line, use --each - instead.")
    if len(work.checkpoint or ()) > 1:
        raise InvalidRequest("--checkpoint: a task has only one\nName the folder that holds them all.")
    return Request(
        folder=_here(),
        target=target,
        words=words,
        shell=work.shell,
        sources=sources,
        gang=_gang(work, sources),
        outs=work.out or (),
        sends=[os.path.abspath(path) for path in work.send or () if os.path.exists(path)],
        send_patterns=[path for path in work.send or () if not os.path.exists(path)],
        eager=work.eager,
        options=Options(
            pure=work.pure,
            torchrun=work.torchrun,
            returns=_returns(work.returns, target),
            ok_statuses=_ok_statuses(work.ok_status or (), target),
        ),
        stdin="" if work.stdin else None,
        extras=[
            *(Output(text, role=ARTIFACT) for text in work.artifact or ()),
            *(Output(text, role=REPORT) for text in work.junit_from or ()),
            *([Output(work.into, role=INTO)] if work.into else []),
            *(Output(text, role=CHECKPOINT) for text in work.checkpoint or ()),
        ],
        data=_data_sets(work.data or ()),
    )


def with_requirements(request: Request, path: str | None) -> Request:
    """Apply `-r`. What is not given stays as the request has it."""
    return request if path is None else request._replace(requirements=requirements_path(path, "-r"))


def check_for_stream(request: Request, others: Mapping[str, object]) -> None:
    """Refuse what needs a job to be whole, or to outlast its command. `others` has further such options' values."""
    excluded = {
        "--batch": request.sources.batch,
        "--junit": request.report.junit,
        "--on-done": request.on_done,
        "--cache": request.cache,
        "--pure": request.options.pure,
        request.gang: request.gang,
        **others,
    }
    if request.sources.is_stream and (given := given_options(excluded)):
        flag = "--follow" if request.sources.follow else "--pipe"
        advice = "Leave out --follow if the input has an end." if request.sources.follow else "Leave it out."
        raise InvalidRequest(f"{flag} runs tasks as its input arrives, so it excludes {given[0]}\n{advice}")


def _as_each(path: str, words: Sequence[str], tail: Tail, work: WorkFlags) -> WorkFlags:
    """Spell `--commands FILE` as the flags that make each line a script."""
    if words or tail.command or tail.items or work.each or work.each_format or work.grid or work.batch or work.pipe:
        raise InvalidRequest(
            "--commands: its lines are the tasks, so it takes no other command or source\n"
            "To fill a command with lines, use --each FILE."
        )
    return work._replace(shell=True, each=[path], each_format="lines")


def _block(work: WorkFlags, target: str, sources: Sources) -> int:
    """Give the size of the blocks of `--pipe`, or 0 without that."""
    if not work.pipe:
        if work.block is not None:
            raise InvalidRequest("--block: it is the size of the blocks of --pipe\nAdd --pipe.")
        return 0
    if target or sources.has_rows or work.stdin or work.follow or work.null:
        raise InvalidRequest(
            "--pipe: it gives lines of stdin to a command, and takes no other source\n"
            "Write it like `clusterctl submit --pipe -- grep x <big.txt`."
        )
    size = MIB if work.block is None else parse_size(work.block, "--block")
    if size > STREAM_BYTES:
        raise InvalidRequest(
            f"--block {work.block}: a block is held in memory, so it is at most {STREAM_BYTES // GIB}G"
        )
    return size


def _ok_statuses(entries: Sequence[str], target: str) -> list[int]:
    if entries and target:
        raise InvalidRequest("--ok-status: only a command has an exit status")
    statuses = [word.strip() for entry in entries for word in entry.split(",")]
    for status in statuses:
        if not re.fullmatch(r"[0-9]{1,3}", status) or int(status) > 255:
            raise InvalidRequest(f"--ok-status: {status!r} is no exit status\nGive a number from 0 to 255.")
    return sorted(set(map(int, statuses)))


def _what_to_run(words: Sequence[str], tail: Tail, *, shell: bool) -> tuple[str, list[str]]:
    """Give the target, if it is a function, and its arguments or the command."""
    everything = [*words, *(tail.command or ())]
    if not everything:
        raise InvalidRequest("there is nothing to run\nName a function as file.py:function, or a command after --.")
    if shell and len(everything) > 1:
        raise InvalidRequest(f"--shell takes one script, not {len(everything)} words\nPut it all in single quotes.")
    is_function = words and FUNCTION_NAME.fullmatch(words[0])
    if not shell and not is_function and _is_script(everything[0]):
        raise InvalidRequest(
            f"{everything[0]!r} is one word, and no program has that name\n"
            f"To run it in a shell, write --shell {shlex.quote(' '.join(everything))}."
        )
    if shell or not words:
        return "", everything
    target = words[0]
    if not is_function:
        function = f"{target}:FUNCTION" if target.endswith(".py") else "module:function or file.py:function"
        raise InvalidRequest(f"{target!r} does not name a function\nWrite {function}, or put -- before a command.")
    return target, everything[1:]


def _is_script(program: str) -> bool:
    """Tell a quoted command line from a program's name. A path with spaces may be one that only hosts have."""
    text = re.sub(r"\{[^{}]*\}", "x", program)
    is_path = "/" in text.partition(" ")[0] and "/" in text.rpartition(" ")[2]
    return bool(re.search(r"[|;&<>]" if is_path else r"[|;&<>\s]", text)) and not shutil.which(program)


def _gang(work: WorkFlags, sources: Sources) -> str:
    chosen = {ALL_WORKERS: work.all_workers, ALL_NODES: work.all_nodes, TORCHRUN: work.torchrun}
    gang, *others = given_options(chosen) or [""]
    if others:
        raise InvalidRequest(f"{gang} excludes {others[0]}\nLeave out one of them.")
    if gang and sources.has_rows:
        raise InvalidRequest(f"{gang} excludes --each, --grid and :::\nLet each rank choose its share of the inputs.")
    return gang


def _here() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise InvalidRequest("the current folder no longer exists") from None


def _data_sets(entries: Sequence[str]) -> list[DataSet]:
    data: dict[str, DataSet] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if not path:
            raise InvalidRequest(
                f"--data {entry}: it needs a name and a path\nWrite it like --data images=/mnt/images."
            )
        if not name.isidentifier():
            raise InvalidRequest(f"--data {entry}: a name is letters, digits and _, and does not begin with a digit")
        if name in data or name == "out":
            raise InvalidRequest(f"--data {name}: that name is taken\nChoose another.")
        data[name] = DataSet(name, data_path(path))
    return list(data.values())


def _returns(text: str | None, target: str) -> list[str]:
    if text is None:
        return []
    if not target:
        raise InvalidRequest("--returns: a command has no value")
    parse_returns(text)
    return [text.strip()]
