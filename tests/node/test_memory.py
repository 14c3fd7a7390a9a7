"""Which of a task's memory counts against its limit. Each program here has 64 MiB of something."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from clusterctl.base import system
from clusterctl.base.limits import MIB
from clusterctl.node import memory
from tests.servers import wait_until

pytestmark = pytest.mark.skipif(not system.LINUX, reason="only Linux tells the kinds of memory apart")

PRELUDE = """
import mmap, os, tempfile, time
SIZE = 64 << 20
def mapped(folder, access):
    file = tempfile.TemporaryFile(dir=folder)
    file.truncate(SIZE)
    return mmap.mmap(file.fileno(), SIZE, access=access)
def read(data): data[::4096]; return data
def write(data): data[::4096] = bytes(SIZE // 4096); return data
def ready(): os.write(1, b"!"); time.sleep(600)
"""


@contextlib.contextmanager
def running(program, folder):
    command = [sys.executable, "-IS", "-c", PRELUDE + program]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def mib_of(process):
    pids = [process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))]
    return memory.in_use(pids, 0) / MIB


@pytest.mark.parametrize(
    ("program", "mib"),
    [
        ("data = read(mapped('.', mmap.ACCESS_READ))", 0),
        ("data = read(mapped('.', mmap.ACCESS_COPY))", 0),
        ("data = read(mapped('/dev/shm', mmap.ACCESS_READ))", 0),
        ("data = write(mapped('.', mmap.ACCESS_COPY))", 64),
        ("data = write(mapped('/dev/shm', mmap.ACCESS_WRITE))", 64),
        ("data = write(mmap.mmap(-1, SIZE))", 64),
        ("data = write(mmap.mmap(-1, SIZE))\nif os.fork(): time.sleep(600)\nwrite(data)", 64),
        ("data = write(bytearray(SIZE))\nif os.fork() or os.fork(): time.sleep(600)", 64),
        ("data = write(bytearray(SIZE))\nif os.fork(): time.sleep(600)\nwrite(data)", 128),
    ],
)
def test_a_page_counts_once_unless_it_is_a_files(tmp_path, program, mib):
    with running(f"{program}\nready()", tmp_path) as process:
        assert process.stdout.read(1) == b"!"
        assert mib < mib_of(process) < mib + 24


def test_a_child_between_vfork_and_exec_is_no_second_copy(tmp_path):
    os.mkfifo(tmp_path / "nobody-writes")
    stall = "file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'nobody-writes', os.O_RDONLY, 0)]"
    with running(f"data = write(bytearray(SIZE))\nos.posix_spawnp('true', ['true'], {{}}, {stall})", tmp_path) as task:
        wait_until(psutil.Process(task.pid).children)
        assert 64 < mib_of(task) < 88
