"""A session is one Python client's use of a cluster, from opening its job to shutting down."""

import atexit
import contextlib
import functools
import os
import threading
import time
import weakref
from typing import Any, NamedTuple

from clusterctl.admin import lifecycle
from clusterctl.base import attempts, system
from clusterctl.base.names import checked_job_name
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import Client
from clusterctl.client.fields import HandleInfo
from clusterctl.client.task_address import TaskAddress
from clusterctl.data import values
from clusterctl.errors import ClusterUnavailable, HandleNotFound, InvalidRequest, OutputMismatch
from clusterctl.executor.calls import CallMaker
from clusterctl.executor.handles import Handle, changed, in_order
from clusterctl.executor.job import ClientJob, Round
from clusterctl.executor.mapping import Chunks
from clusterctl.executor.nesting import tracker_in_task
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import Bytes, GetClusterId, GetStatus, Status
from clusterctl.protocol.ids import job_of, task_of
from clusterctl.protocol.stored import Options
from clusterctl.protocol.trees import CatchUp
from clusterctl.shipping.tracker import EnvironmentTracker, notify

_sessions: weakref.WeakValueDictionary[int, "Session"] = weakref.WeakValueDictionary()  # The oldest is first.


class Session:
    """One client's parts. They end with the last `Cluster` or handle that refers to them, as in a standard executor."""

    def __init__(
        self, address: HeadAddress, *, private: bool, eager: bool = False, initializer: bytes = b"", echo: bool = False
    ) -> None:
        if not system.LINUX:  # Each large result that is mapped keeps a descriptor, and macOS allows only 256.
            system.raise_descriptor_limit()
        self.job = ClientJob(address, self, eager=eager, echo=echo or private)  # A private cluster's log ends with it.
        if isinstance(address, TaskAddress) and self.job.parent:
            tracker = tracker_in_task(self.job.client, address, self.job.parent)
            attempts.on_end.add(_end_attempt)
        else:
            tracker = EnvironmentTracker(self.job.client, self.job.id, private, initializer)
        self.call_maker = CallMaker(self.job, tracker)
        self.round = Round(1)
        self.chunks = Chunks(self.call_maker, self.job)
        self._folder = os.getcwd()
        self._clashes: set[str] = set()
        self._has_others = False  # It has handles of other jobs, whose outputs may wait at a head elsewhere.
        self._collecting = threading.Lock()
        if address.is_remote:
            self.job.client.attend(self.job.client.job(self.job.id), self._folder)
        self.closing = False
        self.expired = False  # It was opened in a task, and has ended with that attempt.
        self.private = private
        self.finishes_at_exit = eager  # So do the standard executors.
        self._ending = threading.RLock()
        self._close = functools.partial(_close, self.job, private)
        self._unended = weakref.finalize(self, self.job.callbacks.later, self._close)
        self._unended.atexit = False
        _sessions[id(self)] = self

    def workers(self) -> list[int]:
        """Give the workers that are present, grouped by node."""
        began = time.monotonic()
        while True:
            status = self.job.connection.ask(GetStatus(), Status)
            nodes = [node for node in status.nodes if node.state in ("healthy", "suspect", "idle")]
            if workers := [worker.number for node in nodes for worker in node.workers]:
                return workers
            if time.monotonic() - began > status.settings.start_timeout:
                raise ClusterUnavailable(f"the cluster has had no live node for {status.settings.start_timeout:g} s")
            time.sleep(0.1)

    def size(self) -> int:
        """Count the workers, whether or not they are present."""
        return sum(len(node.workers) for node in self.job.connection.ask(GetStatus(), Status).nodes) or 1

    def handle(self, id: str) -> Handle[Any]:
        """Pick up a handle by its id."""
        try:
            subject = self.job.client.find(id)
        except InvalidRequest as error:
            raise HandleNotFound(f"handle {id}: {error}") from None
        if subject.task:  # The head says whether it is freed, since a task that has yet to read it keeps it alive.
            handle = self.job.adopt(subject.task.id + (subject.output or 0))
        else:
            handle = self.job.adopt(self.job.client.handle_of(subject))
        if self.job.client.address.is_remote and job_of(handle._key) != self.job.id:
            self.job.client.deliveries.builds_on.add(job_of(handle._key))
            self._has_others = True
        return handle

    def keep_as(self, handle: Handle[Any], name: str) -> None:
        from clusterctl.batch.named_values import give_name

        checked_job_name(name, "keep")
        if self.job.client.daemon(name).known:
            raise InvalidRequest(f"keep {name!r}: a node has that name\nChoose another.")
        if handle._key != task_of(handle._key):  # A name stands for a task, and so for its first output.
            handle = self.snapshot(handle)
        with Client(self.job.client.address) as client:
            give_name(client, handle.keep()._key, name)

    def snapshot(self, handle: Handle[Any]) -> Handle[Any]:
        """Make a handle to a resident value as it is now."""
        return self.call_maker.call(values.same, (handle,), {}, Options())[0]

    def reduce(self, info: HandleInfo) -> tuple[Any, ...]:
        """Say how one of this session's handles is pickled."""
        name = self.job.connection.address.name
        return rejoin, (Reference(name, self.job.cluster, info.id, info.dtype, info.shape, info.nodes),)

    def tidy(self, everything: bool = False) -> None:
        self.call_maker.expire(everything)

    def collect(self) -> None:
        """See that the files which calls have written are here, and name any that clash."""
        connection, client = self.job.connection, self.job.client
        if not (connection.has_news or self._has_others or self._collecting.locked()) or connection.lost:
            return
        with self._collecting:
            has_news, connection.has_news = connection.has_news or self._has_others, False
            try:
                if has_news and client.address.in_task:
                    connection.ask(CatchUp(), Ok)
                elif has_news and client.address.is_remote:
                    self._name_clashes()
            except BaseException:
                connection.has_news = True
                raise

    def _name_clashes(self) -> None:
        client = self.job.client
        for path in client.collect(client.job(self.job.id), folder=self._folder):
            if path not in self._clashes:
                self._clashes.add(path)
                notify(f"an output is in {path}, since its place was taken")

    def own_calls(self) -> list[Handle[Any]]:
        return [handle for handle in self.job.unfinished() if job_of(handle._key) == self.job.id]

    def finish(self) -> None:
        """Wait for the calls, and fetch the values that are still referenced. What was kept may go on without us."""
        job = self.job
        if id(self) not in _sessions:
            return
        patient = False
        try:
            self.chunks.finish()
            awaited = [handle for handle in self.own_calls() if self.private or not handle._kept]
            while awaited:
                with changed:
                    changed.wait_for(awaited.pop().done)
            with changed:
                changed.wait_for(lambda: not job.downloads)
                self.call_maker.expire(everything=True)
                remote = list(job.remote)
            for handle in in_order(each for each in remote if self.private or not each._kept):
                handle._secure()
            self.collect()
            if not (self.private or job.connection.lost or job.client.address.in_task):
                self._name_clashes()
            patient = True
        finally:
            self.end(patient)
        if self._clashes:
            names = ", ".join(sorted(self._clashes))
            raise OutputMismatch(f"what the calls wrote has clashed with other changes, and is in: {names}")

    def end(self, patient: bool = True) -> None:
        """Cancel whatever is left. Unless `patient`, as after Ctrl-C, runners get only a moment to exit."""
        self.closing = True
        if id(self) not in _sessions:
            return
        with self._ending:
            if self._unended.detach():
                self._close(patient)
        self.job.callbacks.join()  # Not under the lock, since a callback may be shutting down too.
        _sessions.pop(id(self), None)

    def disown(self) -> None:
        """Leave the cluster to the parent, in a forked child."""
        self._unended.detach()
        self.job.disown()


