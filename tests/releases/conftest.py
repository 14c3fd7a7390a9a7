import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.servers import required, unavailable

RELEASE = "2c7aa21"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Return a folder with the files of release 0.1.0, from the repository's own history. Do not change them."""
    git = subprocess.run([required("git"), "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True)
    if git.returncode:
        unavailable(f"the history lacks commit {RELEASE}: {git.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(git.stdout)) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder)
    return folder
