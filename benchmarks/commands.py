"""What the command line costs: `python -m benchmarks.commands`."""

import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.tools import check, cluster, clusterctl, seconds, table

COMMANDS = 2000
EMPTY = "import typer; typer.run(lambda: None)"


def interleaved(works, repeats):
    """Medians, from turns that alternate so that a busy moment counts against all."""
    turns = [[seconds(work) for work in works] for _ in range(repeats + 1)]
    return [statistics.median(column) for column in zip(*turns[1:], strict=True)]


def main():
    with cluster("-n", 2):
        Path("items").write_text("".join(f"{n}\n" for n in range(COMMANDS)))
        empty, status, submit = interleaved(
            [
                lambda: subprocess.run([sys.executable, "-c", EMPTY], check=True),
                lambda: clusterctl("status", "--json"),
                lambda: check(clusterctl("submit", "math:sqrt", 4) == "2.0\n", "sqrt"),
            ],
            repeats=15,
        )
        xargs, ours = interleaved(
            [
                lambda: subprocess.run(["xargs", "-a", "items", "-P2", "-n1", "true"], check=True),
                lambda: clusterctl("submit", "--each", "items", "--", "true"),
            ],
            repeats=5,
        )
    table(
        [
            ["Command", "Seconds", "Against", "Its seconds", "Ratio"],
            ["`status --json`", status, "an empty typer command", empty, status / empty],
            ["`submit math:sqrt 4`", submit, "an empty typer command", empty, submit / empty],
            [f"{COMMANDS:,} times `true`", ours, "`xargs -P2 -n1`", xargs, ours / xargs],
        ]
    )


if __name__ == "__main__":
    main()
