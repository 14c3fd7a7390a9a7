"""GPUs are shared without running out of memory, on a stand-in machine with two cards of 1,000 MiB."""

import json
import os
import shutil

import pytest

import clusterctl
from clusterctl.base.limits import MIB
from tests import cuda
from tests.servers import wait_until

MODEL = """
    import cuda, os, time
    def fit(mib: int, gate: str = ""):
        card = cuda.take(mib)
        while gate and not os.path.exists(gate):
            time.sleep(0.01)
        return card

    def rank():
        names = "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
        return cuda.take(900, int(os.environ["LOCAL_RANK"])), *map(os.environ.get, names)
"""


@pytest.fixture
def machine(shell, tmp_path, monkeypatch):
    """The stand-in's folder. No cluster is up yet."""
    for variables in os.environ, shell.environment:
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    for name, value in cuda.install(tmp_path / "driver", [1000, 1000]).items():
        monkeypatch.setenv(name, value)
        shell.environment[name] = value
    shell.write("model.py", MODEL), shutil.copy(cuda.__file__, shell.folder)
    return tmp_path / "driver"


def test_shares_fill_what_others_leave_and_each_attempt_records_its_peak(shell, machine):
    (machine / "held" / f"{os.getpid()}-1-600").touch()
    gate = machine / "gate"
    shell("up", "-n", "5")
    shell(
        "submit",
        "--detach",
        "--gpu-memory",
        "300M",
        "model:fit",
        ":::",
        *"290 280 270 260 250".split(),
        ":::",
        str(gate),
    )
    peaks = [290 * MIB, 280 * MIB, 270 * MIB, 260 * MIB, None]
    wait_until(lambda: [task["peak_gpu_bytes"] for task in shell.json("tasks")] == peaks, lambda: shell("tasks").stdout)
    assert "it needs 300 MiB on 1 GPU(s), and GPU 0 of local1 has 100 MiB free" in shell("why", "1.5").stdout
    gate.touch()
    assert sorted(task["value"] for task in shell.json("wait", "1")[:4]) == [0, 0, 0, 1]


def test_no_idle_runner_keeps_memory_from_a_task_or_beyond_its_job(shell, machine):
    shell("up", "-n", "4")
    with clusterctl.connect() as cluster:
        for share, mib in (0.5, 450), (1, 900), (0.5, 440), (1, 950):
            cluster.gather([cluster.options(gpus=share).submit(cuda.take, mib) for _ in range(6)])
        assert cuda.holders()
    wait_until(lambda: not cuda.holders())
    for mib in "900", "910":
        shell("submit", "--gpus", "1", "model:fit", ":::", mib, mib, mib)
    wait_until(lambda: not cuda.holders())


def test_a_runner_that_took_memory_without_asking_does_not_keep_it(shell, machine):
    gate = machine / "gate"
    shell("up", "-n", "2")
    shell("submit", "--detach", "--env", "CUDA_VISIBLE_DEVICES=1", "model:fit", "900", str(gate))
    wait_until(lambda: shell.json("inspect", "local1")[0]["cards"][1]["others_bytes"] == 900 * MIB)
    assert "900 MiB" in shell("inspect", "local1").stdout
    gate.touch()
    shell("submit", "--gpus", "2", "--", "true")
    assert not cuda.holders()


def test_a_resident_value_keeps_its_card_until_it_is_released(shell, machine):
    shell("up", "-n", "3")
    with clusterctl.connect() as cluster:
        model = cluster.options(gpus=1, resident=True).submit(cuda.take, 900)
        used = cluster.submit(lambda card: (card, os.environ["CUDA_VISIBLE_DEVICES"]), model).result()
        wide = cluster.options(gpus=2, on="local1").submit(lambda: [cuda.take(900, device) for device in (0, 1)])
        wait_until(lambda: "resident there: 1.1" in shell("why", "1.3").stdout, lambda: shell("why").stdout)
        del model
        assert (used, sorted(wide.result())) == ((0, "0"), [0, 1])


def test_torchrun_gives_each_card_a_rank_that_sees_them_all(shell, machine):
    shell("up", "-n", "3")
    expected = [[rank, str(rank), "2", "2", "0,1", "PCI_BUS_ID"] for rank in (0, 1)]
    assert [task["value"] for task in shell.json("submit", "--torchrun", "model:rank")] == expected
    program = "import json, model; print(json.dumps(model.rank()))"
    assert [
        json.loads(task["stdout"]) for task in shell.json("submit", "--torchrun", "--", "python3", "-c", program)
    ] == expected


def test_without_gpus_torchrun_gives_each_worker_a_rank(shell):
    shell.environment["CUDA_VISIBLE_DEVICES"] = ""
    tasks = shell.json("run", "-n", "3", "--torchrun", "--", "printenv", "LOCAL_RANK")
    assert [task["stdout"] for task in tasks] == ["0\n", "1\n", "2\n"]


def test_cards_that_answer_late_are_waited_for(shell, machine):
    (machine / "asleep").touch()
    shell("up", "-n", "2")
    shell("submit", "--detach", "--gpus", "1", "model:fit", "900")
    assert "nvidia-smi has yet to answer on local1" in shell("why").stdout
    (machine / "asleep").unlink()
    assert shell.json("wait", "1")[0]["value"] == 0
    assert "--torchrun" in shell("submit", "--all-workers", "--gpus", "1", "--", "true").stderr
