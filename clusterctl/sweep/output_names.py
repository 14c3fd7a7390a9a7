"""What a placeholder such as `{lr}` in a function's output stands for: the argument that the function gets.

A function builds its file's name itself, with an f-string, and `--out` must come to the same name. The cell will not
do, since `1e-3` arrives as 0.001. So the submitter works out what the runner will make of a converted value. Where only
a runner could tell, as for a set, the placeholder is refused rather than guessed.
"""

import contextlib
from pathlib import PurePath
from typing import Any

from clusterctl.protocol.signature import TEXT_CLASSES, Type, builder_of
from clusterctl.sweep.converters import converter
from clusterctl.sweep.formats import UNKNOWN
from clusterctl.sweep.sources import MISFITS


def as_text(value: Any, expected: Type) -> str | None:
    """Give what an f-string makes of a converted value once a runner has restored it, if that can be known here."""
    kinds = expected.kinds
    if isinstance(value, list | dict) and "any" not in kinds:
        containers = [each for each in expected.alternatives if each.members]
        if len(containers) != 1 or containers[0].kind in ("set", "array"):
            return None
        if any(item.kind not in ("any", "str", "int", "float", "bool") for item in containers[0].members):
            return None
        return str(tuple(value) if containers[0].is_tuple else value)
    if not isinstance(value, str) or kinds & {"str", "any"}:
        return str(value)
    texts = dict(pair for each in expected.alternatives for pair in each.texts)
    if value in texts:
        return texts[value]
    if "datetime" in kinds:
        return value.replace("T", " ")
    if "complex" in kinds:
        return str(complex(value))
    return str(PurePath(value)) if "path" in kinds else value


def as_value(value: Any, expected: Type) -> object:
    """Give a converted value as a runner restores it, or UNKNOWN. It must be one for which `as_text` has a text."""
    kinds = expected.kinds - {"none"}
    if isinstance(value, list) and "any" not in kinds and any(each.is_tuple for each in expected.alternatives):
        return tuple(value)
    if not isinstance(value, str) or kinds & {"str", "any"}:
        return value
    if len(kinds) > 1 or any(each.texts for each in expected.alternatives):
        return UNKNOWN
    [kind] = kinds
    if kind == "choice":
        return value
    return builder_of(kind)(value) if kind in TEXT_CLASSES else UNKNOWN


def default_value(text: str, expected: Type) -> object:
    """Give the default that an f-string shows as this text, or UNKNOWN."""
    import ast

    kinds = expected.kinds
    if text == "None" and "none" in kinds:
        return None
    if kinds - {"none"} == {"str"}:
        return text
    with contextlib.suppress(*MISFITS, SyntaxError):
        if kinds <= {"none", "int", "float", "bool", "list", "tuple"}:
            return ast.literal_eval(text)
        if not kinds & {"str", "any"}:
            return as_value(converter(expected)(text), expected)
    return UNKNOWN
