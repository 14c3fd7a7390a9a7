"""One rule decides what lands, from what the job began with, what it has made, and what is at home."""

import contextlib
import errno
import os

import pytest

from clusterctl.base import system
from clusterctl.base.limits import BLOCK_BYTES
from clusterctl.head.succession import Succession
from clusterctl.protocol.stored import Change, File, Output
from clusterctl.trees.landing import kept_folder
from clusterctl.trees.lent import Lent
from clusterctl.trees.overlay import overlay, superseding
from clusterctl.trees.scan import Scanner
from tests.trees.deliveries import Work, fetch_from, texts, write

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
    write(home, first)
    assert (Work(home, first, second, "ck").land(), Work(home, second, first, "ck").land()) == ([], [])
    assert texts(home) == first
    write(home, {"ck/notes": "own"})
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


STEPS = {"ck/a": "1", "ck/b": "1"}, {"ck/a": "2", "ck/b": "2"}


def test_a_checkpoint_folder_stays_the_same_folder_and_keeps_what_others_write_meanwhile(home, monkeypatch):
    swap, written = system.swap, {}

    def swap_among_writers(*paths):
        written[f"ck/new/{len(written)}"] = "own"
        write(home, dict([max(written.items())]))
        return swap(*paths)

    write(home, STEPS[0])
    inode = (home / "ck").stat().st_ino
    monkeypatch.setattr(system, "swap", swap_among_writers)
    assert Work(home, *STEPS, "ck").land() == []
    assert (len(written), texts(home), (home / "ck").stat().st_ino) == (2, STEPS[1] | written, inode)


def test_a_checkpoint_folder_that_cannot_move_is_changed_in_place(home, monkeypatch):
    def rename(source, target, rename=os.rename):
        if source == str(home / "ck"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        rename(source, target)

    write(home, STEPS[0])
    monkeypatch.setattr(system, "swap", lambda *_: False)
    monkeypatch.setattr(os, "rename", rename)
    assert (Work(home, *STEPS, "ck").land(), texts(home)) == ([], STEPS[1])


@pytest.mark.parametrize(("started", "beside"), [(1, ["f.job7.n1"]), (3, [])])
def test_a_staged_output_is_never_joined_and_replaces_what_landed_before_its_task_started(home, started, beside):
    write(home, {"f": "id,"})
    first, second, succession = (
        Work(home, {"f": "id,"}, {"f": "id,A"}),
        Work(home, {"f": "id,"}, {"f": "id,B"}),
        Succession(),
    )
    first.land()
    succession.note("", first.delivery.changes, at=2)
    assert succession.following("", second.delivery, started) == second.delivery  # That may be an addition.
    staged = second.delivery._replace(outputs=[Output(str(home / "f"), staged=True)])
    second.delivery = succession.following("", staged, started)
    assert (second.land(), texts(home)["f"]) == (beside, "id,A" if beside else "id,B")


@pytest.mark.parametrize(("whole", "name"), [("", "o"), ("ck", "ck/o"), ("ck", "ck")])
def test_a_folder_replaces_a_file_and_a_file_a_folder(home, whole, name):
    file, folder = {name: "old"}, {f"{name}/d/x": "new"}
    write(home, file)
    work = Work(home, file, folder, whole).with_folder(home / name)
    assert (work.land(), texts(home)) == ([], folder)
    assert (Work(home, folder, file, whole).land(), texts(home)) == ([], file)


def test_an_edit_stays_where_the_task_has_put_the_other_kind(home):
    write(home, own := {"file": "own", "folder/x": "own"})
    work = Work(home, {"file": "old", "folder/x": "old"}, {"file/x": "new", "folder": "new"}).with_folder(home / "file")
    assert work.land() == ["file.job7.n1", "folder.job7.n1"]
    assert texts(home) == own | {"file.job7.n1/x": "new", "folder.job7.n1": "new"}


def test_a_job_replaces_only_its_own_file_beside_ours(home):
    write(home, {"f.job7.n1": "another cluster's"})
    assert Work(home, {}, {"f": "1"}).land() == []
    for text in "23":
        assert Work(home, {}, {"f": text}).land() == ["f.job7.n1.2"]
    assert texts(home) == {"f": "1", "f.job7.n1": "another cluster's", "f.job7.n1.2": "3"}


def test_folders_get_their_modes_unless_we_have_changed_them(home):
    for name, mode in ("taken", 0o755), ("changed", 0o750), ("closed", 0o555):
        (home / name).mkdir()
        (home / name).chmod(mode)
    work = Work(home, {}, made := {"new/f": "1", "closed/f": "1"}).with_folder(home / "new", 0o555)
    work.with_folder(home / "taken", 0o700, was=0o755).with_folder(home / "changed", 0o700, was=0o755).land()
    modes = {path.name: path.stat().st_mode & 0o777 for path in home.iterdir()}
    assert (modes, texts(home)) == ({"new": 0o555, "taken": 0o700, "changed": 0o750, "closed": 0o555}, made)


@pytest.mark.parametrize("whole", ["", "o"])
def test_nothing_is_written_through_a_link_of_the_same_delivery(home, whole):
    (outside := home.with_name("outside")).mkdir()
    write(home, {"o": "old"})
    work = Work(home, {"o": "old"}, {"o/link/x": "new"}, whole).with_folder(home / "o")
    link = Change(str(home / "o/link"), File("", "", 0, link=str(outside)))
    work.delivery = work.delivery._replace(changes=[*work.delivery.changes, link])
    with contextlib.suppress(FileExistsError):
        work.land()
    assert texts(outside) == {}


def test_a_rescan_appends_in_place_and_fetches_only_the_tail(home):
    def scanned(folder, tail):
        write(folder, {"log": "x" * BLOCK_BYTES + tail})
        os.utime(folder / "log", ns=(0, 10**18 + len(tail)))
        return Scanner().scan([str(folder / "log")])[0]

    work, origin, new = Work(home, {}, {}), scanned(home, "1"), scanned(home.with_name("node"), "12")
    work.delivery = work.delivery._replace(changes=[Change(origin.path, new, origin)], is_rescan=True)
    with open(home / "log") as follower:
        follower.read()
        (landing := work.landing()).stage(fetch_from(Lent([b"12"])))
        assert (landing.commit(), follower.read()) == ([], "2")
    assert (home / "log").stat().st_mtime_ns == new.modified_ns


@pytest.mark.parametrize("left", ["1", "12", "12\0\0", "1234"])
def test_an_append_that_was_cut_short_is_finished(home, monkeypatch, left):
    def cut_short(*_):
        write(home, {"log": left})
        raise KeyboardInterrupt

    write(home, {"log": "1"})
    work = Work(home, {"log": "1"}, {"log": "1234"})
    work.delivery = work.delivery._replace(is_rescan=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("clusterctl.trees.landing.extend", cut_short)
        work.land()
    assert (work.land(), texts(home)) == ([], {"log": "1234"})


def test_a_small_file_of_the_users_that_a_rescan_replaces_is_kept_aside(home):
    write(home, {"f": "uncommitted"})
    work = Work(home, {"f": "uncommitted"}, {"f": "stashed"})
    work.delivery = work.delivery._replace(is_rescan=True)
    work.land()
    assert (texts(home), list(texts(kept_folder(work.notes, 7)).values())) == ({"f": "stashed"}, ["uncommitted"])
