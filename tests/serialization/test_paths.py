import argparse
import collections
import dataclasses
import io
import pickle
from pathlib import Path

import numpy
import pandas
import pytest

from clusterctl.serialization.paths import TextMover
from clusterctl.serialization.pickler import dumps

move = TextMover(lambda text: text.replace("/old", "/a/longer/né"), ["/old"])


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    path: object


SHAPES = [
    lambda path: path,
    lambda path: {Frozen(path): frozenset([path]), "bytes": b"/old"},
    lambda path: argparse.Namespace(a=collections.deque([path, path], 3)),
    lambda path: [list(map(str, range(50_000))), path, bytes(100_000), list(map(str, range(50_000)))],
    lambda path: [[path] * 2, bytes(100_000), path, "x" * 100_000],
]


@pytest.mark.parametrize("kind", [str, Path, lambda text: text + "/x" * 50_000])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_path_is_moved_in_any_shape(shape, kind):
    moved = move(memoryview(dumps(shape(kind("/old/a")))))
    assert pickle.loads(moved) == pickle.load(io.BytesIO(moved)) == shape(kind("/a/longer/né/a"))


def test_circles_and_arrays_of_objects_are_kept():
    value = [numpy.array(["/old", 1], dtype=object)]
    value.append(value)
    array, itself = moved = pickle.loads(move(dumps(value)))
    assert itself is moved and list(array) == ["/a/longer/né", 1]


@pytest.mark.parametrize("dtype", ["str", object, "category", "string[pyarrow]", "large_string[pyarrow]"])
def test_a_table_of_paths_is_moved_and_keeps_its_types(dtype):
    def table(top):
        columns = {"path": [f"{top}/a", None, "b/c"], "other": ["1/2", "", None], "none": [None] * 3}
        return pandas.DataFrame(columns, dtype=dtype, index=[top, "x", "y"])

    pandas.testing.assert_frame_equal(pickle.loads(move(dumps(table("/old")))), table("/a/longer/né"))


def test_several_pickles_in_a_row_are_all_moved():
    file = io.BytesIO(move(b"".join(map(dumps, ["/old", 1, "/old/b", 2]))))
    assert [pickle.load(file) for _ in range(4)] == ["/a/longer/né", 1, "/a/longer/né/b", 2]


def test_a_pickle_with_no_mark_is_not_copied():
    assert move(data := dumps(["/other"])) is data
