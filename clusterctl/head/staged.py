"""The outputs that attempts have written under hidden names in the real folder, until they are renamed or removed."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import remove, replacing, staging_folder
from clusterctl.protocol.codec import pack, unpack_all

# The list is written afresh once it has this many entries that are out of date.
_STALE_ENTRIES = 10_000


class Staged(NamedTuple):
    """An attempt has, or may have, these outputs under its own name in the real folder."""

    run: int
    task: int
    paths: Sequence[str]


class StagedFiles:
    """Lists what is staged, also in a file, so that the next head can clear up after a crash."""

    def __init__(self, path: Path) -> None:
        self.attempts: dict[int, Staged] = {}
        self._path = path
        with contextlib.suppress(OSError):
            self.attempts = {staged.run: staged for staged in unpack_all(path.read_bytes(), Staged)}
        self._entries = len(self.attempts)

    def add(self, staged: Staged) -> None:
        self.attempts[staged.run] = staged
        self._entries += 1
        with (
            contextlib.suppress(OSError),
            self._path.open("ab") as file,
        ):  # A full disk only risks leaving files behind.
            file.write(pack(staged))

    def compact(self) -> None:
        if self._entries > (len(self.attempts) + _STALE_ENTRIES if self.attempts else 0):
            self._entries = len(self.attempts)
            with contextlib.suppress(OSError), replacing(self._path, flushed=False) as file:
                file.writelines(map(pack, self.attempts.values()))


def remove_staged(attempts: Iterable[Staged]) -> None:
    for run, _, paths in attempts:
        for path in paths:
            remove(staging_folder(path, str(run)))
