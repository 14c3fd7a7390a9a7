"""A command of `--pipe` has one input, which is its block of the stream."""

import contextlib
import os
from collections.abc import Iterator

from clusterctl.data import valuefile
from clusterctl.protocol.node import Attempt


@contextlib.contextmanager
def from_block(attempt: Attempt, scratch: str) -> Iterator[None]:
    """Make an attempt's block, if it has one, this process's stdin, for a command to inherit.

    It is copied, since a program that opens /dev/stdin anew would read the header of the value's own file.
    """
    if not attempt.inputs:
        yield
        return
    import tempfile  # Most runners have no use for it.

    [block], usual = attempt.inputs, os.dup(0)
    try:
        with tempfile.TemporaryFile(dir=scratch) as file:
            file.write(valuefile.read(block.path)[0] if block.value.key else block.value.data)
            file.seek(0)
            os.dup2(file.fileno(), 0)
        yield
    finally:
        os.dup2(usual, 0)
        os.close(usual)
