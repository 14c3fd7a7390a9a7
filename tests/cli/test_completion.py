import os
import sys
from pathlib import Path

import pytest

from tests.screen import screen
from tests.servers import required

SCRIPTS = Path(__file__).parents[2] / "completions"
SHELLS = {
    "bash": (["--norc"], f"source {SCRIPTS}/clusterctl.bash"),
    "zsh": (["-f"], f"fpath+={SCRIPTS}; autoload compinit; compinit -uD"),
    "fish": (["--no-config"], f"set fish_autosuggestion_enabled 0; source {SCRIPTS}/clusterctl.fish"),
}


@pytest.fixture
def user(shell):
    shell.environment["HOME"] = str(shell.folder)
    shell.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    shell.write(".ssh/config", "Host gpu-box other\n  User ada\nHost *\n")
    shell.write("model.py", "raise SystemExit\ndef simulate():\n    'Run it: once.'\ndef _private(): ...\n")
    return shell


@pytest.mark.parametrize("name", SHELLS)
def test_tab_completes_in_a_real_shell(user, name):
    flags, setup = SHELLS[name]
    with screen(user, required(name), *flags) as terminal:
        terminal.type(f"{setup}; echo loaded$HOME\n")
        terminal.wait_for("loaded/")
        for typed, completed in [
            ("doc", "doctor"),
            ("up --ssh", "up --ssh-config"),
            ("up ada@gp", "up ada@gpu-box"),
            ("up --hostfile mod", "up --hostfile model.py"),
            ("submit model.py:s", "submit model.py:simulate"),
        ]:
            terminal.type(f"\x15clusterctl {typed}\t")
            terminal.wait_for(f"clusterctl {completed}")


def test_values_come_from_the_ssh_configuration_and_from_unimported_files(user):
    assert user("--complete", "run", "--hosts=gpu-box,o").stdout == "--hosts=gpu-box,other\n"
    assert user("--complete", "submit", "model.py:").stdout == "model.py:simulate\tRun it: once.\n"
    assert user("--complete", "submit", "--", "model.py:").stdout == ""
    assert user("--complete", "wait", "--cluster", "absent", "").stdout == ""


def test_values_come_from_the_cluster(lab):
    job = lab("submit", "--detach", "math:sqrt", "4").stdout.strip()

    def offered(*words):
        return [line.partition("\t")[0] for line in lab("--complete", *words).stdout.splitlines()]

    assert offered("status", "--cluster", "def") == ["default"]
    assert offered("down", "") == ["local1", "local2"]
    assert {job, "last"} <= set(offered("wait", ""))
    assert offered("get", f"{job}.") == [f"{job}.1"]
    assert offered("get", f"{job}.1:") == [f"{job}.1:0"]
