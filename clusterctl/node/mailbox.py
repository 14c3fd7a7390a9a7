"""The mailbox gives runners room in the store, and brings each rank of a gang the messages of the rank before."""

import contextlib

from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.peers import Peers
from clusterctl.node.pool import RunnerHandle
from clusterctl.node.store import NodeStore
from clusterctl.protocol.ids import is_value_key
from clusterctl.protocol.node import Free
from clusterctl.protocol.runner import Reserve, StorePath, Want, Wrote
from clusterctl.protocol.stored import Error
from clusterctl.transport.transfers import PullFailed, Transfers


class Mailbox:
    """A collective's message is a blob in its sender's store, which is removed once the next rank has read it."""

    def __init__(self, name: str, store: NodeStore, transfers: Transfers, peers: Peers) -> None:
        self._name = name
        self._store = store
        self._transfers = transfers
        self._peers = peers
        self._wanted: dict[str, RunnerHandle] = {}
        self._last: dict[RunnerHandle, str] = {}  # Each is reading this message, until it asks for the next.

    def on_reserve(self, runner: RunnerHandle, attempt: LocalAttempt, reserve: Reserve) -> None:
        if is_value_key(reserve.key):
            attempt.reserved = (*attempt.reserved, reserve.key)
        try:
            runner.order(StorePath(str(self._store.reserve(*reserve))))
        except OSError as error:
            runner.order(StorePath("", Error("unavailable", "ClusterUnavailable", str(error), "node")))

    def on_wrote(self, wrote: Wrote) -> None:
        with contextlib.suppress(OSError):  # Its file has gone, which whoever wants it will be told.
            self._store.add(wrote.key)
        self._transfers.offer(wrote.key)
        self._hand_over(wrote.key)

    def on_want(self, runner: RunnerHandle, attempt: LocalAttempt, want: Want) -> None:
        self._store.discard(self._last.pop(runner, ""))
        if attempt.aborted:
            runner.order(StorePath("", attempt.aborted))
            return
        self._wanted[want.key] = runner
        if want.key in self._store.held:
            self._hand_over(want.key)
        elif want.peer.name != self._name:
            self._transfers.pull(want.key, [want.peer], lambda failure: self._on_pulled(want, failure), wait=True)

    def interrupt(self, runner: RunnerHandle, error: Error | None) -> None:
        """End any wait of a runner whose attempt is over, or must end with this error."""
        self._last.pop(runner, None)
        for key in [key for key, waiting in self._wanted.items() if waiting is runner]:
            del self._wanted[key]
            self._transfers.cancel(key.__eq__)
            runner.order(StorePath("", error))

    def _on_pulled(self, want: Want, failure: PullFailed | None) -> None:
        if failure is None:
            self._peers.send(want.peer, Free([want.key]))
            self._hand_over(want.key)
        elif runner := self._wanted.pop(want.key, None):
            runner.order(_cannot_take(failure.error or f"{want.peer.name} no longer has it"))

    def _hand_over(self, key: str) -> None:
        if runner := self._wanted.pop(key, None):
            self._last[runner] = key
            path = self._store.find(key)
            runner.order(StorePath(str(path)) if path else _cannot_take(f"{self._name} no longer has it"))


def _cannot_take(why: object) -> StorePath:
    return StorePath("", Error("unavailable", "PeerFailed", f"cannot take a rank's data: {why}", "node"))
