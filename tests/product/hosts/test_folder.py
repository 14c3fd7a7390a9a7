"""With no flag, a task on a bare host sees all of its folder, and all that it writes comes home."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys

import pytest

from clusterctl.node.tracer import why_untraceable
from tests.product.hosts.test_remote_head import _cluster, far  # noqa: F401
from tests.servers import unavailable, wait_until
from tests.trees.deliveries import texts


@pytest.fixture(params=["a local head", "a head elsewhere"])
def site(request, project_on):
    if obstacle := why_untraceable():
        unavailable(f"opens cannot be held here: {obstacle}")
    return project_on("bare") if request.param == "a local head" else request.getfixturevalue("far")


@pytest.fixture
def bare(project_on):
    return project_on("bare")


def gate(site):
    return f"until [ -e {site.gate} ]; do sleep 0.02; done"


def on_hosts(site, text):
    """Say whether any file on any host has that text."""
    homes = [site.hosts.home(name) for name in site.names]
    return subprocess.run(["grep", "-rqsF", "-D", "skip", "--exclude-dir=runtimes", text, *homes]).returncode == 0


def test_an_ignored_file_is_listed_and_travels_only_when_it_is_opened(site):
    site.write(".gitignore", ".env\ndata/")
    site.write(".clusterctlignore", "private/")
    site.write(".env", secret := os.urandom(8).hex())
    site.write("private/key", "key")
    for name in "abc":
        site.write(f"data/{name}.csv", name)
    site.write("data/tool", "#!/bin/sh\necho tool").chmod(0o555)
    site.write("m.py", "import glob\ndef f(): return [open(path).read() for path in sorted(glob.glob('data/*.csv'))]")
    assert site.json("submit", "m:f")[0]["value"] == ["a", "b", "c"]
    script = "ls -A; stat -c %s .env; data/tool; mkdir private; touch private/made"
    assert site("submit", "--shell", script).stdout.split() == [
        *(".clusterctlignore", ".env", ".gitignore", "data", "m.py", "16", "tool")
    ]
    assert not on_hosts(site, secret) and os.listdir(site.folder / "private") == ["key"]
    assert site("submit", "--shell", "cat .e*").stdout == secret


def test_a_task_fails_rather_than_read_a_file_whose_content_cannot_be_had(bare):
    bare.write(".gitignore", "data")
    bare.write("data", "content")
    job = bare("submit", "--detach", "--shell", f"touch up; {gate(bare)}; cat dat? || echo default").stdout.strip()
    wait_until((bare.folder / "up").exists)
    (bare.folder / "data").unlink()
    bare.gate.touch()
    assert f"cannot fetch {bare.folder}/data: it is no longer" in bare("wait", job, expect=1).stderr


def test_a_task_fails_if_a_process_that_is_not_held_has_opened_a_stand_in(bare):
    bare.write(".gitignore", "data")
    bare.write("data", "content")
    job = bare("submit", "--detach", "--shell", f"echo $PWD | tr / : > where; {gate(bare)}").stdout.strip()
    wait_until(lambda: (bare.folder / "where").exists() and (bare.folder / "where").read_text())
    with open((bare.folder / "where").read_text().strip().replace(":", "/") + "/data", "ab") as file:
        file.write(b"more")
    bare.gate.touch()
    assert "data was opened before it had come" in bare("wait", job, expect=1).stderr
    assert (bare.folder / "data").read_text() == "content"


def test_opens_are_held_only_where_there_are_stand_ins(bare):
    def is_held(*options):
        return bare("submit", *options, "--", "grep", "-c", "^Seccomp:.2", "/proc/self/status", expect=None).stdout

    with open("/proc/self/status") as status:
        if "Seccomp:\t2" in status.read():
            pytest.skip("these tests themselves run under a filter")
    bare.write(".gitignore", "data")
    assert is_held() == "0\n"
    bare.write("data", "content")
    assert (is_held(), is_held("--eager")) == ("1\n", "0\n")


def test_an_open_log_can_be_followed_at_home_in_one_file(site):
    script = f"exec > log; echo 1; {gate(site)}; echo 2"
    with site.start("submit", "--shell", script) as submit:
        wait_until(lambda: texts(site.folder).get("log") == "1\n")
        with open(site.folder / "log") as log:
            site.gate.touch()
            assert (submit.wait(), log.read()) == (0, "1\n2\n")
        assert "1 file came home: log" in submit.stderr.read()


def test_two_hosts_add_to_one_file_and_keep_their_folders_of_one_name_whole(site):
    site.write("all.csv", "0\n")
    script = f"""
        mkdir -p logs/version_0; cd logs/version_0; echo same > settings; touch $CLUSTERCTL_NODE
        {gate(site)}; echo $CLUSTERCTL_NODE | tee best >> ../../all.csv
    """
    with site.start("submit", "--all-nodes", "--shell", script) as submit:
        wait_until(lambda: len(list(site.folder.glob("logs/version_0/host?"))) == 2)
        site.gate.touch()
        assert submit.wait() == 1 and "logs/version_0.job" in submit.stderr.read()
    assert sorted((site.folder / "all.csv").read_text().split()) == ["0", "host1", "host2"]
    runs = sorted(map(texts, (site.folder / "logs").iterdir()), key=lambda run: run["best"])
    assert runs == [{"settings": "same\n", node: "", "best": f"{node}\n"} for node in site.names]


@pytest.mark.parametrize("place", ["local", "bare"])
def test_into_gives_each_task_a_copy_and_a_folder(project_on, place):
    site = project_on(place)
    site.write("input", "in\n")
    script = "test ! -e model; mkdir -p plots; cat input > model; echo {lr} | tee -a model > plots/p; rm input"
    for _ in range(2):
        site("submit", "--into", "runs/{lr}", "--shell", script, "--grid", "lr=1..3")
    runs = {
        f"runs/{lr}/{name}": text for lr in "123" for name, text in (("model", f"in\n{lr}\n"), ("plots/p", f"{lr}\n"))
    }
    assert texts(site.folder) == {"input": "in\n", **runs}


def test_a_call_sees_what_the_calls_before_it_have_written_on_other_hosts(site):
    program = """
        import clusterctl
        from pathlib import Path
        def write(text, *_): Path("note").write_text(text)
        def read(*_): return Path("note").read_text()
        with clusterctl.connect() as cluster:
            one, two = cluster.options(on="host1"), cluster.options(on="host2")
            print(two.submit(read, one.submit(write, "1")).result())
            one.submit(write, "2", two.submit(write, "between")).result()
            print(Path("note").read_text(), two.submit(read).result())
    """
    site.write(".gitignore", "note")
    site.write("client.py", program)
    site.command = [sys.executable]
    assert site("client.py").stdout == "1\n2 2\n"


@pytest.mark.parametrize("endings", [("close", "close"), ("close", "exit"), ("exit", "close"), ("exit", "exit")])
def test_a_database_is_never_paired_with_another_hosts_journal(bare, endings):
    def rows():
        with contextlib.closing(sqlite3.connect(bare.folder / "db")) as database:
            return [name for (name,) in database.execute("select name from rows")]

    with contextlib.closing(sqlite3.connect(bare.folder / "db")) as database:
        database.executescript("pragma journal_mode = wal; create table rows (name)")
    program = """
        import os, sqlite3, sys
        database = sqlite3.connect("db", isolation_level=None)
        database.execute("insert into rows values (?)", sys.argv[1:2])
        database.close() if sys.argv[2] == "close" else os._exit(0)
    """
    bare.write("add.py", program)
    script = f"touch up; {gate(bare)}; python add.py late {endings[1]}"
    late = bare("submit", "--detach", "--on", "host2", "--shell", script).stdout.strip()
    wait_until((bare.folder / "up").exists)
    for name in "12":
        bare("submit", "--on", "host1", "--", "python", "add.py", name, endings[0])
    bare.gate.touch()
    assert f".job{late}.host2" in bare("wait", late, expect=1).stderr
    assert rows() == ["1", "2"]


def test_a_later_attempt_begins_from_what_has_landed_and_a_failed_one_loses_no_files(bare):
    script = "echo $CLUSTERCTL_ATTEMPT >> tries; test $CLUSTERCTL_ATTEMPT = 3"
    bare("submit", "--retries", "2", "--shell", script)
    assert texts(bare.folder) == {"tries": "1\n2\n3\n"}


def test_what_a_function_leaves_for_its_runners_exit_comes_home(bare):
    bare.write("m.py", "def f():\n    global log\n    log = open('log', 'w')\n    log.write('buffered')")
    bare("submit", "m:f")
    assert (bare.folder / "log").read_text() == "buffered"


def test_a_task_may_read_git_but_fails_if_it_commits(bare):
    git = "git -c user.name=x -c user.email=x@localhost"
    bare.write("a", "1")
    subprocess.run(f"git init -q && git add a && {git} commit -qm first", shell=True, cwd=bare.folder, check=True)
    script = f"git status -s; git describe --always --dirty >&2; git clone -q . own; {git} -C own tag mine"
    bare("submit", "--shell", script)
    for command in "commit --allow-empty -m second", "checkout -b other", "tag v1":
        assert "which is in version control" in bare("submit", "--shell", f"{git} {command}", expect=1).stderr
    assert bare("submit", "--shell", "git log --all --format=%s; git tag").stdout == "first\n"


def test_version_control_and_environments_stay_as_they_are_and_a_file_outside_fails_its_task(bare):
    bare.write(".git/HEAD", "mine")
    bare("submit", "--shell", "cat .git/HEAD > head; echo theirs > .git/index; mkdir v; touch v/pyvenv.cfg v/x")
    assert texts(bare.folder) == {".git/HEAD": "mine", "head": "mine"}
    assert "outside the project" in bare("submit", "--shell", "echo 1 > ../stray", expect=1).stderr


def test_a_large_ignored_output_is_added_to_also_beside_the_project(bare):
    bare.write(".gitignore", "*.log")
    for name in "history.log", "../beside.log":
        os.truncate(bare.write(name, "start"), 70_000_000)
    bare("submit", "--out", "../beside.log", "--shell", "for f in history ../beside; do echo more >> $f.log; done")
    for name in "history.log", "../beside.log":
        with open(bare.folder / name, "rb") as file:
            assert (file.read(5), file.seek(0, os.SEEK_END)) == (b"start", 70_000_005)


def test_a_node_that_was_given_up_lands_nothing_more_from_its_copy_and_serves_again(ssh):
    if not ssh.hosts.hidden:
        unavailable("hiding a folder from the hosts needs a mount namespace, which needs root")
    ssh(*ssh.up(), "--dead-after", "2s")
    script = f"echo $CLUSTERCTL_NODE >> began; {gate(ssh)}; echo $CLUSTERCTL_NODE > result"
    job = ssh("submit", "--detach", "--shell", script).stdout.strip()
    wait_until(lambda: texts(ssh.folder).get("began"))
    [first] = texts(ssh.folder)["began"].split()
    [second], pid = set(ssh.names) - {first}, ssh.nodes("pid")[first]
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: second in texts(ssh.folder)["began"])
        ssh.gate.touch()
        ssh("wait", job)
    finally:
        with contextlib.suppress(ProcessLookupError):  # The head may have replaced it.
            os.kill(pid, signal.SIGCONT)
    assert ssh("submit", "--on", first, "--", "cat", "result").stdout == f"{second}\n"
    assert texts(ssh.folder) == {"began": f"{first}\n{second}\n", "result": f"{second}\n"}


def test_a_stand_in_that_is_moved_keeps_its_content_though_its_old_name_lands_first(bare):
    bare.write(".gitignore", "data")
    bare.write("data/a", "precious")
    script = f"mv data/a res; echo new > data/a; {gate(bare)}"
    with bare.start("submit", "--out", "res", "--shell", script) as submit:
        wait_until(lambda: (bare.folder / "data/a").read_text() == "new\n")
        bare.gate.touch()
        assert submit.wait() == 0
    assert (bare.folder / "res").read_text() == "precious"


def test_what_a_task_writes_through_a_memory_map_comes_home(bare):
    program = f"""
        import numpy, os, time
        def f():
            global mapped
            mapped = numpy.memmap("m", "u1", "w+", shape=2)
            mapped[0] = 65
            while not os.path.exists({str(bare.gate)!r}): time.sleep(0.02)
            mapped[1] = 66
    """
    bare.write("f.py", program)
    with bare.start("submit", "f:f") as submit:
        wait_until(lambda: texts(bare.folder).get("m") == "A\0")
        bare.gate.touch()
        assert submit.wait() == 0
    assert (bare.folder / "m").read_text() == "AB"


def test_two_hosts_that_write_a_file_anew_are_not_taken_to_have_added_to_it(bare):
    bare.write(".gitignore", "traced")
    bare.write("traced", "by its stand-in")
    bare.write("table", "id\n")
    bare("submit", "--all-nodes", "--shell", 'printf "id\\n$CLUSTERCTL_NODE\\n" > table', expect=1)
    assert sorted(path.read_text() for path in bare.folder.glob("table*")) == ["id\nhost1\n", "id\nhost2\n"]


def test_a_call_sees_what_its_script_has_written_while_other_calls_were_pending(bare):
    script = f"""
        import os, time, clusterctl
        def hold():
            while not os.path.exists({str(bare.gate)!r}):
                time.sleep(0.02)
        def read(n):
            return open("setting").read(), os.path.exists(f"input{{n}}")
        with clusterctl.connect() as cluster:
            open("setting", "w").write("first")
            view = cluster.options(on="host1")
            view.submit(hold)
            for n in range(3):
                open("setting", "w").write(str(n)), open(f"input{{n}}", "w").close()
                print(*view.submit(read, n).result())
            open({str(bare.gate)!r}, "w").close()
    """
    bare.write("main.py", script)
    bare.command = [sys.executable]
    assert bare("main.py").stdout == "0 True\n1 True\n2 True\n"


def test_a_path_through_the_link_by_which_the_shell_knows_the_folder_leads_into_the_copy(site):
    site.write("in", "text")
    (link := site.folder.with_name(f"{site.folder.name}-link")).symlink_to(site.folder)
    site.environment = site.environment | {"PWD": str(link)}
    site("submit", "--", "cp", f"{link}/in", f"{link}/out")
    assert (site.folder / "out").read_text() == "text" and link.is_symlink()


def test_the_summary_counts_only_the_files_that_are_still_there(bare):
    job = bare("submit", "--detach", "--shell", f"touch kept gone; {gate(bare)}; rm gone").stdout.strip()
    wait_until((bare.folder / "gone").exists)
    bare.gate.touch()
    assert "1 file came home: kept" in bare("wait", job).stderr


@pytest.mark.parametrize("ignored", ["", "runs"])
def test_a_task_goes_on_from_what_is_in_its_own_folder(bare, ignored):
    bare.write(".gitignore", ignored)
    script = "mkdir -p logs; n=$(ls logs | wc -l); echo {} >logs/$n; echo $n >>all; rm -f last*; touch last$n"
    for _ in range(2):
        bare("submit", "--into", "runs/{}", "--shell", script, ":::", "a")
    assert texts(bare.folder / "runs/a") == {"logs/0": "a\n", "logs/1": "a\n", "all": "0\n1\n", "last1": ""}


def test_a_projects_own_cache_folder_goes_out_and_comes_home(bare):
    bare.write(".cache/old", "kept")
    bare("submit", "--shell", "cp .cache/ol? .cache/new")
    assert texts(bare.folder / ".cache") == {"old": "kept", "new": "kept"}


def together(site, script, *options):
    """Run a script on both hosts, each of which has begun before the other's files come home."""
    mark = site.gate
    meet = f"touch {mark}.$CLUSTERCTL_NODE; until [ -e {mark}.host1 -a -e {mark}.host2 ]; do sleep 0.02; done"
    site.write(".gitignore", "ignored")
    site.write("ignored", "so that opens are traced")
    return site("submit", "--all-nodes", *options, "--shell", f"{meet}; {script}", expect=None)


