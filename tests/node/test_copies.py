"""Whatever is done to a random project, its copy on a node has every name, and the content of what git lists."""

import os
import random
import shutil
import subprocess

import pytest

from clusterctl.data.snapshots import Snapshots
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.stored import Environment
from clusterctl.trees.scan import Scanner, StampIndex
from tests.folders import picture
from tests.servers import required
from tests.trees.deliveries import fetch_from, is_sent

NAMES = ["a", "b", "x.py", "y.log", "my file", ":odd", "é", "[1]", "#2"]
PATTERNS = ["*", "!*/", "!*.py", "*.log", "!y.log", "a", "/b", "a/", "**/a/**", "!a/**/x.py", "my*", r"\#2", "[[]1]"]


def git(folder, *words):
    command = [required("git"), "-c", "core.quotePath=false", "--literal-pathspecs", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.split("\0")[:-1]


def change(folder, chance, at_home):
    """Make one edit. An edit that the tree does not allow is passed over."""
    path = folder.joinpath(*chance.choices(NAMES[:2], k=chance.randrange(3)), chance.choice(NAMES))
    kind = chance.choice(["write"] * 4 + ["remove", "chmod", "touch", "link", "folder"] + ["ignore", "track"] * at_home)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "write":
            path.write_bytes(chance.randbytes(chance.choice([0, 3, 3, 3])))
        elif kind == "remove":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        elif kind == "chmod":
            path.chmod(chance.choice([0o700, 0o750, 0o755]))
        elif kind == "touch":
            os.utime(path, ns=(0, chance.randrange(10**18)))
        elif kind == "link":
            path.symlink_to("nowhere/at all")
        elif kind == "folder":
            path.mkdir()
        elif kind == "track":
            git(folder, "add", "-f", str(path))
        else:
            file = chance.choice(
                [path.with_name(".gitignore"), folder / ".git/info/exclude", folder.parent / "git/ignore"]
            )
            file.parent.mkdir(exist_ok=True)
            file.write_text("\n".join(chance.sample(PATTERNS, 3)))
    except OSError:
        pass


@pytest.mark.parametrize("seed", range(int(os.environ.get("CLUSTERCTL_TEST_SEEDS", 20))))
def test_a_copy_has_every_name_and_the_content_of_what_git_lists(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    chance, index = random.Random(seed), StampIndex()
    (folder := tmp_path / "project").mkdir()
    git(folder, "init")
    workspace = Workspace(tmp_path / "root")
    copy = tmp_path / "root" / folder.relative_to("/")
    for _ in range(4):
        for _ in range(15):
            change(folder, chance, at_home=True)
        files = Snapshots(scanner := Scanner(index)).project(Environment(str(folder)))
        workspace.reset(sorted(files), fetch_from(scanner.lent), str(folder))
        listed, home, there = (
            git(folder, "ls-files", "-coz", "--exclude-standard"),
            picture(folder, True),
            picture(copy, True),
        )
        waiting = {os.path.relpath(path, folder) for path in workspace.stand_ins.by_path if "/.git/" not in path}
        assert waiting == {name for name in home.keys() - listed if home[name][0] == "file" and home[name][2]}
        for name in waiting:
            kind, mode, content, time = home[name]
            home[name] = kind, mode, bytes(len(content)), time
        assert there == home
        for _ in range(8):
            change(copy, chance, at_home=False)


def test_git_is_asked_in_submodules_and_its_private_excludes_hold_for_code_too(tmp_path):
    for name in "x.py", "secret.py", "local.py", "sub/kept.log", "sub/dropped.txt":
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "p" / name).touch()
    folder = tmp_path / "p"
    for repository, shared, private in (folder, "*.log\nlocal.py", "secret.py"), (folder / "sub", "", "*.txt"):
        git(repository, "init")
        (repository / ".gitignore").write_text(shared)
        (repository / ".git/info/exclude").write_text(private)
    taking, environment = Snapshots(Scanner()), Environment(str(folder))
    taking.code(environment, [str(folder / "x.py")])
    sent = {os.path.relpath(file.path, folder) for file in taking.project(environment) if is_sent(file)}
    assert sent == {".gitignore", "x.py", "local.py", "sub/.gitignore", "sub/kept.log"}
