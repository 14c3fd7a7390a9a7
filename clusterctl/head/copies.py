"""Each job's copies on nodes: which may land their changes, and which lack what another has written.

Whenever something lands, its family of jobs has a new *generation*. Bringing every copy up to date each time would send
every output to every node. So a copy catches up only before an attempt that could rightly expect to see those files:
one that takes a result, is a repeat, runs in turn with others, or was submitted after the copy's last listing. A sweep
of independent tasks therefore sends no output to other nodes.

A node that was given up for dead may return with changes from tasks that have since run elsewhere. The copies that it
was granted before then may land nothing.
"""

from collections.abc import Iterable

from clusterctl.core.scheduler import Scheduler
from clusterctl.data.watcher import Watcher
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.protocol.answers import Ok, RequestError, invalid
from clusterctl.protocol.ids import job_of, task_id, task_of
from clusterctl.protocol.node import Assign, Attempt
from clusterctl.protocol.stored import CALL, PUT, Spec
from clusterctl.protocol.trees import BURIED, Follow, HearParents, Synchronise
from clusterctl.transport.coroutines import Coroutine, gather

_HOME = ""  # This writer stands for whatever has changed in the real folder, of which no paths are known.


class Family:
    """What is known of the files of one job and its descendants."""

    def __init__(self, spec: Spec, size: int, is_stream: bool = False) -> None:
        self.has_client = spec.kind == CALL or is_stream  # Its calls keep coming, and files may be made for them.
        self.spec = spec  # The one for which a node was last given the project.
        self.generation = 0
        self.writers: dict[str, int] = {}  # The last generation that each copy has made.
        self.written: set[str] = set()
        self.beside: set[str] = set()  # Outputs that have landed beside a file of the user's.
        self.copies: dict[str, dict[str, int]] = {}  # By node and copy, the generation that it has.
        # How many tasks the job had when each node last caught up. A client lists the project for its first call.
        self.sizes: dict[str, int] = {_HOME: 1 if self.has_client else size}
        self.others: dict[int, bool] = {}  # Jobs whose values its calls took, and whether each was unfinished then.
        self.in_place: set[str] = set()  # Nodes that have run its tasks in the real folder.
        self.watcher: Watcher | None = None

    @property
    def is_known(self) -> bool:
        """Say whether all that has changed since it was submitted is among the paths that are `written`."""
        return _HOME not in self.writers

    @property
    def is_written_at_home(self) -> bool:
        """Say whether its own code may write in the real folder: a task that sees that, or a client between calls."""
        return bool(self.in_place) or (self.has_client and not self.spec.environment.away)

    def is_behind(self, node: str) -> bool:
        copies = self.copies.get(node) or {"none": 0}
        return any(
            made > has for copy, has in copies.items() for writer, made in self.writers.items() if writer != copy
        )

    def due(self, node: str) -> int:
        """Give the generation that a node's copy must have. One that it was given may still be on its way."""
        return self.generation if self.is_behind(node) else max(self.copies.get(node, {}).values(), default=0)


