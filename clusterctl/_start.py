"""Daemons, runners and the commands that the head runs start from this script: `python _start.py ROLE ARGUMENT...`.

Starting by path gives a child this very installation, also where it is not on the import path, as on an SSH host.
"""

import gc
import os
import sys

if __name__ == "__main__":
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if root not in sys.path:
        sys.path.insert(0, root)
        # A runtime that was sent holds only what we need. Any other folder may have packages that would hide this
        # Python's own, so it goes last.
        if not __import__("clusterctl.base.processes", fromlist=["is_bundled"]).is_bundled():
            sys.path.append(sys.path.pop(0))
    role = sys.argv[1].replace("client.far_end", "admin.far_end")  # The `entry` of a format 2 folder names it so.
    if role == "cli":
        del sys.argv[1]
        __import__("clusterctl.__main__", fromlist=["main"]).main()
    else:
        gc.disable()  # Imports make many objects, and no garbage.
        name = role if "." in role else f"{role}.main"
        module = __import__(f"clusterctl.{name}", fromlist=["main"])
        gc.freeze()
        gc.enable()
        module.main(*sys.argv[2:])
