"""The options of `submit`, `run`, `retry`, `wait` and `results` that say where the results go."""

import os
from typing import Annotated, NamedTuple

from clusterctl.cli.declaring import results_option
from clusterctl.cli.views.saving import check_writable, extension
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.request import TABLE_FORMATS, Request


class ReportFlags(NamedTuple):
    """Where the results go."""

    output: Annotated[
        str | None,
        results_option("-o --output FILE", "Save the table (.csv, .tsv, .jsonl) or value (.npy, .json, .pkl)."),
    ] = None
    junit: Annotated[str | None, results_option("--junit FILE", "Write a JUnit XML report.")] = None
    verbatim: Annotated[
        bool, results_option("--verbatim", "Put no apostrophe before text that looks like a formula.")
    ] = False


Tag = Annotated[bool, results_option("--tag", "Show each line at once, after its task's inputs.")]


def with_report(request: Request, flags: ReportFlags, *, tag: bool = False) -> Request:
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
    output, junit = request.report.files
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


def _destination(path: str, option: str) -> str:
    if not os.path.basename(path) or path == "-":
        raise InvalidRequest(f"{option}: {path!r} does not name a file")
    return os.path.abspath(path)
