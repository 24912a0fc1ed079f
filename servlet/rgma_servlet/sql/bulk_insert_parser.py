"""Parses rows of simple literals column by column.

It accepts only input that the general INSERT parser reads identically.
"""

import re
from functools import lru_cache
from typing import Any

import msgspec

# Precedes each statement's rows, and occurs nowhere else.
STATEMENT_MARKER = "\0"

_MAX_COLUMNS = 200
# Except for strings, these are valid JSON. -0 is excluded because it would become a float, and longer integers because
# they may overflow.
_LITERAL = r"""
    '[^'\0]*+(?:''[^'\0]*+)*+'
  | (?:-?[1-9]\d{0,17}+|0|-0(?=\.))(?:\.\d++)?+(?:[eE][-+]?\d\d?)?+
  | (?i:NULL|TRUE|FALSE)
"""
_FLAGS = re.VERBOSE | re.ASCII | re.DOTALL
_LITERALS = re.compile(_LITERAL, _FLAGS)
_FIRST_ROW = re.compile(rf"\0\s*+\((?:\s*+(?:{_LITERAL})\s*+,?){{1,{_MAX_COLUMNS}}}+\)", _FLAGS)


def parse_columns(text: str) -> list[list[Any]] | None:
    """Return the values by column, or None unless `text` consists of simple rows with equal column counts."""
    if not (first_row := _FIRST_ROW.match(text)):
        return None
    column_count = len(_LITERALS.findall(first_row[0]))
    # Each row yields an empty separator, its literals, and the remaining text if that is not a valid row.
    segments = _compile_row_pattern(column_count).split(text)
    if segments[-2]:
        return None
    return [_parse_literals(segments[index + 1 :: column_count + 2]) for index in range(column_count)]


@lru_cache
def _compile_row_pattern(column_count: int) -> re.Pattern[str]:
    literals = ",".join([rf"\s*+({_LITERAL})\s*+"] * column_count)
    return re.compile(rf"[\0,]\s*+\({literals}\)\s*+(?:;\s*+(?![^\0]))?|(.+)", _FLAGS)


def _parse_literals(literals: list[str]) -> list[Any]:
    if "'" not in (joined_literals := ",".join(literals)):
        return list(msgspec.json.decode(f"[{joined_literals.lower()}]"))
    return [
        literal[1:-1].replace("''", "'") if literal[0] == "'" else msgspec.json.decode(literal.lower())
        for literal in literals
    ]
