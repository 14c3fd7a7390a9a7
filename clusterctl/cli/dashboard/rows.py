"""What the dashboard's tables show of nodes, jobs, tasks, handles and events at a given width."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.text import Text

from clusterctl.base.units import format_duration, format_size
from clusterctl.cli.dashboard.drawing import aligned, badge, colour, meter, plain, sparkline
from clusterctl.cli.views.jobs import JOB_FIELDS, count_of, ended_text, job_standing, share_done, timing
from clusterctl.cli.views.nodes import NODE_FIELDS, WORST_FIRST, occupancy, remark, running_text
from clusterctl.cli.views.tasks import inputs_text, last_words, metrics_text, task_fields
from clusterctl.cli.views.terminal import clipped, one_line
from clusterctl.cli.views.values import preview, type_text
from clusterctl.cli.views.wording import clock, whole_seconds
from clusterctl.client.fields import handle_state
from clusterctl.protocol.client import JobStatus, NodeStatus, Status, TaskView
from clusterctl.protocol.ids import handle_text, job_of, task_text
from clusterctl.protocol.stored import FAILED, RUNNING, Card
from clusterctl.sweep.request import Request

NODE, JOB, TASK, HANDLE = "node", "job", "task", "handle"
# A table has all its columns from this width on.
_WIDE = 120


class Selection(NamedTuple):
    """What a row stands for, and so what a key acts on while the cursor is there."""

    kind: str
    id: str  # As a user would type it.
    card: str = ""  # A node has further rows for its GPUs.
    job: int = 0  # A task is listed under this job, which is not its own if a retry has kept it.

    @property
    def without_output(self) -> str:
        """The id, with a handle's cut down to its task's."""
        return self.id.partition(":")[0]


class Page(NamedTuple):
    """A table of `length` rows, or the part of one that begins at `start`."""

    header: Text | None
    lines: Sequence[Text]
    items: Sequence[Selection | None]
    length: int
    start: int = 0

    @property
    def header_rows(self) -> int:
        return 0 if self.header is None else 1


def page(titles: Sequence[str], rows: Sequence[tuple[Selection | None, list[Text]]], right: Sequence[str] = ()) -> Page:
    """Align rows under their titles. A column that is empty in every row is left out."""
    used = {n for _, cells in rows for n, cell in enumerate(cells) if cell}
    table, items = [cells for _, cells in rows], [item for item, _ in rows]
    if not (titles and rows):
        return Page(None, aligned(table), items, len(rows))
    header = [plain(title if n in used else "", "dim") for n, title in enumerate(titles)]
    first, *lines = aligned([header, *table], [n for n, title in enumerate(titles) if title in right])
    return Page(first, lines, items, len(rows))


def matches(words: str, *texts: object) -> bool:
    """Say whether each word of a filter occurs in one of the texts, in any case."""
    whole = " ".join(map(str, texts)).casefold()
    return all(word in whole for word in words.casefold().split())


def nodes(status: Status, width: int, filter: str = "") -> Page:
    """List the nodes, worst first."""
    ranked = sorted(status.nodes, key=lambda node: (WORST_FIRST.index(node.state), node.link != "broken"))
    shown = [node for node in ranked if matches(filter, node.name, node.state, node.reason)]
    titles = ["NODE", "STATE", "CPU", "MEMORY", "BUSY", "LOAD", "VALUES", ""]
    rows = []
    for node in shown:
        rows.append((Selection(NODE, node.name), _node(node, width)))
        if node.health:
            for card, reserved in zip(node.cards or (), node.reserved, strict=True):
                rows.append((Selection(NODE, node.name, card.id), _card(card, reserved, width)))
    return page(titles, rows, right=["BUSY", "VALUES"])


def _bars(width: int) -> int:
    """Give the width of a node's bars."""
    if width >= _WIDE:
        return 16
    return 6 if width >= 76 else 0


def _card(card: Card, reserved: float, width: int) -> list[Text]:
    """Give the row of a card, which is under its node's and has its load in the column of the CPUs."""
    if reserved:
        state = plain(f"{reserved:.0%} taken", "cyan")
    else:
        state = plain("free" if card.others < card.size / 4 else "", "dim")
    memory = plain(f"{format_size(card.used)} of {format_size(card.size)}" if card.size else "", "dim")
    if card.others > card.size / 20:
        memory += plain(f"  others hold {format_size(card.others)}", "yellow")
    return [
        plain(f"└ GPU {clipped(card.id, 12)}", "dim"),
        state,
        meter(card.load, _bars(width), "magenta"),
        meter(card.used / (card.size or 1), _bars(width), "magenta"),
        memory,
    ]


