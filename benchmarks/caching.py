"""What `--cache` saves and costs: `python -m benchmarks.caching`. It needs Snakemake, bwa, gcc and zlib's examples."""

import random
import shutil
import subprocess
from pathlib import Path

from benchmarks import tools
from benchmarks.tools import check, median_seconds, seconds, shell, table

SAMPLES, STAGES = 1000, [("in", "one"), ("one", "two"), ("two", "three")]
RULE = "rule {1}:\n  input: '{0}/{{s}}'\n  output: '{1}/{{s}}'\n  shell: 'sort {{input}} > {{output}}'\n"
EXAMPLES = Path("/usr/share/doc/zlib1g-dev/examples")
WORK = {
    "`bwa mem`, 100,000 reads": "bwa mem genome.fa reads.fa > aligned.sam 2> bwa.log",
    "`gcc -O2`, seven of zlib's examples": "gcc -O2 -w -c enough.c fitblk.c gun.c gzappend.c gzjoin.c gzlog.c zran.c",
}


def pipeline():
    for source, target in STAGES:
        waits = ["--detach"] * (target != "three") + ["--after", "last"] * (source != "in")
        work = "--out", f"{target}/{{s}}", "--shell", f"sort {source}/{{s}} > {{out}}", "--grid", f"s=1..{SAMPLES}"
        tools.clusterctl("submit", "--cache", *waits, *work)


def rerun():
    Path("in").mkdir()
    for sample in range(1, SAMPLES + 1):
        Path(f"in/{sample}").write_text(f"b{sample}\na\n")
    goal = f"rule all:\n  input: expand('three/{{s}}', s=range(1, {SAMPLES + 1}))\n"
    Path("Snakefile").write_text(goal + "".join(RULE.format(*stage) for stage in STAGES))

    def snakemake():
        return subprocess.run(["snakemake", "--cores", "2", "--quiet"], check=True, capture_output=True)

    snakemake()
    theirs = median_seconds(snakemake, 3)
    pipeline()
    made = Path("three/1").stat().st_mtime_ns
    ours = median_seconds(pipeline, 3)
    check(Path("three/1").stat().st_mtime_ns == made, "the rerun")
    return [f"3 stages of {SAMPLES:,} samples again, with nothing changed", ours, "Snakemake", theirs, ours / theirs]


def prepare():
    draw = random.Random(0)
    genome = "".join(draw.choices("ACGT", k=2_000_000))
    Path("genome.fa").write_text(f">genome\n{genome}\n")
    starts = (draw.randrange(len(genome) - 150) for _ in range(100_000))
    Path("reads.fa").write_text("".join(f">{n}\n{genome[at : at + 150]}\n" for n, at in enumerate(starts)))
    shell("bwa index genome.fa 2> bwa.log")
    shutil.copytree(EXAMPLES, ".", dirs_exist_ok=True)


def tracing(title, script):
    def run(round, *options):
        return seconds(lambda: tools.clusterctl("submit", *options, "--shell", f"{script} # {round}"))

    traced, plain = map(min, zip(*[(run(round, "--cache"), run(round)) for round in range(5)], strict=True))
    return [f"{title}, traced", traced, "Untraced", plain, traced / plain]


if __name__ == "__main__":
    with tools.scratch(), tools.cluster("-n", 2):
        prepare()
        rows = [*(tracing(*work) for work in WORK.items()), rerun()]
    table([["Work", "Seconds", "Against", "Its seconds", "Ratio"], *rows])
