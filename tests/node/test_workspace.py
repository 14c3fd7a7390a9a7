"""A workspace is a faithful copy for each job, and changes under a job only as its home does."""

import os
import shutil
import threading
from pathlib import Path

import pytest

from clusterctl.base.files import stamp
from clusterctl.data.blobs import BlobDirectory
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.stored import File


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "cache").mkdir()
    for key in ("f-1", "f-2"):
        (tmp_path / "cache" / key).write_text(key)
    return Workspace(tmp_path / "root", BlobDirectory(tmp_path / "cache"))


def contents(copy):
    return {str(path.relative_to(copy.root)): path.read_text() for path in Path(copy.root).rglob("*") if path.is_file()}


def write(copy, path, text):
    Path(copy.here(path)).write_text(text)


def test_the_next_job_finds_the_project_as_it_is_at_home(copy):
    copy.reset([File("/p/a", "f-1", 3), File("/p/gone", "f-1", 3), File("/p/b", "f-1", 3)], "/p")
    write(copy, "/p/a", "spoilt")
    write(copy, "/p/litter", "old result")
    copy.reset([File("/p/a", "f-1", 3), File("/p/b", "f-2", 3), File("/../../out", "f-1", 3)], "/p")
    assert contents(copy) == {"p/a": "f-1", "p/b": "f-2", "out": "f-1"}


def test_a_link_that_a_task_put_in_place_of_a_folder_is_not_written_through(copy, tmp_path):
    files = [File("/p/d", "", 0), File("/p/d/a", "f-1", 3)]
    copy.reset(files, "/p")
    os.rename(copy.here("/p/d"), tmp_path / "elsewhere")
    os.symlink(tmp_path / "elsewhere", copy.here("/p/d"))
    copy.reset([files[0], File("/p/d/a", "f-2", 3)], "/p")
    assert (contents(copy), (tmp_path / "elsewhere/a").read_text()) == ({"p/d/a": "f-2"}, "f-1")


def test_the_next_round_of_a_job_keeps_what_it_wrote_and_follows_its_home(copy):
    copy.reset([File(f"/p/{name}", "f-1", 3) for name in ("written", "edited", "deleted")], "/p")
    write(copy, "/p/written", "by a call")
    write(copy, "/p/new", "by a call")
    copy.update([File("/p/written", "f-1", 3), File("/p/edited", "f-2", 3)])
    assert contents(copy) == {"p/written": "by a call", "p/new": "by a call", "p/edited": "f-2"}


def test_a_version_that_went_home_from_here_does_not_come_back_over_a_newer_one(copy):
    copy.reset([], "/p")
    write(copy, "/p/out", "f-1")
    sent = File("/p/out", "o-1-1", 3, False, 0o644, 5)
    copy.note_sent(sent, stamp(copy.here("/p/out")))
    write(copy, "/p/out", "newer")
    copy.lend([sent._replace(key="f-1")])
    assert contents(copy) == {"p/out": "newer"}


def test_a_checkpoint_becomes_just_as_it_is_at_home(copy):
    files = [File("/p/ckpt", "", 0), File("/p/ckpt/a", "f-1", 3)]
    copy.reset(files, "/p")
    write(copy, "/p/ckpt/a", "half")
    write(copy, "/p/ckpt/b", "half")
    assert copy.lacking(files, "/p/ckpt") == files[1:]
    copy.lend(files, "/p/ckpt")
    assert contents(copy) == {"p/ckpt/a": "f-1"}


def test_a_file_that_could_not_be_copied_is_copied_for_the_next_task(copy, tmp_path):
    files = [File("/p/item", "f-3", 3)]
    copy.reset([], "/p")
    with pytest.raises(FileNotFoundError):
        copy.lend(files)
    (tmp_path / "cache/f-3").write_text("f-3")
    copy.lend(files)
    assert contents(copy) == {"p/item": "f-3"}


def test_a_tasks_own_file_stays_until_its_last_user_is_done(copy):
    files = [File("/p/item", "f-2", 3)]
    copy.reset([], "/p")
    first, second = copy.lend(files), copy.lend(files)
    copy.take_back(first)
    assert contents(copy) == {"p/item": "f-2"}
    copy.take_back(second)
    assert contents(copy) == {}


def test_nothing_is_lent_or_removed_behind_a_link_that_leads_out_of_the_copy(copy, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "1.pt").write_text("precious")
    copy.reset([File("/p/ckpt", "", 0, link=str(shared))], "/p")
    copy.lend([File("/p/ckpt/1.pt", "f-1", 3)])
    with pytest.raises(OSError, match="leads out of"):
        copy.lend([], "/p/ckpt/1.pt")
    assert (shared / "1.pt").read_text() == "precious"


def test_a_long_copy_does_not_hold_up_the_nodes_loop(copy, monkeypatch):
    copy.reset([], "/p")
    write(copy, "/p/out", "made here")
    copying, noted, copyfile, in_time = threading.Event(), threading.Event(), shutil.copyfile, []

    def slow_copy(*paths):
        copying.set()
        in_time.append(noted.wait(10))
        copyfile(*paths)

    monkeypatch.setattr(shutil, "copyfile", slow_copy)
    lending = threading.Thread(target=copy.lend, args=[[File("/p/large", "f-1", 3)]])
    lending.start()
    copying.wait()
    copy.note_sent(sent := File("/p/out", "f-2", 3), stamp(copy.here("/p/out")))
    noted.set()
    lending.join()
    assert in_time == [True] and copy.lacking([sent]) == []
