"""These are the options of `submit`, `run`, `retry`, `wait` and `results`, and the request that they make.

Everything here is checked without a cluster.
"""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import typer

from clusterctl.base.limits import SECRET_CHARACTERS
from clusterctl.cli.options import under
from clusterctl.cli.parsing import TARGET, Tail
from clusterctl.cli.suggestions import complete_jobs, complete_nodes, complete_targets
from clusterctl.cli.views import terminal
from clusterctl.cli.views.saving import check_writable, extension
from clusterctl.client.options import check_for_gang, data_path, merged, requirements_path, with_variables
from clusterctl.data.declarations import parse_returns
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import ARTIFACT, CHECKPOINT, HEAD, INTO, NO_SYNC, REPORT, SYNC, DataSet, Options, Output
from clusterctl.sweep.request import ALL_NODES, ALL_WORKERS, TABLE_FORMATS, TORCHRUN, Request, Sources

# Beyond these, a number is a mistake, and would not fit in a message.
_MOST = 1_000_000
_MOST_PRIORITY = 10_000


Job = Annotated[
    str, typer.Argument(metavar="JOB", help="A job's number or name, or `last`.", autocompletion=complete_jobs)
]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FUNCTION [ARGUMENT]",
        help="module:function or file.py:function, then positional and NAME=VALUE arguments. @7.3 is a handle.",
        autocompletion=complete_targets,
    ),
]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id and do not wait.")]
Priority = Annotated[
    int | None, under("Resources", "--priority", "N", "Higher runs first.", min=-_MOST_PRIORITY, max=_MOST_PRIORITY)
]
MaxParallel = Annotated[
    int | None, under("Resources", "-j --jobs --max-parallel", "N", "Run at most N tasks at once.", min=1, max=_MOST)
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and print the tasks, and run nothing.")]


class WorkFlags(NamedTuple):
    """These say what the tasks are, which `retry` cannot change."""

    shell: Annotated[bool, typer.Option("--shell", help="The argument is a script for bash, with pipefail.")] = False
    each: Annotated[
        list[str] | None,
        under("Many tasks", "--each", "FILE", "A task for each row of a table, JSON line or line. `-` is stdin."),
    ] = None
    each_format: Annotated[
        str | None,
        under("Many tasks", "--each-format", "FORMAT", "csv, tsv, xlsx, jsonl or lines. By default, by extension."),
    ] = None
    no_header: Annotated[
        bool, under("Many tasks", "--no-header", None, "The table's first line is a row. Its columns are {1}, {2}...")
    ] = False
    null: Annotated[bool, under("Many tasks", "-0 --null", None, "The items of --each end with NUL.")] = False
    grid: Annotated[
        list[str] | None,
        under("Many tasks", "--grid", "NAME=VALUES", "A task for each value, as in lr=0.1,0.01 or seed=1..5."),
    ] = None
    batch: Annotated[
        int | None, under("Many tasks", "--batch", "N", "Give a command N items at once.", min=1, max=_MOST)
    ] = None
    all_workers: Annotated[
        bool, under("Many tasks", "--all-workers", None, "A gang: one task on each worker, together.")
    ] = False
    all_nodes: Annotated[bool, under("Many tasks", "--all-nodes", None, "A gang: one task on each node, together.")] = (
        False
    )
    torchrun: Annotated[
        bool, under("Many tasks", "--torchrun", None, "A gang as torchrun starts it: a rank for each GPU, or worker.")
    ] = False
    out: Annotated[
        list[str] | None, under("Files", "--out", "TEMPLATE", "A file that each task must write. May be a glob.")
    ] = None
    artifact: Annotated[
        list[str] | None, under("Files", "--artifact", "GLOB", "Files to bring back whatever the outcome, if any.")
    ] = None
    junit_from: Annotated[
        list[str] | None, under("Files", "--junit-from", "GLOB", "Artifacts whose test cases go into --junit.")
    ] = None
    checkpoint: Annotated[
        list[str] | None,
        under("Files", "--checkpoint", "TEMPLATE", "A file or folder from which a later attempt goes on."),
    ] = None
    data: Annotated[
        list[str] | None, under("Files", "--data", "NAME=PATH", "Read-only files of any size, as {NAME} or NAME=.")
    ] = None
    into: Annotated[
        str | None, under("Files", "--into", "TEMPLATE", "Give each task a copy, and put all that it writes here.")
    ] = None
    eager: Annotated[
        bool, under("Files", "--eager", None, "Send all files and packages first, and not as tasks open them.")
    ] = False
    send: Annotated[
        list[str] | None, under("Files", "--send", "PATH", "Send this ahead. It may be a glob, with placeholders.")
    ] = None
    stdin: Annotated[bool, under("Files", "--stdin", None, "Pass what is piped in to the one command.")] = False
    returns: Annotated[
        str | None, under("Control", "--returns", "TYPE", "The dtype and shape of the value, as in 'float32[3]'.")
    ] = None
    pure: Annotated[
        bool, under("Control", "--pure", None, "Equal tasks share one run, and a lost value is computed again.")
    ] = False


class ControlFlags(NamedTuple):
    """These say how the tasks are run."""

    name: Annotated[str | None, under("Control", "--name", "NAME", "A name to use for the job's id.")] = None
    env: Annotated[
        list[str] | None,
        under("Control", "--env", "NAME[=VALUE]", "Set a variable, or pass on one of yours. VALUE takes placeholders."),
    ] = None
    secret: Annotated[
        list[str] | None,
        under(
            "Control", "--secret", "NAME[=VALUE]", "Like --env, but masked in logs, and kept only until the job ends."
        ),
    ] = None
    on_done: Annotated[
        str | None, under("Control", "--on-done", "COMMAND", "A shell command for the head to run when the job ends.")
    ] = None
    after: Annotated[
        list[str] | None,
        under("Control", "--after", "JOB", "Start once this job has succeeded.", autocompletion=complete_jobs),
    ] = None
    cache: Annotated[
        bool, under("Control", "--cache", None, "Skip a task that has succeeded with the same code and inputs.")
    ] = False
    checkpoint_every: Annotated[
        str | None, under("Files", "--checkpoint-every", "TIME", "How often it is copied home. By default 1m.")
    ] = None
    sync: Annotated[
        bool | None,
        under("Environment", "--sync/--no-sync", None, "Your very version of Python on every node, or its own."),
    ] = None
    clean_env: Annotated[
        bool, under("Environment", "--clean-env", None, "Send only the variables that --env and --secret name.")
    ] = False
    retries: Annotated[
        int | None,
        under("Control", "--retries", "N", "Run a task again up to N times if it fails.", min=0, max=_MOST),
    ] = None
    timeout: Annotated[str | None, under("Control", "--timeout", "TIME", "Kill an attempt after this long.")] = None
    fail_fast: Annotated[bool, under("Control", "--fail-fast", None, "The first failure cancels the rest.")] = False
    at_most_once: Annotated[
        bool, under("Control", "--at-most-once", None, "Never start a task twice, even if its node dies.")
    ] = False
    fresh: Annotated[bool, under("Control", "--fresh", None, "A new process for each task.")] = False
    stream: Annotated[
        str | None, under("Control", "--stream", "NAME", "Tasks of one stream run in order, on one worker.")
    ] = None
    cpus: Annotated[
        int | None, under("Resources", "--cpus", "N", "Workers that each task takes. By default 1.", min=1, max=_MOST)
    ] = None
    gpus: Annotated[
        float | None, under("Resources", "--gpus", "N", "GPUs for each task, or a share of one such as 0.25.")
    ] = None
    gpu_memory: Annotated[
        str | None, under("Resources", "--gpu-memory", "SIZE", "Reserve this much of a GPU. It is no limit.")
    ] = None
    memory: Annotated[
        str | None, under("Resources", "--memory", "SIZE", "Reserved for each task, which is killed past it.")
    ] = None
    on: Annotated[
        str | None,
        under("Resources", "--on", "NODE", "Only on this node, or worker index.", autocompletion=complete_nodes),
    ] = None
    priority: Priority = None
    max_parallel: MaxParallel = None


class ReportFlags(NamedTuple):
    """These say where the results go."""

    output: Annotated[
        str | None,
        under("Results", "-o --output", "FILE", "Save the table (.csv, .tsv, .jsonl) or value (.npy, .json, .pkl)."),
    ] = None
    junit: Annotated[str | None, under("Results", "--junit", "FILE", "Write a JUnit XML report.")] = None
    verbatim: Annotated[
        bool, under("Results", "--verbatim", None, "Put no apostrophe before text that looks like a formula.")
    ] = False


JobRequirements = Annotated[
    str | None,
    under("Environment", "-r --requirements", "FILE", "Requirements, pyproject.toml, a lock file or a PEP 723 script."),
]
Tag = Annotated[bool, under("Results", "--tag", None, "Show each line at once, after its task's inputs.")]


_LIKELY_OPTIONS = ("-o", "--out", "--json", "--detach", "--dry-run", "--cluster", "--tag", "--fail-fast", "--timeout")


def request_for(words: Sequence[str], tail: Tail, work: WorkFlags) -> Request:
    target, words = _what_to_run(words, tail, work.shell)
    if stray := next((item for group in tail.items for item in group if item in _LIKELY_OPTIONS), None):
        terminal.notice(f"{stray} comes after :::, so it is an item; options go before :::")
    if target and work.out and any("{out}" in word for word in words):
        advice = "Have the function build the name that --out gives from its own arguments."
        raise InvalidRequest(f"{{out}}: only a command has placeholders\n{advice}")
    sources = Sources(work.each or (), work.each_format, work.null, work.grid or (), tail.items)
    sources = sources._replace(marks=tail.marks, no_header=work.no_header, batch=work.batch or 0)
    many = sources.each or sources.grids or sources.items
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
        options=Options(pure=work.pure, torchrun=work.torchrun, returns=_returns(work.returns, target)),
        stdin="" if work.stdin else None,
        extras=[
            *(Output(text, role=ARTIFACT) for text in work.artifact or ()),
            *(Output(text, role=REPORT) for text in work.junit_from or ()),
            *([Output(work.into, role=INTO)] if work.into else []),
            *(Output(text, role=CHECKPOINT) for text in work.checkpoint or ()),
        ],
        data=_data_sets(work.data or ()),
    )


