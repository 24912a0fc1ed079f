"""Records are serialized under their explicit keys, whatever their fields are called."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import pytest

from rgma.serialization import Key, from_dict, to_dict


@dataclass(frozen=True)
class Child:
    size_bytes: Annotated[int, Key("size")]


@dataclass(frozen=True, slots=True)
class Parent:
    children: Annotated[tuple[Child, ...], Key("items")]
    names: Annotated[tuple[str, ...], Key("labels")] = ()
    digest: Annotated[bytes, Key("hex", bytes.hex, bytes.fromhex)] = b""


class Pair(NamedTuple):
    left: Annotated[int, Key("a")]
    right: Annotated[int, Key("b")] = 2


def test_dataclass_round_trips_under_its_keys():
    parent = Parent((Child(1),), ("x",), b"\xff")
    assert to_dict(parent) == {"items": ({"size": 1},), "labels": ("x",), "hex": "ff"}
    assert from_dict(Parent, {"items": [{"size": 1}], "labels": ["x"], "hex": "ff"}) == parent


def test_absent_key_gets_default():
    assert to_dict(from_dict(Pair, {"a": 1})) == {"a": 1, "b": 2}


def test_values_are_not_validated():
    assert from_dict(Pair, {"a": "text", "b": None}) == ("text", None)


@pytest.mark.parametrize("data", [{}, {"a": 1, "c": 3}, {"a": 1, "right": 3}])
def test_missing_or_unknown_key_is_rejected(data):
    with pytest.raises(TypeError):
        from_dict(Pair, data)


def test_field_without_key_is_rejected():
    @dataclass
    class Incomplete:
        count: int

    with pytest.raises(TypeError, match="field count of Incomplete has no Key"):
        to_dict(Incomplete(1))
