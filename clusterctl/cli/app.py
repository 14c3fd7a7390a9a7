"""The `clusterctl` program, which finds the command and turns however that ends into an exit status.

Most of a quick command's time goes on imports. So commands are named here as text, only the one that runs is imported,
and whatever is slow to load, such as rich and NumPy, is imported in the function that needs it.
`tests/cli/test_app.py` checks that `status` loads none of it.
"""

import errno
import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import typer

import clusterctl
from clusterctl.cli.parsing import Command, Defaults, Description, build, describe, help_text
from clusterctl.cli.views import terminal
from clusterctl.errors import ClusterError, ClusterUnavailable, HandleLost, HandleNotFound, InvalidRequest
from clusterctl.launch.project_file import ProjectFile
from clusterctl.sweep.request import MARKS

# Each heading of the help has its commands, each with its `module:function`. Only the one that runs is imported.
SECTIONS = {
    "Clusters": {
        "up": "commands.up:up",
        "down": "commands.down:down",
        "status": "commands.status:status",
        "doctor": "commands.doctor:doctor",
        "clean": "commands.clean:clean",
    },
    "Jobs": {
        "submit": "commands.submit:submit",
        "run": "commands.submit:run",
        "retry": "commands.submit:retry",
        "wait": "commands.jobs:wait",
        "results": "commands.jobs:results",
    },
    "Looking": {
        "jobs": "commands.jobs:jobs",
        "tasks": "commands.tasks:tasks",
        "logs": "commands.logs:logs",
        "why": "commands.why:why",
        "inspect": "commands.inspect:inspect",
    },
    "Steering": {
        "cancel": "commands.steering:cancel",
        "stop": "commands.steering:stop",
        "pause": "commands.steering:pause",
        "resume": "commands.steering:resume",
        "set": "commands.steering:set_",
    },
    "Getting in": {
        "exec": "commands.terminals:exec_",
        "shell": "commands.terminals:shell",
        "debug": "commands.terminals:debug",
    },
    "Values": {
        "handles": "commands.values:handles",
        "put": "commands.values:put",
        "get": "commands.values:get",
        "rm": "commands.values:rm",
    },
}
COMMANDS = {name: home for section in SECTIONS.values() for name, home in section.items()}
# People type these from habit. Each has what to use here.
_HABITS = {
    "ps top": "`tasks --running`, or `status --watch`",
    "ls list": "`jobs`, `tasks` or `handles`",
    "queue squeue qstat": "`jobs`",
    "kill scancel": "`cancel ID`",
    "drain cordon": "`pause NODE`, or `down NODE`, which also removes it",
    "start": "`up`",
    "ssh": "`shell NODE`",
    "prune gc": "`clean`",
}
_WITH_DEFAULTS = ("up", "doctor", "run", "submit")
_PURPOSE = "Run Python functions and commands on this machine, on SSH hosts or under Slurm."
_EXAMPLES = (
    "clusterctl run math:factorial 20",
    "clusterctl up lab1 lab2 lab3",
    "clusterctl submit model.py:simulate --each params.csv -o results.csv",
    "clusterctl status --watch",
    "clusterctl down",
)
# While a command works through a large job, the connection's thread waits this long for the GIL after each system call.
_SWITCH_SECONDS = 0.0005
_WRITE_FAILURES = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class Terminated(KeyboardInterrupt):
    """SIGTERM raises this, so that whatever cleans up after Ctrl-C does so after SIGTERM too."""


def load(name: str) -> Command:
    """Import and build the command of that name."""
    if name not in COMMANDS:
        from clusterctl.sweep.spelling import closest

        meant = next((instead for habits, instead in _HABITS.items() if name in habits.split()), None)
        if not meant and (near := closest(name, COMMANDS)):
            meant = f"`{near}`"
        guess = f"Did you mean {meant}? " if meant else ""
        problem = f"a command must come before {name}" if name.startswith("-") else f"there is no command {name!r}"
        raise InvalidRequest(f"{problem}\n{guess}`clusterctl --help` lists the commands.")
    module, function = COMMANDS[name].split(":")
    return build(name, getattr(import_module(f"clusterctl.cli.{module}"), function))


