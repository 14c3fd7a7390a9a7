"""Private copies of projects, for a node that does not see the real folder.

A copy mirrors absolute paths under its own root, so that `../data` means what it does at home.

Getting a job's project onto this node: its code always, and its data only if the real folder cannot be seen.
"""

import contextlib
import itertools
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from clusterctl.base.files import Stamp, stamp
from clusterctl.data.blobs import BlobDirectory, checked, read_manifest
from clusterctl.node.store import NodeStore
from clusterctl.protocol.codec import Malformed, Message
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.model import HEAD, Environment, Error, File, RequestError, Spec, unavailable
from clusterctl.protocol.node import FindFiles, FindProject, Peer
from clusterctl.transport.coroutines import Coroutine, Coroutines, called_back, run_in_thread
from clusterctl.transport.link import Uplink
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.transfers import PullFailed, Transfers


class Workspace:
    """Its methods block, and may be called from several threads."""

    def __init__(self, root: Path, shelf: BlobDirectory) -> None:
        self.root = root
        self.manifest = ""
        self.job = 0  # The last one to use it.
        self.listed: set[str] = set()  # The paths in its manifest.
        self._shelf = shelf
        self._copied: dict[str, tuple[str, Stamp | None]] = {}  # Each file's key, and its stamp when just made.
        self._borrowers: Counter[str] = Counter()
        self._lock = threading.Lock()

    def match(self, files: Sequence[File], folder: str, clean: bool) -> None:
        """Copy only what differs, which includes what a task has changed. With `clean`, remove all else."""
        with self._lock:
            self.listed = {file.path for file in files}
            if clean:
                self._remove_others()
            self._here(folder).mkdir(parents=True, exist_ok=True)
            self._copy(files)

    def lend(self, files: Sequence[File]) -> None:
        """Add a task's own files."""
        with self._lock:
            self._copy(file for file in files if not self._borrowers[file.path])
            self._borrowers.update(file.path for file in files)  # Only now, or a failed copy would pass for a made one.

    def take_back(self, files: Sequence[File]) -> None:
        with self._lock:
            for file in files:
                self._borrowers[file.path] -= 1
                if self._borrowers[file.path] <= 0 and file.path not in self.listed:
                    del self._borrowers[file.path]
                    self._copied.pop(file.path, None)
                    with contextlib.suppress(OSError):
                        self._here(file.path).unlink()

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _here(self, path: str) -> Path:
        return self.root / os.path.normpath(os.path.join("/", path)).lstrip("/")

    def _copy(self, files: Iterable[File]) -> None:
        for file in files:
            path = self._here(file.path)
            if not file.key:
                path.mkdir(parents=True, exist_ok=True)
            elif self._copied.get(file.path) != (file.key + "x" * file.executable, stamp(path)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                shutil.copyfile(self._shelf.path / checked(file.key), path)
                path.chmod(0o700 if file.executable else 0o600)
                self._copied[file.path] = file.key + "x" * file.executable, stamp(path)

    def _remove_others(self) -> None:
        start = len(str(self.root))
        for folder, folders, names in os.walk(self.root, topdown=False):
            for path in (os.path.join(folder, name) for name in (*names, *folders)):
                with contextlib.suppress(OSError):  # A folder that holds part of the project stays.
                    if os.path.isdir(path) and not os.path.islink(path):
                        os.rmdir(path)
                    elif path[start:] not in self.listed:
                        os.unlink(path)
        self._copied = {path: copied for path, copied in self._copied.items() if path in self.listed}


IDLE_WORKSPACES = 2
# Another node on this disk may be about to use what was touched more recently.
CACHED_SECONDS = 3600.0


class JobDirectory:
    """Where the tasks of one job and environment run."""

    def __init__(self, ready: bool) -> None:
        self.ready = ready
        self.error: Error | None = None
        self.workspace: Workspace | None = None
        self.keys: set[str] = set()  # Of the code that runners may yet import.

    @property
    def root(self) -> str:
        return str(self.workspace.root) if self.workspace else ""


HOME = JobDirectory(ready=True)  # The real folder, on the head's own machine.


class JobDirectories:
    def __init__(
        self,
        reactor: EventLoop,
        chores: Coroutines,
        uplink: Uplink,
        store: NodeStore,
        transfers: Transfers,
        folder: Path | None,
    ) -> None:
        """`folder` is for workspaces. A node on the head's machine needs none."""
        self._reactor = reactor
        self._chores = chores
        self._uplink = uplink
        self._shelf = store.files
        self._transfers = transfers
        self._folder = folder
        self._sites: dict[tuple[int, Environment], JobDirectory] = {}
        self._workspaces: list[Workspace] = []  # The one used longest ago comes first.
        self._names = itertools.count(1)

    def lacks(self, spec: Spec) -> bool:
        return self._folder is not None and _key(spec) not in self._sites

    def of(self, spec: Spec, on_ready: Callable[[], object]) -> JobDirectory:
        if self._folder is None:
            return HOME
        key = _key(spec)
        if key not in self._sites:
            self._sites[key] = site = JobDirectory(ready=False)
            self._chores.start(self._prepare(site, key, on_ready))
        return self._sites[key]

    def borrow(self, site: JobDirectory, paths: Sequence[str]) -> Coroutine[Sequence[File]]:
        """Bring a task's own files to its workspace, for as long as it runs."""
        workspace = site.workspace
        if not workspace or not (paths := [path for path in paths if path not in workspace.listed]):
            return ()
        files: Sequence[File] = (yield from self._ask(FindFiles(paths))).files
        yield from self._fetch(file.key for file in files)
        yield from run_in_thread(self._reactor, lambda: workspace.lend(files))
        return files

    def give_back(self, site: JobDirectory, files: Sequence[File]) -> None:
        if workspace := site.workspace:
            self._reactor.aside(lambda: workspace.take_back(files))

    def prune(self, specs: Iterable[Spec], sites: Iterable[JobDirectory]) -> None:
        """Keep only what those need, and a little for jobs that may come."""
        keys, used = set(map(_key, specs)), set(sites)
        self._sites = {key: site for key, site in self._sites.items() if key in keys or site in used or not site.ready}
        for workspace in self._idle()[:-IDLE_WORKSPACES]:
            self._workspaces.remove(workspace)
            self._reactor.aside(workspace.remove)

    def trim(self) -> None:
        if self._folder:
            keep = set().union(*(site.keys for site in self._sites.values()))
            self._reactor.aside(lambda: self._shelf.trim(time.time() - CACHED_SECONDS, keep))

    def _prepare(
        self, site: JobDirectory, key: tuple[int, Environment], on_ready: Callable[[], object]
    ) -> Coroutine[None]:
        job, environment = key
        try:
            manifest = (yield from self._ask(FindProject(environment))).text
            site.keys = {environment.code, *(file.key for file in (yield from self._fetch_all(environment.code)))}
            if manifest:
                files = yield from self._fetch_all(manifest)
                workspace, alone = self._workspace_for(manifest)
                clean, site.workspace, workspace.job = alone and workspace.job != job, workspace, job
                yield from run_in_thread(self._reactor, lambda: workspace.match(files, environment.folder, clean))
        except RequestError as refusal:
            site.error = refusal.error
        except (OSError, Malformed) as error:
            site.error = Error("unavailable", "ClusterUnavailable", f"cannot copy the project: {error}", "node")
        if site.error:
            del self._sites[key]
        site.ready = True
        on_ready()

    def _workspace_for(self, manifest: str) -> tuple[Workspace, bool]:
        """And whether it is otherwise unused. An idle one is changed to fit, which spares copying its data again."""
        assert self._folder is not None
        idle = self._idle()
        fitting = [workspace for workspace in self._workspaces if workspace.manifest == manifest] or idle
        if not fitting:
            fitting = idle = [Workspace(self._folder / str(next(self._names)), self._shelf)]
        workspace = fitting[-1]
        if workspace.manifest != manifest:
            workspace.manifest, workspace.job = manifest, 0
        self._workspaces = [*(other for other in self._workspaces if other is not workspace), workspace]
        return workspace, workspace in idle

    def _idle(self) -> list[Workspace]:
        used = {site.workspace for site in self._sites.values()}
        return [workspace for workspace in self._workspaces if workspace not in used]

    def _fetch_all(self, manifest: str) -> Coroutine[Sequence[File]]:
        yield from self._fetch([manifest])
        files = yield from run_in_thread(self._reactor, lambda: read_manifest(self._shelf, manifest))
        yield from self._fetch(file.key for file in files)
        return files

    def _fetch(self, keys: Iterable[str]) -> Coroutine[None]:
        wanted = set(keys) - {""}
        while lacking := (
            yield from run_in_thread(self._reactor, lambda: [k for k in wanted if not self._shelf.touch(k)])
        ):
            outcomes: list[PullFailed | None] = []
            for key in lacking:
                self._transfers.pull(key, [Peer(HEAD)], outcomes.append)
            while len(outcomes) < len(lacking):
                yield
            for failure in filter(None, outcomes):  # Mere silence is no failure: the head may come back.
                if failure.error:
                    raise failure.error
                if failure.missing:
                    raise unavailable("the head no longer has the project's files\nSubmit the job again.")

    def _ask(self, question: Message) -> Coroutine[Any]:
        answer: Message = yield from called_back(lambda then: self._uplink.ask(question, then))
        if isinstance(answer, Error):
            raise RequestError(answer)
        return answer


def _key(spec: Spec) -> tuple[int, Environment]:
    """An errand is a job of its own."""
    return job_of(spec.id) if spec.id > 0 else spec.id, spec.environment
