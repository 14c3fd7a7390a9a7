import tempfile
from pathlib import Path

import pytest

from tests.product.hosts.sites import Site
from tests.sshd import ssh_hosts


@pytest.fixture(scope="session")
def laptop(tmp_path_factory):
    """A folder that the SSH hosts cannot see."""
    return tmp_path_factory.mktemp("laptop")


@pytest.fixture(scope="session")
def hosts(tmp_path_factory, laptop):
    """Two, which keep their runtime from test to test. Leave them switched on."""
    with ssh_hosts(tmp_path_factory.mktemp("hosts"), 2, hidden=laptop) as hosts:
        (hosts.home("host1") / ".bashrc").write_text("printf 'Welcome!'")
        yield hosts


@pytest.fixture(scope="session")
def new_site(request, laptop):
    return lambda kind: Site(
        Path(tempfile.mkdtemp(dir=laptop)), request.getfixturevalue("hosts") if kind == "ssh" else None
    )


@pytest.fixture
def ssh(new_site):
    with new_site("ssh") as site:
        yield site
