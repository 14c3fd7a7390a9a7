"""The head tells nodes whether they see a job's folder, and otherwise which files to copy."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from clusterctl.base.files import hidden_name
from clusterctl.core.rows import HEALTHY, NodeInfo, TaskInfo
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.outputs import anchored, invocation_for
from clusterctl.data.reach import Reach, content_of
from clusterctl.data.watcher import Watcher
from clusterctl.errors import InvalidRequest
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.copies import Family, FolderCopies
from clusterctl.head.homes import Current, Folder, Home, Trees, reach_of
from clusterctl.head.host import Host
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.submitters import Submitters
from clusterctl.protocol.answers import invalid, unavailable
from clusterctl.protocol.client import CheckSharedFolder, SharedFolder
from clusterctl.protocol.node import ProbePath, ProbeResult
from clusterctl.protocol.stored import CHECKPOINT, File, Output, Spec
from clusterctl.protocol.trees import FindContent, FindFiles, FindProject, FoundFiles, FoundProject
from clusterctl.transport.coroutines import Coroutine, Future, Memo, gather, run_in_thread
from clusterctl.trees.lent import Lent
from clusterctl.trees.scan import Scanner, StampIndex

T = TypeVar("T")
PROBE_SECONDS = 5.0
# A disk can be mounted or unmounted, so the result of a probe is trusted only for this long.
TRUST_SECONDS = 60.0
_LENT_PER_WORKER = 8


class _Version(NamedTuple):
    """All nodes that ask for one of these get the same tree."""

    family: int
    submitted: str
    generation: int
    is_untraced: bool


class Projects:
    """Answers nodes' questions about files, and lets them read only what their tasks name."""

    def __init__(self, host: Host, core: Scheduler, blocks: HeadBlocks, rpc: NodeRpc, copies: FolderCopies) -> None:
        self.await_landings: Callable[[], object] = lambda: None
        self.submitters = Submitters(blocks)
        self._blocks = blocks
        self._copies = copies
        self._index = StampIndex()
        self._homes: dict[bool, Home] = {}  # By whether the submitter is away.
        self._lent: dict[tuple[int, str], deque[Lent]] = {}  # What each family's nodes have lately asked for.
        self._host = host
        self._core = core
        self._view = core.view
        self._rpc = rpc
        self._probed: dict[tuple[int, str], tuple[bool, float]] = {}  # The key is an incarnation and a folder.
        self._trees: Memo[_Version, str] = Memo()
        self._reaches: Memo[tuple[int, str], Reach] = Memo()

    def home_of(self, spec: Spec) -> Home:
        away = spec.environment.away
        if away not in self._homes:
            self._homes[away] = (Trees if away else Folder)(self._host.folder, self._blocks)
        return self._homes[away]

    def tidy(self) -> None:
        """Forget what was known of the files of tasks and jobs that are over."""
        self._copies.tidy()
        families = self._copies.families
        for key in [key for key in self._lent if key[0] not in families]:
            for lent in self._lent.pop(key):
                self._blocks.exchange.take_back(lent)
        self._trees.keep(lambda key: key.family in families and key.generation in (0, families[key.family].generation))
        self._reaches.keep(lambda key: key[0] in families)
        if self._homes and not self._view.active_jobs():
            self._homes.clear()

    def check_shared(self, question: CheckSharedFolder) -> Coroutine[SharedFolder]:
        """Name the nodes that do not see a folder. Those that cannot say now ask for the project when they need it."""
        nodes = [node for node in self._view.nodes() if node.remote and node.liveness == HEALTHY]
        answers = yield from self.see(nodes, question.folder)
        return SharedFolder([node.name for node, sees in zip(nodes, answers, strict=True) if sees is False])

    def find_project(self, node: str, question: FindProject) -> Coroutine[FoundProject]:
        asked = self._view.spec(question.spec) or self._rpc.specs.get(-question.spec)
        if asked is None:  # Or a node could read any folder of the head's.
            raise invalid("no job has that project")
        # A family shares its copy, which must be the same whichever of them comes to a node first.
        ancestors = (task.spec for task in map(self._view.task, asked.ancestors) if task)
        spec = next((each for each in ancestors if each.environment.data == asked.environment.data), asked)
        sees = not (spec.environment.away or spec.environment.into) and (yield from self._await_sight(node, spec))
        family = self._copies.of(spec)
        if sees:
            family.in_place.add(node)
            return FoundProject()
        if question.is_current:
            self._copies.look_at_home(family)
        family.spec, generation = spec, family.generation if question.is_current else 0
        self._copies.note_given(family, node, f"{node}:{question.copy}", generation)
        tree = yield from self._tree(family, generation, question.is_untraced)
        return FoundProject(tree, generation, self._core.new_run())

    def _await_sight(self, node: str, spec: Spec) -> Coroutine[bool]:
        """Say whether a node sees a spec's folder, and ask until it answers."""
        while True:
            [sees] = yield from self.see([self._view.node(node)], spec.environment.folder)
            if sees is not None:
                return sees
            yield

    def _tree(self, family: Family, generation: int = 0, is_untraced: bool = False) -> Coroutine[str]:
        spec, home, current = family.spec, self.home_of(family.spec), None
        if generation:
            if family.is_written_at_home:
                family.watcher = family.watcher or Watcher()
            current = Current(set(family.written), family.is_known, is_untraced, set(family.others), family.watcher)
        key = _Version(spec.family, spec.environment.data, generation, is_untraced and bool(generation))
        return self._trees.get(key, self._read(lambda: home.project(spec, current)))

    def reach(self, family: Family) -> Coroutine[Reach]:
        """Give what a family's nodes may read and write."""

        def find() -> Coroutine[Reach]:
            tree = family.spec.environment.data or (yield from self._tree(family))
            return (yield from run_in_thread(self._host.loop, lambda: reach_of(self._blocks, self._blocks.tree(tree))))

        return self._reaches.get((family.spec.family, family.spec.environment.data), find())

    def find_content(self, node: str, question: FindContent) -> Coroutine[FoundFiles]:
        """Describe the files behind stand-ins, as they are now."""
        family = self._copies.granted(node, question.family, question.spec)
        spec, reach = family.spec, (yield from self.reach(family))
        taken = {task.spec.taken for task in self._tasks_on(node).values() if task.spec.family == question.family}
        home, scanner = self.home_of(spec), Scanner(self._index, copies=True)

        def find() -> tuple[list[str], list[File]]:
            paths = [path for path in question.paths if reach.may_read(path)]
            if others := set(question.paths).difference(paths):
                paths += others.intersection(file.path for tree in taken for file in self._blocks.tree(tree))
            if spec.environment.away:
                return paths, [file for file in home.files(spec, list(map(Output, paths)))[0] if file.key]
            return paths, content_of(paths, scanner)

        paths, files = yield from self._read(find)
        if spec.environment.away and (lacking := set(paths).difference(file.path for file in files)):
            files += yield from self.submitters.ask_for(spec, [path for path in paths if path in lacking])
        self._lend(question.family, node, scanner.lent)
        order = {path: place for place, path in enumerate(paths)}
        return FoundFiles(sorted((file for file in files if file.path in order), key=lambda file: order[file.path]))

    def find_files(self, node: str, question: FindFiles) -> Coroutine[FoundFiles]:
        task = self._tasks_on(node).get(question.task)
        if task is None or not task.spec.files:
            return FoundFiles(())
        spec, invocation = task.spec, invocation_for(task.spec, task.payload)
        own = anchored((out for out in invocation.outputs if out.role == CHECKPOINT), spec.environment.folder)
        wanted = [*map(Output, set(invocation.sends).intersection(question.paths)), *invocation.awaits, *own]
        home = self.home_of(spec)
        files, lent = yield from self._read(lambda: home.files(spec, wanted))
        self._lend(spec.family, node, lent)
        return FoundFiles(files)

    def _lend(self, family: int, node: str, lent: Lent) -> None:
        """Serve blocks for a while. A node that comes too late for them asks again."""
        latest = self._lent.setdefault((family, node), deque())
        latest.append(lent)
        self._blocks.exchange.lend(lent)
        if len(latest) > _LENT_PER_WORKER * (1 + len(self._view.tasks_on(node))):
            self._blocks.exchange.take_back(latest.popleft())

    def _tasks_on(self, node: str) -> dict[int, TaskInfo]:
        return {task.id: task for task in map(self._view.task, self._view.tasks_on(node)) if task}

    def see(self, nodes: list[NodeInfo], folder: str) -> Coroutine[list[bool | None]]:
        """Say of each node whether it sees this very folder, or give None if it did not answer."""
        now = self._view.now
        self._probed = {key: result for key, result in self._probed.items() if now - result[1] < TRUST_SECONDS}
        healthy = (node for node in nodes if node.liveness == HEALTHY)
        if unknown := [node for node in healthy if (node.incarnation, folder) not in self._probed]:
            for node, result in zip(unknown, (yield from self._probe(unknown, folder)), strict=True):
                if result:
                    self._probed[node.incarnation, folder] = result.exists, self._view.now
        return [self._probed.get((node.incarnation, folder), [None])[0] for node in nodes]

    def _probe(self, nodes: list[NodeInfo], folder: str) -> Coroutine[list[ProbeResult | None]]:
        """Ask nodes whether they see a new file in a folder, since an equal path may be another disk."""
        loop, path = self._host.loop, Path(folder, hidden_name())
        made: Future[None] = Future()
        removed: Future[None] = Future()
        loop.in_thread(lambda: path.touch(0o600), made.set)
        try:
            yield from made.wait()
            asked = [self._rpc.ask(node.name, ProbePath(str(path)), ProbeResult, PROBE_SECONDS) for node in nodes]
            results = yield from gather(each.wait() for each in asked)
        except OSError:
            results = [ProbeResult(exists=False) for _ in nodes]
        finally:  # The file also goes if the question is given up while it is being made.
            made.then(lambda: loop.in_thread(path.unlink, lambda _: removed.set(None)))
        yield from removed.wait()
        return results

    def _read(self, work: Callable[[], T]) -> Coroutine[T]:
        def after_landings() -> T:
            self.await_landings()
            return work()

        try:
            return (yield from self._blocks.making_room(after_landings))
        except InvalidRequest as error:
            raise invalid(str(error)) from None
        except OSError as error:
            raise unavailable(f"cannot take a copy of the project: {error}") from None
