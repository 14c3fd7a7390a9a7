"""Changes the texts and paths in a value, wherever they lie: in containers, in objects, or in a function's closure.

Most values have none to change, so a first walk only finds the objects from which one can be reached. The second
changes or copies just those, and keeps what they share and their circles. An object that pickles itself in a way of its
own may be one of this process's, as a logger is, so neither walk enters it.
"""

import copy
import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from clusterctl.serialization.script import ABSENT, cell_value

T = TypeVar("T")
Change = Callable[[str], str]

_TEXTLESS = frozenset((type(None), bool, int, float, complex, bytes))
_COLLECTIONS = (dict, list, tuple, set, frozenset, deque)


def replaced(value: T, change: Change, spared: Container[int] = (), in_place: bool = False) -> T:
    """Give the value with its texts changed, or the very same one if none does. The `spared` ids are not entered."""
    box = [value]
    holders = _holders_of_changes(box, change, spared)
    return _Replacer(change, holders, in_place).replace(box)[0] if holders else value


def _holders_of_changes(box: list[Any], change: Change, spared: Container[int]) -> set[int]:
    """Give the ids of all the objects through which a text that changes can be reached."""
    held_by: dict[int, list[int]] = {id(box): []}
    unvisited, found = [box], []
    for holder in unvisited:
        parts = [*_items_of(holder), *_attributes_of(holder).values()]
        if _TEXTLESS.issuperset(map(type, parts)):
            continue
        for part in parts:
            if type(part) is str or isinstance(part, PurePath):
                if change(text := str(part)) != text:
                    found.append(id(holder))
            elif type(part) not in _TEXTLESS and id(part) not in spared:
                if id(part) not in held_by:
                    unvisited.append(part)
                held_by.setdefault(id(part), []).append(id(holder))
    holders = set()
    while found:
        if (each := found.pop()) not in holders:
            holders.add(each)
            found += held_by[each]
    return holders


class _Replacer:
    def __init__(self, change: Change, holders: set[int], in_place: bool) -> None:
        self._change = change
        self._holders = holders
        self._in_place = in_place
        self._made: dict[int, Any] = {}
        self._originals: list[object] = []  # These stay alive, so that their ids stay theirs.

    def replace(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or isinstance(value, PurePath):
            return value if (new := self._change(str(value))) == str(value) else kind(new)
        if id(value) not in self._holders:
            return value
        if id(value) in self._made:
            return self._made[id(value)]
        self._originals.append(value)
        if isinstance(value, tuple | frozenset | MethodType | functools.partial):
            return self._made.setdefault(id(value), _rebuilt(value, list(map(self.replace, _items_of(value)))))
        twin = self._made[id(value)] = value if self._in_place else _copied(value)
        if items := _items_of(value):
            _refill(twin, list(map(self.replace, items)))
        for name, old in list(_attributes_of(value).items()):
            if name in getattr(twin, "__dict__", ()):
                vars(twin)[name] = self.replace(old)
            elif (new := self.replace(old)) is not old:  # It is a slot.
                object.__setattr__(twin, name, new)
        return twin


def _items_of(value: Any) -> Any:
    """Give what a container holds, and nothing for any other value. A dict's items are its keys and then its values."""
    kind = type(value)
    if issubclass(kind, dict):
        base = OrderedDict if issubclass(kind, OrderedDict) else dict
        return [*base.keys(value), *base.values(value)]
    if kind in _COLLECTIONS or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return value
    if kind is CellType:
        return [] if cell_value(value) is ABSENT else [value.cell_contents]
    if kind is MethodType:
        return [value.__self__]
    return [value.func, value.args, value.keywords] if kind is functools.partial else ()


def _attributes_of(value: Any) -> dict[str, Any]:
    kind: Any = type(value)
    if not _has_plain_attributes(kind):
        return {}
    state: Any = object.__getstate__(value)
    return (state[0] or {}) | state[1] if type(state) is tuple else state or {}


@functools.lru_cache(maxsize=1024)
def _has_plain_attributes(kind: Any) -> bool:
    if kind in _COLLECTIONS or issubclass(kind, type | ModuleType | FunctionType | tuple | frozenset):
        return False
    pickles_plainly = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return pickles_plainly or kind is SimpleNamespace


def _copied(value: Any) -> Any:
    if type(value) is CellType:
        return CellType()
    twin = copy.copy(value)
    if twin is not value and getattr(twin, "__dict__", None) is getattr(value, "__dict__", ABSENT):
        object.__setattr__(twin, "__dict__", dict(vars(value)))  # Its `__setstate__` has taken the very same dict.
    return twin


def _rebuilt(value: Any, items: list[Any]) -> Any:
    kind = type(value)
    if kind is MethodType:
        return MethodType(value.__func__, items[0])
    if kind is functools.partial:
        return functools.partial(items[0], *items[1], **items[2])
    return kind(items) if kind in _COLLECTIONS else kind._make(items)


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict  # A subclass may refuse changes.
        base.clear(container)
        for key, item in zip(items, items[len(items) // 2 :], strict=False):
            base.__setitem__(container, key, item)
    elif type(container) is CellType:
        container.cell_contents = items[0]
    else:
        container.clear()
        (container.update if type(container) is set else container.extend)(items)
