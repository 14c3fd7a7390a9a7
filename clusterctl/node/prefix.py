"""A prefix is a job's environment on a node's disk: a Python, packages and programs.

Most of an environment is never imported, but a search for a job's imports would miss some. So every package appears to
be there, and none is fetched before a task touches it. A package that the host has is there as hard links, since a
binary finds other packages' libraries from its real path. Of any other there is its metadata, and a stand-in for each
further file, so that every listing is right. When the tracer holds an `open` of a stand-in (`node/tracer.py`), the
package is fetched with those that it requires, and takes the stand-ins' places. A function's runner in such a prefix is
traced from its very start, since a `.pth` file may import anything.

A prefix serves one job at a time, so one job's `pip install` never reaches another. The next may have it only if it is
still as it was made. Everything here blocks, and any thread may call it.
"""

import contextlib
import os
import re
import shlex
import shutil
import stat
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from clusterctl.base.files import link_or_copy, remove, stamp
from clusterctl.environments.installations import normalised
from clusterctl.environments.packages import is_metadata
from clusterctl.node.packages import Packages, with_retries
from clusterctl.node.stand_ins import Unfilled, make_hole
from clusterctl.protocol.stored import Build, File, Package
from clusterctl.trees.checkout import Checkout, make_folders, write_file
from clusterctl.trees.entries import blocks_in

# This takes the place of a program of the user's that the host cannot run. It speaks once for each runner.
_HOSTS_OWN = """#!/bin/sh
name=${{0##*/}}
if ! own=$(PATH={path}; unalias -a; command -v "$name"); then
    echo "clusterctl: your $name needs an interpreter or libraries that this host lacks, and it has none of its own" >&2
    exit 127
fi
if mkdir {notes}/"$CLUSTERCTL_RUNNER-$CLUSTERCTL_JOB-$name" 2>/dev/null; then
    log=/proc/$CLUSTERCTL_RUNNER/fd/2
    [ -w "$log" ] || log=/dev/stderr
    echo "clusterctl: this host cannot run your $name, so its own is used" >>"$log"
fi
exec "$own" "$@"
"""
_SizeAndTime = tuple[int, int]


