"""The asyncio client fails over to the active servlet."""

import asyncio

from tests.harness.aio import cancel_at, connect, open_declared_producer
from tests.harness.load import expect_temporary_error


async def test_concurrent_tasks_share_one_search(shared_servlet, standby, failover_pair):
    async with connect(shared_servlet, failover_pair.urls[::-1], retry_for=0) as grid:
        assert isinstance(await cancel_at(grid.caller(), 0), asyncio.CancelledError)
        callers = await asyncio.gather(*(grid.caller() for _ in range(20)))
        assert [caller["name"] for caller in callers] == ["admin"] * 20
        assert [path for path, _headers in standby.requests] == ["/health"]
        failover_pair.route_to_standby(failover_pair.first)
        with expect_temporary_error("standby", "no servlet is active"):
            await grid.caller()


async def test_producer_and_consumer_fail_over(shared_servlet, load_table, failover_pair):
    async with (
        connect(shared_servlet, failover_pair.urls, retry_for=0) as grid,
        open_declared_producer(grid, load_table.name) as producer,
        grid.continuous(load_table.sql) as consumer,
    ):
        pop = asyncio.create_task(consumer.pop())
        await grid.caller()
        failover_pair.route_to_active(failover_pair.second)
        failover_pair.route_to_standby(failover_pair.first)
        await producer.insert(load_table.name, [("a", 1)])
        assert [row.v for row in await pop] == [1]
        assert (await grid.endpoint()).url == failover_pair.second.url


async def test_stalled_insert_fails_over(shared_servlet, load_table, failover_pair, fast_stall_detection):
    async with (
        connect(shared_servlet, failover_pair.urls, retry_for=0) as grid,
        open_declared_producer(grid, load_table.name) as producer,
    ):
        failover_pair.first.responses_enabled.clear()
        failover_pair.route_to_active(failover_pair.second)
        # Shorter than the response timeout, so only the watchdog can cause the failover.
        await asyncio.wait_for(producer.insert(load_table.name, [("a", 1)]), 14)
        assert [row.v for row in await grid.history(load_table.sql)] == [1]
