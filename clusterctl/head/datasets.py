"""Lists data sets for the nodes that do not see them, and serves their blocks while their jobs last.

A data set may be larger than the head's cache, so it is not copied there. The head hashes it in place and serves blocks
from the user's files, which the receiver checks. `relays.py` lines up the nodes that fetch it.
"""

from collections.abc import Callable, Mapping

from clusterctl.core.scheduler import Scheduler
from clusterctl.data.datasets import fingerprint
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.homes import Home
from clusterctl.head.host import Host
from clusterctl.head.relays import Relays
from clusterctl.protocol.answers import Ok, invalid
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import DataSet, Spec
from clusterctl.protocol.trees import FindData
from clusterctl.transport.coroutines import Coroutine, Memo, run_in_thread
from clusterctl.trees.lent import Lent

_Use = tuple[int, DataSet]  # A job takes one listing of each of its data sets.


class DataSetSource:
    """Answers nodes' questions about data sets, and says how far their transfers have come."""

    def __init__(
        self,
        host: Host,
        core: Scheduler,
        blocks: HeadBlocks,
        relays: Relays,
        home_of: Callable[[Spec], Home],
        calls: Mapping[int, Spec],
    ) -> None:
        """`calls` has the specs of the calls that are under way outside any job, by run."""
        self._calls = calls
        self._host = host
        self._view = core.view
        self._exchange = blocks.exchange
        self._relays = relays
        self._home_of = home_of
        self._listings: Memo[_Use, str] = Memo()
        self._listed: dict[_Use, tuple[str, Lent] | None] = {}  # It is None while the files are being read.

    def find(self, question: FindData) -> Coroutine[Ok]:
        spec, data = self._view.spec(question.spec), question.data
        if spec is None or not self._view.is_active(job_of(spec.id)):
            spec = self._calls.get(-question.spec)  # A module may read a data set as it is imported to be described.
        if spec is None or data not in spec.data:
            raise invalid("no job has that data set")  # Or a node could read any file of the head's.
        if question.fingerprint is not None and not spec.environment.away:
            ours = yield from run_in_thread(self._host.loop, lambda: fingerprint(data.path))
            if ours == question.fingerprint:
                return Ok()
        return Ok((yield from self._listings.get((job_of(spec.id), data), self._list(spec, data))))

    def describe(self, job: int, node: str = "") -> str:
        """Say which of a job's data sets are on their way, to that node or to any."""
        parts = (
            self._relays.describe(listed[0], data.path, node) if listed else f"reading {data.path}"
            for (user, data), listed in self._listed.items()
            if user == job
        )
        return "; ".join(filter(None, parts))

    def tidy(self) -> None:
        """Forget the data sets that no spec uses any more."""
        if not self._listed:
            return
        specs = [*self._view.specs(), *self._calls.values()]
        used = {(job_of(spec.id), data) for spec in specs for data in spec.data}
        self._listings.keep(used.__contains__)
        for use in self._listed.keys() - used:
            if listed := self._listed.pop(use):
                self._exchange.take_back(listed[1])

    def _list(self, spec: Spec, data: DataSet) -> Coroutine[str]:
        use, home = (job_of(spec.id), data), self._home_of(spec)
        self._listed[use] = None
        try:
            tree, lent = self._listed[use] = yield from run_in_thread(self._host.loop, lambda: home.data(spec, data))
        except OSError as error:
            self._listed.pop(use, None)
            raise invalid(f"cannot read the data set {data.path}: {error}") from None
        self._exchange.lend(lent)
        return tree
