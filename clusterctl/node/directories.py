"""These classes bring a job's project to a node: its code always, and its data if the real folder cannot be seen."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from clusterctl.base.files import check_room
from clusterctl.data.blobs import BlobDirectory, read_manifest
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.answers import RequestError, host_trouble, unavailable
from clusterctl.protocol.node import FindFiles, FindProject, Peer
from clusterctl.protocol.stored import HEAD, Environment, Error, File, Spec
from clusterctl.transport.coroutines import Coroutine, Coroutines, answer_to, node_fault, run_in_thread
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.transfers import FIRST_CHUNK_BYTES, Transfers

IDLE_WORKSPACES = 2
# Another node on this disk may be about to use what was touched more recently.
CACHED_SECONDS = 3600.0

_Key = tuple[int, Environment]


class JobDirectory:
    """The tasks of one job and environment run in this directory, once it is ready."""

    def __init__(self, ready: bool) -> None:
        self.ready = ready
        self.error: Error | None = None
        self.workspace: Workspace | None = None
        self.keys: set[str] = set()  # These name the code that runners may yet import.

    @property
    def root(self) -> str:
        return self.workspace.root if self.workspace else ""


HOME = JobDirectory(ready=True)  # This is the real folder, on the head's own machine.


class JobDirectories:
    """This class prepares job directories. Workspaces go in `folder`. A node `at_home` is on the head's machine."""

    def __init__(
        self,
        loop: EventLoop,
        coroutines: Coroutines,
        link: Link,
        cache: BlobDirectory,
        transfers: Transfers,
        folder: Path,
        at_home: bool,
    ) -> None:
        self._at_home = at_home
        self._loop = loop
        self._coroutines = coroutines
        self._link = link
        self._cache = cache
        self._transfers = transfers
        self._folder = folder
        self._directories: dict[_Key, JobDirectory] = {}
        self._workspaces: list[Workspace] = []  # The one used longest ago comes first.
        self._held: set[Workspace | None] = set()
        self._names = itertools.count(1)

    def is_in_place(self, spec: Spec) -> bool:
        """Return whether a spec's files are known to be on this machine."""
        return self._at_home and not spec.environment.away

    def lacks(self, spec: Spec) -> bool:
        """Return whether a directory has yet to be made for the tasks of this spec."""
        return not self.is_in_place(spec) and _key(spec) not in self._directories

    def of(self, spec: Spec, on_ready: Callable[[], object]) -> JobDirectory:
        """Return the directory for the tasks of this spec. A new one calls back when it is ready."""
        if self.is_in_place(spec):
            return HOME
        key = _key(spec)
        if key not in self._directories:
            self._directories[key] = directory = JobDirectory(ready=False)
            self._coroutines.start(self._prepare(directory, spec, on_ready))
        return self._directories[key]

    def borrow(self, workspace: Workspace, question: FindFiles, checkpoint: str) -> Coroutine[Sequence[str]]:
        """Bring a task's own files to its workspace, and return the paths to give back."""
        files: Sequence[File] = (yield from answer_to(self._link, question)).files
        yield from self._fetch((yield from run_in_thread(self._loop, lambda: workspace.lacking(files, checkpoint))))
        return (yield from run_in_thread(self._loop, lambda: workspace.lend(files, checkpoint)))

    def give_back(self, workspace: Workspace, paths: Sequence[str], keep: bool) -> None:
        """Say that a task is done with what `borrow` brought."""
        self._loop.in_thread(lambda: workspace.take_back(paths, keep))

    def prune(
        self, specs: Iterable[Spec], busy: Iterable[JobDirectory], held: Iterable[JobDirectory], job: int
    ) -> None:
        """Keep only what is needed, and a little for jobs that may come.

        Attempts are in the `busy` directories, and values live in those that are `held`. The other directories of
        `job` give way to the one that it is about to make.
        """
        keys, busy, held = set(map(_key, specs)), set(busy), set(held)
        for key, directory in list(self._directories.items()):
            wanted = key[0] != job and (key in keys or directory in held)
            if directory.ready and not wanted and directory not in busy:
                del self._directories[key]
        self._held = {directory.workspace for directory in held}
        for workspace in self._idle()[:-IDLE_WORKSPACES] if not job else ():
            self._workspaces.remove(workspace)
            self._loop.in_thread(workspace.remove)

    def trim(self) -> None:
        """Remove old project files from the cache if it is too large."""
        if not self._at_home:  # There the cache is the head's.
            keep = set().union(*(directory.keys for directory in self._directories.values()))
            self._loop.in_thread(lambda: self._cache.trim(time.time() - CACHED_SECONDS, keep))

    def _prepare(self, directory: JobDirectory, spec: Spec, on_ready: Callable[[], object]) -> Coroutine[None]:
        job, environment = _key(spec)[0], spec.environment
        try:
            manifest = (yield from answer_to(self._link, FindProject(spec.id))).text
            code = yield from self._fetch_all(environment.code)
            directory.keys = {environment.code, *(file.key for file in code)}
            if manifest:
                files = yield from self._fetch_all(manifest)
                workspace = directory.workspace = self._workspace_for(job, manifest)
                was_its_own, workspace.job, workspace.manifest = workspace.job == job, 0, manifest
                yield from run_in_thread(
                    self._loop,
                    lambda: workspace.update(files) if was_its_own else workspace.reset(files, environment.folder),
                )
                workspace.job = job
        except RequestError as error:
            directory.error = error.error
        except OSError as error:
            directory.error = host_trouble("copy the project", error)
        except Exception as error:
            directory.error = node_fault("copy the project", error)
        if directory.error:
            del self._directories[_key(spec)]
            if spoilt := directory.workspace:
                self._workspaces.remove(spoilt)
                self._loop.in_thread(spoilt.remove)
        directory.ready = True
        on_ready()

    def _workspace_for(self, job: int, manifest: str) -> Workspace:
        """Return a workspace that no attempt is in: the job's own, or the one that will need the least copying."""
        used = {directory.workspace for directory in self._directories.values()}
        own = [workspace for workspace in self._workspaces if workspace.job == job and workspace not in used]
        idle = sorted(self._idle(), key=lambda workspace: workspace.manifest == manifest)
        workspace = (own or idle or [Workspace(self._folder.resolve() / str(next(self._names)), self._cache)])[-1]
        self._workspaces = [*(other for other in self._workspaces if other is not workspace), workspace]
        return workspace

    def _idle(self) -> list[Workspace]:
        used = {directory.workspace for directory in self._directories.values()} | self._held
        return [workspace for workspace in self._workspaces if workspace not in used]

    def _fetch_all(self, manifest: str) -> Coroutine[Sequence[File]]:
        """Bring a manifest and all its files into the cache, and return its list of files."""
        yield from self.fetch_blob(manifest)
        files = yield from run_in_thread(self._loop, lambda: read_manifest(self._cache, manifest))
        yield from self._fetch(files)
        return files

    def fetch_blob(self, key: str) -> Coroutine[Path]:
        """Bring one of the head's files into the cache, and return its place there."""
        yield from self._fetch([File("", key, FIRST_CHUNK_BYTES)])
        return self._cache.path / key

    def _fetch(self, files: Iterable[File]) -> Coroutine[None]:
        sizes = {file.key: file.size for file in files if file.key}

        def lacking() -> dict[str, int]:
            return {key: size for key, size in sizes.items() if not self._cache.touch(key)}

        while sizes and (sizes := (yield from run_in_thread(self._loop, lacking))):
            if (size := sum(sizes.values())) > FIRST_CHUNK_BYTES:
                check_room(self._cache.path, size)
            failures = yield from self._transfers.pull_all(sizes, Peer(HEAD))
            for failure in failures.values():  # Mere silence is no failure: the head may come back.
                if failure.error:
                    raise failure.error
                if failure.missing:
                    raise unavailable("the head no longer has the project's files\nSubmit the job again.")


def _key(spec: Spec) -> _Key:
    """Return what specs must have in common to share a directory."""
    files = spec.environment._replace(variables=(), path=(), python="", initializer=b"", software="")
    return spec.family, files
