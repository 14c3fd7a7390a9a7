"""Small programs that must print the same under ProcessPoolExecutor and ClusterExecutor.

Each defines `main(Pool)`, and is run as a script with `PRELUDE` before it.
"""

import sys

PRELUDE = """\
import abc, contextlib, dataclasses, enum, functools, multiprocessing, os, pickle, random, sys, threading, typing
from concurrent.futures.process import BrokenProcessPool

def once(Pool, function, *args):
    with Pool(1) as pool:
        return pool.submit(function, *args).result()
"""

PROGRAMS = {
    "equal arguments stay apart, and the same one stays one": """
        import numpy as np
        def change(a, b, c, rows, nested):
            a += 1
            rows[0].append(1)
            return float(b.sum()), float(c["a"].sum()), len(nested[0]), nested[1] is rows
        def main(Pool):
            a, rows = np.zeros(100_000), [[n] for n in range(30_000)]
            return once(Pool, change, a, np.zeros(100_000), {"a": a}, rows, (rows[0], rows))
    """,
    "a method and its argument share an object": """
        class Box:
            def __init__(self): self.items = list(range(30_000))
            def holds(self, items): return items is self.items
        def main(Pool):
            box = Box()
            return once(Pool, box.holds, box.items)
    """,
    "random functions imported by name": """
        from random import gauss, random as uniform
        from secrets import choice
        from numpy.random import rand
        def draw(_): return gauss(0, 1), uniform(), rand(), choice(range(1 << 60))
        def main(Pool):
            with Pool(1) as pool: return [len(set(column)) for column in zip(*pool.map(draw, range(20)))]
    """,
    "a script's own generators go on from call to call": """
        import numpy as np
        rng, old = np.random.default_rng(1), random.Random(2)
        def draw(_): return rng.random(), old.random()
        def main(Pool):
            with Pool(1) as pool: return list(pool.map(draw, range(5)))
    """,
    "a generator of a function that is an argument starts from its seed": """
        import operator
        rng = random.Random(4)
        def draw(): return rng.random()
        def main(Pool): return once(Pool, operator.call, draw)
    """,
    "a generator that is an argument is copied": """
        def draw(rng): return rng.random()
        def main(Pool):
            with Pool(1) as pool: return list(pool.map(draw, [random.Random(3)] * 3))
    """,
    "caches and dispatch": """
        @functools.lru_cache(maxsize=None)
        def ways(n): return 1 if n < 2 else ways(n - 1) + ways(n - 2)
        @functools.singledispatch
        def name(x): return "other"
        @name.register
        def _(x: int): return "int"
        class Shape:
            @functools.cached_property
            def area(self): return ways(10)
            @functools.singledispatchmethod
            def take(self, x): return "other"
            @take.register
            def _(self, x: str): return "text"
            @functools.cache
            def side(self): return 3
        def use(shape): return shape.area, name(1), name(""), shape.take(""), shape.side(), shape
        def main(Pool):
            *values, shape = once(Pool, use, Shape())
            return values, vars(shape), once(Pool, ways, 30), once(Pool, name, 1)
    """,
    "a cache lasts from call to call": """
        @functools.cache
        def load(): return os.urandom(8)
        def use(_): return load()
        def main(Pool):
            with Pool(1) as pool: return len(set(pool.map(use, range(4))))
    """,
    "classes with slots": """
        @dataclasses.dataclass(slots=True, frozen=True)
        class Row: n: int
        class Base: __slots__ = ("a", "__hidden")
        class Point(Base):
            __slots__ = "b"
            def __init__(self): self.a, self.b = 1, 2
        def make(row): return Row(row.n + 1), Point(), hasattr(Point(), "__dict__")
        def main(Pool):
            row, point, has_dict = once(Pool, make, Row(1))
            return row, point.a, point.b, has_dict, type(point) is Point
    """,
    "the kinds of class and type that scripts define": """
        Id = typing.NewType("Id", int)
        T, P = typing.TypeVar("T"), typing.ParamSpec("P")
        class Colour(enum.Flag): RED = 1; BLUE = 2
        class Pair(typing.NamedTuple): a: Id; b: Colour = Colour.RED
        class Shape(abc.ABC, typing.Generic[T]):
            @abc.abstractmethod
            def area(self) -> T: ...
        @dataclasses.dataclass
        class Square(Shape[int]):
            sides: list = dataclasses.field(default_factory=list)
            def area(self): return 4
        class Failure(Exception): pass
        def use(pair: Pair, call: typing.Callable[P, T]):
            [field] = dataclasses.fields(Square)
            return Pair(Id(2), pair.b | Colour.BLUE), call().area(), field.default is dataclasses.MISSING, Failure(1)
        def main(Pool): return once(Pool, use, Pair(1), Square)
    """,
    "a module's sentinel and a script's lock": """
        from dataclasses import MISSING
        lock = threading.Lock()
        def use():
            with lock: return MISSING is dataclasses.MISSING
        def main(Pool): return once(Pool, use)
    """,
    "enums with attributes, subclasses and partial methods": """
        class Planet(enum.Enum):
            EARTH = 6, 2
            def __init__(self, mass, radius): self.density = mass / radius
        class Plugin:
            def scale(self, n): return 2 * n
            double = functools.partialmethod(scale, 3)
        class First(Plugin): pass
        def use(): return Planet.EARTH.density, [each().double() for each in Plugin.__subclasses__()]
        def main(Pool): return once(Pool, use)
    """,
    "a generator that each call copies stays the seed that it is": """
        import copy, numpy as np
        settings, seeds = {"random_state": random.Random(0)}, np.random.SeedSequence(5)
        def draw(_):
            threading.Event().wait(0.05)
            return copy.deepcopy(settings)["random_state"].random(), np.random.default_rng(seeds).random()
        def main(Pool):
            with Pool(2) as pool: return set(pool.map(draw, range(8)))
    """,
    "settings of arithmetic and warnings": """
        import decimal, warnings, numpy as np
        decimal.getcontext().prec = 5
        np.seterr(divide="raise")
        warnings.filterwarnings("error", category=UserWarning)
        def third(): return decimal.Decimal(1) / 3
        def main(Pool):
            with Pool(1) as pool:
                calls = pool.submit(np.divide, 1.0, 0.0), pool.submit(warnings.warn, "careful")
                return pool.submit(third).result(), [call.exception() for call in calls]
    """,
    "a partial that a module has too": """
        import string
        string.scorer = scorer = functools.partial(pow, 5)
        def use(): return scorer(2)
        def main(Pool): return once(Pool, use)
    """,
    "pickle inside a call": """
        @dataclasses.dataclass
        class Row: n: int
        def again(row): return pickle.loads(pickle.dumps(row))
        def main(Pool): return once(Pool, again, Row(1))
    """,
    "pools of every kind inside a call": """
        @dataclasses.dataclass
        class Row: n: int
        BASE = None
        def setup(base):
            global BASE
            BASE = base
        def inner(x): return Row(BASE + x)
        def outer(method):
            with multiprocessing.get_context(method).Pool(1, setup, (10,)) as pool:
                return pool.map_async(inner, [1, 2]).get(60)
        def main(Pool):
            with Pool(1) as pool: return list(pool.map(outer, ["fork", "spawn", "forkserver"]))
    """,
    "a manager's proxies": """
        def use(queue, shared, lock):
            with lock: shared["list"].append(2)
            queue.put(1)
        def main(Pool):
            with multiprocessing.Manager() as manager:
                queue, shared = manager.Queue(), manager.dict(list=manager.list())
                once(Pool, use, queue, shared, manager.Lock())
                return queue.get(timeout=60), list(shared["list"])
    """,
    "locks, values, events and queues in initargs": """
        class Row(typing.NamedTuple): n: int
        def setup(*shared):
            global lock, total, event, queue
            lock, total, event, queue = shared
        def add(n):
            for _ in range(50):
                with lock: total.value += 1
            event.set()
            queue.put(Row(n))
        def main(Pool):
            from multiprocessing import Event, Lock, Queue, Value
            shared = [Lock(), Value("i"), Event(), Queue()]
            with Pool(2, initializer=setup, initargs=shared) as pool:
                with shared[0]:
                    calls = pool.map(add, range(6))
                    before = shared[1].value
                list(calls)
                return before, shared[1].value, shared[2].is_set(), sorted(shared[3].get(timeout=60) for _ in range(6))
    """,
    "a pipe, and shared memory by name": """
        from multiprocessing.shared_memory import SharedMemory
        def use(pipe, name):
            memory = SharedMemory(name)
            memory.buf[0] = 7
            pipe.send("written")
        def main(Pool):
            memory, (here, there) = SharedMemory(create=True, size=1), multiprocessing.Pipe()
            once(Pool, use, there, memory.name)
            memory.unlink()
            return here.recv(), memory.buf[0]
    """,
    "what an initializer sets is the worker's own": """
        def setup():
            global count
            count = 0
            os.chdir("..")
        def step(_):
            global count
            count += 1
            return count, os.getcwd(), os.path.basename(sys.argv[0])
        def main(Pool):
            with Pool(1, initializer=setup) as pool: return list(pool.map(step, range(3)))
    """,
    "a worker that dies, and a lock as an argument": """
        def main(Pool):
            try: once(Pool, os._exit, 1)
            except BrokenProcessPool: print("broken")
            try: once(Pool, print, multiprocessing.Lock())
            except RuntimeError: return "refused"
    """,
    "a call's threads finish before shutdown returns": """
        def later():
            threading.Timer(0.3, os.mkdir, ["made"]).start()
        def main(Pool):
            once(Pool, later)
            os.rmdir("made")
            return "made"
    """,
}

if sys.version_info >= (3, 14):
    PROGRAMS["annotations that refer ahead, to themselves, or to nothing"] = """
        type Json = int | list[Json]
        @dataclasses.dataclass
        class Node[T]:
            value: T
            next: Node | None = None
        def make(value: Json, frame: OnlyForTypeCheckers = None) -> Node[int]: return Node(value, Node(2))
        def main(Pool): return once(Pool, make, 1)
    """
