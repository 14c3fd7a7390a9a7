"""Fit a small network to a noisy wave, and report its loss at every step.

clusterctl submit --detach examples/training.py:fit --grid lr=0.02,0.1,5 --grid width=16,64
clusterctl status --watch
"""

import numpy as np

import clusterctl


def fit(lr: float, width: int = 32, epochs: int = 100) -> dict[str, float]:
    random = np.random.default_rng(0)
    x = random.uniform(-3, 3, (200_000, 1))
    y = np.sin(2 * x) + random.normal(0, 0.1, x.shape)
    inner, bias, outer = random.normal(0, 1, (1, width)), random.normal(0, 1, width), np.zeros((width, 1))
    for epoch in range(epochs):
        for step, rows in enumerate(np.split(random.permutation(len(x)), 1000)):
            hidden = np.tanh(x[rows] @ inner + bias)
            error = hidden @ outer - y[rows]
            if (loss := float(np.mean(error**2))) > 1e6:
                raise FloatingPointError(f"the loss diverged in epoch {epoch + 1}")
            slope = error @ outer.T * (1 - hidden**2) / len(rows)
            outer -= lr * hidden.T @ error / len(rows)
            inner -= lr * x[rows].T @ slope
            bias -= lr * slope.sum(axis=0)
            clusterctl.report(progress=(epoch + (step + 1) / 1000) / epochs, loss=loss, norm=np.linalg.norm(outer))
        print(f"epoch {epoch + 1}/{epochs}: loss {loss:.4f}")
    return {"loss": loss}
