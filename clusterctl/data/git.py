"""In a work tree, git itself says which files are tracked and which are ignored."""

import os
import subprocess
from collections.abc import Sequence

# Of git's own variables, only those that find its programs and the user's settings are passed on. Others name another
# repository, as a hook's do, or change how paths are read and what is printed.
_PASSED_ON = ("GIT_CONFIG_", "GIT_EXEC_PATH", "GIT_DISCOVERY_ACROSS_FILESYSTEM")


class WorkTree:
    """One folder of a work tree. Making one raises `OSError` if git is missing, is broken or will not read it."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, "")
        self.tracked: set[str] = set()  # The tracked files, and with a `/` the folders that hold any.
        self.ignored([self._folder + "any"])  # Fail now, while the caller can still do without git.
        for name in _git(self._folder, "ls-files", "-z"):
            self.tracked.add(self._folder + name)
            while (name := name.rpartition("/")[0]) and f"{self._folder}{name}/" not in self.tracked:
                self.tracked.add(f"{self._folder}{name}/")

    def ignored(self, paths: Sequence[str]) -> dict[str, str]:
        """Give those of the paths that git would not add, each with the name of the file that says so."""
        asked = [path for path in paths if path not in self.tracked]
        if not asked:
            return {}
        names = b"".join(os.fsencode(f"./{path[len(self._folder) :]}\0") for path in asked)
        fields = _git(
            self._folder, "check-ignore", "--stdin", "-z", "--verbose", "--non-matching", "--no-index", stdin=names
        )
        if len(fields) != 4 * len(asked):
            raise OSError(f"git check-ignore did not answer for every path in {self._folder}")
        verdicts = zip(asked, fields[::4], fields[2::4], strict=True)
        return {path: source for path, source, pattern in verdicts if source and not pattern.startswith("!")}


def checked_out(folder: str) -> tuple[str, bool]:
    """Give the commit, if there is one, and whether any tracked file differs from it."""
    try:
        lines = _git(folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno", "-z")
    except OSError:
        return "", False
    commit = lines[0].removeprefix("# branch.oid ")
    return commit if commit.isalnum() else "", any(not line.startswith("#") for line in lines)


def _git(folder: str, *words: str, stdin: bytes = b"") -> list[str]:
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("GIT_") or name.startswith(_PASSED_ON)
    }
    done = subprocess.run(["git", *words], cwd=folder, env=variables, input=stdin, capture_output=True)
    nothing_is_ignored = words[0] == "check-ignore" and done.returncode == 1 and done.stdout
    if done.returncode and not nothing_is_ignored:
        raise OSError(f"git {words[0]} failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).split("\0")[:-1]
