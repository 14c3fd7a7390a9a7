"""The head tells a client where `--port` leads. `interactive/ports.py` tells the whole story."""

from clusterctl.core.rows import TaskInfo
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.terminal import FindServer, FoundServer, GetNetwork
from clusterctl.transport.coroutines import Coroutine, News


def find_server(core: Scheduler, rpc: NodeRpc, news: News, question: FindServer) -> Coroutine[FoundServer]:
    """Wait until the job's first running attempt is not the one that the client knows, and describe it."""
    while True:
        task = _first_running(core, question.job)
        if (task.run if task else 0) != question.known:
            break
        yield news.of(question.job)
    if task is None:
        return FoundServer()
    if network := (yield from rpc.ask(task.node, GetNetwork(), Ok).wait()):
        return FoundServer(task.run, task.node, network.text)
    yield news.of(question.job)  # Its node is silent, and the client will ask again at once.
    return FoundServer()


def _first_running(core: Scheduler, job: int) -> TaskInfo | None:
    tasks = map(core.view.task, core.view.running_tasks(job))
    return next((task for task in tasks if task and task.node), None)
