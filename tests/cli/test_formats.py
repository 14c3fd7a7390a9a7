import csv
import io
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.cli.views.formats import json_line, write_table
from tests.cli.making import REPEATABLE


def written(format, columns, rows, verbatim=False):
    file = io.StringIO()
    write_table(file, format, columns, rows, verbatim)
    return file.getvalue()


def test_values_in_a_table():
    row = [None, True, -3, 0.5, math.nan, -math.inf, {"a": [1, math.inf]}]
    assert (
        written("csv", "abcdefg", [row]) == 'a,b,c,d,e,f,g\n,true,-3,0.5,NaN,-Infinity,"{""a"": [1, ""Infinity""]}"\n'
    )
    assert written("jsonl", "ab", [["=é", math.nan]]) == '{"a": "=é", "b": "NaN"}\n'


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =1", "\tx"])
def test_formulas_are_guarded_in_cells_and_headers(text):
    assert written("csv", [text], [[text]]) == f"'{text}\n'{text}\n"
    assert written("csv", [text], [[text]], verbatim=True) == f"{text}\n{text}\n"


@pytest.mark.parametrize("text", ["-3", "+1.5e-3", "-0,5", "a=b"])
def test_numbers_and_plain_text_are_not(text):
    assert written("tsv", ["x"], [[text]]) == f"x\n{text}\n"


def test_surrogates_never_stop_a_table():
    file = io.TextIOWrapper(io.BytesIO(), "utf-8", "surrogateescape", write_through=True)
    write_table(file, "csv", ["x"], [["\udcff\ud800"]], False)
    assert file.buffer.getvalue() == b"x\n\xff\\ud800\n"


@REPEATABLE
@given(st.lists(st.text('a,\t"\r\n '), min_size=1), st.sampled_from([("csv", ","), ("tsv", "\t")]))
def test_text_is_read_back_as_it_was(row, kind):
    text = written(kind[0], row, [row], verbatim=True)
    assert list(csv.reader(io.StringIO(text, newline=""), delimiter=kind[1])) == [row, row]


def test_a_json_line_is_strict_and_one_line_of_utf8():
    line = json_line({"a": ("\udcff\u2028é\n", -math.inf), math.nan: 1})
    assert line.splitlines() == [line]
    assert json.loads(line.encode()) == {"a": ["\udcff\u2028é\n", "-Infinity"], "NaN": 1}
