"""A long `map` goes in chunks, and a function that refers to containers is sent once."""

import collections
import functools
import logging
import operator
import os
import re
import time
from concurrent.futures import CancelledError
from pathlib import Path

import numpy
import pytest

import clusterctl
from clusterctl.executor import large_arguments
from clusterctl.executor.call_files import named_files
from tests.servers import wait_until

COUNT = 6000


def next_task_number(cluster):
    return int(cluster.submit(int).id.split(".")[1].split(":")[0])


@pytest.mark.parametrize(
    "columns",
    [
        [range(COUNT)],
        [[n / 3 for n in range(COUNT)], tuple(map(str, range(COUNT + 5)))],
        [[{"n": n, "tags": [b"a" * (n % 900)]} for n in range(COUNT)]],
    ],
    ids=["range", "atoms", "dicts"],
)
def test_results_are_the_local_ones_from_far_fewer_tasks(cluster, columns):
    def function(*args):
        return args[0] if len(args) == 1 else (args, bytearray(2), "\ud800")

    assert list(cluster.map(function, *columns)) == list(map(function, *columns))
    assert next_task_number(cluster) < COUNT / 2


def test_a_chunksize_is_honoured_for_any_iterable_and_any_pace(cluster):
    def task(n):
        time.sleep(0.06 * (n == 0))
        return clusterctl.context().task.partition("-")[0]

    tasks = list(cluster.map(task, iter(range(10)), chunksize=4))
    assert list(collections.Counter(tasks).values()) == [4, 4, 2]
    assert list(cluster.map(task, [], chunksize=4)) == []


def test_map_returns_before_any_call_has_ended(cluster, gate):
    results = cluster.map(lambda n: gate() or n, range(1000))
    gate.open()
    assert list(results) == list(range(1000))


def test_the_usual_globals_of_a_script_and_a_partial_do_not_keep_a_map_from_chunks(cluster):
    folder, digits, log, weights = Path("data"), re.compile(r"\d"), logging.getLogger("ours"), numpy.arange(COUNT)
    root, half = numpy.sqrt, numpy.float64(0.5)

    def function(n, offset, *, seen=[]):  # noqa: B006
        log.debug("%s", n)
        return len(digits.findall(str(folder / str(n)))) + float(root(weights[n]) * half) + offset + len(seen)

    bound = functools.partial(function, offset=3)
    assert list(cluster.map(bound, range(COUNT))) == list(map(bound, range(COUNT)))
    assert next_task_number(cluster) < COUNT / 2


@pytest.mark.parametrize("size", [3, 50_000])
def test_a_call_sees_arrays_and_keywords_as_of_its_submit_and_changes_only_its_own(cluster, size):
    weights = numpy.zeros(size)

    def bump(other, log, *, more=[]):  # noqa: B006
        weights[size // 2] += 1
        log.append(0)
        more.append(0)
        return weights.sum(), other is weights, len(log), len(more)

    bound, worker, calls = functools.partial(bump, log=[]), cluster.options(on=0), []
    for change in (int, lambda: weights.put(1, 5), lambda: bound.keywords.update(log=[0])):
        change()
        calls += [worker.submit(bound, other) for other in (weights.copy(), weights.copy(), weights)]
    expected = [(total, same, log, 1) for total, log in ((1, 1), (6, 1), (6, 2)) for same in (False, False, True)]
    assert cluster.gather(calls) == expected


def test_a_function_that_refers_to_any_object_is_mapped_in_chunks(cluster):
    table = collections.Counter("ab")
    assert set(cluster.map(lambda n: len(table), range(600))) == {2}
    assert next_task_number(cluster) < 100


def test_the_caller_can_resize_and_replace_the_arrays_that_a_function_has_read(cluster):
    direct, held, odd = numpy.ones(2), {"list": [numpy.ones(2)]}, numpy.ones(1, ">g")

    def total():
        return direct.sum() + held["list"][0].sum() + len(direct) + odd[0], direct is held["list"][0]

    calls = [cluster.submit(total), cluster.submit(total)]
    direct.resize(3)
    calls += [cluster.submit(total), cluster.submit(total)]
    held["list"][0].resize(1)
    calls += [cluster.submit(total), cluster.submit(total)]
    held["list"][0] = direct
    calls += [cluster.submit(total), cluster.submit(total)]
    direct = direct.copy()
    calls += [cluster.submit(total), cluster.submit(total)]
    expected = [(7, False), (8, False), (7, False), (8, True), (8, False)]
    assert cluster.gather(calls[::2]) == cluster.gather(calls[1::2]) == expected


def test_a_global_whose_class_names_no_module_is_pickled_as_any_other(cluster):
    odd = type("Odd", (), {"__module__": None, "n": 3})()
    assert cluster.submit(lambda: odd.n).result() == 3


def test_each_call_has_its_own_arguments_and_result(cluster):
    def push(first, second):
        first.append(0)
        return os.__dict__.setdefault("_kept", []).__iadd__([0]), len(second)

    shared = []
    results = cluster.options(on=0).map(push, [shared] * 600, [shared] * 600)
    shared.append("too late")
    assert [(len(kept), length) for kept, length in results] == [(n + 1, 1) for n in range(600)]
    cluster.options(on=0).submit(lambda: delattr(os, "_kept")).result()


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: (n for n in ()), Exception),
        (lambda: os._exit(3), clusterctl.WorkerLost),
    ],
    ids=["raises", "cannot be pickled", "crashes"],
)
def test_a_fault_is_raised_at_its_own_item_and_the_others_run(lab, tmp_path, fault, raised):
    last = str(tmp_path / "next")
    with clusterctl.connect() as cluster:
        results = cluster.map(lambda n: fault() if n == 700 else open(last, "w").close() if n == 701 else n, range(999))
        assert [next(results) for _ in range(700)] == list(range(700))
        wait_until(lambda: os.path.exists(last))
        with pytest.raises(raised) as caught:
            next(results)
    assert raised is not ZeroDivisionError or "1 / 0" in str(caught.value.__cause__)


