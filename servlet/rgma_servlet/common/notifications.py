"""Lets a coroutine wait for a condition that another thread changes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


async def wait_for_condition(listeners: list[Callable[[], None]], is_met: Callable[[], bool], timeout: float) -> None:
    """Wait up to `timeout` seconds until `is_met()`. Its owner calls `listeners`, on any thread, after each change."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def notify_loop() -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(changed.set)

    listeners.append(notify_loop)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not is_met():
                    await changed.wait()
                    changed.clear()
    finally:
        listeners.remove(notify_loop)
