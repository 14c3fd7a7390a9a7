"""A node gives each job the Python that it is to run in: the node's own, or an environment made of packages."""

import contextlib
import functools
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from clusterctl.base.files import remove, replacing
from clusterctl.base.processes import PACKAGE, is_bundled
from clusterctl.environments import platforms
from clusterctl.environments.installations import (
    Installation,
    interpreter_at,
    is_enough,
    suits_every_node,
    survey,
    this_interpreter,
)
from clusterctl.environments.packages import SHEBANG
from clusterctl.launch.folders import NodeFolder
from clusterctl.node.directories import JobDirectories
from clusterctl.node.packages import Packages
from clusterctl.node.pool import Launch
from clusterctl.protocol.answers import RequestError, host_trouble, unavailable
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.ids import attachments_of, task_id
from clusterctl.protocol.node import Printed
from clusterctl.protocol.software import FOR_NODE, PROGRAMS, FindBuild, FindRequirements, Surveyed, TakeSurvey
from clusterctl.protocol.stored import (
    RAN_WITH,
    SYNC,
    TRIAL,
    Build,
    Error,
    Interpreter,
    Package,
    Pin,
    RanWith,
    Recipe,
    Software,
    Spec,
    Survey,
)
from clusterctl.transport.coroutines import Coroutine, Coroutines, Memo, answer_to, node_fault, run_in_thread
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.trees.fetch import Unavailable

IDLE_ENVIRONMENTS = 3
# A runner, or a client in its task, imports these besides clusterctl, from the job's packages if those have them.
_RUNNERS_LIBRARIES = ("cloudpickle", "msgpack", "psutil", "zmq")
# A task's own Python finds this module on its path, which steps aside for the host's clusterctl or else the node's.
_STAND_IN = """import sys
sys.path[:] = [*(entry for entry in sys.path if entry != {folder!a}), {runtime!a}]
del sys.modules[__name__]
import clusterctl
"""
_RUNTIME = os.path.dirname(PACKAGE.rstrip("/"))
_NO_MODULE = re.compile(r"No module named '(\w+)")
_Key = tuple[int, str]


class JobEnvironment:
    """The runners of one job and recipe start in this way, once it is ready."""

    def __init__(self, launch: Launch, ready: bool = True, is_home: bool = True) -> None:
        self.launch = launch
        self.ready = ready
        self.error: Error | None = None
        self.is_home = is_home  # As far as is known, it has all that the submitter has.
        self.modules: Sequence[str] = ()  # The submitter has these.
        self.other_python = ""  # This names both versions, if the job's minor version is not the submitter's.

    def explain(self, error: Error, last_words: bytes) -> Error:
        """Add to an error if it may come from something that could have been sent."""
        text = f"{last_words.decode(errors='replace')}{error.traceback}{error.type}: {error.message}"
        if self.is_home or not (advice := self._advice(text)):
            return error
        traceback = f"{error.traceback.rstrip()}\n{advice}\n" if error.pickled else error.traceback
        return error._replace(message=f"{error.message}\n{advice}", traceback=traceback)

    def _advice(self, text: str) -> str:
        cure = "add --sync, or options(sync=True) in Python, to send your whole environment"
        missing = "".join(_NO_MODULE.findall(text)[-1:])
        if missing in self.modules:
            return f"{missing} was not sent. To have it there, {cure}."
        if self.other_python and re.search("SyntaxError|ImportError|No module named", text):
            return f"{self.other_python}. If that matters, {cure}."
        if missing:
            return f"{missing} was not sent. Name it with -r, or if you have it, {cure}."
        return f"If a package that you have is missing there, {cure}." if "ImportError" in text else ""


class _Prefix:
    """This is an environment on disk. Its files are hard links, so a task that edits one edits the package too."""

    def __init__(self, key: object, path: Path) -> None:
        self.key = key
        self.path = path
        self.jobs: set[int] = set()  # These may have changed it since it was last checked.
        self.is_changed = False
        self._state = self._look()

    def check(self) -> bool:
        """Say whether any file has been added, removed or changed since it was made. This blocks."""
        self.is_changed = self.is_changed or self._look() != self._state
        return self.is_changed

    def _look(self) -> int:
        state, folders = 0, [str(self.path)]
        with contextlib.suppress(OSError):
            for entry in (entry for folder in folders for entry in os.scandir(folder) if entry.name != "__pycache__"):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                else:
                    found = entry.stat(follow_symlinks=False)
                    state ^= hash((entry.path, found.st_size, found.st_mtime_ns))
        return state


