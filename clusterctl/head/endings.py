"""When a job is over, the head runs the command that saves its results if nobody waits for it, and its `--on-done`."""

import contextlib
import os
import subprocess

from clusterctl.base import processes
from clusterctl.base.files import private_folder, remove, replacing
from clusterctl.core.rows import JobRow, job_state
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.host import Host
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import HEAD, Ending
from clusterctl.transport.coroutines import Coroutine, Coroutines, run_in_thread


class Endings:
    """Each ending is kept in a file until it has run, so that a new head runs those that the last one did not."""

    def __init__(self, host: Host, core: Scheduler) -> None:
        self._host = host
        self._core = core
        self._view = core.view
        self._folder = host.folder.endings
        self._waiting = {int(path.name) for path in self._folder.glob("[0-9]*")}
        self._running: set[int] = set()
        self._scripted: set[int] = set()  # These have come as far as their `--on-done`.
        self._coroutines = Coroutines()
        for job in sorted(self._waiting):
            core.note_saving(job, pending=True)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, job: int, ending: Ending) -> None:
        with replacing(private_folder(self._folder) / str(job)) as file:
            file.write(pack(ending))
        self._waiting.add(job)
        self._core.note_saving(job, pending=True)

    def let_go(self) -> None:
        """Forget the scripts that still run, which end with the cluster, so that no later head starts them again."""
        for job in self._scripted:
            remove(self._folder / str(job))

    def step(self) -> None:
        """Start the endings of the jobs that are over, and go on with those that have begun."""
        for job in [job for job in self._waiting if not self._view.is_active(job)] if self._waiting else ():
            self._waiting.remove(job)
            self._running.add(job)
            self._coroutines.start(self._end(job, self._view.job(job)))
        self._coroutines.step()

    def _end(self, id: int, job: JobRow | None) -> Coroutine[None]:
        path, ending = self._folder / str(id), Ending()
        with contextlib.suppress(OSError, Malformed):
            if job and job.listed:
                ending = unpack(path.read_bytes(), Ending)
            if ending.words:
                yield from self._run(processes.command("cli", *ending.words, str(id)), Ending(), {})
        self._core.note_saving(id, pending=False)
        self._scripted.add(id)
        if job and ending.script and (problem := (yield from self._run_script(job, ending))):
            self._core.announce(HEAD, f"--on-done of job {id} {problem}")
        remove(path)
        self._running.remove(id)
        self._scripted.remove(id)

    def _run_script(self, job: JobRow, ending: Ending) -> Coroutine[str]:
        """Run `--on-done`, and say how it failed if it did."""
        told = {"JOB": str(job.id), "JOB_NAME": job.name, "JOB_STATE": job_state(job.counts, job.open)}
        try:
            status = yield from self._run(["/bin/sh", "-c", ending.script], ending, told)
        except OSError as error:
            return f"could not start: {error}"
        return processes.describe_exit(status) if status else ""

    def _run(self, argv: list[str], ending: Ending, told: dict[str, str]) -> Coroutine[int]:
        """Run a command that uses this cluster. It prints to the head's log, except for the table of `results`."""
        cluster = self._host.folder
        told = {"HOME": str(cluster.path.parent.parent), "CLUSTER": cluster.name, **told}
        variables = {**os.environ, **dict(variable.partition("=")[::2] for variable in ending.variables)}
        variables |= {f"CLUSTERCTL_{name}": value for name, value in told.items()}

        def run() -> int:
            folder = ending.folder if os.path.isdir(ending.folder) else os.path.expanduser("~")
            quiet, stdout = subprocess.DEVNULL, None if ending.script else subprocess.DEVNULL
            return subprocess.call(argv, cwd=folder, env=variables, stdin=quiet, stdout=stdout, start_new_session=True)

        return run_in_thread(self._host.loop, run)
