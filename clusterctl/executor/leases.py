"""A client whose calls have proved quick sends them straight to runners that it has leased (`protocol/leases.py`).

While there are leases, all that is meant for the head waits in a ledger. Anything out of the ordinary ends all the
leases, and whatever has not started goes to the head. Leases are asked for again after further quick calls, and after
twice as many if they were of little use.

Calls queue in *lanes*. Plain calls have one, which all leased runners serve. Calls on resident values have one for each
value, served by its runner alone. The two kinds are never leased together, since they would want the same workers.

A caller that waits for a result reads the wires itself, since waking another thread takes as long as the call. A
thread of our own reads them when nobody does. All state is guarded by `changed`.
"""

import contextlib
import functools
import math
import os
import queue
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from clusterctl.base.arena import Arena, SharedArena
from clusterctl.base.limits import BATCH_BYTES, BATCH_CALLS, LEASED_BATCH_SECONDS
from clusterctl.base.wire import BULK_BYTES, Wire
from clusterctl.executor.handles import changed
from clusterctl.executor.ledger import LeasedCall, LeasedCallLedger, LeasedFunction
from clusterctl.protocol.codec import Message
from clusterctl.protocol.leases import Granted, Lease, Relinquished
from clusterctl.protocol.stored import Call, Environment, Value

# A call is quick if it takes less than this.
_QUICK_SECONDS = 0.01
# Leases are asked for after this many quick calls in a row. Each round of little use doubles that, up to the second.
_FEWEST_QUICK, _MOST_QUICK = 32, 4096
# Leases that have made this many calls were worth having.
_USEFUL_CALLS = 100
_BATCH_SECONDS = LEASED_BATCH_SECONDS / 25
# More work than this is better queued at the head, where people can see it.
_BACKLOG_SECONDS = 1.0
# A runner has this long to dial or to finish a message, and its node to say whether it has claimed a call.
_PATIENCE_SECONDS = 2
_IDLE_SECONDS = 30.0
# The head hears of finished calls after one or two of these. By then most have no handle, and are only counted.
_TELLING_SECONDS = 0.5
# Our thread looks this often whether callers have stopped reading.
_GLANCE_SECONDS = 0.002
# Nobody waits for the wires longer than this at a time.
_POLL_MS = 20
# A call that has succeeded keeps arguments of up to this size, for `debug`.
_KEPT_BYTES = 1024
# A caller that submits reads the wires after this many calls, of which each KiB counts as one more.
_PUMPED_EVERY = 64
# While leases are ending, no call is sent, but some are still with runners or in the ledger.
_OFF, _ON, _ENDING = range(3)


class _Lane:
    def __init__(self) -> None:
        self.queue: deque[LeasedCall] = deque()
        self.idle: list[_Runner] = []
        self.runners = 0
        self.pace = _BATCH_SECONDS  # Its calls have lately taken about this long.


class _Runner:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.shared: SharedArena | None = None
        self.has_begun = False
        self.node = ""
        self.lane = _Lane()  # It joins a real one when it says which value it serves.
        self.sent: deque[LeasedCall] = deque()
        self.spec = 0  # It was last sent this one.
        self.lost_at = math.inf  # Its wire broke then, while it had calls.

    def send(self, batch: list[tuple[int, bytes | int, object]], bulk: list[bytes]) -> None:
        if not self.shared:
            self.wire.send((batch, 0, 0), bulk)
            return
        at = 0
        for payload in bulk:
            self.shared.whole[at : at + len(payload)] = payload
            at += len(payload)
        self.wire.send((batch, *self.shared.room()))


class LeasingJob(Protocol):
    """What leases need of their job."""

    def ask_for(self, request: Lease, then: Callable[[Any], object]) -> None: ...
    def on_leased_result(self, task: int, value: Value) -> None: ...
    def value_for_head(self, task: int, value: Value) -> Value: ...
    def dropped(self) -> set[int]: ...
    def hurry(self) -> None: ...


