"""A project's file stands in for flags, and `--print-unit` keeps them for a reboot."""

import os
import shlex
import subprocess

import pytest

from clusterctl.cli.app import load
from clusterctl.cli.defaults import default_words
from clusterctl.errors import InvalidRequest
from clusterctl.launch.project_file import ProjectFile
from clusterctl.launch.remote_head import RemoteHead
from clusterctl.protocol.stored import NodeSpec

FILE = """
    hosts = ["lab[1-2]", "gpu"]
    workers = 4
    ssh-config = "ssh/config"

    [submit]
    retries = 2
    fail-fast = true
    cache = false
    sync = false
    env = { A = 1 }
    data = ["images=images"]
"""


def words(command, *typed):
    return default_words(ProjectFile.find(), load(command), typed, load)


def test_each_command_takes_what_it_has_options_for_unless_that_is_typed(shell, monkeypatch):
    shell.write("clusterctl.toml", FILE)
    monkeypatch.chdir(shell.write("sub/pyproject.toml", "[not ours").parent)
    nodes = ["--workers=4", f"--ssh-config={shell.folder}/ssh/config"]
    job = ["--retries=2", "--fail-fast", "--no-sync", "--env=A=1", f"--data=images={shell.folder}/images"]
    assert words("up") == (nodes, ["lab[1-2]", "gpu"])
    assert words("doctor") == (nodes[1:], ["lab[1-2]", "gpu"])
    assert words("submit") == (job, [])
    assert words("run") == (["--hosts=lab[1-2]", "--hosts=gpu", *nodes, *job], [])
    assert words("up", "slurm", "workers") == (nodes[1:], [])
    assert words("submit", "retries", "sync", "env", "data") == (["--fail-fast", "--env=A=1"], [])


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("clusterctl.toml", "# workrs = 1\nworkrs = 2", "line 2: there is no option workrs\nDid you mean workers?"),
        ("clusterctl.toml", "dead_after = 5", "line 1: there is no option dead_after\nDid you mean dead-after?"),
        ("clusterctl.toml", "[submit]\nretrys = 1", "Did you mean retries?"),
        ("clusterctl.toml", "[submit]\ntimeout = 'soon'", "line 2: timeout"),
        ("clusterctl.toml", "retries = 1", "It belongs under [submit]."),
        ("clusterctl.toml", "nodes = 1\n[submit]\nnodes = 1", "line 3: there is no option nodes\nIt belongs above"),
        ("clusterctl.toml", "[sumbit]\nretries = 1", "line 1: there is no option sumbit\nDid you mean submit?"),
        ("clusterctl.toml", "\nworkers = 0", "line 2: "),
        ("clusterctl.toml", "setup = ['a', 'b']", "line 1: setup takes one text"),
        ("clusterctl.toml", "[submit]\ncache = 'no'", "line 2: cache takes true or false"),
        ("clusterctl.toml", "\nhosts = lab1", "line 2"),
        ("pyproject.toml", "[project]\nname = 'a'\n[tool.clusterctl]\nname = 'b'", "line 4: there is no option name"),
    ],
)
def test_a_mistake_is_named_with_its_line(shell, name, text, said):
    shell.write(name, text)
    with pytest.raises(InvalidRequest) as refusal:
        words("submit")
    assert name in str(refusal.value) and said in str(refusal.value)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_a_strangers_file_counts_only_in_their_own_folder(shell):
    os.chown(shell.write("../clusterctl.toml", "setup = 'harm'"), 4321, -1)
    assert ProjectFile.find() is None
    os.chown(shell.folder, 4321, -1)
    assert ProjectFile.find()


def test_a_project_has_its_cluster_and_flags_win(shell):
    text = "[tool.clusterctl]\ncluster = 'ours'\nnodes = 2\nworkers = 2\n[tool.clusterctl.submit]\nenv = ['A=1', 'B=1']"
    (shell.folder / "pyproject.toml").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    shell("up", "-n1")
    [status] = shell.json("status")
    assert (status["cluster"], [len(node["workers"]) for node in status["nodes"]]) == ("ours", [1, 1])
    assert shell("submit", "--env", "B=2", "--", "printenv", "A", "B").stdout == "1\n2\n"


def test_the_unit_brings_up_what_was_typed(shell):
    unit = shell("up", "--print-unit", "-n", "1", "--cluster", "boot", "--setup", 'export A="5% $HOME"').stdout
    assert not shell.clusters()
    lines = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    assert '"export A=\\"5%% $$HOME\\""' in lines["ExecStart"]
    command = shlex.split(lines["ExecStart"].replace("%%", "%").replace("$$", "$"))
    variables = dict(each.split("=", 1) for each in shlex.split(lines["Environment"]))
    subprocess.run(command, cwd=lines["WorkingDirectory"], env=variables | {"HOME": os.environ["HOME"]}, check=True)
    assert shell("submit", "--cluster", "boot", "--", "printenv", "A").stdout == f"5% {os.environ['HOME']}\n"


def test_printing_a_unit_does_not_move_the_head(shell):
    RemoteHead("default", NodeSpec("lab1", "ssh", "lab1")).remember()
    assert '"--head" "local"' in shell("up", "--print-unit", "--head", "local").stdout
    assert RemoteHead.find("default").login.host == "lab1"
