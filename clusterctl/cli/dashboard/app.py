"""The dashboard as a whole: its keys, and what they do to the cluster."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import App
from textual.binding import Binding, BindingType
from textual.css.query import NoMatches
from textual.message import Message

from clusterctl.cli.dashboard import feed
from clusterctl.cli.dashboard.feed import Refresh, StatusFeed
from clusterctl.cli.dashboard.rows import JOB, NODE, Selection
from clusterctl.cli.dashboard.screens import ClusterScreen, Dialog, HandlesView, LogView, Overview, TasksView
from clusterctl.cli.dashboard.widgets import TALL, LastHeard
from clusterctl.cli.views.explanations import explain
from clusterctl.cli.views.terminal import harmless
from clusterctl.cli.views.wording import counts_text
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import Client
from clusterctl.errors import InvalidRequest

_KEYS = {
    "↑ ↓ j k": "Move, also from one list to the next.",
    "": "Tab, Page Up, Page Down, Home and End work too.",
    "enter →": "Open a job's or node's tasks, or a task's log and curves.",
    "esc ←": "Go back, or drop the filter.",
    "/": "Show only the rows or lines that have these words.",
    "w": "Say why it waits, failed or ran again.",
    "c": "Cancel the job or task, after asking.",
    "s": "Stop the task early as a success, after asking.",
    "r": "Retry the job with today's code, keeping its successes.",
    "p": "Pause or resume the job or node.",
    "h": "List the job's handles, or from a node all of them.",
    "q": "Quit. Jobs go on.",
}


class Dashboard(App[None]):
    """A stack of screens, of which the first is the overview."""

    CSS_PATH = "style.tcss"
    ENABLE_COMMAND_PALETTE = False
    VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,right", "open", show=False),
        Binding("w", "why", "why"),
        Binding("c", "cancel", "cancel"),
        Binding("s", "stop", show=False),
        Binding("r", "retry", "retry"),
        Binding("p", "pause", "pause"),
        Binding("h", "handles", "handles"),
        Binding("question_mark", "keys", "keys", key_display="?"),
        Binding("q,Q,ctrl+d", "quit", "quit"),
        Binding("ctrl+c", "interrupt", show=False, priority=True),
    ]

    class Arrived(Message):
        """Another thread has something for the dashboard's own to do."""

        def __init__(self, action: Callable[[], object]) -> None:
            super().__init__()
            self.action = action

    def __init__(self, address: HeadAddress) -> None:
        super().__init__()
        self.title = f"clusterctl {address.name}"
        self.heard = LastHeard(address.name)
        self._feed = StatusFeed(address, self._from_thread(self._on_news))
        self._trouble = ""

    def on_mount(self) -> None:
        self.push_screen(Overview(self.heard, self._feed))
        self._feed.start()

    def on_unmount(self) -> None:
        self._feed.stop()

    def on_dashboard_arrived(self, arrived: Arrived) -> None:
        with contextlib.suppress(NoMatches):  # News can still come while a screen is being taken apart.
            arrived.action()

    def on_list_panel_chosen(self) -> None:
        self.action_open()

    def _from_thread(self, action: Callable[..., object]) -> Callable[..., object]:
        return lambda *arguments: self.post_message(self.Arrived(functools.partial(action, *arguments)))

    def _on_news(self, news: Refresh) -> None:
        if news.status:
            self.heard.see(news.status)
        else:
            self.heard.absence = news.trouble
        views = [each for each in self.screen_stack if isinstance(each, ClusterScreen) and each.is_mounted]
        view = views[-1] if views else None
        if view:
            if news.load == view.load:
                view.receive(news.content)
            view.redraw()
        if news.status and news.trouble not in ("", self._trouble) and not isinstance(view, Overview):
            self._tell(news.trouble, is_failure=True)
        self._trouble = news.trouble

    def _tell(self, text: str, is_failure: bool = False) -> None:
        self.notify(harmless(text), severity="error" if is_failure else "information", markup=False)

    def _act(self, action: Callable[[Client], str]) -> None:
        self._feed.act(action, self._from_thread(self._tell))

    def _act_if_confirmed(self, title: str, question: str, keys: str, action: Callable[[Client], str]) -> None:
        def on_answer(yes: bool | None) -> None:
            if yes:
                self._act(action)

        self.push_screen(Dialog(title, Text(harmless(question)), keys), on_answer)

    # Each key acts on the item under the cursor.

    @property
    def _item(self) -> Selection | None:
        if isinstance(self.screen, ClusterScreen):
            return self.screen.item or (self.screen.subject if isinstance(self.screen, TasksView) else None)
        return None

    def action_open(self) -> None:
        screen = self.screen
        if not isinstance(screen, ClusterScreen) or isinstance(screen, LogView) or not (item := screen.item):
            return
        if item.kind in (JOB, NODE):
            self.push_screen(TasksView(self.heard, self._feed, item))
        else:
            self.push_screen(LogView(self.heard, self._feed, item.without_output))

    def action_handles(self) -> None:
        item = self._item
        if not isinstance(self.screen, HandlesView):
            job = int(_job_of(item)) if item and item.kind != NODE else None
            self.push_screen(HandlesView(self.heard, self._feed, job))

    def action_why(self) -> None:
        def show(text: str, is_failure: bool) -> None:
            if is_failure:
                self._tell(text, is_failure=True)
            else:
                self.push_screen(Dialog("Why", Text(harmless(text))))

        if item := self._item:
            self._feed.act(lambda client: "\n".join(explain(client, item.id).lines), self._from_thread(show))

    def action_cancel(self) -> None:
        if (item := self._item) and item.kind == NODE:
            self._tell(f"{item.id} is a node. Press p to keep new work off it, or enter to choose one of its tasks.")
        elif item:
            id = item.without_output
            jobs = self.heard.status.jobs if self.heard.status else ()
            job = next((each for each in jobs if str(each.id) == id), None)
            what = f"job {id} ({job.name or job.what}), with {counts_text(job.counts)}" if job else f"task {id}"
            self._act_if_confirmed(
                "Cancel", f"Cancel {what}?", "y cancels it, n does not", lambda client: _cancel(client, id)
            )

    def action_stop(self) -> None:
        if (item := self._item) and item.kind in (NODE, JOB):
            self._tell("Only a task can be stopped early. Press enter to choose one.")
        elif item:
            id = item.without_output
            question = f"End task {id} with its last metrics as its value?"
            self._act_if_confirmed("Stop", question, "y does, n does not", lambda client: _stop(client, id))

    def action_retry(self) -> None:
        if (item := self._item) and item.kind != NODE:
            job = _job_of(item)
            question = f"Retry job {job} with today's code?"
            self._act_if_confirmed(
                "Retry", question, "y submits it, n does not", lambda client: feed.retry(client, job)
            )

    def action_pause(self) -> None:
        if item := self._item:
            self._act(lambda client: _toggle_pause(client, item))

    def action_keys(self) -> None:
        lines = (Text.assemble((f"{keys:9}", "bold cyan"), meaning) for keys, meaning in _KEYS.items())
        self.push_screen(Dialog("Keys", Text("\n").join(lines)))

    def action_interrupt(self) -> None:
        self.exit(return_code=130)


