"""A conda environment's packages are sent as conda installed them, with its Python and the libraries that they need."""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from clusterctl.environments import platforms
from clusterctl.environments.packages import Member, PackageContents
from clusterctl.protocol.stored import Platform

_NOT_NEEDED = re.compile(r"^share/(man|doc|info)/|^lib/python[^/]*/(test|idlelib)/|/direct_url\.json$")
_NAME = re.compile(r"[^\s<>=!\[]+")


def is_conda(prefix: str) -> bool:
    return os.path.isdir(f"{prefix}/conda-meta")


class CondaPrefix:
    """What conda has recorded of an environment. Its copy is to be in that `folder` of the job's."""

    def __init__(self, prefix: str, folder: str = "") -> None:
        self.prefix = prefix
        self._start = f"{folder}/" if folder else ""
        records = (json.loads(path.read_bytes()) for path in sorted(Path(prefix, "conda-meta").glob("*.json")))
        self.records: dict[str, dict[str, Any]] = {record["name"]: record for record in records}

    @functools.cached_property
    def _owners(self) -> dict[str, str]:
        paths = ((name, path) for name, record in self.records.items() for path in record["files"])
        return {path.partition("site-packages/")[2].partition("/")[0]: name for name, path in paths}

    def owner(self, path: str) -> str:
        """Name the package that has brought something in the folder of Python's packages, if one has."""
        return self._owners.get(os.path.basename(path), "") if path.startswith(f"{self.prefix}/") else ""

    def closure(self, names: Iterable[str]) -> list[str]:
        """Give those packages, Python, and all that they depend on. Python's own dependency on pip is left out."""
        found = list(dict.fromkeys(["python", *names]))
        for name in found:
            found += [each for each in self._requires(name) if each not in found]
        return found

    def loads_on(self, platform: Platform) -> bool:
        records = self.records.values()
        if {record.get("subdir") for record in records} - {"noarch"} != {platforms.conda_name(platform)}:
            return False
        bounds = (re.match(r"__(?:glibc|osx) ?>=([0-9.]+)", each) for r in records for each in r.get("depends", ()))
        return all(platforms.numbers(bound[1]) <= platforms.numbers(platform.release) for bound in bounds if bound)

    def contents(self, name: str, edits: object = ()) -> PackageContents:
        record = self.records[name]
        build = record["version"], record.get("build"), record.get("subdir"), record.get("sha256")
        prefixed = [
            self._start + each["_path"] for each in record.get("paths_data", {}).get("paths", ()) if _is_prefixed(each)
        ]
        identity = name, build, edits, self._start, self.prefix if prefixed else ""
        members = functools.partial(self._members, record["files"])
        watched = [f"{self.prefix}/conda-meta"]
        return PackageContents(name, record["version"], identity, members, watched, self._requires(name), prefixed)

    def _requires(self, name: str) -> list[str]:
        depends = (match[0] for each in self.records[name].get("depends", ()) if (match := _NAME.match(each)))
        return [each for each in dict.fromkeys(depends) if each in self.records and (name, each) != ("python", "pip")]

    def _members(self, names: Iterable[str]) -> Iterator[Member]:
        for name in (name for name in names if not _NOT_NEEDED.search(name)):
            path = f"{self.prefix}/{name}"
            if os.path.islink(path) and not (target := os.readlink(path)).startswith("/"):
                yield Member(self._start + name, link=target)
            elif os.path.isfile(path):
                yield Member(self._start + name, path)


def _is_prefixed(entry: dict[str, Any]) -> bool:
    """Tell whether the installer has written the prefix into a file. micromamba notes only that it has changed it."""
    return "prefix_placeholder" in entry or entry.get("sha256_in_prefix", entry.get("sha256")) != entry.get("sha256")
