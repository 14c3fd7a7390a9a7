"""Two processes can compare process ids and paths only if they run on the same machine."""

import contextlib
import functools
import os
import zlib


@functools.cache
def machine_id() -> int:
    """Give a number that processes share if they see one process table. It is never 0, and outlasts a reboot."""
    marks = [os.fsencode(os.uname().nodename)]
    with contextlib.suppress(OSError), open("/etc/machine-id", "rb") as file:
        marks.append(file.read())
    with contextlib.suppress(OSError):
        marks.append(os.readlink(b"/proc/self/ns/pid"))
    return zlib.crc32(b" ".join(marks)) + 1
