"""The head has nodes surveyed for a submitter, builds for those that come late, and serves packages from the shelf."""

import contextlib
import subprocess
from collections.abc import Callable

from clusterctl.base import processes
from clusterctl.base.files import remove
from clusterctl.core.rows import HEALTHY, SUSPECT, NodeInfo
from clusterctl.core.scheduler import Scheduler
from clusterctl.environments.installations import this_interpreter
from clusterctl.environments.shelf import Changed, Shelf
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.host import Host
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.relays import Relays
from clusterctl.protocol.answers import RequestError, host_trouble, invalid, unavailable
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.software import (
    FOR_NODE,
    FindBuild,
    FindRequirements,
    FindTrees,
    FoundTrees,
    Surveyed,
    SurveyNodes,
    Surveys,
    TakeSurvey,
)
from clusterctl.protocol.stored import Build, Recipe, Software, Spec, Survey
from clusterctl.transport.coroutines import Coroutine, Memo, gather, run_in_thread
from clusterctl.trees.lent import Lent

# A node that takes longer is left to ask for its build when it has a task.
SURVEY_SECONDS = 10.0
# A head elsewhere cannot build later, so it waits this long, also for a node that is suspect.
_AWAY_SURVEY_SECONDS = 60.0
# The blocks of packages are served for this long after the last job. A node that comes too late asks again.
_SERVED_SECONDS = 60.0

Sight = Callable[[list[NodeInfo], str], Coroutine[list[bool | None]]]  # Which nodes see a folder.


