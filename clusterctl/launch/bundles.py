"""What a host needs and does not have, as bundles: folders of files that travel once and are cached by name."""

import contextlib
import csv
import functools
import importlib.util
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.processes import PACKAGE
from clusterctl.launch import agent, wheels
from clusterctl.launch.agent_client import AgentClient, Host
from clusterctl.launch.launcher import LaunchError
from clusterctl.launch.steps import LaunchStep
from clusterctl.launch.wheels import Platform

# Distributions, and the module of each.
LIBRARIES = {"pyzmq": "zmq", "msgpack": "msgpack", "cloudpickle": "cloudpickle", "psutil": "psutil"}
NUMPY = {"numpy": "numpy"}

# A fifth of numpy's bytes and half of its files, none of which it imports.
_NOT_NEEDED = re.compile(r"^\.\./|__pycache__/|\.pyi$|/tests/(data/|(.*/)?test_[^/]*$)")
# A requirement that an index resolves, as opposed to a path, a URL or another file.
_BY_NAME = re.compile(r"\s*(#.*|--hash\S+[\s\\]*|(?!.*\.whl)\w[^/@#]*(#.*)?)?")

_reading = threading.Lock()


class BundleFile(NamedTuple):
    name: str  # Within its bundle.
    path: Path
    frozen: tuple[os.stat_result, bytes] | None = None  # As it was when the bundle got its name.


class Bundle(NamedTuple):
    name: str  # Known without fetching anything, so that a host that has it costs nothing.
    modules: list[str]  # Importing these on the host is the proof that it works there.
    fetched: bool  # From wheels, rather than from this installation.
    files: Callable[[LaunchStep], Iterable[BundleFile]]


class Installed(NamedTuple):
    """A distribution in this installation."""

    root: Path
    pin: str
    tags: list[str]  # Empty if its files cannot travel.
    record: str


class RuntimeBundles:
    """The bundles for one host. Each method gives alternatives, best first, or none if there is no need."""

    def __init__(self, host: Host, cache: Path) -> None:
        self.host = host
        self.cache = cache

    def runtime(self) -> list[Bundle]:
        with _reading:
            version, files = _own_code()
        return self._alternatives("runtime", LIBRARIES, version, files)

    def numpy(self) -> list[Bundle]:
        return [] if self.host.has_numpy else self._alternatives("numpy", NUMPY, "", [])

    def requirements(self, path: str | None, cluster: str) -> list[Bundle]:
        if not path:
            return []
        name = requirements_name(path, cluster, self.host.platform)
        return [Bundle(name, [], True, lambda errand: self._fetch(name, [["-r", path]], errand))]

    def _alternatives(self, kind: str, modules: dict[str, str], version: str, extra: list[BundleFile]) -> list[Bundle]:
        platform = self.host.platform
        ours = [_installed(distribution, module) for distribution, module in modules.items()]
        pins = [installed.pin for installed in ours]
        # Our own versions may have no wheels for a host that is much older or newer.
        choices = [["--no-deps", *pins], ["--no-deps", *modules]]
        download = f"{kind}-{wheels.digest(pins, platform)}"

        def fetched(errand: LaunchStep) -> list[BundleFile]:
            return [*extra, *self._fetch(download, choices, errand)]

        def copied(errand: LaunchStep) -> list[BundleFile]:
            return [*extra, *(file for installed in ours for file in _recorded(installed.root, installed.record))]

        imports = list(modules.values())
        bundles = [Bundle(f"{kind}-{wheels.digest(version, download)}", imports, True, fetched)]
        if all(any(map(platform.accepts, installed.tags)) for installed in ours):
            records = [installed.record for installed in ours]
            bundles.insert(0, Bundle(f"{kind}-{wheels.digest(version, records)}", imports, False, copied))
        return bundles

    def _fetch(self, name: str, choices: list[list[str]], errand: LaunchStep) -> list[BundleFile]:
        errand.begin("fetching wheels")
        folder = wheels.fetch(name, choices, self.host.platform, self.cache, errand)
        return [BundleFile(str(path.relative_to(folder)), path) for path in folder.rglob("*") if path.is_file()]


