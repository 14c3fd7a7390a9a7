import csv
import datetime
import gzip
import io
import json

import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from clusterctl.base.limits import CELL_BYTES
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.eachfiles import read_every_line, read_source
from clusterctl.sweep.inputs import read_inputs
from clusterctl.sweep.request import Sources
from tests.cli.making import REPEATABLE, grid, items, table

CLEAN = "name,lr\nZoë,0.5\nBob,2\n"


def test_no_source_means_no_inputs():
    assert read_inputs(Sources(), bytes) is None


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"one\rx\ntwo\n", ["one\rx", "two"]),
        (b"one\rtwo\r", ["one", "two"]),
        ("µm\r\nµm2\r\n".encode("cp1252"), ["µm", "µm2"]),
    ],
)
def test_a_list_keeps_its_items_whatever_ends_its_lines(data, expected):
    assert read_source("list", data, "lines").cells == read_every_line("list", data).cells == [expected]


def test_sources_multiply_and_the_last_varies_fastest(tmp_path):
    (tmp_path / "P.CSV").write_text("a,b\n1,x\n2,y\n")
    inputs = read_inputs(Sources([str(tmp_path / "P.CSV")], grids=["seed=1..2"], items=[["p"], ["q", "r"]]), bytes)
    assert inputs.columns == ("a", "b", "seed", "item", "item2")
    assert inputs.bare == (3, 4)
    assert len(inputs) == 8
    assert ["".join(row) for row in inputs][:5] == ["1x1pq", "1x1pr", "1x2pq", "1x2pr", "2y1pq"]
    assert inputs.place(4, 1).endswith("P.CSV, line 3, column b")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,\n  \n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Sweep of May\n" + CLEAN,
        "Sweep of May,\n,\n" + CLEAN,
        "Sweep, May\n" + CLEAN.replace(",", ";"),
        "Author:,Ann\nDate:,today\n" + CLEAN,
        "Author,Ann\n\n" + CLEAN,
        "# written by make, do not edit\n" + CLEAN,
        " name , lr \nZoë,0.5\nBob,2",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    inputs = table(content)
    assert inputs.columns == ("name", "lr")
    assert list(inputs) == [("Zoë", "0.5"), ("Bob", "2")]


@pytest.mark.parametrize(
    ("content", "columns", "rows"),
    [
        ("a;b\n1,5;2,5\n", ("a", "b"), [("1,5", "2,5")]),
        ("lr\n0,1\n0,25\n", ("lr",), [("0,1",), ("0,25",)]),
        ("Seeds\n\nseed\n1\n2\n", ("seed",), [("1",), ("2",)]),
        ("cmd\nls\na; b\nls -l\n", ("cmd",), [("ls",), ("a; b",), ("ls -l",)]),
        ('a,b\nx,"two\nlines"\ny,z\nw,1\n', ("a", "b"), [("x", "two\nlines"), ("y", "z"), ("w", "1")]),
        (",a\n0,x\n1,y\n", ("column1", "a"), [("0", "x"), ("1", "y")]),
        ("a,b\nx,\ny,z\nw,\n", ("a", "b"), [("x", ""), ("y", "z"), ("w", "")]),
        ('a\tb\n"big" one\t2\n', ("a", "b"), [('"big" one', "2")]),
    ],
)
def test_tables_that_could_be_misread(content, columns, rows):
    inputs = table(content)
    assert (inputs.columns, list(inputs)) == (columns, rows)


def test_a_late_accent_decides_the_encoding_of_a_long_table():
    assert list(table(b"name\n" + b"Bob\n" * 100_000 + b"Zo\xeb\n"))[-1] == ("Zoë",)


def test_a_table_may_begin_like_a_bitmap_and_hold_escapes():
    assert list(table("BMI,note\n1,\x1b[1mé\n")) == [("1", "\x1b[1mé")]


@pytest.mark.parametrize("name", ["BMI", "ID3", "MZ"])
def test_a_windows_table_may_begin_as_an_image_or_a_program_does(name):
    inputs = table(f"{name},note\n1,café\n".encode("cp1252"))
    assert (inputs.columns, list(inputs)) == ((name, "note"), [("1", "café")])


def test_what_was_assumed_is_said():
    assert "Windows-1252" in table(CLEAN.encode("cp1252")).notices[0]
    assert "line 2 as the header" in table("Title\n" + CLEAN).notices[0]
    assert "line 4: this looks like a row of totals" in table(CLEAN + "Total,2.5\n").notices[0]
    assert table(CLEAN).notices == []


