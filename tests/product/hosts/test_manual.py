"""The four pages that a newcomer starts from, as they are typed, on hosts that have nothing."""

import csv
import re

import pytest

from tests.product.hosts.manual import bash, follow, with_programs


@pytest.fixture
def reader(ssh):
    yield with_programs(ssh)
    ssh.assert_nothing_is_left()


def test_a_training_repository(reader):
    said = bash(reader, follow(reader, "training.md"))
    assert "it diverged" in said and "some tasks failed" in said
    weights = {path.name: float(path.read_text()) for path in (reader.folder / "runs").iterdir()}
    assert weights == pytest.approx({"0.01.txt": 3 * (1 - 0.99**100), "0.1.txt": 3 * (1 - 0.9**100), "5.0.txt": 3})
    with open(reader.folder / "results.csv") as file:
        assert [float(row["loss"]) < 1e-6 for row in csv.DictReader(file)] == [False, True, True]


def test_a_shell_pipeline(reader):
    said = bash(reader, follow(reader, "shell.md"))
    expected = {"sorted/a.txt": "3\n2\n1\n", "in/a.count": "3\n", "in/b.count": "9\n", "total.txt": "12\n"}
    assert {name: (reader.folder / name).read_text() for name in expected} == expected
    assert "1 cached" in said


def test_a_test_suite(reader):
    reader.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Sending those takes long.
    reader.write("sign.py", "def sign(x):\n    if x < 0:\n        return -1\n    return 1\n")
    for name, x in ("low", -1), ("high", 1):
        reader.write(f"tests/test_{name}.py", f"from sign import sign\ndef test_{name}(): assert sign({x}) == {x}\n")
    reader.write("tests/test_none.py", "")
    assert re.search(r"sign.py +4 +0 +100%", bash(reader, follow(reader, "testing.md")))
    assert all(name in (reader.folder / "report.xml").read_text() for name in ('"test_low"', '"test_high"'))


def test_a_python_program(reader):
    assert "[0, 1, 4, 9]\n[('to', 200000)]\n" in bash(reader, follow(reader, "program.md"))
