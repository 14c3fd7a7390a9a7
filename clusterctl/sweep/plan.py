"""A plan: a request with its inputs read and checked, which gives the tasks that it stands for.

Whatever can be wrong with a row is found before anything runs, so a job never fails at its last row for a slip in its
table. The rows are gone through once to check them and again to give the tasks, rather than kept as tasks in between,
since there may be a million. A function's rows can be checked only once a runner has described it, in `bind`.
"""

import itertools
import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clusterctl.errors import InvalidRequest
from clusterctl.protocol.signature import Signature
from clusterctl.protocol.stored import INTO, Invocation
from clusterctl.sweep.binding import Binding, Resolver
from clusterctl.sweep.inputs import Inputs, format_for, read_inputs, read_list
from clusterctl.sweep.named import NamedFiles
from clusterctl.sweep.placeholders import columns_in
from clusterctl.sweep.request import NamedFileStamp, Request, Sources, names_a_file
from clusterctl.sweep.sends import Sends
from clusterctl.sweep.sources import Cell, Source, read_path
from clusterctl.sweep.streams import InputStream
from clusterctl.sweep.templates import Template

_WHAT_COLUMNS = 200
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Planned(NamedTuple):
    """One task of a plan, with the cells that label it in the results."""

    invocation: Invocation
    cells: Sequence[Cell]
    variables: tuple[str, ...] = ()  # A function's task has these of its own. A command has them in its argv.
    into: str = ""

    @property
    def label(self) -> bytes:
        return _to_json(self.cells).encode() if self.cells else b""