class TaskSessions:
    """A session for each attempt that uses it, so that a task may keep its `Cluster` for later tasks."""

    def __init__(self, address: TaskAddress, echo: bool) -> None:
        self._open = functools.partial(Session, address, private=False, echo=echo)
        self._lock = threading.Lock()
        self._latest: Session | None = None

    def __call__(self) -> Session:
        with self._lock:
            if self._latest is None or self._latest.expired:
                self._latest = self._open()
            return self._latest


def _end_attempt() -> None:
    for session in open_sessions():
        if session.job.parent:
            session.expired = True
            session.end(patient=False)


class Reference(NamedTuple):
    """A handle as it is pickled."""

    cluster: str
    cluster_id: str
    id: str
    dtype: str | None
    shape: tuple[int, ...] | None
    nodes: list[str]


def rejoin(reference: Reference) -> Handle[Any]:
    """Unpickle a handle, connecting to its cluster if this process has yet to."""
    for session in open_sessions():
        if session.job.cluster == reference.cluster_id:
            return session.handle(reference.id)
    if (own := TaskAddress.find()) and own.node.cluster == reference.cluster_id:
        return Session(own, private=False).handle(reference.id)
    address, identity = HeadAddress.named(reference.cluster), None
    with contextlib.suppress(ClusterUnavailable), Client(address) as client:
        identity = client.query(GetClusterId(), Bytes).data.decode()
    if identity != reference.cluster_id and not (identity is None and address.has_head()):
        raise HandleNotFound(f"handle {reference.id} belongs to a cluster named {reference.cluster} that is gone")
    return Session(address, private=False).handle(reference.id)


def open_sessions() -> list[Session]:
    return [session for session in list(_sessions.values()) if not session.closing]


def _close(job: ClientJob, private: bool, patient: bool = True) -> None:
    try:
        job.close(patient)
    finally:
        if private and (folder := job.connection.address.folder):
            lifecycle.take_down(folder, discard=True)
            folder.remove()


@atexit.register
def _at_exit() -> None:
    for session in list(_sessions.values()):
        with contextlib.suppress(ClusterUnavailable, OutputMismatch):
            if session.finishes_at_exit:
                session.finish()
            else:
                session.end()


def _after_fork() -> None:
    while _sessions:
        _, session = _sessions.popitem()
        session.disown()


os.register_at_fork(after_in_child=_after_fork)
