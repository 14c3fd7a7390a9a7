"""The node's part of `--cache`: it checks a task's earlier trace, and records the task's own (`protocol/cache.py`).

The check is made here, just before the task would start, because only then and there do the files look as the task
would find them: the head's disk lacks outputs that have yet to land, and the host's own files. A trace that cannot be
trusted, as when an input changed while the task ran, is recorded with that reason, and never matches.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import Stamp, is_ours, staging_path, stamp
from clusterctl.base.processes import PACKAGE
from clusterctl.data import project
from clusterctl.data.copy_paths import project_tops
from clusterctl.data.outputs import anchored, covers, invocation_for
from clusterctl.data.sightings import FOLDER, LISTED, OTHER, READ, STATTED, WRITTEN, has_content, names_in
from clusterctl.data.touches import ARRIVED, UNSEEN, summed_up
from clusterctl.launch.folders import NodeFolder
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.copies import FileIO
from clusterctl.node.views import DATA, ENVIRONMENT, FolderView
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.cache import KEY_CHARACTERS, Borrow, CheckOwn, FindTrace, Touch, Touched, keyed_piece
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import STDIN, Sighting, Trace
from clusterctl.transport.coroutines import Coroutine, answer_to, run_in_thread
from clusterctl.trees.entries import files_in, key_of
from clusterctl.trees.scan import StampIndex

_NO_FILES = ("/proc/", "/sys/", "/dev/")
_IN_PACKAGES = re.compile(r"/lib(64)?/python[0-9.]+t?/")
_SENT_KEPT = 1000


class CacheVerdict(NamedTuple):
    """The earlier task whose result will do, or else the reason why none will."""

    earlier: int = 0
    reason: str = ""


class _UntrustedTrace(Exception):
    """No trace can say what the task has seen."""


class NodeCache:
    """Judges and records traces. `code` is the folder of frozen files."""

    def __init__(self, io: FileIO, folder: NodeFolder, code: Path) -> None:
        self._io = io
        self._config = str(folder.config)
        self._ours = tuple(f"{path}/" for path in (folder.path, folder.memory, PACKAGE.rstrip("/")) if path)
        self._index = StampIndex()
        self._sent: set[str] = set()
        self._frozen = functools.lru_cache(8)(
            lambda tree: {file.path: file.key for file in files_in((code / tree).read_bytes()) if file.path != STDIN}
        )

    def judge(self, attempt: LocalAttempt) -> Coroutine[CacheVerdict]:
        reason, earlier, trace = yield from answer_to(self._io.link, FindTrace(attempt.task))
        if trace:
            folder = attempt.spec.environment.folder
            reason = yield from run_in_thread(
                self._io.loop, lambda: _first_change(self._view(attempt), trace.sightings, folder)
            )
        if trace and not reason:
            reason = (yield from answer_to(self._io.link, Borrow(attempt.task, earlier, trace.node, trace.own))).text
        if reason:
            return CacheVerdict(reason=f"since task {task_text(earlier)}, {reason}" if earlier else reason)
        return CacheVerdict(earlier)

    def on_check_own(self, question: CheckOwn) -> Coroutine[Ok]:
        return run_in_thread(self._io.loop, lambda: Ok(_first_change(FolderView(self._index), question.sightings, "")))

    def pieces_for(self, attempt: LocalAttempt, touched: Touched) -> list[bytes]:
        """Give what is to be recorded of a task that has succeeded. This blocks."""
        key, node = invocation_for(attempt.spec, attempt.message.payload).digest, self._io.blocks.itself.name
        try:
            shared, own = self._sightings(attempt, touched)
        except _UntrustedTrace as flaw:
            return [keyed_piece(key, Trace(node, attempt.spec.id, (), "", str(flaw)))]
        own_key = key_of(pack((attempt.spec.family, node, own)))[:KEY_CHARACTERS]
        pieces = [] if own_key in self._sent else [keyed_piece(own_key, CheckOwn(own))]
        self._sent = {own_key, *self._sent} if len(self._sent) < _SENT_KEPT else {own_key}
        return [*pieces, keyed_piece(key, Trace(node, attempt.spec.id, shared, own_key))]

    def _sightings(self, attempt: LocalAttempt, touched: Touched) -> tuple[list[Sighting], list[Sighting]]:
        """Give those that any node can check, and those of this node's own files."""
        touches = list(_whole_folder(attempt, touched.began_ns)) if touched.touches is None else touched.touches
        if any(touch.use == UNSEEN for touch in touches):
            raise _UntrustedTrace("it ran a program that cannot be traced")
        if any(touch.path == self._config for touch in touches):
            raise _UntrustedTrace("it had tasks of its own, which are not traced")
        view, own_view, shared, own = self._view(attempt), FolderView(self._index), [], []
        for touch in summed_up(touches):
            path = "/".join(name for name in touch.path.split("/") if not is_ours(name))  # An output may be staged.
            here = touch.path if os.path.lexists(touch.path) else path
            if name := view.shared_name(path):
                if not (name.startswith(ENVIRONMENT) and _IN_PACKAGES.search(name)):
                    shared.append(_sighting(view, name, here, touch))
            elif _is_a_file(path) and not f"{path}/".startswith(self._ours):
                own.append(_sighting(own_view, path, here, touch))
        return sorted(shared), sorted(each for each in own if each.kind or each.use != WRITTEN)

    def _view(self, attempt: LocalAttempt) -> FolderView:
        spec, prefix = attempt.spec, attempt.environment.setting.prefix
        places = [(DATA + each.name, place) for each, place in zip(spec.data, _data_places(attempt), strict=True)]
        is_frozen = spec.environment.code and not attempt.directory.workspace
        frozen = self._frozen(spec.environment.code) if is_frozen else {}
        tops = [path for top in project_tops(spec.environment) for path in (top, os.path.realpath(top))]
        return FolderView(self._index, attempt.directory.workspace, tops, places, frozen, prefix)


