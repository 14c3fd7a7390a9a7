"""A pipeline whose large arrays stay on the workers. Only the last, small result comes back.

python examples/pipeline.py
"""

import numpy as np

import clusterctl


def load(seed, rows=50_000):
    return np.random.default_rng(seed).normal(loc=5, scale=2, size=(rows, 8))


def column_means(blocks):
    return np.mean([block.mean(axis=0) for block in blocks], axis=0)


def squared_deviations(block, means):
    return ((block - means) ** 2).mean(axis=0)


with clusterctl.local(workers=2) as cluster:
    blocks = [cluster.submit(load, seed) for seed in range(8)]
    means = cluster.submit(column_means, blocks)  # Handles become values, also inside a list.
    variances = [cluster.submit(squared_deviations, block, means) for block in blocks]
    deviation = cluster.submit(lambda parts: float(np.sqrt(np.mean(parts))), variances)

    print(f"standard deviation {deviation.result():.2f}")
    info = blocks[0].info()
    print(f"block {info.id} is {info.dtype}{list(info.shape)}, {info.bytes:,} bytes on {', '.join(info.nodes)}")
