"""A submitter that is away lands its jobs' deliveries in order, and one that fails holds up no other."""

import errno
import os

import pytest

from clusterctl.client.arrivals import Arrivals, Row
from clusterctl.protocol.stored import Change, File, Output
from clusterctl.trees.fetch import Unavailable
from clusterctl.trees.lent import Lent
from tests.trees.deliveries import Work, fetch_from, texts, write


class Laptop:
    """A folder, and the deliveries that wait for it at a head."""

    def __init__(self, folder):
        self.home, self.rows, self.marks, self.lent = folder / "home", [], {}, Lent()
        self.home.mkdir()
        self.arrivals = Arrivals(folder / "notes", fetch_from(self.lent), lambda landed: self.marks.update([landed]))

    def deliver(self, job, before, after, whole="", also=()):
        work = Work(self.home, before, after, whole)
        self.lent.places |= work.lent.places
        changes = [*work.delivery.changes, *also]
        delivery = work.delivery._replace(job=job, changes=changes, outputs=[Output(str(self.home))])
        self.rows.append(Row(len(self.rows) + 1, "", delivery))
        return delivery

    def waiting(self):
        return [row for row in self.rows if row.serial > self.marks.get(row.delivery.job, 0)]

    def collect(self, job):
        rows = [row for row in self.waiting() if row.delivery.job == job]
        return list(map(os.path.basename, self.arrivals.land(job, rows, self.waiting())))


@pytest.fixture
def laptop(tmp_path):
    return Laptop(tmp_path)


def test_jobs_that_touch_one_path_land_in_order_and_each_reports_its_own_clash(laptop):
    write(laptop.home, {"edited": "own"})
    laptop.deliver(1, {}, {"other": "1"})
    laptop.deliver(2, {}, {"o": "2", "edited": "2"})
    laptop.deliver(3, {"o": "2"}, {"o": "3"})
    assert (laptop.collect(3), laptop.collect(2), laptop.collect(2)) == ([], ["edited.job2.n1"], [])
    assert texts(laptop.home) == {"o": "3", "edited": "own", "edited.job2.n1": "2"}


def test_a_delivery_that_cannot_land_holds_up_no_other_and_none_lands_twice(laptop):
    write(laptop.home, {"in": "the way", "log": "0,own,"})
    laptop.deliver(1, {}, {"in/x": "1"})
    laptop.deliver(1, {"log": "0,"}, {"log": "0,task,"})
    with pytest.raises(OSError, match="in/x"):
        laptop.collect(1)
    assert texts(laptop.home)["log"] == "0,own,task,"
    (laptop.home / "in").unlink()
    write(laptop.home, {"log": "0,own,task,more"})
    assert (laptop.collect(1), laptop.waiting()) == ([], [])
    assert texts(laptop.home) == {"in/x": "1", "log": "0,own,task,more"}


def test_an_error_halfway_through_repeats_no_join(laptop, monkeypatch):
    def replace(source, target, replace=os.replace):
        if str(target).endswith("/z"):
            raise OSError(errno.EIO, "Input/output error")
        replace(source, target)

    write(laptop.home, {"log": "0,own,"})
    laptop.deliver(1, {"log": "0,"}, {"log": "0,task,", "z": "1"})
    with monkeypatch.context() as patch, pytest.raises(OSError, match="/z"):
        patch.setattr(os, "replace", replace)
        laptop.collect(1)
    assert (laptop.collect(1), texts(laptop.home)) == ([], {"log": "0,own,task,", "z": "1"})


def test_a_damaged_delivery_is_given_up_and_a_retry_lands(laptop):
    laptop.deliver(1, {}, {"o": "1"})
    laptop.lent.places.clear()
    with pytest.raises(Unavailable):
        laptop.collect(1)
    assert list(laptop.arrivals.expected(laptop.waiting())) == []
    laptop.deliver(2, {}, {"o": "2"})
    assert (laptop.collect(2), texts(laptop.home)) == ([], {"o": "2"})


def test_a_link_that_one_delivery_makes_does_not_lead_the_next_out(laptop, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    laptop.deliver(1, {}, {}, also=[Change(str(laptop.home / "link"), File("", "", 0, link=str(outside)))])
    laptop.deliver(1, {}, {"link/x": "1"})
    with pytest.raises(OSError, match="not among the task's outputs"):
        laptop.collect(1)
    assert texts(outside) == {}


def test_a_checkpoint_that_the_user_has_deleted_stays_deleted(laptop):
    laptop.deliver(1, {"ck": "1"}, {"ck": "1,2"}, "ck")
    assert list(laptop.arrivals.expected(laptop.waiting())) == []
    laptop.deliver(2, {}, {"ck": "afresh"}, "ck")
    laptop.deliver(3, {"ck": "afresh"}, {"ck": "afresh,3"}, "ck")
    assert [each.job for each in laptop.arrivals.expected(laptop.waiting())] == [2, 3]
    assert (laptop.collect(3), laptop.collect(2), texts(laptop.home)) == ([], [], {"ck": "afresh,3"})


def test_a_checkpoint_is_restored_only_if_all_of_it_is_missing(laptop):
    old = laptop.deliver(1, {}, {"ck/step1": "1"}, "ck")
    write(laptop.home, {"ck/step2": "2"})
    laptop.arrivals.restore([old])
    (laptop.home / "ck").rename(laptop.home / "newer")
    laptop.arrivals.restore([old])
    assert texts(laptop.home) == {"ck/step1": "1", "newer/step2": "2"}


def test_a_job_lands_without_the_discarded_one_that_it_built_on(laptop):
    write(laptop.home, {"o": "0"})
    laptop.arrivals.inherit(2, 1, [laptop.deliver(1, {"o": "0"}, {"o": "1"})])
    laptop.rows.clear()
    laptop.deliver(2, {"o": "1"}, {"o": "2"})
    assert (laptop.collect(2), texts(laptop.home)) == ([], {"o": "2"})


def test_an_output_whose_file_the_user_deleted_before_a_later_job_does_not_take_that_jobs_place(laptop):
    laptop.deliver(1, {"model": "0"}, {"model": "abandoned", "extra": "1"})
    list(laptop.arrivals.expected(laptop.waiting()))
    laptop.deliver(2, {}, {"model": "afresh"})
    assert (laptop.collect(2), texts(laptop.home)) == ([], {"model": "afresh", "extra": "1"})
