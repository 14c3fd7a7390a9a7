"""Deliveries that have yet to land: how a folder would look if they had, and one that stands for two.

A head on another machine than its submitter's has no folder to land in, and imitates none. A job names its input trees,
and each accepted attempt records its delivery. A task that has waited sees the two laid over each other, by the rule of
`trees/landing.py`, except that nothing is joined, and a clash leaves the file as it was.
"""

from collections.abc import Callable, Iterable

from clusterctl.protocol.codec import unpack
from clusterctl.protocol.stored import Change, Delivery, File
from clusterctl.trees.entries import Block, blocks_in, is_version_in
from clusterctl.trees.placing import above

# A checkpoint remembers this many of its versions, since the submitter may have been landing one when it was replaced.
_VERSIONS_KEPT = 8


def delivery_in(manifest: bytes) -> Delivery:
    return unpack(manifest, Delivery)


def blocks_of_changes(changes: Iterable[Change]) -> list[Block]:
    return list(blocks_in(change.new for change in changes if change.new))


def overlay(files: dict[str, File], delivery: Delivery, is_wanted: Callable[[str], bool]) -> bool:
    """Make the changes that would land on those files, and add the new ones that are wanted. Say whether any did."""

    def is_clear(change: Change) -> bool:
        ours = files.get(change.path)
        return ours is None or is_version_in(ours, change)

    changes = [change for change in delivery.changes if change.path in files or is_wanted(change.path)]
    if delivery.whole and not all(is_clear(change) for change in changes if change.is_real and change.new):
        return False
    made = [change for change in changes if is_clear(change) and files.get(change.path) != change.new]
    for change in sorted(made, key=lambda change: change.path):
        if change.new is None:
            del files[change.path]
        elif not any(each in files and files[each].key for each in above(change.path)):
            files[change.path] = change.new._replace(path=change.path)
    return any(not (change.new and change.new.is_folder) for change in made)


def with_bases(change: Change, versions: Iterable[File]) -> Change:
    """Let a change replace those versions too. Its last base stays the last, since additions are counted from that."""
    return change._replace(earlier=(*versions, *(change.earlier or change.bases)))


def superseding(older: Delivery, newer: Delivery) -> Delivery:
    """Give a checkpoint that does the work of two, of which the older has not landed."""
    changes = {change.path: change for change in older.changes}
    for change in newer.changes:
        before = changes.get(change.path)
        if before is None or not before.is_real:
            changes[change.path] = change
        elif change.is_real:
            # What is at home goes last, since additions are counted from that.
            between = [*filter(None, [before.new]), *before.earlier[:-1]][:_VERSIONS_KEPT]
            earlier, is_rewritten = (*between, *before.bases[-1:]), before.is_rewritten or change.is_rewritten
            changes[change.path] = before._replace(new=change.new, earlier=earlier, is_rewritten=is_rewritten)
    return newer._replace(changes=list(changes.values()))
