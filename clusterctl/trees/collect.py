"""Collection: the only way in which packs and checked-out trees leave a disk.

What is in use is a root, and stays. A folder that several nodes or clusters share has a file of roots for each, which
its owner renews while it lives. The rest goes when it is too old, or oldest first when there is too much of it.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import NoRoom, check_room, private_folder, remove, replacing, stamp, tree
from clusterctl.protocol.codec import Malformed
from clusterctl.protocol.stored import File
from clusterctl.trees.checkout import Checkouts, Tree
from clusterctl.trees.entries import blocks_in
from clusterctl.trees.store import Store

# A job's files arrive before the job does, so what has been used this recently goes only on request or for room.
RECENT_SECONDS = 3600.0
# Whoever left a partial pack or tree this long ago, or has not renewed its roots, has died.
_ABANDONED_SECONDS = 86400.0
# Each pack costs a process that opens the store some time, however small it is.
_PACK_WEIGHT = 1 << 20


class Rule(NamedTuple):
    """What to collect, of all that is no root."""

    before: float = 0.0  # Whatever was last used before this time goes.
    budget: float = math.inf  # So does the oldest of what is not recent, while the whole is larger than this.
    room: int = 0  # And then the oldest of all, until this many bytes are freed.
    spared_from: float = math.inf  # But nothing goes that has been used since this time.
    dry_run: bool = False


class _Unit(NamedTuple):
    """A pack or a checkout, and when it was last used."""

    used: float
    path: Path
    size: int


def hold(folder: Path, owner: str, roots: Iterable[str]) -> None:
    """Tell everyone who collects in a shared folder which trees that owner uses."""
    path = folder / "roots" / owner.replace("/", "_")
    if text := "\n".join(roots):
        private_folder(folder)
        with replacing(private_folder(path.parent) / path.name, flushed=False) as file:
            file.write(text.encode())
    else:
        path.unlink(missing_ok=True)


def held(folder: Path) -> set[str]:
    """Give the roots of all the owners in a shared folder, and forget the owners that have died."""
    roots: set[str] = set()
    for path in folder.glob("roots/[!.]*"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime > time.time() - _ABANDONED_SECONDS:
                roots.update(path.read_text().split())
            else:
                path.unlink()
    return roots


def collect_packs(store: Store, trees: Iterable[str], blocks: Iterable[str], rule: Rule) -> int:
    """Collect in a store, sparing those trees and further blocks. Give the bytes that are freed."""
    units = _units(_entries(store.path))
    if not (rule.room or sum(max(unit.size, _PACK_WEIGHT) for unit in units) > rule.budget or _any_old(units, rule)):
        return 0
    store.refresh()
    trees = {*trees, *held(store.path)}
    content = (block.key for key in trees for block in blocks_in(_files_of(store, key)))
    freed = _collect(units, set(map(Path, store.packs_of([*trees, *blocks, *content]))), rule)
    store.refresh()
    return freed


def collect_checkouts(checkouts: Checkouts, rule: Rule, among: Iterable[Path] | None = None) -> int:
    """Collect checked-out trees, or only some. Give the bytes that are freed."""
    roots, keys = held(checkouts.path), checkouts.keys()
    paths = _entries(checkouts.path) if among is None else among
    units = _units(paths, with_sizes=rule.budget < math.inf or rule.room > 0)
    return _collect(units, {path for path, key in keys.items() if key in roots}, rule)


def make_room(checkouts: Checkouts, trees: Sequence[Tree], at_most: int) -> None:
    """Collect until those trees fit, or raise `NoRoom`. They need `at_most` that many bytes."""
    try:
        check_room(checkouts.path, at_most)
    except NoRoom as error:
        collect_checkouts(checkouts, Rule(room=error.lacking))
        check_room(checkouts.path, checkouts.room_for(trees))


def _files_of(store: Store, key: str) -> Sequence[File]:
    """A root may also be a lone block, or be lost."""
    with contextlib.suppress(Malformed):
        return store.tree(key) or ()
    return ()


def _entries(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.name != "roots"]


def _units(paths: Iterable[Path], with_sizes: bool = True) -> list[_Unit]:
    units = []
    for path in paths:
        if found := stamp(path):
            sizes = (each.size for each in (stamp(each, follow=False) for each in tree(str(path))) if each)
            units.append(_Unit(found.modified_ns / 1e9, path, sum(sizes) if with_sizes else 0))
    return sorted(units)


def _any_old(units: list[_Unit], rule: Rule) -> bool:
    return any(unit.used < _deadline(unit, rule) for unit in units)


def _deadline(unit: _Unit, rule: Rule) -> float:
    return time.time() - _ABANDONED_SECONDS if unit.path.name.startswith(".") else rule.before


def _collect(units: list[_Unit], roots: set[Path], rule: Rule) -> int:
    spare = [unit for unit in units if unit.path not in roots and unit.used < rule.spared_from]
    excess, freed = sum(max(unit.size, _PACK_WEIGHT) for unit in spare) - rule.budget, 0
    for unit in spare:
        is_due = freed < rule.room or (excess > 0 and unit.used < time.time() - RECENT_SECONDS)
        if unit.used < _deadline(unit, rule) or (is_due and not unit.path.name.startswith(".")):
            excess -= max(unit.size, _PACK_WEIGHT)
            freed += unit.size
            if not rule.dry_run:
                with contextlib.suppress(OSError):  # It is renamed first, so that nobody finds a part of it.
                    remove(unit.path.rename(unit.path.with_name(f".{os.urandom(8).hex()}{unit.path.suffix}")))
    return freed
