"""The mirror stands in for the disk of a submitter that is away: it has what that pushed, and what tasks wrote."""

import contextlib
import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clusterctl.base.files import Stamp, hidden_name, is_folder, is_ours, private_folder, remove, stamp, tree
from clusterctl.base.limits import KIB
from clusterctl.data.blobs import FILE_PREFIX, apply_metadata, describe
from clusterctl.data.outputs import existing, is_within
from clusterctl.head.host import Host
from clusterctl.head.store import HeadStore
from clusterctl.protocol.answers import invalid, unavailable
from clusterctl.protocol.client import Uploaded
from clusterctl.protocol.mirror import ListOutputs, Push, WaitingOutputs
from clusterctl.protocol.node import Peer
from clusterctl.protocol.stored import File, Output, Spec
from clusterctl.transport.coroutines import Coroutine, run_in_thread

if TYPE_CHECKING:
    from clusterctl.data.snapshots import Snapshots

_PAGE_BYTES = 64 * KIB
# The keys of this many outputs are remembered. A client that finds one forgotten asks for it again.
_OFFERED = 100_000
_REMOVED = b"-"


class Mirror:
    """Each of the two trees holds the submitter's absolute paths, and no link in them is ever followed.

    What tasks have written counts over what was pushed, until the submitter says that it has changed its own copy.
    """

    def __init__(self, host: Host, store: HeadStore) -> None:
        self._host = host
        self._store = store
        top = os.path.realpath(host.folder.mirror)
        self._pushed, self._written = f"{top}/pushed", f"{top}/written"
        self._lists = Path(top, "lists")  # Each job has one, with the path of each file that it has written.
        self._versions = Path(top, "versions")  # Each pushed file has a link that says which version it is.

    # Tasks' files.

    def root_for(self, spec: Spec) -> str:
        """Give what goes before the path of each output of a spec's tasks."""
        return self._written if spec.environment.away else ""

    def note_output(self, job: int, path: str, removed: bool = False) -> None:
        """List an output that is about to be put in place or removed, if it is one of the mirror's."""
        if is_within(path, self._written):
            path = path.removeprefix(self._written)
            with (private_folder(self._lists) / str(job)).open("ab") as file:
                file.write(_REMOVED * removed + os.fsencode(path) + b"\0")
            if removed and os.path.isfile(self._pushed + path):
                _remove(self._pushed + path)

    def place_of(self, path: str) -> str:
        return self._pushed + path

    def complete(self, place: str) -> None:
        """Add to a pushed data set what tasks have written into it. This blocks."""
        path = place.removeprefix(self._pushed)
        for source in _tree(self._written + path) if path != place else ():
            target = self._pushed + source.removeprefix(self._written)
            if not is_folder(source) and _inode(source) != _inode(target):
                _make_parents(target)
                remove(target)
                os.link(source, target, follow_symlinks=False)

    def files(
        self, taker: "Snapshots", outputs: Sequence[Output], pushed: Iterable[str] = (), project: Sequence[File] = ()
    ) -> list[File]:
        """Store and list what anchored outputs name, what was `pushed` at further paths, and a project. This blocks."""

        def found(root: str, wanted: Iterable[Output]) -> list[File]:
            tops = (top for output in dict.fromkeys(wanted) for top in existing(below(root, output)))
            files = taker.add_files({path for top in tops for path in _tree(top)})
            return [file._replace(path=file.path.removeprefix(root)) for file in files]

        # The submitter may have yet to collect a newer version of a file that it has sent.
        outdated = (file for file in project if (now := stamp(self._written + file.path)) and _is_newer(now, file))
        written = found(self._written, [*outputs, *(Output(file.path) for file in outdated)])
        layers = *found(self._pushed, [*outputs, *map(Output, pushed)]), *project, *written
        return sorted({file.path: file for file in layers}.values())

    # Clients' questions.

    def push(self, push: Push) -> Coroutine[Uploaded]:
        paths = [file.path for file in (*push.files, *push.discarded, *push.links)]
        paths += [*push.absent, *(listing.path for listing in push.listings)]
        if any(path != os.path.abspath(path) for path in paths):
            raise invalid("a path in the mirror must be absolute")
        lacking = yield from run_in_thread(self._host.loop, lambda: self._make_way(push))
        store, sizes = self._store, {key: file.size for key, file in lacking.items()}
        partials = {key: Path(self._pushed + file.path).with_name(hidden_name()) for key, file in lacking.items()}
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
                link, version = self._version_of(file)
                link.unlink(missing_ok=True)
                link.symlink_to(version)
        finally:
            store.transfers.cancel(lacking.__contains__)
            for key in lacking:
                remove(store.destinations.pop(key, partials[key]))
        return Uploaded()

    def _make_way(self, push: Push) -> dict[str, File]:
        """Bring all but the content of files up to date, and give those that must be pulled, by key."""
        private_folder(self._versions)
        for file in sorted(push.discarded, reverse=True):
            with contextlib.suppress(OSError):  # A folder stays while it holds anything.
                if (now := self._output(file.path)) and (now.key, now.link) == (file.key, file.link):
                    (os.rmdir if file.is_folder else os.unlink)(self._written + file.path)
        for path in push.absent:
            _remove(self._pushed + path)
        for file in push.links:
            _make_parents(target := self._written + file.path)
            remove(target)
            os.symlink(file.link, target)
        lacking: dict[str, File] = {}
        for file in push.files:
            _make_parents(target := self._pushed + file.path)
            if file.link or os.path.islink(target) or file.is_folder != is_folder(target):
                remove(target)
            if file.link:
                os.symlink(file.link, target)
            elif file.is_folder:
                os.makedirs(target, exist_ok=True)
            else:
                link, version = self._version_of(file)
                lacking |= {} if link.is_symlink() and os.readlink(link) == version else {file.key: file}
        for folder, names in push.listings:
            for name in set(os.listdir(self._pushed + folder)).difference(names):
                if not is_ours(name):
                    _remove(f"{self._pushed}{folder}/{name}")
        return lacking

    def _version_of(self, file: File) -> tuple[Path, str]:
        """Give a pushed file's link, and what that says if the file here is the client's."""
        from clusterctl.data.snapshots import digest

        return self._versions / digest(file.path), f"{file.key.rpartition('-')[0]} {_inode(self._pushed + file.path)}"

    def list_outputs(self, question: ListOutputs) -> Coroutine[WaitingOutputs]:
        page = yield from run_in_thread(self._host.loop, lambda: self._read_page(*question))
        if len(self._store.sources) > _OFFERED:
            self._store.sources.clear()
        self._store.sources.update((file.key, Path(self._written + file.path)) for file in page.files if file.key)
        return page._replace(now=self._host.time())

    def _read_page(self, job: int, start: int) -> WaitingOutputs:
        page = b""
        with contextlib.suppress(FileNotFoundError), (self._lists / str(job)).open("rb") as listed:
            page = os.pread(listed.fileno(), _PAGE_BYTES, start)
        *names, unfinished = page.split(b"\0")
        found = {name: self._output(os.fsdecode(name.removeprefix(_REMOVED))) for name in dict.fromkeys(names)}
        removed = [os.fsdecode(name[1:]) for name, file in found.items() if name.startswith(_REMOVED) and not file]
        return WaitingOutputs(list(filter(None, found.values())), start + len(page) - len(unfinished), 0.0, removed)

    def _output(self, path: str) -> File | None:
        """Describe what has been written at a path, if anything has."""
        from clusterctl.data.snapshots import digest

        with contextlib.suppress(OSError):
            if _is_direct(place := self._written + path):
                found = os.lstat(place)
                version = FILE_PREFIX + digest((path, found.st_ino, found.st_size, found.st_mtime_ns))
                return describe(place, found, version if os.path.isfile(place) else "")._replace(path=path)
        return None

    def forget(self, job: int) -> None:
        """Remove a job's outputs, except those that another job has written too."""

        def listed(path: Path) -> set[bytes]:
            return {name for name in path.read_bytes().split(b"\0") if name.startswith(b"/")}

        def forget() -> None:
            own = listed(path := self._lists / str(job))
            path.unlink()
            for name in sorted(own.difference(*map(listed, self._lists.iterdir())), reverse=True):
                with contextlib.suppress(OSError):
                    if file := self._output(os.fsdecode(name)):
                        (os.rmdir if file.is_folder else os.unlink)(self._written + file.path)

        if (self._lists / str(job)).exists():
            self._host.loop.in_thread(forget)


