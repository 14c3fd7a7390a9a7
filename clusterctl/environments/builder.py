"""The builder finds what the nodes of one survey lack. It runs in the submitter, and for a late node by itself."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clusterctl.base.files import private_folder, remove
from clusterctl.base.limits import OLDEST_MINOR
from clusterctl.data.blobs import BlobDirectory
from clusterctl.environments import platforms
from clusterctl.environments.conda import CondaPrefix, is_conda
from clusterctl.environments.distributions import Distribution, Distributions, loose_module
from clusterctl.environments.installations import Installation
from clusterctl.environments.packages import Contents, put, scan
from clusterctl.environments.uv import RequirementsFile, Unobtainable, digest, run_here
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.software import FOR_NODE
from clusterctl.protocol.stored import (
    AS_NEEDED,
    NO_SYNC,
    SYNC,
    Build,
    Need,
    Package,
    Pin,
    Platform,
    Recipe,
    Software,
    Survey,
)
from clusterctl.trees.scan import Scanner, StampIndex, until_steady
from clusterctl.trees.store import Store

if TYPE_CHECKING:
    from clusterctl.environments.pythons import Python
    from clusterctl.environments.selection import Selection

__all__ = ["Unobtainable", "build"]

_MEMO_BYTES = 64 << 20

# This hands a build's packages to the head, or raises `Unavailable` if it lacks what the scanner does too.
Send = Callable[[Scanner, Build], object]


class _Memo(NamedTuple):
    """A build is remembered with the files that it came from, and holds for as long as they are as they were."""

    build: Build
    paths: Sequence[str]
    stamp: str


def build(recipe: Recipe, survey: Survey, cache: Path, send: Send, held: Container[str] = ()) -> Build:
    """Give the build once it is sent, or raise `Unobtainable`. The trees that nodes have `held` are not read again."""
    memos = BlobDirectory(cache / "builds")
    key = digest(pack(recipe), pack(survey), _stamp([__file__]))  # Another release may build otherwise.
    with contextlib.suppress(OSError, Malformed):
        memo = unpack((memos.path / key).read_bytes(), _Memo)
        if _stamp(memo.paths) == memo.stamp:
            send(Scanner(), memo.build)
            return memo.build

    def read(identity: str, scanner: Scanner) -> Package:
        with contextlib.suppress(OSError, Malformed):
            if (known := unpack((memos.path / identity).read_bytes(), Package)).key in held:
                return known
        memos.write(identity, pack(package := scan(builder.contents[identity], identity, scanner)))
        return package

    def scan_and_send(scanner: Scanner) -> Build:
        made = plan._replace(packages=tuple(read(each.identity, scanner) for each in plan.packages))
        send(scanner, made)
        return made

    remove(cache / "packages")  # Format 2 kept archives there.
    with tempfile.TemporaryDirectory(dir=private_folder(cache)) as scratch:
        builder = _Builder(recipe, survey, cache, Path(scratch))
        plan = builder.build()
        stamp = _stamp(builder.sources)
        made = until_steady(StampIndex(cache.with_name("stamps"), f"{recipe.interpreter.prefix}/lib"), scan_and_send)
    if builder.is_repeatable:
        memos.write(key, pack(_Memo(made, builder.sources, stamp)))
    memos.trim(time.time(), limit=_MEMO_BYTES)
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
    """Plans one build. Its packages have no trees yet, and their `contents` go by their identities."""

    def __init__(self, recipe: Recipe, survey: Survey, cache: Path, scratch: Path) -> None:
        self.sources: list[str] = []
        self.contents: dict[str, Contents] = {}
        self._recipe = recipe
        self._survey = survey
        self._lacking = set(survey.lacking)
        self._is_conda = is_conda(recipe.interpreter.prefix)
        self._cache = cache
        self._scratch = scratch
        self._installation = Installation(recipe.interpreter.path)
        self._installed = Distributions(self._installation)
        self._file = RequirementsFile(recipe.requirements) if recipe.requirements else None
        if self._file and self._file.digest != recipe.requirements_digest:
            raise Unobtainable(f"{recipe.requirements} has changed since the job was submitted")
        self.is_repeatable = not self._file or self._file.says_it_all

    def build(self) -> Build:
        """Send all that the code might import, or failing that, what it surely does."""
        needs = () if self._recipe.mode == NO_SYNC else self._recipe.needs
        python = self._python()
        needs = (*needs, *self._optional_dependencies(needs if python else self._survey.lacking)) if needs else ()
        try:
            return self._with_any_python(python, needs)
        except Unobtainable as error:
            optional = [need for need in needs if not need.required and (python or need in self._lacking)]
            if self._recipe.mode == SYNC or not optional:
                raise
            reason, self.is_repeatable = error, False
        kept = [need for need in needs if need not in optional]
        made, left_out = self._with_any_python(python, kept), []
        for need in optional:
            try:
                made = self._with_any_python(python, [*kept, need])
                kept.append(need)
            except Unobtainable:
                left_out.append(need.distribution or need.module)
        notice = f"{', '.join(dict.fromkeys(left_out))} cannot be sent, so a task that imports it will fail: {reason}"
        return made._replace(notices=(*made.notices, notice)) if left_out else made

    def _optional_dependencies(self, sent: Iterable[Need]) -> list[Need]:
        """Give what the imported packages use if it is installed, since they may give other results without it."""
        names = {name for need in sent if not self._file for name in self._installed.optional_for(need.distribution)}
        hosts = dict(self._survey.installed)
        self._lacking.update(Need(name) for name in names if name not in hosts)
        return [Need(name) for name in sorted(names)]

    def _python(self) -> "Python | None":
        """Choose a Python to send, unless the node's own will do."""
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        recipe, ours, theirs = self._recipe, self._recipe.interpreter, self._survey
        if recipe.mode == FOR_NODE:
            return None
        if recipe.mode == SYNC:
            whole = self._copy() if self._is_conda else None  # Its packages need the libraries beside its Python.
            return whole or (None if theirs.version == ours.version else self._copy() or self._fetch(ours.version))
        if recipe.pickles:
            same = theirs.platform.minor == ours.platform.minor
            return None if same else self._copy() or self._fetch(f"3.{ours.platform.minor}")
        try:
            allowed = SpecifierSet(self._file.requires_python if self._file else "", prereleases=True)
        except InvalidSpecifier as error:
            raise Unobtainable(f"requires-python in {recipe.requirements}: {error}") from None
        if theirs.version in allowed:
            return None
        if ours.version in allowed:
            return self._copy() or self._fetch(ours.version)
        for minor in range(OLDEST_MINOR, OLDEST_MINOR + 10):
            if f"3.{minor}.99" in allowed:
                return self._fetch(f"3.{minor}")
        raise Unobtainable(
            f"{recipe.requirements} requires Python {allowed}, and a node needs 3.{OLDEST_MINOR} or later"
        )

    def _copy(self) -> "Python | None":
        from clusterctl.environments import pythons

        if self._recipe.interpreter.platform.minor < OLDEST_MINOR:
            return None
        return pythons.copy_of(self._recipe.interpreter, self._survey.platform, self._survey.libraries)

    def _fetch(self, version: str) -> "Python":
        from clusterctl.environments import pythons

        if platforms.numbers(version)[1] < OLDEST_MINOR:
            raise Unobtainable(f"your Python is {version}, and a node needs 3.{OLDEST_MINOR} or later")
        return pythons.fetch(version, self._survey.platform, self._cache / "pythons", run_here)

    def _with_any_python(self, python: "Python | None", needs: Sequence[Need]) -> Build:
        """Send the submitter's Python too where that spares an index: always for conda, and else if wheels fail."""
        if python or self._file:
            return self._with(python, needs)
        if self._is_conda and self._lacks_condas_binaries(needs) and (copy := self._copy()):
            return self._with(copy, needs)
        try:
            return self._with(None, needs)
        except Unobtainable:
            other_minor = self._survey.platform.minor != self._recipe.interpreter.platform.minor
            if not (other_minor and (copy := self._copy())):
                raise
        return self._with(copy, needs)

    def _lacks_condas_binaries(self, needs: Sequence[Need]) -> bool:
        from clusterctl.environments.selection import Selection

        ours, hosts = self._recipe.interpreter, dict(self._survey.installed)
        selection = Selection(
            self._recipe, self._installed, ours.platform, ours.version, hosts, self._scratch, run_here
        )
        names = selection.closure(need.distribution for need in needs if need in self._lacking)
        lacking = (each for name, each in self._installed.items() if name in names and hosts.get(name) != each.version)
        return any(each.is_condas and not each.is_pure for each in lacking)

    def _with(self, python: "Python | None", needs: Sequence[Need]) -> Build:
        """Make the build that meets those needs, in that Python or else in the node's."""
        from clusterctl.environments.selection import Selection

        recipe, survey = self._recipe, self._survey
        platform, version = (python.platform, python.version) if python else (survey.platform, survey.version)
        isolated = bool(python) or recipe.mode == SYNC or survey.foreign
        hosts = {} if isolated else dict(survey.installed)
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))
        selection = Selection(recipe, self._installed, platform, version, hosts, scratch, run_here)
        changed = selection.add_file(self._file) if self._file else []
        needs = selection.beyond_file(needs)
        lacking = [need for need in needs if isolated or need in self._lacking]

        roots = {need.distribution for need in lacking} - {""}
        if recipe.mode == SYNC:
            roots |= {pin.name for pin in recipe.installed} - {"clusterctl"}
        elif isolated and recipe.mode == AS_NEEDED:  # A runner reads arrays with it, whatever the task imports.
            roots |= {"numpy"} & self._installed.keys()
        roots |= selection.broken_by(roots, {need.distribution for need in needs} - {""})

        contents = self._distributions(selection, roots, platform, self._conda_of(python))
        for module in {need.module for need in lacking if not need.distribution} & self._installation.modules.keys():
            contents.append(loose_module(self._installation.modules[module], platform))
            self.is_repeatable = False
        contents += python.packages if python else ()
        chosen = {digest(each[:3]): each for each in contents}
        self.contents |= chosen
        packages = [Package(each.name, each.version, "", 0, identity) for identity, each in chosen.items()]
        notices = [f"{os.path.basename(recipe.requirements)} gives {', '.join(changed)}"] if changed else []
        return Build(survey, packages, version if python else "", isolated, notices)

    def _conda_of(self, python: "Python | None") -> CondaPrefix | None:
        """Give the submitter's conda environment, if the Python that is sent is that one's."""
        return (
            python.conda if python and python.conda and python.conda.prefix == self._recipe.interpreter.prefix else None
        )

    def _distributions(
        self, selection: "Selection", roots: set[str], platform: Platform, conda: CondaPrefix | None
    ) -> list[Contents]:
        """Describe the roots and all that they depend on. One that conda installed goes as conda's packages."""

        def owner(each: Distribution) -> str:
            return conda.owner(each.metadata) if conda and each is self._installed.get(each.name) else ""

        chosen = {each: owner(each) for each in selection.choose(sorted(roots), lambda each: bool(owner(each)))}
        self.sources = [path for each in chosen if each is self._installed.get(each.name) for path in each.watched()]
        contents = [each.contents(platform) for each, owned in chosen.items() if not owned]
        if conda:
            edits = {owned: each.edits() for each, owned in chosen.items() if owned and each.record.strip()}
            owners = conda.records if self._recipe.mode == SYNC else filter(None, chosen.values())
            contents += [conda.contents(name, edits.get(name) or ()) for name in conda.closure(owners)]
        return contents


