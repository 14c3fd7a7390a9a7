"""Declaring a command's options and arguments, each as the help shows it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import typer


def argument(metavar: str, help: str, autocompletion: Callable[..., Any] | None = None) -> Any:
    return typer.Argument(metavar=metavar, help=help, autocompletion=autocompletion)


def option(usage: str, help: str, heading: str | None = None, **more: Any) -> Any:
    """Declare an option by its usage, such as `-o --output FILE`. `more` is for `typer.Option`."""
    spellings = usage.split()
    metavar = None if spellings[-1].startswith("-") else spellings.pop()
    return typer.Option(*spellings, metavar=metavar, help=help, rich_help_panel=heading, **more)


# The help lists each of these under its heading.
control_option = partial(option, heading="Control")
deadlines_option = partial(option, heading="Deadlines")
environment_option = partial(option, heading="Environment")
files_option = partial(option, heading="Files")
hosts_option = partial(option, heading="Hosts")
many_tasks_option = partial(option, heading="Many tasks")
nodes_option = partial(option, heading="Nodes")
resources_option = partial(option, heading="Resources")
results_option = partial(option, heading="Results")
