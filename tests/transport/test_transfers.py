"""A file arrives whole over a link that loses, repeats and reorders."""

import random

import pytest

from clusterctl.data.blobs import BlobDirectory
from clusterctl.protocol.node import Peer
from clusterctl.transport.transfers import PullFailed, Transfers


class Network:
    def __init__(self, folder, seed=0, loss=0.0):
        self.dice, self.loss, self.now, self.flying = random.Random(seed), loss, 0.0, []
        self.stores = {name: BlobDirectory(folder / name) for name in ("reader", "holder", "empty")}
        self.ends = {
            name: Transfers(
                store, lambda peer, message, name=name: self.send(name, peer.name, message), lambda: self.now
            )
            for name, store in self.stores.items()
        }

    def send(self, sender, to, message, data=b""):
        copies = 0 if self.dice.random() < self.loss else 1 + (self.dice.random() < self.loss)
        self.flying += [(sender, to, message, data)] * copies * (to in self.ends)

    def hold(self, data):
        self.stores["holder"].reserve("v-1").write_bytes(data)
        self.stores["holder"].add("v-1")

    def pull(self, *holders):
        outcomes = []
        self.ends["reader"].pull("v-1", list(map(Peer, holders)), outcomes.append)
        while not outcomes:
            if self.flying:
                sender, to, message, data = self.flying.pop(self.dice.randrange(len(self.flying)))
                self.ends[to].receive(message, data, sender, lambda m, d, a=to, b=sender: self.send(a, b, m, d))
            else:
                self.now += 0.5
                self.ends["reader"].tick()
        return outcomes[0]


@pytest.mark.parametrize(("seed", "size"), list(enumerate([0, 1, 65_536, 65_537, 3_000_000, 5_000_001])))
def test_a_value_arrives_whole(tmp_path, seed, size):
    network = Network(tmp_path, seed, loss=0.15)
    network.hold(data := network.dice.randbytes(size))
    assert network.pull("holder") is None
    assert network.stores["reader"].find("v-1").read_bytes() == data


def test_holders_that_lack_it_or_are_silent_are_passed_over(tmp_path):
    network = Network(tmp_path)
    assert network.pull("empty", "silent") == PullFailed(missing=["empty"])
    assert not network.stores["reader"].listing()
    network.hold(b"value")
    assert network.pull("silent", "empty", "holder") is None


def test_a_pull_from_a_holder_that_has_gone_turns_to_the_holder_of_whoever_joins_it(tmp_path):
    network, outcomes = Network(tmp_path), []
    network.hold(b"value")
    network.ends["reader"].pull("v-1", [Peer("killed")], outcomes.append)
    assert network.pull("holder") is None
    assert outcomes == [None]


def test_a_pull_whose_file_vanishes_ends_with_that_error(tmp_path):
    network = Network(tmp_path)
    network.hold(b"value")
    network.stores["reader"].add = lambda key: (tmp_path / "vanished").replace(tmp_path / key)
    assert isinstance(network.pull("holder").error, FileNotFoundError)


def test_a_key_cannot_name_a_file_outside_its_store(tmp_path):
    (tmp_path / "secret").write_text("mine")
    store = BlobDirectory(tmp_path / "store")
    store.reserve("v-1")
    assert store.find("../secret") is None
    with pytest.raises(OSError, match="not a key"):
        store.reserve("../secret")
