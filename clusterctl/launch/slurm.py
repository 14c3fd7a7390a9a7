"""This module starts each node as a Slurm job, on a disk that it shares with the head."""

import os
import re
import shlex
import shutil
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from clusterctl.base import processes
from clusterctl.base.files import private_folder, replacing, size_of, tail
from clusterctl.launch.agent_client import evaluating, program
from clusterctl.launch.bundles import requirements_here
from clusterctl.launch.folders import NodeFolder
from clusterctl.launch.launcher import Attachment, Ended, LaunchError, LaunchStep
from clusterctl.protocol.model import NodeSpec

# One listing serves all nodes for this long, because the controller is shared with everyone else.
LISTING_SECONDS = 2.0
POLL_SECONDS = 0.25
# A node gets this much notice of its time limit. Slurm may give up to a minute more.
WARNING_SECONDS = 60
# By default Slurm itself waits 30 s between SIGTERM and SIGKILL.
CANCEL_SECONDS = 45.0
TOOL_SECONDS = 60.0

_OVER = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
_SETS_CPUS = re.compile(r"-[cn]|--(cpus-per|ntasks|mincpus|exclusive)")


class SlurmJob(NamedTuple):
    """This is one line of `squeue`."""

    id: str
    state: str
    reason: str
    name: str


class QueueListing:
    """This lists the user's jobs on one Slurm cluster, from an `squeue` that all nodes share."""

    def __init__(self) -> None:
        self._lock = threading.Semaphore()
        self._taken = float("-inf")
        self._jobs: list[SlurmJob] = []
        self._problem = ""

    def jobs(self, where: list[str], since: float, step: LaunchStep) -> list[SlurmJob]:
        """Return the jobs as they were at some time after `since`."""
        with step.holding(self._lock):
            if self._taken < since:
                began = time.monotonic()
                options = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r|%j"]
                squeue = step.run(["squeue", *where, *options], TOOL_SECONDS, _environment())
                self._jobs = [
                    SlurmJob(*line.split("|", 3)) for line in squeue.stdout.splitlines() if line.count("|") >= 3
                ]
                self._problem = (squeue.stderr or "squeue failed") if squeue.returncode else ""
                self._taken = began
            if self._problem:
                raise step.failure(self._problem)
            return self._jobs


_listings: dict[tuple[str, ...], QueueListing] = {}


