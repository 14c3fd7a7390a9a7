"""The dashboard's own widgets: the banner with the ring, a list of any length, and a task's curves."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Static

from clusterctl.cli.dashboard.drawing import badge, curve, plain, ring_lines, sparkline, spread
from clusterctl.cli.dashboard.rows import Page, Selection
from clusterctl.cli.views.nodes import occupancy
from clusterctl.cli.views.status import cluster_state
from clusterctl.cli.views.tasks import metric_text
from clusterctl.cli.views.terminal import clipped, one_line
from clusterctl.cli.views.wording import clock, whole_seconds
from clusterctl.protocol.client import Status

# From this height on, panels have whole borders.
TALL = 34
_RATES_KEPT = 20
_CURVE_COLUMNS = 38
_CURVE_STYLES = "cyan", "magenta", "green", "yellow"


class LastHeard:
    """What the dashboard last heard of the cluster. While the head is away, the last status stays."""

    def __init__(self, cluster: str) -> None:
        self.cluster = cluster
        self.status: Status | None = None
        self.absence = ""
        self.rates: deque[float] = deque(maxlen=_RATES_KEPT)
        self._sampled = 0.0

    def see(self, status: Status) -> None:
        if abs(status.now - self._sampled) > 0.4:  # A key refreshes early, which is no new sample.
            self._sampled = status.now
            self.rates.append(status.tasks_per_second)
        self.status, self.absence = status, ""


class Banner(Static):
    """The banner says how the cluster is."""

    def show(self, heard: LastHeard, width: int) -> None:
        status = heard.status
        title = Text.assemble((" clusterctl ", "dim"), (heard.cluster, "bold"), "  ")
        if heard.absence:
            problem, _, advice = heard.absence.partition("\n")
            stale = Text(f"  Below is how it was at {clock(status.now)}." if status else "", "dim")
            self.update(Group(title + badge("no head") + "  " + plain(problem), plain(f" {advice}", "yellow") + stale))
        elif status:
            busy, workers = occupancy(status.nodes)
            left = title + badge(cluster_state(status)) + f"  {busy:,}/{workers:,} workers busy"
            rate, peak = status.tasks_per_second, max(heard.rates, default=0) or 1.0
            right = Text(f" {rate:,.{0 if rate >= 100 else 1}f} tasks/s ")
            if width >= 100:
                right += Text(time.strftime(" %H:%M:%S "), "dim")
            if (room := width - len(left) - len(right) - 2) > 0:
                right = sparkline([rate / peak for rate in heard.rates], min(room, _RATES_KEPT)) + right
            trouble = [plain(f" ! {status.trouble}", "bold red")] if status.trouble else []
            self.update(Group(spread(left, right, width), *trouble))
        else:
            self.update(title + Text("connecting…", "dim"))


def set_title(widget: Widget, title: str, summary: str = "") -> None:
    """Write on a widget's border."""
    margin = Text(" " if widget.app.size.height < TALL else "")  # A whole border brings its own.
    widget.border_title = margin + plain(title, "bold") + plain(summary and f"  {summary}", "not bold dim") + margin


class Ring(Static):
    """The ring shows the heartbeat's way round the cluster."""

    def show(self, status: Status, width: int, rows: int) -> None:
        set_title(
            self, "Ring", f"round {status.round:,} took {status.latency_ms:.1f} ms" if status.closed else "closing"
        )
        self.update(Group(*ring_lines(status, width, rows)))