class Environments:
    """Surveys the node for recipes, and makes and keeps the environments of their builds."""

    def __init__(
        self,
        loop: EventLoop,
        coroutines: Coroutines,
        link: Link,
        packages: Packages,
        directories: JobDirectories,
        folder: NodeFolder,
    ) -> None:
        self._loop = loop
        self._coroutines = coroutines
        self._link = link
        self._packages = packages
        self._directories = directories
        self._folder = folder
        self._config = NodeFolder.read_config(folder.path)
        self._is_equipped = False  # The head has said what `up -r` gives this node.
        self._equipping: Memo[None, None] = Memo()
        self._requirements: Sequence[Package] = ()
        self._required: tuple[str, ...] = ()  # This has their folder, if they have one.
        self._jobs: dict[_Key, JobEnvironment] = {}
        self._prefixes: list[_Prefix] = []  # The one used longest ago comes first.
        self._checks = 0
        self._linked: Memo[object, _Prefix] = Memo()
        self._program = functools.lru_cache(16)(self._find_program)
        self._path = self._path_with_python()
        self._stand_in = self._lend_clusterctl() if is_bundled() else ""

    def usual(self) -> Launch:
        """Say how the runners of a job that is sent nothing are started."""
        return self._launch_with(self._config.packages)

    def of(self, spec: Spec, run: int, on_ready: Callable[[], object]) -> JobEnvironment:
        """Return the environment for the tasks of this spec. A new one may not be ready, and then calls back."""
        if (key := _key(spec)) not in self._jobs:
            is_trial = spec.kind == TRIAL
            is_ready = self._is_equipped and not (key[1] or is_trial)
            environment = self._jobs[key] = JobEnvironment(self.usual(), is_ready, self._directories.is_in_place(spec))
            if not is_ready:
                self._coroutines.start(self._prepare(environment, key, run, is_trial, on_ready))
        return self._jobs[key]

    def prune(self, specs: Iterable[Spec], launches: Iterable[Launch]) -> None:
        """Keep what these specs and the runners that were started in these ways use, and a little more."""
        keys = set(map(_key, specs))
        self._jobs = {key: each for key, each in self._jobs.items() if key in keys or not each.ready}
        if all(each.ready for each in self._jobs.values()):
            used = {launch.python for launch in (*launches, *(each.launch for each in self._jobs.values()))}
            idle = [prefix for prefix in self._prefixes if f"{prefix.path}/bin/python" not in used]
            for prefix in idle[:-IDLE_ENVIRONMENTS]:
                self._prefixes.remove(prefix)
                self._loop.in_thread(functools.partial(self._packages.unlink, prefix.path))

    def end_job(self, job: int) -> None:
        """Look now whether the job has changed its environment, so that the next job need not wait for that."""
        for prefix in self._prefixes:
            if job in prefix.jobs:
                prefix.jobs.remove(job)
                self._check(prefix)

    def _check(self, prefix: _Prefix) -> None:
        def check() -> None:
            if prefix.check():
                for other in list(self._prefixes):  # They may share the file.
                    other.check()

        def done(_: object) -> None:
            self._checks -= 1

        self._checks += 1
        self._loop.in_thread(check, done)

    def on_survey(self, order: TakeSurvey) -> Coroutine[Surveyed]:
        yield from self._equipped()
        name = self._config.name
        return (
            yield from run_in_thread(
                self._loop, lambda: Surveyed(name, self._survey(order.recipe), self._packages.held())
            )
        )

    # The node's own Python.

    def _equip(self, is_trial: bool) -> Coroutine[None]:
        """Add the requirements of `up -r`: before the first task, and again for each trial call. Jobs keep theirs."""
        own = this_interpreter()
        found, prefix = Survey(own.platform, own.version, (), (), ()), self._new_prefix()
        held = yield from run_in_thread(self._loop, self._packages.held)
        build = yield from answer_to(self._link, FindRequirements(found, held, not self._is_equipped, is_trial))
        if isinstance(build, Build) and build.packages != self._requirements:
            try:
                site = yield from run_in_thread(self._loop, lambda: self._link_requirements(build, prefix))
            except Unavailable:
                if set(held) <= set(self._packages.held()):
                    raise
                return (yield from self._equip(is_trial))  # One that it held has turned out to be damaged.
            if is_trial or not self._is_equipped:
                self._requirements, self._required = build.packages, (site,)
        self._is_equipped = True

    def _equipped(self) -> Coroutine[None]:
        if not self._is_equipped:
            yield from self._equipping.get(None, self._equip(is_trial=False))

    def _new_prefix(self) -> Path:
        return self._folder.scratch / "environments" / os.urandom(4).hex()

    def _link_requirements(self, build: Build, prefix: Path) -> str:
        """Give a folder of packages, whose `bin` has their programs. The host's `python3` may be too old for those."""
        self._packages.link(build.packages, prefix, FOR_NODE)
        (site := prefix / platforms.site_packages(build.survey.platform)).mkdir(parents=True, exist_ok=True)
        (site / "bin").symlink_to(prefix / "bin")
        for script in filter(Path.is_file, prefix.glob("bin/*")):
            if (content := script.read_bytes()).startswith(SHEBANG):
                with replacing(script, 0o755, flushed=False) as file:
                    file.write(content.replace(b"python3", b"python3.%d" % build.survey.platform.minor, 1))
        return str(site)

    def _path_with_python(self) -> str:
        """Give the PATH, on which `python` and `python3` are the node's Python unless the host has its own."""
        path, folder = os.pathsep.join(os.get_exec_path()), self._folder.scratch / "bin"
        if missing := [name for name in ("python", "python3") if not shutil.which(name)]:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                for name in missing:  # A link would lead out of a virtual environment.
                    (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
                    (folder / name).chmod(0o700)
                return f"{path}{os.pathsep}{folder}"
        return path

    def _lend_clusterctl(self) -> str:
        """Give a folder through which clusterctl can be imported, without our libraries hiding the host's."""
        folder = self._folder.scratch / "import"
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "clusterctl.py").write_text(_STAND_IN.format(folder=str(folder), runtime=_RUNTIME))
        return str(folder)

    def _launch_with(self, numpy: Sequence[str]) -> Launch:
        imports = os.pathsep.join(filter(None, [*self._required, *numpy, os.getenv("PYTHONPATH"), self._stand_in]))
        programs = os.pathsep.join([*(f"{each}/bin" for each in self._required), self._path])
        return Launch(variables=(f"PYTHONPATH={imports}", f"PATH={programs}"))

    def _own(self) -> Interpreter:
        """Describe the node's Python as its runners have it, less what it merely borrows from the head's."""
        own = this_interpreter()
        borrowed = not is_bundled() and not _RUNTIME.startswith(sys.prefix) and own.path[-1:] == (_RUNTIME,)
        return own._replace(path=(*self._required, *self._config.packages, *own.path[: -1 if borrowed else None]))

    def _find_program(self, program: str) -> Interpreter | None:
        """Describe the Python that a command finds under that name, if it is another than the node's."""
        path = shutil.which(program, path=self._path) if program else None
        if path is None or os.path.dirname(path) == os.path.dirname(sys.executable):
            return None
        found = interpreter_at(path)
        return found if found and (found.prefix, found.version) != (sys.prefix, self._own().version) else None

    def _used(self, recipe: Recipe) -> tuple[Interpreter, Launch]:
        """Say which Python a job has if nothing is sent. One of another version cannot load the NumPy that we sent."""
        own = self._own()
        if not (other := self._program(recipe.program)):
            if recipe.program and is_bundled():  # A command's Python lacks the libraries that came with the node.
                own = own._replace(path=tuple(each for each in own.path if each != _RUNTIME))
            return own, self.usual()
        numpy = self._config.packages if other.platform == own.platform else ()
        return other._replace(path=(*self._required, *numpy, *other.path)), self._launch_with(numpy)

    def _base(self, used: Interpreter) -> Interpreter:
        """Choose the Python that packages are added to. A runner needs the node's own libraries to load in it."""
        own = self._own()
        return used if used.platform == own.platform else own

    def _survey(self, recipe: Recipe) -> Survey:
        used, launch = self._used(recipe)
        return survey(recipe, self._base(used), used, _path_of(launch))

    # A job's environment.

    def _prepare(
        self, environment: JobEnvironment, key: _Key, run: int, is_trial: bool, on_ready: Callable[[], object]
    ) -> Coroutine[None]:
        try:
            yield from self._equip(is_trial) if is_trial else self._equipped()
            environment.launch = self.usual()
            if key[1]:
                yield from self._provide(environment, key, run)
        except RequestError as error:
            environment.error = error.error
        except (OSError, Malformed) as error:
            environment.error = host_trouble("install the job's packages", error)
        except Exception as error:
            environment.error = node_fault("install the job's packages", error)
        if environment.error:
            del self._jobs[key]
        environment.ready = True
        on_ready()

    def _provide(self, environment: JobEnvironment, key: _Key, run: int) -> Coroutine[None]:
        job, software = key
        recipe, builds = unpack((yield from self._directories.read_block(software)), Software)
        build: Build | None = None
        used = self._own()
        if recipe.program or not suits_every_node(recipe):
            found = yield from run_in_thread(self._loop, lambda: self._survey(recipe))
            used, environment.launch = self._used(recipe)
            if not is_enough(recipe, found):
                build = next((each for each in builds if each.survey == found), None)
                build = build or (yield from answer_to(self._link, FindBuild(software, found)))
                environment.launch = yield from self._install_or_renew(key, build, self._base(used))
        is_submitters = environment.is_home and not build and used.prefix == recipe.interpreter.prefix
        environment.is_home, environment.modules = is_submitters or recipe.mode == SYNC, recipe.modules
        ran_with, theirs = self._ran_with(recipe, build, used), recipe.interpreter.version
        if platforms.numbers(ran_with.python)[:2] != platforms.numbers(theirs)[:2]:
            environment.other_python = f"It ran under Python {ran_with.python}, and yours is {theirs}"
        if job > 0:
            self._link.keep(Printed(attachments_of(task_id(job, 0)), run, 0, RAN_WITH, pack(ran_with)))

    def _ran_with(self, recipe: Recipe, build: Build | None, used: Interpreter) -> RanWith:
        sent = {each.name: each.version for each in build.packages if each.name} if build else {}
        names = {need.distribution for need in recipe.needs} - sent.keys()
        own = [pin for pin in Installation(used.path).pins() if pin.name in names] if names else []
        python = self._base(used) if build else used
        version, executable = (build.python, "") if build and build.python else (python.version, python.executable)
        return RanWith(self._config.name, version, executable, sorted(Pin(*each) for each in sent.items()), own)

    def _install_or_renew(self, key: _Key, build: Build, base: Interpreter) -> Coroutine[Launch]:
        """Have the head read a package again if it has lost it, or was not given it because every node had it."""
        with contextlib.suppress(Unavailable):
            return (yield from self._install(key, build, base))
        with contextlib.suppress(Unavailable):
            fresh = yield from answer_to(self._link, FindBuild(key[1], build.survey, is_lost=True))
            packages = [each.renewed(fresh.packages) for each in build.packages]
            return (yield from self._install(key, build._replace(packages=packages), base))
        raise unavailable("the head no longer has the job's packages as they were submitted\nSubmit the job again.")

    def _install(self, job_key: _Key, build: Build, base: Interpreter) -> Coroutine[Launch]:
        """Find or make the environment of a build. One that a task has changed is made afresh."""
        job, software = job_key
        key = tuple(each.key for each in build.packages), build.isolated, base.prefix, self._required
        minor = platforms.numbers(build.python)[1] if build.python else base.platform.minor
        site = platforms.site_packages(base.platform._replace(minor=minor))
        for prefix in self._prefixes:
            if prefix.key == key and prefix.jobs - {job}:
                self._check(prefix)
        while self._checks:
            yield
        known = next((each for each in self._prefixes if each.key == key and not each.is_changed), None)
        prefix = known or (yield from self._linked.get(key, self._make(software, build, base, key, site)))
        self._linked.keep(lambda other: other != key)
        self._prefixes = [*(each for each in self._prefixes if each is not prefix), prefix]
        prefix.jobs.update([job] if job > 0 else ())
        programs = f"{prefix.path}/bin"
        variables = ["PYTHONPATH=", f"PATH={programs}{os.pathsep}{_path_of(self.usual())}", f"{PROGRAMS}={programs}"]
        variables += ["PYTHONHOME=", "PYTHONNOUSERSITE=1"] if build.python else []
        variables.append(f"VIRTUAL_ENV={'' if build.python else prefix.path}")
        return Launch(f"{programs}/python", f"{prefix.path}/{site}/clusterctl/", tuple(variables))

    def _make(self, software: str, build: Build, base: Interpreter, key: object, site: str) -> Coroutine[_Prefix]:
        prefix = self._new_prefix()

        def make() -> _Prefix:
            try:
                self._packages.link(build.packages, prefix, software)
                _complete(prefix, prefix / site, build, base)
            except BaseException:
                self._packages.unlink(prefix)
                raise
            return _Prefix(key, prefix)

        return (yield from run_in_thread(self._loop, make))


