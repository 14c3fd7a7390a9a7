"""`--cache` and `retry` take an earlier result only if what it was made from is the same."""

import os
import shutil

import pytest

COPY = "--out", "out/{/}", "--shell", "cat {} common.txt > {out}; sh tool.sh", ":::", "in/a", "in/b"


@pytest.fixture
def project(lab):
    for name in "in/a", "in/b", "common.txt":
        lab.write(name, name)
    lab.write("tool.sh", "true")
    return lab


def ran(shell, *words):
    """Give the numbers of the tasks that were run, and not taken from an earlier job."""
    ids = [task["id"].split(".") for task in shell.json(*words)]
    latest = shell.json("jobs")[-1]["id"]
    return [int(number) for job, number in ids if int(job) == latest]


def test_the_cache_skips_a_task_until_something_that_it_was_made_from_changes(project):
    def again(*options):
        return ran(project, "submit", "--cache", *options, *COPY)

    assert again() == [1, 2]
    assert "2 done (2 cached)" in project("submit", "--cache", *COPY).stderr
    for name in "in/a", "common.txt", "tool.sh":
        os.utime(project.folder / name)
    assert again() == []
    project.write("in/a", "edit")
    assert again() == [1]
    project.write("out/b", "spoilt")
    assert again() == [2]
    project.write("in/a", "in/a")
    assert again() == [1]  # The first success had this input, but its output has been replaced.
    project.write("lib/unrelated.py", "")
    assert again() == []
    for name in "common.txt", "tool.sh":
        project.write(name, "# changed")
        assert again() == [1, 2]
    assert again("--env", "X=1") == [1, 2]
    assert (project.folder / "out/a").read_text() == "in/a# changed"


def test_the_cache_serves_functions(project):
    project.write("f.py", "def size(path, data): return len(open(path).read() + open(data).read())")
    words = "--data", "data=common.txt", "f:size", ":::", "in/a", "in/b"
    project("submit", "--cache", *words)
    project.write("plot.py", "")
    project.write("in/b", "longer")
    assert ran(project, "submit", "--cache", *words) == [2]
    project.write("common.txt", "other")
    assert ran(project, "submit", "--cache", *words) == [1, 2]
    project.write("f.py", "def size(path, data): return 0")
    assert ran(project, "submit", "--cache", *words) == [1, 2]


def test_the_cache_tells_apart_all_that_could_change_a_result(project):
    project.write("f.py", "import os\ndef f(x=None, d=None): return os.listdir(d or '.') if x in (None, '.') else x")
    project.write("../far/a", "1")
    (link := project.folder / "current").symlink_to("in")

    def relink():
        link.unlink()
        link.symlink_to("../far")

    for words, change in [
        (["--data", "d=current", "f:f"], relink),
        (["f:f", "."], lambda: project.write("new", "")),
        (["--shell", "cat ../far/*"], lambda: project.write("../far/a", "2")),
    ]:
        project("submit", "--cache", *words)
        assert ran(project, "submit", "--cache", *words) == []
        change()
        assert ran(project, "submit", "--cache", *words) == [1], words
    assert [ran(project, "submit", "--cache", "f:f", number) for number in ("1", "1.0")] == [[1], [1]]


def test_retry_comes_after_the_latest_job_of_the_name_that_it_waited_for(project):
    project.write("show.sh", "cat mid")
    first = "submit", "--name", "first-stage", "--out", "mid", "--shell", "cat in/a > {out}"
    project(*first)
    job = project("submit", "--detach", "--after", "first-stage", "--", "sh", "show.sh").stdout.strip()
    project("wait", job)
    project.write("in/a", "edit")
    project(*first)
    assert project("retry", job).stdout == "edit"


def test_the_cache_notices_that_one_match_of_a_glob_has_gone(lab):
    words = "submit", "--cache", "--out", "parts/*", "--shell", "echo > parts/a; echo > parts/b"
    assert [ran(lab, *words), ran(lab, *words)] == [[1], []]
    (lab.folder / "parts/b").unlink()
    assert ran(lab, *words) == [1]


