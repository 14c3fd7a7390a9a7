"""A runner finds what a task wrote, and does not pass an output whose writer it had to kill."""

import glob
import shutil
import subprocess
import sys

import pytest

from clusterctl.data import changes
from clusterctl.data.changes import OutputChanges
from clusterctl.protocol.stored import Output


@pytest.fixture(params=["listed", "watched"])
def folder(request, tmp_path, monkeypatch):
    for name in "1-old.txt", "1-rewritten.txt", "1-folder/old", "other":
        (tmp_path / "o[u]t" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "o[u]t" / name).write_text("old")
    if request.param == "watched":
        monkeypatch.setattr(changes, "LARGE_FOLDER_NAMES", 2)
    return tmp_path / "o[u]t"


def since_now(folder):
    found = OutputChanges(Output(f"{glob.escape(str(folder))}/1-*", glob=True))
    return lambda: {path.removeprefix(f"{folder}/") for path in found.written()}


def test_what_a_glob_has_gained_is_found(folder):
    written = since_now(folder)
    assert written() == set()
    for name in "1-rewritten.txt", "1-new.txt", "1-folder/old", "2-new.txt":
        (folder / name).write_text("new")
    assert written() == {"1-rewritten.txt", "1-new.txt", "1-folder/old"}


def test_a_folder_that_is_made_anew_is_followed(folder):
    written = since_now(folder)
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "1-new.txt").touch()
    assert written() == {"1-new.txt"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has inotify")
def test_a_large_folder_is_not_listed_for_each_task(tmp_path, monkeypatch):
    for number in range(changes.LARGE_FOLDER_NAMES + 1):
        (tmp_path / f"other-{number}").touch()
    since_now(tmp_path)
    monkeypatch.setattr(changes, "existing", None)
    written = since_now(tmp_path)
    (tmp_path / "1-new").touch()
    assert written() == {"1-new"}


RUNNER = """
import sys
from clusterctl.base import processes, system
from clusterctl.protocol.stored import Environment, Output
from clusterctl.protocol.node import Assign, Attempt
from clusterctl.protocol.runner import Configure
from clusterctl.runner import commands, context
from clusterctl.runner.outputs import AttemptOutputs

system.adopt_orphans()
commands.LEFTOVER_SECONDS = commands.BYSTANDER_SECONDS = commands.WRITER_SECONDS = 0.1
configuration = Configure(Environment(sys.argv[1]), "node", "", "", "", (), "")
context.current.task = Assign(0, 0, ()), Attempt(1, 1, 1, b"")
try:
    outputs = AttemptOutputs([Output("out")], 1, configuration)
    commands.Commands(configuration).run([b"sh", b"-c", sys.argv[2].encode()], 1, False, outputs)
finally:
    processes.end(processes.descendants, grace=0)
"""


@pytest.mark.parametrize(
    ("script", "status", "said"),
    [
        ("exec > out; sleep 100 &", 1, "a background process was still writing out, and was killed"),
        ("touch out; sleep 100 &", 0, "clusterctl: a background process was killed"),
        ("touch out; setsid -f sleep 100", 0, ""),
    ],
)
def test_a_process_that_outlasts_its_command_fails_the_task_only_if_it_writes_an_output(tmp_path, script, status, said):
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, tmp_path, script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, bool(done.stderr)) == (status, bool(said))
    assert said in done.stderr
