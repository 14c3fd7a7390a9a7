"""Each node as a Slurm job, on a disk that it shares with the head.

The controller is shared with everyone else, and may be slow or away. So a job writes its own start and end to a file,
and all nodes share one `squeue`, asked less and less often. An `sbatch` that timed out may still have gone through, so
a job is known by its name and not by the id that `sbatch` gave. A node keeps one job, and any other is cancelled.
"""

import contextlib
import os
import re
import shlex
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from clusterctl.base import processes
from clusterctl.base.files import private_folder, replacing, size_of, tail
from clusterctl.launch.agent_client import evaluating, program
from clusterctl.launch.folders import JOB_ENDED, JOB_STARTED, NodeConfig, NodeFolder
from clusterctl.launch.launcher import Ended, HeadAccess, LaunchError, LaunchStep
from clusterctl.protocol.stored import NodeSpec

T = TypeVar("T")
# The controller is shared with everyone else. The pause between two listings doubles while nothing changes.
FIRST_LISTING_SECONDS, LONGEST_LISTING_SECONDS = 2.0, 60.0
# A job leaves its own news in a file, which is looked at this often.
POLL_SECONDS = 0.25
# A controller that does not answer is asked this many times, with a pause that doubles from this.
TRIES, FIRST_RETRY_SECONDS = 5, 1.0
# A node gets this much notice of its time limit. Slurm may give up to a minute more.
WARNING_SECONDS = 60
# By default Slurm itself waits 30 s between SIGTERM and SIGKILL.
CANCEL_SECONDS = 45.0
TOOL_SECONDS = 60.0

_OVER = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
_IS_BUSY = re.compile(
    r"timed out|did not finish within|unable to contact|temporar|zero bytes|connection|transport", re.I
)
# sbatch passes its caller's variables on. Those of a job that we are in ourselves would be taken for the new job's.
_INHERITED = re.compile(r"SLURMD?_(?!CONF|CLUSTERS$|JWT$)|(CUDA|ROCR)_VISIBLE_DEVICES$")
_SETS_CPUS = re.compile(r"-[cn]|--(cpus-per|ntasks|mincpus|exclusive)")
# Slurm does not hide the GPUs that it hands out from a job that was given none, which would then use other people's.
# Any other job sees what a plain batch job does. An empty CUDA_VISIBLE_DEVICES would hide AMD's cards from it too.
_HIDE_OTHERS_GPUS = """\
if [ -z "$CUDA_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES$SLURM_JOB_GPUS${SLURM_GPUS_ON_NODE#0}" ]; then
    case $(sinfo --noheader --all --nodes="$SLURMD_NODENAME" --format=%G) in
        "" | *gpu*) export CUDA_VISIBLE_DEVICES= ;;
    esac
fi"""


class SlurmJob(NamedTuple):
    """One line of `squeue`."""

    id: str
    state: str
    reason: str
    name: str


class QueueListing:
    """The user's jobs on one Slurm cluster, from an `squeue` that all nodes share."""

    def __init__(self) -> None:
        self._lock = threading.Semaphore()
        self._taken = float("-inf")
        self._jobs: list[SlurmJob] = []
        self._problem = ""

    def jobs(self, where: list[str], since: float, step: LaunchStep) -> list[SlurmJob]:
        """Return the jobs as they were at some time after `since`."""
        with step.holding(self._lock):
            if self._taken <= since:
                began = time.monotonic()
                options = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r|%j"]
                try:
                    lines = run_tool(step, "squeue", *where, *options).splitlines()
                    self._jobs = [SlurmJob(*line.split("|", 3)) for line in lines if line.count("|") >= 3]
                    self._problem = ""
                except LaunchError as error:
                    step.pause()  # If this node was only interrupted, the others must not take that for the answer.
                    self._problem = error.detail
                self._taken = began
            if self._problem:
                raise step.failure(self._problem)
            return self._jobs


_listings: dict[tuple[str, ...], QueueListing] = {}


def variables() -> dict[str, str]:
    """Give the variables for Slurm's tools, without the user's default filters, which would hide our jobs from us."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("SQUEUE_", "SCANCEL_", "SRUN_")) or _INHERITED.match(name))
    }


def run_tool(step: LaunchStep, *command: str) -> str:
    done = step.run(command, TOOL_SECONDS, variables())
    if done.returncode:
        raise step.failure(done.stderr or f"{command[0]} failed")
    return done.stdout


def has_ended(job: str) -> bool:
    """Say whether Slurm confirms that a job is over. It soon forgets one that is."""
    try:
        state = run_tool(LaunchStep(), "squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").strip()
    except LaunchError as error:
        return "Invalid job id" in error.detail
    return state in (*_OVER, "COMPLETING", "")


def node_config(spec: NodeSpec, folder: NodeFolder, attachment: HeadAccess) -> NodeConfig:
    """Complete the configuration of a node that shares the head's disk, and dials it over the network."""
    host = spec.head_address or socket.gethostname()
    head = f"tcp://{f'[{host}]' if ':' in host else host}:{attachment.listen(True)}"
    return attachment.config._replace(head=head, listen="", cache=str(folder.path / "cache" / "files"))


