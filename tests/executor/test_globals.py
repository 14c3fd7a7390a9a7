"""A script's globals last in a runner, and what the script sets there or in its modules reaches its calls."""

import subprocess
import sys
import textwrap

import pytest

START = (
    "import clusterctl\ncluster = clusterctl.connect().options(on=0)\ncall = lambda *a: cluster.submit(*a).result()\n"
)


def run(lab, program, start=START):
    script = lab.write("main.py", start + textwrap.dedent(program))
    return subprocess.check_output([sys.executable, "-B", script], text=True, timeout=60).split()


def test_what_calls_do_to_globals_lasts_until_the_script_changes_that_very_one(lab):
    program = """
        import functools
        loads, model, scale = [], None, 1

        class Counter:
            count = 0

        @functools.cache
        def table():
            loads.append("table")

        def predict(x, seen=[]):
            global model
            if model is None:
                loads.append("model")
                model = 10
            table(), seen.append(x)
            Counter.count += 1
            return f"{x * model * scale},{len(loads)},{len(seen)},{Counter.count}"

        print(call(predict, 1), call(predict, 2))
        scale = 2
        print(call(predict, 3), call(lambda: model))
        model = 7
        print(call(predict, 1))
    """
    assert run(lab, program) == ["10,2,1,1", "20,2,2,2", "60,2,3,3", "10", "14,2,4,4"]


def test_a_call_that_waits_sees_the_globals_and_settings_of_its_own_submit(lab):
    lab.write("config.py", "RATE = 1\nNAMES = []")
    program = """
        import os, time, config
        scale = 1
        def look(_): return f"{scale},{config.RATE},{len(config.NAMES)},{hasattr(config, 'NEW')}"
        def wait():
            while not os.path.exists("go"): time.sleep(0.01)
        early = cluster.submit(look, cluster.options(on=2).submit(wait))
        scale = config.RATE = config.NEW = 2
        config.NAMES.append("a")
        print(call(look, 0))
        open("go", "w").close()
        print(early.result(), call(look, 0))
    """
    assert run(lab, program) == ["2,2,1,True", "1,1,0,False", "2,2,1,True"]


def test_globals_that_share_an_object_still_do_whichever_came_first(lab):
    program = """
        MISSING, weights = object(), [1]
        optimiser, steps = {"weights": weights}, {}
        def first(x=MISSING): return x is MISSING and len(weights)
        def second(x=MISSING): return x is MISSING and optimiser["weights"] is weights
        def step(): return len(steps)
        steps["step"] = step
        print(call(first), call(second), call(first), call(lambda: len(steps)))
        steps["other"] = None
        print(call(lambda: len(steps)))
    """
    assert run(lab, program) == ["1", "True", "1", "1", "2"]


def test_an_old_value_does_not_bring_back_the_globals_that_it_was_made_with(lab):
    program = """
        scale = 1
        class Model:
            def predict(self): return scale
        old = cluster.put(Model())
        scale = 2
        print(call(lambda model: (model.predict(), scale) == (2, 2), old), call(lambda: scale))
    """
    assert run(lab, program) == ["True", "2"]


MODEL = """
    import dataclasses, os, threading
    {}
    @dataclasses.dataclass
    class Config:
        rate: int = 1
        depth = 1
    CONFIG, TABLE, SEED, PID, connection = Config(), {{"nested": [1]}}, 1, os.getpid(), None
    def configure(rate):
        global connection
        CONFIG.rate, connection = rate, (each for each in ())
    def look(config=CONFIG):
        return f"{{config.rate}},{{Config.depth}},{{TABLE['nested'][0]}},{{SEED}},{{connection}}"
    def has_own_pid(): return PID == os.getpid()
"""
CHANGE = """
    model.configure(5); model.Config.depth = model.TABLE["nested"][0] = model.SEED = 2
"""


@pytest.mark.parametrize(
    ("imports", "in_model"),
    [("import clusterctl, model", ""), ("import model, clusterctl", ""), ("import model", "import clusterctl")],
)
def test_what_the_script_sets_in_a_module_travels_and_what_the_import_works_out_does_not(lab, imports, in_model):
    lab.write("model.py", MODEL.format(in_model))
    start = f"{imports}\n{CHANGE.strip()}\n{START}"
    program = "print(call(model.look), call(model.has_own_pid)); model.configure(6); print(call(model.look))"
    assert run(lab, program, start) == ["5,2,2,2,None", "True", "6,2,2,2,None"]


def test_settings_travel_that_were_made_before_clusterctl_or_another_module_was_imported(lab):
    lab.write("model.py", MODEL.format(""))
    lab.write("derived.py", "import model\nDOUBLE = 2 * model.SEED")
    program = """
        model.SEED = 4
        import derived
        print(call(model.look), call(lambda: __import__("derived").DOUBLE))
    """
    start = f"import model\n{CHANGE.strip()}\nimport clusterctl, empty\nempty.X = 1\n{START}"
    lab.write("empty.py", "")
    assert run(lab, program, start) == ["5,2,2,4,None", "8"]


def test_a_calls_own_calls_have_its_settings(lab):
    lab.write("config.py", "RATE = 1")
    program = """
        import config
        config.RATE = 2
        def rate(): return config.RATE
        print(call(lambda: clusterctl.connect().submit(rate).result()))
    """
    assert run(lab, program) == ["2"]


def test_after_a_reload_a_call_that_takes_a_resident_value_runs_the_new_code(lab):
    lab.write("util.py", "def score(): return 1")
    program = """
        import importlib, pathlib, util
        state = cluster.options(resident=True).submit(list)
        note = lambda state: state.append(util.score()) or sum(state)
        print(call(note, state))
        pathlib.Path("util.py").write_text("def score(): return 1000")
        importlib.reload(util)
        print(call(note, state))
    """
    assert run(lab, program) == ["1", "1001"]
