"""The dashboard under Textual's pilot: with made-up statuses for its looks, and with a real cluster for its keys."""

import asyncio
import time
from unittest.mock import Mock

import pytest
from rich.cells import cell_len

from clusterctl.cli.dashboard.app import Dashboard
from clusterctl.cli.dashboard.drawing import curve
from clusterctl.cli.dashboard.feed import Refresh
from clusterctl.client.address import HeadAddress
from clusterctl.protocol.client import JobStatus, NodeStatus, Status, WorkerStatus
from clusterctl.protocol.node import Health
from clusterctl.protocol.stored import Card, Notice, Settings
from tests.servers import wait_until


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


class Watcher:
    """This is someone who looks at the dashboard and presses its keys."""

    def __init__(self, pilot):
        self.app, self.press, self._pilot = pilot.app, pilot.press, pilot

    def lines(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    def text(self):
        return "\n".join(self.lines())

    async def sees(self, *texts, without="\0"):
        deadline = time.monotonic() + 30
        while without in (shown := self.text()) or not all(text in shown for text in texts):
            assert time.monotonic() < deadline, f"{texts} without {without!r}\n{shown}"
            await asyncio.sleep(0.1)

    async def is_told(self, status, trouble=""):
        self.app._on_news(Refresh(status, trouble))
        await self._pilot.pause()


def watch(story, size=(80, 24), address=None):
    async def run():
        async with Dashboard(address or HeadAddress.named()).run_test(size=size) as pilot:
            await story(Watcher(pilot))

    asyncio.run(run())


@pytest.fixture
def look(monkeypatch):
    """Give a function that shows a status, presses keys, and gives the screen's text."""
    monkeypatch.setattr("clusterctl.cli.dashboard.app.StatusFeed", Mock())

    def look(status, *keys, size=(80, 24), absence=""):
        async def story(watcher):
            await watcher.is_told(status)
            await watcher.press(*keys)
            await watcher.is_told(None if absence else status, absence)
            seen.append(watcher.text())

        seen = []
        watch(story, size)
        return seen[0]

    return look


def test_a_small_cluster_is_shown_whole(look):
    text = look(status([node(1), node(2, link="relayed"), node(3)]))
    for words in ["3/6 workers busy", "2.5 tasks/s", "head ─0.3ms─▸ lab1", "lab2 ═relayed", "120/300"]:
        assert words in text
    assert "1m20s left  2 failed" in text and "q quit" in text


def test_each_gpu_is_shown_under_its_node(look):
    cards = [Card("0", 16 << 30, 6 << 30, 0, 0.8), Card("1", 16 << 30, 12 << 30, 12 << 30)]
    text = look(status([node(1)._replace(cards=cards, reserved=[0.5, 0.0])]), size=(120, 30))
    ours, theirs = (line for line in text.splitlines() if "└ GPU" in line)
    assert "GPU 0  50% taken" in ours and "80%" in ours and "6 GiB of 16 GiB" in ours
    assert "others hold 12 GiB" in theirs and "free" not in theirs


def test_trouble_comes_first_among_a_hundred_nodes(look):
    text = look(status(hundred()))
    first, second = text.partition("NODE")[2].splitlines()[1:3]
    assert " ".join(first.split()).startswith("lab99 ✗ dead the node was killed by SIGKILL")
    assert second.split()[:3] == ["lab77", "?", "suspect"]
    for words in ["degraded", "lab42 ═relayed", "lab61", "broken", "sweep", "Events"]:
        assert words in text


def test_arrows_lead_from_the_jobs_to_the_last_node_and_a_filter_narrows_them(look):
    assert "▌lab100  ● healthy" in look(status(hundred()), "up", "end")
    text = look(status(hundred()), "slash", *"lab42", "enter")
    assert "lab42  ● healthy" in text and "lab99" not in text.partition("NODE")[2]


@pytest.mark.parametrize("size", [(160, 50), (40, 10), (3, 3)])
def test_it_fills_a_screen_of_any_size_exactly(look, size):
    for nodes in [], hundred():
        lines = look(status(nodes), size=size).split("\n")
        assert (set(map(cell_len, lines)), len(lines)) == ({size[0]}, size[1])


def test_markup_and_escapes_show_as_text(look):
    odd = status([node(1)], job="[red]a\x1b[2J")
    assert "[red]a\\x1b[2J" in look(odd) and "Cancel job 7 ([red]a\\x1b[2J)" in look(odd, "c")


def test_the_last_picture_stays_while_the_head_is_away(look):
    text = look(status([node(1)]), absence="the head is not running\n`clusterctl up` resumes it.")
    assert "✗ no head" in text and "`clusterctl up` resumes it." in text and "lab1" in text


def test_a_curve_goes_from_its_first_point_to_its_last_whatever_their_size():
    assert [line.plain for line in curve([(0, 1.7e308), (1, -1.7e308)], 13, 2, "")] == [
        " 1.7e+308 ┤⢣ ",
        "-1.7e+308 ┤ ⢣",
    ]
    assert len(curve([(5, 1)], 20, 3, "")) == 3


MODEL = """
    import os, sys, time, clusterctl
    def fit(n: int):
        if n == 2 and not os.path.exists("fixed"):
            raise ValueError("diverged")
        clusterctl.report(progress=0.5, loss=0.75)
        print("epoch one"), print("\\rstep 1", "\\rstep 2", end="")
        while n == 3 and not os.path.exists("fixed"):
            time.sleep(0.01)
        return [n, "a value"]
"""


def test_keys_lead_to_a_live_log_and_steer_a_real_job(shell):
    async def story(watcher):
        await watcher.sees("2/4", "1.2     failed on local1: ValueError: diverged", "loss=0.75  step 2")
        await watcher.press("p")
        await watcher.sees("‖ paused")
        await watcher.press("enter")
        await watcher.sees("▌1.3", without="Events")
        await watcher.press("down", "w")
        await watcher.sees("task 1.4 (4) is waiting: its job is paused")
        await watcher.press("escape", "up", "enter")
        await watcher.sees("Metrics", "loss 0.75", "epoch one", "step 2", without="step 1")
        await watcher.press("c", "n", "c", "y")
        await watcher.sees("- cancelled")
        await watcher.press("escape", "slash", *"diverged", "enter")
        await watcher.sees("1 found", "▌1.2")
        await watcher.press("p")
        await watcher.sees("2 done, 1 failed, 1 cancelled")
        await watcher.press("h")
        await watcher.sees("Handles of job 1", '[4, "a value"]')
        shell.write("fixed", "")
        await watcher.press("escape", "escape", "escape", "r", "y")
        await watcher.sees("✓ done", "Events")
        await asyncio.to_thread(wait_until, lambda: [job["state"] for job in shell.json("jobs")] == ["failed", "done"])
        await watcher.press("question_mark")
        await watcher.sees("Pause or resume the job or node.")

    shell.write("model.py", MODEL)
    shell("up", "-n", "1")
    shell("submit", "--detach", "model:fit", ":::", "1", "2", "3", "4")
    watch(story, (160, 50))


def test_only_the_rows_in_view_are_fetched_of_a_large_job(shell):
    async def story(watcher):
        await watcher.sees("0/20,000")
        await watcher.press("enter")
        await watcher.sees("▌1.1 ", without="Events")
        await watcher.press("end")
        await watcher.sees("▌1.20000")
        assert len(watcher.app.screen.focused.page.lines) < 60

    shell("up", "-n", "1"), shell("pause", "local1")
    shell("submit", "--detach", "--grid", "n=1..20000", "--", "echo", "{n}")
    watch(story)
