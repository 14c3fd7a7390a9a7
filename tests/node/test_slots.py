"""These stories give the real node logic orders in sequences that real processes seldom produce.

The test plays the head, and the node's runners, disk and network are those of the simulation.
"""

import itertools
from collections import Counter

import pytest

from clusterctl.base.limits import EXIT_SECONDS, GIB, INTERRUPT_SECONDS, MIB, TAKE_BACK_SECONDS
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.staging import Staging
from clusterctl.node.task_files import TaskFiles
from clusterctl.protocol import node as messages
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.codec import Malformed, Vocabulary, encode, pack
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.node import (
    Abort,
    Assign,
    Attempt,
    Done,
    Dropped,
    EndJob,
    Hello,
    Input,
    JobEnded,
    Peer,
    Printed,
    Returned,
    Welcome,
)
from clusterctl.protocol.runner import Collect
from clusterctl.protocol.stored import CALL, HEAD, PICKLE, Error, Machine, Options, Settings, Spec, Value
from clusterctl.protocol.trees import Deliver
from clusterctl.transport.coroutines import Coroutines
from clusterctl.transport.link import PING, REDIAL_SECONDS, Answer, Ask, FrameSequence, unwrap, wrap
from clusterctl.transport.transfers import Transfers
from tests.core.simulation.head import StateFolder
from tests.core.simulation.network import MemoryStore, Network, Process
from tests.core.simulation.node import Node
from tests.core.simulation.scripts import Script

CANCELLED = Error("cancelled", "Cancelled", "as ordered")
LARGE = Input(1, Value(PICKLE, "int", MIB, key="v-0-0"), [Peer(HEAD)])
FROM_NODE = Vocabulary(Ask, Answer, *(kind for kind in vars(messages).values() if isinstance(kind, type)))


class Story(Process):
    """This is the head of one node with one slot. It does only what the test says, and notes all that it hears."""

    def __init__(self):
        super().__init__(Network(seed=0, latency=0.001), HEAD)
        self.heard = []
        self.folder = StateFolder(Settings())
        self.starts = Counter()
        self.witness = self
        self._wire = self._sequence = None
        self._ids = itertools.count(1)
        store = MemoryStore([LARGE.value.key])
        self._transfers = Transfers(store, None, self.network.clock, store)
        self.node = Node(self, "n1", 1, Machine(1, "3.11", 1, GIB, (), ""))
        self.run(0.1)

    def on_frame(self, wire, frame):
        if wire is not self._wire:
            self._wire, self._sequence = wire, FrameSequence()
        try:
            kind, _, body = self._sequence.accept(frame)
        except Malformed:
            wire.reply(self._sequence.reset_frame())
            return
        received = FROM_NODE.decode(body) if body else []
        self.heard += received
        self._sequence.confirmed = self._sequence.received
        if kind == PING:
            self.order(*(Welcome([0], 60.0) for message in received if isinstance(message, Hello)))

    def on_datagram(self, wire, frames):
        datagram, data = unwrap(frames)
        self._transfers.receive(
            datagram.open(), data, "n1", lambda *reply: wire.reply_datagram(wrap("n1", HEAD, *reply))
        )

    def on_started(self, node, attempt):
        self.starts[attempt.run.id] += 1
        return 1

    def on_ring_message(self, message):
        pass

    def order(self, *orders):
        for frame in self._sequence.frames(encode(orders)):
            self._wire.reply(frame)

    def assign(self, *inputs, job=1, options=Options(), **script):  # noqa: B008
        id = next(self._ids)
        spec = Spec(task_id(job, id), CALL, "f", options=options)
        self.order(spec, Assign(0, spec.id, [Attempt(id, spec.id, 1, pack(Script(**script)), inputs)]))
        return id

    def resident(self):
        """Make a value that lives in the slot's runner, and return it as an input."""
        return Input(1, self.end_of(self.assign(options=Options(resident=True))).values[0])

    def run(self, seconds):
        end = self.network.now + seconds
        self.until(lambda: self.network.now >= end, seconds + 1)

    def until(self, condition, within=30):
        start = self.network.now
        while not condition():
            assert self.network.now - start < within, "it never happened"
            self.network.step()
        return self.network.now - start

    def said(self, *kinds):
        return [message for message in self.heard if isinstance(message, kinds)]

    def end_of(self, id):
        """Wait for the one `Done` or `Returned` of an attempt."""
        self.until(lambda: any(message.run == id for message in self.said(Done, Returned)))
        [end] = [message for message in self.said(Done, Returned) if message.run == id]
        return end

    def pids(self):
        return [runner.pid for runner in self.node.runners()]


