"""A parameter sweep over a function that knows nothing of clusterctl.

clusterctl run examples/sweep/model.py:simulate --each examples/sweep/params.csv --grid seed=1..3 -o results.csv
"""

import random


def simulate(contacts: float, recovery_days: float, seed: int = 0, people: int = 2000) -> dict[str, float]:
    """An epidemic that starts with ten cases, a day at a time."""
    chance = random.Random(seed).random
    susceptible, sick, peak, days = people - 10, 10, 10, 0
    while sick:
        risk = 1 - (1 - contacts / people) ** sick
        infected = sum(chance() < risk for _ in range(susceptible))
        recovered = sum(chance() < 1 / recovery_days for _ in range(sick))
        susceptible, sick = susceptible - infected, sick + infected - recovered
        peak, days = max(peak, sick), days + 1
    return {"peak": peak, "days": days, "ever_sick": people - susceptible}
