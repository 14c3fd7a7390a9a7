"""A node makes a job's variables from the submitter's and its own.

The submitter's win, except over what the node's `--setup` has set. A path among them counts only if it leads somewhere
here: into the project's copy, into the job's environment, or to something that this host has too.

Of the node's own, a host keeps what its login has set. A node that was started from the user's shell, here or through
sbatch, has that day's variables, and keeps only those that describe the machine.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from clusterctl.base import system
from clusterctl.data.copy_paths import moved_in
from clusterctl.data.outputs import is_within
from clusterctl.environments.programs import is_systems
from clusterctl.environments.variables import (
    BEFORE_SETUP,
    LOCALE,
    PATHS,
    SET_BY_SHELLS,
    SYSTEM_ZONE,
    is_of_the_machine,
    values_in,
)

_ZONES = "/usr/share/zoneinfo"
_LISTS = {
    *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH"),
    *("CMAKE_PREFIX_PATH", "MANPATH", "CLASSPATH", "PERL5LIB", "R_LIBS", "NODE_PATH"),
}
_NODES_CARDS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


class Situation(NamedTuple):
    """What one job has on this node."""

    is_home: bool  # The node is on the submitter's machine.
    is_away: bool  # The head is not.
    tops: Sequence[str]  # The project's folders.
    places: Sequence[tuple[str, str]] = ()  # Each folder of the submitter's, with its copy here.
    has_users_programs: bool = True  # Otherwise its PATH is the project's and the node's alone.


class Composed(NamedTuple):
    """A job's variables, before those that it names."""

    variables: dict[str, str]  # Their PYTHONPATH is the node's own.
    python_path: str = ""  # The submitter's.
    followed: Sequence[str] = ()
    withheld: Sequence[str] = ()


class NodeVariables:
    """The variables that a node has started with. They are `stale` if they come from the shell that ran `up`."""

    def __init__(self, environment: Mapping[str, str], stale: bool) -> None:
        self.own = {name: value for name, value in environment.items() if name not in (*SET_BY_SHELLS, BEFORE_SETUP)}
        self._is_stale = stale
        before = f"\n{environment.get(BEFORE_SETUP, '')}\n"
        changed = (name for name, value in self.own.items() if f"\n{name}={value}\n" not in before)
        self._by_setup = set(changed) if BEFORE_SETUP in environment else set()
        self.before_setup = values_in(before.splitlines()) if BEFORE_SETUP in environment else self.own

    def added_by_setup(self, name: str) -> list[str]:
        """Give the entries that `--setup` has added to a list such as PATH."""
        before = _entries(self.before_setup.get(name, ""))
        return [entry for entry in _entries(self.own.get(name, "")) if entry not in before]

    def _lasts(self, name: str, where: Situation) -> bool:
        """Say whether a job has one of the node's own variables if the submitter has none of that name."""
        if name in self._by_setup or name.startswith("CLUSTERCTL_") or name in _NODES_CARDS:
            return True
        if self._is_stale and not where.is_away:
            return not where.is_home and (is_of_the_machine(name) or name in ("PATH", "LD_LIBRARY_PATH"))
        return not LOCALE.fullmatch(name) and not name.endswith("_NUM_THREADS")

    def compose(self, inherited: Sequence[str], where: Situation) -> Composed:
        if not inherited:
            return Composed(dict(self.own))
        given = values_in(inherited)
        withheld = {entry for entry in inherited if "=" not in entry}
        paths, zone = given.pop(PATHS, "").split(), given.pop(SYSTEM_ZONE, "")
        if zone and not where.is_home:
            given["TZ"] = zone
        kept = (name for name in self.own if self._lasts(name, where) or (name in withheld and is_of_the_machine(name)))
        variables = {name: self.own[name] for name in kept}
        python_path = given.get("PYTHONPATH", "")
        for name, value in given.items():
            if name == "PYTHONPATH":
                continue
            value = moved_in(value, where.places)
            if name in _LISTS:
                if merged := self._list(name, value, variables.get(name, ""), where):
                    variables[name] = merged
            elif name in self._by_setup or (name in paths and not _leads_somewhere(value, where)):
                withheld.add(name)
            elif not where.is_home and not _is_known(name, value):
                variables[name] = "C.UTF-8" if name != "TZ" else "UTC0"
            else:
                variables[name] = value
        return Composed(variables, python_path, sorted(given.keys() - withheld), sorted(withheld))

    def _list(self, name: str, value: str, own: str, where: Situation) -> str:
        """Merge a list of folders with the node's. On a host, those take the place of the submitter's system's."""
        merged = self.added_by_setup(name)
        for entry in value.split(os.pathsep):
            is_projects = not entry.startswith("/") or any(is_within(entry, top) for top in where.tops)
            if where.is_home or is_projects:
                merged.append(entry)
            elif is_systems(entry):
                merged += _entries(own)
                if name != "PATH" and os.path.exists(entry):
                    merged.append(entry)
            elif os.path.exists(entry) and (where.has_users_programs or name != "PATH"):
                merged.append(entry)
        if where.is_home:
            return os.pathsep.join(merged)
        return os.pathsep.join(dict.fromkeys([*merged, *_entries(own)]))


def lacking_locales(variables: Iterable[str]) -> list[str]:
    """Give those of the locales and time zones, which come as NAME=VALUE, that this machine does not have."""
    return sorted({value for name, value in values_in(variables).items() if not _is_known(name, value)})


def _is_known(name: str, value: str) -> bool:
    """Say whether this machine has the locale or time zone that a variable names, if it names one."""
    if name in ("TZ", SYSTEM_ZONE):  # A rule such as `CET-1CEST` needs no file.
        is_rule = re.fullmatch(r"UTC|Etc/UTC|GMT|[A-Za-z<][^/]*[0-9].*|", value)
        return bool(is_rule) or os.path.exists(os.path.join(_ZONES, value.removeprefix(":")))
    return not value or name == "LANGUAGE" or not LOCALE.fullmatch(name) or system.has_locale(value)


def _leads_somewhere(path: str, where: Situation) -> bool:
    tops = (*where.tops, *(copy for _, copy in where.places))
    return where.is_home or any(is_within(path, top) for top in tops) or os.path.lexists(path)


def _entries(text: str) -> list[str]:
    return text.split(os.pathsep) if text else []
