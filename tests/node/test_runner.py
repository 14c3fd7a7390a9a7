import fcntl
import os
import signal
import sys

import psutil
import pytest

from clusterctl.base import processes
from clusterctl.node.runner_process import RunnerProcess
from clusterctl.transport.loop import EventLoop


@pytest.fixture
def reactor():
    reactor = EventLoop()
    yield reactor
    reactor.close()


def test_a_runner_that_cannot_start_leaves_no_descriptor_open(reactor):
    before = psutil.Process().num_fds()
    with pytest.raises(ValueError, match="null"):
        RunnerProcess(reactor, {processes.MARK: "test/", "BAD": "\0"}, 0.0)
    assert psutil.Process().num_fds() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="shrinks a pipe")
def test_tickets_that_do_not_fit_their_pipe_are_kept(reactor):
    runner = RunnerProcess(reactor, {processes.MARK: "test/"}, 0.0)
    runner.process.send(signal.SIGKILL)
    os.waitpid(runner.pid, 0)
    fcntl.fcntl(runner._ticket_in, fcntl.F_SETPIPE_SZ, 4096)
    runner.issue(range(1, 1001))
    runner.flush()
    runner.flush()
    assert runner.revoke() == set(range(1, 1001))
    runner.close()
