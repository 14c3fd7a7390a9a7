"""Messages between members that may be lost: the ring's, and bulk transfers. The head relays them unopened."""

from collections.abc import Sequence
from typing import NamedTuple

import zmq

from clusterctl.protocol.codec import Malformed, Message, Vocabulary, encode, pack, unpack
from clusterctl.protocol.links import POST, VERSION
from clusterctl.protocol.messages import Chunk, Fetch, Free, Knock, Missing, Token, Took

PREFIX = bytes([VERSION, POST])
BULK = b"+bulk"  # A node's second socket to the head has the identity of its first, and this.
_CONTENTS = Vocabulary(Token, Took, Knock, Fetch, Chunk, Missing, Free)
Data = bytes | memoryview


class Post(NamedTuple):
    to: str
    sender: str
    content: bytes

    def open(self) -> Message:
        messages = _CONTENTS.decode(self.content)
        if len(messages) != 1:
            raise Malformed("a post holds one message")
        return messages[0]


def wrap(to: str, sender: str, message: Message, data: Data = b"") -> list[Data]:
    return [PREFIX + pack(Post(to, sender, encode([message]))), data]


def unwrap(frames: Sequence[zmq.Frame]) -> tuple[Post, Data]:
    if len(frames) != 2 or not frames[0].bytes.startswith(PREFIX):
        raise Malformed("not a post")
    return unpack(frames[0].bytes[len(PREFIX) :], Post), frames[1].buffer
