"""A task's options are checked here, whether they come from Python or from the command line."""

import glob
import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat, TypedDict

from clusterctl.base.limits import MIB, OUTPUTS_PER_TASK
from clusterctl.base.names import listed, parse_amounts
from clusterctl.base.units import parse_duration, parse_size
from clusterctl.data.declarations import parse_returns
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import ARTIFACT, CHECKPOINT, NO_SYNC, REQUIRED, SYNC, USUAL, Options, Output, Share

_Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class FileChoices(TypedDict, total=False):
    """The options of `Cluster.options` that say what a call finds around it, and what it leaves."""

    env: Mapping[str, object] | None
    send: _Paths
    out: _Paths
    artifact: _Paths
    checkpoint: str | os.PathLike[str] | None
    requirements: str | os.PathLike[str] | None
    sync: bool | None
    eager: bool
    clean_env: bool


class Surroundings(NamedTuple):
    """The `FileChoices` of a view, once they are checked."""

    variables: tuple[str, ...] = ()
    sends: tuple[str, ...] = ()
    outputs: tuple[Output, ...] = ()  # Their patterns are templates.
    sync: str = USUAL
    requirements: str = ""
    eager: bool = False
    clean_env: bool = False


class ChoicesButOutputs(FileChoices, total=False):
    """A task's options in `Cluster.options`. Only `outputs` is apart, since it changes what `submit` returns."""

    checkpoint_every: float | str
    retries: int
    timeout: float | str | None
    at_most_once: bool
    cpus: int
    gpus: float
    gpu_memory: int | str
    memory: int | str
    on: str | int | Sequence[str] | None
    uses: str | Sequence[str] | Mapping[str, int] | None
    priority: int
    stream: str | None
    pure: bool
    returns: str | Sequence[str] | None
    resident: bool


class Choices(ChoicesButOutputs, total=False):
    """All the options of `Cluster.options`."""

    outputs: int | None


_DURATIONS = ("timeout", "checkpoint_every", "delay")
_RANGES = {
    "retries": (0, 1 << 20),
    "cpus": (1, 1 << 20),
    "gpus": (0, 1 << 20),
    "memory": (0, 1 << 60),
    "gpu_memory": (0, 1 << 60),
    "on": (0, 1 << 30),
    "priority": (-(1 << 30), 1 << 30),
    "max_parallel": (1, 1 << 30),
    "round": (0, 1),
    "outputs": (1, OUTPUTS_PER_TASK),
}


_ROLES = {"out": REQUIRED, "artifact": ARTIFACT, "checkpoint": CHECKPOINT}


def changed(options: Options, around: Surroundings, choices: Choices) -> tuple[Options, Surroundings]:
    """Apply what `Cluster.options` was given."""
    if unknown := choices.keys() - Choices.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)!r}; the options are {', '.join(Choices.__annotations__)}")
    given: dict[str, Any] = dict(choices)
    if "env" in given:
        around = around._replace(variables=_variables(around.variables, given.pop("env")))
    if "send" in given:
        patterns = _paths("send", given.pop("send"))
        around = around._replace(sends=tuple(path for pattern in patterns for path in _sent(pattern)))
    if "eager" in given:
        around = around._replace(eager=bool(given.pop("eager")))
    if "clean_env" in given:
        around = around._replace(clean_env=bool(given.pop("clean_env")))
    if "sync" in given:
        around = around._replace(sync=_sync_mode(given.pop("sync")))
    if "requirements" in given:
        if not isinstance(path := given.pop("requirements"), str | os.PathLike | None):
            raise TypeError(f"requirements must be the path of a file, not {path!r}")
        around = around._replace(requirements="" if path is None else requirements_path(path, "requirements"))
    for name in [name for name in _ROLES if name in given]:
        role, templates = _ROLES[name], _paths(name, given.pop(name))
        if role == CHECKPOINT and len(templates) > 1:
            raise TypeError("checkpoint must be one file or folder")
        others = (output for output in around.outputs if output.role != role)
        around = around._replace(outputs=(*others, *(Output(template, role=role) for template in templates)))
    return merged(options, given), around


def _sync_mode(sync: bool | None) -> str:
    if sync is None:
        return USUAL
    return SYNC if sync else NO_SYNC


def with_variables(variables: Iterable[str], more: Iterable[str]) -> tuple[str, ...]:
    """Lay entries of the form NAME=VALUE over others."""
    values = dict(entry.split("=", 1) for entry in (*variables, *more))
    return tuple(f"{name}={value}" for name, value in sorted(values.items()))


def data_path(path: str | os.PathLike[str]) -> str:
    """Make a data set's path absolute. No shell expands a `~` that follows `NAME=`."""
    absolute = os.path.abspath(os.path.expanduser(path))
    if absolute == "/":
        raise InvalidRequest("a data set cannot be all of /")
    return absolute


def requirements_path(path: str | os.PathLike[str], option: str) -> str:
    if not os.path.isfile(whole := os.path.abspath(os.path.expanduser(path))):
        raise InvalidRequest(f"{option}: there is no file {path}")
    return whole


def _sent(pattern: str) -> list[str]:
    if os.path.exists(pattern or "."):
        return [os.path.abspath(pattern)]
    if paths := glob.glob(pattern, recursive=True):
        return sorted(map(os.path.abspath, paths))
    raise FileNotFoundError(f"send: there is no file or folder {os.path.abspath(pattern)}")


def _variables(earlier: tuple[str, ...], env: Mapping[str, object] | None) -> tuple[str, ...]:
    if env is None:
        return ()
    if not isinstance(env, Mapping):
        raise TypeError(f"env must map names to values, not be {env!r}")
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in f"{name}{value}" or value is None:
            raise ValueError(f"env: {name!r} cannot be set to {value!r}")
    return with_variables(earlier, (f"{name}={value}" for name, value in env.items()))


