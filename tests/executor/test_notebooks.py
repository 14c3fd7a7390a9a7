"""A real Jupyter kernel uses a cluster, is interrupted, and is restarted."""

import pytest
from jupyter_client.manager import start_new_kernel

from tests.servers import wait_until


@pytest.fixture
def kernel(lab, tmp_path, monkeypatch):
    for name in "JUPYTER_RUNTIME_DIR", "IPYTHONDIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    manager, client = start_new_kernel(cwd=lab.folder)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def shown(client, cell):
    messages = []
    reply = client.execute_interactive(cell, timeout=60, output_hook=messages.append)
    assert reply["content"]["status"] == "ok", reply["content"]
    return next((each["content"]["data"] for each in messages if each["msg_type"] == "execute_result"), None)


def test_a_notebook_shows_awaits_interrupts_and_finds_its_values_again(kernel, lab):
    manager, client = kernel
    begin = "import time, clusterctl; cluster = clusterctl.connect()"
    assert "local2" in shown(client, f"{begin}; cluster")["text/html"]
    page = shown(client, "best = cluster.submit(str, '<b>').keep('in-notebook'); await best; best")["text/html"]
    assert "ready" in page and "&lt;b&gt;" in page
    for items in "[600] * 8", "[600] * 800":
        client.execute(f"list(cluster.map(time.sleep, {items}))", stop_on_error=False)
        wait_until(lambda: lab.json("tasks", "--running", str(lab.json("jobs")[-2]["id"]))[3:])
        manager.interrupt_kernel()
        assert shown(client, "cluster.gather(cluster.run_on_all(int))")["text/plain"] == "[0, 0, 0, 0]"
    manager.restart_kernel(now=True)
    client.wait_for_ready(60)
    assert shown(client, f"{begin}; cluster.handle('in-notebook').result()")["text/plain"] == "'<b>'"
