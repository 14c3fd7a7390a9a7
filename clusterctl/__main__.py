"""The entry point of `clusterctl` and of `python -m clusterctl`."""

import atexit
import contextlib
import gc
import os
import sys


def main() -> None:
    """Run a command. A quarter of its time would go on collecting garbage during imports, and on unloading them."""
    gc.set_threshold(100_000)
    status: list[int] = []
    atexit.register(_leave, status)  # Exit handlers run in reverse order, so this one comes after all others.
    try:
        from clusterctl.cli import app
    except KeyboardInterrupt:  # Importing takes long enough for Ctrl-C to come first.
        sys.exit(130)
    status.append(app.main())
    sys.exit(*status)


def _leave(status: list[int]) -> None:
    with contextlib.suppress(OSError, ValueError):  # Python's own exit then reports it.
        sys.stdout.flush()
        sys.stderr.flush()
        if status:
            os._exit(*status)


if __name__ == "__main__":
    main()
