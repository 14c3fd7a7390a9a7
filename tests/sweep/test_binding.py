"""Words and cells go through `bind`, JSON and `restore`, as they do on their way to a function."""

import datetime
import enum
import json
import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Literal

import numpy as np
import numpy.typing as npt
import pytest

from clusterctl.errors import InvalidRequest
from clusterctl.runner.parameters import restore
from tests.cli.making import bind, grid, items, table


class Colour(enum.Enum):
    RED = "r"
    BLUE = 2


def results(function, *words, inputs=None):
    outcomes = []
    for row in bind(function, words, inputs).rows():
        positional, named = restore(function, *json.loads(json.dumps(row[:2])), lambda id: f"<value of {id}>")
        outcomes.append(function(*positional, **named))
    return outcomes


def taking(annotation):
    def identity(x: annotation):
        return x

    return identity


def plain(x):
    return x


def fit(lr: float, seed: int = 0, *, name: str = "run"):
    return lr, seed, name


@pytest.mark.parametrize(
    ("annotation", "word", "value"),
    [
        (int, "007", 7),
        (int, "-3", -3),
        (int, "1e6", 1_000_000),
        (float, "2", 2.0),
        (float, "-inf", -math.inf),
        (str, "12", "12"),
        (str, "", ""),
        (bool, "no", False),
        (bool, "TRUE", True),
        (bytes, "a\udcff", b"a\xff"),
        (complex, "1+2j", 1 + 2j),
        (Path, "a b", Path("a b")),
        (Decimal, "0.10", Decimal("0.10")),
        (Fraction, "2/6", Fraction(1, 3)),
        (datetime.date, "31.12.2024", datetime.date(2024, 12, 31)),
        (datetime.datetime, "2024-12-31 08:30", datetime.datetime(2024, 12, 31, 8, 30)),
        (Colour, "red", Colour.RED),
        (Colour, "2", Colour.BLUE),
        (Literal["a", 3], "3", 3),
        (Literal["none", "l2"] | None, "none", "none"),
        (int | None, "", None),
        (int | None, "None", None),
        (str | None, "None", "None"),
        (Path | None, "p", Path("p")),
        (str | int, "5", 5),
        (Path | int, "5", 5),
        (Path | Colour, "r", Colour.RED),
        (list[float], "[1, 2]", [1.0, 2.0]),
        (Sequence[Path], "a,b", [Path("a"), Path("b")]),
        (tuple[int, str], "(1, 2)", (1, "2")),
        (tuple[int, ...], "[1]", (1,)),
        (set[int], "[1, 1]", {1}),
        (dict[int, Path], '{"1": "p"}', {1: Path("p")}),
        (np.float32, "0.5", np.float32(0.5)),
        (npt.NDArray[np.float32], "[[1], [2]]", np.array([[1], [2]], np.float32)),
        (np.ndarray, "[1, 2]", np.array([1, 2])),
    ],
)
def test_the_annotation_decides(annotation, word, value):
    assert repr(results(taking(annotation), word)) == repr([value])


