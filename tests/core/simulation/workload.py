"""These users do anything that the interface allows, at random."""

from clusterctl.base.limits import GIB, MIB
from clusterctl.protocol.client import Cancel, Cancelled, Held, Hold, Remove
from clusterctl.protocol.ids import job_of, task_id, task_of
from clusterctl.protocol.stored import EACH, KEPT, PACK, Options, Share
from tests.core.simulation.client import Client, Command
from tests.core.simulation.scripts import Script

FEATURES = (
    *("inputs", "large", "pure", "resident", "outputs", "stream", "once", "retries", "errors", "crashes"),
    *("wide", "on", "priority", "limit", "fail_fast", "prints", "stubborn", "hangs", "timeout", "nested"),
    *("shares", "places", "growth", "delay"),
)


class Workload:
    """Each seed leaves out some features and verbs, since a few that meet often find more than all that meet rarely."""

    def __init__(self, sim, random):
        self._sim = sim
        self._random = random
        self._odds = {feature: random.choice([0, 0, 0.15, 0.5]) for feature in FEATURES}
        self._odds.update(inputs=random.choice([0.3, 0.8]), large=random.choice([0.1, 0.5, 0.9]))
        rare = self.burst, self.chain, self.gang, self.put, self.per_worker, self.pack, self.fetch, self.cancel
        rare += self.forget, self.keep, self.borrow, self.replace_client, self.job, self.cancel_job, self.remove_job
        rare += (self.kill_client,)
        self._verbs = [self.call] * 8 + [self.release] * 2 + [verb for verb in rare if random.random() < 0.6]
        self.clients = [sim.client]
        self.sizes = {}  # These kept jobs were accepted, with this many tasks.
        self._open = [sim.client]
        self._borrowed = set()

    def act(self):
        self._drop_expired()
        if self._open:
            self._random.choice(self._verbs)(self._random.choice(self._open))

    def fetch_all(self):
        self._drop_expired()
        for client in self._open:
            for handle in client.held:
                client.fetch(handle)

    def close(self):
        while self._open:
            self._open.pop().close()

    def call(self, client):
        client.submit(*self._inputs(client), **self._script()._asdict(), **self._options()._asdict())

    def burst(self, client):
        script = self._script()._replace(seconds=self._random.choice([0.0005, 0.004]))
        options = self._options() if self._random.random() < 0.3 else Options()
        count = self._random.randint(5, 25)
        client.map(count, *self._inputs(client), name="short", **script._asdict(), **options._asdict())

    def chain(self, client):
        links = self._inputs(client)
        for _ in range(self._random.randint(3, 10)):
            script = self._script() if self._random.random() < 0.2 else Script()
            links = [client.submit(*links, name="link", **script._replace(seconds=0.002)._asdict())]

    def gang(self, client):
        ranks = self._ranks()
        options = self._options()._replace(on=None, delay=0.0)
        client.gang(ranks, *self._inputs(client), scripts=[self._script() for _ in ranks], **options._asdict())

    def put(self, client):
        client.put(self._random.choice([0, MIB]))

    def per_worker(self, client):
        client.per_worker(self._workers(), *self._inputs(client))

    def pack(self, client):
        if plain := [handle for handle, kind in client.held.items() if kind not in (EACH, PACK)]:
            client.pack({worker: self._random.choice(plain[-8:]) for worker in self._workers()})

    def release(self, client):
        if client.held:
            client.release(*self._random.sample(list(client.held), self._random.randint(1, len(client.held) // 2 + 1)))

    def fetch(self, client):
        if handles := [*list(client.held)[-6:], *self._kept()]:
            client.fetch(self._random.choice(handles))

    def cancel(self, client):
        def on_answer(answer):
            if answer == Cancelled((task,)) and not running and task not in client.outcomes:
                self._sim.witness.on_promised(task)

        if client.awaited:
            task, running = self._random.choice(list(client.awaited)), self._random.random() < 0.5
            client.link.ask(Cancel(client.job, (task,), running), on_answer)

    def forget(self, client):
        client.forget_specs()

    def keep(self, client):
        if client.held:
            client.link.ask(Hold(self._random.choice(list(client.held)), KEPT))

    def borrow(self, client):
        """Pick up another job's handle."""

        def on_answer(answer):
            if isinstance(answer, Held) and client in self._open:
                client.held[handle] = kind

        others = [item for other in self._open if other is not client for item in other.held.items()]
        if choices := [*others[-4:], *((handle, "command") for handle in self._kept())]:
            handle, kind = self._random.choice(choices)
            if (client, handle) not in self._borrowed:
                self._borrowed.add((client, handle))
                client.link.ask(Hold(handle, client.job), on_answer)

    def replace_client(self, client):
        def on_opened(new):
            self.clients.append(new)
            self._open.append(new)

        if len(self._open) > 1:
            self._open.remove(client)
            client.close()
        Client(self._sim, on_opened)

    def kill_client(self, client):
        """End a Python client, or a command that is still submitting, with no word to the head."""
        commands = [each for each in self._sim.clients if isinstance(each, Command) and each.alive]
        if commands:
            commands[0].kill()
        elif len(self._open) > 1:
            self._open.remove(client)
            self.clients.remove(client)  # What it submitted last may never arrive.
            client.kill()

    def job(self, _):
        random, options = self._random, self._options()._replace(resident=False, outputs=None)
        ranks = self._ranks() if random.random() < 0.15 else ()
        if ranks:
            options = options._replace(on=None, delay=0.0)
        scripts = [self._script() for _ in ranks or range(random.randint(1, 14))]
        inputs = self._kept() if self._uses("inputs") else ()
        options = options._replace(round=min(options.round, 1))
        batching = random.randint(2, 6), random.choice([0, 0.05, 0.4])
        Command(
            self._sim, scripts, options, lambda job: self.sizes.update({job: len(scripts)}), inputs, ranks, *batching
        )

    def cancel_job(self, _):
        if self.sizes:
            job = self._random.choice(list(self.sizes))
            tasks = self._random.choice([(), (task_id(job, self._random.randint(1, self.sizes[job])),)])
            self._sim.operator.link.ask(Cancel(job, tasks, True))

    def remove_job(self, _):
        for handle in self._kept():
            if not self._sim.core.view.is_active(job_of(handle)):
                self._sim.operator.link.ask(Remove(job_of(handle), self._random.choice([(), (task_of(handle),)])))

    def _drop_expired(self):
        for client in [client for client in self._open if not client.alive]:
            self._open.remove(client)
            self.clients.remove(client)

    def _uses(self, feature):
        return self._random.random() < self._odds[feature]

    def _kept(self):
        """List one handle of a kept job, if there is any."""
        jobs = self._random.sample(list(self.sizes), min(1, len(self.sizes)))
        return [task_id(job, self._random.randint(1, self.sizes[job])) for job in jobs]

    def _inputs(self, client):
        recent = list(client.held)[-6:]
        return self._random.choices(recent, k=self._random.randint(1, 3)) if recent and self._uses("inputs") else ()

    def _workers(self):
        workers = sorted(self._sim.state.workers) or [0]
        return workers[: self._random.choice([len(workers), len(workers), 2])]

    def _ranks(self):
        return self._workers() if self._random.random() < 0.6 else list(self._sim.machines)

    def _script(self):
        random = self._random
        nests = self._uses("nested") and random.random() < 0.5
        return Script(
            depth=random.choice([1, 1, 2]) if nests else 0,
            child_options=self._options()._replace(round=0) if nests and random.random() < 0.5 else Options(),
            child_seconds=random.choice([0.001, 0.3]),
            forsakes=random.random() < 0.15,
            resumes=random.choice([0.0, 0.3]),
            seconds=random.choice([0.001, 0.001, 0.02, 0.3, 0.3, 1.5]),
            size=MIB * random.randint(1, 9) if self._uses("large") else 0,
            raises=random.randint(1, 2) if self._uses("errors") and random.random() < 0.5 else 0,
            fails_on=["n1"] if self._odds["errors"] else [],
            crashes=random.randint(1, 3) if self._uses("crashes") and random.random() < 0.5 else 0,
            takes=random.choice([0, 3 * GIB, 7 * GIB]) if self._odds["growth"] else 0,
            prints=self._uses("prints"),
            stubborn=self._uses("stubborn"),
            hangs=self._uses("hangs") and random.random() < 0.05,
        )

    def _options(self):
        random, uses = self._random, self._uses
        once = uses("once")
        wide = (
            random.choice([{"cpus": 2}, {"gpus": 1}, {"gpus": 0.4}, {"gpu_memory": 6 * GIB}, {"memory": 5 * GIB}])
            if uses("wide")
            else {}
        )
        if uses("growth"):
            wide |= {"memory": GIB, "most_memory": 6 * GIB}
        on = random.choice([*self._sim.machines, *self._workers()]) if uses("on") else None
        if uses("places"):
            on = ",".join(random.sample([*self._sim.machines, "odd", "even"], random.randint(1, 2)))
        limits = random.sample(["db", "seats"], random.randint(1, 2)) if uses("shares") else ()
        return Options(
            uses=tuple(Share(name, random.choice([1, 1, 2])) for name in limits),
            delay=random.choice([0.05, 0.4]) if uses("delay") else 0.0,
            retries=random.randint(1, 2) if uses("retries") and not once else 0,
            at_most_once=once,
            timeout=0.2 if uses("timeout") else None,
            on=on,
            priority=random.randint(-1, 1) if uses("priority") else 0,
            stream=random.choice("ab") if uses("stream") else None,
            pure=uses("pure"),
            outputs=random.randint(2, 3) if uses("outputs") else None,
            resident=uses("resident") and not wide,  # A value that is held for good would keep its GPU for good.
            max_parallel=random.randint(1, 2) if uses("limit") else 0,
            round=1 + int(self._sim.now - 1000) // 3 if uses("fail_fast") else 0,
            **wide,
        )
