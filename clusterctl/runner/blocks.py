"""A command of `--pipe` reads its one input, a block of the stream, and what it writes to stdout is its value.

As printed output, that would pass through the node and the head and stay in the record, which would take most of the
time and all of the disk. A value is read where it lies, and freed once it has been shown.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from clusterctl.base.limits import MIB
from clusterctl.data import valuefile
from clusterctl.protocol.node import Input
from clusterctl.protocol.stored import Spec

# A value passes through memory, so more than this is printed instead.
_VALUE_BYTES = 256 * MIB


def run_on(block: Input, spec: Spec, command: Callable[[], object]) -> object:
    """Run the command, which gives its exit status or None. Its stdout is printed unless it is given as the value."""
    with _nameless_file() as stdin, tempfile.TemporaryFile() as stdout:
        # It is copied, since a program that opens /dev/stdin anew would read the header of the value's own file.
        stdin.write(valuefile.read(block.path)[0] if block.value.key else block.value.data)
        stdin.seek(0)
        try:
            with _in_place_of(0, stdin), _in_place_of(1, stdout):
                status = command()
            # Only what is printed has its secrets masked.
            if status is None and not spec.secrets and stdout.seek(0, os.SEEK_END) <= _VALUE_BYTES:
                stdout.seek(0)
                return stdout.read()
        except Exception:
            _print(stdout)
            raise
        _print(stdout)
        return status


def _print(file: IO[bytes]) -> None:
    file.seek(0)
    with open(1, "wb", closefd=False) as stdout:
        shutil.copyfileobj(file, stdout)


def _nameless_file() -> IO[bytes]:
    return open(os.memfd_create("block"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


@contextlib.contextmanager
def _in_place_of(descriptor: int, file: IO[bytes]) -> Iterator[None]:
    """Make the file one of this process's standard streams, for a command to inherit."""
    usual = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(usual, descriptor)
        os.close(usual)
