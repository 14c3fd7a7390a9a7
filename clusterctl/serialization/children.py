"""A process that a call spawns with `multiprocessing` gets the runner's part of the script as its `__main__`."""

import functools
import pickle
import sys
from typing import Any

from clusterctl.serialization import script


def become_main() -> None:
    """Make the client's script the `__main__` of this process, and of those that it spawns."""
    script.replace_main(_pass_to_children)


@functools.cache
def _pass_to_children() -> None:
    """Have `multiprocessing` give each process that it spawns this one's part of the script."""
    from multiprocessing import spawn

    prepare = spawn.get_preparation_data

    def prepare_with_script(name: str) -> dict[str, Any]:
        data = prepare(name)
        data.pop("init_main_from_path", None)
        data["script"] = _Inheritance({**script.definitions, **script.names})
        return data

    spawn.get_preparation_data = prepare_with_script


class _Inheritance:
    """The script's names, which install themselves in the child that unpickles them."""

    def __init__(self, names: dict[str, object]) -> None:
        self._names = {name: value for name, value in names.items() if name != "__builtins__"}

    def __reduce__(self) -> tuple[Any, ...]:
        from clusterctl.serialization.pickler import dumps, survives

        try:
            data = dumps(self._names)
        except Exception:  # An initializer may have left a connection there, which the child can do without.
            data = dumps({name: value for name, value in self._names.items() if survives(value)})
        # The child unpickles this before it has its parent's import path, on which this package is.
        source = f"import sys; sys.path[:] = path; import {__name__} as children; children.inherit(data)"
        return exec, (source, {"path": sys.path, "data": data})


def inherit(data: bytes) -> None:
    """Install the names that a child was given."""
    become_main()
    script.names.update(pickle.loads(data))
