"""Fetches the folders of packages that a node starts with, once for all the nodes that need the same."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from clusterctl.base.files import private_folder, remove
from clusterctl.environments.installations import this_interpreter
from clusterctl.environments.uv import RequirementsFile, Resolver, Run, Unobtainable
from clusterctl.launch.agent import prune
from clusterctl.launch.launcher import LaunchError, LaunchStep
from clusterctl.protocol.stored import Platform

# Large requirements on a slow line take long, and the start timeout interrupts a download anyway.
DOWNLOAD_SECONDS = 3600.0
# Nodes that waited for a download share its failure, instead of repeating it one after the other.
FAILURE_SECONDS = 10.0

_locks: dict[Path, threading.Semaphore] = {}
_failures: dict[Path, tuple[float, str]] = {}


class NoWheels(LaunchError):
    """No index has what a host's Python needs."""


def runner(step: LaunchStep) -> Run:
    """Give a way to run a download's tools that the step can interrupt."""

    def run(command: Sequence[str], variables: Mapping[str, str], folder: str) -> subprocess.CompletedProcess[str]:
        return step.run(command, DOWNLOAD_SECONDS, variables, folder)

    return run


def fetch(folder: Path, install: Callable[[Resolver, Path], object], platform: Platform, step: LaunchStep) -> Path:
    """Return the folder, having had `install` fill it for the platform unless it is there already."""
    step.begin("fetching wheels")
    with step.holding(_locks.setdefault(folder, threading.Semaphore())):
        if not folder.is_dir():
            failed, complaint = _failures.get(folder, (-FAILURE_SECONDS, ""))
            if time.monotonic() >= failed + FAILURE_SECONDS:
                complaint = _install(folder, install, platform, step)
                if complaint:
                    _failures[folder] = (time.monotonic(), complaint)
            if complaint:
                advice = "Choose versions that have wheels for it, or check the index."
                raise NoWheels(step.stage, f"there are no wheels for {platform}: {complaint}\n{advice}")
        os.utime(folder)
    return folder


def check(requirements: str, platform: Platform | None = None) -> None:
    """Raise unless what a file asks for can be had for the platform, or else for this machine."""
    file, platform = RequirementsFile(requirements), platform or this_interpreter().platform
    with tempfile.TemporaryDirectory() as scratch:
        fetch(Path(scratch, "all"), lambda uv, target: uv.install_file(file, target), platform, LaunchStep())


def _install(folder: Path, install: Callable[[Resolver, Path], object], platform: Platform, step: LaunchStep) -> str:
    """Install into the folder, and return the complaint if that fails."""
    partial = private_folder(folder.parent) / f".{os.urandom(6).hex()}"
    try:
        install(Resolver(platform, f"3.{platform.minor}", runner(step)), private_folder(partial))
        if not folder.is_dir():  # Another cluster's head may have been quicker.
            partial.rename(folder)
        prune(folder.parent)
        return ""
    except Unobtainable as error:
        return str(error)
    finally:
        remove(partial)
