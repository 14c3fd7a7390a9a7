"""What holds for local and SSH nodes alike."""

import os
import signal

import pytest

from tests.servers import wait_until


@pytest.fixture(params=["local", "ssh"])
def site(request, new_site):
    with new_site(request.param) as site:
        yield site


def test_up_can_be_repeated_and_down_leaves_nothing(site):
    rivals = [site.start(*site.up()) for _ in range(2)]
    for rival in rivals:
        assert "2 nodes, 2 workers" in rival.communicate()[1]
        assert rival.returncode == 0
    status = site.status()
    assert (status["state"], status["ring"]["order"]) == ("healthy", ("head", *site.names))
    assert status["ring"]["round"] > 0

    [again] = site.json("up")
    assert again["head"] == status["head"]
    assert [node["pid"] for node in again["nodes"]] == [node["pid"] for node in status["nodes"]]
    assert "contradicts --workers 3" in site("up", "-n", "3", expect=2).stderr

    site("submit", "--detach", "--shell", f"setsid sleep 600 >/dev/null 2>&1 & touch {site.gate}; wait")
    wait_until(site.gate.exists)
    assert "is down" in site("down").stderr
    site.assert_nothing_is_left()
    assert site.json("jobs")[0]["state"] == "cancelled"


def test_a_node_is_added_and_another_drained_while_work_runs(site):
    first, second = site.names
    site(*site.up(1))
    site("submit", "builtins:bytes", "1000000")
    job = site.start_gated(first)
    site(*site.up(2))

    draining = site.start("down", first)
    site.wait_for("state", lambda states: states[first] == "draining")
    assert site.finish_gated(job) == (first, 1)
    assert f"removed {first}" in draining.communicate()[1]
    assert [worker["index"] for worker in site.nodes("workers")[second]] == [1]
    assert site.nodes("state") == {second: "healthy"}
    assert site("submit", "builtins:len", "@1").stdout == "1000000\n"


def test_a_killed_head_is_resumed_and_a_killed_node_restarted(site):
    first, second = site.names
    site(*site.up())
    job, pids = site.start_gated(first), site.nodes("pid")
    head = site.clusters()[0].head()
    head.send(signal.SIGKILL)
    assert head.wait(30)
    assert "`clusterctl up` resumes it" in site("status", expect=125).stderr

    site("up")
    assert site.nodes("pid") == pids
    assert site.finish_gated(job) == (first, 1)

    os.kill(pids[second], signal.SIGKILL)
    site.wait_for("restarts", lambda restarts: restarts == {first: 0, second: 1})
    site("submit", "--on", second, "--", "true")
    site("down")
    site.assert_nothing_is_left()
