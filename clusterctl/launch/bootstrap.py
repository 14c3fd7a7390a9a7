"""A host with no Python that will do is sent one, through nothing but its shell and tar."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.environments import pythons
from clusterctl.environments.installations import Installation, this_interpreter
from clusterctl.environments.packages import portable
from clusterctl.environments.pythons import Python
from clusterctl.environments.uv import Unobtainable, digest
from clusterctl.launch import wheels
from clusterctl.launch.agent_client import AgentClient
from clusterctl.launch.bundles import LIBRARIES, write_tar
from clusterctl.protocol.stored import Platform

# These commands unpack an archive from stdin, and keep it if its Python works. The rest of an archive that tar gives up
# on is read all the same, or the shell would take it for commands.
_RECEIVE = """
    partial="$bundles/.{unique}"; target="$bundles/{name}"; trial='import ctypes, sqlite3, ssl, zlib';
    unpack() {{ (umask 77; mkdir -p "$partial") && tar -xof - -C "$partial"; set -- $?; cat >/dev/null; return $1; }};
    say receiving;
    if problem=$({{ head -c {size} | unpack && "$partial/bin/python3" -c "$trial"; }} 2>&1 <&3); then
        problem=;
        "$target/bin/python3" -c "$trial" 2>/dev/null || {{ rm -rf "$target"; mv "$partial" "$target"; }};
    else
        problem=${{problem:-it does not start}};
    fi;
    rm -rf "$partial"; say received "$problem"
"""
# Hosts that start together then fetch one Python between them.
_fetching = threading.Semaphore()


def platform_of(words: str) -> Platform:
    """Read what a shell has said of its host: the system, the machine, and the version of glibc or of macOS."""
    system, machine, *release = words.split()
    libc = "macos" if system == "Darwin" else "glibc" if release[:1] == ["glibc"] else "musl"
    return Platform("cpython", sys.version_info.minor, "", machine, libc, release[-1] if release else "1.2")


def send_python(client: AgentClient, host: Platform, cache: Path) -> str:
    """Send Pythons until one works there. Return its path, as a word for the host's shell."""
    step, problem = client.step, ""
    try:
        for python in _candidates(client, host, cache):
            step.begin("sending Python")
            name = f"python3.{python.platform.minor}-{digest([each[:3] for each in python.packages])}"
            with tempfile.TemporaryFile() as archive:
                write_tar((portable(member) for each in python.packages for member in each.members()), archive)
                commands = _RECEIVE.format(unique=os.urandom(6).hex(), name=name, size=archive.tell())
                client.run_in_shell(" ".join(commands.split()), "receiving")
                archive.seek(0)
                while chunk := archive.read(CHUNK_BYTES):
                    client.write(chunk)
            if not (problem := client.expect("received")):
                return f'"$bundles"/{name}/bin/python3'
    except Unobtainable as error:
        problem = f"{problem}\n{error}".strip()
    advice = "Name one with --python PATH, or load one with --setup."
    raise step.failure(f"it needs a Python 3.11 or later, and could not be given one: {problem}\n{advice}")


def _candidates(client: AgentClient, host: Platform, cache: Path) -> Iterator[Python]:
    if copy := pythons.copy_of(this_interpreter(), host, libraries=None):
        conda, installed = copy.conda, Installation(this_interpreter().path).metadata
        owners = filter(None, (conda.owner(installed[name]) for name in LIBRARIES & installed.keys())) if conda else ()
        libraries = [conda.contents(name) for name in conda.closure(owners)] if conda else []
        yield copy._replace(packages=list({each.name: each for each in (*copy.packages, *libraries)}.values()))
    client.step.begin("fetching Python")
    with client.step.holding(_fetching):
        fetched = pythons.fetch(f"3.{host.minor}", host, cache / "pythons", wheels.runner(client.step))
    yield fetched
