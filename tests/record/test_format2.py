"""What format 2 stored opens whole. Never remake the folders `format2*`: add another beside them."""

import contextlib
import sqlite3
from unittest.mock import Mock

from clusterctl.client.format2 import Remembered
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.migration import migrate
from clusterctl.launch.folders import ClusterFolder
from clusterctl.launch.remote_head import RemoteHead
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.stored import NO_SYNC, Change, Delivery, File, Software
from clusterctl.record import database
from clusterctl.record.journal import Journal
from clusterctl.trees.overlay import delivery_in


def test_a_state_folder_of_format_2_can_be_read_and_used(shell, stored):
    stored("format2")
    assert [job["state"] for job in shell.json("jobs")] == ["failed", "failed", "done", "done"]
    assert [(row["id"], row["value"]) for row in shell.json("results", "sweep", expect=1)] == [
        ("2.1", None),
        ("1.2", 2),
    ]
    assert shell("logs", "3").stdout == "out\n"
    shell("up", "-n", "1")
    assert shell("submit", "builtins:len", "@4").stdout == "70000\n"


def test_a_head_marks_a_record_of_format_1_as_format_3_and_reading_does_not(shell, stored):
    def version():
        with contextlib.closing(sqlite3.connect(shell.clusters()[0].record)) as record:
            return record.execute("PRAGMA user_version").fetchone()[0]

    stored("format1")
    jobs = shell.json("jobs")
    assert version() == 1
    shell("up", "-n", "1")
    assert (version(), shell.json("jobs")) == (3, jobs)


def test_pipelines_data_sets_and_test_reports_of_format_2_can_be_read(shell, stored):
    stored("format2-files")
    assert [job["state"] for job in shell.json("jobs")] == ["done", "failed", "cancelled"]
    assert shell.json("results", "3", expect=1)[0]["error"]["task"] == "2.1"
    assert "cat '{d}' > parts/a" in shell.json("results", "first", "--junit", "all.xml")[0]["command"][-1]
    assert 'name="one"' in (shell.folder / "all.xml").read_text()


def test_environments_of_format_2_can_be_read(shell, stored):
    stored("format2-environments")
    [job] = shell.json("inspect", "1")
    assert job["requirements"].endswith("/requirements.txt")
    assert [(each["python"], each["sent"]) for each in job["environments"]] == [("3.11.2", {"six": "1.16.0"})]
    [blob] = shell.clusters()[0].files.iterdir()
    recipe, [build], _ = unpack(blob.read_bytes(), Software)
    assert (recipe.mode, [each.name for each in build.packages]) == (NO_SYNC, ["six"])


def test_where_a_head_is_and_what_has_landed_from_it_can_be_read(stored):
    log = stored("format2-remotes") / "remotes/0123456789ab.landed"
    assert RemoteHead.find("default").login[:4] == ("lab1", "ssh", "ada@lab1", 2222)
    landed, other = (Change(path := f"/home/ada/p/{n}.pt", File(path, "f-01", 4, False, 0o644, 5)) for n in (1, 2))
    assert Remembered(log).of(Delivery([landed, other], "", (), 1), Mock()).changes == [other]


def test_what_a_head_holds_for_a_submitter_elsewhere_becomes_a_delivery(stored):
    folder, journal = ClusterFolder(stored("format2-mirror") / "clusters/default"), Journal(database.in_memory())
    blocks = HeadBlocks(Mock(folder=folder), Mock(), Mock())
    for _ in range(2):
        migrate(folder, journal, blocks)
    [row] = journal.deliveries(7, 0)
    changes = delivery_in(blocks.store.read(row.tree)[0]).changes
    assert {path: new and blocks.store.read(new.key)[1] for path, new, *_ in changes} == {
        "/home/ada/p/1.pt": 3,
        "/home/ada/p/old.pt": None,
    }


def test_usage_metrics_steering_and_nested_jobs_of_format_2_can_be_read(shell, stored):
    stored("format2-activity")
    outer, inner, steered = shell.json("jobs")
    assert (inner["parent"], steered["paused"], steered["priority"]) == ("1.1", True, 2)
    [task] = shell.json("tasks", "1")
    assert (task["progress"], task["metrics"], task["peak_bytes"]) == (0.5, {"loss": 0.25}, outer["peak_bytes"])
    assert task["peak_bytes"] > 1 << 20 and shell.clusters()[0].config().settings.fair
    assert [shell.json("inspect", "1")[0][key] for key in ("secrets", "on_done")] == [["TOKEN"], "true"]
    assert shell("get", "2.1").stdout == "3\n"
