"""A job can be run again as it was submitted, or says what keeps it from that."""

# ruff: noqa: F811
import subprocess

from tests.product.hosts.test_cache import _cluster, far, site  # noqa: F401
from tests.product.hosts.test_environments import user_on  # noqa: F401


def test_a_result_is_made_again_from_the_jobs_own_code_and_files(site):
    site.write("model.py", "def f(): return open('config').read() + open('ignored').read() + ' old code'")
    for name, text in ("config", "1"), ("ignored", "2"), (".gitignore", "ignored"):
        site.write(name, text)
    job = site.json("submit", "model:f")[0]["id"].split(".")[0]
    again = "retry", job, "--as-submitted", "--all"
    site.write("model.py", "def f(): return 'new code'")
    site.write("notes", "")
    assert site(*again).stdout == "12 old code\n"
    site.write("config", "3")
    if site.hosts:
        assert site(*again).stdout == "12 old code\n"
    else:
        assert "config has changed" in site(*again, expect=2).stderr
    site.write("ignored", "4")
    assert "ignored ha" in site(*again, expect=2).stderr


def test_a_package_that_has_changed_is_named(user_on):
    site = user_on("local")
    site.venv.install("lib", "1.0")
    site("submit", "--", "python", "-c", "import lib")
    site.venv.install("lib", "2.0")
    assert "lib was 1.0 and is 2.0" in site("retry", "last", "--as-submitted", expect=2).stderr


def test_inspect_shows_the_whole_command_and_the_commit(project_on):
    site = project_on("local")
    site.write("file", "")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first && git rev-parse HEAD"
    commit = subprocess.check_output(git, shell=True, cwd=site.folder, text=True).strip()
    words = ["--grid", "n=1,2", "--shell", f"echo {{n}} {'x' * 200} {{1}}", ":::", "a"]
    for has_changes in False, True:
        site("submit", *words)
        [job] = site.json("inspect", "last")
        assert (job["words"], job["commit"], job["has_changes"]) == (words, commit, has_changes)
        site.write("file", "edit")
