"""Nodes as Slurm jobs, one each, on a disk that they share with the head."""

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
from clusterctl.launch.agent_client import program
from clusterctl.launch.bundles import requirements_here
from clusterctl.launch.folders import NodeFolder
from clusterctl.launch.launcher import Attachment, Ended, LaunchError
from clusterctl.launch.steps import LaunchStep
from clusterctl.protocol.model import NodeSpec

# One listing serves all nodes for this long, because the controller is shared with the whole site.
LISTING_SECONDS = 2.0
GLANCE_SECONDS = 0.25
# The notice that a node gets of its time limit. Slurm may give up to a minute more.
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
    id: str
    state: str
    reason: str
    name: str


class Listing:
    """This user's jobs on one Slurm cluster, from an `squeue` that all nodes share."""

    def __init__(self) -> None:
        self._turn = threading.Semaphore()
        self._taken = float("-inf")
        self._jobs: list[SlurmJob] = []
        self._problem = ""

    def jobs(self, where: list[str], since: float, errand: LaunchStep) -> list[SlurmJob]:
        """The jobs as they were at some time after `since`."""
        with errand.holding(self._turn):
            if self._taken < since:
                began = time.monotonic()
                options = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r|%j"]
                squeue = errand.run(["squeue", *where, *options], TOOL_SECONDS, _environment())
                self._jobs = [
                    SlurmJob(*line.split("|", 3)) for line in squeue.stdout.splitlines() if line.count("|") >= 3
                ]
                self._problem = (squeue.stderr or "squeue failed") if squeue.returncode else ""
                self._taken = began
            if self._problem:
                raise errand.failure(self._problem)
            return self._jobs


_listings: dict[tuple[str, ...], Listing] = {}