class JobPlan:
    """A job's tasks to be. Making one reads the inputs and checks the templates, which needs no cluster."""

    def __init__(self, request: Request, row: Source | None = None, number: int = 1) -> None:
        """A stream's plan has no rows. Each `row` gets a plan of its own, as the task of that `number`."""
        self.request = request
        self._first = number
        self.stream = InputStream(request.sources) if request.sources.is_stream and row is None else None
        if self.stream:
            inputs: Inputs | None = self.stream.shape
            self.is_empty = self.stream.is_empty
        else:
            inputs = Inputs([row]) if row else self._read_inputs()
            self.is_empty = inputs is not None and not len(inputs)
        self.inputs = inputs
        if self.is_empty:  # There may not even be a header to check the placeholders against.
            request = Request(folder=request.folder)
        self.template = template = Template(
            () if request.target else request.words,
            inputs,
            shell=request.shell,
            outs=request.outs,
            batch=request.sources.batch,
            extras=request.extras,
            data=request.data,
            variables=[entry for entry in request.variables if entry.partition("=")[0] in request.typed_variables],
            cpus=request.options.cpus,
        )
        # All tasks have these variables alike.
        self.variables = [entry for entry in request.variables if entry.partition("=")[0] not in template.variables]
        self.named = NamedFiles(request)
        if request.is_command:
            template.check()
        self._sends = sends = Sends(request, inputs)
        if sends.per_task:  # Refuse now a pattern that matches nothing for some task.
            for number, cells in enumerate(template.tasks(), start=self._first):
                sends.own(cells, number)
        columns = inputs.columns if inputs else ()
        self.request = self.request._replace(
            sends=list(dict.fromkeys([*self.request.sends, *sends.shared])),
            many=bool(inputs or request.gang),
            columns=["block"] if request.sources.block else columns,
            bare=inputs.bare if inputs else (),
            stamps=[NamedFileStamp.of(path) for path in self.named.shared_inputs()],
        )
        self.notices = [*(inputs.notices if inputs else ()), *self.template.notices]

    @property
    def what(self) -> str:
        """The job's name in lists of jobs."""
        request = self.request
        text = request.words[0] if request.shell else shlex.join(filter(None, [request.target, *request.words]))
        return text if len(text) <= _WHAT_COLUMNS else f"{text[: _WHAT_COLUMNS - 1]}…"

    def bind(self, described: str, resolve: Resolver) -> Binding:
        """Bind the inputs to the function's signature, and check the outputs that its arguments then name."""
        request, template = self.request, self.template
        signature = Signature.from_json(described)
        data = template.data_arguments(signature)
        columns = enumerate(self.inputs.columns if self.inputs else ())
        in_variables = [name for column, name in columns if column in columns_in(template.variables.values())]
        binding = Binding(signature, request.target, request.words, self.inputs, resolve, data, in_variables)
        if request.outs or request.extras or template.variables:
            template.check(binding.texts(template.output_columns, template.arguments))
            binding.notices += template.notices
        return binding

    def first_variables(self) -> list[str]:
        """Give the first task's own variables, which a function's module may need in order to be imported."""
        cells = next(self.template.tasks(), None)
        return [] if cells is None else self.template.filled_variables(cells, 1)

    def tasks(self, binding: Binding | None, ranks: int = 0) -> Iterator[Planned]:
        """Give the tasks, which for a function needs its `binding`. A gang has the same one for each rank."""
        template, has_outputs = self.template, self.request.outs or self.request.extras
        if ranks > 1 and not all(template.globs):
            out = self.request.outs[template.globs.index(False)]
            raise InvalidRequest(f"--out: all {ranks} ranks would write {out!r}\nUse a glob, and a name for each rank.")
        calls = binding.rows() if binding else itertools.repeat(None)
        texts = binding.texts(template.output_columns, template.arguments) if binding and has_outputs else None
        for number, (cells, call) in enumerate(zip(template.tasks(), calls, strict=False), start=self._first):
            filling = next(texts) if texts else cells
            argv, outs = template.expand(filling, number) if has_outputs or not call else ((), ())
            outputs = template.outputs(cells, outs) if has_outputs else ()
            into = next((self._into(output.pattern) for output in outputs if output.role == INTO), "")
            if into:
                outputs = [output for output in outputs if output.role != INTO]
            invocation = Invocation(
                [os.fsencode(word) for word in argv],
                _to_json(call[:2]) if call else "",
                outputs,
                [*self.named.own(cells, argv), *self._sends.own(cells, number)],
            )
            if named := self.named.own_inputs(cells, invocation, awaited=self.may_lack_inputs):
                invocation = invocation._replace(named=named)
            variables = tuple(template.filled_variables(cells, number)) if call and template.variables else ()
            yield from itertools.repeat(Planned(invocation, call.cells if call else cells, variables, into), ranks or 1)

    @property
    def may_lack_inputs(self) -> bool:
        """Say whether the job waits for others, which may yet make the files that it names."""
        return bool(self.request.after or self.request.options.stream)

    def commands(self) -> Iterator[str]:
        """Give each command as a line to paste in a shell."""
        for number, cells in enumerate(self.template.tasks(), start=1):
            yield self.template.shown(self.template.expand(cells, number))

    def _into(self, name: str) -> str:
        folder = self.request.folder
        path = os.path.realpath(os.path.join(folder, name))
        if os.path.commonpath([folder, path]) != folder or path == folder:
            raise InvalidRequest(
                f"--into: {name} is not inside the project\nName a folder in it, such as 'runs/{{#}}'."
            )
        return path

    def _read_inputs(self) -> Inputs | None:
        # What comes through a pipe, as from `<(...)`, is kept with the job, since `retry` could not read it again.
        sources = _with_piped_lists(self.request.sources)
        pipes = [path for path in sources.each if _is_pipe(path)]
        pipe = "-" if "-" in pipes or len(pipes) != 1 else pipes[0]
        sources = sources._replace(each=["-" if path == pipe else path for path in sources.each])
        self.request = self.request._replace(sources=sources)

        def stdin() -> bytes:
            if pipe == "-" and not sources.stdin and os.isatty(0):
                print("Type an item a line, then Ctrl-D.", file=sys.stderr)
            data = sources.stdin or read_path(pipe, format_for("-", sources))
            self.request = self.request._replace(sources=sources._replace(stdin=data))
            return data

        try:
            return read_inputs(sources, stdin)
        except MemoryError:
            raise InvalidRequest("the inputs do not fit in memory\nSplit them into several jobs.") from None


def _is_pipe(path: str) -> bool:
    return path == "-" or path.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/fd/"))


def _with_piped_lists(sources: Sources) -> Sources:
    """Replace each pipe after `::::` by its items, as if they had been typed after `:::`."""
    if sources.files.count("-") > 1:
        raise InvalidRequest("-: stdin can be read only once\nPut the other list in a file.")
    marks, items = list(sources.marks), list(sources.items)
    for n, mark in enumerate(marks):
        if names_a_file(mark) and items[n] and _is_pipe(items[n][0]):
            marks[n], items[n] = mark[1:], read_list(items[n][0], null=sources.null).cells[0]
    needs_null = sources.each or marks == list(sources.marks) or any(map(names_a_file, marks))
    return sources._replace(marks=marks, items=items, null=bool(sources.null and needs_null))
