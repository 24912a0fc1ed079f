"""Which tuple is the latest for a key, and when it stops being the latest."""

import random
from datetime import timedelta

import pytest

from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    SECONDS_PER_DAY,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    get_time_ago,
    open_declared_producer,
    query_history_values,
    query_latest_values,
)


@pytest.mark.parametrize("vector_count", [1, 2])
def test_late_tuple_is_stored_only_in_history(load_table, vector_count):
    rows = [("a", 5, get_time_ago(60)), ("a", 1, get_time_ago(360))]
    for vector in [rows] if vector_count == 1 else [rows[:1], rows[1:]]:
        load_table.insert(vector, columns=COLUMNS_WITH_TIMESTAMP)
        query_latest_values(load_table.grid, load_table.name)
    assert query_latest_values(load_table.grid, load_table.name) == {"a": 5}
    assert query_history_values(load_table.grid, load_table.name) == [1, 5]


def test_where_filters_after_latest_tuple_is_selected(load_table):
    load_table.publish_values(9, 1)
    assert list(load_table.grid.latest(f"{load_table.sql} WHERE v > 5")) == []


def test_a_removed_tuple_hides_older_ones_for_seven_days(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, older_rows = open_declared_producer(grid, declaring={"cleanup": "v = 2"}), [("job", 1, get_time_ago(60))]
    producer.insert("load", [("job", 2)])
    producer.clean("load")
    for days, expected in ((0, {}), (6.9, {}), (0.2, {"job": 1})):
        servlet.clock.advance(days * SECONDS_PER_DAY)
        servlet.run_jobs("apply", "retention")
        producer.insert("load", older_rows, columns=COLUMNS_WITH_TIMESTAMP)
        assert query_latest_values(grid) == expected


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_match_model(start_embedded, seed):
    rng, servlet, start_time = random.Random(seed), start_embedded(), get_time_ago(1000)
    grid = connect_with_load_table(servlet)
    kinds = ["full", "full", "latest", "history", "resilient"]
    producers = [open_declared_producer(grid, kind=kind, declaring={"cleanup": "v % 3 = 0"}) for kind in kinds]
    consumer = grid.continuous(SELECT_ALL, snapshot=True)
    # expected_history: value to producer. expected_latest: host to (time, value, producer), with None once removed.
    expected_history, expected_latest, expected_changes, value = {}, {}, [], 0

    def assert_matches_model():
        assert query_latest_values(grid) == {
            host: stored_value for host, (_, stored_value, _) in expected_latest.items() if stored_value is not None
        }
        assert query_history_values(grid) == sorted(expected_history)

    for step in range(120):
        producer, action = rng.choice(producers), rng.random()
        if action < 0.75:
            rows = []
            for _ in range(rng.randint(1, 8)):
                host, second, value = rng.choice("abcdef"), step // 10 + rng.randrange(4), value + 1
                rows.append((host, value, start_time + timedelta(seconds=second)))
                if producer.kind in ("full", "history"):
                    expected_history[value] = producer
                if producer.kind in ("full", "latest") and second >= expected_latest.get(host, [0])[0]:
                    expected_latest[host] = second, value, producer
                    expected_changes.append(value)
            producer.insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP)
        elif action < 0.87:
            removed_values = {
                stored_value
                for stored_value, stored_producer in expected_history.items()
                if stored_producer is producer and stored_value % 3 == 0
            }
            for host, (second, stored_value, stored_producer) in expected_latest.items():
                if stored_producer is producer and stored_value % 3 == 0:
                    expected_latest[host] = second, None, None
                    removed_values.add(stored_value)
            expected_history = {
                stored_value: stored_producer
                for stored_value, stored_producer in expected_history.items()
                if stored_value not in removed_values
            }
            assert producer.clean("load") == len(removed_values)
        elif action < 0.98:
            assert_matches_model()
        else:
            servlet.restart()
    assert_matches_model()
    assert drain_values(consumer) == expected_changes