def _node(node: NodeStatus, width: int) -> list[Text]:
    start = [plain(clipped(node.name, width // 4), "bold"), badge(node.state)]
    busy, _ = occupancy([node])
    if node.state not in ("healthy", "paused") or not (row := node.health):
        work = f"; {busy} busy" if busy else ""
        return [*start, plain(remark(node) + work, colour(node.state).removeprefix("bold "))]
    bars = _bars(width)
    running = running_text(node)
    return [
        *start,
        meter(row.cpu, bars, "green"),
        meter(row.memory, bars, "red" if row.memory > 0.9 else "green"),
        Text(NODE_FIELDS["busy"].text(node)),
        sparkline(node.loads, 16 if width >= _WIDE else 8),
        Text(format_size(row.stored) if row.stored and width >= _WIDE else ""),
        plain(f"↻{node.restarts}  " if node.restarts else "", "yellow") + plain(running and f"runs {running}", "dim"),
    ]


def jobs(status: Status, width: int, filter: str = "") -> Page:
    """List the unfinished jobs, and then the latest of the others."""
    ranked = sorted(status.jobs, key=lambda job: (1, -job.id) if job.over else (0, job.id))
    shown = [job for job in ranked if matches(filter, job.id, job.name, job.what, job_standing(job))]
    titles = ["JOB", "WHAT", "STATE", "PROGRESS", "TASKS", "RUNNING", "TIME", "CPU", "MEMORY", ""]
    rows = [(Selection(JOB, str(job.id)), _job(job, status.now, width)) for job in shown]
    return page(titles, rows, right=["JOB", "TASKS", "RUNNING", "CPU", "MEMORY"])


def _job(job: JobStatus, now: float, width: int) -> list[Text]:
    running, failed = count_of(job, RUNNING), count_of(job, FAILED)
    state, is_wide = job_standing(job), width >= _WIDE
    steering = {"priority": job.steering.priority, "at most": job.steering.max_parallel}
    notes = ", ".join(f"{name} {value}" for name, value in steering.items() if value is not None and not job.over)
    return [
        plain(str(job.id), "bold"),
        plain(clipped(one_line(job.name or job.what), max(8, width // 4 - 4))),
        badge(state),
        meter(share_done(job), 24 if width >= 150 else 6, colour(state)),
        Text(ended_text(job)),
        Text(f"{running:,}" if running and is_wide else ""),
        plain(timing(job, now), "dim" if job.over else ""),
        *(Text(field.text(job) if is_wide else "") for field in JOB_FIELDS.pick("cpu_seconds", "peak_bytes")),
        plain(f"{failed:,} failed  " if failed else "", "red") + plain(notes, "dim"),
    ]


def tasks(views: Sequence[TaskView], requests: Mapping[int, Request], width: int) -> Page:
    titles = ["TASK", "INPUTS", "STATE", "NODE", "TRY", "TIME", "CPU", "MEMORY", "GPU", "PROGRESS", "LATEST"]
    listed = [(Selection(TASK, task_text(task.id), job=job_of(task.listed_as)), task) for task in views]
    rows = [(item, _task(task, requests[item.job], width)) for item, task in listed]
    return page(titles, rows, right=["TRY", "TIME", "CPU", "MEMORY", "GPU"])


def _task(task: TaskView, request: Request, width: int) -> list[Text]:
    fields, is_wide = task_fields(request), width >= _WIDE
    progress = fields["progress"].get(task)
    spell = whole_seconds if task.state == RUNNING else format_duration
    metrics = plain(metrics_text(task.metrics), "cyan")
    words = plain(last_words(task) or task.reason, "red" if task.state == FAILED else "dim")
    return [
        plain(task_text(task.id), "bold"),
        plain(clipped(inputs_text(task, request), max(8, width // 5 - 2))),
        badge(task.state),
        plain(clipped(task.node, 16) if width >= 100 else ""),
        plain(str(task.attempts) if task.attempts > 1 else "", "yellow"),
        Text("" if task.seconds is None else spell(task.seconds)),
        Text(fields["cpu_seconds"].text(task) if is_wide else ""),
        Text(fields["peak_bytes"].text(task)),
        Text(fields["peak_gpu_bytes"].text(task)),
        Text() if progress is None else meter(progress, 12 if is_wide else 0, colour(task.state)),
        Text("  ").join(filter(None, [words, metrics] if task.error else [metrics, words])),
    ]


def task_summary(task: TaskView, request: Request) -> Text:
    """Say in a line or two how a task stands."""
    cells = _task(task, request, _WIDE)
    labels = ["", "", "", "on ", "attempt ", "", "CPU ", "memory ", "GPU ", ""]
    return Text("  ").join(plain(label, "dim") + cell for label, cell in zip(labels, cells, strict=False) if cell)


def handles(outputs: Sequence[tuple[TaskView, int]]) -> Page:
    rows = []
    for task, output in outputs:
        state, places = handle_state(task, output)
        value = task.values[output] if task.values else None
        cells = [plain(handle_text(task.id + output), "bold"), badge(state)]
        cells += [plain(clipped(type_text(value), 30)), Text(format_size(value.size))] if value else [Text(), Text()]
        words = plain(" ".join(preview(value).split())) if value else plain(last_words(task), "dim")
        rows.append((Selection(HANDLE, handle_text(task.id + output)), [*cells, plain(", ".join(places)), words]))
    return page(["HANDLE", "STATE", "TYPE", "SIZE", "WHERE", "PREVIEW"], rows, right=["SIZE"])


def events(status: Status, filter: str = "") -> Page:
    """List what has happened to nodes, and the tasks that have failed, the latest first."""
    names = {node.name for node in status.nodes}
    marked = [
        (notice, Selection(NODE, notice.subject) if notice.subject in names else None) for notice in status.notices
    ]
    marked += [(notice, Selection(TASK, notice.subject)) for notice in status.failures]
    rows = []
    for (at, subject, whole), item in sorted(marked, key=lambda each: each[0].at)[::-1]:
        text = whole.partition("\n")[0]
        state = "failed" if item and item.kind == TASK else text.partition(":")[0]
        style = colour(state).removeprefix("bold ") if state in (*WORST_FIRST, "failed") else ""
        if matches(filter, subject, text):
            rows.append((item, [plain(clock(at), "dim"), plain(clipped(subject, 20), "bold"), plain(text, style)]))
    return page([], rows)
