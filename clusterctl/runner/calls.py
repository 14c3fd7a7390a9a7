"""A runner calls functions with their inputs, keeps resident values, and holds results to what was declared.

A call is two pickles: its function with the modules' settings, which is its spec, and all of its arguments. Each call
must find its function as it was submitted, but unpickling that every time would cost more than a short call. So a
loaded function is kept, and used again if the client knows it to have no state, or if a fingerprint shows that no call
has changed it. A handle among the arguments is pickled as a call to `values.take_input`, which leads to `_take`.

`call` and `encode_result` run for every task, so they repeat a line or two where a helper would cost another call.
"""

import contextlib
import functools
import io
import json
import os
import pickle
import sys
from collections.abc import Hashable, Sequence
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from clusterctl.base.limits import INLINE_BYTES, LEASED_BYTES
from clusterctl.data import values
from clusterctl.data.copy_paths import CopyPaths
from clusterctl.data.declarations import parse_returns
from clusterctl.errors import ClusterError, InvalidRequest, OutputMismatch
from clusterctl.protocol.ids import value_key
from clusterctl.protocol.node import Attempt, Input
from clusterctl.protocol.runner import Configure
from clusterctl.protocol.stored import CALL, EACH, RESIDENT, Environment, Options, Spec, Value
from clusterctl.runner.channel import Channel
from clusterctl.runner.context import context, current
from clusterctl.runner.exceptions import Failure, error_for, unpicklable
from clusterctl.runner.imports import load_target, reload_changed
from clusterctl.serialization import modules, script
from clusterctl.serialization import paths as pickled_paths

if TYPE_CHECKING:
    from clusterctl.serialization.fingerprints import Fingerprint

T = TypeVar("T")
_FUNCTIONS_KEPT = 32


class _Loaded(NamedTuple):
    """A spec's function, with the versions of the script's globals and the settings that came with it."""

    function: Any
    versions: script.Versions = {}  # noqa: RUF012
    settings: bytes = b""
    closure: "Fingerprint | None" = None  # Tells whether a call has changed what the next must have afresh.


