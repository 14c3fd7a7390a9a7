"""Which of an earlier job's successes a retry keeps."""

import glob
import hashlib
import json
import os

from clusterctl.cli import terminal
from clusterctl.cli.reporting.handles import handle_state
from clusterctl.cli.reporting.lookup import Lookup
from clusterctl.cli.request import Request
from clusterctl.core.rows import JobRow
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.work import Invocation, Spec


def fingerprint(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


class Successes:
    """Those whose value and files are still there. Each stands in for one task, as a repeated row runs again."""

    def __init__(self, lookup: Lookup, job: JobRow) -> None:
        self.kept = 0
        self._lookup = lookup
        self._lenders: set[int] = set()
        self._ids: dict[bytes, list[int]] = {}
        live = {id: task for lender in (job.id, *job.borrows) for id, task in (lookup.live(lender) or {}).items()}
        for task in lookup.tasks(job, live=live):
            if handle_state(lookup, task)[0] == "ready" and _files_remain(invocation := task.invocation):
                self._ids.setdefault(_by_value(invocation), []).append(task.id)
        for ids in self._ids.values():
            ids.reverse()

    @property
    def lenders(self) -> list[int]:
        """The jobs whose results were taken."""
        return sorted(self._lenders)

    def take(self, invocation: Invocation) -> int | None:
        if not (ids := self._ids.get(_by_value(invocation))):
            return None
        self.kept += 1
        self._lenders.add(job_of(ids[-1]))
        return ids.pop()

    def tell(self, size: int, spec: Spec, request: Request) -> None:
        """What was kept, and whether it came from other code than today's."""
        kept = f"keeping {terminal.counted(self.kept, 'result')}" if self.kept else "there is no result to keep"
        terminal.notice(f"{kept}; {terminal.counted(size - self.kept, 'task')} to run")
        lookup = self._lookup
        stale = [
            str(id)
            for id in self.lenders
            if next(iter(lookup.record.specs(id).values())).environment.code != spec.environment.code
            or list(lookup.request(lookup.job(id)).stamps) != list(request.stamps)
        ]
        if stale:
            mixture = "mix code versions" if self.kept < size else "are all from an earlier code version"
            terminal.notice(
                f"the code has changed since job {', '.join(stale)}, so the results {mixture}\n"
                "To run every task with today's code, add --all."
            )


def _by_value(invocation: Invocation) -> bytes:
    """A new row of 0.5 makes floats of a whole column of integers, and columns may change places."""
    arguments = json.loads(invocation.arguments or "[]", parse_float=_number)
    return fingerprint(pack((invocation.argv, json.dumps(arguments, sort_keys=True), invocation.outputs)))


def _number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _files_remain(invocation: Invocation) -> bool:
    return all(
        any(glob.iglob(out.pattern, recursive=True)) if out.glob else os.path.exists(out.pattern)
        for out in invocation.outputs
    )
