"""The options of `submit`, `run` and `retry` that say how tasks are run. All is checked without a cluster."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from clusterctl.base.limits import SECRET_CHARACTERS
from clusterctl.base.names import checked_job_name
from clusterctl.cli.declaring import control_option, environment_option, files_option, resources_option
from clusterctl.cli.ports import Ports
from clusterctl.cli.shared_flags import MOST, MaxParallel, Priority
from clusterctl.cli.suggestions import complete_jobs, complete_nodes
from clusterctl.cli.views import terminal
from clusterctl.client.options import check_for_gang, merged, with_variables
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import CHECKPOINT, NO_SYNC, SYNC, Options
from clusterctl.sweep.request import ALL_WORKERS, TORCHRUN, Request


class ControlFlags(NamedTuple):
    """How the tasks are run."""

    name: Annotated[str | None, control_option("--name NAME", "A name to use for the job's id.")] = None
    env: Annotated[
        list[str] | None,
        control_option("--env NAME[=VALUE]", "Set a variable, or pass on one of yours. VALUE takes placeholders."),
    ] = None
    secret: Annotated[
        list[str] | None,
        control_option("--secret NAME[=VALUE]", "Like --env, but masked in logs, and kept only until the job ends."),
    ] = None
    on_done: Annotated[
        str | None, control_option("--on-done COMMAND", "A shell command for the head to run when the job ends.")
    ] = None
    after: Annotated[
        list[str] | None,
        control_option("--after JOB", "Start once this job has succeeded.", autocompletion=complete_jobs),
    ] = None
    cache: Annotated[
        bool,
        control_option("--cache", "Skip a task if nothing that it used last time has changed."),
    ] = False
    checkpoint_every: Annotated[
        str | None, files_option("--checkpoint-every TIME", "How often it is copied home. By default 1m.")
    ] = None
    sync: Annotated[
        bool | None, environment_option("--sync/--no-sync", "Your very version of Python on every node, or its own.")
    ] = None
    clean_env: Annotated[
        bool, environment_option("--clean-env", "Send only the variables that --env and --secret name.")
    ] = False
    retries: Annotated[
        int | None, control_option("--retries N", "Run a task again up to N times if it fails.", min=0, max=MOST)
    ] = None
    timeout: Annotated[str | None, control_option("--timeout TIME", "Kill an attempt after this long.")] = None
    fail_fast: Annotated[bool, control_option("--fail-fast", "The first failure cancels the rest.")] = False
    at_most_once: Annotated[
        bool, control_option("--at-most-once", "Never start a task twice, even if its node dies.")
    ] = False
    fresh: Annotated[bool, control_option("--fresh", "A new process for each task.")] = False
    stream: Annotated[
        str | None, control_option("--stream NAME", "Tasks of one stream run in order, on one worker.")
    ] = None
    cpus: Annotated[
        int | None, resources_option("--cpus N", "Workers that each task takes. By default 1.", min=1, max=MOST)
    ] = None
    gpus: Annotated[
        float | None, resources_option("--gpus N", "GPUs for each task, or a share of one such as 0.25.")
    ] = None
    gpu_memory: Annotated[
        str | None, resources_option("--gpu-memory SIZE", "Reserve this much of a GPU. It is no limit.")
    ] = None
    memory: Annotated[
        str | None,
        resources_option("--memory SIZE[..SIZE]", "Reserved for each task. Past it, a task is killed, or doubles."),
    ] = None
    on: Annotated[
        list[str] | None,
        resources_option(
            "--on NODE,...", "Only on these nodes or labels, or one worker index.", autocompletion=complete_nodes
        ),
    ] = None
    uses: Annotated[
        list[str] | None, resources_option("--uses LIMIT[=N]", "Each task takes 1, or N, of a limit that `up` set.")
    ] = None
    delay: Annotated[str | None, resources_option("--delay TIME", "Leave this long between two starts.")] = None
    priority: Priority = None
    max_parallel: MaxParallel = None
    port: Ports = None


def with_control(request: Request, flags: ControlFlags) -> Request:
    """Apply the flags. What is not given stays as the request has it."""
    options = _options_with(request.options, flags)
    if request.gang == ALL_WORKERS and options.gpu_need.cards:
        terminal.notice(
            f"each rank sees only its own GPU, as device 0. For a script that uses LOCAL_RANK, use {TORCHRUN}."
        )
    if request.gang:
        check_for_gang(options, request.gang, _flag)
    if flags.checkpoint_every and not any(output.role == CHECKPOINT for output in request.extras):
        raise InvalidRequest("--checkpoint-every: the job has no --checkpoint")
    if flags.cache and request.gang:
        raise InvalidRequest(f"{request.gang} runs everywhere at once, so it excludes --cache")
    if not (flags.after or request.after):  # Otherwise an earlier job may yet make them.
        for data in request.data:
            if not (os.path.isfile(data.path) or os.path.isdir(data.path)):
                raise InvalidRequest(f"--data {data.name}: there is no file or folder {data.path}")
    if flags.sync is not None:
        request = request._replace(sync=SYNC if flags.sync else NO_SYNC)
    typed = dict.fromkeys(request.typed_variables, True)
    typed |= {entry.partition("=")[0]: "=" in entry for entry in flags.env or ()}
    return request._replace(
        typed_variables=[name for name, is_typed in typed.items() if is_typed],
        name=request.name if flags.name is None else checked_job_name(flags.name, "--name"),
        options=options,
        variables=with_variables(request.variables, map(_variable, flags.env or ())),
        secrets=list(dict.fromkeys([*request.secrets, *(entry.partition("=")[0] for entry in flags.secret or ())])),
        on_done=request.on_done if flags.on_done is None else flags.on_done,
        cache=request.cache or flags.cache,
        clean_env=request.clean_env or flags.clean_env,
    )


def _options_with(options: Options, flags: ControlFlags) -> Options:
    """Apply the flags that are a task's options. A flag sets the field of `Options` that has its name."""
    given: dict[str, Any] = {
        name: value
        for name, value in flags._asdict().items()
        if name in Options._fields and value is not None and value is not False
    }
    if flags.stream == "":
        raise InvalidRequest("--stream: the name is empty")
    if flags.on and re.fullmatch(r"[0-9]{1,9}", ",".join(flags.on)):  # It is a worker's index.
        given["on"] = int(flags.on[0])
    if flags.fail_fast:
        given["round"] = 1
    # At a retry, one way to ask for a share of a GPU replaces the other.
    if flags.gpu_memory and flags.gpus is None and options.gpus < 1:
        options = options._replace(gpus=0)
    elif flags.gpus and flags.gpus < 1 and flags.gpu_memory is None:
        options = options._replace(gpu_memory=0)
    return merged(options, given, _flag)


def secrets_for(request: Request, typed: Sequence[str] | None) -> list[str]:
    """Give each of a request's secrets as NAME=VALUE, from what was typed or else from the caller's variables."""
    given = {entry.partition("=")[0]: entry for entry in typed or ()}
    secrets = [_variable(given.get(name, name), "--secret") for name in request.secrets]
    for name, value in (secret.split("=", 1) for secret in secrets):
        if len(value) < SECRET_CHARACTERS:
            raise InvalidRequest(f"--secret {name}: its value is {'too short to mask' if value else 'empty'}")
        if any(variable.startswith(f"{name}=") for variable in request.variables):
            raise InvalidRequest(f"--secret {name}: it is also an --env, whose value would stay in the record")
    return secrets


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _variable(entry: str, flag: str = "--env") -> str:
    name, equals, _ = entry.partition("=")
    if not name:
        raise InvalidRequest(f"{flag} {entry}: it needs a name\nWrite it like {flag} SEED=1, or {flag} HOME.")
    if not equals and name not in os.environ:
        raise InvalidRequest(f"{flag} {name}: you have no such variable\nExport it, or write {flag} {name}=VALUE.")
    return entry if equals else f"{name}={os.environ[name]}"
