"""A submitter hands the head its job's trees: the project, and what its tasks' own files and outputs are just now."""

import contextlib
import glob
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from clusterctl.base.files import tree
from clusterctl.client.api import Client
from clusterctl.client.blobs import temporary_space
from clusterctl.data.datasets import scan_data
from clusterctl.data.outputs import OutputPaths, existing
from clusterctl.data.snapshots import Snapshots
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import home
from clusterctl.protocol.client import CheckSharedFolder, SharedFolder
from clusterctl.protocol.stored import CHECKPOINT, Environment, File, Output
from clusterctl.trees.fetch import Unavailable
from clusterctl.trees.scan import Scanner, StampIndex, until_steady

T = TypeVar("T")


def snapshot(
    client: Client,
    environment: Environment,
    modules: Collection[str],
    local: bool = False,
    named: Iterable[str] = (),
    data: Collection[str] = (),
    stdin: Sequence[File] = (),
    on_listed: Callable[[list[File]], object] = lambda _: None,
) -> Environment:
    """Upload the project's code with those modules and any `stdin`, and all its files if any node needs them.

    The `named` files go ahead whatever ignores them. The nodes of a `local` cluster are known to see the folder.
    """
    connection, is_away = client.connection, client.address.is_remote
    environment = environment._replace(away=is_away, submitter=client.deliveries.submitter if is_away else "")
    copying = (
        is_away
        or bool(environment.into)
        or (not local and connection.ask(CheckSharedFolder(environment.folder), SharedFolder).copying)
    )
    typed = os.environ.get("PWD", "")
    if copying and typed != environment.folder and os.path.realpath(typed or "/") == environment.folder:
        # The shell knows the folder by a path through a link, and so do the words that it has expanded.
        environment = environment._replace(roots=tuple(dict.fromkeys([*environment.roots, typed])))

    def take(scanner: Scanner) -> Environment:
        snapshots = Snapshots(scanner)
        taken = environment._replace(code=snapshots.code(environment, modules, stdin))
        if copying:
            on_listed(files := snapshots.project(environment, named, data))
            if is_away:
                files = client.deliveries.in_project(files, environment.folder, scanner.lent.read_whole)
                client.attend()
            taken = taken._replace(data=scanner.lent.add_tree(files))
        connection.offer(scanner, [key for key in (taken.code, taken.data) if key in scanner.lent.places])
        return taken

    return _steadily(environment.folder, "the project", take)


def own_files(client: Client, folder: str, outputs: Collection[Output], needed: Collection[Output]) -> str:
    """Give the tree of what is at some anchored outputs, if anything is. A landing judges by that.

    A head elsewhere is also given the content of what the tasks have `needed` patterns for, and of their checkpoints.
    """
    is_away = client.address.is_remote
    needed = [*needed, *(output for output in outputs if output.role == CHECKPOINT)] if is_away else []

    def take(scanner: Scanner) -> str:
        files: Iterable[File] = scanner.stand_ins(_all_at(outputs))
        tops = [path for each in needed for path in existing(each)]
        files = {file.path: file for file in (*files, *(Snapshots(scanner).trees(tops) if tops else ()))}.values()
        if is_away:
            files = client.deliveries.overlay(files, OutputPaths([*outputs, *needed]).__contains__)
        if not files:
            return ""
        client.connection.offer(scanner, [key := scanner.lent.add_tree(files)])
        return key

    return _steadily(folder, "the tasks' files", take) if outputs or needed else ""


def data_set(client: Client, path: str) -> str:
    """Hand a data set to a head elsewhere, and give its tree."""
    scanner = Scanner(index := StampIndex(home() / "stamps", path))
    try:
        files = client.deliveries.overlay(scan_data(scanner, path), OutputPaths([Output(path)]).__contains__)
        index.save()
        client.connection.offer(scanner, [key := scanner.lent.add_tree(files)])
    except Unavailable:
        raise InvalidRequest(f"{path} changed while it was being sent\nSubmit the job again.") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
    return key


def stream(client: Client, chunks: Iterable[bytes]) -> str:
    """Upload data that has no file, and give a tree that lists only that."""
    with temporary_space():
        file = (scanner := Scanner()).of_stream(chunks)
    client.connection.offer(scanner, [key := scanner.lent.add_tree([file])])
    return key


def _steadily(folder: str, what: str, take: Callable[[Scanner], T]) -> T:
    try:
        with temporary_space():
            return until_steady(StampIndex(home() / "stamps", folder), take)
    except Unavailable:
        raise ClusterUnavailable(f"cannot take a copy of {what}: files keep changing while they are sent") from None
    except OSError as error:
        raise ClusterUnavailable(f"cannot take a copy of {what}: {error}") from None


def _all_at(outputs: Collection[Output]) -> Iterator[str]:
    """Yield all that those outputs cover. A folder is listed once, though each task may have its own glob there."""
    selection = OutputPaths(output for output in outputs if output.glob)
    tops = [output.pattern for output in outputs if not output.glob and os.path.lexists(output.pattern)]
    tops += [os.path.realpath(top) for top in tops if os.path.islink(top)]
    for folder in {os.path.dirname(output.pattern) for output in outputs if output.glob}:
        with contextlib.suppress(OSError):
            tops += filter(selection.__contains__, glob.iglob(f"{folder}/*", recursive=True, include_hidden=True))
    return (path for top in dict.fromkeys(tops) for path in tree(top))