class ClientLeases:
    """One job's leases. Its runners dial the socket at `address`."""

    def __init__(self, job: LeasingJob, address: str) -> None:
        self.ledger = LeasedCallLedger(job.value_for_head)
        self.is_wanted = False  # The next plain call would be made under a lease.
        self._job = job
        self._address = address
        self._state = _OFF
        self._environment: Environment | None = None
        self._listener: socket.socket | None = None
        self._workers = 0  # This many could serve the lanes, by the head's answers so far.
        self._runners: dict[int, _Runner] = {}  # They are by descriptor.
        self._lost: list[_Runner] = []
        self._lanes: dict[int, _Lane] = {}  # They are by the handle of their resident value, or 0.
        self._poll = select.poll()
        self._arena = Arena()
        self._reading = threading.RLock()  # Whoever has this may wait for the wires.
        self._is_attended = False  # A caller has read them since our thread last looked.
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_asleep = True
        self._round = 0  # This counts the times that leases have been asked for.
        self._quick, self._needed = 0, _FEWEST_QUICK
        self._made = self._unpumped = 0
        self._granted = self._heard = self._told = 0.0
        self._latest = self._due = 0  # The calls up to the second are old enough to be told.

    @property
    def is_on(self) -> bool:
        return self._state == _ON

    @property
    def is_active(self) -> bool:
        """Say whether what is meant for the head has to go by the ledger."""
        return self._state != _OFF

    def note_outcome(self, seconds: float, has_failed: bool) -> None:
        """Count a call that has gone by way of the head."""
        self._quick = 0 if has_failed or seconds > _QUICK_SECONDS else self._quick + 1
        if self._state == _OFF:
            self.is_wanted = bool(self._address) and self._quick >= self._needed

    # From the caller's threads.

    def accepts(self, function: LeasedFunction, spec: int) -> bool:
        """Say whether a call of that function can be added, and ask for the leases that it needs."""
        if self._state == _OFF:
            self._begin(function.spec.environment)
        if self._state != _ON or function.spec.environment is not self._environment:
            return False
        if (resident := function.resident) not in self._lanes:
            if self._lanes and (not resident or 0 in self._lanes):
                return False
            self._lanes[resident] = _Lane()
            request = Lease(spec, os.fsencode(f"{self._address}.{self._round}"), resident)
            self._job.ask_for(request, functools.partial(self._on_granted, self._round))
        return True

    def dispatch(self, call: LeasedCall) -> None:
        """See to a call that has just been added to the ledger."""
        self._latest, lane = call.task, self._lanes[call.function.resident]
        lane.queue.append(call)
        self._unpumped += 1 + (len(call.call.payload) >> 10)
        if lane.idle:
            self._feed(lane)
        elif self._unpumped > _PUMPED_EVERY:
            self._is_attended = True
            self._pump(0)
        if self._is_asleep:
            self._is_asleep = False
            self._wakes.put(None)

    def wait(self, is_done: Callable[[], bool], deadline: float) -> None:
        """Read the wires until then, or until someone else has to be waited for."""
        try:
            while self._state != _OFF and not is_done() and self._is_busy():
                self._is_attended = True
                if (left := deadline - time.monotonic()) <= 0 or not self._pump(min(_POLL_MS, left * 1000)):
                    return
        except BaseException:
            self.recover()
            raise

    def _is_busy(self) -> bool:
        idle = 0
        for lane in tuple(self._lanes.values()):  # Another thread may add one.
            if lane.queue:
                return True
            idle += len(lane.idle)
        return idle < len(self._runners)

    def recover(self) -> None:
        """Go by the ledger and by what the runners have been sent, since Ctrl-C may have left all else half changed."""
        with contextlib.suppress(RuntimeError):
            self._reading.release()
        with changed:
            self.end()
            self._stop_listening()
            self._lanes = {}
            for runner in [runner for runner in self._runners.values() if not runner.sent]:
                self._close(runner)
            sent = {call for runner in (*self._runners.values(), *self._lost) for call in runner.sent}
            for call in list(self.ledger.calls()):
                if call.outcome:
                    self._job.on_leased_result(call.task, call.outcome[0])
                elif call not in sent:
                    call.is_for_head = True
            changed.notify_all()
        self._job.hurry()

    def expect_waiters(self) -> None:
        """Have our thread read at once, since someone is about to wait in a way that reads nothing."""
        if self._state != _OFF and self._is_attended:
            self._is_attended = False
            self._wakes.put(None)

    def end(self) -> None:
        """Send no more calls. Those that are with a runner either succeed there, or come back, or are claimed."""
        if self._state == _ON:
            self._state, self.is_wanted, self._quick = _ENDING, False, 0
            self._needed = _FEWEST_QUICK if self._made >= _USEFUL_CALLS else min(2 * self._needed, _MOST_QUICK)
            self._stop_listening()
            for lane in self._lanes.values():
                _give_to_head(lane.queue)
                while lane.idle:
                    self._close(lane.idle.pop())
            self._job.hurry()

    def on_released(self, handles: list[int]) -> None:
        """A resident value's runner can end with it only once it is no longer leased."""
        if not self._lanes.keys().isdisjoint(handles):
            self.end()

    def abandon(self) -> None:
        """End without waiting for anything, since the job is over."""
        self.end()
        self._address = ""
        for runner in (*self._runners.values(), *self._lost):
            self._close(runner)
        self._lost.clear()
        self._state = _OFF

    def disown(self) -> None:
        """Leave the wires alone in a forked child, since they are its parent's."""
        self._state, self.is_wanted, self._address, self._runners, self._lost = _OFF, False, "", {}, []

    # On the connection's thread.

    def on_claimed(self, task: int) -> None:
        """The answers to the calls before it are on their way, and those after it will not start."""
        self.end()
        for runner in (*self._runners.values(), *self._lost):
            if any(each.task == task for each in runner.sent):
                while runner.sent and runner.sent[-1].task >= task:
                    runner.sent.pop().is_for_head = True
            if not runner.sent:
                self._close(runner)
        self._lost = [runner for runner in self._lost if runner.sent]

    def tell(self, dropped: set[int]) -> Iterator[Message]:
        """Give what the head can now be told. The calls that are only counted are taken out of `dropped`."""
        now, due = time.monotonic(), math.inf
        if self._state == _ON:
            if now - self._told < _TELLING_SECONDS:
                return
            due, self._due, self._told = self._due, self._latest, now
            self._check(now)
        yield from self.ledger.take(due, dropped)
        if self._state == _ENDING and not (self._runners or self.ledger.entries):
            self._state, self._arena = _OFF, Arena()
            self._wakes.put(None)
            yield Relinquished()

    def _check(self, now: float) -> None:
        backlog = max((len(lane.queue) * lane.pace / max(1, lane.runners) for lane in self._lanes.values()), default=0)
        is_partial = len(self._runners) < self._workers and now - self._granted > _PATIENCE_SECONDS
        if is_partial or (self._made and backlog > _BACKLOG_SECONDS) or now - self._heard > _IDLE_SECONDS:
            self.end()

    def _on_granted(self, round: int, answer: Message) -> None:
        with changed:
            if round == self._round and self._state == _ON:
                if isinstance(answer, Granted) and answer.runners:
                    self._workers, self._granted = self._workers + answer.workers, time.monotonic()
                else:
                    self.end()

    # Beginning, and the wires.

    def _begin(self, environment: Environment) -> None:
        # A runner that is late for an earlier round may have another environment, and must not find this one.
        self._round += 1
        listener, address = socket.socket(socket.AF_UNIX), f"{self._address}.{self._round}"
        try:
            Path(address).unlink(missing_ok=True)
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            self.is_wanted, self._address = False, ""
            return
        listener.setblocking(False)
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)
        self._listener, self._environment, self._workers = listener, environment, 0
        self._state, self._made, self._lanes = _ON, 0, {}
        self._heard = self._told = time.monotonic()
        try:
            threading.Thread(target=self._attend, args=[self._round], name="clusterctl leases", daemon=True).start()
        except RuntimeError:  # No thread can start while Python exits.
            self.end()

    def _attend(self, round: int) -> None:
        while self._state != _OFF and round == self._round:
            with changed:
                is_busy = self._state == _ENDING or self._is_busy()
                self._is_asleep = not (is_busy or self._is_attended)
                is_attended, self._is_attended = self._is_attended, False
            if self._is_asleep or is_attended or not self._pump(_POLL_MS):
                with contextlib.suppress(queue.Empty):
                    self._wakes.get(timeout=_IDLE_SECONDS if self._is_asleep else _GLANCE_SECONDS)

    def _pump(self, milliseconds: float) -> bool:
        """Wait that long for the wires, and act on what they bring. Give False if another thread is at it."""
        if not self._reading.acquire(blocking=False):
            return False
        try:
            ready = self._poll.poll(milliseconds)
            with changed:
                self._unpumped = 0
                for descriptor, _ in ready:
                    if runner := self._runners.get(descriptor):
                        self._receive(runner)
                    elif self._listener:
                        self._accept(self._listener)
                if self._lost:
                    self._give_up_lost()
                if ready:
                    for lane in self._lanes.values():
                        self._feed(lane)
                    changed.notify_all()
        finally:
            self._reading.release()
        return True

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            wire = Wire(listener.accept()[0], self._arena, _PATIENCE_SECONDS)
            self._runners[wire.fileno()] = _Runner(wire)
            self._poll.register(wire.fileno(), select.POLLIN)

    def _receive(self, runner: _Runner) -> None:
        sent, seconds = runner.sent, None
        try:
            if not runner.has_begun:
                runner.shared, runner.has_begun = runner.wire.take_memory(), True
                return
            for message, bulk in runner.wire.receive():
                if type(message) is tuple:
                    call, (fields, shared_bytes, seconds, cpu_seconds) = sent[0], message
                    if shared_bytes and runner.shared:
                        bulk = runner.shared.take(shared_bytes)
                    # `bulk` is the value's data. `Value(...)` and `_replace` are several times as slow.
                    value = tuple.__new__(Value, (*fields[:3], bulk, *fields[4:]) if bulk else fields)
                    call.outcome, call.node = (value, seconds, cpu_seconds), runner.node
                    self._job.on_leased_result(call.task, value)
                    if bulk and self.ledger.note_bulky(call, len(bulk)) and self._state == _ON:
                        self.ledger.shed(self._job.dropped())
                    if len(call.call.payload) > _KEPT_BYTES:
                        call.call = Call(call.call.spec, b"")
                    sent.popleft()
                    self._made += 1
                elif message is None:
                    self._close(runner)
                    self.end()
                    return
                else:
                    runner.node, resident = message
                    runner.lane = self._lanes.get(resident, runner.lane)
                    runner.lane.runners += 1
        except BaseException as error:  # After Ctrl-C, a part of what was read may be lost.
            self._lose(runner, error)
            return
        self._heard = time.monotonic()
        if seconds is not None:
            runner.lane.pace += (seconds - runner.lane.pace) / 2
        if not sent and self._state == _ON:
            runner.lane.idle.append(runner)
        elif not sent:
            self._close(runner)

    def _feed(self, lane: _Lane) -> None:
        """Give each idle runner its share of the queue, or as much of that as it will soon have done."""
        waiting = lane.queue
        while waiting and lane.idle:
            runner, weight = lane.idle[-1], 0
            batch: list[tuple[int, bytes | int, object]] = []
            bulk = []
            size = min(len(waiting) / lane.runners, _BATCH_SECONDS / lane.pace, BATCH_CALLS)
            try:
                lane.idle.pop()
                while not batch or (len(batch) < size and weight < BATCH_BYTES // 4):
                    runner.sent.append(leased := waiting[0])
                    waiting.popleft()
                    id, payload, spec = leased.call.spec, leased.call.payload, leased.function.spec
                    function = None if id == runner.spec else (id, spec.name, spec.code, spec.stateless)
                    if len(payload) < BULK_BYTES:
                        batch.append((leased.task, payload, function))
                    else:
                        batch.append((leased.task, len(payload), function))
                        bulk.append(payload)
                    runner.spec, weight = id, weight + len(payload)
                runner.send(batch, bulk)
            except OSError:  # A runner starts no call of a batch that it does not have whole.
                self._close(runner)
                self.end()
            except BaseException as error:
                self._lose(runner, error)

    def _lose(self, runner: _Runner, error: BaseException) -> None:
        """Its node may yet claim one of its calls, which must then not be started a second time."""
        if runner.sent and (outcome := runner.sent[0].outcome):  # Ctrl-C struck just as that was being taken in.
            self._job.on_leased_result(runner.sent.popleft().task, outcome[0])
        sent, runner.sent = runner.sent, deque()
        self._close(runner)
        if sent:
            runner.sent, runner.lost_at = sent, time.monotonic()
            self._lost.append(runner)
        self.end()
        if not isinstance(error, OSError):
            raise error

    def _give_up_lost(self) -> None:
        for runner in [each for each in self._lost if time.monotonic() - each.lost_at > _PATIENCE_SECONDS]:
            self._lost.remove(runner)
            self._close(runner)

    def _close(self, runner: _Runner) -> None:
        if (descriptor := runner.wire.fileno()) in self._runners:
            with contextlib.suppress(KeyError):
                self._poll.unregister(descriptor)
            del self._runners[descriptor]
            runner.wire.close()
        if runner in runner.lane.idle:
            runner.lane.idle.remove(runner)
        _give_to_head(runner.sent)
        self._job.hurry()

    def _stop_listening(self) -> None:
        if listener := self._listener:
            self._listener = None
            with contextlib.suppress(KeyError):
                self._poll.unregister(listener)
            with contextlib.suppress(OSError):
                os.unlink(listener.getsockname())
            listener.close()
        self._is_asleep = False
        self._wakes.put(None)


def _give_to_head(calls: deque[LeasedCall]) -> None:
    while calls:
        calls[0].is_for_head = calls[0].outcome is None
        calls.popleft()
