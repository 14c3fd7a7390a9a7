"""Clusters on a real Slurm."""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.product.hosts.sites import Site
from tests.servers import wait_until
from tests.slurm import slurm
from tests.sshd import ssh_hosts


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with slurm(tmp_path_factory.mktemp("slurm")) as scheduler:
        yield scheduler


@pytest.fixture
def site(scheduler, tmp_path):
    site = Site(tmp_path)
    site.prefix = scheduler.prefix
    site.environment = {**scheduler.environment, "CLUSTERCTL_HOME": str(site.home)}
    yield site
    site("down", "--force")
    assert queue(scheduler) == []
    assert not site.processes()


def queue(scheduler):
    """The ids of the jobs that have not ended."""
    return scheduler.run("squeue", "--noheader", "--format=%i").stdout.split()


def test_work_starts_on_the_first_nodes_while_another_is_pending(site, scheduler):
    site("up", "--slurm", "--partition=main --cpus-per-task=5", "--nodes", "3", "--min-nodes", "2")
    site.wait_for("reason", lambda reasons: "pending: Resources" in reasons.values())
    nodes = {node["name"]: node for node in site.json("status")[0]["nodes"]}
    assert sorted(len(node["workers"]) for node in nodes.values()) == [0, 5, 5]
    [pending] = [name for name, node in nodes.items() if node["state"] == "starting"]
    assert "pending: Resources" in site("why", pending).stdout

    site.write("data.txt", "from the shared disk")
    assert site("submit", "--", "cat", "data.txt").stdout == "from the shared disk"
    scripts = [scheduler.run("scontrol", "write", "batch_script", job, "-").stdout for job in queue(scheduler)]
    assert len(scripts) == 3 and all("_start.py node" in script for script in scripts)
    secrets = [each.secret for each in site.clusters()[0].config().passes]
    assert not [script for script in scripts for secret in secrets if secret in script]

    site("down")
    assert queue(scheduler) == []


def test_a_node_drains_at_its_time_limit_and_is_replaced_for_the_next_job(site, scheduler):
    site("up", "--slurm", "--time=10", "-n", "1")
    job, [allocation] = site.start_gated("slurm1"), queue(scheduler)
    scheduler.run("scancel", "--batch", "--signal=USR1", allocation)
    site.wait_for("state", lambda states: states["slurm1"] == "draining")
    assert site.finish_gated(job) == ("slurm1", 1)
    wait_until(lambda: queue(scheduler) == [])

    assert site("submit", "math:factorial", "5").stdout == "120\n"
    assert site.nodes("restarts") == {"slurm1": 1}
    assert "is back" not in site("logs", "head").stdout


def test_a_task_with_a_checkpoint_goes_on_in_the_next_allocation(site, scheduler):
    site("up", "--slurm", "--time=10", "-n", "1", "--head-address", "127.0.0.2")
    script = (
        "test -e saved && exec cat saved; trap 'echo $SLURM_JOB_ID > saved; exit 1' TERM; echo on; sleep 600 & wait"
    )
    site("submit", "--detach", "--checkpoint", "saved", "--shell", script)
    wait_until(lambda: site("logs").stdout == "on\n")
    [allocation] = queue(scheduler)
    scheduler.run("scancel", "--batch", "--signal=USR1", allocation)
    [task] = site.json("wait", "1")
    assert task["stdout"] == f"{allocation}\n" and queue(scheduler) != [allocation]


def test_an_idle_node_gives_its_allocation_back_and_asks_again_for_work(site, scheduler):
    site("up", "--slurm", "-p main", "--nodes", "2", "-n", "1", "--idle-timeout", "2s")
    site("submit", "os:urandom", "3000000")
    site.wait_for("state", lambda states: set(states.values()) == {"idle"})
    wait_until(lambda: queue(scheduler) == [])
    assert site.status()["state"] == "healthy"
    assert site("submit", "builtins:len", "@1.1").stdout == "3000000\n"
    assert "dead" not in site("logs", "head").stdout


def batch_job(site, scheduler, script, nodes=2):
    """Run a script under `sbatch -N`, in which `clusterctl` is ours, and give what it printed."""
    start = f'#!/bin/sh\nset -e\nclusterctl() {{ {shlex.join(site.command)} "$@"; }}\n'
    site.write("batch.sh", start + script)
    options = f"--nodes={nodes}", "--cpus-per-task=2", "--output=../out", "--error=../err"
    command = [*site.prefix, "sbatch", *options, "batch.sh"]
    subprocess.run(command, cwd=site.folder, env=site.environment, check=True, capture_output=True)
    wait_until(lambda: queue(scheduler) == [], seconds=120)
    print((site.folder.parent / "err").read_text())
    return (site.folder.parent / "out").read_text().splitlines()