def _complete(prefix: Path, site: Path, build: Build, base: Interpreter) -> None:
    """Add what a runner needs, and unless a Python has come too, make it a virtual environment of the base."""
    site.mkdir(parents=True, exist_ok=True)
    remove(site / "clusterctl")
    for name in ("clusterctl", *_RUNNERS_LIBRARIES):
        if (spec := importlib.util.find_spec(name)) and spec.origin and not (site / name).exists():
            (site / name).symlink_to(os.path.dirname(spec.origin))
    if build.python:
        return
    (prefix / "bin").mkdir(exist_ok=True)
    for name in ("python", "python3", f"python3.{base.platform.minor}"):
        (prefix / "bin" / name).symlink_to(base.base_executable)
    home = os.path.dirname(base.base_executable)
    (prefix / "pyvenv.cfg").write_text(f"home = {home}\ninclude-system-site-packages = false\n")
    if not build.isolated:  # Files are read in order of name, and the node's own packages come last.
        (site / "~node.pth").write_text(f"import site; [*map(site.addsitedir, {list(base.path)!a})]\n")


def _key(spec: Spec) -> _Key:
    return spec.id if spec.kind == TRIAL else spec.family, spec.environment.software


def _path_of(launch: Launch) -> str:
    return dict(variable.partition("=")[::2] for variable in launch.variables)["PATH"]
