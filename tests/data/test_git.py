"""Which files belong to a project depends neither on git's variables nor on whether git works."""

import os
import shutil
import subprocess

import pytest

from clusterctl.data import project
from tests.servers import required


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "project").mkdir()
    for name, text in {".gitignore": "*.log", "a.py": "", "run.log": "", "kept.log": ""}.items():
        (folder / name).write_text(text)
    for words in ["init", "-q"], ["add", "-f", "kept.log"]:
        subprocess.run([required("git"), *words], cwd=folder, check=True)
    return folder


def names_in(folder):
    return {os.path.basename(path) for path in project.paths_in([str(folder)])} - {folder.name, ".gitignore"}


@pytest.mark.parametrize(
    "setting",
    [
        *(f"GIT_{how}_PATHSPECS=1" for how in ("LITERAL", "GLOB", "NOGLOB", "ICASE")),
        *(f"GIT_{what}=/nowhere" for what in ("DIR", "COMMON_DIR", "INDEX_FILE", "OBJECT_DIRECTORY")),
        "GIT_TRACE=/dev/stdout",
    ],
)
def test_gits_variables_change_nothing(repository, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    assert names_in(repository) == {"a.py", "kept.log"}


def test_but_those_that_find_the_users_settings_count(repository, tmp_path, monkeypatch):
    (tmp_path / "ignore").write_text("a.py")
    (tmp_path / "config").write_text(f"[core]\nexcludesFile = {tmp_path}/ignore")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    assert names_in(repository) == {"kept.log"}


@pytest.mark.parametrize(
    "fault",
    ["exit 1", "exit 0", "kill -9 $$", '[ "$1" = ls-files ] && exit 1', '[ "$1" = check-ignore ] && exit 128'],
)
def test_the_ignore_files_are_read_without_a_git_that_fails(repository, tmp_path, monkeypatch, fault):
    (tmp_path / "git").write_text(f'#!/bin/sh\n{fault}\nexec {shutil.which("git")} "$@"')
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert names_in(repository) == {"a.py"}
