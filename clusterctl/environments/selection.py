"""Chooses the distributions that a host is given: the installed files where it can load them, and otherwise wheels."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from clusterctl.environments import platforms
from clusterctl.environments.distributions import Distribution, Distributions
from clusterctl.environments.installations import normalised
from clusterctl.environments.locks import Lock, from_other_indexes, project_dependencies
from clusterctl.environments.uv import RequirementsFile, Resolver, Unobtainable
from clusterctl.protocol.stored import Platform, Recipe

_OUTAGE = re.compile(r"Failed to fetch(?!.*status client error)")
# After one of these, the next job may fare better.
TRANSIENT = re.compile(r"Failed to (fetch|download)|cannot read the project's lock|401 Unauthorized|403 Forbidden")


class PackageSelection:
    """A selection is for one Python on one platform. Wheels are unpacked in `scratch`, which must outlast it."""

    def __init__(
        self, recipe: Recipe, installed: Distributions, platform: Platform, version: str, scratch: Path
    ) -> None:
        self.chosen: dict[str, Distribution] = {}
        self.left_out: dict[str, str] = {}  # By name, why it cannot be had.
        self.unsettled: set[str] = set()  # The usual index gave these, though the lock has builds from another.
        self._outage = ""  # Why the index cannot be reached, if it cannot.
        self._recipe = recipe
        self._pins = dict(recipe.installed)
        self._installed = installed
        self._platform = platform
        self._version = version
        self._own = recipe.interpreter.platform
        self._markers = platforms.markers(platform, version)
        self._resolver = Resolver(platform, version, like=recipe.interpreter)
        self._folders = (scratch / str(number) for number in itertools.count())

    def add_file(self, file: RequirementsFile) -> list[str]:
        """Take all that a requirements file asks for. Describe what differs from the submitter's versions."""
        if (texts := self._resolver.requirements(file)) is not None and (met := self._installed_for(texts)) is not None:
            self.chosen |= met
            return []
        self.chosen |= self._resolver.install_file(file, next(self._folders), self._preferred())
        changed = (each for name, each in self.chosen.items() if self._pins.get(name, each.version) != each.version)
        return [f"{each} ({self._pins[each.name]} here)" for each in changed]

    def add_installed(self, passed_over: Collection[str]) -> None:
        """Take all of the submitter's other packages, and whatever they need only on the host."""
        wanted = {name: f"{name}=={pin}" if pin else name for name, pin in self._pins.items()}
        while wanted := {name: text for name, text in wanted.items() if self._is_undecided(name, passed_over)}:
            self.chosen |= {name: self._installed[name] for name in wanted if self._is_usable(name)}
            self._fetch({name: text for name, text in wanted.items() if name not in self.chosen}, passed_over)
            if platforms.is_as_good(self._platform, self._own):
                return
            wanted = dict(self._needed_only_there())

    def _is_undecided(self, name: str, passed_over: Collection[str]) -> bool:
        return not (name in self.chosen or name in self.left_out or name in passed_over or name == "clusterctl")

    def _preferred(self) -> list[str]:
        """Pin the submitter's versions, less those that an index may lack: from a path, or a build like `2.1+cpu`."""
        installed = self._installed.values()
        local = {each.name for each in installed if each.origin or ("+" in each.version and not each.is_pure)}
        return [f"{name}=={version}" for name, version in self._pins.items() if version and name not in local]

    def _installed_for(self, texts: Iterable[str]) -> dict[str, Distribution] | None:
        """Give the installed distributions that meet these requirements on the host, if they meet them all."""
        met, unvisited = {}, [(text, "") for text in texts]
        for text, extra in unvisited:
            try:
                requirement = Requirement(text)
            except (InvalidRequirement, TypeError):  # uv will say what is wrong with it.
                return None
            name, marker = normalised(requirement.name), requirement.marker
            if name == "clusterctl" or (marker and not marker.evaluate(self._markers | {"extra": extra})):
                continue
            if name not in met and (not self._is_usable(name) or self._installed[name].origin):
                return None
            each = met[name] = self._installed[name]
            if requirement.url or not requirement.specifier.contains(each.version, prereleases=True):
                return None
            below = itertools.product(each.requirements(), ["", *requirement.extras])
            unvisited += [pair for pair in below if pair not in unvisited]
        return met

    def _needed_only_there(self) -> Iterator[tuple[str, str]]:
        """Yield the names and requirements of dependencies that the submitter lacks, other than by choice."""
        here = platforms.markers(self._own, self._recipe.interpreter.version)
        # Each list of requirements has the extra that is asked of it, and whether the submitter's installer saw that.
        unvisited = [(each.requirements(), "", each is self._installed.get(name)) for name, each in self.chosen.items()]
        unvisited.append((project_dependencies(self._recipe.lock), "", True))
        for texts, extra, was_seen in unvisited:
            for text in (text for text in texts if bool(extra) == bool(re.search("extra *==", text))):
                with contextlib.suppress(InvalidRequirement):
                    requirement = Requirement(text)
                    other, marker = normalised(requirement.name), requirement.marker
                    if marker and not marker.evaluate(self._markers | {"extra": extra}):
                        continue
                    is_seen = was_seen and (not marker or marker.evaluate(here | {"extra": extra}))
                    if other in self.chosen:
                        is_seen &= self.chosen[other] is self._installed.get(other)
                        below = [(self.chosen[other].requirements(), each, is_seen) for each in requirement.extras]
                        unvisited += [each for each in below if each not in unvisited]
                    elif not is_seen:
                        yield other, text.partition(";")[0]

    def _is_usable(self, name: str) -> bool:
        """Tell whether the installed files will do. They may have been replaced since the job was submitted."""
        each = self._installed.get(name)
        return each is not None and each.version == self._pins.get(name) and each.loads_on(self._platform, self._own)

    def _fetch(self, unmet: dict[str, str], passed_over: Collection[str]) -> None:
        """Get wheels, by the project's lock as far as that has them."""
        locked = {}
        for name in list(unmet):
            try:
                if (each := self._installed.get(name)) and each.origin and not each.is_condas:
                    raise Unobtainable("it was built from a path or URL")  # An index may have another of that name.
                if requirement := self._locked(name):
                    locked[name] = requirement
            except Unobtainable as error:
                self.left_out[name] = str(error)
        self._install(locked, excludes=None)
        others = {name: text for name, text in unmet.items() if name not in locked and name not in self.left_out}
        if self._outage:  # Each attempt may take a minute.
            self.left_out |= dict.fromkeys(others, self._outage)
            return
        self._install(others, {*self._pins, *self.chosen, *passed_over})
        self._outage = next(filter(_OUTAGE.search, (self.left_out.get(name, "") for name in others)), "")
        if others and self._recipe.lock:
            self.unsettled |= from_other_indexes(self._recipe.lock) & others.keys() & self.chosen.keys()

    def _install(self, requirements: dict[str, str], excludes: set[str] | None) -> None:
        """Install as many as can be had. With no `excludes`, install none of their dependencies."""
        if not requirements:
            return
        try:
            others = None if excludes is None else excludes - requirements.keys()
            self.chosen = self._resolver.install(requirements.values(), next(self._folders), others) | self.chosen
            self.left_out |= dict.fromkeys(requirements.keys() - self.chosen.keys(), "uv installed nothing for it")
        except Unobtainable as error:
            items = list(requirements.items())
            if len(items) == 1 or _OUTAGE.search(str(error)):
                self.left_out |= dict.fromkeys(requirements, str(error))
            else:
                self._install(dict(items[::2]), excludes)
                self._install(dict(items[1::2]), excludes)

    def _locked(self, name: str) -> str:
        """Give the lock's requirement, unless the submitter has installed another version than the lock's."""
        if isinstance(self._lock, Unobtainable):
            raise self._lock
        lock, here, there = self._lock
        if not lock or name not in there:
            return ""
        if name in self._pins and here.get(name, {}).get("version") != self._pins[name]:
            return ""
        if not (requirement := lock.requirement(there[name], self._platform)).partition("#")[0].endswith(".whl"):
            raise Unobtainable("the project's lock has no wheel of it for that platform")
        return requirement

    @functools.cached_property
    def _lock(self) -> tuple[Lock | None, dict[str, dict[str, str]], dict[str, dict[str, str]]] | Unobtainable:
        """The project's lock with its entries for this machine and for the host, or why it cannot be read."""
        if not self._recipe.lock:
            return None, {}, {}
        try:
            lock = self._resolver.lock_of(RequirementsFile(self._recipe.lock), self._preferred())
        except Unobtainable as error:
            return Unobtainable(f"uv cannot read the project's lock: {error}")
        here = lock.entries(self._own, self._recipe.interpreter.version)
        return lock, here, lock.entries(self._platform, self._version)
