import os

import pytest

from clusterctl.environments import platforms
from clusterctl.environments.uv import site_in
from clusterctl.launch import agent, wheels
from clusterctl.launch.agent_client import HostInfo
from clusterctl.launch.bundles import RuntimeBundles
from clusterctl.launch.launcher import LaunchError, LaunchStep
from clusterctl.protocol.stored import Platform
from tests.packages import offline, wheel

DEBIAN = Platform("cpython", 12, "", "x86_64", "glibc", "2.36")
MAC = DEBIAN._replace(machine="arm64", libc="macos", release="14.2.1")


@pytest.mark.parametrize(
    ("platform", "tag", "accepted"),
    [
        (DEBIAN, "py2.py3-none-any", True),
        (DEBIAN, "cp312-cp312-manylinux2014_x86_64", True),
        (DEBIAN, "cp36-abi3-manylinux_2_28_x86_64", True),
        (DEBIAN, "cp313-abi3-manylinux_2_28_x86_64", False),
        (DEBIAN, "cp311-cp311-manylinux_2_28_x86_64", False),
        (DEBIAN, "cp312-cp312-manylinux_2_39_x86_64", False),
        (DEBIAN, "cp312-cp312-manylinux_2_28_aarch64", False),
        (DEBIAN, "cp312-cp312-linux_x86_64", True),
        (DEBIAN._replace(minor=13, abi_flags="t"), "cp36-abi3-manylinux_2_28_x86_64", False),
        (DEBIAN._replace(libc="musl", release="1.2"), "cp312-cp312-musllinux_1_1_x86_64", True),
        (MAC, "cp312-abi3-macosx_10_15_universal2", True),
        (MAC, "cp312-cp312-macosx_15_0_arm64", False),
    ],
)
def test_a_platform_accepts_only_the_wheels_that_it_can_load(platform, tag, accepted):
    assert platforms.accepts(platform, tag) is accepted


def test_a_foreign_host_gets_wheels_and_keeps_its_own_numpy(tmp_path):
    available = RuntimeBundles(HostInfo("python3", DEBIAN._replace(machine="s390x"), True, False, "", ""), tmp_path)
    assert [bundle.is_fetched for bundle in available.runtime()] == [True]
    assert available.numpy() == []


def test_wheels_are_fetched_for_the_host_rather_than_for_this_machine(tmp_path, monkeypatch):
    for name, value in offline(index := tmp_path / "index").items():
        monkeypatch.setenv(name, value)
    requires, tag = ["helper; sys_platform == 'darwin'"], "cp312-cp312-macosx_11_0_arm64"
    wheel(index, "tool", tag=tag, scripts=["tool = tool:main"], requires=requires)
    wheel(index, "helper")

    def fetch(name, platform):
        return wheels.fetch(tmp_path / name, lambda uv, target: uv.install(["tool"], target), platform, LaunchStep())

    folder = fetch("mac", MAC)
    assert (site_in(folder) / "helper.py").exists()
    with pytest.raises(LaunchError, match=r"(?s)Python 3\.12 on x86_64.*tool"):
        fetch("debian", DEBIAN)


def test_old_bundles_are_dropped_unless_a_node_runs_from_them(tmp_path):
    names = [f"runtime-{age}" for age in range(agent.KEPT_BUNDLES + 3)]
    for age, name in enumerate([".interrupted", *names]):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (0, 1000 - age))
    (tmp_path / ".arriving").mkdir()
    agent.prune(tmp_path, in_use={names[-1]})
    assert set(os.listdir(tmp_path)) == {".arriving", *names[: agent.KEPT_BUNDLES], names[-1]}
