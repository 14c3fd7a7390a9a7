import fcntl
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(shell):
    """Make a stored state folder the shell's. Copies share a cluster's id, so only one is in use at a time."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lambda name: shutil.copytree(Path(__file__).with_name(name), shell.home)
        shell.close()
