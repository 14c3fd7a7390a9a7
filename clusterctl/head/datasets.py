"""The head lists data sets for the nodes that do not see them, and lines those up so that each pulls from the last."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.units import format_size
from clusterctl.core.rows import HEALTHY
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.datasets import blocks_of, fingerprint, list_data, read_data_manifest
from clusterctl.head.host import Host
from clusterctl.head.mirror import Mirror
from clusterctl.head.store import HeadStore, SourceBlock
from clusterctl.protocol.answers import Ok, invalid
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import COMPLETE, FETCHING, GIVEN_UP, DataProgress, DataSource, FindData, Peer
from clusterctl.protocol.stored import HEAD, DataFile, DataSet, FileStamp
from clusterctl.transport.coroutines import Coroutine, Memo, run_in_thread
from clusterctl.transport.transfers import Extent

# The holders of this many data sets are remembered after their jobs, for nodes that come later.
_UNUSED_REMEMBERED = 100
_Use = tuple[int, DataSet]  # A job takes one listing of each of its data sets.


class _Holder(NamedTuple):
    """This is a node that has a data set or is fetching it, with what it last said of that."""

    incarnation: int
    progress: DataProgress


class DataSets:
    """This answers nodes' questions about data sets, and says how far their transfers have come."""

    def __init__(self, host: Host, core: Scheduler, store: HeadStore, mirror: Mirror) -> None:
        self._mirror = mirror
        self._host = host
        self._view = core.view
        self._store = store
        self._listings: Memo[_Use, str] = Memo()
        self._manifests: dict[_Use, str] = {}  # It is empty while the files are being read.
        self._holders: dict[str, dict[str, _Holder]] = {}  # Each manifest's are by name, in the order that they came.

    def find(self, question: FindData) -> Coroutine[Ok]:
        self._check(question)
        path = self._place(question)
        if question.fingerprint is not None:
            ours = yield from run_in_thread(self._host.loop, lambda: fingerprint(path))
            if ours == question.fingerprint:
                return Ok()
        return Ok((yield from self._manifest(question)))

    def on_progress(self, node: str, progress: DataProgress) -> Coroutine[DataSource]:
        """Name the last node before this one that can serve it, or else the head."""
        if progress.stage == GIVEN_UP:
            for holders in self._holders.values():  # A node fetches one data set at a time.
                if node in holders and holders[node].progress.stage == FETCHING:
                    del holders[node]
            return DataSource(Peer(HEAD), complete=True)
        self._check(progress)
        holders = self._holders.setdefault((yield from self._manifest(progress)), {})
        holders[node] = _Holder(self._view.node(node).incarnation, progress)
        names = list(holders)
        for name in reversed(names[: names.index(node)]):
            if self._is_there(name, holders[name]) and name not in progress.shunned:
                return DataSource(holders[name].progress.holder, holders[name].progress.stage == COMPLETE)
        return DataSource(Peer(HEAD), complete=True)

    def describe(self, job: int, node: str = "") -> str:
        """Say which of a job's data sets are on their way, to that node or to any."""
        parts = []
        for (user, data), manifest in self._manifests.items():
            holders = self._holders.get(manifest, {}).items() if user == job else ()
            fetching = {
                name: holder.progress
                for name, holder in holders
                if holder.progress.stage == FETCHING and node in ("", name) and self._is_there(name, holder)
            }
            if user == job and not manifest:
                parts.append(f"reading {data.path}")
            elif fetching:
                shares = (
                    f"{name} ({each.done / each.total:.0%} of {format_size(each.total)})"
                    for name, each in fetching.items()
                )
                parts.append(f"sending {data.path} to {', '.join(shares)}")
        return "; ".join(parts)

    def tidy(self) -> None:
        """Forget the data sets that no spec uses any more."""
        if not self._manifests:
            return
        used = {(job_of(spec.id), data) for spec in self._view.specs() for data in spec.data}
        self._listings.keep(used.__contains__)
        self._manifests = {use: manifest for use, manifest in self._manifests.items() if use in used}
        for manifest in self._store.blocks.keys() - self._manifests.values():
            del self._store.blocks[manifest]
        for manifest in [each for each in self._holders if each not in self._store.blocks][:-_UNUSED_REMEMBERED]:
            del self._holders[manifest]

    def _check(self, question: FindData | DataProgress) -> None:
        spec = self._view.spec(question.spec)
        if spec is None or question.data not in spec.data or not self._view.is_active(job_of(spec.id)):
            raise invalid("no job has that data set")  # Or a node could read any file of the head's.

    def _is_there(self, name: str, holder: _Holder) -> bool:
        return self._view.liveness(name) == HEALTHY and self._view.node(name).incarnation == holder.incarnation

    def _manifest(self, question: FindData | DataProgress) -> Coroutine[str]:
        use = job_of(question.spec), question.data
        return self._listings.get(use, self._list(use, self._place(question)))

    def _place(self, question: FindData | DataProgress) -> str:
        spec = self._view.spec(question.spec)
        return self._mirror.place_of(question.data.path) if spec and spec.environment.away else question.data.path

    def _list(self, use: _Use, path: str) -> Coroutine[str]:
        self._manifests[use] = ""
        try:
            manifest, blocks = yield from run_in_thread(self._host.loop, lambda: self._read(path))
        except OSError as error:
            self._manifests.pop(use, None)
            raise invalid(f"cannot read the data set {path}: {error}") from None
        self._manifests[use], self._store.blocks[manifest] = manifest, blocks
        return manifest

    def _read(self, path: str) -> tuple[str, dict[str, SourceBlock]]:
        """List a data set, starting from the manifest that it last had. This blocks."""
        from clusterctl.data.snapshots import digest

        self._mirror.complete(path)
        cache, name = self._store.cache, FileStamp(digest(("data set", path)), "latest")
        [earlier] = cache.match([name])
        known: Sequence[DataFile] = read_data_manifest(cache.blobs.path / earlier) if earlier else ()
        entries = list_data(path, known)
        manifest = cache.add([pack(entries)])
        cache.commit([name._replace(key=manifest)])
        blocks: dict[str, SourceBlock] = {}
        for entry in (entry for entry in entries if entry.file.key):
            source = Path(path).parent / entry.file.path
            blocks.update(
                (key, SourceBlock(Extent(source, at, size), entry.stamp)) for key, at, size in blocks_of(entry)
            )
        return manifest, blocks