@pytest.mark.parametrize(
    ("content", "format", "message"),
    [
        ("", "csv", "no rows"),
        ("\n \n", "lines", "no rows"),
        ("a,b\n", "csv", "a header but no rows"),
        ("1,2\n3,4\n", "csv", "line 1: the header has numbers"),
        ("a,a\n1,2\n", "csv", "column a appears twice"),
        ('a,b\n"x\ny",2\n1,2,3\n4,5\n', "csv", "line 4: the row has 3 cells, but the header on line 1 has 2"),
        ("a,b\n1,2\n3\n", "csv", "line 3: the row has 1 cell,"),
        ("name\nAnn\nSmith, J\nBob\n", "csv", "line 3: the row has 2 cells"),
        ('a,b\n1,2\n3,"x\n4,5\n', "csv", "line 3: a quote is never closed"),
        (b"a,b\n\xc3\xa9,1\n\xe9,2\n", "csv", "line 3: the text is damaged, or its encoding is mixed"),
        ("a\n1\n".encode("utf-16-le"), "csv", "line 1: the text is damaged, or its encoding is mixed or unknown"),
        (b"PK\x03\x04", "lines", "workbook"),
        ("a\0b\0", "lines", "add -0"),
        ("a\0bc\0", "lines", "add -0"),
        ("./in/Zoë.txt\0./in/a-longer-name.txt\0./in/Åsa.txt\0", "lines", "add -0"),
        ('{"a": 1}\n\n{"a": }\n', "jsonl", "line 3: not valid JSON"),
        ('{"a": 1} {"a": 2}\n', "jsonl", "line 1: not valid JSON"),
        ('{"a": 1, "a": 2}\n', "jsonl", "'a' appears twice"),
        ('{"a": 1}\n2\n', "jsonl", "line 2: objects and other values"),
        ("a\n1\n", "xls", "no format 'xls'"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(content, format, message):
    with pytest.raises(InvalidRequest, match=message):
        table(content, format)


def test_a_missing_file_and_a_column_given_twice(tmp_path):
    with pytest.raises(InvalidRequest, match="No such file"):
        read_inputs(Sources([str(tmp_path / "gone.csv")]), bytes)
    with pytest.raises(InvalidRequest, match="--grid lr: the column lr is also given by stdin"):
        read_inputs(Sources(["-"], "csv", grids=["lr=1"]), CLEAN.encode)


def test_lines_are_kept_as_written_even_if_they_are_not_utf8():
    assert list(table(b" a b \n\n\xff.txt\n", "lines")) == [(" a b ",), ("\udcff.txt",)]
    assert list(read_inputs(Sources(["-"], null=True), lambda: b"a\nb\0c\0")) == [("a\nb",), ("c",)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_list_may_be_in_any_form_of_unicode(encoding):
    """This rests on `json.detect_encoding`, which Python does not document."""
    assert list(table("Zoë\nBob\n".encode(encoding), "lines")) == [("Zoë",), ("Bob",)]


def test_json_lines_keep_their_types():
    rows = [{"a": 1, "b": [1.5]}, {"b": "007", "c": None}]
    for content in ("\n".join(map(json.dumps, rows)), json.dumps(rows, indent=2)):
        assert list(table(content, "jsonl")) == [(1, [1.5], ""), ("", "007", None)]
    assert list(table('[1, 2]\n"x"\n', "jsonl")) == [([1, 2],), ("x",)]


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        ("0.1,0.01", ["0.1", "0.01"]),
        ("-1..1,7", ["-1", "0", "1", "7"]),
        ("3..1", ["3", "2", "1"]),
        ("08..12..2", ["08", "10", "12"]),
        ('[1,2],{"a":"],"}', ["[1,2]", '{"a":"],"}']),
        ("../a,b=c", ["../a", "b=c"]),
    ],
)
def test_grid_values(values, cells):
    assert [cell for (cell,) in grid(f"x={values}")] == cells


@pytest.mark.parametrize("text", ["x", "x=", "=1", "x=0.1..0.5", "x=1..", "x=1..5..0"])
def test_a_bad_grid_is_refused(text):
    with pytest.raises(InvalidRequest, match="--grid"):
        grid(text)


def test_an_empty_group_of_items_is_refused():
    with pytest.raises(InvalidRequest, match="group 2: it has no rows"):
        items(["a"], [])


def test_too_many_tasks_are_refused_without_being_built():
    with pytest.raises(InvalidRequest, match="1,000,000,000,000 tasks"):
        grid("a=1..1000000000000")
    with pytest.raises(InvalidRequest, match="10,010,000 tasks"):
        grid("a=1..10000", "b=0..1000")
    assert len(grid("a=1..10000", "b=1..1000")) == 10_000_000


@pytest.mark.parametrize(("shape", "format"), [("a,b\n1,%s\n", "csv"), ("x\n%s", "lines"), ('"x"\n"%s"', "jsonl")])
def test_the_limit_on_a_cell_is_in_bytes(shape, format):
    assert list(table(shape % ("x" * CELL_BYTES), format))[-1][-1] == "x" * CELL_BYTES
    for cell in ("x" * (CELL_BYTES + 1), "é" * (CELL_BYTES // 2 + 1)):
        with pytest.raises(InvalidRequest, match=r"line 2.*1 MiB"):
            table(shape % cell, format)


@REPEATABLE
@given(
    rows=st.lists(st.tuples(*[st.text("xé1,;\t\"'\n ")] * 3).filter(lambda row: "".join(row).strip()), min_size=1),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example([("", ";", "\n;1"), ("", ";", "\n;1")], ",", "utf-8", csv.QUOTE_MINIMAL)
def test_whatever_a_csv_writer_writes_is_read_back(rows, separator, encoding, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("a", "b", "c"), *rows])
    inputs = table(text.getvalue().encode(encoding))
    assert (inputs.columns, list(inputs)) == (("a", "b", "c"), rows)


@REPEATABLE
@given(st.binary() | st.text('a1,;\t"\r\n{}[]: #'), st.sampled_from(["csv", "tsv", "jsonl", "lines"]))
def test_any_file_is_either_read_or_refused(content, format):
    try:
        inputs = table(content, format)
    except InvalidRequest:
        return
    assert [len(row) for row in inputs] == [len(inputs.columns)] * len(inputs)


def test_a_row_that_equals_the_header_runs_and_is_pointed_out():
    inputs = table("word\nhello\nword\nbye\n")
    assert list(inputs) == [("hello",), ("word",), ("bye",)]
    assert "line 3: this row equals the header" in inputs.notices[0]


@pytest.mark.parametrize("content", ["S1\t1\nS2\t2\n", "S1;1\r\n\r\nS2;2\r\n", "\ufeffS1,1\nS2,2"])
def test_without_a_header_every_line_is_a_row_of_items(content):
    inputs = read_inputs(Sources(["-"], "csv", no_header=True), content.encode)
    assert (list(inputs), inputs.bare) == ([("S1", "1"), ("S2", "2")], (0, 1))
    assert inputs.place(1, 1).endswith("column 2")


def test_only_tabs_separate_the_cells_of_a_tsv_file_without_a_header():
    assert list(read_inputs(Sources(["-"], "tsv", no_header=True), lambda: b"a,b\nc,d\n")) == [
        ("a,b",),
        ("c,d",),
    ]


def test_linked_sources_go_in_step_and_others_multiply(tmp_path):
    (tmp_path / "list.csv").write_text("x\n\nz\n")
    groups = [["p", "q"], ["a", "b", "c"], [str(tmp_path / "list.csv")]]
    inputs = read_inputs(Sources(items=groups, marks=[":::", ":::", "::::+"]), bytes)
    assert ["".join(row) for row in inputs] == ["pax", "pb", "pcz", "qax", "qb", "qcz"]
    assert (len(inputs), inputs.place(5, 2)[-6:], inputs.place(5, 0)[-6:]) == (6, "line 3", "item 2")
    with pytest.raises(InvalidRequest, match="has 3 items, but it is linked to ::: group 1, which has 2"):
        read_inputs(Sources(items=groups[:2], marks=[":::", ":::+"]), bytes)


def each(path):
    return read_inputs(Sources([str(path)]), bytes)


def test_a_compressed_table_is_read_by_its_inner_extension(tmp_path):
    (path := tmp_path / "p.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert list(each(path)) == [("Zoë", "0.5"), ("Bob", "2")]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InvalidRequest, match="cut short"):
        each(path)


def test_a_workbook_gives_its_first_sheet_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Sweep of May"], [], ["id", "lr", "on", "day"], [7, 0.5, True, datetime.date(2024, 5, 1)], ["a,b", 2]]:
        book.active.append(row)
    book.active["A4"].number_format = "000"
    book.create_sheet("Notes").append(["unrelated"])
    book.save(path := tmp_path / "p.xlsx")
    inputs = each(path)
    assert inputs.columns == ("id", "lr", "on", "day")
    assert list(inputs) == [("007", "0.5", "true", "2024-05-01"), ("a,b", "2", "", "")]
    assert "and not Notes" in inputs.notices[0]
    book.active["B5"] = "=B4*2"
    book.save(path)
    with pytest.raises(InvalidRequest, match="cell B5: its formula has never been computed"):
        each(path)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("c.yaml", b"lr: 1\n", "YAML"),
        ("c.YML.gz", b"", "YAML"),
        ("c.toml", b"lr = 1\n", "TOML"),
        ("c.parquet", b"PAR1", "Parquet"),
        ("part-0", b"PAR1\x15\x04", "Parquet"),
        ("c.xlsx", b"a,b\n", "not a readable .xlsx"),
    ],
)
def test_a_file_of_another_kind_is_refused_as_what_it_is(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidRequest, match=kind):
        each(tmp_path / name)


def test_a_sample_sheet_is_refused_with_the_lines_of_its_table():
    sheet = "[Header],,\r\nVersion,4,\r\n,,\r\n[Data],,\r\nid,name,index\r\nS1,leaf,AC\r\n,,\r\n[Cloud]\r\nx,y\r\n"
    with pytest.raises(InvalidRequest, match=r"has the sections \[Header\].*\nSave lines 5 to 6 under \[Data\]"):
        table(sheet)
    assert list(table("[Data]\nid,name\nS1,leaf\n")) == [("S1", "leaf")]
