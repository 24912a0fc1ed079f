"""RgmaTimestamp and the other metadata columns."""

import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

import rgma
from tests.http.calls import call_api

SAMPLE_TIMESTAMP = datetime(2024, 3, 1, 10, 0, 0, 250000, UTC)
COLUMNS_WITH_TIMESTAMP = ["host", "RgmaTimestamp"]


def test_timestamp_formats_are_accepted_alone_and_mixed(grid, create_table_and_producer):
    producer, table = create_table_and_producer()
    representations = [
        SAMPLE_TIMESTAMP,
        SAMPLE_TIMESTAMP.astimezone(timezone(timedelta(hours=-3, minutes=-30))),
        "2024-03-01T10:00:00.25Z",
        "2024-03-01 10:00:00.25",
        "2024-03-01T11:00:00.250000000+01:00",
        SAMPLE_TIMESTAMP.timestamp(),
    ]
    for timestamps in [*([timestamp] for timestamp in representations), representations, representations[2:5]]:
        producer.insert(table, [("a", timestamp) for timestamp in timestamps], columns=COLUMNS_WITH_TIMESTAMP)
    assert list(grid.history(f"SELECT RgmaTimestamp, count(*) FROM {table} GROUP BY 1")) == [(SAMPLE_TIMESTAMP, 15)]


def test_epoch_seconds_round_to_the_nearest_microsecond(grid, create_table_and_producer):
    producer, table = create_table_and_producer()
    generator = random.Random(1)
    times = [0, -1, -0.25, 0.9999999, *(generator.uniform(0, 1.7e9) for _ in range(500))]
    producer.insert(table, [("a", seconds) for seconds in times], columns=COLUMNS_WITH_TIMESTAMP)
    stored = [row.RgmaTimestamp for row in grid.history(f"SELECT RgmaTimestamp FROM {table}")]
    assert stored == [datetime.fromtimestamp(seconds, UTC) for seconds in times]


def test_missing_timestamp_defaults_to_call_time(shared_servlet, grid, create_table_and_producer):
    producer, table = create_table_and_producer()
    before = datetime.now(UTC)
    producer.insert(table, [("a", None), ("b", SAMPLE_TIMESTAMP)], columns=COLUMNS_WITH_TIMESTAMP)
    after = datetime.now(UTC)
    call_time = f"{SAMPLE_TIMESTAMP.timestamp() * 1e6:.0f}"
    call_api(shared_servlet, "POST", f"/v1/tables/{table}/tuples", [{"host": "late"}], Rgma_Time=call_time)
    row_a, row_b, late_row = grid.history(f"SELECT RgmaTimestamp, RgmaInsertTime FROM {table} ORDER BY host")
    assert before <= row_a.RgmaTimestamp <= row_a.RgmaInsertTime <= after <= late_row.RgmaInsertTime
    assert row_a.RgmaInsertTime == row_b.RgmaInsertTime
    assert row_b.RgmaTimestamp == late_row.RgmaTimestamp == SAMPLE_TIMESTAMP


def test_timestamp_is_required_without_auto_timestamp(create_table_and_producer):
    producer, table = create_table_and_producer(auto_timestamp=False)
    with pytest.raises(rgma.PermanentError, match=r"row 0, column RgmaTimestamp: .*auto_timestamp"):
        producer.insert(table, [("a", 1.0)])
    rows = [("a", SAMPLE_TIMESTAMP), ("b", None)]
    (skipped,) = producer.insert(table, rows, columns=COLUMNS_WITH_TIMESTAMP, on_error="skip")
    assert (skipped.row, skipped.code) == (1, "missing_value")


def test_max_clock_skew_limits_future_timestamps(create_table_and_producer, start_embedded):
    producer, table = create_table_and_producer()
    now = datetime.now(UTC)
    rows = [("a", now + timedelta(minutes=9)), ("b", now + timedelta(minutes=15))]
    (skipped,) = producer.insert(table, rows, columns=COLUMNS_WITH_TIMESTAMP, on_error="skip")
    assert (skipped.row, skipped.code) == (1, "future_timestamp")
    lenient_producer = start_embedded(max_clock_skew="1h").connect().producer()
    lenient_producer.declare_table("t", create="CREATE TABLE t (host TEXT)")
    assert lenient_producer.insert("t", rows, columns=COLUMNS_WITH_TIMESTAMP) == []


def test_tuples_with_equal_timestamps_have_distinct_stable_ids(grid, create_table_and_producer):
    producer, table = create_table_and_producer()
    sql = f"SELECT *, RgmaInsertTime, RgmaProducer, RgmaTupleId FROM {table}"
    with grid.continuous(sql) as consumer:
        producer.insert(table, [{"host": "a", "v": v, "rgmatimestamp": SAMPLE_TIMESTAMP} for v in (3, 1, 2)])
        rows = consumer.pop(timeout=10)
    assert rows[0]._fields == ("host", "v", "RgmaTimestamp", "RgmaInsertTime", "RgmaProducer", "RgmaTupleId")
    assert [(row.v, row.RgmaProducer) for row in rows] == [(v, producer.id) for v in (3, 1, 2)]
    assert len({row.RgmaTupleId for row in rows}) == 3
    assert list(grid.history(sql)) == rows
    assert list(grid.latest(sql)) == rows[2:]
