"""What a node has of its own: its interpreter and packages, those of `up -r`, and what it lends to a job's Python."""

import contextlib
import functools
import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from clusterctl.base.files import remove, replacing
from clusterctl.base.limits import OLDEST_MINOR
from clusterctl.base.processes import PACKAGE, is_bundled
from clusterctl.environments import platforms
from clusterctl.environments.installations import Installation, interpreter_at, landmarks_at, this_interpreter
from clusterctl.environments.packages import SHEBANG
from clusterctl.launch.folders import NodeConfig
from clusterctl.node.prefix import Prefix, add_script
from clusterctl.node.variables import NodeVariables
from clusterctl.protocol.stored import NO_SYNC, SYNC, Interpreter, Recipe, Survey

# A runner, or a client in its task, imports these besides clusterctl, from the job's packages if those have them.
_RUNNERS_LIBRARIES = {"cloudpickle": "cloudpickle", "msgpack": "msgpack", "psutil": "psutil", "pyzmq": "zmq"}
_RUNTIME = os.path.dirname(PACKAGE.rstrip("/"))
# A task's own Python finds this module on its path, which steps aside for the host's clusterctl or else the node's.
_IMPORT_SHIM = """import sys
sys.path[:] = [*(entry for entry in sys.path if entry != {folder!a}), {runtime!a}]
del sys.modules[__name__]
import clusterctl
"""
_ACTIVATE = """export VIRTUAL_ENV={prefix} PATH={prefix}/bin:"$PATH"
deactivate() {{ :; }}
"""
# The job's environment is what `uv run` would bring about, and the host may have neither uv nor an index.
_UV = """#!/bin/sh
if [ "$1" != run ]; then
    IFS=:
    for folder in $PATH; do
        [ "$folder/uv" -ef "$0" ] || [ ! -x "$folder/uv" ] || exec "$folder/uv" "$@"
    done
    echo "uv: command not found" >&2; exit 127
fi
refuse() {{ echo "clusterctl: $1" >&2; exit 2; }}
shift; PATH={prefix}/bin:$PATH; is_ours=yes; folder=$PWD
while [ -n "$folder" ]; do
    [ ! -f "$folder/pyproject.toml" ] || is_ours=
    if (cd "$folder" && [ "${{UV_PROJECT_ENVIRONMENT:-.venv}}" -ef {prefix} ]); then is_ours=yes; break; fi
    folder=${{folder%/*}}
done
while :; do
    case $1 in
        --extra|--group|--no-group|--package|--project) shift 2;;
        --extra=*|--group=*|--all-*|--dev|--no-dev|--no-sync|--frozen|--locked|--offline|-q|--quiet) shift;;
        --active) shift; is_ours=yes;;
        -m|--module) shift; set -- python -m "$@"; break;;
        --) shift; break;;
        -*) refuse "uv run $1 is not supported on a host. For other packages, give submit -r FILE.";;
        *) break;;
    esac
done
case $1 in *.py)
    ! grep -qs '^# /// script' "$1" || refuse "$1 names packages of its own. Use: clusterctl submit -r $1 -- python $1"
    set -- python "$@"
esac
[ -n "$is_ours" ] || refuse "uv run means the project's environment, but the job has another. Activate it first."
exec "$@"
"""


