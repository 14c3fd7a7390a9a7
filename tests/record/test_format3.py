"""What format 3 stored opens whole. Never remake the folder `format3`: add another beside it."""

import contextlib

from clusterctl.launch.folders import ClusterFolder
from clusterctl.record.reader import Record
from clusterctl.trees.listings import bounds_in, unfold
from clusterctl.trees.overlay import delivery_in
from clusterctl.trees.store import Store


def test_the_projects_and_deliveries_of_a_head_elsewhere_can_be_read(shell, stored):
    folder = ClusterFolder(stored("format3") / "clusters/default")
    assert [(job["name"], job["state"]) for job in shell.json("jobs")] == [("swept", "done"), ("declared", "done")]
    store = Store(folder.files)

    def read(key):
        return store.read(key)[0]

    with contextlib.closing(Record.open(folder.record)) as record:
        deliveries = [delivery_in(read(row.tree)) for job in (1, 2) for row in record.deliveries(job, 0)]
        [tree] = {spec.environment.data for spec in record.specs(1).values()} - {""}
    changes = (change for each in deliveries for change in each.changes if not (change.new and change.new.is_folder))
    assert {path.removeprefix("/home/ada/p/"): new and read(new.key) for path, new, *_ in changes} == {
        "log": b"0\n1\n",
        "gone": None,
        "runs/model": b"weights\n",
        "ck/1": b"step\n",
        "out": b"out\n",
    }
    files = {file.path: file for file in store.tree(tree)}
    unfold(files, ["/home/ada/p/data"], read)
    assert (files["/home/ada/p/data"].size, bounds_in(store.tree(tree), read).roots) == (8, ("/home/ada/p",))
