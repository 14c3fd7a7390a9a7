"""Pickling what a call takes. Handles become its inputs, and so does whatever is too large to travel with it."""

import contextlib
import io
import os
import pickle
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from clusterctl.base.limits import INLINE_BYTES
from clusterctl.data import values
from clusterctl.errors import HandleNotFound
from clusterctl.executor.call_files import Data
from clusterctl.executor.handles import Handle, PerWorker
from clusterctl.executor.job import ClientJob
from clusterctl.executor.large_arguments import ArgumentStore
from clusterctl.serialization import generators, paths, startup
from clusterctl.serialization.pickler import Pickler, Reduction, dumps


class Packing(Pickler):
    """A pickler for a call's function, or for all of its arguments together, which notes what they take."""

    def __init__(self, job: ClientJob, store: ArgumentStore, inline: int = INLINE_BYTES) -> None:
        """At most `inline` bytes travel with the call."""
        self._inline = inline
        self._pieces: list[Any] = []
        file: Any = SimpleNamespace(write=self._pieces.append)
        super().__init__(file)
        self.inputs: dict[int, Handle[Any]] = {}  # None may be released before the call is queued.
        self.groups: list[PerWorker[Any]] = []
        self.data: dict[str, None] = {}  # The paths of the data sets that it takes.
        self.takes_handles = False  # Some of its inputs are the caller's own.
        self.size = self.stored_bytes = 0  # The first counts also what had been stored before.
        self.modules: set[str] = set()  # These hold the classes of the objects that it has seen.
        self._job = job
        self._store = store

    def pickled(self, value: object) -> bytes:
        """The start of a long pickle is stored, and only once for the calls that differ in nothing but their end."""
        try:
            self.dump(value)
            if values.at_home:  # This is a task that works in a copy, and its child may run in another.
                self._pieces[:] = [paths.leaving(b"".join(pickle.PickleBuffer(each).raw() for each in self._pieces))]
            *start, rest = (pickle.PickleBuffer(piece).raw() for piece in self._pieces)
        finally:
            self._pieces.clear()
            self.clear_memo()
        if sum(map(len, start)) + len(rest) <= self._inline:
            return b"".join([*start, rest])
        if len(rest) > INLINE_BYTES or not start:
            start, rest = [*start, rest], rest[:0]
        return pickle.dumps(_Call(values.load_long, self._stored(b"".join(start)), bytes(rest)))

    def include(self, other: "Packing") -> None:
        """Take all that the call's function takes."""
        self.inputs |= other.inputs
        self.groups += other.groups
        self.data |= other.data
        self.modules |= other.modules
        self.lent += other.lent

    def input_for(self, handle: Handle[Any]) -> int:
        """Make the handle an input of the call."""
        if handle._job is not self._job:
            if handle._job.cluster != self._job.cluster:
                raise HandleNotFound(
                    f"handle {handle.id} belongs to another cluster, {handle._job.connection.address.name}"
                )
            handle.running()  # Once its own client has had an answer, the head knows of it.
            handle = self._job.adopt(handle._key)
        self.data.update(dict.fromkeys(handle._data))
        self.inputs[handle._key] = handle
        return handle._key

    def reducer_override(self, value: Any) -> Reduction:
        kind = type(value)
        self.takes_handles |= kind is PerWorker or kind is Handle
        if kind is PerWorker:
            self.groups.append(value)
            return values.take_input, (self.input_for(value._group),)
        if kind is Handle:
            return values.take_input, (self.input_for(value),)
        if issubclass(kind, Data):
            self.data[value.path] = None
            return values.data_place, (os.fsencode(value.path),)  # As text, the name would be moved like a path.
        if values.is_array(value) and value.nbytes > self._inline and not value.dtype.hasobject:
            return values.copy_input, (self._stored(value),)
        if values.is_array(value) and not (value.flags.writeable or self.inherited):  # A call may change its copy.
            return value.copy("A").__reduce_ex__(5)
        self.modules.add(str(kind.__module__))
        return super().reducer_override(value)

    def reduce_generator(self, generator: Any) -> Reduction:
        reduction = super().reduce_generator(generator)
        if reduction is NotImplemented and self.inherited:
            named = any(generators.is_named_by(generator, function) for function in self.functions)
            return generators.continuing(generator, dumps(generator), diverge=named)
        return reduction

    def _stored(self, value: Any) -> int:
        handle, added = self._store.share(value)
        self.size += len(value) if type(value) is bytes else value.nbytes
        self.stored_bytes += added
        return self.input_for(handle)


def initializer_for(steps: Sequence[startup.Step], lent: list[object]) -> bytes:
    """Pickle the calls that prepare each runner. What they borrow from this process is added to `lent`."""
    if not steps:
        return b""
    pickler = Pickler(file := io.BytesIO())
    pickler.inherited = 1
    pickler.dump(list(steps))
    lent += pickler.lent
    return file.getvalue()


def failing(error: Exception) -> bytes:
    """Make the payload of a call that could not be pickled. It fails as a task, so that its dependants do too."""
    error.add_note("The function or one of its arguments could not be pickled.")
    with contextlib.suppress(Exception):
        pickle.loads(data := pickle.dumps(error))
        return pickle.dumps(_Call(values.raise_pickled, data))
    data = pickle.dumps(pickle.PicklingError(f"the call cannot be pickled: {error}"))
    return pickle.dumps(_Call(values.raise_pickled, data))


class _Call:
    """An object that calls a function when it is unpickled."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction
