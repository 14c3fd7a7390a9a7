"""Private copies of projects, for a node that does not see the real folder.

A copy mirrors absolute paths under its own root, so that `../data` means what it does at home.
"""

import contextlib
import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from clusterctl.protocol.disk import Stamp, stamp
from clusterctl.protocol.work import File
from clusterctl.record.shelf import Shelf, checked


class Workspace:
    """Its methods block, and may be called from several threads."""

    def __init__(self, root: Path, shelf: Shelf) -> None:
        self.root = root
        self.manifest = ""
        self.job = 0  # The last one to use it.
        self.listed: set[str] = set()  # The paths in its manifest.
        self._shelf = shelf
        self._copied: dict[str, tuple[str, Stamp | None]] = {}  # Each file's key, and its stamp when just made.
        self._borrowers: Counter[str] = Counter()
        self._lock = threading.Lock()

    def match(self, files: Sequence[File], folder: str, clean: bool) -> None:
        """Copy only what differs, which includes what a task has changed. With `clean`, remove all else."""
        with self._lock:
            self.listed = {file.path for file in files}
            if clean:
                self._remove_others()
            self._here(folder).mkdir(parents=True, exist_ok=True)
            self._copy(files)

    def lend(self, files: Sequence[File]) -> None:
        """Add a task's own files."""
        with self._lock:
            self._copy(file for file in files if not self._borrowers[file.path])
            self._borrowers.update(file.path for file in files)  # Only now, or a failed copy would pass for a made one.

    def take_back(self, files: Sequence[File]) -> None:
        with self._lock:
            for file in files:
                self._borrowers[file.path] -= 1
                if self._borrowers[file.path] <= 0 and file.path not in self.listed:
                    del self._borrowers[file.path]
                    self._copied.pop(file.path, None)
                    with contextlib.suppress(OSError):
                        self._here(file.path).unlink()

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _here(self, path: str) -> Path:
        return self.root / os.path.normpath(os.path.join("/", path)).lstrip("/")

    def _copy(self, files: Iterable[File]) -> None:
        for file in files:
            path = self._here(file.path)
            if not file.key:
                path.mkdir(parents=True, exist_ok=True)
            elif self._copied.get(file.path) != (file.key + "x" * file.executable, stamp(path)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                shutil.copyfile(self._shelf.path / checked(file.key), path)
                path.chmod(0o700 if file.executable else 0o600)
                self._copied[file.path] = file.key + "x" * file.executable, stamp(path)

    def _remove_others(self) -> None:
        start = len(str(self.root))
        for folder, folders, names in os.walk(self.root, topdown=False):
            for path in (os.path.join(folder, name) for name in (*names, *folders)):
                with contextlib.suppress(OSError):  # A folder that holds part of the project stays.
                    if os.path.isdir(path) and not os.path.islink(path):
                        os.rmdir(path)
                    elif path[start:] not in self.listed:
                        os.unlink(path)
        self._copied = {path: copied for path, copied in self._copied.items() if path in self.listed}
