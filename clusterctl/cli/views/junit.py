"""JUnit XML, as CI servers show it.

GitLab shows one case of each name, and no file of 30 MB. So names are made distinct, and the longest texts are cut.
"""

import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple
from xml.etree.ElementTree import Element, ParseError, fromstring, indent, tostring

from clusterctl.base.limits import MIB
from clusterctl.cli.views.lines import CONTROL_SEQUENCES
from clusterctl.protocol.stored import Attachment

# XML 1.0 has no way at all to write these.
_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_WHY_SKIPPED = {"cancelled": "cancelled", "waiting": "never started", "running": "still running"}
# The cases together take up at most this much.
REPORT_BYTES = 28_000_000
# libxml2, which many readers use, refuses a text of 10 MB.
_CASE_BYTES = 9_000_000
# A text is never cut to less than this.
_LEAST_CHARACTERS = 100
_Version = tuple[str, int]


class Case(NamedTuple):
    """A case is one task as the report shows it."""

    name: str
    seconds: float | None
    state: str  # done, failed, cancelled, waiting or running.
    error_type: str | None = None
    message: str | None = None
    stdout: str = ""
    stderr: str = ""
    flakes: Sequence[tuple[str, str]] = ()  # It passed only after attempts with these types of error and messages.


class Reports:
    """The reports that tasks have written, merged. Tasks that share a glob may each have caught the other's."""

    def __init__(self, tasks: Iterable[tuple[Sequence[Attachment], Sequence[Attachment], bool]]) -> None:
        """Each task gives the reports of the attempts that were given up, those of its last, and whether it failed."""
        self.unreadable: dict[str, str] = {}
        self._spent: set[_Version] = set()  # These have been given out, or have been replaced by a retry's.
        self._blamed: Counter[_Version] = Counter()  # Each was caught by this many tasks that failed.
        self._flakes: dict[tuple[str, str, str], list[Element]] = {}  # The key is a path, a class and a name.
        self._writers: dict[tuple[str, str], set[_Version]] = {}  # These reports have a case of that class and name.
        readable: set[str] = set()
        for earlier, last, failed in tasks:
            versions = {report.path: _version(report) for report in last}
            if failed:
                self._blamed.update(versions.values())
            for report in earlier:
                if report.path in versions and versions[report.path] != _version(report):
                    self._note_replaced(report)
            for report in last:
                for case in self._parse(report):
                    readable.add(report.path)
                    self._writers.setdefault(_name(case), set()).add(_version(report))
        self._writers = {name: versions - self._spent for name, versions in self._writers.items()}
        self.found = bool(readable or self.unreadable)
        self.unreadable = {path: why for path, why in self.unreadable.items() if path not in readable}

    def _note_replaced(self, report: Attachment) -> None:
        """Keep only the faults of a report that a later attempt has written over. They may turn out to be flakes."""
        if _version(report) in self._spent:
            return
        self._spent.add(_version(report))
        for case in filter(_faults, self._parse(report)):
            self._flakes.setdefault(_identity(report, case), []).extend(_faults(case))

    def cases(self, own: Case, last: Sequence[Attachment]) -> Iterator[Case | Element]:
        """Give a task's test cases, and the task itself too unless those tell all that happened to it."""
        found = failed = flaky = False  # Whether its reports have a case, a failure that is its own, and a flake.
        for report in last:
            fresh = _version(report) not in self._spent
            self._spent.add(_version(report))
            for case in self._parse(report):
                flakes = [] if _faults(case) else self._flakes.get(_identity(report, case), [])
                found, flaky = True, flaky or bool(flakes)
                failed = failed or (bool(_faults(case)) and self._blamed[_version(report)] == 1)
                for fault in flakes:
                    kind, message = fault.get("type", ""), fault.get("message", "")
                    case.append(_element(f"flaky{fault.tag.title()}", type=kind, message=message))
                    case[-1].append(_element("stackTrace", fault.text or ""))
                if len(self._writers.get(_name(case), ())) > 1:
                    case.set("name", _permitted(f"{case.get('name', '')} [{own.name}]"))
                if fresh:
                    yield case
        if not found or (own.state != "done" and not failed) or (own.flakes and not flaky):
            yield own

    def _parse(self, report: Attachment) -> list[Element]:
        try:
            root = fromstring(report.content)
        except (ParseError, ValueError, LookupError) as error:
            self.unreadable[report.path] = str(error)
            return []
        for suite in root.iter("testsuite"):  # All cases go into one suite, so each keeps the name of its own.
            for case in suite.findall("testcase"):
                case.set("classname", case.get("classname") or suite.get("name", ""))
        return list(root.iter("testcase"))


