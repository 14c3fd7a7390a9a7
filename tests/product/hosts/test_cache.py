"""`--cache` skips a task exactly when nothing that it looked at has changed, wherever it runs."""

import os
import sys

import pytest

from tests.cli.jobs.test_reuse import ran
from tests.product.hosts.test_remote_head import _cluster, far  # noqa: F401

SCRIPT = """
    cat "$(cat pointer)" data/ignored
    ls parts
    [ -e optional ] && echo there
    [ -s sized ] && echo full
    ./tool
    t=$(mktemp); echo > "$t"; rm "$t"
    mkdir -p made && echo x > made/.partial && mv made/.partial made/file
"""


@pytest.fixture(params=["local", "bare", "a head elsewhere"])
def site(request, project_on):
    return request.getfixturevalue("far") if request.param == "a head elsewhere" else project_on(request.param)


def test_whatever_a_command_has_used_counts_and_nothing_else(site):
    files = {"pointer": "one", "one": "1", ".gitignore": "data", "data/ignored": "a", "parts/a": "", "sized": ""}
    for name, text in files.items():
        site.write(name, text)
    site.write("tool", "#!/bin/sh\necho tool").chmod(0o755)
    words = "submit", "--cache", "--shell", SCRIPT
    first = site(*words).stdout
    site.write("unrelated.py", "")
    os.utime(site.folder / "one")
    again = site(*words)
    assert again.stdout == first and "cached" in again.stderr
    for name, text, why in [
        ("one", "2", "one has changed"),
        ("data/ignored", "b", "data/ignored has changed"),
        ("parts/b", "", "parts has other names in it"),
        ("optional", "", "optional has appeared"),
        ("sized", "x", "sized has changed"),
        ("tool", "#!/bin/sh\necho TOOL", "tool has changed"),
        ("made/file", "y", "its output made/file has changed"),
    ]:
        site.write(name, text)
        site(*words)
        assert why in site("why").stdout
    assert ran(site, *words) == []


def test_one_changed_sample_runs_again_with_the_merge(site):
    for name in "ABC":
        site.write(f"in/{name}", name)
    site.write("merge.py", "import glob\ndef merge(): return [open(p).read() for p in sorted(glob.glob('two/*'))]")

    def pipeline():
        for stage, source in ("one", "in"), ("two", "one"):
            after = ["--after", "last"] * (stage == "two")
            script = f"cat {source}/{{}} > {{out}}"
            site("submit", "--cache", "--detach", *after, "--out", f"{stage}/{{}}", "--shell", script, ":::", *"ABC")
        [merged] = site.json("submit", "--cache", "--after", "last", "merge.py:merge")
        jobs = [str(job["id"]) for job in site.json("jobs")[-3:]]
        own = [[task["id"].split(".") for task in site.json("results", job)] for job in jobs]
        return merged["value"], [[n for its, n in ids if its == job] for job, ids in zip(jobs, own, strict=True)]

    assert pipeline() == (["A", "B", "C"], [["1", "2", "3"], ["1", "2", "3"], ["1"]])
    assert pipeline() == (["A", "B", "C"], [[], [], []])
    site.write("in/B", "b")
    assert pipeline() == (["A", "b", "C"], [["2"], ["2"], ["1"]])


def test_a_module_counts_only_if_it_is_imported_or_looked_for(site):
    site.write("helper.py", "n = 1")
    site.write("main.py", "import helper, json\nprint(helper.n, json.__name__)")
    words = "submit", "--cache", "--", "python3", "main.py"
    assert [site(*words).stdout, site.write("plot.py", "") and ran(site, *words)] == ["1 json\n", []]
    site.write("helper.py", "n = 2")
    assert site(*words).stdout == "2 json\n"
    site.write("json.py", "__name__ = 'mine'")
    assert site(*words).stdout == "2 mine\n"


def test_a_folder_that_a_task_makes_sure_of_and_a_link_on_the_way_count(site):
    for name in "v1/a", "v2/a", "all/a":
        site.write(name, name[:2].ljust(3))
    for name in "v1/a", "v2/a":
        os.utime(site.folder / name, (0, 0))
    (link := site.folder / "now").symlink_to("v1")
    words = "submit", "--cache", "--shell", "mkdir -p all; cat all/* now/a"
    assert site(*words).stdout == "al v1 "
    site.write("all/b", "b ")
    assert site(*words).stdout == "al b v1 "
    link.unlink()
    link.symlink_to("v2")
    assert site("retry", "last").stdout == "al b v2 "


def test_a_secret_counts_and_is_not_recorded(project_on):
    site = project_on("local")
    for value in "made-up-one", "made-up-two":
        assert ran(site, "submit", "--cache", "--secret", f"WORD={value}", "--", "true") == [1]
    assert "the variable WORD has changed" in site("why").stdout
    assert not any(b"made-up-one" in path.read_bytes() for path in site.clusters()[0].path.glob("record*"))


def test_a_task_whose_input_changes_under_it_or_that_has_children_is_never_skipped(project_on):
    site = project_on("local")
    site.write("count", "")
    site.write("m.py", "import clusterctl\ndef f(): return clusterctl.connect().submit(abs, -1).result()")
    for words, why in (
        (["--shell", "cat count; echo >> count"], "count changed while it ran"),
        (["m:f"], "tasks of its own"),
    ):
        site("submit", "--cache", *words)
        site("submit", "--cache", *words)
        assert why in site("why").stdout


def test_a_traced_task_fails_crashes_and_times_out_as_any_other(project_on):
    site = project_on("local")
    site.write("m.py", "import os\ndef crash(): os.abort()\ndef large(): return bytes(1 << 20)")
    assert "SIGABRT" in site("submit", "--cache", "m:crash", expect=1).stderr
    site("submit", "--cache", "--", "sh", "-c", "exit 3", expect=3)
    site("submit", "--cache", "--timeout", "0.3s", "--", "sleep", "600", expect=124)
    site("submit", "--cache", "m:large", "-o", "first.pkl")
    assert "cached" in site("submit", "--cache", "m:large", "-o", "second.pkl").stderr
    assert (site.folder / "first.pkl").read_bytes() == (site.folder / "second.pkl").read_bytes()


def test_a_cached_result_outlasts_the_job_that_made_it(project_on):
    site = project_on("local")
    first = site("submit", "--cache", "--detach", "--", "echo", "made").stdout.strip()
    site("wait", first)
    site("submit", "--cache", "--", "echo", "made")
    site("rm", first)
    assert site("results", "last").stdout == "made\n"


def test_where_nothing_can_be_traced_the_whole_folder_counts(shell):
    refusing = "import clusterctl.base.seccomp as s, os, sys; s.put_on(s.filter_for(m := s.this_machine(), "
    refusing += "[101 if m == 'x86_64' else 117], {}, 0x50001, 0x50001)); os.execv(sys.argv[1], sys.argv[1:])"
    shell.prefix = [sys.executable, "-c", refusing]
    shell("up", "-n", "1")
    shell.write("input", "1")
    words = "submit", "--cache", "--out", "output", "--shell", "cat input > {out}"
    assert [ran(shell, *words), ran(shell, *words)] == [[1], []]
    shell.write("unrelated", "")
    assert [ran(shell, *words), ran(shell, *words)] == [[1], []]
