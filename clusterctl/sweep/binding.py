"""Typed arguments and a job's columns, bound to a function's signature without importing the function.

`_Matching` decides once which word or column supplies which parameter, and `Binding` converts each column once. Rows
are made from those as they are needed, so a grid of a million tasks converts only its axes.

A column that the function does not take goes through to the results. But one that is nearly the name of a parameter
that has no value is refused, or a slip in a header would run the whole job with that parameter's default.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from clusterctl.errors import InvalidRequest
from clusterctl.protocol.signature import DATA, DEFAULT, HANDLE, LITERAL, Parameter, Signature, is_marker
from clusterctl.sweep.converters import OMITTED, convert_column
from clusterctl.sweep.formats import Spelled
from clusterctl.sweep.inputs import Inputs
from clusterctl.sweep.output_names import as_text, as_value, default_value
from clusterctl.sweep.sources import ABSENT, Cell, Source, excerpt
from clusterctl.sweep.spelling import match_name, near_miss

# A resolver turns a handle's id as it was typed into the one that a runner is given.
Resolver = Callable[[str], str]


class BoundRow(NamedTuple):
    """One task's arguments as JSON values, and its cells for the results table."""

    positional: list[Any]
    named: dict[str, Any]
    cells: tuple[Cell, ...]


class _Given(NamedTuple):
    """What supplies an argument: a column of the inputs, or else a typed word."""

    label: str
    column: int | None = None
    text: str = ""
    data: bool = False  # The text is the name of a data set.


class _Argument(NamedTuple):
    """One argument of every call, which comes from a column or else is the same value each time."""

    parameter: Parameter
    column: int | None
    value: Any = None

    def fill(self, cells: tuple[Cell, ...]) -> Any:
        if self.column is None:
            return self.value
        cell = cells[self.column]
        return {LITERAL: cell} if is_marker(cell) else cell

    @property
    def name(self) -> str:
        return self.parameter.name

    def text(self, cells: tuple[Cell, ...]) -> str:
        """Give what an f-string makes of the value that the function gets."""
        value = self.fill(cells)
        if value is OMITTED:
            text = self.parameter.default_text
        else:
            text = None if is_marker(value) else as_text(value, self.parameter.type)
        if text is None:
            raise InvalidRequest(
                f"{{{self.name}}}: the value of that argument has no one spelling as a file's name\n"
                "Use an argument that is text, a number or a path, or a glob."
            )
        expected = self.parameter.type
        return Spelled.of(text, default_value(text, expected) if value is OMITTED else as_value(value, expected))


