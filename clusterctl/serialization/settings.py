"""What a script has set in the project's own modules travels with its calls, as a forked worker would inherit it.

A runner imports each module itself, and what the import works out there, such as the device or the folder, is right
there. So only what has changed since the client's import is sent. A module that was imported before anyone was looking
may have been changed in any way, and all of its plain data is sent.
"""

import abc
import io
import pickle
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from clusterctl.base.limits import SETTING_ITEMS, WATCHED_ARRAY_BYTES
from clusterctl.serialization import modules, paths, script
from clusterctl.serialization.contents import ATOMS, Contents, is_numeric_array
from clusterctl.serialization.script import ABSENT


class Place(NamedTuple):
    """A global of a module, or an attribute of one of its classes."""

    module: str
    owner: str  # The class's name, if any.
    name: str


class Setting(NamedTuple):
    place: Place
    is_in_place: bool  # The object has changed and was not replaced, so others may still refer to it.
    data: bytes


class _Seen:
    """A value as it was at some time."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.containers = _containers_in(value)
        self._contents = Contents(self.containers) if self.containers else None

    def is_still(self, value: object) -> bool:
        return value is self.value and (self._contents is None or self._contents.is_unchanged())


def _containers_in(value: object) -> list[Any] | None:
    """List all that could change in a value, or give None if that is too much to watch."""
    found: dict[int, Any] = {}
    unvisited, items = [value], 0
    while unvisited:
        each: Any = unvisited.pop()
        kind = type(each)
        if _is_simple(kind):
            unvisited.append(vars(each))
        if is_numeric_array(each) and each.nbytes <= WATCHED_ARRAY_BYTES:
            found[id(each)] = each
        elif issubclass(kind, dict | list | set | deque | tuple) and id(each) not in found:
            if (items := items + len(each)) > SETTING_ITEMS:
                return None
            if not issubclass(kind, tuple):
                found[id(each)] = each
            inner = list(dict.values(each) if issubclass(kind, dict) else each)
            unvisited += [item for item in inner if type(item) not in ATOMS]
    return list(found.values())


def _is_simple(kind: type) -> bool:
    """Say whether the objects of a class are the user's own records."""
    if kind is SimpleNamespace or kind is getattr(sys.modules.get("argparse"), "Namespace", None):
        return True
    home = str(kind.__module__)
    is_users = home == "__main__" or modules.is_users(sys.modules.get(home))
    return is_users and kind.__dictoffset__ != 0 and not issubclass(kind, type) and not hasattr(kind, "_member_map_")


def _owners(module: ModuleType) -> Iterator[tuple[str, Mapping[str, object]]]:
    yield "", vars(module)
    for name, value in vars(module).copy().items():
        if type(value) in (type, abc.ABCMeta) and (value.__module__, value.__qualname__) == (module.__name__, name):
            yield name, vars(value)


def _values(module: ModuleType) -> Iterator[tuple[Place, object]]:
    for owner, names in _owners(module):
        for name, value in dict(names).items():
            is_submodule = type(value) is ModuleType and value.__name__ == f"{module.__name__}.{name}"
            if not (name.startswith("__") or is_submodule):
                yield Place(module.__name__, owner, name), value


def _watch(watched: Iterable[ModuleType]) -> Contents:
    """Note all that a setting could change in those modules."""
    containers: dict[int, Any] = {}
    for module in watched:
        containers.update((id(names), names) for _, names in _owners(module))
        containers.update((id(each), each) for _, value in _values(module) for each in _containers_in(value) or ())
    return Contents(list(containers.values()))


def _pickled(value: object) -> bytes:
    """Give nothing for what is no data, such as a connection or a handle. Each process has its own."""
    from clusterctl.serialization.pickler import DataPickler

    try:
        DataPickler(file := io.BytesIO()).dump(value)
    except Exception:
        return b""
    return b"" if value is ABSENT else file.getvalue()


