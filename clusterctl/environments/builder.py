"""The builder puts on the shelf all that the nodes of one survey are to have: a Python, packages and programs.

A job's *recipe* says what its submitter has, a node's *survey* what that has of it, and a *build* is what the nodes of
one survey are sent. The submitter builds, and a node only links (`node/prefix.py`). If each node installed for itself,
each would need uv, the indexes and their credentials, and what cannot be had would show only when a task ran. Each
distribution is a tree of its own, so environments share them, and a new dependency costs only its size.

It runs in the submitter, and for a node that comes late in a process of its own. A build is remembered with the times
of the files that it came from, so a later job costs only a look at those.
"""

import contextlib
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clusterctl.base.files import private_folder, remove
from clusterctl.base.limits import OLDEST_MINOR
from clusterctl.data.blobs import BlobDirectory
from clusterctl.environments import platforms
from clusterctl.environments.conda import CondaPrefix, is_conda
from clusterctl.environments.distributions import Distributions, loose_package
from clusterctl.environments.editables import redirected_hooks
from clusterctl.environments.installations import Installation
from clusterctl.environments.packages import Member, PackageContents
from clusterctl.environments.programs import programs_in
from clusterctl.environments.shelf import Shelf
from clusterctl.environments.uv import RequirementsFile, Unobtainable, digest, run_here, settings_files
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.software import FOR_NODE
from clusterctl.protocol.stored import (
    NO_SYNC,
    SYNC,
    USUAL,
    Build,
    CopiedFolder,
    Package,
    Pin,
    Platform,
    Recipe,
    Software,
    Survey,
)

if TYPE_CHECKING:
    from clusterctl.environments.pythons import Python

__all__ = ["Unobtainable", "build"]

_HYDRA_PLUGIN = "hydra_plugins/clusterctl_launcher.py"
_MEMO_BYTES = 64 << 20
# Under `make -j`, other submitters are writing their memos at the same time.
_WRITING_SECONDS = 3600


class _Memo(NamedTuple):
    build: Build
    paths: Sequence[str]
    stamp: str


def build(recipe: Recipe, survey: Survey, cache: Path, waits: bool = True) -> Build:
    """Give the build once its packages are on the shelf, or raise `Unobtainable`. `waits` is as for `Shelf.link`."""
    memos, shelf = BlobDirectory(cache / "builds"), Shelf(cache)
    # Another release may build otherwise, and another index may have other packages.
    indexes = sorted(each for each in os.environ.items() if each[0].startswith(("UV_", "PIP_")))
    key = digest(pack(recipe), pack(survey), indexes, _stamp([__file__, recipe.lock, *settings_files()]))
    with contextlib.suppress(OSError, Malformed):
        memo = unpack((memos.path / key).read_bytes(), _Memo)
        if _stamp(memo.paths) == memo.stamp and all(shelf.renew(each.shelved) for each in memo.build.packages):
            return memo.build

    def shelved(contents: PackageContents) -> Package:
        identity = digest((contents.name, contents.version, contents.identity))
        if not shelf.renew(name := digest(identity, recipe.interpreter.prefix)):
            shelf.add(name, contents.members())
        return Package(
            contents.name,
            contents.version,
            key="",
            size=0,
            identity=identity,
            shelved=name,
            requires=tuple(contents.requires),
            prefixed=tuple(contents.prefixed),
            origin=contents.origin,
        )

    remove(cache / "packages")  # Format 2 kept archives there.
    with tempfile.TemporaryDirectory(dir=private_folder(cache)) as scratch:
        builder = _Builder(recipe, survey, cache, Path(scratch))
        plan = builder.plan()
        paths = list({path: None for each in builder.contents for path in each.watched if scratch not in path})
        stamp, made = _stamp(paths), plan._replace(packages=tuple(map(shelved, builder.contents)))
        shelf.link(waits or any(Path(scratch).iterdir()))  # Wheels that were fetched are about to go.
    if builder.is_repeatable:
        memos.write(key, pack(_Memo(made, paths, stamp)))
    memos.trim(time.time() - _WRITING_SECONDS, limit=_MEMO_BYTES)
    shelf.trim()
    return made


