"""A new consumer's replay skips expired tuples, while an existing consumer receives every tuple."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.harness.load import COLUMNS_WITH_TIMESTAMP, drain_values, get_time_ago, open_declared_producer, pop_exactly

HOUR_SECONDS = 3600


@pytest.fixture
def servlet(start_embedded):
    return start_embedded()


@pytest.fixture
def grid(servlet):
    grid = servlet.connect()
    grid.execute("CREATE TABLE load (host TEXT PRIMARY KEY, v DOUBLE) WITH (history_retention = '1h')")
    return grid


def insert_with_ages(producer, ages_by_value):
    producer.insert(
        "load",
        [("a", value, get_time_ago(age)) for value, age in ages_by_value.items()],
        columns=COLUMNS_WITH_TIMESTAMP,
    )


@pytest.mark.parametrize("name", [None, "reader"])
@pytest.mark.parametrize("where", ["true", "host = 'a'", "host IN ('a', 'b')", "v::TEXT <> ''"])
def test_a_new_consumer_skips_expired_tuples(grid, where, name):
    insert_with_ages(open_declared_producer(grid), {1: 2 * HOUR_SECONDS, 2: 60, 3: 3 * HOUR_SECONDS, 4: 0})
    with grid.continuous(f"SELECT * FROM load WHERE {where}", since="1h", name=name) as consumer:
        assert drain_values(consumer) == [2, 4]


def test_a_stream_over_http_skips_expired_tuples(servlet, grid):
    insert_with_ages(open_declared_producer(grid), {1: 2 * HOUR_SECONDS, 2: 60})
    request = {"type": "continuous", "sql": "SELECT v FROM load", "since": get_time_ago(HOUR_SECONDS).isoformat()}
    with closing(HTTPConnection("127.0.0.1", servlet.port, timeout=30)) as connection:
        connection.request("POST", "/v1/query", json.dumps(request), {"Authorization": f"Bearer {servlet.token}"})
        with connection.getresponse() as response:
            assert next(filter(None, (json.loads(line)["rows"] for line in response))) == [{"v": 2}]


@pytest.mark.parametrize("where", ["true", "host = 'a'"])
def test_producer_retention_overrides_table_retention(grid, where):
    insert_with_ages(
        open_declared_producer(grid, declaring={"history_retention": "1d"}), {1: 2 * HOUR_SECONDS, 2: 25 * HOUR_SECONDS}
    )
    insert_with_ages(open_declared_producer(grid, declaring={"history_retention": "10m"}), {3: 60, 4: HOUR_SECONDS / 2})
    insert_with_ages(open_declared_producer(grid, declaring={"latest_retention": "10m"}), {5: HOUR_SECONDS / 2})
    insert_with_ages(
        open_declared_producer(grid, declaring={"latest_retention": "10m"}, kind="latest"), {6: 60, 7: HOUR_SECONDS / 2}
    )
    insert_with_ages(open_declared_producer(grid, kind="resilient"), {8: 60, 9: 2 * HOUR_SECONDS})
    with grid.continuous(f"SELECT * FROM load WHERE {where}", since="1h") as consumer:
        assert drain_values(consumer) == [1, 3, 5, 6, 8]


def test_an_expired_tuple_cannot_fail_the_query(grid):
    insert_with_ages(open_declared_producer(grid), {1e300: 2 * HOUR_SECONDS, 2: 60})
    with grid.continuous("SELECT v::INTEGER AS v FROM load", since="1h") as consumer:
        assert drain_values(consumer) == [2]


def test_a_cursor_within_the_replay_still_skips_expired_tuples(grid):
    insert_with_ages(open_declared_producer(grid), {1: 60, 2: 2 * HOUR_SECONDS, 3: 60})
    with grid.continuous("SELECT * FROM load", since="1h") as consumer:
        assert next(iter(consumer)).v == 1
        cursor = consumer.cursor
    with grid.continuous("SELECT * FROM load", cursor=cursor) as consumer:
        assert drain_values(consumer) == [3]


def test_existing_consumer_receives_tuples_that_expire_later(servlet, grid):
    producer = open_declared_producer(grid, termination_interval="1d")
    grid.continuous("SELECT * FROM load", name="live").close()
    insert_with_ages(producer, {1: 2 * HOUR_SECONDS, 2: HOUR_SECONDS / 2})
    grid.continuous("SELECT * FROM load", name="replaying", since="1h").close()
    insert_with_ages(producer, {3: 2 * HOUR_SECONDS})
    grid.execute("ALTER TABLE load SET (history_retention = '1m')")
    servlet.clock.advance(2 * HOUR_SECONDS)
    servlet.restart()
    servlet.run_jobs("apply", "retention")
    for name, options, expected in [("live", {}, [1, 2, 3]), ("replaying", {"since": "1h"}, [2, 3])]:
        with grid.continuous("SELECT * FROM load", name=name, **options) as consumer:
            assert [row.v for row in pop_exactly(consumer, len(expected))] == expected
            assert drain_values(consumer) == []
    with grid.continuous("SELECT * FROM load", since="1d") as consumer:
        assert drain_values(consumer) == []


def test_consumers_share_a_cursor_again_after_their_replay(grid):
    producer = open_declared_producer(grid)
    insert_with_ages(producer, {1: 60})
    first, second = (grid.continuous("SELECT * FROM load", since="1h") for _ in range(2))
    with first, second:
        assert drain_values(first) == drain_values(second) == [1]
        insert_with_ages(producer, {2: 2 * HOUR_SECONDS})
        assert drain_values(first) == drain_values(second) == [2]
        assert first.cursor == second.cursor
