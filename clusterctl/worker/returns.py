"""Holding a function's result to what was declared for it."""

from collections.abc import Sequence
from typing import Any

from clusterctl.errors import OutputMismatch
from clusterctl.protocol.declarations import parse_returns
from clusterctl.protocol.work import Options


def outputs_of(result: Any, options: Options) -> Sequence[object]:
    outputs = [result] if options.outputs is None else _split(result, options.outputs)
    if not options.returns:
        return outputs
    declared = options.returns if len(options.returns) > 1 else [options.returns[0]] * len(outputs)
    return [_convert(output, text) for output, text in zip(outputs, declared, strict=True)]


def _split(result: Any, count: int) -> Sequence[object]:
    if isinstance(result, str | bytes | dict | set) or not hasattr(result, "__iter__"):
        raise OutputMismatch(f"{count} outputs were declared, but the function returned one {type(result).__name__}")
    outputs = list(result)
    if len(outputs) != count:
        raise OutputMismatch(f"{count} outputs were declared, but the function returned {len(outputs)}")
    return outputs


def _convert(output: object, text: str) -> object:
    import numpy

    dtype, shape = parse_returns(text)
    try:
        array = numpy.asarray(output)
        converted = array.astype(dtype, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        kind = getattr(output, "dtype", type(output).__name__)
        raise OutputMismatch(f"{text} was declared, and {kind} does not convert to it") from None
    if converted is not array and converted.dtype.kind in "iu" and not numpy.array_equal(converted, array):
        raise OutputMismatch(f"{text} was declared, and the values do not fit in it")  # NumPy lets them wrap around.
    fits = shape is None or (
        len(shape) == array.ndim and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
    )
    if not fits:
        raise OutputMismatch(f"{text} was declared, but the shape is {list(array.shape)}")
    return converted if converted.ndim or isinstance(output, numpy.ndarray) else converted[()]
