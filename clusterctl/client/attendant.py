"""While a client of a head elsewhere waits, it supplies the files that tasks open, and lands what they write."""

import contextlib
import sys
import threading
from collections.abc import Callable

from clusterctl.client.connection import Connection
from clusterctl.data.reach import content_of
from clusterctl.errors import ClusterError
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.trees import Attend, Supply, Wanted
from clusterctl.trees.scan import Scanner, StampIndex, until_steady


def attend(connection: Connection, submitter: str, job: int = 0, land: Callable[[], object] = lambda: None) -> None:
    """Serve the head in a thread until the connection ends: call `land` as a job writes, or with none supply files."""

    def serve() -> None:
        after = 0
        supplied = sys.maxsize if job else 0  # A job's attendant is to get no requests for files.
        with contextlib.suppress(ClusterError):
            while True:
                wanted = connection.ask(Attend(submitter, job, after, supplied), Wanted)
                if wanted.id:
                    supplied = wanted.id
                    threading.Thread(target=_supply, args=[connection, wanted], daemon=True).start()
                if wanted.serial > after:
                    after = wanted.serial
                    with contextlib.suppress(ClusterError):  # The last landing meets the same trouble, and tells.
                        land()

    threading.Thread(target=serve, name="clusterctl attendant", daemon=True).start()


def _supply(connection: Connection, wanted: Wanted) -> None:
    def offer(scanner: Scanner) -> str:
        connection.offer(scanner, [tree := scanner.lent.add_tree(content_of(wanted.paths, scanner))])
        return tree

    try:
        answer = Supply(wanted.id, until_steady(StampIndex(), offer))
    except (ClusterError, OSError) as error:
        answer = Supply(wanted.id, "", str(error))
    with contextlib.suppress(ClusterError):
        connection.ask(answer, Ok)
