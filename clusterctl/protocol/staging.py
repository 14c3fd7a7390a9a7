"""Where an attempt writes its output until it is accepted."""

import os
import zlib

NAME_MAX_BYTES = 255
# Room is kept for any 64-bit number, so that a stand-in for the attempt can be replaced later.
_ATTEMPT_BYTES = 20
_PREFIX = ".attempt"


def staging_path(path: str, attempt: str) -> str:
    """A hidden name beside `path`. It ends as `path` does, since programs choose a format by the extension."""
    folder, name = os.path.split(path.rstrip("/"))
    room = NAME_MAX_BYTES - len(_PREFIX) - _ATTEMPT_BYTES - len("-")
    if len(encoded := os.fsencode(name)) > room:
        checksum = f"{zlib.crc32(encoded):08x}"  # Keeps apart the names that differ only in what is cut.
        name = name[-room:]
        while len(os.fsencode(checksum + name)) > room:
            name = name[1:]
        name = checksum + name
    return os.path.join(folder, f"{_PREFIX}{attempt}-{name}")
