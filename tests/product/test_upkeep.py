"""What the daemons must remember, notice and answer."""

import signal

import numpy as np

import clusterctl
from clusterctl.client.address import HeadAddress
from clusterctl.client.connection import Connection
from clusterctl.launch.folders import NodeFolder
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import GetStack
from clusterctl.protocol.ids import task_id
from tests.gates import Gate
from tests.servers import wait_until


def test_a_removed_nodes_indexes_are_not_given_out_by_the_next_head(shell):
    shell("up", "--nodes", "2", "-n", "1")
    shell("down", "local2")
    head = shell.clusters()[0].head()
    head.send(signal.SIGKILL)
    head.wait(10)
    shell("up", "--nodes", "2", "-n", "1")
    assert [node["workers"][0]["index"] for node in shell.json("status")[0]["nodes"]] == [0, 2]


def test_a_value_whose_file_was_removed_is_computed_again(lab):
    [folder] = lab.clusters()
    folders = NodeFolder(folder.node("local1"), folder.config().id, "local1").value_folders()
    with clusterctl.connect() as cluster:
        there = cluster.options(on="local1")
        before = {path for each in folders for path in each.glob("*")}
        ones = there.submit(np.ones, 100_000)
        wait_until(ones.done)
        [file] = {path for each in folders for path in each.glob("*")} - before
        file.unlink()
        assert there.submit(np.sum, ones).result() == 100_000


def test_two_who_ask_for_one_stack_are_both_answered(lab, tmp_path):
    gate, answers = Gate(tmp_path / "gate"), []
    with clusterctl.connect() as cluster, Connection(HeadAddress.named()) as connection:
        task = task_id(*map(int, cluster.submit(gate).id.partition(":")[0].split(".")))
        gate.wait_for()
        for _ in range(2):
            connection.request(GetStack(task), answers.append)
        try:
            wait_until(lambda: len(answers) == 2)
        finally:
            gate.open()
    assert [type(answer) for answer in answers] == [Ok, Ok]
