"""A state folder that release 0.1.0 made opens whole, and gives the answers that the release gives."""

import json

import numpy

from tests.releases.installations import MODEL, python, shell_of

KEEP_VALUES = """
    import dataclasses, numpy

    @dataclasses.dataclass
    class Point:
        x: int

    with clusterctl.connect() as cluster:
        large = cluster.submit(numpy.arange, 100_000).keep()
        handles = {
            "large": large,
            "plain": cluster.submit(lambda: print("from Python") or {"a": [1, 2.5]}).keep(),
            "object": cluster.submit(Point, 3).keep(),
            "put": cluster.put({1j: numpy.ones(20_000)}).keep(),
            "reference": cluster.put({"inner": large}).keep(),
            "second": cluster.options(outputs=2).submit(divmod, 7, 2)[1].keep(),
            "failed": cluster.submit(lambda: {}["absent"]).keep(),
            "context": cluster.submit(clusterctl.context).keep(),
        }
        with open("handle.pkl", "wb") as file:
            pickle.dump(large, file)
        for handle in handles.values():
            handle.exception()  # `down` would cancel a call that has not ended.
    print(json.dumps({name: handle.id for name, handle in handles.items()}))
"""
READ_VALUES = """
    with clusterctl.connect() as cluster, open("handle.pkl", "rb") as file:
        handles = {name: cluster.handle(id) for name, id in %r.items()}
        print(json.dumps({
            "pickled": int(pickle.load(file).result().sum()),
            "large": int(cluster.submit(sum, handles["large"]).result()),
            "plain": handles["plain"].result(),
            "object": repr(handles["object"].result()),
            "put": handles["put"].result()[1j].sum(),
            "reference": int(handles["reference"].result()["inner"].result().sum()),
            "second": handles["second"].result(),
            "context": [handles["context"].result().attempt, cluster.submit(len, handles["context"]).result() > 1],
            "failed": repr(handles["failed"].exception()),
        }))
"""
QUESTIONS = [
    "jobs --json",
    "handles",
    "handles --json",
    "results 1",
    "results sweep",
    "results 2 --json",
    "results 3 --json",
    "results 6 --json",
    "logs 1",
    "logs 2",
    "logs 3.2",
    "logs 7",
    "why 1.2",
    "inspect 2.1 --json",
    "inspect 4.1:0 --json",
    "get 2.2",
    "get 5",
    "get 7.2 --json",
    "get 7.3",
]


def answer(shell, question):
    done = shell(*question.split(), expect=None)
    assert done.returncode in (0, 1) and done.stdout, f"{question}: {done.stderr}"
    return done.returncode, [
        json.loads(line) for line in done.stdout.splitlines()
    ] if "--json" in question else done.stdout


def as_far_as(released, ours):
    """Leave out the fields of JSON objects that the release did not have."""
    if isinstance(released, dict) and isinstance(ours, dict):
        return {name: as_far_as(released[name], value) for name, value in ours.items() if name in released}
    if isinstance(released, list | tuple) and isinstance(ours, list | tuple) and len(released) == len(ours):
        return type(ours)(map(as_far_as, released, ours))
    return ours


def test_everything_that_the_release_stored_reads_the_same_and_can_be_used(first_release, shell):
    old = shell_of(first_release, shell)
    old.write("model.py", MODEL)
    old.write("rates.csv", "rate;note\n2,0;é\n4,0;=b\n8,0;c\n")
    old.write("notes.txt", "some bytes\n")
    numpy.save("array.npy", numpy.arange(50_000))
    old("up", "-n", "2")
    broken = old.write("broken-4.0", "")
    old("submit", "--name", "sweep", "model:score", "--each", "rates.csv", "-o", "table.csv", expect=1)
    broken.unlink()
    old("retry", "1")
    old("submit", "--shell", "echo out {}; echo err >&2; exit {}", ":::", "0", "3", expect=1)
    old("put", "array.npy")
    old("put", "notes.txt")
    old("cancel", old("submit", "--detach", "--", "sleep", "600").stdout.strip())
    handles = python(old, KEEP_VALUES)
    old("down")

    expected = {question: answer(old, question) for question in QUESTIONS}
    assert as_far_as(expected, {question: answer(shell, question) for question in QUESTIONS}) == expected

    shell("up", "-n", "1")
    for question in "results 2 --json", "logs 1", "get 5":
        assert as_far_as(expected[question], answer(shell, question)) == expected[question]
    assert python(shell, READ_VALUES % handles) == {
        **dict.fromkeys(["pickled", "large", "reference"], sum(range(100_000))),
        "plain": {"a": [1, 2.5]},
        "object": "Point(x=3)",
        "put": 20_000,
        "second": 1,
        "context": [1, True],
        "failed": "KeyError('absent')",
    }
    assert shell("submit", "model:total", "@4").stdout == f"{float(sum(range(50_000)))}\n"
    rows = shell.json("retry", "1")
    assert [row["value"] for row in rows] == [{"inverse": 0.5}, {"inverse": 0.25}, {"inverse": 0.125}]
    assert [rows[0]["id"], rows[2]["id"]] == ["1.1", "1.3"]
