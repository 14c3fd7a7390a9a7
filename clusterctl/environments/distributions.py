"""This module reads installed distributions: what they provide, what they require, and which files are theirs."""

import contextlib
import csv
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from clusterctl.environments import platforms
from clusterctl.environments.installations import Installation, names_in, normalised
from clusterctl.environments.packages import Contents, Member, portable
from clusterctl.protocol.stored import Platform

# These say how a distribution came to be installed, perhaps with an index's password, and nothing of what it is.
_INSTALLERS_NOTES = ("direct_url.json", "INSTALLER", "REQUESTED", "uv_cache.json", "uv_build.json")
# Scripts and data lie outside the folder of packages, except where that was an installer's target.
_OUTSIDE = ("../", "bin/")
# Every job looks at the times of all other files, and these are most of a large package's.
_NEVER_EDITED = re.compile(r"\.(pyc|pyi|h|hpp|cuh)$|\.dist-info/|/tests/")
_EXTRA = re.compile(r"""extra *== *['"]([\w.-]+)""")
# These extras are for work on a package, or repeat those among the others.
_FOR_DEVELOPERS = re.compile(r"test|dev|doc|lint|typ|mypy|bench|example|build|check|cover|maint|^(all|full|complete)$")
_BINARY = re.compile(r"\.so(\.[0-9]+)*$")


class Distribution:
    """This reads a distribution's metadata as it is needed. importlib.metadata would take longer to import."""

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
        """This is the list of its files, with a newline before each. Debian's packages keep none."""
        return "\n" + self.read("RECORD")

    def provides(self, path: str) -> bool:
        """Tell whether it has the module or package at that path, such as `google/protobuf`."""
        if self.record.strip():
            return f"\n{path}/" in self.record or f"\n{path}." in self.record
        return path in (self.read("top_level.txt").split() or [self.name.replace("-", "_")])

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
        """This is the path or URL that it was installed from, unless that was an index."""
        with contextlib.suppress(ValueError):
            return dict(json.loads(self.read("direct_url.json")))
        return {}

    @property
    def is_editable(self) -> bool:
        details = self.origin.get("dir_info")
        return isinstance(details, dict) and bool(details.get("editable"))

    @functools.cached_property
    def sources(self) -> list[str]:
        """These are the folders from which an editable distribution is imported, by whichever means its tool chose."""
        project = unquote(str(self.origin.get("url"))).removeprefix("file://")
        folders = []
        for name in filter(self._is_hook, self._names()) if self.is_editable else ():
            with contextlib.suppress(OSError):
                text = Path(self.site, name).read_text(errors="surrogateescape")
                folders += [line for line in text.splitlines() if line.startswith("/")]
                for module, path in re.findall(r"""['"](\w+)['"][:,] *['"](/[^'"]+)['"]""", text):
                    path = path.removesuffix("/__init__.py").removesuffix(".py")
                    folders += [os.path.dirname(path)] if os.path.basename(path) == module else []
        return list(dict.fromkeys(map(os.path.realpath, folders or [project] * self.is_editable)))

    def loads_on(self, platform: Platform) -> bool:
        """Tell whether its installed files would work there. conda's binaries need libraries from outside them."""
        if self.is_editable:  # Only its metadata and scripts are sent.
            return True
        tags = [tag for tag in self.tags() if platforms.accepts(platform, tag)]
        if not tags or not self.record.strip() or (self.is_condas and not self.is_pure):
            return False
        binaries = (Path(member.path).read_bytes() for member in self._members(platform) if _BINARY.search(member.name))
        return not all("-linux_" in tag for tag in tags) or platforms.has_libc_for(platform, binaries)

    def watched(self) -> list[str]:
        """Give the paths whose times show that it has been reinstalled, edited or added to."""
        names = [*self._edited_in_place(), *self._package_folders()]
        return [f"{self.metadata}/RECORD", *(f"{self.site}/{name}" for name in names)]

    def identity(self) -> object:
        """Sum it up by the hashes in its record, so that two environments share it, and by the files edited since."""
        hashes = []
        for name, *hashed in (row for row in self._rows if not row[0].endswith(".pyc")):
            with contextlib.suppress(OSError):  # A script's first line, and so its hash, depends on where it is.
                member = Member(_from_prefix(name), f"{self.site}/{name}")
                hashes.append((member.name, repr(portable(member).content or hashed)))
        return sorted(hashes), self.edits()

    def contents(self, platform: Platform) -> Contents:
        identity = self.identity(), platforms.site_packages(platform)
        return Contents(self.name, self.version, identity, lambda: self._members(platform))

    def edits(self) -> list[tuple[str, int, int]]:
        """Give the name, size and time of each file that has been changed or added since it was installed."""
        installed = os.stat(f"{self.metadata}/RECORD").st_mtime_ns if self._rows else 0
        edited, added = [], self._added
        for name in (*self._edited_in_place(), *added):
            with contextlib.suppress(OSError):
                if (found := os.stat(f"{self.site}/{name}")).st_mtime_ns > installed or name in added:
                    edited.append((name, found.st_size, found.st_mtime_ns))
        return edited

    def _edited_in_place(self) -> list[str]:
        return [name for name in self._names() if not _NEVER_EDITED.search(name)]

    def _package_folders(self) -> list[str]:
        return [name.removesuffix("/__init__.py") for name in self._edited_in_place() if name.endswith("/__init__.py")]

    @functools.cached_property
    def _added(self) -> list[str]:
        """These files lie in its packages' folders, and are not in its record."""
        recorded = set(self._names())
        names = (f"{folder}/{name}" for folder in self._package_folders() for name in names_in(f"{self.site}/{folder}"))
        return [name for name in names if name not in recorded and os.path.isfile(f"{self.site}/{name}")]

    @functools.cached_property
    def _rows(self) -> list[list[str]]:
        notes = tuple(f".dist-info/{name}" for name in _INSTALLERS_NOTES)
        return [row for row in csv.reader(self.record.splitlines()) if row and not row[0].endswith(notes)]

    def _names(self) -> list[str]:
        return [row[0] for row in self._rows]

    def _is_hook(self, name: str) -> bool:
        return "/" not in name and (name.endswith(".pth") or name.startswith("_"))

    def _members(self, platform: Platform) -> Iterator[Member]:
        """List its files, with whatever has been compiled from them for the platform's Python."""
        site, cache_tag = platforms.site_packages(platform), f"{platform.implementation}-3{platform.minor}"
        editable = self.is_editable
        for name in (*self._names(), *self._added):
            if "__pycache__/" in name or (editable and not name.startswith("../") and ".dist-info/" not in name):
                continue
            outside = name.startswith(_OUTSIDE)
            names = [name]
            if name.endswith(".py") and not outside:
                folder, slash, file = name.rpartition("/")
                names.append(f"{folder}{slash}__pycache__/{file[:-3]}.{cache_tag}.pyc")
            for each in names:
                inside = _from_prefix(each) if outside else f"{site}/{each}"
                if "/../" not in inside and os.path.isfile(path := f"{self.site}/{each}"):
                    yield Member(inside, path)


