"""Audit hooks note which files a runner's tasks have read, and whether they have changed folder.

The interpreter keeps a hook, and all that its module refers to, alive until after it has emptied other modules. So this
module must import nothing that leads to the user's objects, or a .gz that a task left open would never be completed.
"""

import functools
import os
import sys
from typing import Any

from clusterctl.base.files import Stamp, stamp

# Past this many opened files, the runner is taken to be outdated, which costs less than looking at them all.
_MOST_FILES = 10_000
_LISTINGS = ("os.listdir", "os.scandir")
_VOLATILE = ("/proc/", "/sys/", "/dev/")


class OpenedFiles:
    """This notes the files and folders that tasks have read, since a module may remember what was in one.

    `folder` is the job's. `cache` holds frozen code, whose times change though its content does not.
    """

    def __init__(self, folder: str, cache: str) -> None:
        self._folder = os.path.join(folder, "")
        self._unwatched = (*_VOLATILE, os.path.join(cache, ""))
        self._stamps: dict[str, Stamp | None] = {}
        self._watching = False

    def watch(self) -> None:
        if not self._watching:
            self._watching = True
            sys.addaudithook(self._on_event)

    def changed(self) -> bool:
        """Return whether any of them has changed since it was first read."""
        if len(self._stamps) > _MOST_FILES:
            return True
        for path, then in self._stamps.copy().items():
            now = stamp(path)
            # A file that has gone from outside the job's folder was most likely a temporary one.
            if now != then and (now or path.startswith(self._folder)):
                return True
        return False

    def _on_event(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            name, _, flags = details
        elif event in _LISTINGS and not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            name, flags = details[0] or ".", os.O_RDONLY
        else:
            return
        if len(self._stamps) > _MOST_FILES or isinstance(name, int) or flags & os.O_ACCMODE != os.O_RDONLY:
            return
        try:
            path = os.path.abspath(os.fsdecode(name))
        except (OSError, TypeError):  # Whatever is wrong is for `open` to report.
            return
        if path not in self._stamps and not path.startswith(self._unwatched) and not path.endswith(".pyc"):
            self._stamps[path] = stamp(path)


@functools.cache
def folder_changes() -> set[str]:
    """Give a set that is filled whenever Python code changes folder. Looking at it costs no system call."""
    changes: set[str] = set()
    sys.addaudithook(lambda event, _: changes.add(event) if event == "os.chdir" else None)
    return changes
