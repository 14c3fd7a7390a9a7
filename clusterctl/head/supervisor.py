"""Keeping one node running. Launchers block, so each node has a thread; the decisions are made in the loop."""

import queue
import threading
import traceback
from collections.abc import Callable

from clusterctl.base.files import log
from clusterctl.core.model import DEAD, HEALTHY, STARTING, SUSPECT, Node
from clusterctl.core.scheduler import Scheduler
from clusterctl.launch.folders import NodeConfig
from clusterctl.launch.launcher import Attachment, Ended, Launcher, LaunchError
from clusterctl.protocol.model import NodeSpec
from clusterctl.transport.coroutines import Coroutine, called_back
from clusterctl.transport.loop import EventLoop

FIRST_BACK_OFF_SECONDS = 0.25
LONGEST_BACK_OFF_SECONDS = 15.0
# A node that has lasted this long starts with no back-off the next time.
STEADY_SECONDS = 30.0
# A node that was reached but says nothing for this long is hung. Doubled each time, in case it is only slow.
HUNG_SECONDS = 10.0
MOST_DOUBLINGS = 6


class Supervisor:
    def __init__(
        self,
        reactor: EventLoop,
        core: Scheduler,
        node: Node,
        equipment: tuple[NodeSpec, Launcher, NodeConfig],
        listen: Callable[[bool], int],
    ) -> None:
        self.node = node
        self.member, self._launcher, self._config = equipment
        self.failures = 0  # Of attempts to start it, since it was last asked for.
        self._reactor = reactor
        self._core = core
        self._state = core.state
        self._listen = listen
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._attempt = 0  # What the thread reports of an earlier one is ignored.
        self._setbacks = 0
        self._due: float | None = None  # When to attach next.
        self._attached: float | None = None  # Since when it has been watched.
        self._spoke = False
        self._pending = False  # In Slurm's queue.
        threading.Thread(target=self._obey, name=node.name, daemon=True).start()
        self._attach(replace=False)

    def insist(self, equipment: tuple[NodeSpec, Launcher, NodeConfig]) -> None:
        """`up` asks again for a node that is not there, perhaps with other options."""
        self.failures = self._setbacks = 0
        if equipment[0] != self.member:
            if self._attached is not None:
                self._order_stop(lambda _: None)
            self._launcher.interrupt()
            self.member, self._launcher, self._config = equipment
            self._attach(replace=True)
        elif self._due is not None:
            self._attach(replace=False)

    def on_hello(self) -> None:
        self._spoke, self._pending, self.failures = True, False, 0

    def tick(self, work_remains: bool) -> None:
        node, now = self.node, self._state.now
        if not self._orders.empty():
            self._launcher.interrupt()
        if self._due is not None:
            if now >= self._due and (work_remains or self.member.kind != "slurm"):  # An idle allocation costs.
                self._attach(replace=False)
        elif self._pending:
            node.since = self._attached = now
        elif self._attached is not None and node.liveness in (SUSPECT, DEAD):
            if self._spoke and self.member.kind == "ssh":
                self._attach(replace=False)  # A new tunnel is quicker than waiting for the old one to recover.
            elif node.liveness == DEAD and (self._spoke or now - self._attached > self._doubled(HUNG_SECONDS)):
                self._setbacks += not self._spoke
                self._attach(replace=True)

    def stop(self, for_good: bool = True) -> Coroutine[str]:
        """End the node. Gives the reason, if that could not be verified."""
        self._due = self._attached = None
        self._pending = False
        self._attempt += 1
        problem: str = yield from called_back(self._order_stop)
        if for_good:
            self._orders.put(None)
        else:
            self._due = self._state.now
        return problem

    def _attach(self, replace: bool) -> None:
        self._attempt += 1
        self._due = self._attached = None
        self._spoke = False
        attempt, launcher = self._attempt, self._launcher

        def report(event: Callable[[], object]) -> None:
            self._reactor.soon(lambda: attempt == self._attempt and event())

        def attach_and_watch() -> None:
            try:
                launcher.attach(attachment)
                report(self._on_attached)
                ended = launcher.watch() if self._orders.empty() else Ended("interrupted", exited=False)
                report(lambda: self._on_ended(ended))
            except Exception as error:
                if not isinstance(error, LaunchError):
                    log(traceback.format_exc())
                words = str(error)
                report(lambda: self._on_failed(words))

        attachment = Attachment(self._config, self._listen, lambda s: report(lambda: self._on_stage(s)), replace)
        launcher.interrupt()
        self._orders.put(attach_and_watch)

    def _order_stop(self, then: Callable[[str], object]) -> None:
        launcher = self._launcher

        def stop() -> None:
            problem = ""
            try:
                launcher.stop()
            except Exception as error:
                problem = str(error)
            self._reactor.soon(lambda: then(problem))

        launcher.interrupt()
        self._orders.put(stop)

    def _obey(self) -> None:
        while order := self._orders.get():
            order()

    def _on_stage(self, stage: str) -> None:
        self._pending = stage.startswith("pending")
        if self.node.liveness == STARTING or (self._pending and self.node.liveness == DEAD):
            self.node.reason = stage

    def _on_attached(self) -> None:
        self._attached = self._state.now

    def _on_failed(self, words: str) -> None:
        node = self.node
        self.failures += 1
        if node.liveness == STARTING:
            self._core.members.on_gone(node, words)
        elif node.liveness != HEALTHY:
            node.reason = f"{'unreachable' if node.incarnation else 'never joined'}: {words}"
        self._back_off()

    def _on_ended(self, ended: Ended) -> None:
        node = self.node
        if self._spoke and self._state.now - (self._attached or 0) > STEADY_SECONDS:
            self._setbacks = 0
        if ended.exited:
            self.failures += not self._spoke
            self._core.members.on_gone(node, ended.reason)
            node.reason = ended.reason if node.incarnation else f"never joined: {ended.reason}"
        self._back_off()

    def _doubled(self, seconds: float) -> float:
        return seconds * (1 << min(self._setbacks, MOST_DOUBLINGS))

    def _back_off(self) -> None:
        delay = min(self._doubled(FIRST_BACK_OFF_SECONDS), LONGEST_BACK_OFF_SECONDS)
        self._due = self._state.now + (delay if self._setbacks else 0)
        self._attached, self._pending = None, False
        self._setbacks += 1