def main() -> int:
    """Run the command, and give its exit status."""
    _open_closed_streams()
    sys.set_int_max_str_digits(0)
    sys.setswitchinterval(_SWITCH_SECONDS)
    signal.signal(signal.SIGTERM, _terminate)
    _set_output_encoding()
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in _WRITE_FAILURES:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        if error.errno == errno.EPIPE:
            return 128 + signal.SIGPIPE
        terminal.error(f"cannot write {error.filename or 'the output'}: {error.strerror}")
        return 1
    except KeyboardInterrupt as interrupt:
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    return status


def _open_closed_streams() -> None:
    """Put /dev/null in place of closed standard streams, or the next file or socket would take their numbers."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _set_output_encoding() -> None:
    """Write data as UTF-8 in any locale, as in files. A terminal that cannot show a character gets its code."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.stdout.isatty() and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    else:  # File names that are not UTF-8 pass through as they are.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _run(words: list[str]) -> int:
    try:
        return _dispatch(words)
    except typer.Exit as exit:
        return exit.exit_code
    except typer.TyperException as error:
        advice = f"`clusterctl {words[0]} --help` shows how to use it."
        return _fail(InvalidRequest(f"{error.format_message()}\n{advice}"), words)
    except ClusterError as error:
        return _fail(error, words)
    except OSError as error:
        if error.filename is None or error.errno in _WRITE_FAILURES:
            raise
        return _fail(ClusterUnavailable(f"cannot use {error.filename}: {error.strerror}"), words)


def _dispatch(words: list[str]) -> int:
    match words:
        case ["--version", *_]:
            print(f"clusterctl {clusterctl.__version__}")
        case [] | ["--help" | "-h", *_] | ["help"]:
            print(_overview(), file=sys.stdout if words else sys.stderr)
            return 0 if words else 2
        case ["--completion", *shell]:
            from clusterctl.cli.completion import script

            print(script(" ".join(shell), [load(name) for name in COMMANDS]), end="")
        case ["--complete", name, *rest] if rest:
            from clusterctl.cli.completion import values

            sys.stdout.writelines(f"{value}\n" for value in values(load(name), rest))
        case ["help", name, *_]:
            return load(name).run(["--help"])
        case [name, *rest]:
            command = load(name)
            return command.run(rest, _defaults(command))
    return 0


def _defaults(command: Command) -> Defaults | None:
    if command.name not in _WITH_DEFAULTS or not (file := ProjectFile.find()):
        return None
    from clusterctl.cli.defaults import default_words

    return lambda typed: default_words(file, command, typed, load)


def _overview() -> str:
    terms = {
        heading: [(name, describe(load(name)).paragraphs[0]) for name in names] for heading, names in SECTIONS.items()
    }
    terms["Options"] = [
        ("--help", "Show this, or after a command, its own help."),
        ("--version", "Show the version."),
        ("--completion SHELL", "Print the completion script for bash, zsh or fish."),
    ]
    return help_text(Description("clusterctl COMMAND [OPTIONS] [ARGUMENT...]", [_PURPOSE], terms, list(_EXAMPLES)))


def _fail(error: ClusterError, words: list[str]) -> int:
    """Print the error in the form that the command line asked for, and return its exit status."""
    if isinstance(error, InvalidRequest | HandleNotFound):
        status, kind = 2, "invalid"
    elif isinstance(error, ClusterUnavailable):
        status, kind = 125, "unavailable"
    elif isinstance(error, TimeoutError):
        status, kind = 1, "timeout"
    elif isinstance(error, HandleLost | clusterctl.WorkerLost):
        status, kind = 1, "lost"
    else:
        status, kind = 1, "unavailable"
    ours = next((words[:n] for n, word in enumerate(words) if word in ("--", *MARKS)), words)
    terminal.fatal(kind, type(error).__name__, str(error), json="--json" in ours)
    return status
