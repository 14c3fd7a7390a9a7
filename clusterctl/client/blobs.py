"""Moving blobs between a client and the head, by the same pulled transfers as between nodes."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.errors import ClusterUnavailable
from clusterctl.protocol.client import CLIENT_PREFIX
from clusterctl.protocol.codec import Malformed, Message
from clusterctl.protocol.node import BlobMissing, Chunk, Fetch, Peer
from clusterctl.protocol.stored import HEAD
from clusterctl.protocol.trees import GivePieces, Pieces
from clusterctl.transport import sockets
from clusterctl.transport.link import BULK, unwrap, wrap
from clusterctl.transport.loop import EventLoop, Socket
from clusterctl.transport.transfers import PullFailed, Transfers
from clusterctl.trees.fetch import BlockExchange

_SMALL_BYTES = CHUNK_BYTES // 2


class FileRange:
    """A part of a file that is read only as it is asked for, so it may be larger than memory."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        self._file.seek(self._start + start)
        data = self._file.read(stop - start)
        if len(data) != stop - start:
            raise OSError("the file has shrunk")
        return data


Blob = Sequence[bytes | memoryview | FileRange]  # Its content is these pieces, one after the other.


class Download:
    """A store for `Transfers` that holds one blob, in a file that has no name and so leaves nothing behind."""

    def __init__(self) -> None:
        import tempfile

        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.path = Path(f"/dev/fd/{self._file.fileno()}")

    def find(self, key: str) -> None:
        return None

    def reserve(self, key: str, size: int) -> Path:
        return self.path

    def add(self, key: str) -> None:
        pass

    def discard(self, key: str) -> None:
        pass

    def __del__(self) -> None:
        self._file.close()  # Until the transfer too has let go, the number must not go to another file.


class BlobChannel:
    """A client's socket for transfers. Apart from `offered` and `exchange`, only the connection's thread uses it."""

    def __init__(self, loop: EventLoop) -> None:
        self.name = CLIENT_PREFIX + os.urandom(8).hex()
        self.offered: dict[str, Blob] = {}  # The head may pull these.
        self.exchange = BlockExchange(lambda _, message: loop.soon(lambda: self._send(message)))
        self._loop = loop
        self._socket: Socket | None = None
        self._downloads: dict[Download, Transfers] = {}

    def dial(self, connect: Callable[[EventLoop, bytes], Socket]) -> None:
        if self._socket:
            self._loop.ignore(self._socket)
            self._socket.close()
        self._socket = connect(self._loop, self.name.encode() + BULK)
        self._loop.watch(self._socket, self._receive)

    def pull(self, key: str, download: Download, then: Callable[[PullFailed | None], object]) -> None:
        """Pull a blob from the head, and call back when it has arrived or failed."""
        transfers = self._downloads[download] = Transfers(download, lambda _, ask: self._send(ask), time.monotonic)
        transfers.pull(key, [Peer(HEAD)], then)

    def forget(self, download: Download) -> None:
        """Let go of a download, whether or not it has finished."""
        if transfers := self._downloads.pop(download, None):
            transfers.cancel(lambda _: True)

    def tick(self) -> None:
        for transfers in self._downloads.values():
            transfers.tick()

    def _send(self, message: Message, data: bytes | memoryview = b"") -> None:
        assert self._socket is not None
        sockets.send(self._socket, *wrap(HEAD, self.name, message, data))

    def _receive(self) -> None:
        assert self._socket is not None
        for frames in sockets.drain(self._socket):
            try:
                datagram, data = unwrap([frame.buffer for frame in frames])
                message = datagram.open()
            except Malformed:
                continue
            if isinstance(message, Fetch):
                self._serve(message)
            elif isinstance(message, GivePieces | Pieces):
                self.exchange.receive(message, data, self._send, self._loop)
            else:
                for transfers in self._downloads.values():
                    transfers.receive(message, data, HEAD, self._send)

    def _serve(self, request: Fetch) -> None:
        try:
            blob = self.offered[request.key]
            data = _read(blob, request.offset, min(request.length, CHUNK_BYTES))
        except (KeyError, OSError, ValueError):  # An upload that was interrupted has closed its file.
            self._send(BlobMissing(request.key))
        else:
            self._send(Chunk(request.key, request.offset, sum(map(len, blob))), data)


@contextlib.contextmanager
def temporary_space() -> Iterator[None]:
    """Blame the temporary folder for a lack of room, since blobs pass through it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        from tempfile import gettempdir

        advice = "Free some space there, or set TMPDIR to a folder that has room."
        raise ClusterUnavailable(
            f"cannot write a temporary file in {gettempdir()}: {error.strerror}\n{advice}"
        ) from None


def small_content(blob: Blob) -> bytes | None:
    """Give a blob's content, if that is quicker to send at once than to have it pulled."""
    return b"".join(piece[:] for piece in blob) if sum(map(len, blob)) <= _SMALL_BYTES else None


def _read(blob: Blob, offset: int, length: int) -> bytes | memoryview:
    """Give a stretch of a blob, without copying it if it lies within one piece."""
    found = []
    for piece in blob:
        if offset < len(piece) and offset + length > 0:
            found.append(piece[max(0, offset) : offset + length])
        offset -= len(piece)
    return found[0] if len(found) == 1 else b"".join(found)
