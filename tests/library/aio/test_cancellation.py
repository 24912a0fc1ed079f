"""A cancelled read loses no row, and a cancelled insert can be repeated."""

import asyncio
import itertools
from contextlib import suppress

import pytest

from tests.harness import load
from tests.harness.aio import cancel_at, connect, drain_values, open_declared_producer, wait_until
from tests.harness.load import NO_REPLAY_SETTINGS, SELECT_ALL, query_history_values


def is_cancelled(outcome):
    return isinstance(outcome, asyncio.CancelledError)


@pytest.mark.parametrize("is_ready", [False, True])
async def test_pop_of_several_frames_is_cancelled_at_every_await(start_embedded, is_ready):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    producer, expected = load.open_declared_producer(load.connect_with_load_table(servlet)), [0, 1, 2, 3]
    for suspension_index in itertools.count():
        async with connect(servlet) as grid, grid.continuous(SELECT_ALL) as consumer:
            cursor = consumer.cursor
            load.publish_values(producer, *expected)
            if not is_cancelled(outcome := await cancel_at(consumer.pop(), suspension_index, is_ready)):
                break
            assert consumer.cursor == cursor
            load.run_trim_jobs(servlet)
            assert await drain_values(consumer) == expected
    assert [row.v for row in outcome] == expected
    assert suspension_index >= len(expected)


@pytest.mark.parametrize("is_ready", [False, True])
async def test_iteration_is_cancelled_at_every_await(shared_servlet, load_table, is_ready):
    async with connect(shared_servlet) as grid, grid.continuous(load_table.sql, name=load_table.name) as consumer:
        for value in range(3):
            load_table.publish_values(value)
            for suspension_index in itertools.count():
                if not is_cancelled(outcome := await cancel_at(anext(consumer), suspension_index, is_ready)):
                    break
            assert (outcome.v, suspension_index > 0) == (value, True)
    assert load.drain_values(load_table.grid.continuous(load_table.sql, name=load_table.name)) == [2]


async def test_pops_under_short_timeouts_deliver_each_row_once(shared_servlet, load_table):
    expected, values, timeouts = list(range(200)), [], itertools.cycle([0, 0.0001, 0.0003, 0.001, 0.003, 0.1])
    async with connect(shared_servlet) as grid, grid.continuous(load_table.sql) as consumer:
        publishing = asyncio.create_task(asyncio.to_thread(load_table.publish_values, *expected))
        while len(values) < len(expected):
            with suppress(TimeoutError):
                values += [row.v for row in await asyncio.wait_for(consumer.pop(3), next(timeouts))]
            with suppress(TimeoutError):
                async with asyncio.timeout(next(timeouts)):
                    async for row in consumer:
                        values.append(row.v)
        await publishing
    assert values == expected


async def test_pop_is_cancelled_within_a_response_and_while_backing_off(shared_servlet, load_table, start_proxy):
    proxy = start_proxy(shared_servlet)
    async with connect(shared_servlet, proxy.url) as grid, grid.continuous(load_table.sql) as consumer:
        for suspension_index in range(4):
            load_table.publish_values(suspension_index)
            proxy.disconnect_after(150)
            assert is_cancelled(await cancel_at(consumer.pop(), suspension_index, is_ready=True))
            assert [row.v for row in await consumer.pop()] == [suspension_index]


@pytest.mark.parametrize("is_ready", [False, True])
@pytest.mark.parametrize("has_key", [False, True])
@pytest.mark.parametrize("host", ["a", "a" * (8 << 20)], ids=["small", "large"])
async def test_insert_is_cancelled_at_every_await(shared_servlet, create_table, start_proxy, host, has_key, is_ready):
    table, proxy = create_table("host TEXT, v DOUBLE"), start_proxy(shared_servlet)
    hosts = [host[start : start + 4096] for start in range(0, len(host), 4096)]
    async with connect(shared_servlet, proxy.url) as grid, open_declared_producer(grid, table) as producer:
        for index in itertools.count():
            rows, key = [(host, index) for host in hosts], f"key {index}" if has_key else None
            proxy.disconnect_all()  # So that connecting is among the awaits.
            if not is_cancelled(outcome := await cancel_at(producer.insert(table, rows, key=key), index, is_ready)):
                break
            await producer.insert(table, rows, key=key or outcome.key)
        counts = await grid.history(f"SELECT v, count(*) FROM {table} GROUP BY v ORDER BY v")
    assert index >= 2
    assert list(counts) == [(value, len(hosts)) for value in range(index + 1)]


async def test_timeout_error_leads_to_the_key(shared_servlet, load_table, start_proxy):
    proxy, rows = start_proxy(shared_servlet), [("a", 1)]
    async with connect(shared_servlet, proxy.url) as grid, open_declared_producer(grid, load_table.name) as producer:
        proxy.responses_enabled.clear()
        with pytest.raises(TimeoutError) as caught:
            await asyncio.wait_for(producer.insert(load_table.name, rows), 0.01)
        proxy.responses_enabled.set()
    load_table.insert(rows, key=caught.value.__cause__.key)
    assert query_history_values(load_table.grid, load_table.name) == [1]


async def test_later_insert_does_not_overtake_a_cancelled_one(shared_servlet, load_table, start_proxy, monkeypatch):
    monkeypatch.setattr("rgma.producer._CANCELLED_INSERT_TIMEOUT_SECONDS", 600)
    proxy, table = start_proxy(shared_servlet), load_table.name
    with load_table.open_consumer() as consumer:
        async with connect(shared_servlet, proxy.url) as grid, open_declared_producer(grid, table) as producer:
            proxy.responses_enabled.clear()
            proxy.requests = bytearray()
            assert is_cancelled(await cancel_at(producer.insert(table, [("a", 1)]), 0))
            never_sent = await cancel_at(producer.insert(table, [("a", 2)]), 0)
            later_insert = asyncio.create_task(producer.insert(table, [("a", 3)]))
            await wait_until(lambda: query_history_values(load_table.grid, table))
            assert (proxy.requests.count(b"POST "), hasattr(never_sent, "key")) == (1, False)
            proxy.responses_enabled.set()
            await later_insert
        assert load.drain_values(consumer) == [1, 3]


async def test_wait_for_a_cancelled_insert_is_bounded(shared_servlet, load_table, start_proxy, monkeypatch):
    monkeypatch.setattr("rgma.producer._CANCELLED_INSERT_TIMEOUT_SECONDS", 0.01)
    proxy, table = start_proxy(shared_servlet), load_table.name
    async with connect(shared_servlet, proxy.url) as grid, open_declared_producer(grid, table) as producer:
        proxy.responses_enabled.clear()
        assert is_cancelled(await cancel_at(producer.insert(table, [("a", 1)]), 0))
        later_insert = asyncio.create_task(producer.insert(table, [("a", 2)]))
        await wait_until(lambda: query_history_values(load_table.grid, table) == [1, 2])
        proxy.responses_enabled.set()
        await later_insert


async def test_cancelled_download_can_be_repeated(shared_servlet, load_table):
    load_table.insert([(f"{index:05000}", index) for index in range(3000)])
    async with connect(shared_servlet) as grid:
        result = await grid.history(f"{load_table.sql} ORDER BY v")
        for suspension_index in range(3):
            assert is_cancelled(await cancel_at(result.load(), suspension_index))
        assert [row.v for row in await result.load()] == list(range(3000))
