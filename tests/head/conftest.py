import pytest

from tests.core.simulation import Simulation


@pytest.fixture
def sim():
    """Give two hosts with one worker each, and one client."""
    return Simulation(nodes=2, workers=1)
