"""A command of `--pipe` has one input, which is its block of the stream."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from clusterctl.data import valuefile
from clusterctl.protocol.node import Attempt


@contextlib.contextmanager
def from_block(attempt: Attempt) -> Iterator[None]:
    """Make an attempt's block, if it has one, this process's stdin, for a command to inherit.

    It is copied, since a program that opens /dev/stdin anew would read the header of the value's own file.
    """
    if not attempt.inputs:
        yield
        return
    [block], usual = attempt.inputs, os.dup(0)
    try:
        with _nameless_file() as file:
            file.write(valuefile.read(block.path)[0] if block.value.key else block.value.data)
            file.seek(0)
            os.dup2(file.fileno(), 0)
        yield
    finally:
        os.dup2(usual, 0)
        os.close(usual)


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("block"), "w+b")
    import tempfile  # Most runners should not wait for this.

    return tempfile.TemporaryFile()
