"""Code, files and values reach local and SSH nodes alike, and outputs come back."""

import gzip
import json
import subprocess
import sys

import pytest

from tests.servers import unavailable


@pytest.fixture(scope="module", params=["local", "ssh"])
def site(request, new_site):
    with new_site(request.param) as site:
        if site.hosts and not site.hosts.hidden:
            unavailable("hiding a folder from the hosts needs a mount namespace, which needs root")
        site(*site.up())
        yield site


def test_a_function_has_numpy_its_helper_and_its_data_as_they_are_now(site):
    site.write("lib/helper.py", "FACTOR = 2")
    site.write("data/numbers.txt", "1 2 3")
    site.write(
        "model.py",
        """
        import os
        import numpy
        from lib.helper import FACTOR

        def total():
            return {"total": FACTOR * numpy.loadtxt("data/numbers.txt").sum(), "folder": os.getcwd()}
        """,
    )
    result = json.loads(site("submit", "model.py:total").stdout)
    assert result["total"] == 12
    assert result["folder"] == str(site.folder)

    site.write("lib/helper.py", "FACTOR = 3")
    site.write("data/numbers.txt", "4 5 6")
    assert json.loads(site("submit", "model.py:total").stdout)["total"] == 45


def test_the_outputs_of_commands_come_back(site):
    site.write(".gitignore", "in/\nout/\n")
    for name in "abc":
        site.write(f"in/{name} 1.txt", f"{name}2\n{name}1\n")
    inputs = [f"in/{name} 1.txt" for name in "abc"]
    site("submit", "--out", "out/{/.}.sorted", "--shell", "sort {} > {out}", ":::", *inputs)
    written = {path.name: path.read_text() for path in (site.folder / "out").iterdir()}
    assert written == {f"{name} 1.sorted": f"{name}1\n{name}2\n" for name in "abc"}


def test_a_large_value_of_a_python_client_goes_from_node_to_node(site):
    site.write("doubling.py", "def double(array): return 2 * array")
    site.write(
        "client.py",
        """
        import sys
        import numpy
        import clusterctl
        from doubling import double

        with clusterctl.connect() as cluster:
            made = cluster.options(on=sys.argv[1]).submit(numpy.arange, 1_000_000)
            doubled = cluster.options(on=sys.argv[2]).submit(double, made)
            print(doubled.result().sum(), *sorted(made.info().nodes))
        """,
    )
    command = [sys.executable, "client.py", *site.names]
    printed = subprocess.check_output(command, cwd=site.folder, env=site.environment, text=True)
    assert printed.split() == ["999999000000", *site.names]


def test_an_output_that_is_left_open_comes_back_whole_or_fails_its_task(site):
    program = """
        import gzip
        kept = []
        def write(name: str):
            kept.append((gzip.open if name.endswith(".gz") else open)(name, "wt"))
            kept[-1].write("row\\n" * 5000)
    """
    site.write("leaving.py", program)
    tasks = site.json("submit", "--out", "{}", "leaving:write", ":::", "rows", "rows.gz", expect=None)
    assert (site.folder / "rows").read_text() == "row\n" * 5000
    if site.hosts and site.hosts.hidden:
        assert "left its output rows.gz open" in tasks[1]["error"]["message"]
    else:
        assert gzip.decompress((site.folder / "rows.gz").read_bytes()) == b"row\n" * 5000
