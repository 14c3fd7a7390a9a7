"""Telling whether a script's global has changed, by a digest of what has arrived for it.

Globals that share an object have one version between them, and so are replaced together. Otherwise a new optimiser
would train a copy of the model that the runner has kept.
"""

import enum
import hashlib
import marshal
import sys
from collections.abc import Hashable, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from clusterctl.serialization import script
from clusterctl.serialization.contents import ATOMS
from clusterctl.serialization.fingerprints import is_constant
from clusterctl.serialization.pickler import STABLE_MARSHAL, Pickler, Reduction, importable

_CALLED = object()


def versions_of(values: Mapping[Hashable, object], function: object) -> script.Versions:
    """Give each key its version. That is empty where it cannot be known, or the called `function` shares the value."""
    if type(function) is FunctionType and not script.is_top_level(function):
        own = function.__defaults__, function.__kwdefaults__, script.closure_values(function)
        values = {**values, _CALLED: own}
    digesters = {key: _Digester(value) for key, value in values.items()}
    groups = {key: [key] for key in values}
    holders: dict[int, Hashable] = {}
    for key, digester in digesters.items():
        for other in {holders.setdefault(id, key) for id in digester.mutable()}:
            if groups[other] is not groups[key]:
                joined = groups[other] + groups[key]
                groups.update(dict.fromkeys(joined, joined))

    def version(group: list[Hashable]) -> bytes:
        if _CALLED in group or not all(digesters[key].digest for key in group):
            return b""
        return hashlib.sha256(b"".join(sorted(repr(key).encode() + digesters[key].digest for key in group))).digest()

    return {key: version(group) for key, group in groups.items() if key is not _CALLED}


class _Digester(Pickler):
    """A pickler that only hashes. A function's globals, and a class's attributes, have versions of their own."""

    def __init__(self, value: object) -> None:
        checksum = hashlib.sha256()
        file: Any = SimpleNamespace(write=checksum.update)
        super().__init__(file)
        self.inherited = 1
        try:
            self.dump(value)
            self.digest = checksum.digest()
        except Exception:  # It holds a resident value, such as a connection.
            self.digest = b""

    def mutable(self) -> list[int]:
        """Give the ids of the objects in it whose identity a call could depend on."""
        kinds = tuple, frozenset, type, ModuleType, FunctionType, CodeType, enum.Enum, type(len)
        fixed = (*kinds, getattr(sys.modules.get("numpy"), "dtype", type))
        held = ((id, value) for id, (_, value) in self.memo.copy().items() if type(value) not in ATOMS)
        return [id for id, value in held if not (isinstance(value, fixed) or is_constant(value))]

    def reducer_override(self, value: Any) -> Reduction:
        if value is tuple:
            return NotImplemented
        if isinstance(value, type):
            return tuple, (), (value.__module__, value.__qualname__, id(value))
        if type(value) is not FunctionType:
            return super().reducer_override(value)
        if importable(value):
            return NotImplemented
        code = marshal.dumps(value.__code__, STABLE_MARSHAL)
        if script.definitions.get(value.__qualname__) is value:
            return tuple, (), (code, id(value))
        own = value.__defaults__, value.__kwdefaults__, script.closure_values(value), vars(value)
        return tuple, (), (code, own, None if value.__globals__ is script.names else value.__globals__)
