"""A cluster that release 0.1.0 left running is taken over, or taken down, with nothing lost."""

import contextlib
import shutil
from pathlib import Path

import numpy
import psutil
import pytest

import clusterctl
from tests.releases.installations import MODEL, python, shell_of
from tests.servers import wait_until
from tests.shell import Shell
from tests.sshd import ssh_hosts

GATED = 'echo started >> "$0.starts"; until [ -e "$0" ]; do sleep 0.02; done; echo "attempt $CLUSTERCTL_ATTEMPT"'
KEEP_A_VALUE = """
    import numpy
    with clusterctl.connect() as cluster:
        array = cluster.submit(lambda: numpy.random.default_rng().random(200_000)).keep()
        print(json.dumps([array.id, cluster.submit(lambda array: float(array.sum()), array).result()]))
"""
QUEUE_CALLS = """
    import dataclasses

    @dataclasses.dataclass
    class Scale:
        factor: int

    cluster, scale = clusterctl.connect(), Scale(2)
    first = cluster.submit(lambda given: scale.factor * float(given["array"].sum()), {"array": cluster.handle(%r)})
    second = cluster.submit(lambda total: [total, clusterctl.context().node], first)
    print(json.dumps([first.keep().id, second.keep().id]))
"""


class OldCluster:
    """The release runs one node with one worker, which holds two large values and is in an at-most-once task."""

    def __init__(self, old, hosts, gate):
        self.hosts, self.gate = hosts, gate
        self.node = "host1" if hosts else "local1"
        old.write("model.py", MODEL)
        old("up", "-n", "1", *(["--ssh-config", str(hosts.config), "host1"] if hosts else []))
        array = old.json("submit", "model:noise", "200000")[0]["id"]
        self.totals = {array: float(old("submit", "model:total", f"@{array}").stdout)}
        self.kept, self.totals[self.kept] = python(old, KEEP_A_VALUE)
        self.running = old("submit", "--detach", "--at-most-once", "--", "sh", "-c", GATED, str(gate)).stdout.strip()
        wait_until(gate.with_suffix(".starts").exists)
        self.processes = []
        for process in old.processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # The gated task starts one `sleep` after another.
                self.processes.append(psutil.Process(process.pid))

    def assert_values_are_whole(self, shell):
        for handle, total in self.totals.items():
            shell("get", handle, "-o", "saved.npy")
            assert numpy.load(shell.folder / "saved.npy").sum() == total

    def assert_nothing_is_left(self, shell):
        assert not shell.processes()
        if self.hosts:
            assert not self.hosts.node_folders("host1")
            wait_until(lambda: not self.hosts.processes("host1"))


@pytest.fixture
def upgrade(request, release, tmp_path):
    """Give a cluster that the release started, its shell, and a function that upgrades and returns the new shell."""
    laptop, installed = tmp_path / "laptop", tmp_path / "laptop/site-packages"
    shutil.copytree(release / "clusterctl", installed / "clusterctl")
    new = Shell(laptop / "project", laptop / "state")

    def install():
        if request.param in ("overwritten", "deleted"):
            shutil.rmtree(installed / "clusterctl")
        if request.param == "overwritten":
            shutil.copytree(Path(clusterctl.__file__).parent, installed / "clusterctl")
            return shell_of(installed, new)
        return new

    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(ssh_hosts(tmp_path / "hosts", 1, laptop)) if request.param == "ssh" else None
        stack.callback(new.close)
        old = shell_of(installed, new)
        yield OldCluster(old, hosts, tmp_path / "gate"), old, install


@pytest.mark.parametrize("upgrade", ["local", "ssh", "overwritten", "deleted"], indirect=True)
def test_up_takes_over_with_nothing_lost(upgrade):
    cluster, old, install = upgrade
    sweep = old("submit", "--detach", "model:score", ":::", "2", "4").stdout.strip()
    pinned = old(
        "submit", "--detach", "--on", cluster.node, "--out", "made", "--shell", "echo ok > made"
    ).stdout.strip()
    _, call = python(old, QUEUE_CALLS % cluster.kept)
    new = install()

    for words in ["status"], ["jobs"], ["submit", "math:sqrt", "4"], ["wait", sweep], ["get", cluster.kept]:
        refused = new(*words, expect=125)
        assert "clusterctl up" in refused.stdout + refused.stderr

    new("up")
    assert [job["state"] for job in new.json("jobs")][-4:] == ["running", "waiting", "waiting", "waiting"]
    cluster.gate.touch()
    assert new("wait", cluster.running).stdout == "attempt 1\n"
    assert cluster.gate.with_suffix(".starts").read_text() == "started\n"
    assert [line["value"] for line in new.json("wait", sweep)] == [{"inverse": 0.5}, {"inverse": 0.25}]
    new("wait", pinned)
    assert (new.folder / "made").read_text() == "ok\n"
    result = python(new, f"print(json.dumps(clusterctl.connect().handle({call!r}).result()))")
    assert result == [2 * cluster.totals[cluster.kept], cluster.node]
    cluster.assert_values_are_whole(new)

    assert not psutil.wait_procs(cluster.processes, 10)[1]
    assert new.json("status")[0]["state"] == "healthy"
    new("down")
    cluster.assert_nothing_is_left(new)


@pytest.mark.parametrize("upgrade", ["overwritten"], indirect=True)
def test_queued_jobs_that_start_between_the_upgrade_and_up_still_run(upgrade):
    cluster, old, install = upgrade
    _, call = python(old, QUEUE_CALLS % cluster.kept)
    # Its variable makes it need a runner of its own, which the old node starts from the new files.
    command = old("submit", "--detach", "--env", "WORD=ok", "--shell", "echo $WORD; touch ran").stdout.strip()
    new = install()
    cluster.gate.touch()
    wait_until((new.folder / "ran").exists)
    new("up")
    assert new("wait", command).stdout == "ok\n"
    assert new.json("get", call)[0]["value"] == [2 * cluster.totals[cluster.kept], cluster.node]


@pytest.mark.parametrize("upgrade", ["local", "ssh", "overwritten"], indirect=True)
def test_down_saves_the_kept_values(upgrade):
    cluster, _, install = upgrade
    new = install()
    assert "not saved" not in new("down", "--yes").stderr
    cluster.assert_nothing_is_left(new)
    cluster.assert_values_are_whole(new)
    assert new.json("jobs")[-1]["state"] == "cancelled"


def test_a_cluster_of_the_second_release_is_taken_over_too_and_its_record_reads_the_same(second_release, shell):
    old = shell_of(second_release, shell)
    old("up", "-n", "1")
    kept, total = python(old, KEEP_A_VALUE)
    old("submit", "--", "echo", "before")
    jobs, [node] = old.json("jobs"), old.json("status")[0]["nodes"]
    assert "clusterctl up" in shell("jobs", expect=125).stderr

    shell("up")
    assert (shell.json("jobs"), shell("logs", "2").stdout) == (jobs, "before\n")
    wait_until(lambda: not psutil.pid_exists(node["pid"]) or psutil.Process(node["pid"]).status() == "zombie")
    weights = numpy.ones(3)
    with clusterctl.connect() as cluster:
        call = cluster.submit(lambda array: array.sum() * weights.sum(), cluster.handle(kept))
        assert call.result() == 3 * total