class Sender:
    """Finds the settings of a client's process."""

    def __init__(self) -> None:
        self._imported: dict[ModuleType, dict[Place, _Seen]] = {}
        self._as_imported = Contents([])
        self._has_set = False  # Later imports may have seen what it set, which a runner's imports would not.
        self._sent: dict[Place, tuple[_Seen, Setting]] = {}
        self._as_sent: Contents | None = None
        self._module_count = 0
        self._packed = b""

    def before_outermost(self) -> None:
        if not (self._has_set or self._as_imported.is_unchanged()):  # A package may only have gained a submodule.
            now = (
                (seen.get(place), value) for module, seen in self._imported.items() for place, value in _values(module)
            )
            self._has_set = not all(before and before.is_still(value) for before, value in now)

    def on_imported(self, module: ModuleType) -> None:
        self._sent = {place: each for place, each in self._sent.items() if place.module != module.__name__}
        self._as_sent = None
        if module in self._imported or not self._has_set:
            self._imported[module] = {place: _Seen(value) for place, value in _values(module)}

    def after_outermost(self) -> None:
        if not self._has_set:
            self._as_imported = _watch(list(self._imported))

    def current(self) -> bytes:
        """Give the settings as a pickle, which is the same object for as long as they stay the same."""
        if not (self._as_sent and len(sys.modules) == self._module_count and self._as_sent.is_unchanged()):
            self._module_count, loaded = len(sys.modules), modules.users_modules()
            as_sent = _watch(loaded)
            settings = [setting for module in loaded for setting in self._settings_of(module) if setting.data]
            if settings != (pickle.loads(self._packed) if self._packed else []):
                self._packed = pickle.dumps(settings)
            self._as_sent = as_sent
        return self._packed

    def _settings_of(self, module: ModuleType) -> Iterator[Setting]:
        imported = self._imported.get(module)
        for place, value in _values(module):
            before = imported.get(place) if imported else None
            if place not in self._sent or not self._sent[place][0].is_still(value):
                if before and before.is_still(value) and place not in self._sent:
                    continue
                seen = _Seen(value)
                if imported is None and place not in self._sent and not _is_plain(seen):
                    continue
                is_in_place = imported is None or (before is not None and before.value is value)
                self._sent[place] = seen, Setting(place, is_in_place, _pickled(value))
            yield self._sent[place][1]


def _is_plain(seen: _Seen) -> bool:
    kind = type(seen.value)
    is_fixed = kind in ATOMS or issubclass(kind, tuple | frozenset | PurePath) or hasattr(kind, "_member_map_")
    return seen.containers is not None and (is_fixed or bool(seen.containers))


class Receiver:
    """Makes a runner's modules as they were for the running call. It imports none for that."""

    def __init__(self) -> None:
        self.packed = b""
        self._wanted: dict[Place, Setting] = {}
        self._applied: dict[Place, Setting] = {}
        self._originals: dict[Place, tuple[object, bytes]] = {}

    def take(self, packed: bytes) -> None:
        if packed != self.packed:
            self._wanted = {each.place: each for each in pickle.loads(packed)} if packed else {}
            self.packed = b"?"  # If one cannot be loaded, the next call fails for that too.
            for place in self._applied.keys() - self._wanted.keys():  # The call is older than the last.
                self._undo(place)
            self.after_outermost()
        self.packed = packed

    def before_outermost(self) -> None:
        pass

    def on_imported(self, module: ModuleType) -> None:
        for place in [place for place in self._applied if place.module == module.__name__]:
            del self._applied[place], self._originals[place]

    def after_outermost(self) -> None:
        for place, setting in self._wanted.items():
            if self._applied.get(place) != setting and (owner := _owner_of(place)) is not None:
                self._apply(owner, setting)

    def _apply(self, owner: object, setting: Setting) -> None:
        place, is_in_place, data = setting
        own = vars(owner).get(place.name, ABSENT)
        self._originals.setdefault(place, (own, own_data := _pickled(own)))
        if data != own_data:
            new = paths.loads(data)
            if not (is_in_place and self._refill(own, new)):
                setattr(owner, place.name, new)
        self._applied[place] = setting

    def _undo(self, place: Place) -> None:
        owner, (own, data) = _owner_of(place), self._originals.pop(place)
        del self._applied[place]
        if owner is not None and own is ABSENT:
            delattr(owner, place.name)
        elif owner is not None:
            if data and data != _pickled(own):
                self._refill(own, pickle.loads(data))
            setattr(owner, place.name, own)

    def _refill(self, own: Any, new: Any) -> bool:
        """Change an object to be like another, and say whether that could be done."""
        if type(own) is not type(new) or own is new:
            return own is new
        if is_simple := _is_simple(type(own)):
            vars(own).clear()
            vars(own).update(vars(new))
        if isinstance(own, dict | set):
            own.clear()
            own.update(new)
        elif isinstance(own, list | deque):
            own.clear()
            own.extend(new)
        elif is_numeric_array(own) and own.flags.writeable and (own.shape, own.dtype) == (new.shape, new.dtype):
            own[...] = new
        else:
            return is_simple
        return True


def _owner_of(place: Place) -> object:
    module = sys.modules.get(place.module)
    if module is None or getattr(module.__spec__, "_initializing", False):
        return None
    return getattr(module, place.owner, None) if place.owner else module


sender, receiver = Sender(), Receiver()


def current() -> bytes:
    """Give the settings for a call that is submitted now. A call's own calls have those that it was given."""
    return receiver.packed if script.is_runner() else sender.current()
