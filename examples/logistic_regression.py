"""Data-parallel logistic regression: each worker keeps a shard, and the gradients meet in an all-reduce.

python examples/logistic_regression.py
"""

import numpy as np

import clusterctl

ROWS, FEATURES, STEPS, RATE = 6000, 10, 100, 1.0


def dataset():
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, FEATURES))
    return x, x @ np.arange(FEATURES) + random.normal(size=ROWS) > 0


def shard():
    here = clusterctl.context()
    return [whole[here.rank :: here.size] for whole in dataset()]


def train(data, combine):
    x, y = data
    weights = np.zeros(FEATURES)
    for _ in range(STEPS):
        weights -= RATE * combine(x.T @ (1 / (1 + np.exp(-x @ weights)) - y)) / ROWS
    return weights


with clusterctl.local(workers=2, nodes=2) as cluster:
    shards = cluster.per_worker(shard)
    weights = cluster.gather(cluster.run_on_all(train, shards, clusterctl.all_reduce))

alone = train(dataset(), lambda gradient: gradient)
print(f"{len(weights)} ranks agree exactly: {all((each == weights[0]).all() for each in weights)}")
print(f"they match one process: {np.allclose(weights[0], alone, rtol=0, atol=1e-10)}")
