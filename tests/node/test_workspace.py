"""A workspace is a faithful copy for each job, and changes under a job only as its home does."""

import contextlib
import os
import threading
from pathlib import Path

import pytest

from clusterctl.base.files import stamp
from clusterctl.base.limits import BLOCK_BYTES
from clusterctl.node import copies
from clusterctl.node.blocks import NodeBlocks
from clusterctl.node.workspace import Holders, Workspace
from clusterctl.protocol.stored import UNREAD, File
from clusterctl.trees.entries import key_of
from clusterctl.trees.lent import Lent
from clusterctl.trees.scan import Scanner
from tests.trees.deliveries import fetch_from

TEXTS = Lent([b"f-1", b"f-2", b"f-3"])
fetch = fetch_from(TEXTS)


def file(path, text):
    """Describe a file that has no time, so that its copy is always too young to be known by its stamp."""
    return File(path, key_of(text.encode()), len(text))


@pytest.fixture
def copy(tmp_path):
    return Workspace(tmp_path / "root")


def contents(copy):
    return {str(path.relative_to(copy.root)): path.read_text() for path in Path(copy.root).rglob("*") if path.is_file()}


def write(copy, path, text):
    Path(copy.here(path)).write_text(text)


def test_the_next_job_finds_the_project_as_it_is_at_home(copy):
    copy.reset([file("/p/a", "f-1"), file("/p/gone", "f-1"), file("/p/b", "f-1")], fetch, "/p")
    write(copy, "/p/a", "spoilt")
    write(copy, "/p/litter", "old result")
    copy.reset([file("/p/a", "f-1"), file("/p/b", "f-2"), file("/../../out", "f-1")], fetch, "/p")
    assert contents(copy) == {"p/a": "f-1", "p/b": "f-2", "out": "f-1"}


def test_a_link_that_a_task_put_in_place_of_a_folder_is_not_written_through(copy, tmp_path):
    files = [File("/p/d", "", 0), file("/p/d/a", "f-1")]
    copy.reset(files, fetch, "/p")
    os.rename(copy.here("/p/d"), tmp_path / "elsewhere")
    os.symlink(tmp_path / "elsewhere", copy.here("/p/d"))
    copy.reset([files[0], file("/p/d/a", "f-2")], fetch, "/p")
    assert (contents(copy), (tmp_path / "elsewhere/a").read_text()) == ({"p/d/a": "f-2"}, "f-1")


def test_the_next_round_of_a_job_keeps_what_it_wrote_and_follows_its_home(copy):
    files = [file(f"/p/{name}", "f-1") for name in ("written", "edited", "deleted")]
    copy.reset([File("/p", "", 0), *files], fetch, "/p")
    write(copy, "/p/written", "by a call")
    write(copy, "/p/new", "by a call")
    copy.update([File("/p", "", 0), file("/p/written", "f-1"), file("/p/edited", "f-2")], fetch, "/p", Holders)
    assert contents(copy) == {"p/written": "by a call", "p/new": "by a call", "p/edited": "f-2"}


def test_a_version_that_went_home_from_here_does_not_come_back_over_a_newer_one(copy):
    copy.reset([], fetch, "/p")
    write(copy, "/p/out", "f-1")
    sent = file("/p/out", "f-1")._replace(modified_ns=5)
    copy.note_sent("/p/out", sent, stamp(copy.here("/p/out")))
    write(copy, "/p/out", "newer")
    copy.bring([sent], fetch)
    assert contents(copy) == {"p/out": "newer"}


def test_a_checkpoint_becomes_just_as_it_is_at_home(copy):
    files = [File("/p/ckpt", "", 0), file("/p/ckpt/a", "f-1")]
    copy.reset(files, fetch, "/p")
    write(copy, "/p/ckpt/a", "half")
    write(copy, "/p/ckpt/b", "half")
    copy.bring(files, fetch, "/p/ckpt")
    assert contents(copy) == {"p/ckpt/a": "f-1"}


def test_a_file_that_could_not_be_copied_is_copied_for_the_next_task(copy, tmp_path):
    files = [file("/p/item", "f-3")]
    copy.reset([], fetch, "/p")
    with pytest.raises(FileNotFoundError):
        copy.bring(files, lambda blocks: (Path(tmp_path, block.key).read_bytes() for block in blocks))
    copy.bring(files, fetch)
    assert contents(copy) == {"p/item": "f-3"}


def test_nothing_is_lent_or_removed_behind_a_link_that_leads_out_of_the_copy(copy, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "1.pt").write_text("precious")
    copy.reset([File("/p/ckpt", "", 0, link=str(shared))], fetch, "/p")
    copy.bring([file("/p/ckpt/1.pt", "f-1")], fetch)
    with pytest.raises(OSError, match="leads out of"):
        copy.bring([], fetch, "/p/ckpt/1.pt")
    assert (shared / "1.pt").read_text() == "precious"


def test_a_long_copy_does_not_hold_up_the_nodes_loop(copy):
    copy.reset([], fetch, "/p")
    write(copy, "/p/out", "made here")
    copying, noted, in_time = threading.Event(), threading.Event(), []

    def slow_fetch(blocks):
        copying.set()
        in_time.append(noted.wait(10))
        return fetch(blocks)

    lending = threading.Thread(target=copy.bring, args=[[file("/p/large", "f-1")], slow_fetch])
    lending.start()
    copying.wait()
    copy.note_sent("/p/out", sent := file("/p/out", "f-2"), stamp(copy.here("/p/out")))
    noted.set()
    lending.join()
    assert in_time == [True] and copy.lacking([sent]) == []


def test_a_host_that_cannot_hold_opens_refuses_stand_ins_by_name(copy, monkeypatch):
    monkeypatch.setattr(copies, "why_untraceable", lambda: "it is a Mac")
    use = copies.Copy(None, None, copy, bool)
    copy.reset([file("/p/a", "f-1")], fetch, "/p")
    use.check_traceable()
    copy.reset([File("/p/.env", UNREAD, 5, mode=0o600)], fetch, "/p")
    with pytest.raises(OSError, match=r"(?s)/p/\.env on demand, since it is a Mac.*--eager.*\.clusterctlignore"):
        use.check_traceable()


def test_a_large_file_is_read_from_the_workspace_that_has_it(tmp_path):
    content = os.urandom(2 * BLOCK_BYTES)
    (first := tmp_path / "first").write_bytes(content)
    large, blocks = (scanner := Scanner()).entry(str(first), first.stat()), NodeBlocks(*[None] * 4, tmp_path / "cache")
    with blocks.exchange.lending(scanner.lent), blocks.filling({str(first): large}) as arriving:
        assert b"".join(arriving) == content
    with blocks.filling({str(tmp_path / "second"): large}) as arriving:  # This node has no link on which to ask.
        assert b"".join(arriving) == content


@pytest.mark.parametrize("replacement", [None, "new"])
def test_a_stand_in_that_a_task_removes_while_it_is_fetched_is_only_a_missing_file(copy, replacement):
    class Home:
        def look_up(self, paths):
            os.rename(copy.here("/p/a"), copy.here("/p/moved"))
            if replacement:
                write(copy, "/p/a", replacement)
            return [file("/p/a", "f-1")]

        def filling(self, files):
            return contextlib.nullcontext(iter([b"f-1"]))

    copy.stand_ins.home = Home()
    copy.reset([File("/p/a", UNREAD, 3, modified_ns=5)], fetch, "/p")
    with pytest.raises(FileNotFoundError):
        copy.read(copy.here("/p/a"), Scanner())
