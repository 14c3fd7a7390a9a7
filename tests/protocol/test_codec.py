"""Whatever is sent arrives equal, and whatever else arrives is refused as `Malformed` and nothing worse."""

import contextlib
from collections.abc import Sequence
from types import UnionType
from typing import NamedTuple, Union, get_args, get_origin

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.core import rows
from clusterctl.protocol import answers, client, node, runner, stored
from clusterctl.protocol.client import Release, Submit
from clusterctl.protocol.codec import Malformed, Vocabulary, encode, pack, packer, unpack
from clusterctl.protocol.node import Done
from clusterctl.protocol.stored import Call, Value

RECORDS = [
    kind
    for module in (answers, client, stored, node, runner, rows)
    for kind in vars(module).values()
    if isinstance(kind, type) and hasattr(kind, "_fields") and kind.__module__ == module.__name__
    if kind not in (rows.Changes, rows.Decisions)  # These are never encoded.
]
VOCABULARY = Vocabulary(*RECORDS)
TAGS = {kind: tag for tag, kind in VOCABULARY.kinds.items()}
SCALARS = {
    type(None): st.none(),
    bool: st.booleans(),
    int: st.integers(-(1 << 63), (1 << 64) - 1),
    float: st.floats(allow_nan=False),
    bytes: st.binary(max_size=8),
    str: st.text(max_size=8) | st.just("a file name that is not UTF-8: \udcff"),
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def instances(annotation):
    if get_origin(annotation) in (Union, UnionType):
        return st.one_of(*map(instances, get_args(annotation)))
    if get_origin(annotation) is Sequence:
        return st.lists(instances(*get_args(annotation)), max_size=2).map(tuple)
    if annotation in SCALARS:
        return SCALARS[annotation]
    return st.tuples(*map(instances, annotation.__annotations__.values())).map(annotation._make)


def fits(value, annotation):
    if get_origin(annotation) in (Union, UnionType):
        return any(fits(value, member) for member in get_args(annotation))
    if get_origin(annotation) is Sequence:
        return type(value) is tuple and all(fits(item, *get_args(annotation)) for item in value)
    if annotation in SCALARS:
        return type(value) is annotation or (annotation is float and type(value) is int)
    fields = annotation.__annotations__.values()
    return type(value) is annotation and len(value) == len(fields) and all(map(fits, value, fields))


def refused_or_well_typed(data):
    with contextlib.suppress(Malformed):
        return all(fits(message, type(message)) for message in VOCABULARY.decode(data))
    return True


records = st.one_of(*map(instances, RECORDS))
anything = st.recursive(
    st.one_of(*SCALARS.values(), st.just(msgpack.ExtType(1, b"")), st.just(msgpack.Timestamp(1))),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)


@pytest.mark.parametrize("kind", RECORDS, ids=lambda kind: kind.__name__)
@settings(seeded, max_examples=5)
@given(data=st.data())
def test_every_record_arrives_equal_and_with_its_types(kind, data):
    record = data.draw(instances(kind))
    for arrived in unpack(pack(record), kind), unpack(packer()(record), kind), *VOCABULARY.decode(encode([record])):
        assert arrived == record
        assert fits(arrived, kind)


@seeded
@given(st.binary(max_size=40))
def test_noise_is_refused(data):
    assert refused_or_well_typed(data)


@seeded
@given(records, st.data())
def test_a_message_with_a_damaged_byte_is_refused_or_still_well_typed(record, data):
    damaged = bytearray(encode([record]))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    assert refused_or_well_typed(bytes(damaged))


@seeded
@given(records, anything, st.data())
def test_a_message_with_anything_in_any_place_is_refused_or_still_well_typed(record, intruder, data):
    def infiltrate(value):
        if not (isinstance(value, tuple) and value and data.draw(st.integers(0, 4))):
            return intruder
        at = data.draw(st.integers(0, len(value) - 1))
        return (*value[:at], infiltrate(value[at]), *value[at + 1 :])

    assert refused_or_well_typed(pack([(TAGS[type(record)], infiltrate(record))]))


def test_a_message_that_is_cut_short_or_runs_on_is_refused():
    whole = encode([Submit(1024, [Call(1024, b"payload", [2048])])])
    for data in *(whole[:end] for end in range(len(whole))), whole + b"\0":
        with pytest.raises(Malformed):
            VOCABULARY.decode(data)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x91" * 100_000 + b"\x90", id="endless nesting"),
        pytest.param(b"\xdd\xff\xff\xff\xff", id="four billion items"),
        pytest.param(pack([(["Release"], [[]])]), id="a name that is not text"),
        pytest.param(pack([("Release", [[True]])]), id="a bool for an int"),
        pytest.param(pack([("Release", [])]), id="too few fields"),
        pytest.param(pack([("Release", [[], 1])]), id="too many fields"),
        pytest.param(encode([Done(1, 2, 0.5)]), id="another peer's message"),
    ],
)
def test_what_a_peer_may_not_send_is_refused(data):
    with pytest.raises(Malformed):
        Vocabulary(Release).decode(data)


def test_fields_that_an_earlier_release_lacked_take_their_defaults():
    class OldValue(NamedTuple):
        form: str
        type: str
        size: int

    assert unpack(pack((1, 2, 0.5, [OldValue("json", "int", 1)])), Done) == Done(1, 2, 0.5, (Value("json", "int", 1),))
