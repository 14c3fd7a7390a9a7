import compileall
import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.servers import required, unavailable

FIRST_RELEASE, LAST_RELEASE = "2c7aa21", "efe3ffc"


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """A folder with the package of release 0.1.0, from the repository's own history. Do not change it."""
    return package_at(FIRST_RELEASE, tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="session")
def last_release(tmp_path_factory):
    folder = package_at(LAST_RELEASE, tmp_path_factory.mktemp("last"))
    compileall.compile_dir(folder, quiet=1)  # Otherwise each copy would be compiled, and again on its host.
    return folder


def package_at(commit, folder):
    archiving = [required("git"), "archive", commit, "clusterctl"]
    git = subprocess.run(archiving, cwd=Path(__file__).parents[2], capture_output=True)
    if git.returncode:
        unavailable(f"the history lacks commit {commit}: {git.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(git.stdout)) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder)
    return folder