@pytest.fixture
def story():
    return Story()


def succeeded(end):
    return isinstance(end, Done) and not end.error


def test_attempts_behind_a_slow_one_are_given_back_and_never_start(story):
    slow, *behind = story.assign(seconds=5), story.assign(), story.assign()
    assert story.until(lambda: story.said(Returned)) < 3 * TAKE_BACK_SECONDS
    assert succeeded(story.end_of(slow))
    story.run(1)
    assert [type(story.end_of(id)) for id in behind] == [Returned, Returned]
    assert story.starts == {slow: 1}


def test_a_node_without_a_head_keeps_its_queue_and_reports_when_it_has_one_again(story):
    first, second = story.assign(seconds=1), story.assign(prints=True)
    story.until(lambda: len(story.node.attempts()) == 2)
    story.network.cuts.add(("n1", HEAD))
    story.node.link.redial()
    story.run(2)
    story.network.cuts.clear()
    assert succeeded(story.end_of(first))
    assert succeeded(story.end_of(second))
    assert [held.run for held in story.said(Hello)[-1].runs] == [first, second]
    assert [(printed.run, printed.data) for printed in story.said(Printed)] == [(second, b"2")]


def test_a_report_whose_frame_is_lost_is_sent_again(story):
    id = story.assign(seconds=0.05)
    story.until(lambda: story.starts)
    story.network.cuts.add(("n1", HEAD))
    story.run(0.1)
    story.network.cuts.clear()
    assert story.until(lambda: story.said(Done)) < REDIAL_SECONDS
    assert succeeded(story.end_of(id))
    assert story.starts == {id: 1}


@pytest.mark.parametrize("microseconds", range(0, 3000, 50))
def test_an_abort_at_any_moment_gives_one_true_outcome_and_spares_the_next_attempt(story, microseconds):
    first, second = story.assign(seconds=0.001), story.assign(seconds=0.001)
    story.after(microseconds / 1e6, story.order, Abort(first, CANCELLED))
    third = story.assign()
    story.run(1)
    end = story.end_of(first)
    assert story.starts[first] == isinstance(end, Done)
    assert isinstance(end, Returned) or end.error in (None, CANCELLED)
    for id in second, third:
        assert story.starts[id] == succeeded(story.end_of(id))
        assert story.starts[id] or isinstance(story.end_of(id), Returned)


def test_an_abort_that_crosses_the_end_of_its_attempt_does_not_kill_the_next(story):
    first, second = story.assign(seconds=0.01), story.assign(seconds=0.01)
    story.until(lambda: story.starts[second])
    [attempt, _] = story.node.attempts()  # The node has yet to read the report of the first.
    story.node.workers[0].abort(attempt, Abort(first, CANCELLED))
    assert succeeded(story.end_of(first))
    assert succeeded(story.end_of(second))
    assert story.starts == {first: 1, second: 1}


def test_an_attempt_that_ends_within_its_grace_keeps_its_outcome(story):
    quick, before = story.assign(seconds=0.5), story.pids()
    story.until(lambda: story.starts)
    story.order(Abort(quick, CANCELLED, grace=1.0))
    assert succeeded(story.end_of(quick))
    assert story.pids() == before


def test_only_the_running_attempt_is_blamed_for_a_crash(story):
    before, crashing, after = story.assign(), story.assign(crashes=1), story.assign()
    assert story.end_of(crashing).error.message == "its runner was killed by SIGSEGV"
    assert succeeded(story.end_of(before))
    assert succeeded(story.end_of(after))
    assert set(story.starts.values()) == {1}


def test_the_reason_for_killing_one_runner_does_not_silence_the_next(story):
    first = story.assign(seconds=60)
    story.until(lambda: story.starts)
    story.order(Abort(first, CANCELLED), Abort(first, CANCELLED))
    second = story.assign()
    assert story.end_of(first).error == CANCELLED
    assert succeeded(story.end_of(second))


def test_an_attempt_that_is_killed_before_it_starts_does_not_silence_the_next(story):
    first = story.assign()
    story.until(story.node.attempts)
    slot, [attempt] = story.node.workers[0], story.node.attempts()
    slot.kill(attempt, CANCELLED)  # The monitor does this, and the abort below crosses it.
    slot.abort(attempt, Abort(first, CANCELLED))
    assert succeeded(story.end_of(story.assign()))
    assert isinstance(story.end_of(first), Returned)


