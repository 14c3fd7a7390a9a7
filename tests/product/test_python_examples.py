import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pipeline.py", "standard deviation 2.00\nblock 1.1:0 is float64[50000, 8], 3,200,000 bytes on local1\n"),
        ("logistic_regression.py", "4 ranks agree exactly: True\nthey match one process: True\n"),
        ("parameter_server.py", "120 updates gave [2.0, -3.0, 0.5]\n"),
        ("grid_search.py", "best {'C': 1, 'gamma': 0.1} scores 0.98\n"),
    ],
)
def test_an_example_gives_its_result(lab, name, expected):
    script = shutil.copy(EXAMPLES / name, lab.folder)
    assert subprocess.run([sys.executable, script], stdout=subprocess.PIPE, text=True, check=True).stdout == expected
