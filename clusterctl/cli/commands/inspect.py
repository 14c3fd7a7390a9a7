"""This is the `inspect` command."""

import itertools
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from clusterctl.base.units import format_duration, format_size
from clusterctl.cli.clients import open_client
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_ids
from clusterctl.cli.views import terminal
from clusterctl.cli.views.daemons import describe_daemon
from clusterctl.cli.views.status import cards_json, limits_json
from clusterctl.cli.views.tasks import (
    activity_json,
    argument_words,
    arguments_json,
    cells_of,
    command_json,
    event_text,
    exit_code,
    last_line,
    metric_text,
    output_names,
)
from clusterctl.cli.views.values import preview
from clusterctl.cli.views.wording import clock, counts_text, job_json, usage_json, worker_json
from clusterctl.client.api import Client
from clusterctl.client.fields import error_json, handle_json, handle_state, invocation_of
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import GetStack, Inspect, Inspection, JobStatus, TaskView
from clusterctl.protocol.ids import STEP, handle_text, number_of, task_id, task_text
from clusterctl.protocol.stored import EACH, HEAD, KEPT, PACK, RUNNING, Options, RanWith
from clusterctl.sweep.request import Request
from clusterctl.sweep.scripts import quote
from clusterctl.sweep.sources import cell_text

Fields = dict[str, Any]
_ITEMS_SHOWN = 20


