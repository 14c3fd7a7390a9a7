"""The power fails, or the process is killed, at each step of a seeded run. Nothing is wrong afterwards, or lost."""

import os
import random
from pathlib import Path

import pytest

from clusterctl.base import files
from clusterctl.trees.checkout import Checkouts, Tree
from clusterctl.trees.entries import Block, manifest_of
from clusterctl.trees.landing import Landing
from clusterctl.trees.lent import Lent
from clusterctl.trees.store import Store
from tests.trees.deliveries import Work, fetch_from, texts, version, write
from tests.trees.power import Disk

NAMES = ["a", "b", "c", "d/a", "d/b", "d/e/f/a", "g/a"]


@pytest.fixture(params=range(int(os.environ.get("CLUSTERCTL_TEST_SEEDS", 4))))
def chance(request, monkeypatch):
    if request.param % 4 == 3:  # A large batch is flushed with all of its disk.
        monkeypatch.setattr(files, "_FLUSHED_SINGLY", 1)
    return random.Random(request.param)


@pytest.fixture
def disk(tmp_path, chance):
    (tmp_path / "disk").mkdir()
    return Disk(tmp_path / "disk", chance)


def some_texts(chance, step, within=""):
    return {within + name: chance.choice([f"{name}\n", f"{name}\n{step}\n"]) for name in chance.sample(NAMES, 4)}


def visible(folder):
    return {name: text for name, text in texts(folder).items() if ".clusterctl-" not in name}


def test_a_store_has_all_that_it_has_promised_and_nothing_that_is_wrong(disk, chance):
    lent = Lent(chance.randbytes(chance.randrange(1, 50)) for _ in range(5))
    blocks, path = [Block(key, len(data)) for key, data in lent.places.items()], disk.root / "state/files"
    with disk.watching():
        Store(path).fill(blocks, fetch_from(lent)(blocks))
    for promised in disk.restarts():
        store = Store(path)
        for key, _ in blocks:
            assert store.read(key) in ([lent.read(key)] if promised else [lent.read(key), None])


def test_a_tree_is_checked_out_whole_or_not_at_all(disk, chance):
    lent, wanted = Lent(), some_texts(chance, 1)
    tree = Tree("set", lent.add_tree(listed := [version(f"/{name}", wanted[name], lent) for name in wanted]), b"")
    checkouts = Checkouts(disk.root / "data", read_only=False)
    with disk.watching():
        checkouts.make([tree._replace(manifest=manifest_of(listed))], fetch_from(lent), Lent())
    found = [texts(Path(each.root)) if (each := checkouts.find(tree.key)) else None for _ in disk.restarts()]
    assert wanted in found and all(each in (wanted, None) for each in found)


@pytest.mark.parametrize(("whole", "is_rescan"), [("", False), ("", True), ("ck", False)])
def test_a_landing_is_finished_or_undone_by_the_next(disk, chance, whole, is_rescan):
    home, within = disk.root / "home", f"{whole}/" if whole else ""
    began, made = some_texts(chance, 0, within), some_texts(chance, 1, within)
    edits = {name: chance.choice([f"{began[name]}user\n", "own"]) for name in chance.sample(sorted(began), 2)}
    write(home, before := began | (edits if chance.random() < 0.6 else {}))
    if is_rescan:
        write(home, log := {"log": "1\n"})
        before, began, made = before | log, began | log, made | {"log": "1\n2\n"}
    work = Work(home, began, made, whole)
    work.delivery = work.delivery._replace(is_rescan=is_rescan)
    with disk.watching():
        landing = work.landing()
        landing.stage(fetch_from(work.lent))
        landing.commit()
        disk.promised = True
        landing.forget()
    after = texts(home)
    assert after != before
    for promised in disk.restarts():
        now = visible(home)
        if promised:
            assert now == after
        elif whole:
            assert now in (before, after)
        assert all(now.get(name) in (before.get(name), after.get(name)) for name in {*before, *after, *now})
        for interrupted in Landing.interrupted(work.notes):
            if interrupted.is_resumed:
                interrupted.commit()
            else:
                interrupted.forget()
        assert visible(home) in (before, after)
        if not promised:  # Its node asks again.
            work.land()
            assert texts(home) == after


def test_the_disk_does_drop_what_was_not_flushed(disk):
    with disk.watching(), files.replacing(disk.root / "f", flushed=False) as file:
        file.write(b"42")
    assert {texts(disk.root).get("f") for promised in disk.restarts() if promised} == {None, "", "42"}


def test_a_file_that_replaces_another_is_whole_once_it_is_promised(disk):
    write(disk.root, {"f": "1"})
    with disk.watching(), files.replacing(disk.root / "f") as file:
        file.write(b"42")
    assert {(promised, texts(disk.root)["f"]) for promised in disk.restarts()} == {
        (False, "1"),
        (False, "42"),
        (True, "42"),
    }
