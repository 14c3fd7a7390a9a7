"""The head finds a task's earlier equal for its node, and lends that one's result (`protocol/cache.py`)."""

import functools
from collections.abc import Sequence

from clusterctl.core.rows import HEALTHY, ON_DISK
from clusterctl.data.outputs import invocation_for
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.protocol.answers import Ok, invalid
from clusterctl.protocol.cache import Borrow, CheckOwn, FindTrace, FoundTrace, content_of_piece
from clusterctl.protocol.client import GetTask, TaskView
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import DONE, Fact, Trace
from clusterctl.record.queries import Queries
from clusterctl.transport.coroutines import Coroutine, Memo

_NAMED = 3


class HeadCache:
    def __init__(self, durable: DurableScheduler, queries: Queries, rpc: NodeRpc) -> None:
        self._core = durable.core
        self._view = durable.core.view
        self._journal = durable.journal
        self._queries = queries
        self._rpc = rpc
        self._own_changes: Memo[tuple[int, str], str] = Memo()  # By job and key.
        self._changed_facts = functools.lru_cache(64)(self._compare_facts)

    def tidy(self) -> None:
        self._own_changes.keep(lambda key: self._view.is_active(key[0]))

    def find_trace(self, node: str, question: FindTrace) -> FoundTrace:
        if (task := self._view.task(question.task)) is None or task.node not in ("", node):
            raise invalid("that task is not on this node")
        found = self._journal.keyed_piece(invocation_for(task.spec, task.payload).digest)
        if found is None or not self._has_result(found[0]):
            return FoundTrace("no earlier task with the same arguments has left a result")
        trace = content_of_piece(found[1], Trace)
        if trace.flaw:
            return FoundTrace(f"the last time, {trace.flaw}")
        reason = self._changed_facts(trace.spec, task.spec.id)
        return FoundTrace(reason, found[0], None if reason else trace)

    def borrow(self, node: str, question: Borrow) -> Coroutine[Ok]:
        job = job_of(question.task)
        if question.task not in self._view.tasks_on(node):
            raise invalid("that task is not on this node")
        checker = question.node if self._view.liveness(question.node) == HEALTHY else node
        if change := (yield from self._own_changes.get((job, question.own), self._check_own(checker, question.own))):
            return Ok(change)
        if not self._has_result(question.earlier):
            return Ok("its result has been removed")
        self._core.borrow(job, job_of(question.earlier))
        return Ok()

    def _check_own(self, node: str, key: str) -> Coroutine[str]:
        if (found := self._journal.keyed_piece(key)) is None:
            return "its trace has been removed"
        answer = yield from self._rpc.ask(node, content_of_piece(found[1], CheckOwn), Ok).wait()
        if answer is None:
            return f"{node} has gone"
        return f"{answer.text} on {node}" if answer.text else ""

    def _has_result(self, id: int) -> bool:
        progress, job = self._journal.progress(id, id + 1).get(id), self._journal.job(job_of(id))
        if not (progress and progress.state == DONE and job) or (job.removed and not self._journal.is_borrowed(job.id)):
            return False
        if progress.life == ON_DISK:  # Its row is all there is to it.
            return True
        task = self._queries.answer(GetTask(id))
        return isinstance(task, TaskView) and not task.is_freed() and all(task.places)

    def _compare_facts(self, *specs: int) -> str:
        then, now = (self._facts_of(spec) for spec in specs)
        names = sorted({fact.name for fact in set(then) ^ set(now)})
        if not names:
            return ""
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        return f"{', '.join(names[:_NAMED])}{more} {'have' if len(names) > 1 else 'has'} changed"

    def _facts_of(self, id: int) -> Sequence[Fact]:
        return spec.facts if (spec := self._journal.spec(id)) else ()
