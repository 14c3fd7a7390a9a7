"""A node does not choose what the head reads or writes, and a file lands only when it counts."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from clusterctl.base.files import staging_folder
from clusterctl.core.rows import TaskInfo
from clusterctl.head import submitters
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.copies import FolderCopies
from clusterctl.head.datasets import DataSetSource
from clusterctl.head.outputs import OutputReceiver
from clusterctl.head.projects import Projects
from clusterctl.head.relays import Relays
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.codec import pack
from clusterctl.protocol.node import Assign, Attempt, Done, Peer
from clusterctl.protocol.stored import (
    ARTIFACT,
    COMMAND,
    DONE,
    RUNNING,
    Change,
    DataSet,
    Environment,
    Error,
    File,
    Invocation,
    Output,
    Spec,
)
from clusterctl.protocol.trees import FETCHING, GIVEN_UP, Deliver, Fetching, FindContent, FindData, FindProject
from clusterctl.trees.entries import key_of


class Head:
    """This stands for a head whose tasks run in `project`, and write `out`, `plots/*.png` and the artifact `log`."""

    def __init__(self, folder):
        self.project = folder / "project"
        self.project.mkdir()
        self.host = Mock(folder=ClusterFolder(folder), loop=self)
        self.core = Mock(new_run=lambda: 0)
        self.running = {1: "lab1", 2: "lab1"}  # A task's run has the same number.
        self.concluded = []  # The project looked so whenever an attempt came to count.
        spec = Spec(1, COMMAND, "", environment=Environment(str(self.project)), files=True)
        outputs = [Output("out", staged=True), Output("plots/*.png", True), Output("log", role=ARTIFACT)]
        payload = pack(Invocation(outputs=outputs))
        self.core.view.spec.return_value = spec
        self.core.view.job = lambda _: None
        self.core.view.task = lambda id: TaskInfo(
            id, spec, payload, (), RUNNING if id in self.running else DONE, self.running.get(id, ""), id, True
        )
        self.restart()

    def in_thread(self, work, then=lambda _: None):
        try:
            result = work()
        except Exception as error:
            result = error
        then(result)

    def restart(self):
        blocks = HeadBlocks(self.host, self.core, Mock())
        copies = FolderCopies(self.core, Mock())
        self.projects = Projects(self.host, self.core, blocks, SimpleNamespace(specs={}), copies)
        parts = self.host, Mock(core=self.core), blocks, copies, self.projects
        self.outputs = OutputReceiver(*parts, lambda *_: self.concluded.append(self.tree()))

    def deliver(self, task, links, error=None, node="lab1"):
        """End an attempt that has made those links, which need no transfer."""
        paths = {os.path.join(self.project, name): text for name, text in links.items()}
        listing = pack([Change(path, File(path, "", 0, link=text)) for path, text in paths.items()])
        question = Deliver(task, task, Peer(node), key_of(listing), [listing], Done(task, task, 0.0, (), error))
        list(self.outputs.deliver(node, question))

    def tree(self):
        return {
            str(path.relative_to(self.project)): os.readlink(path)
            for path in self.project.rglob("*")
            if path.is_symlink()
        }


@pytest.fixture
def head(tmp_path):
    return Head(tmp_path)


def test_an_attempt_counts_only_once_its_outputs_have_landed(head):
    head.deliver(1, {"plots/a.png": "a"})
    assert head.concluded == [{"plots/a.png": "a"}]


def test_of_a_failed_attempt_only_the_artifacts_may_land(head):
    with pytest.raises(RequestError, match="not among the task's outputs"):
        head.deliver(1, {"out": "half", "log": "why"}, Error("exited", "", ""))
    head.deliver(1, {"log": "why"}, Error("exited", "", ""))
    assert head.tree() == {"log": "why"}


def test_an_attempt_that_has_been_replaced_lands_nothing(head):
    head.running[1] = "lab2"
    head.deliver(1, {"out": "late"})
    assert not head.tree()


def test_a_delivery_that_the_next_head_is_given_again_lands_once(head):
    head.deliver(1, {"out": "a"})
    (head.project / "out").unlink()
    (head.project / "out").symlink_to("edited")
    head.restart()
    head.deliver(1, {"out": "a"})
    assert head.tree() == {"out": "edited"}


@pytest.mark.parametrize("name", ["../other", "beside", "out/../../other", "plots/a.py"])
def test_any_other_path_is_refused(head, name):
    with pytest.raises(RequestError, match="not among the task's outputs"):
        head.deliver(1, {name: "x"})
    assert not list(head.project.iterdir())


def test_a_link_in_an_output_folder_does_not_open_the_way_to_another_folder(head, tmp_path):
    head.deliver(1, {"out/link": str(tmp_path)})
    with pytest.raises(RequestError, match="not among the task's outputs"):
        head.deliver(2, {"out/link/planted": "x"})


def test_the_next_head_removes_what_a_lost_attempt_had_staged(head):
    head.outputs.on_assigned(Assign(0, 1, [Attempt(1, 1, 1, b"")]))
    os.symlink("half", staging_folder(str(head.project / "out"), "1"))
    head.restart()
    list(head.outputs.tidy())
    assert head.tree()
    del head.running[1]
    list(head.outputs.tidy())
    assert not head.tree()


def test_a_folder_that_no_job_names_is_not_handed_out(head, tmp_path):
    head.core.view.spec = lambda _: None
    head.core.view.tasks_on = lambda _: []
    with pytest.raises(RequestError, match="no job has that project"):
        next(head.projects.find_project("lab1", FindProject(7, "copy")))
    with pytest.raises(RequestError, match="no job on that node"):
        next(head.projects.find_content("lab1", FindContent(7, 7, [str(tmp_path / "private")])))
    with pytest.raises(RequestError, match="no job has that data set"):
        datasets = DataSetSource(head.host, head.core, Mock(), Mock(), Mock(), {})
        next(datasets.find(FindData(1, DataSet("all", str(tmp_path)), None)))


def test_each_node_fetches_from_the_last_one_before_it_that_can_serve():
    core, dead = Mock(), set()
    core.view.node.return_value.incarnation = 1
    core.view.liveness = lambda name: "dead" if name in dead else "healthy"
    relays = Relays(core)

    def source(node, stage=FETCHING, shunned=()):
        return relays.on_fetching(node, Fetching("tree", Peer(node), stage, 512, 2048, shunned)).holder.name

    assert [source(node) for node in ("a", "b", "c", "a")] == ["head", "a", "b", "head"]
    assert relays.describe("tree", "images", "b") == "sending images to b (25% of 2 KiB)"
    assert source("c", shunned=["b"]) == "a"
    source("b", GIVEN_UP)
    assert source("c") == "a"
    dead.add("a")
    assert source("c") == "head"


def test_a_copy_on_a_node_that_was_given_up_lands_nothing_more(head):
    grants = iter(range(1, 10))
    head.core.new_run = lambda: next(grants)
    copies, old = FolderCopies(head.core, Mock()), head.core.new_run()
    copies.bury("lab1")
    with pytest.raises(RequestError, match="given up for dead"):
        copies.check_grant("lab1", old)
    copies.check_grant("lab1", head.core.new_run())
    copies.check_grant("lab2", old)


def test_a_file_that_only_a_submitter_has_who_has_left_is_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr(submitters, "_GRACE_SECONDS", 0.01)
    spec = Spec(1, COMMAND, "", environment=Environment(away=True, submitter="laptop"))
    with pytest.raises(RequestError, match=r"(?s)no command is waiting there.*--send"):
        list(submitters.Submitters(Mock()).ask_for(spec, ["/p/data"]))
