"""A fetch gives the right blocks in order, whatever the link does, or says which one cannot be had."""

import os
import random
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.protocol.node import Peer
from clusterctl.protocol.trees import GivePieces, Piece
from clusterctl.trees import fetch
from clusterctl.trees.checkout import Checkouts, Tree
from clusterctl.trees.entries import Block, blocks_in, key_of, manifest_of
from clusterctl.trees.fetch import Abandoned, BlockExchange, Origin, Unavailable
from clusterctl.trees.lent import Lent
from clusterctl.trees.scan import Scanner, StampIndex, until_steady

INLINE = SimpleNamespace(in_thread=lambda work, then: then(work()))


def linked_to(source, copies=lambda: 1):
    """Give an exchange whose peer has that source. Each reply arrives `copies` times."""

    def reply(message, data):
        ours.traffic.append(len(data))
        for _ in range(copies()):
            ours.receive(message, data, None, INLINE)

    ours = BlockExchange(lambda _, request: BlockExchange(None, source).receive(request, b"", reply, INLINE))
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


def test_a_sender_that_is_slow_does_not_make_its_link_seem_so():
    (pace := linked_to(Lent()).pace_of("n1")).note(CHUNK_BYTES, CHUNK_BYTES, seconds=2)
    assert pace.is_slow
    pace.note(CHUNK_BYTES, CHUNK_BYTES // 8, seconds=0.2, serving_seconds=0.19)
    assert not pace.is_slow


def test_only_a_sample_of_what_cannot_shrink_is_compressed(monkeypatch):
    tried, compress = [], zlib.compress
    monkeypatch.setattr(zlib, "compress", lambda data, level: tried.append(len(data)) or compress(data, level))
    noise = random.Random(0).randbytes(CHUNK_BYTES)
    request = GivePieces(1, [Piece(key_of(noise), 0, len(noise))], compress=True)
    reply, data = BlockExchange(None, Lent([noise])).serve(request)
    assert data == noise and not reply.compressed and 0 < sum(tried) < len(noise) / 50


def test_a_block_that_has_changed_nearby_is_asked_for(tmp_path):
    (path := tmp_path / "f").write_bytes(content := b"1" * 100_000)
    (nearby := Lent()).spare = Scanner().scan([str(path)])
    exchange = linked_to(Lent([content]))
    assert list(exchange.fetch(blocks_of([content]), Origin(Peer("n1")), nearby)) == [content] and not exchange.traffic
    path.write_bytes(b"2" * 100_000)
    assert list(exchange.fetch(blocks_of([content]), Origin(Peer("n1")), nearby)) == [content]


def test_nodes_that_make_the_same_tree_on_one_disk_keep_one_copy(tmp_path):
    (path := tmp_path / "f").write_text("sound")
    [file] = (scanner := Scanner()).scan([str(path)])
    manifest = manifest_of([file])
    checkouts, tree = Checkouts(tmp_path / "trees", read_only=False), Tree("set", key_of(manifest), manifest)

    def make():
        exchange = linked_to(scanner.lent)
        checkouts.make([tree], lambda blocks, _: exchange.fetch(blocks, Origin(Peer("n1"))), lent := Lent())
        assert lent.read(file.key) == (b"sound", 5)

    make()
    make()
    assert len(os.listdir(checkouts.path)) == 1
    Path(checkouts.find(tree.key).path(file)).write_text("spoilt")
    make()
    make()
    assert len(os.listdir(checkouts.path)) == 2
    assert Path(checkouts.find(tree.key).path(file)).read_text() == "sound"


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
