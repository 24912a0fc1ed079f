"""Converts records to and from the dicts that are stored or sent.

A record is a dataclass or named tuple whose fields are all annotated as `Annotated[T, Key("name")]`. The keys are part
of a format and never change. The field names are internal. tests/formats has a golden test of each format.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, cast, get_args, get_origin, get_type_hints


class Key(NamedTuple):
    """The key of a field, and optional functions that convert its value to and from the serialized form.

    A field of type `tuple[T, ...]` needs neither: it is decoded as a tuple, and a dataclass `T` is converted too.
    """

    name: str
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None


def to_dict(record: Any) -> dict[str, Any]:
    """Return the fields of `record` by key, in declaration order. Mutable values are shared with it, not copied."""
    return {
        name: encode(getattr(record, field_name)) if encode else getattr(record, field_name)
        for field_name, (name, encode, _decode) in _get_keys(record.__class__).items()
    }


def from_dict[R](record_type: type[R], data: Mapping[str, Any]) -> R:
    """Build a record from the result of `to_dict`. An absent key gets its default, and values are not validated.

    Raises `TypeError` if a key is unknown or a required key is absent.
    """
    keys = _get_keys(cast(Any, record_type))
    values = {
        field_name: decode(data[name]) if decode else data[name]
        for field_name, (name, _encode, decode) in keys.items()
        if name in data
    }
    if len(values) < len(data):
        unknown_keys = data.keys() - {key.name for key in keys.values()}
        raise TypeError(f"{record_type.__name__} has no key {min(map(repr, unknown_keys)):.100}")
    return record_type(**values)


@cache
def _get_keys(record_type: Any) -> dict[str, Key]:
    """Return the keys by field name. Raises `TypeError` if a field has none, so that no field is silently left out."""
    hints = get_type_hints(record_type, include_extras=True)
    is_dataclass = dataclasses.is_dataclass(record_type)
    keys = {}
    for field_name in [field.name for field in dataclasses.fields(record_type)] if is_dataclass else hints:
        match get_args(hints[field_name]):
            case (field_type, Key() as key):
                keys[field_name] = _add_tuple_conversion(key, field_type) if get_origin(field_type) is tuple else key
            case _:
                raise TypeError(f"field {field_name} of {record_type.__name__} has no Key annotation")
    return keys


def _add_tuple_conversion(key: Key, tuple_type: Any) -> Key:
    item_type = get_args(tuple_type)[0]
    decode_item = partial(from_dict, item_type)
    if not dataclasses.is_dataclass(item_type):
        return key._replace(decode=tuple)
    return Key(key.name, lambda items: tuple(map(to_dict, items)), lambda items: tuple(map(decode_item, items)))
