from clusterctl.launch.doctor import examine
from clusterctl.protocol.stored import NodeSpec
from tests.sshd import ssh_hosts

CHECKS = ["login", "python", "packages", "disk", "clock", "gpus", "tunnel", "logout"]


def findings(hosts, **options):
    spec = NodeSpec("host1", "ssh", "host1", ssh_config=str(hosts.config), **options)
    return {finding.check: finding for finding in examine(spec, hosts.folder / "cache")}


def install(hosts, program, output):
    (hosts.python.parent / program).write_text(f"#!/bin/sh\nprintf '{output}'\n")
    (hosts.python.parent / program).chmod(0o755)


def test_a_bare_host_passes_and_is_left_untouched(hosts):
    found = findings(hosts)
    assert list(found) == CHECKS
    assert [found[check].state for check in ("login", "python", "packages", "clock", "tunnel")] == ["ok"] * 5
    assert not (hosts.home("host1") / ".cache/clusterctl").exists()


def test_this_machine_is_checked_without_ssh(tmp_path):
    found = examine(NodeSpec("local1", "local"), tmp_path)
    assert [finding.check for finding in found if finding.state != "failed"] == CHECKS


def test_a_strict_site_gets_warnings(tmp_path):
    with ssh_hosts(tmp_path, 1, AllowTcpForwarding="no") as hosts:
        install(hosts, "busctl", "b true")
        install(hosts, "loginctl", "Linger=no")
        install(hosts, "nvidia-smi", r"Model A\nModel A\n")
        found = findings(hosts)
    assert found["tunnel"].state == found["logout"].state == "warning"
    assert "directly to 127.0.0.1" in found["tunnel"].detail
    assert found["gpus"].detail == "2 x Model A"


def test_the_checks_end_at_a_failure_that_the_rest_depend_on(hosts):
    assert [finding[:2] for finding in findings(hosts, python="python9").values()] == [
        ("login", "ok"),
        ("python", "failed"),
    ]
    hosts.switch_off("host1")
    [login] = findings(hosts).values()
    assert login.state == "failed"
    assert "Connection refused" in login.detail
