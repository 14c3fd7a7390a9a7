"""The real core and journal among model nodes and clients, on a simulated clock and network.

`Simulation` is a cluster to tell stories with. `chaos.run(seed)` makes one up, and checks the promises.
"""

from tests.core.simulation.cluster import Simulation
from tests.core.simulation.scripts import Script

__all__ = ["Script", "Simulation"]
