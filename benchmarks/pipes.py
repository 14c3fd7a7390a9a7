"""`--pipe` beside GNU parallel's, on this machine: `python -m benchmarks.pipes [MIB]`."""

import random
import subprocess
import sys
import zlib
from pathlib import Path

from benchmarks.commands import interleaved
from benchmarks.tools import CLUSTERCTL, MIB, check, cluster, table

WORKERS = 2
# Each has what to make of its output so that it does not depend on where the blocks were cut.
FILTERS = {
    "wc -l": lambda output: sum(map(int, output.split())),
    "grep -F 777": zlib.crc32,
    "cut -f2": zlib.crc32,
    "cat": zlib.crc32,
}


def write_lines(mib):
    numbers = random.Random(0)
    lines = "".join(f"{n}\t{numbers.getrandbits(32)}\t{'ACGT' * 10}\n" for n in range(20_000)).encode()
    with open("../lines", "wb") as file:
        file.writelines([lines] * (mib * MIB // len(lines)))


def piped(command, output):
    subprocess.run(f"cat ../lines | {command} > ../{output} 2> ../errors", shell=True, check=True)


def measure(command, summarise):
    ours, theirs = interleaved(
        [
            lambda: piped(f"{CLUSTERCTL} submit --pipe -- {command}", "ours"),
            lambda: piped(f"parallel --will-cite -j{WORKERS} -k --pipe {command}", "theirs"),
        ],
        repeats=3,
    )
    piped(command, "alone")
    results = {summarise(Path("..", name).read_bytes()) for name in ("ours", "theirs", "alone")}
    check(len(results) == 1, command)
    return [f"`{command}`", ours, theirs, theirs / ours]


def main(mib=1000):
    with cluster("-n", WORKERS):
        write_lines(mib)
        rows = [measure(*each) for each in FILTERS.items()]
    table([[f"{mib:,} MiB through", "Seconds", "GNU parallel's", "Times as quick"], *rows])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
