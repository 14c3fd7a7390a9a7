"""The mirror stands in for the disk of a submitter that is away: it has what that pushed, and what tasks wrote."""

import contextlib
import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clusterctl.base.files import is_folder, is_ours, private_folder, remove, stamp, tree
from clusterctl.base.limits import KIB
from clusterctl.data.blobs import FILE_PREFIX, apply_metadata, describe
from clusterctl.data.outputs import existing, is_within
from clusterctl.head.host import Host
from clusterctl.head.store import HeadStore
from clusterctl.protocol.client import Uploaded
from clusterctl.protocol.mirror import ListOutputs, Push, WaitingOutputs
from clusterctl.protocol.model import File, Output, Spec, invalid, unavailable
from clusterctl.protocol.node import Peer
from clusterctl.transport.coroutines import Coroutine, run_in_thread

if TYPE_CHECKING:
    from clusterctl.data.snapshots import Snapshots

_PAGE_BYTES = 64 * KIB
# The keys of this many outputs are remembered. A client that finds one forgotten asks for it again.
_OFFERED = 100_000


class Mirror:
    """Each of the two trees holds the submitter's absolute paths. Where both have a file, the newer one counts."""

    def __init__(self, host: Host, store: HeadStore) -> None:
        self._host = host
        self._store = store
        top = os.path.realpath(host.folder.mirror)
        self._pushed, self._written, self._lists = f"{top}/pushed", f"{top}/written", Path(top, "lists")

    # Tasks' files.

    def root_for(self, spec: Spec) -> str:
        """Give what goes before the path of each output of a spec's tasks."""
        return self._written if spec.environment.away else ""

    def note_output(self, job: int, path: str) -> None:
        """List an output that is about to be put in place, if it is one of the mirror's."""
        if is_within(path, self._written):
            with (private_folder(self._lists) / str(job)).open("ab") as file:
                file.write(os.fsencode(path.removeprefix(self._written)) + b"\0")

    def place_of(self, path: str) -> str:
        """Say where a data set is."""
        stamps = {root + path: stamp(root + path) for root in (self._pushed, self._written)}
        return max(stamps, key=lambda place: found.modified_ns if (found := stamps[place]) else 0)

    def files(self, taker: "Snapshots", wanted: Sequence[Output], others: Iterable[File] = ()) -> list[File]:
        """Store what those anchored patterns name, and list it together with the others. This blocks."""
        files = {file.path: file for file in others}
        for root in self._pushed, self._written:
            paths = [path for output in dict.fromkeys(wanted) for path in existing(below(root, output))]
            for file in (file for file in taker.add_trees(paths) if is_within(file.path, root)):
                path = file.path.removeprefix(root)
                if path not in files or (file.modified_ns or 0) >= (files[path].modified_ns or 0):
                    files[path] = file._replace(path=path)
        return sorted(files.values())

    # Clients' questions.

    def push(self, push: Push) -> Coroutine[Uploaded]:
        paths = [
            *(each.path for each in push.files),
            *(each.path for each in push.listings),
            *push.absent,
            *push.discarded,
        ]
        if any(path != os.path.abspath(path) for path in paths):
            raise invalid("a path in the mirror must be absolute")
        lacking = yield from run_in_thread(self._host.loop, lambda: self._make_way(push))
        store, sizes = self._store, {key: file.size for key, file in lacking.items()}
        partials = {key: Path(self._pushed + file.path).with_name(_partial_name()) for key, file in lacking.items()}
        try:
            store.destinations.update(partials)
            while sizes:
                failures = yield from store.transfers.pull_all(sizes, Peer(push.holder))
                for key, failure in failures.items():
                    if failure.error:
                        raise unavailable(str(self._host.folder.unwritable(failure.error)))
                    if failure.missing:
                        raise invalid(f"{lacking[key].path} cannot be read, or is being changed")
                sizes = {key: sizes[key] for key in failures}
            for key, file in lacking.items():
                apply_metadata(partials[key], file)
                partials[key].replace(self._pushed + file.path)
        finally:
            store.transfers.cancel(lacking.__contains__)
            for key in lacking:
                remove(store.destinations.pop(key, partials[key]))
        return Uploaded()

    def _make_way(self, push: Push) -> dict[str, File]:
        """Bring all but the content of files up to date, and give those that must be pulled, by key."""
        for path in push.discarded:
            remove(self._written + path)
        for path in push.absent:
            remove(self._pushed + path)
        lacking = {}
        for file in push.files:
            target = Path(self._pushed + file.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            now = stamp(target, follow=False)
            if file.link or target.is_symlink() or file.is_folder != is_folder(target):
                remove(target)
            if file.link:
                target.symlink_to(file.link)
            elif file.is_folder:
                target.mkdir(exist_ok=True)
            elif not (now and target.exists()) or (now.size, now.modified_ns) != (file.size, file.modified_ns):
                lacking[file.key] = file
        for folder, names in push.listings:
            for name in set(os.listdir(self._pushed + folder)).difference(names):
                if not is_ours(name):
                    remove(f"{self._pushed}{folder}/{name}")
        return lacking

    def list_outputs(self, question: ListOutputs) -> Coroutine[WaitingOutputs]:
        files, end = yield from run_in_thread(self._host.loop, lambda: self._read_page(*question))
        if len(self._store.sources) > _OFFERED:
            self._store.sources.clear()
        self._store.sources.update((file.key, Path(self._written + file.path)) for file in files if file.key)
        return WaitingOutputs(files, end, self._host.time())

    def _read_page(self, job: int, start: int) -> tuple[list[File], int]:
        from clusterctl.data.snapshots import digest, stamp_digest

        page, files = b"", []
        with contextlib.suppress(FileNotFoundError), (self._lists / str(job)).open("rb") as listed:
            page = os.pread(listed.fileno(), _PAGE_BYTES, start)
        *names, unfinished = page.split(b"\0")
        for path in (path for name in dict.fromkeys(names) for path in tree(self._written + os.fsdecode(name))):
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(path)
                if not any(map(is_ours, path.split("/"))):
                    key = FILE_PREFIX + digest(path) + stamp_digest(found) if os.path.isfile(path) else ""
                    files.append(describe(path, found, key)._replace(path=path.removeprefix(self._written)))
        return files, start + len(page) - len(unfinished)

    def forget(self, job: int) -> None:
        """Remove a job's outputs, except those that another job has written too."""

        def listed(path: Path) -> set[bytes]:
            return set(path.read_bytes().split(b"\0")[:-1])

        def forget() -> None:
            own = listed(path := self._lists / str(job))
            path.unlink()
            others = {name for other in self._lists.iterdir() for name in listed(other)}
            above = {os.fsencode(folder) for name in others for folder in Path(os.fsdecode(name)).parents}
            for name in own - others - above:
                remove(self._written + os.fsdecode(name))

        if (self._lists / str(job)).exists():
            self._host.loop.in_thread(forget)


def below(root: str, output: Output) -> Output:
    """Move an anchored output into a tree."""
    return output._replace(pattern=(glob.escape(root) if output.glob else root) + output.pattern)


def _partial_name() -> str:
    return f".clusterctl-{os.urandom(8).hex()}"
