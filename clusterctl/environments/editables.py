"""An editable install is a hook among the packages that leads to the user's own code, by its absolute path.

The hook is a `.pth` file, or a module that one imports. On a host that code is in the job's copy of the project. So
each such path in a hook gets the copy's root put before it as Python starts. That needs no knowledge of the tool that
wrote the hook, and one environment serves all copies.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from clusterctl.base.processes import PACKAGE
from clusterctl.data.project import entries_in, is_personal
from clusterctl.environments.installations import Installation
from clusterctl.environments.programs import is_systems
from clusterctl.protocol.software import ROOT_VARIABLE

_ROOT = f"__import__('os').environ.get('{ROOT_VARIABLE}', '')"
_LITERAL = re.compile(r"""(?<!\w)r?(['"])(/[^'"\n]+)\1""")
_LINE = re.compile(r"(?m)^(/.*?)\s*$")
# A folder without `__init__.py` is taken for a namespace package if there is a module among so many names, so deep.
_NAMES, _DEPTH = 200, 3


def redirected_hooks(site: str, names: Sequence[str]) -> dict[str, bytes]:
    """Give the content that those of the files need which are hooks, and lead to the user's code."""

    def in_literal(found: re.Match[str]) -> str:
        return f"({_ROOT} + {found[0]})" if _is_users(found[2]) else found[0]

    def in_line(found: re.Match[str]) -> str:
        return f"import sys; sys.path.append({_ROOT} + {found[1]!a})" if _is_users(found[1]) else found[0]

    hooks = {}
    for name, text in _hooks(site, names):
        new = _LITERAL.sub(in_literal, text)
        if name.endswith(".pth"):
            new = _LINE.sub(in_line, new)
        if new != text:
            hooks[name] = os.fsencode(new)
    return hooks


def own_code(installation: Installation, more: Iterable[str] = ()) -> list[str]:
    """Give the user's own folders and modules that can be imported there, or from `more` folders."""
    texts = (text for site, names in installation.sites.items() for _, text in _hooks(site, names))
    mapped = [path.removesuffix("/__init__.py") for text in texts for _, path in _LITERAL.findall(text)]
    folders = [path for path in (*installation.sources, *more) if _is_users(path)]
    found = [path if os.path.exists(path) else f"{path}.py" for path in mapped if _is_users(path)]
    return list(dict.fromkeys([*folders, *found]))


def importable_in(folder: str) -> Iterator[str]:
    """Yield the modules and packages in a folder of the import path, which may hold other projects besides."""
    if os.path.exists(f"{folder}/__init__.py") or not os.path.isdir(folder):
        yield folder
        return
    for entry in entries_in(folder):
        if (
            entry.name.endswith((".py", ".so"))
            or os.path.exists(f"{entry.path}/__init__.py")
            or (not is_personal(folder) and _is_namespace(entry, _DEPTH))
        ):
            yield entry.path


def _is_namespace(entry: os.DirEntry[str], depth: int) -> bool:
    if not (depth and entry.name.isidentifier() and entry.is_dir()):
        return False
    entries = list(islice(entries_in(entry.path), _NAMES))
    if any(each.name in (".git", "pyproject.toml", "pyvenv.cfg") for each in entries):
        return False
    return any(each.name.endswith(".py") or _is_namespace(each, depth - 1) for each in entries)


def _hooks(site: str, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each `.pth` file, and of each module beside it that it imports."""
    unread = [name for name in names if name.endswith(".pth")]
    for name in unread:
        if os.access(path := Path(site, name), os.R_OK) and path.is_file():
            text = os.fsdecode(path.read_bytes())
            yield name, text
            if name.endswith(".pth"):
                modules = re.findall(r"\bimport (\w+)", text)
                unread += [f"{module}.py" for module in modules if f"{module}.py" in names]


def _is_users(path: str) -> bool:
    """Say whether a path is the user's own code. Nodes lend their own clusterctl, so a checkout of that is not."""
    if is_systems(path) or "-packages" in path or f"{path.rstrip('/')}/clusterctl/" == PACKAGE:
        return False
    return os.path.exists(path) or os.path.exists(f"{path}.py")
