"""A node gives each job its Python and its variables.

The job runs in the submitter's own environment if the node can use that where it lies, and otherwise in a prefix that
is made of the job's build (`node/prefix.py`). With `--no-sync` it has the node's own Python. A node never runs an
installer: it says what it has in a *survey*, and links what the submitter has built for that
(`environments/builder.py`).

Making a prefix takes time, so a few idle ones are kept. A task may have changed its own, as by `pip install`. So
another job gets one only after a check that began after its last use.
"""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from clusterctl.data.copy_paths import project_tops
from clusterctl.data.outputs import is_within
from clusterctl.environments.installations import is_enough, this_interpreter
from clusterctl.environments.programs import is_systems
from clusterctl.environments.variables import entries_of, values_in
from clusterctl.launch.folders import NodeFolder
from clusterctl.node import pythons
from clusterctl.node.directories import JobDirectories, JobDirectory
from clusterctl.node.packages import Packages
from clusterctl.node.pool import JobSurroundings, Launch
from clusterctl.node.prefix import Prefix
from clusterctl.node.tracer import why_untraceable
from clusterctl.node.variables import Composed, NodeVariables, Situation, lacking_locales
from clusterctl.protocol.answers import RequestError, host_trouble, invalid
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.ids import attachments_of, task_id
from clusterctl.protocol.node import Printed
from clusterctl.protocol.software import FOR_NODE, FindBuild, FindRequirements, Surveyed, TakeSurvey
from clusterctl.protocol.stored import (
    NO_SYNC,
    RAN_WITH,
    SYNC,
    TRIAL,
    Build,
    Environment,
    Error,
    Interpreter,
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

IDLE_PREFIXES = 3
# A task's stdout is a pipe, for which any Python that it starts would hold back output, and lose it if killed.
_UNBUFFERED = {"PYTHONUNBUFFERED": "1"}
_NAMED_WITHHELD = 3
_Key = tuple[int, str, int, bool]


class JobEnvironment:
    """The setting for the tasks of one job, recipe and set of variables, once it is ready."""

    def __init__(self, setting: JobSurroundings, ready: bool = True) -> None:
        self.setting = setting
        self.ready = ready
        self.error: Error | None = None
        self.links: set[tuple[str, str]] = set()  # Links to make in the project's copy: each path, and its target.
        self.notices: list[str] = []  # The submitter has not heard these, so the first task's log has them.
        self.withheld: Collection[str] = ()

    def explain(self, error: Error, words: bytes, spec: Spec) -> Error:
        """Add to an error if it, or the task's command or last words, mention a variable that has stayed at home."""
        text = f"{words.decode(errors='replace')} {error.traceback} {error.message}"
        named = values_in([*spec.environment.variables, *spec.secrets])
        if not (names := sorted(set(re.findall(r"\w+", text)).intersection(self.withheld).difference(named))):
            return error
        advice = f"Your {', '.join(names[:_NAMED_WITHHELD])} did not follow the job. Pass it with --env or --secret."
        traceback = f"{error.traceback.rstrip()}\n{advice}\n" if error.pickled else error.traceback
        return error._replace(message=f"{error.message}\n{advice}", traceback=traceback)


class JobEnvironments:
    """Surveys the node for recipes, gives each job its environment, and keeps the prefixes of their builds."""

    def __init__(
        self,
        loop: EventLoop,
        coroutines: Coroutines,
        link: Link,
        packages: Packages,
        directories: JobDirectories,
        folder: NodeFolder,
    ) -> None:
        self.families: Callable[[], Collection[int]] = tuple  # Gives the jobs that have work on the node.
        self._loop = loop
        self._coroutines = coroutines
        self._link = link
        self._packages = packages
        self._directories = directories
        self._folder = folder
        self._config = config = NodeFolder.read_config(folder.path)
        self._variables = NodeVariables(os.environ, stale=bool(config.head_folder) or not config.listen)
        self._own = pythons.OwnPython(config, folder.scratch, self._variables)
        self._is_equipped = False  # The head has said what `up -r` gives this node.
        self._equipping: Memo[None, None] = Memo()
        self._requirements: Build | None = None
        self._jobs: dict[_Key, JobEnvironment] = {}
        self._prefixes: list[Prefix] = []  # The one used longest ago comes first.
        self._making: Memo[tuple[int, object], Prefix] = Memo()
        self._checks = 0  # How many checks of prefixes are under way.

    def usual(self) -> Launch:
        """Say how a runner is started in the node's own Python, with the node's own variables."""
        return Launch(variables=entries_of(self._with_own_python(_UNBUFFERED | self._variables.own)))

    def of(self, spec: Spec, run: int, directory: JobDirectory, on_ready: Callable[[], object]) -> JobEnvironment:
        """Return the environment for the tasks of this spec. A new one is not ready, and calls back when it is."""
        known = self._jobs.get(key := _key(spec))
        if known and (prefix := known.setting.prefix) and prefix.family == spec.family:
            prefix.uses += 1
        elif not known or known.setting.prefix:  # Another job may have taken its prefix while it had no work here.
            environment = self._jobs[key] = JobEnvironment(JobSurroundings(self.usual()), ready=False)
            self._coroutines.start(self._prepare(environment, spec, run, directory, on_ready))
        return self._jobs[key]

    def prune(self, specs: Iterable[Spec], in_runners: Collection[Prefix | None]) -> None:
        """Keep what these specs and the runners use, and a little more."""
        busy = self.families()
        keys = {_key(spec) for spec in specs if spec.family in busy}
        self._jobs = {key: each for key, each in self._jobs.items() if key in keys or not each.ready}
        self.check_idle()
        if all(each.ready for each in self._jobs.values()):
            used = {*in_runners, *(each.setting.prefix for each in self._jobs.values())}
            idle = [prefix for prefix in self._prefixes if prefix not in used]
            for prefix in {*idle[:-IDLE_PREFIXES], *(each for each in idle if each.is_changed)}:
                self._prefixes.remove(prefix)
                self._loop.in_thread(prefix.remove)

    def check_idle(self) -> None:
        """Look now whether jobs that have left have changed their prefixes, so that the next need not wait for that."""
        unchecked = [each for each in self._prefixes if not each.is_checked and each.family > 0]
        busy = self.families() if unchecked else ()
        for prefix in unchecked:
            if prefix.family not in busy and not self._checks:
                self._check(prefix)

    def on_survey(self, order: TakeSurvey) -> Coroutine[Surveyed]:
        def look() -> Surveyed:
            survey = self._own.survey(order.recipe, order.is_away, order.sees_folder)
            return Surveyed(self._config.name, survey, () if survey.is_home else lacking_locales(order.locales))

        yield from self._equipped()
        return (yield from run_in_thread(self._loop, look))

    # The node's own Python.

    def _equip(self, is_trial: bool) -> Coroutine[None]:
        """Add the requirements of `up -r`: before the first task, and again for each trial call. Jobs keep theirs."""
        own = this_interpreter()
        question = FindRequirements(Survey(own.platform, own.version), not self._is_equipped, is_trial)
        if isinstance(build := (yield from answer_to(self._link, question)), Build) and build != self._requirements:
            prefix = self._new_prefix(None, build, FOR_NODE)
            yield from run_in_thread(self._loop, lambda: prefix.make(is_lazy=False))
            site = yield from run_in_thread(self._loop, lambda: pythons.as_requirements(prefix))
            if is_trial or not self._is_equipped:
                self._requirements, self._own.required = build, (site,)
        self._is_equipped = True

    def _equipped(self) -> Coroutine[None]:
        if not self._is_equipped:
            yield from self._equipping.get(None, self._equip(is_trial=False))

    def _with_own_python(self, variables: dict[str, str], has_numpy: bool = True) -> dict[str, str]:
        """Have what the node has added to its Python lead the import path and the PATH."""
        own = self._own
        imports = [
            *own.required,
            *(self._config.packages if has_numpy else ()),
            variables.get("PYTHONPATH"),
            own.shim_folder,
        ]
        programs = [*(f"{each}/bin" for each in own.required), variables.get("PATH", own.path)]
        programs += own.path.removeprefix(os.environ.get("PATH", "")).split(os.pathsep)
        joined = {"PYTHONPATH": os.pathsep.join(filter(None, imports)), "PATH": os.pathsep.join(filter(None, programs))}
        return {name: value for name, value in (variables | joined).items() if value or name not in joined}

    # A job's environment.

    def _prepare(
        self, environment: JobEnvironment, spec: Spec, run: int, directory: JobDirectory, on_ready: Callable[[], object]
    ) -> Coroutine[None]:
        try:
            if spec.kind == TRIAL:
                yield from self._equip(is_trial=True)
            else:
                yield from self._equipped()
            if spec.environment.inherited_id and not spec.environment.inherited:
                raise invalid("it needs its submitter's variables, which were kept only until its job ended")
            yield from self._provide(environment, spec, run, directory)
        except RequestError as error:
            environment.error = error.error
        except (OSError, Malformed) as error:
            environment.error = host_trouble("install the job's packages", error)
        except Exception as error:
            environment.error = node_fault("install the job's packages", error)
        if environment.error:
            del self._jobs[_key(spec)]
        environment.ready = True
        on_ready()

    def _provide(self, environment: JobEnvironment, spec: Spec, run: int, directory: JobDirectory) -> Coroutine[None]:
        given, prefix = spec.environment, None
        recipe, builds = Recipe(this_interpreter(), (), mode=NO_SYNC), tuple[Build, ...]()
        survey, base = Survey(recipe.interpreter.platform, recipe.interpreter.version), recipe.interpreter
        if given.software:
            software = unpack((yield from self._directories.read_block(given.software)), Software)
            recipe, builds = software.recipe, tuple(software.builds)
            if self._config.name in software.in_place:
                recipe = yield from run_in_thread(self._loop, lambda: pythons.with_present_landmarks(software.recipe))
            while recipe.has_sources and not directory.ready:
                yield
            sees_folder = not given.away and not directory.root
            survey, base = yield from run_in_thread(
                self._loop, lambda: (self._own.survey(recipe, given.away, sees_folder), self._own.interpreter(recipe))
            )
        if not is_enough(recipe, survey):
            if not (build := next((each for each in builds if each.survey == survey), None)):
                build = yield from answer_to(self._link, FindBuild(given.software, survey))
                environment.notices += (each for each in build.notices if all(each not in b.notices for b in builds))
            prefix = yield from self._prefix_for(spec, build, base)
        environment.setting, composed = self._setting(given, recipe, prefix)
        environment.withheld = [name for name in composed.withheld if name not in composed.variables]
        home = recipe.interpreter.prefix
        if recipe.mode != NO_SYNC and any(home != top and is_within(home, top) for top in project_tops(given)):
            environment.links = {(home, str(prefix.path) if prefix else home)}
        if spec.family > 0:
            ran_with = self._ran_with(recipe, survey, base, prefix, composed)
            self._link.keep(Printed(attachments_of(task_id(spec.family, 0)), run, 0, RAN_WITH, pack(ran_with)))

    def _setting(self, given: Environment, recipe: Recipe, prefix: Prefix | None) -> tuple[JobSurroundings, Composed]:
        is_home, places = bool(self._config.head_folder) and not given.away, tuple(prefix.places) if prefix else ()
        where = Situation(is_home, given.away, project_tops(given), places, has_users_programs=recipe.mode != NO_SYNC)
        composed = self._variables.compose(given.inherited, where)
        variables, python = _UNBUFFERED | composed.variables, recipe.interpreter
        if prefix:
            variables = self._in_prefix(variables, prefix, recipe)
            package = f"{pythons.site_of(prefix)}/clusterctl/"
            launch = Launch(f"{prefix.path}/bin/python", package, is_held=not prefix.is_whole)
        elif recipe.mode == NO_SYNC:
            variables, launch = self._with_own_python(variables), Launch()
        else:
            if recipe.mode != SYNC:
                variables = self._with_own_python(variables, has_numpy=False)
            is_ours = recipe.program or python.prefix == sys.prefix
            launch = Launch() if is_ours else Launch(python.executable, self._own.package_for(python))
        launch = launch._replace(variables=entries_of(variables))
        return JobSurroundings(launch, composed.python_path, places, prefix), composed

    def _in_prefix(self, variables: dict[str, str], prefix: Prefix, recipe: Recipe) -> dict[str, str]:
        """Put the prefix's programs on the PATH: where the submitter has them, or else before the node's own."""
        entries, programs = variables.get("PATH", self._own.path).split(os.pathsep), f"{prefix.path}/bin"
        nodes = self._own.path.split(os.pathsep)
        at = next((at for at, entry in enumerate(entries) if entry in nodes or is_systems(entry)), len(entries))
        if prefix.build.survey.is_home or prefix.build.survey.keeps_python:
            at = 0
        required = [f"{each}/bin" for each in self._own.required if recipe.mode != SYNC]
        entries[at:at] = [programs, *required]
        path = os.pathsep.join(dict.fromkeys([f"{prefix.path}/first", *entries]))
        variables = {name: value for name, value in variables.items() if name not in ("PYTHONHOME", "PYTHONPATH")}
        if "VIRTUAL_ENV" in variables or not prefix.build.python:
            variables["VIRTUAL_ENV"] = str(prefix.path)
        if prefix.build.python:
            variables["PYTHONNOUSERSITE"] = "1"
        return variables | {"PATH": path}

    def _ran_with(
        self, recipe: Recipe, survey: Survey, base: Interpreter, prefix: Prefix | None, composed: Composed
    ) -> RanWith:
        python = recipe.interpreter if survey.is_in_place and not prefix else base
        version, executable = python.version, python.executable
        sent = (
            sorted({Pin(each.name, each.version) for each in prefix.build.packages if each.version}) if prefix else []
        )
        own = [pin for pin in survey.installed if survey.keeps_python and pin.name in dict(recipe.installed)]
        if prefix and prefix.build.python:
            version, executable, own = prefix.build.python, "", []
        return RanWith(self._config.name, version, executable, sent, own, composed.followed, composed.withheld)

    # Prefixes.

    def _prefix_for(self, spec: Spec, build: Build, base: Interpreter) -> Coroutine[Prefix]:
        """Give the job's own prefix for a build, or one that an earlier job has left as it was, or a new one."""
        key = pack(([each.identity for each in build.packages], build.places, build.foreign, base.prefix, base.path))
        try:
            prefix = yield from self._making.get((spec.family, key), self._take_or_make(spec, key, build, base))
        finally:
            self._making.keep(lambda other: other != (spec.family, key))
        if spec.environment.eager:
            yield from run_in_thread(self._loop, prefix.load_all)
        return prefix

    def _take_or_make(self, spec: Spec, key: bytes, build: Build, base: Interpreter) -> Coroutine[Prefix]:
        def free() -> list[Prefix]:
            busy = self.families()
            return [
                each for each in self._prefixes if each.key == key and each.family not in busy and not each.is_changed
            ]

        prefix = next((each for each in self._prefixes if each.key == key and each.family == spec.family), None)
        while not prefix and (found := free()):
            if not (found[-1].is_checked or self._checks):
                self._check(found[-1])
            if self._checks:
                yield
            else:
                prefix = found[-1]
        if not prefix:
            prefix = self._new_prefix(key, build, spec.environment.software)
            yield from run_in_thread(self._loop, lambda: _make(prefix, base, spec.environment.eager))
        prefix.family, prefix.software = spec.family, spec.environment.software
        prefix.uses += 1
        self._prefixes = [*(each for each in self._prefixes if each is not prefix), prefix]
        return prefix

    def _new_prefix(self, key: object, build: Build, software: str) -> Prefix:
        path: Path = self._folder.scratch / "environments" / os.urandom(4).hex()
        prefix = Prefix(path, key, build, self._packages, self._own.path)
        prefix.software = software
        return prefix

    def _check(self, prefix: Prefix) -> None:
        def check() -> None:
            prefix.check()
            if prefix.is_changed:
                for other in list(self._prefixes):  # They may share the file, by a hard link.
                    other.check()

        def done(_: object) -> None:
            self._checks, prefix.checked_uses = self._checks - 1, uses

        self._checks, uses = self._checks + 1, prefix.uses
        self._loop.in_thread(check, done)


def _make(prefix: Prefix, base: Interpreter, is_eager: bool) -> None:
    try:
        prefix.make(is_lazy=not is_eager and not why_untraceable())
        pythons.complete(prefix, base)
        prefix.note_made()
    except BaseException:
        prefix.remove()
        raise


def _key(spec: Spec) -> _Key:
    """Return what specs must have in common to share an environment. One that is outside any job shares none."""
    environment = spec.environment
    owner = spec.id if spec.id < 0 else spec.family
    return owner, environment.software, environment.inherited_id, environment.eager
