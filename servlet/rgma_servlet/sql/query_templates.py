"""Lets queries that differ only in the texts that WHERE compares with `=` or IN share one compilation.

Those texts, whether literals or parameters, are replaced by markers. The resulting template is compiled like any query,
and can be used if each marker has become one value of a text constraint and has no other effect.
"""

import re
import secrets
from copy import replace
from typing import Any, NamedTuple

from rgma_servlet.sql.parsing import Params
from rgma_servlet.sql.query_compiler import OneTimeQuery

# It is random, so that no query contains it.
_MARKER_PREFIX = f"text_{secrets.token_hex(8)}_"
_MARKER = re.compile(rf"{_MARKER_PREFIX}\d+")
_MAX_SQL_LENGTH = 10_000
_STRING = r"'[^']*+'(?!')"
_OPERAND = re.compile(rf"((?:(?<![<>!])=\s*|\bIN\s*\(\s*(?:{_STRING}\s*,\s*)*+){_STRING})|'[^']*'|\"[^\"]*\"", re.I)
# With comments, escapes or dollar quoting, `_OPERAND` could mistake where a string starts.
_SPECIAL_SYNTAX = re.compile(r"--|/\*|\\|\$\w*\$")


class QueryTemplate(NamedTuple):
    sql: str
    params: Params
    # The replaced texts, by marker. None needs escaping in SQL.
    texts: dict[str, str]

    def bind_texts(self, query: OneTimeQuery) -> OneTimeQuery | None:
        """Return `query`, the compiled template, with the texts in place of the markers. None if that is not valid."""
        constrained_values = set[str]().union(*query.text_constraints.values())
        markers = _MARKER.findall(query.body)
        if len(markers) != len(self.texts) or not constrained_values.issuperset(self.texts):
            return None
        if any(_MARKER_PREFIX in bound for bounds in query.time_bounds for bound in bounds):
            return None

        def substitute_texts(sql: str) -> str:
            return _MARKER.sub(lambda match: self.texts[match[0]], sql)

        summary_query = query.summary_query
        return replace(
            query,
            body=substitute_texts(query.body),
            text_constraints={
                name: frozenset(self.texts.get(value, value) for value in values)
                for name, values in query.text_constraints.items()
            },
            summary_query=summary_query and summary_query._replace(body=substitute_texts(summary_query.body)),
        )


def extract_template(sql: str, params: Params) -> QueryTemplate | None:
    """Return None if the query has no text to replace."""
    if len(sql) > _MAX_SQL_LENGTH or _SPECIAL_SYNTAX.search(sql):
        return None
    texts: dict[str, str] = {}

    def replace_value(value: Any) -> Any:
        if not (isinstance(value, str) and value.isprintable()) or "'" in value or "\\" in value:
            return value
        texts[marker := f"{_MARKER_PREFIX}{len(texts)}"] = value
        return marker

    def replace_operands(match: re.Match[str]) -> str:
        parts = match[0].split("'")
        if match[1]:
            parts[1::2] = map(replace_value, parts[1::2])
        return "'".join(parts)

    def replace_param(value: Any) -> Any:
        return list(map(replace_value, value)) if isinstance(value, list) else replace_value(value)

    sql = _OPERAND.sub(replace_operands, sql)
    if isinstance(params, dict):
        params = {name: replace_param(value) for name, value in params.items()}
    elif params:
        params = list(map(replace_param, params))
    return QueryTemplate(sql, params, texts) if texts else None
