"""Why a task is waiting, in words."""

from clusterctl.core.model import HEALTHY, Task
from clusterctl.core.scheduler import Scheduler
from clusterctl.protocol.ids import handle_text, task_text
from clusterctl.protocol.model import RUNNING, WAITING


def explain(core: Scheduler, task: Task) -> str:
    state, options = core.state, task.recipe.options
    if task.worker:
        node = task.worker.node
        if node.liveness != HEALTHY:
            return f"its node {node.name} is {node.liveness} ({node.reason})"
        if task.stopping:
            return f"its processes on {node.name} are being ended"
        return "" if task.state == RUNNING else f"it is behind short tasks on worker {task.worker.index}"
    if task.state != WAITING:
        return "the other ranks of its gang have yet to end" if task.state == RUNNING else ""
    if core.members.awaited:
        return f"the restarted head has yet to hear from {', '.join(sorted(n.name for n in core.members.awaited))}"
    if task.blockers:
        more = f" and {len(task.blockers) - 1} more" if len(task.blockers) > 1 else ""
        return f"it needs the value of {handle_text(min(task.blockers))}{more}"
    if options.stream is not None and (ahead := core.streams.ahead_of(task)):
        return f"stream {options.stream!r} runs task {task_text(ahead.id)} first"
    lane = (task.recipe.gang or [task])[0].lane
    if lane is None:
        return "another rank of its gang is waiting for an input"
    needs = lane.needs
    if needs.job and task.job.counts[RUNNING] >= options.max_parallel:
        return f"its job already has --max-parallel {options.max_parallel} tasks running"
    pinned = list(filter(None, map(core.lanes.node_of, needs.ranks or [lane.home])))
    able = pinned or [node for node in state.nodes.values() if not needs.shortfall(node)]
    absent = [node for node in able if node.returns or (node.liveness if pinned else node.state) != HEALTHY]
    if not able or len(absent) == len(able) or (pinned and absent):
        whys = [f"{n.name} is {n.state} ({n.reason or n.draining or n.quarantine})" for n in absent[:3]]
        return f"no node can take it now: {'; '.join(whys) or 'the cluster has none'}"
    if needs.ranks:
        return f"its gang starts when all {len(needs.ranks)} of its workers are free"
    if needs.gpus and all(len(node.free_gpus()) < needs.gpus for node in able):
        filled = sum(len(node.filled_gpus) for node in able)
        others = f"; someone else has filled {filled}" if filled else ""
        return f"it needs {needs.gpus} GPU(s), and no node has that many free{others}"
    if needs.memory and all(n.machine and n.taken_memory + needs.memory > n.machine.memory for n in able):
        return "the memory that it needs is reserved by running tasks"
    if needs.worker is not None:
        return f"it must run on worker {needs.worker}, which is busy"
    if needs.cpus > 1:
        return f"it needs {needs.cpus} free workers on one node"
    if not any(node.idle for node in able if node not in absent):
        return f"all {sum(len(node.workers) for node in able if node not in absent)} workers that can run it are busy"
    if needs.avoid:
        return f"its retry is waiting for a node other than {needs.avoid}"
    return "the idle workers are being saved up for an earlier task or gang, or lack its per-worker value"
