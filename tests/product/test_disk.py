"""`rm` and `clean` give the disk back, and there is a way out when the record has filled it."""

import contextlib
import os
import shlex
import sqlite3
import subprocess
import sys

import pytest

from clusterctl.base.limits import MIB
from tests.servers import unavailable, wait_until
from tests.shell import CLUSTERCTL


def used(shell):
    return sum(path.stat().st_size for path in shell.home.rglob("*") if path.is_file())


def test_rm_gives_back_what_a_job_printed_though_later_jobs_lie_behind_it(shell):
    shell("up", "-n", "1")
    shell("submit", "--shell", "head -c 30M /dev/zero >&2")
    later = shell("submit", "--", "seq", "200000").stdout
    assert used(shell) > 30 * MIB
    shell("rm", "1")
    assert used(shell) < 3 * MIB
    assert shell("logs", "2").stdout == later


def test_rm_does_not_wait_for_a_reader_of_the_record(shell):
    shell("up", "-n", "1", "--dead-after", "3")
    shell("submit", "--", "seq", "9")
    with contextlib.closing(sqlite3.connect(f"file:{shell.clusters()[0].record}?mode=ro", uri=True)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM jobs").fetchall()
        head = shell.clusters()[0].head()
        shell("rm", "1")
    assert shell.json("jobs") == [] and head.alive()
    assert "job 1 was removed" in shell("rm", "1", expect=2).stderr


def test_clean_spares_the_code_of_a_job_that_is_being_submitted(shell):
    shell("up", "-n", "1")
    began, gate = shell.folder.parent / "began", shell.folder.parent / "gate"
    shell.write("late.py", "VALUE = 7")
    waiting = f"open({str(began)!r}, 'w')\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)"
    shell.write("slow.py", f"import os, time\n{waiting}\nimport late\ndef f(): return late.VALUE")
    with shell.start("submit", "slow:f") as submit:
        wait_until(began.exists)
        shell("clean", "--older-than", "0"), gate.touch()
        assert submit.stdout.read() == "7\n"


def test_clean_removes_only_what_is_old_and_unneeded_and_says_how_much(shell):
    shell("run", "--", "false", expect=1)
    [private] = shell.clusters()
    shell.write("model.py", "import os\ndef f(n: int):\n    return 1 / (n or os.path.exists('fixed'))")
    shell("up", "-n", "1")
    shell("submit", "--", "seq", "500000")
    shell("submit", "model:f", ":::", "0", "1", expect=1)
    shell("pause", "local1"), shell("retry", "2", "--detach")
    assert [shell.json("clean")[0][key] for key in ("jobs", "records", "bytes")] == [[], [], 0]

    assert "age with a unit" in shell("clean", "--older-than", "7", expect=2).stderr

    before, [planned] = used(shell), shell.json("clean", "--older-than", "0", "--dry-run")
    assert (planned["jobs"], planned["records"]) == ([1], [private.name]) and private.exists()
    assert shell.json("clean", "--older-than", "0") == [planned | {"dry_run": False}]
    assert 3 * MIB < planned["bytes"] <= before - used(shell) and not private.exists()

    shell.write("fixed", ""), shell("resume", "local1")
    assert [task["value"] for task in shell.json("wait", "3")] == [1, 1]
    shell("down")
    [swept] = shell.json("clean", "--older-than", "0")
    assert (swept["jobs"], shell.json("jobs")) == ([2, 3], []) and swept["cache_bytes"] > 0
    assert not list(shell.clusters()[0].files.iterdir())


SCRIPT = """
    set -e
    mount -t tmpfs -o size=30M none "$CLUSTERCTL_HOME"
    trap 'c down -y' EXIT
    c up -n 1; c submit -- echo kept
    c submit -- head -c 10M /dev/zero > /dev/null
    c submit --detach -- head -c 60M /dev/zero
    until c why 3 | grep -q full; do sleep 0.5; done
    c clean --dry-run > /dev/null
    {way_out}
    c rm 3; c rm 2 || true
    test "$(du -sm "$CLUSTERCTL_HOME" | cut -f1)" -le 2
    c up -n 1; c logs 1; c submit -- echo again
"""


@pytest.mark.skipif(sys.platform != "linux", reason="mounts a small disk")
@pytest.mark.parametrize(
    "way_out", ["c cancel 3; c why 3 | grep -q 'last output is lost'", "c down -y", "c rm 2 || true; c cancel 3"]
)
def test_a_job_whose_output_has_filled_the_disk_can_be_stopped_and_removed(shell, way_out):
    unshare = ["unshare", "-m" if os.getuid() == 0 else "-rm"]
    if subprocess.run([*unshare, "true"]).returncode:
        unavailable("this machine allows no mount namespaces")
    shell.home.mkdir()
    script = f'c() {{ timeout 60 {shlex.join(CLUSTERCTL)} "$@"; }}' + SCRIPT.format(way_out=way_out)
    done = subprocess.run([*unshare, "sh", "-c", script], env=shell.environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "kept\n3\nkept\nagain\n"), done.stderr


def test_a_state_folder_on_a_disk_without_flock_works_and_still_has_one_head(shell, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import fcntl, os\n"
        "real = fcntl.flock\n"
        "def flock(file, how):\n"
        f"    if os.readlink(f'/proc/self/fd/{{file}}').startswith({str(shell.home)!r}):\n"
        "        raise OSError(38, 'Function not implemented')\n"
        "    real(file, how)\n"
        "fcntl.flock = flock\n"
    )
    shell.environment["PYTHONPATH"] = str(tmp_path / "site")
    both = [shell.start("up", "-n", "1") for _ in range(2)]
    assert [(each.communicate() and each.returncode) for each in both] == [0, 0]
    assert shell("submit", "--", "echo", "ran").stdout == "ran\n"
    assert shell.clusters()[0].head_log.read_text().count(" started") == 1
