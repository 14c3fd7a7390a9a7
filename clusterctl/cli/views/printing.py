"""Printing a task that has ended: as JSON, as its output, as cells of a table, or as its value."""

import sys

from clusterctl.base.text import encode
from clusterctl.cli.views import saving, terminal
from clusterctl.cli.views.formats import json_line
from clusterctl.cli.views.output import Prefixer, printed_text
from clusterctl.cli.views.tasks import ATTEMPT_KEYS, exit_code, label_of, task_fields
from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.values import ShownValue, fetch, lives_in_runner, preview, shown, summary
from clusterctl.client.api import Client, ValueMissing
from clusterctl.client.fields import error_json
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.ids import handle_text, task_text
from clusterctl.protocol.stored import BYTES, DONE, STDERR, STDOUT
from clusterctl.sweep.request import Request


class TaskPrinter:
    """The screen of a job's report, and the forms in which a task is printed on it."""

    def __init__(self, client: Client, request: Request, *, json: bool) -> None:
        self.request = request
        self.json = json
        self.stdout_is_result = request.is_command and not json
        self.screen = Screen()
        self.summarised = False  # Some value was only summarised, so it is to be had only from the cluster.
        self.missing_value = ""  # Why the value of some task that has succeeded is missing.
        self._client = client
        self._fields = task_fields(request)
        client.notify = self.screen.notice  # What holds the client up must not be written over the progress.

    def print_json(self, task: TaskView) -> None:
        fields, value = self._fields, self._shown(task)
        line = {
            **fields.json(task, "id", "state", "args"),
            "value": value.data,
            **fields.json(task, "handle"),
            "error": error_json(value.error),
            **fields.json(task, *ATTEMPT_KEYS),
        }
        if task.is_command:
            line |= fields.json(task, "command", "exit_code") | printed_text(self._client, task)
        self.screen.write(STDOUT, f"{json_line(line)}\n".encode())

    def print_output(self, task: TaskView) -> None:
        for piece in self._client.printed(task, last_attempt=True):
            self.screen.write(piece.stream, piece.data)

    def print_tagged(self, task: TaskView) -> None:
        lines = Prefixer(lambda stream, data: self.screen.write(stream if self.stdout_is_result else STDERR, data))
        lines.add_all(self._client.printed(task, last_attempt=True), self.tag(task))

    def tag(self, task: TaskView) -> str:
        return label_of(task, self.request) or task_text(task.id)

    def cells(self, task: TaskView) -> ShownValue:
        """Give the task's part of a table. A command has its exit status and its output in place of a value."""
        if not task.is_command:
            return self._shown(task)
        streams = {name: text.removesuffix("\n") for name, text in printed_text(self._client, task).items()}
        return ShownValue({"exit_code": exit_code(task), **streams}, error=task.error)

    def _shown(self, task: TaskView) -> ShownValue:
        value = ShownValue(error=task.error) if task.is_command else shown(self._client, task)
        self.summarised |= bool(value.summary)
        if value.error and task.state == DONE:
            self.missing_value = self.missing_value or value.error.message
        return value


def print_value(client: Client, screen: Screen, task: TaskView, output: int = 0, known_as: int = 0) -> bool:
    """Print text as it is, plain data as JSON, and bytes only to a program. Give false after a mere summary.

    `known_as` is the handle for a summary to name, if the value is only a copy of that one.
    """
    on_terminal, handle = terminal.is_terminal(sys.stdout), task.id + output
    value = shown(client, task, output)
    if value.error:
        raise ValueMissing(value.error)
    whole = task.values[output]
    if whole.form == BYTES and not on_terminal:
        sys.stdout.buffer.write(fetch(client, handle, whole).parts[0])
        return True
    if value.summary:
        text = terminal.harmless("\n".join(filter(None, (summary(known_as or handle, whole), preview(whole)))))
    else:
        text = value.data if isinstance(value.data, str) else json_line(value.data)
    text = terminal.harmless(text) if on_terminal else text
    screen.write(STDOUT, encode(text if text.endswith("\n") else f"{text}\n"))
    if value.summary and not lives_in_runner(whole):
        name = f"value.{saving.suited_extension(whole.form)}"
        command = client.command("get", handle_text(known_as or handle), "-o", name)
        screen.notice(f"`{command}` saves it.")
    return not value.summary
