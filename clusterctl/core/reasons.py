"""Why a task waits, in words. `explain` tries the causes in the order in which the scheduler meets them."""

from collections import Counter
from collections.abc import Container, Sequence

from clusterctl.base.units import format_duration, format_size
from clusterctl.core.model import ORDER_BITS, Job, Node, Task
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.requirements import Requirements
from clusterctl.core.room import reserved_on, shortfall
from clusterctl.core.rows import HEALTHY, PAUSED
from clusterctl.core.state import State
from clusterctl.core.streams import Streams
from clusterctl.core.task_states import STARTED, UNSETTLED
from clusterctl.protocol.ids import handle_text, task_text
from clusterctl.protocol.stored import RUNNING, WAITING, Card, Share


class Reasons:
    """Reads the core's tables, and changes nothing."""

    def __init__(self, state: State, queues: ReadyQueues, streams: Streams) -> None:
        self._state = state
        self._queues = queues
        self._streams = streams

    def explain(self, task: Task) -> str:
        options = task.group.options
        if task.worker:
            node = task.worker.node
            if node.liveness != HEALTHY:
                return f"its node {node.name} is {node.liveness} ({node.reason})"
            if task.stop_error:
                return f"its processes on {node.name} are being ended"
            if task.is_set_aside and task not in task.worker.resumed:
                return f"it has freed its worker until its children end: {self._children(task)}"
            return "" if task.state == RUNNING else f"it is behind short tasks on worker {task.worker.index}"
        if task.state in STARTED:
            return "the other ranks of its gang have yet to end"
        if task.state not in UNSETTLED:
            return ""
        if self._state.awaited:
            names = sorted(node.name for node in self._state.awaited)
            return f"the restarted head has yet to hear from {', '.join(names)}"
        if task.job.steering.paused:
            return f"its job is paused; `clusterctl resume {task.job.id}` lets it go on"
        if task.job.awaits:
            return f"it comes after job {' and job '.join(map(str, task.job.awaits))}"
        if task.blockers:
            more = f" and {len(task.blockers) - 1} more" if len(task.blockers) > 1 else ""
            return f"it needs the value of {handle_text(min(task.blockers))}{more}"
        if options.stream is not None and (ahead := self._streams.ahead_of(task)):
            return f"stream {options.stream!r} runs task {task_text(ahead)} first"
        if earlier := self._state.ahead_in_line(task):
            return f"task {task_text(earlier.id)} takes the same resident value, and was submitted first"
        needs = task.gang_or_self[0].queued
        if needs is None:
            return "another rank of its gang is waiting for an input"
        if task.group.is_at_limit():
            return f"its job already has --max-parallel {task.group.max_parallel} tasks running"
        if task.group.delay_left(self._state.now):
            return f"its job starts one task every {format_duration(options.delay)}, because of --delay"
        if lacking := self._state.limits.lacking(needs):
            return self._lack_of_share(lacking[0])
        if saved := self._saved_share(task, needs):
            return saved
        barred = self._barred_nodes(task, needs)
        return "; ".join([self._explain_queue(needs, barred) + self._in_front(task, needs), *barred.values()])

    def _lack_of_share(self, share: Share) -> str:
        limits, (name, amount) = self._state.limits, share
        holders = [task_text(task.id) for task in limits.holders_of(name)]
        some = ", ".join(holders[:3]) + (f" and {len(holders) - 3} more" if len(holders) > 3 else "")
        taken = f"{limits.in_use(name)} of {limits.sizes.get(name, 0)} in use"
        return f"it needs {amount} of the limit {name}, which has {taken}" + (f", by {some}" if some else "")

    def _saved_share(self, task: Task, needs: Requirements) -> str:
        """Name an earlier task that waits for more of a limit than is free, if this one uses that limit too."""
        wanted = self._state.limits.drawn_on(needs)
        for other in self._queues.firsts():
            for name, amount in self._state.limits.lacking(other.queued or other.group.needs):
                if other.order < task.order and name in wanted:
                    return f"the limit {name} is being saved up for task {task_text(other.id)}, which needs {amount}"
        return ""

    def _barred_nodes(self, task: Task, needs: Requirements) -> dict[Node, str]:
        """Give the nodes that a streak of failures keeps a task from, each with the words that say so."""
        streaks = self._state.streaks_of(task)
        if not streaks or needs.pin is not None or needs.ranks:
            return {}
        nodes = (node for node in self._state.nodes.values() if streaks.bars(node, task, self._state.now))
        return {node: f"{node.name} is {streaks.describe(node)}" for node in nodes}

    def _in_front(self, task: Task, needs: Requirements) -> str:
        """Name the job whose waiting tasks go before this one, or else the one that has most of the busy workers."""
        nodes = [node for node in self._state.nodes.values() if node.takes_pinned and not shortfall(needs, node)]
        home = self._queues.node_of(needs.pin)
        nodes = [node for node in nodes if node is home or (home is None and not node.paused)]
        # With fair shares, no job is in front of another of the same priority.
        ignored = ORDER_BITS if self._state.settings.fair else 0

        def is_rival(other: Task) -> bool:
            its_home = self._queues.node_of(other.queued.pin) if other.queued else None
            limited = other.group.is_at_limit()
            competes = other.job is not task.job and not limited and (its_home is None or its_home in nodes)
            return competes and other.order >> ignored < task.order >> ignored

        if nodes and (rivals := list(filter(is_rival, self._queues.firsts()))):
            first = min(rivals, key=lambda other: other.order)
            command = f"clusterctl set {task.job.id} --priority {first.group.priority + 1}"
            waiting = first.job.counts[WAITING]
            return f"; {_named(first.job)} is in front with {waiting:,} waiting, and `{command}` passes it"
        busy = Counter(worker.queue[0].job for node in nodes for worker in node.workers if worker.queue)
        job = max(busy, key=busy.__getitem__, default=task.job)
        return "" if job is task.job else f"; {_named(job)} has {busy[job]:,} running"

    def _children(self, task: Task) -> str:
        jobs = self._state.children_of(task.gang_or_self)
        return ", ".join(f"{job.unsettled:,} in job {job.id}" for job in jobs if job.unsettled)

    def _explain_queue(self, needs: Requirements, barred: Container[Node]) -> str:
        pinned = [node for pin in needs.pins if (node := self._queues.node_of(pin))]
        able = pinned or [node for node in self._state.nodes.values() if not (shortfall(needs, node) or node in barred)]
        absent = [node for node in able if not node.takes_pinned or not (pinned or node.state == HEALTHY)]
        if len(absent) == len(able) or (pinned and absent):
            return f"no node can take it now: {'; '.join(map(_absence, absent[:3])) or 'the cluster has none'}"
        if gpus := needs.gpus:
            times = Counter(pinned)
            lacking = [n for n in able if not n.gpus.fit(gpus, times[n] or 1, reserved_on(needs, n), needs.devices)]
            if lacking and (pinned or len(lacking) == len(able)):
                return _lack_of_gpus(needs, lacking)
        if needs.ranks:
            return f"its gang starts when all {len(needs.ranks)} of its workers are free"
        if needs.memory and all(node.free_memory(needs.ancestors) < needs.memory for node in able):
            return f"the {format_size(needs.memory)} of memory that it needs is reserved by running tasks"
        if needs.worker is not None and (worker := self._state.workers.get(needs.worker)):
            return f"it must run on worker {worker.index}, which is {'kept for children' if worker.is_idle else 'busy'}"
        if needs.cpus > 1:
            return f"it needs {needs.cpus} free workers on one node"
        present = [node for node in able if node not in absent]
        if not any(node.idle for node in present):
            where = f", on {' or '.join(needs.places)}," if needs.places else ""
            return f"all {sum(len(node.workers) for node in present)} workers that can run it{where} are busy"
        if all(worker.shuns(needs) for node in present for worker in node.idle):
            return "the idle workers are kept for the children of the tasks that wait on them"
        if needs.avoid:
            return f"its retry is waiting for a node other than {needs.avoid}"
        if needs.gpus:
            return "the GPUs that it would fit on are being saved up for an earlier task or gang"
        return "the idle workers are being saved up for an earlier task or gang, or lack its per-worker value"


