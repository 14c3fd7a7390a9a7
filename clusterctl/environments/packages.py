"""A package is a tree: the files of a distribution, or of a part of a Python, by their paths from a prefix.

Its key depends on every byte and time, and so changes when Python compiles one more of its modules. Its identity comes
from its metadata, takes no hashing, and changes only with what was installed. Trees of one identity can stand in for
each other, so the one that nodes already have is not made again.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import File

SHEBANG = b"#!/usr/bin/env python3\n"
# A script names its Python in its first line, or, if that path is long or has spaces, in a line for the shell.
_SHEBANG = re.compile(rb"\A#!(?:/bin/sh\n'''exec' [^\n]*\n' '''|/[^\n]*/python[0-9.]*t?(?: -\w+)?)\n")
_HOOK = re.compile(r"-packages/[^/]*\.pth$")


class Member(NamedTuple):
    """One file or link of a package. Its name is its path from an environment's prefix."""

    name: str
    path: str = ""
    content: bytes | None = None  # It takes the place of the file's own.
    link: str = ""


class PackageContents(NamedTuple):
    """A package that has yet to be read. Its members are listed only if it has to be."""

    name: str
    version: str
    identity: object  # It changes whenever the content does.
    members: Callable[[], Iterable[Member]]
    watched: Sequence[str] = ()  # The time of one of these paths changes whenever the identity does.
    requires: Sequence[str] = ()  # This and the rest are as in `Package`.
    prefixed: Sequence[str] = ()
    origin: File | None = None


def portable(member: Member) -> Member:
    """Have a script use whichever Python is first on the PATH, which in a job is the job's."""
    if member.name.startswith("bin/") and member.content is None and not member.link:
        with open(member.path, "rb") as file:
            if match := _SHEBANG.match(start := file.read(2048)):
                return member._replace(content=SHEBANG + start[match.end() :] + file.read())
    return member


def is_metadata(name: str) -> bool:
    """Tell whether a member is read by any Python as it starts, or by whoever asks what is installed."""
    return ".dist-info/" in name or ".egg-info" in name or bool(_HOOK.search(name))
