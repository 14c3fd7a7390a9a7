"""A task's options are checked here, whether they come from Python or from the command line."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from clusterctl.base.limits import OUTPUTS_PER_TASK
from clusterctl.base.units import parse_duration, parse_size
from clusterctl.data.declarations import parse_returns
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.model import Options


class ChoicesButOutputs(TypedDict, total=False):
    """These options of `Cluster.options` leave a call with one handle."""

    retries: int
    timeout: float | str | None
    at_most_once: bool
    cpus: int
    gpus: int
    memory: int | str
    on: str | int | None
    priority: int
    stream: str | None
    pure: bool
    returns: str | Sequence[str] | None
    resident: bool


class Choices(ChoicesButOutputs, total=False):
    """These are all the options of `Cluster.options`."""

    outputs: int | None


_RANGES = {
    "retries": (0, 1 << 20),
    "cpus": (1, 1 << 20),
    "gpus": (0, 1 << 20),
    "memory": (0, 1 << 60),
    "on": (0, 1 << 30),
    "priority": (-(1 << 30), 1 << 30),
    "max_parallel": (1, 1 << 30),
    "round": (0, 1),
    "outputs": (1, OUTPUTS_PER_TASK),
}


def changed(options: Options, choices: Choices) -> Options:
    """Apply what `Cluster.options` was given."""
    for name in choices.keys() - Choices.__annotations__.keys():
        raise TypeError(f"there is no option {name!r}; the options are {', '.join(Choices.__annotations__)}")
    return merged(options, choices)


def merged(options: Options, given: Mapping[str, Any], spell: Callable[[str], str] = str) -> Options:
    """Check new values, and lay them over the options. `spell` gives an option's name as its user would type it."""
    options = options._replace(**{name: _checked(name, spell(name), value) for name, value in given.items()})
    if options.at_most_once and options.retries:
        problem = f"{spell('at_most_once')} never starts a task twice, so it excludes {spell('retries')}"
        raise InvalidRequest(f"{problem}\nLeave out one of them.")
    if len(options.returns) not in (0, 1, options.outputs):
        raise InvalidRequest(f"returns declares {len(options.returns)} outputs, but outputs is {options.outputs or 1}")
    return options


def check_for_gang(options: Options, what: str, spell: Callable[[str], str] = str) -> None:
    """Refuse the options that contradict one task on each worker or node."""
    for name in ("on", "stream", "outputs", "max_parallel"):
        if getattr(options, name) != Options._field_defaults[name]:
            raise InvalidRequest(f"{what} runs everywhere at once, so it excludes {spell(name)}")


def whole(name: str, value: Any, lowest: int, highest: int = 1 << 20) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name} must be {f'at least {lowest}' if number < lowest else f'at most {highest}'}")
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
    if name == "timeout":
        seconds = parse_duration(value, spelled) if isinstance(value, str) else float(value)
        if not 0 < seconds < math.inf:
            raise ValueError("timeout must be more than 0 seconds")
        return seconds
    if isinstance(value, str) and name in ("memory", "on", "stream"):
        return parse_size(value, spelled) if name == "memory" else value
    if name == "stream":
        raise TypeError(f"stream must be a name, not {value!r}")
    return whole(spelled, int(value) if name == "memory" and isinstance(value, float) else value, *_RANGES[name])


def _declaration(value: Any) -> str:
    return value.__name__ if isinstance(value, type) else str(value)
