"""Which wheels and binaries a platform can load, and what each tool calls that platform."""

import re
from collections.abc import Iterable
from pathlib import Path

from clusterctl.protocol.stored import Platform

_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
# uv knows these minor versions of glibc.
_UV_GLIBCS = (17, 28, *range(31, 41))
_GLIBC_SYMBOL = re.compile(rb"\0GLIBC_2\.([0-9]+)")
_PYTHON_LIBRARY = re.compile(rb"\0(lib(?:ssl|crypto|sqlite3|ffi|z|bz2|lzma|expat|crypt)\.so(?:\.[0-9]+)+)(?=\0)")


def numbers(version: str) -> tuple[int, int]:
    """Give the first two numbers of a version."""
    major, minor, *_ = [*map(int, re.findall(r"[0-9]+", version)), 0, 0]
    return major, minor


def accepts(platform: Platform, tag: str) -> bool:
    """Tell whether a wheel with this tag, such as `cp311-cp311-manylinux_2_28_x86_64`, is for the platform.

    A plain `linux` tag says nothing of the libc, so such a wheel's binaries must also pass `has_libc_for`.
    """
    pythons, abi, systems = (part.split(".") for part in tag.split("-"))
    if systems != ["any"] and not set(systems) & set(_systems(platform)):
        return False
    minors = range(platform.minor + 1)
    if abi == ["none"]:
        return not {"py3", f"cp3{platform.minor}", *(f"py3{older}" for older in minors)}.isdisjoint(pythons)
    if platform.implementation != "cpython":
        return False
    is_stable = ("abi3t" if "t" in platform.abi_flags else "abi3") in abi
    is_old_enough = any(f"cp3{older}" in pythons for older in minors)
    return f"cp3{platform.minor}{platform.abi_flags}" in abi or (is_stable and is_old_enough)


def is_as_good(host: Platform, own: Platform) -> bool:
    """Tell whether a host can load whatever that other platform can."""
    return host._replace(release="") == own._replace(release="") and numbers(host.release) >= numbers(own.release)


def has_libc_for(platform: Platform, binaries: Iterable[bytes]) -> bool:
    """Tell whether the platform has each version of glibc's symbols that these binaries ask for."""
    newest = max((int(minor) for binary in binaries for minor in _GLIBC_SYMBOL.findall(binary)), default=0)
    return newest <= (numbers(platform.release)[1] if platform.libc == "glibc" else 0)


def python_libraries(binary: bytes) -> set[str]:
    """Give the shared libraries that a binary names, among those that a Python takes from its system."""
    return {name.decode() for name in _PYTHON_LIBRARY.findall(binary)}


def system_libraries() -> list[str]:
    """Give those of a Python's shared libraries that this machine has."""
    try:
        return sorted(python_libraries(Path("/etc/ld.so.cache").read_bytes().replace(b"/", b"\0")))
    except OSError:
        return []


def site_packages(platform: Platform) -> str:
    """Give the folder for packages, from an environment's prefix."""
    suffix = "t" if "t" in platform.abi_flags else ""
    return f"lib/python3.{platform.minor}{suffix}/site-packages"


def uv_names(platform: Platform) -> list[str]:
    """Give uv's name for the platform. If it has none for that glibc, give the next older, and then the next newer."""
    machine = "aarch64" if platform.machine == "arm64" else platform.machine
    if platform.libc == "macos":
        return [f"{machine}-apple-darwin"]
    if platform.libc == "musl":
        return [f"{machine}-unknown-linux-musl"]
    glibc = numbers(platform.release)[1]
    older = [known for known in _UV_GLIBCS if known <= glibc][-1:]
    newer = [known for known in _UV_GLIBCS if known > glibc and glibc not in _UV_GLIBCS][:1]
    return [f"{machine}-manylinux_2_{known}" for known in (*older, *newer)]


def conda_name(platform: Platform) -> str:
    """Name the part of a conda channel that has the platform's packages."""
    system = {"glibc": "linux", "macos": "osx"}.get(platform.libc, platform.libc)
    return f"{system}-{'64' if platform.machine == 'x86_64' else platform.machine}"


def markers(platform: Platform, version: str) -> dict[str, str]:
    """Give the values that a requirement's markers have on the platform, with that version of Python."""
    system = "Darwin" if platform.libc == "macos" else "Linux"
    return {
        "implementation_name": platform.implementation,
        "implementation_version": version,
        "platform_machine": platform.machine,
        "platform_system": system,
        "python_full_version": version,
        "python_version": f"3.{platform.minor}",
        "sys_platform": system.lower(),
    }


def _systems(platform: Platform) -> list[str]:
    """Return the platform tags of the wheels that it can load."""
    major, minor = numbers(platform.release)
    machines = [platform.machine]
    if platform.libc == "glibc":
        names = ["linux", *(f"manylinux_2_{older}" for older in range(minor, 4, -1))]
        names += [name for needed, name in _OLD_MANYLINUX.items() if needed <= minor]
    elif platform.libc == "musl":
        names = [f"musllinux_1_{older}" for older in range(minor, 0, -1)]
    elif platform.libc == "macos":
        names = [f"macosx_{older}_0" for older in range(major, 10, -1)]
        names += [f"macosx_10_{older}" for older in range(minor if major == 10 else 16, 8, -1)]
        machines.append("universal2")
    else:
        names = []
    return [f"{name}_{machine}" for name in names for machine in machines]
