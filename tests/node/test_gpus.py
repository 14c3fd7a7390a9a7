"""Which cards a node finds, whose their memory is, and how large a node in an allocation takes itself to be."""

import os
import threading

import pytest

from clusterctl.base import system
from clusterctl.base.limits import GIB, MIB
from clusterctl.node import gpus
from clusterctl.node.monitor import Monitor, capacity
from clusterctl.protocol.stored import Card
from clusterctl.transport.loop import EventLoop
from tests import cuda


@pytest.fixture
def find(tmp_path, monkeypatch):
    def find(sizes, mig=(), in_allocation=False, **variables):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in (cuda.install(tmp_path, sizes, mig) | variables).items():
            monkeypatch.setenv(name, value)
        return gpus.find(in_allocation)

    return find


@pytest.mark.parametrize(
    ("allowed", "ids"), [("2,0", "20"), ("GPU-1", "1"), ("0,7,1", "0"), ("", ""), ("-1", ""), ("1, 1", "1")]
)
def test_a_node_has_the_cards_that_cuda_would_show_it(find, allowed, ids):
    assert [card.id for card in find([1000] * 3, CUDA_VISIBLE_DEVICES=allowed).cards] == list(ids)


def test_a_failure_has_nvidia_smis_own_words(find, tmp_path):
    find([1000])
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Driver/library version mismatch'; exit 18")
    with pytest.raises(OSError, match="nvidia-smi failed: Driver/library version mismatch"):
        gpus.find(in_allocation=False)


def test_an_allocation_without_gpus_has_none(find):
    assert not find([1000], in_allocation=True).cards


@pytest.mark.parametrize(
    ("variables", "ids"), [({}, ["MIG-0e", "MIG-1e", "1"]), ({"CUDA_VISIBLE_DEVICES": "MIG-1e"}, ["MIG-1e"])]
)
def test_each_mig_instance_is_a_card(find, variables, ids):
    cards = {card.id: card.size for card in find([40960] * 2, ["3g.20gb", "1g.5gb"], **variables).cards}
    assert list(cards) == ids and 4.5 * GIB < cards["MIG-1e"] < 5 * GIB


@pytest.mark.parametrize(
    ("order", "size", "in_bus_order"), [("PCI_BUS_ID", 8000, True), ("FASTEST_FIRST", 1000, False)]
)
def test_indexes_on_a_mixed_machine_keep_the_meaning_that_they_had(find, order, size, in_bus_order):
    found = find([1000, 8000], CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER=order)
    assert (found.cards, found.in_bus_order) == ([Card("1", size * MIB)], in_bus_order)


@pytest.mark.parametrize(("profile", "gib"), [("1g.10gb", 9.5), ("1g.12gb", 10.62), ("1g.18gb", 16), ("1g.24gb", 21.5)])
def test_a_mig_instance_is_never_taken_for_more_than_it_has(find, profile, gib):
    assert 0.95 * gib * GIB < find([140_000], [profile]).cards[0].size <= gib * GIB


def test_a_card_without_memory_of_its_own_has_the_machines(find, tmp_path):
    find([1000])
    (tmp_path / "nvidia-smi").write_text(f"""#!/bin/sh
        case $1 in
            -L) echo 'GPU 0: NVIDIA GB10 (UUID: GPU-0f)' ;;
            --query-gpu*) echo '0, GPU-0f, [N/A], [N/A], 3' ;;
            *) echo 'GPU-0f, 1, 600'; echo 'GPU-0f, {os.getpid()}, 100' ;;
        esac""")
    ledger = gpus.GpuLedger(gpus.find(in_allocation=False))
    assert ledger.cards == [Card("0", system.usable_memory(), 700 * MIB, 700 * MIB, 0.03)]
    assert ledger.enter(gpus.sample(), {7: (["0"], [os.getpid()])}) == {7: 100 * MIB}
    assert ledger.cards[0].others == 600 * MIB


def test_nvidia_smi_is_found_where_wsl_has_it(find, tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_WSL_PROGRAMS", str(tmp_path))
    assert find([1000], PATH="/nowhere").cards == [Card("0", 1000 * MIB)]


def test_a_node_without_nvidia_smi_logs_that_from_its_loop(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_WSL_PROGRAMS", str(tmp_path))
    loop, logged = EventLoop(), []
    Monitor(loop, lambda line: logged.append((threading.current_thread(), line))).find_gpus(seconds=60)
    loop.turn(0)
    loop.close()
    [(thread, line)] = logged
    assert thread is threading.current_thread() and "nvidia-smi is not on its PATH" in line


def test_in_a_container_what_a_card_gains_under_a_task_is_the_tasks():
    ledger, unknown = gpus.GpuLedger(gpus.Inventory([Card("0", 1000, 300)], {"0": "u"})), 1 << 30
    held = ledger.enter(gpus.GpuReading({"u": Card("0", 1000, 800)}, [("u", unknown, 500)]), {7: (["0"], [7])})
    assert (held, ledger.cards[0].others) == ({7: 500}, 300)
    held = ledger.enter(
        gpus.GpuReading({"u": Card("0", 1000, 900)}, [("u", 7, 500), ("u", os.getpid(), 100)]), {7: ("0", [7])}
    )
    assert (held, ledger.cards[0].others) == ({7: 500}, 400)


@pytest.mark.parametrize(
    ("variables", "mib"),
    [
        ({"MEM_PER_NODE": "300"}, 300),
        ({"MEM_PER_CPU": "200", "MEM_PER_NODE": "900"}, 200),
        ({"MEM_PER_GPU": "200", "GPUS_ON_NODE": "2"}, 400),
    ],
)
def test_a_node_in_an_allocation_has_only_what_that_has(monkeypatch, variables, mib):
    for name, value in (variables | {"JOB_ID": "1", "CPUS_ON_NODE": "1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert capacity(is_slurm_node=False) == (1, mib * MIB)
    monkeypatch.delenv("SLURM_CPUS_ON_NODE")
    assert capacity(is_slurm_node=False) == (system.usable_cpus(), system.usable_memory())
