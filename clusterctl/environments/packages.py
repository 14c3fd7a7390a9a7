"""A package is a tree: the files of a distribution, or of a part of a Python, by their paths from a prefix.

Its key depends on every byte and time, and so changes when Python compiles one more of its modules. Its identity comes
from its metadata, takes no hashing, and changes only with what was installed. Trees of one identity can stand in for
each other, so the one that nodes already have is not made again.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import File, Package
from clusterctl.trees.entries import Block, blocks_in, files_in, manifest_of
from clusterctl.trees.fetch import Exchange
from clusterctl.trees.scan import Scanner
from clusterctl.trees.store import Store

SHEBANG = b"#!/usr/bin/env python3\n"
# A script names its Python in its first line, or, if that path is long or has spaces, in a line for the shell.
_SHEBANG = re.compile(rb"\A#!(?:/bin/sh\n'''exec' [^\n]*\n' '''|/[^\n]*/python[0-9.]*t?(?: -\w+)?)\n")
# A file whose content we have made has this time, so that a task's change to it shows.
_MADE_NS = 10**18


class Member(NamedTuple):
    """One file or link of a package. Its name is its path from an environment's prefix."""

    name: str
    path: str = ""
    content: bytes | None = None  # It takes the place of the file's own.
    link: str = ""


class Contents(NamedTuple):
    """A package that has yet to be read. Its members are listed only if it has to be."""

    name: str
    version: str
    identity: object  # It changes whenever the content does.
    members: Callable[[], Iterable[Member]]


def portable(member: Member) -> Member:
    """Have a script use whichever Python is first on the PATH, which in a job is the job's."""
    if member.name.startswith("bin/") and member.content is None and not member.link:
        with open(member.path, "rb") as file:
            if match := _SHEBANG.match(start := file.read(2048)):
                return member._replace(content=SHEBANG + start[match.end() :] + file.read())
    return member


def scan(contents: Contents, identity: str, scanner: Scanner) -> Package:
    """Make a package's tree, whose blocks the scanner then lends."""
    files = {member.name: _entry(portable(member), scanner) for member in contents.members()}.values()
    key, size = scanner.lent.add_bytes(manifest := manifest_of(files)), sum(file.size for file in files)
    return Package(contents.name, contents.version, key, size, identity, len(manifest))


def _entry(member: Member, scanner: Scanner) -> File:
    if member.link:
        return File(member.name, "", 0, link=member.link)
    if member.content is None:  # It keeps its time, since bytecode is valid only beside a source of the same age.
        return scanner.entry(member.path, os.stat(member.path))._replace(path=member.name, mode=None)
    executable = bool(member.path) and os.access(member.path, os.X_OK)
    return scanner.of_stream([member.content])._replace(path=member.name, executable=executable, modified_ns=_MADE_NS)


def put(store: Store, scanner: Scanner, packages: Sequence[Package]) -> None:
    """Add packages to a store on this machine. Raise `Unavailable` if it lacks what the scanner does too."""
    exchange = Exchange(lambda *_: None, scanner.lent, store)
    files = [file for each in packages for file in files_in(exchange.fetch_one(each.key, None))]
    lacking = store.lacking([*blocks_in(files), *(Block(each.key, each.list_size) for each in packages)])
    store.fill(lacking, exchange.fetch(lacking, None))