def test_equal_lines_from_two_hosts_are_all_kept(site):
    site.write("tally", "start\n")
    site.write("rewritten", "1\n")
    assert together(site, "echo ok >> tally; seq 3 > rewritten; : >> empty").returncode == 0
    assert [(site.folder / name).read_text() for name in ("tally", "rewritten")] == ["start\nok\nok\n", "1\n2\n3\n"]


def test_equal_lines_in_a_new_log_clash_rather_than_pass_for_one(bare):
    assert together(bare, "echo ok >> tally").returncode == 1
    assert [path.read_text() for path in bare.folder.glob("tally*")] == ["ok\n", "ok\n"]


def test_equal_additions_that_nobody_saw_being_made_clash(bare):
    bare.write("tally", "start\n")
    assert together(bare, "echo ok >> tally; echo same > new", "--eager").returncode == 1
    assert [path.read_text() for path in bare.folder.glob("tally*")] == ["start\nok\n"] * 2
    assert len(list(bare.folder.glob("new*"))) == 1


def test_a_folder_that_is_set_apart_leaves_no_empty_one_behind(bare):
    together(bare, "mkdir -p runs/$CLUSTERCTL_NODE; hostname > runs/$CLUSTERCTL_NODE/model; echo $$ > runs/last")
    assert [len(list(top.glob("host*/model"))) for top in bare.folder.glob("runs*")] == [1, 1]
    assert len(list(bare.folder.glob("runs/host*"))) == 1


def test_a_dotenv_that_nothing_ignores_still_travels_only_when_it_is_opened(bare):
    bare.write(".env.local", secret := os.urandom(8).hex())
    assert bare("submit", "--shell", "ls -A").stdout == ".env.local\n"
    assert not on_hosts(bare, secret)
    assert bare("submit", "--shell", "cat .e*").stdout == secret
