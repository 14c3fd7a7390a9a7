"""The head runs on a host, and this machine may come and go."""

import contextlib
import copy
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from clusterctl.launch.folders import ClusterFolder
from clusterctl.launch.remote_head import RemoteHead, Tunnel
from tests.product.hosts.sites import check_that_a_stream_sees_new_files
from tests.servers import unavailable, wait_until


@contextlib.contextmanager
def head_on_host1(site, can_log_in):
    """Give the words for `up`. The head's own ssh either reaches the other host, or is turned away."""
    if not site.hosts.hidden:
        unavailable("hiding a folder from the hosts needs a mount namespace, which needs root")
    tools, name = Path(tempfile.mkdtemp(dir=site.hosts.folder)), f"far-{os.urandom(3).hex()}"
    real = f'exec {shutil.which("ssh")} -F {site.hosts.config} "$@"'
    (tools / "ssh").write_text(f"#!/bin/sh\n{real if can_log_in else 'echo Not from here >&2; exit 255'}")
    (tools / "ssh").chmod(0o755)
    site.environment["CLUSTERCTL_CLUSTER"], site.tools = name, tools
    site.there = ClusterFolder(site.hosts.home("host1") / ".local/state/clusterctl/clusters" / name)
    try:
        yield [*site.up(), "--head", "host1", "--setup", f"export PATH={tools}:$PATH"]
    finally:
        site("down", "--force", expect=None)


