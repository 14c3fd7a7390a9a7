"""Has a Python describe itself.

It also runs as a script in other Pythons, so it needs only the standard library, and syntax that Python 3.6 can read.
"""

import os
import sys


def platform() -> "tuple[str, int, str, str, str, str]":
    """Return the fields of `Platform`."""
    system, _, release, _, machine = os.uname()
    if system == "Darwin":
        from platform import mac_ver

        libc, release = "macos", mac_ver()[0]
    elif system == "Linux":
        try:
            libc, release = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()
        except (ValueError, OSError):
            libc, release = "musl", "1.2"
    else:
        libc = system.lower()
    return sys.implementation.name, sys.version_info.minor, sys.abiflags, machine, libc, release


def interpreter() -> "list[object]":
    """Return the fields of `Interpreter`."""
    stdlib = os.path.dirname(os.__file__)
    standard = (stdlib, os.path.join(stdlib, "lib-dynload"), os.path.dirname(sys.executable))
    path = [os.path.abspath(entry) for entry in map(str, sys.path) if os.path.isdir(entry) and entry not in standard]
    base = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    version = "{}.{}.{}".format(*sys.version_info)
    return [sys.executable, version, platform(), sys.prefix, sys.base_prefix, base, stdlib, path]


if __name__ == "__main__":
    import json

    print("\n" + json.dumps(interpreter()))
