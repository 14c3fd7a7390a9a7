"""Where the head finds a job's files for the nodes that do not see them. All of this blocks.

A submitter on the head's machine has a folder, which is read when the files are needed. One that is away has left
trees. Its tasks see those, with the deliveries of the work that they waited for laid over them by the rule of landing.
"""

import bisect
import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from clusterctl.data.datasets import scan_data
from clusterctl.data.outputs import Selection, existing, literal_start
from clusterctl.head.blocks import HeadBlocks
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import CALL, UNREAD, Change, DataSet, Delivery, File, Output, Spec
from clusterctl.record.awaited import awaited_jobs, awaited_outputs
from clusterctl.record.reader import Record
from clusterctl.trees.entries import manifest_of
from clusterctl.trees.lent import Lent
from clusterctl.trees.overlay import delivery_in, overlay
from clusterctl.trees.scan import Scanner, StampIndex, until_steady

_TREES_KEPT = 8


class Home(Protocol):
    """A job's files. Whatever is given with a `Lent` can be fetched for as long as that is lent."""

    def project(self, spec: Spec) -> str:
        """Give the tree of the project as it was submitted, with the outputs of all that the job has waited for."""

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

    def project(self, spec: Spec) -> str:
        from clusterctl.data.snapshots import Snapshots

        environment, outputs = spec.environment, None
        if spec.family > 0 and spec.kind != CALL:
            with _opened(self._state.record) as record:
                outputs = awaited_outputs(record, spec.family)
        if environment.data and outputs is None:
            return environment.data
        earlier = self._blocks.tree(environment.data or environment.code)
        frozen = [file for file in earlier if file.key and file.path.endswith(".py")]

        def take(scanner: Scanner) -> str:
            files = Snapshots(scanner, frozen).project(environment, spec.named, _existing(outputs or ()))
            return self._blocks.add_tree(manifest_of(files), spec.family, scanner.lent)

        return until_steady(StampIndex(self._state.stamps, environment.folder), take)

    def files(self, spec: Spec, wanted: Sequence[Output]) -> tuple[list[File], Lent]:
        from clusterctl.data.snapshots import Snapshots

        scanner = Scanner(self._index, copies=True)
        return Snapshots(scanner).trees(_existing(wanted)), scanner.lent

    def data(self, spec: Spec, data: DataSet) -> tuple[str, Lent]:
        scanner = Scanner(index := StampIndex(self._state.stamps, data.path))
        tree = scanner.lent.add_tree(scan_data(scanner, data.path))
        index.save()
        return tree, scanner.lent


class Trees:
    """What a submitter that is away has left, and what tasks have delivered for it since."""

    def __init__(self, state: ClusterFolder, blocks: HeadBlocks) -> None:
        self._state = state
        self._blocks = blocks
        self._lock = threading.Lock()
        self._written: defaultdict[int, _Written] = defaultdict(_Written)
        self._awaited: dict[int, set[int]] = {}
        self._sorted = functools.lru_cache(_TREES_KEPT)(lambda key: sorted(blocks.tree(key)))

    def project(self, spec: Spec) -> str:
        if spec.family < 0 or not (deliveries := self._deliveries(spec, [""], own=spec.options.stream is not None)):
            return spec.environment.data
        files = {file.path: file for file in self._blocks.tree(spec.environment.data)}
        return self._overlaid(spec, files, deliveries, [Output("/")])

    def files(self, spec: Spec, wanted: Sequence[Output]) -> tuple[list[File], Lent]:
        _check_format(spec)
        selection, starts, files = Selection(wanted), sorted(set(map(literal_start, wanted))), {}
        for tree in filter(None, (spec.environment.data, spec.taken)):
            listed = self._sorted(tree)
            for start in starts:
                at = bisect.bisect_left(listed, (start,))
                while at < len(listed) and listed[at].path.startswith(start):
                    files[listed[at].path] = listed[at]
                    at += 1
        for delivery in self._deliveries(spec, starts, own=True):
            overlay(files, delivery, selection.__contains__)
        return [file for path, file in sorted(files.items()) if path in selection and file.key != UNREAD], Lent()

    def data(self, spec: Spec, data: DataSet) -> tuple[str, Lent]:
        _check_format(spec)
        if not (deliveries := self._deliveries(spec, [data.path], own=spec.kind == CALL)):
            return data.tree, Lent()
        files = {file.path: file for file in self._blocks.tree(data.tree)}
        return self._overlaid(spec, files, deliveries, [Output(data.path)]), Lent()

    def _overlaid(self, spec: Spec, files: dict[str, File], deliveries: list[Delivery], within: list[Output]) -> str:
        for delivery in deliveries:
            overlay(files, delivery, Selection(within).__contains__)
        return self._blocks.add_tree(manifest_of(files.values()), spec.family)

    def _deliveries(self, spec: Spec, starts: Sequence[str], own: bool) -> list[Delivery]:
        """Give, in order, the deliveries that a spec's trees lack, as far as their paths begin in those ways."""
        found: dict[int, Delivery] = {}
        # A Python client has not looked at all that the earlier calls of a stream have written.
        landed = {} if spec.kind == CALL and spec.options.stream is not None else dict(spec.landed)
        with self._lock, _opened(self._state.record) as record:
            if spec.family not in self._awaited:
                self._awaited[spec.family] = awaited_jobs(record, spec.family)
            others = {*self._awaited[spec.family], *landed} - {spec.family}
            for job in others | ({spec.family, job_of(spec.id)} if own else set()):
                written = self._written[job]
                for row in record.deliveries(job, written.last):
                    written.add(row.serial, delivery_in(self._blocks.exchange.fetch_one(row.tree, None)))
                found |= written.select(starts, after=landed.get(job, 0))
        return [found[serial] for serial in sorted(found)]


class _Written:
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


@contextlib.contextmanager
def _opened(record: Path) -> Iterator[Record]:
    """Open the record for this thread."""
    with contextlib.closing(Record.open(record)) as opened:
        yield opened


def _check_format(spec: Spec) -> None:
    """A job of format 2 named no trees, so which versions of its files it was meant to have is not known."""
    if not spec.environment.submitter:
        raise OSError("an earlier release submitted the job\n`clusterctl retry` of it sends its files again.")


def _existing(outputs: Iterable[Output]) -> list[str]:
    return [path for output in dict.fromkeys(outputs) for path in existing(output)]
