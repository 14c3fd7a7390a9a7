"""One engine's turn at the work, in a process of its own: `python -m benchmarks.workloads ENGINE`.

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


def array_rate(engine):
    """From submitting the call that makes the array until the client has read all of it."""
    submit = engine.submitter(array)

    def work():
        check(engine.result(submit()).sum() == ARRAY_MIB * MIB // 8, "array")

    work()
    return ARRAY_MIB / median_seconds(work, 3)


def measure(kind):
    importlib.import_module(kind.module)
    start = time.perf_counter()
    engine = kind()
    check(engine.result(engine.submitter(same)(1)) == 1, "first result")
    figures = {"start": time.perf_counter() - start}
    engine.gather([engine.submitter(spin)(n) for n in range(50)])
    time.sleep(2)
    us = psutil.Process(os.getpid())
    figures["memory"] = pss_mib([us, *us.children(recursive=True)])
    figures["round trip"] = statistics.median(
        round_trip_ms(engine) for _ in range(1 if kind.module == "distributed" else 3)
    )
    figures["chain"] = chain_ms(engine) if engine.dependencies else None
    figures["efficiency"] = 100 * rate(engine, spin, SPINS) / (1000 * WORKERS)
    figures["calls"] = rate(engine, same, CALLS)
    figures["array"] = array_rate(engine)
    engine.close()
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(ENGINES[sys.argv[1]])))
