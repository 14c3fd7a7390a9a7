"""Who holds each value and where its copies are, and so when it is freed or computed again.

A value stays for as long as it has a *holder* (a client's job, or `KEPT`) or a *reader* (a task that takes it). Losing
the last of those only notes the task, and `sweep` frees what is unused at the end of the turn.

A large value stays on the node that made it, since copying each to the head would cost more than most tasks. If its
last copy is lost, its task runs again when someone demands the value. That is allowed only while no one can tell: the
task is `pure`, or its value has not been read. Such a task has `lineage`, and counts among the `dependents` of its
inputs' tasks, which stay in memory for its sake even after their own large values are freed.

A task leaves memory only after the turn is recorded, because the record then stands in for it. A kept task with a large
value stays until `rm`, which is the one thing in the core that grows with history.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clusterctl.core.gpus import Reservation
from clusterctl.core.model import Task, TaskGroup, Worker
from clusterctl.core.state import State
from clusterctl.core.task_states import UNPLACED, UNSETTLED
from clusterctl.protocol.answers import RequestError, invalid
from clusterctl.protocol.ids import STEP, collective_spec, handle_text, per_worker_task, task_of
from clusterctl.protocol.node import Forget, Free, Input, Peer
from clusterctl.protocol.stored import DONE, EACH, HEAD, KEPT, PACK, RECOMPUTED, RESIDENT, VALUE_LOST, Error, Value


class ValueCopies(NamedTuple):
    """The handle that a key belongs to, and the stores or runners that have its value."""

    handle: int
    places: list[str]
    is_resident: bool


class ValueTable:
    """Counts the references to each value: its holders, its readers and its task's dependents."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.readers: dict[int, dict[Task, None]] = {}  # The tasks that still need each handle.
        self.copies: dict[str, ValueCopies] = {}
        self.keys_at: defaultdict[str, dict[str, None]] = defaultdict(dict)  # The same copies, by place.
        self.residents_at: Counter[str] = Counter()
        self._to_collect: dict[Task, None] = {}  # Tasks that have lost a reference in this turn.
        self._leaving: list[Task] = []  # Tasks that leave memory once the turn is recorded.
        self._maybe_lost: set[Task] = (
            set()
        )  # Their values are lost, unless a reader under way turns out to have a copy.
        self._frees: dict[str, list[str]] = {}

    # Reading.

    def value(self, handle: int) -> Value:
        return self._state.tasks[task_of(handle)].values[handle % STEP]

    def places(self, value: Value) -> Sequence[str]:
        copies = self.copies.get(value.key)
        return copies.places if copies else ()

    def holders_of(self, value: Value) -> list[Peer]:
        nodes = self._state.nodes
        return [nodes[place].peer if place in nodes else Peer(place) for place in self.places(value)[:4]]

    def demand(self, handle: int) -> bool:
        """Say whether a value is there, and have a lost one computed again.

        Raises `RequestError` if the value will never be there.
        """
        task = self._state.tasks.get(task_of(handle))
        if task is None or task.freed or handle not in task.handles():
            raise invalid(f"handle {handle_text(handle)} was freed", "HandleNotFound")
        if task.state in UNSETTLED:
            return False
        if task.error:
            raise RequestError(task.error._replace(derived=True))
        value = task.values[handle % STEP]
        if not value.key or value.form == EACH or self.places(value):
            return True
        if not (task.lineage or task.group.keeps_inputs):
            raise RequestError(self._lost(task, handle))
        if value.stored and any(reader.worker for each in task.handles() for reader in self.readers.get(each, ())):
            self._maybe_lost.add(task)
        else:
            self._recompute(task)
        return False

    def demand_inputs(self, task: Task) -> bool:
        """Demand each source of a task, and say whether all are there."""
        task.blockers = set()
        for handle in task.sources:
            if not self.demand(handle):
                task.blockers.add(handle)
            elif (producer := self._state.tasks[task_of(handle)]).has_keyed_values or producer.group.per_worker:
                task.has_placed_inputs = True
        return not task.blockers

    def inputs_for(self, task: Task, worker: int) -> list[Input]:
        values = ((handle, self.value(source)) for handle, source in self.used_by(task, worker).items())
        return [Input(handle, value, self.holders_of(value) if value.stored else ()) for handle, value in values]

    def used_by(self, task: Task, worker: int) -> dict[int, int]:
        """Map each handle that a task is given on a worker to itself, or for a pack, to that worker's member."""
        tasks, used, unvisited = self._state.tasks, {}, list(task.inputs)
        while unvisited:
            handle = source = unvisited.pop()
            while (producer := tasks[task_of(source)]).group.spec.kind == PACK:
                source = producer.inputs[producer.group.spec.ranks.index(worker)]
            if producer.group.spec.kind == EACH and handle not in used:
                unvisited += producer.inputs
            used[handle] = source
        return used

    # A resident value keeps its GPUs.

    def reservation_of(self, task: Task, worker: Worker) -> Reservation:
        """Give a task's reservation on a worker, which is that of a value there if the task takes one."""
        tasks, node, need = self._state.tasks, worker.node, task.group.options.gpu_need
        taken = [id for id in map(task_of, task.sources) if id in tasks]
        per_worker = next((id for id in taken if tasks[id].group.per_worker), 0) if task.group.keeps_inputs else 0
        cards = [card for card in node.gpus.cards if card.id in task.gpus]
        for kept in node.gpus.kept_by(taken):
            is_alike = kept.worker == worker.index and (not task.gpus or kept.cards == tuple(task.gpus))
            if is_alike and all(need.share_of(card) <= kept.need.share_of(card) for card in cards):
                return kept
        return Reservation(task.id, per_worker, worker.index, tuple(task.gpus), need)

    def _review_reservation(self, task: Task) -> None:
        """Let a task's resident values have its reservation for as long as any of them is there."""
        worker = None if task.home is None else self._state.workers.get(task.home)
        is_there = any(value.form == RESIDENT and self.places(value) for value in task.values)
        if node := self._state.nodes.get(task.node):
            if not (worker and is_there):
                node.gpus.resident.pop(task.id, None)
            elif task.id not in node.gpus.resident and (reservation := self.reservation_of(task, worker)).cards:
                node.gpus.resident[task.id] = reservation

    # Tasks as readers and producers.

    def attach(self, task: Task) -> None:
        """Hold a task's inputs for it."""
        sources = dict.fromkeys(task.inputs)
        for handle in task.inputs:
            if (producer := self._state.tasks.get(task_of(handle))) and producer.group.per_worker:
                sources.update(dict.fromkeys(producer.sources))
            elif producer and producer.group.options.resident and task.group.runs and task.group.gang is None:
                self._state.lines.setdefault((handle, task.job.id), {})[task] = None
        task.sources = tuple(sources)
        for handle in sources:
            self.readers.setdefault(handle, {})[task] = None

    def on_made(self, task: Task, place: str = "") -> bool:
        """Keep track of a task's values from here on, and say whether any of them is in a store."""
        stored = False
        for output, value in enumerate(task.values):
            if value.key:
                task.has_keyed_values = True
                stored = stored or value.stored
                if value.form != EACH and value.key not in self.copies:
                    self.copies[value.key] = ValueCopies(task.id + output, [], value.form == RESIDENT)
                    if place:
                        self._add_copy(place, value.key)
        if task.group.options.resident:
            self._review_reservation(task)
        return stored

    def on_settled(self, task: Task, place: str = "") -> None:
        """Note a task's values, wake those who wait for them, and let go of its inputs."""
        values = task.values
        is_one_small_value = len(values) == 1 and not values[0].key  # The usual case, with nothing to keep track of.
        if not is_one_small_value and self.on_made(task, place):
            task.read = task.read or not all(value.key for value in task.values)  # Small ones have been delivered.
            self._keep_lineage(task)
        if self.readers:
            self._wake_readers(task)
        if self._state.lines:
            self._state.leave_lines(task)
        if task.sources and not task.group.keeps_inputs:
            self._detach(task)
        if task.holders is not task.group.holders or task.job.holder == KEPT:
            self._to_collect[task] = None

    def on_read(self, handle: int) -> None:
        """Note that a value has been seen, after which only a pure task may compute it again."""
        task = self._state.tasks.get(task_of(handle))
        if task and task.lineage and not task.group.options.pure:
            task.read = True
            self._state.save(task)
            self._drop_lineage(task)

    def on_unassigned(self, reader: Task) -> None:
        """Look again at the lost values that this reader might have had a copy of."""
        if not self._maybe_lost:
            return
        for handle in reader.sources:
            if (task := self._state.tasks.get(task_of(handle))) and task in self._maybe_lost:
                self._maybe_lost.discard(task)
                self._reconsider_readers(task)

    # Holding.

    def hold(self, handle: int, holder: int) -> None:
        """Add a holder to a handle that has not been freed."""
        task, output = self._state.tasks[task_of(handle)], handle % STEP
        if holder not in task.holders[output]:
            self._set_holders(task, output, (*task.holders[output], holder))
            self._state.save(task)

    def release(self, handle: int, holder: int) -> None:
        """Take a holder from a handle, if it has that one. Every task of a Python client comes through here."""
        state, output = self._state, handle % STEP
        task = state.tasks.get(handle - output)
        if task is None or task.freed or output >= len(task.holders) or holder not in task.holders[output]:
            return
        holders = task.holders[output]
        self._set_holders(task, output, () if len(holders) == 1 else tuple(set(holders) - {holder}))
        can_wait = holder == task.job.id and task.job.open and not task.has_keyed_values
        (state.released if can_wait else state.changes.tasks)[task.id] = task

    def _set_holders(self, task: Task, output: int, holders: tuple[int, ...]) -> None:
        every = task.holders
        task.holders = (holders,) if len(every) == 1 else (*every[:output], holders, *every[output + 1 :])
        self._to_collect[task] = None

    def wanted(self, task: Task) -> bool:
        """Say whether anyone has a use for a task's outcome."""
        readers = (reader for handle in task.handles() for reader in self.readers.get(handle, ()))
        return any(task.holders) or any(not reader.stop_error for reader in readers)

    # Copies.

    def on_stored(self, place: str, key: str) -> None:
        """Note a new copy of a value, or have it freed if no one wants it."""
        copies = self.copies.get(key)
        if copies is None:
            self._frees.setdefault(place, []).append(key)
        elif place not in copies.places:
            self._add_copy(place, key)
            task = self._state.tasks[task_of(copies.handle)]
            self._to_collect[task] = None
            if len(copies.places) == 1:
                self._review_reservation(task)
                self._wake_readers(task)

    def on_stated(self, place: str, keys: Iterable[str], why: str) -> None:
        """Take these keys to be all that a place holds."""
        tasks = self._state.tasks
        stated = set(keys)
        self.on_dropped(place, [key for key in self.keys_at[place] if key not in stated], why)
        for key in sorted(stated):
            producer = tasks.get(per_worker_task(key) or 0)
            group = self._state.groups.get(collective_spec(key) or 0)
            in_use = (producer and not producer.freed) or (group and group.ranks_out)
            if not in_use:
                self.on_stored(place, key)

    def on_dropped(self, place: str, keys: Iterable[str], why: str) -> None:
        for key in keys:
            if (copies := self.copies.get(key)) and place in copies.places:
                self._drop_copy(place, key)
                if not copies.places:
                    task = self._state.tasks[task_of(copies.handle)]
                    self._state.remember(task, VALUE_LOST, place, Error("lost", "HandleLost", why))
                    self._review_reservation(task)
                    self._reconsider_readers(task)

    def _add_copy(self, place: str, key: str) -> None:
        self.copies[key].places.append(place)
        self.keys_at[place][key] = None
        if self.copies[key].is_resident:
            self.residents_at[place] += 1

    def _drop_copy(self, place: str, key: str) -> None:
        self.copies[key].places.remove(place)
        del self.keys_at[place][key]
        if self.copies[key].is_resident:
            self.residents_at[place] -= 1

    # Freeing.

    def discard(self, task: Task) -> None:
        """Free the values of a task that is to run again."""
        for value in task.values:
            if value.key:
                self._free(value)
        task.values, task.has_keyed_values = (), False
        self._review_reservation(task)

    def sweep(self) -> None:
        """Free whatever has lost its last use."""
        while self._to_collect:
            tasks, self._to_collect = self._to_collect, {}
            for task in tasks:
                if task.state not in UNSETTLED and not task.freed:
                    self._collect(task)
        while self._frees:
            place, keys = self._frees.popitem()
            # A key that no one knew when it was stated may have been claimed since.
            unclaimed = [key for key in keys if key not in self.copies or place not in self.copies[key].places]
            self._state.outbox.append((place, Free(unclaimed)))

    def on_recorded(self) -> None:
        """Let tasks leave memory, which they may only once the journal is up to date, since it stands in for them."""
        state = self._state
        leaving, self._leaving = self._leaving, []
        for task in leaving:
            if (task.freed or self._can_leave_memory(task)) and state.tasks.get(task.id) is task:
                del state.tasks[task.id]
                task.job.loaded -= 1
                task.batch.loaded -= 1
                task.group.users -= 1
                if not task.batch.loaded and task.job.holder != KEPT:
                    state.emptied.append(task.batch.first)
                if not task.group.users:
                    self.retire(task.group)

    def retire(self, group: TaskGroup) -> None:
        """Forget a task group, here and on the nodes, if nothing uses it any more."""
        state, id = self._state, group.spec.id
        if not group.users and not group.defined and id in state.groups:
            del state.groups[id]
            state.outbox += [(name, Forget(id)) for name in sorted(group.nodes)]
            if group.job.opening.owner:
                state.changes.specs[id] = None

    def _can_leave_memory(self, task: Task) -> bool:
        """Say whether a task can leave memory and be read back from its row."""
        return task.self_contained() and not task.dependents and not self._has_readers(task)

    def _has_readers(self, task: Task) -> bool:
        return task.id in self.readers if len(task.holders) == 1 else not self.readers.keys().isdisjoint(task.handles())

    def _collect(self, task: Task) -> None:
        """Free those of a settled task's values that nothing refers to, and the task itself with the last."""
        state = self._state
        if task.has_keyed_values:
            for output, value in enumerate(task.values):
                if value.key and not task.holders[output] and task.id + output not in self.readers:
                    # What was put on the head's disk cannot be computed again, so it stays for the task's dependents.
                    self._free(value, spare=HEAD if task.dependents else "")
                    self._review_reservation(task)
        if task.dependents or any(task.holders) or (self.readers and self._has_readers(task)):
            if self._can_leave_memory(task):
                self._leaving.append(task)
            return
        task.freed = True
        task.values = ()
        if task.lineage:
            self._drop_lineage(task)
        if task.group.keeps_inputs:
            self._detach(task)
        (state.released if task.job.open and not task.has_keyed_values else state.changes.tasks)[task.id] = task
        self._leaving.append(task)

    def _free(self, value: Value, spare: str = "") -> None:
        places = list(self._state.nodes) if value.form == EACH else list(self.places(value))
        for place in places:
            if place != spare:
                self._frees.setdefault(place, []).append(value.key)
                if value.form != EACH:
                    self._drop_copy(place, value.key)
        if spare not in places:
            self.copies.pop(value.key, None)

    def _detach(self, task: Task) -> None:
        """Let go of a task's inputs."""
        for handle in task.sources:
            if task not in (readers := self.readers.get(handle, {})):
                continue
            del readers[task]
            if not readers:
                del self.readers[handle]
                if producer := self._state.tasks.get(task_of(handle)):
                    self._to_collect[producer] = None

    # Lost values.

    def _keep_lineage(self, task: Task) -> None:
        """Keep a task's producers for as long as it could be run again."""
        group, tasks = task.group, self._state.tasks
        producers = [tasks.get(task_of(handle)) for handle in task.sources]
        if group.runs and not group.records_start and (group.options.pure or not task.read) and all(producers):
            task.lineage = True
            for handle in task.sources:
                tasks[task_of(handle)].dependents += 1

    def _drop_lineage(self, task: Task) -> None:
        task.lineage = False
        for handle in task.sources:
            producer = self._state.tasks[task_of(handle)]
            producer.dependents -= 1
            self._to_collect[producer] = None

    def _recompute(self, task: Task) -> None:
        state = self._state
        assert task.state == DONE
        self.discard(task)
        self._reconsider_readers(task)
        task.requeue()
        state.remember(task, RECOMPUTED)
        self.attach(task)
        if task.lineage:
            self._drop_lineage(task)
        state.agenda.append(task)

    def _lost(self, task: Task, handle: int) -> Error:
        """Make the error for a value that is lost for good."""
        loss = next((event for event in reversed(task.history) if event.what == VALUE_LOST), None)
        how = loss.error.message if loss and loss.error else "its node is gone"
        if task.values[handle % STEP].form == RESIDENT:
            why = "it was resident there"
        elif task.read:
            why = "it had been read, and a second run could differ (`pure` allows one)"
        else:
            why = "its task cannot be run again"
        message = f"handle {handle_text(handle)} was lost because {how}; {why}"
        return Error("lost", "HandleLost", message, "node", task.id, loss.node if loss else task.node)

    def _wake_readers(self, task: Task) -> None:
        for handle in task.handles():
            for reader in self.readers.get(handle, ()):
                if reader.blockers and handle in reader.blockers:
                    reader.blockers.discard(handle)
                    if task.error or not reader.blockers:
                        self._state.agenda.append(reader)

    def _reconsider_readers(self, task: Task) -> None:
        for handle in task.handles():
            for reader in self.readers.get(handle, ()):
                if reader.state in UNPLACED:
                    reader.enqueue(None)
                    self._state.agenda.append(reader)
