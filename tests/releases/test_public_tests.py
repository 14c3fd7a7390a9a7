"""The public tests of release 0.1.0 pass against today's code, as they stand in history, with today's harness.

Most of them are still in today's suite word for word, so only those that are not are run again here. Set
ALL_RELEASE_TESTS=1 to run them all, which takes about three minutes more.
"""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HARNESS = ["*.py", "client/conftest.py", "releases/private_names.py"]
# The release's other files are unit tests of private modules, except product/test_drills.py, whose every test speaks
# the private protocol. Each group shares one run of pytest, and so one cluster.
GROUPS = {
    "program": ["cli/test_app.py", "cli/test_completion.py", "cli/jobs/test_usage.py", "cli/jobs/test_values.py"],
    "tasks": ["cli/jobs/test_one_task.py", "cli/jobs/test_many_tasks.py"],
    "lifetimes": ["cli/jobs/test_lifetimes.py", "cli/jobs/test_surroundings.py"],
    "calls": ["client/test_futures.py", "client/test_values.py", "client/test_coordination.py"],
    "scripts": ["client/test_scripts.py", "client/test_robustness.py"],
    "ecosystem": ["client/test_ecosystem.py", "product/test_python_examples.py"],
    "hardships": ["product/test_hardships.py", "product/test_upkeep.py", "product/hosts/test_status.py"],
    "hosts": ["product/hosts/test_lifecycle.py", "product/hosts/test_work.py", "product/hosts/test_security.py"],
    "ssh": ["product/hosts/test_ssh.py"],
    "slurm": ["product/hosts/test_slurm.py"],
}
# Each of these uses the private name beside it. None is excluded for a result that has been corrected since.
EXCLUDED = {
    "test_negative_numbers_are_arguments_unless_they_are_options": "cli.parsing",
    "test_a_command_and_items_arrive_intact": "cli.parsing",
    "test_words_need_not_be_utf8": "cli.parsing",
    "test_a_mistyped_option_is_an_error": "cli.parsing",
    "test_status_loads_nothing_heavy": "cli.app",
    "test_escapes_are_spelled_out": "cli.terminal",
    "test_tables_line_up_with_wide_characters": "cli.terminal",
    "test_bad_usage_is_refused_with_its_cause": "cli.app",
    "test_a_dry_run_of_commands_needs_no_cluster": "cli.app",
    "test_an_option_among_the_items_is_pointed_out": "cli.app",
    "test_a_glob_that_tasks_share_is_pointed_out": "cli.app",
    "test_any_value_can_be_saved_for_plain_pickle_load": "cli.reporting",
    "test_any_array_can_be_saved_as_npy": "cli.reporting",
    "test_a_value_is_converted_where_nothing_is_lost_and_otherwise_no_file_appears": "cli.reporting",
    "test_keys_that_json_would_merge_make_a_value_opaque": "cli.reporting",
    "test_a_gang_that_ctrl_c_cut_short_does_not_wait_for_its_other_ranks": "Cluster._session",
    "test_collectives_give_every_rank_the_same_bits_and_leave_nothing": "Cluster._session",
    "test_a_joblib_error_or_timeout_stops_what_is_running": "Cluster._session",
    "test_down_gets_past_a_hung_head_and_still_cancels_its_jobs": "client.lifecycle",
    "test_a_malformed_message_costs_only_its_sender_the_connection": "protocol",
    "test_a_value_whose_file_was_removed_is_computed_again": "launch.nodefolder",
    "test_two_who_ask_for_one_stack_are_both_answered": "protocol",
    "test_the_head_listens_only_on_loopback_and_admits_only_its_nodes": "protocol.sockets",
    "test_no_key_is_in_a_command_line_an_environment_or_a_log": "protocol.sockets",
    "test_a_node_admits_only_its_peers": "protocol.sockets",
}
# These allow nothing to be added to what a job prints. Today's suite has each, changed only for that addition.
OUTGROWN = {
    "test_a_line_of_json_has_the_whole_story": "a task's JSON has fields for its usage and metrics",
    "test_a_terminal_gets_a_progress_bar_and_then_an_aligned_table": "a line of usage comes before the summary",
}


def definitions(path):
    """Return a file's functions, classes and constants by name."""
    found = {}
    for node in ast.parse(path.read_text()).body if path.exists() else ():
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = node
    return found


def code_of(test, defined):
    """Return a test's code and that of all in its file that it uses, without comments or layout."""
    code, unvisited = {}, [test]
    while unvisited:
        name = unvisited.pop()
        if name in defined and name not in code:
            code[name] = ast.dump(defined[name])
            unvisited += [getattr(node, "id", None) or getattr(node, "arg", None) for node in ast.walk(defined[name])]
    return code


def to_run(release, file):
    then, today = definitions(release / "tests" / file), definitions(ROOT / "tests" / file)
    public = [name for name in then if name.startswith("test_") and name not in EXCLUDED | OUTGROWN]
    if os.environ.get("ALL_RELEASE_TESTS"):
        return public
    return [name for name in public if code_of(name, then) != code_of(name, today)]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("group", GROUPS)
def test_the_public_tests_of_the_release_pass(release, tmp_path, group):
    tests = [f"tests/{file}::{name}" for file in GROUPS[group] for name in to_run(release, file)]
    if not tests:
        pytest.skip("today's suite has all of these tests unchanged")
    copy = shutil.copytree(release, tmp_path / "release", ignore=shutil.ignore_patterns("clusterctl", "docs"))
    (copy / "tests/releases").mkdir()
    for pattern in HARNESS:
        for path in ROOT.glob(f"tests/{pattern}"):
            shutil.copy(path, copy / path.relative_to(ROOT))
    options = ["-q", "-p", "tests.releases.private_names", f"--basetemp={tmp_path / 'run'}"]
    done = subprocess.run([sys.executable, "-m", "pytest", *options, *tests], cwd=copy, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
