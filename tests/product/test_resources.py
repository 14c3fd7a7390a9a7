"""Limits, labels, memory that grows and delays, as a user meets them."""

import pytest

import clusterctl
from clusterctl.launch.folders import ClusterFolder
from tests.gates import Gate
from tests.servers import wait_until
from tests.shell import Shell

GATED = ("--", "sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done', "open")
NODE = ("--", "printenv", "CLUSTERCTL_NODE")
# It has its 100 MiB until it is killed, or ends at once in the attempt that has room for them.
GROWING = "import os, time; data = b'x' * (100 << 20); int(os.environ['CLUSTERCTL_ATTEMPT']) < 3 and time.sleep(600)"


@pytest.fixture(scope="module")
def _home(tmp_path_factory):
    root = tmp_path_factory.mktemp("resources")
    shell = Shell(root / "project", root / "state")
    shell.write("clusterctl.toml", "nodes = 3\nworkers = 2\nlimit = {db = 2}\nlabel = ['all']")
    shell("up")
    (shell.folder / "clusterctl.toml").unlink()
    shell("up", "--hostfile", str(shell.write("hosts", "local labels=big,fast")), "--label", "all")
    yield shell.home
    shell.close()


@pytest.fixture
def lab(_home, tmp_path, monkeypatch):
    """Three nodes with the label `all`, of which local1 is also `big` and `fast`, and a limit of 2 for `db`."""
    shell = Shell(tmp_path / "project", _home)
    monkeypatch.setenv("CLUSTERCTL_HOME", str(shell.home))
    monkeypatch.chdir(shell.folder)
    return shell


def limits(shell):
    return shell.json("status", expect=None)[0]["limits"]


def test_a_limit_holds_across_jobs_and_a_new_head_until_up_changes_it(shell):
    shell("up", "-n", "3", "--limit", "db=2,seats=1", "--label", "big")
    shell("submit", "--detach", "--uses", "db=2", *GATED)
    shell("submit", "--detach", "--uses", "db", "--on", "big", "--", "echo", "in")
    reason = "it needs 1 of the limit db, which has 2 of 2 in use, by 1.1"
    assert reason in shell("why", "2").stdout
    assert "limits db 2/2, seats 0/1" in shell("status").stdout
    assert "db: 2 of 2 in use" in shell("inspect", "head").stdout
    assert shell.json("inspect", "2")[0]["options"] == {"on": "big", "uses": {"db": 1}}

    (head := ClusterFolder.named().head()).send(9)
    wait_until(lambda: ClusterFolder.named().head() not in (None, head))
    wait_until(lambda: reason in shell("why", "2", expect=None).stdout)

    shell("up", "--limit", "db=3")
    assert shell("wait", "2").stdout == "in\n"
    assert limits(shell) == {"db": {"size": 3, "in_use": 2}, "seats": {"size": 1, "in_use": 0}}
    shell("up", "--limit", "seats=0", "--label", "")
    assert list(limits(shell)) == ["db"] and shell.json("inspect", "local1")[0]["labels"] == []


def test_labels_are_shown_and_choose_nodes(lab):
    assert [node["labels"] for node in lab.json("status")[0]["nodes"]] == [["all", "big", "fast"], ["all"], ["all"]]
    assert "all,big,fast" in lab("status").stdout
    assert lab("submit", "--on", "fast", *NODE).stdout == "local1\n"
    job = lab("submit", "--detach", "--on", "big", "--on", "local3,fast", "--grid", "_n=1..5", *GATED).stdout.strip()
    assert "all 4 workers that can run it, on big or fast or local3, are busy" in lab("why", job).stdout
    lab.write("open", "")
    assert {task["node"] for task in lab.json("wait", job)} == {"local1", "local3"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("submit --uses bd,db", "there is no limit named bd; the limits are db\n  Did you mean db?"),
        ("submit --uses db=3", "uses 3 of db, whose limit is 2"),
        ("submit --uses db=1.5", "--uses db=1.5: it needs a whole number"),
        ("submit --uses db --uses db=2", "db is given twice"),
        ("submit --on local2,bgi", "Did you mean big?"),
        ("submit --on big,", "--on: the name is empty"),
        ("submit --memory 1G..9P", "of memory, and local1 has"),
        ("submit --memory 2G..1G", "the smaller size comes first"),
        ("submit --memory 1G..2G --at-most-once", "excludes a range for --memory"),
        ("submit --memory 1G..2G --all-nodes", "excludes a range for --memory"),
        ("submit --delay 1s --all-nodes", "excludes --delay"),
        ("up --limit db", "--limit db: it needs a whole number"),
        ("up --label 7", "--label: '7' is no name"),
        ("up local --label local2", "local2 cannot be both a node and a label"),
    ],
)
def test_a_mistake_is_refused_at_once(lab, words, message):
    command = ("--", "touch", "ran") if words.startswith("submit") else ()
    assert message in lab(*words.split(), *command, expect=2).stderr
    assert not (lab.folder / "ran").exists()


def test_a_task_that_is_killed_for_memory_runs_again_with_twice_as_much(lab):
    [task] = lab.json("submit", "--memory", "40M..300M", "--", "python", "-c", GROWING)
    why = lab("why", task["id"]).stdout
    assert task["attempts"] == 3 and "its limit is 40 MiB" in why and "its limit is 80 MiB" in why

    assert (
        "its limit is 60 MiB" in lab("submit", "--memory", "40M..60M", "--", "python", "-c", GROWING, expect=1).stderr
    )
    lab("retry", "last", "--memory", "30M", expect=1)
    assert lab.json("inspect", "last")[0]["options"] == {"memory": 30 << 20}


def test_a_delay_holds_back_all_but_the_first_task(lab):
    assert lab("submit", "--delay", "20ms", "--", "echo", ":::", "a", "b", "c").stdout == "a\nb\nc\n"
    job = lab("submit", "--detach", "--delay", "1h", "--", "touch", ":::", "a", "b").stdout.strip()
    wait_until((lab.folder / "a").exists)
    assert f"task {job}.2 waiting: its job starts one task every 1h" in lab("why", job).stdout
    lab("cancel", job)


def test_python_has_the_same_options_and_children_use_their_parents_share(lab, tmp_path):
    gate = Gate(tmp_path / "gate")

    def parent():
        with clusterctl.connect() as cluster:
            return cluster.options(uses={"db": 1}).submit(gate, "child").result()

    with clusterctl.connect() as cluster:
        chosen = cluster.options(uses="db", on=["big", "local2"], memory="300M..600M")
        parents = [chosen.submit(parent) for _ in range(3)]
        gate.wait_for(2)
        assert limits(lab) == {"db": {"size": 2, "in_use": 2}} and not parents[2].running()
        gate.open()
        assert cluster.gather(parents) == ["child"] * 3

        with pytest.raises(clusterctl.InvalidRequest, match="Did you mean fast"):
            cluster.options(on=["big", "fats"]).submit(int).result()
        with pytest.raises(TypeError, match="on must be a name or a list of names"):
            cluster.options(on=[0, 1])


def test_a_function_is_imported_and_run_on_a_label(lab):
    assert lab.json("submit", "--on", "big,fast", "os:getpid")[0]["node"] == "local1"
    assert "Did you mean big?" in lab("submit", "--on", "bgi", "os:getpid", expect=2).stderr


def test_cpus_is_filled_in_for_commands_and_variables(lab):
    assert lab("submit", "--cpus", "2", "--", "echo", "-j{cpus}").stdout == "-j2\n"
    assert lab("submit", "--cpus", "2", "--env", "THREADS=n{cpus}", "os:getenv", "THREADS").stdout == "n2\n"
