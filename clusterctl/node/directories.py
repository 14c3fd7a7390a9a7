"""Gives each job its directory on a node: its frozen code always, and a copy if the real folder cannot be seen.

Only the head can tell whether a node sees the real folder, so the node offers a workspace, and gets a tree to put in it
or none. Making a copy afresh for each job would cost the whole project each time. So a few idle workspaces are kept,
and a job takes its own earlier one, or else one that last had the same tree, or else the one used last. A workspace
changes hands only while no attempt is in it.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from clusterctl.node.code import CodeFolder
from clusterctl.node.copies import Copy, FileIO
from clusterctl.node.tracer import why_untraceable
from clusterctl.node.versions import Versions
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.answers import RequestError, host_trouble, unavailable
from clusterctl.protocol.stored import Environment, Error, File, Spec
from clusterctl.protocol.trees import FindFiles, FindProject
from clusterctl.transport.coroutines import Coroutine, Coroutines, Memo, answer_to, node_fault, run_in_thread
from clusterctl.trees.entries import blocks_in, files_in
from clusterctl.trees.fetch import Unavailable

IDLE_WORKSPACES = 2
# A task's own files are asked for this often, if they keep changing at home while they travel.
_ASKINGS = 3
_LOST = "the head no longer has the project's files\nSubmit the job again."

_Key = tuple[int, Environment]  # A family of jobs, and the part of an environment that decides its files.


class JobDirectory:
    """Where the tasks of one job and environment run, once it is ready."""

    def __init__(self, ready: bool) -> None:
        self.ready = ready
        self.error: Error | None = None
        self.copy: Copy | None = None
        self.workspace: Workspace | None = None  # The copy's, and set before that is made.
        self.versions = Versions()
        self.taken: Memo[str, None] = Memo()  # The trees that `note_taken` has added to its versions.

    @property
    def root(self) -> str:
        return self.workspace.root if self.workspace else ""


HOME = JobDirectory(ready=True)  # The real folder, on the head's own machine.


class JobDirectories:
    """Prepares job directories in the node's `scratch` folder. A node `at_home` is on the head's machine."""

    def __init__(self, io: FileIO, coroutines: Coroutines, scratch: Path, at_home: bool) -> None:
        self.code = CodeFolder(scratch / "code", io.blocks)
        self.wanted: dict[int, int] = {}  # Each family's next attempts need that generation of its files.
        self.is_busy: Callable[[Workspace], bool] = lambda _: False
        self._at_home = at_home
        self._io = io
        self._loop, self._link, self._blocks = io.loop, io.link, io.blocks
        self._coroutines = coroutines
        self._folder = scratch / "work"
        self._directories: dict[_Key, JobDirectory] = {}
        self._workspaces: list[Workspace] = []  # The one used longest ago comes first.
        self._copies: dict[Workspace, Copy] = {}  # The latest use of each workspace.
        self._held: set[Workspace | None] = set()  # Resident values live in these.
        self._names = itertools.count(1)

    def copies(self, family: int = 0) -> list[Copy]:
        """Give the copies that are ready, or those of one family."""
        return [copy for workspace, copy in self._copies.items() if workspace.job and family in (0, workspace.job)]

    def is_in_place(self, spec: Spec) -> bool:
        """Return whether a spec's files are known to be on this machine."""
        return self._at_home and not (spec.environment.away or spec.environment.into)

    def lacks(self, spec: Spec) -> bool:
        """Return whether a directory has yet to be made for this spec. One whose copy has failed is put aside."""
        if self.is_in_place(spec):
            return False
        directory = self._directories.get(key := _key(spec))
        if directory and directory.copy and directory.copy.fatal_error:
            # Under a key that no spec has, it stays only until its attempts have ended.
            self._directories[0, Environment(directory.root)] = self._directories.pop(key)
        return key not in self._directories

    def of(self, spec: Spec, on_ready: Callable[[], object]) -> JobDirectory:
        """Return the directory for the tasks of this spec. A new one calls back when it is ready."""
        key, code = _key(spec), spec.environment.code
        if self.is_in_place(spec) and (not code or code in self.code.trees):
            return HOME
        if key not in self._directories:
            self._directories[key] = directory = JobDirectory(ready=False)
            self._coroutines.start(self._prepare(directory, spec, on_ready))
        return self._directories[key]

    def in_workspace(self, workspace: Workspace, spec: Spec, on_ready: Callable[[], object]) -> JobDirectory:
        """Return a directory in the workspace where a resident value lives, since that may have files open there.

        No attempt may be under way in it. Whichever job has had it makes another copy for its next task.
        """
        family, files = _key(spec)
        key = family, files._replace(into=workspace.root)
        for other in [other for other, each in self._directories.items() if each.workspace is workspace]:
            if other in (key, (family, files)):
                return self._directories[other]
            del self._directories[other]
        self._directories[key] = directory = JobDirectory(ready=False)
        directory.workspace = workspace
        self._coroutines.start(self._prepare(directory, spec, on_ready))
        return directory

    def bring(self, workspace: Workspace, question: FindFiles, checkpoint: str) -> Coroutine[str]:
        """Bring a task's own files to its workspace, and give the real path of its checkpoint."""

        def bring(files: Sequence[File]) -> str:
            self._blocks.prefetch(blocks_in(workspace.lacking(files)))  # Other tasks need not wait for that.
            return workspace.bring(files, self._blocks.fetch, checkpoint)

        for _ in range(_ASKINGS):
            files = (yield from answer_to(self._link, question)).files
            with contextlib.suppress(Unavailable):
                return (yield from run_in_thread(self._loop, functools.partial(bring, files)))
        raise unavailable("the task's files keep changing while they are sent, or the head no longer has them")

    def note_taken(self, directory: JobDirectory, tree: str) -> Coroutine[None]:
        """Learn what was at a spec's outputs when it was submitted. A copy gets those that are outside the project."""

        def note() -> None:
            directory.versions.note_taken(files := files_in(self._blocks.read(tree)))
            if directory.copy:
                directory.copy.workspace.add_missing(files, self._blocks.fetch)
                directory.copy.check_traceable()

        directory.taken.keep(lambda other: other == tree)
        return directory.taken.get(tree, run_in_thread(self._loop, note))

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
        if not job:
            for workspace in self._idle()[:-IDLE_WORKSPACES]:
                copy = self._copies.get(workspace)
                if not (copy and copy.ending):
                    self._remove(workspace)
        self.wanted = {family: self.wanted[family] for family, _ in keys if family in self.wanted}

    def trim(self, environments: Iterable[Environment]) -> None:
        """Remove the code that none of those environments has, and old blocks if there are too many."""
        wanted = {environment.code for environment in (*environments, *(key[1] for key in self._directories))}
        self._loop.in_thread(self.code.keep(wanted))
        self._loop.in_thread(self._blocks.trim)

    def _prepare(self, directory: JobDirectory, spec: Spec, on_ready: Callable[[], object]) -> Coroutine[None]:
        environment = spec.environment
        try:
            if environment.code and environment.code not in self.code.trees:
                yield from run_in_thread(self._loop, lambda: self.code.add(environment.code))
            if not self.is_in_place(spec):
                yield from self._copy(directory, spec)
        except Unavailable:
            directory.error = unavailable(_LOST).error
        except RequestError as error:
            directory.error = error.error
        except OSError as error:
            directory.error = host_trouble("copy the project", error)
        except Exception as error:
            directory.error = node_fault("copy the project", error)
        if directory.error:
            self._directories = {key: each for key, each in self._directories.items() if each is not directory}
            if spoilt := directory.workspace:
                directory.copy = directory.workspace = None
                self._remove(spoilt)
        directory.ready = True
        on_ready()

    def _copy(self, directory: JobDirectory, spec: Spec) -> Coroutine[None]:
        """Give a directory its copy, unless the node sees the real folder."""
        job, wanted = spec.family, self.wanted.get(spec.family, 0)
        is_inherited = directory.workspace is not None
        workspace = directory.workspace = directory.workspace or self._workspace_for(job, spec.environment.data)
        copy = self._copies.get(workspace)
        is_others = not copy or workspace.job != job or copy.fatal_error is not None
        is_new = not is_inherited and (is_others or bool(spec.environment.into))
        workspace.expect_update()
        is_untraced = not (is_new or workspace.is_traced)
        if wanted > 0 and not is_untraced:
            is_untraced = bool((yield from run_in_thread(self._loop, why_untraceable)))
        question = FindProject(spec.id, workspace.root, is_current=wanted > 0 or not is_new, is_untraced=is_untraced)
        if not (found := (yield from answer_to(self._link, question))).tree:
            directory.workspace = None
            return
        if copy and copy.ending:
            yield from copy.ending.wait()
        if is_new or is_others or not copy:
            copy = self._copies[workspace] = Copy(self._io, spec, workspace, lambda: self.is_busy(workspace))
            if is_new:
                workspace.job = 0
        copy.spec = spec
        yield from copy.apply_tree(found, is_new)
        copy.generation = max(copy.generation, wanted)
        workspace.job, directory.copy, directory.versions = job, copy, workspace.versions

    def _remove(self, workspace: Workspace) -> None:
        self._workspaces.remove(workspace)
        self._copies.pop(workspace, None)
        self._loop.in_thread(workspace.remove)

    def _workspace_for(self, job: int, manifest: str) -> Workspace:
        """Return a workspace that no attempt is in: the job's own, or the one that will need the least copying."""
        used = {directory.workspace for directory in self._directories.values()}
        own = [workspace for workspace in self._workspaces if workspace.job == job and workspace not in used]
        idle = sorted(self._idle(), key=lambda workspace: workspace.manifest == manifest)
        candidates = own or idle
        workspace = candidates[-1] if candidates else Workspace(self._folder.resolve() / str(next(self._names)))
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
    files = spec.environment._replace(variables=(), path=(), python="", initializer=b"", software="", landed=0)
    files = files._replace(inherited=(), inherited_id=0)
    return spec.family, files
