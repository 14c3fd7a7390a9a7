"""A job gives on other nodes what it gives in its submitter's environment."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from uv import find_uv_bin

from clusterctl.launch.folders import NodeFolder
from tests.packages import Venv, offline, wheel
from tests.servers import unavailable, wait_until


@pytest.fixture
def user_on(project_on):
    """Give a project on a running cluster, with an environment of its own that the cluster was not started from."""

    def user(place="bare", tools=True):
        site = project_on(place)
        site.venv = Venv(site.folder.parent, tools)
        site.environment = site.environment | site.venv.variables
        site.command = [str(site.venv.python), "-m", "clusterctl"] if tools else site.command
        return site

    return user


def locally(site, *words):
    return subprocess.check_output(words, cwd=site.folder, env=site.environment, text=True)


def client(site, program):
    script = site.write("client.py", "import clusterctl\ncluster = clusterctl.connect()\n" + textwrap.dedent(program))
    return locally(site, site.venv.python, script)


def unique(name):
    """A module that no host has been sent by an earlier test."""
    return {f"{name}.py": f"# {os.urandom(8).hex()}\ndef version(): return '1.0'\n"}


@pytest.mark.parametrize(
    ("place", "layout"), [("local", "src"), ("bare", "src"), ("bare", "mapped"), ("bare", "apart")]
)
def test_an_editable_project_runs_as_it_does_here(user_on, place, layout):
    site = user_on(place)
    source = {"src": "src", "mapped": "python", "apart": "../library/src"}[layout]
    site.write(f"{source}/churn/__init__.py", "")
    site.write(f"{source}/churn/weights.txt", "42")
    code = """
        import builtins, importlib.metadata, importlib.resources, subprocess, sys
        import frames
        def fit():
            weights = (importlib.resources.files("churn") / "weights.txt").read_text()
            child = subprocess.check_output([sys.executable, "-c", "import churn, frames; print(1)"], text=True)
            return f"{frames.below()} {weights} {importlib.metadata.version('churn')} {builtins.HOOKED} {child.strip()}"
        def main():
            print(fit())
    """
    folder = site.write(f"{source}/churn/train.py", code).parent.parent.resolve()
    finder = f"""
        import os, sys
        from importlib.machinery import PathFinder
        MAPPING = {{'churn': '{folder}/churn'}}
        class Finder:
            def find_spec(name, *_):
                return PathFinder.find_spec(name, [os.path.dirname(MAPPING[name])]) if name in MAPPING else None
        sys.meta_path.append(Finder)
    """
    mapped = {"__editable__.churn.pth": "import __editable___churn", "__editable___churn.py": textwrap.dedent(finder)}
    hook = mapped if layout == "mapped" else {"_churn.pth": str(folder)}
    site.venv.install_editable("churn", folder.parent, hook, scripts=["churn-train = churn.train:main"])
    site.venv.install("arrays", "3.1")
    files = {"frames.py": "from arrays import version as below", "frames.pth": "import builtins; builtins.HOOKED = 1"}
    site.venv.install("frames", files=files, requires=["arrays"])
    site.write("script.py", "from churn.train import main\nmain()")
    expected = locally(site, "churn-train")
    assert expected == "3.1 42 1.0 1 1\n"
    for words in (["churn.train:fit"], ["--", "python", "script.py"], ["--shell", "true && churn-train | cat"]):
        assert site("submit", *words).stdout == expected
    assert client(site, "from churn.train import fit\nprint(cluster.submit(fit).result())") == expected


def test_each_job_keeps_the_packages_that_it_was_submitted_with(user_on):
    first, second = user_on(), user_on()
    first.venv.install("lib", "1.0")
    second.venv.install("lib", "7.0")
    gate = first.start_gated("host1")
    queued = first("submit", "--detach", "--after", gate, "--", "python", "-c", "import lib; lib.main()").stdout.strip()
    first.venv.install("lib", "2.0")
    assert [site("submit", "lib:version").stdout for site in (first, second)] == ["2.0\n", "7.0\n"]
    first.finish_gated(gate)
    assert first("wait", queued).stdout == "1.0\n"
    [ran_with] = first.json("inspect", queued)[0]["environments"]
    assert (ran_with["sent"]["lib"], ran_with["node"][:4]) == ("1.0", "host")
    assert " lib 1.0" in first("inspect", queued).stdout


def is_on_host(site, files):
    [text] = files.values()
    return subprocess.run(["grep", "-rqF", text.split("\n")[0], site.hosts.home("host1") / ".cache"]).returncode == 0


def test_a_package_travels_when_a_task_first_touches_it_however_that_finds_it(user_on):
    site = user_on(tools=False)
    site.venv.install("plugin", files=(plugin := unique("plugin")), scripts=["tool = plugin:version"])
    site.venv.install("unused", files=(unused := unique("unused")))
    program = "from importlib.metadata import entry_points; [each] = entry_points(name='tool'); print(each.{})"
    words = "submit", "--on", "host1", "--", "python", "-c"
    assert site(*words, program.format("value")).stdout == "plugin:version\n"
    assert not is_on_host(site, plugin)
    assert site(*words, program.format("load()()")).stdout == "1.0\n"
    assert (is_on_host(site, plugin), is_on_host(site, unused)) == (True, False)
    site("submit", "--on", "host1", "--eager", "--", "true")
    assert is_on_host(site, unused)


def test_the_hosts_own_packages_are_hidden_unless_the_job_asks_for_them(user_on, hosts):
    site = user_on(tools=False)
    site.venv.install("theirs", "2.0")
    [packages] = hosts.python.parent.parent.glob("lib/*/site-packages")
    (packages / "theirs.py").write_text("def version(): return 'the host'")
    try:
        words = "--", "python3", "-c", "import theirs; print(theirs.version())"
        assert [site("submit", *flag, *words).stdout for flag in ([], ["--no-sync"])] == ["2.0\n", "the host\n"]
    finally:
        (packages / "theirs.py").unlink()
    assert "No module named 'numpy'" in site("submit", "--", "python", "-c", "import numpy", expect=1).stderr


def test_a_command_may_name_the_projects_environment_without_activating_it(project_on):
    site = project_on("bare")
    (venv := Venv(site.folder.parent, tools=False, prefix=site.folder / ".venv")).install(
        "lib", scripts=["t = lib:main"]
    )
    site.write("main.py", "import lib; lib.main()")
    ways = (
        ".venv/bin/python main.py",
        "source .venv/bin/activate && t",
        "uv run --frozen main.py",
        f"{venv.prefix}/bin/t",
        "sh outer.sh",
    )
    site.write("outer.sh", "sh inner.sh")
    site.write("inner.sh", ". .venv/bin/activate; python main.py")
    assert [site("submit", "--shell", way).stdout for way in ways] == ["1.0\n"] * 5
    assert sorted(os.listdir(site.folder)) == [".venv", "inner.sh", "main.py", "outer.sh"]
    assert not venv.prefix.is_symlink()


def test_uv_run_has_the_packages_that_it_would_install_here_or_says_why_not(project_on, tmp_path):
    site = project_on("bare")
    (wheels := tmp_path / "wheels").mkdir()
    wheel(wheels, "lib", "2.0")
    project = "name = 'p'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['lib']"
    site.write("pyproject.toml", f"[project]\n{project}\n[tool.uv]\nno-index = true\nfind-links = ['{wheels}']")
    site.write("main.py", "import lib; lib.main()")
    site.write("own.py", "# /// script\n# dependencies = []\n# ///")
    path = f"{os.path.dirname(find_uv_bin())}:{site.environment['PATH']}"
    site.environment = site.environment | {"PATH": path, "UV_PYTHON": sys.executable, "UV_NO_CACHE": "1"}
    assert site("submit", "--", "uv", "run", "main.py").stdout == "2.0\n"
    assert "submit -r own.py" in site("submit", "--", "uv", "run", "own.py", expect=2).stderr


def test_uv_run_is_refused_if_the_job_has_another_environment_than_the_projects(user_on):
    (site := user_on(tools=False)).write("pyproject.toml", "")
    assert "the job has another" in site("submit", "--shell", "u=uv; $u run true", expect=2).stderr


def test_a_withheld_variable_that_the_command_uses_is_named_and_thread_limits_give_way(project_on):
    site = project_on("bare")
    site.environment = site.environment | {"SORT_KEY": "name", "OMP_NUM_THREADS": "3"}
    done = site("submit", "--shell", 'echo "$SORT_KEY,$OMP_NUM_THREADS,$MKL_NUM_THREADS"')
    assert (done.stdout, "will not have your SORT_KEY" in done.stderr) == (",3,\n", True)


def test_a_namespace_in_several_editable_parts_and_a_package_under_another_name(user_on):
    site = user_on(tools=False)
    for part in ("io", "fit"):
        site.write(f"../{part}/.gitignore", "_version.py")
        module = site.write(f"../{part}/src/acme/{part}/_version.py", f"NAME = {part!r}").resolve()
        site.venv.install_editable(f"acme_{part}", module.parents[3], {f"{part}.pth": str(module.parents[2])})
    source = site.write("../other/lib/__init__.py", "NAME = 'renamed'").resolve()
    finder = f"""if 1:
        import importlib.util, sys
        class Finder:
            def find_spec(name, *_):
                return importlib.util.spec_from_file_location(name, '{source}') if name == 'renamed' else None
        sys.meta_path.append(Finder)"""
    site.venv.install_editable("renamed", source.parents[1], {"r.pth": "import _finder", "_finder.py": finder})
    program = "import acme.io._version as a, acme.fit._version as b, renamed; print(a.NAME, b.NAME, renamed.NAME)"
    assert site("submit", "--", "python", "-c", program).stdout == "io fit renamed\n"


def test_what_one_job_installs_does_not_reach_another_that_is_running(user_on):
    site = user_on(tools=False)
    site.venv.install("lib")
    site.gate = site.hosts.folder / f"gate-{site.folder.parent.name}"
    script = f"touch up; until [ -e {site.gate} ]; do sleep 0.02; done; python -c 'import lib; lib.main()'"
    job = site("submit", "--detach", "--on", "host1", "--shell", script).stdout.strip()
    wait_until((site.folder / "up").exists)
    site("submit", "--on", "host1", "--", "python", "-c", "import lib, os; os.remove(lib.__file__)")
    site.gate.touch()
    assert site("wait", job).stdout == "1.0\n"


def test_a_program_of_the_users_own_follows(user_on):
    site = user_on(tools=False)
    for folder, name in ("../bin", "factor"), ("tools", "seq"):
        (program := site.write(f"{folder}/{name}", f"#!/bin/sh\necho my {name}")).chmod(0o755)
        site.environment["PATH"] = f"{program.parent.resolve()}:{site.environment['PATH']}"
    assert site("submit", "--shell", "factor 6; seq 2; expr 3").stdout == "my factor\nmy seq\n3\n"
    assert site("submit", "--no-sync", "--shell", "factor 6; seq 2").stdout == "6: 2 3\nmy seq\n"


def test_a_commands_python_is_frozen_but_for_what_the_command_itself_rewrites(project_on):
    site = project_on("local")
    site.write("train.py", "import settings; print('old', settings.RATE)")
    site.write("settings.py", "RATE = 0")
    gate = site.start_gated("local1")
    job = site("submit", "--detach", "--after", gate, "--", "python", "train.py").stdout.strip()
    site.write("train.py", "import settings; print('new', settings.RATE)")
    site.finish_gated(gate)
    assert site("wait", job).stdout == "old 0\n"
    script = "grep -q 5 settings.py || echo 'RATE = 5' >settings.py; python train.py # {}"
    assert site("submit", "-j", "1", "--on", "local1", "--shell", script, ":::", "a", "b").stdout == "new 5\n" * 2


@pytest.mark.parametrize("place", ["local", "bare"])
def test_pythonpath_is_meant_from_the_jobs_folder_and_hides_nothing(user_on, place):
    site = user_on(place)
    site.venv.install("lib")
    site.write("src/mine.py", "import lib, numpy\ndef f(): return lib.version()")
    assert site("submit", "--env", "PYTHONPATH=src", "mine:f").stdout == "1.0\n"
    script = "cd / && python -c 'import mine; print(mine.f())'"
    assert site("submit", "--env", "PYTHONPATH=src", "--shell", script).stdout == "1.0\n"


def test_requirements_belong_to_a_job_a_retry_or_some_calls(user_on):
    site = user_on()
    for version in ("1.0", "2.0"):
        wheel(site.venv.index, "lib", version, scripts=["lib-tool = lib:main"])
        site.write(f"{version}.txt", f"lib=={version}")
    assert site("submit", "-r", "1.0.txt", "--", "lib-tool").stdout == "1.0\n"
    assert site("retry", "last", "--all", "-r", "2.0.txt").stdout == "2.0\n"
    program = """
        def version():
            import lib
            return lib.version()
        with clusterctl.local(workers=1) as private:
            for each, name in (cluster, "1.0.txt"), (private, "2.0.txt"):
                print(each.options(requirements=name).submit(version).result(), each.submit(version).exception().name)
    """
    assert client(site, program) == "1.0 lib\n2.0 lib\n"


def test_what_cannot_be_had_is_named_before_any_task_runs(user_on):
    site = user_on()
    site.write("r.txt", "absent==1.0")
    jobs = len(site.json("jobs"))
    refusal = site("submit", "-r", "r.txt", "--", "true", expect=2).stderr
    assert all(word in refusal for word in ("absent", "host1, host2", "glibc", "Change r.txt"))
    assert len(site.json("jobs")) == jobs


def test_a_notebook_is_followed_as_it_imports_more(user_on):
    site = user_on()
    for name in ("early", "late"):
        site.venv.install(name)
    site.venv.install("things", files={"things.py": "class Thing: size = 3"})
    cells = """
        import clusterctl, importlib
        cluster = clusterctl.connect()
        print(cluster.submit(abs, -1).result())
        import early
        print(cluster.submit(lambda: early.version()).result())
        def inside():
            import late
            return late.version()
        print(cluster.submit(inside).result())
        print(cluster.submit(getattr, importlib.import_module("things").Thing(), "size").result())
    """
    assert locally(site, site.venv.python, "-c", textwrap.dedent(cells)) == "1\n1.0\n1.0\n3\n"


@pytest.mark.parametrize("file", ["lib.py", "other"])
def test_an_environment_that_a_task_has_changed_is_made_afresh(user_on, file):
    site = user_on()
    site.venv.install("lib", files={"lib.py": "WORD = 'old'"})
    program = f"""if 1:
        import lib, os
        folder = os.path.dirname(lib.__file__)
        print(open(lib.__file__).read(), os.path.exists(folder + "/other"))
        open(folder + "/{file}", "w").write("WORD = 'new'")
    """
    said = [site("submit", "--on", "host1", "--", "python", "-c", program).stdout for _ in "12"]
    assert said == ["WORD = 'old' False\n"] * 2


def test_a_jobs_own_path_keeps_its_python(user_on):
    site = user_on()
    site.venv.install("lib")
    assert site("submit", "--env", "PATH=/bin", "--", "python3", "-c", "import lib; lib.main()").stdout == "1.0\n"


def test_the_cache_sees_a_change_in_any_package_that_the_code_may_use(user_on):
    site = user_on("local")
    site.venv.install("high", files={"high.py": "from low import version"}, requires=["low"])
    site.write("work.py", "import high\ndef f(): return high.version()")
    for version, options in ("1.0", []), ("2.10", ["--cache"]), ("3.100", ["--cache"]):
        site.venv.install("low", version)
        assert site("submit", *options, "work.py:f").stdout == f"{version}\n"
    assert site.json("submit", "--cache", "work.py:f")[0]["id"] != f"{site.json('jobs')[-1]['id']}.1"


def test_a_task_that_waits_for_a_package_says_so_and_does_not_time_out(user_on):
    site = user_on(tools=False)
    site.venv.install("lib", files=unique("lib"))
    gate = site.start_gated("host1")
    words = "--on", "host1", "--after", gate, "--timeout", "1s", "--", "python", "-c", "import lib"
    job = site("submit", "--detach", *words).stdout.strip()
    [link] = (
        path for path in site.home.glob("environments/shelf/*/[0-9]*") if path.samefile(site.venv.site / "lib.py")
    )
    os.mkfifo(tree := link.with_name("tree"))  # The head's disk hangs on it.
    site.finish_gated(gate)
    wait_until(lambda: "sending lib 1.0" in site("why", f"{job}.1").stdout)
    wait_until(lambda: site.json("inspect", f"{job}.1")[0]["seconds"] > 1.2)
    tree.write_bytes(b"")
    site("wait", job)


def empty(folder, text):
    """Do as a power cut might to each file that holds that text."""
    paths = [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
    for path in paths:
        os.truncate(path, 0)
    assert paths


def test_a_package_that_was_emptied_is_fetched_again_or_the_job_says_to_submit_again(user_on):
    site = user_on()
    site.venv.install("lib", files=(files := unique("lib")))
    on_host = site.hosts.home("host1") / ".cache/clusterctl/packages"
    words = "--on", "host1", "--", "python", "-c", "import lib; print(lib.version())"
    assert site("submit", *words).stdout == "1.0\n"
    empty(on_host, files["lib.py"])
    site.venv.install("one")  # After a power cut, too, the node would make the environment anew.
    assert site("submit", *words).stdout == "1.0\n"
    gate = site.start_gated("host1")
    site.venv.install("two")
    queued = site("submit", "--detach", "--after", gate, *words).stdout.strip()
    empty(on_host, files["lib.py"])
    (site.venv.site / "lib.py").write_text("def version(): return 'edited'")
    site.finish_gated(gate)
    assert "Submit the job again" in site("wait", queued, expect=None).stderr
    assert site("submit", *words).stdout == "edited\n"


# These have clusters of their own.


def test_clean_frees_packages_once_no_job_waits_for_them(new_site):
    with new_site("local") as site:
        site.environment |= offline(index := site.folder.parent / "index")
        wheel(index, "lib")
        site.write("r.txt", "lib")
        site("up", "-n", "1")
        gate, shelf = site.start_gated("local1"), site.home / "environments/shelf"
        job = site("submit", "--detach", "--no-sync", "-r", "r.txt", "--", "python", "-c", "import lib").stdout.strip()
        site("clean", "--older-than", "0s")
        site.finish_gated(gate)
        site("wait", job)
        site("clean", "--older-than", "0s")
        assert list(shelf.iterdir())  # A job may be about to be submitted with it.
        for path in shelf.iterdir():
            os.utime(path, (0, 1000))
        site("clean")
        assert not list(shelf.iterdir())


def test_a_node_that_joins_later_gets_a_waiting_jobs_packages(ssh):
    venv = Venv(ssh.folder.parent)
    venv.install("lib")
    ssh.environment |= venv.variables
    ssh.command = [str(venv.python), "-m", "clusterctl"]
    ssh("up", "-n", "1")
    ssh.start_gated("local1")
    job = ssh("submit", "--detach", "lib:version").stdout.strip()
    ssh(*ssh.up(count=1))
    assert [(task["value"], task["node"]) for task in ssh.json("wait", job)] == [("1.0", "host1")]


@pytest.mark.parametrize("kind", ["local", "ssh"])
def test_up_with_changed_requirements_takes_effect_under_a_running_task(new_site, kind):
    with new_site(kind) as site:
        site.environment |= offline(index := site.folder.parent / "index")
        for version in ("1.0", "2.0"):
            wheel(index, "lib", version, scripts=["lib-tool = lib:main"])
        site.write("r.txt", "-r base.txt")
        site.write("base.txt", "lib==1.0")
        site(*site.up(count=1, workers=2), "-r", "r.txt")
        job = site.start_gated(site.names[0])
        assert site("submit", "lib:version").stdout == "1.0\n"
        site.write("base.txt", "lib==2.0")
        site("up", "-r", "r.txt")
        assert [site("submit", *words).stdout for words in (["lib:version"], ["--", "lib-tool"])] == ["2.0\n"] * 2
        site.write("other.txt", "lib==3.0")
        assert "lib==3.0" in site("up", "-r", "other.txt", expect=125).stderr
        assert site("submit", "lib:version").stdout == "2.0\n"
        assert site.finish_gated(job) == (site.names[0], 1)


def test_requirements_fail_a_first_up_and_else_are_stored_once_and_outlast_a_node(new_site):
    with new_site("local") as site:
        site.environment |= offline(index := site.folder.parent / "index")
        site.write("r.txt", "lib==1.0")
        index.mkdir(exist_ok=True)
        assert "lib==1.0" in site(*site.up(count=2), "-r", "r.txt", expect=125).stderr
        wheel(index, "lib", "1.0", scripts=["lib-tool = lib:main"])
        site(*site.up(count=2), "-r", "r.txt")
        assert len(list(site.home.glob("environments/checkouts/*/files"))) == 1
        node = NodeFolder(site.clusters()[0].node("local1"), "", "")
        (killed := node.running()).send(signal.SIGKILL)
        wait_until(lambda: node.running() not in (None, killed))
        assert site("submit", "--on", "local1", "--no-sync", "--", "lib-tool").stdout == "1.0\n"


def test_a_host_with_only_a_shell_and_its_tools_is_sent_a_python(ssh, tmp_path):
    for tool in "sh tar cat head tail tr mkdir mv rm uname getconf".split():
        (tmp_path / tool).symlink_to(shutil.which(tool))
    options = "--setup", f"export PATH={tmp_path} XDG_CACHE_HOME={tmp_path}/cache"
    [report] = ssh.json("doctor", "host1", "--ssh-config", str(ssh.hosts.config), *options)
    assert ("`up` sends" in report["checks"][-1]["detail"], (tmp_path / "cache").exists()) == (True, False)
    assert "sending Python" in ssh(*ssh.up(count=1), *options).stderr
    program = "import sqlite3, ssl, sys; print(sys.prefix, bool(ssl.create_default_context().get_ca_certs()))"
    prefix, trusts = ssh("submit", "--no-sync", "--", "python", "-c", program).stdout.split()
    assert (prefix.startswith(f"{tmp_path}/cache/"), trusts) == (True, "True")
    ssh("down")
    assert "sending Python" not in ssh(*ssh.up(count=1), *options).stderr


def test_a_local_nodes_own_python_is_not_shadowed_by_the_heads_packages(new_site, tmp_path):
    """The head's installation is one folder here, as after `pip install`."""
    theirs, ours = Venv(tmp_path / "theirs"), Venv(tmp_path / "ours")
    theirs.install("lib", "2.0")
    ours.install("lib", "1.0")
    shutil.copytree(os.path.dirname(sys.modules["clusterctl"].__file__), ours.site / "clusterctl")
    with new_site("local") as site:
        site.command = [str(ours.python), "-m", "clusterctl"]
        site("up", "-n", "1", "--python", str(theirs.python))
        assert site("submit", "lib:version").stdout == "2.0\n"


