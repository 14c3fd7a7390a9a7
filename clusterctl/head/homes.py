"""Where the head finds a job's files for the nodes that do not see them. All of this blocks.

A submitter on the head's machine has a folder, which is read when the files are needed. One that is away has left
trees. Its tasks see those, with the deliveries of the work that they waited for laid over them by the rule of landing.
"""

import bisect
import functools
import os
import stat
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from clusterctl.base.files import tree
from clusterctl.base.limits import MIB
from clusterctl.data.datasets import scan_data
from clusterctl.data.outputs import OutputPaths, existing, literal_start
from clusterctl.data.reach import Reach, behind_no_link
from clusterctl.data.watcher import Watcher
from clusterctl.head.blocks import HeadBlocks
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import CALL, UNREAD, Bounds, Change, DataSet, Delivery, File, Output, Spec
from clusterctl.record.awaited import awaited_jobs, awaited_outputs
from clusterctl.record.reader import Record
from clusterctl.trees.entries import describe, manifest_of
from clusterctl.trees.lent import Lent
from clusterctl.trees.listings import bounds_in, is_listing, unfold
from clusterctl.trees.overlay import delivery_in, overlay
from clusterctl.trees.scan import Scanner, StampIndex, look_at, until_steady

_TREES_KEPT = 8
# A larger file that one node has written goes to another only if a task opens it there.
_SENT_BYTES = MIB


class Current(NamedTuple):
    """What it takes to list a project as it is now."""

    written: Collection[str]  # Its job's deliveries have changed these paths.
    is_known: bool  # Nothing else has changed.
    is_untraced: bool  # Their content is to go with the tree.
    others: Collection[int]  # Its calls have taken values of these jobs.
    watcher: Watcher | None  # It is to tell of changes from then on.


class Home(Protocol):
    """A job's files. Whatever is given with a `Lent` can be fetched for as long as that is lent."""

    def project(self, spec: Spec, current: Current | None = None) -> str:
        """Give the project's tree with the outputs of all that the job has waited for, and perhaps with its own."""

    def files(self, spec: Spec, wanted: Sequence[Output]) -> tuple[list[File], Lent]:
        """Give what those anchored patterns name now."""

    def data(self, spec: Spec, data: DataSet) -> tuple[str, Lent]:
        """Give a data set's tree."""


class Folder:
    """The real folder of a submitter on this machine."""

    def __init__(self, state: ClusterFolder, blocks: HeadBlocks) -> None:
        self._state = state
        self._blocks = blocks
        self._index = StampIndex()

    def project(self, spec: Spec, current: Current | None = None) -> str:
        environment, outputs = spec.environment, None
        if spec.family > 0 and spec.kind != CALL:
            with Record.open(self._state.record) as record:
                outputs = awaited_outputs(record, spec.family)
        is_as_submitted = bool(environment.data) and outputs is None
        if is_as_submitted and not current:
            return environment.data
        earlier = self._blocks.tree(environment.data or environment.code)

        def take(scanner: Scanner) -> str:
            if is_as_submitted and current and current.is_known:
                files = self._amended(earlier, current, scanner, environment.eager)
            else:
                files = self._listed_anew(spec, earlier, current, scanner, _existing(outputs or ()))
            return self._blocks.add_tree(manifest_of(files), spec.family, scanner.lent)

        return until_steady(StampIndex(self._state.stamps, environment.folder), take)

    def _amended(self, earlier: Sequence[File], current: Current, scanner: Scanner, is_eager: bool) -> list[File]:
        """Give a tree with the paths that its job has written as they are now."""
        files = {file.path: file for file in earlier}
        reach = reach_of(self._blocks, earlier)
        written = list(current.written)
        unfold(files, written, self._blocks.read)
        for path in written:
            files.pop(path, None)
        for path, found in look_at(behind_no_link(written)):
            is_sent = is_eager or current.is_untraced or not found.st_size or not reach.may_read(path)
            files[path] = scanner.entry(path, found) if is_sent else describe(path, found)
        return list(files.values())

    def _listed_anew(
        self, spec: Spec, earlier: Sequence[File], current: Current | None, scanner: Scanner, awaited: list[str]
    ) -> list[File]:
        """A link that a task has made must not lead a node to more of this machine."""
        from clusterctl.data.snapshots import Snapshots

        reach = reach_of(self._blocks, earlier) if spec.environment.data else None
        frozen = [file for file in earlier if file.key not in ("", UNREAD) and file.path.endswith(".py")]
        frozen = [file for file in frozen if not (current and file.path in current.written)]
        watcher, watched = current and current.watcher, {file.path for file in earlier if file.is_folder}
        if watcher:
            watcher.take()
            watcher.watch_all(watched)
        # Declared outputs come even if they lie where the project does not reach.
        written = behind_no_link(current.written) if current else []
        outputs = look_at([*written, *(path for top in awaited for path in tree(os.path.realpath(top)))])
        reached = reach or Reach(Bounds([spec.environment.folder]))
        is_untraced = current is not None and current.is_untraced
        files_only = (path for path, found in outputs if stat.S_ISREG(found.st_mode))
        named = [*spec.named, *(path for path in files_only if is_untraced or not reached.may_read(path))]
        files = Snapshots(scanner, frozen).project(spec.environment, named, [each.path for each in spec.data], reach)
        if watcher:
            watcher.watch_all((file.path for file in files if file.is_folder), suspecting_new=True)
        return files

    def files(self, spec: Spec, wanted: Sequence[Output]) -> tuple[list[File], Lent]:
        from clusterctl.data.snapshots import Snapshots

        scanner = Scanner(self._index, copies=True)
        return Snapshots(scanner).trees(_existing(wanted)), scanner.lent

    def data(self, spec: Spec, data: DataSet) -> tuple[str, Lent]:
        scanner = Scanner(index := StampIndex(self._state.stamps, data.path))
        key = scanner.lent.add_tree(scan_data(scanner, data.path))
        index.save()
        return key, scanner.lent


