"""A client's connection to the head, which has a thread of its own.

ZeroMQ's sockets belong to one thread, and the head must hear from a client even while its caller computes. So callers
only queue questions and wait on a `Reply`. The thread never blocks, and never runs a user's code.

A connection outlasts its head. After a gap it dials again, says what it waits for, and repeats what the head had not
confirmed. Every question gets exactly one answer, which is an `Error` once the connection is `lost` for good.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from clusterctl.base.limits import RECONNECT_SECONDS
from clusterctl.client.address import HeadAddress
from clusterctl.client.blobs import Blob, BlobChannel, Download, small_content, temporary_space
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import (
    OtherRelease,
)
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import ANSWERS, ClientHello, JobClosed, Settled, Upload
from clusterctl.protocol.codec import Message, Vocabulary
from clusterctl.protocol.leases import Claimed, Recall
from clusterctl.protocol.node import Peer, Printed
from clusterctl.protocol.stored import HEAD, Error
from clusterctl.protocol.trees import CHANGED, Delivered, Offer
from clusterctl.transport.link import Uplink
from clusterctl.transport.loop import EventLoop, Socket
from clusterctl.trees.entries import Block
from clusterctl.trees.fetch import Origin, Unavailable
from clusterctl.trees.lent import BlockSource

if TYPE_CHECKING:
    from clusterctl.trees.scan import Scanner

T = TypeVar("T")
PING_SECONDS = 0.5
_ANSWERS = Vocabulary(*ANSWERS)


class ConnectionListener(Protocol):
    """What a connection tells a client's job, on the connection's thread."""

    def before_blocking(self) -> None:
        """Unlike the rest, this is called on a thread that is about to wait for the connection's."""

    def greet(self) -> ClientHello: ...

    def on_message(self, message: Message) -> None: ...

    def on_turn(self, uplink: Uplink) -> None:
        """Send what is queued. Raising `ClusterUnavailable` ends the connection."""

    def on_answer(self) -> None:
        """Act on the messages so far, since an answer that came after them is about to be passed on."""

    def on_lost(self, error: ClusterUnavailable) -> None: ...


class Reply:
    """The answer to a question that is on its way."""

    def __init__(self) -> None:
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.put = self._answers.put

    def is_ready(self) -> bool:
        return not self._answers.empty()

    def get(self, timeout: float | None = None) -> Message:
        """Wait for the answer, which may be an `Error`. After a `TimeoutError` it can be waited for again."""
        try:
            return self._answers.get(timeout=None if timeout is None else max(0, timeout))
        except queue.Empty:
            raise TimeoutError from None


def expected(answer: Message, kind: type[T]) -> T:
    """Give an answer of that kind, or raise the refusal that came instead."""
    if isinstance(answer, Error):
        from clusterctl.client.failures import exception_for

        raise exception_for(answer)
    assert isinstance(answer, kind)
    return answer


