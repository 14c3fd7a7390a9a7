"""Orders of events that real processes seldom produce, with a stand-in for the pool and its runners."""

from unittest.mock import Mock

from clusterctl.node.slot import Services, Slot
from clusterctl.node.staging import LocalAttempt, Staging
from clusterctl.node.workspaces import HOME
from clusterctl.protocol.model import CALL, Error, Spec
from clusterctl.protocol.node import Abort, Assign, Attempt, Done, Peer
from clusterctl.protocol.runner import Collect, Spent
from clusterctl.transport.coroutines import Coroutines, until

ERROR = Error("unavailable", "ClusterUnavailable", "as scripted")


def attempt(number):
    run = Attempt(number, number, 1, b"")
    return LocalAttempt(run, Assign(0, 1, [run]), Spec(1, CALL, "f"), HOME)


def make_worker(logistics):
    def acquire(worker, character, *_):
        blank = {"ending": False, "verdict": None, "preface": [], "specs": set(), "keys": set()}
        return Mock(character=character, job=0, revoke=lambda *_: set(), **blank)

    def end(runner):
        runner.ending = True

    chores, pool = Coroutines(), Mock(acquire=acquire, end=end, retire=end)
    return Slot(0, Services(pool, logistics, Mock(), chores)), chores


def test_inputs_that_cannot_be_stored_fail_their_own_task():
    first, second, failed = attempt(1), attempt(2), []

    def supply(_):
        yield from until(lambda: failed)
        return ERROR

    logistics = Mock(needs_supplies=lambda each: each is second, supply=supply)
    worker, chores = make_worker(logistics)
    worker.add([first])
    worker.add([second])
    first.supplying = True  # Which keeps it in the queue once its runner has turned it down.
    worker.on_reports([Spent()])
    failed.append(True)
    chores.step()
    logistics.report.assert_called_once_with(second, Done(2, 2, 0.0, error=ERROR))
    assert list(worker.waiting) == [first]


def test_the_verdict_on_one_runner_does_not_silence_the_next():
    logistics, first, second = Mock(needs_supplies=lambda _: False), attempt(1), attempt(2)
    worker, _ = make_worker(logistics)
    worker.add([first])
    worker.kill(first, ERROR)
    worker.runner.revoke = lambda *_: {1}  # It had not started after all.
    worker.abort(first, Abort(1, ERROR))
    worker.add([second])
    worker.on_reports([Done(2, 2, 0.0)])
    logistics.report.assert_called_once_with(second, Done(2, 2, 0.0))


def test_a_greeting_lists_a_run_from_the_moment_that_its_outputs_await_delivery():
    logistics, first = Staging(Peer("n"), Mock(kept=list), Mock(), Mock(), Mock()), attempt(1)
    worker, _ = make_worker(logistics)
    worker.add([first])
    worker.on_reports([Collect("/copy/out", "/out"), Done(1, 1, 0.0)])
    assert logistics.unconfirmed() == [first]
