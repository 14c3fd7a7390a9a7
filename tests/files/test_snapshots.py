"""What belongs to a project, and freezing it."""

import os

import pytest

from clusterctl.data import project, snapshots
from clusterctl.data.blobs import BlobDirectory, FileCache, read_manifest
from clusterctl.data.snapshots import Snapshots
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Environment


@pytest.fixture
def blobs(tmp_path):
    return BlobDirectory(tmp_path / "blobs")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "project"


def snapshots_in(blobs):
    return Snapshots(FileCache(blobs, blobs.path.with_name("stamps")))


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def listed(blobs, manifest, folder):
    return {os.path.relpath(file.path, folder) for file in read_manifest(blobs, manifest) if file.key}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_is_ignored_stays_behind_unless_it_is_sent(blobs, folder, encoding):
    make(folder, dict.fromkeys(["a.py", "pkg/b.py", "data/x.csv", "big/y", "big/z", "keep.log", "drop.log"], b""))
    make(folder, dict.fromkeys([".git/HEAD", "env/pyvenv.cfg", "env/lib/c.py", "pkg/__pycache__/b.pyc"], b""))
    make(folder, {".gitignore": "*.log\r\n!keep.log\r\n".encode(encoding), ".clusterctlignore": b"big/\n"})
    (folder / "pkg/loop").symlink_to(folder)
    taking = snapshots_in(blobs)
    environment = taking.with_data(taking.with_code(Environment(str(folder), sends=[str(folder / "big/z")])))
    assert listed(blobs, environment.code, folder) == {"a.py", "pkg/b.py"}
    others = {"data/x.csv", "keep.log", "big/z", ".gitignore", ".clusterctlignore"}
    assert listed(blobs, environment.data, folder) == {"a.py", "pkg/b.py", *others}


def test_an_edit_of_the_same_size_and_time_is_seen(blobs, folder, monkeypatch):
    monkeypatch.setattr(snapshots, "_SETTLED_SECONDS", -1)
    make(folder, {"a.py": b"x = 1"})
    times = os.stat(folder / "a.py")
    first = snapshots_in(blobs).with_code(Environment(str(folder)))
    assert snapshots_in(blobs).with_code(Environment(str(folder))) == first
    while os.stat(folder / "a.py").st_ctime_ns == times.st_ctime_ns:
        make(folder, {"a.py": b"x = 2"})
        os.utime(folder / "a.py", ns=(times.st_atime_ns, times.st_mtime_ns))
    [file] = read_manifest(blobs, snapshots_in(blobs).with_code(Environment(str(folder))).code)
    assert blobs.find(file.key).read_bytes() == b"x = 2"


def test_in_the_home_folder_only_the_targets_neighbours_count(blobs, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    make(folder, dict.fromkeys(["top.py", "work/a.py", "work/b.py", "work/data.csv", "other/c.py"], b""))
    taking = snapshots_in(blobs)
    environment = taking.with_data(taking.with_code(Environment(str(folder)), [str(folder / "work/a.py")]))
    assert listed(blobs, environment.data, folder) == {"work/a.py", "work/b.py"}


def test_the_search_for_code_gives_up_in_a_huge_folder_nearest_last(folder, monkeypatch):
    monkeypatch.setattr(project, "CODE_SEARCH_NAMES", 50)
    make(folder, {"a.py": b"", **{f"data/{n}": b"" for n in range(60)}, "data/deep/b.py": b""})
    assert list(project.code_in(str(folder))) == [str(folder / "a.py")]


def test_a_project_that_is_too_large_is_refused_before_anything_is_copied(blobs, folder):
    make(folder, {"a.py": b"", "runs/model.bin": b""})
    os.truncate(folder / "runs/model.bin", 600 << 20)
    with pytest.raises(InvalidRequest, match=r"(?s)over 500 MiB.*runs/ \(600 MiB\).*\.clusterctlignore"):
        snapshots_in(blobs).with_data(Environment(str(folder)))
    assert not blobs.listing()


def test_a_blobs_is_trimmed_oldest_first_but_spares_what_is_in_use(blobs):
    make(blobs.path, dict.fromkeys("abcd", b"12345"))
    for age, name in enumerate("abcd"):
        os.utime(blobs.path / name, (age, age))
    blobs.trim(before=3, keep={"a"}, limit=15)
    assert set(blobs.listing()) == {"a", "c", "d"}
    blobs.trim(before=3, limit=0)
    assert set(blobs.listing()) == {"d"}
