"""A client needs nothing of the head's but its socket: not its state folder, its shared memory or its processes."""

import json
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import clusterctl
from clusterctl.batch.submission import kept_job
from clusterctl.cli.views.output import OutputFeed
from clusterctl.client.address import SOCKET_VARIABLE, HeadAddress
from clusterctl.client.api import Client
from clusterctl.client.job_writer import JobWriter, opening
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import Confirm
from clusterctl.protocol.codec import pack
from clusterctl.protocol.stored import COMMAND, Call, Environment, Invocation, Spec
from tests.servers import required, unavailable, wait_until
from tests.shell import Shell

HIDE = 'mount -t tmpfs none "$0" && mount -t tmpfs none /dev/shm && "$@"'


@pytest.fixture
def blind(shell):
    """This is a user of `shell`'s running cluster, in namespaces that hide all of it but the head's socket."""
    shell("up", "-n", "2", "--orphan-timeout", "3s")
    blind = Shell(shell.folder, shell.home)
    blind.environment[SOCKET_VARIABLE] = f"{shell.clusters()[0].config().sockets}/head"
    blind.prefix = [required("unshare"), "-rmp", "--kill-child", "--mount-proc", "sh", "-c", HIDE, str(shell.home)]
    look = subprocess.run([*blind.prefix, "ls", "-A", shell.home], capture_output=True, text=True)
    if look.returncode:
        unavailable(f"hiding the state folder needs namespaces: {look.stderr}")
    assert look.stdout == ""
    return blind


def python(user, program):
    command = [*user.prefix, sys.executable, "-c", textwrap.dedent(program)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=user.folder, env=user.environment, text=True, **pipes)


def test_the_command_line_works_without_seeing_the_state_folder(blind, shell):
    blind.write(
        "model.py",
        """
        import numpy
        def invert(x: int):
            print("given", x)
            return 1 / x
        def double(array):
            return 2 * array
        """,
    )
    table = blind("submit", "model.py:invert", "--grid", "x=0..2", expect=1).stdout.splitlines()
    assert table[1:] == ["0,,1.1,failed,ZeroDivisionError: division by zero", "1,1.0,1.2,done,", "2,0.5,1.3,done,"]
    assert blind("logs", "1.3").stdout == "given 2\n"
    assert "keeping 2 results" in blind("retry", "1", expect=1).stderr

    array = np.arange(1_000_000.0)
    np.save(blind.folder / "in.npy", array)
    handle = blind("put", "in.npy").stdout.strip()
    [doubled] = blind.json("submit", "model.py:double", f"@{handle}")
    blind("get", doubled["handle"], "-o", "out.npy")
    assert np.array_equal(np.load(blind.folder / "out.npy"), 2 * array)
    assert blind("submit", "--stdin", "--", "cat", stdin=b"line\n" * 600_000).stdout == "line\n" * 600_000

    for words in (["jobs"], ["handles"], ["why", "1"], ["inspect", "1.1"], ["inspect", "local1"], ["logs", "head"]):
        assert blind(*words).stdout == shell(*words).stdout != ""
    assert blind.json("status")[0]["state"] == "healthy"
    blind("rm", "2")
    assert [job["id"] for job in blind.json("jobs")] == [1, 3, 4, 5]


def test_python_works_without_seeing_the_state_folder(blind):
    blind.write("helper.py", "def triple(x): return 3 * x")
    program = """
        import json, pickle, clusterctl, numpy, helper
        with clusterctl.connect() as cluster:
            large = numpy.arange(3_000_000)
            tripled = cluster.submit(helper.triple, large)
            evens = cluster.put(large[::2])
            again = pickle.loads(pickle.dumps(evens))
            by_id = cluster.handle(tripled.id)
            print(json.dumps([int(each.result().sum()) for each in (tripled, by_id, again)]))
    """
    total = 3_000_000 * 2_999_999 // 2
    assert json.loads(python(blind, program).communicate()[0]) == [3 * total, 3 * total, (total - 1_500_000) // 2]


def test_a_job_lasts_as_long_as_its_client_talks_though_its_process_cannot_be_seen(blind, shell):
    program = """
        import clusterctl, time
        cluster = clusterctl.connect()
        print(cluster.submit(time.sleep, 4).result(), flush=True)
        cluster.submit(time.sleep, 600).result()
    """
    with python(blind, program) as client:
        try:
            assert client.stdout.readline() == "None\n"  # That took longer than a client may be silent.
            wait_until(lambda: shell.json("jobs")[0]["tasks"]["running"])
        finally:
            client.kill()
    wait_until(lambda: shell.json("jobs")[0]["state"] == "cancelled")


def test_a_client_that_comes_back_after_its_job_was_closed_is_told_so(shell):
    shell("up", "-n", "1", "--orphan-timeout", "3s")
    program = """
        import clusterctl, time
        handle = clusterctl.connect().submit(time.sleep, 600)
        print(handle.running() or True, flush=True)
        input()
        print(repr(handle.exception()))
    """
    with python(shell, program) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: shell.json("jobs")[0]["state"] == "cancelled")
        finally:
            client.send_signal(signal.SIGCONT)
        assert "had not heard from this client" in client.communicate("\n")[0]


def touches(job, path, count=1):
    spec = Spec(job.new_spec_id(), COMMAND, "touch", environment=Environment(str(path.parent)))
    job.send(spec)
    job.send_all([Call(spec.id, pack(Invocation([b"touch", bytes(path)])))] * count)
    job.connection.ask(Confirm(job.id), Ok)


