"""These classes bring a job's project to a node: its code always, and its data if the real folder cannot be seen.

The data goes into a workspace, which mirrors absolute paths under its own root, so that `../data` means what it does
at home.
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
from clusterctl.protocol.codec import Malformed, Message
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.model import HEAD, Environment, Error, File, RequestError, Spec, unavailable
from clusterctl.protocol.node import FindFiles, FindProject, Peer
from clusterctl.transport.coroutines import Coroutine, Coroutines, called_back, run_in_thread
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.transfers import Transfers

IDLE_WORKSPACES = 2
# Another node on this disk may be about to use what was touched more recently.
CACHED_SECONDS = 3600.0


class Workspace:
    """A workspace is a private copy of a project. Its methods block, and may be called from several threads."""

    def __init__(self, root: Path, cache: BlobDirectory) -> None:
        self.root = root
        self.manifest = ""
        self.job = 0  # This job was the last to use it.
        self.listed: set[str] = set()  # These paths are in its manifest.
        self._cache = cache
        self._copied: dict[str, tuple[str, Stamp | None]] = {}  # Each file has its key, and its stamp when just made.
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
            # This comes last, or a failed copy would pass for a made one.
            self._borrowers.update(file.path for file in files)

    def take_back(self, files: Sequence[File]) -> None:
        """Remove a task's own files, unless another task or the project has them too."""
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
                shutil.copyfile(self._cache.path / checked(file.key), path)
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


class JobDirectory:
    """The tasks of one job and environment run in this directory, once it is ready."""

    def __init__(self, ready: bool) -> None:
        self.ready = ready
        self.error: Error | None = None
        self.workspace: Workspace | None = None
        self.keys: set[str] = set()  # These name the code that runners may yet import.

    @property
    def root(self) -> str:
        return str(self.workspace.root) if self.workspace else ""


HOME = JobDirectory(ready=True)  # This is the real folder, on the head's own machine.


