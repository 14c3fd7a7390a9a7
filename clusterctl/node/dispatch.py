"""The head's orders, handed to the workers and runners that they concern."""

import time
from collections.abc import Callable
from typing import Any

from clusterctl.node.monitor import stack_of
from clusterctl.node.slot import Services, Slot
from clusterctl.node.staging import LocalAttempt
from clusterctl.node.store import NodeStore
from clusterctl.node.workspaces import HOME, JobDirectories
from clusterctl.protocol.model import TRIAL, Spec
from clusterctl.protocol.node import NO_WORKER, Abort, Assign, EndJob, Forget, Free, JobEnded, ShowStack, Stack, Welcome
from clusterctl.protocol.runner import STACK_SIGNAL
from clusterctl.transport.coroutines import Coroutine
from clusterctl.transport.link import Uplink
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.transfers import Transfers

STACK_SECONDS = 0.2


class HeadDispatcher:
    def __init__(
        self,
        size: int,
        services: Services,
        reactor: EventLoop,
        uplink: Uplink,
        store: NodeStore,
        transfers: Transfers,
        sites: JobDirectories,
    ) -> None:
        self.workers = [Slot(0, services) for _ in range(size)]
        self._services = services
        self._runners = services.pool.runners
        self._reactor = reactor
        self._uplink = uplink
        self._store = store
        self._transfers = transfers
        self._sites = sites
        self._specs: dict[int, Spec] = {}
        self._by_index: dict[int, Slot] = {}
        self._errands: list[Slot] = []  # Each errand has a worker of its own, which the head does not count.

    def handlers(self) -> dict[type, Callable[[Any], object]]:
        return {
            Spec: lambda spec: self._specs.__setitem__(spec.id, spec),
            Forget: self._on_forget,
            Assign: self._on_assign,
            Abort: self._on_abort,
            EndJob: lambda end: self._services.chores.start(self._end_job(end.job)),
            Free: self.on_free,
            ShowStack: self._on_show_stack,
        }

    def busy(self) -> list[Slot]:
        self._errands = [errand for errand in self._errands if errand.sent or errand.waiting]
        return [worker for worker in self.workers if worker.sent or worker.waiting] + self._errands

    def attempts(self) -> list[LocalAttempt]:
        """All that the head's record may not know to have ended."""
        under_way = [attempt for worker in self.busy() for attempt in (*worker.sent, *worker.waiting)]
        return self._services.logistics.unconfirmed() + under_way

    def tidy(self, now: float) -> None:
        self._services.pool.tend(self.workers, now)
        for runner in self._runners.values():  # An attempt that had to wait may bring a spec that is forgotten.
            for id in runner.specs - self._specs.keys():
                self._on_forget(Forget(id))
        self._prune_sites()

    def _prune_sites(self) -> None:
        residences = [runner.site for runner in self._runners.values() if runner.keys]
        self._sites.prune(self._specs.values(), residences + [attempt.site for attempt in self.attempts()])

    def on_welcome(self, welcome: Welcome) -> None:
        self._by_index = dict(zip(welcome.indexes, self.workers, strict=True))
        for index, worker in self._by_index.items():
            worker.index = index
        for id in list(self._specs):  # The head starts from nothing with each connection.
            self._on_forget(Forget(id))

    def on_free(self, free: Free) -> None:
        prefixes = tuple(key for key in free.keys if key.endswith("-"))
        if prefixes:
            self._transfers.cancel(lambda key: key.startswith(prefixes))
        for key in (*free.keys, *self._store.starting_with(prefixes)):
            self._store.discard(key)
        for runner in self._runners.values():
            if keys := runner.keys.intersection(free.keys):
                runner.keys -= keys
                runner.order(Free(list(keys)))

    def _on_forget(self, forget: Forget) -> None:
        self._specs.pop(forget.spec, None)
        for runner in self._runners.values():
            if forget.spec in runner.specs:
                runner.specs.remove(forget.spec)
                runner.order(forget)

    def _on_assign(self, assign: Assign) -> None:
        spec = self._specs[assign.spec]
        if self._sites.lacks(spec):  # Or it could share the copy of a job that has just ended, with what that wrote.
            self._prune_sites()
        site = HOME if spec.kind == TRIAL else self._sites.of(spec, self._advance)
        attempts = [LocalAttempt(run, assign, spec, site) for run in assign.runs]
        if assign.worker == NO_WORKER:
            self._errands.append(Slot(NO_WORKER, self._services))
            self._errands[-1].add(attempts)
            self._on_forget(Forget(spec.id))
        else:
            self._by_index[assign.worker].add(attempts)

    def _advance(self) -> None:
        for worker in self.busy():
            worker.advance()

    def _on_abort(self, abort: Abort) -> None:
        for worker in self.busy():
            for attempt in [each for each in (*worker.sent, *worker.waiting) if each.run.id == abort.run]:
                worker.abort(attempt, abort)

    def _end_job(self, job: int) -> Coroutine[None]:
        killed = yield from self._services.pool.end_job(job)
        self._uplink.send(JobEnded(job, killed))

    def _on_show_stack(self, request: ShowStack) -> None:
        workers = (worker for worker in self.workers if (first := worker.running()) and first.run.id == request.run)
        runner = next((worker.runner for worker in workers), None)

        def look() -> str:
            if runner:
                runner.process.send(STACK_SIGNAL)
                time.sleep(STACK_SECONDS)
            return (runner and stack_of(runner)) or "it is waiting for its inputs or its runner\n"

        self._reactor.aside(look, lambda text: self._uplink.send(Stack(request.run, str(text))))
