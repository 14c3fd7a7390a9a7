"""A submitter finds what its job needs, asks the nodes what they have, and hands the head the difference."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from clusterctl.base.limits import KIB
from clusterctl.base.units import format_size
from clusterctl.client.connection import Connection
from clusterctl.data import project
from clusterctl.data.outputs import is_within
from clusterctl.environments.imports import Imports
from clusterctl.environments.installations import is_enough, suits_every_node
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import environments_cache
from clusterctl.protocol.codec import pack
from clusterctl.protocol.software import Surveyed, SurveyNodes, Surveys
from clusterctl.protocol.stored import AS_NEEDED, Build, Environment, Recipe, Software, Survey
from clusterctl.trees.scan import Scanner

_NAMED = 3
_LARGE_BYTES = 32 * KIB


class Wishes(NamedTuple):
    """This is what the user has said of a job's packages."""

    mode: str = AS_NEEDED
    requirements: str = ""


def users_path(variables: Iterable[str], folder: str) -> list[str]:
    """Give the entries of a job's own PYTHONPATH. A relative one is meant from the job's folder."""
    text = next((each.partition("=")[2] for each in variables if each.startswith("PYTHONPATH=")), "")
    return [os.path.normpath(os.path.join(folder, entry)) for entry in text.split(os.pathsep)] if text else []


def with_own_code(environment: Environment, imports: Imports) -> tuple[Environment, list[str]]:
    """Make the user's modules importable as they are here. Also give those that lie alone outside the project."""
    outside = [path for path in sorted(imports.code) if not is_within(os.path.realpath(path), environment.folder)]
    outside = [path for path in outside if not project.is_personal(path)]
    entries = os.pathsep.join([*users_path(environment.variables, environment.folder), *imports.sources])
    others = [each for each in environment.variables if not each.startswith("PYTHONPATH=")]
    modules = list(filter(os.path.isfile, outside))
    return environment._replace(
        variables=(*others, f"PYTHONPATH={entries}") if entries else tuple(others),
        roots=tuple(dict.fromkeys([*environment.roots, *filter(os.path.isdir, outside)])),
        sends=(*environment.sends, *modules, *imports.binaries),
    ), modules


def recipe_for(imports: Imports, wishes: Wishes, pickles: bool = False, program: str = "") -> Recipe:
    installation, digest = imports.installation, ""
    if wishes.requirements:
        from clusterctl.environments.uv import RequirementsFile

        digest = RequirementsFile(wishes.requirements).digest
    listing = installation.pins(), sorted(installation.modules), imports.needs()
    return Recipe(imports.interpreter, *listing, wishes.mode, wishes.requirements, digest, pickles, program)


def provide(connection: Connection, recipe: Recipe, notify: Callable[[str], object], node: str = "") -> str:
    """Upload what the nodes lack, or that one node, and give the key of the job's `Software`.

    The key is empty if Python calls are to keep to the nodes that have their version, since no other can be given it.
    """
    nodes = () if suits_every_node(recipe) else connection.ask(SurveyNodes(recipe, node), Surveys).nodes
    lacking = [each for each in nodes if not is_enough(recipe, each.survey)]
    builds = _build_all(connection, recipe, lacking, nodes, functools.cache(notify)) if lacking else []
    if builds is None:
        return ""
    key = (scanner := Scanner()).lent.add_bytes(pack(Software(recipe, builds)))
    connection.offer(scanner, (), [key])
    return key


def _build_all(
    connection: Connection,
    recipe: Recipe,
    lacking: Sequence[Surveyed],
    nodes: Sequence[Surveyed],
    notify: Callable[[str], object],
) -> list[Build] | None:
    from clusterctl.environments.builder import Unobtainable, build

    held: dict[Survey, dict[str, set[str]]] = {}  # By node.
    for each in lacking:
        held.setdefault(each.survey, {})[each.node] = set(each.held)
    builds, announced, minor = [], set(), recipe.interpreter.platform.minor

    def send(scanner: Scanner, made: Build) -> None:
        if made.survey not in announced:
            announced.add(made.survey)
            _announce(recipe, made, held[made.survey], notify)
        if unsent := {each.key for each in made.packages} - set.intersection(*held[made.survey].values()):
            nearby = "" if connection.address.is_remote else _large_files(scanner)
            connection.offer(scanner, sorted(unsent), nearby=nearby)

    for survey in sorted(held, key=lambda each: each.platform.minor == minor):  # Those that may be given up go first.
        hosts = _listed(list(held[survey]))
        try:
            builds.append(build(recipe, survey, environments_cache(), send, set.intersection(*held[survey].values())))
        except OSError as error:
            raise ClusterUnavailable(f"cannot take a copy of the job's packages: {error}") from None
        except Unobtainable as error:
            problem = f"the job's environment cannot be made for {hosts} ({survey.platform}): {error}"
            others_can = survey.platform.minor != minor and any(each.survey.platform.minor == minor for each in nodes)
            if not (recipe.pickles and others_can and recipe.mode == AS_NEEDED and not recipe.requirements):
                raise InvalidRequest(f"{problem}\n{_way_out(recipe, problem)}") from None
            notify(f"{problem}\nCalls go to the nodes with Python 3.{minor}, and nothing is sent.")
            return None
    return builds


def _large_files(scanner: Scanner) -> str:
    """List the scanned files that a head on this machine reads more cheaply than it is sent them."""
    on_disk = (file for file in (*scanner.fresh, *scanner.lent.spare) if file.modified_ns is not None)
    return scanner.lent.add_tree(file for file in on_disk if file.size >= _LARGE_BYTES)


def _way_out(recipe: Recipe, problem: str) -> str:
    file = os.path.basename(recipe.requirements)
    if re.search(r"Failed to (fetch|download)|error sending request", problem):
        return "Check that this machine can reach the index."
    if file:
        cure = "" if "parse" in problem else " to versions that go together and have wheels for it, or check the index"
        return f"Change {file}{cure}."
    named, nothing = ("requirements=", "sync=False") if recipe.pickles else ("-r FILE", "--no-sync")
    return (
        f"Check the index, name versions that have wheels for it with {named}, or install them there and use {nothing}."
    )


def _announce(recipe: Recipe, build: Build, held: dict[str, set[str]], notify: Callable[[str], object]) -> None:
    """Say what is to be sent, which is nothing if the nodes have it from earlier jobs."""
    unsent = {node: [each for each in build.packages if each.key not in keys] for node, keys in held.items()}
    for notice in build.notices:
        notify(notice)
    if packages := max(unsent.values(), key=lambda packages: sum(each.size for each in packages)):
        first = {"python", *(need.distribution for need in recipe.needs)}
        ordered = sorted(
            (each for each in packages if each.name), key=lambda each: (each.name not in first, -each.size)
        )
        names = _listed([f"{each.name} {each.version}".strip() for each in ordered]) or "packages"
        size = format_size(sum(each.size for each in packages))
        notify(f"sending {names} ({size}) to {_listed([node for node in unsent if unsent[node]])}")


def _listed(names: Sequence[str]) -> str:
    shown = names[:_NAMED] if len(names) > _NAMED + 1 else names
    return ", ".join(shown) + (f" and {len(names) - _NAMED} more" if len(shown) < len(names) else "")
