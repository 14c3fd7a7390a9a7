import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from clusterctl.cli.views.dashboard import Dashboard
from clusterctl.protocol.client import JobStatus, NodeStatus, Notice, Status, WorkerStatus
from clusterctl.protocol.model import Settings
from clusterctl.protocol.node import Health


def node(number, state="healthy", reason="", link="direct"):
    name, load = f"lab{number}", number * 37 % 100 / 100
    row = Health(name, 1, load, 0.3, [0.8, 0.6] if number == 1 else [], 1, 0, 0.2 + number % 7 / 10)
    workers = [WorkerStatus(2 * number, 1, 1 << 41), WorkerStatus(2 * number + 1, None, None)]
    return NodeStatus(name, "ssh", state, reason, 1, "3.11", 0, 0, workers, row, [load / 2, load] * 8, link)


def status(nodes, job="sweep"):
    order = [node.name for node in nodes if node.state == "healthy"]
    jobs = [JobStatus(7, job, "model.py:fit", "running", [170, 10, 118, 2, 0], 0.0, 0.0, seconds_left=80.0)]
    notices = [Notice(n, node.name, node.reason or "joined") for n, node in enumerate(nodes)]
    healthy = len(order) == len(nodes)
    return Status(
        1, 100.0, healthy, "", 412, True, 1.8, 0.3, order, jobs[0].counts, 2.5, nodes, jobs, notices, Settings()
    )


def hundred():
    nodes = [node(number) for number in range(1, 101)]
    nodes[41] = node(42, link="relayed")
    nodes[60] = node(61, link="broken")
    nodes[76] = node(77, "suspect", "unreachable: it has stopped answering", "")
    nodes[98] = node(99, "dead", "the node was killed by SIGKILL\nits last words", "")
    return nodes


def drawn(dashboard, width=80, height=24):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(dashboard.frame(width, height))
    return console.file.getvalue()


def showing(status):
    dashboard = Dashboard("lab")
    dashboard.see(status)
    return dashboard


def test_a_small_cluster_is_shown_whole():
    text = drawn(showing(status([node(1), node(2, link="relayed"), node(3)])))
    for words in ["3/6 workers busy", "2.5 tasks/s", "head ─0.3ms─▸ lab1", "lab2 ═relayed", "2 at 70%", "120/300"]:
        assert words in text
    assert "1m20s left  2 failed" in text


def test_trouble_comes_first_among_a_hundred_nodes():
    text = drawn(showing(status(hundred())))
    first, second = text.partition("NODE")[2].splitlines()[1:3]
    assert " ".join(first.split()) == "lab99 ✗ dead the node was killed by SIGKILL"
    assert second.split()[:3] == ["lab77", "?", "suspect"]
    for words in ["degraded", "lab42 ═relayed", "lab61", "broken", "sweep", "Events"]:
        assert words in text


def test_scrolling_stops_at_the_last_node():
    dashboard = showing(status(hundred()))
    dashboard.scroll = 1000
    assert "lab100  ● healthy" in drawn(dashboard)


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (40, 10), (10, 3), (1, 1)])
def test_it_fills_a_screen_of_any_size_exactly(width, height):
    for nodes in [[], [node(1)], hundred()]:
        lines = drawn(showing(status(nodes)), width, height).splitlines()
        assert len(lines) == height
        assert max(map(cell_len, lines)) <= width


def test_markup_and_escapes_show_as_text():
    assert "[red]a\\x1b[2J" in drawn(showing(status([node(1)], job="[red]a\x1b[2J")))


def test_the_last_picture_stays_while_the_head_is_away():
    dashboard = showing(status([node(1)]))
    dashboard.miss("the head is not running\n`clusterctl up` resumes it.")
    text = drawn(dashboard)
    assert "✗ no head" in text and "`clusterctl up` resumes it." in text and "lab1" in text