class Distributions(dict[str, Distribution]):
    """These are the distributions of an installation, by name."""

    def __init__(self, installation: Installation) -> None:
        versions = installation.versions
        super().__init__({name: Distribution(name, versions[name], at) for name, at in installation.metadata.items()})

    def providers(self, module: str, is_namespace: bool) -> list[str]:
        """Name the distributions that have a module, given by its full name. A namespace package may have several."""
        parts = module.split(".")
        if not is_namespace and (namesake := self.get(normalised(parts[0]))) and namesake.provides(parts[0]):
            return [namesake.name]
        for length in range(min(len(parts), 3) if is_namespace else 1, 0, -1):
            if names := [name for name, each in self.items() if each.provides("/".join(parts[:length]))]:
                return names
        return []

    def with_dependencies(self, names: Iterable[str]) -> list[Distribution]:
        """Give these and all the installed ones that they may use, whatever the markers and extras."""
        found = [name for name in dict.fromkeys(names) if name in self]
        for name in found:
            found += sorted(({*map(_name_in, self[name].requirements())} & self.keys()) - {*found})
        return [self[name] for name in found]

    def optional_for(self, name: str) -> list[str]:
        """Name the installed distributions that one uses if they are there, as pandas does pyarrow."""
        texts = self[name].requirements() if name in self and not self[name].is_editable else []
        extras = ((_name_in(text), match[1]) for text in texts if (match := _EXTRA.search(text)))
        names = {other for other, extra in extras if other in self and not _FOR_DEVELOPERS.search(extra)}
        return sorted(names - {name, "clusterctl"})

    def owner(self, program: str) -> Distribution | None:
        return next((each for each in self.values() if f"/bin/{program}," in each.record), None)

    def plugins(self, program: str) -> list[str]:
        """Name the distributions with entry points that a program looks for, such as `pytest11` or `mkdocs.themes`."""
        group = re.compile(rf"(?m)^\[{re.escape(program)}[0-9.\]]")
        return [name for name, each in self.items() if group.search(each.read("entry_points.txt"))]

    @functools.cached_property
    def editable(self) -> list[Distribution]:
        return [each for each in self.values() if each.name != "clusterctl" and each.is_editable]


def _name_in(requirement: str) -> str:
    return normalised(re.split(r"[^\w.-]", requirement)[0])


def _from_prefix(name: str) -> str:
    return name.rpartition("../")[2]


def loose_module(path: str, platform: Platform) -> Contents:
    """Describe a module that was copied among the packages by hand."""
    paths = [str(each) for each in (Path(path), *Path(path).rglob("*")) if each.is_file() and each.suffix != ".pyc"]
    site, start = platforms.site_packages(platform), len(os.path.dirname(path))
    identity = site, [(each, os.stat(each).st_ctime_ns) for each in paths]
    return Contents(Path(path).stem, "", identity, lambda: (Member(site + each[start:], each) for each in paths))
