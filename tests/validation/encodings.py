"""Helpers that insert rows in every input format and check results in every output format."""

from datetime import date, datetime, time

import pandas as pd
import pyarrow as pa

from rgma import errors
from rgma.codec import wire
from tests.http.calls import call_api


def to_dicts(names, rows):
    return [dict(zip(names, row, strict=True)) for row in rows]


def to_json_value(value):
    return value.isoformat().replace("+00:00", "Z") if isinstance(value, date | time) else value


def to_sql_literal(value):
    if isinstance(value, date | time):
        return f"{'TIMESTAMP' if isinstance(value, datetime) else type(value).__name__} '{value.isoformat()}'"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def _insert_mixed_rows(_, producer, table, names, rows, **options):
    mixed_rows = [to_dicts(names, [row])[0] if index % 2 else row for index, row in enumerate(rows)]
    return producer.insert(table, mixed_rows, columns=names, **options)


def _insert_as_sql(_, producer, table, names, rows, **options):
    prefix = f"INSERT INTO {table} ({', '.join(names)}) VALUES"
    return producer.insert_sql([f"{prefix} ({', '.join(map(to_sql_literal, row))})" for row in rows], **options)


def _insert_as_json(servlet, producer, table, names, rows, on_error="raise"):
    content = to_dicts(names, [tuple(map(to_json_value, row)) for row in rows])
    reply = call_api(servlet, "POST", f"/v1/producers/{producer.id}/tables/{table}/tuples?on_error={on_error}", content)
    if reply.status != 200:
        raise errors.from_wire(reply.error)
    return list(map(errors.from_wire, reply.json["rejected"]))


def _create_inserter(convert):
    return lambda _, producer, table, names, rows, **options: producer.insert(table, convert(names, rows), **options)


# These formats allow values of different types in one column.
UNTYPED_INSERTERS = {
    "tuples": lambda _, producer, table, names, rows, **options: producer.insert(table, rows, columns=names, **options),
    "dicts": _create_inserter(to_dicts),
    "mixed": _insert_mixed_rows,
    "pandas": _create_inserter(lambda names, rows: pd.DataFrame(rows, columns=names, dtype=object)),
    "sql": _insert_as_sql,
    "json": _insert_as_json,
}
INSERTERS = UNTYPED_INSERTERS | {
    "arrow": _create_inserter(lambda names, rows: pa.Table.from_pylist(to_dicts(names, rows))),
    "typed pandas": _create_inserter(
        lambda names, rows: pa.Table.from_pylist(to_dicts(names, rows)).to_pandas(types_mapper=pd.ArrowDtype)
    ),
}


def arrow_to_rows(table):
    return [tuple(row.values()) for row in table.to_pylist()]


def are_identical(rows, expected):
    """Compare rows strictly, distinguishing 1 from 1.0 and True, and -0.0 from 0.0."""

    def to_typed_reprs(row_list):
        return [[(type(value), repr(to_json_value(value))) for value in row] for row in row_list]

    return to_typed_reprs(rows) == to_typed_reprs(expected)


def assert_query_result(servlet, grid, query_type, sql, expected):
    """Assert that `sql` returns `expected` in every wire format."""
    result, request = getattr(grid, query_type)(sql), {"type": query_type, "sql": sql}
    assert list(result) == expected
    assert are_identical(result, expected)
    assert are_identical(arrow_to_rows(result.to_arrow()), expected)
    stream = call_api(servlet, "POST", "/v1/query", request, Accept=wire.ARROW).body
    assert are_identical(arrow_to_rows(pa.ipc.open_stream(stream).read_all()), expected)
    json_rows = call_api(servlet, "POST", "/v1/query", request).rows
    assert are_identical([row.values() for row in json_rows], [map(to_json_value, row) for row in expected])
