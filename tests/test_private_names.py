"""clusterctl relies on these private names of other packages. Each heading names the modules to mend on a failure."""

import _thread
import abc
import concurrent.futures
import ctypes
import io
import multiprocessing
import os
import pickle
import pickletools
import random
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType

import cloudpickle
import numpy
import psutil
import pytest

from clusterctl.base import system

MARK = "a global"


def local_class():
    class Local:
        attribute = 1

    return Local


def reduction_of(definition):
    return cloudpickle.Pickler(io.BytesIO()).reducer_override(definition)


# serialization/unpickling.py


def test_cloudpickle_tracks_the_classes_that_it_has_sent_by_value():
    sent = local_class()
    cloudpickle.dumps(sent)
    with cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_LOCK:
        assert sent in list(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)


def test_cloudpickle_fills_a_class_with_a_function_named_class_setstate():
    kind = local_class()
    assert "_class_setstate" in [argument for _, argument, _ in pickletools.genops(cloudpickle.dumps(kind))]
    *_, state, _, _, fill = reduction_of(kind)
    assert (fill.__name__, fill.__module__.partition(".")[0]) == ("_class_setstate", "cloudpickle")
    kind.attribute = 2
    fill(kind, state)
    assert kind.attribute == 1


# serialization/pickler.py and serialization/script.py


def test_cloudpickle_makes_a_function_from_code_and_globals_and_then_fills_it_with_function_setstate():
    make, (code, names, *rest), state, _, _, fill = reduction_of(lambda: MARK)
    assert (type(code), names["__name__"], fill.__name__) == (CodeType, __name__, "_function_setstate")
    function = make(code, own := dict(names), *rest)
    fill(function, state)
    assert type(function) is FunctionType
    assert function.__globals__ is own
    assert function() == own["MARK"] == MARK


def test_cloudpickle_makes_a_class_from_the_namespace_that_is_its_fourth_argument():
    make, arguments, *_ = reduction_of(local_class())
    arguments[3]["__slots__"] = ("only",)
    made = make(*arguments[:4], None, *arguments[5:])  # Without its tracking id, a new class is made.
    assert made.__slots__ == ("only",)


@pytest.mark.parametrize(
    "name", ["_builtin_type", "_class_setstate", "_function_setstate", "_make_function", "_make_skeleton_class"]
)
def test_cloudpickle_has_the_functions_that_stored_pickles_name(name):
    assert callable(getattr(cloudpickle.cloudpickle, name))


def test_the_kinds_of_lock_are_those_of_the_thread_module():
    assert (type(threading.Lock()), type(threading.RLock())) == (_thread.LockType, _thread.RLock)


# serialization/generators.py


def test_the_generators_behind_the_module_level_functions_are_where_we_look():
    assert random.gauss.__self__ is random._inst
    assert numpy.random.rand.__self__ is numpy.random.mtrand._rand


# serialization/children.py


def test_a_spawned_child_is_given_what_get_preparation_data_returns(monkeypatch):
    from multiprocessing import popen_spawn_posix, spawn

    assert "get_preparation_data" in popen_spawn_posix.Popen._launch.__code__.co_names
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    main.__file__ = "/script.py"
    monkeypatch.setattr(spawn, "get_start_method", lambda: "spawn")
    assert spawn.get_preparation_data("child")["init_main_from_path"] == "/script.py"


# serialization/sharing.py


def test_a_multiprocessing_lock_works_through_its_semlock():
    lock = multiprocessing.Lock()
    semaphore = lock._semlock
    assert (semaphore.kind, semaphore.maxvalue) == (multiprocessing.synchronize.SEMAPHORE, 1)
    twin = type(lock).__new__(type(lock))
    twin._semlock = semaphore
    twin._make_methods()
    assert twin.acquire()
    assert (semaphore._count(), semaphore._is_mine(), semaphore._is_zero()) == (1, True, True)
    twin.release()
    assert callable(semaphore._get_value)


def test_a_shared_value_has_a_reducer_of_its_own_and_lives_in_an_arena():
    from multiprocessing import heap, reduction

    value = multiprocessing.RawValue(ctypes.c_int, 7)
    assert reduction.ForkingPickler._extra_reducers[type(value)].__module__ == "multiprocessing.sharedctypes"
    arena = heap.Arena(4096)
    arena.buffer[0] = 7
    assert heap.Arena(arena.size, arena.fd).buffer[0] == 7


