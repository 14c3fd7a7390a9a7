"""Random programs, over random trees and ignore files, print and leave the same on bare hosts as with plain bash.

They are submitted with no flag, one after the other, so that they also meet what earlier jobs have left on the hosts.
"""

import os
import random
import shlex
import shutil
import subprocess

import pytest

from tests.folders import picture
from tests.product.hosts.test_remote_head import _cluster, far  # noqa: F401
from tests.servers import required

FOLDERS, FILES = ["a", "b", "my dir"], ["x", "y.log", ".env", "é 1", "a"]
PATTERNS = ["*", "*.log", "a/", "/b", ".env", "my*", "!x", "é*"]
STEPS = [
    "echo {text} > {one}",
    "echo {text} >> {one}",
    ": > {one}",
    "mkdir -p {folder}; echo {text} > {folder}/x",
    "mv -T {one} {other}",
    "mv -T {folder} {other}",
    "cp {one} {other}",
    "rm {one}",
    "rm -r {folder}",
    "rm -r {one}; mkdir {one}",
    "rm -r {folder}; echo {text} > {folder}",
    "ln -sT nowhere {one}",
    "ln -sfT x {one}",
    "ln -T {one} {other}; cat {other}; rm {other}",
    "chmod {mode} {one}",
    "touch -c -d @1000000 {one}",
    "truncate -c -s 2 {one}",
    "sed -i s/^/-/ {one}",
    "cat {one}",
    "grep -r . {folder} | sort",
    "ls -A {folder}",
]
LISTING = "find . -name .git -prune -o -type d -printf '%p %m\\n' -o -printf '%p %y %m %s %l\\n' | sort"
SEEDS = range(int(os.environ.get("CLUSTERCTL_TEST_SEEDS", 3)))


def path(chance, names):
    return shlex.quote(
        os.path.join("", *chance.choices(FOLDERS, k=chance.choice([0, 0, 1, 1, 2])), chance.choice(names))
    )


def program(chance, steps, length):
    def step():
        words = {"one": path(chance, FILES), "other": path(chance, FILES + FOLDERS), "folder": path(chance, FOLDERS)}
        text = chance.choice(steps).format(**words, text=chance.getrandbits(16), mode=chance.choice([700, 750, 755]))
        return f"{{ {text}; }} 2> /dev/null; echo $?"

    return "\n".join([*(step() for _ in range(length)), LISTING])


def bash(folder, script):
    return subprocess.run([required("bash"), "-c", script], cwd=folder, capture_output=True, text=True).stdout


def compare(site, twin, seed):
    chance = random.Random(seed)
    twin.mkdir()
    (twin / ".gitignore").write_text("\n".join(chance.sample(PATTERNS, 3)))
    bash(twin, program(chance, STEPS[:1] * 3 + STEPS[3:4] + STEPS[11:13], 60))
    shutil.copytree(twin, site.folder, symlinks=True, dirs_exist_ok=True)
    if chance.random() < 0.5:
        subprocess.run([required("git"), "init", "-q"], cwd=site.folder, check=True)
    for _ in range(3):
        script = program(chance, STEPS, 40)
        assert site("submit", "--", "bash", "-c", script).stdout == bash(twin, script), script
        assert picture(site.folder) == picture(twin), script
        edits = program(chance, STEPS, 5)
        assert bash(site.folder, edits) == bash(twin, edits)


@pytest.mark.parametrize("seed", SEEDS)
def test_with_a_local_head(project_on, tmp_path, seed):
    compare(project_on("bare"), tmp_path / "twin", seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_with_a_head_elsewhere(far, tmp_path, seed):  # noqa: F811
    compare(far, tmp_path / "twin", 1000 + seed)