def _environment() -> dict[str, str]:
    """Without the user's default filters, which would hide our jobs from us."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}


def _request(member: NodeSpec, errand: LaunchStep) -> list[str]:
    """The options of sbatch that say what to allocate. Of two that disagree, it takes the later."""
    try:
        theirs = shlex.split(member.slurm or "")
    except ValueError as error:
        raise errand.failure(f"the options for sbatch do not parse: {str(error).lower()}") from None
    defaults = [f"--signal=B:USR1@{WARNING_SECONDS}"]
    if member.workers and not any(map(_SETS_CPUS.match, theirs)):
        defaults.append(f"--cpus-per-task={member.workers}")
    return [*defaults, *theirs, "--nodes=1"]


def rehearse(member: NodeSpec, errand: LaunchStep) -> str:
    """Slurm's forecast for the member's job, which is not submitted."""
    sbatch = errand.run(["sbatch", *_request(member, errand), "--test-only", "--wrap=true"], TOOL_SECONDS)
    if sbatch.returncode:
        raise errand.failure(sbatch.stderr)
    return sbatch.stderr.removeprefix("sbatch: ")


class SlurmLauncher:
    """Jobs are known by a name that holds the cluster's id: one whose number a dying head never noted is found too."""

    def __init__(self, member: NodeSpec, cluster: str, folder: Path, wheels: Path) -> None:
        self.member = member
        self.cluster = cluster
        self.folder = NodeFolder(folder, cluster, member.name)
        self._job_name = f"clusterctl-{member.name}-{cluster}"
        self._receipt = folder / "job"  # What sbatch printed: the id, and after `;` any other cluster that has it.
        self._cache = folder / "cache"
        self._wheels = wheels
        self._interrupted = threading.Event()
        self._errand = LaunchStep()
        self._job = ""
        self._attached = 0.0
        self._log_start = 0

    def attach(self, attachment: Attachment) -> None:
        self._interrupted.clear()
        errand = self._errand = LaunchStep(attachment.progress, self._interrupted)
        with errand.reporting():
            private_folder(self.folder.path)
            # Compute nodes are taken to be like the login node.
            packages = requirements_here(self.member.requirements, self.cluster, self._wheels, errand)
            errand.begin("asking Slurm")
            head = f"tcp://{socket.gethostname()}:{attachment.listen(True)}"
            config = attachment.config._replace(head=head, listen="", cache=str(self._cache), packages=packages)
            self.folder.write_config(config)
            jobs = self._unfinished(time.monotonic(), errand)
            # A job that has yet to start cannot be hung, and replacing it would lose its place in the queue.
            usable = [job for job in jobs if job.state != "COMPLETING"]
            kept = [job for job in usable if job.state == "PENDING" or not attachment.replace]
            if not kept:
                self._cancel(jobs, errand)
                self.folder.clear()
            self._log_start = size_of(self.folder.log)
            self._job = kept[0].id if kept else self._submit(errand)
            self._attached = time.monotonic()

    def watch(self) -> Ended:
        while not self._interrupted.is_set():
            try:
                jobs = self._jobs(max(self._attached, time.monotonic() - LISTING_SECONDS), self._errand)
            except LaunchError:
                pass  # Jobs carry on while their controller is away.
            else:
                job = next((job for job in jobs if job.id == self._job), None)
                if not job or job.state in _OVER or job.state == "COMPLETING":
                    return Ended(self._obituary(job), exited=True)
                self._errand.begin(_stage(job), pending=job.state == "PENDING")
            self._interrupted.wait(GLANCE_SECONDS)
        return Ended("interrupted", exited=False)

    def interrupt(self) -> None:
        self._interrupted.set()

    def stop(self) -> None:
        if not (self.folder.path / "node.json").exists():
            return  # Nothing is submitted before this is written.
        errand = LaunchStep()
        errand.begin("cancelling the job")
        with errand.reporting():
            if left := self._cancel(self._unfinished(time.monotonic(), errand), errand):
                raise errand.failure(f"Slurm job {left[0].id} is still {left[0].state} after {CANCEL_SECONDS:.0f} s")
            self.folder.clear()
            shutil.rmtree(self._cache, ignore_errors=True)
            (self.folder.path / "node.json").unlink(missing_ok=True)

    def _submit(self, errand: LaunchStep) -> str:
        log = str(self.folder.log).replace("%", "%%")
        fixed = ["--parsable", "--no-requeue", f"--job-name={self._job_name}"]
        fixed += [f"--output={log}", f"--error={log}", "--open-mode=append"]
        script = self.folder.path / "job.sh"
        with replacing(script) as file:
            file.write(os.fsencode(self._script()))
        # Never interrupted, since a job might then appear after `stop` had looked for it.
        patient = LaunchStep()
        patient.begin(errand.stage)
        sbatch = patient.run(["sbatch", *_request(self.member, errand), *fixed, str(script)], TOOL_SECONDS)
        receipt = re.search(r"(?m)^([0-9]+)(;\S+)?$", sbatch.stdout)
        if sbatch.returncode or not receipt:
            raise errand.failure(sbatch.stderr or "sbatch gave no job id")
        with replacing(self._receipt) as file:
            file.write(receipt[0].encode())
        return receipt[1]

    def _script(self) -> str:
        python, *arguments = processes.command(
            "node", str(self.folder.path), python=self.member.python or sys.executable
        )
        setup = self.member.setup
        give_up = '{ echo "the setup exited with status $?" >&2; exit 1; }'
        lines = ["#!/bin/bash -l", f"eval {shlex.quote(setup)} || {give_up}"] if setup else ["#!/bin/sh"]
        lines.append(f"export {processes.MARK}={shlex.quote(self.folder.mark)}")
        lines.append(f"exec {program(python)} {shlex.join(arguments)}\n")
        return "\n".join(lines)

    def _cancel(self, jobs: list[SlurmJob], errand: LaunchStep) -> list[SlurmJob]:
        """Returns those that outlast the wait. Only the listing tells, since scancel succeeds whatever happens."""
        if jobs:
            errand.run(["scancel", *self._where(), *(job.id for job in jobs)], TOOL_SECONDS, _environment())
        cancelled = time.monotonic()
        while jobs and time.monotonic() < cancelled + CANCEL_SECONDS:
            errand.pause(GLANCE_SECONDS)
            jobs = self._unfinished(time.monotonic() - GLANCE_SECONDS, errand)
        return jobs

    def _where(self) -> list[str]:
        cluster = tail(self._receipt).partition(";")[2]
        return [f"--clusters={cluster}"] if cluster else []

    def _jobs(self, since: float, errand: LaunchStep) -> list[SlurmJob]:
        where = self._where()
        listing = _listings.setdefault(tuple(where), Listing())
        return [job for job in listing.jobs(where, since, errand) if job.name == self._job_name]

    def _unfinished(self, since: float, errand: LaunchStep) -> list[SlurmJob]:
        return [job for job in self._jobs(since, errand) if job.state not in _OVER]

    def _obituary(self, job: SlurmJob | None) -> str:
        state = f" ({job.state})" if job and job.state in _OVER else ""
        return f"Slurm job {self._job} ended{state}\n{tail(self.folder.log, start=self._log_start)}".strip()


def _stage(job: SlurmJob) -> str:
    if job.state == "PENDING":
        return f"pending: {'not yet scheduled' if job.reason == 'None' else job.reason}"
    return "starting the node" if job.state in ("RUNNING", "CONFIGURING") else f"{job.state.lower()} by Slurm"