def _version(report: Attachment) -> _Version:
    return report.path, hash(report.content)


def _identity(report: Attachment, case: Element) -> tuple[str, str, str]:
    return report.path, *_name(case)


def _name(case: Element) -> tuple[str, str]:
    return case.get("classname", ""), case.get("name", "")


def _faults(case: Element) -> list[Element]:
    return [child for child in case if child.tag in ("failure", "error")]


def write_junit(file: BinaryIO, suite: str, cases: Iterable[Case | Element]) -> None:
    """Write a report in which failed tasks are failures, and those that did not finish are skipped."""
    counts: Counter[str] = Counter()
    names: Counter[tuple[str, str]] = Counter()
    seconds, sizes = 0.0, []
    # The totals come first in the file, and the logs of a whole job may not fit in memory.
    with tempfile.SpooledTemporaryFile(max_size=16 * MIB) as body:
        for case in (_testcase(suite, each) if isinstance(each, Case) else each for each in cases):
            counts.update({"testcase", *(child.tag for child in case)})
            with contextlib.suppress(ValueError):
                seconds += float(case.get("time", 0))
            case.tail = None
            _name_apart(case, names)
            sizes.append(body.write(_serialized(case, level=2)))
        totals = {
            "name": suite,
            "tests": counts["testcase"],
            "failures": counts["failure"],
            "errors": counts["error"],
            "skipped": counts["skipped"],
            "time": f"{seconds:.3f}",
        }
        root = _element("testsuites", **totals)
        root.append(_element("testsuite", **totals))
        root[0].text = "\0"  # This marks the place of the cases, since no other text can hold a NUL.
        start, end = _serialized(root).split(b"\0")
        file.write(b'<?xml version="1.0" encoding="UTF-8"?>\n' + start)
        body.seek(0)
        allowance = _allowance(sizes)
        for size in sizes:
            file.write(b"\n    " + _cut_to(allowance, body.read(size)))
    file.write(b"\n  " + end + b"\n")


def _name_apart(case: Element, taken: Counter[tuple[str, str]]) -> None:
    """Number a case whose name is taken."""
    _, name = original = _name(case)
    while _name(case) in taken:
        taken[original] += 1
        case.set("name", f"{name} ({taken[original]})")
    taken[_name(case)] = 1


def _allowance(sizes: Sequence[int]) -> int:
    """Give the most bytes that a case may have, if the smaller ones stay whole and the rest share what is left."""
    left = REPORT_BYTES
    for whole, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - whole)):
            return min(share, _CASE_BYTES)
        left -= size
    return _CASE_BYTES


def _cut_to(allowance: int, whole: bytes) -> bytes:
    """Shorten the texts of a serialized case until it fits."""
    data, keep = whole, max(allowance, _LEAST_CHARACTERS)
    while len(data) > allowance:
        case = fromstring(whole)
        for element in case.iter():
            element.text = _ends_of(element.text or "", keep)
            if message := element.get("message"):
                element.set("message", _ends_of(message, keep))
        data = _serialized(case, level=2)
        if keep == _LEAST_CHARACTERS:
            break
        keep = max(int(0.95 * keep * allowance / len(data)), _LEAST_CHARACTERS)
    return data


def _ends_of(text: str, characters: int) -> str:
    if len(text) <= characters:
        return text
    half = characters // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _testcase(suite: str, case: Case) -> Element:
    testcase = _element("testcase", classname=suite, name=case.name, time=f"{case.seconds or 0:.3f}")
    if case.state == "failed":
        message = case.message or ""
        testcase.append(_element("failure", message, type=case.error_type or "failed", message=message))
    elif case.state != "done":
        testcase.append(_element("skipped", message=case.message or _WHY_SKIPPED[case.state]))
    for kind, message in case.flakes:  # Maven's Surefire began this form, and CI servers read it.
        testcase.append(_element("flakyFailure", type=kind, message=message))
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
    return _FORBIDDEN.sub(_spell_out, CONTROL_SEQUENCES.sub("", text))


def _spell_out(character: re.Match[str]) -> str:
    code = ord(character[0])
    is_byte = code < 0x20 or 0xDC80 <= code <= 0xDCFF
    return f"\\x{code & 0xFF:02x}" if is_byte else f"\\u{code:04x}"
