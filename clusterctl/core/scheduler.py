"""The one door to the core: messages go in, and the rows to record and the messages to send come out.

A turn goes like this:

    scheduler.set_time(now)
    scheduler.handle(message, sender)   # for all that nodes and clients have sent
    scheduler.tick()                    # a few times a second
    ready = scheduler.ready()           # send its heartbeats, and record its changes
    scheduler.advance()                 # once they are recorded; then send its messages

What the head itself has to tell or ask of the core is a method. `scheduler.view` answers questions. With no socket,
clock, thread or file in here, a simulation can run the real decisions under any faults, from one seed.

A turn costs what has changed in it, not what is queued or has gone before. Going over all jobs in each turn would be
simpler, but would slow every call on a busy cluster. So whatever changes a job, a task or a node notes that
(`State.jobs_to_review`, `State.agenda`, `ReadyQueues.changed_nodes`), and `ready` looks only at those.
"""

from collections.abc import Callable
from typing import Any

from clusterctl.core.assignments import Assignments
from clusterctl.core.heartbeat import Heartbeat
from clusterctl.core.jobs import JobTable
from clusterctl.core.leases import LeaseClaims
from clusterctl.core.membership import Membership
from clusterctl.core.model import Task, new_tuple
from clusterctl.core.nesting import Nesting
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.paging import Pager
from clusterctl.core.placement import Placement
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.readiness import Readiness
from clusterctl.core.rows import Decisions, Storage
from clusterctl.core.state import State
from clusterctl.core.steering import JobSteering
from clusterctl.core.streams import Streams
from clusterctl.core.task_states import UNPLACED
from clusterctl.core.values import ValueTable
from clusterctl.core.view import View
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.client import ClientHello, Release, Submit
from clusterctl.protocol.codec import Message
from clusterctl.protocol.leases import Made
from clusterctl.protocol.node import (
    Ack,
    Done,
    Dropped,
    Forget,
    HeldAttempt,
    Hello,
    Returned,
    SlotReport,
    Stored,
    Stuck,
    Token,
)
from clusterctl.protocol.stored import JSON, Settings, Spec, Value

_NONE = Value(JSON, "NoneType", 4, b"null")


