import argparse
import collections
import dataclasses
import functools
import logging
import types
from pathlib import Path

import pytest

from clusterctl.data.replacing import replaced


def move(text):
    return text.replace("/old", "/new")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    path: object


@dataclasses.dataclass
class Plain:
    path: object

    def get(self):
        return self.path


Pair = collections.namedtuple("Pair", "path count")
SHAPES = [
    lambda path: [1, path],
    lambda path: {path: (path, 2), "other": {path}},
    lambda path: collections.defaultdict(list, a=[path]),
    lambda path: collections.OrderedDict(b=1, a=collections.deque([path], 3)),
    lambda path: {Frozen(path): frozenset([Pair(path, 1)])},
    lambda path: Plain(argparse.Namespace(out=types.SimpleNamespace(to=path))),
]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_path_is_found_in_any_shape(shape, kind, in_place):
    value = shape(kind("/old/a"))
    assert repr(moved := replaced(value, move, in_place=in_place)) == repr(shape(kind("/new/a")))
    assert moved == shape(kind("/new/a"))
    assert in_place or value == shape(kind("/old/a"))
    assert replaced(moved, move) is moved


def test_callables_keep_working():
    assert replaced(Plain("/old").get, move)() == "/new"
    assert replaced(functools.partial(dict, [(1, "/old")], to="/old"), move)() == {1: "/new", "to": "/new"}


def test_a_copy_keeps_its_circles_and_shares_what_has_not_changed():
    parent, weights = Plain("/old"), [1.0]
    parent.children = (Plain(parent), Plain(parent))
    parent.weights = weights
    twin = replaced(parent, move)
    assert (twin.path, parent.path) == ("/new", "/old")
    assert all(child.path is twin for child in twin.children) and twin.weights is weights


def test_what_is_spared_or_belongs_to_the_process_is_left_alone():
    live, logger = ["/old"], logging.getLogger("/old")
    assert replaced([live, logger, "/old"], move, {id(live)}, in_place=True) == [["/old"], logger, "/new"]
    assert logger.name == "/old"
