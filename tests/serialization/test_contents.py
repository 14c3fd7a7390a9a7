"""Every change to what a function refers to is seen, however little of it is looked at."""

import numpy
import pytest

from clusterctl.serialization.contents import Contents

CHANGES = {
    dict: [
        "x[1] = True",
        "x[0] = -0.0",
        "x[0] = x.pop(0)",
        "x.setdefault('new', 1)",
        "del x[2]",
        "x.popitem()",
        "x.update({2: 2.0})",
        "x |= {2: 2.0}",
        "x.clear()",
        "holder.__dict__ = x; holder.name = 'other'",
    ],
    list: ["x[1] = True", "x.append(0)", "x.pop()", "x.reverse()", "x[:2] = 1, 0", "x *= 2"],
    set: ["x.add(-1)", "x.remove(1); x.add(True)", "x.clear()"],
    numpy.array: [
        "x[len(x) // 2] += 1",
        "x[0] = -0.0",
        "x.resize((2, len(x) // 2), refcheck=False)",
        "x.dtype = 'u8'; x.dtype = '>i8'",
        "x.flags.writeable = False",
        "memoryview(x).cast('B')[-1] = 1",
    ],
}
MAKERS = {
    dict: lambda size: {n: n for n in range(size)} | {"name": "first"},
    list: lambda size: list(range(size)),
    set: lambda size: set(range(size)),
    numpy.array: lambda size: numpy.arange(float(size)),
}


@pytest.mark.parametrize("size", [4, 1000])
@pytest.mark.parametrize("kind", CHANGES, ids=lambda kind: kind.__name__)
def test_a_change_is_seen_and_a_look_is_none(kind, size):
    for change in CHANGES[kind]:
        code = compile(change, "change", "exec")
        for _ in range(20):  # Python runs code that has run often in another way.
            contents = Contents([[], x := MAKERS[kind](size), {}])
            assert len(list(x)) >= size
            assert contents.is_unchanged()
            exec(code, {"x": x, "holder": type("Holder", (), {})()})
            assert not contents.is_unchanged(), change


def test_an_item_that_moves_between_small_lists_is_seen():
    contents = Contents(lists := [[1, 2], [3]])
    lists[1].insert(0, lists[0].pop())
    assert not contents.is_unchanged()


@pytest.mark.parametrize("view", ["x.T", "x[::-2, 1:]", "x[1, 1, ...]"])
def test_a_change_is_seen_through_any_view_of_an_array(view):
    contents = Contents([eval(view, {"x": (x := numpy.full((4, 4), numpy.nan))})])
    assert contents.is_unchanged()
    x[1, 1] = 0
    assert not contents.is_unchanged()
