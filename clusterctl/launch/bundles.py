"""What a host needs before a node can run goes as bundles: tar archives that travel once and are cached by name."""

import functools
import importlib.util
import io
import os
import re
import tarfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from clusterctl.base.processes import PACKAGE
from clusterctl.environments.distributions import Distribution, Distributions
from clusterctl.environments.installations import Installation
from clusterctl.environments.packages import Member, PackageContents
from clusterctl.environments.platforms import site_packages
from clusterctl.environments.uv import Resolver, Unobtainable, digest, site_in
from clusterctl.launch import wheels
from clusterctl.launch.agent_client import AgentClient, HostInfo
from clusterctl.launch.launcher import LaunchStep
from clusterctl.protocol.stored import Platform

# These map each distribution that a host needs to its module.
LIBRARIES = {"pyzmq": "zmq", **{name: name for name in ("msgpack", "cloudpickle", "psutil", "pathspec")}}
NUMPY = {"numpy": "numpy"}

# This matches a fifth of numpy's bytes and half of its files, none of which it imports.
_NOT_NEEDED = re.compile(r"\.pyi$|/tests/(data/|(.*/)?test_[^/]*$)")

_reading = threading.Lock()


class Bundle(NamedTuple):
    """A bundle is a folder of packages, whose files are listed only if it has to be sent."""

    name: str  # The name is known without fetching anything, so that a host that has it costs nothing.
    modules: list[str]  # Importing these on the host is the proof that it works there.
    is_fetched: bool  # It comes from wheels, rather than from this installation.
    files: Callable[[LaunchStep], Iterable[Member]]


class RuntimeBundles:
    """Chooses the bundles for one host. Each method gives alternatives, best first, or none if none is needed."""

    def __init__(self, host: HostInfo, cache: Path) -> None:
        self.host = host
        self.cache = cache

    def runtime(self) -> list[Bundle]:
        with _reading:
            version, files = _own_code()
        return self._alternatives("runtime", LIBRARIES, version, files)

    def numpy(self) -> list[Bundle]:
        return [] if self.host.has_numpy else self._alternatives("numpy", NUMPY, "", [])

    def _alternatives(self, kind: str, modules: dict[str, str], version: str, extra: list[Member]) -> list[Bundle]:
        """Offer a copy of this installation's files if the host can load them, and then wheels for its platform."""
        platform = self.host.platform
        ours = [_installed(distribution, module) for distribution, module in modules.items()]
        pins = [f"{name}=={each.version}" if each else name for name, each in zip(modules, ours, strict=True)]
        download = f"{kind}-prefix-{digest(pins, platform)}"

        def install(resolver: Resolver, target: Path) -> None:
            try:
                resolver.install(pins, target)
            except Unobtainable:  # Our own versions may have no wheels for a host that is much older or newer.
                resolver.install(modules, target)

        def fetched(step: LaunchStep) -> list[Member]:
            folder = site_in(wheels.fetch(self.cache / download, install, platform, step))
            paths = filter(Path.is_file, folder.rglob("*"))
            return [*extra, *(Member(str(path.relative_to(folder)), str(path)) for path in paths)]

        loadable = list(filter(None, (_loadable(each, platform) for each in ours)))

        def copied(step: LaunchStep) -> list[Member]:
            return [*extra, *(member for each in loadable for member in _imported(each, platform))]

        imports = list(modules.values())
        bundles = [Bundle(f"{kind}-{digest(version, download)}", imports, is_fetched=True, files=fetched)]
        # A copy of a conda environment's Python has come with those of the runtime's libraries that conda installed.
        if len(loadable) == len(ours) or (extra and self.host.has_sent_python):
            identities = [each[:3] for each in loadable]
            bundles.insert(0, Bundle(f"{kind}-{digest(version, identities)}", imports, is_fetched=False, files=copied))
        return bundles


def send_bundle(client: AgentClient, alternatives: list[Bundle], stage: str) -> str:
    """Make sure that the host has one of these bundles, and return its name."""
    step = client.step
    if cached := client.ask("find", bundles=[bundle.name for bundle in alternatives]):
        return str(cached)
    for bundle in alternatives:
        files = bundle.files(step)
        step.begin(stage)
        client.request("receive", bundle=bundle.name, modules=bundle.modules)
        write_tar(files, cast(IO[bytes], client))
        client.write(b"\n")  # This tells the agent that the archive is whole.
        problem = client.expect("reply")
        if not problem:
            return bundle.name
    raise step.failure(f"the host's Python cannot load it: {problem}")


def write_tar(members: Iterable[Member], file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w|", format=tarfile.GNU_FORMAT) as archive:
        for member in members:
            entry = tarfile.TarInfo(member.name)
            entry.mode = 0o700 if os.access(member.path, os.X_OK) else 0o600
            if os.path.exists(member.path):  # Bytecode is valid only beside a source of the same age.
                entry.mtime = int(os.path.getmtime(member.path))
            if member.link:
                entry.type, entry.linkname = tarfile.SYMTYPE, member.link
                archive.addfile(entry)
            else:
                content = Path(member.path).read_bytes() if member.content is None else member.content
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


@functools.cache
def _own_code() -> tuple[str, list[Member]]:
    """Return this package's hash and files, which are read once so that all of a head's nodes run the same code."""
    package, version, members = Path(PACKAGE), [], []
    for source in sorted(package.rglob("*.py")):
        name, compiled = source.relative_to(package.parent), Path(importlib.util.cache_from_source(str(source)))
        members.append(Member(str(name), str(source), source.read_bytes()))
        version.append((str(name), members[-1].content))
        if compiled.exists():  # Python ignores it if it is out of date.
            members.append(Member(f"{name.parent}/__pycache__/{compiled.name}", content=compiled.read_bytes()))
    return digest(version), members


@functools.cache
def _installed(distribution: str, module: str) -> Distribution | None:
    """Find a distribution by import path, which neither imports it nor depends on what else is installed."""
    spec = importlib.util.find_spec(module)
    sites = [str(Path(spec.origin).parent.parent)] if spec and spec.origin else []
    return Distributions(Installation(sites)).get(distribution)


@functools.cache
def _loadable(installed: Distribution | None, platform: Platform) -> PackageContents | None:
    if installed and not installed.is_editable and installed.loads_on(platform):
        return installed.contents(platform)
    return None


def _imported(contents: PackageContents, platform: Platform) -> Iterator[Member]:
    """List the files of a package that a host needs, by their paths from the folder of packages."""
    for member in contents.members():
        outside, _, name = member.name.partition(f"{site_packages(platform)}/")
        if not outside and not _NOT_NEEDED.search(name) and os.path.isfile(member.path):
            yield member._replace(name=name)
