import pytest

from tests.shell import Shell


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """With no cluster yet. The test's own process has the same folder and state folder."""
    shell = Shell(tmp_path / "project", tmp_path / "state")
    monkeypatch.setenv("CLUSTERCTL_HOME", str(shell.home))
    monkeypatch.chdir(shell.folder)
    yield shell
    shell.close()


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
