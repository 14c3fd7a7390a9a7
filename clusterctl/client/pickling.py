"""Pickling what a call takes. Handles become its inputs, and so does whatever is too large to travel with it."""

import contextlib
import hashlib
import io
import marshal
import os
import pickle
import time
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import cloudpickle

from clusterctl.client.handles import Handle, PerWorker
from clusterctl.client.job import Job
from clusterctl.errors import HandleNotFound
from clusterctl.limits import GIB, INLINE_BYTES
from clusterctl.protocol import valuefile, values
from clusterctl.protocol.codec import pack
from clusterctl.protocol.disk import private_folder
from clusterctl.protocol.valuefile import Part
from clusterctl.protocol.work import Value

# A large argument stays stored this long after its last use, in case another call takes it, up to this much in all.
LINGER_SECONDS = 30.0
LINGER_BYTES = GIB
# In later versions of the format, the bytes depend on reference counts, so equal calls would not look equal.
_STABLE_MARSHAL = 2


class Depot:
    """Puts values on the head's disk, which is this machine's."""

    def __init__(self, job: Job, submit: Callable[[bytes], Handle[Any]]) -> None:
        self._job = job
        self._submit = submit
        self._recent: dict[bytes, tuple[Handle[Any], int, float]] = {}  # By content: size, and last use.

    def put(self, value: object) -> Handle[Any]:
        return self._submit(pack(values.encode(value, self._save)))

    def share(self, value: object) -> tuple[Handle[Any], int]:
        """Store an argument, unless an equal one has just been. Gives the bytes that this added."""
        content: list[Part] = []
        described = values.encode(value, lambda parts: content.extend(parts) or "unsaved")  # type: ignore[func-returns-value]
        digest = hashlib.sha256(pack(described))
        for part in content:
            digest.update(part)
        known = self._recent.pop(digest.digest(), None)
        handle = known[0] if known else self._store(described, content)
        self._recent[digest.digest()] = handle, described.size, time.monotonic()
        self.expire()
        return handle, 0 if known else described.size

    def expire(self, everything: bool = False) -> None:
        total, now = 0, time.monotonic()
        for digest, (_, size, used) in reversed(list(self._recent.items())):
            if everything or now - used > LINGER_SECONDS or total > LINGER_BYTES:
                self._recent.pop(digest, None)
            total += size

    def _store(self, described: Value, content: Sequence[Part]) -> Handle[Any]:
        return self._submit(pack(described._replace(key=self._save(content)) if content else described))

    def _save(self, parts: Sequence[Part]) -> str:
        folder, key = self._job.folder, f"put-{self._job.id}-{os.urandom(8).hex()}"
        try:
            valuefile.write(private_folder(folder.values) / key, parts)
        except OSError as error:
            raise folder.unwritable(error) from None
        return key


class Packing:
    """What has been found while pickling the parts of one call."""

    def __init__(self, job: Job, depot: Depot) -> None:
        self.inputs: dict[int, Handle[Any]] = {}  # Held, so that none is released before the call is queued.
        self.groups: list[PerWorker[Any]] = []
        self.stored_bytes = 0
        self._job = job
        self._depot = depot

    def dumps(self, value: object) -> bytes:
        data = self._pickle(value)
        return data if len(data) <= INLINE_BYTES else self._pickle(_Stored(data))

    def arguments(self, args: Sequence[object], kwargs: dict[str, object]) -> bytes:
        """Large ones are stored one by one, since other calls may share some of them."""
        data = self._pickle((args, kwargs))
        if len(data) <= INLINE_BYTES:
            return data
        pickles = {id(each): (each, self._pickle(each)) for each in (*args, *kwargs.values())}
        slim = {key: each if len(data) <= INLINE_BYTES else _Stored(data) for key, (each, data) in pickles.items()}
        return self.dumps(([slim[id(each)] for each in args], {name: slim[id(each)] for name, each in kwargs.items()}))

    def reduce(self, value: Any) -> Any:
        if isinstance(value, PerWorker):
            self.groups.append(value)
            value = value._group
        if isinstance(value, Handle):
            return values.take_input, (self._take(self._own(value)),)
        if isinstance(value, _Stored):
            return values.unpickle_input, (self._store(value.data),)
        if values.is_array(value) and value.nbytes > INLINE_BYTES and not value.dtype.hasobject:
            return values.take_input, (self._store(value),)
        return NotImplemented

    def _own(self, handle: Handle[Any]) -> Handle[Any]:
        if handle._job is self._job:
            return handle
        if handle._job.cluster != self._job.cluster:
            raise HandleNotFound(f"handle {handle.id} belongs to another cluster, {handle._job.folder.name}")
        handle.running()  # Once its own client has had an answer, the head knows of it.
        return self._job.adopt(handle._key)

    def _store(self, value: object) -> int:
        handle, added = self._depot.share(value)
        self.stored_bytes += added
        return self._take(handle)

    def _take(self, handle: Handle[Any]) -> int:
        self.inputs[handle._key] = handle
        return handle._key

    def _pickle(self, value: object) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, protocol=5)
        pickler.packing = self
        pickler.dump(value)
        return file.getvalue()


class _Stored:
    """Stands for the object that this is the pickle of."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    packing: Packing

    def reducer_override(self, value: object) -> Any:
        if type(value) is CodeType:  # Cloudpickle drops the file's name, and with it the source in tracebacks.
            with contextlib.suppress(ValueError):
                return marshal.loads, (marshal.dumps(value, _STABLE_MARSHAL),)
        reduced = self.packing.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def failing(error: Exception) -> bytes:
    """The payload of a call that could not be pickled. It fails as a task, so that its dependants fail too."""
    error.add_note("The function or one of its arguments could not be pickled.")
    with contextlib.suppress(Exception):
        pickle.loads(data := pickle.dumps(error))
        return pickle.dumps(_Raising(data))
    return pickle.dumps(_Raising(pickle.dumps(pickle.PicklingError(f"the call cannot be pickled: {error}"))))


class _Raising:
    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return values.raise_pickled, (self._pickled,)
