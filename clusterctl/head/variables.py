"""The head keeps the variables that follow a job as it does secrets: outside the record, and only while needed."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from clusterctl.base.files import private_folder, remove, replacing
from clusterctl.core.scheduler import Scheduler
from clusterctl.environments.variables import for_hosts
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.ids import job_of, task_id
from clusterctl.protocol.stored import Spec


class Variables:
    """Each job's sets of variables, by number. Their files let a new head go on, so a `private` cluster has none."""

    def __init__(self, folder: Path, core: Scheduler, private: bool) -> None:
        self._folder = folder
        self._view = core.view
        self._is_private = private
        self._ids: dict[int, dict[Sequence[str], int]] = {}
        self._sets: dict[tuple[int, int], Sequence[str]] = {}
        self._for_hosts: dict[tuple[int, int], Sequence[str]] = {}
        for path in folder.glob("[0-9]*"):
            job, id = map(int, path.name.split("."))
            inherited: Sequence[str] = ()
            with contextlib.suppress(OSError, Malformed):  # Its tasks then fail, and say what they lack.
                inherited = unpack(path.read_bytes(), Sequence[str])  # type: ignore[type-abstract]
            self._ids.setdefault(job, {})[inherited] = id
            self._sets[job, id] = inherited

    def taken_out(self, job: int, spec: Spec) -> Spec:
        """Give a client's spec as it is to be recorded."""
        if not (inherited := spec.environment.inherited):
            return spec
        ids = self._ids.setdefault(job, {})
        if inherited not in ids:
            # A node knows a set by its family and number, so the number of a child's set says which job's it is.
            start = task_id(job, 0) if self._view.ancestors(job) else 0
            id = ids[inherited] = max(ids.values(), default=start) + 1
            self._sets[job, id] = inherited
            if not self._is_private:
                with contextlib.suppress(OSError), replacing(private_folder(self._folder) / f"{job}.{id}") as file:
                    file.write(pack(inherited))
        return spec._replace(environment=spec.environment._replace(inherited=(), inherited_id=ids[inherited]))

    def filled_in(self, spec: Spec, node: str) -> Spec:
        """Give a spec as that node needs it. Children that bring no variables have their parent's."""
        environment, is_host = spec.environment, self._view.node(node).remote
        key = job_of(environment.inherited_id) or spec.family, environment.inherited_id
        if environment.inherited:  # It belongs to no job.
            inherited = for_hosts(environment.inherited) if is_host else environment.inherited
        elif key not in self._sets:
            return spec
        elif not is_host:
            inherited = self._sets[key]
        else:
            inherited = self._for_hosts[key] = self._for_hosts.get(key) or for_hosts(self._sets[key])
        return spec._replace(environment=environment._replace(inherited=inherited))

    def step(self) -> None:
        """Forget those of jobs that are over, unless a kept child is unfinished or a value may be computed again."""
        view = self._view
        if over := {job for job in self._ids if not view.is_active(job)}:
            needed = (spec for spec in view.specs() if spec.options.pure or view.is_active(job_of(spec.id)))
            over -= {job_of(id) for spec in needed for id in (spec.id, *spec.ancestors)}
        for job in over:
            for id in self._ids.pop(job).values():
                del self._sets[job, id]
                self._for_hosts.pop((job, id), None)
                remove(self._folder / f"{job}.{id}")
