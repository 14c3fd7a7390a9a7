"""make, Snakemake, streams and `submit` in a task, mostly on hosts that have nothing."""

import re
import signal
import subprocess

import pytest

from tests.product.hosts.manual import bash, follow, with_programs
from tests.product.hosts.sites import check_that_a_stream_sees_new_files
from tests.servers import required, wait_until


@pytest.fixture
def bare(project_on):
    return with_programs(project_on("bare"))


def test_make_rebuilds_only_what_has_changed(bare):
    required("make")
    commands = follow(bare, "integrations.md", "make")
    bare.write("in/a.txt", "1\n2\n")
    bare.write("in/b.txt", "1\n")
    assert "came home" in bash(bare, commands)
    assert (bare.folder / "total.txt").read_text() == "3\n"
    bare.write("in/b.txt", "2\n")  # Its count stays the same, but must still become newer.
    assert re.findall(r"wc -l < (\S+)", bash(bare, commands)) == ["in/b.txt"]
    assert "up to date" in bash(bare, commands)


def test_make_keeps_shell_calls_and_sub_makes_at_home(bare):
    required("make")
    bare.write("Makefile", "export HERE := $(shell pwd)\nall:\n\t$(MAKE) -C sub\n")
    bare.write(
        "sub/Makefile", '$(info in $(HERE).)\nseen:\n\tcat ../above; echo "$$CLUSTERCTL_NODE $$MAKEFLAGS" > $@\n'
    )
    bare.write("above", "from above")
    said = bash(bare, "make -j8 SHELL=clusterctl .SHELLFLAGS='submit --shell'")
    assert f"in {bare.folder}." in said and "from above" in said and "warning" not in said
    seen = (bare.folder / "sub/seen").read_text()
    assert seen.startswith("host") and "-j8" in seen and "jobserver" not in seen


def test_snakemake_runs_on_bare_hosts(bare):
    commands = follow(bare, "integrations.md", "Snakemake")
    bare.write("in/a.txt", "1\n2\n")
    assert "came home" in bash(bare, commands)
    assert (bare.folder / "total.txt").read_text() == "2\n"


def test_snakemake_passes_on_each_attempts_resources_and_cancels(project_on):
    site = with_programs(project_on("local"))
    site.write(
        "Snakefile",
        """
        rule:
            output: "never"
            threads: lambda wildcards, attempt: 99 if attempt == 1 else 1
            resources:
                gpu=lambda wildcards, attempt: 99 if attempt == 2 else 0,
                mem_mb=lambda wildcards, attempt: 99999 * 1024 if attempt == 3 else 5,
            shell: "touch started; exec sleep 600"
        """,
    )
    command = ["snakemake", "--executor", "clusterctl", "--jobs", "1", "--retries", "3"]
    with subprocess.Popen(command, cwd=site.folder, env=site.environment, stderr=subprocess.PIPE, text=True) as main:
        try:
            wait_until((site.folder / "started").exists, seconds=100)
        finally:
            main.send_signal(signal.SIGINT)
            said = main.communicate()[1]
    assert all(f"needs {what}" in said for what in ("99 CPUs", "99 GPU", "99999.2 GiB")), said
    assert site.json("jobs")[-1]["state"] == "cancelled"


def test_a_streams_tasks_see_files_as_they_are_when_their_line_comes(bare):
    check_that_a_stream_sees_new_files(bare, "--commands", "-", line="cat {}")


def test_blocks_go_to_hosts_and_come_back_in_order(bare):
    data = "".join(f"{n}\n" for n in range(100_000))
    assert bare("submit", "--pipe", "--block", "100K", "--", "cat", stdin=data.encode()).stdout == data


@pytest.mark.parametrize("place", ["local", "bare"])
def test_a_task_that_submits_frees_its_workers_and_gives_its_own_folder_and_variables(project_on, place):
    site = with_programs(project_on(place))
    site.write("sub/words", "deep\n")
    inner = "clusterctl submit --cpus 2 --shell 'echo $WORD $(cat words) > made; exit 3'"
    stream = "echo made | clusterctl submit --follow --each - --cpus 2 -- cat"
    script = f"cd sub; WORD=inner {inner}; echo $?; {stream}"
    site.environment["WORD"] = "outer"
    # Each parent takes a whole node, so no child can run unless its parent gives way.
    for other in site.names[1:]:
        site("pause", other)
    try:
        assert site("submit", "--cpus", "2", "--shell", script).stdout == "3\ninner deep\n"
    finally:
        for other in site.names[1:]:
            site("resume", other)
    assert (site.folder / "sub/made").read_text() == "inner deep\n"


def test_on_a_host_submit_refuses_what_only_the_outermost_job_may_ask(bare):
    said = bare("submit", "--", "clusterctl", "submit", "--out", "x", "--", "touch", "x", expect=2).stderr
    assert "Give it to the outermost job" in said


def test_tasks_that_wait_for_jobs_of_their_own_share_one_worker(shell):
    with_programs(shell)("up", "-n", "1")
    first = "clusterctl submit --detach --name first{} --shell 'sleep 0.1; echo {} > in{}' >/dev/null"
    second = "clusterctl submit --cache --after first{} --shell 'clusterctl submit -- cat in{}'"
    numbers = "123456"  # A worker with four waiting tasks takes only deeper ones.
    assert sorted(shell("submit", "--shell", f"{first} && {second}", ":::", *numbers).stdout.split()) == list(numbers)


def test_a_detached_job_outlasts_the_task_that_submitted_it(shell):
    with_programs(shell)("up", "-n", "1")
    shell("submit", "--shell", "clusterctl submit --detach --name later --shell 'until [ -e go ]; do sleep 0.1; done'")
    shell.write("go", "")
    assert [task["state"] for task in shell.json("wait", "later")] == ["done"]
