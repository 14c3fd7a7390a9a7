"""This module finds what a job needs by reading its commands and following its code's imports, without running any."""

import contextlib
import functools
import glob
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clusterctl.base.limits import MIB
from clusterctl.data import project
from clusterctl.data.outputs import is_within
from clusterctl.environments.installations import Installation, interpreter_at, is_python_script, this_interpreter
from clusterctl.protocol.stored import Interpreter, Need

if TYPE_CHECKING:
    from clusterctl.environments.distributions import Distributions

# Parsing would take many times as long, and a false match only sends a package that the submitter has.
_IMPORT = re.compile(
    r"(?m)(?:^|[;:])([ \t]*)(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^()]*\)|(?:[\w.,* \t]|\\\n)+)"
)
_BY_NAME = re.compile(r"""\b(?:import_module|__import__|importorskip|find_spec)\(\s*['"](\w[\w.]*)['"]""")
_PYTHON = re.compile(r"python(3(\.[0-9]+)?)?")
_SHELLS = ("sh", "bash", "dash", "zsh")
# These words come before a command's program, and are not it.
_LEADS_UP = re.compile(
    r"\w+=.*|-.*|[0-9.]+[smhd]?|[!{]|if|then|else|do|while|until|exec|env|time|timeout|nice|nohup|xargs"
)
_TEST_RUNNERS = ("pytest", "py.test", "unittest")
_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/sbin", "/usr/sbin")


def submitters_interpreter(commands: Iterable[Sequence[str]] = ()) -> Interpreter:
    """Give the Python that the commands would run in here, or else the one in which a function would.

    That is our own, unless pipx or uv has given clusterctl an environment to itself.
    """
    is_tool = any(os.path.exists(f"{sys.prefix}/{mark}") for mark in ("pipx_metadata.json", "uv-receipt.toml"))
    programs = sorted((words[0] for words in commands), key=lambda program: not _PYTHON.fullmatch(program))
    pythons = [*map(_python_of, programs), shutil.which("python3") if is_tool else None]
    python = next(filter(None, pythons), sys.executable)
    is_ours = os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(python, sys.executable)
    return (None if is_ours else interpreter_at(python)) or this_interpreter()


def python_commands(words: Sequence[str], shell: bool, depth: int = 0) -> list[list[str]]:
    """Give those of a command's parts that run Python or a script that was installed with it, from their program on."""
    found, folder = [], ""
    for command in _simple_commands(words[0]) if shell else [list(words)]:
        while command and _LEADS_UP.fullmatch(command[0]):
            del command[0]
        if not command:
            continue
        if command[0] == "cd" and command[1:]:
            folder = os.path.join(folder, command[1])
        command = [path if os.path.isfile(path := os.path.join(folder, word)) else word for word in command]
        first_line = _text(command[0], 200).partition("\n")[0] if "/" in command[0] else ""
        if named := re.fullmatch(r"#!.*[ /](python3?|sh|bash)\s*", first_line):
            command.insert(0, named[1])
        if command[0] in _SHELLS and depth < 2:
            scripts = [_text(word) or word for word in command[1:] if not word.startswith("-")][:1]
            found += python_commands(scripts, True, depth + 1) if scripts else []
        elif _PYTHON.fullmatch(command[0]) or _python_of(command[0]):
            found.append(command)
    return found