def _job_of(item: Selection) -> str:
    return str(item.job or item.id.partition(".")[0])


def _cancel(client: Client, id: str) -> str:
    job, task, _ = client.find(id)
    name = f"task {id}" if task else f"job {id}"
    if task.settled if task else job.over:
        raise InvalidRequest(f"{name} is over already")
    client.cancel(job.id, [task.id] if task else ())
    return f"{name} is cancelled"


def _stop(client: Client, id: str) -> str:
    client.stop(task := client.handle_of(client.find(id)))
    return f"task {id} is {client.task(task).state}"


def _toggle_pause(client: Client, item: Selection) -> str:
    if item.kind == NODE:
        status = client.status()
        paused = not (status and any(node.name == item.id and node.state == "paused" for node in status.nodes))
        client.pause_node(item.id, paused)
        return f"{item.id} is paused, and takes no new work" if paused else f"{item.id} is resumed"
    job = client.find_job(_job_of(item))
    client.steer(job.id, paused=not job.steering.paused)
    return f"job {job.id} is resumed" if job.steering.paused else f"job {job.id} is paused; its running tasks go on"


def show(address: HeadAddress) -> int:
    """Run the dashboard on the terminal that stdout is, and give the exit status."""
    for name in "COLUMNS", "LINES":  # Textual would keep to these whatever became of the window.
        os.environ.pop(name, None)
    os.dup2(1, 2)  # Textual draws on stderr.
    if not os.isatty(0):
        os.dup2(os.pipe()[0], 0)  # It would take the end of a file for an endless row of keys.
    dashboard = Dashboard(address)
    dashboard.run()
    return dashboard.return_code or 0