def _data_places(attempt: LocalAttempt) -> Sequence[str]:
    return attempt.data_places or [each.path for each in attempt.spec.data]


def _is_a_file(path: str) -> bool:
    return path.startswith("/dev/shm/") or not f"{path}/".startswith(_NO_FILES)


def _sighting(view: FolderView, name: str, here: str, touch: Touch) -> Sighting:
    seen = view.sight(name, touch.use, here)
    if seen.use == LISTED:
        return seen._replace(key=touch.names)
    if has_content(seen):
        seen = seen._replace(key=view.key_of(seen, here))
    then, now = Stamp(*touch.stamp) if touch.stamp else None, stamp(here)
    if seen.use == STATTED and then and now:  # Filling a stand-in changes no more than this.
        then = then._replace(changed_ns=now.changed_ns)
    if seen.use in (READ, STATTED) and seen.kind not in (FOLDER, OTHER) and then != now:
        raise _UntrustedTrace(f"{name} changed while it ran")
    if not view.is_as_frozen(seen):
        raise _UntrustedTrace(f"{name} had changed since it was submitted")
    return seen


def _whole_folder(attempt: LocalAttempt, began_ns: int) -> Iterator[Touch]:
    """Take a task that could not be traced to have read all of its folder, and to have written only its outputs."""
    spec, root = attempt.spec, attempt.directory.root
    invocation = invocation_for(spec, attempt.message.payload)
    outputs = anchored(invocation.outputs, spec.environment.folder)
    staged = [root + output.pattern for output in outputs if output.staged]
    tops = [root + path for path in (*project_tops(spec.environment), *(spec.compared or ()), *invocation.named)]
    tops += _data_places(attempt)
    for here in project.paths_in(tops, project.NO_CACHES):
        if here in staged:
            continue
        if any(covers(output, here.removeprefix(root)) for output in outputs) or not (found := stamp(here)):
            yield Touch(0, here, WRITTEN)
        elif os.path.isdir(here):
            coming = (name for folder, name in map(os.path.split, staged) if folder == here)
            yield Touch(0, here, LISTED, (), names_in(here, coming))
        else:
            yield Touch(0, here, READ, found if found.changed_ns < began_ns else ())
    yield from (Touch(0, staging_path(path, str(attempt.id)), ARRIVED) for path in staged)


def _first_change(view: FolderView, sightings: Iterable[Sighting], folder: str) -> str:
    """Describe the first of the sightings that no longer holds, if there is one."""
    if not (first := next(view.changes(sightings), None)):
        return ""
    then, change = first
    name = then.path.removeprefix(f"{folder}/") if folder else then.path
    if name.startswith(ENVIRONMENT):
        name = f"your program {os.path.basename(name)}"
    return f"its output {name} {change}" if then.use == WRITTEN else f"{name} {change}"
