"""A head elsewhere gets the content of stand-ins from any client that is waiting on the submitter's machine."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from clusterctl.head.blocks import HeadBlocks
from clusterctl.protocol.answers import Ok, unavailable
from clusterctl.protocol.stored import File, Spec
from clusterctl.protocol.trees import Attend, Supply, Wanted
from clusterctl.transport.coroutines import Coroutine, Future, News

# A submitter counts as there for this long after it was last heard of, as between `submit --detach` and `wait`.
_GRACE_SECONDS = 10.0
_LEFT = (
    "it is only on the machine that submitted the job, and no command is waiting there\n"
    "Send it ahead with --send, or keep `clusterctl wait` running."
)


class _ContentRequest(NamedTuple):
    submitter: str
    paths: Sequence[str]
    tree: Future[str]


class Submitters:
    """The clients that attend, and what is wanted of them."""

    def __init__(self, blocks: HeadBlocks) -> None:
        self._blocks = blocks
        self._news = News()
        self._ids = itertools.count(time.time_ns())
        self._wants: dict[int, _ContentRequest] = {}
        self._attending: Counter[str] = Counter()
        self._heard: dict[str, float] = {}

    def is_there(self, submitter: str) -> bool:
        is_recent = time.monotonic() - self._heard.get(submitter, -_GRACE_SECONDS) < _GRACE_SECONDS
        return is_recent or self._attending[submitter] > 0

    def on_delivery(self, submitter: str) -> None:
        self._news.tell([submitter])

    def attend(self, question: Attend, last_delivery: Callable[[int], int]) -> Coroutine[Wanted]:
        submitter, job, after, supplied = question
        self._attending[submitter] += 1
        try:
            while True:
                serial = last_delivery(job)
                for id, want in self._wants.items():
                    if id > supplied and want.submitter == submitter:
                        return Wanted(id, want.paths, serial)
                if serial > after:
                    return Wanted(0, (), serial)
                yield from self._news.of(submitter).wait()
        finally:
            self._attending[submitter] -= 1
            self._heard[submitter] = time.monotonic()

    def supply(self, question: Supply) -> Ok:
        if want := self._wants.get(question.id):
            want.tree.set(question.tree or unavailable(question.problem))
        return Ok()

    def ask_for(self, spec: Spec, paths: Sequence[str]) -> Coroutine[Sequence[File]]:
        """Give those of the files that the submitter has. All its clients are asked, since any may have ended."""
        submitter, id, began = spec.environment.submitter, next(self._ids), time.monotonic()
        want = self._wants[id] = _ContentRequest(submitter, paths, Future())
        self._news.tell([submitter])
        try:
            while not want.tree.done:
                if not self.is_there(submitter) and time.monotonic() - began > _GRACE_SECONDS:
                    raise unavailable(_LEFT)
                yield
        finally:
            del self._wants[id]
        self._blocks.made.setdefault(spec.family, set()).add(tree := (yield from want.tree.wait()))
        return (yield from self._blocks.storing(lambda: self._blocks.tree(tree)))