def remove_cache(folder: NodeFolder) -> None:
    shutil.rmtree(folder.path / "cache", ignore_errors=True)


def write_script(spec: NodeSpec, folder: NodeFolder, id: str = "$SLURM_JOB_ID", first: Sequence[str] = ()) -> Path:
    """Write the script that runs those lines first, and then the node. It tells of its start under that id."""
    python, *arguments = processes.command("node", str(folder.path), python=spec.python or sys.executable)

    def tell(news: str) -> str:
        return f'echo "{id}" {news} > {shlex.quote(str(folder.allocation))}'

    give_up = f'{{ echo "the setup exited with status $?" >&2; {tell(JOB_ENDED)}; exit 1; }}'
    lines = ["#!/bin/bash -l" if spec.setup else "#!/bin/sh", *first, _HIDE_OTHERS_GPUS]
    if spec.setup:
        lines.append(f"{evaluating(spec.setup)} || {give_up}")
    lines.append(tell(JOB_STARTED))
    lines.append(f"export {processes.MARK}={shlex.quote(folder.mark)}")
    lines.append(f"exec {program(python)} {shlex.join(arguments)}\n")
    with replacing(script := private_folder(folder.path) / "job.sh") as file:
        file.write(os.fsencode("\n".join(lines)))
    return script


def _patiently(step: LaunchStep, ask: Callable[[], T]) -> T:
    """Ask the controller again while it is only busy or away."""
    for doublings in range(TRIES - 1):
        try:
            return ask()
        except LaunchError as error:
            if not _IS_BUSY.search(error.detail):
                raise
        step.pause(FIRST_RETRY_SECONDS * 2**doublings)
    return ask()


def _request(spec: NodeSpec, step: LaunchStep) -> list[str]:
    """Return the options of sbatch that say what to allocate. Of two that disagree, it takes the later."""
    try:
        theirs = shlex.split(spec.slurm or "")
    except ValueError as error:
        raise step.failure(f"the options for sbatch do not parse: {str(error).lower()}") from None
    defaults = [f"--signal=B:USR1@{WARNING_SECONDS}", f"--chdir={os.path.expanduser('~')}"]
    if spec.workers and not any(map(_SETS_CPUS.match, theirs)):
        defaults.append(f"--cpus-per-task={spec.workers}")
    return [*defaults, *theirs, "--nodes=1"]


def forecast(spec: NodeSpec, step: LaunchStep) -> str:
    """Return Slurm's forecast for the node's job, without submitting it."""
    sbatch = step.run(["sbatch", *_request(spec, step), "--test-only", "--wrap=true"], TOOL_SECONDS)
    if sbatch.returncode:
        raise step.failure(sbatch.stderr)
    return sbatch.stderr.removeprefix("sbatch: ")


