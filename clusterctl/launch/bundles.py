"""This module sends a host what it lacks, as bundles: folders of files that travel once and are cached by name."""

import contextlib
import csv
import functools
import importlib.util
import io
import os
import re
import tarfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from clusterctl.base.processes import PACKAGE
from clusterctl.environments import platforms
from clusterctl.environments.installations import interpreter_at, this_interpreter
from clusterctl.environments.uv import RequirementsFile, Resolver, Unobtainable, digest
from clusterctl.errors import InvalidRequest
from clusterctl.launch import wheels
from clusterctl.launch.agent_client import AgentClient, HostInfo
from clusterctl.launch.launcher import LaunchError, LaunchStep
from clusterctl.protocol.stored import NodeSpec, Platform

# These map each distribution that a host needs to its module.
LIBRARIES = {"pyzmq": "zmq", **{name: name for name in ("msgpack", "cloudpickle", "psutil", "pathspec")}}
NUMPY = {"numpy": "numpy"}

# This matches a fifth of numpy's bytes and half of its files, none of which it imports.
_NOT_NEEDED = re.compile(r"^\.\./|__pycache__/|\.pyi$|/tests/(data/|(.*/)?test_[^/]*$)")

_Install = Callable[[Resolver, Path], object]
_reading = threading.Lock()


class BundleFile(NamedTuple):
    """This is one file of a bundle."""

    name: str  # The name is its path within the bundle.
    path: Path
    frozen: tuple[os.stat_result, bytes] | None = None  # This is the file as it was when the bundle was named.


class Bundle(NamedTuple):
    """A bundle is a folder of packages, whose files are listed only if it has to be sent."""

    name: str  # The name is known without fetching anything, so that a host that has it costs nothing.
    modules: list[str]  # Importing these on the host is the proof that it works there.
    fetched: bool  # It comes from wheels, rather than from this installation.
    files: Callable[[LaunchStep], Iterable[BundleFile]]


class Installed(NamedTuple):
    """This describes a distribution in this installation."""

    root: Path
    pin: str
    tags: list[str]  # There are none if its files cannot travel.
    record: str


class RuntimeBundles:
    """This chooses the bundles for one host. Each method gives alternatives, best first, or none if none is needed."""

    def __init__(self, host: HostInfo, cache: Path) -> None:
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
        name, install = _requirements(path, cluster, self.host.platform)
        return [Bundle(name, [], True, lambda step: self._fetch(name, install, step))]

    def _alternatives(self, kind: str, modules: dict[str, str], version: str, extra: list[BundleFile]) -> list[Bundle]:
        """Offer a copy of this installation's files if the host can load them, and then wheels for its platform."""
        platform = self.host.platform
        ours = [_installed(distribution, module) for distribution, module in modules.items()]
        pins = [installed.pin for installed in ours]
        download = f"{kind}-{digest(pins, platform)}"

        def install(resolver: Resolver, target: Path) -> None:
            try:
                resolver.install(pins, target)
            except Unobtainable:  # Our own versions may have no wheels for a host that is much older or newer.
                resolver.install(modules, target)

        def fetched(step: LaunchStep) -> list[BundleFile]:
            return [*extra, *self._fetch(download, install, step)]

        loadable = [each for each in ours if any(platforms.accepts(platform, tag) for tag in each.tags)]

        def copied(step: LaunchStep) -> list[BundleFile]:
            return [*extra, *(file for each in loadable for file in _recorded(each.root, each.record))]

        imports = list(modules.values())
        bundles = [Bundle(f"{kind}-{digest(version, download)}", imports, True, fetched)]
        # A copy of a conda environment's Python has come with those of the runtime's libraries that conda installed.
        if loadable == ours or (extra and self.host.has_sent_python):
            records = [each.record for each in loadable]
            bundles.insert(0, Bundle(f"{kind}-{digest(version, records)}", imports, False, copied))
        return bundles

    def _fetch(self, name: str, install: _Install, step: LaunchStep) -> list[BundleFile]:
        step.begin("fetching wheels")
        folder = wheels.fetch(self.cache / name, install, self.host.platform, step)
        return [BundleFile(str(path.relative_to(folder)), path) for path in folder.rglob("*") if path.is_file()]


