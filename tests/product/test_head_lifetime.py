"""A head that crashes comes back, is known by its machine, and ends with its state folder."""

import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import clusterctl
from clusterctl.admin.lifecycle import any_head
from clusterctl.base import processes
from clusterctl.client.address import HeadAddress
from clusterctl.launch.watchdog import BACK_OFF_VARIABLE
from tests.servers import unavailable, wait_until

OTHER_MACHINE = ["unshare", "-rmpu", "--fork", "--mount-proc", "sh", "-c", 'hostname other; "$@"; exit', "-"]


def crash(folder, number=signal.SIGKILL):
    wait_until(folder.head)
    (head := folder.head()).send(number)
    assert head.wait(30)


def test_a_crashed_head_comes_back_until_it_has_crashed_too_often(shell):
    shell.environment[BACK_OFF_VARIABLE] = "1 0"
    shell("up", "-n", "1")
    [folder], [before] = shell.clusters(), shell.json("status")[0]["nodes"]
    job = shell("submit", "--detach", "--shell", "echo x >> runs; until [ -e gate ]; do sleep .02; done").stdout.strip()
    wait_until((shell.folder / "runs").exists)
    crash(folder)
    shell.write("gate", "")
    assert shell("submit", "math:sqrt", "4").stdout == "2.0\n"
    crash(folder, signal.SIGSEGV)
    shell("wait", job)
    wait_until(folder.head)
    [after] = shell.json("status", expect=None)[0]["nodes"]
    assert ((shell.folder / "runs").read_text(), after["pid"]) == ("x\n", before["pid"])

    crash(folder)
    wait_until(lambda: not folder.watchdog())
    log = shell("logs", "head").stdout
    assert "killed by SIGSEGV, and is restarted" in log and "not restarted after 3 crashes" in log
    assert "`clusterctl up` resumes it" in shell("status", expect=125).stderr


def test_a_head_is_not_restarted_against_the_users_wish(shell):
    shell.environment[BACK_OFF_VARIABLE] = "600"
    shell("up", "-n", "1")
    [folder] = shell.clusters()
    crash(folder, signal.SIGTERM)
    wait_until(lambda: not folder.watchdog())
    for command in ("up", "up", "down"):
        watchdog = folder.watchdog()
        shell(command)
        assert not (watchdog and watchdog.alive())
        if command == "up":
            crash(folder)
            assert "about to be restarted" in shell("status", expect=125).stderr
    assert not shell.processes()


def test_down_saves_the_kept_values_though_its_head_dies(shell):
    shell.environment[BACK_OFF_VARIABLE] = ""
    shell("up", "-n", "1")
    shell("submit", "--at-most-once", "numpy:ones", "100000")
    [folder], [node] = shell.clusters(), shell.json("status")[0]["nodes"]
    os.kill(node["pid"], signal.SIGSTOP)  # The value cannot be saved until the head has been killed.
    with shell.start("down") as down:
        wait_until(lambda: "being taken down" in shell("submit", "--detach", "--", "true", expect=None).stderr)
        crash(folder)
        os.kill(node["pid"], signal.SIGCONT)
        assert down.wait() == 0
    shell("get", "1", "-o", "ones.npy")
    assert np.load(shell.folder / "ones.npy").sum() == 100_000


@pytest.mark.parametrize("replaced", [False, True])
def test_a_cluster_ends_with_its_state_folder(shell, replaced):
    shell("up", "-n", "1")
    shell("submit", "--detach", "--", "sleep", "600")
    old = shell.clusters()[0].config()
    wait_until(
        lambda: shutil.rmtree(shell.home, ignore_errors=True) or not shell.home.exists()
    )  # The head writes there.
    if replaced:
        shell("up", "-n", "1")
    wait_until(lambda: not processes.trees(mark=f"{old.id}/") and not os.path.exists(old.sockets))
    if replaced:
        assert shell("submit", "math:sqrt", "4").stdout == "2.0\n"
    else:
        assert not shell.home.exists()


def test_another_machine_that_shares_the_home_folder_leaves_a_head_alone(shell):
    if subprocess.run([*OTHER_MACHINE, "true"], capture_output=True).returncode:
        unavailable("this machine allows no namespaces")
    shell("up", "-n", "1")
    shell("submit", "--", "echo", "kept")
    with clusterctl.local(workers=1) as private:
        folders, shell.prefix = {each.name for each in shell.clusters()}, OTHER_MACHINE
        try:
            for command in ("status", "jobs", "up", "down"):
                assert f"runs on {os.uname().nodename}," in shell(command, expect=125).stderr
            shell("run", "-n", "1", "--", "true")
        finally:
            shell.prefix = []
        assert ({each.name for each in shell.clusters()}, private.submit(abs, -1).result()) == (folders, 1)
    shell("down")
    shell.prefix = OTHER_MACHINE
    assert shell("logs", "1").stdout == "kept\n"


def test_rm_lets_a_crashed_head_be_restarted_while_it_waits_for_one(shell):
    shell("up", "-n", "1")
    shell("submit", "--", "true")
    [folder] = shell.clusters()
    watchdog, head = folder.watchdog(), folder.head()
    os.kill(watchdog.pid, signal.SIGSTOP)
    try:
        os.kill(head.pid, signal.SIGKILL)
        wait_until(lambda: not folder.head())
        with any_head(HeadAddress(folder)):
            os.kill(watchdog.pid, signal.SIGCONT)
            wait_until(folder.head, seconds=30)
    finally:
        os.kill(watchdog.pid, signal.SIGCONT)
    shell("rm", "1")
