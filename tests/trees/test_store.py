"""A store gives a block as it was stored or not at all, and collection spares what anyone uses."""

import errno
import os
import time

import pytest

from clusterctl.base.limits import BLOCK_BYTES
from clusterctl.trees import collect, store
from clusterctl.trees.checkout import Checkouts, Tree
from clusterctl.trees.collect import Rule, collect_checkouts, collect_packs, hold
from clusterctl.trees.entries import Block, blocks_in, key_of, manifest_of
from clusterctl.trees.lent import Lent
from clusterctl.trees.scan import Scanner
from clusterctl.trees.store import Store
from tests.trees.deliveries import fetch_from, version

EVERYTHING = Rule(before=float("inf"))


def add(to, *contents):
    blocks = [Block(key_of(data), len(data)) for data in contents]
    to.fill(blocks, iter(contents))
    return blocks


def check_out(checkouts, name, files, lent):
    tree = Tree(name, key_of(manifest_of(files)), manifest_of(files))
    checkouts.make([tree], fetch_from(lent), Lent())
    return tree.key


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("damage", ["emptied", "changed", "removed"])
def test_a_damaged_block_is_lacking_and_can_be_stored_again(tmp_path, damage, restarted):
    spoilt, sound = add(ours := Store(tmp_path), b"spoilt", b"sound")
    [pack] = tmp_path.iterdir()
    content = {"emptied": b"", "changed": pack.read_bytes().replace(b"spoilt", b"SPOILT"), "removed": None}[damage]
    pack.unlink()
    if content is not None:
        pack.write_bytes(content)
        os.utime(pack, (0, 0))
    ours = Store(tmp_path) if restarted else ours
    assert ours.lacking([spoilt, sound]) == ([spoilt] if damage == "changed" else [spoilt, sound])
    assert ours.read(spoilt.key) is None
    add(ours, b"spoilt")
    assert ours.read(spoilt.key, 1, 2) == (b"po", 6)


def test_an_upload_for_which_the_disk_runs_out_gives_its_room_back(tmp_path, monkeypatch):
    def arriving():
        yield from (b"1", b"2")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "_ROUND_BYTES", 1)
    with pytest.raises(OSError, match="No space"):
        Store(tmp_path).fill([Block(key_of(data), 1) for data in (b"1", b"2", b"3")], arriving())
    assert not list(tmp_path.iterdir())


def test_collection_spares_our_trees_and_those_that_another_cluster_holds(tmp_path):
    ours, lent, trees = Store(tmp_path), Lent(), {}
    for name in "ours", "theirs", "nobody's":
        add(ours, name.encode())
        trees[name] = add(ours, manifest_of([version("/f", name, lent)]))[0].key
    hold(tmp_path, "another", [trees["theirs"]])
    assert collect_packs(ours, [trees["ours"]], (), EVERYTHING) > 0
    assert [name for name in trees if ours.read(key_of(name.encode())) and ours.tree(trees[name])] == ["ours", "theirs"]
    hold(tmp_path, "another", ())
    collect_packs(ours, (), (), EVERYTHING)
    assert not list(tmp_path.glob("*.pack"))


def test_over_its_budget_a_store_loses_its_oldest_but_nothing_recent(tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "_PACK_WEIGHT", 1)
    ours, keys = Store(tmp_path), []
    for age in 3, 2, 0:
        keys.append(add(ours, bytes([age]) * 1000)[0].key)
        os.utime(*ours.packs_of(keys[-1:]), (0, time.time() - age * collect.RECENT_SECONDS))
    collect_packs(ours, (), (), Rule(budget=2500))
    assert list(map(ours.has, keys)) == [False, True, True]
    collect_packs(ours, (), (), Rule(budget=0))
    assert list(map(ours.has, keys)) == [False, False, True]


@pytest.mark.parametrize("disk", ["usual", "no hard links", "whole seconds"])
def test_a_new_version_of_a_tree_fetches_only_what_has_changed(tmp_path, monkeypatch, disk):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    def round_times(path, ns=None, utime=os.utime, **options):
        utime(path, **options, **({"ns": tuple(each - each % 10**9 for each in ns)} if ns else {}))

    if disk != "usual":
        monkeypatch.setattr(os, *(("link", refuse) if disk == "no hard links" else ("utime", round_times)))
    checkouts, old, new = Checkouts(tmp_path, read_only=True), Lent(), Lent()
    same = version("/same", "same", old)._replace(modified_ns=10**18 + 123_456_789)
    first = check_out(checkouts, "set", [same, version("/other", "1", old)], old)
    second = check_out(checkouts, "set", [same, version("/other", "2", new)], new)
    hold(tmp_path, "node", [second])
    collect_checkouts(checkouts, EVERYTHING)
    assert checkouts.find(first) is None
    found = checkouts.find(second)
    assert Scanner().scan([found.path(same)])[0].key == same.key


def test_holes_are_neither_stored_nor_written(tmp_path):
    with open(path := tmp_path / "sparse", "wb") as file:
        file.seek(3 * BLOCK_BYTES + 5)
        file.write(b"middle")
        file.truncate(6 * BLOCK_BYTES + 1)
    [entry] = (scanner := Scanner()).scan([str(path)])
    assert len(Store(tmp_path / "store").lacking(blocks_in([entry]))) == 1
    checkouts = Checkouts(tmp_path / "data", read_only=False)
    copy = tmp_path / checkouts.find(check_out(checkouts, "set", [entry], scanner.lent)).path(entry)
    assert copy.stat().st_blocks < 256 and copy.read_bytes() == path.read_bytes()


def test_a_damaged_pack_that_cannot_be_rewritten_keeps_its_sound_blocks(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    spoilt, sound = add(Store(tmp_path), b"spoilt", b"sound")
    [pack] = tmp_path.iterdir()
    pack.write_bytes(pack.read_bytes().replace(b"spoilt", b"SPOILT"))
    monkeypatch.setattr(store.PackWriter, "add", full)
    ours = Store(tmp_path)
    assert (ours.lacking([spoilt, sound]), ours.read(sound.key)) == ([spoilt], (b"sound", 5))


def test_a_store_remembers_nothing_of_the_packs_that_have_been_collected(tmp_path):
    ours = Store(tmp_path)
    for number in range(3):
        add(ours, bytes([number]))
    collect_packs(ours, (), (), EVERYTHING)
    assert ".pack" not in repr(vars(ours))
