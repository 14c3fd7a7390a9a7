import io
import json
import pickle

import numpy
import pytest

import clusterctl
from clusterctl.cli.views.saving import save
from clusterctl.cli.views.values import LoadedValue
from clusterctl.data import values
from clusterctl.errors import InvalidRequest


def npy(array):
    file = io.BytesIO()
    numpy.save(file, array)
    return file.getvalue()


def contents(thing):
    stored = []
    value = values.encode(thing, lambda parts: stored.extend(parts) or "key")
    return LoadedValue(0, value, stored or [value.data, value.view])


def test_a_large_array_stays_on_its_node_until_it_is_asked_for(lab):
    summary = lab("submit", "model:count", "100000").stdout
    [handle] = lab.json("handles", "last")
    assert f"float32[100000], 391 KiB, handle {handle['id']}" in summary
    assert (handle["state"], handle["dtype"], handle["shape"], handle["bytes"]) == (
        "ready",
        "float32",
        [100000],
        400000,
    )
    assert handle["nodes"] in (["local1"], ["local2"])
    assert lab("submit", "model:total", f"@{handle['id']}").stdout == "4999950000.0\n"
    assert lab.json("inspect", "last.1:0")[0]["inputs"] == [handle["id"]]
    lab("get", handle["id"], "-o", "array.npy")
    assert numpy.load(lab.folder / "array.npy")[-1] == 99999
    lab("rm", handle["id"])
    assert "was freed" in lab("get", handle["id"], expect=2).stderr
    assert lab.json("results", handle["id"].partition(".")[0], expect=1)[0]["error"]["type"] == "HandleNotFound"


@pytest.mark.parametrize("data", [b"\xff\0small", bytes(range(256)) * 5000], ids=["inline", "stored"])
def test_bytes_come_back_as_they_were_put(lab, data):
    handle = lab("put", "-", stdin=data).stdout.strip()
    assert lab("get", handle).stdout.encode(errors="surrogateescape") == data


def test_an_array_that_is_put_is_an_array_to_tasks(lab):
    array = numpy.asfortranarray(numpy.arange(30000, dtype=">i4").reshape(100, 300))
    numpy.save(lab.folder / "in.npy", array)
    [handle] = lab.json("put", "in.npy")
    assert (handle["state"], handle["shape"]) == ("ready", [100, 300])
    lab("submit", "model:same", f"@{handle['id']}", "-o", "out.npy")
    assert (lab.folder / "out.npy").read_bytes() == (lab.folder / "in.npy").read_bytes()


def test_a_file_that_is_no_plain_array_is_not_put(lab):
    for data, message in [
        (npy(numpy.ones(100000))[:-8], "is truncated"),
        (npy(numpy.array([{}])), "Python objects"),
        (b"hello", "not a readable .npy"),
    ]:
        (lab.folder / "bad.npy").write_bytes(data)
        stored = set(lab.home.glob("clusters/*/values/put-*"))
        assert message in lab("put", "bad.npy", expect=2).stderr
        assert set(lab.home.glob("clusters/*/values/put-*")) <= stored


def test_large_plain_data_is_printed_whole(lab):
    lab.write("wide.py", "def numbers(): return list(range(400_000))")
    assert json.loads(lab("submit", "wide:numbers").stdout) == list(range(400_000))


def test_ids_that_name_nothing_are_told_apart(lab):
    job = lab.json("submit", "model:same", ":::", "1", "2")[0]["id"].partition(".")[0]
    assert "has 2 tasks" in lab("inspect", f"{job}.3", expect=2).stderr
    assert "not one handle" in lab("get", job, expect=2).stderr
    lab("rm", job)
    assert "was removed" in lab("logs", job, expect=2).stderr


@pytest.mark.parametrize(
    "thing",
    [7, "text", {"a": [1, 2]}, numpy.eye(3), numpy.ones(100_000), {1j: numpy.ones(100_000), 2j: numpy.arange(50_000)}],
)
def test_any_value_can_be_saved_for_plain_pickle_load(tmp_path, thing):
    save(contents(thing), str(tmp_path / "x.pkl"))
    numpy.testing.assert_equal(pickle.loads((tmp_path / "x.pkl").read_bytes()), thing)


