"""This works out the files of one Python call: its outputs, what its arguments name, and what it inherits."""

import contextlib
import glob
import inspect
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from clusterctl.client.options import data_path
from clusterctl.data.datasets import fingerprint
from clusterctl.data.outputs import is_within
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Output

_LONGEST_PATH = 4096
_MOST_ARGUMENTS = 10_000
# Files that take longer than this to look at are trusted for ten times as long as it took.
_QUICK_SECONDS = 0.005


class Data:
    """Among a call's arguments, this stands for a read-only file or folder of any size, and arrives as its `Path`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = data_path(path)
        if not os.fspath(path) or not (os.path.isfile(self.path) or os.path.isdir(self.path)):
            raise FileNotFoundError(f"there is no file or folder {os.fspath(path)!r}")

    def __repr__(self) -> str:
        return f"Data({self.path!r})"


class Fingerprints:
    """This says how files and folders are now, so that a call gets a new version of them once they have changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, float]] = {}  # Each has its fingerprint, and the time until which it holds.

    def of(self, path: str, idle: bool) -> int:
        """A client that is `idle` is between rounds of calls, and can afford to look whatever that costs."""
        if idle or time.monotonic() > self._known.get(path, (0, 0.0))[1]:
            began, found = time.monotonic(), fingerprint(path) or 0
            took = time.monotonic() - began
            self._known[path] = found, began + 10 * took if took > _QUICK_SECONDS else 0.0
        return self._known[path][0]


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
    kind = type(argument)
    return argument.values() if kind is dict else argument if kind in (list, tuple) else [argument]
