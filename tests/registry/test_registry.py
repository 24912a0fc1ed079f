"""RgmaProducers and RgmaConsumers, and tables that are dropped under running clients."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rgma
from tests.harness.load import (
    COLUMNS,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import wait_until


def test_continuous_query_reports_expired_producer(shared_servlet, grid):
    alarms = grid.continuous("SELECT state FROM RgmaProducers WHERE name = 'sensor' AND state <> 'live'")
    with shared_servlet.connect() as producer_grid:
        producer_grid.producer(name="sensor", termination_interval=0.2)
    assert pop_exactly(alarms, 1) == [("expired",)]


def test_registry_matches_journal_immediately_after_crash(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    closed_producer = open_declared_producer(grid, name="closed_sensor")
    dropped_consumer = grid.continuous(SELECT_ALL, name="dropped")
    assert len(grid.latest("SELECT * FROM RgmaConsumers")) == 1
    # No job runs, so these changes reach the journal but not the tables.
    closed_producer.close()
    grid.drop_consumer(dropped_consumer.name)
    open_declared_producer(grid, name="new", kind="latest", declaring={"predicate": "host = 'a'"})
    for _ in range(2):
        servlet.restart()
        assert sorted(grid.latest("SELECT name, state, kind, declarations FROM RgmaProducers")) == [
            ("closed_sensor", "closed", "full", "load"),
            ("new", "live", "latest", "load WHERE host = 'a'"),
        ]
        assert list(grid.latest("SELECT name, state, tableName FROM RgmaConsumers")) == [("dropped", "removed", "load")]
        assert len(grid.history("SELECT * FROM RgmaProducers WHERE name = 'new'")) == 1
    servlet.clock.advance(61)
    assert len(grid.latest("SELECT * FROM RgmaConsumers")) == 0


def test_tracker_snapshot_preserves_all_state(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(
        grid, declaring={"cleanup": "v = 1", "cleanup_interval": "1d"}, termination_interval=1000
    )
    consumer = grid.continuous(SELECT_ALL, name="c")
    publish_values(producer, 1, 2)
    consumer.pop(1)
    consumer.commit()
    (old_segment,) = (servlet.data / "journal").glob("*.log")
    servlet.clock.advance(700)
    servlet.run_jobs("journal")
    assert not old_segment.exists()
    servlet.restart()
    assert grid.status()["producers"][0]["silence"] == pytest.approx(750, abs=50)
    assert (producer.clean("load"), drain_values(grid.continuous(SELECT_ALL, name="c"))) == (1, [2])


def test_drop_table_fails_clients_and_recreated_table_inherits_no_state(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid, declaring={"cleanup": "v < 5"})
    consumer = grid.continuous(f"{SELECT_ALL} WHERE v < 0", name="c")

    def publish_forever():
        while True:
            publish_values(producer, 1)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(consumer.pop), pool.submit(publish_forever)]
        wait_until(lambda: query_history_values(grid) and grid.status()["open_streams"])
        grid.execute("DROP TABLE load")
    assert [future.exception().code for future in futures] == ["unknown_table"] * 2
    assert list(grid.latest("SELECT tables FROM RgmaProducers")) == [("",)]
    assert grid.status()["cleanups"] == []
    servlet.run_jobs()

    grid.execute(f"CREATE TABLE load ({COLUMNS})")
    servlet.restart()
    with expect_error("not_declared"):
        publish_values(producer, 2)
    with expect_error("unknown_table"):
        consumer.pop()
    with pytest.raises(rgma.GapError, match="replace=True"):
        grid.continuous(f"{SELECT_ALL} WHERE v < 0", name="c")
    consumer = grid.continuous(f"{SELECT_ALL} WHERE v < 0", name="c", replace=True)
    producer.declare_table("load")
    publish_values(producer, -3)
    assert query_history_values(grid) == drain_values(consumer) == [-3]
