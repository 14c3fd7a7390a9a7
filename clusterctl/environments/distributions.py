"""Reads installed distributions: what they require, and which files are theirs."""

import contextlib
import csv
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from clusterctl.base.files import tree
from clusterctl.environments import platforms
from clusterctl.environments.editables import redirected_hooks
from clusterctl.environments.installations import Installation, names_in, normalised
from clusterctl.environments.packages import Member, PackageContents, portable
from clusterctl.protocol.stored import Platform

# These say how a distribution came to be installed, perhaps with an index's password, and nothing of what it is.
_INSTALLERS_NOTES = ("direct_url.json", "INSTALLER", "REQUESTED", "uv_cache.json", "uv_build.json")
# Scripts and data lie outside the folder of packages, except that scripts are in one that was an installer's target.
_OUTSIDE = ("../", "bin/")
# Every job looks at the times of all other files, and these are most of a large package's.
_NEVER_EDITED = re.compile(r"\.(pyc|pyi|h|hpp|cuh)$|\.dist-info/|/tests/")
_BINARY = re.compile(r"\.(so(\.[0-9]+)*|dylib)$")


class Distribution:
    """One distribution, whose metadata is read as it is needed. importlib.metadata would take longer to import."""

    def __init__(self, name: str, version: str, metadata: str) -> None:
        self.name = name
        self.version = version
        self.metadata = metadata
        self.site = os.path.dirname(metadata)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def read(self, name: str) -> str:
        try:
            return Path(self.metadata, name).read_text(encoding="utf-8", errors="surrogateescape")
        except OSError:
            return ""

    @functools.cached_property
    def record(self) -> str:
        """The list of its files, with a newline before each. Debian's packages keep none."""
        return "\n" + self.read("RECORD")

    def requirements(self) -> list[str]:
        headers = (self.read("METADATA") or self.read("PKG-INFO")).partition("\n\n")[0]
        return re.findall(r"(?m)^Requires-Dist: *(.+)", headers)

    def tags(self) -> list[str]:
        return re.findall(r"(?m)^Tag: (\S+-\S+-\S+)", self.read("WHEEL"))

    @property
    def is_pure(self) -> bool:
        return any(tag.endswith("-any") for tag in self.tags())

    @property
    def is_condas(self) -> bool:
        return self.read("INSTALLER").strip() == "conda"

    @functools.cached_property
    def origin(self) -> dict[str, object]:
        """The path or URL that it was installed from, unless that was an index."""
        with contextlib.suppress(ValueError):
            return dict(json.loads(self.read("direct_url.json")))
        return {}

    @property
    def is_editable(self) -> bool:
        details = self.origin.get("dir_info")
        return isinstance(details, dict) and bool(details.get("editable"))

    def loads_on(self, platform: Platform, own: Platform | None = None) -> bool:
        """Tell whether its files would work there, given that they do on its `own` platform.

        conda's binaries need libraries from outside them.
        """
        if not self.record.strip() or (self.is_condas and not self.is_pure):
            return False
        if own and platforms.is_as_good(platform, own):
            return True
        binaries = [path for _, path, *_ in self._members(platform) if _BINARY.search(path) and os.path.isfile(path)]
        if not self.tags() or self.is_editable:
            return not binaries
        tags = [tag for tag in self.tags() if platforms.accepts(platform, tag)]
        if tags and all("-linux_" in tag for tag in tags):
            return platforms.has_libc_for(platform, (Path(path).read_bytes() for path in binaries))
        return bool(tags)

    def top_names(self) -> set[str]:
        """Give the names in its folder of packages, and the paths from the prefix of its programs."""
        names = self._names()
        return {_from_prefix(name) if name.startswith("../") else name.partition("/")[0] for name in names}

    def watched(self) -> list[str]:
        """Give the paths whose times show that it has been reinstalled, edited or added to."""
        names = [*self._editable_names, *self._package_folders()]
        return [f"{self.metadata}/RECORD", *(f"{self.site}/{name}" for name in names)]

    def identity(self) -> object:
        """Sum it up by the hashes in its record, so that two environments share it, and by the files edited since."""
        hashes = []
        for name, *hashed in (row for row in self._rows if not row[0].endswith(".pyc")):
            summary: object = hashed
            if name.startswith(_OUTSIDE):  # A script's first line, and so its hash, depends on where it is.
                with contextlib.suppress(OSError):
                    summary = portable(Member(_from_prefix(name), f"{self.site}/{name}")).content or hashed
            hashes.append(f"{_from_prefix(name)} {summary}")
        return sorted(hashes), self.edits(), sorted(self._hooks.items())

    def contents(self, platform: Platform) -> PackageContents:
        identity = self.identity(), platforms.site_packages(platform)
        requires = [_name_in(text) for text in self.requirements() if "extra ==" not in text]
        return PackageContents(
            self.name, self.version, identity, lambda: self._members(platform), self.watched(), requires
        )

    def edits(self) -> list[tuple[str, int, int]]:
        """Give the name, size and time of each file that has been changed or added since it was installed."""
        installed = os.stat(f"{self.metadata}/RECORD").st_mtime_ns if self._rows else 0
        edited, added = [], self._added
        for name in (*self._editable_names, *added):
            with contextlib.suppress(OSError):
                if (found := os.stat(f"{self.site}/{name}")).st_mtime_ns > installed or name in added:
                    edited.append((name, found.st_size, found.st_mtime_ns))
        return edited

    @functools.cached_property
    def _editable_names(self) -> list[str]:
        return [name for name in self._names() if not _NEVER_EDITED.search(name)]

    def _package_folders(self) -> list[str]:
        return [name.removesuffix("/__init__.py") for name in self._editable_names if name.endswith("/__init__.py")]

    @functools.cached_property
    def _added(self) -> list[str]:
        """The files that lie in its packages' folders, and are not in its record."""
        recorded = set(self._names())
        names = (f"{folder}/{name}" for folder in self._package_folders() for name in names_in(f"{self.site}/{folder}"))
        return [name for name in names if name not in recorded and os.path.isfile(f"{self.site}/{name}")]

    @functools.cached_property
    def _rows(self) -> list[list[str]]:
        notes = tuple(f".dist-info/{name}" for name in _INSTALLERS_NOTES)
        return [row for row in csv.reader(self.record.splitlines()) if row and not row[0].endswith(notes)]

    def _names(self) -> list[str]:
        return [row[0] for row in self._rows]

    @functools.cached_property
    def _hooks(self) -> dict[str, bytes]:
        return redirected_hooks(self.site, [name for name in self._names() if "/" not in name])

    def _members(self, platform: Platform) -> Iterator[Member]:
        """List its files, with whatever has been compiled from them for the platform's Python. Some may be missing."""
        site, cache_tag = platforms.site_packages(platform), f"{platform.implementation}-3{platform.minor}"
        for name in (*self._names(), *self._added):
            is_outside = name.startswith(_OUTSIDE)
            inside = _from_prefix(name) if is_outside else f"{site}/{name}"
            if "__pycache__/" in name or "/../" in inside:
                continue
            yield Member(inside, f"{self.site}/{name}", self._hooks.get(name))
            if name.endswith(".py") and not is_outside and name not in self._hooks:
                folder, slash, file = name.rpartition("/")
                compiled = f"{folder}{slash}__pycache__/{file[:-3]}.{cache_tag}.pyc"
                yield Member(f"{site}/{compiled}", f"{self.site}/{compiled}")


