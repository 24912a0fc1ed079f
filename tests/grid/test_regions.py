"""A condition's region contains every tuple that DuckDB selects with that condition."""

import random
from datetime import UTC, date, datetime, time
from itertools import product

import duckdb
import pyarrow as pa
import pytest

from rgma.codec import wire
from rgma_servlet.model.tables import Column, Table
from rgma_servlet.sql import regions
from rgma_servlet.sql.parsing import generate_sql, parse_condition
from tests.grid.selects import connect_reference_duckdb, create_duckdb_table, fetch_rows, get_seeds

_NUMBERS = """
    0 | -0.0 | 1 | -1 | 5 | 5.0 | (5) | 0.1 | 0.3 | 1e-1 | 4.999999999999999999 | 5.000000000000000001 | 1e-320 | - -5
    | 9007199254740991 | 9007199254740992 | 9007199254740993 | 9007199254740992e0 | 9223372036854775807 | 1e308 | 1e15
    | -9223372036854775808 | 9223372036854775808 | '5' | '4.6' | CAST('0.1' AS DOUBLE) | CAST('5.0' AS DOUBLE) | true
    | CAST('9007199254740993' AS DOUBLE) | CAST('nan' AS DOUBLE) | CAST('-inf' AS DOUBLE) | CAST(4.6 AS INT)
"""
_TIMES = """
    '2024-02-29' | '2024-02-29 00:00:00' | '2024-02-29T00:00:00.000001Z' | '2024-02-29 01:00:00+01:00' | '0001-01-01'
    | '2024-02-28 23:59:59.9999999' | '2024-02-28 24:00:00' | DATE '2024-02-29' | TIMESTAMP '2024-02-29 12:00:00'
    | CAST('2024-02-29 00:00:00.6' AS TIMESTAMP(0)) | DATE '2024-02-29 12:00:00' | '1969-12-31' | '9999-12-31'
"""
_DAYS = [date.min, date(1969, 12, 31), date(2024, 2, 28), date(2024, 2, 29), date(2024, 3, 1), date.max]
_TIMESTAMPS = [
    datetime.combine(*day_and_time, UTC)
    for day_and_time in product(_DAYS[1:5], [time(), time(microsecond=1), time(12), time.max])
]
# By column: its type, its values, and the constants that it is compared with.
_COLUMNS = {
    "n": ("BIGINT", [-(2**63), -1, 0, 1, 4, 5, 6, 10**15, *range(2**53 - 1, 2**53 + 3), 2**63 - 1], _NUMBERS),
    "v": ("DOUBLE", [-1.0, -0.0, 0.0, 5e-324, 1e-320, 0.1, 0.3, 0.1 + 0.2, 5.0, 2.0**53, 2.0**63, 1e308], _NUMBERS),
    "s": (
        "TEXT",
        ["", "05", "5", "A", "a", "a ", "é", "\uffff", "🙂"],
        "'' | 'a' | 'A' | 'é' | '\uffff' | '🙂' | '5' | 5",
    ),
    "b": ("BOOLEAN", [False, True], "true | false | 'true' | 1 | 0"),
    "d": ("DATE", _DAYS, _TIMES),
    "t": ("TIMESTAMP", _TIMESTAMPS, _TIMES),
    "c": ("TIME", [time(), time(12)], "'12:00' | '12:00:00' | TIME '00:00:00'"),
}
_TABLE = Table(
    "edges", tuple(Column(name, column_spec[0]) for name, column_spec in _COLUMNS.items()), (), len(_COLUMNS)
)
_CONDITION_TEMPLATES = """
    {0} = {1} | {0} < {1} | {0} <= {1} | {0} > {1} | {0} >= {1} | {1} = {0} | {1} < {0} | {1} >= {0} | {0} <> {1}
    | {0} IN ({1}, {2}) | {0} NOT IN ({1}, {2}) | {0} IN ({1}, NULL) | {0} BETWEEN {1} AND {2} | NOT {0} > {1}
    | {0} NOT BETWEEN {1} AND {2} | {0} IS NULL | {0} IS NOT DISTINCT FROM {1}
"""


def generate_condition(rng, names, depth):
    if depth and rng.random() < 0.6:
        terms = (generate_condition(rng, names, depth - 1) for _ in range(rng.randint(2, 3)))
        return f"({rng.choice([' AND ', ' OR ']).join(terms)})"
    name = rng.choice(names)
    return rng.choice(_CONDITION_TEMPLATES.split("|")).format(name, *rng.choices(_COLUMNS[name][2].split("|"), k=2))


def is_in_box(row, box):
    def to_bound(value):
        if type(value) is date:
            value = datetime.combine(value, time(), UTC)
        return 1, wire.to_micros(value) if isinstance(value, datetime) else value, 0

    return all(
        row[name] is not None and any(low <= to_bound(row[name]) <= high for low, high in values)
        for name, values in box.items()
    )


@pytest.mark.parametrize("seed", get_seeds(2))
def test_region_contains_every_selected_tuple(seed):
    rng, connection, restrictive_count = random.Random(seed), connect_reference_duckdb(), 0
    rows = [
        {name: rng.choice([None, *column_spec[1]]) for name, column_spec in _COLUMNS.items()} | {"i": i}
        for i in range(150)
    ]
    schema = pa.schema({column.name: column.arrow_type for column in _TABLE.columns} | {"i": pa.int64()})
    create_duckdb_table(connection, "edges", rows, schema)
    previous = regions.UNBOUNDED_REGION, rows
    for _ in range(600):
        tree = parse_condition(generate_condition(rng, rng.sample([*_COLUMNS], 2), rng.randint(0, 2)))
        try:
            selected = [rows[i] for (i,) in fetch_rows(connection, f"SELECT i FROM edges WHERE {generate_sql(tree)}")]
        except duckdb.Error:
            continue
        region = regions.compute_region(tree, _TABLE)
        restrictive_count += bool(selected) and region != regions.UNBOUNDED_REGION
        for row in selected:
            assert any(is_in_box(row, box) for box in region), (generate_sql(tree), row)
            assert is_in_box(row, regions.compute_hull(region))
        if common_rows := [row for row in selected if row in previous[1]]:
            assert any(regions.boxes_overlap(*pair) for pair in product(region, previous[0]))
            assert any(is_in_box(common_rows[0], box) for box in regions.intersect_regions(region, previous[0]))
        for inner, outer in product(region, previous[0]):
            if regions.box_contains(outer, inner):
                assert all(is_in_box(row, outer) for row in selected if is_in_box(row, inner))
        previous = region, selected
    assert restrictive_count > 50
