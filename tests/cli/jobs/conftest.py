import pytest

MODEL = """
    import os, sys, time
    import numpy

    def score(lr: float, seed: int = 0):
        print("scoring", lr, seed)
        if os.path.exists(f"broken-{seed}"):
            raise ValueError(f"seed {seed} diverged")
        with open("ran", "a") as ran:
            print(lr, seed, file=ran)
        return {"loss": lr * seed}

    def same(x):
        return x

    def count(n: int):
        return numpy.arange(n, dtype="float32")

    def total(array):
        return float(array.sum(dtype="float64"))

    def opaque(n: int):
        return {1j: numpy.arange(n)}

    def gated(name: str):
        print("at the gate", name, flush=True)
        open(f"reached-{name}", "w").close()
        while not os.path.exists(name):
            time.sleep(0.01)
        return name
"""


@pytest.fixture
def lab(lab):
    lab.write("model.py", MODEL)
    return lab


@pytest.fixture
def shell(shell):
    shell.write("model.py", MODEL)
    return shell