@pytest.mark.parametrize(
    "array",
    [
        numpy.arange(40_000).reshape(200, 200)[::2, ::-1],
        numpy.zeros((0, 3)),
        numpy.array(["2024-01-01"], "M8[D]"),
        numpy.array([(1, 2.5)], [("a", "i4"), ("b", ">f8")]),
        numpy.array([{"a": 1}, None]),
    ],
)
def test_any_array_can_be_saved_as_npy(tmp_path, array):
    save(contents(array), str(tmp_path / "x.npy"))
    loaded = numpy.load(tmp_path / "x.npy", allow_pickle=array.dtype.hasobject)
    numpy.testing.assert_array_equal(loaded, array, strict=True)


def test_a_value_is_converted_where_nothing_is_lost_and_otherwise_no_file_appears(tmp_path):
    save(contents(numpy.array([1.5, numpy.inf])), str(tmp_path / "x.json"))
    assert (tmp_path / "x.json").read_text() == '[1.5, "Infinity"]\n'
    save(contents([[1, 2], [3, 4]]), str(tmp_path / "x.npy"))
    assert numpy.load(tmp_path / "x.npy").shape == (2, 2)
    for thing, name in ({1j}, "y.json"), ([1, "a"], "y.npy"), (numpy.ones(3), "y.txt"):
        with pytest.raises(InvalidRequest, match="cannot be saved"):
            save(contents(thing), str(tmp_path / name))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.json", "x.npy"]


def test_a_python_clients_handles_can_be_seen_from_the_shell(lab):
    with clusterctl.connect() as cluster:
        _, second = cluster.options(outputs=2).submit(divmod, 7, 4)
        resident = cluster.options(resident=True).submit(list, "ab")
        cluster.gather([second, resident])
        assert lab("get", second.id).stdout == "3\n"
        [line] = lab.json("inspect", resident.id)
        assert line["held_by"][0].startswith("the client of job")
        cluster.submit(lambda letters: letters.append("c"), resident).result()
        assert lab("get", resident.id, "-o", "-").stdout == '["a", "b", "c"]\n'
        assert not lab.json("jobs")[-1]["what"].startswith("get")


def test_keys_that_json_would_merge_make_a_value_opaque(lab, tmp_path):
    lab.write("keys.py", "def both(): return [{1: 'number', '1': 'text'}]")
    assert lab("submit", "keys:both", "-o", "-").stdout.startswith("<list, ")
    with pytest.raises(InvalidRequest, match="equal as text"):
        save(contents({1: 2, "1": 3}), str(tmp_path / "x.json"))


def test_python_and_the_shell_describe_a_handle_alike(lab):
    with clusterctl.connect() as cluster:
        handles = [cluster.submit(numpy.int64, 7), cluster.submit(numpy.ones, 100_000), cluster.submit(int, "x")]
        for handle in handles:
            handle.exception()
        infos = [json.loads(json.dumps(handle.info()._asdict())) for handle in handles]
        of_the_task = {"progress": None, "metrics": {}}  # The shell has these in `tasks`.
        assert [line | {"preview": ""} | of_the_task for line in lab.json("handles", "last")] == [
            info | {"preview": ""} for info in infos
        ]
        assert infos[0]["bytes"] == 8


def test_a_per_worker_value_is_shown_with_its_members(lab):
    with clusterctl.connect() as cluster:
        parts = cluster.per_worker(list)
        expected = [(part.id, part.info().nodes) for part in parts if part.exception() is None]
        [line] = lab.json("inspect", parts.id)
        assert expected
        assert [(member["handle"], member["nodes"]) for member in line["members"]] == expected


def test_a_node_is_not_taken_for_a_job(lab):
    assert "local1 is a node" in lab("cancel", "local1", expect=2).stderr
