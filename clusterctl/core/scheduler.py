"""This is the one door to the core: events go in, and the rows to record and the messages to send come out.

A turn goes like this:

    scheduler.set_time(now)
    scheduler.handle(event, sender)     # for all that has happened
    scheduler.tick()                    # a few times a second
    ready = scheduler.ready()           # send its heartbeats, and record its changes
    scheduler.advance()                 # once they are recorded; then send its messages

An event is a message from a node or a client, the settings, a new job's row, or one of the classes here.
`scheduler.view` answers questions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from clusterctl.core.assignments import Assignments
from clusterctl.core.heartbeat import Heartbeat
from clusterctl.core.jobs import JobTable
from clusterctl.core.membership import Membership
from clusterctl.core.model import UNPLACED, Task, new_tuple
from clusterctl.core.nesting import Nesting
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.paging import Pager
from clusterctl.core.placement import Placement
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.readiness import Readiness
from clusterctl.core.rows import Decisions, JobRow, NodeRow, Storage
from clusterctl.core.state import State
from clusterctl.core.steering import JobSteering
from clusterctl.core.streams import Streams
from clusterctl.core.values import ValueTable
from clusterctl.core.view import View
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.client import ClientHello, Hold, Locate, PauseNode, Release, Remove, Steer, Submit
from clusterctl.protocol.codec import Message
from clusterctl.protocol.node import Ack, Done, Dropped, Forget, Hello, Returned, SlotReport, Stored, Stuck, Token
from clusterctl.protocol.stored import HEAD, JSON, Error, Settings, Spec, Value

_NONE = Value(JSON, "NoneType", 4, b"null")


class AddNode(NamedTuple):
    """A node becomes a member."""

    row: NodeRow
    workers: int | None


class ReserveIndexes(NamedTuple):
    """No new worker is to get an index below this one."""

    end: int


class Heard(NamedTuple):
    """A frame has come from the sender, which is a node."""


class Launching(NamedTuple):
    """A node's launcher has come this far."""

    node: str
    stage: str
    pending: bool  # The node waits in Slurm's queue.


class LaunchFailed(NamedTuple):
    """A node could not be started or reached."""

    node: str
    cause: str


class NodeExited(NamedTuple):
    """A node's process is known to be gone."""

    node: str
    cause: str


class NodeReleased(NamedTuple):
    """An idle node has been stopped, until there is work for it."""

    node: str


class DrainNode(NamedTuple):
    """A node is to get no more work, or with no reason, to get work again."""

    node: str
    reason: str
    returns: bool = False  # It will be restarted, so the tasks that are pinned to it wait.


class LiftQuarantine(NamedTuple):
    """A node is to be trusted again."""

    node: str


class RemoveNode(NamedTuple):
    """A node stops being a member, and whatever it still has is lost."""

    node: str


class Seal(NamedTuple):
    """A job has all its calls."""

    job: int
    borrows: Sequence[int] = ()


class Abandon(NamedTuple):
    """A job's client has gone."""

    job: int


class StopJob(NamedTuple):
    """All of a job's unsettled tasks are to end with this error."""

    job: int
    error: Error


class UnloadJob(NamedTuple):
    """A job that `View.finished_jobs` gave has been put to rest in the record, or purged from it."""

    job: int
    purged: bool


class Saving(NamedTuple):
    """A job's results are to be written to files when it ends, or have been. Later jobs wait for that."""

    job: int
    pending: bool


class Announce(NamedTuple):
    """Something has happened that users are to be shown among the events."""

    subject: str
    text: str


class CancelTask(NamedTuple):
    """A task is to be cancelled, but without `running` only if it is certain not to have started."""

    task: int
    running: bool


class ValueRead(NamedTuple):
    """A client has been given a value."""

    handle: int


class RecordDeferred(NamedTuple):
    """Someone is about to read the record, so it must have the tasks of a private cluster too."""


