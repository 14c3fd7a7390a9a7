"""The files and folders that a runner's tasks have read. A module may remember what was in one, as a cache does."""

import os
import sys
from typing import Any

from clusterctl.base.files import Stamp, stamp

# Past this many, the runner is taken to be outdated, which costs less than looking at them all.
_MOST = 10_000
_LISTINGS = ("os.listdir", "os.scandir")
_VOLATILE = ("/proc/", "/sys/", "/dev/")


class OpenedFiles:
    def __init__(self, folder: str, shelf: str) -> None:
        """`folder` is the job's. `shelf` holds frozen code, whose times change though its content does not."""
        self._folder = os.path.join(folder, "")
        self._unwatched = (*_VOLATILE, os.path.join(shelf, ""))
        self._stamps: dict[str, Stamp | None] = {}
        self._watching = False

    def watch(self) -> None:
        if not self._watching:
            self._watching = True
            sys.addaudithook(self._on_event)

    def changed(self) -> bool:
        """A file that has gone counts only in the job's folder, since elsewhere it was most likely a temporary one."""
        return len(self._stamps) > _MOST or any(
            (now := stamp(path)) != then and (now or path.startswith(self._folder))
            for path, then in list(self._stamps.items())
        )

    def _on_event(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            name, _, flags = details
        elif event in _LISTINGS and not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            name, flags = details[0] or ".", os.O_RDONLY
        else:
            return
        if len(self._stamps) > _MOST or isinstance(name, int) or flags & os.O_ACCMODE != os.O_RDONLY:
            return
        try:
            path = os.path.abspath(os.fsdecode(name))
        except (OSError, TypeError):  # Whatever is wrong is for `open` to report.
            return
        if path not in self._stamps and not path.startswith(self._unwatched) and not path.endswith(".pyc"):
            self._stamps[path] = stamp(path)