def test_run_in_a_batch_job_uses_all_of_its_machines_and_leaves_no_step(site, scheduler):
    script = """
        clusterctl run --all-workers --shell 'echo $CLUSTERCTL_NODE $SLURMD_NODENAME'
        while squeue --noheader --steps --format=%j | grep -q clusterctl; do sleep 0.2; done
        clusterctl run --nodes 1 -- printenv CLUSTERCTL_NODE
    """
    assert batch_job(site, scheduler, script) == ["n1 n1", "n1 n1", "n2 n2", "n2 n2", "local1"]


def test_a_run_in_an_allocation_has_its_setup_and_is_retried_after_that_has_ended(site, scheduler):
    site.write("check.sh", 'echo "$GREETING from $CLUSTERCTL_NODE"; test -e fixed')
    script = "clusterctl doctor; clusterctl run --setup 'export GREETING=hello' -- sh check.sh || true"
    *findings, printed = batch_job(site, scheduler, script)
    assert "\n".join(findings).count("in Slurm job") == 2 and printed in ("hello from n1", "hello from n2")
    site.write("fixed", "")
    [kept] = site.clusters()
    assert site("retry", "1", "--cluster", kept.name).stdout == "hello from local1\n"


def test_down_lets_the_nodes_of_an_allocation_end_by_themselves(site, scheduler):
    log = "\n".join(batch_job(site, scheduler, "clusterctl up; clusterctl down; clusterctl logs n2"))
    assert "stopping: asked to" in log and "forcing job termination" not in log


def test_up_in_a_batch_job_replaces_a_lost_node_and_goes_on_in_the_next_job(site, scheduler):
    first = """
        clusterctl up --label all
        clusterctl submit --on n2 --shell '[ $CLUSTERCTL_ATTEMPT = 2 ] && echo again ||
            { scancel --signal=KILL $SLURM_JOB_ID.$SLURM_STEP_ID; sleep 600; }'
        clusterctl submit --detach --shell 'until [ -e open ]; do sleep 0.1; done; echo $CLUSTERCTL_NODE'
    """
    assert batch_job(site, scheduler, first) == ["again", "2"]
    second = "clusterctl up; touch open; clusterctl wait 2; clusterctl status; clusterctl down"
    assert batch_job(site, scheduler, second, nodes=1)[:2] == [
        "local1",
        "cluster default is healthy: 1 node, 2 workers",
    ]


def test_a_rejected_request_shows_slurms_own_words(site):
    assert "invalid partition specified: absent" in site("up", "--slurm", "-p absent", expect=125).stderr
    assert "invalid partition specified: absent" in site("doctor", "--slurm", "-p absent", expect=1).stdout
    assert "to start at" in site("doctor", "--slurm", "-p main").stdout


def test_a_head_on_the_login_node_drives_slurm_for_a_laptop(site, scheduler, tmp_path, runtimes):
    scheduler.run("mkdir", "-p", "/run/sshd")  # Its namespace has a /run of its own.
    with ssh_hosts(tmp_path / "login", 1, places=[("127.0.0.1", scheduler.prefix)]) as login:
        login.keep_runtimes_in(runtimes)
        setup = "export " + " ".join(f"{name}={scheduler.environment[name]}" for name in ("SLURM_CONF", "PATH"))
        options = "--ssh-config", str(login.config), "--setup", setup, "--python", str(login.python)
        site("up", "--head", "host1", *options, "--slurm", "--partition=main", "-n", "1")
        site.write("data.txt", "from the laptop")
        site("submit", "--out", "copy", "--shell", "cat data.txt > copy; printenv SLURM_JOB_ID")
        assert ((site.folder / "copy").read_text(), len(queue(scheduler))) == ("from the laptop", 1)
        site("down")
        assert queue(scheduler) == []
    shutil.rmtree(site.home / "remotes")


def test_a_tasks_server_is_reached_through_its_allocation_and_runs_at_the_nodes_priority(site, scheduler):
    site("up", "--slurm", "--time=10", "-n", "1", "--nice", "19")
    server = f"nice > page; exec {shlex.quote(sys.executable)} -m http.server --bind 127.0.0.1 6006"
    fetch = (  # This Slurm has a network of its own, in which every port is free.
        "from http.client import HTTPConnection; web = HTTPConnection('127.0.0.1', 7007); "
        "web.request('GET', '/page'); print(web.getresponse().read().decode())"
    )
    with site.start("submit", "--port", "7007:6006", "--shell", server):
        try:
            wait_until(lambda: scheduler.run(sys.executable, "-c", fetch).stdout.strip() == "19")
        finally:
            site("cancel", "last")