def with_control(request: Request, flags: ControlFlags) -> Request:
    """Apply the flags. What is not given stays as the request has it."""
    given: dict[str, Any] = {
        name: value
        for name, value in flags._asdict().items()
        if name in Options._fields and value is not None and value is not False
    }
    for name in ("on", "stream"):
        if given.get(name) == "":
            raise InvalidRequest(f"{_flag(name)}: the name is empty")
    if flags.on and re.fullmatch(r"[0-9]{1,9}", flags.on):
        given["on"] = int(flags.on)
    if flags.fail_fast:
        given["round"] = 1
    options = request.options
    # At a retry, one kind of share replaces the other.
    if flags.gpu_memory and flags.gpus is None and options.gpus < 1:
        options = options._replace(gpus=0)
    elif flags.gpus and flags.gpus < 1 and flags.gpu_memory is None:
        options = options._replace(gpu_memory=0)
    options = merged(options, given, _flag)
    if request.gang == ALL_WORKERS and options.gpu_need.cards:
        terminal.notice(
            f"each rank sees only its own GPU, as device 0. For a script that uses LOCAL_RANK, use {TORCHRUN}."
        )
    if request.gang:
        check_for_gang(options, request.gang, _flag)
    if flags.checkpoint_every and not any(output.role == CHECKPOINT for output in request.extras):
        raise InvalidRequest("--checkpoint-every: the job has no --checkpoint")
    if flags.cache and request.gang:
        raise InvalidRequest(f"{request.gang} runs everywhere at once, so it excludes --cache")
    for data in request.data if not flags.after and not request.after else ():  # An earlier job may yet make it.
        if not (os.path.isfile(data.path) or os.path.isdir(data.path)):
            raise InvalidRequest(f"--data {data.name}: there is no file or folder {data.path}")
    typed = dict.fromkeys(request.typed_variables, True)
    typed |= {entry.partition("=")[0]: "=" in entry for entry in flags.env or ()}
    return request._replace(
        typed_variables=[name for name, is_typed in typed.items() if is_typed],
        name=request.name if flags.name is None else _name(flags.name),
        options=options,
        variables=with_variables(request.variables, map(_variable, flags.env or ())),
        secrets=list(dict.fromkeys([*request.secrets, *(entry.partition("=")[0] for entry in flags.secret or ())])),
        on_done=request.on_done if flags.on_done is None else flags.on_done,
        cache=request.cache or flags.cache,
        clean_env=request.clean_env or flags.clean_env,
        sync=request.sync if flags.sync is None else SYNC if flags.sync else NO_SYNC,
    )