class JobDirectories:
    """This class prepares job directories. Workspaces go in `folder`, which a node on the head's machine lacks."""

    def __init__(
        self,
        loop: EventLoop,
        coroutines: Coroutines,
        link: Link,
        cache: BlobDirectory,
        transfers: Transfers,
        folder: Path | None,
    ) -> None:
        self._loop = loop
        self._coroutines = coroutines
        self._link = link
        self._cache = cache
        self._transfers = transfers
        self._folder = folder
        self._directories: dict[tuple[int, Environment], JobDirectory] = {}
        self._workspaces: list[Workspace] = []  # The one used longest ago comes first.
        self._names = itertools.count(1)

    def lacks(self, spec: Spec) -> bool:
        """Return whether a directory has yet to be made for the tasks of this spec."""
        return self._folder is not None and _key(spec) not in self._directories

    def of(self, spec: Spec, on_ready: Callable[[], object]) -> JobDirectory:
        """Return the directory for the tasks of this spec. A new one calls back when it is ready."""
        if self._folder is None:
            return HOME
        key = _key(spec)
        if key not in self._directories:
            self._directories[key] = directory = JobDirectory(ready=False)
            self._coroutines.start(self._prepare(directory, key, on_ready))
        return self._directories[key]

    def borrow(self, directory: JobDirectory, paths: Sequence[str]) -> Coroutine[Sequence[File]]:
        """Bring a task's own files to its workspace, for as long as it runs."""
        workspace = directory.workspace
        if not workspace or not (paths := [path for path in paths if path not in workspace.listed]):
            return ()
        files: Sequence[File] = (yield from self._ask(FindFiles(paths))).files
        yield from self._fetch(file.key for file in files)
        yield from run_in_thread(self._loop, lambda: workspace.lend(files))
        return files

    def give_back(self, directory: JobDirectory, files: Sequence[File]) -> None:
        """Remove the files that `borrow` brought."""
        if workspace := directory.workspace:
            self._loop.in_thread(lambda: workspace.take_back(files))

    def prune(self, specs: Iterable[Spec], directories: Iterable[JobDirectory]) -> None:
        """Keep only what these specs and directories need, and a little for jobs that may come."""
        keys, used = set(map(_key, specs)), set(directories)
        for key, directory in list(self._directories.items()):
            if directory.ready and key not in keys and directory not in used:
                del self._directories[key]
        for workspace in self._idle()[:-IDLE_WORKSPACES]:
            self._workspaces.remove(workspace)
            self._loop.in_thread(workspace.remove)

    def trim(self) -> None:
        """Remove old project files from the cache if it is too large."""
        if self._folder:
            keep = set().union(*(directory.keys for directory in self._directories.values()))
            self._loop.in_thread(lambda: self._cache.trim(time.time() - CACHED_SECONDS, keep))

    def _prepare(
        self, directory: JobDirectory, key: tuple[int, Environment], on_ready: Callable[[], object]
    ) -> Coroutine[None]:
        job, environment = key
        try:
            manifest = (yield from self._ask(FindProject(environment))).text
            code = yield from self._fetch_all(environment.code)
            directory.keys = {environment.code, *(file.key for file in code)}
            if manifest:
                files = yield from self._fetch_all(manifest)
                workspace, alone = self._workspace_for(manifest)
                clean = alone and workspace.job != job
                directory.workspace, workspace.job = workspace, job
                yield from run_in_thread(self._loop, lambda: workspace.match(files, environment.folder, clean))
        except RequestError as error:
            directory.error = error.error
        except (OSError, Malformed) as error:
            directory.error = cannot("copy the project", error)
        if directory.error:
            del self._directories[key]
        directory.ready = True
        on_ready()

    def _workspace_for(self, manifest: str) -> tuple[Workspace, bool]:
        """Return a workspace for this manifest, and whether no other job is using it.

        An idle workspace is changed to fit, which spares copying its data again.
        """
        assert self._folder is not None
        idle = self._idle()
        fitting = [workspace for workspace in self._workspaces if workspace.manifest == manifest] or idle
        if not fitting:
            fitting = idle = [Workspace(self._folder / str(next(self._names)), self._cache)]
        workspace = fitting[-1]
        if workspace.manifest != manifest:
            workspace.manifest, workspace.job = manifest, 0
        self._workspaces = [*(other for other in self._workspaces if other is not workspace), workspace]
        return workspace, workspace in idle

    def _idle(self) -> list[Workspace]:
        used = {directory.workspace for directory in self._directories.values()}
        return [workspace for workspace in self._workspaces if workspace not in used]

    def _fetch_all(self, manifest: str) -> Coroutine[Sequence[File]]:
        """Bring a manifest and all its files into the cache, and return its list of files."""
        yield from self._fetch([manifest])
        files = yield from run_in_thread(self._loop, lambda: read_manifest(self._cache, manifest))
        yield from self._fetch(file.key for file in files)
        return files

    def _fetch(self, keys: Iterable[str]) -> Coroutine[None]:
        wanted = set(keys) - {""}
        while True:
            lacking = yield from run_in_thread(self._loop, lambda: [k for k in wanted if not self._cache.touch(k)])
            if not lacking:
                return
            failures = yield from self._transfers.pull_all(lacking, Peer(HEAD))
            for failure in failures.values():  # Mere silence is no failure: the head may come back.
                if failure.error:
                    raise failure.error
                if failure.missing:
                    raise unavailable("the head no longer has the project's files\nSubmit the job again.")

    def _ask(self, question: Message) -> Coroutine[Any]:
        answer: Message = yield from called_back(lambda then: self._link.ask(question, then))
        if isinstance(answer, Error):
            raise RequestError(answer)
        return answer


def cannot(action: str, cause: Exception) -> Error:
    """Make the error for something that the node's disk kept it from doing."""
    return Error("unavailable", "ClusterUnavailable", f"cannot {action}: {cause}", "node")


def _key(spec: Spec) -> tuple[int, Environment]:
    """Return what specs must have in common to share a directory. One outside any job has a negative id."""
    return job_of(spec.id) if spec.id > 0 else spec.id, spec.environment