@pytest.mark.parametrize(
    ("annotation", "word", "expected"),
    [
        (int, "1.5", "an integer"),
        (int, "nan", "an integer"),
        (int, "", "an integer"),
        (float, "1,5", "a number"),
        (float, "1e999", "a number"),
        (bool, "maybe", "true or false"),
        (Colour, "green", "one of RED, BLUE"),
        (datetime.date, "01/02/2024", "a date such as"),
        (list[int], '[1, "x"]', "a JSON list in which each value is an integer"),
        (tuple[int, int], "[1]", "a JSON list of 2 items"),
        (np.ndarray, "[[1], 2]", "a rectangular"),
        (dict, "[]", "a JSON object"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused(annotation, word, expected):
    with pytest.raises(InvalidRequest, match=f"x needs {expected}"):
        results(taking(annotation), word)


def test_the_default_decides_next():
    def function(name="a", rate=0.5, scale=1, flag=False, shape=(1,), anything=None):
        return name, rate, scale, flag, shape, anything

    assert repr(results(function, "1", "2", "0.5", "yes", "[3]", "4")) == "[('1', 2.0, 0.5, True, (3,), 4)]"


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2"], [1, -2]),
        (["1", "2.5", "inf"], [1.0, 2.5, math.inf]),
        (["true", "FALSE"], [True, False]),
        (["[1]", '{"a": null}'], [[1], {"a": None}]),
        (["1", "007"], ["1", "007"]),
        (["1", "NA"], ["1", "NA"]),
        (["no", ""], ["no", ""]),
        (["1234e567"], ["1234e567"]),
        (["@7"], ["@7"]),
        (["0.10", "0.25", "1.50", "1e-3"], [0.1, 0.25, 1.5, 0.001]),
        (["0.0", "-0.0", " 0.0"], [0.0, -0.0, 0.0]),
        (["9007199254740993", "9007199254740992"], [9007199254740993, 9007199254740992]),
    ],
)
def test_otherwise_one_guess_holds_for_the_whole_column(cells, values):
    assert repr(results(plain, inputs=items(cells))) == repr(values)


@pytest.mark.parametrize(
    "cells",
    [
        ["192.168.100.101", "192.168.100.102"],
        ["555 123 456", "555 123 457"],
        ["5.1", "5.10"],
        ["3.9", "3.10", "3.11"],
        ["1e3", "1000"],
        ["1", "1.0"],
        ["1", "2", "1_000"],
        ["1", "2", "2310009E13"],
        ["1", "2", "1e-400"],
        ["1", "2", "9007199254740993.5"],
        ["0.10000000000000000001", "0.10000000000000000002"],
    ],
)
def test_a_column_stays_text_if_numbers_would_change_a_cell(cells):
    for inputs in table("\n".join(["x", *cells])), items(cells), grid("x=" + ",".join(cells)):
        assert results(plain, inputs=inputs) == cells
    assert "passed as text" in bind(plain, [], table("\n".join(["x", *cells]))).notices[0]


@pytest.mark.parametrize(
    "cells",
    [
        ["14/03/2026", "02/11/2026"],
        ["3/14/2026", "11/2/2026"],
        ["14.03.2026", "2.11.2026"],
        ["3.14.2026", "11.2.2026"],
        ["14-03-2026 00:00", "02-11-2026 00:00"],
        ["14 Mar 2026", "2-Nov-2026"],
        ["March 14th, 2026", "Monday, November 2, 2026"],
        ["2026/3/14", "2026.11.02"],
    ],
)
def test_a_column_of_dates_with_one_reading_is_read(cells):
    days = [datetime.date(2026, 3, 14), datetime.date(2026, 11, 2)]
    assert results(taking(datetime.date), inputs=items(cells)) == days


def test_times_of_day_and_offsets_are_read():
    [moment] = results(taking(datetime.datetime), "3/14/2026 2:30 PM GMT+3")
    assert moment.isoformat() == "2026-03-14T14:30:00+03:00"
    assert results(taking(datetime.time), inputs=items(["2:30 pm", "8:05"])) == [
        datetime.time(14, 30),
        datetime.time(8, 5),
    ]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/02/2026", "03/03/2026"], "could be 2026-02-01 or 2026-01-02"),
        (["14/03/2026", "3/14/2026"], "some with the month"),
        (["14 Mar 26"], "two digits"),
        (["14/03/26"], "two digits"),
        (["14 Mar 2026 10:00 CST"], "which time zone"),
        (["March 2026"], "not 'March 2026'"),
        (["14 Mar"], "not '14 Mar'"),
        (["31/02/2026"], "not '31/02/2026'"),
        (["01,02,2026"], "not '01,02,2026'"),
    ],
)
def test_no_part_of_a_date_is_guessed(cells, cause):
    with pytest.raises(InvalidRequest, match=cause):
        results(taking(datetime.datetime), inputs=items(cells))


def test_one_slip_in_a_column_of_numbers_gets_a_notice():
    [notice] = bind(plain, [], table("x\n1\n2\n3x\n")).notices
    assert "line 4, column x: '3x' is not a plain number" in notice


def test_decimal_commas_are_numbers_to_functions_but_stay_in_text():
    inputs = table("lr;name\n0,5;1,5\n1.234,5;b\n1,250;c\n")
    assert results(fit, inputs=inputs) == [(0.5, 0, "1,5"), (1234.5, 0, "b"), (1.25, 0, "c")]
    assert results(plain, inputs=table("x;y\n0,5;a\n2;b\n")) == [0.5, 2.0]
    assert results(plain, inputs=table("x;y\n1.250;a\n")) == [1.25]
    assert results(plain, inputs=table("x;y\n1\xa0200;a\n1'300;b\n1.400,5;c\n")) == [1200.0, 1300.0, 1400.5]