def secrets_for(request: Request, typed: Sequence[str] | None) -> list[str]:
    """Give each of a request's secrets as NAME=VALUE, from what was typed or else from the caller's variables."""
    given = {entry.partition("=")[0]: entry for entry in typed or ()}
    secrets = [_variable(given.get(name, name), "--secret") for name in request.secrets]
    for name, value in (secret.split("=", 1) for secret in secrets):
        if len(value) < SECRET_CHARACTERS:
            raise InvalidRequest(f"--secret {name}: its value is {'too short to mask' if value else 'empty'}")
        if any(variable.startswith(f"{name}=") for variable in request.variables):
            raise InvalidRequest(f"--secret {name}: it is also an --env, whose value would stay in the record")
    return secrets


def with_requirements(request: Request, path: str | None) -> Request:
    """Apply `-r`. What is not given stays as the request has it."""
    return request if path is None else request._replace(requirements=requirements_path(path, "-r"))


def with_report(request: Request, flags: ReportFlags, tag: bool = False) -> Request:
    """Apply the flags. What is not given stays as the request has it."""
    report = request.report
    if flags.output is not None:
        report = report._replace(output="" if flags.output == "-" else _destination(flags.output, "-o"))
    if flags.junit is not None:
        report = report._replace(junit=_destination(flags.junit, "--junit"))
    report = report._replace(tag=report.tag or tag, verbatim=report.verbatim or flags.verbatim)
    return request._replace(report=report)


