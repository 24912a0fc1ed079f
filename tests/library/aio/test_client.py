"""The asyncio client's operations, and its use by concurrent tasks."""

import asyncio
import os
import threading

import pytest
import uvloop

import rgma
from tests.harness import load
from tests.harness.aio import connect, drain_values, open_declared_producer, wait_until
from tests.harness.load import expect_error, query_history_values
from tests.wal.test_deduplication import run_in_child

LARGE_ROW_COUNT = 6000


@pytest.fixture
def large_table(load_table):
    load_table.insert([(f"{index:05000}", index) for index in range(LARGE_ROW_COUNT)])
    return load_table


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_publish_query_and_consume(shared_servlet, create_table, run):
    async def use_grid(table):
        sql = f"SELECT host, v FROM {table}"
        async with connect(shared_servlet) as grid, grid.producer() as producer, grid.continuous(sql) as consumer:
            await producer.declare_table(table)
            assert await consumer.pop(timeout=0) == []
            (rejection,) = await producer.insert(table, [("a", 1), ("b", "hot")], on_error="skip")
            assert (rejection.row, rejection.values) == (1, ("b", "hot"))
            await producer.insert_sql(f"INSERT INTO {table} VALUES ('a', 2)")
            assert await consumer.pop(1, timeout=5) == [("a", 1)]
            assert await anext(consumer) == ("a", 2)
            assert [source["reachable"] for source in await consumer.sources] == [True]
            result = await grid.latest(sql)
            assert (result.columns, len(result), result[0]) == (["host", "v"], 1, ("a", 2))
            assert list(result) == [row async for row in result] == [("a", 2)]
            assert (await (await grid.execute(f"{sql} WHERE v < 0")).to_arrow()).shape == (0, 2)
            with expect_error("unknown_table"):
                await grid.history("SELECT * FROM missing")
        with expect_error("producer_closed"):
            await producer.insert(table, [("a", 3)])

    run(use_grid(create_table()))


async def test_administration_republishers_and_submissions(start_process, tmp_path):
    servlet = start_process()
    load.publish_values(load.open_declared_producer(load.connect_with_load_table(servlet)), 1)
    async with await connect(servlet) as grid:
        token = await grid.create_token("agent")
        async with connect(servlet, token=token["token"]) as agent_grid:
            assert (await agent_grid.caller())["name"] == "agent"
        assert [revoked["name"] for revoked in await grid.revoke_token("agent")] == ["agent"]
        archiver = await grid.archiver("copy", load.SELECT_ALL)
        await archiver.flush()
        assert [status["name"] for status in await grid.archivers()] == [(await archiver.status())["name"]] == ["copy"]
        await archiver.drop()
        (report := tmp_path / "report.xml").write_text("<unknown/>")
        with expect_error("bad_report"):
            await (await grid.submit(report)).wait()
        assert await grid.backup(tmp_path / "backup") == (tmp_path / "backup").stat().st_size > 0
        assert (await grid.console_link()).startswith(f"{servlet.url}/#code=")
        producer = await asyncio.create_task(grid.producer(name="first"))
        async with grid.reconnect(await producer.disconnect()) as successor:
            assert (successor.id, successor.name) == (producer.id, "first")


async def test_large_result_is_streamed_or_loaded(shared_servlet, large_table):
    expected = list(range(LARGE_ROW_COUNT))
    async with connect(shared_servlet) as grid:
        result = await grid.history(f"{large_table.sql} ORDER BY v")
        assert [row.v async for row in result] == (await result.to_arrow())["v"].to_pylist() == expected
        batch_sizes = [len(batch) async for batch in result.to_arrow_batches()]
        assert (sum(batch_sizes), len(batch_sizes) > 1) == (LARGE_ROW_COUNT, True)
        with expect_error("bad_request", "6,000 rows are on the servlet; use `async for`"):
            result[0]
        await result.load()
    assert [row.v for row in result] == [row.v async for row in result] == expected
    assert (result[-1].v, [row.v for row in result[5000:10:-700]]) == (expected[-1], expected[5000:10:-700])


async def test_concurrent_inserts_into_one_table_keep_their_order(shared_servlet, load_table):
    table = load_table.name
    with load_table.open_consumer() as consumer:
        async with connect(shared_servlet) as grid, open_declared_producer(grid, table) as producer:
            spellings = [table, table.upper()] * 25
            await asyncio.gather(*(producer.insert(name, [("a", value)]) for value, name in enumerate(spellings)))
        assert load.drain_values(consumer) == list(range(50))


