"""Keeps a node on which a job's tasks fail at once from taking the whole job.

Such a node is always the first to be free, and has taken most tasks before one has succeeded anywhere. So after a few
failures in a row it is set aside, without waiting for that proof, as long as another node may do better.

The tasks may have been to blame and not the node, which must cost only a little time. So nothing is run again to find
out, other jobs and pinned tasks still go there, and the node is given one task now and then. If the tasks fail on all
nodes, none is set aside. A streak that ends shows how many bad tasks can come in a row, and raises the limit for all.
"""

from collections.abc import Mapping

from clusterctl.base.limits import QUARANTINE_STRIKES
from clusterctl.core.model import Node, Task
from clusterctl.core.room import fits, shortfall
from clusterctl.core.rows import HEALTHY
from clusterctl.protocol.stored import Error

# A node is set aside after this many failures in a row. Fewer would often be chance, and each one more is a task lost.
STREAK = 3
# An attempt that lasts longer has not failed at once. Importing a large library from a network disk can take this long.
AT_ONCE_SECONDS = 30.0
# A node that is set aside gets one task after this long, or this many successes elsewhere. Both double at each such
# trial, since it may lose the task.
TRIAL_SECONDS, TRIAL_SUCCESSES = 60.0, 10


class Streak:
    """The latest attempts on one node, all of which have failed at once."""

    def __init__(self) -> None:
        self.length = 0
        self.cause = ""
        self.trials = 0
        self.since = 0.0  # When the wait for the next trial began.
        self.successes = 0  # How many tasks have succeeded elsewhere since then.
        self.is_announced = False

    def is_trial_due(self, now: float) -> bool:
        return now - self.since >= TRIAL_SECONDS * 2**self.trials or self.successes >= TRIAL_SUCCESSES << self.trials


class Streaks:
    """The streaks of one function or command of a job, from its first failure on."""

    def __init__(self, nodes: Mapping[str, Node], has_retries: bool) -> None:
        self._nodes = nodes
        # Where a failure loses no task, the node gets enough of them to be quarantined for all jobs.
        self._limit = QUARANTINE_STRIKES if has_retries else STREAK
        self._by_node: dict[Node, Streak] = {}
        self._succeeded: set[Node] = set()

    def on_ended(
        self, task: Task, node: Node, error: Error | None, seconds: float, now: float
    ) -> list[tuple[Node, str]]:
        """Count an attempt, and give what the user is now to be told of which nodes."""
        news = []
        if error is None:
            self._succeeded.add(node)
            for streak in self._by_node.values():
                streak.successes += 1
        if error and seconds <= AT_ONCE_SECONDS:
            streak = self._by_node.setdefault(node, Streak())
            streak.length += 1
            streak.cause, streak.since, streak.successes = error.message.partition("\n")[0] or error.type, now, 0
        elif ended := self._by_node.pop(node, None):
            self._limit = max(self._limit, 2 * ended.length + 1)
            if ended.is_announced:
                news.append((node, "no longer set aside, since a task got further there"))
        for other, streak in self._by_node.items():
            if not streak.is_announced and self.bars(other, task, now) and self._succeeded.difference(self._by_node):
                streak.is_announced = True
                advice = f"If it is at fault, `clusterctl pause {other.name}` keeps a retry off it."
                news.append((other, f"{self.describe(other)}, while others succeeded elsewhere. {advice}"))
        return news

    def on_dispatched(self, task: Task, node: Node, now: float) -> None:
        """Begin the wait for the next trial, if this task is one."""
        if self._is_set_aside(node, task, now) and (streak := self._by_node[node]).is_trial_due(now):
            streak.trials, streak.since, streak.successes = streak.trials + 1, now, 0

    def bars(self, node: Node, task: Task, now: float) -> bool:
        """Say whether a task must stay off a node for now."""
        return self._is_set_aside(node, task, now) and not self._by_node[node].is_trial_due(now)

    def doubts(self, node: Node) -> bool:
        """Say whether no task may be sent ahead to a node, since all of them could fail before it is set aside."""
        return node in self._by_node and not all(map(self._is_failing, self._nodes.values()))

    def describe(self, node: Node) -> str:
        streak = self._by_node[node]
        return f"set aside, since {streak.length} tasks in a row failed there at once ({streak.cause})"

    def _is_failing(self, node: Node) -> bool:
        return node in self._by_node and self._by_node[node].length >= self._limit

    def _is_set_aside(self, node: Node, task: Task, now: float) -> bool:
        if not self._is_failing(node) or any(now - each.started > AT_ONCE_SECONDS for each in _alike_on(node, task)):
            return False
        return any(self._may_do_better(other, task) for other in self._nodes.values())

    def _may_do_better(self, node: Node, task: Task) -> bool:
        """Say whether a node has succeeded or is about to show how it does. One that is full of other work is not."""
        needs = task.queued or task.group.needs
        if node.state != HEALTHY or self._is_failing(node) or shortfall(needs, node):
            return False
        has_room = len(node.idle) >= needs.cpus and fits(needs, node)
        return node in self._succeeded or has_room or bool(_alike_on(node, task))


def kind_of(task: Task) -> tuple[int, str]:
    """Give a task's job, and the name of its function or command."""
    return task.job.id, task.group.spec.name


def notice_start(job: int) -> str:
    """Give the words with which a node's notices about that job's streaks begin."""
    return f"for job {job}: "


def _alike_on(node: Node, task: Task) -> list[Task]:
    """List the tasks of the same kind that are running on a node."""
    running = (worker.queue[0] for worker in node.workers if worker.queue)
    return [other for other in running if kind_of(other) == kind_of(task)]
