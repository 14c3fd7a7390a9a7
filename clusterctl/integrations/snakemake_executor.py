"""`snakemake --executor clusterctl` runs each of a workflow's jobs through a `clusterctl submit` of its own.

That command ends only once the job's files are in the folder, so Snakemake may take every node to share its disk.
Retries stay with Snakemake, which submits each attempt anew, because a rule's resources may depend on the attempt.
"""

import os
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings

# Looking at our own child processes costs nothing, unlike asking a batch system.
_POLL_SECONDS = 0.05
# `--secret` refuses a shorter value.
_SECRET_CHARACTERS = 4
# A job also has a Snakemake process, whose memory is not the rule's to ask for.
_OWN_MEGABYTES = 256
# Snakemake's own name comes first. Workflows that were written for other executors have the others.
_GPU_RESOURCES = ("gpu", "gpus", "nvidia_gpu")

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # They would stay in the record, as part of the command.
    auto_deploy_default_storage_provider=False,  # The user's packages follow the job.
)


class Executor(RemoteExecutor):  # type: ignore[misc]
    """Snakemake's scheduler calls this, except that `check_active_jobs` has a thread of its own."""

    def __post_init__(self) -> None:
        # Snakemake's own list of active jobs is empty while they are being checked, so cancelling cannot go by that.
        self._submitters: set[subprocess.Popen[bytes]] = set()

    @property
    def next_seconds_between_status_checks(self) -> float:
        return _POLL_SECONDS

    def run_job(self, job: Any) -> None:
        variables = {name: str(value) for name, value in self.envvars().items()}
        options = [*_resource_options(job), *(_variable_option(*each) for each in variables.items())]
        command = [sys.executable, "-m", "clusterctl", "submit", *options, "--shell", "--", self.format_job_exec(job)]
        submitter = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | variables)
        self._submitters.add(submitter)
        self.report_job_submission(SubmittedJobInfo(job, aux={"submitter": submitter}))

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        for info in active_jobs:
            submitter = info.aux["submitter"]
            if submitter.poll() is None:
                yield info
                continue
            self._submitters.discard(submitter)
            if submitter.returncode:
                self.report_job_error(info, msg=f"`clusterctl submit` exited with status {submitter.returncode}. ")
            else:
                self.report_job_success(info)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """On SIGTERM, `submit` cancels its job, and exits once the job's processes are gone."""
        submitters = list(self._submitters)
        for submitter in submitters:
            submitter.terminate()
        for submitter in submitters:
            submitter.wait()


def _resource_options(job: Any) -> list[str]:
    options = [f"--cpus={max(1, job.threads)}"]
    if megabytes := job.resources.get("mem_mb"):
        options.append(f"--memory={int(megabytes) + _OWN_MEGABYTES}M")
    if gpus := next(filter(None, map(job.resources.get, _GPU_RESOURCES)), None):
        options.append(f"--gpus={gpus}")
    return options


def _variable_option(name: str, value: str) -> str:
    """A workflow's `envvars:` are often credentials, which would not follow the job unless they were named."""
    return f"--secret={name}" if len(value) >= _SECRET_CHARACTERS else f"--env={name}"
