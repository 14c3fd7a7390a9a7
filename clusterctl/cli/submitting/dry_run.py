"""`--dry-run`: printing the tasks of a job instead of running them."""

from collections.abc import Iterable

from clusterctl.cli import terminal
from clusterctl.cli.planning.scripts import quote
from clusterctl.cli.reporting.tasks import argument_words, arguments_json, command_json
from clusterctl.cli.submitting.drafts import Draft, Planned


def print_tasks(draft: Draft, tasks: Iterable[Planned], json: bool) -> None:
    request = draft.request
    if request.is_command and not json:
        for line in draft.commands():
            print(line)
        return
    for invocation, cells in tasks:
        args = arguments_json(invocation, list(cells), request)
        if json:
            command = {"command": command_json(invocation)} if request.is_command else {}
            terminal.print_json({"args": args, **command, "outputs": [out.pattern for out in invocation.outputs]})
        else:
            print(*(quote(word.replace("\0", "\\0")) for word in (request.target, *argument_words(args))))