def check_report(request: Request) -> None:
    """Check where the results go, once it is known whether the job has many tasks."""
    output, junit = request.report[:2]
    if output and (request.many or request.is_command) and extension(output) not in TABLE_FORMATS:
        advice = "\nFor a file that the command itself writes, use --out." if request.is_command else ""
        raise InvalidRequest(f"-o {output}: the name of a table must end in .csv, .tsv or .jsonl{advice}")
    inputs = {os.path.realpath(os.path.join(request.folder, path)) for path in request.sources.files}
    for option, path in ("-o", output), ("--junit", junit):
        if path:
            check_writable(path, option)
            if os.path.realpath(path) in inputs:
                raise InvalidRequest(f"{option} {path}: that would overwrite the input of --each\nChoose another name.")
    if output and output == junit:
        raise InvalidRequest(f"-o and --junit both name {output}")


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _what_to_run(words: Sequence[str], tail: Tail, shell: bool) -> tuple[str, list[str]]:
    """Give the target, if it is a function, and its arguments or the command."""
    everything = [*words, *(tail.command or ())]
    if not everything:
        raise InvalidRequest("there is nothing to run\nName a function as file.py:function, or a command after --.")
    if shell and len(everything) > 1:
        raise InvalidRequest(f"--shell takes one script, not {len(everything)} words\nPut it all in single quotes.")
    is_function = words and TARGET.fullmatch(words[0])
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
    gang, *others = [flag for flag, given in chosen.items() if given] or [""]
    if others:
        raise InvalidRequest(f"{gang} excludes {others[0]}\nLeave out one of them.")
    if gang and (sources.each or sources.grids or sources.items):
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


def _destination(path: str, option: str) -> str:
    if not os.path.basename(path) or path == "-":
        raise InvalidRequest(f"{option}: {path!r} does not name a file")
    return os.path.abspath(path)


def _returns(text: str | None, target: str) -> list[str]:
    if text is None:
        return []
    if not target:
        raise InvalidRequest("--returns: a command has no value")
    parse_returns(text)
    return [text.strip()]


def _variable(entry: str, flag: str = "--env") -> str:
    name, equals, _ = entry.partition("=")
    if not name:
        raise InvalidRequest(f"{flag} {entry}: it needs a name\nWrite it like {flag} SEED=1, or {flag} HOME.")
    if not equals and name not in os.environ:
        raise InvalidRequest(f"{flag} {name}: you have no such variable\nExport it, or write {flag} {name}=VALUE.")
    return entry if equals else f"{name}={os.environ[name]}"


def _name(name: str) -> str:
    if not name.strip() or name in (HEAD, "last") or re.fullmatch(r"[0-9]+|.*\.[0-9]+(:[0-9]+)?", name, re.DOTALL):
        raise InvalidRequest(
            f"--name {name!r} could be taken for another id\n"
            "A name is not a number, `head` or `last`, and does not end in a dot and a number."
        )
    return name
