"""A call means what it means in plain Python."""

import dataclasses
import pickle
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import clusterctl
from clusterctl.base.limits import INLINE_BYTES
from tests.cli.making import REPEATABLE
from tests.executor.programs import PRELUDE, PROGRAMS

ENDING = """
if __name__ == "__main__":
    import concurrent.futures, clusterctl
    print(main(clusterctl.ClusterExecutor if sys.argv[1] == "ours" else concurrent.futures.ProcessPoolExecutor))
"""


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_prints_the_same_as_under_the_standard_pool(shell, name):
    script = shell.write("main.py", PRELUDE + textwrap.dedent(PROGRAMS[name]) + ENDING)
    standard, ours = (
        subprocess.run([sys.executable, script, pool], capture_output=True, text=True) for pool in ("standard", "ours")
    )
    assert standard.returncode == 0, standard.stderr
    assert (ours.stdout, ours.returncode) == (standard.stdout, 0), ours.stderr


@dataclasses.dataclass
class Holder:
    items: list


# Each gives a new object, equal to the last that it gave for that size.
LEAVES = [lambda n: np.zeros(n, "u1"), bytearray, lambda n: [None] * n, lambda n: {"array": np.ones(n, "u1")}]
SIZES = [3, INLINE_BYTES // 2, INLINE_BYTES - 200, INLINE_BYTES, INLINE_BYTES + 1, 3 * INLINE_BYTES]
CONTAINERS = [list, tuple, lambda items: dict(enumerate(items)), Holder]


@st.composite
def arguments(draw):
    """Objects that may be equal, and containers that hold any of the objects before them, any number of times."""
    leaves = draw(st.lists(st.tuples(st.sampled_from(LEAVES), st.sampled_from(SIZES)), min_size=1, max_size=3))
    objects = [make(size) for make, size in leaves for _ in range(2)]

    def some():
        return [objects[n] for n in draw(st.lists(st.integers(0, len(objects) - 1), min_size=1, max_size=4))]

    for container in draw(st.lists(st.sampled_from(CONTAINERS), max_size=4)):
        objects.append(container(some()))
    return some(), {f"name{n}": each for n, each in enumerate(some())}


@settings(REPEATABLE, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(arguments())
def test_arguments_share_exactly_the_objects_that_the_callers_did(cluster, call):
    def shape(*args, **kwargs):
        """Number the objects as they are met, and change each leaf, which shows in any that shares its memory."""
        numbers, seen = {}, []

        def walk(item):
            new = id(item) not in numbers
            seen.append(numbers.setdefault(id(item), len(numbers)))
            if new and isinstance(item, np.ndarray | bytearray):
                item[0] += 1
                seen.append((len(item), int(item[0])))
            elif new and not (isinstance(item, list) and item[0] is None):
                parts = item.values() if isinstance(item, dict) else getattr(item, "items", item)
                for part in parts:
                    walk(part)

        for each in (*args, *kwargs.values()):
            walk(each)
        return seen

    args, kwargs = call
    remote = cluster.submit(shape, *args, **kwargs)
    args, kwargs = pickle.loads(pickle.dumps(call))
    assert remote.result() == shape(*args, **kwargs)


def test_no_two_calls_draw_the_same_numbers_from_a_closures_generator(cluster):
    rng = np.random.default_rng(0)
    draws = cluster.gather([cluster.options(on=n % 4).submit(lambda: rng.random()) for n in range(12)])
    assert (len(set(draws)), draws[0]) == (12, rng.random())


def test_map_keeps_its_timeout_with_several_outputs(cluster):
    with pytest.raises(TimeoutError):
        next(cluster.options(outputs=2).map(time.sleep, [600], timeout=0.1))


def test_a_job_of_many_tasks_is_not_one_handle(cluster):
    handles = [cluster.submit(abs, -1)]
    job = handles[0].id.partition(".")[0]
    assert cluster.handle(job).result() == 1
    handles.append(cluster.submit(abs, -2))
    with pytest.raises(clusterctl.InvalidRequest, match="has 2 tasks"):
        cluster.handle(job)


@pytest.mark.parametrize(
    ("function", "value", "cotangent"),
    [
        (lambda x, y: (x * y, x / y), (6, 1.5), (1, 1)),
        (lambda x, y: {"a": [x * y], "b": x / y, "c": 7}, {"a": [6], "b": 1.5, "c": 7}, {"c": 1, "b": 1, "a": [1]}),
        (lambda x, y: Holder([x * y, x / y]), Holder([6, 1.5]), Holder([1, 1])),
    ],
)
def test_gradients_flow_back_from_every_result(cluster, function, value, cotangent):
    handle, pullback = cluster.vjp(function, 3.0, 2.0)
    assert (handle.result(), pullback(cotangent).result()) == (value, (2.5, 2.25))
    with pytest.raises(ValueError, match="cotangent"):
        pullback().result()


def test_a_result_that_hides_its_gradients_is_refused(cluster):
    with pytest.raises(TypeError, match="cannot see into"):
        cluster.vjp(lambda x: iter([x * x]), 3.0)[0].result()
