"""Quick calls go by leases on bare hosts too, and still see and leave the files that they would at home."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import clusterctl
from tests.executor import test_leased_actors as actors
from tests.executor.test_leases import lease


@pytest.fixture
def site(project_on, monkeypatch):
    site = project_on("bare")
    monkeypatch.setenv("CLUSTERCTL_HOME", str(site.home))
    monkeypatch.chdir(site.folder)
    return site


@pytest.fixture
def cluster(site):
    site.write("text", "first")
    site.write("numbers", "0")
    cluster = clusterctl.connect()
    yield cluster
    cluster._session.end()


def test_calls_and_arrays_are_relayed(cluster):
    leases = lease(cluster)._session.job.leases
    assert {runner.node for runner in leases._runners.values()} == {"host1", "host2"}
    assert cluster.gather([cluster.submit(len, bytes(n * 50_000)) for n in range(40)]) == [*range(0, 2_000_000, 50_000)]
    assert lease(cluster).submit(bytes, 2_000_000).result() == bytes(2_000_000)


def test_a_result_does_not_overtake_the_file_that_its_call_wrote(cluster):
    for n in range(3):
        lease(cluster).submit(lambda n=n: open(f"made{n}", "w").write(str(n))).result()  # noqa: SIM115
        assert Path(f"made{n}").read_text() == str(n)
        assert set(cluster.gather(cluster.run_on_all(lambda n=n: Path(f"made{n}").read_text()))) == {str(n)}


def test_a_call_sees_what_the_script_has_just_written(cluster):
    def read():
        return Path("text").read_text(), sorted(os.listdir("."))

    lease(cluster)
    Path("text").write_text("second")
    assert cluster.submit(read).result() == ("second", ["numbers", "text"])
    lease(cluster)
    pending = [cluster.submit(int) for _ in range(500)]
    os.mkdir("new")
    assert cluster.submit(read).result() == ("second", ["new", "numbers", "text"])
    assert sum(cluster.gather(pending)) == 0


def test_a_call_sees_what_the_script_has_written_through_memory(cluster):
    lease(cluster)
    mapped = numpy.memmap("numbers", "u1", "r+")
    for n in range(1, 6):
        mapped[0] = n
        mapped.flush()
        assert cluster.submit(lambda: Path("numbers").read_bytes()).result() == bytes([n])


@pytest.mark.parametrize("ignored", ["", "rows.db"])
def test_a_connection_that_a_worker_keeps_sees_what_the_script_commits(site, cluster, ignored):
    site.write(".gitignore", ignored)
    with contextlib.closing(sqlite3.connect("rows.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE rows (n)")
        connections = cluster.per_worker(sqlite3.connect, "rows.db")
        for count in range(3):
            counts = cluster.run_on_all(lambda each: each.execute("SELECT count(*) FROM rows").fetchone(), connections)
            assert cluster.gather(counts) == [(count,)] * 4
            database.execute("INSERT INTO rows VALUES (1)")


def test_no_line_is_lost_when_hosts_begin_the_same_log_again_and_again(cluster):
    def append(n):
        with open("log", "a") as log:
            print(n, file=log)

    for round in range(3):
        cluster.gather([cluster.options(on=n % 4).submit(append, n) for n in range(8 * round, 8 * round + 8)])
        os.rename("log", f"log{round}")
    with pytest.raises(clusterctl.OutputMismatch, match=r"log\.job"):
        cluster.shutdown()
    assert {int(line) for path in Path().glob("log*") for line in path.read_text().split()} == set(range(24))


def test_a_call_that_writes_what_cannot_come_home_fails(cluster):
    with pytest.raises(clusterctl.OutputMismatch, match="outside the project"):
        lease(cluster).submit(lambda: Path("../stray").write_text("x")).result()


def test_a_leased_actor_sees_and_leaves_files_and_runs_once_if_they_cannot_come_home(cluster):
    actors.lease(cluster, actor := actors.diary(cluster))
    actor.note(1, lambda: Path("made").write_text("there")).result()
    assert Path("made").read_text() == "there"
    actors.lease(cluster, actor)
    Path("text").write_text("second")
    assert actor.note(2, lambda: Path("text").read_text()).result() == "second"
    actors.lease(cluster, actor)
    with pytest.raises(clusterctl.OutputMismatch, match="outside the project"):
        actor.note(3, lambda: Path("../stray").write_text("x")).result()
    assert actor.read().result() == [1, 2, 3]


def test_a_leased_actor_never_takes_a_file_that_cannot_be_fetched_for_a_missing_one(site):
    def read():
        try:
            return Path("private/table").read_text()
        except OSError as error:
            return repr(error)

    site.write(".gitignore", "private")
    table = site.write("private/table", os.urandom(8).hex())
    with clusterctl.connect() as cluster, pytest.MonkeyPatch.context() as patch:
        actors.lease(cluster, actor := actors.diary(cluster))
        patch.setattr("clusterctl.shipping.tracker.EnvironmentTracker.is_folder_unchanged", lambda _: True)
        patch.setattr("clusterctl.shipping.tracker.EnvironmentTracker.current", lambda *_, **__: environment)
        environment = cluster._session.job.leases._environment
        table.unlink()  # It goes just after the call was submitted.
        with pytest.raises(clusterctl.ClusterError, match=r"cannot fetch .*private/table"):
            actor.note(1, read).result()


def test_every_call_has_its_result_when_a_host_s_node_is_killed(ssh, monkeypatch):
    ssh(*ssh.up())
    monkeypatch.setenv("CLUSTERCTL_HOME", str(ssh.home))
    monkeypatch.chdir(ssh.folder)
    with clusterctl.connect() as cluster:
        calls = [lease(cluster).submit(abs, 0), *(cluster.submit(abs, -n) for n in range(1, 3000))]
        os.kill(ssh.nodes("pid")["host1"], signal.SIGKILL)
        calls += [cluster.submit(abs, -n) for n in range(3000, 4000)]
        assert cluster.gather(calls) == list(range(4000))


def test_a_kept_actor_reads_and_writes_the_folder_for_each_later_client(site):
    class Log:
        def __init__(self):
            self.file = open("log", "a")  # noqa: SIM115

        def note(self, name):
            print(Path("text").read_text(), end="", file=self.file, flush=True)
            Path(name).touch()

    site.write("text", "a")
    with clusterctl.connect() as first:
        first.actor(Log).keep("notes").note("a").result()
    for name in "bc":
        site.write("text", name)
        with clusterctl.connect() as later:
            later.gather(later.run_on_all(int) if name == "c" else ())
            later.handle("notes").note(name).result()
            assert Path(name).exists()
    assert Path("log").read_text() == "abc"


def test_a_generators_paths_and_a_scripts_traceback_are_as_at_home(site, cluster):
    assert [top for top, _, _ in cluster.iterate(os.walk, str(site.folder))] == [str(site.folder)]
    script = site.write("s.py", "import clusterctl\ndef f():\n  1 / 0\nclusterctl.connect().submit(f).result()")
    assert "1 / 0" in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
