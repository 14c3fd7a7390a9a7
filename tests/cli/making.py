"""Short ways to make the inputs of a job."""

from hypothesis import settings

from clusterctl.protocol.signature import Signature
from clusterctl.runner.parameters import describe
from clusterctl.sweep.binding import Binding
from clusterctl.sweep.inputs import Inputs, read_inputs
from clusterctl.sweep.request import Sources

REPEATABLE = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def table(content: str | bytes, format: str = "csv") -> Inputs:
    data = content.encode() if isinstance(content, str) else content
    return read_inputs(Sources(each=["-"], each_format=format), lambda: data)


def grid(*grids: str) -> Inputs:
    return read_inputs(Sources(grids=grids), bytes)


def items(*groups: list[str]) -> Inputs:
    return read_inputs(Sources(items=groups), bytes)


def bind(function, words: list[str], inputs: Inputs | None) -> Binding:
    return Binding(Signature.from_json(describe(function)), "f", words, inputs)
