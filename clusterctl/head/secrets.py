"""The head keeps each job's secrets outside the record, in a file that lasts until the job is over."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from clusterctl.base.files import private_folder, remove, replacing
from clusterctl.core.scheduler import Scheduler
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import Spec


class Secrets:
    """The files let a new head go on with the jobs."""

    def __init__(self, folder: Path, core: Scheduler) -> None:
        self._folder = folder
        self._view = core.view
        self.by_job: dict[int, Sequence[str]] = {}
        for path in folder.glob("[0-9]*"):
            self.by_job[int(path.name)] = ()
            with contextlib.suppress(OSError, Malformed):  # Its tasks then fail, and say what they lack.
                self.by_job[int(path.name)] = unpack(path.read_bytes(), Sequence[str])  # type: ignore[type-abstract]

    def add(self, job: int, secrets: Sequence[str]) -> None:
        with replacing(private_folder(self._folder) / str(job)) as file:
            file.write(pack(secrets))
        self.by_job[job] = secrets

    def filled_in(self, spec: Spec) -> Spec:
        """Give a spec as a node needs it. Children have the secrets of the job that they descend from."""
        return spec._replace(secrets=secrets) if (secrets := self.by_job.get(spec.family)) else spec

    def step(self) -> None:
        """Forget the secrets of the jobs that are over."""
        for job in [job for job in self.by_job if not self._view.is_active(job)]:
            del self.by_job[job]
            remove(self._folder / str(job))