async def test_inserts_into_different_tables_overlap(shared_servlet, grid, create_table, start_proxy):
    tables, proxy = [create_table() for _ in range(3)], start_proxy(shared_servlet)
    async with connect(shared_servlet, proxy.url) as async_grid, async_grid.producer() as producer:
        await asyncio.gather(*map(producer.declare_table, tables))
        proxy.responses_enabled.clear()
        inserts = asyncio.gather(*(producer.insert(table, [("a", 1)]) for table in tables))
        await wait_until(lambda: all(query_history_values(grid, table) for table in tables))
        proxy.responses_enabled.set()
        await inserts


async def test_tasks_that_share_a_consumer_get_each_row_once(shared_servlet, load_table):
    values = []

    async def iterate_rows(consumer):
        async for row in consumer:
            values.append(row.v)

    async def pop_rows(consumer):
        with expect_error("consumer_closed"):
            while True:
                values.extend(row.v for row in await consumer.pop(2))

    # Closing the consumer ends the tasks, which are then waiting for rows.
    async with (
        connect(shared_servlet) as grid,
        asyncio.TaskGroup() as tasks,
        grid.continuous(load_table.sql) as consumer,
    ):
        for read_rows in [iterate_rows, pop_rows] * 2:
            tasks.create_task(read_rows(consumer))
        await asyncio.to_thread(load_table.publish_values, *range(50))
        await wait_until(lambda: len(values) >= 50)
        assert await consumer.pop(timeout=0.01) == []
    assert values == list(range(50))


async def test_many_producers_and_consumers_start_no_thread(shared_servlet, load_table):
    table, count, threads = load_table.name, 100, set(threading.enumerate())

    async def exchange_row(grid, value):
        sql = f"SELECT v FROM {table} WHERE v = {value}"
        async with grid.continuous(sql) as consumer, open_declared_producer(grid, table) as producer:
            await barrier.wait()
            rows, _ = await asyncio.gather(consumer.pop(), producer.insert(table, [("a", value)]))
            assert set(threading.enumerate()) <= threads
            return rows

    barrier = asyncio.Barrier(count)
    async with connect(shared_servlet) as grid:
        results = await asyncio.gather(*(exchange_row(grid, value) for value in range(count)))
    assert results == [[(value,)] for value in range(count)]


async def test_heartbeats_are_sent_from_the_loop(shared_servlet, load_table, start_proxy):
    proxy = start_proxy(shared_servlet)
    async with connect(shared_servlet, proxy.url) as grid:
        producer, consumer = await grid.producer(), await grid.continuous(load_table.sql, termination_interval=0.3)
        await producer.set_termination_interval(0.3)
        proxy.requests = bytearray()
        expected_requests = [f"PATCH /v1/producers/{producer.id} ", f"POST /v1/consumers/{consumer.id}/heartbeat "]
        await wait_until(lambda: all(proxy.requests.count(request.encode()) >= 2 for request in expected_requests))
        # Closing the grid must also end the heartbeats that are in flight.
        proxy.requests = bytearray()
        proxy.responses_enabled.clear()
        await wait_until(lambda: proxy.requests)


async def test_forked_child_does_not_disturb_the_loop(shared_servlet, large_table):
    async with connect(shared_servlet) as grid, grid.continuous(large_table.sql, since="1h") as consumer:
        await consumer.pop(1)
        assert consumer._prefetch
        assert run_in_child(lambda: None) == 0
        assert await drain_values(consumer) == list(range(1, LARGE_ROW_COUNT))


async def test_closing_releases_every_socket(shared_servlet, large_table):
    descriptors = set(os.listdir("/dev/fd"))
    async with connect(shared_servlet) as grid, grid.continuous(large_table.sql, since="1h") as consumer:
        await consumer.pop(1)
        await (await grid.history(large_table.sql)).to_arrow()
    assert len(os.listdir("/dev/fd")) <= len(descriptors)


async def test_blocking_client_works_inside_a_coroutine(shared_servlet, large_table):
    with rgma.connect(shared_servlet.url, token=shared_servlet.token) as grid:
        assert sum(1 for _ in grid.history(large_table.sql)) == LARGE_ROW_COUNT