def test_a_cached_pipeline_runs_again_from_the_stage_that_has_changed(project):
    project.write("second.sh", "cat mid")

    def pipeline():
        project("submit", "--cache", "--out", "mid", "--shell", "cat in/a > {out}")
        return ran(project, "submit", "--cache", "--after", "last", "--", "sh", "second.sh")

    assert [pipeline(), pipeline()] == [[1], []]
    project.write("in/a", "edit")
    assert pipeline() == [1]


def test_retry_goes_by_what_a_named_input_was_when_its_task_began(project):
    project.write("a.sh", "true")
    project.write("new/a", "IN/A")
    project.write("new/b", "in/b")
    project("submit", "--", "sh", "-c", 'cat "$0"', ":::", "in/a", "in/b", "a.sh")
    project.write("notes.txt", "")
    assert "changed since the results that are kept: notes.txt" in project("retry", "last").stderr
    (project.folder / "in").rename(project.folder / "old")
    (project.folder / "new").rename(project.folder / "in")
    assert ran(project, "retry", "last") == [1, 2]
    project.write("a.sh", "false")
    assert ran(project, "retry", "last") == [3]


def test_retry_keeps_a_later_stage_whose_inputs_were_made_after_it_was_submitted(project):
    gate = project.folder / "../gate"
    project("submit", "--detach", "--shell", f"until [ -e {gate} ]; do sleep 0.02; done; echo 1 | tee x > y")
    job = project("submit", "--detach", "--after", "last", "--", "cat", ":::", "x", "y").stdout.strip()
    gate.touch()
    project("wait", job)
    project.write("y", "2")
    assert ran(project, "retry", job) == [2]


def test_retry_runs_a_task_again_for_its_inputs_and_variables_but_not_for_its_code(project):
    project("submit", *COPY)
    project.write("in/b", "edit")
    assert ran(project, "retry", "last") == [2]
    project.write("tool.sh", "# changed")
    assert "code or variables have changed" in project("retry", "last").stderr
    assert ran(project, "retry", "last") == []
    assert ran(project, "retry", "last", "--env", "X=1") == [1, 2]
    project.write("common.txt", "edit")
    assert ran(project, "retry", "last") == [1, 2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data images -- true", "needs a name and a path"),
        ("--data a=missing -- ls {a}", "there is no file or folder"),
        ("--data a=in -- ls", "the command does not use it"),
        ("--data a=in --grid a=1,2 -- ls {a}", "a column of that name"),
        ("--data a=in math:sqrt 4", "has no parameter a"),
        ("--checkpoint /tmp/c -- true", "within the project"),
        ("--checkpoint c -- echo ::: 1 2", "would both write"),
        ("--checkpoint a --checkpoint b -- true", "has only one"),
        ("--checkpoint c*.pt -- true", "it is the glob"),
        ("--checkpoint-every 1s -- true", "has no --checkpoint"),
        ("--after nosuch -- true", "no job named nosuch"),
        ("--cache --all-nodes -- true", "excludes --cache"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(project, words, message):
    assert message in project("submit", *words.split(), expect=2).stderr


def test_a_retry_keeps_a_result_only_if_its_into_folder_is_the_same_and_still_there(lab):
    lab.write("rows", "a\nb\n")
    assert ran(lab, "submit", "--each", "rows", "--into", "runs/{#}", "--shell", "echo {} > result") == [1, 2]
    assert ran(lab, "retry", "last") == []
    shutil.rmtree(lab.folder / "runs/1")
    assert ran(lab, "retry", "last") == [1]
    lab.write("rows", "b\na\n")
    assert ran(lab, "retry", "last") == [1, 2]
    assert (lab.folder / "runs/1/result").read_text() == "b\n"
