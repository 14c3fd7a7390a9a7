"""A node can read and write only within its job's project, and the filter holds the calls that could read a hole."""

import os
import struct

import pytest

from clusterctl.base.seccomp import program_for
from clusterctl.data.declared import confined
from clusterctl.data.reach import Reach, content_of
from clusterctl.data.snapshots import Snapshots
from clusterctl.protocol.stored import Change, Delivery, Environment, File
from clusterctl.trees.listings import bounds_in
from clusterctl.trees.scan import Scanner
from tests.trees.deliveries import write

# Each path may be read, and may be written.
VERDICTS = {
    "new/file": (True, True),
    "ignored": (True, True),
    "keep.key": (True, True),
    "../linked/file": (True, True),
    ".git/config": (True, False),
    "sub/.git/hooks/pre-commit": (True, False),
    "private/a/b": (False, False),
    "sub/a.key": (False, False),
    "venv/bin/python": (False, False),
    "sub/__pycache__/a.pyc": (False, False),
    "../other": (False, False),
}


def reach_of(folder, **options):
    files = sorted(Snapshots(scanner := Scanner()).project(Environment(str(folder)), **options))
    return Reach(bounds_in(files, scanner.lent.read_whole)), files


@pytest.fixture
def folder(tmp_path):
    rules = {".gitignore": "ignored", ".clusterctlignore": "private/\n*.key\n!keep.key"}
    write(tmp_path / "project", {**rules, "venv/pyvenv.cfg": "", "../linked/file": "", "../other": "secret"})
    (tmp_path / "project/link").symlink_to(tmp_path / "linked")
    return tmp_path / "project"


def test_what_a_node_may_read_and_write(folder):
    reach, _ = reach_of(folder)
    paths = {name: os.path.normpath(folder / name) for name in VERDICTS}
    assert {name: (reach.may_read(path), reach.may_write(path)) for name, path in paths.items()} == VERDICTS
    for path in f"{folder}/../other", f"{folder}//../other", f"{folder}/a\0", "other", "":
        assert not (reach.may_read(path) or reach.may_write(path))


def test_of_the_home_folder_only_its_own_plain_files_can_be_read(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    reach, _ = reach_of(folder)
    verdicts = [reach.may_read(f"{folder}/{name}") for name in ("notes", ".netrc", ".ssh/id", "Documents/tax")]
    assert verdicts == [True, False, False, False] and not reach.may_write(f"{folder}/.ssh/authorized_keys")


def test_a_link_that_a_task_has_made_leads_nowhere(folder, tmp_path):
    reach, _ = reach_of(folder)
    (folder / "up").symlink_to(tmp_path)
    (folder / "file").symlink_to(tmp_path / "other")
    assert not content_of([f"{folder}/up/other", f"{folder}/file"], Scanner())
    assert not [file for file in reach_of(folder, within=reach)[1] if file.path.startswith(f"{tmp_path}/other")]
    with pytest.raises(OSError, match="behind a link"):
        confined(Delivery([Change(path := f"{folder}/up/new", File(path, "", 0))], str(folder), (), 1, is_rescan=True))
    assert not confined(Delivery([Change(f"{folder}/up/other", None)], str(folder), (), 1, is_rescan=True)).changes


def verdict(machine, audit, number, *arguments):
    """Run the filter as the kernel would."""
    data = struct.pack("iIQ6Q", number, audit, 0, *arguments, *[0] * (6 - len(arguments)))
    steps, at, loaded = list(struct.iter_unpack("HBBI", program_for(machine))), 0, 0
    while (step := steps[at])[0] != 0x06:
        code, if_so, if_not, value = step
        if code == 0x20:
            [loaded] = struct.unpack_from("I", data, value)
        else:
            at += if_so if (loaded == value if code == 0x15 else loaded & value) else if_not
        at += 1
    return {0x7FFF: "allowed", 0x7FC0: "held", 0x0005: "refused"}[step[3] >> 16]


@pytest.mark.parametrize(
    ("machine", "audit", "openat", "execve", "stat"),
    [("x86_64", 0xC000003E, 257, 59, 262), ("aarch64", 0xC00000B7, 56, 221, 79)],
)
def test_the_filter_holds_the_opening_of_files_but_not_of_folders(machine, audit, openat, execve, stat):
    calls = [(openat, 0, 0, os.O_RDONLY), (execve,), (openat, 0, 0, os.O_DIRECTORY), (stat,), (425,)]
    assert [verdict(machine, audit, *call) for call in calls] == ["held", "held", "allowed", "allowed", "refused"]
    assert verdict(machine, 0x40000003, openat) == "allowed"
