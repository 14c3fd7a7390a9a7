"""A leased runner takes calls from its client, until one of them or its node ends that (`protocol/leases.py`).

It first offers memory to share, and sends its node's name with the handle of the resident value that it serves, or 0.
Then it answers each call with its value and times, and says None if it stops between two calls. Large data goes through
that memory while there is room, and else as bulk.
"""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable

from clusterctl.base import system
from clusterctl.base.arena import NOTHING, Arena
from clusterctl.base.limits import LEASED_BATCH_SECONDS
from clusterctl.base.wire import BULK_BYTES, Wire
from clusterctl.protocol.leases import IDLE, RELAY_PREFIX, STOP
from clusterctl.protocol.node import Assign, Attempt, Done
from clusterctl.protocol.runner import ORDERS, TICKET, TOKEN_IN, TOKEN_OUT, Distrust
from clusterctl.protocol.stored import Error, Spec
from clusterctl.runner.channel import Channel
from clusterctl.runner.context import current

Run = Callable[[Spec, Assign, Attempt], Done]

# The last batch of calls on a resident value, by task. A client that has lost their answers, as to Ctrl-C, sends them
# again by the head, and they must not change the value twice. It sends no batch before it has all of the last.
_answered: dict[int, Done] = {}
_NOT_KEPT = Error("lost", "HandleLost", "it has run, but its result was lost on the way", "runner")


def earlier_answer(attempt: Attempt) -> Done | None:
    """Give the report for a call on a resident value that has run already, under a lease."""
    done = _answered.pop(attempt.task, None)
    return done and done._replace(run=attempt.id)


def on_distrust(order: Distrust) -> None:
    _answered.update({task: done._replace(values=(), error=order.error) for task, done in _answered.items()})


def _remember(done: Done) -> None:
    if any(value.key or len(value.data) >= BULK_BYTES for value in done.values):
        done = done._replace(values=(), error=_NOT_KEPT)
    _answered[done.task] = done


def serve(channel: Channel, run: Run, spec: Spec, assign: Assign, lease: Attempt) -> Done:
    """Give the report of the call that the node is to claim, or else one that names no task."""
    system.keep_freed_memory()
    with contextlib.suppress(BlockingIOError):
        os.read(TOKEN_OUT, TICKET.size)  # The last lease may have left its `STOP`.
    wire = Wire(connection := socket.socket(socket.AF_UNIX), Arena())
    try:
        connection.connect(assign.lease)
        shared = wire.offer_memory(is_near=system.LINUX and not assign.lease.startswith(RELAY_PREFIX))
        wire.send([current.node, lease.inputs[0].handle if lease.inputs else 0])
        if claimed := _serve(channel, run, spec, assign, lease, wire, shared.whole if shared else NOTHING):
            return claimed
        wire.send(None)
    except OSError:  # The client has gone.
        pass
    finally:
        wire.close()
    return Done(lease.id, 0, 0.0)


def _serve(
    channel: Channel, run: Run, spec: Spec, assign: Assign, lease: Attempt, wire: Wire, shared: memoryview
) -> Done | None:
    incoming, pid, run_id, inputs = select.poll(), os.getpid(), lease.id, lease.inputs
    for descriptor in (ORDERS, wire.fileno()):
        incoming.register(descriptor, select.POLLIN)
    os.write(TOKEN_IN, TICKET.pack(IDLE))
    is_claimed = False
    while True:
        if incoming.poll()[0][0] == ORDERS:
            channel.receive()
            if not _swap(IDLE):
                return None
            continue
        [((calls, start, end), bulk)] = wire.receive()
        bulk, room = bulk or shared, shared[start:end]
        deadline = time.monotonic() + LEASED_BATCH_SECONDS
        if not _swap(calls[0][0]):
            return None
        _answered.clear()
        for at, (task, payload, function) in enumerate(calls, 1):
            if type(payload) is int:  # It is that much of the bulk.
                size = payload
                payload, bulk = bulk[:size], bulk[size:]
            if function:
                id, name, code, stateless = function
                spec = spec._replace(id=id, name=name, code=code, stateless=stateless)
            # This is `Attempt(...)` without its constructor, which is slow beside a quick call.
            done = run(spec, assign, tuple.__new__(Attempt, (run_id, task, 1, payload, inputs)))
            if os.getpid() != pid:  # The call forked, and its child has returned as well.
                os._exit(0)
            if inputs:
                _remember(done)
            is_late = time.monotonic() > deadline
            following = IDLE if is_late or at == len(calls) else calls[at][0]
            if is_claimed or done.error or done.values[0].key or channel.has_unread() or not _swap(following):
                return done
            try:
                room = room[_answer(wire, done, room) :]
            except OSError:  # If the node has claimed the next call meanwhile, it waits for that one's report.
                is_claimed = following != IDLE and not _swap(IDLE)
                if not is_claimed:
                    raise
            if is_late:
                return None


def _answer(wire: Wire, done: Done, room: memoryview) -> int:
    """Send a call's value, through the shared `room` if it is large and fits. Give how much of that it took."""
    [value] = done.values
    if (size := len(value.data)) < BULK_BYTES:
        wire.send((tuple(value), 0, done.seconds, done.usage.cpu_seconds))
        return 0
    fields = (*value[:3], b"", *value[4:])  # All but its data. Slicing is quicker than `_replace`.
    if size > len(room):
        wire.send((fields, 0, done.seconds, done.usage.cpu_seconds), [value.data])
        return 0
    room[:size] = value.data
    wire.send((fields, size, done.seconds, done.usage.cpu_seconds))
    return size


def _swap(token: int) -> bool:
    """Put a token in the place of the last, unless the node has claimed that."""
    while True:
        try:
            if TICKET.unpack(os.read(TOKEN_OUT, TICKET.size))[0] == STOP:
                return False
        except BlockingIOError:  # The node is looking at it.
            select.select([TOKEN_OUT], [], [])
        else:
            os.write(TOKEN_IN, TICKET.pack(token))
            return True
