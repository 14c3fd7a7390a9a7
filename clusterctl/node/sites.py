"""Getting a job's project onto this node: its code always, and its data only if the real folder cannot be seen."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from clusterctl.node.store import Store
from clusterctl.node.workspaces import Workspace
from clusterctl.protocol.chores import Chore, Chores, Refusal, aside, called_back, unavailable
from clusterctl.protocol.codec import Malformed, Message
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.links import Uplink
from clusterctl.protocol.messages import Peer
from clusterctl.protocol.questions import FindFiles, FindProject
from clusterctl.protocol.reactor import Reactor
from clusterctl.protocol.transfers import PullFailed, Transfers
from clusterctl.protocol.work import HEAD, Environment, Error, File, Spec
from clusterctl.record.manifests import read_manifest

IDLE_WORKSPACES = 2
# Another node on this disk may be about to use what was touched more recently.
CACHED_SECONDS = 3600.0


class Site:
    """Where the tasks of one job and environment run."""

    def __init__(self, ready: bool) -> None:
        self.ready = ready
        self.error: Error | None = None
        self.workspace: Workspace | None = None
        self.keys: set[str] = set()  # Of the code that runners may yet import.

    @property
    def root(self) -> str:
        return str(self.workspace.root) if self.workspace else ""


HOME = Site(ready=True)  # The real folder, on the head's own machine.


class Sites:
    def __init__(
        self, reactor: Reactor, chores: Chores, uplink: Uplink, store: Store, transfers: Transfers, folder: Path | None
    ) -> None:
        """`folder` is for workspaces. A node on the head's machine needs none."""
        self._reactor = reactor
        self._chores = chores
        self._uplink = uplink
        self._shelf = store.files
        self._transfers = transfers
        self._folder = folder
        self._sites: dict[tuple[int, Environment], Site] = {}
        self._workspaces: list[Workspace] = []  # The one used longest ago comes first.
        self._names = itertools.count(1)

    def lacks(self, spec: Spec) -> bool:
        return self._folder is not None and _key(spec) not in self._sites

    def of(self, spec: Spec, on_ready: Callable[[], object]) -> Site:
        if self._folder is None:
            return HOME
        key = _key(spec)
        if key not in self._sites:
            self._sites[key] = site = Site(ready=False)
            self._chores.start(self._prepare(site, key, on_ready))
        return self._sites[key]

    def borrow(self, site: Site, paths: Sequence[str]) -> Chore[Sequence[File]]:
        """Bring a task's own files to its workspace, for as long as it runs."""
        workspace = site.workspace
        if not workspace or not (paths := [path for path in paths if path not in workspace.listed]):
            return ()
        files: Sequence[File] = (yield from self._ask(FindFiles(paths))).files
        yield from self._fetch(file.key for file in files)
        yield from aside(self._reactor, lambda: workspace.lend(files))
        return files

    def give_back(self, site: Site, files: Sequence[File]) -> None:
        if workspace := site.workspace:
            self._reactor.aside(lambda: workspace.take_back(files))

    def prune(self, specs: Iterable[Spec], sites: Iterable[Site]) -> None:
        """Keep only what those need, and a little for jobs that may come."""
        keys, used = set(map(_key, specs)), set(sites)
        self._sites = {key: site for key, site in self._sites.items() if key in keys or site in used or not site.ready}
        for workspace in self._idle()[:-IDLE_WORKSPACES]:
            self._workspaces.remove(workspace)
            self._reactor.aside(workspace.remove)

    def trim(self) -> None:
        if self._folder:
            keep = set().union(*(site.keys for site in self._sites.values()))
            self._reactor.aside(lambda: self._shelf.trim(time.time() - CACHED_SECONDS, keep))

    def _prepare(self, site: Site, key: tuple[int, Environment], on_ready: Callable[[], object]) -> Chore[None]:
        job, environment = key
        try:
            manifest = (yield from self._ask(FindProject(environment))).text
            site.keys = {environment.code, *(file.key for file in (yield from self._fetch_all(environment.code)))}
            if manifest:
                files = yield from self._fetch_all(manifest)
                workspace, alone = self._workspace_for(manifest)
                clean, site.workspace, workspace.job = alone and workspace.job != job, workspace, job
                yield from aside(self._reactor, lambda: workspace.match(files, environment.folder, clean))
        except Refusal as refusal:
            site.error = refusal.error
        except (OSError, Malformed) as error:
            site.error = Error("unavailable", "ClusterUnavailable", f"cannot copy the project: {error}", "node")
        if site.error:
            del self._sites[key]
        site.ready = True
        on_ready()

    def _workspace_for(self, manifest: str) -> tuple[Workspace, bool]:
        """And whether it is otherwise unused. An idle one is changed to fit, which spares copying its data again."""
        assert self._folder is not None
        idle = self._idle()
        fitting = [workspace for workspace in self._workspaces if workspace.manifest == manifest] or idle
        if not fitting:
            fitting = idle = [Workspace(self._folder / str(next(self._names)), self._shelf)]
        workspace = fitting[-1]
        if workspace.manifest != manifest:
            workspace.manifest, workspace.job = manifest, 0
        self._workspaces = [*(other for other in self._workspaces if other is not workspace), workspace]
        return workspace, workspace in idle

    def _idle(self) -> list[Workspace]:
        used = {site.workspace for site in self._sites.values()}
        return [workspace for workspace in self._workspaces if workspace not in used]

    def _fetch_all(self, manifest: str) -> Chore[Sequence[File]]:
        yield from self._fetch([manifest])
        files = yield from aside(self._reactor, lambda: read_manifest(self._shelf, manifest))
        yield from self._fetch(file.key for file in files)
        return files

    def _fetch(self, keys: Iterable[str]) -> Chore[None]:
        wanted = set(keys) - {""}
        while lacking := (yield from aside(self._reactor, lambda: [k for k in wanted if not self._shelf.touch(k)])):
            outcomes: list[PullFailed | None] = []
            for key in lacking:
                self._transfers.pull(key, [Peer(HEAD)], outcomes.append)
            while len(outcomes) < len(lacking):
                yield
            for failure in filter(None, outcomes):  # Mere silence is no failure: the head may come back.
                if failure.error:
                    raise failure.error
                if failure.missing:
                    raise unavailable("the head no longer has the project's files\nSubmit the job again.")

    def _ask(self, question: Message) -> Chore[Any]:
        answer: Message = yield from called_back(lambda then: self._uplink.ask(question, then))
        if isinstance(answer, Error):
            raise Refusal(answer)
        return answer


def _key(spec: Spec) -> tuple[int, Environment]:
    """An errand is a job of its own."""
    return job_of(spec.id) if spec.id > 0 else spec.id, spec.environment