class ListPanel(ScrollView, can_focus=True):
    """A list with a fixed header and a cursor, which needs only the rows that are in view."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"list-panel--cursor"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "turn(-1)", show=False),
        Binding("pagedown,space", "turn(1)", show=False),
        Binding("home,g", "jump(0)", show=False),
        Binding("end,G", "jump(-1)", show=False),
    ]

    class Moved(Message):
        """The cursor or the view has moved."""

    class Chosen(Message):
        """A row has been double-clicked."""

    def __init__(self, id: str, empty: str = "") -> None:
        """`empty` is shown when there are no rows."""
        super().__init__(id=id, classes="panel")
        self.empty = empty
        self.cursor = 0
        self.page = Page(None, (), (), 0)

    @property
    def item(self) -> Selection | None:
        """Give what the cursor is on, if that row has been loaded."""
        index = self.cursor - self.page.start
        return self.page.items[index] if 0 <= index < len(self.page.items) else None

    @property
    def rows(self) -> int:
        """Count the rows that fit."""
        return max(1, self.scrollable_content_region.height - self.page.header_rows)

    @property
    def window(self) -> range:
        """Give the rows to load, which reach a little beyond those in view."""
        return range(
            max(0, self.scroll_offset.y - 10), self.scroll_offset.y + max(self.rows, self.app.size.height) + 10
        )

    def show(self, page: Page, sticky: bool = True) -> None:
        """Replace the rows. If `sticky`, the cursor stays with its item when that moves."""
        item, self.page = self.item, page
        self.virtual_size = Size(0, max(1, page.length + page.header_rows))
        if sticky and item and item != self.item and item in page.items:
            self.move_to(page.start + page.items.index(item))
        elif self.cursor >= max(1, page.length):
            self.move_to(page.length - 1)
        self.refresh()

    def move_to(self, row: int, on_top: bool = False) -> None:
        self.cursor = max(0, min(row, self.page.length - 1))
        top = max(self.cursor - self.rows + 1, self.cursor - 3 if on_top else min(self.scroll_offset.y, self.cursor))
        self.scroll_to(y=top, animate=False, force=True, immediate=True)
        self.post_message(self.Moved())
        self.refresh()

    def action_move(self, rows: int) -> None:
        """Move the cursor, past either end into the next panel if there is one."""
        panels = [each for each in self.screen.focus_chain if isinstance(each, ListPanel) and each.page.length]
        if 0 <= self.cursor + rows < self.page.length or not panels:
            self.move_to(self.cursor + rows)
            return
        beyond = [each for each in panels if (each.region.y - self.region.y) * rows > 0]
        if beyond:
            beyond[0 if rows > 0 else -1].focus()

    def action_turn(self, pages: int) -> None:
        self.move_to(self.cursor + pages * self.rows)

    def action_jump(self, row: int) -> None:
        self.move_to(self.page.length - 1 if row < 0 else row)

    def on_click(self, click: events.Click) -> None:
        if offset := click.get_content_offset(self):
            self.move_to(self.scroll_offset.y + offset.y - self.page.header_rows)
            if click.chain == 2:
                self.post_message(self.Chosen())

    def on_focus(self) -> None:
        self.post_message(self.Moved())

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.post_message(self.Moved())

    def render_line(self, y: int) -> Strip:
        page, style = self.page, self.rich_style
        row = self.scroll_offset.y + y - page.header_rows
        if not page.length:
            line = Text(f" {self.empty}" if y == 0 else "", "dim")
        elif page.header is not None and y == 0:
            line = page.header
        else:
            line = page.lines[row - page.start] if 0 <= row - page.start < len(page.lines) else Text()
            if row == self.cursor and self.has_focus and page.items:
                style, line = self.get_component_rich_style("list-panel--cursor"), Text("▌") + line[1:]
        line = line.copy()
        line.truncate(self.scrollable_content_region.width, overflow="ellipsis", pad=True)
        line.stylize_before(line.style)
        return Strip(line.render(self.app.console)).apply_style(style)


class LogPanel(ListPanel):
    """A list with no cursor, which follows its end for as long as that is in view."""

    _lines: Sequence[str] = ()

    def show_lines(self, lines: Sequence[str]) -> None:
        follows = self.scroll_offset.y >= self.max_scroll_y
        if lines != self._lines:
            self._lines = lines
            self.show(Page(None, [Text(f" {line}") for line in lines], (), len(lines)))
        if follows:
            self.scroll_end(animate=False)

    def move_to(self, row: int, on_top: bool = False) -> None:
        self.scroll_to(y=row, animate=False, immediate=True)

    def action_move(self, rows: int) -> None:
        self.move_to(self.scroll_offset.y + rows)

    def action_turn(self, pages: int) -> None:
        self.action_move(pages * self.rows)


class Curves(Widget):
    """Plots of as many metrics as fit side by side."""

    def __init__(self) -> None:
        super().__init__(classes="panel")
        self.curves: dict[str, list[tuple[float, float]]] = {}
        self.display = False

    def show(self, curves: dict[str, list[tuple[float, float]]]) -> None:
        self.curves, self.display = curves, bool(curves)
        room = max(1, self.size.width // _CURVE_COLUMNS)
        summary = f"over {whole_seconds(max((points[-1][0] for points in curves.values()), default=0))}"
        if len(curves) > room:
            summary += f"; {len(curves) - room} more need a wider window"
        set_title(self, "Metrics", summary)
        self.refresh()

    def render(self) -> Text:
        if self.size.height < 2:
            return Text()
        shown = list(self.curves.items())[: max(1, self.size.width // _CURVE_COLUMNS)]
        lines = [Text() for _ in range(self.size.height)]
        for n, (name, points) in enumerate(shown):
            width, style = self.size.width // len(shown) - 2, _CURVE_STYLES[n % len(_CURVE_STYLES)]
            title = plain(clipped(one_line(name), 24), f"bold {style}") + f" {metric_text(points[-1][1])}"
            finite = [point for point in points if math.isfinite(point[1])]
            if odd := next((point for point in points if not math.isfinite(point[1])), None):
                title += plain(f"  first {odd[1]} at {whole_seconds(odd[0])}", "bold red")
            plot = curve(finite, width, len(lines) - 1, style) if finite else [Text() for _ in lines[1:]]
            for line, part in zip(lines, [title, *plot], strict=True):
                part.truncate(max(0, width), pad=True)
                line.append_text(Text(" ") + part + " ")
        return Text("\n", no_wrap=True).join(lines)