class Calls:
    """Makes the calls of one runner."""

    def __init__(self, channel: Channel, configuration: Configure, paths: CopyPaths | None) -> None:
        self.residents: dict[str, object] = {}
        self.functions: dict[int, _Loaded] = {}  # By spec.
        self._channel = channel
        self._configuration = configuration
        self._function_globals: script.Versions = {}  # The script's globals that came with the running call's function.
        self._settings = b""
        self._paths = paths
        self._initializer = configuration.environment.initializer
        self._folder = ""  # If an import or an initializer has changed folder, every call starts there.
        self._inputs: dict[int, Input] = {}  # The running call's, by handle.
        self._taken: dict[int, object] = {}  # The objects that it has been given for them.
        values.resolver = self._take
        values.at_home = paths.at_home if paths else None
        if paths:
            pickled_paths.arriving = pickled_paths.TextMover(paths.into_copy, paths.tops)
            pickled_paths.leaving = pickled_paths.TextMover(paths.without_root, paths.root_spellings)

    def call(self, spec: Spec, attempt: Attempt) -> object:
        """Call a pickled function."""
        if attempt.inputs:
            self._inputs = {input.handle: input for input in attempt.inputs}
        if not attempt.payload:
            raise InvalidRequest("it was a quick call that succeeded, and its arguments were not kept")
        if self._initializer:
            self._initialize()
        if folder := spec.environment.working or self._folder:
            os.chdir(self._in_copy(folder))
        if spec.environment.code != self._configuration.environment.code:
            self._reload_code(spec.environment)
        function = self._function(spec)
        with script.Loading(_versions_of, self._function_globals):
            args, kwargs = pickled_paths.loads(attempt.payload)
        if kwargs is None:  # See `Rows.payload`.
            return self._call_chunk(spec, function, *args)
        if self._paths:
            return self._apply(spec, function, args, kwargs)
        result = function(*args, **kwargs)
        return _awaited(result) if type(result) is CoroutineType else result

    def target(self, spec: Spec) -> Any:
        """Return the function that the command line named, which is imported only once."""
        if spec.id not in self.functions:
            sys.argv = [os.fsdecode(spec.code).rpartition(":")[0]]
            folder = os.getcwd()
            try:
                self.functions[spec.id] = _Loaded(load_target(os.fsdecode(spec.code), self._configuration.root))
            except BaseException as exception:
                raise Failure(error_for(exception, importing=True)) from None
            self._note_new_folder(folder)
        return self.functions[spec.id].function

    def call_target(self, spec: Spec, attempt: Attempt, arguments: str) -> object:
        """Call the function that the command line named, with arguments that are given as JSON."""
        from clusterctl.runner.parameters import restore

        function = self.target(spec)
        if self._folder:
            os.chdir(self._folder)
        self._inputs = {input.handle: input for input in attempt.inputs}
        positional, named = json.loads(arguments)
        args, kwargs = restore(function, positional, named, lambda handle: self._take(int(handle)))
        return self._apply(spec, function, args, kwargs)

    def _apply(self, spec: Spec, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Make a call. In a copy, its paths lead there, and its result's lead home unless that stays resident."""
        args, kwargs = self._in_copy((args, kwargs))
        result = function(*args, **kwargs)
        if type(result) is CoroutineType:
            result = _awaited(result)
        return self._paths.at_home(result) if self._paths and not spec.options.resident else result

    def _in_copy(self, arguments: T) -> T:
        return self._paths.in_arguments(arguments, self._live_inputs()) if self._paths else arguments

    def _live_inputs(self) -> list[object]:
        return [value for handle, value in self._taken.items() if _is_live(self._inputs[handle])]

    def drop_taken(self) -> list[str]:
        """Drop the resident values that an interrupted call took, and may have left half changed. Return the keys."""
        taken = {id(value) for handle, value in self._taken.items() if not self._inputs[handle].value.stored}
        keys = [key for key, value in self.residents.items() if id(value) in taken]
        for key in keys:
            del self.residents[key]
        return keys

    def encode_result(self, result: object, spec: Spec, run: int, is_leased: bool) -> Sequence[Value]:
        """Turn a result into one value for each output: inline, stored or resident."""
        options = spec.options
        outputs = [result] if options.outputs is None and not options.returns else _outputs_of(result, options)
        if options.resident:
            return [self._reside(output, value_key(run, n)) for n, output in enumerate(outputs)]
        inline = LEASED_BYTES if is_leased else INLINE_BYTES
        for_shell = spec.kind != CALL
        encoded: list[Value] = []
        try:
            for output in outputs:
                save = functools.partial(self._channel.store, value_key(run, len(encoded)))
                encoded.append(values.encode(output, save, for_shell, inline))
            return encoded
        except ClusterError:
            raise
        except Exception as error:
            raise unpicklable(result, error) from None

    def forget_inputs(self) -> None:
        if self._inputs:
            self._inputs, self._taken = {}, {}

    def _reside(self, output: object, key: str) -> Value:
        self.residents[key] = output
        return values.describe(RESIDENT, output)._replace(key=key, preview=values.preview(output))

    def _take(self, handle: int, copy: bool = False) -> object:
        """Return the object for an input, which is decoded or built once for each call unless a copy is wanted."""
        if copy:
            return self._decode(self._inputs[handle])
        if handle not in self._taken:
            input = self._inputs[handle]
            value = input.value
            if value.form == EACH and value.key not in self.residents:
                self.residents[value.key] = self._build(value)
            self._taken[handle] = self.residents[value.key] if value.form in (RESIDENT, EACH) else self._decode(input)
        return self._taken[handle]

    def _decode(self, input: Input) -> object:
        with script.Loading(_versions_of, self._function_globals):
            return values.decode(input.value, input.path)

    def _build(self, value: Value) -> object:
        """Build this worker's own part of a per-worker value."""
        with script.Loading(_versions_of, self._function_globals):
            workers, builder, args = pickled_paths.loads(value.data)
        index, outer = context().worker_index, current.place
        current.place = (workers.index(index), len(workers)) if index in workers else (0, 1)
        try:
            built = builder(*args)
            return _awaited(built) if type(built) is CoroutineType else built
        finally:
            current.place = outer

    def _call_chunk(self, spec: Spec, function: Any, rows: Any, is_timed: bool) -> bytes:
        from clusterctl.data.chunks import Rows
        from clusterctl.runner import chunks

        def with_own_closure(*args: object) -> object:
            return self._function(spec)(*args)

        def in_copy(*args: object) -> object:
            return self._apply(spec, each, args, {})

        each = function if spec.stateless else with_own_closure
        return chunks.run(in_copy if self._paths else each, Rows(*rows), is_timed, _awaited)

    def _function(self, spec: Spec) -> Any:
        """Give a spec's function, with the script's globals and the modules' settings as they were for it."""
        loaded = self.functions.get(spec.id)
        is_intact = spec.stateless or (loaded and loaded.closure and loaded.closure.matches())
        if not (loaded and is_intact and script.is_installed(loaded.versions)):
            loaded = self.functions[spec.id] = self._load(spec, loaded)
        if loaded.closure and (spec.options.resident or any(map(_is_live, self._inputs.values()))):
            self.functions[spec.id] = loaded._replace(closure=None)  # The call may leave a part of it in a live value.
        self._function_globals = loaded.versions
        if loaded.settings is not self._settings:
            self._take_settings(loaded.settings)
        return loaded.function

    def _load(self, spec: Spec, earlier: _Loaded | None) -> _Loaded:
        self._function_globals = {}
        with script.Loading(_versions_of, {}) as loading:
            loading.versions = earlier.versions if earlier else {}
            loading.function, packed = pickled_paths.loads(spec.code)
        if len(self.functions) > _FUNCTIONS_KEPT:
            del self.functions[next(iter(self.functions))]
        if spec.stateless or not earlier:
            return _Loaded(loading.function, loading.versions, packed)
        from clusterctl.serialization.fingerprints import Fingerprint

        return _Loaded(loading.function, loading.versions, packed, Fingerprint.of(loading.function))

    def _take_settings(self, packed: bytes) -> None:
        from clusterctl.serialization.settings import receiver

        modules.observe_with(lambda: receiver)
        receiver.take(packed)
        self._settings = packed

    def _reload_code(self, environment: Environment) -> None:
        """Go over to a call's newer code. It has come here for a resident value that was made with the old."""
        own = self._configuration.environment
        if environment.folder == own.folder and environment.code:
            self._configuration = self._configuration._replace(environment=own._replace(code=environment.code))
            reload_changed(self._configuration)
            self.functions.clear()

    def _initialize(self) -> None:
        """Take the steps that prepare this runner. There is a pickle of them for each party that asked for some."""
        file, folder = io.BytesIO(pickles := pickled_paths.arriving(self._initializer)), os.getcwd()
        while file.tell() < len(pickles):
            with script.Loading(_versions_of, {}) as loading:
                steps = pickle.load(file)
            script.pin(loading.versions)
            for function, arguments in steps:
                function(*arguments)
        self._initializer = b""
        self._note_new_folder(folder)

    def _note_new_folder(self, before: str) -> None:
        if os.getcwd() != before:
            self._folder = os.getcwd()


def _versions_of(arrived: dict[Hashable, object], function: object) -> script.Versions:
    from clusterctl.serialization.versions import versions_of  # Only a script's calls need so much imported.

    return versions_of(arrived, function)


def _is_live(input: Input) -> bool:
    return input.value.form in (RESIDENT, EACH)


def _awaited(coroutine: Any) -> object:
    import asyncio

    with contextlib.closing(coroutine):
        return asyncio.run(coroutine)


def _outputs_of(result: Any, options: Options) -> Sequence[object]:
    """Split a result into its declared outputs, and convert each to its declared type."""
    outputs = [result] if options.outputs is None else _split(result, options.outputs)
    if not options.returns:
        return outputs
    declared = options.returns if len(options.returns) > 1 else [options.returns[0]] * len(outputs)
    return [_convert(output, text) for output, text in zip(outputs, declared, strict=True)]


def _split(result: Any, count: int) -> Sequence[object]:
    if isinstance(result, str | bytes | dict | set) or not hasattr(result, "__iter__"):
        raise OutputMismatch(f"{count} outputs were declared, but the function returned one {type(result).__name__}")
    outputs = list(result)
    if len(outputs) != count:
        raise OutputMismatch(f"{count} outputs were declared, but the function returned {len(outputs)}")
    return outputs


def _convert(output: object, text: str) -> object:
    import numpy

    dtype, shape = parse_returns(text)
    try:
        array = numpy.asarray(output)
        converted = array.astype(dtype, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        kind = getattr(output, "dtype", type(output).__name__)
        raise OutputMismatch(f"{text} was declared, and {kind} does not convert to it") from None
    if converted is not array and converted.dtype.kind in "iu" and not numpy.array_equal(converted, array):
        raise OutputMismatch(f"{text} was declared, and the values do not fit in it")  # NumPy lets them wrap around.
    fits = shape is None or (
        len(shape) == array.ndim and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
    )
    if not fits:
        raise OutputMismatch(f"{text} was declared, but the shape is {list(array.shape)}")
    return converted if converted.ndim or isinstance(output, numpy.ndarray) else converted[()]
