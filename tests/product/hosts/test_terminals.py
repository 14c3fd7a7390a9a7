"""`exec`, `shell` and `debug`."""

import os
import signal

import psutil
import pytest

from tests.screen import screen
from tests.servers import wait_until
from tests.shell import CLUSTERCTL

MODEL = """
    import pathlib
    def fit(rate: float, weights=None, file=None):
        scale = rate * 2
        if rate == 2:
            breakpoint()
        rows = pathlib.Path(file).read_text() if file else ""
        return 1 / scale
    if __name__ == "__main__":
        fit(0)
"""


@pytest.fixture
def site(project_on):
    site = project_on("bare")
    site.write("model.py", MODEL)
    return site


def test_exec_runs_everywhere_with_every_worker_busy_and_one_failure_spares_the_rest(site):
    site("submit", "--detach", "--all-workers", "--", "sleep", "600")
    try:
        script = 'cat; pwd; echo oops >&2; printf last; test "$CLUSTERCTL_NODE" = host1'
        done = site("exec", "--", "sh", "-c", script, expect=1)
    finally:
        site("cancel", "last")
    homes = [f"{name}\t{site.hosts.home(name)}" for name in site.names]
    assert sorted(done.stdout.splitlines()) == sorted([*homes, "host1\tlast", "host2\tlast"])
    assert sorted(done.stderr.splitlines()) == ["error: host2: it exited with status 1", "host1\toops", "host2\toops"]


def test_exec_passes_much_output_whole_and_its_words_untouched(site):
    [row] = site.json("exec", "--on", "host2", "--", "sh", "-c", 'seq 400000; echo "$0"', ":::")
    assert row["stdout"].split() == [*map(str, range(1, 400_001)), ":::"]
    assert "The nodes are host1, host2" in site("exec", "--on", "host9", "--", "true", expect=2).stderr
    assert "`clusterctl exec -- ls -l`" in site("exec", "ls", "-l", expect=2).stderr
    assert "host2 comes before --" in site("exec", "--on", "host1", "host2", "--", "true", expect=2).stderr


def test_a_command_may_open_its_stdin_again_and_signal_its_own_group(site):
    script = 'trap "" TERM; cat; cat /dev/stdin; kill 0; echo fine'
    assert site("exec", "--on", "host1", "--", "sh", "-c", script).stdout == "host1\tfine\n"


def test_exec_outlasts_the_head_runs_once_and_ends_with_ctrl_c(shell):
    shell("up", "-n", "1")
    gate = shell.folder / "gate"
    script = 'echo $$; until [ -e "$0" ]; do sleep 0.02; done; echo on; exec sleep 600'
    with shell.start("exec", "--", "sh", "-c", script, str(gate)) as command:
        pid = int(command.stdout.readline().split()[1])
        shell.clusters()[0].head().send(signal.SIGKILL)
        gate.touch()
        assert command.stdout.readline() == "local1\ton\n"
        command.send_signal(signal.SIGINT)
        assert (command.stdout.read(), command.wait(), psutil.pid_exists(pid)) == ("", 130, False)


def test_exec_says_which_node_died_under_it(shell):
    shell("up", "--nodes", "2", "-n", "1")
    pid = shell.json("status")[0]["nodes"][1]["pid"]
    script = f'if [ "$CLUSTERCTL_NODE" = local2 ]; then kill -9 {pid}; sleep 600; fi; echo fine'
    done = shell("exec", "--", "sh", "-c", script, expect=125)
    assert done.stdout == "local1\tfine\n" and done.stderr.startswith("error: local2: ")


def test_a_shell_is_in_a_running_tasks_copy_with_its_variables(site):
    site("submit", "--detach", "--env", "WHO=me", "--shell", "echo made > here; echo ready; sleep 600")
    try:
        wait_until(lambda: "ready" in site("logs").stdout)
        done = site("shell", "last", stdin=b'cat here; echo "$WHO"; ls model.py; exit 7', expect=7)
    finally:
        site("cancel", "last")
    assert done.stdout.endswith("made\nme\nmodel.py\n")


def test_a_shell_on_a_terminal_has_its_size_and_takes_ctrl_c(site):
    with screen(site, *CLUSTERCTL, "shell", "host2") as terminal:
        terminal.type("echo $((6 * 7)); sh -c 'echo in$((1 + 1)); exec sleep 600'\n")
        terminal.wait_for("42", "in2")
        terminal.resize(100, 30)
        terminal.type("\x03")
        terminal.wait_for("^C")
        terminal.type("until stty size | grep '30 100'; do sleep 0.05; done; exit 5\n")
        wait_until(lambda: "exit 5" in terminal.text().splitlines(), terminal.text)


def test_debug_stops_at_the_exception_with_the_tasks_inputs_and_leaves_the_job_alone(site):
    site.write(".gitignore", "rows.txt"), site.write("rows.txt", "a row")
    weights = site("put", "-", stdin=os.urandom(100_000)).stdout.strip()
    site("submit", "--on", "host2", "model:fit", f"weights=@{weights}", "file=rows.txt", ":::", "1", "0", expect=1)
    before = site.json("jobs")
    done = site("debug", "last", stdin=b"p scale, len(weights), rows\nq\n", expect=1)
    assert "(0.0, 100000, 'a row')" in done.stdout
    assert ".2 again on host2" in done.stderr and "ZeroDivisionError" in done.stderr
    assert site.json("jobs") == before


def test_debug_on_a_terminal_stops_at_a_breakpoint(site):
    site("submit", "model:fit", "2", expect=1)
    with screen(site, *CLUSTERCTL, "debug", "last") as terminal:
        terminal.wait_for("(Pdb)")
        assert site.json("tasks")[0]["state"] == "failed"
        terminal.type("p scale * 11\nc\n")
        terminal.wait_for("44.0", "did not fail this time", "exit 0")


def test_debug_does_not_write_over_the_outputs_of_a_success(site):
    site("submit", "--out", "made", "--", "touch", "made")
    assert "would write over its outputs" in site("debug", "last", expect=2).stderr


def test_debug_stops_in_a_commands_python(site):
    site("submit", "--", "python3", "model.py", expect=1)
    assert "(Pdb) 'scale is 0'" in site("debug", "last", stdin=b"p f'scale is {scale}'\n", expect=1).stdout