def test_a_job_that_is_never_sealed_is_not_shown_and_runs_nothing(shell, tmp_path):
    shell("up", "-n", "1")
    with Client(HeadAddress.named()) as client, pytest.raises(KeyboardInterrupt):  # noqa: SIM117
        with kept_job(client, opening("half", kept=True)) as job:
            touches(job, tmp_path / "ran", 2500)
            assert shell("submit", "--", "echo", "next").stdout == "next\n"
            assert [each["id"] for each in shell.json("jobs")] == [2]
            assert shell.json("status")[0]["tasks"]["waiting"] == 0
            with pytest.raises(InvalidRequest, match="still being submitted"):
                client.find("1")
            raise KeyboardInterrupt
    assert shell("submit", "--", "echo", "last").stdout == "last\n"
    assert [each["id"] for each in shell.json("jobs")] == [2, 3]
    assert not (tmp_path / "ran").exists()


def test_a_job_that_is_being_submitted_outlives_the_head_but_not_down(shell, tmp_path):
    shell("up", "-n", "1")
    with Client(HeadAddress.named()) as client:
        with kept_job(client, opening("whole", kept=True)) as job:
            touches(job, tmp_path / "before")
            shell.clusters()[0].head().send(signal.SIGKILL)
            wait_until(lambda: not client.address.has_head())
            shell("up")
            touches(job, tmp_path / "after")
        list(client.watch(job.seal(), printing=False))
        assert client.job(job.id).counts == (0, 0, 2, 0, 0)
    assert (tmp_path / "before").exists() and (tmp_path / "after").exists()

    with Client(HeadAddress.named()) as client:
        job = JobWriter(client.connection, opening("half", kept=True))
        client.connection.listen(job)
        touches(job, tmp_path / "never")
        shell("down")
        with pytest.raises(ClusterUnavailable):
            job.seal()
    shell("up", "-n", "1")
    shell("submit", "--", "true")
    assert [each["what"] for each in shell.json("jobs")] == ["whole", "true"]
    assert not (tmp_path / "never").exists()


def test_pages_of_results_and_output_read_the_same_with_and_without_a_head(shell):
    shell.write("model.py", "def talk(n: int):\n    print('x' * (3_000_000 if n == 1200 else n % 3))\n    return n")
    shell("up", "-n", "2")
    shell("submit", "model.py:talk", "--grid", "n=1..2500")
    commands = (["results", "1"], ["logs", "1"], ["logs", "-f", "1"], ["logs", "1.1200"], ["handles"], ["jobs"])
    live = [shell(*words).stdout for words in commands]
    assert live[0].splitlines()[1:] == [f"{n},{n},1.{n},done," for n in range(1, 2501)]
    assert live[1].splitlines() == [f"1.{n}\t{'x' * (3_000_000 if n == 1200 else n % 3)}" for n in range(1, 2501)]
    shell("down")
    assert [shell(*words).stdout for words in commands] == live


@pytest.mark.parametrize("size", [200_000, 5_000_000])
def test_a_blob_that_the_head_cannot_store_is_an_error_that_names_the_folder(shell, size):
    shell("up", "-n", "1")
    [folder] = shell.clusters()
    folder.values.write_text("This is in the way.")
    (shell.folder / "data").write_bytes(bytes(size))
    assert "cannot write the state folder" in shell("put", "data", expect=125).stderr
    assert shell.json("jobs") == []
    with clusterctl.connect() as cluster:
        with pytest.raises(ClusterUnavailable, match="cannot write the state folder"):
            cluster.submit(len, bytes(size)).result()
        folder.values.unlink()
        assert cluster.submit(len, bytes(size)).result() == size


@pytest.mark.parametrize("words", [["put", "-"], ["submit", "--stdin", "--", "cat"]])
def test_a_full_temporary_folder_is_named(lab, words):
    lab.prefix = ["sh", "-c", 'ulimit -f 1000 && exec "$@"', "sh"]
    assert "set TMPDIR" in lab(*words, stdin=bytes(9_000_000), expect=125).stderr


def test_following_output_ends_though_a_later_job_is_removed_meanwhile(shell):
    shell("up", "-n", "1")
    shell("submit", "--", "head", "-c", "3000000", "/dev/zero")
    shell("submit", "--", "echo", "later")
    with Client(HeadAddress.named()) as client:
        pieces = iter(OutputFeed(client, 1))
        first = next(pieces)
        shell("rm", "2")
        wait_until(
            lambda: client.output(0, 0, 0).newest == max(p.serial for p in client.printed(client.find("1.1").task))
        )
        assert len(first.data) + sum(len(piece.data) for piece in pieces) == 3_000_000


def test_last_is_the_job_that_was_accepted_last(shell, tmp_path):
    shell("up", "-n", "1")
    with Client(HeadAddress.named()) as client:
        with kept_job(client, opening("slow", kept=True, name="both")) as job:
            touches(job, tmp_path / "ran")
            shell("submit", "--name", "both", "--", "true")
        job.seal()
        assert client.find("last").job.id == client.find("both").job.id == 1
        shell("submit", "--", "true")
        assert client.find("last").job.id == 3


def test_ctrl_c_twice_cancels_the_job_though_the_head_is_stopped_for_a_while(shell):
    shell("up", "-n", "1")
    head = shell.clusters()[0].head()
    with shell.start("submit", "--", "sh", "-c", "echo started; sleep 600") as submit:
        assert submit.stdout.readline() == "started\n"
        head.send(signal.SIGSTOP)
        try:
            submit.send_signal(signal.SIGINT)
            assert submit.stderr.readline() == "cancelling job 1\n"
            wait_until(lambda: submit.send_signal(signal.SIGINT) or submit.poll() is not None)
        finally:
            head.send(signal.SIGCONT)
    wait_until(lambda: shell.json("jobs")[0]["state"] == "cancelled")
