import pytest

from clusterctl.cli.cluster_request import cluster_request
from clusterctl.cli.shared_flags import UpOptions
from clusterctl.errors import InvalidRequest
from clusterctl.launch.folders import ClusterConfig, ClusterFolder
from clusterctl.protocol.stored import NodeSpec, Settings

LAB1 = NodeSpec("lab1", "ssh", "ada@lab1", workers=2, setup="module load x")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ClusterFolder(tmp_path)


def names(request):
    return [spec.name for spec in request.members]


def test_a_new_cluster_without_hosts_is_this_machine(folder):
    assert cluster_request(folder.config_or_blank(), None, UpOptions()).members == [NodeSpec("local1", "local")]
    assert names(cluster_request(folder.config_or_blank(), None, UpOptions(nodes=2))) == ["local1", "local2"]
    assert names(cluster_request(folder.config_or_blank(), None, UpOptions(nodes=2, slurm=""))) == ["slurm1", "slurm2"]
    assert names(cluster_request(folder.config_or_blank(), ["lab1"], UpOptions(nodes=1))) == ["lab1", "local1"]


def test_what_is_not_given_stays_as_the_cluster_has_it(folder):
    folder.save(ClusterConfig("c", members=[LAB1], settings=Settings(dead_after=3.0)))
    request = cluster_request(folder.config_or_blank(), None, UpOptions(workers=4, start_timeout="1m"))
    assert request.members == [LAB1._replace(workers=4)]
    assert request.settings == Settings(start_timeout=60.0, dead_after=3.0)
    assert cluster_request(folder.config_or_blank(), ["lab1", "lab2"], UpOptions()).members == [
        LAB1,
        NodeSpec("lab2", "ssh", "lab2"),
    ]
    assert names(cluster_request(folder.config_or_blank(), None, UpOptions(slurm="-p short"))) == ["slurm1"]


def test_paths_on_this_machine_become_absolute(folder):
    (folder.path / "needs.txt").touch()
    remote, local = cluster_request(
        folder.config_or_blank(), ["lab1", "local"], UpOptions(requirements="needs.txt", python="env/python")
    ).members
    assert remote.requirements == str(folder.path / "needs.txt")
    assert (remote.python, local.python) == ("env/python", str(folder.path / "env/python"))


@pytest.mark.parametrize(
    ("hosts", "options", "message"),
    [
        (["lab1"], UpOptions(slurm="-p short"), "--slurm chooses the hosts"),
        (["lab1"], UpOptions(min_nodes=2), "more than the 1 node named"),
        (["lab1"], UpOptions(ssh_config="absent"), "--ssh-config: there is no file absent"),
        (["lab1"], UpOptions(hostfile="hosts"), "lab1 is named twice"),
        (["slurm1"], UpOptions(), "already has a slurm node named slurm1"),
    ],
)
def test_contradictions_are_refused(folder, hosts, options, message):
    folder.save(ClusterConfig("c", members=[NodeSpec("slurm1", "slurm", slurm="")]))
    (folder.path / "hosts").write_text("lab1 workers=3\n")
    with pytest.raises(InvalidRequest, match=message):
        cluster_request(folder.config_or_blank(), hosts, options)


def test_a_new_cluster_in_an_allocation_has_its_machines_unless_srun_has_started_the_command(monkeypatch):
    def nodes(**options):
        return names(cluster_request(ClusterConfig(""), None, UpOptions(**options)))

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "cn[08-09,11],gpu1")
    assert nodes() == nodes(head_address="10.0.0.1") == ["cn08", "cn09", "cn11", "gpu1"]
    assert (nodes(nodes=1), nodes(slurm="")) == (["local1"], ["slurm1"])
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert nodes() == ["local1"]
