"""Hands each question to the part of the head that answers it, and sends the answer. There is no I/O here.

A question is an `Ask` and its `Answer`, in either direction. The head has one table of handlers (`Head._handlers`),
whose flags say who may ask and when. A handler gives its answer, or a coroutine if it has to wait, which ends with its
asker's session. An answer leaves only once the turn is recorded, unless it promises nothing. The head's own questions
to nodes are in `node_rpc.py`.
"""

import sqlite3
import traceback
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

from clusterctl.errors import InvalidRequest
from clusterctl.head.confinement import Permission
from clusterctl.head.sessions import PeerSession, Sessions
from clusterctl.protocol.answers import RequestError, invalid, unavailable
from clusterctl.protocol.codec import Message, Vocabulary, encode
from clusterctl.protocol.stored import Error
from clusterctl.transport.coroutines import Coroutine, Coroutines
from clusterctl.transport.link import Answer, Ask


class Handler(NamedTuple):
    """How one kind of question is answered."""

    answer: Callable[..., Message | Coroutine[Any]]  # It takes the question, after the sender if a flag says so.
    by_node: bool = False  # Only nodes ask it, and the sender is the node's name. Otherwise only clients do.
    with_session: bool = False  # The sender is the client's session.
    harmless: bool = False  # The answer promises nothing about the record, so it is given while that cannot be written.
    needs_nodes: bool = False  # A head that only reads the record of a cluster that is down refuses it.
    in_task: Permission | None = None  # A client with a node's key may ask it only if this says so.


class RequestDispatcher:
    """Answers questions, at once or when what they wait for has happened."""

    def __init__(
        self,
        sessions: Sessions,
        coroutines: Coroutines,
        handlers: dict[type, Handler],
        admit: Callable[[PeerSession, Message, Handler], Iterable[Any]],
        log: Callable[[str], object],
    ) -> None:
        """`admit` may keep a question waiting, or refuse it by raising."""
        self._admit = admit
        self._log = log
        self._sessions = sessions
        self._handlers = handlers
        self._from_clients = Vocabulary(*(kind for kind in handlers if not handlers[kind].by_node))
        self._from_nodes = Vocabulary(*(kind for kind in handlers if handlers[kind].by_node))
        self._coroutines = coroutines
        self._answers: list[tuple[PeerSession, Answer, bool]] = []  # Each says whether it is harmless.

    def on_ask(self, session: PeerSession, ask: Ask) -> None:
        question = (self._from_nodes if session.node else self._from_clients).decode_one(ask.question)
        answering = self._coroutines.run(self._reply(session, ask.id, question))
        session.answering[answering] = None
        answering.then(lambda: session.answering.pop(answering))

    def send_answers(self, recorded: bool) -> None:
        """Send the answers that are ready, but hold back those that promise something while the turn is unrecorded."""
        answers, self._answers = self._answers, []
        for session, answer, harmless in answers:
            if recorded or harmless:
                self._sessions.send(session, answer)
            elif session.open:
                self._answers.append((session, answer, harmless))

    def _answer(self, session: PeerSession, question: Message, handler: Handler) -> Coroutine[Message]:
        try:
            yield from self._admit(session, question, handler)
            if handler.by_node or handler.with_session:
                answer = handler.answer(session.node if handler.by_node else session, question)
            else:
                answer = handler.answer(question)
            return (yield from answer) if isinstance(answer, Generator) else answer
        except RequestError as refusal:
            return refusal.error
        except InvalidRequest as error:
            return invalid(str(error)).error
        except (OSError, sqlite3.OperationalError) as error:
            return unavailable(f"the head cannot use its disk: {error}").error
        except Exception as error:  # A fault of ours in one answer must not cost everyone the head.
            self._log(traceback.format_exc())
            return unavailable(f"the head failed to answer: {error!r}\n`clusterctl logs head` has the traceback.").error

    def _reply(self, session: PeerSession, id: int, question: Message) -> Coroutine[None]:
        handler = self._handlers[type(question)]
        answer = yield from self._answer(session, question, handler)
        self._answers.append((session, Answer(id, encode([answer])), handler.harmless or isinstance(answer, Error)))