def _requirements(path: str, cluster: str, platform: Platform) -> tuple[str, _Install]:
    """Name a requirements file's bundle, and say how to fill it. Each cluster fetches afresh what a path or URL has."""
    try:
        file = RequirementsFile(path)
    except InvalidRequest as error:
        raise LaunchError("reading the requirements", str(error)) from None
    name = f"packages-{digest(file.digest, platform, file.says_it_all or cluster)}"
    return name, lambda resolver, target: resolver.install_file(file, target)


def send_bundle(client: AgentClient, alternatives: list[Bundle], stage: str) -> str:
    """Make sure that the host has one of these bundles, and return its name."""
    step = client.step
    if cached := client.ask("find", bundles=[bundle.name for bundle in alternatives]):
        return str(cached)
    for bundle in alternatives:
        files = bundle.files(step)
        step.begin(stage)
        client.request("receive", bundle=bundle.name, modules=bundle.modules)
        _write_archive(files, client)
        problem = client.expect("reply")
        if not problem:
            return bundle.name
    raise step.failure(f"the host's Python cannot load it: {problem}")


def _write_archive(files: Iterable[BundleFile], client: AgentClient) -> None:
    """Send the files as a tar archive, and then the newline that tells the agent that it is whole."""
    with tarfile.open(fileobj=cast(BinaryIO, client), mode="w|") as archive:
        for file in files:
            status, content = file.frozen or (file.path.stat(), None)
            entry = tarfile.TarInfo(file.name)
            entry.size = status.st_size if content is None else len(content)
            entry.mode = 0o700 if status.st_mode & 0o100 else 0o600
            entry.mtime = int(status.st_mtime)  # Bytecode is valid only beside a source of the same age.
            with file.path.open("rb") if content is None else io.BytesIO(content) as source:
                archive.addfile(entry, source)
    client.write(b"\n")


@functools.cache
def _own_code() -> tuple[str, list[BundleFile]]:
    """Return this package's hash and files, which are read once so that all of a head's nodes run the same code."""
    package = Path(PACKAGE)
    paths = sorted(package.rglob("*.py"))
    sources = [
        BundleFile(str(path.relative_to(package.parent)), path, (path.stat(), path.read_bytes())) for path in paths
    ]
    version = digest([(file.name, file.frozen[1]) for file in sources if file.frozen])
    return version, _with_bytecode(sources)


@functools.cache
def _installed(distribution: str, module: str) -> Installed:
    """Find a distribution by import path, which neither imports it nor depends on what else is installed."""
    spec = importlib.util.find_spec(module)
    root = Path(spec.origin).parent.parent if spec and spec.origin else Path(os.devnull)
    pin = distribution
    for metadata in root.glob(f"{distribution}-*.dist-info"):
        pin = f"{distribution}=={metadata.stem.partition('-')[2]}"
        with contextlib.suppress(OSError):  # Debian's packages keep no record of their files.
            # One that was built for its own machine, as conda's are, may need libraries that lie outside it.
            tags = re.findall(r"(?m)^Tag: (\S+-\S+-(?!linux_)\S+)", (metadata / "WHEEL").read_text())
            record = (metadata / "RECORD").read_text()
            if f"{module}/__init__.py," in record:  # That of an editable installation holds no code.
                return Installed(root, pin, tags, record)
    return Installed(root, pin, [], "")


@functools.cache
def _recorded(root: Path, record: str) -> list[BundleFile]:
    """Return the files that a distribution's RECORD lists and that a host needs."""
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


def requirements_here(spec: NodeSpec, cluster: str, cache: Path, step: LaunchStep) -> tuple[str, ...]:
    """Return the folder, if any, with a node's requirements for its Python, as this machine has that."""
    path, python = spec.requirements, os.path.expanduser(spec.python or "")
    if not path:
        return ()
    step.begin("fetching wheels")
    platform = ((python and interpreter_at(python)) or this_interpreter()).platform
    name, install = _requirements(path, cluster, platform)
    return (str(wheels.fetch(cache / name, install, platform, step)),)
