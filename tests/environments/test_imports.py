"""What is found of a job's needs without running its code."""

import os
import shutil

import pytest

from clusterctl.environments.imports import Imports, python_commands, submitters_interpreter
from clusterctl.environments.installations import Installation
from clusterctl.protocol.stored import Need
from tests.packages import Venv


def write(user, files):
    for name, text in files.items():
        (user.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (user.folder / name).write_bytes(text.encode())


def needs(imports):
    return {need.distribution or need.module: need.required for need in imports.needs()}


def test_each_way_to_write_an_import_is_followed(user):
    for name in ["plain", "second", "chained", "guarded", "lazy", "deep", "sibling", "unused", "continued"]:
        user.install(name)
    script = (
        "\ufeffimport os, plain as p, \\\r\n  continued\r\nfrom second import (a,\r\n  b)\r\nx = 1; import chained\r\n"
        "try: import guarded, absent\r\nexcept ImportError: pass\r\ndef f():\r\n    import lazy\r\n"
        "from lib import a\r\n"
    )
    library = {"lib/__init__.py": "", "lib/a.py": "from .sub import b", "lib/sub/b.py": "import deep\nfrom .. import c"}
    write(user, {"main.py": script, "lib/c.py": "import sibling", "other.py": "import unused", **library})
    imports = Imports(user.interpreter(), [])
    imports.add_script("main.py", required=True)
    surely = dict.fromkeys(["plain", "continued", "second", "chained", "deep", "sibling"], True)
    assert needs(imports) == surely | {"guarded": False, "lazy": False}


def test_a_chain_of_imports_may_be_deeper_than_the_stack(user):
    user.install("last")
    write(user, {f"m{n}.py": f"import m{n + 1}" for n in range(1500)} | {"m1500.py": "import last"})
    imports = Imports(user.interpreter(), [str(user.folder)])
    imports.add_module("m0", required=True)
    assert needs(imports) == {"last": True}


def test_a_module_is_traced_to_its_distribution(user):
    user.install("scikit_thing", files={"skthing/__init__.py": ""})
    user.install("corp_a", files={"corp/a/__init__.py": ""})
    user.install("corp_b", files={"corp/b/__init__.py": ""})
    user.install("shadowed")
    (user.site / "copied.py").touch()
    write(user, {"shadowed.py": "", "skthing/data.csv": ""})
    imports = Imports(user.interpreter(), [str(user.folder)])
    imports.add_text("import skthing, copied, shadowed\nfrom corp import b", required=True)
    assert list(needs(imports)) == ["copied", "corp-b", "scikit-thing"]


def test_a_part_of_a_namespace_package_is_not_the_whole(user):
    user.install("corp_a", files={"corp/a/__init__.py": ""})
    host = Installation([str(user.site)])
    assert [host.has(Need(name, "corp"), "") for name in ("corp-a", "corp-b")] == [True, False]


@pytest.mark.parametrize(
    ("words", "shell", "found"),
    [
        (["python", "x.py", "1"], False, [["python", "x.py", "1"]]),
        (["timeout", "5m", "env", "A=1", "python3", "-u", "x.py"], False, [["python3", "-u", "x.py"]]),
        (["echo", "python", "tool"], False, []),
        (["./x.py"], False, [["python3", "./x.py"]]),
        (["bash", "run.sh"], False, [["tool", "go"]]),
        (["sh", "-c", "python x.py"], False, [["python", "x.py"]]),
        (["sort a | python x.py && cd sub; python y.py"], True, [["python", "x.py"], ["python", "sub/y.py"]]),
        (["for i in 1 2; do tool $i; done\necho it's"], True, [["tool", "$i"]]),
    ],
)
def test_the_pythons_in_a_command_are_found(user, words, shell, found):
    user.install("tool", scripts=["tool = tool:main"])
    write(user, {"x.py": "#!/usr/bin/env python3\n", "sub/y.py": "", "run.sh": "#!/bin/sh\n# It's so.\ntool go\n"})
    assert python_commands(words, shell) == found
    assert not found or submitters_interpreter(found).prefix == str(user.prefix)


def test_a_test_runner_brings_its_plugins_and_what_the_tests_import(user):
    user.install("pytest", scripts=["pytest = pytest:main"])
    user.install("plugin", files={"plugin.py": "", "plugin-1.0.dist-info/entry_points.txt": "[pytest11]\np = plugin"})
    for name in ("tested", "sphinx"):
        user.install(name)
    write(user, {"tests/test_a.py": "import tested", "docs/conf.py": "import sphinx"})
    imports = Imports(user.interpreter(), [str(user.folder)])
    imports.add_command(["pytest", "-q"], required=True)
    assert needs(imports) == {"pytest": True, "plugin": False, "tested": False}


def test_a_folder_on_pythonpath_comes_before_an_installed_copy(user, monkeypatch):
    user.install("mine")
    write(user, {"src/mine.py": ""})
    monkeypatch.setenv("PYTHONPATH", str(user.folder / "src"))
    imports = Imports(user.interpreter(), [str(user.folder)])
    imports.add_module("mine", required=True)
    assert (list(imports.sources), imports.needs()) == ([str(user.folder / "src")], [])


def test_an_editable_package_in_another_folder_can_be_left_to_the_host(user, tmp_path):
    write(user, {"../apart/ext/__init__.py": ""})
    user.install_editable("ext", tmp_path / "apart", {"_ext.pth": str(tmp_path / "apart")})
    found = [Imports(user.interpreter(), [], within).find_own("ext") for within in ("/", str(user.folder))]
    assert found == [str(tmp_path / "apart"), None]


def test_a_program_that_merely_lies_beside_another_python_does_not_choose_it(user, tmp_path, monkeypatch):
    brew = Venv(tmp_path / "brew", tools=False)
    (brew.prefix / "bin/mkdir").symlink_to(shutil.which("mkdir"))
    brew.install("tool", scripts=["tool = tool:main"])
    monkeypatch.setenv("PATH", f"{user.prefix}/bin:{brew.prefix}/bin")
    assert python_commands(["mkdir out"], True) == []
    for script, prefix in ("tool; python x.py", user.prefix), ("mkdir out; tool", brew.prefix):
        assert submitters_interpreter(python_commands([script], True)).prefix == str(prefix)


def test_a_hosts_unrelated_program_does_not_stand_in_for_a_script(user):
    user.install("theirs", scripts=["tool = theirs:main"])
    programs = f"{user.prefix}/bin:{os.defpath}"
    assert [Installation([]).has(Need("stats", program=name), programs) for name in ("tool", "sort")] == [True, False]


def test_a_module_that_is_named_in_a_call_may_be_imported(user):
    for name in ("a", "b", "c"):
        user.install(name)
    imports = Imports(user.interpreter(), [])
    imports.add_text(
        "pytest.importorskip('a')\nimportlib.import_module(\n    \"b.part\")\nimport_module(c)", required=True
    )
    assert needs(imports) == {"a": False, "b": False}
