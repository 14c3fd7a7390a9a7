"""The dashboard's screens. Each has the ring on top, and says which item the keys are to act on."""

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
from clusterctl.cli.dashboard.rows import JOB, TASK, Selection
from clusterctl.cli.dashboard.sources import Handles, HandleSource, Log, LogSource, Tasks, TaskSource
from clusterctl.cli.dashboard.widgets import TALL, Banner, Curves, LastHeard, ListPanel, LogPanel, Ring, set_title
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
    """A screen that is given each status, and whatever its `load` has fetched on the feed's thread."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "filter", "filter", key_display="/", priority=True),  # The next key may be on its way.
        Binding("escape,left,backspace", "back", "back", key_display="esc"),
    ]

    def __init__(self, heard: LastHeard, feed: StatusFeed) -> None:
        super().__init__()
        self.filter = ""
        self._heard = heard
        self._feed = feed
        self._content: Any = None
        self._focus_before_filter: Widget | None = None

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
    def item(self) -> Selection | None:
        return self.focused.item if isinstance(self.focused, ListPanel) else None

    @property
    def table_width(self) -> int:
        return self.app.size.width - _MARGIN

    def receive(self, content: Any) -> None:
        self._content = content

    def redraw(self) -> None:
        heard, (width, height) = self._heard, self.app.size
        self.set_class(bool(heard.absence), "stale")
        self.query_one(Banner).show(heard, width)
        if heard.status:
            self.query_one(Ring).show(heard.status, self.table_width, 4 if height >= TALL else 2)
            self.draw(heard.status, self._content)

    def on_screen_resume(self) -> None:
        self._feed.load = self.load
        self._feed.wake()
        self.redraw()

    def on_resize(self) -> None:
        self._feed.wake()
        self.redraw()

    def action_filter(self) -> None:
        box = self.query_one(Input)
        if not box.has_focus:
            self._focus_before_filter = self.focused
        box.disabled, box.display = False, True
        self.set_focus(box)

    def on_input_changed(self, changed: Input.Changed) -> None:
        self.filter = changed.value
        for panel in self.query(ListPanel):
            panel.move_to(0)
        self._feed.wake()
        self.redraw()

    def on_input_submitted(self) -> None:
        box = self.query_one(Input)
        self.set_focus(self._focus_before_filter)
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

    def __init__(self, heard: LastHeard, feed: StatusFeed) -> None:
        super().__init__(heard, feed)
        self._source = TaskSource(None)
        self._room = 0

    def panels(self) -> Iterable[Widget]:
        yield ListPanel("nodes", "None.")
        yield ListPanel("jobs", "None. `clusterctl submit` starts one.")
        yield (glance := ListPanel("glance", "None."))
        glance.can_focus = False
        yield ListPanel("events", "None.")

    def load(self, client: Client, status: Status) -> Tasks | None:
        return self._source.glance(client, status, self._room) if self._room else None

    def draw(self, status: Status, content: Tasks | None) -> None:
        nodes, jobs, glance, events = self.query(ListPanel)
        set_title(nodes, "Nodes", census(status.nodes))
        nodes.show(rows.nodes(status, self.table_width, self.filter), sticky=nodes.has_focus)
        set_title(jobs, "Jobs", f"tasks: {tally(status)}")
        jobs.show(rows.jobs(status, self.table_width, self.filter))
        set_title(events, "Events")
        events.show(rows.events(status, self.filter), sticky=events.has_focus and events.cursor > 0)
        taken = sum(panel.outer_size.height for panel in (self.query_one(Ring), nodes, jobs)) + 2
        self.set_class(self.app.size.height - taken >= _SPARE_ROWS, "spare")
        set_title(glance, _tasks_title(self._source.subject, content), _tasks_summary(content))
        if content:
            glance.show(rows.tasks(content.views[: glance.rows], content.requests, self.table_width))
        self.on_list_panel_moved()

    def on_list_panel_moved(self) -> None:
        item, glance = self.item, self.query_one("#glance", ListPanel)
        if item and item.kind != TASK:
            subject: Selection | None = item
        else:
            subject = self._source.subject if self.focused else None
        room = max(0, glance.size.height - 1) if glance.display else 0
        if (subject, room) != (self._source.subject, self._room):
            self._source.subject, self._room = subject, room
            self._feed.wake()


class PagedView(ClusterScreen):
    """A screen with one list of any length, whose source loads only the rows that are in view."""

    _source: TaskSource | HandleSource

    def load(self, client: Client, status: Status) -> Tasks | Handles:
        self._source.filter = self.filter
        content = self._source.load(client, status)
        if self._source.is_busy:
            self._feed.wake()
        return content

    def on_list_panel_moved(self) -> None:
        if (window := self.query_one(ListPanel).window) != self._source.window:
            self._source.window = window
            self._feed.wake()


class TasksView(PagedView):
    """All the tasks of a job, or those that are running on a node."""

    def __init__(self, heard: LastHeard, feed: StatusFeed, subject: Selection) -> None:
        super().__init__(heard, feed)
        self.subject = subject
        self._source = TaskSource(subject)
        self._is_new = True

    def panels(self) -> Iterable[Widget]:
        yield ListPanel("main", "None.")

    def draw(self, status: Status, content: Tasks | None) -> None:
        panel = self.query_one(ListPanel)
        found = f"{content.length:,} found; " if content and self.filter else ""
        set_title(panel, _tasks_title(self.subject, content), found + _tasks_summary(content))
        if content:
            page = rows.tasks(content.views, content.requests, self.table_width)
            panel.show(page._replace(start=content.start, length=content.length))
            if self._is_new and content.first_running:
                self.call_after_refresh(panel.move_to, content.first_running, on_top=True)
            self._is_new = False


class HandlesView(PagedView):
    """Handles with their previews."""

    def __init__(self, heard: LastHeard, feed: StatusFeed, job: int | None) -> None:
        super().__init__(heard, feed)
        self._heading = f"Handles of job {job}" if job else "Handles"
        self._source = HandleSource(job)

    def panels(self) -> Iterable[Widget]:
        yield ListPanel("main", "None. Commands have no values.")

    def draw(self, status: Status, content: Handles | None) -> None:
        panel = self.query_one(ListPanel)
        set_title(panel, self._heading, (content.remark or counted(content.length, "handle")) if content else "")
        if content:
            panel.show(rows.handles(content.outputs)._replace(start=content.start, length=content.length))


class LogView(ClusterScreen):
    """One task: how it stands, the curves of its metrics, and its log."""

    def __init__(self, heard: LastHeard, feed: StatusFeed, task: str) -> None:
        super().__init__(heard, feed)
        self._id_typed = task
        self._source = LogSource(task)

    @property
    def item(self) -> Selection:
        return Selection(TASK, self._id_typed)

    def panels(self) -> Iterable[Widget]:
        yield Static(id="summary", classes="panel")
        yield Curves()
        yield LogPanel("main", "It has printed nothing.")

    def load(self, client: Client, status: Status) -> Log:
        return self._source.load(client, status)

    def draw(self, status: Status, content: Log | None) -> None:
        summary, log = self.query_one("#summary", Static), self.query_one(LogPanel)
        set_title(summary, f"Task {self._id_typed}")
        set_title(log, "Log")
        if content:
            if task := content.task:
                notes = Text(metrics_text(task.metrics), "cyan"), Text(harmless(task.reason), "yellow")
                summary.update(Text("\n").join(filter(None, [rows.task_summary(task, content.request), *notes])))
            self.query_one(Curves).show(content.curves)
            log.show_lines(
                [line for line in content.lines if rows.matches(self.filter, line)] if self.filter else content.lines
            )


def _tasks_title(subject: Selection | None, tasks: Tasks | None) -> str:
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
            set_title(box, title)
            box.border_subtitle = Text(keys)
            yield Static(text)

    def action_answer(self, yes: bool) -> None:
        self.dismiss(yes)
