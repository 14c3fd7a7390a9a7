"""What is built for hosts that this machine cannot stand in for, and what becomes of a package."""

import errno
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from clusterctl.client.software import Wishes, recipe_for
from clusterctl.environments import platforms
from clusterctl.environments.builder import Unobtainable, build, build_late
from clusterctl.environments.imports import Imports
from clusterctl.environments.installations import is_enough, survey, this_interpreter
from clusterctl.environments.packages import put
from clusterctl.errors import InvalidRequest
from clusterctl.node.packages import link_files
from clusterctl.protocol.stored import SYNC, Package, Pin, Software, Survey
from clusterctl.trees.checkout import Checkouts, Tree
from clusterctl.trees.lent import Lent
from clusterctl.trees.store import Store
from tests.packages import Venv, wheel

HERE = this_interpreter()
ARM = HERE.platform._replace(machine="aarch64" if HERE.platform.machine == "x86_64" else "x86_64")
OLD_GLIBC = HERE.platform._replace(release="2.17")
CP = "cp{0}{1}-cp{0}{1}".format(*sys.version_info)
OURS, ARMS = (f"{CP}-manylinux_2_28_{each.machine}" for each in (HERE.platform, ARM))


def recipe(user, code="", pickles=False, **wishes):
    imports = Imports(user.interpreter(), [])
    imports.add_text(code, required=True)
    return recipe_for(imports, Wishes(**wishes), pickles)


def heads_store(user):
    return Store(user.folder.with_name("cache") / "head")


def built(user, recipe, platform=HERE.platform, has=(), version=HERE.version, held=()):
    def send(scanner, made):
        put(heads_store(user), scanner, [each for each in made.packages if each.key not in held])

    lacking = [need for need in recipe.needs if need.distribution not in dict(has)]
    found = Survey(platform, version, lacking, [Pin(*each) for each in has], platforms.system_libraries())
    return build(recipe, found, user.folder.with_name("cache"), send, held)


def versions(build):
    return {each.name: each.version for each in build.packages}


def unpacked(user, build):
    store, checkouts, prefix = (
        heads_store(user),
        Checkouts(user.folder / "host", False),
        user.folder / os.urandom(4).hex(),
    )
    trees = [Tree(each.name, each.key, store.read(each.key)[0]) for each in build.packages]
    checkouts.make(trees, lambda blocks, _: (store.read(block.key)[0] for block in blocks), Lent())
    for each in build.packages:
        link_files(checkouts.find(each.key), str(prefix))
    return prefix


def test_dependencies_are_those_of_the_host_at_the_submitters_versions(user):
    on_host, here = (f"platform_machine == '{each.machine}'" for each in (ARM, HERE.platform))
    requires = ["fast", f"hostonly>=1; {on_host}", f"hereonly; {here}", "more[x]", "unused; extra == 'tests'", "never"]
    user.install("app", requires=requires)
    user.install("fast", tag=OURS)
    user.install("more", requires=["forx; extra == 'x'"])
    for name in ("hereonly", "unused", "forx"):
        user.install(name)
    for version in ("1.0", "2.0"):
        wheel(user.index, "fast", version, tag=ARMS, requires=["kernels"], files={"fast.py": "ARM = True"})
        wheel(user.index, "forx", version)
    for name in ("hostonly", "kernels"):
        wheel(user.index, name)
    (user.index / "app-1.0-py3-none-any.whl").unlink()  # A pure package needs no index.
    made = built(user, recipe(user, "import app"), ARM)
    assert versions(made) == dict.fromkeys(["app", "fast", "hostonly", "kernels", "more", "forx"], "1.0")
    assert (unpacked(user, made) / platforms.site_packages(ARM) / "fast.py").read_text() == "ARM = True"


def test_an_imported_packages_optional_dependencies_go_if_they_can(user):
    user.install("frames", requires=[f"{name}; extra == 'parquet'" for name in ("arrow", "fast", "absent")])
    user.install("arrow", requires=["deeper; extra == 'more'"])
    user.install("deeper")
    user.install("fast", tag=OURS)
    wanted = recipe(user, "import frames")
    assert set(versions(built(user, wanted))) == {"frames", "arrow", "fast"}
    assert set(versions(built(user, wanted, has=[("arrow", "0.1")]))) == {"frames", "fast"}
    made = built(user, wanted, ARM)
    assert (set(versions(made)), made.notices[0][:19]) == ({"frames", "arrow"}, "fast cannot be sent")