def _environment() -> dict[str, str]:
    """Return our variables without the user's default filters, which would hide our jobs from us."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}


def _request(spec: NodeSpec, step: LaunchStep) -> list[str]:
    """Return the options of sbatch that say what to allocate. Of two that disagree, it takes the later."""
    try:
        theirs = shlex.split(spec.slurm or "")
    except ValueError as error:
        raise step.failure(f"the options for sbatch do not parse: {str(error).lower()}") from None
    defaults = [f"--signal=B:USR1@{WARNING_SECONDS}"]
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
    """This launcher knows its job by a name with the cluster's id, so it finds one whose number was never noted."""

    def __init__(self, spec: NodeSpec, cluster: str, folder: Path, wheels: Path) -> None:
        self.spec = spec
        self.cluster = cluster
        self.folder = NodeFolder(folder, cluster, spec.name)
        self._job_name = f"clusterctl-{spec.name}-{cluster}"
        self._job_id_file = folder / "job"  # It has the id, and after `;` any other Slurm cluster that has the job.
        self._cache = folder / "cache"
        self._wheels = wheels
        self._interrupted = threading.Event()
        self._step = LaunchStep()
        self._job = ""
        self._attached = 0.0
        self._log_start = 0

    def attach(self, attachment: Attachment) -> None:
        self._interrupted.clear()
        step = self._step = LaunchStep(attachment.progress, self._interrupted)
        with step.reporting():
            private_folder(self.folder.path)
            # Compute nodes are taken to be like the login node.
            packages = requirements_here(self.spec, self.cluster, self._wheels, step)
            step.begin("asking Slurm")
            head = f"tcp://{socket.gethostname()}:{attachment.listen(True)}"
            config = attachment.config._replace(
                head=head, listen="", cache=str(self._cache / "files"), packages=packages
            )
            self.folder.write_config(config)
            jobs = self._unfinished(time.monotonic(), step)
            # A job that has yet to start cannot be hung, and replacing it would lose its place in the queue.
            usable = [job for job in jobs if job.state != "COMPLETING"]
            kept = [job for job in usable if job.state == "PENDING" or not attachment.replace]
            if not kept:
                self._cancel(jobs, step)
                self.folder.clear()
            self._log_start = size_of(self.folder.log)
            self._job = kept[0].id if kept else self._submit(step)
            self._attached = time.monotonic()

    def watch(self) -> Ended:
        while not self._interrupted.is_set():
            try:
                jobs = self._jobs(max(self._attached, time.monotonic() - LISTING_SECONDS), self._step)
            except LaunchError:
                pass  # Jobs carry on while their controller is away.
            else:
                job = next((job for job in jobs if job.id == self._job), None)
                if not job or job.state in _OVER or job.state == "COMPLETING":
                    return Ended(self._exit_reason(job), exited=True)
                self._step.begin(_stage(job), pending=job.state == "PENDING")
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
            if left := self._cancel(self._unfinished(time.monotonic(), step), step):
                raise step.failure(f"Slurm job {left[0].id} is still {left[0].state} after {CANCEL_SECONDS:.0f} s")
            self.folder.clear()
            shutil.rmtree(self._cache, ignore_errors=True)
            self.folder.config.unlink(missing_ok=True)

    def _submit(self, step: LaunchStep) -> str:
        """Submit the node's job and return its id."""
        log = str(self.folder.log).replace("%", "%%")
        fixed = ["--parsable", "--no-requeue", f"--job-name={self._job_name}"]
        fixed += [f"--output={log}", f"--error={log}", "--open-mode=append"]
        script = self.folder.path / "job.sh"
        with replacing(script) as file:
            file.write(os.fsencode(self._script()))
        # This is never interrupted, since a job might then appear after `stop` had looked for it.
        uninterruptible = LaunchStep()
        uninterruptible.begin(step.stage)
        sbatch = uninterruptible.run(["sbatch", *_request(self.spec, step), *fixed, str(script)], TOOL_SECONDS)
        job_id = re.search(r"(?m)^([0-9]+)(;\S+)?$", sbatch.stdout)
        if sbatch.returncode or not job_id:
            raise step.failure(sbatch.stderr or "sbatch gave no job id")
        with replacing(self._job_id_file) as file:
            file.write(job_id[0].encode())
        return job_id[1]

    def _script(self) -> str:
        python, *arguments = processes.command("node", str(self.folder.path), python=self.spec.python or sys.executable)
        setup = self.spec.setup
        give_up = '{ echo "the setup exited with status $?" >&2; exit 1; }'
        lines = ["#!/bin/bash -l", f"{evaluating(setup)} || {give_up}"] if setup else ["#!/bin/sh"]
        lines.append(f"export {processes.MARK}={shlex.quote(self.folder.mark)}")
        lines.append(f"exec {program(python)} {shlex.join(arguments)}\n")
        return "\n".join(lines)

    def _cancel(self, jobs: list[SlurmJob], step: LaunchStep) -> list[SlurmJob]:
        """Cancel the jobs and return those that outlast the wait. Only the listing tells, as scancel never fails."""
        if jobs:
            step.run(["scancel", *self._where(), *(job.id for job in jobs)], TOOL_SECONDS, _environment())
        cancelled = time.monotonic()
        while jobs and time.monotonic() < cancelled + CANCEL_SECONDS:
            step.pause(POLL_SECONDS)
            jobs = self._unfinished(time.monotonic() - POLL_SECONDS, step)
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


def _stage(job: SlurmJob) -> str:
    if job.state == "PENDING":
        return f"pending: {'not yet scheduled' if job.reason == 'None' else job.reason}"
    return "starting the node" if job.state in ("RUNNING", "CONFIGURING") else f"{job.state.lower()} by Slurm"