def test_packages_are_added_to_the_python_that_a_command_finds_on_the_node(new_site, tmp_path):
    theirs, ours = Venv(tmp_path / "theirs", tools=False), Venv(tmp_path / "ours", tools=False)
    theirs.install("gpu", "7.0")
    ours.install("lib")
    with new_site("local") as site:
        site("up", "-n", "1", "--python", sys.executable, "--setup", f"export PATH={theirs.prefix}/bin:$PATH")
        site.environment |= ours.variables
        assert site("submit", "--", "python", "-c", "import gpu, lib; gpu.main(); lib.main()").stdout == "7.0\n1.0\n"


def test_conda_can_be_activated_under_debians_bashrc(ssh):
    block = "# >>> conda initialize >>>\nconda() { export ACTIVE=$2; }\n# <<< conda initialize <<<\n"
    (bashrc := ssh.hosts.home("host2") / ".bashrc").write_text(f"case $- in *i*) ;; *) return;; esac\n{block}")
    try:
        options = "--hosts", "host2", "--ssh-config", str(ssh.hosts.config), "--setup", "conda activate x"
        assert ssh("run", *options, "--", "printenv", "ACTIVE").stdout == "x\n"
    finally:
        bashrc.unlink()


def test_doctor_fails_a_folder_from_which_nothing_can_run(new_site, tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o noexec none {tmp_path} && exec "$@"', "-"]
    if subprocess.run([*mount, "true"]).returncode:
        unavailable("this machine allows no mount namespaces")
    with new_site("local") as site:
        site.prefix, site.environment["XDG_CACHE_HOME"] = mount, str(tmp_path)
        assert "noexec" in site("doctor", expect=1).stdout


def test_a_command_is_sent_a_library_that_only_the_node_itself_has(user_on):
    program = "import psutil; print(psutil.__version__)"
    site = user_on()
    assert site("submit", "--", "python", "-c", program).stdout == locally(site, "python", "-c", program)