def _stamp(paths: Sequence[str]) -> str:
    times = []
    for path in paths:
        try:
            times.append(os.stat(path).st_mtime_ns)
        except OSError:
            times.append(0)
    return digest(times)


class _Builder:
    """Plans one build, whose packages are to have those `contents`."""

    def __init__(self, recipe: Recipe, survey: Survey, cache: Path, scratch: Path) -> None:
        self.contents: list[PackageContents] = []
        self._recipe = recipe
        self._survey = survey
        self._ours = recipe.interpreter
        self._cache = cache
        self._scratch = scratch
        self._installation = Installation(recipe.interpreter.path)
        self._installed = Distributions(self._installation)
        self._notices: list[str] = []
        self._places: dict[str, str] = {}
        self._foreign: list[str] = []
        self._file = RequirementsFile(recipe.requirements) if recipe.requirements else None
        if self._file and self._file.digest != recipe.requirements_digest:
            raise Unobtainable(f"{recipe.requirements} has changed since the job was submitted")
        self.is_repeatable = not self._file or self._file.is_self_contained

    def plan(self) -> Build:
        recipe, ours = self._recipe, self._ours
        sends_all = recipe.mode in (USUAL, SYNC)
        if sends_all and (ours.prefix != ours.base_prefix or is_conda(ours.prefix)):
            self._places[ours.prefix] = ""
        try:
            python = self._python()
        except Unobtainable as error:
            if not recipe.program or recipe.mode != USUAL or self._file:
                raise
            version = self._refuse_python(error)  # The command may never start one.
        else:
            version = python.version if python else ""
            self._add_packages(python, sends_all)
        if sends_all and not self._survey.is_home:
            self._add_programs()
        places = [CopiedFolder(*each) for each in self._places.items()]
        return Build(self._survey, (), version, notices=self._notices, places=places, foreign=self._foreign)

    # Python.

    def _python(self) -> "Python | None":
        """Choose a Python to send, unless the node's own will do."""
        recipe, ours, theirs = self._recipe, self._ours, self._survey
        if recipe.mode == FOR_NODE:
            return None
        prefers_nodes = (theirs.keeps_python or recipe.mode == NO_SYNC) and not recipe.pickles
        if prefers_nodes and self._is_allowed(theirs.version):
            return None
        if recipe.mode != SYNC and not recipe.pickles and not self._is_allowed(ours.version):
            return None if self._is_allowed(theirs.version) else self._fetch(self._allowed_minor())
        # conda's packages need the libraries beside its Python.
        if is_conda(ours.prefix) and not theirs.keeps_python and (whole := self._copy()):
            return whole
        is_same_python = theirs.platform[:3] == ours.platform[:3]  # The implementation, minor version and ABI.
        if not is_same_python or not self._is_allowed(theirs.version):
            return self._copy() or self._fetch(ours.version if recipe.mode == SYNC else f"3.{ours.platform.minor}")
        if recipe.mode == SYNC and theirs.version != ours.version:
            return self._copy() or self._fetch(ours.version)
        return None

    def _is_allowed(self, version: str) -> bool:
        if not (self._file and self._file.requires_python):
            return True
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        try:
            return version in SpecifierSet(self._file.requires_python, prereleases=True)
        except InvalidSpecifier as error:
            raise Unobtainable(f"requires-python in {self._file.path}: {error}") from None

    def _allowed_minor(self) -> str:
        for minor in range(OLDEST_MINOR, OLDEST_MINOR + 10):
            if self._is_allowed(f"3.{minor}.99"):
                return f"3.{minor}"
        raise Unobtainable(f"{self._recipe.requirements} allows no Python from 3.{OLDEST_MINOR} on, which a node needs")

    def _copy(self) -> "Python | None":
        from clusterctl.environments import pythons

        self._check_version(self._ours.version)
        return pythons.copy_of(self._ours, self._survey.platform, self._survey.libraries)

    def _fetch(self, version: str) -> "Python":
        from clusterctl.environments import pythons

        return pythons.fetch(version, self._survey.platform, self._cache / "pythons", run_here)

    def _check_version(self, version: str) -> None:
        if platforms.numbers(version)[1] < OLDEST_MINOR and not self._recipe.program:
            raise Unobtainable(f"your Python is {version}, and a function needs 3.{OLDEST_MINOR} or later")

    def _refuse_python(self, error: Unobtainable) -> str:
        """Put programs in Python's place that fail and say why. Give the version that they stand for."""
        problem = f"your Python cannot be had for this host: {error}\nTo use the host's own, add --no-sync."
        script = f"#!/bin/sh\necho {shlex.quote(f'clusterctl: {problem}')} >&2\nexit 127\n".encode()
        names = sorted({*self._scripts(), "bin/python", "bin/python3", f"bin/python3.{self._ours.platform.minor}"})
        self.contents.append(
            PackageContents("", "", (script, names), lambda: [Member(name, content=script) for name in names])
        )
        self.is_repeatable = False
        return self._ours.version

    # Packages.

    def _add_packages(self, python: "Python | None", sends_all: bool) -> None:
        from clusterctl.environments.selection import PackageSelection

        survey = self._survey
        platform, version = (python.platform, python.version) if python else (survey.platform, survey.version)
        conda = python.conda if python and python.conda and python.conda.prefix == self._ours.prefix else None
        selection = PackageSelection(self._recipe, self._installed, platform, version, self._scratch)
        if self._file and (changed := selection.add_file(self._file)):
            self._notices.append(f"{self._file.name} gives {', '.join(changed)}")
        if self._file and self._file.is_lock:  # It fixes the content of all but paths, and may leave those unused.
            self.is_repeatable |= not any("file:" in str(each.origin) for each in selection.chosen.values())
        # conda's own go as conda installed them, and what is in no record goes as it lies.
        owners = {name: conda.owner(each.metadata) for name, each in self._installed.items()} if conda else {}
        loose = self._loose(platform, conda) if sends_all else {}
        if sends_all:
            is_all_there = all(loose.values())
            unrecorded = (name for name, each in self._installed.items() if is_all_there and not each.record.strip())
            nodes = () if python else dict(survey.installed)
            selection.add_installed({*nodes, *unrecorded, *(name for name in owners if owners[name])})
        self.contents += [each.contents(platform) for each in selection.chosen.values()]
        taken = {name for each in selection.chosen.values() for name in each.top_names()} if loose else set()
        self.contents += [each for name, each in loose.items() if each and name not in taken]
        if "hydra-core" in (self._installed if sends_all else selection.chosen):
            self._add_hydra_plugin(platform)
        if conda:
            replaced = {owners[name] for name in selection.chosen if name in owners}
            self._add_conda(conda, {owners[name]: name for name in owners if owners[name]}, replaced)
        if python:
            self.contents += [each for each in python.packages if not (conda and each.name)]
        unloadable = (name for name, each in loose.items() if not each and name not in taken)
        left_out = dict.fromkeys(unloadable, "it has binaries for this machine") | selection.left_out
        self._add_notices(platform, selection.unsettled, left_out)

    def _add_notices(self, platform: Platform, unsettled: set[str], left_out: dict[str, str]) -> None:
        if names := ", ".join(sorted(unsettled)):
            self._notices.append(
                f"uv.lock does not settle the build of {names} for {platform}, so your usual index's is sent\n"
                "To choose, give -r the file from `uv export --extra NAME -o pylock.toml`."
            )
        if left_out:
            from clusterctl.environments.selection import TRANSIENT

            reason = next(filter(TRANSIENT.search, left_out.values()), "")
            if reason:
                self.is_repeatable = False
            names = ", ".join(sorted(left_out))
            self._notices.append(f"{names} cannot be had for {platform}, so tasks there do without\n{reason}".strip())

    def _loose(self, platform: Platform, conda: CondaPrefix | None) -> dict[str, PackageContents | None]:
        """Describe what lies among the packages and is in no record, or give None for what cannot go."""
        found: dict[str, PackageContents | None] = {}
        for site, names in self._installation.sites.items():
            recorded = {"__pycache__", "clusterctl", "README.txt"}
            for each in Distributions(Installation([site])).values():
                recorded |= each.top_names()
            names = [name for name in names if name not in recorded and not (conda and conda.owner(f"{site}/{name}"))]
            hooks = redirected_hooks(site, names)
            for name in names:
                if name not in found:
                    found[name] = loose_package(site, name, hooks.get(name), platform, self._ours.platform)
        return found

    def _add_hydra_plugin(self, platform: Platform) -> None:
        """Nodes lend their own clusterctl, but not this file of its wheel, whose class a sweep's configs name."""
        ours = self._installed.get("clusterctl")
        if ours and (plugin := loose_package(ours.site, _HYDRA_PLUGIN, None, platform, self._ours.platform)):
            self.contents.append(plugin)

    def _add_conda(self, conda: CondaPrefix, distributions: dict[str, str], replaced: set[str]) -> None:
        for name in (name for name in conda.records if name not in replaced):
            each = self._installed.get(distributions.get(name, ""))
            if each and each.record.strip():
                contents = conda.contents(name, each.edits())
                self.contents.append(contents._replace(watched=[*contents.watched, *each.watched()]))
            else:
                self.contents.append(conda.contents(name))

    # Programs.

    def _add_programs(self) -> None:
        host, scripts = self._survey.platform, set(self._scripts())
        is_sent = any(f"{self._ours.prefix}/conda-meta" in each.watched for each in self.contents)
        for folder in self._recipe.program_folders:
            above = os.path.dirname(folder)
            if above == self._ours.prefix and is_sent:
                continue
            copy = f"opt/{digest(folder)[:8]}"
            if (
                is_conda(above)
                and os.path.basename(folder) == "bin"
                and (conda := CondaPrefix(above, copy)).loads_on(host)
            ):
                self.contents += map(conda.contents, conda.records)
                self._places[above] = copy
                continue
            if above in self._places and os.path.basename(folder) == "bin":
                copy = "bin"
            else:
                self._places[folder] = copy
            for name, contents in programs_in(folder, copy, scripts, self._ours.platform, host):
                if copy != "bin" or name not in scripts:
                    if contents:
                        self.contents.append(contents)
                    else:
                        self._foreign.append(name)

    def _scripts(self) -> Iterator[str]:
        return (name for each in self._installed.values() for name in each.top_names() if name.startswith("bin/"))


