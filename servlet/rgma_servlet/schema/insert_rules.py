"""Prevents a publisher from replacing a latest tuple that its INSERT rule would not let it insert.

A tuple replaces the one with its primary key, so the rule must depend on that key alone.
"""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.model.agent_keys import MEASUREMENT
from rgma_servlet.model.grants import INSERT, Grant
from rgma_servlet.model.tables import SERIES, Column, Table
from rgma_servlet.sql import row_policies
from rgma_servlet.validation.columns import RowErrors

# The characters that `series` escapes with a backslash, in names and values.
_SPECIAL_CHARACTERS = "([ ,=])"
# A value ends before the next `,name=`. A backslash is not escaped, so `\,` alone may be the end of one.
_ESCAPED_VALUE = r"(?P<value>(?s:.*?))(?:$|,(?:\\.|[^,=\\])*=)"
_TAG_MISMATCH = "the value does not match series, which must contain each tag of the INSERT rule as ,TAG=VALUE"


def check_grants(grants: Iterable[Grant], table: Table) -> None:
    """Raise `PermanentError` (`bad_definition`) if a new grant allows an overwrite without WITH OVERWRITE."""
    for grant in grants:
        if reason := describe_overwrite(grant, table):
            raise PermanentError(ErrorCode.BAD_DEFINITION, reason)


def describe_suspension(grant: Grant, table: Table) -> str | None:
    """Return why a stored `grant` is suspended: `check_grants` would reject it now. Return None if it is valid."""
    if not (reason := describe_overwrite(grant, table)):
        return None
    grantee = f"{grant.grantee_type} {grant.grantee}".strip()
    return f"the grant to {grantee} on {table.name} is suspended until its owner grants it again: {reason}"


def describe_overwrite(grant: Grant, table: Table) -> str | None:
    """Return how `grant` lets a publisher replace tuples outside its rule, or None if it does not."""
    names = [column.name for column in _list_non_key_columns(grant, table) if not _is_tag(column, table)]
    if not names:
        return None
    return (
        f"the INSERT rule uses {', '.join(names)}, outside the primary key ({', '.join(table.key)}) of {table.name}, "
        "so a publisher could replace a latest tuple that the rule does not let it insert. Use only key columns in the "
        "rule, or allow such replacements with GRANT INSERT ON ... TO ... WITH OVERWRITE WHERE ..."
    )


def list_rule_tags(grants: list[Grant], table: Table) -> tuple[str, ...]:
    """Return the tag columns that `check_tags` must verify for a principal who has these INSERT `grants`."""
    if any(grant.allows_overwrite for grant in grants):
        return ()
    return tuple(sorted({column.name for grant in grants for column in _list_non_key_columns(grant, table)}))


def check_tags(table: Table, column_names: Iterable[str], batch: pa.RecordBatch, row_errors: RowErrors) -> None:
    """Reject the rows whose tags differ from those in `series`. Only agents' routes derive one from the other."""
    series = batch[table.get_column(SERIES.name).name]
    for name in column_names:
        expected = pc.struct_field(pc.extract_regex(series, _build_tag_pattern(table, name)), "value")
        actual = pc.replace_substring_regex(batch[name], _SPECIAL_CHARACTERS, r"\\\1")
        differs = pc.coalesce(pc.not_equal(actual, expected), pc.xor(actual.is_valid(), expected.is_valid()))
        if differs.true_count:
            row_errors.add_errors_where(differs, name, lambda _: _TAG_MISMATCH, ErrorCode.FORBIDDEN)


def _list_non_key_columns(grant: Grant, table: Table) -> list[Column]:
    if grant.privilege != INSERT or grant.allows_overwrite or not grant.predicate or not table.key:
        return []
    key_columns = set(map(table.get_column, table.key))
    return [column for column in row_policies.list_columns(grant.predicate, table) if column not in key_columns]


def _is_tag(column: Column, table: Table) -> bool:
    """In a table for agents, a text column that no agent has written yet counts as the tag of its name."""
    if column.kind != "text" or not table.has_series_key:
        return False
    is_unmapped = all(key.column != column.name for key in table.agent_keys)
    return column.name in table.tag_columns or (table.merge_fields and is_unmapped)


def _build_tag_pattern(table: Table, column_name: str) -> str:
    keys = [key for key in table.agent_keys if key.column == column_name]
    if any(key.role == MEASUREMENT for key in keys):
        return f"^{_ESCAPED_VALUE}"
    names = [key.name for key in keys] or [column_name]
    alternatives = "|".join(re.escape(re.sub(_SPECIAL_CHARACTERS, r"\\\1", name)) for name in names)
    return f",(?{'' if keys else 'i'}:{alternatives})={_ESCAPED_VALUE}"