def below(root: str, output: Output) -> Output:
    """Move an anchored output into a tree."""
    return output._replace(pattern=(glob.escape(root) if output.glob else root) + output.pattern)


def _is_direct(path: str) -> bool:
    """Tell whether the way to a path passes no link, which could lead out of the mirror."""
    return os.path.realpath(folder := os.path.dirname(path)) == folder


def _tree(top: str) -> list[str]:
    paths = tree(top) if is_folder(top) else [top] * os.path.lexists(top)
    return [path for path in paths if not is_ours(os.path.basename(path))] if _is_direct(top) else []


def _remove(path: str) -> None:
    if _is_direct(path):
        remove(path)


def _make_parents(path: str) -> None:
    """Make the folders above a path, in place of any file or link that the submitter once had there."""
    if not (_is_direct(path) and os.path.isdir(os.path.dirname(path))):
        for folder in reversed(Path(path).parents):
            if not is_folder(folder):
                folder.unlink(missing_ok=True)
                folder.mkdir(exist_ok=True)


def _is_newer(written: Stamp, sent: File) -> bool:
    return bool(sent.key) and written.modified_ns > (sent.modified_ns or written.modified_ns)


def _inode(path: str) -> int:
    found = stamp(path, follow=False)
    return found.inode if found else 0
