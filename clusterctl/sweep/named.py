"""This module finds the files that a job's arguments name. They are sent even if ignored, and count as its inputs."""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from clusterctl.data.outputs import anchored, covers, is_within
from clusterctl.protocol.model import Invocation
from clusterctl.sweep.request import Request
from clusterctl.sweep.sources import Cell

_WORD = re.compile(r"""(>*)\s*((?:[^\s;|&()<>"'`=\\]|\\.|"[^"]*"|'[^']*')+)""", re.DOTALL)
_QUOTING = re.compile(r""""([^"]*)"|'([^']*)'|\\(.)""", re.DOTALL)


class NamedFiles:
    """A word names a file if it is its path, also after `=`. In a script it may be quoted, or be a glob."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._folder = request.folder
        self._tops = {"", ".", ".."}  # Looking here first saves a system call for each word that is not a path.
        with contextlib.suppress(OSError):
            self._tops.update(os.listdir(request.folder))
        self._typed = set(self._words(request.words, ("", ">>")))
        self._matches = functools.lru_cache(64)(self._glob)

    def shared(self) -> list[str]:
        """Give the files to send with the project. A host would look for an absolute path among its own."""
        return sorted({path for word in self._typed if not word.startswith("/") for path in self._files(word)})

    def shared_inputs(self, folders: bool = False) -> list[str]:
        """Give the files that all tasks name, less those that they plainly write."""
        request = self._request
        written = {*map(self._path, (*request.outs, *(out.pattern for out in request.extras))), *request.report[:2]}
        words = set(self._words(request.words, ("",)))
        return sorted({path for word in words for path in self._files(word, folders)} - written)

    def own(self, cells: Iterable[Cell], argv: Sequence[str]) -> Sequence[str]:
        """Give the files to send with one task. A table may come from anywhere, so they must be in the project."""
        words = [cell for cell in cells if isinstance(cell, str) and cell.partition("/")[0] in self._tops]
        paths = [path for word in words if os.path.isfile(path := self._path(word))] if words else []
        if argv and cells:
            filled = set(self._words(argv[-1:] if self._request.shell else argv, ("", ">>"))) - self._typed
            paths += [path for word in sorted(filled.difference(words)) for path in self._files(word)]
        return [path for path in dict.fromkeys(paths) if is_within(path, self._folder)] if paths else ()

    def own_inputs(self, cells: Iterable[Cell], invocation: Invocation, folders: bool = False) -> list[str]:
        """Give the files that one task names, wherever they are, less its own outputs."""
        argv = [os.fsdecode(word) for word in invocation.argv[-1 if self._request.shell else 0 :]]
        words = {cell for cell in cells if isinstance(cell, str)} | set(self._words(argv, ("",))) - self._typed
        outputs = anchored(invocation.outputs, self._folder)
        paths = {path for word in words for path in self._files(word, folders)}
        return sorted(path for path in paths if not any(covers(out, path) for out in outputs if not out.glob))

    def _words(self, words: Sequence[str], signs: Sequence[str]) -> Iterator[str]:
        """Give what may be a path. In a script, a word counts only after one of these signs of redirection."""
        if self._request.shell:
            found = (word for script in words for sign, word in _WORD.findall(script) if sign in signs)
            return (_QUOTING.sub(lambda quoted: quoted[quoted.lastindex or 0], word) for word in found)
        return (part for word in words for part in (word, word.partition("=")[2]))

    def _files(self, word: str, folders: bool = False) -> Sequence[str]:
        if self._request.shell and glob.has_magic(word) and not os.path.lexists(self._path(word)):
            return self._matches(word)
        if not word or word.partition("/")[0] not in self._tops:
            return ()
        path = self._path(word)
        is_folder = folders and os.path.isdir(path) and not is_within(self._folder, path)
        return [path] if is_folder or (os.path.isfile(path) and not path.startswith(("/dev/", "/proc/"))) else ()

    def _glob(self, word: str) -> list[str]:
        from clusterctl.data.project import without_private

        paths = map(self._path, glob.glob(word, root_dir=self._folder) if "\0" not in word else ())
        return without_private(
            self._folder, [path for path in paths if is_within(path, self._folder) and os.path.isfile(path)]
        )

    def _path(self, word: str) -> str:
        return os.path.normpath(os.path.join(self._folder, word))
