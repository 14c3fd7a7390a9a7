"""What a user declares or names by an absolute path is, on any node, what it is in the user's folder."""

import os
import subprocess
from pathlib import Path

import pytest

from clusterctl.data.copy_paths import CopyPaths
from clusterctl.data.declared import DeclaredPaths
from clusterctl.errors import InvalidRequest, OutputMismatch
from clusterctl.protocol.node import Assign, Attempt
from clusterctl.protocol.runner import Configure
from clusterctl.protocol.stored import Environment, Output
from clusterctl.runner.commands import Commands
from clusterctl.runner.context import current
from clusterctl.sweep.plan import JobPlan
from clusterctl.sweep.request import Request, Sources
from tests.servers import wait_until


def texts(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.mark.parametrize(("place", "folder"), [("local", "bam"), ("shared", "../bam"), ("bare", "bam")])
def test_what_is_written_beside_an_output_lands_with_it_unless_the_attempt_fails(project_on, place, folder):
    site = project_on(place)
    site.write(f"{folder}/A.bam.bai", "stale")
    script = "basename {out} > {out}; echo index > {out}.bai; [ {} = A ]"
    site("submit", "--out", folder + "/{}.bam", "--shell", script, ":::", "A", "B", expect=1)
    wait_until(lambda: texts(site.folder / folder) == {"A.bam": "A.bam\n", "A.bam.bai": "index\n"})


@pytest.mark.parametrize("place", ["local", "bare"])
def test_a_relative_link_as_an_output_leads_to_its_file_and_a_folder_beside_it_lands(project_on, place):
    site = project_on(place)
    site.write("source", "text")
    script = "ln -sr source {out}; cd $(dirname {out}); mkdir logs; printf log > logs/run"
    site("submit", "--out", "res/link", "--shell", script)
    assert texts(site.folder / "res") == {"link": "text", "logs": False, "logs/run": "log"}
    assert os.readlink(site.folder / "res/link") == "../source"


def test_a_command_with_the_last_releases_path_for_its_output_fails_before_it_runs(monkeypatch):
    monkeypatch.setattr(current, "task", (Assign(0, 0, ()), Attempt(1, 1, 1, b"")))
    commands = Commands(Configure(Environment(), "node", "", "", "", (), ""))
    with pytest.raises(OutputMismatch, match="clusterctl retry"):
        commands.run([b"touch", b"out/.attempt\0-a.txt"], 1, False, (), None)


def test_beside_an_output_a_node_may_deliver_only_what_is_named_after_it(tmp_path):
    (tmp_path / "a.link").symlink_to("/")
    declared = DeclaredPaths([Output(f"{tmp_path}/a.bam", staged=True)], f"{tmp_path}/project")
    names = "a.bai", "a.parts/1", ".bashrc", "a.link/etc"
    assert [f"{tmp_path}/{name}" in declared for name in names] == [True, True, False, False]


def test_closed_files_and_an_open_log_land_while_a_task_runs_and_so_does_what_it_saves_on_sigterm(project_on):
    site = project_on("bare")
    site.write(
        "train.sh",
        """
        trap 'printf last > run/state; exit 1' TERM
        mkdir run; exec 3> run/metrics.csv; echo 1 >&3; printf first > run/state
        sleep 600 & wait
        """,
    )
    job = site("submit", "--detach", "--checkpoint", "run", "--checkpoint-every", "0.1", "--", "sh", "train.sh")
    wait_until(lambda: texts(site.folder / "run") == {"metrics.csv": "1\n", "state": "first"})
    site("cancel", job.stdout.strip())
    wait_until(lambda: texts(site.folder / "run") == {"metrics.csv": "1\n", "state": "last"})


def test_absolute_paths_lead_into_the_copy_and_a_result_leads_home(project_on):
    site = project_on("bare")
    source, folder = site.write("in", "text"), site.folder
    script = f'cat {folder}/in {{}} "$SOURCE" > {{out}}; printf top > top'
    options = "--env", f"SOURCE={source}", "--out", f"{folder}/res/all", "--artifact", "**"
    site("submit", *options, "--shell", script, ":::", str(source))
    assert ((folder / "res/all").read_text(), (folder / "top").read_text()) == ("text" * 3, "top")
    site.write(
        "model.py",
        """
        import os, pathlib, clusterctl
        def read(path):
            return [pathlib.Path(path).read_text(), str(path)]
        def spread(path):
            cluster = clusterctl.connect()
            there = cluster.options(on="host2").submit(read, pathlib.Path(path)).result()
            return [os.getcwd(), there[0], *(text for text, _ in cluster.map(read, [path, path]))]
        """,
    )
    [row] = site.json("submit", "--on", "host1", "model:spread", str(source))
    assert row["value"] == [str(folder), "text", "text", "text"]


@pytest.mark.parametrize(
    "text",
    [
        *("@/p", "@/p/a b", "--in=@/p/x", "-I@/p/include", "/bin:@/p/bin:@/p", "@/p/a,@/p/b", "sqlite:///@/p/db"),
        *('["@/p/a", "@/p"]', '{"in":"@/p/a"}', "cd @/p && cat <@/p/a >'@/p/b'", "$PATH:@/p/bin"),
        *("/p2/x", "/p.old", "/p copy/x", "/other/p/x", "./p/x", "~/p", '"$HOME"/p/x', "me@host:/p/x", "http://p/x"),
    ],
)
def test_only_a_whole_path_into_the_project_gets_the_root(text):
    paths = CopyPaths("/root", Environment("/p"))
    assert paths.in_text(text.replace("@/", "/")) == text.replace("@/", "/root/")


def test_an_environment_in_the_project_is_this_machines_own(tmp_path):
    for name in "p/.venv/pyvenv.cfg", "p/results/old":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    paths = CopyPaths("/root", Environment(f"{tmp_path}/p"))
    moved = paths.in_text(f"{tmp_path}/p/.venv/bin:{tmp_path}/p/results")
    assert moved == f"{tmp_path}/p/.venv/bin:/root{tmp_path}/p/results"


def test_a_script_reads_the_root_as_text_however_its_path_is_quoted():
    paths = CopyPaths("/it's $a root", Environment("/my p"))
    argv = paths.in_command([b"sh", b"-c", rb"""printf '%s\n' /my\ p/a '/my p/a' "/my p"/a"""])
    assert subprocess.check_output(argv, text=True).splitlines() == ["/it's $a root/my p/a"] * 3


def test_paths_in_containers_go_there_and_back_and_all_else_stays_the_same_object():
    paths, live, plain = CopyPaths("/root", Environment("/p")), ["/p/x"], [1, "/p2"]
    arguments = {"/p/a": [Path("/p"), ("/p/b", 1)], "live": live, "plain": plain}
    moved = paths.in_arguments(arguments, [live])
    assert moved["/root/p/a"] == [Path("/root/p"), ("/root/p/b", 1)]
    assert moved["live"] is live
    assert moved["plain"] is plain
    assert paths.at_home(moved) == {"/p/a": [Path("/p"), ("/p/b", 1)], "live": live, "plain": plain}


def test_send_takes_globs_for_the_job_and_placeholders_for_each_task(tmp_path):
    for name in "ref.fa", "A_R1.fq", "A_R2.fq", "[B]_R1.fq":
        (tmp_path / name).touch()
    request = Request(folder=str(tmp_path), words=["true"], send_patterns=["*.fa", "{}_R?.fq"])
    plan = JobPlan(request._replace(sources=Sources(items=[["A", "[B]"]])))
    assert plan.request.sends == [f"{tmp_path}/ref.fa"]
    sent = [list(map(os.path.basename, task.invocation.sends)) for task in plan.tasks(None)]
    assert sent == [["A_R1.fq", "A_R2.fq"], ["[B]_R1.fq"]]
    with pytest.raises(InvalidRequest, match=r"--send C_R\?.fq: there is no such file or folder, for task 2"):
        JobPlan(request._replace(sources=Sources(items=[["A", "C"]])))


def test_a_task_finds_what_its_own_send_names_though_that_is_left_out_of_the_project(project_on):
    site = project_on("bare")
    site.write(".clusterctlignore", "reads/")
    site.write("reads/A_R1.fq", "one")
    site.write("../extra/A/more", "two")
    sends = "--send", "reads/{}_R?.fq", "--send", "../extra/{}"
    assert site("submit", *sends, "--shell", "cat reads/{}_R?.fq ../extra/{}/*", ":::", "A").stdout.strip() == "onetwo"
