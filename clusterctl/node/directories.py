"""These classes bring a job's project to a node: its code always, and its data if the real folder cannot be seen."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from clusterctl.node.blocks import NodeBlocks
from clusterctl.node.code import CodeFolder
from clusterctl.node.versions import Versions
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.answers import RequestError, host_trouble, unavailable
from clusterctl.protocol.stored import Environment, Error, File, Spec
from clusterctl.protocol.trees import FindFiles, FindProject
from clusterctl.transport.coroutines import Coroutine, Coroutines, Memo, answer_to, node_fault, run_in_thread
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.trees.entries import blocks_in, files_in
from clusterctl.trees.fetch import Unavailable

IDLE_WORKSPACES = 2
# A task's own files are asked for this often, if they keep changing at home while they travel.
_ASKINGS = 3
_LOST = "the head no longer has the project's files\nSubmit the job again."

_Key = tuple[int, Environment]


class JobDirectory:
    """The tasks of one job and environment run in this directory, once it is ready."""

    def __init__(self, ready: bool) -> None:
        self.ready = ready
        self.error: Error | None = None
        self.workspace: Workspace | None = None
        self.versions = Versions()
        self.taken: Memo[str, None] = Memo()  # These trees have been noted among its versions.

    @property
    def root(self) -> str:
        return self.workspace.root if self.workspace else ""


HOME = JobDirectory(ready=True)  # This is the real folder, on the head's own machine.


class JobDirectories:
    """Prepares job directories in the node's `scratch` folder. A node `at_home` is on the head's machine."""

    def __init__(
        self, loop: EventLoop, coroutines: Coroutines, link: Link, blocks: NodeBlocks, scratch: Path, at_home: bool
    ) -> None:
        self.code = CodeFolder(scratch / "code", blocks)
        self._at_home = at_home
        self._loop = loop
        self._coroutines = coroutines
        self._link = link
        self._blocks = blocks
        self._folder = scratch / "work"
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
        key, code = _key(spec), spec.environment.code
        if self.is_in_place(spec) and (not code or code in self.code.trees):
            return HOME
        if key not in self._directories:
            self._directories[key] = directory = JobDirectory(ready=False)
            self._coroutines.start(self._prepare(directory, spec, on_ready))
        return self._directories[key]

    def borrow(self, workspace: Workspace, question: FindFiles, checkpoint: str) -> Coroutine[Sequence[str]]:
        """Bring a task's own files to its workspace, and return the paths to give back."""

        def bring(files: Sequence[File]) -> list[str]:
            self._blocks.prefetch(blocks_in(workspace.lacking(files, checkpoint)))  # Other tasks need not wait for it.
            return workspace.lend(files, self._blocks.fetch, checkpoint)

        for _ in range(_ASKINGS):
            files = (yield from answer_to(self._link, question)).files
            with contextlib.suppress(Unavailable):
                return (yield from run_in_thread(self._loop, functools.partial(bring, files)))
        raise unavailable("the task's files keep changing while they are sent, or the head no longer has them")

    def note_taken(self, directory: JobDirectory, tree: str) -> Coroutine[None]:
        """Learn what was at a spec's outputs when it was submitted."""
        note = run_in_thread(self._loop, lambda: directory.versions.note_taken(files_in(self._blocks.read(tree))))
        directory.taken.keep(lambda other: other == tree)
        return directory.taken.get(tree, note)

    def give_back(self, workspace: Workspace, paths: Sequence[str], keep: bool) -> None:
        """Say that a task is done with what `borrow` brought."""
        workspace.note_returned(paths, keep)
        self._loop.in_thread(workspace.catch_up)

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

    def trim(self, environments: Iterable[Environment]) -> None:
        """Remove the code that none of those environments has, and old blocks if there are too many."""
        wanted = {environment.code for environment in (*environments, *(key[1] for key in self._directories))}
        self._loop.in_thread(self.code.keep(wanted))
        self._loop.in_thread(self._blocks.trim)

    def _prepare(self, directory: JobDirectory, spec: Spec, on_ready: Callable[[], object]) -> Coroutine[None]:
        job, environment, blocks = _key(spec)[0], spec.environment, self._blocks
        try:
            manifest = "" if self.is_in_place(spec) else (yield from answer_to(self._link, FindProject(spec.id))).text
            if environment.code and environment.code not in self.code.trees:
                yield from run_in_thread(self._loop, lambda: self.code.add(environment.code))
            if manifest:
                workspace = directory.workspace = self._workspace_for(job, manifest)
                was_its_own, workspace.job, workspace.manifest = workspace.job == job, 0, manifest

                def copy() -> None:
                    files = files_in(blocks.read(manifest))
                    if was_its_own:
                        workspace.update(files, blocks.fetch)
                    else:
                        workspace.reset(files, blocks.fetch, environment.folder)

                yield from run_in_thread(self._loop, copy)
                workspace.job, directory.versions = job, workspace.versions
        except Unavailable:
            directory.error = unavailable(_LOST).error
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
        workspace = (own or idle or [Workspace(self._folder.resolve() / str(next(self._names)))])[-1]
        self._workspaces = [*(other for other in self._workspaces if other is not workspace), workspace]
        return workspace

    def _idle(self) -> list[Workspace]:
        used = {directory.workspace for directory in self._directories.values()} | self._held
        return [workspace for workspace in self._workspaces if workspace not in used]

    def read_block(self, key: str) -> Coroutine[bytes]:
        try:
            return (yield from run_in_thread(self._loop, lambda: self._blocks.read(key)))
        except Unavailable:
            raise unavailable(_LOST) from None


def _key(spec: Spec) -> _Key:
    """Return what specs must have in common to share a directory."""
    files = spec.environment._replace(variables=(), path=(), python="", initializer=b"", software="")
    return spec.family, files
