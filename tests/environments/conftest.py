import pytest

from tests.packages import Venv


@pytest.fixture
def user(tmp_path, monkeypatch):
    """An environment that is active, with nothing installed, and a project folder that is the current one."""
    user = Venv(tmp_path, tools=False)
    user.folder = tmp_path / "project"
    user.folder.mkdir()
    monkeypatch.chdir(user.folder)
    for name, value in user.variables.items():
        monkeypatch.setenv(name, value)
    return user
