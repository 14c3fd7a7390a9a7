"""Ready tasks are queued by what they need, so that placement looks only at the first of each queue."""

import heapq
from collections import deque
from collections.abc import Collection, Sequence

from clusterctl.core.model import Job, Node, Task
from clusterctl.core.requirements import Requirements
from clusterctl.core.room import has_ancestor_on, shortfall
from clusterctl.core.rows import DEAD, HEALTHY, QUARANTINED
from clusterctl.core.state import State
from clusterctl.protocol.answers import RequestError, invalid
from clusterctl.protocol.stored import Error, GpuNeed, Spec


class ReadyQueue:
    """A ready queue holds tasks with equal requirements, in order."""

    def __init__(self, needs: Requirements, home: str) -> None:
        self.needs = needs
        self.home = home  # The node that its tasks are pinned to, if any.
        self.claim: Node | None = None  # The node that is being cleared for its first task, if that is wide.
        self._line: deque[Task] = deque()  # Most tasks arrive in order.
        self._heap: list[tuple[int, Task]] = []  # These did not.

    def push(self, task: Task) -> None:
        task.enqueue(self.needs)
        if not self._line or self._line[-1].order < task.order:
            self._line.append(task)
        else:
            heapq.heappush(self._heap, (task.order, task))

    def first(self) -> Task | None:
        line, heap = self._line, self._heap
        while line and line[0].queued is not self.needs:
            line.popleft()
        while heap and heap[0][1].queued is not self.needs:
            heapq.heappop(heap)
        if heap and not (line and line[0].order < heap[0][0]):
            return heap[0][1]
        return line[0] if line else None

    def withdraw(self, job: Job) -> None:
        """Forget a job's tasks, also those that have left but are still listed."""
        self._line = deque(task for task in self._line if task.job is not job)
        self._heap = sorted(entry for entry in self._heap if entry[1].job is not job)

    def tasks(self) -> list[Task]:
        return [task for task in (*self._line, *(task for _, task in self._heap)) if task.queued is self.needs]


