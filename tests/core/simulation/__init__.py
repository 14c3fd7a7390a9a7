"""The real head, links and node controllers run here on a simulated clock, network and disks.

`Simulation` is a cluster to tell stories with. `chaos.run(seed)` makes one up, and checks the promises.
"""

from tests.core.simulation.cluster import Simulation
from tests.core.simulation.scripts import Script

__all__ = ["Script", "Simulation"]
