"""A lock says which build of each package a project wants on each platform. uv gives any as a pylock.toml."""

import os
import re
import statistics
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.markers import Marker

from clusterctl.environments import platforms
from clusterctl.environments.installations import normalised
from clusterctl.protocol.stored import Platform

Entry = dict[str, Any]


class Lock:
    """The content of a pylock.toml, whose relative paths begin in that folder. With `has_all`, all extras count."""

    def __init__(self, text: str, folder: str, has_all: bool = False) -> None:
        self._table = tomllib.loads(text)
        self._folder = folder
        groups, extras = list(self._table.get("default-groups", ())), ()
        if has_all:
            groups += self._table.get("dependency-groups", ())
            extras = self._table.get("extras", ())
        self._parts = {"dependency_groups": frozenset(groups), "extras": frozenset(extras)}

    def entries(self, platform: Platform, version: str) -> dict[str, Entry]:
        """Give the packages for that platform and version of Python, by name."""
        markers: dict[str, Any] = {**platforms.markers(platform, version), **self._parts}
        return {
            normalised(entry["name"]): entry
            for entry in self._table.get("packages", ())
            if entry["name"] != "clusterctl"
            if "marker" not in entry or Marker(entry["marker"]).evaluate(markers, "lock_file")
        }

    def requirement(self, entry: Entry, platform: Platform) -> str:
        """Give the requirement that names an entry's very file: a wheel that the platform loads, or else its source."""
        wheels = [each for each in entry.get("wheels", ()) if platforms.accepts(platform, _tag_of(each))]
        name = entry["name"]
        if vcs := entry.get("vcs"):
            place = f"{vcs['type']}+{self._url(vcs)}@{vcs['commit-id']}"
            return f"{name} @ {place}" + (f"#subdirectory={vcs['subdirectory']}" if "subdirectory" in vcs else "")
        sources = *wheels[-1:], *map(entry.get, ("directory", "archive", "sdist"))
        if not (source := next(filter(None, sources), None)):
            return ""
        hashed = source.get("hashes", {}).get("sha256")
        return f"{name} @ {self._url(source)}" + (f"#sha256={hashed}" if hashed else "")

    def _url(self, source: Entry) -> str:
        return str(source.get("url") or Path(os.path.normpath(os.path.join(self._folder, source["path"]))).as_uri())


def project_dependencies(lock: str) -> list[str]:
    """List what the project beside a lock requires. Unless that is installed, no distribution's metadata tells."""
    try:
        return list(tomllib.loads(Path(lock).with_name("pyproject.toml").read_text())["project"]["dependencies"])
    except (OSError, KeyError, ValueError):
        return []


def from_other_indexes(lock: str) -> set[str]:
    """Name the packages of which a uv.lock has a build from another index than the one that gives most."""
    builds = re.findall(r'(?m)^name = "(.+)"\nversion = .+\nsource = { registry = (.+)', Path(lock).read_text())
    usual = statistics.multimode(index for _, index in builds)
    return {name for name, index in builds if [index] != usual}


def _tag_of(wheel: Entry) -> str:
    name = wheel.get("name") or unquote(os.path.basename((wheel.get("url") or wheel["path"]).partition("?")[0]))
    return "-".join(name.removesuffix(".whl").split("-")[-3:])
