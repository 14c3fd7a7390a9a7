"""A conda environment's packages are sent as conda installed them, with its Python and the libraries that they need."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from clusterctl.environments import platforms
from clusterctl.environments.packages import Contents, Member
from clusterctl.protocol.stored import Platform

_NOT_NEEDED = re.compile(r"\.a$|^share/(man|doc|info)/|^lib/python[^/]*/(test|idlelib)/|/direct_url\.json$")
_NAME = re.compile(r"[^\s<>=!\[]+")


def is_conda(prefix: str) -> bool:
    return os.path.isdir(f"{prefix}/conda-meta")


class CondaPrefix:
    """This reads what conda has recorded of an environment."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        records = (json.loads(path.read_bytes()) for path in sorted(Path(prefix, "conda-meta").glob("*.json")))
        self.records: dict[str, dict[str, Any]] = {record["name"]: record for record in records}

    def owner(self, metadata: str) -> str:
        """Name the package that brought a distribution's metadata, if one did."""
        folder = f"/{os.path.basename(metadata)}"
        owners = (name for name, record in self.records.items() if any(folder in path for path in record["files"]))
        return next(owners, "")

    def closure(self, names: Iterable[str]) -> list[str]:
        """Give those packages, Python, and all that they depend on. Python's own wish for pip is left out."""
        found = list(dict.fromkeys(["python", *names]))
        for name in found:
            depends = (match[0] for each in self.records[name].get("depends", ()) if (match := _NAME.match(each)))
            wanted = (each for each in depends if each in self.records and (name, each) != ("python", "pip"))
            found += [each for each in dict.fromkeys(wanted) if each not in found]
        return found

    def loads_on(self, platform: Platform) -> bool:
        records = self.records.values()
        if "python" not in self.records or self.records["python"].get("subdir") != platforms.conda_name(platform):
            return False
        bounds = (re.match(r"__(?:glibc|osx) ?>=([0-9.]+)", each) for r in records for each in r.get("depends", ()))
        return all(platforms.numbers(bound[1]) <= platforms.numbers(platform.release) for bound in bounds if bound)

    def contents(self, name: str, edits: object = ()) -> Contents:
        record = self.records[name]
        identity = name, record["version"], record.get("build"), record.get("subdir"), record.get("sha256"), edits
        return Contents(name, record["version"], identity, lambda: self._members(record["files"]))

    def _members(self, names: Iterable[str]) -> Iterator[Member]:
        for name in (name for name in names if not _NOT_NEEDED.search(name)):
            path = f"{self.prefix}/{name}"
            if os.path.islink(path) and not (target := os.readlink(path)).startswith("/"):
                yield Member(name, link=target)
            elif os.path.isfile(path):
                yield Member(name, path)
