"""This module fetches wheels for another machine's platform with uv, which evaluates markers for that machine."""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from clusterctl.base.text import decode_unicode
from clusterctl.environments import platforms
from clusterctl.environments.distributions import Distributions
from clusterctl.environments.installations import Installation
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Platform

# This runs a tool with those variables in that folder, and gives its output as text.
Run = Callable[[Sequence[str], Mapping[str, str], str], subprocess.CompletedProcess[str]]

# This matches a requirement that an index resolves, as opposed to a path, a URL or another file.
_BY_NAME = re.compile(r"\s*(#.*|--hash\S+[\s\\]*|(?!.*\.whl)\w[^/@#]*(#.*)?)?")
_LOCAL_SOURCE = re.compile(r"\b(path|directory|workspace|git|editable) *= *(?!\"\.\")|file:|git\+|@ *https?:")
_INCLUDED = re.compile(r"(?m)^\s*(?:-[rc]|--requirement|--constraint)[= \t]*(\S+)")
_SCRIPT_HEADER = re.compile(r"(?m)^# /// script\r?\n((?:#.*\n)+?)# ///")
_IS_A_SOURCE_TREE = re.compile(r"source distributions is disabled|marked as `--no-build`")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S\?)[^\s`)]+")
_EXPORT = "export --frozen --no-emit-project --no-editable --no-emit-package clusterctl".split()
_COMPLAINT_LINES = 8
# pip's settings that say where packages come from, with the variables that mean the same to uv.
_PIP_SETTINGS = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
}


class Unobtainable(Exception):
    """Something that a platform needs cannot be had. The message has no credentials."""


def run_here(command: Sequence[str], variables: Mapping[str, str], folder: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input="", capture_output=True, errors="replace", env=variables, cwd=folder)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="surrogatepass")).hexdigest()[:20]


class RequirementsFile:
    """This is a requirements file, a pyproject.toml, a uv.lock, a pylock.toml, or a script with a PEP 723 header."""

    def __init__(self, path: str, including: Sequence[str] = ()) -> None:
        """The files `including` it are not read again."""
        self.path = path
        self.folder, self.name = os.path.split(path)
        try:
            self._text = decode_unicode(Path(path).read_bytes(), "replace")[0]
        except OSError as error:
            raise InvalidRequest(f"-r {path}: {error.strerror}") from None
        self._table = self._read_table()
        named = (os.path.normpath(os.path.join(self.folder, name)) for name in _INCLUDED.findall(self._text))
        paths = [each for each in named if os.path.isfile(each) and each not in including]
        included = [RequirementsFile(each, [*including, path]).digest for each in paths]
        # Editing a script's code changes none of its requirements.
        self.digest: str = digest(self._table or self._text, *included)

    @property
    def is_lock(self) -> bool:
        return self.name == "uv.lock" or self.name.startswith("pylock.")

    @property
    def says_it_all(self) -> bool:
        """Tell whether it names no path, repository or other file, whose content could change without its own."""
        if self._table is None:
            return all(map(_BY_NAME.fullmatch, self._text.splitlines()))
        return "'dynamic'" not in str(self._table) and not _LOCAL_SOURCE.search(self._text)

    @property
    def requires_python(self) -> str:
        table = self._table or {}
        project = table.get("project")
        return str((project if isinstance(project, dict) else table).get("requires-python", ""))

    def requirements(self) -> list[str] | None:
        """List what it asks for, if that takes no tool to read."""
        if not self.says_it_all or self.name == "uv.lock":
            return None
        if self._table is None:
            return _lines(self._text)
        if self.is_lock:
            pins = (({"name": "", "version": "", "marker": ""} | each) for each in self._table.get("packages", ()))
            return ["{name}=={version};{marker}".format_map(pin).removesuffix(";") for pin in pins]
        listed: list[str] | None = self._table.get("project", self._table).get("dependencies")
        return listed

    def _read_table(self) -> dict[str, Any] | None:
        import tomllib

        text = self._text
        if self.name.endswith(".py"):
            if not (header := _SCRIPT_HEADER.search(text)):
                raise InvalidRequest(f"-r {self.path}: it has no `# /// script` block, or a space ends that line")
            text = re.sub(r"(?m)^# ?", "", header[1])
        elif not self.name.endswith((".toml", "uv.lock")):
            if self.name.endswith((".yml", ".yaml", "poetry.lock", "Pipfile.lock", "Pipfile")):
                raise InvalidRequest(f"-r {self.path}: uv cannot read this kind of file\nActivate it, and use --sync.")
            return None
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise InvalidRequest(f"-r {self.path}: {error}") from None


class Resolver:
    """This installs packages for a platform into folders, from wheels or from source trees that are named."""

    def __init__(self, platform: Platform, version: str, run: Run = run_here) -> None:
        self._platform = platform
        self._version = version
        self._run = run
        # Each retry makes a machine that is offline wait.
        self._variables = {"UV_HTTP_RETRIES": "1", "UV_NO_WRAP": "1", **os.environ}
        self._pip_options: list[str] = []
        self._follow_pip()
        if platform.libc == "macos":
            self._variables["MACOSX_DEPLOYMENT_TARGET"] = "{}.{}".format(*platforms.numbers(platform.release))

    def install(self, requirements: Iterable[str], target: Path, excludes: Iterable[str] = ()) -> Distributions:
        """Install these and what they depend on, other than the distributions that are excluded."""
        with tempfile.TemporaryDirectory() as scratch:
            arguments = ["--excludes", _listed(excludes, scratch), "--", *requirements]
            return self._install(arguments, target, os.getcwd())

    def requirements(self, file: RequirementsFile) -> list[str] | None:
        """List what a file asks for, unless that includes paths or options."""
        if file.name != "uv.lock" or not file.says_it_all:
            return file.requirements()
        with tempfile.TemporaryDirectory() as scratch:
            self._uv([*_EXPORT, "--no-hashes", "-o", f"{scratch}/listed.txt"], file.folder)
            return _lines(Path(scratch, "listed.txt").read_text())

    def install_file(self, file: RequirementsFile, target: Path, preferred: Sequence[str] = ()) -> Distributions:
        """Install what a file asks for, at the `preferred` pins if it allows them all."""
        with tempfile.TemporaryDirectory() as scratch:
            path = file.path
            if file.name == "uv.lock":
                path = f"{scratch}/pylock.toml"
                self._uv([*_EXPORT, "-o", path], file.folder)
            # A project may well depend on clusterctl, which every job has.
            arguments = ["-r", path, *([] if file.is_lock else ["--excludes", _listed(["clusterctl"], scratch)])]
            # uv would otherwise use an earlier build of a folder, whatever has become of its code.
            arguments += [] if file.says_it_all else ["--reinstall"]
            if preferred and not file.is_lock:
                with contextlib.suppress(Unobtainable):
                    return self._install([*arguments, "-c", _listed(preferred, scratch)], target, file.folder)
            return self._install(arguments, target, file.folder)

    def _install(self, arguments: list[str], target: Path, folder: str) -> Distributions:
        command = ["pip", "install", "--python", sys.executable, "--target", str(target), *self._pip_options]
        command += ["--python-platform", platforms.uv_name(self._platform), "--python-version", self._version]
        command += ["--no-editable", "--link-mode", "copy"]
        try:
            self._uv([*command, "--only-binary", ":all:", *arguments], folder)
        except Unobtainable as error:
            if not _IS_A_SOURCE_TREE.search(str(error)):
                raise
            self._uv([*command, *arguments], folder)
        installed = Distributions(Installation([str(target)]))
        for each in installed.values():
            if not each.loads_on(self._platform):
                raise Unobtainable(
                    f"{each} was built for this machine ({', '.join(each.tags())}), and cannot run there"
                )
        return installed

    def _uv(self, arguments: list[str], folder: str) -> None:
        from uv import find_uv_bin

        options = ["--quiet", "--color", "never", "--no-python-downloads"]
        uv = self._run([find_uv_bin(), *options, *arguments], self._variables, folder)
        if uv.returncode:
            lines = [line.strip() for line in uv.stderr.splitlines() if line.strip() and not line.startswith("warning")]
            raise Unobtainable(redacted("\n".join(lines[:_COMPLAINT_LINES])).removeprefix("error: ") or "uv failed")

    def _follow_pip(self) -> None:
        """Use the indexes that pip is set up with, unless uv has been given its own."""
        import configparser

        home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        folders = ["/etc/xdg/pip", "/etc", "~/.pip", f"{home}/pip", "~/Library/Application Support/pip", sys.prefix]
        files = [os.path.expanduser(f"{folder}/pip.conf") for folder in folders]
        parser, chosen = configparser.RawConfigParser(), os.environ.get("PIP_CONFIG_FILE", "")
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read([] if chosen == os.devnull else [*files, chosen])

        def setting(name: str) -> str:
            configured = parser.get("install", name, fallback=parser.get("global", name, fallback=""))
            return os.environ.get(f"PIP_{name.upper().replace('-', '_')}", configured)

        if setting("no-index").lower() in ("1", "true", "yes", "on"):
            self._pip_options.append("--no-index")
        if self._variables.keys() & {"UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL"}:
            return
        for name, (variable, separator) in _PIP_SETTINGS.items():
            if words := setting(name).split():
                self._variables.setdefault(variable, separator.join(words))
        if setting("extra-index-url"):  # pip looks in every index, and uv by default only in the first with the name.
            self._variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")


def redacted(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def _lines(text: str) -> list[str]:
    return [words for line in text.splitlines() if (words := re.sub(r"#.*|--hash.*|\\$", "", line).strip())]


def _listed(lines: Iterable[str], folder: str) -> str:
    path = Path(folder, f"{os.urandom(4).hex()}.txt")
    path.write_text("".join(f"{line}\n" for line in lines))
    return str(path)