class OwnPython:
    """The node's own Python, and its `scratch` folder. The methods that take a recipe block."""

    def __init__(self, config: NodeConfig, scratch: Path, variables: NodeVariables) -> None:
        self.required: Sequence[str] = ()  # The folder of the packages of `up -r`, if there are any.
        self.path = self._path_with_python(scratch / "bin")
        self.shim_folder = self._lend_clusterctl(scratch / "import") if is_bundled() else ""
        self._config = config
        self._scratch = scratch
        self._probe = functools.lru_cache(16)(interpreter_at)
        before, after = shutil.which("python3", path=variables.before_setup.get("PATH")), shutil.which("python3")
        self._by_setup = after if after != before else None  # The Python that `--setup` has put first on the PATH.

    def interpreter(self, recipe: Recipe) -> Interpreter:
        """Describe the Python that a job's packages are added to, with the node's own that the job is to see."""
        own, is_chosen = this_interpreter(), self._config.has_chosen_python
        borrowed = is_bundled() or (not _RUNTIME.startswith(sys.prefix) and own.path[-1:] == (_RUNTIME,))
        own = own._replace(path=[each for each in own.path if not (borrowed and each == _RUNTIME)])
        if self._by_setup and (found := self._probe(self._by_setup)):
            is_chosen = is_chosen or recipe.program != "" or found.prefix == own.prefix
            if recipe.program:
                own = found
        if recipe.mode == SYNC:
            return own._replace(path=())
        is_same_kind = own.platform == this_interpreter().platform
        path = list(self.required) if is_same_kind else []
        if is_chosen or recipe.mode == NO_SYNC:
            path += own.path
        if is_same_kind and recipe.mode == NO_SYNC:
            path += self._config.packages
        return own._replace(path=path)

    def survey(self, recipe: Recipe, is_away: bool, sees_folder: bool) -> Survey:
        """Say what this node has of a recipe, and whether it can use the submitter's environment in place."""
        own, is_home = self.interpreter(recipe), bool(self._config.head_folder) and not is_away
        keeps_python = bool(own.path) and recipe.mode != NO_SYNC
        is_chosen = keeps_python and list(own.path) != list(self.required) and own.prefix != recipe.interpreter.prefix
        suits = not is_chosen and not (keeps_python and own.platform != recipe.interpreter.platform)
        is_in_place = suits and (is_home or self._sees(recipe, sees_folder)) and _can_run_functions(recipe, own)
        pins, libraries = Installation(own.path).pins(), tuple(platforms.system_libraries())
        return Survey(own.platform, own.version, (), pins, libraries, is_in_place, keeps_python, is_home)

    def _sees(self, recipe: Recipe, sees_folder: bool) -> bool:
        """Tell whether the submitter's very environment is here, as on a shared disk, and its Python starts."""
        if recipe.has_sources and not sees_folder:
            return False
        if not recipe.landmarks or landmarks_at(each.path for each in recipe.landmarks) != tuple(recipe.landmarks):
            return False
        found, theirs = self._probe(recipe.interpreter.executable), recipe.interpreter
        return found is not None and (found.prefix, found.version) == (theirs.prefix, theirs.version)

    def package_for(self, python: Interpreter) -> str:
        """Give the folder of clusterctl for a runner in that Python, by a path that leads to no other packages."""
        if python.prefix == sys.prefix:
            return PACKAGE
        (link := self._scratch / "lib/clusterctl").parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(PACKAGE)
        return f"{link}/"

    @staticmethod
    def _path_with_python(folder: Path) -> str:
        """Give the PATH, on which `python` and `python3` are the node's Python unless the host has its own."""
        path = os.pathsep.join(os.get_exec_path())
        if missing := [name for name in ("python", "python3") if not shutil.which(name)]:
            with contextlib.suppress(OSError):
                for name in missing:  # A link would lead out of a virtual environment.
                    add_script(folder / name, f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
                return f"{path}{os.pathsep}{folder}"
        return path

    @staticmethod
    def _lend_clusterctl(folder: Path) -> str:
        """Give a folder through which clusterctl can be imported, without our libraries hiding the host's."""
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "clusterctl.py").write_text(_IMPORT_SHIM.format(folder=str(folder), runtime=_RUNTIME))
        return str(folder)


def _can_run_functions(recipe: Recipe, own: Interpreter) -> bool:
    """Tell whether a runner could start in the submitter's environment, or need not."""
    if recipe.program or recipe.interpreter.prefix == own.prefix:
        return True
    has_libraries = _RUNNERS_LIBRARIES.keys() <= dict(recipe.installed).keys()
    return has_libraries and recipe.interpreter.platform.minor >= OLDEST_MINOR


def site_of(prefix: Prefix) -> Path:
    build = prefix.build
    minor = platforms.numbers(build.python)[1] if build.python else build.survey.platform.minor
    return prefix.path / platforms.site_packages(build.survey.platform._replace(minor=minor))


def complete(prefix: Prefix, base: Interpreter) -> None:
    """Add what a runner needs, and unless a Python has come too, make it a virtual environment of the base."""
    (site := site_of(prefix)).mkdir(parents=True, exist_ok=True)
    remove(site / "clusterctl")
    for name in ("clusterctl", *_RUNNERS_LIBRARIES.values()):
        if (spec := importlib.util.find_spec(name)) and spec.origin and not (site / name).exists():
            (site / name).symlink_to(os.path.dirname(spec.origin))
    programs, quoted = prefix.path / "bin", shlex.quote(str(prefix.path))
    add_script(programs / "activate", _ACTIVATE.format(prefix=quoted))
    add_script(programs / "clusterctl", f'#!/bin/sh\nexec {quoted}/bin/python -P -m clusterctl "$@"\n')
    add_script(prefix.path / "first/uv", _UV.format(prefix=quoted))
    if prefix.build.python:
        return
    for name in ("python", "python3", f"python3.{base.platform.minor}"):
        (programs / name).symlink_to(base.base_executable)
    home = os.path.dirname(base.base_executable)
    (prefix.path / "pyvenv.cfg").write_text(f"home = {home}\ninclude-system-site-packages = false\n")
    if base.path:  # Files are read in order of name, and the node's own packages come last.
        (site / "~node.pth").write_text(f"import site; [*map(site.addsitedir, {list(base.path)!a})]\n")


def as_requirements(prefix: Prefix) -> str:
    """Give a folder of packages, whose `bin` has their programs. The host's `python3` may be too old for those."""
    (site := site_of(prefix)).mkdir(parents=True, exist_ok=True)
    (site / "bin").symlink_to(prefix.path / "bin")
    for script in filter(Path.is_file, prefix.path.glob("bin/*")):
        if (content := script.read_bytes()).startswith(SHEBANG):
            with replacing(script, 0o755, flushed=False) as file:
                file.write(content.replace(b"python3", b"python3.%d" % prefix.build.survey.platform.minor, 1))
    return str(site)


def with_present_landmarks(recipe: Recipe) -> Recipe:
    """Give a recipe that this node has seen in place. An install since then has moved its folders' times."""
    then = {each.path: each.inode for each in recipe.landmarks}
    now = landmarks_at(then)
    return recipe._replace(landmarks=now) if {each.path: each.inode for each in now} == then else recipe
