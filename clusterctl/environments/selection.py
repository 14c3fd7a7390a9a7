"""This module chooses the distributions that a host is sent: the installed files where it can load them, or wheels."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from clusterctl.environments import platforms
from clusterctl.environments.distributions import Distribution, Distributions
from clusterctl.environments.installations import Installation, normalised
from clusterctl.environments.uv import RequirementsFile, Resolver, Run, Unobtainable
from clusterctl.protocol.stored import Need, Platform, Recipe


class Selection:
    """A selection is for one Python on one platform. Wheels are unpacked in `scratch`, which must outlast it."""

    def __init__(
        self,
        recipe: Recipe,
        installed: Distributions,
        platform: Platform,
        version: str,
        hosts: Mapping[str, str],
        scratch: Path,
        run: Run,
    ) -> None:
        """`hosts` has the versions of the host's own distributions, as far as the job will see them."""
        self.wheels: dict[str, Distribution] = {}  # These have been fetched, or else a requirements file lists them.
        self.listed: set[str] = set()  # The requirements file has brought these.
        self._pins = dict(recipe.installed)
        self._installed = installed
        self._platform = platform
        self._hosts = hosts
        self._markers = platforms.markers(platform, version)
        self._resolver = Resolver(platform, version, run)
        self._folders = (scratch / str(number) for number in itertools.count())

    def add_file(self, file: RequirementsFile) -> list[str]:
        """Take all that a requirements file asks for. Describe what differs from the submitter's versions."""
        if (texts := self._resolver.requirements(file)) is not None and (met := self._installed_for(texts)) is not None:
            self.wheels, self.listed = met, set(met)
            return []
        # An index does not have what came from a path, nor for every platform a build such as `2.1+cpu`.
        installed = self._installed.values()
        local = {each.name for each in installed if each.origin or ("+" in each.version and not each.is_pure)}
        preferred = [self._pinned(name) for name in self._pins if name not in local]
        self.wheels |= self._resolver.install_file(file, next(self._folders), preferred)
        self.listed = set(self.wheels)
        changed = (each for name, each in self.wheels.items() if self._pins.get(name, each.version) != each.version)
        return [f"{each} ({self._pins[each.name]} here)" for each in changed]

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
            if name not in met and (not self._is_usable(name, lambda _: False) or self._installed[name].origin):
                return None
            each = met[name] = self._installed[name]
            if requirement.url or not requirement.specifier.contains(each.version, True):
                return None
            below = itertools.product(each.requirements(), ["", *requirement.extras])
            unvisited += [pair for pair in below if pair not in unvisited]
        return met

    def beyond_file(self, needs: Iterable[Need]) -> list[Need]:
        """Leave out the needs that the requirements file has met."""
        fetched = (each for name, each in self.wheels.items() if each is not self._installed.get(name))
        modules = Installation({each.site for each in fetched}).modules
        return [need for need in needs if need.distribution not in self.listed and need.module not in modules]

    def broken_by(self, roots: Iterable[str], used: Iterable[str]) -> set[str]:
        """Name the used distributions that depend on something of which the roots bring another major version."""
        replaced = {
            name
            for name in self.closure(roots).keys() & self._hosts.keys() & self._pins.keys()
            if platforms.numbers(self._hosts[name])[0] != platforms.numbers(self._pins[name])[0]
        }
        return {name for name in used if replaced & self.closure([name]).keys()} if replaced else set()

    def choose(self, roots: Iterable[str], travels: Callable[[Distribution], bool]) -> list[Distribution]:
        """Give the roots and all that they depend on. A distribution that `travels` by other means needs no wheel."""
        roots = list(roots)
        while True:
            needed = self.closure(roots)
            to_send = [name for name in needed if name not in self.wheels and not self._is_there(name)]
            unmet = {name: needed[name] for name in to_send if not self._is_usable(name, travels)}
            if not unmet:
                wheels = (each for name, each in self.wheels.items() if name in self.listed or name in needed)
                return [*wheels, *(self._installed[name] for name in to_send)]
            self._fetch(unmet)

    def closure(self, roots: Iterable[str]) -> dict[str, str]:
        """Give the requirement for each distribution that the roots need on the host, by name."""
        needed = {name: self._pinned(name) for name in roots}
        unvisited = [(name, "") for name in needed]
        for name, extra in unvisited:
            dependant = self.wheels.get(name) or self._installed.get(name)
            for requirement in self._requirements(dependant, extra) if dependant and name not in self.listed else ():
                other = normalised(requirement.name)
                needed.setdefault(
                    other, self._pinned(other) if other in self._pins else f"{other}{requirement.specifier}"
                )
                unvisited += [(other, each) for each in ("", *requirement.extras) if (other, each) not in unvisited]
        return needed

    def _requirements(self, dependant: Distribution, extra: str) -> Iterable[Requirement]:
        for text in dependant.requirements():
            if not extra and "extra ==" in text:
                continue
            with contextlib.suppress(InvalidRequirement):
                requirement = Requirement(text)
                name, marker = normalised(requirement.name), requirement.marker
                if name == "clusterctl" or (marker and not marker.evaluate(self._markers | {"extra": extra})):
                    continue
                if name in self.listed and not requirement.specifier.contains(self.wheels[name].version, True):
                    conflict = f"{dependant} needs {name}{requirement.specifier}"
                    raise Unobtainable(f"{conflict}, but the requirements give {self.wheels[name]}")
                is_missing_here = name not in self._pins and (not marker or marker.evaluate({"extra": extra}))
                if is_missing_here and dependant.name not in self.wheels:  # The submitter does without it.
                    continue
                # A project's own dependencies are like its imports: the host's stay, whatever their versions.
                if not (name in self._hosts and (dependant.is_editable or name not in self._pins)):
                    yield requirement

    def _pinned(self, name: str) -> str:
        return f"{name}=={self._pins[name]}" if self._pins.get(name) else name

    def _is_there(self, name: str) -> bool:
        return name in self._hosts and self._hosts[name] == self._pins.get(name)

    def _is_usable(self, name: str, travels: Callable[[Distribution], bool]) -> bool:
        """Tell whether the installed files will do. They may have been replaced since the job was submitted."""
        each = self._installed.get(name)
        if each is None or each.version != self._pins.get(name):
            return False
        return travels(each) or each.loads_on(self._platform)

    def _fetch(self, unmet: dict[str, str]) -> None:
        for each in (self._installed[name] for name in unmet if name in self._installed):
            if each.origin and not each.is_condas:  # An index could have something else under that name.
                problem = f"{each} was installed from a path or URL, and the host cannot load those files"
                raise Unobtainable(f"{problem} ({', '.join(each.tags())})")
        excludes = (self._pins.keys() | self.wheels.keys()) - unmet.keys()
        try:
            self.wheels |= self._resolver.install(unmet.values(), next(self._folders), excludes)
        except Unobtainable as error:
            raise Unobtainable(f"it needs wheels of {', '.join(unmet.values())}\n{error}") from None
        if missing := unmet.keys() - self.wheels.keys():
            raise Unobtainable(f"uv installed nothing for {', '.join(sorted(missing))}")
