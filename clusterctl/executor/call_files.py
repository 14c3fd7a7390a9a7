"""The files of one Python call: its data sets, its outputs, and what its arguments name."""

import contextlib
import glob
import inspect
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from clusterctl.client.options import data_path
from clusterctl.data.outputs import is_within
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Output

_LONGEST_PATH = 4096
_MOST_ARGUMENTS = 10_000


class Data:
    """A read-only file or folder of any size among a call's arguments, which arrives as its `Path`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = data_path(path)
        if not os.fspath(path) or not (os.path.isfile(self.path) or os.path.isdir(self.path)):
            raise FileNotFoundError(f"there is no file or folder {os.fspath(path)!r}")

    def __repr__(self) -> str:
        return f"Data({self.path!r})"


def filled(
    templates: Sequence[Output], function: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Output, ...]:
    """Fill in a call's outputs: `{}` is its first argument, and `{name}` is the argument of that name."""
    from clusterctl.sweep.formats import Spelled, formatted, split_output
    from clusterctl.sweep.outputs import FLAGS, check_output, is_glob
    from clusterctl.sweep.placeholders import MODIFIERS, split_body

    values: dict[str, object] = {"": args[0], **kwargs} if args else dict(kwargs)
    with contextlib.suppress(TypeError, ValueError):  # The call itself reports arguments that do not fit.
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        values = bound.arguments | values

    def fill(template: Output) -> Output:
        pieces, bodies = split_output(template.pattern)
        option, has_wildcards = FLAGS[template.role].removeprefix("--"), is_glob("x".join(pieces))

        def text(body: str) -> str:
            name, modifier, format = split_body(body, None)
            value = values.get(name)
            if format and name in values:
                spelled = formatted(f"{{{body}}}", Spelled.of(str(value), value), MODIFIERS[modifier], format)
            elif isinstance(value, str | int | float | PurePath):
                spelled = MODIFIERS[modifier](str(value))
            else:
                raise InvalidRequest(
                    f"{option}: {{{body}}} is not an argument of the call that is text, a number or a path\n"
                    f"Name one that is, or write {{{{{body}}}}} to keep the braces as text."
                )
            return glob.escape(spelled) if has_wildcards else spelled

        pattern = pieces[0] + "".join(text(body) + piece for body, piece in zip(bodies, pieces[1:], strict=True))
        output = Output(pattern, has_wildcards, role=template.role)
        check_output(output, f"{option}: for this call")
        return output

    return tuple(map(fill, templates))


def named_files(arguments: Iterable[object], folder: str) -> tuple[str, ...]:
    """Give the files in the project's folder that arguments, or their items, name by a relative path."""
    paths = (os.path.normpath(os.path.join(folder, word)) for word in words_in(arguments) if word[:1] != "/")
    return tuple(path for path in paths if is_within(path, folder) and os.path.isfile(path))


def words_in(arguments: Iterable[object]) -> Iterator[str]:
    """Give those of the arguments, and of their items, that could be paths."""
    flat = itertools.chain.from_iterable(map(_items, arguments))
    words = (str(each) for each in itertools.islice(flat, _MOST_ARGUMENTS) if isinstance(each, str | PurePath))
    return (word for word in words if len(word) < _LONGEST_PATH)


def _items(argument: Any) -> Iterable[object]:
    if type(argument) is dict:
        return argument.values()
    return argument if type(argument) in (list, tuple) else [argument]
