"""Calling functions: their inputs, the values that stay resident, and their results."""

import contextlib
import io
import json
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any

from clusterctl.errors import ClusterError
from clusterctl.protocol import values
from clusterctl.protocol.ids import value_key
from clusterctl.protocol.messages import Input, Run
from clusterctl.protocol.runners import Become
from clusterctl.protocol.work import EACH, RESIDENT, Spec, Value
from clusterctl.worker.channel import Channel
from clusterctl.worker.context import context, current
from clusterctl.worker.failures import Failure, error_for
from clusterctl.worker.imports import load_target
from clusterctl.worker.returns import outputs_of


class Calls:
    def __init__(self, channel: Channel, become: Become) -> None:
        self.residents: dict[str, object] = {}
        self.functions: dict[int, Any] = {}  # By spec, where one copy serves every call.
        self._channel = channel
        self._root = become.root
        self._initializer = become.environment.initializer
        self._loads: Callable[[bytes], Any] = pickle.loads
        self._inputs: dict[int, Input] = {}
        self._taken: dict[int, object] = {}
        self._function: object = None
        values.resolver = self._take
        # A task's own multiprocessing pool looks in `__main__` for the functions of the client's script.
        sys.modules["__main__"].__getattr__ = self._script_global  # type: ignore[method-assign]

    def call(self, spec: Spec, run: Run) -> object:
        """A pickled function."""
        if run.inputs:
            self._inputs = {input.handle: input for input in run.inputs}
        if self._initializer:
            self._initialize()
        function = self._function = self.functions.get(spec.id) or self._loads(spec.code)
        if spec.stateless:
            self.functions[spec.id] = function
        args, kwargs = self._loads(run.payload)
        result = function(*args, **kwargs)
        return _awaited(result) if type(result) is CoroutineType else result

    def target(self, spec: Spec) -> Any:
        """The function that the command line named."""
        if spec.id not in self.functions:
            sys.argv = [os.fsdecode(spec.code).rpartition(":")[0]]
            try:
                self.functions[spec.id] = load_target(os.fsdecode(spec.code), self._root)
            except BaseException as exception:
                raise Failure(error_for(exception, importing=True)) from None
        return self.functions[spec.id]

    def call_target(self, spec: Spec, run: Run, arguments: str) -> object:
        from clusterctl.worker.arguments import restore

        function = self.target(spec)
        self._inputs = {input.handle: input for input in run.inputs}
        positional, named = json.loads(arguments)
        args, kwargs = restore(function, positional, named, lambda handle: self._take(int(handle)))
        result = function(*args, **kwargs)
        return _awaited(result) if type(result) is CoroutineType else result

    def values(self, result: object, spec: Spec, run: int, for_shell: bool) -> Sequence[Value]:
        options = spec.options
        outputs = [result] if options.outputs is None and not options.returns else outputs_of(result, options)
        if options.resident:
            return [self._reside(output, value_key(run, n)) for n, output in enumerate(outputs)]
        try:
            return [
                values.encode(output, lambda parts, n=n: self._channel.store(value_key(run, n), parts), for_shell)  # type: ignore[misc]
                for n, output in enumerate(outputs)
            ]
        except ClusterError:
            raise
        except Exception as error:
            raise pickle.PicklingError(f"the result, a {type(result).__name__}, cannot be pickled: {error}") from None

    def forget_inputs(self) -> None:
        if self._inputs:
            self._inputs, self._taken = {}, {}
        self._function = None

    def _reside(self, output: object, key: str) -> Value:
        self.residents[key] = output
        return values.describe(RESIDENT, output)._replace(key=key, preview=values.preview(output))

    def _take(self, handle: int) -> object:
        if handle not in self._taken:
            value, path = self._inputs[handle].value, self._inputs[handle].path
            if value.form == EACH and value.key not in self.residents:
                self.residents[value.key] = self._build(value)
            self._taken[handle] = (
                self.residents[value.key] if value.form in (RESIDENT, EACH) else values.decode(value, path)
            )
        return self._taken[handle]

    def _build(self, recipe: Value) -> object:
        """This worker's own part of a per-worker value."""
        workers, builder, args = self._loads(recipe.data)
        index, outer = context().worker_index, current.place
        current.place = (workers.index(index), len(workers)) if index in workers else (0, 1)
        try:
            built = builder(*args)
            return _awaited(built) if type(built) is CoroutineType else built
        finally:
            current.place = outer

    def _initialize(self) -> None:
        initializer, args = pickle.loads(self._initializer)
        initializer(*args)
        self._initializer = b""
        if (names := getattr(initializer, "__globals__", {})).get("__name__") == "__main__":
            self._loads = lambda data: _SharingGlobals(data, names).load()

    def _script_global(self, name: str) -> object:
        names = getattr(self._function, "__globals__", {})
        if name.startswith("__") or name not in names:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return names[name]


class _SharingGlobals(pickle.Unpickler):
    """A script's functions each arrive with their own copy of its globals. These see the initializer's instead."""

    def __init__(self, data: bytes, names: dict[str, object]) -> None:
        super().__init__(io.BytesIO(data))
        self._names = names

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)

        def set_state(function: Any, state: object) -> None:
            found(function, state)
            if function.__globals__.get("__name__") == "__main__":
                function.__globals__.update(self._names)

        return set_state if module.startswith("cloudpickle") and name == "_function_setstate" else found


def _awaited(coroutine: Any) -> object:
    import asyncio

    with contextlib.closing(coroutine):
        return asyncio.run(coroutine)