class EnvironmentBroker:
    """Answers the questions about jobs' interpreters and packages."""

    def __init__(
        self, host: Host, core: Scheduler, rpc: NodeRpc, blocks: HeadBlocks, relays: Relays, see: Sight
    ) -> None:
        self._relays = relays
        self._blocks = blocks
        self._host = host
        self._view = core.view
        self._rpc = rpc
        self._see = see
        self._shelf = Shelf(host.folder.environments)
        self._builds: Memo[FindBuild, Build] = Memo()
        self._requirements: Memo[tuple[str, FindRequirements], Build] = Memo()
        self._building: set[str] = set()
        self._built: set[str] = set()  # The packages of the builds that were made here, by their names on the shelf.
        self._lent = Lent()
        self._served_at = 0.0
        blocks.exchange.lend(self._lent)
        for folder in host.folder.environments, host.folder.path:  # Format 2 kept packages in both.
            remove(folder / "packages")

    def survey(self, question: SurveyNodes) -> Coroutine[Surveys]:
        is_away = not question.folder
        asked = (HEALTHY, SUSPECT) if is_away else (HEALTHY,)
        nodes = [node for node in self._view.nodes_at(question.node) if node.liveness in asked and not node.returns]
        blind = set()
        if question.folder and question.recipe.has_sources and (hosts := [node for node in nodes if node.remote]):
            sights = yield from self._see(hosts, question.folder)
            blind = {node for node, sees in zip(hosts, sights, strict=True) if not sees}

        def ask(node: NodeInfo) -> Coroutine[Surveyed | None]:
            sees_folder = not is_away and node not in blind
            return self._ask(node.name, TakeSurvey(question.recipe, is_away, sees_folder, question.locales))

        surveys = yield from gather(map(ask, nodes))
        return Surveys(list(filter(None, surveys)))

    def find_build(self, question: FindBuild) -> Coroutine[Build]:
        used = {spec.environment.software for spec in self._specs()}
        if question.software not in used:
            raise invalid("no job has that environment")
        self._builds.keep(lambda other: other.software in used)
        return self._builds.get(question, self._build(question))

    def build_requirements(self, path: str, question: FindRequirements) -> Coroutine[Build]:
        """Build a node's requirements as their file is now, once for all the nodes that ask together."""
        recipe = Recipe(this_interpreter()._replace(path=()), (), mode=FOR_NODE, requirements=path)
        build = run_in_thread(self._host.loop, lambda: self._run_builder(Software(recipe), question.survey))
        try:
            return (yield from self._requirements.get((path, question), build))
        except (OSError, Malformed) as error:
            cause = OSError(f"{error}\nChoose versions that have wheels for it, or check the index.")
            raise RequestError(host_trouble(f"get {path} for {question.survey.platform}", cause)) from None
        finally:
            self._requirements.keep(lambda other: other != (path, question))

    def find_trees(self, question: FindTrees) -> Coroutine[FoundTrees]:
        """Read packages from the shelf. A node may have only those of a job that is under way, or of its own."""
        is_used = any(spec.environment.software == question.software for spec in self._specs())

        def read() -> FoundTrees:
            builds = self._software(question.software).builds if is_used else ()
            if set(question.shelved) - self._built - {each.shelved for build in builds for each in build.packages}:
                raise invalid("no job has those packages")
            return FoundTrees([self._shelf.read(name, self._lent, question.is_outline) for name in question.shelved])

        self._served_at = self._view.now
        try:
            return (yield from run_in_thread(self._host.loop, read))
        except Changed as error:
            raise unavailable(f"a package is no longer as it was submitted: {error}\nSubmit the job again.") from None

    def tidy(self) -> None:
        if self._lent.places and (self._rpc.specs or self._view.active_jobs()):
            self._served_at = self._view.now
        elif self._view.now - self._served_at > _SERVED_SECONDS:
            self._lent.places.clear()

    def describe_job(self, job: int, node: str = "") -> str:
        """Say how far a job's packages have come, on that node or on any."""
        specs = self._view.specs() if self._building or self._relays.under_way else ()
        used = dict.fromkeys(spec.environment.software for spec in specs if job_of(spec.id) == job)
        return "; ".join(filter(None, (self.describe(software, node) for software in used)))

    def describe(self, software: str, node: str = "") -> str:
        if software in self._building:
            return "reading its packages for a node that lacks them"
        return self._relays.describe(software, "packages", node) if software else ""

    def _specs(self) -> list[Spec]:
        return [*self._view.specs(), *self._rpc.specs.values()]

    def _software(self, key: str) -> Software:
        return unpack(self._blocks.read(key), Software)

    def _ask(self, node: str, order: TakeSurvey) -> Coroutine[Surveyed | None]:
        seconds = _AWAY_SURVEY_SECONDS if order.is_away else SURVEY_SECONDS
        deadline = self._host.clock() + seconds
        with contextlib.suppress(RequestError):  # It fails again, and says why, when it has a task.
            while self._host.clock() < deadline and (liveness := self._view.liveness(node)) in (HEALTHY, SUSPECT):
                if liveness == HEALTHY:
                    answer = yield from self._rpc.ask(node, order, Surveyed, seconds).wait()
                    if answer:
                        return answer._replace(node=node)
                if not order.is_away:
                    break
                yield
        return None

    def _build(self, question: FindBuild) -> Coroutine[Build]:
        is_away = any(spec.environment.away for spec in self._specs() if spec.environment.software == question.software)

        def build() -> Build:
            if is_away:
                raise OSError(
                    "they are on the machine that submitted the job, which did not see that this node lacks them"
                )
            return self._run_builder(self._software(question.software), question.survey)

        self._building.add(question.software)
        try:
            return (yield from run_in_thread(self._host.loop, build))
        except (OSError, Malformed) as error:
            cause = OSError(f"{error}\nSubmit the job again.")
            raise RequestError(host_trouble(f"get the job's packages for {question.survey.platform}", cause)) from None
        finally:
            self._building.discard(question.software)

    def _run_builder(self, software: Software, survey: Survey) -> Build:
        """Build in a process of its own, which keeps its imports and its memory out of the head. This blocks."""
        command = processes.command("environments.builder", str(self._host.folder.environments))
        builder = subprocess.run(command, input=pack((software, survey)), capture_output=True)
        if builder.returncode:
            raise OSError(builder.stderr.decode(errors="replace").strip())
        made = unpack(builder.stdout, Build)
        self._built.update(each.shelved for each in made.packages)
        return made
