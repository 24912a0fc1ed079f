"""Every value round-trips through every input and output format."""

import itertools
from datetime import UTC

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.load import open_declared_producer, pop_exactly
from tests.validation.encodings import INSERTERS, are_identical, assert_query_result

TYPES = {
    "BIGINT": st.integers(-(2**63), 2**63 - 1),
    "DOUBLE": st.floats(allow_nan=False, allow_infinity=False),
    "BOOLEAN": st.booleans(),
    "TEXT": st.text(st.characters(codec="utf-8", exclude_characters="\0")),
    "DATE": st.dates(),
    "TIME": st.times(),
    "TIMESTAMP": st.datetimes(timezones=st.just(UTC)),
}
NAMES = ["id", *(f"a_{name.lower()}" for name in TYPES)]
ROWS = st.lists(st.tuples(*(st.none() | values | values for values in TYPES.values())), min_size=1, max_size=12)


@pytest.mark.parametrize("input_format", INSERTERS)
def test_random_rows_round_trip(shared_servlet, grid, create_table, input_format):
    table = create_table(", ".join(map(" ".join, zip(NAMES, ["BIGINT", *TYPES], strict=True))))
    producer, ids = open_declared_producer(grid, table), itertools.count()
    sql = f"SELECT {', '.join(NAMES)} FROM {table}"

    # Many copies trigger dictionary encoding of the result.
    @settings(max_examples=10)
    @given(ROWS, st.sampled_from([1, 1, 30]))
    def check_round_trip(values, copies):
        rows = [(next(ids), *row) for row in values * copies]
        with grid.continuous(sql) as consumer:
            assert INSERTERS[input_format](shared_servlet, producer, table, NAMES, rows) == []
            assert are_identical(pop_exactly(consumer, len(rows)), rows)
        assert_query_result(shared_servlet, grid, "history", f"{sql} WHERE id >= {rows[0][0]} ORDER BY id", rows)

    check_round_trip()
