"""What is built for hosts that this machine cannot stand in for, and what becomes of a package."""

import errno
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

from clusterctl.data.blobs import BlobDirectory
from clusterctl.environments import platforms
from clusterctl.environments.builder import Unobtainable, build, build_late
from clusterctl.environments.installations import this_interpreter
from clusterctl.environments.shelf import Changed, Shelf
from clusterctl.errors import InvalidRequest
from clusterctl.node.blocks import NodeBlocks
from clusterctl.node.packages import Packages
from clusterctl.node.prefix import Prefix
from clusterctl.protocol.software import FoundTrees
from clusterctl.protocol.stored import SYNC, Environment, Pin, Software, Survey
from clusterctl.shipping.software import SyncOptions, recipe_for
from clusterctl.trees.lent import Lent
from tests.packages import Venv, wheel

HERE = this_interpreter()
ARM = HERE.platform._replace(machine="aarch64" if HERE.platform.machine == "x86_64" else "x86_64")
OLD_GLIBC = HERE.platform._replace(release="2.17")
CP = "cp{0}{1}-cp{0}{1}".format(*sys.version_info)
OURS, ARMS = (f"{CP}-manylinux_2_28_{each.machine}" for each in (HERE.platform, ARM))


def recipe(user, pickles=False, is_command=False, **wishes):
    return recipe_for(user.interpreter(), Environment(str(user.folder)), SyncOptions(**wishes), pickles, is_command)


def cache(user):
    return user.folder.with_name("cache")


def built(user, recipe, platform=HERE.platform, has=(), version=HERE.version, is_home=True):
    """Build for a node with no use for programs, unless it is not at home. The user has chosen one that `has` any."""
    pins = [Pin(*each) for each in has]
    found = Survey(platform, version, (), pins, platforms.system_libraries(), keeps_python=bool(has), is_home=is_home)
    return build(recipe, found, cache(user))


def versions(build):
    return {each.name: each.version for each in build.packages if each.version and each.name != "python-headers"}


def prefix_of(user, build, is_lazy=False):
    """Make a build's prefix as a node does, whose head is the shelf itself."""
    blocks, lent, shelf = (
        NodeBlocks(Mock(), Mock(), Mock(), None, user.folder.with_name("blocks")),
        Lent(),
        Shelf(cache(user)),
    )
    blocks.exchange.lend(lent)

    def ask(question, then):
        then(FoundTrees([shelf.read(name, lent, question.is_outline) for name in question.shelved]))

    packages = Packages(blocks, ask, user.folder.with_name("host"), "cluster", "node")
    prefix = Prefix(user.folder.with_name(os.urandom(4).hex()), None, build, packages, os.defpath)
    prefix.make(is_lazy)
    return prefix


def unpacked(user, build):
    return prefix_of(user, build).path


def test_dependencies_are_those_of_the_host_at_the_submitters_versions(user):
    on_host, here = (f"platform_machine == '{each.machine}'" for each in (ARM, HERE.platform))
    requires = ["fast", f"hostonly>=1; {on_host}", f"hereonly; {here}", "more[x]", "unused; extra == 'tests'", "never"]
    user.install("app", requires=requires)
    user.install("fast", tag=OURS)
    user.install("more", requires=["forx; extra == 'x'"])
    user.install("forx")
    for version in ("1.0", "2.0"):
        wheel(user.index, "fast", version, tag=ARMS, requires=["kernels"], files={"fast.py": "ARM = True"})
        wheel(user.index, "forx", version)
    for name in ("hostonly", "kernels"):
        wheel(user.index, name)
    (user.index / "app-1.0-py3-none-any.whl").unlink()  # A pure package needs no index.
    made = built(user, recipe(user), ARM)
    assert versions(made) == dict.fromkeys(["app", "fast", "hostonly", "kernels", "more", "forx"], "1.0")
    assert (unpacked(user, made) / platforms.site_packages(ARM) / "fast.py").read_text() == "ARM = True"


