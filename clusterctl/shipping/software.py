"""Giving the nodes a job's Python and packages.

The submitter describes its environment as a recipe, asks each node for a survey of what it has, and builds for those
that lack something. Letting each node install for itself would need the index, its credentials and uv on every host,
and would find out only when a task starts that something cannot be had.
"""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.units import format_size
from clusterctl.client.api import Client
from clusterctl.data.outputs import is_within
from clusterctl.data.project import is_personal
from clusterctl.environments.editables import importable_in, own_code
from clusterctl.environments.installations import (
    Installation,
    is_enough,
    landmarks_at,
)
from clusterctl.environments.programs import users_folders
from clusterctl.environments.variables import LOCALE, SYSTEM_ZONE, values_in
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import environments_cache
from clusterctl.protocol.codec import pack
from clusterctl.protocol.software import Surveyed, SurveyNodes, Surveys
from clusterctl.protocol.stored import NO_SYNC, USUAL, Build, Environment, Interpreter, Recipe, Software, Survey
from clusterctl.trees.scan import Scanner

Notify = Callable[[str], object]
_NAMED = 3
# Sending less than this to a head elsewhere takes no time worth a word.
_NOTED_BYTES = 10 << 20


class SyncOptions(NamedTuple):
    """What the user has said of a job's packages."""

    mode: str = USUAL
    requirements: str = ""


def with_own_code(environment: Environment, python: Interpreter, mode: str) -> tuple[Environment, list[str]]:
    """Add to the project the user's code that Python can import from elsewhere. Also give its lone modules."""
    folder, variables = environment.folder, values_in([*environment.inherited, *environment.variables])
    entries = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    path = [os.path.normpath(os.path.join(folder, entry)) for entry in entries]
    code = own_code(Installation(() if mode == NO_SYNC else python.path), path)
    if mode == NO_SYNC:  # The hooks of editable installs stay at home.
        own = [each for each in own_code(Installation(python.path)) if is_within(each, folder) and each not in path]
        own = [os.path.dirname(each) if os.path.exists(f"{each}/__init__.py") else each for each in own]
        others = [each for each in environment.variables if not each.startswith("PYTHONPATH=")]
        if own:
            environment = environment._replace(variables=(*others, f"PYTHONPATH={os.pathsep.join([*path, *own])}"))
    tops = [top for top in (folder, *environment.roots) if not is_personal(top)]
    outside = [each for each in code if not any(is_within(os.path.realpath(each), top) for top in tops)]
    found = [path for each in outside if each != folder for path in importable_in(each)]
    modules = list(filter(os.path.isfile, found))
    roots = tuple(dict.fromkeys([*environment.roots, *filter(os.path.isdir, found)]))
    sources = [module for module in modules if module.endswith(".py")]
    return environment._replace(roots=roots, sends=(*environment.sends, *modules)), sources


def recipe_for(
    python: Interpreter, environment: Environment, sync: SyncOptions, pickles: bool = False, is_command: bool = False
) -> Recipe:
    installation, digest = Installation(python.path), ""
    if sync.requirements:
        from clusterctl.environments.uv import RequirementsFile

        digest = RequirementsFile(sync.requirements).digest
    project = "" if is_personal(environment.folder) else environment.folder
    programs = users_folders(os.environ.get("PATH", ""), project)
    # The folders from which a script is run, and those of PYTHONPATH, reach a task by its own import path.
    given = {
        environment.folder,
        *environment.path,
        *map(os.path.abspath, os.getenv("PYTHONPATH", "").split(os.pathsep)),
    }
    sites = [folder for folder in python.path if folder in installation.sites and folder != environment.folder]
    return Recipe(
        python._replace(path=sites),
        installation.pins(),
        mode=sync.mode,
        requirements=sync.requirements,
        requirements_digest=digest,
        pickles=pickles,
        program="python" if is_command else "",
        program_folders=programs,
        landmarks=landmarks_at([*sites, *programs]),
        has_sources=bool(own_code(Installation(sites)) or set(own_code(installation)) - given),
        lock=_lock_of(environment.folder),
    )


def _lock_of(folder: str) -> str:
    """Give the file by which a project chooses its packages' builds: its lock, or a pyproject.toml with sources."""
    for above in (Path(folder), *Path(folder).parents):
        for path in above / "uv.lock", above / "pylock.toml":
            if path.is_file():
                return str(path)
    path = Path(folder, "pyproject.toml")
    return str(path) if path.is_file() and b"tool.uv.sources" in path.read_bytes() else ""