class Scheduler:
    """The scheduler is the core as a whole. It starts from what the last head left in the storage."""

    def __init__(self, storage: Storage, settings: Settings, epoch: int, order: int, now: float, private: bool) -> None:
        """No head follows that of a `private` cluster, so its clients' tasks are recorded only once someone asks."""
        self._state = state = State(settings, epoch, order, now)
        state.changes.defers = private and not storage.jobs_ever()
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
        self._steering = JobSteering(state, queues)
        self._handlers = self._make_handlers()
        self._stalled = False  # The last changes that were ready have not been recorded.
        self._ticked = False
        self.view = View(state, storage, values, queues, streams, heartbeat)

        state.notices.extend(storage.notices())
        for node in storage.nodes():
            self._members.add(node)
        self._pager.resume()
        self._jobs.release_removed(state.jobs.values())

    def set_time(self, now: float) -> None:
        self._state.now = now

    def handle(self, event: Message, sender: str | int = HEAD) -> None:
        """Take in an event from the node of that name, the client of that job, or the head itself.

        This raises `Malformed` if the sender has broken the protocol, and `RequestError` if a request is refused.
        """
        self._handlers[type(event)](event, sender)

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
        if not self._stalled:
            self._pager.feed()
        if not state.awaited:
            if state.gated:
                self._jobs.open_gates()
            if state.nested:
                self._nesting.review()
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
            if job.unsettled or job.open:
                state.active[job.id], job.finished = job, 0.0
            elif state.active.pop(job.id, None):
                job.finished = state.now
                ended.append((job.id, sorted(job.nodes)))
                job.nodes.clear()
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

    def _consider(self, task: Task) -> None:
        """Queue a waiting task, settle it, or leave it to wait for other jobs, a pause or its inputs."""
        if task.queued is not None:
            task.enqueue(None)
        try:
            if task.stop_error:
                self._outcomes.settle(task, (), task.stop_error)
            elif task.job.awaits or task.job.steering.paused:
                task.job.gated.append(task)
            elif task.sources and not self._values.demand_inputs(task):
                if task.group.gang:
                    task.group.gang[0].enqueue(None)
            elif task.group.plain and not (task.tied or task.history):  # Nothing narrows what its spec asks for.
                self._queues.push(task, task.group.needs)
            elif task.group.runs:
                self._readiness.queue(task)
            else:
                self._outcomes.settle(task, [_NONE], None)
        except RequestError as refusal:
            self._outcomes.settle(task, (), refusal.error)

    def _make_handlers(self) -> dict[type, Callable[[Any, Any], object]]:
        state, nodes, members, heartbeat = self._state, self._state.nodes, self._members, self._heartbeat
        values, jobs = self._values, self._jobs
        return {
            # These come from nodes. The head's own store also reports what it gains and loses.
            Hello: lambda hello, _: members.on_hello(hello),
            Heard: lambda _, sender: members.on_heard(nodes[sender]),
            Done: self._outcomes.on_done,
            Returned: self._outcomes.on_returned,
            Stored: lambda stored, sender: values.on_stored(sender, stored.key),
            Dropped: lambda dropped, _: values.on_dropped(dropped.place, dropped.keys, dropped.why),
            SlotReport: lambda report, sender: members.on_slots(nodes[sender], report),
            Token: lambda token, sender: heartbeat.on_token(nodes[sender], token),
            Ack: lambda ack, sender: heartbeat.on_ack(nodes[sender], ack),
            Stuck: lambda stuck, sender: heartbeat.on_stuck(nodes[sender], stuck),
            # These come from clients.
            ClientHello: lambda hello, _: jobs.report(hello.job, hello.awaited),
            Spec: jobs.on_spec,
            Submit: jobs.on_submit,
            Forget: lambda forget, _: jobs.forget(forget.spec),
            Release: jobs.on_release,
            Hold: jobs.on_hold,
            Remove: jobs.on_remove,
            Steer: self._steering.on_steer,
            PauseNode: lambda pause, _: self._assignments.pause(nodes[pause.node], pause.paused),
            Locate: lambda locate, _: jobs.demand(locate.handle),
            # These come from the head.
            Settings: self._steering.on_settings,
            AddNode: lambda event, _: members.add(*event),
            ReserveIndexes: lambda event, _: members.reserve_indexes(event.end),
            Launching: lambda event, _: members.on_launching(nodes[event.node], event.stage, event.pending),
            LaunchFailed: lambda event, _: members.on_launch_failed(nodes[event.node], event.cause),
            NodeExited: lambda event, _: members.on_gone(nodes[event.node], event.cause),
            NodeReleased: lambda event, _: members.on_released(nodes[event.node]),
            DrainNode: lambda event, _: self._assignments.drain(nodes[event.node], event.reason, event.returns),
            LiftQuarantine: lambda event, _: self._assignments.quarantine(nodes[event.node], ""),
            RemoveNode: lambda event, _: members.remove(nodes[event.node]),
            JobRow: lambda row, _: self._pager.add_job(row),  # A new job has been recorded.
            Seal: lambda event, _: jobs.seal(*event),
            Abandon: lambda event, _: jobs.abandon(*event),
            StopJob: lambda event, _: jobs.stop(*event),
            UnloadJob: lambda event, _: jobs.unload(*event),
            Saving: lambda event, _: (state.saving.add if event.pending else state.saving.discard)(event.job),
            Announce: lambda event, _: state.notice(*event),
            CancelTask: lambda event, _: jobs.cancel(*event),
            ValueRead: lambda event, _: values.on_read(*event),
            RecordDeferred: lambda *_: self._pager.stop_deferring(),
        }
