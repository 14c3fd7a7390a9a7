"""A request is what a command line asked for, as it is kept with its job for `wait`, `results` and `retry`.

These are stored formats: add fields only at the end, with defaults.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import DataSet, NodeSpec, Options, Output, Settings

FORMAT = 1
TABLE_FORMATS = ("csv", "tsv", "jsonl")
ALL_WORKERS, ALL_NODES, TORCHRUN = "--all-workers", "--all-nodes", "--torchrun"

MARKS = (":::", ":::+", "::::", "::::+")
# A function, as module:function or file.py:function.
FUNCTION_NAME = re.compile(r"(.+\.py|[\w.-]+):([\w.]+)", re.DOTALL)


def names_a_file(mark: str) -> bool:
    """Say whether the words after a mark such as `:::` or `::::+` are files of items, rather than items."""
    return mark.startswith("::::")


def given_options(options: Mapping[str, object]) -> list[str]:
    """Name those of the options that have a value."""
    return [name for name, value in options.items() if value]


class Sources(NamedTuple):
    """The inputs of a job with many tasks, as they were typed."""

    each: Sequence[str] = ()
    each_format: str | None = None
    null: bool = False
    grids: Sequence[str] = ()
    items: Sequence[Sequence[str]] = ()
    stdin: bytes = b""  # Unlike a file, it cannot be read again.
    marks: Sequence[str] = ()  # The word before each group of items, unless they are all `:::`.
    no_header: bool = False
    batch: int = 0
    follow: bool = False
    block: int = 0  # With --pipe, the size of a block in bytes.
    allow_empty: bool = False

    @property
    def is_stream(self) -> bool:
        return self.follow or bool(self.block)

    @property
    def has_rows(self) -> bool:
        return bool(self.each or self.grids or self.items)

    @property
    def files(self) -> list[str]:
        """The files that are read, with `-` for stdin."""
        listed = zip(self.marks, self.items, strict=False)
        return [*self.each, *(path for mark, group in listed if names_a_file(mark) for path in group)]


class Report(NamedTuple):
    """Where the results go. The paths are absolute, or empty."""

    output: str = ""
    junit: str = ""
    tag: bool = False
    verbatim: bool = False

    @property
    def files(self) -> tuple[str, str]:
        return self.output, self.junit


class Private(NamedTuple):
    """The cluster that `run` started, which `retry` starts again."""

    members: Sequence[NodeSpec]
    settings: Settings
    min_nodes: int | None


class NamedFileStamp(NamedTuple):
    """How a file that a command names was at submission."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: str) -> "NamedFileStamp":
        try:
            stat = os.stat(path)
        except OSError:
            return cls(path, -1, 0)
        return cls(path, stat.st_size, stat.st_mtime_ns)


class Request(NamedTuple):
    """All that was asked for, and what was found out about it while submitting."""

    format: int = FORMAT
    folder: str = ""  # It is empty for a job that did not come from `submit`, `run` or `retry`.
    target: str = ""
    words: Sequence[str] = ()  # The target's arguments, or with no target the command.
    shell: bool = False
    sources: Sources = Sources()
    gang: str = ""
    name: str = ""
    variables: Sequence[str] = ()
    outs: Sequence[str] = ()
    sends: Sequence[str] = ()
    options: Options = Options()
    report: Report = Report()
    private: Private | None = None
    # The rest is found out while submitting.
    many: bool = False
    columns: Sequence[str] = ()  # The names of the cells in each call's label.
    bare: Sequence[int] = ()  # The columns that are items.
    stamps: Sequence[NamedFileStamp] = ()
    stdin: str | None = None  # With --stdin, the key of the tree of the data once that has been read.
    # Format 1 ends here.
    extras: Sequence[Output] = ()  # The templates of its artifacts, test reports and checkpoint.
    data: Sequence[DataSet] = ()
    after: Sequence[int] = ()
    cache: bool = False
    digest: str = ""  # Of the files of --data and --send (`batch/reuse.py`).
    retry_of: int = 0
    sync: str = ""  # SYNC, NO_SYNC, or empty.
    requirements: str = ""
    environment: str = ""  # A digest of which Python and variables it was submitted with, and what `-r` gave.
    away: bool = False  # It was submitted from another machine than the head's, where its outputs wait.
    secrets: Sequence[str] = ()  # Only their names.
    on_done: str = ""
    typed_variables: Sequence[str] = ()  # Those given as NAME=VALUE, so their values may have placeholders.
    eager: bool = False
    send_patterns: Sequence[str] = ()  # The entries of --send that are globs or have placeholders, as typed.
    clean_env: bool = False
    names_a_value: bool = False  # It is only the name of a kept value, which goes with it.
    commit: str = ""  # git had this checked out...
    has_changes: bool = False  # ...and tracked files differed from it.
    listing: bytes = b""  # With no copy of the folder, this says how its files were (`batch/provenance.py`).

    @property
    def is_command(self) -> bool:
        return bool(self.words) and not self.target
