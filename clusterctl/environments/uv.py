"""Fetches wheels for another machine's platform with uv, which evaluates markers for that machine."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clusterctl.base.files import remove
from clusterctl.base.text import decode_unicode
from clusterctl.environments import platforms
from clusterctl.environments.distributions import Distribution, Distributions
from clusterctl.environments.installations import Installation
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Interpreter, Platform

if TYPE_CHECKING:
    from clusterctl.environments.locks import Lock

# This runs a tool with those variables in that folder, and gives its output as text.
Run = Callable[[Sequence[str], Mapping[str, str], str], subprocess.CompletedProcess[str]]

# This matches a requirement that an index resolves, as opposed to a path, a URL or another file.
_BY_NAME = re.compile(r"\s*(#.*|--hash\S+[\s\\]*|(?!.*\.whl)\w[^/@#]*(#.*)?)?")
_LOCAL_SOURCE = re.compile(r"\b(path|directory|workspace|git|editable) *= *(?!\"\.\")|file:|git\+|@ *https?:")
_INCLUDED = re.compile(r"(?m)^\s*(?:-[rc]|--requirement|--constraint)[= \t]*(\S+)")
_SCRIPT_HEADER = re.compile(r"(?m)^# /// script\r?\n((?:#.*\n)+?)# ///")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S\?)[^\s`)]+")
_EXPORT = "export --frozen --no-emit-project --no-editable --no-emit-package clusterctl".split()
_COMPLAINT_LINES = 8
_UV_FILES = ("uv.toml", "pyproject.toml")
_INDEX_SETTINGS = "index index-url extra-index-url find-links no-index index-strategy keyring-provider pip".split()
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
    """A requirements file, a pyproject.toml, a uv.lock, a pylock.toml, or a script with a PEP 723 header."""

    def __init__(self, path: str, including: Sequence[str] = ()) -> None:
        """The files `including` it are not read again."""
        self.path = path
        self.folder, self.name = os.path.split(path)
        try:
            self.text = decode_unicode(Path(path).read_bytes(), "replace")[0]
        except OSError as error:
            raise InvalidRequest(f"-r {path}: {error.strerror}") from None
        self._table = self._read_table()
        named = (os.path.normpath(os.path.join(self.folder, name)) for name in _INCLUDED.findall(self.text))
        paths = [each for each in named if os.path.isfile(each) and each not in including]
        included = [RequirementsFile(each, [*including, path]).digest for each in paths]
        # Editing a script's code changes none of its requirements.
        self.digest: str = digest(self._table or self.text, *included)

    @property
    def is_lock(self) -> bool:
        return self.name == "uv.lock" or self.name.startswith("pylock.")

    @property
    def is_self_contained(self) -> bool:
        """Tell whether it names no path, repository or other file, whose content could change without its own."""
        if self._table is None:
            return all(map(_BY_NAME.fullmatch, self.text.splitlines()))
        return "'dynamic'" not in str(self._table) and not _LOCAL_SOURCE.search(self.text)

    @property
    def requires_python(self) -> str:
        table = self._table or {}
        project = table.get("project")
        return str((project if isinstance(project, dict) else table).get("requires-python", ""))

    def requirements(self) -> list[str] | None:
        """List what it asks for, if that takes no tool to read."""
        if not self.is_self_contained:
            return None
        if self._table is None:
            return _lines(self.text)
        listed: list[str] | None = self._table.get("project", self._table).get("dependencies")
        return listed

    def _read_table(self) -> dict[str, Any] | None:
        import tomllib

        text = self.text
        if self.name.endswith(".py"):
            if not (header := _SCRIPT_HEADER.search(text)):
                raise InvalidRequest(f"-r {self.path}: it has no `# /// script` block, or a space ends that line")
            text = re.sub(r"(?m)^# ?", "", header[1])
        elif not self.name.endswith((".toml", "uv.lock")):
            if self.name.endswith((".yml", ".yaml", "poetry.lock", "Pipfile.lock", "Pipfile")):
                raise InvalidRequest(
                    f"-r {self.path}: uv cannot read this kind of file\nActivate it, and leave out -r."
                )
            return None
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise InvalidRequest(f"-r {self.path}: {error}") from None


class Resolver:
    """Installs packages for a platform into prefixes of their own.

    uv takes the ABI from the Python that it is given. That is ours, or `like` if only that has the platform's.
    """

    def __init__(self, platform: Platform, version: str, run: Run = run_here, like: Interpreter | None = None) -> None:
        self._python = sys.executable
        if like and platform.abi_flags != sys.abiflags and platform.abi_flags == like.platform.abi_flags:
            self._python = like.executable
        self._platform = platform
        self._version = version
        self._run = run
        # Each retry makes a machine that is offline wait.
        self._variables = {"UV_HTTP_RETRIES": "1", "UV_NO_WRAP": "1", **os.environ}
        self._pip_options: list[str] = []
        self._follow_pip()
        if platform.libc == "macos":
            self._variables["MACOSX_DEPLOYMENT_TARGET"] = "{}.{}".format(*platforms.numbers(platform.release))

    def install(self, requirements: Iterable[str], target: Path, excludes: Iterable[str] | None = ()) -> Distributions:
        """Install wheels of these and of what they depend on, less the `excludes`. With None, of these alone."""
        with tempfile.TemporaryDirectory() as scratch:
            others = ["--no-deps"] if excludes is None else ["--excludes", _listed(excludes, scratch)]
            return self._install(["--only-binary", ":all:", *others, "--", *requirements], target, os.getcwd())

    def requirements(self, file: RequirementsFile) -> list[str] | None:
        """List what a file asks for, unless that includes paths or options."""
        if not (file.is_lock and file.is_self_contained):
            return file.requirements()
        entries = self.lock_of(file).entries(self._platform, self._version)
        return [f"{name}=={entry.get('version')}" for name, entry in entries.items()]

    def install_file(self, file: RequirementsFile, target: Path, preferred: Sequence[str] = ()) -> Distributions:
        """Install what a file asks for, at the `preferred` pins if it allows them all.

        What has no wheel is built here. To forbid that would have uv go back years to a version that has one.
        """
        with tempfile.TemporaryDirectory() as scratch:
            if file.is_lock:
                lock = self.lock_of(file)
                entries = lock.entries(self._platform, self._version)
                lines = {name: lock.requirement(entry, self._platform) for name, entry in entries.items()}
                if lacking := [name for name, line in lines.items() if not line]:
                    raise Unobtainable(f"{file.name} has no wheel of {', '.join(lacking)} for that platform")
                # uv would otherwise use an earlier build of a folder, whatever has become of its code.
                options = [f"--reinstall-package={name}" for name, line in lines.items() if "file:" in line]
                options += ["--no-deps", "-r", _listed(lines.values(), scratch)]
                return self._install(options, target, file.folder)
            # A project may well depend on clusterctl, which every job has.
            options = ["-r", file.path, "--excludes", _listed(["clusterctl"], scratch)]
            if not file.is_self_contained:
                options.append("--reinstall")
            if preferred:
                with contextlib.suppress(Unobtainable):
                    return self._install([*options, "-c", _listed(preferred, scratch)], target, file.folder)
            return self._install(options, target, file.folder)

    def lock_of(self, file: RequirementsFile, installed: Sequence[str] | None = None) -> "Lock":
        """Read a lock file, or lock a pyproject.toml. Given what is `installed`, take all extras and groups too."""
        from clusterctl.environments.locks import Lock

        if file.name.startswith("pylock."):
            return Lock(file.text, file.folder, has_all=installed is not None)
        with tempfile.TemporaryDirectory() as scratch:
            command, everything = _EXPORT, ["--all-extras", "--all-groups", "--all-packages"]
            if not file.is_lock:
                command = ["pip", "compile", file.path, "--universal", "--python", self._python, *self._pip_options]
                command, everything = [*command, "-c", _listed(installed or (), scratch)], ["--all-extras"]
            command = [*command, "-o", path := f"{scratch}/pylock.toml"]
            try:
                self._uv([*command, *(everything if installed is not None else ())], file.folder)
            except Unobtainable:  # Extras may exclude each other.
                self._uv(command, file.folder)
            return Lock(Path(path).read_text(), scratch)

    def _install(self, arguments: list[str], target: Path, folder: str) -> Distributions:
        command = ["pip", "install", "--python", self._python, "--prefix", str(target), *self._pip_options]
        command += ["--python-version", self._version, "--no-editable", "--link-mode", "copy"]
        problem = Unobtainable()
        for attempt, name in enumerate(platforms.uv_names(self._platform)):
            remove(target)
            try:
                self._uv([*command, "--python-platform", name, *arguments], folder)
            except Unobtainable as error:
                if not attempt:
                    problem = error
                continue
            installed = Distributions(Installation([str(site_in(target))]))
            # uv goes by a wheel's name, and its own tags may be wrong. They count only where uv cannot have known.
            unsure = (each for each in installed.values() if attempt or self._is_unsure(each))
            if not (each := next((each for each in unsure if not each.loads_on(self._platform)), None)):
                return installed
            if not attempt:
                problem = Unobtainable(
                    f"{each} was built for this machine ({', '.join(each.tags())}), and cannot run there"
                )
        raise problem

    def _is_unsure(self, each: Distribution) -> bool:
        """Tell whether a distribution has been built here, or chosen for a Python of another kind."""
        is_other_kind = self._python == sys.executable and self._platform.abi_flags != sys.abiflags
        return is_other_kind or os.path.exists(f"{each.metadata}/uv_build.json") or "-linux_" in " ".join(each.tags())

    def _uv(self, arguments: list[str], folder: str) -> None:
        from uv import find_uv_bin

        options = [find_uv_bin(), "--quiet", "--color", "never", "--no-python-downloads"]
        uv = self._run([*options, *arguments], self._variables, folder)
        if uv.returncode and "Required uv version" in uv.stderr:  # The project means the user's own uv by that.
            with tempfile.NamedTemporaryFile("w", suffix=".toml") as settings:
                settings.write(_index_settings(folder))
                settings.flush()
                uv = self._run([*options, "--config-file", settings.name, *arguments], self._variables, folder)
        if uv.returncode:
            lines = [line.strip() for line in uv.stderr.splitlines() if line.strip() and not line.startswith("warning")]
            if failed := re.search(r"(?s)(Failed to fetch:? \S+).*cause: ([^\n]+)", uv.stderr):
                lines = [f"{failed[1]}: {failed[2]}"]  # The causes in between only retell these.
            raise Unobtainable(redacted("\n".join(lines[:_COMPLAINT_LINES])).removeprefix("error: ") or "uv failed")

    def _follow_pip(self) -> None:
        """Use the indexes that pip is set up with, unless uv has been given its own."""
        import configparser

        files = [path for path in settings_files() if path.endswith("/pip.conf")]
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


def settings_files() -> list[str]:
    """List the files in which pip and uv may be told of indexes, for all projects."""
    home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    folders = ["/etc/xdg/pip", "/etc", "~/.pip", f"{home}/pip", "~/Library/Application Support/pip", sys.prefix]
    paths = [*(f"{folder}/pip.conf" for folder in folders), "/etc/uv/uv.toml", f"{home}/uv/uv.toml"]
    return [*map(os.path.expanduser, paths), os.environ.get("PIP_CONFIG_FILE", "")]


def site_in(prefix: Path) -> Path:
    """Give the folder of packages in a prefix that uv has filled."""
    return next(prefix.glob("lib/*/site-packages"), prefix)


def _index_settings(folder: str) -> str:
    """Give, as a uv.toml, those of a project's settings that say where packages come from."""
    import tomllib

    def spelled(value: object) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {spelled(each)}" for key, each in value.items()) + "}"
        return f"[{', '.join(map(spelled, value))}]" if isinstance(value, list) else json.dumps(value)

    for path in (above / name for above in (Path(folder), *Path(folder).parents) for name in _UV_FILES):
        table = tomllib.loads(path.read_text()) if path.exists() else {}
        if "required-version" in (table := table.get("tool", {}).get("uv", table)):
            return "".join(f"{key} = {spelled(table[key])}\n" for key in _INDEX_SETTINGS if key in table)
    return ""


def redacted(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def _lines(text: str) -> list[str]:
    return [words for line in text.splitlines() if (words := re.sub(r"#.*|--hash.*|\\$", "", line).strip())]


def _listed(lines: Iterable[str], folder: str) -> str:
    path = Path(folder, f"{os.urandom(4).hex()}.txt")
    path.write_text("".join(f"{line}\n" for line in lines))
    return str(path)