class ReadyQueues:
    """Every ready queue, and the check for requirements that the cluster can never meet."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._queues: dict[Requirements, ReadyQueue] = {}
        self._latest: ReadyQueue | None = None  # Tasks come in runs that are alike, and requirements are slow to hash.
        self._by_home: dict[str, dict[ReadyQueue, None]] = {}
        self.changed_nodes: dict[str, None] = {}  # Nodes whose pinned queues may now be able to move.

    def push(self, task: Task, needs: Requirements) -> None:
        """Queue a task, or raise `RequestError` if it could never run."""
        queue = self._latest
        if queue is None or queue.needs is not needs:
            queue = self._latest = self._queues.get(needs) or self._open(needs)
        queue.push(task)
        if queue.home:
            self.changed_nodes[queue.home] = None

    def withdraw(self, job: Job) -> None:
        """Take a job's tasks out of the queues, and have them considered afresh."""
        for queue in self._queues.values():
            queue.withdraw(job)
        for task in self._state.tasks_of(job.id):
            if task.queued:
                task.enqueue(None)
                self._state.agenda.append(task)

    def awake(self) -> list[ReadyQueue]:
        """List the queues that might be able to move."""
        homes, self.changed_nodes = {"": None, **self.changed_nodes}, {}
        return [queue for home in homes for queue in self._by_home.get(home, ()) if queue.first()]

    def close_empty(self) -> None:
        self._latest = None
        for queue in [queue for queue in self._queues.values() if not queue.first()]:
            del self._queues[queue.needs], self._by_home[queue.home][queue]

    def firsts(self) -> list[Task]:
        return [task for queue in self._queues.values() if (task := queue.first())]

    def hopeless(self) -> list[tuple[Task, Error]]:
        """List the queued tasks that have lost every node they could run on, each with the error to give it."""
        refusals = [(queue, self.refusal(needs)) for needs, queue in self._queues.items()]
        return [(task, refusal) for queue, refusal in refusals if refusal for task in queue.tasks()]

    def last_resorts(self) -> list[Node]:
        """List the quarantined nodes that are the last ones able to run some queued task."""
        nodes = self._state.nodes.values()
        if not (shunned := [node for node in nodes if node.state == QUARANTINED]):
            return []
        free = (needs for needs, queue in self._queues.items() if queue.first() and not (queue.home or needs.ranks))
        stuck = [needs for needs in free if all(node.state != HEALTHY or shortfall(needs, node) for node in nodes)]
        return [node for node in shunned if any(not shortfall(needs, node) for needs in stuck)]

    def node_of(self, pin: str | int | None) -> Node | None:
        """Find a node by its name, or by the index of one of its workers."""
        if isinstance(pin, int):
            worker = self._state.workers.get(pin)
            return worker.node if worker else None
        return self._state.nodes.get(pin or "")

    def check(self, spec: Spec) -> None:
        """Raise `RequestError` if a new spec names what the cluster lacks, or could come to need more than it has."""
        options = spec.options
        needs = Requirements.of(options, self._state.nodes, spec.ranks)._replace(ancestors=tuple(spec.ancestors))
        self.check_places(needs.places)
        if refusal := self.refusal(needs._replace(memory=max(options.memory, options.most_memory))):
            raise RequestError(refusal)

    def check_places(self, places: Sequence[str]) -> None:
        for place in places:
            if not any(node.is_among([place]) for node in self._state.nodes.values()):
                raise invalid(self._no_such_place(place))

    def refusal(self, needs: Requirements) -> Error | None:
        """Say why no task with these requirements could ever run, if none could."""
        state = self._state
        # Once a task is accepted, any one of its places will do.
        nodes = [node for node in state.nodes.values() if not needs.places or node.is_among(needs.places)]
        if needs.places and not nodes:
            return invalid(self._no_such_place(needs.places[0])).error
        if problem := self._beyond_limits(needs):
            return invalid(problem).error
        counts: dict[Node, int] = {}
        for place in needs.pins:
            node = self.node_of(place)
            if node is None:
                what = f"worker {place}" if isinstance(place, int) else f"node named {place}"
                return invalid(f"there is no {what}; the nodes are {', '.join(state.nodes)}").error
            long_dead = node.liveness == DEAD and state.now - node.since > state.settings.start_timeout
            if long_dead or (node.draining and not node.returns and not has_ancestor_on(needs, node)):
                why = node.draining or node.reason
                return Error("unavailable", "ClusterUnavailable", f"it must run on {node.name}: {why}", node=node.name)
            counts[node] = counts.get(node, 0) + 1
        if counts:
            short = next(filter(None, (shortfall(needs, node, times) for node, times in counts.items())), "")
        elif not nodes or any(not shortfall(needs, node) for node in nodes):
            short = ""
        else:
            largest = max(nodes, key=lambda node: _size(node, needs))
            short = shortfall(needs, largest) + ("; no node comes closer" if len(nodes) > 1 else "")
        return invalid(f"the {'gang' if needs.ranks else 'task'} {short}").error if short else None

    def _no_such_place(self, place: str) -> str:
        nodes = self._state.nodes
        labels = sorted({label for node in nodes.values() for label in node.labels})
        known = f"the nodes are {', '.join(nodes) or 'none'}"
        if labels:
            known += f"; the labels are {', '.join(labels)}"
        advice = _nearest(place, [*nodes, *labels]) or f"`clusterctl up HOST --label {place}` gives a node that label."
        return f"there is no node or label named {place}; {known}\n{advice}"

    def _beyond_limits(self, needs: Requirements) -> str:
        sizes = self._state.limits.sizes
        for name, amount in needs.shares:
            command = f"`clusterctl up --limit {name}={amount}`"
            if name not in sizes:
                known = f"the limits are {', '.join(sizes)}" if sizes else "the cluster has none"
                return f"there is no limit named {name}; {known}\n{_nearest(name, sizes) or f'{command} makes one.'}"
            if amount > sizes[name]:
                problem = (
                    f"the {'gang' if needs.ranks else 'task'} uses {amount} of {name}, whose limit is {sizes[name]}"
                )
                return f"{problem}\nUse less, or raise it with {command}."
        return ""

    def _open(self, needs: Requirements) -> ReadyQueue:
        if refusal := self.refusal(needs):
            raise RequestError(refusal)
        home = self.node_of(needs.pin)
        queue = self._queues[needs] = ReadyQueue(needs, home.name if home else "")
        self._by_home.setdefault(queue.home, {})[queue] = None
        return queue


def _nearest(name: str, known: Collection[str]) -> str:
    from difflib import get_close_matches

    by_folded = {each.casefold(): each for each in known}
    close = get_close_matches(name.casefold(), by_folded, 1, cutoff=0.5)
    return f"Did you mean {by_folded[close[0]]}?" if close else ""


def _size(node: Node, needs: Requirements) -> tuple[int, ...]:
    """Measure a node, counting only as much of it as such a task could use."""
    assert node.machine is not None
    asked, cards = needs.gpus or GpuNeed(), node.gpus.cards
    gpus = min(len(cards), asked.cards), min(max((card.size for card in cards), default=0), asked.size)
    return min(len(node.workers), needs.cpus), *gpus, min(node.machine.memory, needs.memory)
