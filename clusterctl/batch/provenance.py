"""What a job was submitted with, and whether `retry --as-submitted` can have the same again.

The head holds every job's Python files, and the rest of its folder if some node needed a copy. A file that is not held,
or that a node would read in the folder itself, must be unchanged. So must packages, unless a head elsewhere has them.
"""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence

from clusterctl.base.files import stamp
from clusterctl.batch.reuse import bulk_digest
from clusterctl.client.api import Client
from clusterctl.client.fields import invocation_of
from clusterctl.data import project
from clusterctl.data.outputs import OutputPaths, anchored
from clusterctl.data.reach import VERSION_CONTROL
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import CheckSharedFolder, GetSpec, GetStatus, JobStatus, SharedFolder, Status
from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import UNREAD, Environment, File, Recipe, Software, Spec
from clusterctl.sweep.request import NamedFileStamp, Request
from clusterctl.trees.entries import Block, files_in
from clusterctl.trees.fetch import Unavailable
from clusterctl.trees.listings import files_listed, is_listing
from clusterctl.trees.scan import Scanner

# A folder with more files is not listed for each job. Any file that is newer than the job then counts as changed.
_LISTED_FILES = 1000
_NAMED = 5


def with_provenance(request: Request, environment: Environment) -> Request:
    if project.repository_of(request.folder):
        from clusterctl.data.git import checked_out

        commit, has_changes = checked_out(request.folder)
        request = request._replace(commit=commit, has_changes=has_changes)
    listing = b""
    if not environment.data:
        paths = list(itertools.islice(_files_in(request.folder), _LISTED_FILES + 1))
        if len(paths) <= _LISTED_FILES:
            listing = zlib.compress(pack(list(map(NamedFileStamp.of, paths))), 1)
    return request._replace(listing=listing)


class AsSubmitted:
    """The parts of an earlier job as it was submitted. Each method raises if its part cannot be had again."""

    def __init__(self, client: Client, job: JobStatus) -> None:
        self._client = client
        self._job = job
        self._request = client.request(job)
        self._then = client.query(GetSpec(task_id(job.id, 0) + 1), Spec).environment  # Of its first spec.

    def request(self, today: Request) -> Request:
        then = self._request
        if (then.data or then.sends) and bulk_digest(today) != then.digest:
            raise self._refusal("the files of its --data or --send have changed")
        return today._replace(commit=then.commit, has_changes=then.has_changes, listing=then.listing)

    def files(self, today: Environment) -> Environment:
        then, trees = self._then, [key for key in (self._then.code, self._then.data) if key]
        try:
            self._client.connection.offer(Scanner(), trees)
            frozen = {file.path for file in files_in(self._read(then.code))}
            copied = list(self._files_of(files_in(self._read(then.data)))) if then.data else []
        except Unavailable:
            raise self._refusal("the head no longer holds its files") from None
        is_copied = bool(then.data) and not self._request.after and self._is_copied_everywhere(today)
        rows = {os.path.join(then.folder, path) for path in self._request.sources.files}
        held = {file.path for file in copied if file.key != UNREAD and is_copied} - rows
        if changed := sorted(set(self._changed(copied)) - frozen - held):
            names = ", ".join(map(os.path.relpath, changed[:_NAMED]))
            if len(changed) > _NAMED:
                names += ", ..."
            verb = "has" if len(changed) == 1 else "have"
            raise self._refusal(f"{names} {verb} changed in size or time, and no copy will do")
        if is_copied:
            return today._replace(code=then.code, data=then.data)
        if today.data and today.code != then.code:  # A copy of today's folder has today's Python files.
            raise self._refusal("its Python files have changed, and no copy of its folder can be used for the hosts")
        return today._replace(code=then.code)

    def software(self, today: Recipe) -> str:
        """Give the job's own if that is held whole, or nothing if today's is the same."""
        try:
            software = unpack(self._read(self._then.software), Software)
            if self._then.away:
                self._client.connection.offer(Scanner(), sorted({p.key for b in software.builds for p in b.packages}))
                return self._then.software
        except Unavailable:
            raise self._refusal("the head no longer holds its packages") from None
        then, now = (_versions(recipe) for recipe in (software.recipe, today))
        names = sorted(name for name in then if then[name] != now.get(name))
        if changes := [f"{name} was {then[name]} and is {now.get(name, 'missing')}" for name in names]:
            raise self._refusal("; ".join(changes[:_NAMED]))
        return ""

    def _changed(self, copied: Sequence[File]) -> Iterator[str]:
        """Yield the files that differ from those at submission, less the outputs that its tasks have declared."""
        request, job = self._request, self._job
        if request.listing:
            then = unpack(zlib.decompress(request.listing), Sequence[NamedFileStamp])  # type: ignore[type-abstract]
        else:
            then = [NamedFileStamp(each.path, each.size, each.modified_ns or 0) for each in copied]
        if request.listing or copied:
            changed = [each.path for each in then if NamedFileStamp.of(each.path) != each]
        else:
            changed = [path for path in _files_in(request.folder) if _changed_at(path) > job.created]
        tasks = self._client.tasks(job.id) if changed else ()
        declared = OutputPaths(out for task in tasks for out in anchored(invocation_of(task).outputs, request.folder))
        return (path for path in changed if path not in declared and path not in request.report.files)

    def _is_copied_everywhere(self, today: Environment) -> bool:
        if today.away or today.into:
            return True
        ask = self._client.connection.ask
        return len(ask(CheckSharedFolder(today.folder), SharedFolder).copying) == len(ask(GetStatus(), Status).nodes)

    def _files_of(self, entries: Iterable[File]) -> Iterator[File]:
        for entry in entries:
            for file in files_listed(entry, self._read(entry.key)) if is_listing(entry) else [entry]:
                if file.path and file.key and not VERSION_CONTROL.intersection(file.path.split("/")):
                    yield file

    def _read(self, key: str) -> bytes:
        [data] = self._client.connection.fetch([Block(key)])
        return data

    def _refusal(self, problem: str) -> InvalidRequest:
        advice = "Leave out --as-submitted to use what is there now."
        return InvalidRequest(f"job {self._job.id} cannot run as it was submitted: {problem}\n{advice}")


def _files_in(folder: str) -> Iterator[str]:
    if project.is_personal(folder):
        return iter(())
    return filter(os.path.isfile, project.paths_in([folder], project.NO_CACHES))


def _changed_at(path: str) -> float:
    return found.changed_ns / 1e9 if (found := stamp(path)) else 0


def _versions(recipe: Recipe) -> dict[str, str]:
    versions = {"Python": recipe.interpreter.version, **dict(recipe.installed)}
    return versions | {"the digest of its requirements": recipe.requirements_digest[:8]}
