import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.servers import required, unavailable

RELEASE, SECOND_RELEASE = "2c7aa21", "7260db9"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Return a folder with the files of release 0.1.0, from the repository's own history. Do not change them."""
    return files_at(RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture
def second_release(tmp_path):
    return files_at(SECOND_RELEASE, tmp_path / "second", "clusterctl")


def files_at(commit, folder, *paths):
    archiving = [required("git"), "archive", commit, *paths]
    git = subprocess.run(archiving, cwd=Path(__file__).parents[2], capture_output=True)
    if git.returncode:
        unavailable(f"the history lacks commit {commit}: {git.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(git.stdout)) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder)
    return folder
