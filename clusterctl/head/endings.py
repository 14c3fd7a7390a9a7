"""A job that nobody waits for has its results saved by a command, which the head runs when the job is over."""

import contextlib
import os
import subprocess
from collections.abc import Sequence

from clusterctl.base import processes
from clusterctl.base.files import private_folder, replacing
from clusterctl.core.scheduler import Saving, Scheduler
from clusterctl.head.host import Host
from clusterctl.protocol.codec import Malformed, pack, unpack


class Endings:
    """Each command is kept in a file until it has ended, so that a new head runs those that the last one did not."""

    def __init__(self, host: Host, core: Scheduler) -> None:
        self._host = host
        self._core = core
        self._view = core.view
        self._folder = host.folder.endings
        self._waiting = {int(path.name) for path in self._folder.glob("[0-9]*")}
        self._running: set[int] = set()
        for job in sorted(self._waiting):
            core.handle(Saving(job, pending=True))

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, job: int, words: Sequence[str]) -> None:
        with replacing(private_folder(self._folder) / str(job)) as file:
            file.write(pack([*words, str(job)]))
        self._waiting.add(job)
        self._core.handle(Saving(job, pending=True))

    def step(self) -> None:
        """Start the commands of the jobs that are over."""
        for job in [job for job in self._waiting if not self._view.is_active(job)] if self._waiting else ():
            self._waiting.remove(job)
            self._running.add(job)
            wanted = (row := self._view.job(job)) is not None and row.listed
            self._start(job, wanted)

    def _start(self, job: int, wanted: bool) -> None:
        def on_ended(_: object) -> None:
            self._running.remove(job)
            self._core.handle(Saving(job, pending=False))

        self._host.loop.in_thread(lambda: self._run(job, wanted), on_ended)

    def _run(self, job: int, wanted: bool) -> None:
        path, cluster = self._folder / str(job), self._host.folder
        with contextlib.suppress(OSError, Malformed):
            if wanted:
                words = [*unpack(path.read_bytes(), Sequence[str]), "--cluster", cluster.name]  # type: ignore[type-abstract]
                variables = {**os.environ, "CLUSTERCTL_HOME": str(cluster.path.parent.parent)}
                quiet = subprocess.DEVNULL  # Its stderr is the head's log.
                subprocess.run(processes.command("cli", *words), env=variables, stdin=quiet, stdout=quiet)
            path.unlink()