def test_a_build_spares_the_memo_that_another_submitter_is_writing(user):
    others = BlobDirectory(cache(user) / "builds")
    cache(user).mkdir(mode=0o700, exist_ok=True)
    others.reserve("memo").touch()
    built(user, recipe(user))
    others.add("memo")


def test_a_pin_that_the_hosts_glibc_cannot_have_is_left_out_and_not_replaced(user):
    user.install("fast", "2.0", tag=OURS)
    user.install("other", tag=OURS)
    user.install("plain", tag="py310-none-any")
    for name in ("fast", "other"):
        wheel(user.index, name, "1.0", tag=OURS.replace("2_28", "2_17"))
    made = built(user, recipe(user), OLD_GLIBC)
    assert versions(made) == {"other": "1.0", "plain": "1.0"}
    assert list(made.notices) == [f"fast cannot be had for {OLD_GLIBC}, so tasks there do without"]


def test_a_glibc_that_uv_has_no_name_for_gets_the_wheels_that_it_loads(user):
    for name, needs in ("fits", "2_24"), ("newer", "2_28"):
        user.install(name, tag=OURS)
        wheel(user.index, name, tag=ARMS.replace("2_28", needs))
    assert versions(built(user, recipe(user), ARM._replace(release="2.27"))) == {"fits": "1.0"}


def test_a_fetched_wheel_counts_by_its_name_and_has_its_data_under_the_prefix(user):
    user.install("fast", tag=OURS)
    files = {"fast.py": "", "fast-1.0.data/data/lib/libfast.so": "binary"}
    path = wheel(user.index, "fast", tag=f"{CP}-manylinux2014_sbsa", files=files)
    path.rename(path.with_name(f"fast-1.0-{ARMS}.whl"))
    assert (unpacked(user, built(user, recipe(user), ARM)) / "lib/libfast.so").read_text() == "binary"


@pytest.mark.parametrize("kind", ["uv.lock", "pyproject.toml"])
def test_the_projects_choice_of_index_decides_another_platforms_build(user, kind):
    user.install("torch", "2.0", tag=OURS)
    wheel(user.index, "torch", "2.0", tag=ARMS)
    wheel(user.folder / "cuda", "torch", "2.0+cu126", tag=ARMS, requires=["kernels"])
    wheel(user.index, "kernels")
    (user.folder / "pyproject.toml").write_text(f"""
        [project]
        name = "mine"
        version = "1"
        requires-python = "=={HERE.version}"
        dependencies = ["torch"]
        [tool.uv.sources]
        torch = [{{index = "cuda", marker = "platform_machine == '{ARM.machine}'"}}]
        [[tool.uv.index]]
        name = "cuda"
        url = "cuda"
        format = "flat"
        explicit = true
        [[tool.uv.index]]
        url = "{user.index}"
        format = "flat"
        default = true
    """)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("UV_NO_CONFIG", "PIP_NO_INDEX"):
            patch.delenv(name)
        if kind == "uv.lock":
            subprocess.run([sys.executable, "-m", "uv", "lock", "-q"], check=True)
        text = (user.folder / "pyproject.toml").read_text()
        (user.folder / "pyproject.toml").write_text(f'{text}\n[tool.uv]\nrequired-version = "==0.1.0"')
        assert versions(built(user, recipe(user), ARM)) == {"torch": "2.0+cu126", "kernels": "1.0"}


