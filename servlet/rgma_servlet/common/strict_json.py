"""Strict JSON decoding: integers are exact, a repeated key is an error, and nesting is limited.

msgspec keeps only the last value of a repeated key. Counting the keys rules that out for nearly all input; the rest is
decoded again by the standard library, which is slower but reports every member.
"""

import json
from collections import Counter
from itertools import chain, compress
from typing import Any

import msgspec

from rgma.errors import format_value

# Arrow converts nested values recursively, with no check for stack overflow.
_MAX_DEPTH = 1024
_DEPTH_MESSAGE = f"a value is nested too deeply; the limit is {_MAX_DEPTH:,} levels"
_CONTAINER_TYPES = frozenset({list, dict})
# After this translation, every key ends in `":`, even if whitespace precedes its colon.
_WHITESPACE_TO_QUOTE = bytes.maketrans(b" \t\r\n", b'""""')


class DuplicateKeyError(ValueError):
    def __init__(self, key: str) -> None:
        self.key = key
        super().__init__(f"an object has the key {format_value(key)} twice")


def decode_json(text: bytes) -> Any:
    """Decode `text`. Raises `ValueError` if it is malformed, nested too deeply or has a repeated key."""
    # One pass serves both counts: it also deletes the opening brackets.
    translated_text = text.translate(_WHITESPACE_TO_QUOTE, b"[{")
    value = _decode(text, len(text) - len(translated_text))
    return value if _has_every_key(translated_text, value) else decode_with_key_check(text)


def decode_allowing_duplicates(text: bytes) -> Any:
    """As `decode_json`, but keep the last value of a repeated key."""
    return _decode(text, len(text) // 2)


def _decode(text: bytes, max_container_count: int) -> Any:
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise ValueError(_DEPTH_MESSAGE) from None
    if max_container_count > _MAX_DEPTH:
        _check_depth(value, max_container_count)
    return value


def _check_depth(value: object, max_container_count: int) -> None:
    """Descend level by level until too few containers remain to exceed the limit. For rows, that is two levels."""
    values = [value]
    for depth in range(1, _MAX_DEPTH + 2):
        containers: list[Any] = list(compress(values, map(_CONTAINER_TYPES.__contains__, map(type, values))))
        max_container_count -= len(containers)
        if not containers or depth + max_container_count <= _MAX_DEPTH:
            return
        values = list(chain.from_iterable(item.values() if type(item) is dict else item for item in containers))
    raise ValueError(_DEPTH_MESSAGE)


def has_unique_keys(text: bytes, value: object) -> bool:
    """Return whether `value`, decoded from `text`, certainly lost no member to a repeated key."""
    return _has_every_key(text.translate(_WHITESPACE_TO_QUOTE), value)


def _has_every_key(translated_text: bytes, value: object) -> bool:
    # The first count is an upper bound on the keys in the text, and the second a lower bound on those in `value`.
    return translated_text.count(b'":') == _count_keys(value)


def decode_with_key_check(text: str | bytes) -> Any:
    """Decode `text` with the standard library, checking every object for a repeated key. Raises `ValueError`."""
    try:
        return json.loads(text, object_pairs_hook=_build_object)
    except RecursionError:
        raise ValueError("a value is nested too deeply") from None


def _build_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(members)) < len(members):
        raise DuplicateKeyError(Counter(key for key, _ in members).most_common(1)[0][0])
    return result


def _count_keys(value: object) -> int:
    """Count the keys of an object, and of the objects in a list that `value` is or directly contains."""
    if isinstance(value, dict):
        return len(value) + sum(_count_keys(member) for member in value.values() if isinstance(member, list))
    try:
        return sum(map(dict.__len__, value)) if isinstance(value, list) else 0
    except TypeError:
        return 0
