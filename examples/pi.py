"""Estimate pi by throwing darts.

clusterctl run examples/pi.py:estimate 1000000
"""

import random


def estimate(samples: int, seed: int = 0) -> float:
    darts = random.Random(seed)
    hits = sum(darts.random() ** 2 + darts.random() ** 2 <= 1 for _ in range(samples))
    return 4 * hits / samples
