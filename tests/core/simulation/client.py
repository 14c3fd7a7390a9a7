"""These stand for the programs that use a cluster. Each speaks the real messages over a real link."""

from collections import deque

from clusterctl.base.limits import BATCH_CALLS
from clusterctl.data.blobs import put_prefix
from clusterctl.protocol.client import (
    ANSWERS,
    ClientHello,
    FindParent,
    JobClosed,
    Locate,
    OpenJob,
    Release,
    SealJob,
    Settled,
    Submit,
)
from clusterctl.protocol.codec import Vocabulary, pack
from clusterctl.protocol.ids import STEP, task_id, task_of
from clusterctl.protocol.leases import Claimed, Lease, Made, MadeCall, Recall, Relinquished
from clusterctl.protocol.node import Forget
from clusterctl.protocol.stored import CALL, COMMAND, EACH, PACK, PICKLE, PUT, Call, Error, Options, Owner, Spec, Value
from tests.core.simulation.network import Process, SimulatedLink
from tests.core.simulation.scripts import Script

_ANSWERS = Vocabulary(*ANSWERS)


def split(settings):
    """Make a `Script` and `Options` of keyword arguments that mix the fields of both."""
    script = {name: value for name, value in settings.items() if name in Script._fields}
    return Script(**script), Options(**{name: value for name, value in settings.items() if name not in script})


class Operator(Process):
    """An operator asks the head questions. The other kinds of client also open a job."""

    def __init__(self, cluster, node=None):
        self._pid = len(cluster.clients)
        super().__init__(cluster.network, f"client{self._pid}")
        if node:
            self.host, self.key = node, node if cluster.kind == "ssh" else None
        cluster.clients.append(self)
        self._cluster = cluster
        self.job = 0
        self.awaited = {}
        self.outcomes = {}
        self.is_closed_out = self.closing = False
        self.refusal = None
        self.link = SimulatedLink(self, lambda: ClientHello(self.job, list(self.awaited)), _ANSWERS)
        self.link.expect({Settled: self._on_settled, JobClosed: self._on_job_closed})
        self.every_tick(self.link.tick)

    @property
    def quiet(self):
        return not self.awaited and self.link.quiet

    def fetch(self, handle, then=lambda answer: None):
        """Call back with a handle's value, or with the error that stands for it."""

        def on_answer(answer):
            if isinstance(answer, Error):
                self._cluster.witness.on_refused(answer)
                then(answer)
            else:
                self._cluster.witness.on_seen(answer.value)
                then(answer.value)

        self.link.ask(Locate(handle), on_answer)

    def _open(self, kept, then, parent=()):
        """Open a job, or exit if the head refuses."""

        def on_answer(answer):
            if isinstance(answer, Error):
                self.refusal = answer
                self.kill()
            else:
                self.job = answer.id
                then()

        self.link.ask(OpenJob(self.name, "a job", Owner(self._pid, 1.0), kept, parent=parent), on_answer)

    def _on_settled(self, settled):
        self._cluster.witness.on_reported(settled)
        self.awaited.pop(settled.task, None)
        self.outcomes.setdefault(settled.task, settled)

    def _on_job_closed(self, _):
        self.is_closed_out = not self.closing


class Command(Operator):
    """This is `clusterctl submit`: it opens a kept job, sends it in batches `gap` seconds apart, seals it and exits."""

    def __init__(self, cluster, scripts, options, then, inputs=(), ranks=(), batch=BATCH_CALLS, gap=0.0):
        super().__init__(cluster)
        self._spec = Spec(0, COMMAND, "command", options=options, ranks=ranks)
        self._scripts, self._inputs, self._batch, self._gap, self._then = scripts, inputs, batch, gap, then
        self._open(True, self._begin)

    @property
    def quiet(self):
        return False

    def _begin(self):
        self._cluster.witness.on_held_back(self.job)
        self._spec = self._spec._replace(id=task_id(self.job, 1))
        self.link.keep(self._spec)
        self._send(0)

    def _send(self, start):
        if scripts := self._scripts[start : start + self._batch]:
            calls = [Call(self._spec.id, pack(script), self._inputs) for script in scripts]
            self.link.keep(Submit(task_id(self.job, start + 1), calls))
            self.after(self._gap, self._send, start + self._batch)
        else:
            self.closing = True
            self._cluster.witness.on_sealing(self.job)
            self.link.ask(SealJob(self.job), self._on_sealed)

    def _on_sealed(self, answer):
        self.kill()
        if isinstance(answer, Error):
            self._cluster.witness.on_held_back(self.job)
        else:
            self._then(self.job)


