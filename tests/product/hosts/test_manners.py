"""`up --nice`, and data sets in `--env`."""

import os

import psutil
import pytest

from tests.product.hosts.test_remote_head import head_on_host1

MODEL = """
    import os, pathlib
    WEIGHTS = pathlib.Path(os.environ["HF_HOME"], "weights").read_text()

    def plain():
        return [WEIGHTS, pathlib.Path(os.environ["HF_HOME"], "weights").read_text()]

    def given(hf: str):
        return os.environ["URL"] == f"file://{hf}/weights"

    def parent():
        import clusterctl
        with clusterctl.connect() as cluster:
            return cluster.submit(os.getenv, "HF_HOME").result()
"""


def test_tasks_have_their_nodes_priority_and_the_nodes_keep_their_own(ssh):
    ours = os.getpriority(os.PRIO_PROCESS, 0)
    ssh.write("hosts", "host1 nice=19\nlocal\n")
    ssh.write("clusterctl.toml", "nice = 17")
    ssh("up", "-n", "1", "--hostfile", "hosts", "--ssh-config", str(ssh.hosts.config))
    assert ssh("submit", "--on", "host1", "--", "nice").stdout == "19\n"
    assert ssh("submit", "--on", "local1", "os:nice", "0").stdout == f"{max(17, ours)}\n"
    assert [psutil.Process(pid).nice() for pid in ssh.nodes("pid").values()] == [ours, ours]
    assert "running with --nice 17" in ssh("up", "local", "--nice", "5", expect=2).stderr
    assert "--nice" in ssh("up", "--nice", "20", expect=2).stderr
    ssh.write("hosts", "host1 nice=-1")
    assert "line 1: nice must be" in ssh("up", "--hostfile", "hosts", expect=2).stderr


def with_data(site, folder):
    site.write("model.py", MODEL)
    site.write(f"{folder}/weights", "heavy")
    return "submit", "--data", f"hf={folder}", "--env", "HF_HOME={hf}", "--env", "URL=file://{hf}/weights"


@pytest.mark.parametrize(("place", "folder"), [("local", "../it's"), ("bare", "../it's"), ("bare", "inside")])
def test_a_variable_has_the_place_of_a_data_set(project_on, place, folder):
    site = project_on(place)
    submit = with_data(site, folder)
    assert site(*submit, "--shell", 'cat "$HF_HOME/weights"').stdout == "heavy"
    assert site.json(*submit, "model.py:plain")[0]["value"] == ["heavy", "heavy"]
    assert site.json(*submit, "model.py:given")[0]["value"] is True


def test_a_shell_a_child_and_a_dry_run_have_the_path_at_home(project_on):
    site = project_on("bare")
    submit, home = with_data(site, "../hf"), str(site.folder.parent / "hf")
    assert site.json(*submit, "model.py:parent")[0]["value"] == home
    assert site("shell", "last", stdin=b'echo "$HF_HOME"').stdout.endswith(f"{home}\n")
    assert f"HF_HOME={home} " in site(*submit, "--dry-run", "model.py:plain").stdout


def test_a_module_reads_its_data_set_behind_a_head_elsewhere(ssh):
    with head_on_host1(ssh, can_log_in=True) as up:
        ssh(*(word for word in up if word != "host2"))
        assert ssh.json(*with_data(ssh, "../hf"), "model.py:plain")[0]["value"] == ["heavy", "heavy"]
