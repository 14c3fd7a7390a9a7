"""One engine's turn at the work, in a process of its own: `python -m benchmarks.workloads ENGINE [start]`.

Every engine is warmed alike, and every result is checked.
"""

import importlib
import json
import os
import statistics
import sys
import time

import psutil

from benchmarks.engines import ENGINES, WORKERS
from benchmarks.tools import MIB, check, median_seconds, pss_mib, seconds

CALLS, ROUND_TRIPS, CHAIN, SPINS, ARRAY_MIB = 20_000, 300, 500, 3000, 256
SAMPLING_SECONDS = 4


def same(x):
    return x


def following(x):
    return x + 1


def spin(x):
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass
    return x


def array():
    import numpy

    return numpy.ones(ARRAY_MIB * MIB // 8)


def rate(engine, function, calls):
    submit = engine.submitter(function)

    def work(count):
        check(engine.gather([submit(n) for n in range(count)]) == list(range(count)), function.__name__)

    work(calls // 10)
    return calls / seconds(lambda: work(calls))


def round_trip_ms(engine):
    submit = engine.submitter(same)
    return 1000 * median_seconds(lambda: check(engine.result(submit(7)) == 7, "round trip"), ROUND_TRIPS)


def chain_ms(engine):
    submit = engine.submitter(following)

    def work():
        link = 0
        for _ in range(CHAIN):
            link = submit(link)
        check(engine.result(link) == CHAIN, "chain")

    return 1000 * median_seconds(work, 1) / CHAIN


def array_rates(engine):
    """Until the client has read all of it: from when it is computed, and from when the call is submitted."""
    submit, making, fetching = engine.submitter(array), [], []
    for _ in range(7):
        start = time.perf_counter()
        engine.wait(future := submit())
        ready = time.perf_counter()
        check(engine.result(future).sum() == ARRAY_MIB * MIB // 8, "array")
        fetching.append(time.perf_counter() - ready)
        making.append(time.perf_counter() - start)
        del future
    return [ARRAY_MIB / statistics.median(times[2:]) for times in (fetching, making)]


def typical(sample):
    """The median of as many samples as fit in a few seconds, and at least one."""
    deadline, samples = time.perf_counter() + SAMPLING_SECONDS, []
    while time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)


def measure(kind, only_start):
    importlib.import_module(kind.module)
    start = time.perf_counter()
    engine = kind()
    check(engine.result(engine.submitter(same)(1)) == 1, "first result")
    figures = {"start": time.perf_counter() - start}
    figures |= {} if only_start else at_work(engine)
    engine.close()
    return figures


def at_work(engine):
    engine.gather([engine.submitter(spin)(n) for n in range(50)])
    time.sleep(2)
    us = psutil.Process(os.getpid())
    figures = {"memory": pss_mib([us, *us.children(recursive=True)])}
    figures["round trip"] = typical(lambda: round_trip_ms(engine))
    figures["chain"] = typical(lambda: chain_ms(engine)) if engine.handles else None
    figures["efficiency"] = 100 * typical(lambda: rate(engine, spin, SPINS)) / (1000 * WORKERS)
    figures["calls"] = typical(lambda: rate(engine, same, CALLS))
    fetched, figures["array made"] = array_rates(engine)
    figures["array"] = fetched if engine.handles else None
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(ENGINES[sys.argv[1]], sys.argv[2:] == ["start"])))
