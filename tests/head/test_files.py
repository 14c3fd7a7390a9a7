"""A node does not choose what the head reads or writes."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from clusterctl.core.rows import TaskInfo
from clusterctl.head.job_files import JobFiles
from clusterctl.protocol.codec import pack
from clusterctl.protocol.model import COMMAND, RUNNING, Environment, File, Invocation, Output, RequestError, Spec
from clusterctl.protocol.node import Deliver, FindProject, Peer


@pytest.fixture
def files(tmp_path):
    """Give the `JobFiles` of a head whose one task runs in `project`, and writes `out` and `plots/*.png`."""
    spec = Spec(1, COMMAND, "", environment=Environment(f"{tmp_path}/project"), files=True)
    invocation = Invocation(outputs=[Output("out"), Output("plots/*.png", glob=True)])
    core = Mock()
    core.view.specs.return_value = [spec]
    core.view.task.return_value = TaskInfo(1, spec, pack(invocation), (), RUNNING, "lab1", 1, True)
    return JobFiles(Mock(), core, Mock(), SimpleNamespace(specs={}))


def deliver(files, path):
    list(files.deliver("lab1", Deliver(1, 1, [File(path, "", 0)], Peer("lab1"))))


def test_a_declared_output_is_taken(files, tmp_path):
    deliver(files, f"{tmp_path}/project/plots/a.png")
    assert list((tmp_path / "project/plots").iterdir())


@pytest.mark.parametrize("path", ["other", "project/outside", "project/out/../../other", "project/plots/a.py"])
def test_any_other_path_is_refused(files, tmp_path, path):
    with pytest.raises(RequestError, match="not among the task's outputs"):
        deliver(files, f"{tmp_path}/{path}")
    assert not list(tmp_path.iterdir())


def test_a_folder_that_is_no_jobs_project_is_not_handed_out(files, tmp_path):
    with pytest.raises(RequestError, match="no job has that project"):
        next(files.find_project("lab1", FindProject(Environment(str(tmp_path)))))
