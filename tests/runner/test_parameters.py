from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NewType

from clusterctl.protocol.signature import ANY, NONE, Parameter, Signature, Type
from clusterctl.runner.parameters import describe, restore

if TYPE_CHECKING:
    from decimal import Decimal

    from elsewhere import Model

Count = NewType("Count", int)
Tree = list["Tree"]


def types_of(function):
    return {parameter.name: parameter.type for parameter in Signature.from_json(describe(function)).parameters}


def load(path: Path, /, count: Annotated[Count, "rows"] = 1, *, strict: bool):
    pass


@dataclasses.dataclass
class Loader:
    count: Count

    def __call__(self, path: Path):
        pass


def test_a_signature_survives_json():
    assert Signature.from_json(describe(load)) == Signature(
        (
            Parameter("path", Type("path"), required=True, by_name=False),
            Parameter("count", Type("int"), default_text="1"),
            Parameter("strict", Type("bool"), required=True, by_position=False),
        )
    )


def test_an_annotation_that_cannot_be_resolved_spoils_only_itself():
    def function(a: Model, b: Model.Part, c: list[Model] | None, d: Decimal, e: int, f: Tree):
        pass

    found = types_of(function)
    assert found["a"] == found["b"] == ANY
    assert found["c"] == Type("union", (Type("list", (ANY,)), NONE))
    assert [found[name].kind for name in "def"] == ["decimal", "int", "list"]


def test_a_builtin_with_no_signature_takes_anything():
    assert Signature.from_json(describe(max)) == Signature((), ANY, ANY)


def test_classes_partials_wrappers_and_callable_objects():
    assert types_of(Loader) == {"count": Type("int")}
    assert types_of(functools.partial(load, Path())) == {"count": Type("int"), "strict": Type("bool")}
    assert types_of(functools.cache(load))["count"] == Type("int")
    assert restore(Loader(1), ["p"], {}, str) == ([Path("p")], {})


def test_the_value_of_a_handle_is_passed_as_it_is():
    values = {"7.3": "not a path"}
    assert restore(load, [{"$handle": "7.3"}], {"strict": True}, values.get) == (["not a path"], {"strict": True})
