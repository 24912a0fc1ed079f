"""Chooses the column of a new key, that is, a tag or a field, and arranges points by the columns of their keys."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.ingest.agents.points import Points
from rgma_servlet.model.agent_keys import FIELD, TAG, AgentKey
from rgma_servlet.model.tables import RESERVED_PREFIX, SERIES, TIMESTAMP, Column, Table
from rgma_servlet.sql.ddl_parser import check_column_name
from rgma_servlet.validation.vectors import ColumnPayload, Values

_SQL_TYPES = {pa.float64(): "DOUBLE", pa.int64(): "BIGINT", pa.bool_(): "BOOLEAN", pa.string(): "TEXT"}
_NUMERIC_TYPES = {"DOUBLE", "BIGINT"}


class PointKey(NamedTuple):
    """A tag or field of a request. A field occurs once for each type that its values have."""

    role: str
    name: str
    # The column's name, unless another key has that column.
    preferred_column: str
    sql_type: str
    # True for a field that the protocol defines.
    is_fixed: bool


class RowGroup(NamedTuple):
    """The rows that have exactly `keys`."""

    keys: list[PointKey]
    rows: list[int]


class ArrangedPoints(NamedTuple):
    columns: ColumnPayload
    # By row, for the points that have two values for one column.
    errors: dict[int, PermanentError]


def list_keys(points: Points) -> list[PointKey]:
    """Return the keys of `points`, in the order of `_list_values`."""
    reserved_names = {SERIES.name, *points.fixed_fields}
    keys = []
    for (role, name), values in _list_values(points):
        is_fixed = role != TAG and name in points.fixed_fields
        is_reserved = name.lower() in reserved_names or name.lower().startswith(RESERVED_PREFIX)
        preferred_column = f"_{name}" if is_reserved and not is_fixed else name
        keys.append(PointKey(role, name, preferred_column, _SQL_TYPES[values.type], is_fixed))
    return keys


def group_unmapped_rows(points: Points, table: Table) -> list[RowGroup]:
    """Group the rows that have a key without a column in `table`, in the order of each group's first row."""
    values_by_key = _list_values(points)
    is_unmapped = [key not in table.columns_by_agent_key for key, _ in values_by_key]
    if not any(is_unmapped):
        return []
    keys, row_count = list_keys(points), len(points.series)
    if all(key.is_fixed or not values.null_count for key, (_, values) in zip(keys, values_by_key, strict=True)):
        return [RowGroup(keys, list(range(row_count)))]  # Grouping has a fixed cost of about a millisecond.
    masks = [
        pa.repeat(True, row_count) if key.is_fixed else values.is_valid()
        for key, (_, values) in zip(keys, values_by_key, strict=True)
    ]
    is_selected = reduce(pc.or_, compress(masks, is_unmapped))
    digits = [pc.if_else(mask.filter(is_selected), "1", "0") for mask in masks]
    rows = pa.table({"signature": pc.binary_join_element_wise(*digits, ""), "row": pc.indices_nonzero(is_selected)})
    groups = [
        RowGroup(list(compress(keys, map(int, group["signature"]))), group["row_list"])
        for group in rows.group_by("signature", use_threads=False).aggregate([("row", "list")]).to_pylist()
    ]
    return sorted(groups, key=lambda group: group.rows[0])


def add_keys(table: Table, keys: Sequence[PointKey], committed_column_count: int) -> Table:
    """Return `table` with a column for each of the `keys` of one point.

    The columns from index `committed_column_count` on are only planned, so BIGINT can still become DOUBLE there.
    """
    mapped_columns = dict(table.columns_by_agent_key)
    columns = {column.name.lower(): column for column in table.columns}
    keys_by_column = {key.column.lower(): key for key in table.agent_keys}
    committed_names = {column.name for column in table.columns[:committed_column_count]}
    used_columns = {mapped_columns[key[:2]].lower() for key in keys if key[:2] in mapped_columns}
    preferred_columns = {key.preferred_column.lower() for key in keys}
    agent_keys = list(table.agent_keys)

    def is_available(name: str, key: PointKey) -> bool:
        lower_name = name.lower()
        if lower_name in used_columns or (name != key.preferred_column and lower_name in preferred_columns):
            return False
        if not (other_key := keys_by_column.get(lower_name)):
            return True
        # With the primary key `series`, a column holds either a tag or a field: see `Table.tag_columns`.
        has_compatible_role = other_key.role == key.role or not table.has_series_key
        return not other_key.is_exclusive and other_key.name.lower() == key.name.lower() and has_compatible_role

    for key in sorted(keys, key=lambda key: not key.is_fixed):
        if key[:2] not in mapped_columns:
            names = (name for name in _generate_names(key, columns, keys_by_column) if is_available(name, key))
            name = check_column_name(next(names))
            is_new = name.lower() not in columns
            column = columns.setdefault(name.lower(), Column(name, key.sql_type))
            agent_keys.append(AgentKey(key.role, key.name, column.name, is_new))
            mapped_columns[key[:2]], keys_by_column[name.lower()] = column.name, agent_keys[-1]
            used_columns.add(name.lower())
        column = columns[mapped_columns[key[:2]].lower()]
        if column.name not in committed_names and column.type != key.sql_type:
            if {column.type, key.sql_type} != _NUMERIC_TYPES:
                reason = f"the value is {key.sql_type}, but an earlier point's is {column.type}"
                raise PermanentError(ErrorCode.BAD_VALUE, reason, column=column.name)
            columns[column.name.lower()] = replace(column, type="DOUBLE")
    return replace(table, columns=tuple(columns.values()), agent_keys=tuple(agent_keys))