def inspect(
    id: Annotated[
        str,
        typer.Argument(
            metavar="ID", help="A job (7), a task (7.3), a handle (7.3:0) or a node.", autocompletion=complete_ids
        ),
    ],
    stack: Annotated[bool, typer.Option("--stack", help="Show where a running task is.")] = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Show a handle, task, job or node with its history, without moving any data.

    $ clusterctl inspect 7.3:0
    $ clusterctl inspect --stack 7.3
    """
    with open_client(cluster) as client:
        if stack:
            fields = _stack(client, id)
        elif client.is_daemon(id):
            fields = _daemon(client, id)
        else:
            job, task, output = client.find(id)
            if task and output is not None:
                fields = _handle(client, job, client.handle_of(client.find(id)))
            else:
                fields = _task(client, task, client.request(job)) if task else _job(client, job)
    if json:
        terminal.print_json(fields)
    elif stack:
        print(terminal.harmless(fields["stack"]).rstrip())
    else:
        _print(fields)


def _stack(client: Client, id: str) -> Fields:
    if client.is_daemon(id):
        raise InvalidRequest(f"--stack shows a running task, and {id} is not one")
    job, task, _ = client.find(id)
    if task is None and job.size > 1 and not job.over and client.address.has_head():
        running = [each.task for each in client.connection.ask(Inspect(job.id, ()), Inspection).tasks]
        if len(running) > 1:
            names = ", ".join(map(task_text, running[:_ITEMS_SHOWN]))
            raise InvalidRequest(f"--stack: job {job.id} has several tasks running\nName one of {names}.")
        task = client.task(running[0]) if running else None
    elif task is None and job.size == 1:
        task = client.task(task_id(job.id, 1))
    if task is None or task.state != RUNNING:
        raise InvalidRequest(f"--stack: {id} is not running\n`{client.command('why', id)}` says why.")
    return {"id": task_text(task.id), "node": task.node, "stack": client.connection.ask(GetStack(task.id), Ok).text}


def _handle(client: Client, job: JobStatus, handle: int) -> Fields:
    task = client.task(handle)
    output = handle - task.id
    holders = task.holders[output] if task.holders else [job.id if job.client else KEPT]
    fields = handle_json(task, output) | {
        "task": task_text(task.id),
        "producer": task.name,
        "inputs": _inputs(task),
        "held_by": [
            *("kept until rm" if holder == KEPT else f"the client of job {holder}" for holder in holders),
            *(f"task {task_text(reader)}" for reader in task.readers),
        ],
        "preview": preview(task.values[output]) if task.values else None,
    }
    if task.kind in (EACH, PACK):
        fields["members"] = [_member(client, worker, member) for worker, member in _members(client, job, task)]
    return fields | {"history": _history(task)}


def _members(client: Client, job: JobStatus, group: TaskView) -> Iterable[tuple[int | str | None, int]]:
    """Give the worker and the handle of each part of a `PerWorker`."""
    from clusterctl.data.values import same

    spec = client.spec(group)
    if spec.kind == PACK:
        return zip(spec.ranks, group.inputs, strict=True)
    # The client makes each part with a task that keeps its worker's object. An elastic one may do so at any time.
    later = (task for task in client.tasks(job.id, number_of(group.id) + 1) if group.id in task.inputs)
    copies = ((client.spec(task).options, task.id) for task in later if task.name == same.__name__)
    parts = ((options.on, handle) for options, handle in copies if options.resident)
    return itertools.islice(parts, len(spec.ranks) or None)


def _member(client: Client, worker: int | str | None, handle: int) -> Fields:
    state, nodes = handle_state(client.task(handle), handle % STEP)
    return {"worker": worker, "handle": handle_text(handle), "state": state, "nodes": nodes}


def _task(client: Client, task: TaskView, request: Request) -> Fields:
    invocation = invocation_of(task)
    what = {"command": command_json(invocation), "exit_code": exit_code(task)} if task.is_command else {}
    return {
        "id": task_text(task.id),
        "state": task.state,
        "reason": client.addressed(task.reason) or None,
        **(what or {"function": task.name}),
        "args": arguments_json(invocation, cells_of(task), request),
        "inputs": _inputs(task),
        "outputs": output_names(invocation),
        "options": _chosen(client.spec(task).options),
        "node": task.node or None,
        "attempts": task.attempts,
        "seconds": task.seconds,
        **activity_json(task),
        "last_line": last_line(task) or None,
        "handles": [handle_json(task, output) for output in range(0 if what else task.outputs)],
        "error": error_json(task.error),
        "history": _history(task),
    }


def _job(client: Client, job: JobStatus) -> Fields:
    request = client.request(job)
    ended = [{"at": job.finished, "what": job.state}] if job.finished else []
    return job_json(job) | {
        "folder": request.folder or None,
        "words": _words(request) or None,
        "commit": request.commit or None,
        "has_changes": request.has_changes if request.commit else None,
        "client": job.client,
        "options": _chosen(request.options),
        "variables": [variable.partition("=")[0] for variable in request.variables],  # Their values may be secrets.
        "secrets": request.secrets,
        "on_done": request.on_done or None,
        "requirements": request.requirements or None,
        "environments": [_environment(each) for each in client.ran_with(job.id)],
        "keeps_results_of": job.borrows,
        "error": error_json(job.error),
        "history": [{"at": job.created, "what": "submitted"}, *ended],
    }


def _words(request: Request) -> list[str]:
    """Give what the job runs, as it would be typed."""
    sources = request.sources
    words = [word for path in sources.each for word in ("--each", path)]
    words += [word for grid in sources.grids for word in ("--grid", grid)]
    words += [word for out in request.outs for word in ("--out", out)]
    words += [request.target or ("--shell" if request.shell else "--"), *request.words] if request.folder else []
    for mark, items in itertools.zip_longest(sources.marks, sources.items, fillvalue=":::"):
        words += [str(mark), *items]
    return words


def _environment(ran_with: RanWith) -> Fields:
    node, python, executable, sent, own, followed, withheld = ran_with
    packages = {"sent": dict(sent), "own": dict(own), "followed": followed, "withheld": withheld}
    return {"node": node, "python": python, "executable": executable or None, **packages}


def _environment_lines(environments: Iterable[Fields]) -> Iterable[str]:
    """Describe each environment once, with all the nodes that had it."""
    nodes: dict[tuple[str, ...], list[str]] = {}
    for each in environments:
        pins = {kind: ", ".join(" ".join(pin).strip() for pin in each[kind].items()) for kind in ("sent", "own")}
        pins |= {f"variables {kind}": ", ".join(each[kind]) for kind in ("followed", "withheld")}
        python = f"Python {each['python']} ({each['executable'] or 'sent'})"
        lines = python, *(f"  {kind}: {text}" for kind, text in pins.items() if text)
        nodes.setdefault(lines, []).append(each["node"])
    for (python, *packages), names in nodes.items():
        yield f"{', '.join(sorted(names))}: {python}"
        yield from packages


def _daemon(client: Client, name: str) -> Fields:
    node = describe_daemon(client, name)
    fields: Fields = {"name": name, "state": node.state, "reason": node.reason or None, "pid": node.pid}
    if status := node.status:
        workers = [worker_json(worker) for worker in status.workers]
        fields |= {"kind": status.kind, "python": status.python, "restarts": status.restarts, "workers": workers}
        fields |= {"labels": status.labels, "cards": cards_json(status)}
    elif name == HEAD and (cluster := client.status()):
        fields |= {"limits": limits_json(cluster)}
    return fields | {
        "log": node.record.log,
        "history": [{"at": each.at, "what": each.text} for each in node.record.history],
    }


def _inputs(task: TaskView) -> list[str]:
    return [handle_text(handle) for handle in task.inputs]


def _chosen(options: Options) -> Fields:
    chosen = {name: value for name, value in options._asdict().items() if value != Options._field_defaults[name]}
    if options.uses:
        chosen["uses"] = dict(options.uses)
    return chosen | {"fail_fast": True} if chosen.pop("round", 0) else chosen


def _history(task: TaskView) -> list[Fields]:
    events: list[Fields] = [{"at": task.submitted, "what": "submitted"}]
    for event in task.history:
        usage = usage_json(event.cpu_seconds, event.peak_bytes) | {"peak_gpu_bytes": event.peak_gpu_bytes or None}
        usage = usage if event in task.failed_attempts else {}
        events.append({"at": event.at, "what": event_text(event), "node": event.node or None, **usage})
    if task.settled:
        where = f" on {task.node}" if task.attempts else ""
        events.append({"at": task.finished, "what": task.state + where, "node": task.node or None})
    return sorted(events, key=lambda event: event["at"] or float("inf"))


def _print(fields: Fields) -> None:
    shown = {key.replace("_", " "): lines for key, value in fields.items() if (lines := _lines(key, value))}
    margin = max(map(len, shown)) + 2
    for key, lines in shown.items():
        print(f"{key:{margin}}" + terminal.harmless("\n".join(lines)).replace("\n", "\n" + " " * margin))


def _card_line(card: Fields) -> str:
    used, size, others = (format_size(card[name] or 0) for name in ("used_bytes", "bytes", "others_bytes"))
    return f"GPU {card['id']}: {card['reserved']:.0%} reserved; {used} of {size} in use, {others} of it by others"


def _lines(key: str, value: Any) -> list[str]:
    """Spell a field for people, in no lines at all if it says nothing."""
    if value is None or key in ("submitted", "finished") or (value in ("", [], (), {}) and key != "shape"):
        return []
    match key:
        case "bytes" | "peak_bytes" | "peak_gpu_bytes":
            return [f"{value:,}" + (f" ({format_size(value)})" if value >= 1024 else "")]
        case "seconds" | "cpu_seconds":
            return [format_duration(value)]
        case "paused":
            return ["yes"] * value
        case "progress":
            return [f"{value:.0%}"]
        case "metrics":
            return [f"{terminal.one_line(name)}={metric_text(each)}" for name, each in value.items()]
        case "shape":
            return [str(list(value))]
        case "tasks":
            return [counts_text(list(value.values()))]
        case "has_changes":
            return ["yes" if value else "no"]
        case "command" | "words":
            return [" ".join(map(quote, value))]
        case "args":
            return [terminal.clipped(terminal.one_line(word), 200) for word in argument_words(value)]
        case "error":
            origin = f" (from task {value['task']})" if value["derived"] else ""
            return [f"{value['type']}: {value['message']}{origin}", *(value["traceback"] or "").splitlines()]
        case "history":
            return [f"{clock(event['at'])}  {event['what']}" for event in value[-_ITEMS_SHOWN:]]
        case "handles":
            return [" ".join(filter(None, (each["id"], each["state"], each["type"]))) for each in value]
        case "members":
            return [" ".join(_pairs(each | {"nodes": ",".join(each["nodes"]) or None})) for each in value]
        case "workers":
            return [" ".join(_pairs(each)) for each in value]
        case "cards":
            return list(map(_card_line, value))
        case "limits":
            return [f"{name}: {each['in_use']} of {each['size']} in use" for name, each in value.items()]
        case "environments":
            return list(_environment_lines(value))
        case "options":
            return [" ".join(_pairs(value))]
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - _ITEMS_SHOWN:,} more"] if len(value) > _ITEMS_SHOWN else []
        return [", ".join([*map(str, value[:_ITEMS_SHOWN]), *more])]
    return [str(value)]


def _pairs(fields: Fields) -> Iterable[str]:
    return (f"{name}={cell_text(value)}" for name, value in fields.items() if value is not None)