class Binding:
    """The arguments of each of a job's calls. Building one checks every row."""

    def __init__(
        self,
        signature: Signature,
        target: str,
        words: Sequence[str],
        inputs: Inputs | None,
        resolve: Resolver = str,
        data: Sequence[str] = (),
        in_variables: Collection[str] = (),
    ) -> None:
        """Bind the typed `words`, the inputs and the named data sets to the signature of `target`.

        The columns that are `in_variables` reach the function that way, so it need not take them.
        """
        self.notices: list[str] = []
        self.handles: list[str] = []
        self._resolve = resolve
        self._inputs = inputs
        self._columns = [source.cells[index] for source, index in inputs.homes] if inputs else []
        matching = _Matching(signature, target, words, inputs, data)
        self._positional = [self._argument(parameter, given) for parameter, given in matching.positional()]
        self._named = [self._argument(parameter, given) for parameter, given in matching.named()]
        self._target, self._parameters = target, signature.parameters
        if unused := [name for name in matching.unused if name not in in_variables]:
            self.notices.append(f"{target} does not take {', '.join(unused)}: passed through to the results")

    def _converted_rows(self) -> Iterable[tuple[Cell, ...]]:
        return self._inputs.multiply(self._columns) if self._inputs else [()]

    def rows(self) -> Iterator[BoundRow]:
        has_gaps = any(cell is OMITTED or cell is ABSENT for column in self._columns for cell in column)
        has_gaps |= any(argument.value is OMITTED for argument in (*self._positional, *self._named))
        for cells in self._converted_rows():
            positional = [argument.fill(cells) for argument in self._positional]
            row = BoundRow(positional, {argument.name: argument.fill(cells) for argument in self._named}, cells)
            yield self._close_gaps(row) if has_gaps else row

    def texts(self, columns: Collection[int], names: Sequence[str]) -> Iterator[tuple[Cell, ...]]:
        """Give each row with these columns as the text of what the function gets, and then the named arguments so."""
        arguments = [*self._positional, *self._named]
        by_column = {each.column: each for each in arguments if each.column is not None and each.column in columns}
        by_name = {each.name: _Argument(each, None, OMITTED) for each in self._parameters}
        by_name |= {each.name: each for each in arguments}
        for name in names:
            if name not in by_name:
                known = list(dict.fromkeys([*(self._inputs.columns if self._inputs else ()), *by_name]))
                meant = near_miss(name, known)
                advice = f"Did you mean {{{meant}}}?" if meant else f"The names are {', '.join(known) or 'none'}."
                raise InvalidRequest(f"{{{name}}}: there is no such column, nor parameter of {self._target}\n{advice}")
        for cells in self._converted_rows():
            row = (by_column[n].text(cells) if n in by_column else cell for n, cell in enumerate(cells))
            yield (*row, *(by_name[name].text(cells) for name in names))

    def _close_gaps(self, row: BoundRow) -> BoundRow:
        """Leave out the arguments whose cells are empty, or mark them as defaults if others follow by position."""
        positional = row.positional
        while positional and positional[-1] is OMITTED:
            positional.pop()
        for index, value in enumerate(positional):
            if value is OMITTED:
                positional[index] = {DEFAULT: self._positional[index].name}
        return BoundRow(
            positional,
            {name: value for name, value in row.named.items() if value is not OMITTED},
            tuple(None if cell is OMITTED or cell is ABSENT else cell for cell in row.cells),
        )

    def _argument(self, parameter: Parameter, given: _Given | None) -> _Argument:
        if given is None:
            return _Argument(parameter, None, OMITTED)
        if self._inputs and given.column is not None:
            self._columns[given.column] = convert_column(*self._inputs.homes[given.column], parameter, self.notices)
            return _Argument(parameter, given.column)
        if given.data:
            return _Argument(parameter, None, {DATA: given.text})
        if given.text.startswith("@") and not given.text.startswith("@@"):
            return _Argument(parameter, None, self._handle(given))
        word = Source(given.label, (), [[given.text.removeprefix("@")]])
        [value] = convert_column(word, 0, parameter, self.notices)
        return _Argument(parameter, None, {LITERAL: value} if is_marker(value) else value)

    def _handle(self, given: _Given) -> dict[str, str]:
        if not (id_text := given.text[1:]):
            raise InvalidRequest(f"{given.label}: @ needs a handle after it, as in @7.3\nFor a literal @, write @@.")
        if (handle := self._resolve(id_text)) not in self.handles:
            self.handles.append(handle)
        return {HANDLE: handle}


