"""Valid packed vectors are logged without conversion, from the event loop or from a thread."""

from unittest.mock import patch

import pytest

from rgma_servlet.ingest.inserts import InsertService
from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    get_time_ago,
    open_declared_producer,
    query_history_values,
    query_latest_values,
)

pytestmark = pytest.mark.parametrize("row_count", [1000, 20_000], ids=["event loop", "thread"])


def build_rows(row_count, first_value=0):
    return [(f"wn{value % 3}", float(value)) for value in range(first_value, first_value + row_count)]


def forbid_full_validation():
    return patch.object(InsertService, "insert", side_effect=AssertionError)


def test_every_reader_gets_each_tuple_once_through_a_restart(start_embedded, row_count):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet, retry_for=0)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL)
    with forbid_full_validation():
        for _ in range(2):
            producer.insert("load", build_rows(row_count), key="first")
        producer.insert("load", build_rows(row_count, row_count))
    with expect_error("key_conflict"):
        producer.insert("load", build_rows(row_count, 1), key="first")
    assert drain_values(consumer) == list(range(2 * row_count))
    servlet.restart()
    open_declared_producer(grid := servlet.connect()).insert("load", build_rows(row_count), key="first")
    assert query_history_values(grid) == list(range(2 * row_count))
    assert query_latest_values(grid) == dict(build_rows(2 * row_count))


def test_columns_nulls_and_timestamps_vary_between_vectors(start_embedded, row_count):
    grid = connect_with_load_table(start_embedded(), retry_for=0)
    producer, time = open_declared_producer(grid), get_time_ago(60)
    with forbid_full_validation():
        producer.insert("load", [("a", 1.0, time)] * row_count, columns=COLUMNS_WITH_TIMESTAMP)
        grid.execute("ALTER TABLE load ADD COLUMN rack TEXT")
        producer.insert("load", [("b", 2.0)] * row_count)
        producer.insert(
            "load", [{"rack": "r1", "host": "c", "v": None}, {"rack": None, "host": "c", "v": 3}] * row_count
        )
    sql = "SELECT host, v, rack, RgmaTimestamp = ?, count(*) FROM load GROUP BY 1, 2, 3, 4 ORDER BY 1, 2"
    expected = [("a", 1, None, True), ("b", 2, None, False), ("c", 3, None, False), ("c", None, "r1", False)]
    assert list(grid.history(sql, [time])) == [(*row, row_count) for row in expected]


def test_an_invalid_row_is_reported_or_skipped(load_table, row_count):
    load_table.insert(build_rows(row_count))
    rows = [*build_rows(row_count, row_count), ("a", float("nan"))]
    with expect_error("bad_value") as caught:
        load_table.insert(rows)
    assert (caught.value.row, caught.value.column) == (row_count, "v")
    assert [rejection.row for rejection in load_table.producer.insert(load_table.name, rows, on_error="skip")] == [
        row_count
    ]
    assert query_history_values(load_table.grid, load_table.name) == list(range(2 * row_count))


@pytest.mark.parametrize("condition", ["host IN ('wn0', 'wn1', 'wn2')", "host LIKE 'wn%'", "v >= 0"])
@pytest.mark.parametrize("code", ["outside_predicate", "forbidden"])
def test_predicates_and_row_rules_apply(start_embedded, row_count, condition, code):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    grid.execute(
        "GRANT INSERT ON load TO PUBLIC" + (f" WITH OVERWRITE WHERE {condition}" if code == "forbidden" else "")
    )
    user_grid = servlet.connect(token=grid.create_token("user")["token"])
    producer = open_declared_producer(user_grid, declaring={"predicate": None if code == "forbidden" else condition})
    producer.insert("load", build_rows(row_count))
    with expect_error(code):
        producer.insert("load", [*build_rows(row_count), ("ce", -1.0)])
    assert query_history_values(grid) == list(range(row_count))
