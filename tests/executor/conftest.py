import pytest

import clusterctl
from tests.gates import Gate


@pytest.fixture
def cluster(lab):
    """A client of the shared cluster: workers 0 and 1 on local1, 2 and 3 on local2."""
    cluster = clusterctl.connect()
    yield cluster
    cluster._session.end()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