def _lack_of_gpus(needs: Requirements, nodes: Sequence[Node]) -> str:
    """Say what a task needs, and how the card stands that comes closest among those that are too full."""
    need = needs.gpus
    assert need is not None
    if unsure := [node.name for node in nodes if not node.gpus.is_known]:
        return f"it needs a GPU, and nvidia-smi has yet to answer on {', '.join(unsure)}"
    cards = [(node, card, reserved_on(needs, node)[card.id]) for node in nodes for card in node.gpus.cards]

    def is_too_full(card: Card, reserved: float) -> bool:
        return not need.fits_on(card, reserved) and (not needs.devices or card.id in needs.devices)

    full = [(node, card, reserved) for node, card, reserved in cards if is_too_full(card, reserved)]
    node, card, reserved = max(full or cards, key=lambda each: need.free_on(*each[1:]) - need.share_of(each[1]))
    if need.size:
        wanted = f"{format_size(need.size)} on {need.cards} GPU(s)"
    else:
        wanted = f"{need.cards} whole GPU(s)" if need.share == 1 else f"{need.share:g} of a GPU"
        if card.size:
            wanted += f" ({_amount(need.share, card)})"
    borrowed = node.gpus.kept_by(needs.borrows)
    keeping = (id for id, each in node.gpus.resident.items() if card.id in each.cards and each not in borrowed)
    values = ", ".join(map(handle_text, sorted(keeping)[:3]))
    filled = sum(not need.fits_on(each, 0) and each.others > 0 for _, each, _ in cards)
    text = f"it needs {wanted}, and GPU {card.id} of {node.name} has {_amount(need.free_on(card, reserved), card)} free"
    if reserved > 0:
        text += f"; tasks have reserved {_amount(reserved, card)} of it"
    if values:
        text += f"; part of that is kept for what is resident there: {values}"
    if card.others:
        text += f"; someone else holds {format_size(card.others)} of it"
    if filled:
        text += f"; someone else has filled {filled} of the {len(cards)} GPU(s)"
    return text


def _amount(share: float, card: Card) -> str:
    return format_size(round(share * card.size)) if card.size else f"{share:.0%}"


def _named(job: Job) -> str:
    return f"job {job.id} ({(job.opening.name or job.opening.what)[:40]})"


def _absence(node: Node) -> str:
    if node.state == PAUSED:
        return f"{node.name} is paused until `clusterctl resume {node.name}`"
    why = node.complaint.partition("\n")[0]
    return f"{node.name} is {node.state} ({why})"
