import io
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from clusterctl.cli.views.junit import Case, write_junit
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
