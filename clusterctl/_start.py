"""The script that daemons and runners start from: `python _start.py ROLE ARGUMENT...`.

Starting by path gives a child this very installation, also where it is not on the import path, as on an SSH host.
"""

import os
import sys

if __name__ == "__main__":
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if root not in sys.path:
        sys.path.insert(0, root)
    __import__(f"clusterctl.{sys.argv[1]}.main", fromlist=["main"]).main(*sys.argv[2:])
