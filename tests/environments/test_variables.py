"""Which variables follow a job, and what a node makes of them."""

import pytest

from clusterctl.environments.variables import BEFORE_SETUP, PATHS, SYSTEM_ZONE, for_hosts
from clusterctl.node.variables import NodeVariables, Situation, lacking_locales

HOST = Situation(is_home=False, is_away=False, tops=["/laptop/project"], places=[("/laptop/env", "/usr")])


@pytest.mark.parametrize(
    "entry",
    [
        *("SEED=7", "MAX_TOKENS=4096", "TOKENIZERS_PARALLELISM=x", "GIT_AUTHOR_NAME=Ada", "PASS=2", "KEYBOARD=us"),
        *(
            "LC_COLLATE=C",
            "REPO=ssh://git@example.org/a",
            "MODEL=hf_small_model_for_testing",
            "BASH_FUNC_key%%=() { :; }",
        ),
    ],
)
def test_a_setting_follows_to_a_host(entry):
    assert for_hosts([entry]) == (entry,)


@pytest.mark.parametrize(
    "entry",
    [
        *("HOME=/a", "SSH_AUTH_SOCK=/a", "CUDA_VISIBLE_DEVICES=1", "https_proxy=a", "SLURM_JOB_ID=1", "TMPDIR=/a"),
        *("HF_TOKEN=abc", "PGPASSWORD=1234", "AWS_SECRET_ACCESS_KEY=abc", "wandb_api_key=abc", "DB_PASS=hunter2"),
        *("DATABASE_URL=postgres://ada:hunter2@db/x", "GH=ghp_" + "A1" * 18, "CONNECT=host=db password=hunter2"),
        "PEM=-----BEGIN RSA PRIVATE KEY-----",
    ],
)
def test_a_credential_or_what_describes_the_machine_stays(entry):
    assert for_hosts([entry]) == (entry.partition("=")[0],)


def test_a_path_follows_if_it_leads_somewhere_on_the_host():
    paths = {"A": "/laptop/project/data", "B": "/laptop/env/share", "C": "/etc", "D": "/laptop/cache"}
    inherited = [*(f"{name}={path}" for name, path in paths.items()), "E=/api/v1", f"{PATHS}=A B C D"]
    composed = NodeVariables({"D": "/hosts"}, stale=False).compose(inherited, HOST)
    assert composed.variables == paths | {"B": "/usr/share", "D": "/hosts", "E": "/api/v1"}
    assert composed.withheld == ["D"]


def test_what_the_setup_has_set_wins_and_its_folders_lead():
    own = {BEFORE_SETUP: "PATH=/bin\nSAME=login", "PATH": "/module/bin:/bin", "MODE": "setup", "SAME": "login"}
    inherited = ["MODE=mine", "SAME=mine", "PATH=/laptop/project/bin:/laptop/absent:/usr/local/bin"]
    variables = NodeVariables(own, stale=False).compose(inherited, HOST).variables
    assert variables == {"PATH": "/module/bin:/laptop/project/bin:/bin", "MODE": "setup", "SAME": "mine"}


def test_a_node_keeps_its_logins_variables_but_not_those_of_the_shell_that_started_it():
    own = {"HOME": "/node", "SEED": "1", "LC_ALL": "POSIX"}
    kept = [set(NodeVariables(own, stale).compose(["HOME", "A=1"], HOST).variables) for stale in (False, True)]
    assert kept == [{"HOME", "SEED", "A"}, {"HOME", "A"}]


def test_a_locale_or_zone_that_the_host_lacks_is_named_and_replaced():
    inherited = ["LANG=xx_XX.UTF-8", "LC_TIME=C", f"{SYSTEM_ZONE}=Mars/Olympus"]
    assert lacking_locales([*inherited, "TZ=CET-1CEST"]) == ["Mars/Olympus", "xx_XX.UTF-8"]
    variables = NodeVariables({}, stale=False).compose(inherited, HOST).variables
    assert variables == {"LANG": "C.UTF-8", "LC_TIME": "C", "TZ": "UTC0"}