def requirements_name(path: str, cluster: str, platform: Platform) -> str:
    """What a path or URL holds can change under the same words, so each cluster fetches those afresh."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise LaunchError("reading the requirements", f"{path}: {error.strerror}") from None
    settled = all(map(_BY_NAME.fullmatch, content.decode("utf-8-sig", "replace").splitlines()))
    return f"packages-{wheels.digest(content, platform, settled or cluster)}"


def supply(conversation: AgentClient, alternatives: list[Bundle], stage: str) -> str:
    """Make sure that the host has one of these bundles. Returns its name."""
    errand = conversation.errand
    if cached := conversation.ask("find", bundles=[bundle.name for bundle in alternatives]):
        return str(cached)
    for bundle in alternatives:
        files = bundle.files(errand)
        errand.begin(stage)
        problem = conversation.ask("receive", then=_stream(files), bundle=bundle.name, modules=bundle.modules)
        if not problem:
            return bundle.name
    raise errand.failure(f"the host's Python cannot load it: {problem}")


def _stream(files: Iterable[BundleFile]) -> Iterator[bytes]:
    """Each file as a line that describes it, then its bytes. That needs no archive here and no tar there."""
    pending = bytearray()
    for file in files:
        for piece in _pieces(file):
            pending += piece
            if len(pending) >= agent.PIECE_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending) + b"[]\n"


def _pieces(file: BundleFile) -> Iterator[bytes]:
    def header(status: os.stat_result, size: int) -> bytes:
        return json.dumps([file.name, size, bool(status.st_mode & 0o100), status.st_mtime]).encode() + b"\n"

    if file.frozen:
        status, content = file.frozen
        yield header(status, len(content)) + content
        return
    with file.path.open("rb") as source:
        status = os.fstat(source.fileno())
        yield header(status, status.st_size)
        yield from iter(lambda: source.read(agent.PIECE_BYTES), b"")


@functools.cache
def _own_code() -> tuple[str, list[BundleFile]]:
    """This package's hash and files, read once so that all of a head's nodes run the same code."""
    package = Path(PACKAGE)
    paths = sorted(package.rglob("*.py"))
    sources = [
        BundleFile(str(path.relative_to(package.parent)), path, (path.stat(), path.read_bytes())) for path in paths
    ]
    version = wheels.digest([(file.name, file.frozen[1]) for file in sources if file.frozen])
    return version, _with_bytecode(sources)


@functools.cache
def _installed(distribution: str, module: str) -> Installed:
    """Found by import path, which neither imports the module nor depends on what else is installed."""
    spec = importlib.util.find_spec(module)
    root = Path(spec.origin).parent.parent if spec and spec.origin else Path(os.devnull)
    pin = distribution
    for metadata in root.glob(f"{distribution}-*.dist-info"):
        pin = f"{distribution}=={metadata.stem.partition('-')[2]}"
        with contextlib.suppress(OSError):  # Debian's packages keep no record of their files.
            tags = re.findall(r"(?m)^Tag: (\S+-\S+-\S+)", (metadata / "WHEEL").read_text())
            record = (metadata / "RECORD").read_text()
            if f"{module}/__init__.py," in record:  # That of an editable installation holds no code.
                return Installed(root, pin, tags, record)
    return Installed(root, pin, [], "")


@functools.cache
def _recorded(root: Path, record: str) -> list[BundleFile]:
    names = [row[0] for row in csv.reader(record.splitlines()) if row and not _NOT_NEEDED.search(row[0])]
    return _with_bytecode([BundleFile(name, root / name) for name in names if os.path.isfile(f"{root}/{name}")])


def _with_bytecode(files: list[BundleFile]) -> list[BundleFile]:
    """Add what has been compiled here already. Python ignores any that is out of date."""
    compiled = []
    for file in files:
        if file.name.endswith(".py") and os.path.isfile(path := importlib.util.cache_from_source(str(file.path))):
            name = os.path.join(os.path.dirname(file.name), "__pycache__", os.path.basename(path))
            compiled.append(BundleFile(name, Path(path)))
    return files + compiled


def requirements_here(path: str | None, cluster: str, cache: Path, errand: LaunchStep) -> tuple[str, ...]:
    """The folder, if any, with a requirements file's packages for this machine's own Python."""
    if not path:
        return ()
    errand.begin("fetching wheels")
    platform = Platform(**agent.platform())
    return (str(wheels.fetch(requirements_name(path, cluster, platform), [["-r", path]], platform, cache, errand)),)