@pytest.mark.parametrize("function", [plain, taking(float)])
@pytest.mark.parametrize("content", ["x;y\n1.250;0,5\n", "x\ty\n1,250\ta\n"])
def test_a_number_with_two_readings_is_refused(function, content):
    with pytest.raises(InvalidRequest, match=r"line 2, column x: '1.250' could be 1250 or 1.250"):
        results(function, inputs=table(content))


def test_a_bad_cell_is_named_before_any_row_is_given():
    with pytest.raises(InvalidRequest, match="stdin, line 5, column Seed: seed needs an integer, not 'x'"):
        bind(fit, [], table("Title\nlr,Seed\n1,1\n\n2,x\n"))


def test_empty_cells():
    def function(key, text: str = "t", maybe: int | None = 1, count: int = 5):
        return text, maybe, count

    assert results(function, inputs=table("key,text,maybe,count\nk,,,\n")) == [("", None, 5)]
    assert results(function, inputs=table('{"key": 1}\n{"key": 2, "text": 7, "maybe": null}', "jsonl")) == [
        ("t", 1, 5),
        ("7", None, 5),
    ]
    with pytest.raises(InvalidRequest, match="line 2, column lr: it is empty, but lr needs a number"):
        results(fit, inputs=table("lr,seed\n,1\n"))


def test_json_cells_are_not_guessed_at():
    assert results(plain, inputs=table('{"x": "1"}\n{"x": 1}\n{"x": null}\n{"x": ""}', "jsonl")) == ["1", 1, None, ""]


def test_headers_match_in_any_case_and_other_columns_pass_through():
    binding = bind(fit, ["name=a=b"], table(" LR ,Seed,comment\n1,,007\n"))
    assert list(binding.rows()) == [([], {"name": "a=b", "lr": 1.0}, (1.0, None, "007"))]
    assert binding.notices == ["f does not take comment: passed through to the results"]
    assert results(lambda learning_rate: learning_rate, inputs=table("Learning Rate\n1\n")) == [1]
    assert results(lambda t: t, inputs=table("T,t\n1,2\n")) == [2]


@pytest.mark.parametrize("header", ["sed", "seeds", "sede", "Seed (random)"])
def test_a_near_miss_is_an_error_unless_the_parameter_is_given(header):
    inputs = table(f"lr,{header}\n1,2\n")
    with pytest.raises(InvalidRequest, match="but it has seed, which is not given"):
        results(fit, inputs=inputs)
    assert results(fit, "seed=3", inputs=inputs) == [(1.0, 3, "run")]


def test_items_come_before_typed_positionals():
    assert results(fit, "4", inputs=items(["1", "2"])) == [(1.0, 4, "run"), (2.0, 4, "run")]


def test_variadic_and_positional_only_parameters():
    def variadic(*paths: Path, **counts: int):
        return paths, counts

    def only(a=1, b=2, /):
        return a, b

    assert results(variadic, "p", "m=01", inputs=grid("n=2")) == [((Path("p"),), {"m": 1, "n": 2})]
    assert results(only, inputs=grid("b=5")) == [(1, 5)]
    assert results(only, "", "7") == [(1, 7)]
    assert results(math.factorial, "5") == [120]
    assert results(max, "3", "10") == [10]


@pytest.mark.parametrize(
    ("words", "inputs", "message"),
    [
        ([], None, "no value is given for lr"),
        (["1", "2", "3"], None, "takes 2 positional arguments, so there is no place for argument '3'"),
        (["1", "lr=2"], None, "lr is given twice"),
        (["lr=2"], grid("lr=1"), "by argument 'lr=2' and by --grid lr"),
        (["1", "sead=2"], None, "no parameter sead\nDid you mean seed?"),
        (["@"], None, "write @@"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(words, inputs, message):
    with pytest.raises(InvalidRequest, match=message):
        results(fit, *words, inputs=inputs)


def test_handles():
    words = ["@7.3", "seed=@last", "name=@@me"]
    assert bind(fit, words, None).handles == ["7.3", "last"]
    assert results(fit, *words) == [("<value of 7.3>", "<value of last>", "@me")]


@pytest.mark.parametrize("data", [{"$handle": "7"}, {"$literal": 1}, {"$default": "x"}, [{"$handle": "7"}]])
def test_data_is_never_taken_for_a_handle(data):
    assert results(plain, json.dumps(data)) == results(plain, inputs=items([json.dumps(data)])) == [data]
