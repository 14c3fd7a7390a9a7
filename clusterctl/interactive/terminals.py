"""A client's end of a terminal on a node, and what `exec`, `shell` and `debug` start in one.

The terminal lives on its node (`node/terminals.py`), and the client polls it through the head, which keeps nothing of
it and so may be restarted meanwhile. Each question has an offset, so one that is repeated does no harm. What runs in a
terminal is an ordinary attempt: outside any job for `exec` and `shell`, and a job of one task for `debug`. So it gets
its files, its packages and its cleaning up by the usual path.
"""

import contextlib
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from clusterctl.base.limits import KIB, KILL_GRACE_SECONDS
from clusterctl.batch.submission import kept_job
from clusterctl.client.api import Client
from clusterctl.client.connection import Connection, Reply
from clusterctl.client.job_writer import opening
from clusterctl.environments.variables import following, with_data_places
from clusterctl.errors import ClusterError, InvalidRequest
from clusterctl.protocol.client import GetCall, JobStatus, TaskCall, TaskView
from clusterctl.protocol.codec import Message, pack
from clusterctl.protocol.ids import job_of, task_text
from clusterctl.protocol.stored import COMMAND, Environment, Error, Invocation, Options, Spec
from clusterctl.protocol.terminal import Exchange, Exchanged, Opening
from clusterctl.sweep.request import Request

_TYPED_BYTES = 32 * KIB
# This is above any priority that a user can give.
_DEBUG_PRIORITY = 1_000_000
_SHELL = ["sh", "-c", 'exec "${SHELL:-sh}"']

# All of a terminal's methods are called on one thread, which takes its events from a queue of these.
Events = queue.SimpleQueue[Callable[[], object]]


class RemoteTerminal:
    """A terminal on a node. One question is open for what there is to show, and at most one for what is typed."""

    def __init__(
        self,
        connection: Connection,
        events: Events,
        node: str,
        show: Callable[[int, bytes], object],
        size: Sequence[int] = (),
        wake: Callable[[], object] = lambda: None,
    ) -> None:
        """`wake` is called after each new event, for a thread that waits on more than the queue."""
        self.node = node
        self.id = os.urandom(8).hex()
        self.started = self.ended = False
        self.error: Error | None = None
        self.unsent = bytearray()
        self._connection = connection
        self._events = events
        self._show = show
        self._size = size
        self._shown = self._taken = 0
        self._eof = False
        self._is_sending = True  # Nothing can be typed before the terminal is open.
        self._has_news = False
        self._wake = wake
        self._is_held = False
        self._owes_question = False  # It has not asked for more to show, since it was held.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        close_all([self])

    def open(self, spec: Spec | None = None, argv: Sequence[str] = ()) -> None:
        """Open it, and with a spec run that command in it."""
        payload = pack(Invocation(list(map(os.fsencode, argv))))
        self._ask(self._on_opened, opening=Opening(spec and spec._replace(terminal=self.id), payload))

    def connect(self, run: int, port: int) -> None:
        """Open it as a connection to a port on the loopback of an attempt's node. It has `started` once connected."""

        def on_connected(answer: Exchanged) -> None:
            self._on_opened(answer._replace(started=not answer.ended))

        self._ask(on_connected, opening=Opening(run=run, port=port))

    def open_and_wait(self) -> None:
        """Open it for a job's task, and wait. An attempt that reached the node first would never count as started."""
        self.open()
        while self._is_sending and not self.ended:
            self._events.get()()

    def type(self, data: bytes) -> None:
        """Pass on what was typed. Nothing at all stands for the end of the input."""
        self.unsent += data
        self._eof |= not data
        self._send_news()

    def resize(self, size: Sequence[int]) -> None:
        self._size = size
        self._send_news()

    @property
    def has_sent_all(self) -> bool:
        """Say whether the node has the whole input, and knows that it has ended."""
        return self._eof and not self._is_sending

    def hold(self, is_held: bool) -> None:
        """Stop or go on asking for more to show. A program that writes much meanwhile is held up."""
        self._is_held = is_held
        self._ask_for_more()

    def keep_open(self) -> None:
        """Tell the node that a terminal which is held still has its client."""
        if self._owes_question and not self.ended:
            self._send_news()

    def abandon(self) -> None:
        """Close it without waiting, and ask nothing more."""
        self.ended = True
        self._connection.request(Exchange(self.node, self.id, close=True), lambda _: None)

    def begin_closing(self) -> Reply:
        return self._connection.begin(Exchange(self.node, self.id, close=True))

    def _ask(self, then: Callable[[Exchanged], object], **fields: object) -> None:
        def on_answer(answer: Message) -> None:
            if isinstance(answer, Error):
                self.ended, self.error = True, self.error or answer
            elif isinstance(answer, Exchanged) and not self.ended:
                then(answer)
                self.ended, self.error = answer.ended, answer.error

        def post(answer: Message) -> None:
            self._events.put(lambda: on_answer(answer))
            self._wake()

        question = Exchange(self.node, self.id, self._size, **fields)  # type: ignore[arg-type]
        self._connection.request(question, post)

    def _on_opened(self, answer: Exchanged) -> None:
        self._on_typed(answer)
        self._on_shown(answer)

    def _on_shown(self, answer: Exchanged) -> None:
        self.started |= answer.started
        self._shown += len(answer.pieces)
        self._owes_question = not answer.ended
        self._ask_for_more()
        for piece in answer.pieces:
            self._show(*piece)

    def _ask_for_more(self) -> None:
        if self._owes_question and not (self._is_held or self.ended):
            self._owes_question = False
            self._ask(self._on_shown, shown=self._shown)

    def _send_news(self) -> None:
        self._has_news = self._is_sending or len(self.unsent) > _TYPED_BYTES
        if not self._is_sending:
            self._is_sending, typed = True, bytes(self.unsent[:_TYPED_BYTES])
            self._ask(self._on_typed, offset=self._taken, typed=typed, eof=self._eof and typed == self.unsent)

    def _on_typed(self, answer: Exchanged) -> None:
        del self.unsent[: answer.taken - self._taken]
        self._taken, self._is_sending = answer.taken, False
        if (self.unsent or self._has_news) and not answer.ended:
            self._send_news()


