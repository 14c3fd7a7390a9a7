"""The watchdog is a head's parent, which starts another head when that one crashes. It does nothing else."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from clusterctl.base import processes
from clusterctl.base.files import log
from clusterctl.errors import ClusterUnavailable

if TYPE_CHECKING:
    from clusterctl.launch.folders import ClusterFolder

# These are the pauses before each restart. Together they are less than a client waits for a head.
BACK_OFF_SECONDS = (1.0, 2.0, 4.0, 8.0, 16.0)
# A head that has run for this long starts them afresh.
SOUND_SECONDS = 600.0
# This private variable replaces the pauses with its own list, which may be empty.
BACK_OFF_VARIABLE = "CLUSTERCTL_BACK_OFF"
# A head that ends in one of these ways was meant to, as when the machine shuts down.
_DELIBERATE = (0, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


def fork_head(folder: "ClusterFolder") -> None:
    """Return in a child, which is to be the head, while this process sheds its imports and becomes the watchdog."""
    if pid := os.fork():
        os.dup2(2, 1)  # Whoever starts a head reads its stdout to the end.
        os.execv(sys.executable, processes.command("launch.watchdog", str(folder.path), str(pid)))


def main(path: str, first: str) -> None:
    began, crashes = time.monotonic(), 0
    pauses = os.environ[BACK_OFF_VARIABLE].split() if BACK_OFF_VARIABLE in os.environ else BACK_OFF_SECONDS
    status = os.waitstatus_to_exitcode(os.waitpid(int(first), 0)[1])
    while status not in _DELIBERATE:
        crashes = 1 if time.monotonic() - began > SOUND_SECONDS else crashes + 1
        ending = f"the head {processes.describe_exit(status)}"
        if crashes > len(pauses):
            log(f"{ending}, and is not restarted after {crashes} crashes in a row")
            return
        log(f"{ending}, and is restarted in {float(pauses[crashes - 1]):g} s")
        time.sleep(float(pauses[crashes - 1]))
        began, status = time.monotonic(), _run_another(Path(path))


def _run_another(path: Path) -> int:
    """Start a head unless the cluster no longer needs one, and give its exit status."""
    from clusterctl.launch import daemons, folders

    folder = folders.ClusterFolder(path)
    with contextlib.suppress(ClusterUnavailable, OSError):
        if not folder.exists():
            return 0
        with folder.locked():
            if folder.head() or not folder.config().members:
                return 0
            head, problem = daemons.spawn_head(folder, folder.config(), daemons.ALONE)
        if problem:
            log(problem)
        return head.wait()
    return 1
