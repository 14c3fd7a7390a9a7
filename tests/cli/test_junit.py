import io
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from clusterctl.cli.views import junit
from clusterctl.cli.views.junit import Case, Reports, write_junit
from clusterctl.protocol.stored import Attachment
from tests.cli.making import REPEATABLE


def report(*cases, suite="sweep"):
    file = io.BytesIO()
    write_junit(file, suite, iter(cases))
    return ElementTree.fromstring(file.getvalue()).find("testsuite")


def test_a_report_counts_and_explains_its_cases():
    suite = report(
        Case("a", 1.5, "done", stdout="\x1b[31m<ok>\x1b[0m\0\udcff]]>\r\n"),
        Case("b", 0.25, "failed", "ValueError", 'bad "x"\nline 2', stderr="trace"),
        Case("c", None, "cancelled"),
        Case("d", None, "waiting"),
    )
    assert [suite.get(name) for name in ("tests", "failures", "skipped", "time")] == ["4", "1", "2", "1.750"]
    done, failed, cancelled, waiting = suite
    assert done.findtext("system-out") == "<ok>\\x00\\xff]]>\r\n"
    assert failed.find("failure").attrib == {"type": "ValueError", "message": 'bad "x"\nline 2'}
    assert failed.findtext("system-err") == "trace"
    assert [case.find("skipped").get("message") for case in (cancelled, waiting)] == ["cancelled", "never started"]


@REPEATABLE
@given(st.text(st.integers(0, 0x7F).map(chr) | st.sampled_from("\x85\ud800\udcff\ufffe\uffff\U0001f600")))
def test_a_report_is_valid_whatever_was_printed(text):
    assert len(report(Case(text, 0, "failed", text, text, text, text), suite=text)) == 1


def test_every_case_has_a_name_of_its_own():
    shared = b'<testsuite name="s"><testcase name="test_fit"/><testcase name="test_%d"/></testsuite>'
    written = {f"lr={n}": [Attachment(f"/{n}.xml", shared % n)] for n in (1, 2)}
    reports = Reports(((), last, False) for last in written.values())
    merged = [case for name, last in written.items() for case in reports.cases(Case(name, 0, "done"), last)]
    suite = report(*merged, *(Case(name, 0, "done") for name in ("a", "a (2)", "a", "a")))
    names = ["test_fit [lr=1]", "test_1", "test_fit [lr=2]", "test_2", "a", "a (2)", "a (3)", "a (4)"]
    assert [case.get("name") for case in suite] == names


def test_a_report_that_would_be_too_large_loses_the_middle_of_its_longest_texts(monkeypatch):
    monkeypatch.setattr(junit, "REPORT_BYTES", 20_000)
    long, file = f"first {'<é' * 50_000} last", io.BytesIO()
    cases = [Case("a", 0, "done", stdout="x" * 3000), Case("b", 0, "done", stdout=long)]
    write_junit(file, "sweep", [*cases, Case("c", 0, "failed", "Error", long, long, long)])
    assert 15_000 < len(file.getvalue()) < 20_500
    quiet, talkative, failed = ElementTree.fromstring(file.getvalue()).find("testsuite")
    assert quiet.findtext("system-out") == "x" * 3000
    for text in talkative.findtext("system-out"), failed.find("failure").get("message"):
        assert text.startswith("first") and "characters left out" in text and text.endswith("last")
