import pytest

from clusterctl.data.blobs import BlobDirectory
from clusterctl.node.workspaces import Workspace
from clusterctl.protocol.model import File


def workspace(tmp_path):
    (tmp_path / "cache").mkdir()
    for key in ("f-1", "f-2"):
        (tmp_path / "cache" / key).write_text(key)
    return Workspace(tmp_path / "root", BlobDirectory(tmp_path / "cache"))


def contents(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def test_the_next_job_finds_the_project_as_it_is_at_home(tmp_path):
    copy = workspace(tmp_path)
    copy.match([File("/p/a", "f-1", 3), File("/p/gone", "f-1", 3), File("/p/b", "f-1", 3)], "/p", clean=True)
    (copy.root / "p/a").write_text("spoilt")
    (copy.root / "p/litter").write_text("old result")
    copy.match([File("/p/a", "f-1", 3), File("/p/b", "f-2", 3), File("/../../out", "f-1", 3)], "/p", clean=True)
    assert contents(copy.root) == {"p/a": "f-1", "p/b": "f-2", "out": "f-1"}


def test_a_file_that_could_not_be_copied_is_copied_for_the_next_task(tmp_path):
    copy, files = workspace(tmp_path), [File("/p/item", "f-3", 3)]
    with pytest.raises(FileNotFoundError):
        copy.lend(files)
    (tmp_path / "cache/f-3").write_text("f-3")
    copy.lend(files)
    assert contents(copy.root) == {"p/item": "f-3"}


def test_a_tasks_own_file_stays_until_its_last_user_is_done(tmp_path):
    copy, files = workspace(tmp_path), [File("/p/item", "f-2", 3)]
    copy.lend(files)
    copy.lend(files)
    copy.take_back(files)
    assert contents(copy.root) == {"p/item": "f-2"}
    copy.take_back(files)
    assert contents(copy.root) == {}
