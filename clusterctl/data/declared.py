"""A node does not choose where its files land: only its task's outputs count, and no link may lead out of them."""

import os
from collections.abc import Sequence

from clusterctl.data.outputs import OutputPaths, fixed_folder, is_side_file, is_within
from clusterctl.data.reach import behind_no_link
from clusterctl.protocol.stored import Delivery, Output


class DeclaredPaths:
    """The paths on this machine that those anchored outputs allow, for a job in that folder."""

    def __init__(self, outputs: Sequence[Output], folder: str) -> None:
        self._selection = OutputPaths(outputs)
        # A task writes through the links that its outputs name, but no link below those may lead anywhere else.
        real = {out: os.path.realpath(fixed_folder(out) if out.glob else out.pattern) for out in outputs}
        self._named = {path for out in outputs if not out.glob for path in (out.pattern, real[out])}
        self._tops = [folder, os.path.realpath(folder), *real.values()]
        self._staged = [out.pattern for out in outputs if out.staged]
        self._safe: dict[str, bool] = {}

    def check(self, path: str) -> None:
        if path not in self:
            raise OSError(0, "it is not among the task's outputs", path)

    def __contains__(self, path: str) -> bool:
        if path != os.path.normpath(path) or "\0" in path:
            return False
        if path in self._named:
            return True
        folder = os.path.dirname(path)
        if folder not in self._safe:
            real = os.path.realpath(folder)
            self._safe[folder] = any(is_within(real, top) for top in self._tops)
        return (self._safe[folder] and path in self._selection) or any(_is_beside(path, out) for out in self._staged)


def _is_beside(path: str, output: str) -> bool:
    """Say whether a path is one of an output's side files, with no link between their folder and it."""
    if not is_side_file(path, output):
        return False
    folder = os.path.dirname(output)
    direct = os.path.join(os.path.realpath(folder), os.path.relpath(os.path.dirname(path), folder))
    return os.path.realpath(os.path.dirname(path)) == os.path.normpath(direct)


def confined(delivery: Delivery) -> Delivery:
    """Check a delivery, and give it as it is to land. A checkpoint's name may be a link, which is written through."""
    if delivery.is_rescan:
        paths = [change.path for change in delivery.changes if change.new]
        if linked := set(paths).difference(behind_no_link(paths)):
            raise OSError(0, "it lies behind a link", min(linked))
        direct = set(behind_no_link(change.path for change in delivery.changes))
        return delivery._replace(changes=[change for change in delivery.changes if change.path in direct])
    declared, whole = DeclaredPaths(delivery.outputs, delivery.folder), delivery.whole
    for change in delivery.changes:
        declared.check(change.path)
        if whole and (not is_within(change.path, whole) or (change.path == whole and change.new and change.new.link)):
            raise OSError(0, "it is no part of the task's checkpoint", change.path)
    if not os.path.islink(whole):
        return delivery
    real = os.path.realpath(whole)
    changes = [change._replace(path=real + change.path[len(whole) :]) for change in delivery.changes]
    return delivery._replace(changes=changes, whole=real)