class SlurmLauncher:
    """Knows its job by a name with the cluster's id, and so finds one whose number was never noted."""

    def __init__(self, spec: NodeSpec, cluster: str, folder: Path) -> None:
        self.spec = spec
        self.cluster = cluster
        self.folder = NodeFolder(folder, cluster, spec.name)
        self._job_name = f"clusterctl-{spec.name}-{cluster}"
        self._job_id_file = folder / "job"  # It has the id, and after `;` any other Slurm cluster that has the job.
        self._interrupted = threading.Event()
        self._step = LaunchStep()
        self._job = ""
        self._attached = 0.0
        self._log_start = 0

    def attach(self, attachment: HeadAccess) -> None:
        self._interrupted.clear()
        step = self._step = LaunchStep(attachment.progress, self._interrupted)
        if not attachment.only_watch:
            with step.reporting():
                private_folder(self.folder.path)
                step.begin("asking Slurm", pending=True)
                self.folder.write_config(node_config(self.spec, self.folder, attachment))
                self._log_start, replace = size_of(self.folder.log), attachment.replace
                self._job = _patiently(step, lambda: self._find(replace, step) or self._submit(step))
        self._attached = time.monotonic()

    def watch(self) -> Ended:
        """A node says itself when it starts and ends, so the controller is asked only for what else may happen."""
        job, since = SlurmJob(self._job, "PENDING", "None", ""), self._attached
        pause, due, has_started = FIRST_LISTING_SECONDS, 0.0, False
        while not self._interrupted.is_set():
            news, now = self.folder.allocation_news(self._job), time.monotonic()
            if news == JOB_ENDED:
                return Ended(self._exit_reason(None), exited=True)
            if news and not has_started:
                job, since, has_started = job._replace(state="RUNNING"), now, True
            if now >= due:
                with contextlib.suppress(LaunchError):  # Jobs carry on while their controller is away.
                    listed = self._own(self._jobs(since, self._step), self._step)
                    if not listed or listed.state in _OVER or listed.state == "COMPLETING":
                        return Ended(self._exit_reason(listed), exited=True)
                    if listed.state != job.state:
                        pause = FIRST_LISTING_SECONDS
                    job = listed
                since = time.monotonic()  # Any listing that another node takes from now on will do next time.
                due, pause = since + pause, min(2 * pause, LONGEST_LISTING_SECONDS)
            self._step.begin(_stage(job, has_started), pending=not (has_started and job.state == "RUNNING"))
            self._interrupted.wait(POLL_SECONDS)
        return Ended("interrupted", exited=False)

    def interrupt(self) -> None:
        self._interrupted.set()

    def stop(self) -> None:
        if not self.folder.config.exists():
            return  # Nothing is submitted before this is written.
        step = LaunchStep()
        step.begin("cancelling the job")
        with step.reporting():
            if left := _patiently(step, lambda: self._cancel(self._unfinished(time.monotonic(), step), step)):
                raise step.failure(f"Slurm job {left[0].id} is still {left[0].state} after {CANCEL_SECONDS:.0f} s")
            self.folder.clear()
            remove_cache(self.folder)
            self.folder.config.unlink(missing_ok=True)

    def _find(self, replace: bool, step: LaunchStep) -> str:
        """Return the id of a job that will do, which an sbatch that timed out may have left, or else clear the way."""
        jobs = self._unfinished(time.monotonic(), step)
        for job in jobs:
            has_ended = job.state == "COMPLETING" or self.folder.allocation_news(job.id) == JOB_ENDED
            # One that is queued, booting or suspended cannot be hung, and would lose its place.
            if not has_ended and not (replace and job.state == "RUNNING"):
                return job.id
        self._cancel(jobs, step)
        self.folder.clear()
        self._log_start = size_of(self.folder.log)
        return ""

    def _own(self, jobs: list[SlurmJob], step: LaunchStep) -> SlurmJob | None:
        """Pick out the node's job. An sbatch that timed out may have gone through even after it was looked for."""
        live = [job for job in jobs if job.state not in _OVER and job.state != "COMPLETING"]
        if len(live) > 1:
            live.sort(key=lambda job: (not self.folder.allocation_news(job.id), job.state == "PENDING", int(job.id)))
            self._job = live[0].id
            run_tool(step, "scancel", *self._where(), *(job.id for job in live[1:]))
        return next((job for job in jobs if job.id == self._job), None)

    def _submit(self, step: LaunchStep) -> str:
        """Submit the node's job and return its id."""
        log = str(self.folder.log).replace("%", "%%")
        fixed = ["--parsable", "--no-requeue", f"--job-name={self._job_name}"]
        fixed += [f"--output={log}", f"--error={log}", "--open-mode=append"]
        script = write_script(self.spec, self.folder)
        # This is never interrupted, since a job might then appear after `stop` had looked for it.
        uninterruptible = LaunchStep()
        uninterruptible.begin(step.stage)
        answer = run_tool(uninterruptible, "sbatch", *_request(self.spec, step), *fixed, str(script))
        if not (job_id := re.search(r"(?m)^([0-9]+)(;\S+)?$", answer)):
            raise step.failure("sbatch gave no job id")
        with replacing(self._job_id_file) as file:
            file.write(job_id[0].encode())
        return job_id[1]

    def _cancel(self, jobs: list[SlurmJob], step: LaunchStep) -> list[SlurmJob]:
        """Cancel the jobs and return those that outlast the wait. Only the listing tells."""
        try:
            if jobs:
                run_tool(step, "scancel", *self._where(), *(job.id for job in jobs))
        except LaunchError as error:  # It also complains of a job that has just ended by itself.
            if _IS_BUSY.search(error.detail):
                raise
        cancelled, pause = time.monotonic(), POLL_SECONDS
        while jobs and time.monotonic() < cancelled + CANCEL_SECONDS:
            step.pause(pause)
            jobs, pause = self._unfinished(time.monotonic() - pause, step), min(2 * pause, 2 * FIRST_LISTING_SECONDS)
        return jobs

    def _where(self) -> list[str]:
        """Return the option that names the Slurm cluster that has the job, if that is not the default one."""
        cluster = tail(self._job_id_file).partition(";")[2]
        return [f"--clusters={cluster}"] if cluster else []

    def _jobs(self, since: float, step: LaunchStep) -> list[SlurmJob]:
        where = self._where()
        listing = _listings.setdefault(tuple(where), QueueListing())
        return [job for job in listing.jobs(where, since, step) if job.name == self._job_name]

    def _unfinished(self, since: float, step: LaunchStep) -> list[SlurmJob]:
        return [job for job in self._jobs(since, step) if job.state not in _OVER]

    def _exit_reason(self, job: SlurmJob | None) -> str:
        state = f" ({job.state})" if job and job.state in _OVER else ""
        return f"Slurm job {self._job} ended{state}\n{tail(self.folder.log, start=self._log_start)}".strip()


def _stage(job: SlurmJob, has_started: bool) -> str:
    if job.state == "PENDING":
        return f"pending: {'not yet scheduled' if job.reason == 'None' else job.reason}"
    if job.state == "RUNNING":
        return "starting the node" if has_started else "running the setup"
    return "its machine is booting" if job.state == "CONFIGURING" else f"{job.state.lower()} by Slurm"