def test_a_package_is_asked_for_again_once_an_index_may_have_it(user, monkeypatch):
    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        def log_message(self, *_):
            pass

    user.install("fast", tag=OURS)
    assert versions(built(user, recipe(user), ARM)) == {}
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel(user.folder / "other", "fast", tag=ARMS).parent))
    assert versions(built(user, recipe(user), ARM)) == {"fast": "1.0"}
    for name in ("PIP_NO_INDEX", "PIP_FIND_LINKS", "UV_OFFLINE"):
        monkeypatch.delenv(name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        for status in (401, 403, 503):
            (notice,) = built(user, recipe(user), ARM).notices
            assert f"{status} {http.HTTPStatus(status).phrase}" in notice
        server.shutdown()
    assert len(notice.splitlines()) == 2


def test_an_extra_that_is_asked_for_only_on_the_host_is_sent(user):
    user.install("app", requires=["jax", f"jax[cuda]; platform_machine == '{ARM.machine}'"])
    user.install("jax", requires=["plugin; extra == 'cuda'", "removed"])
    for name in ("plugin", "removed"):
        wheel(user.index, name)
    assert set(versions(built(user, recipe(user), ARM))) == {"app", "jax", "plugin"}


def lock_with_indexes(user, text):
    """Lock a project whose pyproject.toml ends so. Its indexes are the usual one, and `cuda` with another torch."""
    user.install("torch", "2.0", tag=OURS)
    wheel(user.index, "torch", "2.0", tag=ARMS)
    for tag in (OURS, ARMS):
        wheel(user.folder / "cuda", "torch", "2.0+cu126", tag=tag)
    (user.folder / "pyproject.toml").write_text(f"""
        tool.uv.index = [
            {{name = "cuda", url = "cuda", format = "flat", explicit = true}},
            {{url = "{user.index}", format = "flat", default = true}},
        ]
        project.name = "mine"
        project.version = "1"
        project.requires-python = "=={HERE.version}"
        {text}
    """)
    subprocess.run([sys.executable, "-m", "uv", "lock", "-q"], check=True, env=os.environ | {"UV_NO_CONFIG": "0"})


def test_a_project_gets_what_it_needs_only_on_the_host_and_is_told_of_an_unsettled_build(user):
    wheel(user.index, "hostonly")
    text = f"""
        project.dependencies = ["hostonly; platform_machine == '{ARM.machine}'"]
        project.optional-dependencies = {{cpu = ["torch"], gpu = ["torch"]}}
        tool.uv.conflicts = [[{{extra = "cpu"}}, {{extra = "gpu"}}]]
        tool.uv.sources.torch = [{{index = "cuda", extra = "gpu"}}]
    """
    lock_with_indexes(user, text)
    made = built(user, recipe(user), ARM)
    assert versions(made) == {"torch": "2.0", "hostonly": "1.0"}
    assert made.notices[0].startswith("uv.lock does not settle the build of torch")


def test_a_lock_decides_for_every_member_of_a_workspace(user):
    (user.folder / "member").mkdir()
    (user.folder / "member/pyproject.toml").write_text(PROJECT.replace("mine", "member").replace("lib<3", "torch"))
    text = f"""
        tool.uv.workspace.members = ["member"]
        tool.uv.sources.torch = [{{index = "cuda", marker = "platform_machine == '{ARM.machine}'"}}]
    """
    lock_with_indexes(user, text)
    assert versions(built(user, recipe(user), ARM)) == {"torch": "2.0+cu126"}


def test_a_pylock_decides_for_its_extras_too(user):
    user.install("fast", tag=OURS)
    path = wheel(user.folder / "private", "fast", tag=ARMS)
    entry = f'name = "fast"\nversion = "1.0"\nmarker = \'"x" in extras\'\nwheels = [{{path = "{path}"}}]'
    (user.folder / "pylock.toml").write_text(f'lock-version = "1.0"\nextras = ["x"]\n[[packages]]\n{entry}')
    assert versions(built(user, recipe(user), ARM)) == {"fast": "1.0"}


def test_a_file_that_the_index_has_lost_costs_no_other_package_and_an_outage_is_met_once(user, monkeypatch):
    class Index(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            asked.append(self.path)
            return self.send_error(503) if is_down else super().send_head()

        def log_message(self, *_):
            pass

    user.install("app", requires=[f"hostonly; platform_machine == '{ARM.machine}'"])
    for name in ("fast", "lost"):
        user.install(name, tag=OURS)
        path = wheel(user.folder / name, name, tag=ARMS)
        path.with_name("index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
    path.unlink()
    for name in ("PIP_NO_INDEX", "PIP_FIND_LINKS", "UV_OFFLINE"):
        monkeypatch.delenv(name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        asked, is_down = [], True
        assert set(versions(built(user, recipe(user), ARM))) == {"app"} and "/hostonly/" not in asked
        is_down = False
        assert set(versions(built(user, recipe(user), ARM))) == {"app", "fast"}
        server.shutdown()


def test_a_wheel_built_here_goes_only_where_its_binaries_load(user):
    tag = f"{CP}-linux_{HERE.platform.machine}"
    user.install("mine", tag=tag, files={"mine.py": "", "_mine.so": b"\0GLIBC_2.25\0"})
    assert versions(built(user, recipe(user))) == {"mine": "1.0"}
    assert built(user, recipe(user), OLD_GLIBC).notices[0].startswith("mine cannot be had")


def test_a_chosen_python_keeps_its_packages_and_is_sent_the_rest(user):
    user.install("theirs", "2.0")
    user.install("app", requires=["theirs"])
    newer = HERE.platform._replace(minor=HERE.platform.minor + 1)
    made = built(user, recipe(user), newer, has=[("theirs", "0.9")], version=f"3.{newer.minor}.0")
    assert (versions(made), made.python) == ({"app": "1.0"}, "")


def test_a_package_that_nodes_have_serves_every_environment_that_has_the_same(user, tmp_path):
    other = Venv(tmp_path / "other", tools=False)
    other.folder = user.folder
    for each in (user, other):
        each.install("lib", scripts=["lib = lib:main"])
    prefix_of(user, built(user, recipe(user)))
    assert prefix_of(user, built(other, recipe(other)), is_lazy=True).is_whole
    (user.site / "lib.py").write_text("EDITED = True")
    os.utime(user.site / "lib.py", (0, (user.site / "lib-1.0.dist-info/RECORD").stat().st_mtime + 1))
    assert not prefix_of(user, built(user, recipe(user)), is_lazy=True).is_whole


def test_a_package_comes_with_those_that_it_requires_and_only_its_metadata_before(user):
    for name, requires in ("app", ["base"]), ("base", []), ("apart", []):
        user.install(name, requires=requires, scripts=[f"{name} = {name}:main"])
    prefix = prefix_of(user, built(user, recipe(user)), is_lazy=True)
    site = prefix.path / platforms.site_packages(HERE.platform)
    prefix.note_made()

    def absent():
        return {path.stem for path in site.glob("*.py") if prefix.package_of(path.stat())}

    assert absent() == {"app", "base", "apart"}
    assert "apart:main" in (site / "apart-1.0.dist-info/entry_points.txt").read_text()
    assert (site / "app.py").stat().st_size == (user.site / "app.py").stat().st_size
    prefix.load(prefix.package_of((program := prefix.path / "bin/app").stat()), bytes(program))
    prefix.check()
    assert (absent(), prefix.is_changed) == ({"apart"}, False)
    assert (site / "base.py").read_text() == (user.site / "base.py").read_text()


def test_a_package_that_comes_late_does_not_undo_what_a_task_has_done_to_it(user):
    user.install("lib", files=dict.fromkeys(("lib/a.py", "lib/new.py", "lib/gone.py", "lib/moved.py"), "old"))
    prefix = prefix_of(user, built(user, recipe(user)), is_lazy=True)
    folder = prefix.path / platforms.site_packages(HERE.platform) / "lib"
    for name in ("new.py", "gone.py"):
        (folder / name).unlink()
    (folder / "new.py").write_text("new")
    moved = (folder / "moved.py").rename(user.folder / "moved.py")
    with pytest.raises(OSError, match=r"moved\.py was moved out of lib"):
        prefix.load(prefix.package_of(moved.stat()), bytes(moved))
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a.py": "old", "new.py": "new"}


def test_the_shelf_outlasts_an_upgrade_and_shows_an_edit(user):
    user.install("lib", "1.0")
    made = built(user, recipe(user))
    user.install("lib", "2.0")
    assert "'1.0'" in (unpacked(user, made) / platforms.site_packages(HERE.platform) / "lib.py").read_text()
    made = built(user, recipe(user))
    (user.site / "lib.py").write_text("edited")
    with pytest.raises(Changed, match=r"lib\.py has changed"):
        unpacked(user, made)


def test_what_no_record_lists_goes_too(user):
    (user.site / "copied").mkdir()
    (user.site / "copied/__init__.py").write_text("by hand")
    (user.site / "native.so").write_text("binary")
    made = built(user, recipe(user), ARM)
    assert (unpacked(user, made) / platforms.site_packages(ARM) / "copied/__init__.py").read_text() == "by hand"
    assert made.notices[0].startswith("native.so cannot be had")


def test_a_program_goes_if_the_host_can_run_it_and_is_otherwise_the_hosts_own(user, monkeypatch, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    for name, text in ("factor", "#!/bin/sh\n. ${0%/*}/helper.sh"), ("seq", "#!/absent/sh"), ("expr", "binary"):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / "helper.sh").write_text("echo mine")
    monkeypatch.setenv("PATH", f"{folder}:{os.defpath}")
    made = built(user, recipe(user, is_command=True), ARM, is_home=False)
    shutil.rmtree(folder)
    path = dict(prefix_of(user, made).places)[str(folder)]
    script = "factor 6; seq 1; seq 1; expr 2"
    done = subprocess.run(
        ["/bin/sh", "-c", script], env={"PATH": f"{path}:{os.defpath}"}, capture_output=True, text=True
    )
    assert done.stdout.split() == ["mine", "1", "1", "2"]
    assert re.findall(r"cannot run your (\w+), so its own is used", done.stderr) == ["seq", "expr"]


def test_a_command_whose_python_cannot_be_had_fails_only_if_it_starts_one(user):
    other = HERE.platform._replace(minor=HERE.platform.minor + 1, libc="musl")
    with pytest.raises(Unobtainable, match="no Python for musl"):
        built(user, recipe(user), other)
    python = unpacked(user, built(user, recipe(user, is_command=True), other)) / "bin/python3"
    done = subprocess.run([python], capture_output=True, text=True)
    assert done.returncode == 127 and "no Python for musl" in done.stderr and "--no-sync" in done.stderr


def test_whatever_changes_in_an_installed_package_is_sent(user):
    def sent():
        prefix = unpacked(user, built(user, recipe(user)))
        files = [*prefix.glob("bin/*"), *prefix.glob("lib/*/site-packages/lib/*")]
        return {path.name: path.read_text() for path in files if path.stem != "__init__"}

    files = {"lib/__init__.py": "", "lib/a.yaml": "old"}
    user.install("lib", files=files | {"lib-1.0.data/scripts/tool": "A"})
    assert sent() == {"a.yaml": "old", "tool": "A"}
    user.install("lib", "0.1")
    user.install("lib", files=files | {"lib-1.0.data/scripts/tool": "B"})
    assert sent() == {"a.yaml": "old", "tool": "B"}
    for name in ("a.yaml", "plugin.py"):
        (user.site / "lib" / name).write_text("new")
        assert sent()[name] == "new"


def test_a_late_node_gets_what_the_others_got(user):
    def late(recipe, change, platform):
        first = built(user, recipe)
        change()
        found = first.survey._replace(platform=platform, libraries=())
        return first, build_late(Software(recipe, [first]), found, cache(user))

    user.install("lib")
    first, second = late(recipe(user), lambda: user.install("lib", "2.0"), HERE.platform)
    assert list(first.packages) == list(second.packages)
    wheel(user.index, "loose", "1.0")
    (path := user.folder / "r.txt").write_text("loose")
    wanted = recipe(user, requirements=str(path))
    assert versions(late(wanted, lambda: wheel(user.index, "loose", "2.0"), ARM)[1])["loose"] == "1.0"
    with pytest.raises(Unobtainable, match=r"other nodes have loose 1\.0, and it could only get 2\.0"):
        late(wanted, (user.index / "loose-1.0-py3-none-any.whl").unlink, OLD_GLIBC)


def test_a_late_node_gets_the_versions_that_were_installed_at_submission(user):
    user.install("lib", "1.0")
    wanted = recipe(user)
    user.install("lib", "2.0")
    assert versions(built(user, wanted)) == {"lib": "1.0"}


def test_the_submitters_python_is_sent_to_a_host_with_another(user):
    newer = HERE.platform._replace(minor=HERE.platform.minor + 1)
    user.install("fast", tag=OURS)
    made = built(user, recipe(user), newer, version=f"3.{newer.minor}.0")
    prefix = unpacked(user, made)
    program = "import fast, sqlite3, ssl, sys; print(sys.prefix, bool(ssl.create_default_context().get_ca_certs()))"
    said = subprocess.check_output([prefix / "bin/python", "-c", program], env={}, text=True)
    assert (made.python, said) == (HERE.version, f"{prefix} True\n")
    zones = subprocess.check_output([prefix / "bin/python", "-c", "import zoneinfo; print(zoneinfo.TZPATH[0])"], env={})
    assert zones.decode() == f"{prefix}/share/zoneinfo\n"
    maps = subprocess.check_output([prefix / "bin/python", "-c", "print(open('/proc/self/maps').read())"], text=True)
    assert f"{HERE.base_prefix}/lib/libpython" not in maps
    include = subprocess.check_output(
        [prefix / "bin/python", "-c", "import sysconfig as s; print(s.get_path('include'))"]
    )
    assert include.startswith(bytes(prefix)) and os.path.exists(include.strip() + b"/Python.h")


def test_a_conda_package_goes_with_its_python_and_libraries(user):
    user.install("fast", tag=f"{CP}-linux_{HERE.platform.machine}")
    (user.site / "fast-1.0.dist-info/INSTALLER").write_text("conda")
    own = [str(path.relative_to(user.prefix)) for path in user.site.rglob("*") if path.is_file()]
    (user.prefix / "conda-meta").mkdir()
    (user.prefix / "lib/libblas.so.3").write_bytes(binary := (bytes(user.prefix) + b"/etc").ljust(260, b"\0") + b"end")
    (user.prefix / "lib/blas.conf").write_text(f"home={user.prefix}/lib")
    (user.prefix / "lib/libblas.so").symlink_to("libblas.so.3")
    for name, depends, files in [
        ("python", ["pip", "__glibc >=2.28,<3"], []),
        ("py-fast", ["python >=3", "blas 3.*"], own),
        ("blas", [], ["lib/libblas.so", "lib/libblas.so.3", "lib/blas.conf"]),
        ("pip", [], []),
    ]:
        record = {"name": name, "version": HERE.version, "depends": depends, "files": files}
        record["paths_data"] = {
            "paths": [{"_path": path, "prefix_placeholder": "/x"} for path in files if "blas" in path]
        }
        record["subdir"] = platforms.conda_name(HERE.platform)
        (user.prefix / f"conda-meta/{name}.json").write_text(json.dumps(record))
    wanted = recipe(user)
    wanted = wanted._replace(interpreter=wanted.interpreter._replace(base_prefix=str(user.prefix)))
    made = built(user, wanted)
    assert set(versions(made)) == {"python", "py-fast", "blas", "pip"}
    prefix = unpacked(user, made)
    assert (prefix / "lib/libblas.so").read_bytes() == (bytes(prefix) + b"/etc").ljust(260, b"\0") + binary[260:]
    assert (prefix / "lib/blas.conf").read_text() == f"home={prefix}/lib"
    wheel(user.index, "fast", tag=OURS.replace("2_28", "2_17"))
    assert versions(built(user, wanted, OLD_GLIBC)) == {"fast": "1.0"}


def test_only_sync_sends_the_very_version_of_python(user):
    older = f"3.{HERE.platform.minor}.99"
    assert [built(user, recipe(user, mode=mode), version=older).python for mode in ("", SYNC)] == ["", HERE.version]


# Requirements.

PROJECT = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["lib<3"]\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("requirements.txt", b"lib<3\n"),
        ("windows.txt", b"\xef\xbb\xbf# Ours\r\nlib<3\r\nclusterctl\r\n"),
        ("powershell.txt", "lib<3\r\n".encode("utf-16")),
        ("pyproject.toml", PROJECT.encode()),
        ("script.py", b'# /// script\n# dependencies = [\n#   "lib<3",\n# ]\n# ///\nimport lib\n'),
        ("uv.lock", None),
        ("pylock.toml", None),
    ],
)
@pytest.mark.parametrize("installed", [False, True])
def test_each_kind_of_requirements_file_is_read(user, name, content, installed):
    for version in ("1.0", "2.0", "3.0"):
        wheel(user.index, "lib", version, requires=["below"])
    wheel(user.index, "below")
    if content is None:
        (user.folder / "pyproject.toml").write_text(PROJECT)
        export = [sys.executable, "-m", "uv", "export", "-q", "--no-emit-project", "--no-index", "-f", user.index]
        subprocess.run([*export, "-o", "pylock.toml"], check=True)
        wheel(user.index, "lib", "2.5")
    else:
        (user.folder / name).write_bytes(content)
    if installed:  # No index is then needed.
        user.install("lib", "2.0", requires=["below"])
        user.install("below")
        for path in user.index.iterdir():
            path.unlink()
        if content is None:  # This is how a lock file names the wheels of a real index.
            lock = user.folder / name
            lock.write_text(
                lock.read_text().replace('path = "', 'url = "file:///').replace("file://", "http://localhost")
            )
            if name == "uv.lock":
                lock.write_text(lock.read_text().replace('.whl"', f'.whl", hash = "sha256:{"0" * 64}"'))
    assert versions(built(user, recipe(user, requirements=str(user.folder / name)))) == {"lib": "2.0", "below": "1.0"}


def test_requirements_keep_the_submitters_versions_or_say_that_they_do_not(user):
    wheel(user.index, "lib", "2.0")
    user.install("lib", "1.0", requires=["more; extra == 'x'"])
    wheel(user.index, "more")
    outcomes = []
    for line in ("lib[x]", "lib>1"):
        (path := user.folder / "r.txt").write_text(line)
        made = built(user, recipe(user, requirements=str(path)))
        outcomes.append((versions(made), list(made.notices)))
    assert outcomes == [({"lib": "1.0", "more": "1.0"}, []), ({"lib": "2.0"}, ["r.txt gives lib 2.0 (1.0 here)"])]


def test_a_locks_groups_and_version_of_python_are_the_hosts(user):
    path = wheel(user.index, "lib")
    packages = (
        f'[[packages]]\nname = "{name}"\nversion = "1.0"\nmarker = \'"{group}" in dependency_groups\'\n'
        f'wheels = [{{path = "{path}"}}]\n'
        for name, group in [("lib", "default"), ("tool", "dev")]
    )
    newer = HERE.platform._replace(minor=HERE.platform.minor + 1)
    start = f'lock-version = "1.0"\nrequires-python = ">=3.{newer.minor}"\ndefault-groups = ["default"]\n'
    (lock := user.folder / "pylock.toml").write_text(start + "".join(packages))
    made = built(user, recipe(user, requirements=str(lock)), newer, version=f"3.{newer.minor}.0")
    assert (versions(made), made.python) == ({"lib": "1.0"}, "")


def test_a_lock_whose_folders_are_not_used_is_resolved_once(user, monkeypatch):
    entry = 'name = "example"\nmarker = \'"dev" in dependency_groups\'\ndirectory = {path = "example"}'
    (lock := user.folder / "pylock.toml").write_text(f"[[packages]]\n{entry}")
    wanted = recipe(user, requirements=str(lock))
    built(user, wanted)
    monkeypatch.setattr(subprocess, "run", None)
    assert versions(built(user, wanted)) == {}


BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy(open("choice").read(), folder).rpartition("/")[2]
"""


def test_requirements_do_not_go_back_to_an_old_version_to_avoid_a_source_archive(user):
    wheel(user.index, "hydra", "0.11")
    wheel(user.index, "hydra", "1.3", requires=["antlr"])
    (source := user.folder / "antlr-1.0").mkdir()
    (source / "backend.py").write_text(BACKEND)
    (source / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    (source / "choice").write_text(str(wheel(user.folder, "antlr")))
    shutil.make_archive(user.index / source.name, "gztar", user.folder, source.name)
    (path := user.folder / "r.txt").write_text("hydra")
    assert versions(built(user, recipe(user, requirements=str(path)), ARM)) == {"hydra": "1.3", "antlr": "1.0"}


@pytest.mark.parametrize(
    ("name", "content"),
    [("r.txt", "./pkg"), ("pylock.toml", '[[packages]]\nname = "pkg"\ndirectory = {path = "pkg"}')],
)
def test_a_folder_is_built_as_it_is_now_and_only_for_hosts_that_can_load_it(user, name, content):
    (package := user.folder / "pkg").mkdir()
    (package / "backend.py").write_text(BACKEND)
    (package / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    (path := user.folder / name).write_text(content)
    for text in ("old", "new"):
        (package / "choice").write_text(str(wheel(user.folder / text, "pkg", files={"pkg.py": text})))
        prefix = unpacked(user, built(user, recipe(user, requirements=str(path)), ARM))
        assert (prefix / platforms.site_packages(ARM) / "pkg.py").read_text() == text
    (package / "choice").write_text(str(wheel(user.folder, "pkg", tag=f"{CP}-linux_{HERE.platform.machine}")))
    with pytest.raises(Unobtainable, match="pkg"):
        built(user, recipe(user, requirements=str(path)), ARM)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.py", "import lib", "no `# /// script` block"),
        ("pyproject.toml", "[project\n", "line 1"),
        ("environment.yml", "", "Activate it"),
    ],
)
def test_a_file_that_holds_no_requirements_is_refused(user, name, text, words):
    (user.folder / name).write_text(text)
    with pytest.raises(InvalidRequest, match=words):
        recipe(user, requirements=str(user.folder / name))


def test_the_password_of_pips_index_is_used_and_goes_nowhere(user, monkeypatch):
    content = wheel(user.folder, "private").read_bytes()

    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = self.headers["Authorization"] == "Basic YWRhOmh1bnRlcjI="
            page = b'<a href="private-1.0-py3-none-any.whl">private-1.0-py3-none-any.whl</a>'
            body = content if self.path.endswith(".whl") else page
            self.send_response(200 if allowed and "private" in self.path else 500 if allowed else 401)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_HEAD(self):
            self.send_error(405)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://ada:hunter2@127.0.0.1:{server.server_port}"
        (settings := user.folder / "pip.conf").write_text(f"[global]\nindex-url = {url}/simple\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        for name in ("PIP_NO_INDEX", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        for line in ("private", f"private @ {url}/private-1.0-py3-none-any.whl"):
            (path := user.folder / "r.txt").write_text(line)
            wanted = recipe(user, requirements=str(path))
            assert versions(built(user, wanted)) == {"private": "1.0"}
        path.write_text(f"absent @ {url}/absent-1.0-py3-none-any.whl?access-token=hunter2")
        with pytest.raises(Unobtainable, match="absent") as refusal:
            built(user, recipe(user, requirements=str(path)))
        server.shutdown()
    kept = b"".join(each.read_bytes() for each in user.folder.with_name("cache").rglob("*") if each.is_file())
    assert "hunter2" not in f"{wanted}{refusal.value}{kept}"


def test_a_package_is_linked_on_a_disk_with_whole_seconds_and_no_hard_links(user, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    user.install("lib", files={"lib.py": "A = 1"})
    made, utime = built(user, recipe(user)), os.utime
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "utime", lambda path, ns=(0, 0), **_: utime(path, (ns[0] // 10**9, ns[1] // 10**9)))
    assert (unpacked(user, made) / platforms.site_packages(HERE.platform) / "lib.py").read_text() == "A = 1"
