"""The head has nodes surveyed for a submitter, builds for those that come late, and knows how far each has come."""

import subprocess
from collections.abc import Sequence

from clusterctl.base import processes
from clusterctl.base.files import remove
from clusterctl.core.rows import HEALTHY
from clusterctl.core.scheduler import Scheduler
from clusterctl.environments.installations import this_interpreter
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.host import Host
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.relays import Relays
from clusterctl.protocol.answers import RequestError, host_trouble, invalid
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.software import (
    FOR_NODE,
    FindBuild,
    FindRequirements,
    Surveyed,
    SurveyNodes,
    Surveys,
    TakeSurvey,
)
from clusterctl.protocol.stored import Build, Recipe, Software, Survey
from clusterctl.transport.coroutines import Coroutine, Memo, gather

# A node that takes longer is left to ask for its build when it has a task.
SURVEY_SECONDS = 10.0


class Environments:
    """Answers the questions about jobs' interpreters and packages."""

    def __init__(self, host: Host, core: Scheduler, rpc: NodeRpc, blocks: HeadBlocks, relays: Relays) -> None:
        self._relays = relays
        self._blocks = blocks
        self._host = host
        self._view = core.view
        self._rpc = rpc
        self._builds: Memo[FindBuild, Build] = Memo()
        self._requirements: Memo[tuple[str, FindRequirements], Build] = Memo()
        self._building: set[str] = set()
        for folder in host.folder.environments, host.folder.path:  # Format 2 kept packages in both.
            remove(folder / "packages")

    def survey(self, question: SurveyNodes) -> Coroutine[Surveys]:
        nodes = [node for node in self._view.nodes() if node.liveness == HEALTHY and not node.returns]
        surveys = yield from gather(
            self._ask(node.name, question.recipe) for node in nodes if question.node in ("", node.name)
        )
        return Surveys(list(filter(None, surveys)))

    def find_build(self, question: FindBuild) -> Coroutine[Build]:
        used = {spec.environment.software for spec in (*self._view.specs(), *self._rpc.specs.values())}
        if question.software not in used:
            raise invalid("no job has that environment")
        self._builds.keep(lambda other: other.software in used)
        return self._builds.get(question, self._build(question))

    def build_requirements(self, path: str, question: FindRequirements) -> Coroutine[Build]:
        """Build a node's requirements as their file is now, once for all the nodes that ask together."""
        recipe = Recipe(this_interpreter()._replace(path=()), (), (), (), FOR_NODE, path)
        build = self._blocks.storing(lambda: self._run_builder(Software(recipe), question.survey, question.held))
        try:
            return (yield from self._requirements.get((path, question), build))
        except (OSError, Malformed) as error:
            cause = OSError(f"{error}\nChoose versions that have wheels for it, or check the index.")
            raise RequestError(host_trouble(f"get {path} for {question.survey.platform}", cause)) from None
        finally:
            self._requirements.keep(lambda other: other != (path, question))

    def describe_job(self, job: int, node: str = "") -> str:
        """Say how far a job's packages have come, on that node or on any."""
        specs = self._view.specs() if self._building or self._relays.under_way else ()
        used = dict.fromkeys(spec.environment.software for spec in specs if job_of(spec.id) == job)
        return "; ".join(filter(None, (self.describe(software, node) for software in used)))

    def describe(self, software: str, node: str = "") -> str:
        if software in self._building:
            return "reading its packages for a node that lacks them"
        return self._relays.describe(software, "packages", node) if software else ""

    def _ask(self, node: str, recipe: Recipe) -> Coroutine[Surveyed | None]:
        try:
            surveyed = yield from self._rpc.ask(node, TakeSurvey(recipe), Surveyed, SURVEY_SECONDS).wait()
        except RequestError:  # It fails again, and says why, when it has a task.
            return None
        return surveyed and surveyed._replace(node=node)

    def _build(self, question: FindBuild) -> Coroutine[Build]:
        specs = [
            spec
            for spec in (*self._view.specs(), *self._rpc.specs.values())
            if spec.environment.software == question.software
        ]

        def build() -> Build:
            if any(spec.environment.away for spec in specs):
                raise OSError(
                    "they are on the machine that submitted the job, which did not see that this node lacks them"
                )
            software = unpack(self._blocks.exchange.fetch_one(question.software, None), Software)
            return self._run_builder(software, question.survey)

        self._building.add(question.software)
        try:
            made = yield from self._blocks.storing(build)
        except (OSError, Malformed) as error:
            cause = OSError(f"{error}\nSubmit the job again.")
            raise RequestError(host_trouble(f"get the job's packages for {question.survey.platform}", cause)) from None
        finally:
            self._building.discard(question.software)
        for spec in specs:
            self._blocks.made.setdefault(spec.family, set()).update(each.key for each in made.packages)
        return made

    def _run_builder(self, software: Software, survey: Survey, held: Sequence[str] = ()) -> Build:
        """Build in a process of its own, which keeps its imports and its memory out of the head. This blocks."""
        folder = self._host.folder
        command = processes.command("environments.builder", str(folder.environments), str(folder.files))
        builder = subprocess.run(command, input=pack((software, survey, held)), capture_output=True)
        if builder.returncode:
            raise OSError(builder.stderr.decode(errors="replace").strip())
        self._blocks.store.refresh()
        return unpack(builder.stdout, Build)
