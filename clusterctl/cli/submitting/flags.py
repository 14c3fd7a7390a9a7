"""The options of `submit`, `run`, `retry`, `wait` and `results`, as they are typed."""

from typing import Annotated, NamedTuple

import typer

from clusterctl.cli.options import under
from clusterctl.cli.suggestions import complete_jobs, complete_nodes, complete_targets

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
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and print the tasks, and run nothing.")]


class WorkFlags(NamedTuple):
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
    out: Annotated[
        list[str] | None, under("Files", "--out", "TEMPLATE", "A file that each task must write. May be a glob.")
    ] = None
    send: Annotated[
        list[str] | None, under("Files", "--send", "PATH", "Send this too, though the project ignores it.")
    ] = None
    stdin: Annotated[bool, under("Files", "--stdin", None, "Pass what is piped in to the one command.")] = False
    returns: Annotated[
        str | None, under("Control", "--returns", "TYPE", "The dtype and shape of the value, as in 'float32[3]'.")
    ] = None
    pure: Annotated[
        bool, under("Control", "--pure", None, "Equal tasks share one run, and a lost value is computed again.")
    ] = False


class ControlFlags(NamedTuple):
    name: Annotated[str | None, under("Control", "--name", "NAME", "A name to use for the job's id.")] = None
    env: Annotated[
        list[str] | None, under("Control", "--env", "NAME[=VALUE]", "Set a variable, or pass on one of yours.")
    ] = None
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
    gpus: Annotated[int | None, under("Resources", "--gpus", "N", "GPUs for each task.", min=0, max=_MOST)] = None
    memory: Annotated[
        str | None, under("Resources", "--memory", "SIZE", "Reserved for each task, which is killed past it.")
    ] = None
    on: Annotated[
        str | None,
        under("Resources", "--on", "NODE", "Only on this node, or worker index.", autocompletion=complete_nodes),
    ] = None
    priority: Annotated[
        int | None,
        under("Resources", "--priority", "N", "Higher runs first.", min=-_MOST_PRIORITY, max=_MOST_PRIORITY),
    ] = None
    max_parallel: Annotated[
        int | None,
        under("Resources", "-j --jobs --max-parallel", "N", "Run at most N tasks at once.", min=1, max=_MOST),
    ] = None


class ReportFlags(NamedTuple):
    output: Annotated[
        str | None,
        under("Results", "-o --output", "FILE", "Save the table (.csv, .tsv, .jsonl) or value (.npy, .json, .pkl)."),
    ] = None
    junit: Annotated[str | None, under("Results", "--junit", "FILE", "Write a JUnit XML report.")] = None
    verbatim: Annotated[
        bool, under("Results", "--verbatim", None, "Put no apostrophe before text that looks like a formula.")
    ] = False


Tag = Annotated[bool, under("Results", "--tag", None, "Show each line at once, after its task's inputs.")]
