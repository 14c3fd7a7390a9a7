"""Jobs in a real Slurm. Their setup never finishes, so no node starts."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from clusterctl.launch.launcher import LaunchError
from clusterctl.launch.slurm import SlurmLauncher
from clusterctl.protocol.model import NodeSpec
from tests.servers import wait_until
from tests.slurm import slurm


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    """A Slurm whose commands are on this process's PATH."""
    folder = tmp_path_factory.mktemp("slurm")
    with slurm(folder) as controller, pytest.MonkeyPatch.context() as patch:
        (folder / "bin").mkdir()
        for tool in ("sbatch", "squeue", "scancel"):
            variables = [f"{name}={controller.environment[name]}" for name in ("PATH", "SLURM_CONF")]
            command = shlex.join(["env", *variables, *controller.prefix, tool])
            (folder / "bin" / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / "bin" / tool).chmod(0o755)
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        yield controller


def launcher(folder, options="", setup="exec sleep 600"):
    spec = NodeSpec("slurm1", "slurm", workers=3, setup=setup, slurm=options)
    return SlurmLauncher(spec, "c1", folder, folder / "wheels")


def queue(controller):
    return controller.run("squeue", "--noheader", "--format=%i %T %C").stdout.split()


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
    with ThreadPoolExecutor() as threads:
        watch = threads.submit(held.watch)
        try:
            wait_until(lambda: any(stage.pending and stage.text.startswith("pending: JobHeld") for stage in stages))
        finally:
            held.interrupt()
        assert not watch.result().exited
    held.stop()
    assert queue(controller) == []


def test_a_job_that_fails_is_reported_with_its_log(controller, tmp_path, attachment):
    failing = launcher(tmp_path / "100%j", setup="echo no such module; false")
    failing.attach(attachment)
    ended = failing.watch()
    assert ended.exited
    assert ended.reason.endswith("no such module\nthe setup exited with status 1")


def test_a_rejected_request_shows_slurms_own_words(controller, tmp_path, attachment):
    with pytest.raises(LaunchError, match="invalid partition specified: absent"):
        launcher(tmp_path, "--partition=absent").attach(attachment)
