"""A call gets a new version of a data set as soon as that has changed, however long it takes to look at."""

import mmap

import pytest

from clusterctl.base import system
from clusterctl.data import datasets
from clusterctl.shipping import folder_watch


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """A folder that counts as slow, and a function that gives its version in the middle of a round of calls."""
    monkeypatch.setattr(folder_watch, "_QUICK_SECONDS", -1)
    (tmp_path / "set/inner").mkdir(parents=True)
    (tmp_path / "set/inner/file").write_text("a")
    (tmp_path / "outside").write_text("a")
    (tmp_path / "set/link").symlink_to("../outside")
    versions = folder_watch.FileVersions()

    def version():
        return versions.of(str(tmp_path / "set"), idle=False)

    assert len({version() for _ in range(4)}) == 1
    return version


@pytest.mark.parametrize("path", ["set/inner/file", "set/inner/new", "outside"])
def test_a_change_shows_at_the_next_call(watched, tmp_path, path):
    before = watched()
    (tmp_path / path).write_text("longer")
    assert watched() == datasets.fingerprint(str(tmp_path / "set")) != before


def test_so_does_one_in_a_new_folder(watched, tmp_path):
    (tmp_path / "set/inner/new").mkdir()
    before = watched()
    (tmp_path / "set/inner/new/file").write_text("a")
    assert watched() != before


@pytest.mark.skipif(not system.LINUX, reason="only Linux has inotify")
def test_it_is_looked_at_again_only_while_it_may_have_changed(watched, tmp_path, monkeypatch):
    looks = []
    monkeypatch.setattr(datasets, "fingerprint", looks.append)
    watched()
    assert not looks
    with open(tmp_path / "set/inner/file", "r+b") as file, mmap.mmap(file.fileno(), 0):
        watched()
    assert looks