def test_shared_objects_can_be_pickled_while_a_spawning_popen_is_set():
    from multiprocessing import context

    authkey = multiprocessing.current_process().authkey
    assert (type(authkey).__module__, type(authkey).__name__) == ("multiprocessing.process", "AuthenticationString")
    context.set_spawning_popen(object())
    try:
        assert pickle.loads(pickle.dumps(authkey)) == authkey
    finally:
        context.set_spawning_popen(None)


def test_the_resource_tracker_keeps_its_pipe_in_fd():
    from multiprocessing import resource_tracker

    assert resource_tracker.getfd.__self__ is resource_tracker._resource_tracker
    assert "_fd" in vars(resource_tracker._resource_tracker)
    assert "_fd" in resource_tracker.getfd.__code__.co_names


# runner/


def test_a_frame_can_be_had_from_sys_and_the_importers_frames_are_frozen():
    assert sys._getframe(0).f_globals is globals()
    with pytest.raises(SyntaxError) as caught:
        SourceFileLoader("m", "m").source_to_code("(", "m")
    assert caught.tb.tb_next.tb_frame.f_code.co_filename.startswith("<frozen importlib")


def test_plain_files_are_of_classes_in_the_io_module():
    with open(os.devnull, "w") as file:
        assert {type(each).__module__ for each in (file, file.buffer, file.buffer.raw)} == {"_io"}


def test_an_abstract_class_keeps_its_caches_under_names_that_start_with_abc():
    class Abstract(abc.ABC):  # noqa: B024
        pass

    assert [name for name in vars(Abstract) if not name.startswith(("__", "_abc_"))] == []


# executor/handles.py and executor/cluster.py


class BareFuture(concurrent.futures.Future):
    """Like a handle, this skips `Future.__init__`, and has only the fields that waiting needs."""

    def __init__(self, state):
        self._condition, self._state, self._waiters = threading.Condition(), state, []

    def exception(self, timeout=None):
        return None


def test_the_state_of_a_future_is_one_of_the_constants_in_base():
    from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING

    futures = pending, finished, cancelled = [BareFuture(each) for each in (PENDING, FINISHED, CANCELLED_AND_NOTIFIED)]
    assert [(each.done(), each.cancelled()) for each in futures] == [(False, False), (True, False), (True, True)]
    assert concurrent.futures.wait(futures, timeout=0) == ({finished, cancelled}, {pending})


@pytest.mark.parametrize("method", ["add_result", "add_exception", "add_cancelled"])
def test_whoever_waits_for_a_future_is_told_through_its_waiters(method):
    from concurrent.futures._base import FINISHED, PENDING

    finished, pending = BareFuture(FINISHED), BareFuture(PENDING)
    completions = concurrent.futures.as_completed([finished, pending], timeout=30)
    assert next(completions) is finished
    [waiter] = pending._waiters
    getattr(waiter, method)(pending)
    assert next(completions) is pending


def test_dask_keeps_as_many_tasks_submitted_as_an_executor_has_max_workers():
    dask = pytest.importorskip("dask")
    asked = []

    class Executor(concurrent.futures.Executor):
        @property
        def _max_workers(self):
            asked.append(True)
            return 1

        def submit(self, function, /, *arguments):
            future = concurrent.futures.Future()
            future.set_result(function(*arguments))
            return future

    assert dask.delayed(abs)(-1).compute(scheduler=Executor()) == 1
    assert asked


# environments/probe.py


def test_a_virtual_environment_knows_the_python_that_it_was_made_from():
    assert Path(sys._base_executable).resolve().is_relative_to(Path(sys.base_prefix).resolve())


# base/system.py


def test_psutil_knows_a_process_by_a_start_time_that_the_clock_does_not_move(monkeypatch):
    before = psutil.Process()._ident
    monkeypatch.setattr(psutil._psplatform, "boot_time", lambda: 0.0)
    monkeypatch.setattr(system, "LINUX", False)
    assert before == (os.getpid(), system.start_time(os.getpid()))


# shipping/tracker.py


def test_the_variables_of_this_process_are_in_one_plain_dict(monkeypatch):
    before = dict(data := os.environ._data)
    monkeypatch.setenv("A_NEW_NAME", "1")
    assert type(data) is dict and data is os.environ._data and data != before
