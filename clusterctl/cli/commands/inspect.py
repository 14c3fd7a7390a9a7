"""The `inspect` command."""

import functools
import itertools
from collections.abc import Iterable
from typing import Annotated, Any

from clusterctl.cli.clients import open_client
from clusterctl.cli.declaring import argument, option
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_ids
from clusterctl.cli.views import terminal
from clusterctl.cli.views.fields import (
    ITEMS_SHOWN,
    USAGE_FIELDS,
    FieldValue,
    Format,
    exact_size,
    line_each,
    pairs_text,
    plain_text,
)
from clusterctl.cli.views.jobs import JOB_FIELDS, JOB_KEYS
from clusterctl.cli.views.nodes import NODE_FIELDS, describe_daemon
from clusterctl.cli.views.status import limits_json
from clusterctl.cli.views.tasks import ATTEMPT_KEYS, command_text, error_lines, event_text, task_fields
from clusterctl.cli.views.values import preview
from clusterctl.cli.views.wording import clock
from clusterctl.client.api import Client
from clusterctl.client.fields import error_json, handle_json, handle_state
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import GetStack, Inspect, Inspection, JobStatus, TaskView
from clusterctl.protocol.ids import STEP, handle_text, number_of, task_id, task_text
from clusterctl.protocol.stored import EACH, HEAD, KEPT, PACK, RUNNING, Options, RanWith
from clusterctl.sweep.request import Request

JsonObject = dict[str, Any]


