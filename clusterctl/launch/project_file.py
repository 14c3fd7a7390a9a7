"""A project can keep its cluster's options in `clusterctl.toml`, or under `[tool.clusterctl]` in pyproject.toml."""

import os
import re
from pathlib import Path
from typing import Any

from clusterctl.base.text import decode_unicode
from clusterctl.errors import InvalidRequest

_OWN, _SHARED = "clusterctl.toml", "pyproject.toml"
_OUR_TABLE = re.compile(r"""(?m)^[ \t]*(\[[ \t]*)?["']?tool["']?[ \t]*\.[ \t]*["']?clusterctl\b""")


class ProjectFile:
    """A file's table of options, and the line of each."""

    def __init__(self, path: str, text: str) -> None:
        import tomllib

        self.path = path
        self.folder, name = os.path.split(path)
        self._text = text
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise InvalidRequest(f"{path}: {error}") from None
        self.table: dict[str, Any] = table.get("tool", {}).get("clusterctl", {} if name == _SHARED else table)

    @classmethod
    def find(cls) -> "ProjectFile | None":
        """Look in the current folder and then upwards. A file can run commands, so a stranger's is passed over."""
        try:
            here = Path.cwd()
            trusted = 0, os.getuid(), here.stat().st_uid
            for path in (folder / name for folder in (here, *here.parents) for name in (_OWN, _SHARED)):
                if os.path.isfile(path) and path.stat().st_uid in trusted and (found := cls._read(str(path))):
                    return found
            return None
        except OSError:  # The current folder has been removed, or one above it is closed to us.
            return None

    @classmethod
    def _read(cls, path: str) -> "ProjectFile | None":
        try:
            with open(path, "rb") as file:
                text = decode_unicode(file.read(), "replace")[0]
        except OSError as error:
            if path.endswith(_OWN):
                raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
            return None
        return cls(path, text) if path.endswith(_OWN) or _OUR_TABLE.search(text) else None

    def refusal(self, key: str, problem: str, table: str = "") -> InvalidRequest:
        """Make the error for a key of ours, or of one of our tables. tomllib does not say where a key was."""
        ours = _OUR_TABLE.search(self._text)
        start = ours.start() if ours else 0
        for word in filter(None, (table, key)):
            pattern = re.compile(rf"""(?m)^[^#\n]*?(?<![\w-]){re.escape(word)}["']?[ \t]*[=.\]]""")
            place = pattern.search(self._text, start)
            start = place.start() if place else start
        return InvalidRequest(f"{self.path}, line {self._text.count(chr(10), 0, start) + 1}: {problem}")


def cluster_name() -> str | None:
    """Give the name of the current project's cluster, if it has one."""
    if (file := ProjectFile.find()) is None or "cluster" not in file.table:
        return None
    if not isinstance(name := file.table["cluster"], str):
        raise file.refusal("cluster", "cluster takes a name in quotes")
    return name
