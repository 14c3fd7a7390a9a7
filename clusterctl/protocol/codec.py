"""The codec turns named tuples into msgpack and back. What it reads is checked against their annotations, once.

A record is an array of its fields in order. The journal stores records the same way, so a field is only ever
added at the end and with a default.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import msgpack

# Every frame begins with this. A release that changes any message raises it, and then talks to no other release.
PROTOCOL = 3

T = TypeVar("T")
Message = tuple[Any, ...]
_Reader = Callable[[Any], Any]
_ONLY_TUPLES = {tuple}


class Malformed(ValueError):
    """Bytes that the other side is not allowed to send."""


def packer() -> Callable[[object], bytes]:
    """Return a quicker `pack`, for use by one thread."""
    return msgpack.Packer(unicode_errors="surrogatepass").pack  # type: ignore[no-any-return]


def pack(value: object) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass", buf_size=512)  # type: ignore[no-any-return]


def unpack(data: bytes, kind: type[T]) -> T:
    """Read a record, or a `Sequence` of them."""
    return _checked(kind)(_parse(data))  # type: ignore[no-any-return, arg-type]


def unpack_all(data: bytes, kind: type[T]) -> Iterator[T]:
    """Read the records of a file that was appended to, as far as they are whole."""
    unpacker = msgpack.Unpacker(use_list=False, unicode_errors="surrogatepass", max_buffer_size=len(data) + 1)
    unpacker.feed(data)
    with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
        yield from map(_checked(kind), unpacker)  # type: ignore[arg-type]


def encode(messages: Iterable[Message], pack: Callable[[object], bytes] = pack) -> bytes:
    """Pack a list of messages, each with the name of its class, by which a `Vocabulary` knows it."""
    return pack([(type(message).__name__, message) for message in messages])


class Vocabulary:
    """A vocabulary decodes the messages that one kind of peer may send, and refuses all others."""

    def __init__(self, *kinds: type) -> None:
        self.kinds = {kind.__name__: kind for kind in kinds}

    def decode(self, data: bytes | memoryview) -> list[Message]:
        kinds = self.kinds
        tagged = _parse(data)
        if type(tagged) is not tuple:
            raise Malformed("not a list of messages")
        try:
            return [_checked(kinds[name])(fields) for name, fields in tagged]
        except (KeyError, TypeError, ValueError) as error:
            raise Malformed(f"unexpected message: {str(error)[:200]}") from None

    def decode_one(self, data: bytes) -> Message:
        messages = self.decode(data)
        if len(messages) != 1:
            raise Malformed("not one message")
        return messages[0]


def _parse(data: bytes | memoryview) -> Any:
    try:
        return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Malformed(f"not msgpack: {error}") from None


def _wire_form(annotation: Any) -> tuple[set[type], _Reader | None]:
    """Return the types that msgpack gives for an annotation, and the reader to use if it gives a tuple."""
    if get_origin(annotation) in (Union, UnionType):
        forms = [_wire_form(member) for member in get_args(annotation)]
        return set().union(*(types for types, _ in forms)), next((reader for _, reader in forms if reader), None)
    if get_origin(annotation) is Sequence or issubclass(annotation, tuple):
        return {tuple}, _checked(annotation)
    return ({float, int} if annotation is float else {annotation}), None


@functools.cache
def _checked(annotation: Any) -> _Reader:
    return _sequence_reader(*get_args(annotation)) if get_origin(annotation) else _record_reader(annotation)


def _sequence_reader(item: Any) -> _Reader:
    types, read_item = _wire_form(item)

    def read(items: Any) -> tuple[Any, ...]:
        if type(items) is tuple:
            if types == _ONLY_TUPLES:  # Their own reader checks that.
                return tuple(map(read_item, items))  # type: ignore[arg-type]
            if types.issuperset(map(type, items)):
                return tuple(map(read_item, items)) if read_item else items
        raise Malformed(f"not a sequence of {item}")

    return read


def _record_reader(kind: Any) -> _Reader:
    """Compile a reader, as `namedtuple` does its methods. Each task needs nine reads, and loops are far slower."""
    count = len(kind._fields)

    def read_shorter(fields: Any) -> Any:
        if type(fields) is not tuple or not count - len(kind._field_defaults) <= len(fields) < count:
            raise Malformed(f"not a {kind.__name__}")
        return _checked(kind)(_parse(pack(kind(*fields))))

    names: dict[str, Any] = {"kind": kind, "new": tuple.__new__, "read_shorter": read_shorter}
    tests, values = ["True"], []
    for at, annotation in enumerate(kind.__annotations__.values()):
        names[f"types{at}"], names[f"read{at}"] = _wire_form(annotation)
        tests.append(f"type(field{at}) in types{at}")
        # An empty sequence needs no reading, and is the common case.
        is_due = f"field{at}" if get_origin(annotation) is Sequence else f"type(field{at}) is tuple"
        values.append(f"read{at}(field{at}) if {is_due} else field{at}," if names[f"read{at}"] else f"field{at},")
    source = f"""
def read(fields):
    if type(fields) is tuple and len(fields) == {count}:
        [{", ".join(f"field{at}" for at in range(count))}] = fields
        if {" and ".join(tests)}:
            return new(kind, ({" ".join(values)}))
    return read_shorter(fields)
"""
    exec(source, names)
    return names["read"]  # type: ignore[no-any-return]