class Client(Operator):
    """This is a Python program, whose calls start at once and whose handles hold their values."""

    def __init__(self, cluster, then, node=None):
        super().__init__(cluster, node)
        self.held = {}  # Each handle is from a task of this kind.
        self.submitted = 0
        self._specs = {}
        self._defined = 0
        self._start(lambda: then(self))

    def _start(self, then):
        self._open(False, then)

    def submit(self, *inputs, name="f", **settings):
        return self.map(1, *inputs, name=name, **settings)[0]

    def map(self, count, *inputs, name="f", **settings):
        script, options = split(settings)
        return self._send(Spec(0, CALL, name, options=options), [(pack(script), inputs)] * count)

    def gang(self, ranks, *inputs, scripts=None, **settings):
        script, options = split(settings)
        spec = Spec(0, CALL, "gang", options=options, inputs=inputs, ranks=tuple(ranks))
        return self._send(spec, [(pack(each), ()) for each in scripts or [script] * len(ranks)])

    def put(self, size=0):
        id = task_id(self.job, self.submitted + 1)
        value = Value(PICKLE, "int", size or 8, key=f"{put_prefix(self.job)}{id}" if size else "", preview=f"{id} 0")
        if size:
            self._cluster.disk.add(value.key)  # This stands for the upload.
        return self._send(Spec(0, PUT, "put"), [(pack(value), ())])[0]

    def per_worker(self, workers, *inputs):
        return self._send(Spec(0, EACH, "per_worker", ranks=tuple(workers)), [(b"", inputs)])[0]

    def pack(self, members):
        """Pack handles, which are given by worker."""
        return self._send(Spec(0, PACK, "pack", ranks=tuple(members)), [(b"", tuple(members.values()))])[0]

    def release(self, *handles):
        for handle in handles:
            del self.held[handle]
            if not any(task_of(handle) + output in self.held for output in range(4)):
                self.awaited.pop(task_of(handle), None)
        self.link.keep(Release(handles))

    def forget_specs(self):
        while self._specs:
            self.link.keep(Forget(self._specs.popitem()[1]))

    def close(self):
        self.closing = True
        self.held.clear()
        self.awaited.clear()
        self.link.ask(SealJob(self.job), lambda _: self.kill())

    def _send(self, spec, calls):
        if (id := self._specs.get(spec)) is None:
            self._defined += 1
            id = self._specs[spec] = task_id(self.job, self._defined)
            self.link.keep(spec._replace(id=id))
        first = task_id(self.job, self.submitted + 1)
        tasks = range(first, first + len(calls) * STEP, STEP)
        self.submitted += len(calls)
        self.link.keep(Submit(first, [Call(id, payload, inputs) for payload, inputs in calls]))
        if spec.kind == CALL and spec.ranks:  # A gang's spec is its own.
            self.link.keep(Forget(self._specs.pop(spec)))
        for task in tasks:
            self.awaited[task] = None
            self.held.update(dict.fromkeys(range(task, task + (spec.options.outputs or 1)), spec.kind))
        return list(tasks)


class Lessee(Client):
    """This client makes its calls under leases, until anything is out of the ordinary. The rest go to the head."""

    def __init__(self, cluster, then, scripts):
        super().__init__(cluster, self._lease)
        self.address, self.made, self.tasks = b"", {}, []
        self._scripts, self._then = scripts, then
        self._queue, self._running, self._is_leasing = deque(), {}, False
        self.link.expect({Claimed: self._on_claimed, Recall: lambda _: self.end()})
        self.every_tick(self._look_for_lost_runners)

    def _lease(self, _):
        self._spec = task_id(self.job, 1)
        self.tasks = [task_id(self.job, number + 1) for number in range(len(self._scripts))]
        self._payloads = dict(zip(self.tasks, map(pack, self._scripts), strict=True))
        self.awaited, self.held = dict.fromkeys(self.tasks), dict.fromkeys(self.tasks, CALL)
        self._queue, self._is_leasing, self.address = deque(self.tasks), True, self.name.encode()
        self._cluster.lessees[self.address] = self
        self.link.keep(Spec(self._spec, CALL, "leased"))
        self.link.ask(Lease(self._spec, self.address), lambda granted: self.after(granted.runners and 5, self.end))
        self._then(self)

    def take_call(self, runner):
        if self._queue and self.running:
            self._running[task := self._queue.popleft()] = runner, self._cluster.now
            return task, self._payloads[task]
        return None

    def on_made(self, done, node):
        if self._running.pop(done.task, None):
            self.made[done.task] = MadeCall(Call(self._spec, self._payloads[done.task]), done.values[0], node, 0.0)
            del self.awaited[done.task]
        self._tell()

    def end(self):
        self.address = b""
        self._queue.clear()
        self._tell()

    def _on_claimed(self, claimed):
        self._running.pop(claimed.task, None)
        self.end()

    def _look_for_lost_runners(self):
        for task, (runner, began) in list(self._running.items()):
            is_in_it = runner.alive and runner._node.alive and runner._token == task
            if not is_in_it and self._cluster.now > began + 2:
                self._on_claimed(Claimed(task))

    def _tell(self):
        if self._is_leasing and not (self._queue or self._running):
            self._is_leasing, self.address, self.submitted = False, b"", len(self.tasks)
            for task in self.tasks:
                if task in self.made:
                    self.link.keep(Made(task, 1, 0.0, [self.made[task]]))
                else:
                    self.link.keep(Submit(task, [Call(self._spec, self._payloads[task])]))
            self.link.keep(Relinquished())


class TaskClient(Client):
    """This client is in a task, in the runner that has that process id. On a host it has only its node's key."""

    def __init__(self, cluster, then, node, runner):
        self._question = FindParent(node, runner)
        super().__init__(cluster, then, node)

    def _start(self, then):
        self.link.ask(self._question, lambda parent: self._open(False, then, (parent.task, parent.run)))