def test_a_pin_that_the_hosts_glibc_cannot_have_is_not_replaced(user):
    user.install("fast", "2.0", tag=OURS)
    wheel(user.index, "fast", "1.0", tag=OURS.replace("2_28", "2_17"))
    with pytest.raises(Unobtainable, match=r"needs wheels of fast==2\.0"):
        built(user, recipe(user, "import fast"), OLD_GLIBC)


def test_an_import_that_may_never_run_does_not_keep_the_rest_from_going(user):
    user.install("fast", tag=OURS)
    user.install("plain")
    made = built(user, recipe(user, "def f():\n    import fast, plain"), ARM)
    assert versions(made) == {"plain": "1.0"}
    assert "fast cannot be sent" in made.notices[0]


def test_a_wheel_built_here_goes_only_where_its_binaries_load(user):
    tag = f"{CP}-linux_{HERE.platform.machine}"
    user.install("mine", tag=tag, files={"mine.py": "", "_mine.so": b"\0GLIBC_2.25\0"})
    assert versions(built(user, recipe(user, "import mine"))) == {"mine": "1.0"}
    with pytest.raises(Unobtainable, match=r"mine 1\.0 was built for this machine"):
        built(user, recipe(user, "import mine"), OLD_GLIBC)


def test_the_hosts_own_packages_stay_unless_they_would_break(user):
    user.install("base", "2.0")
    user.install("helper", "1.1")
    user.install("app", requires=["base", "helper"])
    user.install("theirs", requires=["base"])
    user.install("apart", requires=["helper"])
    wanted, has = recipe(user, "import app, theirs, apart"), {"theirs": "0.9", "apart": "0.9", "helper": "1.0"}
    assert set(versions(built(user, wanted, has=(has | {"base": "2.0"}).items()))) == {"app", "helper"}
    sent = versions(built(user, wanted, has=(has | {"base": "1.9"}).items()))
    assert set(sent) == {"app", "helper", "base", "theirs"}


def test_pickled_arrays_need_numpy_of_their_own_major_version(user, tmp_path):
    user.install("numpy", "2.1")
    host = Venv(tmp_path / "host", tools=False)

    def suffices(version, pickles):
        host.install("numpy", version)
        wanted = recipe(user, "import numpy", pickles)
        return is_enough(wanted, survey(wanted, host.interpreter(), host.interpreter(), ""))

    assert [suffices("1.26", True), suffices("1.26", False), suffices("2.0", True)] == [False, True, True]


def test_a_package_that_nodes_have_serves_every_environment_that_has_the_same(user, tmp_path):
    other = Venv(tmp_path / "other", tools=False)
    other.folder = user.folder
    for each in (user, other):
        each.install("lib", scripts=["lib = lib:main"])

    def key(each, *held):
        return built(each, recipe(each, "import lib"), held=held).packages[0].key

    first = key(user)
    shutil.rmtree(heads_store(user).path)
    assert (key(other, first), heads_store(user).has(first)) == (first, False)
    (user.site / "lib.py").write_text("EDITED = True")
    os.utime(user.site / "lib.py", (0, (user.site / "lib-1.0.dist-info/RECORD").stat().st_mtime + 1))
    assert key(user, first) != first


def test_whatever_changes_in_an_installed_package_is_sent(user):
    def sent():
        prefix = unpacked(user, built(user, recipe(user, "import lib")))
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
        return first, build_late(Software(recipe, [first]), found, user.folder.with_name("cache"), heads_store(user))

    user.install("lib")
    first, second = late(recipe(user, "import lib"), lambda: (user.site / "lib.py").write_text("noon"), HERE.platform)
    assert list(first.packages) == list(second.packages)
    wheel(user.index, "loose", "1.0")
    (path := user.folder / "r.txt").write_text("loose")
    wanted = recipe(user, requirements=str(path))
    assert versions(late(wanted, lambda: wheel(user.index, "loose", "2.0"), ARM)[1]) == {"loose": "1.0"}
    with pytest.raises(Unobtainable, match=r"other nodes have loose 1\.0, and it could only get 2\.0"):
        late(wanted, (user.index / "loose-1.0-py3-none-any.whl").unlink, OLD_GLIBC)


def test_a_late_node_gets_the_versions_that_were_installed_at_submission(user):
    user.install("lib", "1.0")
    wanted = recipe(user, "import lib")
    user.install("lib", "2.0")
    assert versions(built(user, wanted)) == {"lib": "1.0"}


