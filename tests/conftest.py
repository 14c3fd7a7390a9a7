import os
import signal

import pytest

from clusterctl.launch.watchdog import BACK_OFF_VARIABLE
from tests.shell import Shell

# These tests look at a cluster whose head stays dead.
WITHOUT_RESTARTS = {
    "test_wait_outlasts_a_killed_head",
    "test_what_a_dead_head_cannot_vouch_for_is_not_claimed",
    "test_a_job_that_is_being_submitted_outlives_the_head_but_not_down",
    "test_the_dashboard_follows_trouble_a_resize_and_the_heads_absence",
    "test_a_killed_head_is_resumed_and_a_killed_node_restarted",
    "test_a_killed_head_loses_nothing_and_adopts_its_nodes",
    "test_a_removed_nodes_indexes_are_not_given_out_by_the_next_head",
}


def pytest_configure():
    # Thousands of processes would each compile the whole package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Each import of NumPy would start threads that spin for a tenth of a second before they sleep.
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
    # Under `nohup` or in the background, the programs that tests send these signals to would ignore them.
    for number, handler in (signal.SIGHUP, signal.SIG_DFL), (signal.SIGINT, signal.default_int_handler):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)


@pytest.fixture(autouse=True)
def _restarts(request, monkeypatch):
    if request.node.originalname in WITHOUT_RESTARTS:
        monkeypatch.setenv(BACK_OFF_VARIABLE, "")


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """With no cluster yet. The test's own process has the same folder and state folder."""
    shell = Shell(tmp_path / "project", tmp_path / "state")
    monkeypatch.setenv("CLUSTERCTL_HOME", str(shell.home))
    monkeypatch.chdir(shell.folder)
    yield shell
    shell.close()


@pytest.fixture(scope="session")
def runtimes(tmp_path_factory, worker_id):
    """A folder for `SshHosts.keep_runtimes_in`, which all of pytest's processes share."""
    own = tmp_path_factory.getbasetemp()
    (folder := (own if worker_id == "master" else own.parent) / "runtimes").mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def _shared_home(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    shell = Shell(root / "project", root / "state")
    shell("up", "--nodes", "2", "-n", "2")
    yield shell.home
    shell.close()


@pytest.fixture
def lab(_shared_home, tmp_path, monkeypatch):
    """A fresh folder, and a running cluster of 2 nodes with 2 workers each that other tests share. Do it no harm."""
    shell = Shell(tmp_path / "project", _shared_home)
    monkeypatch.setenv("CLUSTERCTL_HOME", str(shell.home))
    monkeypatch.chdir(shell.folder)
    return shell