class Prefix:
    """The files of one build, at `path`. The host's own programs are on the `host_path`."""

    def __init__(self, path: Path, key: object, build: Build, packages: Packages, host_path: str) -> None:
        self.path = path
        self.key = key
        self.build = build
        self.places = [(home, os.path.normpath(path / folder)) for home, folder in build.places]
        self.software = ""  # The key under which the head serves its packages, which is its present job's.
        self.family = self.made_ns = 0
        self.is_changed = False
        self.uses = self.checked_uses = 0  # How often it has been given work: by now, and when its last check began.
        self.stand_ins: dict[int, tuple[Package, _SizeAndTime]] = {}  # By inode.
        self._absent: dict[Package, dict[str, int]] = {}  # Packages yet to come, with their stand-ins' inodes.
        self._made: dict[str, _SizeAndTime] = {}  # Each file as the node has left it.
        self._packages = packages
        self._host_path = host_path
        self._lock = threading.Lock()

    @property
    def is_whole(self) -> bool:
        return not self._absent

    @property
    def is_checked(self) -> bool:
        return self.uses == self.checked_uses

    def make(self, is_lazy: bool) -> None:
        """Put the packages in place. Unless it `is_lazy`, fetch them all now."""
        self.path.mkdir(parents=True)
        self.made_ns = self.path.stat().st_mtime_ns
        packages = [each for each in self.build.packages if not self._link_to_origin(each)]
        here = self._packages.held(packages, self)
        lacking = [each for each in packages if each not in here]
        outlines: dict[Package, Sequence[File]] = {}
        if is_lazy:
            outlines = dict(zip(lacking, with_retries(lambda: self._outlines(lacking)), strict=True))
        elif lacking:
            here |= zip(lacking, self._packages.fetch(lacking, self.software, self), strict=True)
        for each in packages:  # The first to bring a file keeps it, as old namespace packages share an `__init__.py`.
            if each in here:
                self._link(each, here[each])
            else:
                self._stand_in_for(each, outlines[each])
        for name in self.build.foreign:
            self._use_hosts_own(f"{self.path}/{name}")

    def note_made(self) -> None:
        """Note how it is, once its node has added its own files."""
        self._made = self._list_files(known=self._made)

    def check(self) -> None:
        """Find out whether any file has been added, removed or changed."""
        with self._lock:
            self.is_changed = self.is_changed or self._list_files(known={}) != self._made

    def remove(self) -> None:
        with self._lock:
            remove(self.path)
            self._packages.release(self)

    # Stand-ins.

    def package_of(self, found: os.stat_result) -> Package | None:
        """Give the package for which a file stands in, if it does.

        A disk soon gives a deleted file's inode to another.
        """
        package, made = self.stand_ins.get(found.st_ino, (None, None))
        is_hole = found.st_blocks * 512 < found.st_size
        return package if is_hole and made == (found.st_size, found.st_mtime_ns) else None

    def load(self, package: Package, opened: bytes) -> None:
        """Return once the stand-in that is being `opened` has given way to its package's file."""
        with self._lock:
            try:
                self._load(self._with_required(package))
            except OSError as error:
                raise Unfilled(f"cannot fetch {package.name}: {error.strerror or error}") from None
        if os.path.exists(opened) and self.package_of(os.stat(opened)):
            raise Unfilled(f"{os.fsdecode(opened)} was moved out of {package.name} before that had come\nAdd --eager.")

    def load_all(self) -> None:
        with self._lock:
            self._load(list(self._absent))

    def _load(self, packages: Sequence[Package]) -> None:
        checkouts = self._packages.fetch(packages, self.software, self) if packages else ()
        for package, checkout in zip(packages, checkouts, strict=True):
            self._link(package, checkout, self._absent[package])
            del self._absent[package]

    def _with_required(self, package: Package) -> list[Package]:
        found = [package] if package in self._absent else []
        for each in found:
            names = set(map(normalised, each.requires))
            found += [other for other in self._absent if normalised(other.name) in names and other not in found]
        return found

    def _outlines(self, packages: Sequence[Package]) -> list[Sequence[File]]:
        outlines = self._packages.outlines(packages, self.software)
        self._packages.blocks.prefetch(
            blocks_in(file for files in outlines for file in files if is_metadata(file.path))
        )
        return outlines

    def _stand_in_for(self, package: Package, files: Sequence[File]) -> None:
        """Bytecode gets none, since Python does without it until it has opened the source."""
        files = [file for file in files if "/__pycache__/" not in file.path]
        make_folders(str(self.path), files)
        inodes = {}
        for file in files:
            with contextlib.suppress(FileExistsError):
                path = f"{self.path}/{file.path}"
                if file.link or not file.size or is_metadata(file.path):
                    write_file(path, file, self._packages.blocks.exchange.fetch(blocks_in([file]), None))
                else:
                    found = make_hole(path, file)
                    inodes[file.path] = found.st_ino
                    self._made[path] = found.st_size, found.st_mtime_ns
                    self.stand_ins[found.st_ino] = package, self._made[path]
        if inodes:
            self._absent[package] = inodes

    # Real files.

    def _link(self, package: Package, checkout: Checkout, inodes: dict[str, int] | None = None) -> None:
        """Put a package in place, or in that of the stand-ins with those `inodes` that no task has removed."""
        prefixed, partial = set(package.prefixed), f"{self.path}.partial"
        files = checkout.files
        if inodes is not None:
            inodes = {name: inode for name, inode in inodes.items() if self._is_stand_in(name, inode)}
            folders = {name.rpartition("/")[0] + "/__pycache__" for name in inodes}
            compiled = [file for file in files if file.path.rpartition("/")[0] in folders]
            files = [*compiled, *(file for file in files if file.path in inodes)]
        make_folders(str(self.path), files)
        for file in files:
            path = f"{self.path}/{file.path}"
            is_replacing = inodes is not None and file.path in inodes
            with contextlib.suppress(FileExistsError):
                target = partial if is_replacing else path
                if file.link:
                    os.symlink(file.link, target)
                elif file.path in prefixed:
                    self._relocate(checkout.path(file), target)
                elif package.origin and not _can_run(checkout.path(file)):
                    self._use_hosts_own(target)
                else:
                    link_or_copy(checkout.path(file), target)
                if is_replacing:
                    found = os.lstat(partial)
                    os.rename(partial, path)
                    self._made[path] = found.st_size, found.st_mtime_ns

    def _is_stand_in(self, name: str, inode: int) -> bool:
        with contextlib.suppress(OSError):
            return (found := os.lstat(f"{self.path}/{name}")).st_ino == inode and bool(self.package_of(found))
        return False

    def _relocate(self, source: str, target: str) -> None:
        """Copy a file of conda's, with the path of its environment put right."""
        content = Path(source).read_bytes()
        for home, copy in self.places:
            old, new = os.fsencode(home), os.fsencode(copy)
            content = _with_prefix(content, old, new) if b"\0" in content else content.replace(old, new)
        with open(target, "xb") as file:
            file.write(content)
        shutil.copystat(source, target)

    def _link_to_origin(self, package: Package) -> bool:
        """Use a program where it lies, with whatever it needs around it, if the host has the very same."""
        if not (origin := package.origin) or not (copy := dict(self.places).get(os.path.dirname(origin.path))):
            return False
        if not (found := stamp(origin.path)) or (found.size, found.modified_ns) != (origin.size, origin.modified_ns):
            return False
        os.makedirs(copy, exist_ok=True)
        os.symlink(origin.path, f"{copy}/{package.name}")
        return True

    def _use_hosts_own(self, path: str) -> None:
        (notes := self.path.with_name("notes")).mkdir(exist_ok=True)
        add_script(Path(path), _HOSTS_OWN.format(notes=shlex.quote(str(notes)), path=shlex.quote(self._host_path)))

    def _list_files(self, known: Mapping[str, _SizeAndTime]) -> dict[str, _SizeAndTime]:
        files, folders = {}, [str(self.path)]
        with contextlib.suppress(OSError):
            for entry in (entry for folder in folders for entry in os.scandir(folder) if entry.name != "__pycache__"):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.path in known:
                    files[entry.path] = known[entry.path]
                else:
                    found = entry.stat(follow_symlinks=False)
                    files[entry.path] = found.st_size, found.st_mtime_ns
        return files


def add_script(path: Path, text: str) -> None:
    """Write a program, unless there is one of that name."""
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(text))
        path.chmod(stat.S_IRWXU)


def _with_prefix(binary: bytes, old: bytes, new: bytes) -> bytes:
    """Change the start of paths in a binary's strings. conda has left room after each, up to 255 bytes of prefix."""

    def moved(found: re.Match[bytes]) -> bytes:
        text = found[1].replace(old, new)
        return text.ljust(len(found[0]), b"\0") if len(text) < len(found[0]) else found[0]

    return re.sub(rb"(%s[^\0]*)\0+" % re.escape(old), moved, binary)


def _can_run(program: str) -> bool:
    """Tell whether this host has a program's interpreter, or else its libraries."""
    with open(program, "rb") as file:
        start = file.read(256)
    if start.startswith(b"#!"):
        return any(map(os.path.exists, start[2:].split()[:1]))
    return not any(line.endswith("not found") or "not found (" in line for line in _libraries_of(program))


def _libraries_of(program: str) -> Iterable[str]:
    if not shutil.which("ldd"):
        return ()
    said = subprocess.run(["ldd", program], capture_output=True, errors="replace", env={"PATH": os.defpath})
    return (said.stdout + said.stderr).splitlines()