def test_a_clients_python_is_sent_to_a_host_with_another(user):
    newer = HERE.platform._replace(minor=HERE.platform.minor + 1)
    user.install("fast", tag=OURS)
    made = built(user, recipe(user, "import fast", pickles=True), newer, version=f"3.{newer.minor}.0")
    prefix = unpacked(user, made)
    program = "import fast, sqlite3, ssl, sys; print(sys.prefix, bool(ssl.create_default_context().get_ca_certs()))"
    said = subprocess.check_output([prefix / "bin/python", "-c", program], env={}, text=True)
    assert (made.python, said) == (HERE.version, f"{prefix} True\n")
    zones = subprocess.check_output([prefix / "bin/python", "-c", "import zoneinfo; print(zoneinfo.TZPATH[0])"], env={})
    assert zones.decode() == f"{prefix}/share/zoneinfo\n"
    maps = subprocess.check_output([prefix / "bin/python", "-c", "print(open('/proc/self/maps').read())"], text=True)
    assert f"{HERE.base_prefix}/lib/libpython" not in maps


def test_a_conda_package_goes_with_its_python_and_libraries(user):
    user.install("fast", tag=f"{CP}-linux_{HERE.platform.machine}")
    (user.site / "fast-1.0.dist-info/INSTALLER").write_text("conda")
    own = [str(path.relative_to(user.prefix)) for path in user.site.rglob("*") if path.is_file()]
    (user.prefix / "conda-meta").mkdir()
    (user.prefix / "lib/libblas.so.3").write_text("blas")
    (user.prefix / "lib/libblas.so").symlink_to("libblas.so.3")
    for name, depends, files in [
        ("python", ["pip", "__glibc >=2.28,<3"], []),
        ("py-fast", ["python >=3", "blas 3.*"], own),
        ("blas", [], ["lib/libblas.so", "lib/libblas.so.3"]),
        ("pip", [], []),
    ]:
        record = {"name": name, "version": HERE.version, "depends": depends, "files": files}
        record["subdir"] = platforms.conda_name(HERE.platform)
        (user.prefix / f"conda-meta/{name}.json").write_text(json.dumps(record))
    wanted = recipe(user, "import fast")
    wanted = wanted._replace(interpreter=wanted.interpreter._replace(base_prefix=str(user.prefix)))
    made = built(user, wanted)
    assert set(versions(made)) - {""} == {"python", "py-fast", "blas"}
    assert (unpacked(user, made) / "lib/libblas.so").read_text() == "blas"
    wheel(user.index, "fast", tag=OURS.replace("2_28", "2_17"))
    assert versions(built(user, wanted, OLD_GLIBC)) == {"fast": "1.0"}


def test_sync_sends_what_nothing_imports_and_hides_the_hosts_own(user):
    user.install("unseen")
    made = built(user, recipe(user, mode=SYNC), has=[("unseen", "1.0")])
    assert (versions(made), made.isolated) == ({"unseen": "1.0"}, True)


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


def test_requirements_that_contradict_an_import_are_refused(user):
    user.install("lib", "2.0")
    user.install("app", requires=["lib>=2"])
    wheel(user.index, "lib", "1.0")
    (path := user.folder / "r.txt").write_text("lib==1.0")
    with pytest.raises(Unobtainable, match=r"app 1\.0 needs lib>=2, but the requirements give lib 1\.0"):
        built(user, recipe(user, "import app", requirements=str(path)))


BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy(open("choice").read(), folder).rpartition("/")[2]
"""


def test_a_folder_is_built_as_it_is_now_and_only_for_hosts_that_can_load_it(user):
    (package := user.folder / "pkg").mkdir()
    (package / "backend.py").write_text(BACKEND)
    (package / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    (path := user.folder / "r.txt").write_text("./pkg")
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
        ("environment.yml", "", "--sync"),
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
    made, utime = built(user, recipe(user, "import lib")), os.utime
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "utime", lambda path, ns=(0, 0), **_: utime(path, (ns[0] // 10**9, ns[1] // 10**9)))
    assert (unpacked(user, made) / platforms.site_packages(HERE.platform) / "lib.py").read_text() == "A = 1"


def test_a_package_of_format_2_is_read_again_only_if_it_is_still_the_same(user):
    user.install("lib")
    [fresh] = (made := built(user, wanted := recipe(user, "import lib"))).packages
    old = Package("lib", "1.0", f"p-{fresh.identity}", 100)
    (archives := user.folder.with_name("cache") / "packages").mkdir()

    def late():
        software = Software(wanted, [made._replace(packages=[old])])
        return list(build_late(software, made.survey, archives.parent, heads_store(user)).packages)

    assert late() == [fresh]
    (user.site / "lib.py").write_text("EDITED = True")
    os.utime(user.site / "lib.py", (0, time.time() + 1))
    assert (late(), archives.exists()) == ([old], False)
