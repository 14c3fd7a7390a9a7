"""What people really pass, against the tool that they would otherwise use: `python -m benchmarks.everyday [CASE...]`.

Each turn is a process of its own, in which this module is the script, so its functions and globals travel by value.
"""

import contextlib
import functools
import importlib.util
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy

from benchmarks.engines import RECORDED, WORKERS, Dask
from benchmarks.tools import MIB, check, cluster, in_isolation, scratch, seconds, table

TABLE = {f"key{n}": n for n in range(20_000)}
WORDS = list(TABLE)
WEIGHTS = numpy.arange(MIB // 8)
# Each has its bytes and its number of calls.
ARRAYS = [(100, 2000), (4096, 2000), (50 << 10, 2000), (200 << 10, 500), (MIB, 200), (4 * MIB, 50), (16 * MIB, 12)]


def square(n):
    return n * n


def same(value):
    return value


def in_dict(n):
    return TABLE[f"key{n}"]


def in_list(n):
    return int(WORDS[n][3:])


def in_array(n):
    return WEIGHTS[n]


def field(row):
    return row["n"]


def item(array, n):
    return array[n]


def calls(executor, function, arguments):
    return [future.result() for future in [executor.submit(function, each) for each in arguments]]


# Each case is a generator, which prepares a round of work and yields it.


def integers(executor):
    expected = [n * n for n in range(100_000)]
    while True:
        yield lambda: check(list(executor.map(square, range(100_000))) == expected, "map")


def dicts(executor):
    rows = [{"n": n, "name": f"row {n}", "score": n / 7} for n in range(20_000)]
    while True:
        yield lambda: check(list(executor.map(field, rows)) == list(range(20_000)), "dicts")


def lookups(function):
    def case(executor):
        while True:
            yield lambda: check(calls(executor, function, range(500)) == list(range(500)), "lookups")

    return case


def closure(executor):
    table = dict(TABLE)
    return lookups(lambda n: table[f"key{n}"])(executor)


def round_trips(make, count):
    def case(executor):
        for start in range(0, 1 << 30, count):  # No round can use what an earlier one has sent.
            sent = [make(n) for n in range(start, start + count)]

            def work(sent=sent):
                back = calls(executor, same, sent)
                check([numpy.asarray(each).flat[-1] for each in back] == list(range(start, start + count)), "values")  # noqa: B023

            yield work

    return case


def arrays(size, count):
    return round_trips(lambda n: numpy.full(size // 8, n), count)


def frame(n):
    import pandas

    return pandas.DataFrame(numpy.full((1000, 4), n), columns=list("abcd"))


def shared_array(executor, put=False):
    import joblib

    import clusterctl.joblib  # noqa: F401

    array, backend = numpy.arange(4_000_000), {"backend": "clusterctl", "cluster": executor} if executor else {}
    array = executor.put(array) if put and executor else array
    with joblib.parallel_config(**backend), joblib.Parallel(WORKERS) as parallel:
        while True:
            yield lambda: check(parallel(joblib.delayed(item)(array, n) for n in range(100)) == [*range(100)], "joblib")


def transposed(executor):
    import dask.array

    for seed in range(1 << 30):
        x = dask.array.random.default_rng(seed).random((6000, 6000), chunks=1000)
        yield lambda x=x: check(abs((x + x.T).mean().compute(scheduler=executor.get) - 1) < 0.01, "dask")


def ours():
    import clusterctl

    return clusterctl.local(WORKERS)


@contextlib.contextmanager
def recorded():
    import clusterctl

    with cluster("-n", WORKERS), clusterctl.connect() as connected:
        yield connected


def size_text(size):
    return f"{size // MIB} MiB" if size >= MIB else f"{size >> 10} KiB" if size >= 1024 else f"{size} bytes"


POOL, EXECUTOR = "`Pool.map`", "ProcessPoolExecutor"
# Each has the module that it needs.
ENGINES = {
    "clusterctl": (ours, "clusterctl"),
    RECORDED: (recorded, "clusterctl"),
    POOL: (lambda: multiprocessing.Pool(WORKERS), "multiprocessing"),
    EXECUTOR: (lambda: ProcessPoolExecutor(WORKERS), "concurrent"),
    "loky": (contextlib.nullcontext, "joblib"),
    "Dask distributed": (lambda: Dask().executor, "distributed"),
}
CASES = {
    "`map` over 100,000 integers": (integers, POOL),
    "`map` over 20,000 small dicts": (dicts, POOL),
    "500 calls that read a global dict of 20,000 entries": (lookups(in_dict), EXECUTOR),
    "The same with a global list": (lookups(in_list), EXECUTOR),
    "The same with a global array of 1 MiB": (lookups(in_array), EXECUTOR),
    "The same with that dict in a closure": (closure, None),
    **{f"{n:,} arrays of {size_text(size)}, in and out": (arrays(size, n), EXECUTOR) for size, n in ARRAYS},
    "500 DataFrames of 32 KiB, in and out": (round_trips(frame, 500), EXECUTOR),
    "joblib: 100 calls that share a 32 MB array": (shared_array, "loky"),
    "The same with the array given to `put` first": (functools.partial(shared_array, put=True), "loky"),
    "Dask: `(x + x.T).mean()`, 6,000 square in chunks of 1,000": (transposed, "Dask distributed"),
}


def turn(title, engine):
    """The best of three rounds, after one to warm up."""
    with ENGINES[engine][0]() as executor, contextlib.closing(CASES[title][0](executor)) as rounds:
        return min([seconds(next(rounds)) for _ in range(4)][1:])


def main(words=()):
    rows = []
    for title, (_, peer) in CASES.items():
        if all(word in title for word in words) and (not peer or importlib.util.find_spec(ENGINES[peer][1])):
            with scratch():
                mine, after_up, theirs = (
                    name and in_isolation("everyday", "--turn", title, name) for name in ("clusterctl", RECORDED, peer)
                )
            rows.append([title, mine, after_up, peer, theirs, theirs and mine / theirs])
    table([["Work", "Seconds", "After `up`", "Peer", "Its seconds", "Times its time"], *rows])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--turn"]:
        print(json.dumps(turn(*sys.argv[2:])))
    else:
        main(sys.argv[1:])
