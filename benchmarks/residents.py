"""An actor's calls and a generator's items, beside Ray's: `python -m benchmarks.residents`."""

import json
import sys

from benchmarks.engines import WORKERS, Ray
from benchmarks.tools import check, in_isolation, median_seconds, scratch, table

CALLS, ITEMS = 1000, 20_000


class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def numbers():
    yield from (n for n in range(ITEMS))  # Ray needs a `send`, which a range's iterator lacks.


def ours():
    import clusterctl

    cluster = clusterctl.local(WORKERS)
    counter = cluster.actor(Counter)
    return lambda: counter.add().result(), lambda: cluster.iterate(numbers)


def rays():
    import ray

    Ray()
    counter, remote_numbers = ray.remote(Counter).remote(), ray.remote(numbers)
    return lambda: ray.get(counter.add.remote()), lambda: map(ray.get, remote_numbers.remote())


def turn(engine):
    call, iterate = {"ours": ours, "Ray": rays}[engine]()
    first = call()
    calls = median_seconds(lambda: [call() for _ in range(CALLS)], 3)
    check(call() > first + 3 * CALLS, "the count")
    return 1000 * calls / CALLS, ITEMS / median_seconds(lambda: check(list(iterate()) == [*range(ITEMS)], "items"), 3)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(turn(sys.argv[1])))
    else:
        with scratch():
            mine, theirs = (in_isolation("residents", engine) for engine in ("ours", "Ray"))
        titles = "An actor's call there and back, ms", "A generator's small items, a second"
        table(
            [
                ["Work", "Ours", "Ray", "Ratio"],
                *([t, a, b, a / b] for t, a, b in zip(titles, mine, theirs, strict=True)),
            ]
        )
