"""Ending a task's processes gives each of them its chance to clean up."""

import subprocess

from clusterctl.base import processes
from clusterctl.base.processes import Process


def test_a_shell_runs_its_trap_though_its_child_is_found_first(monkeypatch):
    script = "trap 'echo saved; exit' TERM; sh -c 'echo $$; exec sleep 600' & wait"
    send = Process.send

    def send_on_a_busy_machine(process, number):
        send(process, number)
        shell.wait(1)  # It has time to exit before the next signal is sent.

    with subprocess.Popen(["bash", "-c", script], stdout=subprocess.PIPE, text=True) as bash:
        child, shell = Process.find(int(bash.stdout.readline())), Process.find(bash.pid)
        monkeypatch.setattr(Process, "send", send_on_a_busy_machine)
        assert processes.end(lambda: [each for each in (child, shell) if each.alive()], grace=30) == []
        assert bash.stdout.read() == "saved\n"
