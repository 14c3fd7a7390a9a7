"""A supervisor keeps one node running: it decides when to start it, to reach it again, or to replace it.

It tries again after every failure but a refused login, which waits for `up`. sshd and fail2ban count refusals against
the address that they come from, and would soon shut out the user's own ssh, also from a jump host.
"""

import functools
import math
from collections.abc import Callable

from clusterctl.core.rows import DEAD, IDLE, SUSPECT
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.launching import Attached, LauncherThread, LaunchFailed, LaunchReport, Refused
from clusterctl.launch.folders import ClusterConfig, NodeConfig
from clusterctl.launch.launcher import Ended, Stage
from clusterctl.protocol.stored import NodeSpec
from clusterctl.transport.coroutines import Coroutine, called_back

FIRST_BACK_OFF_SECONDS = 0.25
LONGEST_BACK_OFF_SECONDS = 15.0
# Each try at a Slurm node is work for a controller that many people share.
LONGEST_SLURM_BACK_OFF_SECONDS = 300.0
# A node that has lasted this long starts with no back-off the next time.
STEADY_SECONDS = 30.0
# A node that was reached but says nothing for this long is hung. The time doubles at each try, in case it is only slow.
HUNG_SECONDS = 10.0
MOST_DOUBLINGS = 6


class Supervisor:
    """A supervisor gives orders to its node's launcher, and tells the core what comes of them."""

    def __init__(
        self, core: Scheduler, launcher: LauncherThread, member: NodeSpec, cluster: ClusterConfig, config: NodeConfig
    ) -> None:
        self.member = member
        self.failures = 0  # This many attempts to start the node have failed since it was last asked for.
        self._core = core
        self._launcher = launcher
        self._config = config
        self._order = 0  # What the launcher reports of an earlier order is ignored.
        self._setbacks = 0  # Failures in a row, each of which doubles the waits.
        self._due: float | None = None  # When the next attach is due.
        self._attached: float | None = None  # Since when the node has been watched.
        self._spoke = False  # The node has greeted the head since the last attach began.
        self._has_asked = False  # Slurm has been asked about the node's present silence.
        self._pending: Stage | None = None  # Set while Slurm accounts for the node's silence.
        self._refusal = ""  # Set while a refused login accounts for it.
        launcher.configure(member, cluster)
        if core.view.node(member.name).state == IDLE:
            launcher.stop(lambda _: None)  # The last head may have died before it had cancelled the job.
            self._due = core.view.now
        else:
            self._attach(replace=False)

    def insist(self, member: NodeSpec, cluster: ClusterConfig, config: NodeConfig) -> None:
        """Try at once for a node that is not there and that `up` asks for again, perhaps with other options."""
        self.member = self.member._replace(labels=member.labels)  # These alone are no reason to give up a queued job.
        if member != self.member:
            self.failures = self._setbacks = 0
            if self._attached is not None:
                self._launcher.stop(lambda _: None)
            self.member, self._config = member, config
            self._launcher.configure(member, cluster)
            self._attach(replace=True)
        else:
            self.try_again()

    def try_again(self) -> None:
        """Forget the failures so far, and make at once any attempt that is waiting."""
        self.failures = self._setbacks = 0
        if self._due is not None:
            self._attach(replace=False)

    def on_hello(self) -> None:
        self._spoke, self._has_asked, self._pending, self.failures = True, False, None, 0

    def tick(self, is_wanted: Callable[[str], bool]) -> None:
        now, liveness = self._core.view.now, self._core.view.liveness(self.member.name)
        self._launcher.tick()
        if self._refusal:
            # The core would otherwise give the node's silence as the cause.
            self._core.on_launch_failed(self.member.name, self._refusal)
        elif self._due is not None:
            if now >= self._due and (self.member.kind != "slurm" or is_wanted(self.member.name)):  # Allocations cost.
                self._attach(replace=False)
        elif self._pending:
            self._attached = now
            self._core.on_launching(self.member.name, self._pending.text, pending=True)
        elif self._attached is not None and self.member.kind == "slurm":
            if liveness == DEAD:
                self._on_silent_job(now - self._attached)
        elif self._attached is not None and liveness in (SUSPECT, DEAD):
            if self._spoke and self.member.kind == "ssh":
                self._attach(replace=False)  # A new tunnel is quicker than waiting for the old one to recover.
            elif liveness == DEAD and (self._spoke or now - self._attached > self._doubled(HUNG_SECONDS)):
                self._replace_hung()

    def stop(self, for_good: bool = True) -> Coroutine[str]:
        """End the node, and give the reason if that could not be verified."""
        self._due = self._attached = self._pending = None
        self._refusal = ""
        self._order += 1
        problem: str = yield from called_back(functools.partial(self._launcher.stop, for_good=for_good))
        if for_good:
            self._launcher.close()
        else:
            self._due = self._core.view.now
        return problem

    def _on_silent_job(self, seconds: float) -> None:
        """Ask Slurm once what has become of it. Only a job that still runs, and stays silent for long, is hung."""
        if self._spoke and not self._has_asked:
            self._attached, self._has_asked = None, True
            self._launcher.attach(self._config, replace=False, report=self._new_order(), only_watch=True)
        elif seconds > max(self._core.view.settings.start_timeout, self._doubled(HUNG_SECONDS)):
            self._replace_hung()

    def _attach(self, replace: bool) -> None:
        if self.member.kind == "slurm":
            self._core.on_launching(self.member.name, "asking Slurm", pending=False)
        self._due = self._attached = None
        self._refusal = ""
        self._spoke = False
        self._launcher.attach(self._config, replace, self._new_order())

    def _new_order(self) -> Callable[[LaunchReport], None]:
        """Give the callback for the reports on a new order. Those on earlier ones are ignored from here on."""
        self._order += 1
        return functools.partial(self._on_report, self._order)

    def _replace_hung(self) -> None:
        if not self._spoke:
            self._setbacks += 1
        self._attach(replace=True)

    def _on_report(self, order: int, report: LaunchReport) -> None:
        if order != self._order:
            return
        if isinstance(report, Attached):
            self._attached = self._core.view.now
        elif isinstance(report, LaunchFailed):
            self.failures += 1
            self._core.on_launch_failed(self.member.name, report.cause)
            self._back_off()
        elif isinstance(report, Refused):
            self._on_refused(report.cause)
        elif isinstance(report, Ended):
            self._on_ended(report)
        else:
            self._pending = report if report.pending else None
            self._core.on_launching(self.member.name, report.text, report.pending)

    def _on_refused(self, cause: str) -> None:
        first, newline, rest = cause.partition("\n")  # `status` and `why` show only the first line.
        advice = f"Only `clusterctl up {self.member.name}` tries again, and on a terminal lets ssh ask you."
        self.failures, self._due = self.failures + 1, math.inf
        self._refusal = f"{first.rstrip()} {advice}{newline}{rest}"
        self._core.on_launch_failed(self.member.name, self._refusal)

    def _on_ended(self, ended: Ended) -> None:
        if self._spoke and (self._has_asked or self._core.view.now - (self._attached or 0) > STEADY_SECONDS):
            self._setbacks = 0
        if ended.exited:
            if not self._spoke:
                self.failures += 1
            self._core.on_exited(self.member.name, ended.reason)
        self._back_off()

    def _doubled(self, seconds: float) -> float:
        return seconds * (1 << min(self._setbacks, MOST_DOUBLINGS))

    def _back_off(self) -> None:
        longest = LONGEST_SLURM_BACK_OFF_SECONDS if self.member.kind == "slurm" else LONGEST_BACK_OFF_SECONDS
        delay = min(FIRST_BACK_OFF_SECONDS * 2 ** min(self._setbacks, 2 * MOST_DOUBLINGS), longest)
        self._due = self._core.view.now + (delay if self._setbacks else 0)
        self._attached = self._pending = None
        self._setbacks += 1
