"""The head has nodes surveyed for a submitter, builds for those that come late, and knows how far each has come."""

import subprocess
from typing import NamedTuple

from clusterctl.base import processes
from clusterctl.base.units import format_size
from clusterctl.core.rows import HEALTHY
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.host import Host
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.protocol.answers import RequestError, host_trouble, invalid
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.software import FindBuild, Installing, Surveyed, SurveyNodes, Surveys, TakeSurvey
from clusterctl.protocol.stored import Build, Recipe, Software
from clusterctl.transport.coroutines import Coroutine, Memo, gather, run_in_thread

# A node that takes longer is left to ask for its build when it has a task.
SURVEY_SECONDS = 10.0


class _Progress(NamedTuple):
    """This is what a node last said of one job's packages."""

    incarnation: int
    done: int
    total: int


class Environments:
    """This answers the questions about jobs' interpreters and packages."""

    def __init__(self, host: Host, core: Scheduler, rpc: NodeRpc, blocks: HeadBlocks) -> None:
        self._blocks = blocks
        self._host = host
        self._view = core.view
        self._rpc = rpc
        self._builds: Memo[FindBuild, Build] = Memo()
        self._building: set[str] = set()
        self._progress: dict[tuple[str, str], _Progress] = {}  # The key is the software's and a node's name.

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

    def on_installing(self, installing: Installing, node: str) -> None:
        software, done, total = installing
        self._progress[software, node] = _Progress(self._view.node(node).incarnation, done, total)
        if done >= total:
            del self._progress[software, node]

    def describe_job(self, job: int, node: str = "") -> str:
        """Say how far a job's packages have come, on that node or on any."""
        specs = self._view.specs() if self._progress or self._building else ()
        used = dict.fromkeys(spec.environment.software for spec in specs if job_of(spec.id) == job)
        return "; ".join(filter(None, (self.describe(software, node) for software in used)))

    def describe(self, software: str, node: str = "") -> str:
        alive = {each.name: each.incarnation for each in self._view.nodes() if each.liveness == HEALTHY}
        self._progress = {key: each for key, each in self._progress.items() if alive.get(key[1]) == each.incarnation}
        shares = [
            f"{name} ({each.done / each.total:.0%} of {format_size(each.total)})"
            for (key, name), each in self._progress.items()
            if key == software and node in ("", name)
        ]
        if shares:
            return f"sending packages to {', '.join(shares)}"
        return "packing its packages for a node that joined later" if software in self._building else ""

    def _ask(self, node: str, recipe: Recipe) -> Coroutine[Surveyed | None]:
        try:
            surveyed = yield from self._rpc.ask(node, TakeSurvey(recipe), Surveyed, SURVEY_SECONDS).wait()
        except RequestError:  # It fails again, and says why, when it has a task.
            return None
        return surveyed and surveyed._replace(node=node)

    def _build(self, question: FindBuild) -> Coroutine[Build]:
        """Run the builder in a process of its own, which keeps its imports and its memory out of the head."""

        specs = (*self._view.specs(), *self._rpc.specs.values())
        away = any(spec.environment.away for spec in specs if spec.environment.software == question.software)

        def build() -> Build:
            software = unpack(self._blocks.exchange.fetch_one(question.software, None), Software)
            if away:
                raise OSError("they are on the machine that submitted the job, which did not see this node")
            command = processes.command("environments.builder", str(self._host.folder.environments))
            builder = subprocess.run(command, input=pack((software, question.survey)), capture_output=True)
            if builder.returncode:
                raise OSError(builder.stderr.decode(errors="replace").strip())
            return unpack(builder.stdout, Build)

        self._building.add(question.software)
        try:
            return (yield from run_in_thread(self._host.loop, build))
        except (OSError, Malformed) as error:
            raise RequestError(host_trouble(f"get the job's packages for {question.survey.platform}", error)) from None
        finally:
            self._building.discard(question.software)
