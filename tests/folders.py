"""Comparing folders."""

import os
import stat


def picture(folder, times=False):
    """Give all that is in a folder: each link's target, and each file's and folder's mode and content."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = set(folders) - {".git"}
        for path in (os.path.join(parent, name) for name in (*folders, *files) if name != ".git"):
            details, name = os.lstat(path), os.path.relpath(path, folder)
            if stat.S_ISLNK(details.st_mode):
                found[name] = ("link", os.readlink(path).replace(str(folder), "FOLDER"))
            elif stat.S_ISDIR(details.st_mode):
                found[name] = ("folder", oct(details.st_mode))
            else:
                with open(path, "rb") as file:
                    found[name] = ("file", oct(details.st_mode), file.read(), details.st_mtime_ns * times)
    return found
