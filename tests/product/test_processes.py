"""What a task's processes are told, what becomes of what they print, and which of their memory counts."""

import json
import os
import signal

from clusterctl.cli.clients import open_client
from clusterctl.interactive.terminals import Events, RemoteTerminal, debugging
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import STDERR, STDOUT
from tests.servers import wait_until

RANK = """
    import json, os
    def variables():
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "3":
            raise RuntimeError("the first attempt fails")
        return dict(os.environ)
    if __name__ == "__main__":
        print(json.dumps(variables()))
"""


def test_each_rank_has_what_torchrun_would_give_it_and_is_no_slurm_task(shell):
    shell.environment |= {"CUDA_VISIBLE_DEVICES": "", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    shell.environment.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING", None)
    shell.write("rank.py", RANK)
    shell("up", "--nodes", "2", "-n", "2")
    submit = "submit", "--torchrun", "--retries", "2"
    functions = [task["value"] for task in shell.json(*submit, "rank:variables")]
    commands = [json.loads(task["stdout"]) for task in shell.json(*submit, "--", "python3", "rank.py")]
    for job, ranks in (1, functions), (2, commands):
        assert len(ranks) == 4
        for rank, variables in enumerate(ranks):
            expected = {
                "RANK": rank,
                "WORLD_SIZE": 4,
                "LOCAL_RANK": rank % 2,
                "LOCAL_WORLD_SIZE": 2,
                "GROUP_RANK": rank // 2,
                "GROUP_WORLD_SIZE": 2,
                "ROLE_NAME": "default",
                "ROLE_RANK": rank,
                "ROLE_WORLD_SIZE": 4,
                "MASTER_PORT": ranks[0]["MASTER_PORT"],
                "TORCHELASTIC_RUN_ID": job,
                "TORCHELASTIC_RESTART_COUNT": 1,
                "TORCHELASTIC_MAX_RESTARTS": 2,
                "TORCHELASTIC_USE_AGENT_STORE": False,
                "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
            }
            assert {name: variables[name] for name in expected} == {name: str(expected[name]) for name in expected}
            assert not variables.keys() & {"SLURM_NTASKS", "SLURM_PROCID"}


def test_what_a_scripts_python_prints_shows_at_once_and_outlasts_a_cancel(lab):
    lab.write("train.py", "import time; print('epoch 1'); time.sleep(600)")
    lab("submit", "--detach", "--shell", "python3 train.py; echo never")
    try:
        wait_until(lambda: "epoch 1" in lab("logs", "last").stdout)
    finally:
        lab("cancel", "last")
    assert "epoch 1" in lab("logs", "last").stdout


def test_a_user_can_have_pythons_buffer_back(lab):
    program = "import sys; print(sys.stdout.write_through)"
    assert lab("submit", "--env", "PYTHONUNBUFFERED=", "--", "python3", "-c", program).stdout == "False\n"


def test_a_pipeline_that_head_cuts_short_is_explained_and_the_advice_works(lab):
    script = "yes | head -1"
    said = lab("submit", "--shell", f"echo begun >&2; {script}", expect=141).stderr
    assert "SIGPIPE" in said and "`set +o pipefail;`" in said
    assert lab("submit", "--shell", f"set +o pipefail; {script}").stdout == "y\n"


def test_debug_takes_its_input_though_the_node_was_stalled_while_it_began(lab):
    """A stalled node gets all that was sent meanwhile in one turn, where an attempt overtakes a terminal's opening."""
    lab("submit", "--", "python3", "-c", "answer = 42; 1 / 0", expect=1)
    streams = {STDOUT: bytearray(), STDERR: bytearray()}
    shown = streams[STDOUT]

    class ResumingEvents(Events):
        def get(self):
            os.kill(pid, signal.SIGCONT)
            return super().get(timeout=30)

    def relay_until(condition):
        wait_until(lambda: condition() or events.get()(), shown.decode)

    with open_client(None) as client:
        job, events = client.find_job("last"), ResumingEvents()
        task = client.task(task_id(job.id, 1))
        [pid] = [node.pid for node in client.status().nodes if node.name == task.node]
        os.kill(pid, signal.SIGSTOP)
        try:
            terminal = RemoteTerminal(client.connection, events, task.node, lambda to, data: streams[to].extend(data))
            with terminal, debugging(client, terminal, job, task, (), ()):
                relay_until(lambda: b"(Pdb)" in shown)
                assert terminal.started  # Only then does the command line pass on its input.
                terminal.type(b"p answer\n")
                terminal.type(b"")
                relay_until(lambda: terminal.ended)
        finally:
            os.kill(pid, signal.SIGCONT)
    assert b"(Pdb) 42" in shown