def tunnel_of(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLUSTERCTL_HOME", str(site.home))
        return Tunnel(RemoteHead.find(site.there.name))


@pytest.fixture(scope="module")
def _cluster(new_site):
    with new_site("ssh") as site, head_on_host1(site, can_log_in=True) as up:
        site(*up)
        yield site


@pytest.fixture
def far(_cluster, laptop):
    """A new project on a running cluster."""
    site = copy.copy(_cluster)
    site.folder = Path(tempfile.mkdtemp(dir=laptop))
    site.gate = site.gate.with_name(f"gate-{site.folder.name}")
    return site


def test_a_streams_tasks_see_the_files_that_their_rows_name_as_they_are_then(far):
    check_that_a_stream_sees_new_files(far, "--each", "-", "--", "cat", line="{}")


def test_outputs_wait_at_the_head_and_land_on_whichever_machine_asks(far, laptop):
    far.write("model.py", "def fit(n: int):\n    open(f'{n}.pt', 'w').write(str(n * n))\n    return n")
    job = far("submit", "--detach", "model.py:fit", "--grid", "n=2..3", "--out", "{n}.pt", "-o", "t.csv").stdout.strip()
    wait_until(lambda: far.json("inspect", job)[0]["state"] == "done")
    assert os.listdir(far.folder) == ["model.py"]
    assert "2 outputs that only the head has" in far("rm", job, expect=2).stderr
    assert "is written only by" in far("submit", "--after", job, "--", "cat", "t.csv", expect=2).stderr
    far.write("3.pt", "mine")
    assert "3.pt.job" in far("wait", job, expect=1).stderr
    [beside] = far.folder.glob(f"3.pt.job{job}.host?")
    assert [(far.folder / name).read_text() for name in ("2.pt", "3.pt", beside)] == ["4", "mine", "9"]
    (far.folder / "2.pt").unlink()
    far("results", job)
    assert (far.folder / "2.pt").read_text() == "4"

    other = copy.copy(far)
    other.folder, tools = Path(tempfile.mkdtemp(dir=laptop)), far.tools
    other.environment = far.environment | {"CLUSTERCTL_HOME": f"{other.folder}.state", "PATH": f"{tools}:/bin"}
    shutil.rmtree(far.folder)
    other("wait", job, "--cluster", f"host1:{far.there.name}")
    file = other.write("clusterctl.toml", "head = 'host1'")
    other("results", job)
    file.unlink()
    assert (sorted(os.listdir(other.folder)), (other.folder / "3.pt").read_text()) == (["2.pt", "3.pt", "t.csv"], "9")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLUSTERCTL_HOME", other.environment["CLUSTERCTL_HOME"])
        Tunnel(RemoteHead.find("host1:any")).close()
    far.folder.mkdir()
    far("rm", job)


@pytest.mark.parametrize("node", ["host1", "host2"])
def test_a_task_has_its_data_its_items_and_what_it_waited_for(far, node):
    far.write(".gitignore", "item\nparts")
    far.write("item", "item")
    for name in ("kept", "gone"):
        far.write(f"../{far.folder.name}-set/{name}", name)
    data = "--on", node, "--data", f"d={far.folder}-set"
    script = "mkdir -p parts; cat {d}/* {} > parts/a"
    for expected in ("gonekeptitem", "keptitem"):
        first = far("submit", "--detach", *data, "--out", "parts", "--shell", script, ":::", "item").stdout.strip()
        assert far("submit", "--after", first, "--on", node, "--", "cat", "parts/a").stdout == expected
        Path(f"{far.folder}-set/gone").unlink(missing_ok=True)


# Each is a shell script in which `job` runs a command, and `later` starts one that nobody waits for.
SCENARIOS = {
    "deleted outputs": """
        job parts 'mkdir parts; echo old > parts/1; echo old > parts/2'; rm -r parts
        later parts 'mkdir parts; echo new > parts/1'; after 'cat parts/*'
    """,
    "an output that has yet to land": "echo 0 > log; later log 'echo 1 >> log'; job log 'echo 2 >> log'; cat log",
    "new files that have yet to land": """
        mkdir d; echo 0 > d/old; later d 'mkdir d/e; echo 1 > d/e/f'; job log 'cat d/e/f > log'; cat log
    """,
    "an old time": "echo stale > x; echo fresh > y; touch -d 2020-01-01 y; later x 'cp -p y x'; after 'cat x'",
    "another job's file": """
        later runs 'mkdir runs; echo job > runs/notes'; mkdir -p runs; echo mine > runs/notes
        job runs 'echo 2 > runs/other'; cat runs/*
    """,
    "links": """
        mkdir ../$$; echo old > ../$$/real; ln -s ../$$/real out; job out 'echo new > out'; cat ../$$/real
        job res 'mkdir -p res/e; echo w > res/e/w; ln -s e res/latest'; readlink res/latest; ls res
    """,
}
HERE = 'job() { sh -c "$2"; }; later() { job "$@"; }; after() { sh -c "$1"; }'
THERE = """
    c() { "$PYTHON" -m clusterctl "$@"; }; job() { c submit --out "$1" --shell "$2"; }
    later() { id=$(c submit --detach --out "$1" --shell "$2"); c logs -f $id; }
    after() { c submit --after last --shell "$1"; }
"""


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_jobs_see_the_files_that_they_would_here(far, tmp_path, scenario):
    def run(functions, folder):
        folder.mkdir()
        script, variables = f"{functions}\n{SCENARIOS[scenario]}", far.environment | {"PYTHON": sys.executable}
        return subprocess.check_output(["sh", "-ec", script], cwd=folder, env=variables, stdin=subprocess.DEVNULL)

    assert run(THERE, far.folder / "project") == run(HERE, tmp_path / "project")


def gated(far):
    return far("submit", "--detach", "--shell", f"until [ -e {far.gate} ]; do sleep 0.02; done").stdout.strip()


def finished(far, *words):
    """Run a job whose outputs nobody collects."""
    job = far("submit", "--detach", *words).stdout.strip()
    wait_until(lambda: far.json("inspect", job)[0]["state"] in ("done", "failed"))
    return job


def test_a_queued_job_keeps_its_data_set_and_its_items_as_they_were_submitted(far):
    far.write(".gitignore", "set\nitem")
    first, jobs = gated(far), []
    for text in "12":
        far.write("set/a", text)
        far.write("item", text)
        words = "--detach", "--after", first, "--data", "d=set", "--shell", "cat {d}/a {}", ":::", "item"
        jobs.append(far("submit", *words).stdout.strip())
    far.gate.touch()
    assert [far("wait", job).stdout for job in jobs] == ["11", "22"]


def test_an_old_jobs_checkpoint_that_has_not_landed_does_not_replace_a_newer_one_of_the_users(far):
    finished(far, "--checkpoint", "ck", "--shell", "echo old > ck")
    far.write("ck", "own\n")
    assert far("submit", "--checkpoint", "ck", "--shell", "cat ck; echo next >> ck").stdout == "own\n"
    assert (far.folder / "ck").read_text() == "own\nnext\n"


def test_two_machines_with_one_path_each_get_their_own_jobs_outputs(far):
    other = copy.copy(far)
    other.environment = far.environment | {"CLUSTERCTL_HOME": f"{far.folder}.state", "PATH": f"{far.tools}:/bin"}
    other.environment["CLUSTERCTL_CLUSTER"] = f"host1:{far.there.name}"
    ours = finished(far, "--out", "out", "--shell", "echo ours >> out")
    other("submit", "--out", "out", "--shell", "echo theirs >> out")
    assert (far.folder / "out").read_text() == "theirs\n"
    (far.folder / "out").unlink()
    far("wait", ours)
    assert (far.folder / "out").read_text() == "ours\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLUSTERCTL_HOME", other.environment["CLUSTERCTL_HOME"])
        Tunnel(RemoteHead.find("host1:any")).close()


