"""Which of a job's results `retry` keeps.

It keeps an earlier success if its arguments are equal, its named inputs are as they were when it began, and its outputs
are still there. The runner has noted how the inputs were, in sightings like those of `--cache`. Comparing their times
with the job's would miss an edit that was made while the task ran, so that is done only for records that have no
sightings.

Unlike `--cache`, `retry` is for after a fix. So it keeps results across changes of the code and of files that no word
names, and says which those are.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clusterctl.client.api import Client
from clusterctl.client.fields import handle_state, invocation_of
from clusterctl.client.job_writer import call_key
from clusterctl.data import project
from clusterctl.data.datasets import fingerprint
from clusterctl.data.outputs import anchored, covers, existing
from clusterctl.data.sightings import change_between, sight
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import MATCHED, REQUIRED, Invocation, Sighting, Spec
from clusterctl.sweep.plan import JobPlan, Planned
from clusterctl.sweep.request import Request
from clusterctl.trees.scan import Scanner, look_at

_CODE_ENDINGS = (
    *(".py", ".pyx", ".ipynb", ".sh", ".bash", ".zsh", ".R", ".r", ".jl", ".m", ".pl", ".rb", ".lua", ".awk", ".sql"),
    *(".js", ".ts", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".f90", ".go", ".rs", ".java", ".mk", "akefile"),
)


class _Success(NamedTuple):
    id: int
    began: float
    named: bytes


class _EarlierJob(NamedTuple):
    """The job in which a success ran."""

    job: JobStatus
    request: Request
    spec: Spec


class ReusableResults:
    """The successes of a job that is being retried. Each stands in for one task."""

    def __init__(self, client: Client, plan: JobPlan, spec: Spec, request: Request, retried: JobStatus | None) -> None:
        """With no job that is `retried`, nothing is kept."""
        self.kept = 0
        self._client = client
        # A command has its own variables in its argv.
        self._varying = () if request.is_command else plan.template.variables
        self._spec = spec
        self._request = request
        self._lenders: set[int] = set()
        self._origins: dict[int, _EarlierJob] = {}
        self._successes: dict[bytes, list[_Success]] = {}
        self._compared: set[str] = set()
        self._is_unchanged = functools.lru_cache(1024)(_is_unchanged)
        # Until what the job waits for is over, nobody knows what its tasks will read.
        if retried and not request.gang and all(client.job(id).over for id in request.after):
            self._gather(retried)

    @property
    def lenders(self) -> list[int]:
        """The jobs whose results were taken."""
        return sorted(self._lenders)

    def take(self, task: Planned) -> int | None:
        """Give an earlier task whose result serves for that one, if one is left."""
        candidates = []
        if self._successes and (not task.into or os.path.isdir(task.into)):
            candidates = self._successes.get(self._key(task.invocation, task.variables, task.into), [])
        outputs = anchored(task.invocation.outputs, self._request.folder)
        self._compared.update(task.invocation.named, *map(existing, outputs))
        for index, success in reversed(list(enumerate(candidates))):
            if self._inputs_are_unchanged(task, success) and self._outputs_are_there(task.invocation, success):
                del candidates[index]
                self.kept += 1
                self._lenders.add(job_of(success.id))
                return success.id
        return None

    def stale(self) -> list[int]:
        """Give the lenders that ran other code than today's, or had another Python or other variables."""
        return [job for job in self.lenders if not self._ran_the_same_code(self._origins[job])]

    def changed_files(self) -> list[str]:
        """Name the files of the project that have changed since a result that is kept, and that were not compared."""
        folder = self._request.folder
        if not self._lenders or project.is_personal(folder):
            return []
        since = min(self._origins[job].job.finished for job in self._lenders)
        known = {
            *self._compared,
            *(self._spec.compared or ()),
            *self._request.report.files,
            *self._request.sources.files,
        }
        for job in self._lenders:
            known.update(self._client.came_home(self._origins[job].job))
        looked_at = look_at(path for path in project.paths_in([folder], project.NO_CACHES) if path not in known)
        return sorted(path for path, found in looked_at if found.st_ctime > since and not os.path.isdir(path))

    def _ran_the_same_code(self, origin: _EarlierJob) -> bool:
        same_stamps = not self._request.is_command or list(origin.request.stamps) == list(self._request.stamps)
        is_same = origin.spec.environment.code == self._spec.environment.code and same_stamps
        return is_same and origin.request.environment == self._request.environment

    def _gather(self, retried: JobStatus) -> None:
        for task in self._client.tasks(retried.id, named=True):
            if handle_state(task)[0] == "ready" and self._fits(self._origin(task)):
                success = _Success(task.id, task.finished - (task.seconds or 0), task.named)
                key = self._key(invocation_of(task), *self._variant(task))
                self._successes.setdefault(key, []).append(success)
        for successes in self._successes.values():
            successes.reverse()

    def _origin(self, task: TaskView) -> _EarlierJob:
        if (id := job_of(task.id)) not in self._origins:
            job = self._client.job(id)
            self._origins[id] = _EarlierJob(job, self._client.request(job), self._client.spec(task))
        return self._origins[id]

    def _fits(self, origin: _EarlierJob) -> bool:
        ours, theirs = self._request, origin.request
        if origin.spec.compared is None:
            is_same = _last_change(_bulk_inputs(ours)) <= origin.job.created
        else:
            is_same = ours.digest == theirs.digest
        return is_same and (list(ours.variables), list(ours.data)) == (list(theirs.variables), list(theirs.data))

    def _variant(self, task: TaskView) -> tuple[list[str], str]:
        """Give an earlier task's values of the variables that differ between tasks, and its `--into` folder."""
        if not (self._varying or self._spec.environment.into):  # Spare each task a question.
            return [], ""
        environment = self._client.spec(task).environment
        return [entry for entry in environment.variables if entry.partition("=")[0] in self._varying], environment.into

    def _key(self, invocation: Invocation, variables: Sequence[str], into: str) -> bytes:
        """Columns may change places, and a new row of 0.5 may have made floats of a column."""
        positional, named = json.loads(invocation.arguments or "[[], {}]", parse_float=_number)
        arguments = json.dumps([positional, sorted(named.items())])
        return call_key(0, pack((invocation.argv, arguments, invocation.outputs, variables, into)))

    def _inputs_are_unchanged(self, task: Planned, success: _Success) -> bool:
        origin = self._origins[job_of(success.id)]
        if self._upstream_ran > success.began:
            return False
        if origin.spec.compared is None:  # Format 2 has no sightings.
            return _last_change([*(self._spec.compared or ()), *task.invocation.named]) <= origin.job.created
        return not success.named or all(map(self._is_unchanged, unpack(success.named, Sequence[Sighting])))  # type: ignore[type-abstract]

    def _outputs_are_there(self, invocation: Invocation, success: _Success) -> bool:
        outputs = [out for out in anchored(invocation.outputs, self._request.folder) if out.role == REQUIRED]
        attached = self._client.attachments(success.id, MATCHED) if any(out.glob for out in outputs) else {}
        matched = [each.path for each in attached[max(attached)]] if attached else []
        for output in outputs:
            paths = [path for path in matched if covers(output, path)] or existing(output)
            if not paths or not all(map(os.path.lexists, paths)):
                return False
        return True

    @functools.cached_property
    def _upstream_ran(self) -> float:
        """When a task of the jobs that this one comes after last ran."""
        return max((task.finished for id in self._request.after for task in self._client.tasks(id)), default=0)


