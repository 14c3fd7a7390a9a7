"""Absolute paths into a project lead into its copy, on a node that has one, and lead home again in a result.

A copy mirrors absolute paths under its root, so a path is moved by putting the root before it. In a call's arguments
only a text that is all one path is moved. In a command or a variable, a path may stand anywhere that a path can begin.
Plain containers are walked here. All that travels as a pickle is moved by `serialization/paths.py`.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from clusterctl.protocol.stored import Environment

T = TypeVar("T")

# A path begins after a separator, an option such as -I, an earlier entry of a list like PATH, or file://.
# It does not begin after `host:`, which names another machine's, or after a closing quote, as in "$HOME"/work.
_BEFORE_PATH = re.compile(
    r"""(?: (?:^|[\s=,;|&<>(`\[{@]|:-) [\\"']* | (?:^|[\s="'])-[A-Za-z] ["']? | : \\?["'] | : | :///? )\Z""",
    re.VERBOSE,
)
_OTHER_MACHINE = re.compile(r"""(?:^|[\s="'])[\w.@-]*\w:\Z""")
_PATH_END = re.compile(r"""[\s:,"';|&<>)]""")
_LOOKBACK = 256
_BEFORE_VALUE = re.compile(r"(?:\S*=)?")
_SCRIPT_OPTION = re.compile(r"-[a-z]*c")
_CONTAINERS = (list, tuple, dict, set, frozenset)


class CopyPaths:
    """Moves paths between a project's folders and their copy under a root, which must not be empty."""

    def __init__(self, root: str, environment: Environment) -> None:
        self._root = root
        self.root_spellings = sorted({root, os.path.realpath(root)}, key=len, reverse=True)
        self.tops = project_tops(environment)
        self._starts = tuple(f"{top}/" for top in self.tops)
        self._home = os.path.expanduser("~")
        # A script may have a backslash before any special character.
        outermost = (top for top in reversed(self.tops) if not top.startswith(self._starts))  # `a-b` before `a`.
        spelled = (re.sub(r"\\.|[^\w/]", r"\\\\?\g<0>", re.escape(top)) for top in outermost)
        self._pattern = re.compile("|".join(spelled) or "(?!)")

    def in_command(self, argv: Sequence[bytes]) -> list[bytes]:
        words = list(map(os.fsdecode, argv))
        pairs = zip(["", *words], words, strict=False)
        moved = (self.in_text(word, is_script=bool(_SCRIPT_OPTION.fullmatch(before))) for before, word in pairs)
        return list(map(os.fsencode, moved))

    def in_text(self, text: str, is_script: bool = False) -> str:
        def moved(found: re.Match[str]) -> str:
            start, rest = found.start(), text[found.end() :]
            before = text[max(0, start - _LOOKBACK) : start]
            # Where the path fills a word or a pair of quotes, a space is part of a longer name.
            is_value = before.endswith(("'", '"')) or (not is_script and _BEFORE_VALUE.fullmatch(before))
            ends = "/:,\\\"'" if is_value else "/:,\\\"' \t\n;|&<>)]}`"
            if rest[:1] not in ends or rest.startswith("\\ "):
                return found[0]
            if not _BEFORE_PATH.search(before) or _OTHER_MACHINE.search(before):
                return found[0]
            if self._is_hosts(found[0].replace("\\", "") + _PATH_END.split(rest, maxsplit=1)[0]):
                return found[0]
            return (_quoted_after(text[:start], self._root) if is_script else self._root) + found[0]

        return self._pattern.sub(moved, text)

    def in_arguments(self, arguments: T, live: Iterable[object] = ()) -> T:
        """Move the paths in a call's arguments. `live` values stay the very objects, since a call may change them."""
        return _changed(arguments, self.into_copy, {id(value): value for value in live})

    def at_home(self, value: T) -> T:
        """Take the root off the paths in a value. One that has none is given back as the same object."""
        return _changed(value, self.without_root, {})

    def into_copy(self, path: str) -> str:
        is_ours = path.startswith(self._starts) or path in self.tops
        return self._root + path if is_ours and not self._is_hosts(path) else path

    def without_root(self, text: str) -> str:
        for root in self.root_spellings:
            text = text.replace(f"{root}/", "/")
        return text

    def _is_hosts(self, path: str) -> bool:
        """Say whether a path leads into a folder that this machine has, and that is left out of every copy.

        Those are environments and caches, and all folders in the home folder, which is no project.
        """
        if path.startswith(f"{self._root}/"):
            return True
        missing = ""  # This becomes the outermost part of the path that the copy lacks.
        while path != "/" and path not in self.tops and not os.path.lexists(self._root + path):
            missing, path = path, os.path.dirname(path)
        if not os.path.isdir(missing):
            return False
        from clusterctl.data.reach import CACHES, has_marker

        return has_marker(missing) or os.path.basename(missing) in CACHES or path == self._home


def moved_in(text: str, places: Iterable[tuple[str, str]]) -> str:
    """Have each path in a text that leads into one of the submitter's environments lead into its copy."""
    for home, copy in places:
        if home in text:
            text = re.sub(
                rf"(?:(?<![\w./~$}})-])|(?<=-[IL])){re.escape(home)}(?![\w.-])", copy.replace("\\", r"\\"), text
            )
    return text


def project_tops(environment: Environment) -> list[str]:
    """Give the folders whose absolute paths lead into a copy. `/` is no project."""
    return sorted({environment.folder, *environment.roots} - {"", "/"}, key=len)


def _quoted_after(script: str, text: str) -> str:
    """Spell a text for a shell that has read that much of a script."""
    if (bare := shlex.quote(text)) == text:
        return text
    for closing, spelled in ("", bare), ("'", text.replace("'", r"'\''")):
        try:
            shlex.split(script + closing, comments=True)
        except ValueError:
            continue
        return spelled
    return re.sub(r'[\\"$`]', r"\\\g<0>", text)


def _changed(value: T, change: Callable[[str], str], seen: dict[int, Any]) -> T:
    """Change each text and path in a value. Only a container in which something changes is made anew."""
    kind: Any = type(value)
    if kind is str or isinstance(value, PurePath):
        text = str(value)
        return value if (new := change(text)) == text else kind(new)
    if not _is_container(kind):
        return value
    if id(value) not in seen:
        seen[id(value)] = value  # It may hold itself.
        container: Any = value
        items = [*container, *container.values()] if kind is dict else container
        if any(each is str or issubclass(each, PurePath) or _is_container(each) for each in set(map(type, items))):
            moved = [_changed(item, change, seen) for item in items]
            if any(new is not old for new, old in zip(moved, items, strict=True)):
                seen[id(value)] = _rebuilt(kind, moved)
    result: T = seen[id(value)]
    return result


def _rebuilt(kind: Any, items: list[Any]) -> Any:
    """Make a container of those items. A dict's are its keys and then its values."""
    if kind is dict:
        return dict(zip(items, items[len(items) // 2 :], strict=False))
    return kind(items) if kind in _CONTAINERS else kind._make(items)


def _is_container(kind: type) -> bool:
    return kind in _CONTAINERS or (issubclass(kind, tuple) and hasattr(kind, "_make"))
