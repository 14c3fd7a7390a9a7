"""These helpers run an earlier release beside today's code, on one project and one state folder."""

import json
import subprocess
import sys
import textwrap

from tests.shell import Shell

MODEL = """
    import os
    import numpy

    def score(rate: float):
        print("scoring", rate)
        if os.path.exists(f"broken-{rate}"):
            raise ValueError(f"{rate} diverged")
        return {"inverse": 1 / rate}

    def noise(count: int):
        return numpy.random.default_rng().random(count)  # A second run would give another value.

    def total(array):
        return float(array.sum())
"""


def shell_of(installation, shell):
    """Return a shell like that one, in which `clusterctl` is the package in that folder."""
    other = Shell(shell.folder, shell.home)
    other.environment["PYTHONPATH"] = str(installation)
    assert python(other, "print(json.dumps(clusterctl.__file__))") == str(installation / "clusterctl/__init__.py")
    return other


def python(shell, program):
    """Run a program that has imported `clusterctl`, and return the JSON that it prints."""
    source = f"import json, pickle, clusterctl\n{textwrap.dedent(program)}"
    done = subprocess.run([sys.executable, "-c", source], cwd=shell.folder, env=shell.environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)