def test_calls_that_turn_slow_are_spread_again_and_shutdown_waits_for_them(lab, tmp_path):
    folder = str(tmp_path)

    def meet(n):
        if 300 <= n < 310:
            time.sleep(0.06)
        if n in (310, 311):  # Each waits for the other, so they must run on different workers.
            open(f"{folder}/{n}", "w").close()
            while not os.path.exists(f"{folder}/{621 - n}"):
                time.sleep(0.01)

    with clusterctl.connect() as cluster:
        cluster.map(meet, range(400))
    assert {"310", "311"} <= set(os.listdir(folder))


def test_what_a_chunk_leaves_is_not_started_after_a_cancel(lab, tmp_path):
    folder = str(tmp_path)

    def note(n):
        if n >= 100:
            open(f"{folder}/{n}", "w").close()
            while not os.path.exists(f"{folder}/open"):
                time.sleep(0.01)
            time.sleep(0.06)

    cluster = clusterctl.connect()
    results = cluster.map(note, range(400))
    wait_until((tmp_path / "100").exists)
    cluster.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "open").touch()
    assert [next(results) for _ in range(101)] == [None] * 101
    with pytest.raises(CancelledError):
        next(results)
    assert not (tmp_path / "101").exists()


def test_a_call_sees_containers_as_of_its_submit_and_changes_only_its_own(cluster):
    table, log = {n: n for n in range(20_000)}, [[1]]

    def look(n):
        log[0].append(n)
        return repr(table[0]), next(iter(table)), len(log[0])

    calls, worker = [], cluster.options(on=0)
    for change in [lambda: None, *(lambda new=new: table.update({0: new}) for new in (False, 0.0, -0.0))]:
        change()
        calls += [worker.submit(look, n) for n in range(3)]
    table[0] = table.pop(0)
    log[0].append(1)
    calls += [worker.submit(look, 0)]
    expected = [(text, 0, 2) for text in ("0", "False", "0.0", "-0.0") for _ in range(3)]
    assert cluster.gather(calls) == [*expected, ("-0.0", 1, 3)]
    assert set(cluster.map(look, range(300))) == {("-0.0", 1, 3)}


def test_an_argument_that_the_function_also_refers_to_stays_one_object(cluster):
    rows = [[n] for n in range(300)]

    def is_ours(row):
        return any(row is each for each in rows)

    assert cluster.gather([cluster.submit(is_ours, row) for row in ([0], rows[0], [0])]) == [False, True, False]


def test_a_change_in_the_middle_of_a_shared_array_is_seen(cluster):
    array, calls = numpy.zeros(100_000), []
    for n in range(9):
        array[50_000] = n // 3
        calls.append(cluster.submit(numpy.sum, array))
    assert cluster.gather(calls) == [n // 3 for n in range(9)]


def test_a_call_in_a_chunk_has_the_folder_the_id_and_the_array_that_a_single_one_has(cluster, tmp_path):
    def look(n, elsewhere=str(tmp_path)):
        place = os.getcwd(), clusterctl.context().task
        os.chdir(elsewhere)
        return place if n % 2 else numpy.frombuffer(bytes(8), ">i4")

    results = list(cluster.map(look, range(600)))
    assert {(array.dtype.str, array.flags.writeable) for array in results[::2]} == {(">i4", True)}
    assert [len(set(column)) for column in zip(*results[1::2], strict=True)] == [1, 300]


def test_live_values_do_not_come_to_share_a_functions_container(cluster):
    def reset(state, start=[]):  # noqa: B006
        state["items"] = start

    worker = cluster.options(on=0)
    first, second = (worker.options(resident=True).submit(dict) for _ in range(2))
    cluster.gather([worker.submit(reset, state) for state in (first, second)])
    worker.submit(lambda state: state["items"].append(1), first).result()
    assert second.result() == {"items": []}


def test_a_functions_attributes_are_as_of_each_submit(cluster):
    def count():
        count.n = getattr(count, "n", 0) + 1
        return count.n

    calls = [cluster.options(on=0).submit(count)]
    worker = cluster.options(on=0)
    calls += [worker.submit(count) for _ in range(3)]
    count.n = 10
    assert cluster.gather([*calls, worker.submit(count)]) == [1, 1, 1, 1, 11]


def test_a_file_is_named_by_an_argument_or_by_a_member_of_one(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    named = named_files(["a", ["b", "absent"], {"key": "c"}], str(tmp_path))
    assert list(map(os.path.basename, named)) == ["a", "b", "c"]


def test_an_array_that_changes_while_it_is_compared_is_not_taken_for_the_stored_one_later(cluster, monkeypatch):
    array, digest_of = numpy.zeros(100_000), large_arguments._digest_of

    def with_a_write(content):
        digest = digest_of(content)
        array[1] = len(digests) > 0
        digests.append(digest)
        return digest

    digests = []
    monkeypatch.setattr(large_arguments, "_digest_of", with_a_write)
    calls = [cluster.submit(operator.getitem, array, 1) for _ in range(3)]
    assert cluster.gather(calls) == [0, 0, 1]


def test_a_long_argument_is_stored_once_for_the_calls_that_begin_with_it(cluster):
    rows = list(range(200_000))
    assert cluster.gather([cluster.submit(operator.getitem, rows, n) for n in range(9)]) == list(range(9))
    assert next_task_number(cluster) == 11
    first, second = (cluster.options(pure=True).submit(max, "x", rows, key=str) for _ in range(2))
    assert first is second
