"""`up`, `status` and `down`, as scripts and as people at a terminal meet them."""

import json
import os
import signal

import pytest

from clusterctl.admin import dismissal, lifecycle
from tests.product.hosts.sites import Site
from tests.screen import screen
from tests.shell import CLUSTERCTL


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


def test_status_has_the_fields_that_scripts_rely_on(lab):
    [status] = lab.json("status")
    assert {"cluster", "state", "head", "ring", "tasks", "nodes"} <= set(status)
    assert set(status["ring"]) == {"round", "latency_ms", "order"}
    assert list(status["tasks"]) == ["waiting", "running", "done", "failed", "cancelled"]
    assert {"name", "state", "reason", "pid", "restarts", "workers"} <= set(status["nodes"][0])
    assert [worker["index"] for node in status["nodes"] for worker in node["workers"]] == [0, 1, 2, 3]
    assert lab("status").stdout.startswith("cluster default is healthy: 2 nodes, 4 workers")
    assert lab.json("status", "--cluster", "absent", expect=125)[0]["error"]["kind"] == "unavailable"


def test_watching_off_a_terminal_prints_lines_until_it_is_terminated(lab):
    with lab.start("status", "--watch", "--json") as watcher:
        assert json.loads(watcher.stdout.readline())["state"] == "healthy"
        watcher.terminate()
        assert (watcher.stderr.read(), watcher.wait()) == ("", 143)


def test_named_clusters_stand_side_by_side(site):
    site("up", "-n", "1", "--cluster", "one")
    site("up", "-n", "2", "--cluster", "two")
    site("down", "--cluster", "one")
    assert "is not up" in site("down", "--cluster", "one").stderr
    assert "is down" in site("status", "--cluster", "one", expect=125).stderr
    assert "no node named elsewhere" in site("down", "--cluster", "two", "elsewhere", expect=2).stderr
    rows = [(row["cluster"], row["state"], row["workers"]) for row in site.json("status", "--all")]
    assert rows == [("one", "down", 0), ("two", "healthy", 2)]


def test_down_gets_past_a_hung_head_and_still_cancels_its_jobs(site, monkeypatch):
    site(*site.up(1))
    site("submit", "--detach", "--", "sleep", "600")
    [cluster] = site.clusters()
    cluster.head().send(signal.SIGSTOP)
    monkeypatch.setattr(dismissal, "HUNG_SECONDS", 1.0)
    assert lifecycle.take_down(cluster)
    site.assert_nothing_is_left()
    assert site.json("jobs")[0]["state"] == "cancelled"


def test_down_saves_kept_values_though_the_head_is_hung(site, monkeypatch):
    site(*site.up(1))
    site("submit", "numpy:ones", "100000")
    [cluster] = site.clusters()
    cluster.head().send(signal.SIGSTOP)
    monkeypatch.setattr(dismissal, "HUNG_SECONDS", 1.0)
    lifecycle.take_down(cluster)
    assert [(handle["state"], handle["nodes"]) for handle in site.json("handles")] == [("ready", ["head"])]


def test_the_dashboard_follows_trouble_a_resize_and_the_heads_absence(site):
    site(*site.up())
    status = site.status()
    with screen(site, *CLUSTERCTL, "status", "--watch") as terminal:
        terminal.wait_for("● healthy", "─▸ local1", "─▸ local2", "0/2 workers busy")
        os.kill(status["nodes"][1]["pid"], signal.SIGSTOP)
        terminal.wait_for("▲ degraded", "local2  ? suspect")
        site("status", expect=1)
        os.kill(status["nodes"][1]["pid"], signal.SIGCONT)
        terminal.resize(120, 40)
        terminal.wait_for("─" * 110, "is back")
        os.kill(status["head"]["pid"], signal.SIGKILL)
        terminal.wait_for("✗ no head", "`clusterctl up` resumes it.", "local2")
        site("up")
        terminal.wait_for("default  ● healthy")
        terminal.type("q")
        terminal.wait_for("exit 0")


def test_on_a_terminal_up_draws_its_nodes_and_down_asks_first(site):
    with screen(site, *CLUSTERCTL, *site.up()) as terminal:
        terminal.wait_for("✓ local1", "✓ local2", "exit 0")
        assert terminal.text().count("local1") == 1
    site("submit", "--detach", "--name", "nightly", "--", "sleep", "600")
    for answer, outcome in [("\n", "still up\nexit 1"), ("y\n", "is down\nexit 0")]:
        with screen(site, *CLUSTERCTL, "down") as terminal:
            terminal.wait_for("1 unfinished job", "nightly", "[y/N]")
            terminal.type(answer)
            terminal.wait_for(outcome)