class _Matching:
    """Which word or column supplies which parameter."""

    def __init__(
        self, signature: Signature, target: str, words: Sequence[str], inputs: Inputs | None, data: Sequence[str]
    ) -> None:
        self.unused: list[str] = []
        self._signature = signature
        self._target = target
        self._names = [parameter.name for parameter in signature.parameters]
        self._by_position = [parameter for parameter in signature.parameters if parameter.by_position]
        self._in_order: list[_Given] = []
        self._given: dict[str, _Given] = {}

        if inputs:
            for column in inputs.bare:
                self._add_positional(_Given(f"the items of {inputs.homes[column][0].origin}", column))
        for word in words:
            self._add_word(word)
        for name in data:
            self._add_named(name, _Given(f"--data {name}", text=name, data=True))
        if inputs:
            self._add_columns(inputs)
        self._check_complete(inputs)

    def positional(self) -> list[tuple[Parameter, _Given | None]]:
        """Pair up what goes by position. A positional-only parameter does so even if named, which may leave gaps."""
        places = [n for n, each in enumerate(self._by_position, 1) if not each.by_name and each.name in self._given]
        count = max([len(self._in_order), *places])
        pairs = [(parameter, self._given.get(parameter.name)) for parameter in self._by_position[:count]]
        if self._signature.more_positional:
            more = Parameter(self._target, self._signature.more_positional, required=True)
            pairs += [(more, given) for given in self._in_order[len(pairs) :]]
        return pairs

    def named(self) -> list[tuple[Parameter, _Given]]:
        placed = {parameter.name for parameter, _ in self.positional()}
        declared = {parameter.name: parameter for parameter in self._signature.parameters}
        more = self._signature.more_named
        return [
            (Parameter(name, more) if more and name not in declared else declared[name], given)
            for name, given in self._given.items()
            if name not in placed
        ]

    def _add(self, name: str, given: _Given) -> None:
        if name in self._given:
            raise InvalidRequest(
                f"{self._target}: {name} is given twice, by {self._given[name].label} and by {given.label}\n"
                "Leave out one of them."
            )
        self._given[name] = given

    def _add_positional(self, given: _Given) -> None:
        if len(self._in_order) < len(self._by_position):
            self._add(self._by_position[len(self._in_order)].name, given)
        elif not self._signature.more_positional:
            count = len(self._by_position)
            noun = "argument" if count == 1 else "arguments"
            raise InvalidRequest(
                f"{self._target}: it takes {count or 'no'} positional {noun}, "
                f"so there is no place for {given.label}\n{self._usage()}"
            )
        self._in_order.append(given)

    def _add_word(self, word: str) -> None:
        label = f"argument {excerpt(word)}"
        if found := re.fullmatch(r"([^\W\d][\w-]*)=(.*)", word, re.DOTALL):
            self._add_named(found[1], _Given(label, text=found[2]))
        else:
            self._add_positional(_Given(label, text=word))

    def _add_named(self, name: str, given: _Given) -> None:
        if name.replace("-", "_") in self._names:
            name = name.replace("-", "_")
        elif not self._signature.more_named:
            meant = near_miss(name, self._names)
            advice = f"Did you mean {meant}?" if meant else self._usage()
            raise InvalidRequest(f"{self._target}: it has no parameter {name}\n{advice}")
        self._add(name, given)

    def _add_columns(self, inputs: Inputs) -> None:
        # A parameter that has a column of exactly its name does not also attract those in another case.
        loose = [name for name in self._names if name not in inputs.columns]
        strays = []
        for column, header in enumerate(inputs.columns):
            if column in inputs.bare:
                continue
            source = inputs.homes[column][0]
            given = _Given(f"the column {header} of {source.origin}" if source.lines else source.origin, column)
            if name := header if header in self._names else match_name(header, loose):
                self._add(name, given)
            elif self._signature.more_named:
                self._add(header, given)
            else:
                strays.append((header, source.origin))

        for header, origin in strays:
            if meant := near_miss(header, [name for name in self._names if name not in self._given]):
                raise InvalidRequest(
                    f"{origin}: {self._target} has no parameter {header}, but it has {meant}, which is not given\n"
                    f"Rename the column to {meant}, or to something unlike it if it is only meant for the results."
                )
            self.unused.append(header)

    def _check_complete(self, inputs: Inputs | None) -> None:
        missing = [each.name for each in self._signature.parameters if each.required and each.name not in self._given]
        if not missing:
            return
        advice = f"Add {missing[0]}=VALUE"
        if inputs and len(inputs.bare) < len(inputs.columns):
            advice += f", or a column of that name; the columns are {', '.join(inputs.columns)}"
        raise InvalidRequest(f"{self._target}: no value is given for {', '.join(missing)}\n{advice}.")

    def _usage(self) -> str:
        return f"Its parameters are {', '.join(self._names)}." if self._names else "It has no named parameters."