def build_late(software: Software, survey: Survey, cache: Path) -> Build:
    """Build for a node that the submitter did not see. It gets what the other nodes got, whatever has changed since."""
    recipe, builds = software.recipe, software.builds
    if recipe.mode == FOR_NODE:
        recipe = recipe._replace(requirements_digest=RequirementsFile(recipe.requirements).digest)
    sent = {each.name: each.version for earlier in builds for each in earlier.packages if each.version}
    if recipe.requirements:  # The file may allow newer versions than it gave, and the submitter's are preferred.
        pins = dict(recipe.installed) | {name: sent[name] for name in sent if not name.startswith("python")}
        recipe = recipe._replace(installed=[Pin(*each) for each in sorted(pins.items())])
    made = build(recipe, survey, cache)
    alike = (each for each in builds if (each.survey.platform, each.python) == (survey.platform, made.python))
    same = {(each.name, each.version): each for earlier in alike for each in earlier.packages if each.version}
    same = {name: each for name, each in same.items() if each.shelved}
    packages = [earlier if (earlier := same.get((each.name, each.version))) else each for each in made.packages]
    for each in packages:
        differs = not each.name.startswith("python") and sent.get(each.name, each.version) != each.version
        if differs and recipe.requirements:
            raise Unobtainable(f"other nodes have {each.name} {sent[each.name]}, and it could only get {each.version}")
    return made._replace(packages=packages)


class Order(NamedTuple):
    """What the head gives on stdin to a builder that it starts, which prints the packed `Build` or exits 1."""

    software: Software
    survey: Survey


def main(cache: str) -> None:
    try:
        sys.stdout.buffer.write(pack(build_late(*unpack(sys.stdin.buffer.read(), Order), Path(cache))))
    except (Unobtainable, InvalidRequest, OSError) as error:
        sys.exit(str(error))
