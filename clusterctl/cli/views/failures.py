"""What went wrong in a job, grouped by cause."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from clusterctl.cli.views.output import log_end
from clusterctl.cli.views.tasks import label_of
from clusterctl.cli.views.terminal import clipped, counted
from clusterctl.cli.views.wording import error_text, indented
from clusterctl.client.api import Client
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.ids import job_of, task_text
from clusterctl.protocol.stored import CANCELLED, FAILED, STATES, Error
from clusterctl.sweep.request import Request

_CAUSES_SHOWN = 10
_CAUSES_KEPT = 1000  # Each of a million tasks could have a message of its own.
_TASKS_SHOWN = 10  # This many are shown for each cause.
_LINE_COLUMNS = 300
# These differ between two tasks' messages though the cause is the same.
_PARTICULARS = re.compile(r"""'[^'\n]*'|"[^"\n]*"|-?[0-9]+(?:\.[0-9]+)?""")


class Failures:
    """A job's tasks counted by the cause of their failure, with a few examples of each."""

    def __init__(self, tasks: Iterable[TaskView]) -> None:
        self._states: Counter[str] = Counter()
        self._sizes: Counter[object] = Counter()
        self._examples: dict[object, list[TaskView]] = {}
        self._others: Counter[tuple[str, str]] = Counter()  # By state and reason: those that get no examples.
        self.kinds: set[str] = set()
        for task in tasks:
            self._states[task.state] += 1
            if error := task.error:
                self._add(task, error)

    @property
    def counts(self) -> list[int]:
        return [self._states[state] for state in STATES]

    def lines(self, client: Client, request: Request) -> Iterator[str]:
        for cause, size in self._sizes.most_common(_CAUSES_SHOWN):
            yield from _group(self._examples[cause], size, client, request)
        if (more := len(self._sizes) - _CAUSES_SHOWN) > 0:
            yield f"and {counted(more, 'other cause')}"
        for (state, why), size in self._others.most_common(_CAUSES_SHOWN):
            yield f"{counted(size, 'task')} {state}{why}"

    def _add(self, task: TaskView, error: Error) -> None:
        if error.derived:
            # A task of this job that failed has its error shown already.
            is_shown = job_of(error.task) == job_of(task.id) and error.type != "HandleLost"
            cause = "" if is_shown else f": {error_text(error)}"
            self._others[task.state, f" as a result of task {task_text(error.task)}{cause}"] += 1
        elif task.state == CANCELLED:
            self._others[CANCELLED, f": {error_text(error)}"] += 1
        else:
            self.kinds.add(error.kind)
            key = error.kind, error.type, error.status, _PARTICULARS.sub("", error.message[:1000])
            if key not in self._sizes and len(self._sizes) >= _CAUSES_KEPT:
                self._others[FAILED, " for further causes"] += 1
                return
            self._sizes[key] += 1
            if len(examples := self._examples.setdefault(key, [])) < _TASKS_SHOWN:
                examples.append(task)


def _group(examples: list[TaskView], size: int, client: Client, request: Request) -> Iterator[str]:
    errors = [example.error for example in examples if example.error]
    alike = len({error_text(error) for error in errors}) == 1
    yield f"{counted(size, 'task')} failed{':' if alike else ' like this:'} {error_text(errors[0])}"
    for example, error in zip(examples, errors, strict=True):
        where = f"on {example.node}" if example.node else ""
        own = "" if alike else clipped(error.message.partition("\n")[0], _LINE_COLUMNS)
        yield "  " + "  ".join(filter(None, (task_text(example.id), label_of(example, request), where, own)))
        yield from indented(log_end(client, example), "    | ")
    if size > len(examples):
        yield f"  and {size - len(examples):,} more"
    yield from indented([errors[0].traceback])
