"""Sends the keep-alives of many idle responses from one timing wheel, which costs far less than waking each one."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import batched

# The API promises a keep-alive at least every 5 seconds, or every 50 if more than 2,000 streams are idle.
MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS, _MAX_COUNT_AT_MIN_INTERVAL = 4.9, 49.0, 2000
# With more streams than that. Each keep-alive costs a system call and a packet.
_TARGET_KEEP_ALIVES_PER_SECOND = 200
# The slots are few, because the loop's wake-up for a slot costs as much as ten keep-alives.
_SLOT_COUNT = 16
_KEEP_ALIVES_PER_ITERATION = 40


def compute_interval(stream_count: int) -> float:
    """Return the seconds between two keep-alives of a stream while `stream_count` streams are idle."""
    if stream_count <= _MAX_COUNT_AT_MIN_INTERVAL:
        return MIN_INTERVAL_SECONDS
    return min(stream_count / _TARGET_KEEP_ALIVES_PER_SECOND, _MAX_INTERVAL_SECONDS)


class KeepAliveTimer:
    """Calls functions repeatedly, on the event loop. Their interval grows with their number."""

    def __init__(self) -> None:
        # The first slot is due next.
        self._slots = deque[set[Callable[[], None]]](set() for _ in range(_SLOT_COUNT))
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def schedule_calls(self, send_keep_alive: Callable[[], None]) -> Iterator[None]:
        """Call `send_keep_alive` at least once in each interval, for the duration of the block."""
        slot = self._slots[-1]
        slot.add(send_keep_alive)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_until_empty())
        try:
            yield
        finally:
            slot.remove(send_keep_alive)

    async def _run_until_empty(self) -> None:
        loop = asyncio.get_running_loop()
        due_time = loop.time()
        while function_count := sum(map(len, self._slots)):
            due_time += compute_interval(function_count) / _SLOT_COUNT
            await asyncio.sleep(due_time - loop.time())
            slot = self._slots[0]
            self._slots.rotate(-1)
            for functions in batched(list(slot), _KEEP_ALIVES_PER_ITERATION, strict=False):
                for send_keep_alive in slot.intersection(functions):
                    send_keep_alive()
                await asyncio.sleep(0)
