"""Outputs that wait at a head elsewhere, and what the laptop remembers of them, outlast an upgrade."""

import copy

from tests.product.hosts.test_remote_head import finished, head_on_host1
from tests.releases.conftest import LAST_RELEASE, package_at


def test_what_the_last_release_left_at_a_head_elsewhere_lands_by_its_rule(ssh, tmp_path):
    with head_on_host1(ssh, can_log_in=True) as up:
        old = copy.copy(ssh)
        old.environment = ssh.environment | {"PYTHONPATH": str(package_at(LAST_RELEASE, tmp_path))}
        old(*[word for word in up if word != "host2"])
        old.write("stale", "before the job\n")
        old("submit", "--out", "landed", "--shell", "echo job > landed")
        old.write("landed", "edited\n")
        job = finished(old, "--out", "{}", "--shell", "echo job > {}", ":::", "stale", "new", "mine")
        old.write("mine", "own\n")
        old("down")

        ssh("results", "1")
        assert f"mine.job{job}" in ssh("wait", job, expect=1).stderr
        assert {path.name: path.read_text() for path in ssh.folder.iterdir()} == {
            **dict.fromkeys(["stale", "new", f"mine.job{job}"], "job\n"),
            "landed": "edited\n",
            "mine": "own\n",
        }