class Distributions(dict[str, Distribution]):
    """The distributions of an installation, by name."""

    def __init__(self, installation: Installation) -> None:
        versions = installation.versions
        super().__init__({name: Distribution(name, versions[name], at) for name, at in installation.metadata.items()})


def _name_in(requirement: str) -> str:
    return normalised(re.split(r"[^\w.-]", requirement)[0])


def _from_prefix(name: str) -> str:
    """Give the path from a prefix of a file that a record names from the folder of packages."""
    rest = name.rpartition("../")[2]
    return f"lib/{rest}" if name == f"../../{rest}" and not rest.startswith("bin/") else rest


def loose_package(
    site: str, name: str, hook: bytes | None, platform: Platform, own: Platform
) -> PackageContents | None:
    """Describe something among the packages that no record lists, unless the platform cannot load it.

    It has been copied there by hand, or by a system's package manager.
    """
    everything = [path for path in tree(f"{site}/{name}") if "/__pycache__" not in path]
    paths = list(filter(os.path.isfile, everything))
    if not platforms.is_as_good(platform, own) and any(map(_BINARY.search, paths)):
        return None
    there = platforms.site_packages(platform)
    members = [Member(there + path.removeprefix(site), path, hook) for path in paths]
    identity = there, hook, [(path, os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in paths]
    return PackageContents(name, "", identity, lambda: members, everything)