def close_all(terminals: Sequence[RemoteTerminal]) -> None:
    """Close terminals, and wait a while for what runs in them to be gone. A node closes one by itself in the end."""
    for _ in range(int(KILL_GRACE_SECONDS) + 2):
        replies = [(each, each.begin_closing()) for each in terminals]
        terminals = []
        for terminal, reply in replies:
            with contextlib.suppress(TimeoutError):
                answer = reply.get(KILL_GRACE_SECONDS)
                if isinstance(answer, Exchanged) and not answer.ended:
                    terminals.append(terminal)


def command_spec(environment: Environment | None = None, variables: Sequence[str] = (), task: int = 0) -> Spec:
    """Make the spec of a command in a node's home folder, or else in the folder and environment of a task."""
    environment = environment or Environment(folder="")
    environment = environment._replace(variables=(*environment.variables, *variables))
    return Spec(0, COMMAND, "a terminal", b"", environment, Options(fresh=True), ancestors=[task] if task else ())


def open_shell(client: Client, terminal: RemoteTerminal, task: TaskView | None, variables: Sequence[str]) -> None:
    """Start the user's shell on the terminal's node."""
    if task is None:
        terminal.open(command_spec(None, variables), _SHELL)
        return
    spec = client.query(GetCall(task.id), TaskCall).spec
    environment = _with_present_variables(client, spec)
    environment = environment._replace(variables=with_data_places(environment.variables, spec.data))
    ours = command_spec(environment, variables, spec.ancestors[0] if spec.ancestors else task.id)
    terminal.open(ours._replace(named=spec.named), _SHELL)


@contextlib.contextmanager
def debugging(
    client: Client,
    terminal: RemoteTerminal,
    job: JobStatus,
    task: TaskView,
    variables: Sequence[str],
    secrets: Sequence[str],
) -> Iterator[int]:
    """Run a task again in the terminal, as a job of its own that is removed afterwards. Give that job's id."""
    spec, call = client.query(GetCall(task.id), TaskCall)
    if spec.ranks:
        raise InvalidRequest(f"task {task_text(task.id)} is a rank of a gang, which cannot run alone")
    options = spec.options._replace(on=terminal.node, priority=_DEBUG_PRIORITY, fresh=True, at_most_once=True)
    options = options._replace(retries=0, timeout=None, stream=None, pure=False, resident=False, round=0)
    environment = _with_present_variables(client, spec)._replace(variables=(*spec.environment.variables, *variables))
    spec = spec._replace(environment=environment, options=options, ancestors=(), terminal=terminal.id)
    question = opening(
        f"debug {task_text(task.id)}", kept=True, request=pack(Request()), specs=[spec._replace(code=b"")]
    )
    after = [id for id in job.after if _is_listed(client, id)]
    terminal.open_and_wait()
    with kept_job(client, question._replace(after=after, secrets=secrets)) as writer:
        writer.send(spec := spec._replace(id=writer.new_spec_id()))
        writer.send_all([call._replace(spec=spec.id, label=b"")])
    writer.seal()
    try:
        yield writer.id
    finally:
        with contextlib.suppress(ClusterError, TimeoutError):
            client.cancel(writer.id, timeout=5 * KILL_GRACE_SECONDS)
            client.remove(writer.id)


def _with_present_variables(client: Client, spec: Spec) -> Environment:
    """A job's variables are kept only until it ends, so a task that is entered later has the user's as they are now."""
    is_clean = client.request(client.job(job_of(spec.id))).clean_env
    return spec.environment._replace(inherited=following(client.address.is_remote, is_clean), inherited_id=0)


def _is_listed(client: Client, job: int) -> bool:
    with contextlib.suppress(InvalidRequest):
        return bool(client.find_job(str(job)))
    return False