def test_a_timeout_interrupts_a_call_and_spares_the_values_that_it_did_not_take(story):
    taken, spared = story.resident(), story.resident()
    late = story.assign(taken, seconds=60, options=Options(timeout=1))
    assert story.end_of(late).error.type == "TaskTimeout"
    assert [dropped.keys for dropped in story.said(Dropped)] == [(taken.value.key,)]
    assert succeeded(story.end_of(story.assign(spared)))
    assert isinstance(story.end_of(story.assign(taken)), Returned)


def test_a_call_that_ignores_interruptions_is_killed_with_its_runners_values(story):
    value = story.resident()
    stubborn = story.assign(seconds=60, stubborn=True)
    story.until(lambda: story.starts[stubborn])
    story.order(Abort(stubborn, CANCELLED))
    assert story.until(lambda: story.said(Dropped)) == pytest.approx(INTERRUPT_SECONDS, abs=0.2)
    assert story.said(Dropped)[0].keys == (value.value.key,)
    assert story.end_of(stubborn).error == CANCELLED


def test_inputs_that_cannot_be_stored_fail_their_own_attempt(story):
    story.node.store.full = True
    crashing, behind, needy = story.assign(seconds=0, crashes=1), story.assign(), story.assign(LARGE)
    assert story.end_of(needy).error.message.startswith("cannot store the input")
    assert story.end_of(crashing).error.type == "WorkerLost"
    assert succeeded(story.end_of(behind))


def test_an_attempt_whose_input_nobody_has_is_given_back(story):
    needy = story.assign(LARGE._replace(value=LARGE.value._replace(key="v-9-9")))
    assert isinstance(story.end_of(needy), Returned)
    assert [dropped.place for dropped in story.said(Dropped)] == [HEAD, "n1"]


def test_an_attempt_that_is_aborted_while_its_input_travels_never_starts(story):
    needy = story.assign(LARGE)
    story.order(Abort(needy, CANCELLED))
    story.run(1)
    assert isinstance(story.end_of(needy), Returned)
    assert not story.starts


def test_a_greeting_lists_an_attempt_from_the_moment_that_its_outputs_await_delivery(story):
    id = story.assign(delivers=True)
    story.until(lambda: story.starts and not story.node.attempts())
    story.node.link.redial()
    story.until(lambda: story.said(Ask))
    assert [held.run for held in story.said(Hello)[-1].runs] == [id]
    assert not story.said(Done)
    ask = story.said(Ask)[0]
    assert Vocabulary(Deliver).decode_one(ask.question).done.run == id
    story.order(Answer(ask.id, encode([Ok()])))
    story.until(lambda: not story.node.controller.attempts())


@pytest.mark.parametrize(("script", "killed"), [({}, 0), ({"hangs": True}, 1)])
def test_a_runner_exits_with_its_job(story, script, killed):
    story.end_of(story.assign(**script))
    [pid] = story.pids()
    story.order(Ask(7, encode([EndJob(1)])))
    assert story.until(lambda: story.said(Answer)) < (EXIT_SECONDS + 1 if killed else 0.1)
    assert story.said(Answer) == [Answer(7, encode([JobEnded(killed)]))]
    assert succeeded(story.end_of(story.assign(job=2)))
    assert pid not in story.pids()


def faulty(*_):
    yield
    raise KeyError("a bug")


def test_a_bug_in_staging_fails_that_attempt_and_spares_the_node(story, monkeypatch):
    monkeypatch.setattr(Staging, "bring_inputs", faulty)
    error = story.end_of(story.assign(LARGE)).error
    assert "failed to bring the task's inputs: KeyError('a bug')" in error.message and "in faulty" in error.traceback
    assert succeeded(story.end_of(story.assign()))


def test_a_bug_in_delivering_fails_that_attempt_and_spares_the_node(story, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LocalAttempt, "outputs", [Collect("/here", "/home")])
        patch.setattr(TaskFiles, "send", faulty)
        end = story.end_of(story.assign())
    assert "failed to send the task's files" in end.error.message and not end.values
    assert succeeded(story.end_of(story.assign()))


def test_a_bug_in_any_other_coroutine_is_logged_and_the_rest_go_on(capfd):
    coroutines, steps = Coroutines(), []
    coroutines.start(faulty())
    coroutines.start(steps.append(step) for step in range(3))
    for _ in range(3):
        coroutines.step()
    assert steps == [0, 1, 2] and "KeyError: 'a bug'" in capfd.readouterr().err
