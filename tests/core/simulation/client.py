"""Models of a Python client, and of someone at the command line."""

from clusterctl.base.limits import BATCH_CALLS
from clusterctl.protocol.client import ClientHello, CloseJob, Locate, NewJob, Release, Submit
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import STEP, task_id, task_of
from clusterctl.protocol.model import CALL, COMMAND, EACH, PACK, PICKLE, PUT, Call, Error, Options, Spec, Value
from clusterctl.protocol.node import Forget
from tests.core.simulation.network import Process, Uplink
from tests.core.simulation.scripts import Script


def split(settings):
    """Keyword arguments are the fields of `Script` and of `Options`, mixed."""
    script = {name: value for name, value in settings.items() if name in Script._fields}
    return Script(**script), Options(**{name: value for name, value in settings.items() if name not in script})


class Operator(Process):
    def __init__(self, cluster, name, job=0):
        super().__init__(cluster.network, name)
        self._cluster = cluster
        self.job = job
        self.awaited = {}
        self.outcomes = {}
        self.link = Uplink(self, lambda: ClientHello(job, list(self.awaited)), self._on_settled)
        self.every_tick(self.link.tick)

    def submit_job(self, scripts, options, then, inputs=(), ranks=(), batch=BATCH_CALLS, name="command"):
        token = f"token-{len(self._cluster.spool)}"
        calls = [Call(STEP, pack(script), inputs) for script in scripts]
        self._cluster.spool[token] = [calls[start : start + batch] for start in range(0, len(calls), batch)]
        spec = Spec(STEP, COMMAND, name, options=options, ranks=ranks)
        self.link.ask(NewJob(token, "", name, len(calls), [spec]), then)

    def fetch(self, handle, then=lambda answer: None):
        def on_answer(answer):
            if isinstance(answer, Error):
                self._cluster.witness.on_refused(answer)
            else:
                self._cluster.witness.on_seen(answer)
            then(answer)

        self.link.ask(Locate(handle), on_answer)

    def _on_settled(self, settled):
        self._cluster.witness.on_reported(settled)
        self.awaited.pop(settled.task, None)
        self.outcomes.setdefault(settled.task, settled)


class Client(Operator):
    def __init__(self, cluster, job):
        super().__init__(cluster, f"client{job}", job)
        self.held = {}  # The kind of task that each handle is from.
        self.submitted = 0
        self._specs = {}
        self._defined = 0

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
        value = Value(PICKLE, "int", size or 8, key=f"put-{id}" if size else "", preview=f"{id} 0")
        return self._send(Spec(0, PUT, "put"), [(pack(value), ())])[0]

    def per_worker(self, workers, *inputs):
        return self._send(Spec(0, EACH, "per_worker", ranks=tuple(workers)), [(b"", inputs)])[0]

    def pack(self, members):
        """Of handles by worker."""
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
        self.held.clear()
        self.awaited.clear()
        self.link.ask(CloseJob(self.job), lambda _: self.kill())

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
