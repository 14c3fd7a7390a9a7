"""Storing a large argument once for all the calls that take it.

An argument is known again by its content, never by its identity, since the caller may change an array between two
calls. Hashing each one would take longer than storing it. So it is first looked up by a label, which is its description
and a sample of its bytes. Only one whose label is known is compared in full: by a digest the first time, and from then
on with a copy. A label can thus cost time, but never gives a call the wrong value.
"""

import contextlib
import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from clusterctl.base.limits import GIB, INLINE_BYTES, MIB
from clusterctl.data import valuefile, values
from clusterctl.data.valuefile import Part
from clusterctl.executor.handles import Handle
from clusterctl.executor.job import ClientJob
from clusterctl.protocol.codec import pack
from clusterctl.protocol.stored import Value

# A large argument stays stored this long after its last use, in case another call takes it, up to this much in all.
LINGER_SECONDS = 30.0
LINGER_BYTES = GIB
# The client keeps copies of up to this much of those that it has seen twice.
_COPIED_BYTES = 256 * MIB
# A label has about this many bytes from all over each part. Their step is odd, so as to reach each byte of a number.
_SAMPLES = 256


class _Stored:
    """A large argument that calls have taken lately."""

    def __init__(self, handle: Handle[Any], size: int, file: Path | None, digest: bytes) -> None:
        """Without a file on this machine to compare with, it needs its digest."""
        self.handle = handle
        self.size = size
        self.used = time.monotonic()
        self.copy: Sequence[object] | None = None  # Comparing with this is several times as quick as hashing.
        self._file = file
        self._digest = digest

    def holds(self, content: Sequence[Part]) -> bool:
        if self.copy:
            return self.copy == content
        # Another thread may be changing the content, so only a copy that has been checked can stand for what is stored.
        copy = [bytearray(part) for part in content] if self.size <= _COPIED_BYTES else None
        if is_same := self.digest() == _digest_of(copy or content):
            self.copy = copy
        return is_same

    def digest(self) -> bytes:
        """Give nothing if its file has gone."""
        if self._file and not self._digest:
            with contextlib.suppress(OSError):
                self._digest = _digest_of(valuefile.read(self._file))
        return self._digest


class ArgumentStore:
    """Uploads values, and remembers the recent arguments among them."""

    def __init__(self, job: ClientJob, submit: Callable[[bytes], Handle[Any]]) -> None:
        self._job = job
        self._submit = submit
        # The last used is last. Each is under its label, with its digest added once a later one has taken the label.
        self._recent: dict[bytes, _Stored] = {}
        self._added = 0  # So much has been stored since the last look at what may go.

    def put(self, value: object) -> Handle[Any]:
        return self._submit(pack(values.encode(value, self._job.store)))

    def share(self, value: object) -> tuple[Handle[Any], int]:
        """Store an argument, unless an equal one has just been. Also give the bytes that this added."""
        described, content = _split(value)
        label = pack([described, *(bytes(part[:: len(part) // _SAMPLES | 1]) for part in content)])
        known = self._recent.pop(label, None)
        had_copy = bool(known and known.copy)
        if known and not known.holds(content):
            self._recent[label + (known.digest() or b"gone")] = known
            known = self._recent.pop(label + _digest_of(content), None)
        stored = self._recent[label] = known or self._store(described, content)
        stored.used = time.monotonic()
        if (stored.copy and not had_copy) or self._added > LINGER_BYTES // 16:
            self.expire()
        return stored.handle, 0 if known else stored.size

    def expire(self, everything: bool = False) -> None:
        """The connection's thread calls this too, while others store. Unlike `list`, `copy` lets none of them in."""
        total = copied = self._added = 0
        for label, stored in reversed(self._recent.copy().items()):
            if everything or time.monotonic() - stored.used > LINGER_SECONDS or total > LINGER_BYTES:
                self._recent.pop(label, None)
            elif stored.copy and (copied := copied + stored.size) > _COPIED_BYTES:
                stored.copy = None
            total += stored.size

    def _store(self, described: Value, content: Sequence[Part]) -> _Stored:
        if self._job.connection.address.folder is None:  # What is hashed must be what is sent.
            content = [bytes(part) for part in content]
        key, file = self._job.store_ahead(content) if content else ("", None)
        self._added += described.size
        handle = self._submit(pack(described._replace(key=key)))
        return _Stored(handle, described.size, file, b"" if file else _digest_of(content))


def _split(value: object) -> tuple[Value, Sequence[Part]]:
    """Give a value's description, and the parts of its file unless it is small enough to need none."""
    raw = values.raw_parts(value)
    if raw and raw[0].size > INLINE_BYTES:  # This skips the preview, which takes as long as storing a middling array.
        return raw
    content: list[Part] = []

    def take(parts: Sequence[Part]) -> str:
        content.extend(parts)
        return "unsaved"

    return values.encode(value, take), content


def _digest_of(content: Sequence[Part | bytearray]) -> bytes:
    digest = hashlib.sha256(pack(list(map(len, content))))
    for part in content:
        digest.update(part)
    return digest.digest()
