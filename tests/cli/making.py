"""Short ways to make the inputs of a job."""

from hypothesis import settings

from clusterctl.sweep.inputs import Inputs, read_inputs

REPEATABLE = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def table(content: str | bytes, format: str = "csv") -> Inputs:
    data = content.encode() if isinstance(content, str) else content
    return read_inputs(["-"], format, False, [], [], lambda: data)


def grid(*grids: str) -> Inputs:
    return read_inputs([], None, False, grids, [], bytes)


def items(*groups: list[str]) -> Inputs:
    return read_inputs([], None, False, [], groups, bytes)
