"""One rule decides what lands, from what the job began with, what it has made, and what is at home."""

import errno
import os

import pytest

from clusterctl.base import system
from clusterctl.protocol.stored import Change
from clusterctl.trees.landing import kept_folder
from clusterctl.trees.overlay import overlay, superseding
from clusterctl.trees.scan import Scanner
from tests.files.deliveries import Work, texts, write

# Each has what the job began with, what it has made and what is at home, and then what is there and what is beside it.
RULE = {
    "new": (None, "new", None, "new", None),
    "untouched": ("old", "new", "old", "new", None),
    "deleted at home": ("old", "new", None, "new", None),
    "equal": ("old", "new", "new", "new", None),
    "edited at home": ("old", "new", "own", "own", "new"),
    "made at home": (None, "new", "own", "own", "new"),
    "both added": ("1\n", "1\ntask\n", "1\nuser\n", "1\nuser\ntask\n", None),
    "only one added": ("1\n", "1\ntask\n", "2\nuser\n", "2\nuser\n", "1\ntask\n"),
    "deleted": ("old", None, "old", None, None),
    "deleted, but edited at home": ("old", None, "own", "own", None),
}


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def present(texts):
    return {name: text for name, text in texts.items() if text is not None}


@pytest.mark.parametrize("case", RULE)
def test_the_rule(home, case):
    began, made, at_home, there, beside = RULE[case]
    write(home, present({"f": at_home}))
    assert Work(home, present({"f": began}), present({"f": made})).land() == (["f.job7.n1"] if beside else [])
    assert texts(home) == present({"f": there, "f.job7.n1": beside})


def test_a_backup_or_a_chmod_is_no_edit_and_an_edit_that_keeps_the_time_is_one(home):
    write(home, {"touched": "old", "edited": "own"})
    os.chmod(home / "touched", 0o600)
    os.utime(home / "edited", ns=(0, 10**18))
    Work(home, {"touched": "old", "edited": "old"}, {"touched": "new", "edited": "new"}).land()
    assert texts(home) == {"touched": "new", "edited": "own", "edited.job7.n1": "new"}


def test_a_file_of_the_users_that_a_task_deletes_is_kept_aside(home):
    write(home, {"f": "old"})
    (work := Work(home, {"f": "old"}, {})).land()
    assert list(texts(kept_folder(work.notes, 7)).values()) == ["old"]


@pytest.mark.parametrize("disk", ["usual", "no exchange", "no hard links"])
def test_a_checkpoint_lands_as_one_or_wholly_beside(home, monkeypatch, disk):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    if disk != "usual":
        monkeypatch.setattr(system, "swap", lambda *_: False)
    if disk == "no hard links":
        monkeypatch.setattr(os, "link", refuse)
    first, second = {"ck/a": "1", "ck/b": "1", "ck/same": "0"}, {"ck/a": "2", "ck/c": "2", "ck/same": "0"}
    write(home, first | {"ck/notes": "own"})
    assert Work(home, first, second, "ck").land() == []
    assert texts(home) == second | {"ck/notes": "own"}
    write(home, {"ck/a": "own"})
    assert Work(home, second, second | {"ck/a": "3", "ck/c": "3"}, "ck").land() == ["ck.job7.n1"]
    assert texts(home / "ck") == {"a": "own", "c": "2", "same": "0", "notes": "own"}
    assert texts(home / "ck.job7.n1") == {"a": "3", "c": "3", "same": "0"}


def test_a_checkpoint_that_replaces_one_which_has_not_landed_does_the_work_of_both(home):
    steps = [{"ck/a": "0", "ck/0": "0"}, {"ck/a": "1", "ck/1": "1"}, {"ck/a": "2", "ck/2": "2"}]
    write(home, steps[0])
    older, newer = Work(home, *steps[:2], "ck"), Work(home, *steps[1:], "ck")
    newer.delivery = superseding(older.delivery, newer.delivery)
    assert (newer.land(), texts(home)) == ([], steps[2])


def test_a_full_disk_names_the_output_and_changes_nothing(home, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(home, {"f": "old"})
    work = Work(home, {"f": "old"}, {"f": "new"})
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match="No space") as caught:
        work.land()
    work.landing().forget()
    assert (caught.value.filename, texts(home)) == (str(home / "f"), {"f": "old"})


@pytest.mark.parametrize("case", [case for case in RULE if case != "both added"])
def test_a_job_that_sees_an_output_before_it_lands_sees_what_the_landing_leaves(home, case):
    began, made, at_home, _, _ = RULE[case]
    write(home, present({"f": at_home}))
    work = Work(home, present({"f": began}), present({"f": made}))
    seen = {file.path: file for file in Scanner().scan([str(home / "f")])}
    overlay(seen, work.delivery, lambda _: True)
    work.land()
    assert [file.key for file in seen.values()] == [file.key for file in Scanner().scan([str(home / "f")])]


def test_a_version_that_the_copy_has_sent_home_before_is_replaced_too(home):
    write(home, {"f": "first"})
    first, work = Work(home, {}, {"f": "first"}), Work(home, {"f": "old"}, {"f": "second"})
    [change] = work.delivery.changes
    work.delivery = work.delivery._replace(changes=[Change(*change[:3], [first.delivery.changes[0].new])])
    assert (work.land(), texts(home)) == ([], {"f": "second"})
