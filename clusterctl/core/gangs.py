"""Gangs: tasks that start together, may exchange data, and are retried together. Each task of a gang is a *rank*.

Ranks wait for each other, so a gang that started in part would hold its workers for ever. A gang therefore starts whole
or not at all, and ends as one: a rank whose attempt has ended is *parked* until all have, and then all are settled or
all run again. Retrying one rank alone would not do, since the others are past the exchanges that it would begin with.
When a rank fails, the others are stopped with `PeerFailed`.

This module has the ending. The other parts:

- `core/readiness.py` queues the first rank for all, once every rank's inputs are ready, and `core/placement.py` starts
  them (`_start_gang`). `core/paging.py` loads a gang whole, and `TaskGroup.gang` in `core/model.py` lists its ranks.
- `protocol/node.py` has `RankAssignment`, and `protocol/ids.py` the keys of the messages between ranks.
- `runner/collectives.py` passes those round a ring as files in the value stores, which `node/mailbox.py` fetches. A
  runner has no sockets for that, since its Python may have no ZeroMQ and so no CURVE. `runner/windows.py` shares memory
  between the ranks on one machine.
- `runner/context.py` tells a task its rank, and `node/torchrun.py` has the variables of `--torchrun`.
- `executor/cluster.py` and `executor/calls.py` submit a gang from Python, and `batch/submission.py` from the command
  line.
"""

import math
from collections.abc import Container, Sequence
from typing import Protocol

from clusterctl.core.model import Node, Task
from clusterctl.core.state import State
from clusterctl.core.values import ValueTable
from clusterctl.protocol.ids import collective_prefix, task_text
from clusterctl.protocol.node import Abort, Free
from clusterctl.protocol.stored import (
    ERRED,
    MOVED,
    WAITING,
    Error,
    Value,
)

# When a rank fails the others get this long to end by themselves, which spares their runners and their own errors.
GRACE_SECONDS = 1.0


class TaskEnds(Protocol):
    """What `Outcomes` can do with a single task."""

    def stop(self, task: Task, error: Error, grace: float = 0.0) -> None: ...

    def settle(self, task: Task, values: Sequence[Value], error: Error | None) -> None: ...

    def requeue(self, task: Task) -> None: ...


class Gangs:
    def __init__(self, state: State, values: ValueTable, ends: TaskEnds) -> None:
        self._state = state
        self._values = values
        self._ends = ends
        self._cut_off: dict[Task, Error] = {}  # Ranks that can get no more messages from the rank before.

    def on_attempt_ended(self, task: Task, values: Sequence[Value], error: Error | None) -> None:
        """Park a rank's outcome until all have one."""
        task.park(values, error)
        self._cut_off.pop(task, None)
        self._state.save(task)
        self._values.on_made(task, task.node)
        if error and not (task.stop_error and task.stop_error.is_peer_failure):
            cause = _peer_failed(task, error)
            for rank in task.gang_or_self:
                if rank.worker:
                    self._ends.stop(rank, cause, GRACE_SECONDS)
        task.group.ranks_out -= 1
        if not task.group.ranks_out:
            self._conclude(task.gang_or_self)

    def on_failed(self, task: Task, error: Error) -> None:
        """Keep the other ranks from starting, now that one has been settled with an error."""
        group = task.group
        if group.gang and not group.abandoned:
            group.abandoned = error if error.derived else _peer_failed(task, error)
            for rank in group.gang:
                if rank.state == WAITING:
                    self._ends.stop(rank, group.abandoned)

    def on_messages_stated(self, node: Node, keys: Container[str]) -> None:
        """Keep ranks from waiting for ever for those that have returned on a node, if their messages there are gone."""
        for group in self._state.groups.values():
            if group.gang and group.ranks_out and collective_prefix(group.spec.id) not in keys:
                for index, rank in enumerate(group.gang):
                    before = group.gang[index - 1]
                    if rank.worker and not rank.stop_error and not before.worker and before.node == node.name:
                        message = f"cannot take a rank's data: {node.name} no longer has it"
                        self._cut_off[rank] = Error("unavailable", "PeerFailed", message, "node")
                        self.remind(rank)

    def remind(self, rank: Task) -> None:
        """If a rank is cut off, tell its node that its collectives are to fail while it goes on."""
        if rank.worker and rank in self._cut_off:
            self._state.outbox.append((rank.worker.node.name, Abort(rank.run, self._cut_off[rank], grace=math.inf)))

    def _conclude(self, gang: list[Task]) -> None:
        """Settle or retry a gang whose ranks have all ended."""
        free = Free([collective_prefix(gang[0].group.spec.id)])
        self._state.outbox += [(name, free) for name in dict.fromkeys(rank.node for rank in gang)]
        causes = [rank.error for rank in gang if rank.error and not rank.error.derived]
        retries, moves = (sum(event.what == what for event in gang[0].history) for what in (ERRED, MOVED))
        has_started = any(rank.attempts > retries + moves for rank in gang)
        was_stopped = any(rank.stop_error and not rank.stop_error.is_peer_failure for rank in gang)
        may_retry = causes and not was_stopped and not any(cause.is_final for cause in causes)
        # One rank that was moved makes the retry free, since the others may well fail by themselves when it stops.
        moved = next((cause for cause in causes if cause.event == MOVED), None)
        if may_retry and (moved or not has_started or retries < gang[0].group.options.retries):
            for rank in gang:
                self._values.discard(rank)
                if has_started:
                    error = moved or rank.error or causes[0]._replace(derived=True)
                    self._state.remember(rank, MOVED if moved else ERRED, rank.node, error)
                rank.unpark(retries + moves + 1 if has_started else rank.attempts)
                self._ends.requeue(rank)
        else:
            for rank in gang:
                self._ends.settle(rank, rank.values, rank.error)


def _peer_failed(failed: Task, error: Error) -> Error:
    rank, where = failed.gang_or_self.index(failed), f" on {failed.node}" if failed.node else ""
    message = f"rank {rank} (task {task_text(failed.id)}{where}) failed: {error.type}: {error.message}"
    return Error("cancelled", "PeerFailed", message, task=failed.id, node=failed.node, derived=True)
