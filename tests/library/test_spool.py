"""Producers with a spool."""

import json
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pytest

from rgma.codec import request_body
from rgma.spool import calls
from rgma.spool.directory import SpoolDirectory
from tests.harness.load import (
    COLUMNS,
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import wait_until

PUBLISH_UNTIL_KILLED_SCRIPT = """
import itertools, sys, rgma
producer = rgma.connect(sys.argv[1], token=sys.argv[2]).producer(spool=sys.argv[3])
producer.declare_table("load")
for value in itertools.count(int(sys.argv[4])):
    producer.insert("load", [("a", value)])
    print(value, flush=True)
"""


def test_spool_accepts_inserts_while_servlet_is_down(start_embedded, tmp_path, fast_retries):
    servlet = start_embedded()
    grid = servlet.connect(retry_for=0)
    servlet.stop()
    with grid.producer(spool=tmp_path / "spool") as producer:
        producer.declare_table("load", create=f"CREATE TABLE load ({COLUMNS})")
        publish_values(producer, 1, 2)
        producer.insert("load", pa.table({"host": ["a"], "v": [3]}))
        producer.insert_sql("INSERT INTO load VALUES ('a', 4)")
        producer.insert("load", [{"host": "a", "v": 5}])
        with expect_temporary_error("unreachable", "the tuples stay in the spool"):
            producer.flush()
        assert (producer.id, producer.pending) == (None, 7)
    close_time = datetime.now(UTC)
    servlet.start()
    with grid.producer(spool=tmp_path / "spool") as producer:
        assert (producer.flush(), producer.pending) == ([], 0)
    rows = grid.history("SELECT v, RgmaTimestamp, RgmaProducer FROM load ORDER BY RgmaTimestamp")
    assert [row.v for row in rows] == [1, 2, 3, 4, 5]
    assert len({row.RgmaTimestamp for row in rows}) == 5
    assert rows[-1].RgmaTimestamp < close_time
    assert {row.RgmaProducer for row in rows} == {producer.id}


def test_tuples_are_batched_and_sent_without_flush(load_table, grid, tmp_path):
    with (
        load_table.open_consumer() as consumer,
        open_declared_producer(grid, load_table.name, spool=tmp_path) as producer,
    ):
        publish_values(producer, *range(3000), table=load_table.name)
        assert [row.v for row in pop_exactly(consumer, 3000)] == list(range(3000))
    assert grid.history(f"SELECT count(DISTINCT RgmaInsertTime) FROM {load_table.name}")[0][0] < 300


def test_killed_publisher_loses_and_duplicates_no_tuples(start_process, start_proxy, tmp_path):
    servlet, acknowledged = start_process(), []
    grid, proxy = connect_with_load_table(servlet), start_proxy(servlet)
    for run_index in range(3):
        script_arguments = [proxy.url, servlet.token, tmp_path / "spool", f"{run_index}000000"]
        arguments = [sys.executable, "-c", PUBLISH_UNTIL_KILLED_SCRIPT, *script_arguments]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            wait_until(lambda: grid.history("SELECT count(*) FROM load WHERE v >= ?", [run_index * 1e6])[0][0])  # noqa: B023
            proxy.disconnect_after(0)
            while proxy.pending_disconnects:
                acknowledged.append(int(process.stdout.readline()))
            process.send_signal(signal.SIGKILL)
            acknowledged += map(int, process.stdout.read().split())
    with grid.producer(spool=tmp_path / "spool") as producer:
        producer.flush()
    stored = [row.v for row in grid.history(f"{SELECT_ALL} ORDER BY RgmaInsertTime, v")]
    assert stored == sorted(set(stored))
    assert set(acknowledged) <= set(stored)
    assert len(stored) <= len(acknowledged) + 3


def test_rejected_tuples_are_dead_lettered_once_without_blocking(load_table, grid, tmp_path, monkeypatch, fast_retries):
    save, failures = SpoolDirectory.save_state, [OSError(28, "No space left on device")]

    def save_with_one_failure(directory, state):
        if state.dead_letter_bytes and failures:
            raise failures.pop()
        save(directory, state)

    monkeypatch.setattr(SpoolDirectory, "save_state", save_with_one_failure)
    with open_declared_producer(grid, load_table.name, spool=tmp_path) as producer:
        publish_values(producer, 1, "high", 3, table=load_table.name)
        producer.insert("nowhere", [("a", 4)])
        producer.insert(load_table.name, pa.table({"host": ["a", None], "v": [5, 6]}))
        dead_letters = producer.flush()
    assert not failures
    assert [(dead_letter.code, dead_letter.values) for dead_letter in dead_letters] == [
        ("bad_value", ["a", "high"]),
        ("unknown_table", ["a", 4]),
        ("missing_value", {"host": None, "v": 6}),
    ]
    file_entries = [json.loads(line) for line in (tmp_path / "refused.jsonl").read_text().splitlines()]
    assert file_entries == [dead_letter._asdict() for dead_letter in dead_letters]
    assert query_history_values(grid, load_table.name) == [1, 3, 5]


def test_unserializable_rows_are_dead_lettered(load_table, grid, tmp_path):
    with open_declared_producer(grid, load_table.name, spool=tmp_path) as producer:
        for value, invalid_row in enumerate([{b"host": b"a"}, ("a", {(1, 2): 3})]):
            producer.insert(load_table.name, [invalid_row])
            producer.insert(load_table.name, iter([invalid_row]))
            publish_values(producer, value, table=load_table.name)
        assert len(producer.flush()) == len((tmp_path / "refused.jsonl").read_text().splitlines()) == 4
    assert query_history_values(grid, load_table.name) == [0, 1]


def test_key_of_in_doubt_insert_deduplicates_in_spool(load_table, shared_servlet, grid, start_proxy, tmp_path):
    proxy = start_proxy(shared_servlet)
    with (
        shared_servlet.connect(proxy.url, retry_for=0) as proxied_grid,
        open_declared_producer(proxied_grid, load_table.name) as direct_producer,
    ):
        proxy.disconnect_after(0)
        with expect_temporary_error("unreachable") as caught:
            direct_producer.insert(load_table.name, [("a", 1)])
    with open_declared_producer(grid, load_table.name, spool=tmp_path) as producer:
        producer.insert(load_table.name, [("a", 1)], key=caught.value.key)
        assert producer.flush() == []
        assert query_history_values(grid, load_table.name) == [1]
        with expect_error("key_conflict"):
            producer.insert(load_table.name, [("a", 2)], key=caught.value.key)


def test_non_string_key_is_rejected_immediately(load_table, grid, tmp_path):
    with open_declared_producer(grid, load_table.name, spool=tmp_path) as producer:
        with expect_error("bad_key"):
            producer.insert(load_table.name, [("a", 1)], key=17)
        with expect_error("bad_key"):
            producer.insert_sql(f"INSERT INTO {load_table.name} VALUES ('a', 2)", key=17)
        assert producer.flush() == []


def test_spooled_invalid_key_does_not_block_later_inserts(load_table, grid, tmp_path):
    body, _ = request_body.encode_rows([("a", 1)], None)
    with open_declared_producer(grid, load_table.name, spool=tmp_path) as producer:
        producer._append_call([calls.BODY, load_table.name, body.content_type, 0, body.data, 17])
        publish_values(producer, 2, table=load_table.name)
        assert [(dead_letter.code, dead_letter.values) for dead_letter in producer.flush()] == [("bad_key", ("a", 1))]
    assert query_history_values(grid, load_table.name) == [2]


def test_spool_accepts_same_arguments_as_direct_producer(load_table, grid, tmp_path):
    with open_declared_producer(grid, load_table.name, spool=tmp_path, termination_interval="2m") as producer:
        producer.insert(load_table.name, [(1, "a")], columns=pd.Index(["v", "host"]))
        assert (producer.flush(), producer.termination_interval) == ([], 120)
    assert query_history_values(grid, load_table.name) == [1]


def test_corrected_definition_sends_tuples_of_rejected_producer(load_table, grid, tmp_path):
    with open_declared_producer(grid, load_table.name, kind="ful", spool=tmp_path) as producer:
        publish_values(producer, 1, table=load_table.name)
        with expect_error("bad_request", "stay in the spool"):
            producer.flush()
    with grid.producer(spool=tmp_path) as producer:
        assert producer.flush() == []
    assert query_history_values(grid, load_table.name) == [1]


def test_declaration_is_repeated_only_when_vector_needs_it(start_embedded, tmp_path):
    grid, create = start_embedded().connect(), f"CREATE TABLE gone ({COLUMNS})"
    with grid.producer(spool=tmp_path / "spool") as producer:
        producer.declare_table("load")
        producer.declare_table("gone", create=create)
        assert [dead_letter.code for dead_letter in producer.flush()] == ["unknown_table"]
    grid.execute(f"CREATE TABLE load ({COLUMNS})")
    grid.execute("DROP TABLE gone")
    with grid.producer(spool=tmp_path / "spool") as producer:
        producer.insert_sql("INSERT INTO load VALUES ('a', 1)")
        publish_values(producer, 2)
        assert producer.flush() == []
    assert query_history_values(grid, "load") == [1, 2]
    with expect_error("unknown_table"):
        grid.describe("gone")


def test_invalid_token_dead_letters_nothing(load_table, shared_servlet, grid, tmp_path):
    with open_declared_producer(shared_servlet.connect(token="wrong"), load_table.name, spool=tmp_path) as producer:
        publish_values(producer, 1, table=load_table.name)
        with expect_error("unauthorized", "stay in the spool"):
            producer.flush()
    with grid.producer(spool=tmp_path) as producer:
        assert producer.flush() == []
    assert query_history_values(grid, load_table.name) == [1]


def test_spool_enforces_lock_size_limit_and_closed_state(start_embedded, tmp_path, fast_retries):
    servlet = start_embedded(max_request_size=1000)
    grid, count = connect_with_load_table(servlet), 0
    servlet.stop()
    with open_declared_producer(grid, spool=tmp_path / "spool", spool_size=20_000) as producer:
        with expect_error("spool_in_use"):
            grid.producer(spool=tmp_path / "spool")
        with expect_error("too_large", "spool_size"):
            producer.insert("load", [("a" * 20_000, 0)])
        with expect_temporary_error("spool_full", r"nothing was stored: .* spool_size \(20,000 bytes\)"):
            for count in range(1000):
                publish_values(producer, count)
        servlet.start()
        assert producer.flush() == []
        publish_values(producer, count)
    assert query_history_values(grid) == list(range(count + 1))
    with pytest.raises(Exception, match="closed"):
        publish_values(producer, 0)
