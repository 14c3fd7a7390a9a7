"""The files that a job's arguments name. They are sent even if ignored, and count as its inputs for `retry`.

Nothing is declared, so any word may be a file's name, and this runs for each of a million tasks. A word is therefore
looked for on the disk only if its first part is in the job's folder. For the same reason a script is split by one
regular expression here, and not by `shellscan.py`, which steps through every character to decide how values are quoted.
"""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from clusterctl.data import project
from clusterctl.data.outputs import anchored, covers, is_within
from clusterctl.protocol.stored import Invocation, Output
from clusterctl.sweep.request import Request
from clusterctl.sweep.sources import Cell

_WORD = re.compile(r"""(>*)\s*((?:[^\s;|&()<>"'`=\\]|\\.|"[^"]*"|'[^']*')+)""", re.DOTALL)
_QUOTING = re.compile(r""""([^"]*)"|'([^']*)'|\\(.)""", re.DOTALL)
# The signs of redirection after which a script's word names a file that is read, or that is read or appended to.
_READ, _READ_OR_APPENDED = ("",), ("", ">>")


class NamedFiles:
    """The finder of those files. A word may name one after `=` or in a JSON list too, and in a script may be a glob."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._folder = request.folder
        self._tops = {"", ".", ".."}  # Looking here first saves a system call for each word that is not a path.
        with contextlib.suppress(OSError):
            self._tops.update(os.listdir(request.folder))
        self._typed = set(self._words(request.words, _READ_OR_APPENDED))
        self._matches = functools.lru_cache(64)(self._glob)

    def shared(self) -> list[str]:
        """Give the files to send with the project."""
        if self._request.shell:
            return []
        return sorted({path for word in self._typed for path in self._to_send(word)})

    def own(self, cells: Iterable[Cell], argv: Sequence[str]) -> Sequence[str]:
        """Give the files to send with one task. A table may come from anywhere, so they must be in the project."""
        words = [word for word in _texts(cells) if word.partition("/")[0] in self._tops]
        if argv and cells and not self._request.shell:
            words += sorted(set(self._words(argv, _READ)) - self._typed)
        paths = [path for word in dict.fromkeys(words) for path in self._to_send(word)]
        return [path for path in paths if is_within(path, self._folder)]

    def shared_inputs(self, *, awaited: bool = False) -> list[str]:
        """Give the files that all tasks name, wherever they are, less those that they plainly write."""
        request = self._request
        written = {*map(self._path, (*request.outs, *(out.pattern for out in request.extras))), *request.report.files}
        paths = {path for word in self._words(request.words, _READ) for path in self._files(word, awaited=awaited)}
        return sorted(path for path in paths if not any(covers(Output(out), path) for out in written if out))

    def own_inputs(self, cells: Iterable[Cell], invocation: Invocation, *, awaited: bool = False) -> list[str]:
        """Give the files that one task names, wherever they are, less its own outputs."""
        words = set(_texts(cells))
        if cells and invocation.argv:
            argv = list(map(os.fsdecode, invocation.argv[-1:] if self._request.shell else invocation.argv))
            words |= set(self._words(argv, _READ)) - self._typed
        if not (paths := {path for word in words for path in self._files(word, awaited=awaited)}):
            return []
        outputs = anchored(invocation.outputs, self._folder)
        return sorted(path for path in paths if not any(covers(out, path) for out in outputs if not out.glob))

    def _words(self, words: Sequence[str], signs: Sequence[str]) -> Iterator[str]:
        """Give what may be a path. In a script, a word counts only after one of these signs of redirection."""
        if self._request.shell:
            found = (word for script in words for sign, word in _WORD.findall(script) if sign in signs)
            return (_QUOTING.sub(lambda quoted: quoted[quoted.lastindex or 0], word) for word in found)
        parts = [part for word in words for part in (word, word.partition("=")[2])]
        return iter([*parts, *(text for part in parts if part.startswith("[") for text in part.split('"')[1::2])])

    def _to_send(self, word: str) -> Sequence[str]:
        """A host would look for an absolute path among its own."""
        if not word or word.startswith("/") or word.partition("/")[0] not in self._tops:
            return ()
        return [path] if _is_plain_file(path := self._path(word)) and not project.is_in_environment(path) else ()

    def _files(self, word: str, *, awaited: bool) -> Sequence[str]:
        if self._is_glob(word):
            return self._matches(word)
        if awaited:  # Any word may be the name of a file by the time that the task begins.
            return [self._path(word)] if word and not word.startswith("-") and "\0" not in word else ()
        if not word or word.partition("/")[0] not in self._tops:
            return ()
        return [path] if _is_plain_file(path := self._path(word)) else ()

    def _is_glob(self, word: str) -> bool:
        return (
            self._request.shell and glob.has_magic(word) and "\0" not in word and not os.path.lexists(self._path(word))
        )

    def _glob(self, word: str) -> list[str]:
        return list(filter(_is_plain_file, map(self._path, glob.glob(word, root_dir=self._folder))))

    def _path(self, word: str) -> str:
        return os.path.normpath(os.path.join(self._folder, word))


def _texts(cells: Iterable[Cell]) -> Iterator[str]:
    for cell in cells:
        if isinstance(cell, str):
            yield cell
        elif isinstance(cell, list):
            yield from _texts(cell)


def _is_plain_file(path: str) -> bool:
    return os.path.isfile(path) and not path.startswith(("/dev/", "/proc/", "/sys/"))
