"""Actors and generators live in a worker, and behave as they would here."""

import asyncio
import itertools
import os
import signal
import time

import numpy
import pytest

import clusterctl
from clusterctl.base.processes import Process
from tests.servers import wait_until


def log_class():
    class Log:
        def __init__(self, *lines):
            self.lines = list(lines)

        def add(self, line, name=None):
            self.lines.append(line)
            return len(self.lines)

        async def later(self):
            return self.lines

        def __call__(self, seconds=0):
            time.sleep(seconds)
            return os.environ.get("OMP_NUM_THREADS")

    return Log


def test_an_actor_takes_its_calls_in_order_and_outlives_their_errors(cluster):
    log = cluster.actor(log_class(), "first")
    assert cluster.gather([log.add(n, name="x") for n in range(300)]) == list(range(2, 302))
    assert isinstance(log.missing().exception(), AttributeError)
    assert log.later().result() == cluster.submit(lambda own: own.lines, log).result() == ["first", *range(300)]
    with pytest.raises(ZeroDivisionError):
        cluster.actor(lambda: 1 / 0).add(1).result()


def test_options_apply_to_an_actor_and_to_its_calls(cluster):
    log = cluster.options(on="local2", cpus=2, pure=True).actor(log_class())
    assert [log.add(0).result(), log.add(0).result(), log().result()] == [1, 2, "2"]
    assert cluster.submit(lambda _: clusterctl.context().node, log).result() == "local2"
    with pytest.raises(clusterctl.TaskTimeout):
        log.options(timeout=0.2)(600).result()


def test_a_name_finds_a_value_or_an_actor_until_it_is_removed(lab):
    with clusterctl.connect() as first:
        first.submit(dict, a=0).keep("best")
        first.options(outputs=2).submit(lambda: (0, [1, 2]))[1].keep("best")
        first.actor(log_class(), 0).keep("log").add(1).result()
        with pytest.raises(clusterctl.InvalidRequest, match="another id"):
            first.put(0).keep("7")
    assert (lab("get", "best").stdout, lab("submit", "builtins:sum", "@best").stdout) == ("[1, 2]\n", "3\n")
    with clusterctl.connect() as second:
        assert (second.handle("best").result(), (log := second.handle("log")).add(2).result()) == ([1, 2], 3)
    lab("rm", "log")
    assert "freed" in lab("get", log.id, expect=None).stderr


def test_items_come_as_they_are_yielded_and_as_they_were_then(cluster, gate):
    def rows():
        row = numpy.zeros(1)
        for row[0] in range(1000):
            yield row
        gate()
        yield (1, 2)
        raise KeyError("last")

    items = cluster.iterate(rows)
    assert [row[0] for row in itertools.islice(items, 1000)] == list(range(1000))
    gate.open()
    assert next(items) == (1, 2)
    with pytest.raises(KeyError, match="last"):
        next(items)


def test_a_generator_stays_only_so_far_ahead_and_ends_with_its_loop(cluster, tmp_path):
    note = tmp_path / "note"

    def count():
        try:
            for _ in (numbers := itertools.count()):
                yield os.getpid()
        finally:
            note.write_text(str(next(numbers)))

    def stuck():
        yield os.getpid()
        time.sleep(600)

    for generator in count, stuck:
        for pid in cluster.iterate(generator):
            assert Process.find(pid)
            cluster.submit(time.sleep, 0.2).result()
            break
        wait_until(lambda pid=pid: Process.find(pid) is None)
    assert int(note.read_text()) < 1100


@pytest.mark.parametrize("pure", [False, True])
def test_a_generator_whose_worker_dies_goes_on_only_if_it_is_pure(cluster, pure):
    async def count():
        for n in range(5000):
            yield n, os.getpid()

    seen = []
    with pytest.raises(StopIteration if pure else clusterctl.WorkerLost):
        items = cluster.options(pure=pure).iterate(count)
        while True:
            seen.append(next(items))
            if len(seen) == 10:
                os.kill(seen[0][1], signal.SIGKILL)
    assert [n for n, _ in seen] == list(range(5000 if pure else len(seen)))


def test_connect_takes_an_initializer_and_handles_can_be_awaited(lab):
    async def main():
        async with clusterctl.connect(initializer=os.putenv, initargs=("WORD", "set")) as cluster:
            with pytest.raises(ZeroDivisionError):
                await cluster.submit(divmod, 1, 0)
            return await asyncio.gather(cluster.submit(abs, -1), cluster.submit(lambda: os.popen("echo $WORD").read()))

    assert asyncio.run(main()) == [1, "set\n"]