def inspect(
    id: Annotated[str, argument("ID", "A job (7), a task (7.3), a handle (7.3:0) or a node.", complete_ids)],
    stack: Annotated[bool, option("--stack", "Show where a running task is.")] = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Show a handle, task, job or node with its history, without moving any data.

    $ clusterctl inspect 7.3:0
    $ clusterctl inspect --stack 7.3
    """
    with open_client(cluster) as client:
        fields = _stack(client, id) if stack else _described(client, id)
    values = {field.name: field.value for field in fields}
    if json:
        terminal.print_json(values)
    elif stack:
        print(terminal.harmless(values["stack"]).rstrip())
    else:
        _print(fields)


def _described(client: Client, id: str) -> list[FieldValue]:
    if client.is_daemon(id):
        return _daemon(client, id)
    job, task, output = client.find(id)
    if task is None:
        return _job(client, job)
    if output is None:
        return _task(client, task, client.request(job))
    return _handle(client, job, client.handle_of(client.find(id)))


def _stack(client: Client, id: str) -> list[FieldValue]:
    if client.is_daemon(id):
        raise InvalidRequest(f"--stack shows a running task, and {id} is not one")
    job, task, _ = client.find(id)
    if task is None and job.size > 1 and not job.over and client.address.has_head():
        running = [each.task for each in client.connection.ask(Inspect(job.id, ()), Inspection).tasks]
        if len(running) > 1:
            names = ", ".join(map(task_text, running[:ITEMS_SHOWN]))
            raise InvalidRequest(f"--stack: job {job.id} has several tasks running\nName one of {names}.")
        task = client.task(running[0]) if running else None
    elif task is None and job.size == 1:
        task = client.task(task_id(job.id, 1))
    if task is None or task.state != RUNNING:
        raise InvalidRequest(f"--stack: {id} is not running\n`{client.command('why', id)}` says why.")
    stack = client.connection.ask(GetStack(task.id), Ok).text
    return [FieldValue("id", task_text(task.id)), FieldValue("node", task.node), FieldValue("stack", stack)]


def _handle(client: Client, job: JobStatus, handle: int) -> list[FieldValue]:
    task = client.task(handle)
    output = handle - task.id
    holders = task.holders[output] if task.holders else [job.id if job.client else KEPT]
    held_by = ["kept until rm" if holder == KEPT else f"the client of job {holder}" for holder in holders]
    held_by += [f"task {task_text(reader)}" for reader in task.readers]
    formats: dict[str, Format] = {"shape": lambda shape: str(list(shape)), "bytes": exact_size, "error": error_lines}
    fields = [
        *(FieldValue(name, value, formats.get(name, plain_text)) for name, value in handle_json(task, output).items()),
        FieldValue("task", task_text(task.id)),
        FieldValue("producer", task.name),
        FieldValue("inputs", list(map(handle_text, task.inputs))),
        FieldValue("held_by", held_by),
        FieldValue("preview", preview(task.values[output]) if task.values else None),
    ]
    if task.kind in (EACH, PACK):
        members = [_member(client, worker, member) for worker, member in _members(client, job, task)]
        fields.append(FieldValue("members", members, line_each(_member_line)))
    return [*fields, _history(_events(task))]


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


def _member(client: Client, worker: int | str | None, handle: int) -> JsonObject:
    state, nodes = handle_state(client.task(handle), handle % STEP)
    return {"worker": worker, "handle": handle_text(handle), "state": state, "nodes": nodes}


def _member_line(member: JsonObject) -> str:
    return pairs_text(member | {"nodes": ",".join(member["nodes"]) or None})


def _task(client: Client, task: TaskView, request: Request) -> list[FieldValue]:
    fields = functools.partial(task_fields(request).inspected, task)
    handles = [] if task.is_command else [handle_json(task, output) for output in range(task.outputs)]
    return [
        *fields("id", "state"),
        FieldValue("reason", client.addressed(task.reason) or None),
        *(fields("command", "exit_code") if task.is_command else fields("function")),
        *fields("args", "inputs", "outputs"),
        _options(client.spec(task).options),
        *fields(*ATTEMPT_KEYS, "last_line"),
        FieldValue("handles", handles, line_each(_handle_line)),
        *fields("error"),
        _history(_events(task)),
    ]


def _handle_line(handle: JsonObject) -> str:
    return " ".join(filter(None, (handle["id"], handle["state"], handle["type"])))


def _job(client: Client, job: JobStatus) -> list[FieldValue]:
    request = client.request(job)
    ended = [{"at": job.finished, "what": job.state}] if job.finished else []
    return [
        *JOB_FIELDS.inspected(job, *JOB_KEYS),
        FieldValue("folder", request.folder or None),
        FieldValue("words", _words(request) or None, command_text),
        FieldValue("commit", request.commit or None),
        FieldValue("has_changes", request.has_changes if request.commit else None, lambda has: "yes" if has else "no"),
        FieldValue("client", job.client),
        _options(request.options),
        FieldValue("variables", [entry.partition("=")[0] for entry in request.variables]),  # Values may be secrets.
        FieldValue("secrets", request.secrets),
        FieldValue("on_done", request.on_done or None),
        FieldValue("requirements", request.requirements or None),
        FieldValue("environments", list(map(_environment, client.ran_with(job.id))), _environments_text),
        FieldValue("keeps_results_of", job.borrows),
        FieldValue("error", error_json(job.error), error_lines),
        _history([{"at": job.created, "what": "submitted"}, *ended]),
    ]


def _words(request: Request) -> list[str]:
    """Give what the job runs, as it would be typed."""
    sources = request.sources
    words = [word for path in sources.each for word in ("--each", path)]
    words += [word for grid in sources.grids for word in ("--grid", grid)]
    words += [word for out in request.outs for word in ("--out", out)]
    if request.folder:
        words += [request.target or ("--shell" if request.shell else "--"), *request.words]
    for mark, items in itertools.zip_longest(sources.marks, sources.items, fillvalue=":::"):
        words += [str(mark), *items]
    return words


def _environment(ran_with: RanWith) -> JsonObject:
    node, python, executable, sent, own, followed, withheld = ran_with
    packages = {"sent": dict(sent), "own": dict(own), "followed": followed, "withheld": withheld}
    return {"node": node, "python": python, "executable": executable or None, **packages}


def _environments_text(environments: Iterable[JsonObject]) -> str:
    """Describe each environment once, with all the nodes that had it."""
    nodes: dict[tuple[str, ...], list[str]] = {}
    for each in environments:
        pins = {kind: ", ".join(" ".join(pin).strip() for pin in each[kind].items()) for kind in ("sent", "own")}
        pins |= {f"variables {kind}": ", ".join(each[kind]) for kind in ("followed", "withheld")}
        python = f"Python {each['python']} ({each['executable'] or 'sent'})"
        lines = python, *(f"  {kind}: {text}" for kind, text in pins.items() if text)
        nodes.setdefault(lines, []).append(each["node"])
    return "\n".join(", ".join(sorted(names)) + ": " + "\n".join(lines) for lines, names in nodes.items())


def _daemon(client: Client, name: str) -> list[FieldValue]:
    daemon = describe_daemon(client, name)
    fields = [
        FieldValue("name", name),
        FieldValue("state", daemon.state),
        FieldValue("reason", daemon.reason or None),
        FieldValue("pid", daemon.pid),
    ]
    if daemon.status:
        fields += NODE_FIELDS.inspected(daemon.status, "kind", "python", "restarts", "workers", "labels", "cards")
    elif name == HEAD and (cluster := client.status()):
        fields.append(FieldValue("limits", limits_json(cluster), _limits_text))
    events = [{"at": each.at, "what": each.text} for each in daemon.record.history]
    return [*fields, FieldValue("log", daemon.record.log), _history(events)]


def _limits_text(limits: JsonObject) -> str:
    return "\n".join(f"{name}: {each['in_use']} of {each['size']} in use" for name, each in limits.items())


def _options(options: Options) -> FieldValue:
    """Give the options that differ from their defaults."""
    chosen = {name: value for name, value in options._asdict().items() if value != Options._field_defaults[name]}
    if options.uses:
        chosen["uses"] = dict(options.uses)
    if chosen.pop("round", 0):
        chosen["fail_fast"] = True
    return FieldValue("options", chosen, pairs_text)


def _events(task: TaskView) -> list[JsonObject]:
    events: list[JsonObject] = [{"at": task.submitted, "what": "submitted"}]
    for event in task.history:
        events.append({"at": event.at, "what": event_text(event), "node": event.node or None})
        if event in task.failed_attempts:
            events[-1] |= {field.name: field.get(event) for field in USAGE_FIELDS}
            events[-1]["peak_gpu_bytes"] = event.peak_gpu_bytes or None
    if task.settled:
        where = f" on {task.node}" if task.attempts else ""
        events.append({"at": task.finished, "what": task.state + where, "node": task.node or None})
    return sorted(events, key=lambda event: event["at"] or float("inf"))


def _history(events: list[JsonObject]) -> FieldValue:
    latest = "\n".join(f"{clock(event['at'])}  {event['what']}" for event in events[-ITEMS_SHOWN:])
    return FieldValue("history", events, lambda _: latest)


def _print(fields: list[FieldValue]) -> None:
    texts = {name: text for name, value, format in fields if value is not None and (text := format(value))}
    margin = max(map(len, texts)) + 2
    for name, text in texts.items():
        print(name.replace("_", " ").ljust(margin) + terminal.harmless(text).replace("\n", "\n" + " " * margin))
