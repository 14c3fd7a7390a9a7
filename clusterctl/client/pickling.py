"""This pickles what a call takes. Handles become its inputs, and so does whatever is too large to travel with it."""

import contextlib
import io
import pickle
from collections.abc import Sequence
from typing import Any

from clusterctl.base.limits import INLINE_BYTES
from clusterctl.client.arguments import ArgumentStore
from clusterctl.client.call_files import Data
from clusterctl.client.futures import ClientJob
from clusterctl.client.handles import Handle, PerWorker
from clusterctl.data import values
from clusterctl.errors import HandleNotFound
from clusterctl.protocol.codec import pack
from clusterctl.serialization import generators, startup
from clusterctl.serialization.pickler import Pickler, Reduction, dumps

# Pickle keeps no identity for these.
_UNSHARED = frozenset((type(None), bool, int, float))


class CarriesCode(Exception):
    """This ends the pickling of arguments that cannot travel apart from their function."""


class Packing(Pickler):
    """This pickles one call's parts in order and with one memo, so that an object that they share stays one."""

    def __init__(self, job: ClientJob, store: ArgumentStore, apart: bool = False) -> None:
        """With `apart`, the first function or class that would travel by value raises `CarriesCode`."""
        self._apart = apart
        self._file = io.BytesIO()
        super().__init__(self._file)
        self.inputs: dict[int, Handle[Any]] = {}  # None may be released before the call is queued.
        self.groups: list[PerWorker[Any]] = []
        self.data: dict[str, None] = {}  # These are the paths of the data sets that it takes.
        self.stored_bytes = 0
        self.modules: set[str] = set()  # These hold the classes of the objects that it has seen.
        self._job = job
        self._store = store

    def whole(self, *objects: object) -> bytes:
        """Pickle a function, or anything else that is not split."""
        data = b"".join(map(self.pickled, objects))
        return data if len(data) <= INLINE_BYTES else pack([self._stored(data)])

    def arguments(self, args: Sequence[object], kwargs: dict[str, object]) -> bytes:
        """Pickle the arguments. Each large one is stored by itself, since other calls may share it."""
        large, store = set(), self._store
        segments: list[bytes | int] = []
        small = b""
        # A pickle's bytes depend on what came before it, so those that are likely to be stored already go first.
        for each in sorted((*args, *kwargs.values()), key=lambda each: id(each) not in store.last_large):
            if type(each) in _UNSHARED:
                continue
            if len(data := self.pickled(each)) > INLINE_BYTES:
                segments += [small, self._stored(data)]
                large.add(id(each))
                small = b""
            else:
                small += data
        store.last_large = large
        segments.append(small + self.pickled((args, kwargs)))
        if sum(len(each) for each in segments if isinstance(each, bytes)) > INLINE_BYTES:
            segments = [self._stored(each) if each and isinstance(each, bytes) else each for each in segments]
        return pack(segments)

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
        if isinstance(value, PerWorker):
            self.groups.append(value)
            value = value._group
        if isinstance(value, Handle):
            return values.take_input, (self.input_for(value),)
        if isinstance(value, Data):
            self.data[value.path] = None
            return values.data_place, (value.path,)
        if values.is_array(value) and value.nbytes > INLINE_BYTES and not value.dtype.hasobject:
            return values.copy_input, (self._stored(value),)
        self.modules.add(str(type(value).__module__))
        reduction = super().reducer_override(value)
        if self._apart and self.has_code:
            raise CarriesCode
        return reduction

    def reduce_generator(self, generator: Any) -> Reduction:
        reduction = super().reduce_generator(generator)
        if reduction is NotImplemented and self.inherited:
            named = any(generators.is_named_by(generator, function) for function in self.functions)
            return generators.continuing(generator, dumps(generator), diverge=named)
        return reduction

    def _stored(self, value: object) -> int:
        handle, added = self._store.share(value)
        self.stored_bytes += added
        return self.input_for(handle)

    def has_any(self, ids: set[int]) -> bool:
        """Say whether one of the objects with those ids has been pickled."""
        return bool(ids) and not ids.isdisjoint(self.memo.copy())

    def pickled(self, value: object) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.dump(value)
        return self._file.getvalue()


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
        return pickle.dumps(_Raising(data))
    return pickle.dumps(_Raising(pickle.dumps(pickle.PicklingError(f"the call cannot be pickled: {error}"))))


class _Raising:
    """This raises an exception when it is unpickled."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return values.raise_pickled, (self._pickled,)
