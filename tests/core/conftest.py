import pytest

from tests.core.simulation import Simulation


@pytest.fixture
def sim():
    """Two hosts, n1 with workers 0 and 1 and n2 with workers 2 and 3, and one client."""
    return Simulation(nodes=2, workers=2)