def provide(client: Client, recipe: Recipe, environment: Environment, notify: Notify, node: str = "") -> str:
    """Build for the nodes that need it, or for that one node, and give the key of the job's `Software`."""
    notify = functools.cache(notify)  # Several builds may have the same notice.
    folder = "" if client.address.is_remote else environment.folder
    locales = [
        each
        for each in environment.inherited
        if LOCALE.fullmatch(name := each.partition("=")[0]) or name == SYSTEM_ZONE
    ]
    nodes = client.connection.ask(SurveyNodes(recipe, folder, locales, node), Surveys).nodes
    if lacking := [each for each in nodes if each.lacking]:
        names = ", ".join(sorted({name for each in lacking for name in each.lacking}))
        notify(
            f"there is no {names} on {_listed([each.node for each in lacking])}, so sorting or times may differ there"
        )
    builds = _build_all(recipe, nodes, notify) if not all(is_enough(recipe, each.survey) for each in nodes) else []
    scanner = Scanner()
    if client.address.is_remote:
        builds = [_with_trees(build, scanner, notify) for build in builds]
    in_place = [each.node for each in nodes if each.survey.is_in_place]
    key = scanner.lent.add_bytes(pack(Software(recipe, builds, in_place)))
    client.connection.offer(scanner, sorted({each.key for build in builds for each in build.packages} - {""}), [key])
    return key


def _build_all(recipe: Recipe, nodes: Sequence[Surveyed], notify: Notify) -> list[Build]:
    from clusterctl.environments.builder import Unobtainable, build

    names: dict[Survey, list[str]] = {}
    for each in nodes:
        names.setdefault(each.survey, []).append(each.node)
    builds, problems = [], []
    for survey in (survey for survey in names if not is_enough(recipe, survey)):
        try:
            builds.append(build(recipe, survey, environments_cache(), waits=False))
        except OSError as error:
            raise ClusterUnavailable(f"cannot take a copy of the job's packages: {error}") from None
        except Unobtainable as error:
            problems.append(
                f"the job's environment cannot be made for {_listed(names[survey])} ({survey.platform}): {error}"
            )
    if problems and (recipe.requirements or len(problems) == len(names)):
        raise InvalidRequest(f"{problems[0]}\n{_way_out(recipe, problems[0])}")
    for problem in problems:
        notify(f"{problem}\nIts tasks go to the other nodes.")
    for notice in (notice for each in builds for notice in each.notices):
        notify(notice)
    return builds


def _with_trees(build: Build, scanner: Scanner, notify: Notify) -> Build:
    """Read all of a build's packages, for a head that has no sight of the shelf."""
    from clusterctl.environments.shelf import Changed, Shelf

    shelf = Shelf(environments_cache())
    unread = {each.shelved for each in build.packages if not shelf.was_read(each.shelved)}
    try:
        trees = [shelf.read(each.shelved, scanner.lent) for each in build.packages]
    except Changed as error:
        raise ClusterUnavailable(f"a package has just changed: {error}\nSubmit the job again.") from None
    pairs = list(zip(build.packages, trees, strict=True))
    if (size := sum(tree.size for each, tree in pairs if each.shelved in unread)) > _NOTED_BYTES:
        notify(f"sending your packages and programs ({format_size(size)}) to the head, which keeps them")
    return build._replace(
        packages=[each._replace(key=tree.key, size=tree.size, list_size=tree.list_size) for each, tree in pairs]
    )


def _way_out(recipe: Recipe, problem: str) -> str:
    file = os.path.basename(recipe.requirements)
    if re.search(r"Failed to (fetch|download)|error sending request", problem):
        return "Check that this machine can reach the index."
    if file:
        cure = "" if "parse" in problem else " to versions that go together and have wheels for it, or check the index"
        return f"Change {file}{cure}."
    option = "sync=False" if recipe.pickles else "--no-sync"
    return f"Give it a Python with `up --python`, or use the nodes' own with {option}."


def _listed(names: Sequence[str]) -> str:
    shown = names[:_NAMED] if len(names) > _NAMED + 1 else names
    return ", ".join(shown) + (f" and {len(names) - _NAMED} more" if len(shown) < len(names) else "")
