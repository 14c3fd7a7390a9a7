"""Short ways to read what the commands print."""

import csv
import io

from tests.servers import wait_until


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def column(text, name):
    return [row[name] for row in rows(text)]


def detached(shell, *words):
    return shell("submit", "--detach", *words).stdout.strip()


def reached(shell, name):
    """Wait for a task of `model.gated` to start."""
    wait_until((shell.folder / f"reached-{name}").exists)
