"""A fetch gives the right blocks in order, whatever the link does, or says which one cannot be had."""

import random
from types import SimpleNamespace

import pytest

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.protocol.node import Peer
from clusterctl.trees import fetch
from clusterctl.trees.entries import Block, blocks_in, key_of
from clusterctl.trees.fetch import Abandoned, Exchange, Origin, Unavailable
from clusterctl.trees.lent import Lent
from clusterctl.trees.scan import Scanner, StampIndex, until_steady

INLINE = SimpleNamespace(in_thread=lambda work, then: then(work()))


def linked_to(source, copies=lambda: 1):
    """Give an exchange whose peer has that source. Each reply arrives `copies` times."""

    def reply(message, data):
        ours.traffic.append(len(data))
        for _ in range(copies()):
            ours.receive(message, data, None, INLINE)

    ours = Exchange(lambda _, request: Exchange(None, source).receive(request, b"", reply, INLINE))
    ours.traffic = []
    return ours


def blocks_of(contents):
    return [Block(key_of(data), len(data)) for data in contents]


@pytest.mark.parametrize("seed", range(5))
def test_blocks_of_any_size_arrive_over_a_link_that_loses_and_repeats(seed, monkeypatch):
    monkeypatch.setattr(fetch, "_ASK_AGAIN_SECONDS", 0.001)
    chance = random.Random(seed)
    distinct = [chance.randbytes(chance.choice([1, 100, 70_000, CHUNK_BYTES + 1])) for _ in range(12)]
    contents, exchange = chance.choices(distinct, k=30), linked_to(Lent(distinct), lambda: chance.randrange(3))
    assert list(exchange.fetch(blocks_of(contents), Origin(Peer("n1")))) == contents
    assert [exchange.fetch_one(key_of(data), Origin(Peer("n1"))) for data in distinct] == distinct
    assert not exchange.awaited


def test_small_blocks_travel_together_and_only_once_and_only_if_they_are_not_here():
    contents = [b"%1000d" % number for number in range(1000)]
    exchange = linked_to(Lent(contents))
    assert list(exchange.fetch(blocks_of(contents * 2), Origin(Peer("n1")), Lent(contents[:100]))) == contents * 2
    assert len(exchange.traffic) < 20 and sum(exchange.traffic) == 900_000


def test_a_slow_link_gets_its_blocks_compressed():
    exchange = linked_to(Lent([text := b"the same words " * 1000]))
    exchange.pace_of("n1").note(CHUNK_BYTES, CHUNK_BYTES, seconds=2)
    assert list(exchange.fetch(blocks_of([text]), Origin(Peer("n1")))) == [text]
    assert sum(exchange.traffic) < len(text) / 10


def test_a_file_that_changes_after_its_scan_is_never_taken_and_is_scanned_again(tmp_path):
    (path := tmp_path / "f").write_text("1" * 100_000)

    def send(scanner):
        blocks = list(blocks_in(scanner.scan([str(path)])))
        path.write_text(str(int(path.read_text()[0]) + 1) * 100_000)
        return list(linked_to(scanner.lent).fetch(blocks, Origin(Peer("n1"))))

    with pytest.raises(Unavailable):
        send(Scanner())
    assert until_steady(StampIndex(), send) == [b"3" * 100_000]


def test_a_fetch_that_nobody_waits_for_ends():
    exchange = linked_to(Lent([b"1"]), copies=lambda: 0)
    with pytest.raises(Abandoned):
        next(exchange.fetch(blocks_of([b"1"]), Origin(Peer("n1"), lambda: exchange.traffic)))
