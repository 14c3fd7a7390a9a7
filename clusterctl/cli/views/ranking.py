"""The order of `results --sort`: by an input, a key that the tasks have returned, or a metric."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

from clusterctl.cli.views.tasks import cells_of
from clusterctl.cli.views.values import shown
from clusterctl.client.api import Client
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.stored import DONE
from clusterctl.sweep.request import Request
from clusterctl.sweep.spelling import closest


def ranked(client: Client, job: int, request: Request, sort: str | None, most: int | None) -> list[TaskView]:
    """Give the first tasks in that order. Those that lack the key come last either way."""
    tasks = client.tasks(job, printed=request.is_command)
    if not sort:
        return list(itertools.islice(tasks, most))
    key, is_descending = sort.removeprefix("-"), sort.startswith("-")
    known: set[str] = set()

    def placed() -> Iterator[tuple[tuple[Any, ...], TaskView]]:
        for task in tasks:
            known.update(fields := _fields(client, task, request))
            place = _place(fields.get(key))
            has_key = bool(place)
            yield (has_key if is_descending else not has_key, *place), task

    first = heapq.nlargest if is_descending else heapq.nsmallest
    chosen = first(most or 1 << 62, placed(), key=lambda each: each[0])
    if key not in known:
        nearest = closest(key, known)
        advice = f"Did you mean {nearest}?" if nearest else f"There are: {', '.join(sorted(known)) or 'none'}."
        raise InvalidRequest(f"--sort {sort}: no task has an input, a returned key or a metric of that name\n{advice}")
    return [task for _, task in chosen]


def _fields(client: Client, task: TaskView, request: Request) -> dict[str, object]:
    fields: dict[str, object] = dict(task.metrics) | dict(zip(request.columns, cells_of(task), strict=False))
    if task.state == DONE and not task.is_command:
        data = shown(client, task).data
        fields |= data if isinstance(data, dict) else {"result": data}
    return fields


def _place(value: Any) -> tuple[Any, ...]:
    """Numbers go by their value, also where they are text, and before other text. NaN counts as missing."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return () if value is None or value == "" else (1, str(value))
    if math.isnan(number):
        return ()
    return 0, value if isinstance(value, int) else number  # A float would round a large integer.
