"""What belongs to a project, and freezing it."""

import os

import pytest

from clusterctl.data import names, project
from clusterctl.data.snapshots import Snapshots
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Environment
from clusterctl.trees import scan
from clusterctl.trees.entries import files_in, key_of
from clusterctl.trees.scan import Scanner, StampIndex
from tests.trees.deliveries import is_sent


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "project"


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def listed(files, folder):
    return {os.path.relpath(file.path, folder) for file in files if is_sent(file)}


def code_and_all(environment, modules=(), index=None):
    taking = Snapshots(scanner := Scanner(index))
    return files_in(scanner.lent.read(taking.code(environment, modules))[0]), taking.project(environment)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_is_ignored_stays_behind_unless_it_is_sent(folder, encoding):
    make(folder, dict.fromkeys(["a.py", "pkg/b.py", "data/x.csv", "big/y", "big/z", "keep.log", "drop.log"], b""))
    make(folder, dict.fromkeys([".git/HEAD", "env/pyvenv.cfg", "env/lib/c.py", "pkg/__pycache__/b.pyc"], b""))
    make(folder, {".gitignore": "*.log\r\n!keep.log\r\n".encode(encoding), ".clusterctlignore": b"big/\n"})
    (folder / "pkg/loop").symlink_to(folder)
    code, files = code_and_all(Environment(str(folder), sends=[str(folder / "big/z")]))
    assert listed(code, folder) == {"a.py", "pkg/b.py"}
    others = {"data/x.csv", "keep.log", "big/z", ".gitignore", ".clusterctlignore"}
    assert listed(files, folder) == {"a.py", "pkg/b.py", *others}


def test_an_edit_of_the_same_size_and_time_is_seen(folder, monkeypatch):
    monkeypatch.setattr(scan, "is_young", lambda *_: False)
    make(folder, {"a.py": b"x = 1"})
    times = os.stat(folder / "a.py")
    first = code_and_all(environment := Environment(str(folder)), index=(index := StampIndex()))
    assert code_and_all(environment, index=index) == first
    while os.stat(folder / "a.py").st_ctime_ns == times.st_ctime_ns:
        make(folder, {"a.py": b"x = 2"})
        os.utime(folder / "a.py", ns=(times.st_atime_ns, times.st_mtime_ns))
    [file], _ = code_and_all(environment, index=index)
    assert file.key == key_of(b"x = 2")


def test_in_the_home_folder_only_the_targets_neighbours_count(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    make(folder, dict.fromkeys(["top.py", "work/a.py", "work/b.py", "work/data.csv", "other/c.py"], b""))
    _, files = code_and_all(Environment(str(folder)), [str(folder / "work/a.py")])
    assert listed(files, folder) == {"work/a.py", "work/b.py"}


def test_the_search_for_code_gives_up_in_a_huge_folder_nearest_last(folder, monkeypatch):
    monkeypatch.setattr(project, "CODE_SEARCH_NAMES", 50)
    make(folder, {"a.py": b"", **{f"data/{n}": b"" for n in range(60)}, "data/deep/b.py": b""})
    assert list(project.code_in(str(folder))) == [str(folder / "a.py")]


def test_the_largest_files_of_a_large_project_wait_unread(folder):
    make(folder, {"a.py": b"", "runs/model.bin": b""})
    os.truncate(folder / "runs/model.bin", 600 << 20)
    files = Snapshots(Scanner()).project(Environment(str(folder)))
    assert listed(files, folder) == {"a.py"} and f"{folder}/runs/" in [file.path for file in files]


def test_a_project_of_too_many_names_is_refused_unless_they_are_a_data_sets(folder, monkeypatch):
    monkeypatch.setattr(names, "PROJECT_NAMES", 20)
    make(folder, {".gitignore": b"images", **{f"images/cats/{n}": b"" for n in range(30)}})
    with pytest.raises(InvalidRequest, match=r"(?s)over 20 names.*project/images \(31.*\.clusterctlignore.*--data"):
        Snapshots(Scanner()).project(Environment(str(folder)))
    assert Snapshots(Scanner()).project(Environment(str(folder)), data=[str(folder / "images")])