def sort_new_columns(table: Table, points: Points, committed_column_count: int) -> Table:
    """Order the columns from index `committed_column_count` on: tags by name, then fields as in `points`."""
    ranks = {table.columns_by_agent_key.get(key): rank for rank, (key, _) in enumerate(_list_values(points))}
    new_columns = sorted(table.columns[committed_column_count:], key=lambda column: ranks[column.name])
    return replace(table, columns=(*table.columns[:committed_column_count], *new_columns))


def arrange_points(points: Points, table: Table) -> ArrangedPoints:
    """Return `points` as columns of `table`, which must have a column for each of their keys."""
    arrays_by_column: dict[str, list[pa.Array]] = {TIMESTAMP.name: [points.times]}
    if any(column.name.lower() == SERIES.name for column in table.columns):
        arrays_by_column[SERIES.name] = [points.series]
    for key, values in _list_values(points):
        arrays_by_column.setdefault(table.columns_by_agent_key[key], []).append(values)
    errors: dict[int, PermanentError] = {}
    for name, arrays in arrays_by_column.items():
        if len(arrays) > 1:
            value_counts = reduce(pc.add, (values.is_valid().cast(pa.int32()) for values in arrays))
            error = PermanentError(ErrorCode.BAD_VALUE, "the point has two values for this column", column=name)
            errors |= dict.fromkeys(pc.indices_nonzero(pc.greater(value_counts, 1)).to_pylist(), error)
    columns = ColumnPayload(list(arrays_by_column), list(map(_merge_arrays, arrays_by_column.values())))
    return ArrangedPoints(columns, errors)


def _list_values(points: Points) -> list[tuple[tuple[str, str], pa.Array]]:
    """Return the role and name of each key, with its values."""
    tags = [((TAG, name), points.tags[name]) for name in sorted(points.tags)]
    return tags + [((points.fixed_fields.get(name, FIELD), name), values) for name, values in points.fields]


def _generate_names(key: PointKey, columns: dict[str, Column], keys_by_column: dict[str, AgentKey]) -> Iterator[str]:
    """Yield column names for `key` in order of preference, without end. Both dicts have lower-case keys."""
    name = key.preferred_column
    column, other_key = columns.get(name.lower()), keys_by_column.get(name.lower())
    # A table that has no mapping yet may have a column with a suffix that was added for this key.
    may_hold_tag = other_key.role != FIELD if other_key else column is not None and column.kind == "text"
    if key.role == FIELD and not key.is_fixed and may_hold_tag and f"{name.lower()}_field" in columns:
        yield f"{name}_field"
    numbered_name = f"{name}_2"
    while column and column.name != name and numbered_name.lower() in columns:
        if columns[numbered_name.lower()].name == numbered_name:
            yield numbered_name
        numbered_name += "_2"
    yield name
    if other_key and other_key.role != key.role:
        yield (name := f"{name}_{key.role}")
    while True:
        yield (name := f"{name}_2")


def _merge_arrays(arrays: Sequence[pa.Array]) -> Values:
    """Return each row's first value that is not NULL. Mixed types give a list, which is validated value by value."""
    if len(arrays) == 1:
        return arrays[0]
    if len({values.type for values in arrays}) == 1:
        return pc.coalesce(*arrays)
    return list(map(_get_first_value, zip(*(values.to_pylist() for values in arrays), strict=True)))


def _get_first_value(values: Iterable[object]) -> object:
    return next((value for value in values if value is not None), None)
