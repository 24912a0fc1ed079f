"""Helpers for tests of the asyncio client."""

import asyncio
from contextlib import asynccontextmanager

import rgma
from rgma.runtime.adapters import Opening
from tests.harness import servlets


def connect(servlet, url=None, **options):
    return rgma.aio.connect(url or servlet.url, **{"token": servlet.token} | options)


@asynccontextmanager
async def open_declared_producer(grid, table, **options):
    async with grid.producer(**options) as producer:
        await producer.declare_table(table)
        yield producer


async def drain_values(consumer):
    """Pop the rows that are available now, and return their values of `v`."""
    values = []
    while rows := await consumer.pop(100_000, timeout=0):
        values += [row.v for row in rows]
    return values


async def wait_until(condition):
    """Poll `condition` in a thread, while the event loop runs."""
    return await asyncio.to_thread(servlets.wait_until, condition)


class _CancelledCoroutine(Opening):
    def __init__(self, coroutine, suspension_index, is_ready):
        super().__init__(coroutine)
        self._remaining_count, self._is_ready = suspension_index, is_ready

    def send(self, value):
        future, task = super().send(value), asyncio.current_task()
        if self._remaining_count == 0:
            if self._is_ready and future is not None:
                future.add_done_callback(lambda _: task.cancel())
            else:
                task.cancel()
        self._remaining_count -= 1
        return future


async def cancel_at(coroutine, suspension_index, is_ready=False):
    """Run `coroutine`, and cancel it at its suspension number `suspension_index` (from 0).

    With `is_ready`, cancel it only once the awaited event has happened. Return the `CancelledError`; or the result, if
    the coroutine suspends less often.
    """
    try:
        return await asyncio.create_task(_CancelledCoroutine(coroutine, suspension_index, is_ready))
    except asyncio.CancelledError as error:
        return error
