"""This module knows which wheels a host can load, and fetches them with this machine's pip."""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import private_folder
from clusterctl.launch.agent import prune
from clusterctl.launch.launcher import LaunchStep

# Large requirements on a slow line take long, and the start timeout interrupts pip anyway.
PIP_SECONDS = 3600.0
# Nodes that waited for a download share its failure, instead of repeating it one after the other.
FAILURE_SECONDS = 10.0

_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}

_locks: dict[Path, threading.Semaphore] = {}
_failures: dict[Path, tuple[float, str]] = {}


class Platform(NamedTuple):
    """A platform is all that decides which binaries a host's Python can load."""

    implementation: str
    minor: int
    abi_flags: str
    machine: str
    libc: str  # This is glibc, musl or macos.
    release: str  # This is the version of the libc, or of macOS.

    def __str__(self) -> str:
        return f"Python 3.{self.minor}{self.abi_flags} on {self.machine} with {self.libc} {self.release}"

    @property
    def abi(self) -> str:
        return f"cp3{self.minor}{self.abi_flags}"

    def systems(self) -> list[str]:
        """Return the platform tags of the wheels that it can load, best first."""
        major, minor, *_ = [*map(int, re.findall(r"[0-9]+", self.release)), 0, 0]
        machines = [self.machine]
        if self.libc == "glibc":
            names = [f"manylinux_2_{older}" for older in range(minor, 4, -1)]
            names += [name for needed, name in _OLD_MANYLINUX.items() if needed <= minor]
        elif self.libc == "musl":
            names = [f"musllinux_1_{older}" for older in range(minor, 0, -1)]
        elif self.libc == "macos":
            names = [f"macosx_{older}_0" for older in range(major, 10, -1)]
            names += [f"macosx_10_{older}" for older in range(minor if major == 10 else 16, 8, -1)]
            machines.append("universal2")
        else:
            names = []
        return [f"{name}_{machine}" for name in names for machine in machines]

    def accepts(self, tag: str) -> bool:
        """Tell whether it can load a wheel with this tag, such as `cp311-cp311-manylinux_2_28_x86_64`."""
        pythons, abi, systems = (part.split(".") for part in tag.split("-"))
        if systems != ["any"] and not set(systems) & set(self.systems()):
            return False
        if abi == ["none"]:
            return "py3" in pythons or f"cp3{self.minor}" in pythons
        if self.implementation != "cpython":
            return False
        stable = "t" not in self.abi_flags and any(f"cp3{older}" in pythons for older in range(self.minor + 1))
        return self.abi in abi or ("abi3" in abi and stable)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def fetch(name: str, choices: Sequence[Sequence[str]], platform: Platform, cache: Path, step: LaunchStep) -> Path:
    """Return a folder of packages for the platform, from the first of these lists of pip's arguments that works."""
    folder = cache / name
    with step.holding(_locks.setdefault(folder, threading.Semaphore())):
        if not folder.is_dir():
            failed, complaint = _failures.get(folder, (-FAILURE_SECONDS, ""))
            if time.monotonic() >= failed + FAILURE_SECONDS:
                complaint = _install(folder, choices, platform, step)
                if complaint:
                    _failures[folder] = (time.monotonic(), complaint)
            if complaint:
                raise step.failure(f"pip could not get wheels for {platform}\n{complaint}")
        os.utime(folder)
    return folder


def _install(folder: Path, choices: Sequence[Sequence[str]], platform: Platform, step: LaunchStep) -> str:
    """Install into the folder, and return pip's complaint if no choice worked."""
    partial = private_folder(folder.parent) / f".{os.urandom(6).hex()}"
    command = [sys.executable, *_pip(), "install", "--quiet", "--no-input", "--no-compile", "--no-user"]
    command += ["--disable-pip-version-check", "--only-binary=:all:", f"--target={partial}"]
    command += [f"--python-version=3.{platform.minor}", "--implementation=cp", f"--abi={platform.abi}"]
    command += [f"--platform={system}" for system in platform.systems() or ["any"]]
    complaint = ""
    try:
        for arguments in choices:
            # Paths inside a requirements file are meant from its own folder.
            cwd = os.path.dirname(arguments[1]) if arguments[0] == "-r" else "/"
            pip = step.run([*command, *arguments], PIP_SECONDS, cwd=cwd)
            if pip.returncode == 0:
                _retarget_scripts(private_folder(partial) / "bin", platform)
                if not folder.is_dir():  # Another cluster's head may have been quicker.
                    partial.rename(folder)
                prune(folder.parent)
                return ""
            complaint = "\n".join(line[:300] for line in pip.stderr.splitlines()[-4:]) or "pip gave no reason"
        return complaint
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _pip() -> list[str]:
    """Return Python's arguments for running pip. An environment made by uv has none, but its Python carries a copy."""
    carried = sorted(Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled").glob("pip-*.whl"))
    return [f"{carried[-1]}/pip"] if carried and not importlib.util.find_spec("pip") else ["-P", "-m", "pip"]


def _retarget_scripts(folder: Path, platform: Platform) -> None:
    """Point a package's commands at the host's Python, since pip points them at this machine's."""
    ours = os.fsencode(sys.executable)
    for script in filter(Path.is_file, folder.glob("*")):
        content = script.read_bytes()
        if content.startswith(b"#!") and ours in content[:1024]:
            script.write_bytes(b"#!/usr/bin/env python3.%d\n%s" % (platform.minor, content.partition(b"\n")[2]))
