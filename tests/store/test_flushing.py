"""Tails are bounded, and a flush loses nothing that is written beside it."""

import pyarrow as pa
import pytest

from rgma_servlet.store import table_state, transaction
from tests.harness.load import (
    COLUMNS,
    NO_REPLAY_SETTINGS,
    connect_with_load_table,
    get_log_range,
    get_time_ago,
    open_declared_producer,
    publish_values,
    query_history_values,
    query_latest_values,
    run_trim_jobs,
)
from tests.http.calls import call_api
from tests.store.segments import flush_table, get_stored_table, list_row_counts, list_segment_files, list_segments


def test_small_tail_is_flushed_after_a_quarter_of_an_hour(start_embedded):
    servlet = start_embedded()
    publish_values(open_declared_producer(connect_with_load_table(servlet)), 1, 2)
    servlet.run_jobs("apply", "flush")
    servlet.clock.advance(890)
    servlet.run_jobs("flush")
    assert list_row_counts(servlet) == []
    servlet.clock.advance(10)
    servlet.run_jobs("flush")
    assert (list_row_counts(servlet), list_row_counts(servlet, "latest")) == ([2], [1])


def test_log_is_trimmed_only_after_a_flush(start_embedded):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    publish_values(open_declared_producer(grid := connect_with_load_table(servlet)), 1, 2, 3)
    run_trim_jobs(servlet)
    assert get_log_range(grid) == (2, 3)
    assert get_stored_table(servlet).committed.progress.next_record == 3


def test_tails_of_many_tables_share_one_limit_without_the_background_job(start_embedded):
    servlet = start_embedded()
    store, grid = servlet.servlet.storage.store, servlet.connect()
    store.flush_size, producer = 50_000, grid.producer()
    for index in range(12):
        producer.declare_table(f"t{index}", create=f"CREATE TABLE t{index} ({COLUMNS})")
        producer.insert(f"t{index}", [("a", value) for value in range(500)])
        assert len(query_history_values(grid, f"t{index}")) == 500
        assert sum(table.memory_size for table in store.list_tables()) <= 3 * store.flush_size


@pytest.mark.parametrize(
    ("sql", "history", "latest"),
    [("INSERT INTO load VALUES ('a', 3)", [1, 2, 3], {"a": 3}), ("DELETE FROM load WHERE v = 2", [1], {})],
)
def test_statement_during_flush_neither_waits_nor_is_lost(start_embedded, monkeypatch, sql, history, latest):
    servlet = start_embedded()
    publish_values(open_declared_producer(grid := connect_with_load_table(servlet)), 1, 2)
    servlet.run_jobs("apply")
    write_tail, results = table_state.write_tail, []

    def write_and_execute(*arguments):
        monkeypatch.undo()
        grid.execute(sql)
        results.append((query_history_values(grid), query_latest_values(grid)))
        return write_tail(*arguments)

    monkeypatch.setattr(table_state, "write_tail", write_and_execute)
    get_stored_table(servlet).flush()
    servlet.run_jobs("flush")
    assert results == [(query_history_values(grid), query_latest_values(grid))] == [(history, latest)]
    assert list_segment_files(servlet) == [segment.name for segment in list_segments(servlet)]
    monkeypatch.setattr("rgma_servlet.store.flushing._SHUTDOWN_SECONDS", 0)
    servlet.restart()
    assert (query_history_values(grid), query_latest_values(grid)) == (history, latest)


def test_columns_that_are_null_take_no_space(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()
    grid.execute(f"CREATE TABLE load (host TEXT PRIMARY KEY, {', '.join(f'c{i} DOUBLE' for i in range(999))})")
    open_declared_producer(grid).insert("load", [{"host": f"h{index}", "c7": index} for index in range(1000)])
    assert list(grid.latest("SELECT sum(c7), count(c8) FROM load")) == [(499_500, 0)]
    assert get_stored_table(servlet).memory_size < 300_000
    (chunk,) = get_stored_table(servlet).state.get_relation("history").tail
    assert chunk.batch["c7"].buffers()[1].parent is None  # A slice would keep the log record's NULLs in memory.
    get_stored_table(servlet).flush()
    assert [name for name in list_segments(servlet)[0].column_names if "Rgma" not in name] == ["host", "c7"]


@pytest.mark.long
def test_wide_table_with_many_keys_is_stored_with_default_memory(start_process):
    servlet, names = start_process(), [f"c{index}" for index in range(100)]
    grid = servlet.connect()
    grid.execute(f"CREATE TABLE load (id INTEGER PRIMARY KEY, {', '.join(f'{name} TEXT' for name in names)})")
    producer = open_declared_producer(grid)
    for version in ("old", "new"):
        for start in range(0, 200_000, 10_000):
            texts = pa.array([f"{version} value {key}" for key in range(start, start + 10_000)])
            producer.insert("load", pa.table({"id": range(start, start + 10_000)} | dict.fromkeys(names, texts)))
    for _ in range(2):
        assert list(grid.history("SELECT count(c50) FROM load")) == [(400_000,)]
        assert list(grid.latest("SELECT count(*), count(*) FILTER (c99 LIKE 'new%') FROM load")) == [(200_000, 200_000)]
        assert grid.latest("SELECT * FROM load WHERE id = 7")[0][1:101] == ("new value 7",) * 100
        servlet.restart()


@pytest.mark.parametrize("name", ["is_late", "incoming", "existing", "removed", "file_index", "filename"])
def test_any_key_name_can_be_compared_with_segments(start_embedded, monkeypatch, name):
    monkeypatch.setattr(transaction, "MAX_CACHED_BYTES", 0)
    servlet = start_embedded()
    grid = servlet.connect(retry_for=0)
    grid.execute(f"CREATE TABLE load ({name} TEXT PRIMARY KEY, v DOUBLE) WITH (merge_fields = true)")
    producer, time = open_declared_producer(grid), get_time_ago(0)
    for rows in ([("a", 1, time), ("b", 2, time), ("c", 3, time)], [("a", 4, get_time_ago(60)), ("b", None, time)]):
        producer.insert("load", rows, columns=[name, "v", "RgmaTimestamp"])
        flush_table(servlet)
    grid.execute(f"DELETE FROM load WHERE {name} = 'c'")
    assert list(grid.latest(f"SELECT {name}, v FROM load ORDER BY v")) == [("a", 1), ("b", 2)]


def test_column_can_become_a_tag_while_it_is_in_the_tail(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect(retry_for=0)
    grid.execute("CREATE TABLE cpu (series TEXT PRIMARY KEY, host TEXT, v DOUBLE)")
    open_declared_producer(grid, "cpu").insert("cpu", [("cpu,host=a", "a", 1)] * 10_000)
    sql = "SELECT host, count(*) FROM cpu GROUP BY host ORDER BY host"
    assert list(grid.history(sql)) == [("a", 10_000)]
    assert call_api(servlet, "POST", "/write", b"cpu,host=b v=1").status == 204
    assert list(grid.history(sql)) == [("a", 10_000), ("b", 1)]
    flush_table(servlet, "cpu")
    assert list(grid.history(sql)) == [("a", 10_000), ("b", 1)]
