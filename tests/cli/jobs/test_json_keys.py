"""Scripts depend on the keys that `--json` prints, so each command's are spelled out here."""

from tests.cli.jobs.reading import detached

ACTIVITY = "node attempts seconds cpu_seconds peak_bytes peak_gpu_bytes progress metrics"
JOB = "id name state tasks what submitted finished cpu_seconds peak_bytes paused priority max_parallel parent"
HANDLE = "id state type dtype shape bytes nodes error"


def has_keys(line, names):
    return sorted(line) == sorted(names.split())


def test_a_task_a_job_and_a_handle_have_these_keys(lab):
    function, command = detached(lab, "model:same", "1"), detached(lab, "--", "true")
    result = f"id state args value handle error {ACTIVITY}"
    inspected = f"id state reason args inputs outputs options last_line handles error history {ACTIVITY}"
    request = "folder words commit has_changes client options variables secrets on_done requirements"
    for words, names in [
        (["wait", function], result),
        (["wait", command], f"{result} command exit_code stdout stderr"),
        (["tasks", function], f"id state args exit_code error last_line {ACTIVITY}"),
        (["inspect", f"{function}.1"], f"{inspected} function"),
        (["inspect", f"{command}.1"], f"{inspected} command exit_code"),
        (["jobs", "-n", "1"], JOB),
        (["inspect", function], f"{JOB} {request} environments keeps_results_of error history"),
        (["handles", function], HANDLE),
        (["inspect", f"{function}.1:0"], f"{HANDLE} task producer inputs held_by preview history"),
    ]:
        [line] = lab.json(*words)
        assert has_keys(line, names), (words, line)


def test_a_cluster_and_a_node_have_these_keys(lab):
    [status] = lab.json("status")
    node = status["nodes"][0]
    shared = "name kind labels state reason pid python restarts cards workers"
    assert has_keys(status, "cluster state head ring tasks tasks_per_second limits nodes jobs")
    assert has_keys(node, f"{shared} only_up_restarts link cpu memory gpus")
    assert has_keys(node["workers"][0], "index pid task")
    assert has_keys(lab.json("inspect", node["name"])[0], f"{shared} log history")
    assert has_keys(lab.json("inspect", "head")[0], "name state reason pid limits log history")
