"""Jobs in a real Slurm. Their setup never finishes, so no node starts."""

import contextlib
import os
import shlex
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from clusterctl.launch.launcher import LaunchError
from clusterctl.launch.slurm import SlurmLauncher, write_script
from clusterctl.protocol.stored import NodeSpec
from tests.servers import wait_until
from tests.slurm import slurm

# It notes each call, and times out once, after doing its work, for each file that is named for it.
WRAPPER = """#!/bin/sh
echo >> "$0.calls"
rm "$0.slow" 2> /dev/null || exec {command} "$@"
{command} "$@" > /dev/null
echo "error: Socket timed out on send/recv operation" >&2
exit 1
"""


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    """A Slurm whose commands are on this process's PATH."""
    folder = tmp_path_factory.mktemp("slurm")
    with slurm(folder) as controller, pytest.MonkeyPatch.context() as patch:
        (folder / "bin").mkdir()
        for tool in ("sbatch", "squeue", "scancel"):
            variables = [f"{name}={controller.environment[name]}" for name in ("PATH", "SLURM_CONF")]
            command = shlex.join(["env", *variables, *controller.prefix, tool])
            (folder / "bin" / tool).write_text(WRAPPER.format(command=command))
            (folder / "bin" / tool).chmod(0o755)
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        yield controller


def launcher(folder, options="", setup="exec sleep 600"):
    spec = NodeSpec("slurm1", "slurm", workers=3, setup=setup, slurm=options)
    return SlurmLauncher(spec, "c1", folder)


def queue(controller):
    return controller.run("squeue", "--noheader", "--format=%i %T %C").stdout.split()


def beside(tool, suffix):
    return Path(f"{shutil.which(tool)}.{suffix}")


@contextlib.contextmanager
def watching(launcher):
    with ThreadPoolExecutor() as threads:
        watch = threads.submit(launcher.watch)
        try:
            yield
        finally:
            launcher.interrupt()
        assert not watch.result().exited
    launcher.stop()


def test_a_job_is_submitted_once_replaced_on_request_and_cancelled(controller, tmp_path, attachment):
    launcher(tmp_path).attach(attachment)
    wait_until(lambda: queue(controller)[1:] == ["RUNNING", "3"])
    first = queue(controller)
    assert "secret" not in controller.run("scontrol", "write", "batch_script", first[0], "-").stdout

    launcher(tmp_path).attach(attachment)
    assert queue(controller) == first
    launcher(tmp_path).attach(attachment._replace(replace=True))
    assert int(queue(controller)[0]) == int(first[0]) + 1

    launcher(tmp_path).stop()
    assert queue(controller) == []
    assert not (tmp_path / "node.json").exists()


def test_a_pending_job_gives_slurms_reason(controller, tmp_path, attachment):
    stages, held = [], launcher(tmp_path, "--hold")
    held.attach(attachment._replace(progress=stages.append))
    with watching(held):
        wait_until(lambda: any(stage.pending and stage.text.startswith("pending: JobHeld") for stage in stages))
    assert queue(controller) == []


def test_a_job_in_its_setup_or_suspended_is_not_taken_for_hung(controller, tmp_path, attachment, monkeypatch):
    monkeypatch.setattr("clusterctl.launch.slurm.FIRST_LISTING_SECONDS", 0.1)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "7")
    stages, slow = [], launcher(tmp_path, setup='echo "$PWD ${SLURM_MEM_PER_NODE-}."; exec sleep 600')
    slow.attach(attachment._replace(progress=stages.append))
    with watching(slow):
        wait_until(
            lambda: stages[-1].text == "running the setup" and slow.folder.log.exists() and slow.folder.log.read_text()
        )
        assert slow.folder.log.read_text().endswith(f"{Path.home()} .\n")
        job = queue(controller)[0]
        controller.run("scontrol", "suspend", job)
        wait_until(lambda: stages[-1].text == "suspended by Slurm")
        assert all(stage.pending for stage in stages[-2:])
        launcher(tmp_path).attach(attachment._replace(replace=True))
        assert queue(controller) == [job, "SUSPENDED", "3"]


def test_calls_that_time_out_are_made_again_and_submit_nothing_twice(controller, tmp_path, attachment, monkeypatch):
    monkeypatch.setattr("clusterctl.launch.slurm.FIRST_RETRY_SECONDS", 0.01)
    beside("squeue", "slow").touch(), beside("sbatch", "slow").touch()
    launcher(tmp_path, "--hold").attach(attachment)
    assert queue(controller)[1:] == ["PENDING", "3"] and not beside("sbatch", "slow").exists()
    launcher(tmp_path).stop()


def test_a_queue_that_does_not_change_is_listed_once_a_minute(controller, tmp_path, attachment, monkeypatch):
    held, clock, calls = launcher(tmp_path, "--hold"), Mock(now=time.monotonic()), beside("squeue", "calls")
    held.attach(attachment)
    calls.write_text("")
    end = clock.now + 600

    def wait(seconds):
        clock.now += seconds
        if clock.now > end:
            held.interrupt()

    with monkeypatch.context() as patch:
        patch.setattr("clusterctl.launch.slurm.time", Mock(monotonic=lambda: clock.now))
        patch.setattr("clusterctl.launch.slurm._listings", {})
        patch.setattr(held._interrupted, "wait", wait)
        held.watch()
    assert 10 <= len(calls.read_text()) <= 15
    held.stop()


def test_a_job_that_fails_is_reported_with_its_log(controller, tmp_path, attachment):
    failing = launcher(tmp_path / "100%j", setup="echo no such module; false")
    failing.attach(attachment)
    ended = failing.watch()
    assert ended.exited
    assert ended.reason.endswith("no such module\nthe setup exited with status 1")


def test_a_rejected_request_shows_slurms_own_words(controller, tmp_path, attachment):
    with pytest.raises(LaunchError, match="invalid partition specified: absent"):
        launcher(tmp_path, "--partition=absent").attach(attachment)


@pytest.mark.parametrize(
    ("given", "resources", "seen"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": "1"}, "gpu:4", "1"),
        ({"ROCR_VISIBLE_DEVICES": "1"}, "gpu:4", "unset"),
        ({"SLURM_GPUS_ON_NODE": "2"}, "gpu:4", "unset"),
        ({}, "(null)", "unset"),
        ({}, "gpu:a100:4(S:0-1)", ""),
        ({}, "", ""),
    ],
)
def test_gpus_are_hidden_only_where_slurm_gave_them_to_others(tmp_path, given, resources, seen):
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\necho '{resources}'")
    (tmp_path / "python").write_text('#!/bin/sh\nprintf %s "${CUDA_VISIBLE_DEVICES-unset}"')
    for tool in "sinfo", "python":
        (tmp_path / tool).chmod(0o755)
    spec = NodeSpec("slurm1", "slurm", python=str(tmp_path / "python"))
    script = write_script(spec, SlurmLauncher(spec, "c1", tmp_path).folder)
    assert subprocess.check_output(["/bin/sh", script], env={"PATH": str(tmp_path), **given}, text=True) == seen