def _simple_commands(script: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(script.replace("\\\n", "").replace("\n", "\n;"), posix=True, punctuation_chars="();|&`")
    lexer.whitespace_split = True
    command: list[str] = []
    with contextlib.suppress(ValueError):  # A here-document can hold a lone quote.
        for word in lexer:
            if word.strip("();|&`"):
                command.append(word)
            else:
                yield command
                command = []
    yield command


def _python_of(program: str) -> str | None:
    """Give the Python that a program on the PATH is, or was installed with."""
    path = None if "/" in program or "\0" in program else shutil.which(program)
    if path is None or _PYTHON.fullmatch(program):
        return path
    folder = os.path.dirname(path)
    if folder in _SYSTEM_FOLDERS:
        return None
    if (named := re.match(r"#!(/\S*/python[0-9.]*)\n", _text(path, 300))) and os.path.exists(named[1]):
        return named[1]
    beside = f"{folder}/python3"  # Homebrew and conda keep all kinds of program beside a Python.
    return beside if beside == shutil.which("python3") or (os.path.exists(beside) and is_python_script(path)) else None


def _text(path: str, limit: int = 4 * MIB) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(limit)
    return ""


class Imports:
    """This gathers what some code needs from an interpreter's packages, and where the rest of its own modules are."""

    def __init__(self, interpreter: Interpreter, folders: Sequence[str], only_within: str = "/") -> None:
        """`folders` lead the import path. The rest of that is the user's own code `only_within` one folder."""
        self._only_within = only_within
        self.interpreter = interpreter
        self.installation = Installation(interpreter.path)
        self.sources: dict[str, None] = {}  # Modules are found through these entries of the interpreter's own path.
        self.code: dict[str, None] = {}  # These top-level packages and modules are the user's own.
        self.binaries: dict[str, None] = {}  # These extension modules have been built among them.
        self._folders = list(folders)
        self._needs: dict[Need, bool] = {}
        self._seen: set[tuple[str, bool]] = set()
        self._unread: list[tuple[str, bool]] = []

    @functools.cached_property
    def distributions(self) -> "Distributions":
        from clusterctl.environments.distributions import Distributions

        return Distributions(self.installation)

    def needs(self) -> list[Need]:
        return sorted(need._replace(required=required) for need, required in self._needs.items())

    def add_command(self, words: Sequence[str], required: bool) -> None:
        """Follow one of `python_commands`."""
        program, *arguments = words
        if not _PYTHON.fullmatch(program):
            if owner := self.distributions.owner(program):
                self._need(Need(owner.name, program=program), required)
                target = re.search(rf"(?m)^{re.escape(program)} *= *([\w.]+)", owner.read("entry_points.txt"))
                if target and owner.is_editable:
                    self.add_module(target[1], required)
        elif "-m" in arguments[:-1]:
            program = arguments[arguments.index("-m") + 1]
            self.add_module(f"{program}.__main__", required)
        elif "-c" in arguments[:-1]:
            self.add_text(arguments[arguments.index("-c") + 1], required)
        elif script := next((word for word in arguments if os.path.isfile(word)), None):
            self.add_script(script, required)
        if not _PYTHON.fullmatch(program):
            for name in self.distributions.plugins(program):
                self._need(Need(name), False)
        self.add_scripts(arguments)
        if program in _TEST_RUNNERS:
            self.add_scripts(project.code_in(os.getcwd()), r"(conftest|test_.*|.*_test)\.py")

    def add_scripts(self, words: Iterable[str], name: str = r".*\.py") -> None:
        """Follow the words that name Python files, any of which a task may or may not run."""
        for word in words:
            if re.fullmatch(name, os.path.basename(word)) and os.path.isfile(word):
                self.add_script(word, False)

    def add_script(self, path: str, required: bool) -> None:
        folder = os.path.dirname(os.path.realpath(path))
        if folder not in self._folders:
            self._folders.append(folder)
        self._add_file(os.path.realpath(path), required)

    def add_editable_projects(self) -> None:
        """Take every project that is installed as editable, whether or not the code is seen to import it."""
        for folder in (folder for each in self.distributions.editable for folder in each.sources):
            for path in Path(folder).glob("*/__init__.py"):
                self.add_module(path.parent.name, False)

    def add_text(self, code: str, required: bool, folder: str = "") -> None:
        """Follow the imports in some code, which is in that folder. Only those at its top level surely run."""
        for name in _BY_NAME.findall(code) if "import" in code else ():
            self.add_module(name, False)
        for match in _IMPORT.finditer(code) if "import" in code else ():
            indent, base, listed = match.groups()
            surely = required and (match[0][0] == ";" or not (indent or match[0][0] == ":"))
            names = [part.split()[0] for part in re.sub(r"#.*|[()\\]", "", listed).split(",") if part.split()]
            if base is None:
                for name in names:
                    self.add_module(name, surely)
            elif not base.startswith("."):
                for name in names:
                    self.add_module(f"{base}.{name}", surely)
            elif folder:
                module = base.lstrip(".")
                start = os.path.normpath(os.path.join(folder, *[".."] * (len(base) - len(module) - 1)))
                for name in names:
                    self._add_own(start, f"{module}.{name}".strip("."), surely)

    def add_module(self, name: str, required: bool) -> None:
        top = name.partition(".")[0]
        if top == "clusterctl":  # Nodes lend their own copy, but a task that connects needs this for its Python.
            self.add_module("zmq", False)
        if top in ("", "clusterctl", "__main__") or (name, required) in self._seen:
            return
        self._seen.add((name, required))
        if folder := self.find_own(top):
            self._add_own(folder, name, required)
        elif top not in sys.stdlib_module_names and (installed := self.installation.modules.get(top)):
            is_namespace = os.path.isdir(installed) and not os.path.exists(f"{installed}/__init__.py")
            if is_namespace or not any(need.module == top and was >= required for need, was in self._needs.items()):
                for distribution in self.distributions.providers(name, is_namespace) or [""]:
                    self._need(Need(distribution, top), required)

    def find_own(self, top: str) -> str | None:
        """If a top-level module is the user's own, count it among their code, and give the folder that it is in."""
        folder = _holder(top, [*self._folders, *self.installation.leading], namespace=False)
        if not folder and top not in sys.stdlib_module_names and top not in self.installation.modules:
            editable = [folder for each in self.distributions.editable for folder in each.sources]
            folders = [*self._folders, *self.installation.sources, *editable]
            folder = _holder(top, folders, namespace=False) or _holder(top, folders, namespace=True)
        if not folder or not (folder in self._folders or is_within(os.path.realpath(folder), self._only_within)):
            return None
        self._note_own(folder, top)
        return folder

    def _need(self, need: Need, required: bool) -> None:
        self._needs[need] = required or self._needs.get(need, False)

    def _note_own(self, folder: str, top: str) -> None:
        stem = os.path.join(folder, top)
        path = stem if os.path.isdir(stem) else f"{stem}.py"
        if path not in self.code:
            self.code[path] = None
            if folder not in self._folders:
                self.sources[folder] = None
            for each in self.distributions.editable:
                if os.path.realpath(folder) in each.sources:
                    self._need(Need(each.name), False)

    def _add_own(self, folder: str, name: str, required: bool) -> None:
        """Follow a module of the user's, and each package on the way to it."""
        for part in name.split("."):
            folder = os.path.join(folder, part)
            files = [path for path in (f"{folder}/__init__.py", f"{folder}.py") if os.path.isfile(path)]
            if files:
                self._add_file(files[0], required)
            elif part != "*":
                self.binaries.update(dict.fromkeys(glob.glob(f"{glob.escape(folder)}.*so")))
            if not os.path.isdir(folder):
                return

    def _add_file(self, path: str, required: bool) -> None:
        """Follow a file's imports. Files wait in a list, since a chain of imports can be deeper than the stack."""
        if (path, required) in self._seen or (path, True) in self._seen:
            return
        self._seen.add((path, required))
        self._unread.append((path, required))
        if len(self._unread) == 1:
            for file, surely in self._unread:
                self.add_text(_text(file), surely, os.path.dirname(file))
            self._unread.clear()


def _holder(top: str, folders: Iterable[str], namespace: bool) -> str | None:
    """Give the first folder that has a top-level module, or with `namespace` just a folder of that name."""
    endings = ["/"] if namespace else [".py", "/__init__.py"]
    return next((folder for folder in folders if any(os.path.exists(f"{folder}/{top}{end}") for end in endings)), None)
