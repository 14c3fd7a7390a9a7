"""These tests use real runner processes and pipes."""

import fcntl
import os
import signal
import sys

import psutil
import pytest

from clusterctl.node.pool import Launch, RunnerHandle
from clusterctl.node.runner_process import ProcessSpawner
from clusterctl.transport.loop import EventLoop


@pytest.fixture
def loop():
    loop = EventLoop()
    yield loop
    loop.close()


def test_a_runner_that_cannot_start_leaves_no_descriptor_open(loop, tmp_path):
    before = psutil.Process().num_fds()
    with pytest.raises(ValueError, match="null"):
        RunnerHandle(ProcessSpawner(loop, str(tmp_path), "test/"), Launch(variables=["BAD=\0"]), 0.0)
    assert psutil.Process().num_fds() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="shrinks a pipe")
def test_tickets_that_do_not_fit_their_pipe_are_kept(loop, tmp_path):
    runner = RunnerHandle(ProcessSpawner(loop, str(tmp_path), "test/"), Launch(), 0.0)
    runner.process.signal(signal.SIGKILL)
    os.waitpid(runner.process.pid, 0)
    fcntl.fcntl(runner.process._ticket_in, fcntl.F_SETPIPE_SZ, 4096)
    runner.issue(range(1, 1001))
    runner.flush()
    runner.flush()
    assert runner.revoke() == set(range(1, 1001))
    runner.process.close()
