"""Random generators need care, since plain copies would give every call the same numbers.

The generator behind `random.gauss` or `numpy.random.rand` travels by name, so a call uses its own process's. One that
a script keeps in a global goes on in each runner from call to call, as it would in the script.
"""

import importlib
import os
import pickle
import sys
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from clusterctl.serialization.script import closure_values

# This many generators are remembered on each side. One that is forgotten starts as if it were new.
_REMEMBERED = 256
_KINDS = (
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "Generator"),
    ("numpy.random", "SeedSequence"),
)
_HIDDEN = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))

# A client keeps each generator with its pickle and its token, by id. A runner keeps each by its token.
_sent: dict[int, tuple[object, bytes, bytes]] = {}
_running: dict[bytes, object] = {}


def is_generator(value: object) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in _KINDS)


def by_reference(generator: object) -> tuple[Any, ...] | None:
    """Reduce a generator that belongs to its process. Any other gives None."""
    for module, name in _HIDDEN:
        if generator is getattr(sys.modules.get(module), name, None):
            return find, (module, name)
    return (type(generator), ()) if type(generator).__name__ == "SystemRandom" else None


def find(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def is_named_by(generator: object, function: FunctionType) -> bool:
    """Return whether the generator, or one of its methods, is itself a global of the function or in its closure."""
    values = [*function.__globals__.values(), *closure_values(function)]
    methods = (each.__self__ for each in values if isinstance(each, MethodType | BuiltinMethodType))
    return any(each is generator for each in (*values, *methods))


def continuing(generator: object, pickled: bytes, diverge: bool) -> tuple[Any, ...]:
    """Reduce a script's generator. It is a new one to the runners whenever the script itself has drawn from it.

    With `diverge`, only the runner of the first call takes its state, since the others would repeat those numbers.
    One inside another object does not diverge: it may be a seed that each call copies, as a model's is.
    """
    _, earlier, token = _sent.pop(id(generator), (None, b"", b""))
    first = pickled != earlier
    if first:
        token = os.urandom(12)
    _remember(_sent, id(generator), (generator, pickled, token))
    return resume, (token, pickled, diverge and not first)


def resume(token: bytes, pickled: bytes, diverge: bool) -> object:
    """Return this runner's copy of a generator, which is unpickled only the first time."""
    generator = _running.pop(token, None)
    if generator is None:
        generator = _diverged(pickle.loads(pickled)) if diverge else pickle.loads(pickled)
    _remember(_running, token, generator)
    return generator


def _diverged(generator: Any) -> object:
    if hasattr(generator, "bit_generator"):
        return type(generator)(type(generator.bit_generator)())
    if hasattr(generator, "n_children_spawned"):  # It stays the same seed, and only its children are others.
        return type(generator)(**generator.state | {"n_children_spawned": int.from_bytes(os.urandom(4)) >> 1})
    generator.seed()
    return generator


def _remember(table: dict[Any, Any], key: object, value: object) -> None:
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