class Scheduler:
    """The scheduler is the core as a whole. It starts from what the last head left in the storage."""

    def __init__(self, storage: Storage, settings: Settings, epoch: int, order: int, now: float) -> None:
        self._state = state = State(settings, epoch, order, now)
        self._values = values = ValueTable(state)
        self._queues = queues = ReadyQueues(state)
        self._streams = streams = Streams(state)
        self._heartbeat = heartbeat = Heartbeat(state)
        self._assignments = assignments = Assignments(state, values, queues)
        self._outcomes = Outcomes(state, values, assignments, streams)
        self._members = Membership(state, values, assignments, self._outcomes, heartbeat)
        self._readiness = Readiness(state, queues, streams)
        self._placement = Placement(state, values, queues, assignments, streams)
        self._pager = Pager(state, storage, values, assignments, streams, self._outcomes)
        self._jobs = JobTable(state, storage, self._pager, values, self._outcomes)
        self._nesting = Nesting(state, queues, assignments, self._outcomes, self._jobs)
        self._leases = LeaseClaims(state, values, queues, assignments, self._outcomes, self._members, self._pager)
        self._steering = JobSteering(state, queues)
        self._handlers = self._make_handlers()
        self._stalled = False  # The last changes that were ready have not been recorded.
        self._ticked = False
        self.view = View(state, storage, values, queues, streams, heartbeat)

        self.configure = self._steering.on_settings
        self.announce = state.notice
        self.add_node = self._members.add
        self.label_node = self._members.label
        self.reserve_indexes = self._members.reserve_indexes
        self.add_job = self._pager.add_job
        self.borrow = self._jobs.borrow
        self.seal = self._jobs.seal
        self.abandon = self._jobs.abandon
        self.stop_job = self._jobs.stop
        self.cancel_task = self._jobs.cancel
        self.unload_job = self._jobs.unload
        self.note_saving = self._jobs.note_saving
        self.may_lease = self._leases.may_have
        self.grant = self._leases.grant
        self.hold = self._jobs.on_hold
        self.remove = self._jobs.on_remove
        self.demand = self._jobs.demand
        self.steer = self._steering.on_steer
        self.note_read = values.on_read
        self.on_stored = values.on_stored
        self.on_dropped = values.on_dropped

        state.notices.extend(storage.notices())
        for node in storage.nodes():
            self._members.add(node)
        self._pager.resume()
        self._jobs.release_removed(state.jobs.values())

    def set_time(self, now: float) -> None:
        self._state.now = now

    def handle(self, message: Message, sender: str | int) -> None:
        """Take in a message from the node of that name or the client of that job. Raises `Malformed` if it is wrong."""
        self._handlers[type(message)](message, sender)

    def tick(self) -> None:
        """Look at the deadlines."""
        self._ticked = True
        self._members.tick()
        self._streams.tick()
        self._state.catch_up()
        self._queues.close_empty()
        for node in self._queues.last_resorts():
            self._assignments.quarantine(node, "")
        for task, refusal in self._queues.hopeless():
            self._outcomes.stop(task, refusal)

    def ready(self) -> Decisions:
        """Place what can be placed, and say what to record and send.

        Until `advance` is called, each later result holds the same changes and messages again, and any new ones.
        """
        state = self._state
        if state.claims:
            self._leases.review()
        state.jobs_to_review.update(state.changes.jobs)
        if not self._stalled:
            self._pager.feed()
        if not state.awaited:
            changed, state.jobs_to_review = state.jobs_to_review, set()
            self._jobs.open_gates(changed)
            if state.nested:
                self._nesting.review(changed)
            agenda = state.agenda
            while agenda:
                task = agenda.popleft()
                if task.state in UNPLACED:
                    self._consider(task)
            self._placement.place()
            if self._ticked and state.nested:
                self._nesting.break_deadlock()
            self._ticked = False
            self._values.sweep()
        self._heartbeat.advance()
        ended = []
        for job in state.changes.jobs.values():
            state.jobs_to_review.add(job.id)
            if job.unsettled or job.open:
                state.active[job.id], job.finished = job, 0.0
            elif state.active.pop(job.id, None):
                job.finished = state.now
                ended.append((job.id, sorted(job.nodes)))
                job.nodes.clear()
                if (submitter := job.opening.submitter) and job.id in state.nested.get(submitter.task, ()):
                    self._nesting.ended.append(job)
        heartbeats, state.heartbeats, self._stalled = state.heartbeats, [], True
        return new_tuple(Decisions, (state.changes.rows(), state.outbox, heartbeats, ended))

    def advance(self) -> None:
        """Note that the changes which `ready` has just given are recorded."""
        self._state.changes.clear()
        self._state.outbox, self._stalled = [], False
        self._values.on_recorded()

    def new_run(self) -> int:
        """Give out an id for an attempt that belongs to no task. It is above every id that was given before."""
        return next(self._state.runs)

    # Nodes, by name.

    def on_heard(self, node: str) -> None:
        self._members.on_heard(self._state.nodes[node])

    def on_launching(self, node: str, stage: str, pending: bool) -> None:
        self._members.on_launching(self._state.nodes[node], stage, pending)

    def on_launch_failed(self, node: str, cause: str) -> None:
        self._members.on_launch_failed(self._state.nodes[node], cause)

    def on_exited(self, node: str, cause: str) -> None:
        self._members.on_gone(self._state.nodes[node], cause)

    def on_released(self, node: str) -> None:
        self._members.on_released(self._state.nodes[node])

    def drain(self, node: str, reason: str, returns: bool = False) -> None:
        """Give a node no more work, or with no reason, work again. If it `returns`, the tasks pinned to it wait."""
        self._assignments.drain(self._state.nodes[node], reason, returns)

    def pause_node(self, node: str, paused: bool) -> None:
        self._assignments.pause(self._state.nodes[node], paused)

    def lift_quarantine(self, node: str) -> None:
        self._assignments.quarantine(self._state.nodes[node], "")

    def remove_node(self, node: str) -> None:
        self._members.remove(self._state.nodes[node])

    def _on_submit(self, submit: Submit, sender: int) -> None:
        self._jobs.on_submit(submit, sender)
        if self._state.claims:  # A task that is running already must not be taken for one that could be cancelled.
            self._leases.review()

    def _consider(self, task: Task) -> None:
        """Queue a waiting task, settle it, or leave it to wait for other jobs, a pause or its inputs."""
        if task.queued is not None:
            task.enqueue(None)
        try:
            if not (task.group.is_checked or task.stop_error):  # A kept job was checked when it was opened.
                self._queues.check(task.group.spec)
                task.group.is_checked = True
            if task.stop_error:
                self._outcomes.settle(task, (), task.stop_error)
            elif task.job.awaits or task.job.steering.paused:
                task.job.held_tasks.append(task)
            elif task.sources and not self._values.demand_inputs(task):
                if task.group.gang:
                    task.group.gang[0].enqueue(None)
            elif task.group.plain and not (task.has_placed_inputs or task.history):
                # Nothing narrows what its spec asks for, so it is spared `Readiness.queue`.
                self._queues.push(task, task.group.needs)
            elif task.group.runs:
                self._readiness.queue(task)
            else:
                self._outcomes.settle(task, [_NONE], None)
        except RequestError as refusal:
            self._outcomes.settle(task, (), refusal.error)

    def _make_handlers(self) -> dict[type, Callable[[Any, Any], object]]:
        nodes, members, heartbeat = self._state.nodes, self._members, self._heartbeat
        values, jobs = self._values, self._jobs
        return {
            # From nodes.
            Hello: lambda hello, _: members.on_hello(hello),
            Done: self._outcomes.on_done,
            HeldAttempt: lambda held, sender: members.reconcile(nodes[sender], held),
            Returned: self._outcomes.on_returned,
            Stored: lambda stored, sender: values.on_stored(sender, stored.key),
            Dropped: lambda dropped, _: values.on_dropped(dropped.place, dropped.keys, dropped.why),
            SlotReport: lambda report, sender: members.on_slots(nodes[sender], report),
            Token: lambda token, sender: heartbeat.on_token(nodes[sender], token),
            Ack: lambda ack, sender: heartbeat.on_ack(nodes[sender], ack),
            Stuck: lambda stuck, sender: heartbeat.on_stuck(nodes[sender], stuck),
            # From clients.
            ClientHello: lambda hello, _: jobs.report(hello.job, hello.awaited),
            Spec: jobs.on_spec,
            Submit: self._on_submit,
            Made: self._leases.on_made,
            Forget: lambda forget, _: jobs.forget(forget.spec),
            Release: jobs.on_release,
        }
