"""A job has its submitter's variables, as far as they mean anything on its node."""

import os
import signal
import subprocess
import sys

import pytest

from tests.product.hosts.test_remote_head import _cluster, far  # noqa: F401
from tests.servers import wait_until


@pytest.fixture(params=["local", "bare", "far"])
def site(request, project_on):
    site = request.getfixturevalue("far") if request.param == "far" else project_on(request.param)
    site.is_home, site.token = request.param == "local", os.urandom(8).hex()
    site.environment = site.environment | {"SEED": "7", "API_TOKEN": site.token, "BASH_FUNC_mine%%": "() { echo f; }"}
    return site


def has(folder, text):
    return subprocess.run(["grep", "-rqsF", "-D", "skip", "--exclude-dir=runtimes", text, folder]).returncode == 0


def test_settings_follow_and_credentials_stay_on_this_machine(site):
    site.environment |= {"PYTHONHASHSEED": "5", "NOTE": (note := os.urandom(8).hex()), "TZ": "XYZ-3"}
    site.write("m.py", "import os, time\nSEED = os.environ['SEED']\ndef f(): return [SEED, hash('a'), time.tzname[0]]")
    expected = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"], env=site.environment)
    assert site.json("submit", "m:f")[0]["value"] == ["7", int(expected), "XYZ"]
    said = site("submit", "--shell", 'mine; echo "${API_TOKEN:+set}"').stdout
    assert said == ("f\nset\n" if site.is_home else "f\n\n")
    [ran_with] = site.json("inspect", "last")[0]["environments"]
    assert "SEED" in ran_with["followed"] and ("API_TOKEN" in ran_with["withheld"]) != site.is_home
    wait_until(lambda: not has(site.home, note) and not (site.hosts and has(site.hosts.folder, note)))
    assert not has(site.home, site.token)


def test_a_failure_names_a_withheld_variable_and_clean_env_withholds_all_that_are_not_named(site):
    said = site("submit", "--clean-env", "--env", "API_TOKEN", "--shell", 'test "$API_TOKEN" && test "$SEED"', expect=1)
    assert "Your SEED did not follow" in said.stderr
    assert site("submit", "--clean-env", "--shell", 'test -d "$HOME"').returncode == 0


def test_a_call_has_the_variables_of_its_moment_and_its_children_have_them_too(site):
    program = """
        import clusterctl, os
        def parent():
            return clusterctl.connect().submit(os.getenv, "SEED").result()
        with clusterctl.connect() as cluster:
            first = cluster.submit(parent)
            os.environ["SEED"] = "8"
            print(first.result(), cluster.submit(parent).result())
            print(cluster.options(clean_env=True).submit(os.getenv, "SEED").result())
    """
    site.write("client.py", program)
    site.command = [sys.executable]
    assert site("client.py").stdout == "7 8\nNone\n"


def test_a_missing_locale_is_said_once(project_on):
    site = project_on("bare")
    site.environment = site.environment | {"LC_COLLATE": "xx_XX.UTF-8"}
    assert site("submit", "--shell", "echo {}", ":::", "a", "b").stderr.count("xx_XX") == 1


def test_the_cache_tells_one_value_from_another(project_on):
    site = project_on("local")
    for seed in "12":
        site.environment = site.environment | {"SEED": seed}
        assert site("submit", "--cache", "--", "printenv", "SEED").stdout == f"{seed}\n"


def test_a_local_node_forgets_the_variables_of_up_and_a_new_head_knows_the_jobs(new_site):
    with new_site("local") as site:
        site.environment["OLD"] = "yesterday"
        site("up", "-n", "1")
        site.environment["NEW"] = site.environment.pop("OLD")
        gate = site.start_gated("local1")
        job = site("submit", "--detach", "--after", gate, "--shell", 'echo "$OLD,$NEW"').stdout.strip()
        (head := site.clusters()[0].head()).send(signal.SIGKILL)
        wait_until(lambda: site.clusters()[0].head() not in (None, head))
        site.finish_gated(gate)
        assert site("wait", job).stdout == ",yesterday\n"
