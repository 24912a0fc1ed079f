"""Publishing through nginx, which responds with 413 to a body above client_max_body_size."""

from contextlib import closing

import pyarrow as pa
import pytest

from rgma.codec import wire
from rgma.errors import TemporaryError
from rgma.producer import Producer
from tests.harness.daemons import Nginx
from tests.harness.load import (
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)

ROW_COUNT = 200
ROWS = [(f"{index:0100}", index) for index in range(ROW_COUNT)]
HOSTS = [host for host, _ in ROWS]
SMALL_LIMIT, LARGE_LIMIT = "4k", "1m"
INSERT_FORMS = {
    "list": lambda producer, table: producer.insert(table, ROWS),
    "iterator": lambda producer, table: producer.insert(table, iter(ROWS)),
    "arrow": lambda producer, table: producer.insert(table, pa.table({"host": HOSTS, "v": range(ROW_COUNT)})),
    "dictionary": lambda producer, table: producer.insert(
        table, pa.table({"host": pa.array(HOSTS).dictionary_encode(), "v": range(ROW_COUNT)})
    ),
    "statements": lambda producer, table: producer.insert_sql(f"INSERT INTO {table} VALUES {row}" for row in ROWS),
}


@pytest.fixture
def nginx(shared_servlet):
    with closing(Nginx(shared_servlet.url, SMALL_LIMIT)) as server:
        yield server


@pytest.fixture
def proxied_grid(shared_servlet, nginx):
    with shared_servlet.connect(nginx.url, retry_for=0) as connection:
        yield connection


def interrupt_spool(proxied_grid, table, directory, insert, delivery_count):
    """Fill a spool, and close it after `delivery_count` stored requests, of which the last loses its response."""
    deliver, delivered = Producer.send_body, []

    def deliver_until_outage(*arguments):
        if len(delivered) < delivery_count:
            delivered.append(deliver(*arguments))
        if len(delivered) < delivery_count:
            return delivered[-1]
        raise TemporaryError("unreachable", "injected outage")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Producer, "send_body", deliver_until_outage)
        # Sync only in flush(), so that all calls are in one batch.
        patch.setattr("rgma.spool.sender._SYNC_INTERVAL_SECONDS", 3600)
        with open_declared_producer(proxied_grid, table, spool=directory) as producer:
            insert(producer, table)
            with expect_temporary_error("unreachable", "injected outage"):
                producer.flush()


@pytest.mark.parametrize("form", INSERT_FORMS)
def test_spool_splits_a_batch_and_keeps_its_order(load_table, proxied_grid, tmp_path, form):
    with (
        load_table.open_consumer() as consumer,
        open_declared_producer(proxied_grid, load_table.name, spool=tmp_path) as producer,
    ):
        INSERT_FORMS[form](producer, load_table.name)
        assert producer.flush() == []
        assert [(row.host, row.v) for row in consumer.pop(2 * ROW_COUNT)] == ROWS


def test_spool_rejects_only_the_row_that_exceeds_the_limit(load_table, grid, proxied_grid, tmp_path):
    with open_declared_producer(proxied_grid, load_table.name, spool=tmp_path) as producer:
        producer.insert(load_table.name, [("a", 1), ("b" * 5000, 2), ("c", 3)])
        assert [(dead_letter.code, dead_letter.values[1]) for dead_letter in producer.flush()] == [("too_large", 2)]
    assert query_history_values(grid, load_table.name) == [1, 3]


@pytest.mark.parametrize("form", ["list", "arrow", "statements"])
def test_partly_sent_batch_stays_split_after_the_limit_rises(load_table, grid, nginx, proxied_grid, tmp_path, form):
    interrupt_spool(proxied_grid, load_table.name, tmp_path, INSERT_FORMS[form], delivery_count=2)
    assert 0 < len(query_history_values(grid, load_table.name)) < ROW_COUNT
    nginx.restart(LARGE_LIMIT)
    with proxied_grid.producer(spool=tmp_path) as producer:
        assert producer.flush() == []
    assert query_history_values(grid, load_table.name) == list(range(ROW_COUNT))


@pytest.mark.parametrize("vector_count", [1, 2])
def test_stored_batch_is_not_split_after_the_limit_falls(load_table, grid, nginx, proxied_grid, tmp_path, vector_count):
    def insert_vectors(producer, table):
        for _ in range(vector_count):
            INSERT_FORMS["arrow"](producer, table)

    nginx.restart(LARGE_LIMIT)
    interrupt_spool(proxied_grid, load_table.name, tmp_path, insert_vectors, delivery_count=vector_count)
    nginx.restart(SMALL_LIMIT)
    with proxied_grid.producer(spool=tmp_path) as producer:
        publish_values(producer, ROW_COUNT, table=load_table.name)
        assert producer.flush() == []
    assert query_history_values(grid, load_table.name) == [*sorted(list(range(ROW_COUNT)) * vector_count), ROW_COUNT]


def test_stored_statements_are_not_split_after_the_limit_falls(load_table, grid, nginx, proxied_grid, tmp_path):
    nginx.restart(LARGE_LIMIT)
    interrupt_spool(proxied_grid, load_table.name, tmp_path, INSERT_FORMS["statements"], delivery_count=1)
    nginx.restart(SMALL_LIMIT)
    with proxied_grid.producer(spool=tmp_path) as producer:
        assert {dead_letter.code for dead_letter in producer.flush()} == {"too_large"}
    assert query_history_values(grid, load_table.name) == list(range(ROW_COUNT))


def test_partly_sent_batch_in_format_1_is_resumed(load_table, grid, proxied_grid, tmp_path):
    interrupt_spool(proxied_grid, load_table.name, tmp_path, INSERT_FORMS["list"], delivery_count=2)
    _, fields = wire.decode_opaque("spool_state", (tmp_path / "state").read_text())
    del fields["split_vectors"]
    (tmp_path / "state").write_text(wire.encode_opaque("spool_state", [1, fields]))
    with proxied_grid.producer(spool=tmp_path) as producer:
        assert producer.flush() == []
    assert query_history_values(grid, load_table.name) == list(range(ROW_COUNT))


def test_insert_with_a_key_is_not_split(load_table, grid, proxied_grid, tmp_path):
    with open_declared_producer(proxied_grid, load_table.name, spool=tmp_path) as producer:
        producer.insert(load_table.name, ROWS, key="job 17")
        assert [dead_letter.values for dead_letter in producer.flush()] == ROWS
    assert query_history_values(grid, load_table.name) == []


def test_direct_insert_names_the_proxy_limit(load_table, proxied_grid):
    with (
        open_declared_producer(proxied_grid, load_table.name) as producer,
        expect_error("too_large", "client_max_body_size"),
    ):
        producer.insert(load_table.name, ROWS)


def test_413_after_a_lost_response_leaves_the_outcome_unknown(load_table, shared_servlet, nginx, start_proxy):
    proxy = start_proxy(nginx)
    with (
        shared_servlet.connect(proxy.url) as connection,
        open_declared_producer(connection, load_table.name) as producer,
    ):
        proxy.disconnect_after(0)
        with expect_temporary_error("too_large", "an earlier attempt may have been stored"):
            producer.insert(load_table.name, ROWS)
