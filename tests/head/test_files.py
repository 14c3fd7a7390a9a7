"""A node does not choose what the head reads or writes, and a file lands only when it counts."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from clusterctl.head.mirror import Mirror

from clusterctl.base.files import staging_path
from clusterctl.core.rows import TaskInfo
from clusterctl.data.blobs import BlobDirectory, FileCache
from clusterctl.head.datasets import DataSets
from clusterctl.head.outputs import Outputs
from clusterctl.head.projects import Projects
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.codec import pack
from clusterctl.protocol.node import (
    FETCHING,
    GIVEN_UP,
    Assign,
    Attempt,
    Contested,
    DataProgress,
    Done,
    FindLeftOut,
    Peer,
)
from clusterctl.protocol.stored import (
    ARTIFACT,
    COMMAND,
    DONE,
    RUNNING,
    DataSet,
    Environment,
    Error,
    File,
    Invocation,
    Output,
    Spec,
)
from clusterctl.protocol.trees import Deliver, FindData, FindProject


class Head:
    """This stands for a head whose tasks run in `project`, and write `out`, `plots/*.png` and the artifact `log`."""

    def __init__(self, folder):
        self.project = folder / "project"
        self.project.mkdir()
        self.host = Mock(folder=SimpleNamespace(staged=folder / "staged", mirror=folder / "mirror"))
        self.core = Mock(new_run=lambda: 0)
        self.running = {1: "lab1", 2: "lab1"}  # A task's run has the same number.
        spec = Spec(1, COMMAND, "", environment=Environment(str(self.project)), files=True)
        payload = pack(Invocation(outputs=[Output("out"), Output("plots/*.png", True), Output("log", role=ARTIFACT)]))
        self.core.view.specs.return_value = [spec]
        self.core.view.spec.return_value = spec
        self.core.view.task = lambda id: TaskInfo(
            id, spec, payload, (), RUNNING if id in self.running else DONE, self.running.get(id, ""), id, True
        )
        self.restart()

    def restart(self):
        self.outputs = Outputs(self.host, self.core, Mock(), Mirror(self.host, Mock()))

    def stage(self, task, name, text, time=0):
        """Deliver a link, which needs no transfer, and give its path."""
        path = os.path.join(self.project, name)
        file = File(path, "", 0, modified_ns=time, link=text)
        list(self.outputs.deliver(self.running[task], Deliver(task, task, [file], Peer("lab1"))))
        return path

    def end(self, task, *paths, rivals=(), error=None):
        if rivals:
            self.outputs.on_contested(Contested(task, paths, rivals), self.running[task])
        done = self.outputs.accept(self.running[task], Done(task, task, 0.0, (), error, paths))
        del self.running[task]
        self.outputs.release()
        return done

    def tree(self):
        return {
            str(path.relative_to(self.project)): os.readlink(path)
            for path in self.project.rglob("*")
            if path.is_symlink()
        }


@pytest.fixture
def head(tmp_path):
    return Head(tmp_path)


def test_a_declared_output_lands_when_its_attempt_is_accepted(head):
    path = head.stage(1, "plots/a.png", "a")
    assert head.tree() == {staging_path("plots/a.png", "1"): "a"}
    assert not head.end(1, path).error
    assert head.tree() == {"plots/a.png": "a"}


def test_of_a_failed_attempt_only_the_artifacts_land(head):
    head.end(1, head.stage(1, "out", "half"), head.stage(1, "log", "why"), error=Error("exited", "", ""))
    assert head.tree() == {"log": "why"}


@pytest.mark.parametrize("name", ["../other", "outside", "out/../../other", "plots/a.py"])
def test_any_other_path_is_refused(head, name):
    with pytest.raises(RequestError, match="not among the task's outputs"):
        head.stage(1, name, "x")
    assert not list(head.project.iterdir())


def test_a_link_in_an_output_folder_does_not_open_the_way_to_another_folder(head, tmp_path):
    head.end(1, head.stage(1, "out/link", str(tmp_path)))
    with pytest.raises(RequestError, match="not among the task's outputs"):
        head.stage(2, "out/link/planted", "x")


def test_the_next_head_removes_what_a_lost_attempt_had_staged(head):
    head.stage(1, "out/a", "half")
    head.restart()
    head.outputs.tick()
    assert head.tree()
    del head.running[1]
    head.outputs.tick()
    assert not head.tree()


@pytest.mark.parametrize("restart", [False, True])
def test_a_file_that_a_neighbour_may_be_writing_lands_only_in_its_last_version(head, restart):
    head.end(1, head.stage(1, "plots/1.png", "own", 1), head.stage(1, "plots/2.png", "half", 1), rivals=[2])
    assert not any(name.endswith(("/1.png", "/2.png")) for name in head.tree())
    if restart:
        head.restart()
    head.end(2, head.stage(2, "plots/2.png", "whole", 2))
    assert head.tree() == {"plots/1.png": "own", "plots/2.png": "whole"}


def test_an_older_version_that_is_reported_later_does_not_replace_a_newer(head):
    head.end(2, head.stage(2, "plots/2.png", "whole", 2), rivals=[1])
    head.end(1, head.stage(1, "plots/2.png", "half", 1))
    assert head.tree() == {"plots/2.png": "whole"}


def test_what_a_failed_neighbour_left_does_not_replace_what_its_retry_wrote_elsewhere(head):
    head.running[2] = "lab2"
    head.outputs.on_assigned(Assign(0, 1, [Attempt(2, 2, 2, b"")]))
    head.end(2, head.stage(2, "plots/2.png", "whole"))
    head.end(1, head.stage(1, "plots/2.png", "half"), rivals=[2])
    assert head.tree() == {"plots/2.png": "whole"}


def test_a_folder_that_no_job_names_is_not_handed_out(head, tmp_path):
    projects = Projects(head.host, head.core, Mock(), Mock(), SimpleNamespace(specs={}), Mock())
    head.core.view.spec = lambda _: None
    with pytest.raises(RequestError, match="no job has that project"):
        next(projects.find_project("lab1", FindProject(7)))
    (tmp_path / "private").touch()
    head.core.view.tasks_on = lambda _: []
    with pytest.raises(StopIteration) as stop:
        next(projects.find_left_out("lab1", FindLeftOut(str(tmp_path), [str(tmp_path / "private")])))
    assert stop.value.value.text == ""
    with pytest.raises(RequestError, match="no job has that data set"):
        next(DataSets(head.host, head.core, Mock(), Mock()).find(FindData(1, DataSet("all", str(tmp_path)), None)))


def test_each_node_pulls_a_data_set_from_the_last_one_before_it_that_can_serve(tmp_path):
    data, dead = DataSet("images", str(tmp_path / "images")), set()
    (tmp_path / "images").write_bytes(b"content")
    core = Mock()
    core.view.spec.return_value = Spec(1, COMMAND, "", data=[data])
    core.view.node.return_value.incarnation = 1
    core.view.liveness = lambda name: "dead" if name in dead else "healthy"
    host = Mock(loop=SimpleNamespace(in_thread=lambda work, then: then(work())))
    store = SimpleNamespace(cache=FileCache(BlobDirectory(tmp_path / "blobs"), tmp_path / "stamps"), blocks={})
    datasets = DataSets(host, core, store, Mock())

    def source(node, stage=FETCHING, shunned=()):
        with pytest.raises(StopIteration) as stop:
            next(datasets.on_progress(node, DataProgress(1, data, Peer(node), stage, 512, 2048, shunned)))
        return stop.value.value.holder.name

    assert [source(node) for node in ("a", "b", "c", "a")] == ["head", "a", "b", "head"]
    assert datasets.describe(0, "b") == f"sending {data.path} to b (25% of 2 KiB)"
    assert source("c", shunned=["b"]) == "a"
    core.view.specs.return_value = []
    datasets.tidy()  # The job was cancelled, and another with the same data set follows.
    source("b", GIVEN_UP)
    assert source("c") == "a"
    dead.add("a")
    assert source("c") == "head"