def test_rm_and_clean_spare_what_a_queued_job_needs_and_then_free_the_head(far):
    def stored():
        return sum(pack.stat().st_size for pack in far.there.files.glob("*.pack"))

    maker = finished(far, "--out", "big", "--shell", "head -c 3000000 /dev/urandom > big")
    reader = far("submit", "--detach", "--after", maker, "--after", gated(far), "--shell", "wc -c < big").stdout.strip()
    assert f"job {reader}" in far("rm", "--discard", maker, expect=2).stderr
    far("clean", "--older-than", "0s")
    far.gate.touch()
    assert far("wait", reader).stdout == "3000000\n"
    before = stored()
    far("rm", maker)
    far("clean", "--older-than", "0s")
    assert stored() <= before - 3_000_000


def test_a_checkpoint_is_taken_up_as_the_user_and_its_task_have_left_it(far):
    script = "mkdir -p ck; ls ck; rm -f ck/1; touch ck/$(($(ls ck | wc -l) + 2)); false"
    far.write("ck/1", "")
    said = [far("submit", "--checkpoint", "ck", "--shell", script, expect=1).stdout]
    said.append(far("retry", "last", expect=1).stdout)
    shutil.rmtree(far.folder / "ck")
    assert [*said, far("retry", "last", expect=1).stdout] == ["1\n", "2\n", ""]


def test_a_python_client_finds_a_calls_files_with_its_result(far):
    program = """
        import clusterctl, numpy
        def work(name, data):
            open("out", "w").write(open(name).read() + data.read_text())
            return numpy.ones(100_000)
        with clusterctl.connect() as cluster:
            ones = cluster.options(out="out").submit(work, "a", clusterctl.Data("b"))
            print(ones.result().sum(), open("out").read())
    """
    for name, text in ("a", "A"), ("b", "B"), ("client.py", program):
        far.write(name, text)
    far.command = [sys.executable]
    assert far("client.py").stdout == "100000.0 AB\n"


def test_a_waiting_command_outlasts_its_connection_and_the_head(far):
    job = far.start_gated("host2")
    with far.start("wait", job) as wait:
        far.there.head().send(signal.SIGKILL)
        tunnel_of(far).close()
        far.gate.touch()
        assert (wait.stdout.read(), wait.wait()) == ("host2 1\n", 0)


def test_a_cluster_that_is_up_keeps_its_head(far):
    for head in ("host2", "local"):
        assert "is up, with its head on host1" in far("up", "--head", head, expect=2).stderr


def test_up_starts_the_nodes_that_the_head_cannot_and_down_stops_them(ssh):
    def nodes():
        return {node["name"]: node for node in ssh.json("status", expect=None)[0]["nodes"]}

    with head_on_host1(ssh, can_log_in=False) as up:
        refusal = ssh(*up, "127.0.0.1:1", expect=125).stderr
        assert "from the head, logging in: Not from here" in refusal and "from here, logging in: ssh: conn" in refusal
        assert not ssh.there.head()
        ssh(*up)
        assert [node.get("only_up_restarts") for node in nodes().values()] == [False, True]
        os.kill(nodes()["host2"]["pid"], signal.SIGKILL)
        wait_until(lambda: nodes()["host2"]["state"] != "healthy")
        ssh("up")
        assert ssh("submit", "--on", "host2", "--", "echo", "kept").stdout == "kept\n"
        folders = [path for path in ssh.hosts.node_folders("host2") if path.name.startswith(ssh.there.config().id)]
        ssh("down")
        assert ([path.exists() for path in folders], ssh.there.head()) == ([False], None)
        assert ssh("logs", "last").stdout == "kept\n"
        assert "is down" in ssh("submit", "--", "true", expect=125).stderr


def test_a_queued_job_keeps_a_shared_environment_that_has_changed_since(far, tmp_path):
    far.environment = far.environment | {"PATH": f"{tmp_path}{os.pathsep}{far.environment['PATH']}"}
    far.write("model.py", "def answer(): return 42")
    gated = far.start_gated("host2")
    job = far("submit", "--detach", "--after", gated, "model.py:answer").stdout.strip()
    (tmp_path / "installed-meanwhile").touch()
    far.gate.touch()
    assert far("wait", job).stdout == "42\n"
