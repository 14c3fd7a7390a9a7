"""The programs in the user's own folders of the PATH, such as ~/bin, follow a job. The system's are the host's."""

import os
import re
import stat
from collections.abc import Container, Iterator
from typing import NamedTuple

from clusterctl.data.outputs import is_within
from clusterctl.environments.installations import names_in
from clusterctl.environments.packages import Member, PackageContents
from clusterctl.protocol.stored import Platform
from clusterctl.trees.entries import describe

# WSL puts Windows' own folders on the PATH, from drives such as /mnt/c.
_SYSTEMS = re.compile(r"/(usr(?!/src/)|s?bin|lib\w*|etc|dev|proc|sys|snap|System|Library|mnt/[a-z])(/|$)")
# A script may load these from beside itself.
_HELPERS = (".sh", ".bash", ".py", ".pl", ".pm", ".R", ".awk")
_PYTHON = re.compile(r"python[0-9.]*t?")


class Program(NamedTuple):
    """One program, by its path in the job's environment. It has no contents if the host could not run it."""

    name: str
    contents: PackageContents | None


def is_systems(path: str) -> bool:
    return bool(_SYSTEMS.match(path))


def users_folders(path: str, project: str) -> list[str]:
    """Give the folders of a PATH that are the user's own.

    Those in the project go with that, unless they are conda's.
    """
    folders = []
    for folder in dict.fromkeys(map(os.path.normpath, path.split(os.pathsep))):
        if folder.startswith("/") and not is_systems(folder) and os.path.isdir(folder):
            is_own = os.stat(folder).st_uid == os.getuid() and not (project and is_within(folder, project))
            if is_own or os.path.isdir(f"{folder}/../conda-meta"):
                folders.append(folder)
    return folders


def programs_in(folder: str, copy: str, installed: Container[str], own: Platform, host: Platform) -> Iterator[Program]:
    """Describe a folder's programs, less Pythons and the scripts of the packages that are `installed`."""
    is_alike = (own.machine, own.libc) == (host.machine, host.libc)
    for name in names_in(folder):
        try:
            found = os.stat(path := f"{folder}/{name}")
            is_helper = name.endswith(_HELPERS) and copy != "bin"
            if not (stat.S_ISREG(found.st_mode) and (is_helper or os.access(path, os.X_OK))) or _PYTHON.fullmatch(name):
                continue
            with open(path, "rb") as file:
                is_script = is_helper or file.read(2) == b"#!"
        except OSError:
            continue
        if is_script and f"bin/{name}" in installed:
            continue
        member = Member(f"{copy}/{name}", path)
        # A version manager's shims only lead to the rest of its installation.
        can_go = (is_script or is_alike) and os.path.basename(folder) != "shims"
        identity = member, found.st_size, found.st_mtime_ns
        contents = PackageContents(
            name, "", identity, members=[member].copy, watched=[path], origin=describe(path, found)
        )
        yield Program(member.name, contents if can_go else None)
