"""Date and time functions give the same results with and without DuckDB's time zone library."""

from datetime import UTC, datetime, timedelta

import pytest

from rgma_servlet.sql import utc_functions

TIMES = [
    None,
    datetime(1, 2, 1, tzinfo=UTC),
    datetime(1582, 10, 10, 12, tzinfo=UTC),
    datetime(9999, 12, 31, 23, 59, 59, 999_999, tzinfo=UTC),
    *(datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=offset) for offset in (-1_000_001, -1, 0, 1)),
    *(datetime(1890, 1, 1, tzinfo=UTC) + timedelta(days=97.4321) * index for index in range(600)),
    *(datetime(year, 12, 28, tzinfo=UTC) + timedelta(days=day) for year in range(2020, 2027) for day in range(8)),
]
INTERVALS = ["1500 milliseconds", "5 minutes", "7 hours", "1 day", "3 days", "36 hours", "2 weeks", "1 month"]
REWRITTEN_CALLS = [
    *(f"date_trunc('{unit}', moment)" for unit in sorted(utc_functions._UNITS)),
    *(f"time_bucket(INTERVAL '{interval}', moment)" for interval in INTERVALS),
    *(
        call
        for field in sorted(utc_functions._FIELDS)
        for call in (f"{field}(moment)", f"date_part('{field}', moment)", f"EXTRACT({field} FROM moment)")
    ),
    "DATETRUNC('Hour', t.MOMENT)",
    "time_bucket(INTERVAL 3 MONTH, moment)",
    "CAST(moment AS DATE)",
]


@pytest.fixture
def grid(start_embedded):
    grid = start_embedded().connect()
    grid.execute("CREATE TABLE t (id INTEGER, moment TIMESTAMP, day DATE)")
    with grid.producer() as producer:
        producer.declare_table("t")
        producer.insert("t", [(index, time, time and time.date()) for index, time in enumerate(TIMES)])
    return grid


@pytest.fixture
def rewritten_columns(monkeypatch):
    columns, wrap_node = [], utc_functions._wrap_node

    def record_and_wrap(node, constructor):
        if constructor == "make_timestamp":
            columns.append(node.name)
        wrap_node(node, constructor)

    monkeypatch.setattr(utc_functions, "_wrap_node", record_and_wrap)
    return columns


def compare_with_subquery(grid, template):
    """A query with a subquery is not rewritten."""
    actual, expected = (grid.history(template.format(t=source)).to_arrow() for source in ("t", "(FROM t) AS t"))
    assert actual.schema == expected.schema
    for name in actual.schema.names:
        assert actual[name].to_pylist() == expected[name].to_pylist(), name


def test_rewritten_calls_match_originals(grid, rewritten_columns):
    compare_with_subquery(grid, f"SELECT {', '.join(REWRITTEN_CALLS)} FROM {{t}} ORDER BY id")
    assert len(rewritten_columns) == len(REWRITTEN_CALLS)


def test_calls_still_match_their_groups(grid, rewritten_columns):
    call = "date_trunc('year', moment)"
    compare_with_subquery(
        grid, f"SELECT {call}, count(*) FROM {{t}} GROUP BY {call} HAVING {call} > '2000-01-01' ORDER BY {call}"
    )
    compare_with_subquery(grid, "SELECT hour(moment) AS h, max(year(moment)) FROM {t} GROUP BY h ORDER BY h")
    compare_with_subquery(grid, "SELECT hour(moment), count(*) FROM {t} GROUP BY moment ORDER BY moment")
    assert len(rewritten_columns) == 7
    window = "sum(count(*)) FILTER (WHERE hour(moment) > 3) OVER ()"
    compare_with_subquery(grid, f"SELECT hour(moment) AS h, {window} AS s FROM {{t}} GROUP BY hour(moment) ORDER BY h")
    compare_with_subquery(grid, "SELECT ((moment))::DATE AS d FROM {t} GROUP BY moment::DATE ORDER BY d")


def test_other_calls_are_unchanged(grid, rewritten_columns):
    for select in (
        "SELECT date_trunc('month', day), date_part('timezone', moment), CAST(moment AS TEXT) FROM {t}",
        "SELECT time_bucket(INTERVAL 1 DAY, moment, 'Asia/Tokyo') FROM {t}",
        "SELECT time_bucket(INTERVAL '1 hour 30 minutes', moment) FROM {t}",
        "SELECT id FROM {t} WHERE year(moment) = 2021",
        "SELECT id, day AS moment FROM {t} GROUP BY id, day HAVING year(moment) > 2000",
    ):
        compare_with_subquery(grid, f"{select} ORDER BY id")
    assert not rewritten_columns
