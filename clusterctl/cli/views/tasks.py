"""A task as the command line reports it."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from clusterctl.cli.views import terminal
from clusterctl.cli.views.wording import error_text
from clusterctl.core.rows import FREED, Progress
from clusterctl.protocol.client import Live
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.ids import handle_text, number_of
from clusterctl.protocol.model import (
    CANCELLED,
    COMMAND,
    CRASHED,
    DONE,
    ERRED,
    RECOMPUTED,
    RUNNING,
    SLOT_MARK,
    STRANDED,
    TARGET,
    VALUE_LOST,
    WAITING,
    Error,
    Event,
    Invocation,
)
from clusterctl.protocol.signature import DEFAULT, HANDLE, LITERAL, is_marker
from clusterctl.record.reader import Piece, Record, TaskRecord
from clusterctl.sweep.placeholders import cell_text
from clusterctl.sweep.request import Request

_LABEL_COLUMNS = 100
_EVENTS = {
    ERRED: "ran again after it failed on {}",
    CRASHED: "ran again after its process died on {}",
    STRANDED: "ran again after its node {} was lost",
    VALUE_LOST: "its value was lost with {}",
    RECOMPUTED: "ran again because its value was needed",
}


class TaskView(NamedTuple):
    own: TaskRecord  # Its row in the job that was asked about.
    original: TaskRecord  # The same, or the earlier task whose outcome that row shares.
    live: Live | None = None

    @property
    def id(self) -> int:
        return self.original.id

    @property
    def progress(self) -> Progress:
        return self.original.progress

    @property
    def settled(self) -> bool:
        return self.progress.state not in (WAITING, RUNNING)

    @property
    def _latest(self) -> Progress | Live:
        """The head's word counts only while neither it nor the record has an outcome."""
        live = self.live
        return live if live and live.state in (WAITING, RUNNING) and not self.settled else self.original.progress

    @property
    def state(self) -> str:
        return self._latest.state

    @property
    def node(self) -> str:
        return self._latest.node

    @property
    def attempts(self) -> int:
        return self._latest.attempts

    @property
    def seconds(self) -> float | None:
        return self._latest.seconds if self.attempts and self.state != WAITING else None

    @property
    def error(self) -> Error | None:
        return self.original.error if self.settled else None

    @property
    def history(self) -> tuple[Event, ...]:
        return tuple(self.progress.detail.history) if self.progress.detail else ()

    @property
    def failed_attempts(self) -> list[Event]:
        """Those that were followed by another."""
        return [event for event in self.history if event.what in (ERRED, CRASHED, STRANDED)]

    @property
    def outputs(self) -> int:
        return self.original.spec.options.outputs or 1

    def is_freed(self, output: int = 0) -> bool:
        detail = self.progress.detail
        return self.progress.life == FREED or bool(detail and detail.holders and not detail.holders[output])

    @property
    def is_command(self) -> bool:
        return self.original.spec.kind == COMMAND

    @property
    def exit_code(self) -> int | None:
        return 0 if self.state == DONE else self.error.status if self.error else None

    @property
    def cells(self) -> list[Any]:
        return json.loads(label.decode()) if (label := self.own.call.label) else []

    @property
    def invocation(self) -> Invocation:
        from_shell = self.original.spec.kind in (COMMAND, TARGET)
        return unpack(self.original.call.payload, Invocation) if from_shell else Invocation()

    def label(self, request: Request) -> str:
        """What tells it from the job's other tasks."""
        if request.gang:
            return f"rank {number_of(self.own.id) - 1}"
        cells = enumerate(zip(request.columns, map(cell_text, self.cells), strict=True))
        words = [text if column in request.bare else f"{name}={text}" for column, (name, text) in cells]
        return terminal.clipped(terminal.one_line(" ".join(words)), _LABEL_COLUMNS)

    def last_attempt(self, record: Record) -> Iterator[Piece]:
        """What it printed, leaving out attempts that were given up."""
        run = record.last_run(self.id)
        if run and all(run > event.run for event in self.failed_attempts):
            yield from record.printed(self.id, run)


def arguments_json(invocation: Invocation, cells: list[Any], request: Request) -> dict[str, Any]:
    """A function's as it gets them. A command's are the items and columns that were filled into it."""
    if invocation.arguments:
        positional, named = json.loads(invocation.arguments)
        return {"positional": list(map(_as_typed, positional)), "named": {k: _as_typed(v) for k, v in named.items()}}
    columns = enumerate(zip(request.columns, cells, strict=True))
    return {
        "positional": [cells[column] for column in request.bare],
        "named": {name: cell for column, (name, cell) in columns if column not in request.bare},
    }


def argument_words(args: dict[str, Any]) -> list[str]:
    """What `arguments_json` gave, as it would be typed."""
    return [*map(cell_text, args["positional"]), *(f"{name}={cell_text(cell)}" for name, cell in args["named"].items())]


def command_json(invocation: Invocation) -> list[str]:
    return [os.fsdecode(word).replace(SLOT_MARK, "{%}").replace("\0", "N") for word in invocation.argv]


def _as_typed(argument: Any) -> Any:
    if not is_marker(argument):
        return argument
    if HANDLE in argument:
        return f"@{handle_text(int(argument[HANDLE]))}"
    return None if DEFAULT in argument else argument[LITERAL]


def fate(task: TaskView) -> str:
    return "was cancelled" if task.state == CANCELLED else task.state


def event_text(event: Event) -> str:
    return _EVENTS[event.what].format(event.node) + (f": {error_text(event.error)}" if event.error else "")
