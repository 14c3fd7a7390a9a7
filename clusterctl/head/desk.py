"""Answering questions, at once or when what they wait for has happened."""

import sqlite3
from collections.abc import Callable, Generator
from typing import Any

from clusterctl.head.switchboard import Session, Switchboard
from clusterctl.protocol.chores import Chore, Refusal, unavailable
from clusterctl.protocol.codec import Malformed, Message, Vocabulary, encode
from clusterctl.protocol.links import Answer, Ask
from clusterctl.protocol.questions import Inspection, Located, Status, Surveyed
from clusterctl.protocol.work import Error

Clerk = Callable[[Session, Any], Message | Chore[Any]]
# These promise nothing about the record, so they can be given while it cannot be written.
_HARMLESS = (Error, Status, Inspection, Surveyed, Located)


class Desk:
    def __init__(self, switchboard: Switchboard, for_clients: dict[type, Clerk], for_nodes: dict[type, Clerk]) -> None:
        self._switchboard = switchboard
        self._clerks = for_clients | for_nodes
        self._vocabularies = Vocabulary(*for_clients), Vocabulary(*for_nodes)
        self._waiting: list[tuple[Session, int, Chore[Message]]] = []
        self._answers: list[tuple[Session, int, Message]] = []

    def on_ask(self, session: Session, ask: Ask) -> None:
        questions = self._vocabularies[bool(session.node)].decode(ask.question)
        if len(questions) != 1:
            raise Malformed("not one question")
        self._step(session, ask.id, self._answer(session, questions[0]))

    def step(self) -> bool:
        """Whether any question is still open."""
        waiting, self._waiting = self._waiting, []
        for session, id, chore in waiting:
            if session.open:
                self._step(session, id, chore)
            else:
                chore.close()
        return bool(self._waiting)

    def send_answers(self, recorded: bool) -> None:
        answers, self._answers = self._answers, []
        for session, id, answer in answers:
            if recorded or isinstance(answer, _HARMLESS):
                self._switchboard.send(session, Answer(id, encode([answer])))
            elif session.open:
                self._answers.append((session, id, answer))

    def _answer(self, session: Session, question: Message) -> Chore[Message]:
        try:
            answer = self._clerks[type(question)](session, question)
            return (yield from answer) if isinstance(answer, Generator) else answer
        except Refusal as refusal:
            return refusal.error
        except (OSError, sqlite3.OperationalError) as error:
            return unavailable(f"the head cannot use its disk: {error}").error

    def _step(self, session: Session, id: int, chore: Chore[Message]) -> None:
        try:
            next(chore)
        except StopIteration as stop:
            self._answers.append((session, id, stop.value))
        else:
            self._waiting.append((session, id, chore))
