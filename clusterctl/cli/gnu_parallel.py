"""The options of GNU parallel that people type from habit, and what to write for each here."""

import re
from collections.abc import Mapping, Sequence

from clusterctl.errors import InvalidRequest

_INSTEAD = {
    "-a --arg-file": "Use --each FILE, or :::: FILE.",
    "-C --colsep --csv": "Use --each FILE --each-format csv or tsv, with --no-header if it has none.",
    "--header": "A table's first line is its header already: write {name} for a column.",
    "--link --xapply": "Write :::+ or ::::+ before the source that is linked.",
    "-N -L -X -m --max-args --max-lines --max-replace-args --xargs": "Use --batch N.",
    "-k --keep-order --group": "Output is in input order already.",
    "-u --ungroup --lb --line-buffer --tagstring": "Use --tag.",
    "--pipe --pipepart --pipe-part --block": "Split the data into files first. --stdin feeds one command.",
    "--halt --halt-on-error": "Use --fail-fast.",
    "--joblog --results": "Use -o FILE, or --json.",
    "--resume --resume-failed --retry-failed": "Use `clusterctl retry JOB`.",
    "-S --sshlogin --sshloginfile --slf": "Use `clusterctl up HOST...`, or `run --hosts`.",
    "--trc --return --transfer --transferfile --basefile": "Use --out and --send.",
    "--bar --eta --progress": "Progress is shown on a terminal already.",
    "-I --replace --plus --rpl": "The placeholders are {} {.} {/} {//} {/.} {#} {%} and columns.",
    "-q --quote": "Values are always quoted.",
    "-P --max-procs": "Use -j N.",
    "--dryrun": "Use --dry-run.",
    "--shuf --delay --nice --load --memfree --workdir --wd": "It has no counterpart.",
}
_ADVICE = {spelling: advice for spellings, advice in _INSTEAD.items() for spelling in spellings.split()}


def refuse_foreign_options(words: Sequence[str], ours: Mapping[str, bool]) -> None:
    """Refuse those options by name. `ours` says of each of the command's own options whether it is a flag."""
    remaining = iter(words)
    for word in remaining:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        value = next(remaining, "") if ours.get(word) is False else word[len(name) :].removeprefix("=")
        if name in ("-j", "--jobs") and name in ours and re.fullmatch(r"0|[-+][0-9]+|[0-9]+%", value):
            problem = f"{name} {value}: GNU parallel's counts that are relative to the CPUs are not supported"
            raise InvalidRequest(f"{problem}\nGive a number, or leave it out to use every worker.")
        if name not in ours and name in _ADVICE:
            raise InvalidRequest(f"{name} is an option of GNU parallel that clusterctl does not have\n{_ADVICE[name]}")
