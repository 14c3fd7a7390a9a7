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
from clusterctl.transport.coroutines import Coroutine, Coroutines, Future, run_in_thread


class Endings:
    """Each ending is kept in a file until it has run, so that a new head runs those that the last one did not."""

    def __init__(self, host: Host, core: Scheduler, coroutines: Coroutines) -> None:
        self._host = host
        self._core = core
        self._view = core.view
        self._folder = host.folder.endings
        self._waiting: dict[int, Future[None]] = {}  # Each has the writing of its file.
        self._running: set[int] = set()
        self._scripted: set[int] = set()  # These have come as far as their `--on-done`.
        self._coroutines = coroutines
        written: Future[None] = Future()
        written.set(None)
        for job in sorted(int(path.name) for path in self._folder.glob("[0-9]*")):
            self._expect(job, written)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, job: int, ending: Ending) -> Coroutine[None]:
        def write() -> None:
            with replacing(private_folder(self._folder) / str(job)) as file:
                file.write(pack(ending))

        written: Future[None] = Future()
        self._host.loop.in_thread(write, written.set)
        self._expect(job, written)
        return written.wait()

    def let_go(self) -> None:
        """Forget the scripts that still run, which end with the cluster, so that no later head starts them again."""
        for job in self._scripted:
            remove(self._folder / str(job))

    def on_ended(self, job: int) -> None:
        """Start the ending of a job whose end is recorded."""
        if written := self._waiting.pop(job, None):
            self._running.add(job)
            self._coroutines.start(self._end(job, self._view.job(job), written))

    def _expect(self, job: int, written: Future[None]) -> None:
        self._waiting[job] = written
        self._core.note_saving(job, pending=True)
        if not self._view.is_active(job):
            self.on_ended(job)

    def _end(self, id: int, job: JobRow | None, written: Future[None]) -> Coroutine[None]:
        path, ending, loop = self._folder / str(id), Ending(), self._host.loop
        with contextlib.suppress(OSError, Malformed):
            yield from written.wait()
            if job and job.listed:
                ending = unpack((yield from run_in_thread(loop, path.read_bytes)), Ending)
            if ending.words:
                yield from self._run(processes.command("cli", *ending.words, str(id)), Ending(), {})
        self._core.note_saving(id, pending=False)
        self._scripted.add(id)
        if job and ending.script and (problem := (yield from self._run_script(job, ending))):
            self._core.announce(HEAD, f"--on-done of job {id} {problem}")
        yield from run_in_thread(loop, lambda: remove(path))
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
