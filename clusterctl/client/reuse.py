"""An earlier success stands in for a task, under `retry` and `--cache`, if what it was made from has not changed.

A file counts as unchanged if the system has not stamped it since. With `--cache`, equal content counts as well.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from clusterctl.client.api import Client
from clusterctl.client.fields import handle_state, invocation_of
from clusterctl.client.jobs import call_key
from clusterctl.data import project
from clusterctl.data.datasets import entries, fingerprint
from clusterctl.data.outputs import anchored, covers, existing
from clusterctl.environments.distributions import Distribution
from clusterctl.errors import ClusterError
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import MATCHED, REQUIRED, Invocation, Spec
from clusterctl.sweep.plan import JobPlan, Planned
from clusterctl.sweep.request import Request, Stamp

_CODE_ENDINGS = (
    *(".py", ".pyx", ".ipynb", ".sh", ".bash", ".zsh", ".R", ".r", ".jl", ".m", ".pl", ".rb", ".lua", ".awk", ".sql"),
    *(".js", ".ts", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".f90", ".go", ".rs", ".java", ".mk", "akefile"),
)


class _Success(NamedTuple):
    """This is what is compared of an earlier task."""

    id: int
    started: float
    finished: float
    digest: str
    sends: Sequence[str]


class _Origin(NamedTuple):
    """This is the job in which a success ran."""

    job: JobStatus
    request: Request
    spec: Spec
    began: float  # Its tasks cannot have read any file before this.
    fits: bool  # What all of its tasks shared is still the same.


class ReusableResults:
    """These are the successes of a job that is being retried, or else with `--cache` those of all jobs like this one.

    Each stands in for one task, since a repeated row runs again.
    """

    def __init__(
        self,
        client: Client,
        plan: JobPlan,
        spec: Spec,
        request: Request,
        retried: JobStatus | None,
        fresh: bool,
        packages: Sequence[Distribution],
    ) -> None:
        """If `fresh`, nothing is taken, and the tasks are only summed up for later jobs."""
        self.kept = 0
        self._client = client
        self._plan = plan
        self._packages = packages
        self._varying = [entry.partition("=")[0] for entry in request.variables if entry not in plan.variables]
        self._spec = spec
        self._request = request
        self._lenders: set[int] = set()
        self._origins: dict[int, _Origin] = {}
        self._retrying = retried is not None
        self._successes: dict[bytes, list[_Success]] = {}
        self._digest_of = functools.lru_cache(1024)(_content_digest)
        # Until what the job waits for is over, nobody knows what its tasks will read.
        knowable = bool(retried or request.cache) and not request.gang and not self._has_to_wait()
        self.digest = self._shared_digest() if request.cache and knowable else ""
        if knowable and not fresh:
            self._gather(retried)

    @property
    def lenders(self) -> list[int]:
        """These are the jobs whose results were taken."""
        return sorted(self._lenders)

    def with_digest(self, task: Planned) -> Planned:
        """Sum up a task's own inputs in it, if later jobs are to compare their content."""
        if not self.digest:
            return task
        digest = self._digest(self._trees(self._plan.inputs_of(task, folders=True)))
        return task._replace(invocation=task.invocation._replace(digest=digest))

    def take(self, task: Planned) -> int | None:
        """Give an earlier task whose result serves for that one, if one is left."""
        candidates = self._successes.get(self._key(task.invocation, task.variables), []) if self._successes else []
        for index in reversed(range(len(candidates))):
            success = candidates[index]
            if self._inputs_hold(task, success) and self._outputs_hold(task.invocation, success):
                del candidates[index]
                self.kept += 1
                self._lenders.add(job_of(success.id))
                return success.id
        return None

    def stale(self) -> list[int]:
        """Give the lenders that ran other code than today's, or had another Python or other variables."""
        return [job for job in self.lenders if not self._ran_the_same_code(self._origins[job])]

    def _ran_the_same_code(self, origin: _Origin) -> bool:
        same_stamps = not self._request.is_command or list(origin.request.stamps) == list(self._request.stamps)
        same_digest = bool(self.digest) and self.digest == origin.request.digest
        is_same = origin.spec.environment.code == self._spec.environment.code and (same_stamps or same_digest)
        return is_same and origin.request.environment == self._request.environment

    # Finding the successes.

    def _has_to_wait(self) -> bool:
        client, request = self._client, self._request
        if any(not client.job(id).over for id in request.after):
            return True
        unfinished = (job for job in client.jobs() if not job.over) if request.options.stream and request.cache else ()
        return any(client.request(job).options.stream == request.options.stream for job in unfinished)

    def _gather(self, retried: JobStatus | None) -> None:
        jobs = [retried] if retried else [job for job in self._client.jobs() if self._is_alike(job)]
        seen: set[int] = set()
        for job in jobs:
            for task in self._client.tasks(job.id):
                repeated = task.id in seen  # A later job may have taken it from the cache.
                if handle_state(task)[0] == "ready" and not repeated and self._origin(task).fits:
                    seen.update([task.id] if len(jobs) > 1 else ())
                    invocation, started = invocation_of(task), task.finished - (task.seconds or 0)
                    success = _Success(task.id, started, task.finished, invocation.digest, invocation.sends)
                    self._successes.setdefault(self._key(invocation, self._own_variables(task)), []).append(success)
        for successes in self._successes.values():
            successes.reverse()

    def _is_alike(self, job: JobStatus) -> bool:
        ours, theirs = self._request, self._client.request(job)
        same_program = ours.target or tuple(ours.words[:1]) == tuple(theirs.words[:1])
        return (ours.folder, ours.target) == (theirs.folder, theirs.target) and bool(same_program) and not theirs.gang

    def _origin(self, task: TaskView) -> _Origin:
        client, id = self._client, job_of(task.id)
        if id not in self._origins:
            job = client.job(id)
            waits = [job.created]
            with contextlib.suppress(ClusterError):  # What it waited for may have been removed.
                waits += (client.job(earlier).finished for earlier in job.after)
                waits += (client.task(handle).finished for handle in task.inputs)
            request = client.request(job)  # A job that was away has only ever seen the files as they were submitted.
            origin = _Origin(job, request, client.spec(task), job.created if request.away else max(waits), fits=False)
            self._origins[id] = origin._replace(fits=self._job_holds(origin))
        return self._origins[id]

    # Comparing.

    def _own_variables(self, task: TaskView) -> list[str]:
        """Give an earlier task's values of the variables that differ between this job's tasks."""
        if not self._varying or self._request.is_command:
            return []
        variables = self._client.spec(task).environment.variables
        return [entry for entry in variables if entry.partition("=")[0] in self._varying]

    def _key(self, invocation: Invocation, variables: Sequence[str]) -> bytes:
        """Columns may change places. For a retry, a new row of 0.5 may also have made floats of a column."""
        arguments = json.loads(invocation.arguments or "[]", parse_float=_number if self._retrying else float)
        return call_key(
            0, pack((invocation.argv, json.dumps(arguments, sort_keys=True), invocation.outputs, variables))
        )

    def _job_holds(self, origin: _Origin) -> bool:
        ours, theirs = self._request, origin.request
        if (list(ours.variables), list(ours.data)) != (list(theirs.variables), list(theirs.data)):
            return False
        if max(self._upstream_changed, self._data_changed) > origin.began:
            return False
        if self._retrying:
            # What changed while the job ran may well have been its own doing, and has had its notice.
            stamps = ours.stamps if origin.began > origin.job.created else theirs.stamps
            named = [then.path for then in stamps if Stamp.of(then.path) not in theirs.stamps]
            inputs = (
                path for path in self._trees([*named, *ours.sends]) if os.path.isfile(path) and not _is_code(path)
            )
            return _last_change(inputs) <= origin.job.finished
        then = origin.spec.environment.code, theirs.environment, tuple(theirs.options.returns)
        if then != (self._spec.environment.code, ours.environment, tuple(ours.options.returns)):
            return False
        if theirs.digest:
            return theirs.digest == self.digest
        frozen = (path for path in self._shared_inputs if path.endswith(".py"))  # Hosts ran these as submitted.
        unchanged = max(_last_change(frozen), self._packages_changed) <= origin.job.created
        unchanged = unchanged and _last_change(self._shared_inputs) <= origin.began
        return unchanged and _all_exist(then.path for then in theirs.stamps)

    def _inputs_hold(self, task: Planned, success: _Success) -> bool:
        if success.digest and task.invocation.digest:
            return success.digest == task.invocation.digest
        began, paths = self._origins[job_of(success.id)].began, self._plan.inputs_of(task, folders=not self._retrying)
        if not self._retrying:
            return _all_exist(success.sends) and _last_change(self._trees(paths)) <= began
        changes = (_last_change([path]) for path in paths if not _is_code(path))
        return all(at <= began or success.started - 1 <= at <= success.finished for at in changes)

    def _outputs_hold(self, invocation: Invocation, success: _Success) -> bool:
        """Say whether a success's outputs are there, and for the cache, whether nothing has touched them."""
        outputs = [out for out in anchored(invocation.outputs, self._request.folder) if out.role == REQUIRED]
        attached = self._client.attachments(success.id, MATCHED) if any(out.glob for out in outputs) else {}
        matched = [each.path for each in attached[max(attached)]] if attached else []
        for output in outputs:
            paths = [path for path in matched if covers(output, path)] or existing(output)
            if not paths or not _all_exist(paths):
                return False
            # A file under a glob may land only when the tasks that share it have ended.
            landed = self._origins[job_of(success.id)].job.finished if output.glob else success.finished
            if not self._retrying and _last_change(project.paths_in(paths, project.EVERYTHING)) > landed:
                return False
        return True

    @functools.cached_property
    def _shared_inputs(self) -> list[str]:
        """These are the files that all tasks name, and a command's code. A function's is frozen, and compared so."""
        request = self._request
        paths = set(self._trees([*self._plan.named.shared_inputs(folders=True), *request.sends]))
        if request.is_command and not project.is_personal(request.folder):
            paths.update(path for path in project.paths_in([request.folder]) if path.endswith(_CODE_ENDINGS))
        return sorted(paths)

    @functools.cached_property
    def _upstream_changed(self) -> float:
        """This is when a task of the jobs that this one comes after last ran."""
        return max((task.finished for id in self._request.after for task in self._client.tasks(id)), default=0)

    @functools.cached_property
    def _data_changed(self) -> float:
        with contextlib.suppress(OSError):
            paths = [data.path for data in self._request.data]
            links = [os.lstat(link).st_ctime for path in paths for link in project.through_links(path)]
            return max([0.0, *links, *(found.st_ctime for path in paths for _, found in entries(path))])
        return float("inf")

    @functools.cached_property
    def _packages_changed(self) -> float:
        installed = _last_change(each.metadata for each in self._packages)
        return max([installed, *(at / 1e9 for each in self._packages for _, _, at in each.edits())])

    def _shared_digest(self) -> str:
        data = [fingerprint(each.path) for each in self._request.data]
        packages = [(str(each), each.identity()) for each in self._packages]
        return call_key(0, pack((self._digest(self._shared_inputs), data, packages))).hex()

    def _trees(self, paths: Iterable[str]) -> Iterator[str]:
        """Give all that is in these inputs. If one is the project's folder, that is less what the project ignores."""
        for path in paths:
            yield from project.paths_in([path], project.PROJECT if path == self._request.folder else project.NO_CACHES)

    def _digest(self, paths: Iterable[str]) -> str:
        return call_key(0, pack([(path, self._digest_of(path)) for path in sorted(paths)])).hex()


def _number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _is_code(path: str) -> bool:
    """Tell a program from its input: by its name, or by its being executable and having no extension."""
    return path.endswith(_CODE_ENDINGS) or (not os.path.splitext(path)[1] and os.access(path, os.X_OK))


def _all_exist(paths: Iterable[str]) -> bool:
    return all(map(os.path.lexists, paths))


def _last_change(paths: Iterable[str]) -> float:
    times = [0.0]
    for path in paths:
        with contextlib.suppress(OSError):
            times += os.lstat(path).st_ctime, os.stat(path).st_ctime
    return max(times)


def _content_digest(path: str) -> str:
    import hashlib

    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