def build_late(software: Software, survey: Survey, cache: Path, store: Store, held: Container[str] = ()) -> Build:
    """Build for a node that the submitter did not see. It gets what the other nodes got, whatever has changed since."""
    recipe, builds = software
    if recipe.mode == FOR_NODE:
        recipe = recipe._replace(requirements_digest=RequirementsFile(recipe.requirements).digest)
    sent = {each.name: each.version for earlier in builds for each in earlier.packages if each.name}
    if recipe.requirements:  # The file may allow newer versions than it gave, and the submitter's are preferred.
        pins = dict(recipe.installed) | {name: sent[name] for name in sent.keys() - {"python"} if sent[name]}
        recipe = recipe._replace(installed=[Pin(*each) for each in sorted(pins.items())])

    def send(scanner: Scanner, made: Build) -> None:
        put(store, scanner, [each for each in made.packages if each.key not in held])

    made = build(recipe, survey, cache, send, held)
    alike = (each for each in builds if (each.survey.platform, each.python) == (survey.platform, made.python))
    same = {each.name: each for earlier in alike for each in earlier.packages if each.name}
    packages = [same.get(each.name, each).renewed([each]) for each in made.packages]
    for each in packages if recipe.requirements else ():
        if each.name != "python" and sent.get(each.name, each.version) != each.version:
            raise Unobtainable(f"other nodes have {each.name} {sent[each.name]}, and it could only get {each.version}")
    return made._replace(packages=packages)


class Order(NamedTuple):
    """The head gives this on stdin to a builder that it starts, which prints the packed `Build` or exits 1."""

    software: Software
    survey: Survey
    held: Sequence[str]


def main(cache: str, store: str) -> None:
    try:
        software, survey, held = unpack(sys.stdin.buffer.read(), Order)
        sys.stdout.buffer.write(pack(build_late(software, survey, Path(cache), Store(Path(store)), set(held))))
    except (Unobtainable, InvalidRequest, OSError) as error:
        sys.exit(str(error))