def _paths(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    values = list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(each, str | os.PathLike) and "\0" not in os.fsdecode(each) for each in values):
        raise TypeError(f"{name} must be a path or a list of paths, not {value!r}")
    return list(map(os.fsdecode, values))


def merged(options: Options, given: Mapping[str, Any], spell: Callable[[str], str] = str) -> Options:
    """Check new values, and lay them over the options. `spell` gives an option's name as its user would type it."""
    checked = {name: _checked(name, spell(name), value) for name, value in given.items() if name != "memory"}
    if "memory" in given:
        checked["memory"], checked["most_memory"] = _memory_range(spell("memory"), given["memory"])
    options = options._replace(**checked)
    if options.at_most_once and options.most_memory:
        problem = f"{spell('at_most_once')} never starts a task twice, so it excludes a range for {spell('memory')}"
        raise InvalidRequest(f"{problem}\nGive one size.")
    if options.at_most_once and options.retries:
        problem = f"{spell('at_most_once')} never starts a task twice, so it excludes {spell('retries')}"
        raise InvalidRequest(f"{problem}\nLeave out one of them.")
    if options.gpu_memory and 0 < options.gpus < 1:
        problem = f"{spell('gpus')} {options.gpus:g} and {spell('gpu_memory')} both give a share of a GPU"
        raise InvalidRequest(f"{problem}\nLeave out one of them.")
    if options.torchrun and (options.gpus or options.gpu_memory):
        raise InvalidRequest(
            f"--torchrun gives each rank a whole GPU, so it excludes {spell('gpus')} and {spell('gpu_memory')}"
        )
    if len(options.returns) not in (0, 1, options.outputs):
        raise InvalidRequest(f"returns declares {len(options.returns)} outputs, but outputs is {options.outputs or 1}")
    return options


def check_for_gang(options: Options, what: str, spell: Callable[[str], str] = str) -> None:
    """Refuse the options that contradict one task on each worker or node."""
    for name in ("on", "stream", "outputs", "max_parallel", "delay"):
        if getattr(options, name) != Options._field_defaults[name]:
            raise InvalidRequest(f"{what} runs everywhere at once, so it excludes {spell(name)}")
    if options.most_memory:
        raise InvalidRequest(f"{what} runs everywhere at once, so it excludes a range for {spell('memory')}")


def whole(name: str, value: Any, lowest: int, highest: int = 1 << 20) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest}")
    if number > highest:
        raise ValueError(f"{name} must be at most {highest}")
    return number


def _checked(name: str, spelled: str, value: Any) -> Any:
    default = Options._field_defaults[name]
    if value is None:
        return default
    if isinstance(default, bool):
        return bool(value)
    if name == "returns":
        declared = tuple(map(_declaration, value if isinstance(value, list | tuple) else [value]))
        for text in declared:
            parse_returns(text)
        return declared
    if name == "uses":
        return _shares(spelled, value)
    if name == "on" and isinstance(value, str | list | tuple | set | frozenset):
        return _places(spelled, value)
    if name in _DURATIONS:
        return _seconds(spelled, value)
    if name == "gpus" and isinstance(value, float):
        if not (0 <= value < 1 or (value.is_integer() and 0 < value <= _RANGES[name][1])):
            raise InvalidRequest(f"{spelled} {value:g}: it takes a whole number, or a share of one GPU such as 0.25")
        return int(value) if value.is_integer() else value
    if name in ("memory", "gpu_memory") and isinstance(value, str | float):
        value = parse_size(value, spelled) if isinstance(value, str) else math.ceil(value)
    if name == "stream":
        if not isinstance(value, str):
            raise TypeError(f"stream must be a name, not {value!r}")
        return value
    number = whole(spelled, value, *_RANGES[name])
    if name in ("memory", "gpu_memory") and 0 < number < MIB:
        raise InvalidRequest(f"{spelled} is only {number} bytes\nGive it a unit, as in '500M' or '8G'.")
    return number


def _seconds(spelled: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | SupportsFloat):
        raise TypeError(f"{spelled} takes seconds, or text such as '5m', not {value!r}")
    seconds = parse_duration(value, spelled) if isinstance(value, str) else float(value)
    if not 0 < seconds < math.inf:
        raise ValueError(f"{spelled} must be more than 0 seconds")
    return seconds


def _memory_range(spelled: str, value: Any) -> tuple[int, int]:
    """Give the first size, and the last if there is a higher one."""
    ends = value.split("..", 1) if isinstance(value, str) else [value]
    sizes = [_checked("memory", spelled, end) for end in ends]
    first, last = sizes[0], sizes[-1]
    if last < first:
        raise InvalidRequest(f"{spelled} {value}: the smaller size comes first\nWrite it like 4G..32G.")
    return first, last if last > first else 0


def _texts(spelled: str, value: Any) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{spelled} must be a name or a list of names, not {value!r}")
    return texts


def _places(spelled: str, value: Any) -> str:
    names = sorted(set(listed(_texts(spelled, value))))
    if not names or "" in names:
        raise InvalidRequest(f"{spelled}: the name is empty")
    return ",".join(names)


def _shares(spelled: str, value: Any) -> tuple[Share, ...]:
    if isinstance(value, Mapping):
        value = [f"{name}={amount}" for name, amount in value.items()]
    amounts = parse_amounts(_texts(spelled, value), spelled, default=1)
    return tuple(Share(name, amount) for name, amount in sorted(amounts.items()) if amount)


def _declaration(value: Any) -> str:
    return value.__name__ if isinstance(value, type) else str(value)
