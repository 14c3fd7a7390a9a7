"""Gets a Python for a host: a copy of one on this machine if that can be moved, or else conda-forge's."""

import glob
import json
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import private_folder, tree
from clusterctl.environments import platforms
from clusterctl.environments.conda import CondaPrefix, is_conda
from clusterctl.environments.installations import this_interpreter
from clusterctl.environments.packages import Member, PackageContents
from clusterctl.environments.uv import Resolver, Run, Unobtainable, digest, redacted, site_in
from clusterctl.protocol.stored import Interpreter, Platform

_NOT_NEEDED = re.compile(r"(site|dist)-packages|test|idlelib|turtledemo|config-.*|EXTERNALLY-MANAGED|.*\.opt-.\.pyc")
# A Python that has been moved looks for certificates and time zones where it was built. This line finds them again.
_MOVED = (
    "import os, sys; [os.environ.setdefault('SSL_CERT_FILE', path) for path in ('/etc/ssl/certs/ca-certificates.crt', "
    "'/etc/pki/tls/certs/ca-bundle.crt', '/etc/ssl/cert.pem', sys.base_prefix + '/ssl/cacert.pem') "
    "if os.path.exists(path)]; "
    "os.environ.setdefault('PYTHONTZPATH', sys.base_prefix + '/share/zoneinfo:/usr/share/zoneinfo')\n"
)
# py-rattler is large and seldom needed, so it is fetched on first use and runs in a process of its own.
_RATTLER = "py-rattler==0.30.*"
_FETCH = """
import asyncio, json, sys
folder, prefix, spec, subdir, system = json.loads(sys.argv[1])
sys.path.insert(0, folder)
import rattler

async def main():
    fields = [(rattler.PackageName(name), rattler.Version(version)) for name, version in system]
    virtual = [rattler.GenericVirtualPackage(*each, rattler.BuildString("0")) for each in fields]
    records = await rattler.solve(["conda-forge"], [spec], platforms=[subdir, "noarch"], virtual_packages=virtual)
    await rattler.install(records, prefix, platform=rattler.Platform(subdir), show_progress=False)

asyncio.run(main())
"""


class Python(NamedTuple):
    """A Python that runs wherever its packages are unpacked."""

    version: str
    platform: Platform
    packages: list[PackageContents]
    conda: CondaPrefix | None = None  # Its packages come from here.


def copy_of(interpreter: Interpreter, host: Platform, libraries: Collection[str] | None) -> Python | None:
    """Describe a copy of a Python, or give None if that would not run on a host, with its libraries if known."""
    platform = interpreter.platform._replace(release=host.release)
    if (platform.machine, platform.libc) != (host.machine, host.libc):
        return None
    if is_conda(interpreter.base_prefix):
        conda = CondaPrefix(interpreter.base_prefix)
        return _from_conda(conda, platform) if "python" in conda.records and conda.loads_on(platform) else None
    if platform.libc != "glibc" or not (binaries := _binaries(interpreter)):
        return None
    modules = Path(interpreter.stdlib, "lib-dynload").glob("*.so")
    contents = [*(member.content or b"" for member in binaries), *(path.read_bytes() for path in modules)]
    needed = set().union(*map(platforms.python_libraries, contents))
    if not platforms.has_libc_for(platform, contents) or (libraries is not None and not needed.issubset(libraries)):
        return None
    identity = interpreter.base_executable, [os.stat(member.path).st_mtime_ns for member in binaries]
    python = PackageContents(
        "python", interpreter.version, identity, lambda: [*binaries, *_standard_library(interpreter)]
    )
    headers = PackageContents(
        "python-headers", interpreter.version, (identity, "headers"), lambda: _headers(interpreter)
    )
    return Python(interpreter.version, platform, [python, headers, _relocation(platform)])


