"""This is the entry point of `clusterctl` and of `python -m clusterctl`."""

import sys


def main() -> None:
    try:
        from clusterctl.cli import app
    except KeyboardInterrupt:  # Importing takes long enough for Ctrl-C to come first.
        sys.exit(130)
    app.main()


if __name__ == "__main__":
    main()
