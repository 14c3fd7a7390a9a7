"""Files, streams and disks that change or fail around a job."""

import resource
import sys

import psutil
import pytest

from tests.cli.jobs.reading import detached, reached


def test_a_script_that_exits_when_imported_is_told_about_the_guard(lab):
    lab.write("script.py", "raise SystemExit(2)")
    assert "__main__" in lab("submit", "script:main", expect=2).stderr


def test_closed_streams_change_nothing_else(lab):
    lab.prefix = ["sh", "-c", 'exec "$@" <&- 2>&-', "sh"]
    assert lab("submit", "model:score", "2", "3").stdout == '{"loss": 6.0}\n'


def test_a_state_folder_that_cannot_be_looked_into_is_one_message(shell):
    shell.environment["CLUSTERCTL_HOME"] = "/" + "x" * 300
    assert shell("down", expect=125).stderr.startswith("error: cannot use /xxx")


def test_a_cancelled_retry_counts_what_it_kept_as_done(lab):
    # More come first than the head reads ahead, so that it never sees the kept one.
    lab.write("items.txt", "open\n")
    lab.write("open", "")
    lab("submit", "--max-parallel", "1", "--each", "items.txt", "model:gated")
    lab.write("items.txt", "shut\n" * 6000 + "open\n")
    job = lab("retry", "last", "--detach").stdout.strip()
    [cancelled] = lab.json("cancel", job)
    assert (cancelled["tasks"]["done"], cancelled["tasks"]["cancelled"]) == (1, 6000)
    assert lab.json("jobs")[-1] == cancelled


@pytest.mark.skipif(sys.platform != "linux", reason="changes another process's limits")
def test_whoever_waits_is_told_that_the_heads_disk_is_full(shell):
    shell("up", "-n", "1")
    head = psutil.Process(shell.clusters()[0].head().pid)
    job = detached(shell, "model:gated", "go")
    reached(shell, "go")
    with shell.start("wait", job) as waiting:
        head.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        try:
            shell.write("go", "")
            assert any("the head cannot write" in line for line in waiting.stderr)
            assert "the head cannot write" in shell("why", job).stdout
        finally:
            head.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert waiting.communicate()[0] == "go\n"
