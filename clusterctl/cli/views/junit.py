"""This module writes a job as the JUnit XML that CI servers show."""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple
from xml.etree.ElementTree import Element, indent, tostring

from clusterctl.base.limits import MIB

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# XML 1.0 has no way at all to write these.
_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_WHY_SKIPPED = {"cancelled": "cancelled", "waiting": "never started", "running": "still running"}


class Case(NamedTuple):
    """A case is one task as the report shows it."""

    name: str
    seconds: float | None
    state: str  # This is done, failed, cancelled, waiting or running.
    error_type: str | None = None
    message: str | None = None
    stdout: str = ""
    stderr: str = ""


def write_junit(file: BinaryIO, suite: str, cases: Iterable[Case]) -> None:
    """Write a report in which failed tasks are failures, and those that did not finish are skipped."""
    states: Counter[str] = Counter()
    seconds = 0.0
    # The totals come first in the file, and the logs of a whole job may not fit in memory.
    with tempfile.SpooledTemporaryFile(max_size=16 * MIB) as body:
        for case in cases:
            states[case.state] += 1
            seconds += case.seconds or 0
            body.write(b"\n    " + _serialized(_testcase(suite, case), level=2))
        totals = {
            "name": suite,
            "tests": states.total(),
            "failures": states["failed"],
            "errors": 0,
            "skipped": sum(states[state] for state in _WHY_SKIPPED),
            "time": f"{seconds:.3f}",
        }
        root = _element("testsuites", **totals)
        root.append(_element("testsuite", **totals))
        root[0].text = "\0"  # This marks the place of the cases, since no other text can hold a NUL.
        start, end = _serialized(root).split(b"\0")
        file.write(b'<?xml version="1.0" encoding="UTF-8"?>\n' + start)
        body.seek(0)
        shutil.copyfileobj(body, file)
    file.write(b"\n  " + end + b"\n")


def _testcase(suite: str, case: Case) -> Element:
    testcase = _element("testcase", classname=suite, name=case.name, time=f"{case.seconds or 0:.3f}")
    if case.state == "failed":
        message = case.message or ""
        testcase.append(_element("failure", message, type=case.error_type or "failed", message=message))
    elif case.state != "done":
        testcase.append(_element("skipped", message=case.message or _WHY_SKIPPED[case.state]))
    for tag, output in (("system-out", case.stdout), ("system-err", case.stderr)):
        if output:
            testcase.append(_element(tag, output))
    return testcase


def _element(tag: str, text: str = "", /, **attributes: object) -> Element:
    element = Element(tag, {name: _permitted(str(value)) for name, value in attributes.items()})
    element.text = _permitted(text)
    return element


def _serialized(element: Element, level: int = 0) -> bytes:
    indent(element, level=level)
    # ElementTree leaves a carriage return in text as it is, and readers would take it for a newline.
    return tostring(element, "unicode").replace("\r", "&#13;").encode()


def _permitted(text: str) -> str:
    """Drop a terminal's colours, and spell out the characters that XML forbids."""
    return _FORBIDDEN.sub(_spell_out, _TERMINAL_CODES.sub("", text))


def _spell_out(character: re.Match[str]) -> str:
    code = ord(character[0])
    is_byte = code < 0x20 or 0xDC80 <= code <= 0xDCFF
    return f"\\x{code & 0xFF:02x}" if is_byte else f"\\u{code:04x}"
