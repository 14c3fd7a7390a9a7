"""An asynchronous parameter server, which finishes although a node that computes gradients is killed.

python examples/parameter_server.py
"""

import os
import signal

import numpy as np

import clusterctl

TRUTH = np.array([2.0, -3.0, 0.5])
ROUNDS, BATCHES = 20, 6


class Server:
    def __init__(self):
        self.weights = np.zeros(len(TRUTH))
        self.updates = 0

    def read(self):
        return self.weights

    def apply(self, gradient):
        self.weights = self.weights - 0.05 * gradient
        self.updates += 1


def gradient(weights, seed):
    here = clusterctl.context()
    if seed == 40 and here.attempt == 1:
        os.kill(os.getppid(), signal.SIGKILL)  # This task's node, and the task with it.
        signal.pause()
    x = np.random.default_rng(seed).normal(size=(256, len(TRUTH)))
    return 2 * x.T @ (x @ (weights - TRUTH)) / len(x)


with clusterctl.local(workers=2, nodes=2) as cluster:
    server = cluster.options(resident=True, on="local1").submit(Server)
    helpers = cluster.options(on="local2")
    for round in range(ROUNDS):
        # Each gradient is applied when it arrives, to weights that others may have moved meanwhile.
        for seed in range(round * BATCHES, (round + 1) * BATCHES):
            weights = cluster.schedule(Server.read, (server,))
            cluster.schedule(Server.apply, (server, helpers.schedule(gradient, (weights, seed))))
        cluster.join()
    final = server.result()

print(f"{final.updates} updates gave {final.weights.round(2).tolist()}")
