"""Random generators, whose copies would give every call the same numbers.

The generator behind `random.gauss` or `numpy.random.rand` travels by name, so a call uses its own process's. One that
a script keeps in a global goes on in each runner from call to call, as it would in the script.
"""

import importlib
import os
import pickle
import sys
from typing import Any

# These many generators are remembered on each side. One that is forgotten starts as if it were new.
_REMEMBERED = 256
_KINDS = (("random", "Random"), ("numpy.random", "RandomState"), ("numpy.random", "Generator"))
_HIDDEN = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))

_sent: dict[int, tuple[object, bytes, bytes]] = {}  # In a client, by id: the generator, its pickle, and its token.
_running: dict[bytes, object] = {}  # In a runner, by token.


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


def continuing(generator: object, pickled: bytes) -> tuple[Any, ...]:
    """Reduce a script's generator. It is a new one to the runners whenever the script itself has drawn from it."""
    _, earlier, token = _sent.pop(id(generator), (None, b"", b""))
    first = pickled != earlier
    if first:
        token = os.urandom(12)
    _remember(_sent, id(generator), (generator, pickled, token))
    return resume, (token, pickled, first)


def resume(token: bytes, pickled: bytes, first: bool) -> object:
    """Only the runner of the first call takes the script's own state. The others would repeat its numbers."""
    generator: Any = _running.pop(token, None)
    if generator is None:
        generator = pickle.loads(pickled)
        if not first and hasattr(generator, "bit_generator"):
            generator = type(generator)(type(generator.bit_generator)())
        elif not first:
            generator.seed()
    _remember(_running, token, generator)
    return generator


def _remember(table: dict[Any, Any], key: object, value: object) -> None:
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
