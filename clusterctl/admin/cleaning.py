"""Finds and removes what a month of use leaves behind: old jobs, private clusters' records, and caches."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from clusterctl.admin.lifecycle import any_head
from clusterctl.base.files import remove, stamp, tree
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import Client
from clusterctl.errors import ClusterError
from clusterctl.launch.folders import ClusterFolder, environments_cache, home
from clusterctl.protocol.client import Clean, Cleaned, JobStatus

_JOBS_PER_QUESTION = 200
# A job's packages are fetched before it is submitted, which may take this long.
_BUILDING_SECONDS = 3600.0
_PRIVATE_NAME = re.compile(r".+-[0-9a-f]{6}")


class CleaningReport(NamedTuple):
    """What was removed, or would be."""

    jobs: list[int]
    job_bytes: int
    uncollected: list[int]  # These jobs stay, since only their head has some of their outputs.
    records: list[str]
    record_bytes: int
    cache_bytes: int


def clean(address: HeadAddress, before: float, dry_run: bool) -> CleaningReport:
    """Remove that cluster's jobs, and this machine's records and caches, if they were last used before that time."""
    jobs: list[int] = []
    uncollected: list[int] = []
    answers: list[Cleaned] = []
    folders = [folder for folder in ClusterFolder.all() if _is_old_record(folder, before)]
    if address.folder is None or (address.folder.exists() and all(each.name != address.name for each in folders)):
        address.check_exists()
        with any_head(address), Client(address) as client:
            jobs, uncollected = _old_jobs(client, before)
            for start in range(0, len(jobs), _JOBS_PER_QUESTION):
                answers.append(client.insist(Clean(jobs[start : start + _JOBS_PER_QUESTION], 0, dry_run), Cleaned))
            jobs = [job for answer in answers for job in answer.jobs]
            answers.append(client.insist(Clean((), before, dry_run, jobs), Cleaned))
            if address.is_remote and not dry_run:
                for job in jobs:
                    client.deliveries.forget(job)
    record_bytes = sum(_free(folder.path, dry_run) for folder in folders)
    cache_bytes = sum(each.cache_bytes for each in answers) + sum(_free(path, dry_run) for path in _unused(before))
    job_bytes = sum(each.job_bytes for each in answers)
    return CleaningReport(jobs, job_bytes, uncollected, [folder.name for folder in folders], record_bytes, cache_bytes)


def uncollected_outputs(client: Client, job: JobStatus) -> int:
    """Count a job's outputs that only a head elsewhere has."""
    return client.deliveries.waiting(job) if client.address.is_remote else 0


def _old_jobs(client: Client, before: float) -> tuple[list[int], list[int]]:
    """Give the jobs to remove, and the uncollected ones. A job stays while one that stays has kept its results."""
    old, uncollected = [], []
    lenders: set[int] = set()
    for job in client.jobs():  # A job comes before those that it has borrowed from.
        if job.over and job.finished < before and job.id not in lenders:
            if not uncollected_outputs(client, job):
                old.append(job.id)
                continue
            uncollected.append(job.id)
        lenders.update(job.borrows)
    return old[::-1], uncollected[::-1]


def _is_old_record(folder: ClusterFolder, before: float) -> bool:
    """Say whether this is what `run` has kept of a cluster, with nothing in it since then but its retries."""
    with contextlib.suppress(ClusterError):
        config = folder.config()
        is_down = not (config.owner or config.members or config.leftovers or config.machine or folder.head())
        if is_down and _PRIVATE_NAME.fullmatch(folder.name):
            with Client(HeadAddress(folder)) as client:
                jobs = (job for job in client.jobs() if not job.parent)
                is_old = all(job.over and job.finished < before and client.request(job).private for job in jobs)
            return is_old and (saved := stamp(folder.path / "cluster")) is not None and saved.modified_ns / 1e9 < before
    return False


def _unused(before: float) -> Iterator[Path]:
    """Yield the entries of the caches that all clusters share, except for those that any might still need."""
    running = [folder for folder in ClusterFolder.all() if _is_up(folder)]
    for folder in running:
        try:
            with Client(HeadAddress(folder)) as client:
                earliest = min([time.time(), *(job.created for job in client.jobs() if not job.over)])
                before = min(before, earliest - _BUILDING_SECONDS)
        except ClusterError:  # Its head is on another machine.
            return
    caches = [environments_cache() / name for name in ("packages", "checkouts", "builds", "pythons", "shelf")]
    caches.append(home() / "stamps")
    if not running:  # A running head sends hosts the wheels.
        caches.append(home() / "wheels")
    for cache in caches:
        yield from (path for path in cache.glob("*") if (found := stamp(path)) and found.modified_ns / 1e9 < before)


def _is_up(folder: ClusterFolder) -> bool:
    with contextlib.suppress(ClusterError):
        return bool(folder.config().members)
    return True


def _free(path: Path, dry_run: bool) -> int:
    """Remove a file or a folder, and count its bytes. It is renamed first, so that nobody finds a part of it."""
    size = sum(found.size for each in tree(str(path)) if not os.path.isdir(each) and (found := stamp(each, False)))
    if not dry_run:
        with contextlib.suppress(FileNotFoundError):
            remove(path.rename(path.with_name(f".{os.urandom(6).hex()}")))
    return size
