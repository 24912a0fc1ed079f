"""Pacing of the applier."""

from rgma_servlet.store import applier
from tests.harness.load import (
    COLUMNS,
    connect_with_load_table,
    open_declared_producer,
    publish_values,
    query_history_values,
)


def count_unapplied_records(servlet, table):
    log = servlet.servlet.tables.schema.find_by_name(table)[0]
    return log.end - servlet.servlet.storage.store.get_position(log.table.id)


def test_applier_rotates_tables_without_starvation(start_embedded, monkeypatch):
    monkeypatch.setattr(applier, "_MAX_TABLES_PER_ROUND", 2)
    servlet, tables = start_embedded(), [f"load{number}" for number in range(5)]
    producer, applied_tables = servlet.connect().producer(), set()
    for table in tables:
        producer.declare_table(table, create=f"CREATE TABLE {table} ({COLUMNS})")
    for value in range(3):
        for table in tables:
            publish_values(producer, value, table=table)
        servlet.run_jobs("apply")
        caught_up_tables = {table for table in tables if not count_unapplied_records(servlet, table)}
        assert len(caught_up_tables) <= 2
        applied_tables |= caught_up_tables
    assert applied_tables == set(tables)
    assert [query_history_values(servlet.connect(), table) for table in tables] == [[0, 1, 2]] * 5


def test_backpressure_applies_records_on_producer_thread(start_embedded, monkeypatch):
    for name, records in {"_APPLY_THRESHOLD_BYTES": 2, "_MAX_BATCH_BYTES": 3, "_MAX_BACKLOG_BYTES": 6}.items():
        monkeypatch.setattr(applier, name, records * applier._INSERT_OVERHEAD_BYTES)
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, backlogs = open_declared_producer(grid), []
    for value in range(20):
        publish_values(producer, value)
        backlogs.append(count_unapplied_records(servlet, "load"))
    assert max(backlogs) == 6
    assert query_history_values(grid) == list(range(20))


def test_asynchronous_append_is_synced_by_next_apply_round(start_embedded):
    servlet = start_embedded()
    publish_values(open_declared_producer(connect_with_load_table(servlet), kind="stream"), 1)
    log = servlet.servlet.tables.schema.find_by_name("load")[0]
    assert log.end == 0
    servlet.run_jobs("apply")
    assert log.end == 1


def test_history_includes_unapplied_tuples(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    publish_values(producer := open_declared_producer(grid), 1)
    servlet.run_jobs("apply")
    publish_values(producer, 2)
    publish_values(open_declared_producer(grid, kind="latest"), 3)
    publish_values(open_declared_producer(grid, declaring={"history_retention": 60}), 4)
    grid.execute("ALTER TABLE load ADD COLUMN note TEXT")
    producer.insert("load", [("a", 5, "new")])
    assert query_history_values(grid) == [1, 2, 4, 5]
    servlet.clock.advance(61)
    pairs = "SELECT a.v, a.note, b.RgmaProducer FROM load AS a JOIN load AS b ON a.RgmaTupleId = b.RgmaTupleId"
    expected = [(1, None, producer.id), (2, None, producer.id), (5, "new", producer.id)]
    assert sorted(grid.history(pairs)) == expected