class Trees:
    """What a submitter that is away has left, and what tasks have delivered for it since."""

    def __init__(self, state: ClusterFolder, blocks: HeadBlocks) -> None:
        self._state = state
        self._blocks = blocks
        self._lock = threading.Lock()
        self._written: defaultdict[int, _DeliveriesByPath] = defaultdict(_DeliveriesByPath)
        self._awaited: dict[int, set[int]] = {}
        self._sorted = functools.lru_cache(_TREES_KEPT)(lambda key: sorted(blocks.tree(key)))

    def project(self, spec: Spec, current: Current | None = None) -> str:
        others = current.others if current else ()
        if spec.family < 0 or not (deliveries := self._deliveries(spec, [""], own=bool(current), more=others)):
            return spec.environment.data
        earlier = self._blocks.tree(spec.environment.data)
        files, reach = {file.path: file for file in earlier}, reach_of(self._blocks, earlier)
        self._overlay(files, deliveries, lambda _: True)
        if current and not (current.is_untraced or spec.environment.eager):
            for path in current.written:
                if path in files and files[path].size > _SENT_BYTES and reach.may_read(path):
                    files[path] = files[path]._replace(key=UNREAD, blocks=())
        return self._blocks.add_tree(manifest_of(files.values()), spec.family)

    def files(self, spec: Spec, wanted: Sequence[Output]) -> tuple[list[File], Lent]:
        _check_format(spec)
        selection, starts, files = OutputPaths(wanted), sorted(set(map(literal_start, wanted))), {}
        for key in filter(None, (spec.environment.data, spec.taken)):
            listed = self._sorted(key)
            for start in starts:
                at = bisect.bisect_left(listed, (start,))
                while at < len(listed) and listed[at].path.startswith(start):
                    files[listed[at].path] = listed[at]
                    at += 1
        self._overlay(files, self._deliveries(spec, starts, own=True), selection.__contains__)
        found = (file for path, file in sorted(files.items()) if path in selection and not is_listing(file))
        return [file for file in found if file.key != UNREAD], Lent()

    def data(self, spec: Spec, data: DataSet) -> tuple[str, Lent]:
        _check_format(spec)
        if not (deliveries := self._deliveries(spec, [data.path], own=spec.kind == CALL)):
            return data.tree, Lent()
        files = {file.path: file for file in self._blocks.tree(data.tree)}
        self._overlay(files, deliveries, OutputPaths([Output(data.path)]).__contains__)
        return self._blocks.add_tree(manifest_of(files.values()), spec.family), Lent()

    def _overlay(self, files: dict[str, File], deliveries: list[Delivery], is_wanted: Callable[[str], bool]) -> None:
        for delivery in deliveries:
            unfold(files, (change.path for change in delivery.changes), self._blocks.read)
            overlay(files, delivery, is_wanted)

    def _deliveries(self, spec: Spec, starts: Sequence[str], own: bool, more: Collection[int] = ()) -> list[Delivery]:
        """Give, in order, the deliveries that a spec's trees lack, as far as their paths begin in those ways."""
        found: dict[int, Delivery] = {}
        landed = {spec.family: spec.environment.landed} | dict(spec.landed)
        with self._lock, Record.open(self._state.record) as record:
            if spec.family not in self._awaited:
                self._awaited[spec.family] = awaited_jobs(record, spec.family)
            others = {*self._awaited[spec.family], *landed, *more} - {spec.family}
            for job in others | ({spec.family, job_of(spec.id)} if own else set()):
                written = self._written[job]
                for row in record.deliveries(job, written.last):
                    written.add(row.serial, delivery_in(self._blocks.exchange.fetch_one(row.tree, None)))
                found |= written.select(starts, after=landed.get(job, 0))
        return [found[serial] for serial in sorted(found)]


class _DeliveriesByPath:
    """One job's deliveries by path, so that a task's own can be found among those of a million others."""

    def __init__(self) -> None:
        self.last = 0
        self._changes: list[tuple[str, int, Change]] = []
        self._deliveries: dict[int, Delivery] = {}

    def add(self, serial: int, delivery: Delivery) -> None:
        self.last, self._deliveries[serial] = serial, delivery._replace(changes=(), outputs=())
        for change in delivery.changes:
            bisect.insort(self._changes, (change.path, serial, change), key=lambda each: each[:2])

    def select(self, starts: Iterable[str], after: int) -> dict[int, Delivery]:
        chosen: defaultdict[int, dict[str, Change]] = defaultdict(dict)
        for start in starts:
            at = bisect.bisect_left(self._changes, (start,))
            while at < len(self._changes) and self._changes[at][0].startswith(start):
                path, serial, change = self._changes[at]
                if serial > after:
                    chosen[serial][path] = change
                at += 1
        return {serial: self._deliveries[serial]._replace(changes=[*each.values()]) for serial, each in chosen.items()}


def reach_of(blocks: HeadBlocks, files: Sequence[File]) -> Reach:
    return Reach(bounds_in(files, blocks.read))


def _check_format(spec: Spec) -> None:
    """A job of format 2 named no trees, so which versions of its files it was meant to have is not known."""
    if not spec.environment.submitter:
        raise OSError("an earlier release submitted the job\n`clusterctl retry` of it sends its files again.")


def _existing(outputs: Iterable[Output]) -> list[str]:
    return [path for output in dict.fromkeys(outputs) for path in existing(output)]
