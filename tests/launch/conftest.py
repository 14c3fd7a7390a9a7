import pytest

from clusterctl.launch.folders import NodeConfig
from clusterctl.launch.launcher import HeadAccess
from tests.sshd import ssh_hosts


@pytest.fixture
def hosts(tmp_path):
    with ssh_hosts(tmp_path / "hosts", 1) as hosts:
        yield hosts


@pytest.fixture
def attachment():
    """For an attach that fails before it needs a head."""
    config = NodeConfig("c1", "host1", 1, None, 60.0, False, "head", "public", "secret", "peer", "peer secret")
    return HeadAccess(config, listen=lambda everywhere: 1, progress=lambda stage: None, replace=False)