class Connection:
    """Questions, blobs and trees for the head, from any thread."""

    def __init__(self, address: HeadAddress, patient: bool = False) -> None:
        """If `patient`, a head that has crashed is waited for from the start, as it would be later."""
        if address.folder:
            address.folder.check_release()
        if not address.has_head() and not (patient and address.is_resumable()):
            raise address.absence()
        self.address = address
        self.lost: ClusterUnavailable | None = None
        self._listener: ConnectionListener | None = None
        self._loop = EventLoop()
        self.wake = self._loop.wake
        self._blobs = BlobChannel(self._loop)
        self.holder = self._blobs.name
        near = address.folder is not None
        self._uplink = Uplink(self._loop, self._dial, self._greet, PING_SECONDS, _ANSWERS, near)
        self.has_news = False  # Its job may have written files that have yet to be fetched to where the client is.
        self._uplink.expect({Delivered: self._on_delivered})
        self._waiting: dict[object, Callable[[Any], object]] = {}
        self._lock = threading.RLock()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="clusterctl connection", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def listen(self, listener: ConnectionListener) -> None:
        """Serve a job that has just been opened."""
        with self._lock:
            self._uplink.expect(dict.fromkeys((Settled, Printed, JobClosed, Claimed, Recall), listener.on_message))
            self._listener = listener

    def close(self) -> None:
        self._closing = True
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    # Questions.

    def ask(self, question: Message, kind: type[T], timeout: float | None = None) -> T:
        """Wait for the answer. A refusal is raised, and so is `TimeoutError`."""
        return expected(self.begin(question).get(timeout), kind)

    def begin(self, question: Message) -> Reply:
        """Ask now, and wait later."""
        if self._listener:
            self._listener.before_blocking()
        reply = Reply()
        self.request(question, reply.put)
        return reply

    def request(self, question: Message, then: Callable[[Any], object]) -> None:
        """Ask without waiting. `then` must not block."""

        def send(receive: Callable[[Message], None]) -> None:
            if self._listener:  # The question may be about calls that it has yet to send.
                self._listener.on_turn(self._uplink)
            self._uplink.ask(question, receive)

        self._on_thread(send, then)

    # Blobs.

    def upload(self, blobs: Mapping[str, Blob]) -> None:
        """Return once the head has those blobs. Small ones go with the question."""
        contents = [small_content(blob) for blob in blobs.values()]
        self._blobs.offered.update(blobs)
        try:
            self.ask(Upload(self.holder, list(blobs), contents), Ok)
        finally:
            for key in blobs:
                self._blobs.offered.pop(key, None)

    def download(self, key: str, timeout: float | None = None) -> Download | None:
        """Pull a blob from the head. Give None if the head did not deliver it, and raise if it cannot be stored."""
        with temporary_space():
            reply, download = Reply(), Download()
            self._on_thread(lambda receive: self._blobs.pull(key, download, lambda each: receive((each,))), reply.put)
            try:
                answer = reply.get(timeout)
            finally:
                self._loop.soon(lambda: self._blobs.forget(download))
            if isinstance(answer, Error):
                return None
            [failure] = answer
            if failure and failure.error:
                raise failure.error
            return None if failure else download

    # Trees.

    def offer(self, scanner: "Scanner", trees: Sequence[str], blocks: Sequence[str] = ()) -> None:
        """Return once the head has those trees and lone blocks. Raise `Unavailable` if the scanner's will not do."""
        with self._blobs.exchange.lending(scanner.lent):
            given = scanner.small_blocks([*trees, *blocks])
            answer = self.begin(Offer(self.holder, trees, blocks, given)).get()
        if isinstance(answer, Error) and answer.type == CHANGED:
            raise Unavailable(", ".join(trees))
        expected(answer, Ok)

    def fetch(self, blocks: Iterable[Block], *also: BlockSource) -> Iterator[bytes]:
        """Yield those blocks from the head, unless those sources have them."""
        return self._blobs.exchange.fetch(blocks, Origin(Peer(HEAD), lambda: self.lost), *also)

    # The connection's thread.

    def _on_thread(self, start: Callable[[Callable[[Message], None]], object], then: Callable[[Any], object]) -> None:
        """Have the thread start something. `then` gets its outcome, or an `Error` if the connection is lost first."""
        ticket = object()

        def receive(answer: Message) -> None:
            if self._listener:
                self._listener.on_answer()
            self._waiting.pop(ticket)(answer)

        with self._lock:
            if self.lost:
                then(_as_answer(self.lost))
            else:
                self._waiting[ticket] = then
                self._loop.soon(lambda: start(receive))

    def _dial(self, identity: bytes) -> Socket:
        self._blobs.dial(self.address.dial)
        return self.address.dial(self._loop, identity)

    def _on_delivered(self, _: Delivered) -> None:
        self.has_news = True

    def _greet(self) -> ClientHello:
        if self._listener is None:
            return ClientHello(0)
        self.has_news = True  # A `Delivered` may have been lost in the gap.
        return self._listener.greet()

    def _run(self) -> None:
        lost = ClusterUnavailable("the connection to the cluster has been closed")
        try:
            self._serve()
        except ClusterUnavailable as error:
            lost = error
        except Exception as error:
            lost = ClusterUnavailable(f"the connection to the cluster failed: {error!r}")
            raise
        finally:
            with self._lock:
                self.lost = lost
            if self._listener:
                self._listener.on_lost(lost)
            for then in self._waiting.values():
                then(_as_answer(lost))
            self._loop.close()

    def _serve(self) -> None:
        uplink = self._uplink
        silence, before = 0.0, time.monotonic()
        while not self._closing:
            if self._listener:
                self._listener.on_turn(uplink)
            now = time.monotonic()
            uplink.flush(now)
            self._blobs.tick()
            # Time in which this process was itself stopped does not count against the head.
            silence = 0.0 if uplink.heard == now else silence + min(now - before, 2 * PING_SECONDS)
            before = now
            if silence > 1.5 * PING_SECONDS or uplink.is_refused:
                self._check(silence)
                if self.address.trouble:  # Nor does time in which its machine is out of reach, as from a train.
                    silence = min(silence, 2 * PING_SECONDS)
            self._loop.turn(PING_SECONDS)

    def _check(self, silence: float) -> None:
        """Raise if a silent head is not worth waiting for."""
        address = self.address
        if self._uplink.is_refused:
            raise OtherRelease(address.name)
        if not address.has_head():
            if not address.is_resumable() or silence > RECONNECT_SECONDS:
                raise address.absence()
        elif silence > RECONNECT_SECONDS:
            problem = f"has not answered for {RECONNECT_SECONDS:.0f} s"
            raise ClusterUnavailable(f"the head of cluster {address.name} {problem}")


def _as_answer(lost: ClusterUnavailable) -> Error:
    return Error("unavailable", "ClusterUnavailable", str(lost), "client")
