"""The checks that a job's outputs pass before anything runs: each names a file, and no two name the same one."""

import functools
import os
import re
import unicodedata
from pathlib import Path

from clusterctl.base.files import NAME_MAX_BYTES
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import ARTIFACT, CHECKPOINT, INTO, REPORT, REQUIRED, Output
from clusterctl.sweep.sources import excerpt

FLAGS = {REQUIRED: "--out", ARTIFACT: "--artifact", REPORT: "--junit-from", CHECKPOINT: "--checkpoint", INTO: "--into"}
# Surrogates, other than those that stand for the bytes of a file name, have no encoding.
UNUSABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")

_WILDCARD = re.compile(r"[*?]|\[.+\]")
# The first form is how a glob spells a wildcard as text. The second is a set of characters without a range.
_BRACKETS = re.compile(r"\[[\[*?]\]|\[(?!!)([^\]/-]+)\]")


def is_glob(template: str) -> bool:
    return bool(_WILDCARD.search(template))


def _brackets_problem(output: Output) -> tuple[str, str]:
    """Give the characters between brackets that were probably meant as text, if any, and what to say of them."""
    found = next((each for each in _BRACKETS.finditer(output.pattern) if each[1]), None)
    if not (found and output.glob):
        return "", ""
    as_text = f"{output.pattern[: found.start()]}[[]{output.pattern[found.start() + 1 :]}"
    problem = f"{excerpt(output.pattern)} is a glob, in which {found[0]} matches one character and not the brackets"
    return found[1], f"{problem}\nFor a name with brackets, write {as_text!r}."


def check_output(output: Output, where: str) -> None:
    """Refuse an output that names no file, or a checkpoint that could not be put in place on a host."""
    out = output.pattern
    name = out.rstrip("/").rpartition("/")[2]
    if UNUSABLE.search(out):
        raise InvalidRequest(f"{where} it holds a NUL or another character that no path can")
    if output.role == CHECKPOINT and output.glob:
        raise InvalidRequest(
            f"{where} it is the glob {excerpt(out)}\n"
            "Name the one file, or the folder that holds them, with no *, ? or brackets."
        )
    characters, problem = _brackets_problem(output)
    if len(characters) == 1:  # As a glob, it would need no brackets.
        raise InvalidRequest(f"{where} {problem}")
    if name in ("", ".", "..") and not output.glob:
        raise InvalidRequest(f"{where} it is {excerpt(out)}, which does not name a file")
    if len(name) > NAME_MAX_BYTES // 4 and len(os.fsencode(name)) > NAME_MAX_BYTES and not output.glob:
        raise InvalidRequest(f"{where} the name {excerpt(name)} is over {NAME_MAX_BYTES} bytes long")
    if output.role == CHECKPOINT and os.path.normpath(out).partition("/")[0] in ("", ".."):
        raise InvalidRequest(f"{where} it is {excerpt(out)}\nGive a relative path within the project's folder.")


class Writers:
    """The tasks that write each of a job's outputs. Adding one checks it, and that no other task has it."""

    def __init__(self) -> None:
        self.notices: dict[tuple[str, str], str] = {}  # There is one of a kind for each flag.
        self._here = os.getcwd()
        self._firsts: dict[tuple[str, str], tuple[int, str]] = {}  # Each has a task's number and its spelling.
        self._spellings: dict[str, str] = {}  # Of the paths that some disk would take for one, these came first.
        self._probe = functools.cache(_what_disk_ignores)

    def add(self, output: Output, number: int) -> None:
        out, flag, optional = output.pattern, FLAGS[output.role], output.role in (ARTIFACT, REPORT)
        check_output(output, f"{flag}: for task {number}")
        if problem := _brackets_problem(output)[1]:
            self.notices.setdefault((flag, "brackets"), f"{flag}: {problem}")
        key = flag, self._identity(os.path.normpath(os.path.join(self._here, out)))
        if key not in self._firsts:
            self._firsts[key] = number, out
            return
        first, spelling = self._firsts[key]
        if not output.glob and not optional:
            raise _collision(flag, first, spelling, number, out)
        if first != number and not (optional and output.glob):  # They may well write different files that match.
            risk = "one that writes nothing can pass on the other's files"
            if optional:
                risk = "one may replace the other's, or land beside it from a host, which makes the command exit 1"
            self.notices.setdefault(
                (flag, "shared"),
                f"{flag}: tasks {first} and {number} share {excerpt(out)}, so {risk}\n"
                "A placeholder in it, such as {#}, tells them apart.",
            )

    def _identity(self, path: str) -> str:
        """Give one spelling for all the paths that their disk takes for the same."""
        first = self._spellings.setdefault(_folded(path, case=True, form=True), path)
        if first == path:
            return path
        folder = os.path.commonpath([first, path])
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        case, form = self._probe(folder)
        folded = _folded(path, case=case, form=form)
        return first if folded == _folded(first, case=case, form=form) else folded


def _folded(path: str, *, case: bool, form: bool) -> str:
    path = path.casefold() if case else path
    return unicodedata.normalize("NFC", path) if form else path


def _what_disk_ignores(folder: str) -> tuple[bool, bool]:
    """Find out whether names there are the same in any case, and in either of Unicode's forms, as on a Mac."""
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix=".clusterctl-", dir=folder) as trial:
            composed, decomposed = os.fsdecode("a\u00e9".encode()), os.fsdecode("ae\u0301".encode())
            Path(trial, composed).touch()
            return os.path.lexists(f"{trial}/A{composed[1:]}"), os.path.lexists(f"{trial}/{decomposed}")
    except OSError:  # No output can be written there either, which its task will report.
        return False, False


def _collision(flag: str, first: int, spelling: str, second: int, out: str) -> InvalidRequest:
    name = excerpt(out)
    if os.path.abspath(spelling) != os.path.abspath(out):
        name += f", which this disk does not tell from {excerpt(spelling)}"
    if first == second:
        return InvalidRequest(f"{flag}: task {first} names one file twice: {name}\nLeave out one of them.")
    return InvalidRequest(
        f"{flag}: tasks {first} and {second} would both write {name}\n"
        "Put a placeholder in it that differs for every task, such as {#}."
    )
