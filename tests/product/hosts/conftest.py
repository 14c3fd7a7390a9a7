import contextlib
import copy
import functools
import tempfile
from pathlib import Path

import pytest

from tests.product.hosts.sites import Site
from tests.servers import unavailable
from tests.sshd import ssh_hosts


@pytest.fixture(scope="session")
def laptop(tmp_path_factory):
    """A folder that the SSH hosts cannot see."""
    return tmp_path_factory.mktemp("laptop")


@pytest.fixture(scope="session")
def hosts(tmp_path_factory, laptop, runtimes):
    """Two, which keep their runtime from test to test. Leave them switched on."""
    with ssh_hosts(tmp_path_factory.mktemp("hosts"), 2, hidden=laptop) as hosts:
        hosts.keep_runtimes_in(runtimes)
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


@pytest.fixture(scope="module")
def clusters(new_site):
    """Give the running cluster of a kind, which a module's tests share. It has two nodes of two workers."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def cluster(kind):
            site = stack.enter_context(new_site(kind))
            if site.hosts and not site.hosts.hidden:
                unavailable("hiding a folder from the hosts needs a mount namespace, which needs root")
            site(*site.up(workers=2))
            return site

        yield cluster


@pytest.fixture
def project_on(clusters, laptop, tmp_path):
    """Give a new project on a running cluster whose nodes are "local", or hosts to which it is "shared" or "bare"."""

    def project(place):
        site = copy.copy(clusters("local" if place == "local" else "ssh"))
        site.folder = Path(tempfile.mkdtemp(dir=laptop if place == "bare" else tmp_path), "project")
        site.folder.mkdir()
        site.gate = tmp_path / "gate"
        return site

    return project
