"""Finding the Python environment in which a job would run on the submitter's own machine."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from clusterctl.base.limits import KIB
from clusterctl.data.outputs import is_within
from clusterctl.environments.installations import interpreter_at, this_interpreter
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Interpreter

_SCRIPT_BYTES = 256 * KIB
_WORD = re.compile(r"""[^\s;|&()<>"'`=:]+""")
_SHELL_SCRIPT = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")
_ENVIRONMENTS_PROGRAM = re.compile(rf"({_WORD.pattern})/bin/")
# These are the options of `uv run` that decide what it installs. A host's `uv run` takes them, and refuses others.
_UV_RUN = re.compile(
    r"""\buv\ run\b ( (?: \ +(?: --(?:extra|group|no-group|package|project)[\ =][\w./-]+ | -q
                               | --(?:all-[\w-]+|dev|no-dev|no-sync|frozen|locked|offline|active|quiet)\b ) )* )""",
    re.VERBOSE,
)


def functions_interpreter() -> Interpreter:
    """Give our own Python, unless another environment is activated, or ours serves only to hold clusterctl."""
    is_tool = any(os.path.exists(f"{sys.prefix}/{mark}") for mark in ("pipx_metadata.json", "uv-receipt.toml"))
    is_activated = "VIRTUAL_ENV" in os.environ or os.environ.get("CONDA_DEFAULT_ENV", "base") != "base"
    is_on_path = os.path.realpath(shutil.which("clusterctl") or "").startswith(os.path.realpath(sys.prefix))
    if is_tool or (is_activated and is_on_path and not is_within(sys.prefix, os.getcwd())):
        return _first_of(_on_path())
    return this_interpreter()


def commands_interpreter(words: Sequence[str], may_install: bool) -> Interpreter:
    """Give the Python of an environment that a command or its scripts name, or else the first on the PATH."""
    command = " ".join(words)
    text = "\n".join([command, *_scripts_of(command)])
    folders = [os.path.abspath(os.path.expanduser(each)) for each in _ENVIRONMENTS_PROGRAM.findall(text)]
    if _UV_RUN.search(text):
        if may_install:
            for options in dict.fromkeys(_UV_RUN.findall(command) or [""]):
                _have_uv_install(options.split())
        name = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
        folders += [str(folder / name) for folder in (Path.cwd(), *Path.cwd().parents)]
    named = (f"{folder}/bin/python" for folder in folders if _is_environment(folder))
    return _first_of(itertools.chain(filter(os.path.exists, named), _on_path()))


def _first_of(pythons: Iterator[str]) -> Interpreter:
    for python in pythons:
        if os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(python, sys.executable):
            break
        if found := interpreter_at(python):
            return found
    return this_interpreter()


def _on_path() -> Iterator[str]:
    pythons = (f"{folder or '.'}/{name}" for folder in os.get_exec_path() for name in ("python3", "python"))
    return filter(shutil.which, pythons)


def _is_environment(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))


def _scripts_of(command: str) -> list[str]:
    """Give the shell scripts and the Makefile that a command names, and those that they name, without comments."""
    texts, seen = [command], set[str]()
    for text in texts:
        for word in _WORD.findall(text):
            path = "Makefile" if word == "make" else word
            if path not in seen and (script := _read_script(path)):
                texts.append(re.sub(r"(?m)^\s*#(?!!).*", "", script))
            seen.add(path)
    return texts[1:]


def _read_script(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) < _SCRIPT_BYTES:
            content = Path(path).read_bytes()
            if path.endswith((".sh", ".bash", ".mk", "Makefile")) or _SHELL_SCRIPT.match(content):
                return os.fsdecode(content)
    return ""


def _have_uv_install(options: list[str]) -> None:
    """Bring the project's environment up to date, as `uv run` would before it ran the command here."""
    is_project = any((folder / "pyproject.toml").exists() for folder in (Path.cwd(), *Path.cwd().parents))
    if is_project and (uv := shutil.which("uv")):
        done = subprocess.run([uv, "run", *options, "true"], input="", capture_output=True, errors="replace")
        if done.returncode:
            raise InvalidRequest(f"`uv run` cannot prepare the project's environment:\n{done.stderr.strip()}")
