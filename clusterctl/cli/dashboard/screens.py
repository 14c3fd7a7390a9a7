"""These are the dashboard's screens. Each has the ring on top, and says which item the keys are to act on."""

from collections.abc import Iterable
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen, Screen
from textual.widget import Widget
from textual.widgets import Footer, Input, Static

from clusterctl.cli.dashboard import rows
from clusterctl.cli.dashboard.feed import StatusFeed
from clusterctl.cli.dashboard.rows import JOB, TASK, Item
from clusterctl.cli.dashboard.sources import Handles, HandleSource, Log, LogSource, Tasks, TaskSource
from clusterctl.cli.dashboard.widgets import TALL, Banner, Curves, Listing, LogListing, Pulse, Ring, entitle
from clusterctl.cli.views.status import census, tally
from clusterctl.cli.views.tasks import metrics_text
from clusterctl.cli.views.terminal import counted, harmless
from clusterctl.cli.views.wording import counts_text
from clusterctl.client.api import Client
from clusterctl.protocol.client import Status

# A short overview shows tasks if it has this many rows left for them and the events.
_SPARE_ROWS = 9
# A border and a scrollbar take this much of a panel's width.
_MARGIN = 3


class ClusterScreen(Screen[None]):
    """A view is given each status, and whatever its `load` has fetched on the feed's thread."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "filter", "filter", key_display="/", priority=True),  # The next key may be on its way.
        Binding("escape,left,backspace", "back", "back", key_display="esc"),
    ]

    def __init__(self, pulse: Pulse, feed: StatusFeed) -> None:
        super().__init__()
        self.filter = ""
        self._pulse = pulse
        self._feed = feed
        self._content: Any = None
        self._filtered: Widget | None = None  # This had the focus before the filter did.

    def compose(self) -> ComposeResult:
        yield Banner()
        yield Ring(classes="panel")
        yield from self.panels()
        yield Input(placeholder="Filter by any words, such as failed, running or a name", compact=True, disabled=True)
        yield Footer(compact=True, show_command_palette=False)

    def panels(self) -> Iterable[Widget]:
        raise NotImplementedError

    def load(self, client: Client, status: Status) -> Any:
        raise NotImplementedError

    def draw(self, status: Status, content: Any) -> None:
        raise NotImplementedError

    @property
    def item(self) -> Item | None:
        return self.focused.item if isinstance(self.focused, Listing) else None

    @property
    def table_width(self) -> int:
        return self.app.size.width - _MARGIN

    def receive(self, content: Any) -> None:
        self._content = content

    def redraw(self) -> None:
        pulse, (width, height) = self._pulse, self.app.size
        self.set_class(bool(pulse.absence), "stale")
        self.query_one(Banner).show(pulse, width)
        if pulse.status:
            self.query_one(Ring).show(pulse.status, self.table_width, 4 if height >= TALL else 2)
            self.draw(pulse.status, self._content)

    def on_screen_resume(self) -> None:
        self._feed.load = self.load
        self._feed.wake()
        self.redraw()

    def on_resize(self) -> None:
        self._feed.wake()
        self.redraw()

    def action_filter(self) -> None:
        box = self.query_one(Input)
        self._filtered = self._filtered if box.has_focus else self.focused
        box.disabled, box.display = False, True
        self.set_focus(box)

    def on_input_changed(self, changed: Input.Changed) -> None:
        self.filter = changed.value
        for listing in self.query(Listing):
            listing.move_to(0)
        self._feed.wake()
        self.redraw()

    def on_input_submitted(self) -> None:
        box = self.query_one(Input)
        self.set_focus(self._filtered)
        box.disabled, box.display = True, bool(box.value)

    def action_back(self) -> None:
        """Drop the filter, or else leave the screen."""
        box = self.query_one(Input)
        if box.display:
            box.value = ""
            self.on_input_submitted()
        elif not isinstance(self, Overview):
            self.app.pop_screen()


class Overview(ClusterScreen):
    """The overview has the nodes, the jobs and the events, and some tasks of the job or node under the cursor."""

    AUTO_FOCUS = "#jobs"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,left,backspace", "back", show=False)]

    def __init__(self, pulse: Pulse, feed: StatusFeed) -> None:
        super().__init__(pulse, feed)
        self._source = TaskSource(None)
        self._room = 0

    def panels(self) -> Iterable[Widget]:
        yield Listing("nodes", "None.")
        yield Listing("jobs", "None. `clusterctl submit` starts one.")
        yield (glance := Listing("glance", "None."))
        glance.can_focus = False
        yield Listing("events", "None.")

    def load(self, client: Client, status: Status) -> Tasks | None:
        return self._source.glance(client, status, self._room) if self._room else None

    def draw(self, status: Status, content: Tasks | None) -> None:
        nodes, jobs, glance, events = self.query(Listing)
        entitle(nodes, "Nodes", census(status.nodes))
        nodes.show(rows.nodes(status, self.table_width, self.filter), sticky=nodes.has_focus)
        entitle(jobs, "Jobs", f"tasks: {tally(status)}")
        jobs.show(rows.jobs(status, self.table_width, self.filter))
        entitle(events, "Events")
        events.show(rows.events(status, self.filter), sticky=events.has_focus and events.cursor > 0)
        taken = sum(panel.outer_size.height for panel in (self.query_one(Ring), nodes, jobs)) + 2
        self.set_class(self.app.size.height - taken >= _SPARE_ROWS, "spare")
        entitle(glance, _tasks_title(self._source.subject, content), _tasks_summary(content))
        if content:
            glance.show(rows.tasks(content.views[: glance.rows], content.requests, self.table_width))
        self.on_listing_moved()

    def on_listing_moved(self) -> None:
        item, glance = self.item, self.query_one("#glance", Listing)
        subject = item if item and item.kind != TASK else self._source.subject if self.focused else None
        room = max(0, glance.size.height - 1) if glance.display else 0
        if (subject, room) != (self._source.subject, self._room):
            self._source.subject, self._room = subject, room
            self._feed.wake()


class PagedView(ClusterScreen):
    """This shows one listing of any length, whose source loads only the rows that are in view."""

    _source: TaskSource | HandleSource

    def load(self, client: Client, status: Status) -> Tasks | Handles:
        self._source.filter = self.filter
        content = self._source.load(client, status)
        if self._source.is_busy:
            self._feed.wake()
        return content

    def on_listing_moved(self) -> None:
        if (window := self.query_one(Listing).window) != self._source.window:
            self._source.window = window
            self._feed.wake()


class TasksView(PagedView):
    """This lists all the tasks of a job, or those that are running on a node."""

    def __init__(self, pulse: Pulse, feed: StatusFeed, subject: Item) -> None:
        super().__init__(pulse, feed)
        self.subject = subject
        self._source = TaskSource(subject)
        self._is_new = True

    def panels(self) -> Iterable[Widget]:
        yield Listing("main", "None.")

    def draw(self, status: Status, content: Tasks | None) -> None:
        listing = self.query_one(Listing)
        found = f"{content.length:,} found; " if content and self.filter else ""
        entitle(listing, _tasks_title(self.subject, content), found + _tasks_summary(content))
        if content:
            page = rows.tasks(content.views, content.requests, self.table_width)
            listing.show(page._replace(start=content.start, length=content.length))
            if self._is_new and content.first_running:
                self.call_after_refresh(listing.move_to, content.first_running, on_top=True)
            self._is_new = False


class HandlesView(PagedView):
    """This lists handles with their previews."""

    def __init__(self, pulse: Pulse, feed: StatusFeed, job: int | None) -> None:
        super().__init__(pulse, feed)
        self._heading = f"Handles of job {job}" if job else "Handles"
        self._source = HandleSource(job)

    def panels(self) -> Iterable[Widget]:
        yield Listing("main", "None. Commands have no values.")

    def draw(self, status: Status, content: Handles | None) -> None:
        listing = self.query_one(Listing)
        entitle(listing, self._heading, content.remark or counted(content.length, "handle") if content else "")
        if content:
            listing.show(rows.handles(content.outputs)._replace(start=content.start, length=content.length))


class LogView(ClusterScreen):
    """This follows one task: how it stands, the curves of its metrics, and its log."""

    def __init__(self, pulse: Pulse, feed: StatusFeed, task: str) -> None:
        super().__init__(pulse, feed)
        self._id_typed = task
        self._source = LogSource(task)

    @property
    def item(self) -> Item:
        return Item(TASK, self._id_typed)

    def panels(self) -> Iterable[Widget]:
        yield Static(id="summary", classes="panel")
        yield Curves()
        yield LogListing("main", "It has printed nothing.")

    def load(self, client: Client, status: Status) -> Log:
        return self._source.load(client, status)

    def draw(self, status: Status, content: Log | None) -> None:
        summary, log = self.query_one("#summary", Static), self.query_one(LogListing)
        entitle(summary, f"Task {self._id_typed}")
        entitle(log, "Log")
        if content:
            if task := content.task:
                notes = Text(metrics_text(task.metrics), "cyan"), Text(harmless(task.reason), "yellow")
                summary.update(Text("\n").join(filter(None, [rows.task_summary(task, content.request), *notes])))
            self.query_one(Curves).show(content.curves)
            log.show_lines(
                [line for line in content.lines if rows.matches(self.filter, line)] if self.filter else content.lines
            )


def _tasks_title(subject: Item | None, tasks: Tasks | None) -> str:
    if tasks and tasks.job:
        return f"Tasks of job {tasks.job.id} ({(tasks.job.name or tasks.job.what)[:30]})"
    return "Tasks" if subject is None or subject.kind == JOB else f"Running on {subject.id}"


def _tasks_summary(tasks: Tasks | None) -> str:
    if tasks is None:
        return ""
    return "; ".join(filter(None, [tasks.remark, counts_text(tasks.job.counts) if tasks.job else ""]))


class Dialog(ModalScreen[bool]):
    """A dialog shows a text until it is dismissed. If it is a question, only `y` says yes."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "answer(True)", show=False),
        Binding("n,escape,enter,q,w,question_mark", "answer(False)", show=False),
    ]

    def __init__(self, title: str, text: Text, keys: str = "esc closes") -> None:
        super().__init__()
        self._parts = title, text, keys

    def compose(self) -> ComposeResult:
        title, text, keys = self._parts
        with VerticalScroll() as box:
            entitle(box, title)
            box.border_subtitle = Text(keys)
            yield Static(text)

    def action_answer(self, yes: bool) -> None:
        self.dismiss(yes)
