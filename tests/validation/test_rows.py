"""Row-by-row validation gives the same result as vectorized validation."""

from datetime import UTC
from unittest.mock import patch

from hypothesis import example, given, settings
from hypothesis import strategies as st

from rgma_servlet.model.tables import Column, Table
from rgma_servlet.validation import vectors
from rgma_servlet.validation.vectors import RowPayload, ValidationRules, validate_vector
from tests.validation.encodings import are_identical, arrow_to_rows

NOW = 1_700_000_000_000_000
DATETIMES = st.datetimes(timezones=st.none() | st.just(UTC))
TIMESTAMPS = (
    DATETIMES | DATETIMES.map(lambda value: value.isoformat()) | st.integers(-(2**40), 2**40) | st.floats(0, 2e9)
)
VALUES = {
    Column("n", "INTEGER", is_required=True): st.integers() | st.floats(),
    Column("v", "DOUBLE"): st.floats() | st.integers() | st.decimals(),
    Column("b", "BOOLEAN"): st.booleans(),
    Column("s", "VARCHAR", 3): st.text("aé😀\0\ud800", max_size=4),
    Column("d", "DATE"): st.dates() | st.dates().map(str),
    Column("t", "TIME"): st.times() | st.times().map(str),
    Column("ts", "TIMESTAMP"): TIMESTAMPS,
}
TABLE = Table("t", tuple(VALUES), (), len(VALUES))
ANY_VALUE = st.one_of(st.none(), *VALUES.values())
FIELDS = st.one_of(
    st.tuples(st.just(name), values | values | ANY_VALUE)
    for name, values in [
        *((column.name, strategy) for column, strategy in VALUES.items()),
        ("RgmaTimestamp", TIMESTAMPS),
    ]
)


@settings(max_examples=500)
@given(
    st.lists(FIELDS.map(lambda field: dict([("n", 1), field])), min_size=1, max_size=2), st.sampled_from([NOW, None])
)
@example([{"n": 1}], NOW + 601_000_000)
def test_fast_path_matches_vectorized_validation(rows, default_time):
    arguments = RowPayload(None, rows), TABLE, ValidationRules(NOW, 600, default_time, skip_bad_rows=True)
    fast_result = validate_vector(*arguments)
    with patch.object(vectors, "_MAX_SMALL_BATCH_ROWS", -1):
        vectorized_result = validate_vector(*arguments)
    assert fast_result.batch.schema == vectorized_result.batch.schema
    assert are_identical(arrow_to_rows(fast_result.batch), arrow_to_rows(vectorized_result.batch))
    assert list(map(str, fast_result.rejected)) == list(map(str, vectorized_result.rejected))