def fetch(version: str, host: Platform, cache: Path, run: Run) -> Python:
    """Fetch conda-forge's Python of that version, such as 3.12 or 3.12.4, for a host."""
    if host.libc not in ("glibc", "macos"):
        raise Unobtainable(f"conda-forge has no Python for {host.libc}")
    subdir = platforms.conda_name(host)
    prefix = private_folder(cache) / f"python-{version}-{subdir}-{digest(host.release)[:6]}"
    if not prefix.exists():
        release = ("__osx" if host.libc == "macos" else "__glibc", host.release)
        try:
            with tempfile.TemporaryDirectory(dir=cache) as partial:
                own = this_interpreter()
                Resolver(own.platform, own.version, run).install([_RATTLER], Path(partial, "rattler"))
                order = [
                    str(site_in(Path(partial, "rattler"))),
                    f"{partial}/prefix",
                    f"python={version}",
                    subdir,
                    [release, ("__unix", "0")],
                ]
                fetcher = run([sys.executable, "-I", "-c", _FETCH, json.dumps(order)], os.environ, "/")
                if fetcher.returncode:
                    raise Unobtainable(redacted(fetcher.stderr.strip().rpartition("\n")[2]))
                if not prefix.exists():  # Another process may have been quicker.
                    Path(partial, "prefix").rename(prefix)
        except Unobtainable as error:
            raise Unobtainable(f"Python {version} cannot be fetched from conda-forge for {subdir}: {error}") from None
    return _from_conda(CondaPrefix(str(prefix)), host._replace(implementation="cpython", abi_flags=""))


def _from_conda(conda: CondaPrefix, platform: Platform) -> Python:
    version = conda.records["python"]["version"]
    platform = platform._replace(minor=platforms.numbers(version)[1])
    return Python(version, platform, [*map(conda.contents, conda.closure(())), _relocation(platform)], conda)


def _relocation(platform: Platform) -> PackageContents:
    member = Member(f"{platforms.site_packages(platform)}/clusterctl-moved.pth", content=_MOVED.encode())
    return PackageContents("", "", member, lambda: [member])


def _binaries(interpreter: Interpreter) -> list[Member]:
    """Give the executable and its libpython, if it has one. Give nothing if it could not find that elsewhere."""
    executable, library = Path(interpreter.base_executable).read_bytes(), f"{interpreter.base_prefix}/lib"
    members = []
    if name := re.search(rb"libpython3[0-9.]*t?\.so[0-9.]*", executable):
        # The search path in the executable is overwritten, since LD_LIBRARY_PATH would reach all that a task runs.
        absolute, relative = b"\0%s\0" % os.fsencode(library), b"\0$ORIGIN/../lib\0"
        if len(relative) <= len(absolute):
            executable = executable.replace(absolute, relative.ljust(len(absolute), b"\0"), 1)
        path = Path(library, name[0].decode())
        if b"$ORIGIN/../lib" not in executable or not path.exists():
            return []
        members.append(Member(f"lib/{path.name}", str(path), path.read_bytes()))
    return [Member(f"bin/python3.{interpreter.platform.minor}", interpreter.base_executable, executable), *members]


def _standard_library(interpreter: Interpreter) -> Iterator[Member]:
    start = os.path.relpath(interpreter.stdlib, interpreter.base_prefix)
    for folder, folders, files in os.walk(interpreter.stdlib):
        folders[:] = [name for name in folders if not _NOT_NEEDED.fullmatch(name)]
        for path in (f"{folder}/{name}" for name in files if not _NOT_NEEDED.fullmatch(name)):
            if os.path.isfile(path):
                yield Member(start + path[len(interpreter.stdlib) :], path)
    yield from (Member(f"bin/{name}", link=f"python3.{interpreter.platform.minor}") for name in ("python", "python3"))
    if b"dist-packages" in Path(interpreter.stdlib, "site.py").read_bytes():  # Debian's Python looks only there.
        yield Member(f"{start}/dist-packages", link="site-packages")


def _headers(interpreter: Interpreter) -> Iterator[Member]:
    """List what a task needs to compile against this Python, as Triton does."""
    name = f"python3.{interpreter.platform.minor}{interpreter.platform.abi_flags}"
    for path in filter(os.path.isfile, tree(f"{interpreter.base_prefix}/include/{name}")):
        member = Member(os.path.relpath(path, interpreter.base_prefix), path)
        # Debian's is only a switch between those of each processor, which lie among the system's headers.
        real = glob.glob(f"{interpreter.base_prefix}/include/{interpreter.platform.machine}-*/{name}/pyconfig.h")
        yield member._replace(path=real[0]) if real and path.endswith("/pyconfig.h") else member
