"""A job as the JUnit XML that CI servers show."""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from clusterctl.base.limits import MIB

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# XML 1.0 has no way at all to write these.
_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_IN_TEXT = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}
_IN_ATTRIBUTES = {'"': "&quot;", "\n": "&#10;", "\t": "&#9;"}
_WHY_SKIPPED = {"cancelled": "cancelled", "waiting": "never started", "running": "still running"}


class Case(NamedTuple):
    name: str
    seconds: float | None
    state: str  # done, failed, cancelled, waiting or running
    error_type: str | None = None
    message: str | None = None
    stdout: str = ""
    stderr: str = ""


def write_junit(file: BinaryIO, suite: str, cases: Iterable[Case]) -> None:
    """Failed tasks are failures, and those that did not finish are skipped."""
    states: Counter[str] = Counter()
    seconds = 0.0
    # The totals come first in the file, and the logs of a whole job may not fit in memory.
    with tempfile.SpooledTemporaryFile(max_size=16 * MIB) as body:
        for case in cases:
            states[case.state] += 1
            seconds += case.seconds or 0
            body.write(_testcase(suite, case).encode())
        totals = _attributes(
            name=suite,
            tests=states.total(),
            failures=states["failed"],
            errors=0,
            skipped=sum(states[state] for state in _WHY_SKIPPED),
            time=f"{seconds:.3f}",
        )
        file.write(f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites {totals}>\n  <testsuite {totals}>\n'.encode())
        body.seek(0)
        shutil.copyfileobj(body, file)
    file.write(b"  </testsuite>\n</testsuites>\n")


def _testcase(suite: str, case: Case) -> str:
    children = []
    if case.state == "failed":
        message = case.message or ""
        attributes = _attributes(type=case.error_type or "failed", message=message)
        children.append(f"<failure {attributes}>{_text(message)}</failure>")
    elif case.state != "done":
        children.append(f"<skipped {_attributes(message=case.message or _WHY_SKIPPED[case.state])}/>")
    for tag, output in (("system-out", case.stdout), ("system-err", case.stderr)):
        if output:
            children.append(f"<{tag}>{_text(output)}</{tag}>")
    attributes = _attributes(classname=suite, name=case.name, time=f"{case.seconds or 0:.3f}")
    inside = "".join(f"      {child}\n" for child in children)
    return f"    <testcase {attributes}>\n{inside}    </testcase>\n" if inside else f"    <testcase {attributes}/>\n"


def _attributes(**values: object) -> str:
    return " ".join(f'{name}="{_replace(_text(str(value)), _IN_ATTRIBUTES)}"' for name, value in values.items())


def _text(text: str) -> str:
    return _replace(_FORBIDDEN.sub(_spell_out, _TERMINAL_CODES.sub("", text)), _IN_TEXT)


def _spell_out(character: re.Match[str]) -> str:
    code = ord(character[0])
    is_byte = code < 0x20 or 0xDC80 <= code <= 0xDCFF
    return f"\\x{code & 0xFF:02x}" if is_byte else f"\\u{code:04x}"


def _replace(text: str, entities: dict[str, str]) -> str:
    for character, entity in entities.items():
        text = text.replace(character, entity)
    return text