def bulk_digest(request: Request) -> str:
    """Sum up the files of --data and --send, which may be too many to look at for each task."""
    return call_key(0, pack([fingerprint(path) for path in _bulk_inputs(request)])).hex()


def is_code(path: str) -> bool:
    """Tell a program from its input: by its name, or by its being executable and having no extension."""
    return path.endswith(_CODE_ENDINGS) or (not os.path.splitext(path)[1] and os.access(path, os.X_OK))


def _bulk_inputs(request: Request) -> list[str]:
    sent = (path for path in project.paths_in(request.sends, project.NO_CACHES) if os.path.isfile(path))
    return [*(each.path for each in request.data), *sorted(path for path in sent if not is_code(path))]


def _is_unchanged(then: Sighting) -> bool:
    """An input that has gone, as after `gzip`, leaves nothing to run again."""
    now = sight(then.path, then.use, then.path)._replace(link=then.link)
    return not now.kind or not change_between(then, now, lambda: _key_of(then.path))


def _key_of(path: str) -> str:
    return next((file.key for file in Scanner().scan([path], follow=True)), "")


def _number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _last_change(tops: Iterable[str]) -> float:
    times = [0.0]
    for path in project.paths_in(tops, project.EVERYTHING):
        with contextlib.suppress(OSError):
            times.append(os.lstat(path).st_ctime)
    return max(times)