class FolderCopies:
    """The families whose jobs are unfinished, or whose nodes have yet to say that they are done."""

    def __init__(self, core: Scheduler, rpc: NodeRpc) -> None:
        self.families: dict[int, Family] = {}
        self._core = core
        self._view = core.view
        self._rpc = rpc
        self._began = core.view.now
        self._buried: dict[str, int] = {}  # Copies that those nodes were granted before then may land nothing.

    def of(self, spec: Spec) -> Family:
        if (family := self.families.get(spec.family)) is None:
            job = self._view.job(spec.family)
            family = self.families[spec.family] = Family(
                spec, self._size(spec.family), is_stream=bool(job and job.owner)
            )
            if job and job.created < self._began:
                self.note_written(family, _HOME)  # An earlier head may have landed anything.
        return family

    def granted(self, node: str, id: int, spec: int) -> Family:
        """Give the family whose files a node asks about, or refuse. A new head goes by the node's tasks."""
        if (family := self.families.get(id)) and node in family.copies:
            return family
        tasks = filter(None, map(self._view.task, self._view.tasks_on(node)))
        known = self._view.spec(spec)
        if known is None or known.family != id or all(task.spec.family != id for task in tasks):
            raise invalid("no job on that node has those files")
        self.of(known).copies.setdefault(node, {})
        return self.of(known)

    def tidy(self) -> None:
        for id, family in list(self.families.items()):
            if id < 0:  # A call outside any job, which goes by its negative run.
                is_over = -id not in self._rpc.specs
            else:
                is_over = not (self._view.is_active(id) or self._rpc.is_ending(id))
            if is_over:
                del self.families[id]
                if family.watcher:
                    family.watcher.close()

    # Landing.

    def bury(self, node: str) -> None:
        """Note that a node which was given up has come back. Its tasks may have run elsewhere meanwhile."""
        self._buried[node] = self._core.new_run()

    def check_grant(self, node: str, grant: int) -> None:
        if grant < self._buried.get(node, 0):
            raise RequestError(BURIED)

    def note_written(self, family: Family, writer: str, paths: Iterable[str] = ()) -> None:
        family.generation = family.writers[writer] = self._core.new_run()
        family.written.update(paths)

    def note_given(self, family: Family, node: str, copy: str, generation: int) -> None:
        family.copies.setdefault(node, {})[copy] = generation
        if generation == family.generation:
            family.sizes[node] = self._size(family.spec.family)

    # Catching up.

    def before_assign(self, node: str, assign: Assign, spec: Spec) -> Follow | None:
        """Give what a node must be told before those attempts, if anything."""
        family = self.of(spec)
        if node in family.in_place and not spec.ancestors:
            return None
        if not (spec.environment.away or spec.environment.into) and not self._view.node(node).remote:
            family.in_place.add(node)
        if (others := self._nodes_above(spec, node)) and not family.in_place >= {node, *others}:
            return Follow(spec.family, 0, after_parents=True)
        if node in family.in_place:
            return None
        if spec.kind == CALL:
            self._note_inputs(family, assign.runs)
        self.look_at_home(family)
        if not family.generation or not family.is_behind(node):
            return None
        latest = task_id(spec.family, family.sizes.get(node, family.sizes[_HOME]))
        is_in_turn = spec.options.stream is not None or spec.options.max_parallel == 1
        is_later = any(run.attempt > 1 or run.task > latest for run in assign.runs)
        if is_in_turn or is_later or (spec.kind == CALL and any(map(self._takes_a_result, assign.runs))):
            return Follow(spec.family, family.generation)
        return None

    def look_at_home(self, family: Family) -> None:
        """Nobody reports a write in the real folder. On the head's own machine, a watcher can stand in for that."""
        if family.is_written_at_home:
            is_watched = family.watcher and not any(self._is_remote(node) for node in family.in_place)
            if not is_watched or (family.watcher and family.watcher.has_news()):
                self.note_written(family, _HOME)

    def has_news(self, job: int, told: int) -> int:
        """Give the generation of a client's job, if it has outputs that the client or its task has to fetch."""
        ancestors = self._view.ancestors(job)
        family = self.families.get(job_of(ancestors[0]) if ancestors else job)
        if family is None or not family.copies:
            return 0
        parent = self._view.task(ancestors[-1]) if ancestors else None
        has_a_copy = parent.node in family.copies if parent else family.spec.environment.away
        if not has_a_copy:
            return 0
        self.look_at_home(family)
        due = family.due(parent.node) if parent else family.generation
        return due if due > told else 0

    def hear_parents(self, node: str, question: HearParents) -> Coroutine[Follow]:
        if (spec := self._view.spec(question.spec)) is None:
            raise invalid("no job has that spec")
        family = self.of(spec)
        others = sorted(self._nodes_above(spec, node) - family.in_place)
        yield from gather(self._rpc.ask(each, Synchronise(spec.family), Ok).wait() for each in others)
        if node not in family.in_place:
            self.look_at_home(family)
        return Follow(spec.family, family.due(node))

    def _nodes_above(self, spec: Spec, node: str) -> set[str]:
        """Name the other nodes on which a spec's ancestors run."""
        return {task.node for task in map(self._view.task, spec.ancestors) if task and task.node} - {node}

    def catch_up(self, job: int) -> Coroutine[Ok]:
        """Bring the copy of the task that has opened a job up to date."""
        row = self._view.job(job)
        if row and row.parent and (family := self.families.get(job_of(row.parent.ancestors[0]))):
            question = Synchronise(family.spec.family, family.generation)
            while not (yield from self._rpc.ask(row.parent.node, question, Ok).wait()) and self._view.is_open(job):
                yield
        return Ok()

    def _note_inputs(self, family: Family, runs: Iterable[Attempt]) -> None:
        for job in {job_of(each.handle) for run in runs for each in run.inputs} - {family.spec.family}:
            if family.others.get(job, True) and not self._view.ancestors(job):
                family.others[job] = self._view.is_active(job)
                self.note_written(family, _HOME)

    def _takes_a_result(self, run: Attempt) -> bool:
        """Say whether an attempt takes a task's value, and not just arguments that were stored."""
        tasks = (self._view.task(task_of(each.handle)) for each in run.inputs)
        return any(task is None or task.spec.kind != PUT for task in tasks)

    def _is_remote(self, node: str) -> bool:
        return any(each.name == node and each.remote for each in self._view.nodes())

    def _size(self, job: int) -> int:
        row = self._view.job(job)
        return sum(row.counts) if row else 0
