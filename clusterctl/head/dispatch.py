"""This module hands each question to the part of the head that answers it, and sends the answer. It does no I/O."""

import sqlite3
import traceback
from collections.abc import Callable, Generator
from typing import Any

from clusterctl.errors import InvalidRequest
from clusterctl.head.sessions import PeerSession, Sessions
from clusterctl.protocol import client
from clusterctl.protocol.answers import RequestError, invalid, unavailable
from clusterctl.protocol.codec import Malformed, Message, Vocabulary, encode
from clusterctl.protocol.software import Surveys
from clusterctl.protocol.stored import Error, Spec
from clusterctl.protocol.terminal import Exchanged
from clusterctl.protocol.trees import DeliveryPage
from clusterctl.transport.coroutines import Coroutine, Coroutines
from clusterctl.transport.link import Answer, Ask

Handler = Callable[[PeerSession, Any], Message | Coroutine[Any]]
# These promise nothing about the record, so they can be given while it cannot be written.
_HARMLESS = (
    *(Error, Spec, client.Status, client.Inspection, client.SharedFolder, client.Located, client.Data),
    *(client.Subject, client.TaskView, client.JobPage, client.TaskPage, client.OutputPage, client.DaemonRecord),
    *(client.Uploaded, client.FoundParent, client.TaskCall, client.Cleaned, Exchanged, Surveys, DeliveryPage),
)


class RequestDispatcher:
    """This answers questions, at once or when what they wait for has happened."""

    def __init__(
        self,
        sessions: Sessions,
        coroutines: Coroutines,
        for_clients: dict[type, Handler],
        for_nodes: dict[type, Handler],
        confine: Callable[[PeerSession, Message], object],
        log: Callable[[str], object],
    ) -> None:
        """`confine` may refuse each question of a client that has come with a node's key."""
        self._confine = confine
        self._log = log
        self._sessions = sessions
        self._handlers = for_clients | for_nodes
        self._from_clients = Vocabulary(*for_clients)
        self._from_nodes = Vocabulary(*for_nodes)
        self._coroutines = coroutines
        self._answers: list[tuple[PeerSession, int, Message]] = []

    def on_ask(self, session: PeerSession, ask: Ask) -> None:
        questions = (self._from_nodes if session.node else self._from_clients).decode(ask.question)
        if len(questions) != 1:
            raise Malformed("not one question")
        answering = self._coroutines.run(self._reply(session, ask.id, questions[0]))
        session.answering[answering] = None
        answering.then(lambda: session.answering.pop(answering))

    def send_answers(self, recorded: bool) -> None:
        """Send the answers that are ready, but hold back those that promise something while the turn is unrecorded."""
        answers, self._answers = self._answers, []
        for session, id, answer in answers:
            if recorded or isinstance(answer, _HARMLESS):
                self._sessions.send(session, Answer(id, encode([answer])))
            elif session.open:
                self._answers.append((session, id, answer))

    def _answer(self, session: PeerSession, question: Message) -> Coroutine[Message]:
        try:
            if session.proven and not session.node:
                self._confine(session, question)
            answer = self._handlers[type(question)](session, question)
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
        answer = yield from self._answer(session, question)
        self._answers.append((session, id, answer))
