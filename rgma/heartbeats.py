"""The heartbeats of all producers and consumers of a connection."""

import logging
import os
import weakref

from rgma.errors import RGMAError
from rgma.runtime.interface import Job, Mutex, Runtime, Timer

log = logging.getLogger("rgma")

# Short, because heartbeats wait for each other, and close() waits for the one in flight.
HEARTBEAT_TIMEOUT_SECONDS = 5.0


class Heartbeat:
    """Calls a bound method every `interval` seconds, until stopped or until its object is garbage-collected.

    A call that fails is repeated after `retry_interval` seconds instead.
    """

    def __init__(self, callback: Job, interval: float, retry_interval: float, timer: Timer, send_mutex: Mutex) -> None:
        self._callback = weakref.WeakMethod(callback)
        self._interval = interval
        self._retry_interval = retry_interval
        self._timer = timer
        self._send_mutex = send_mutex
        self._is_stopped = False
        self._pid = os.getpid()
        timer.call_later(interval, self._run)

    @property
    def is_inherited(self) -> bool:
        """True in a forked child, where the timer does not run and a lock that it held is never released."""
        return self._pid != os.getpid()

    async def stop(self) -> None:
        """Stop, and wait for a heartbeat in flight, which could otherwise undo the caller's next request."""
        self._is_stopped = True
        if not self.is_inherited:
            await self._run()

    async def _run(self) -> None:
        await self._send_mutex.run(self._send_unless_stopped)

    async def _send_unless_stopped(self) -> None:
        if self._is_stopped or (callback := self._callback()) is None:
            return
        delay = self._interval
        try:
            await callback()
        except Exception as error:
            delay = self._retry_interval
            log.info("a heartbeat failed: %s", error, exc_info=not isinstance(error, RGMAError))
        self._timer.call_later(delay, self._run)


class HeartbeatScheduler:
    """Runs heartbeats on one timer per process."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._timers: dict[int, Timer] = {}  # Keyed by process id.

    def start(self, callback: Job, interval: float, retry_interval: float | None = None) -> Heartbeat:
        """Call the bound method `callback` every `interval` seconds, or `retry_interval` seconds after it fails."""
        timer = self._timers.get(pid := os.getpid()) or self._timers.setdefault(
            pid, self._runtime.create_timer("rgma-heartbeats")
        )
        return Heartbeat(callback, interval, retry_interval or interval, timer, self._runtime.create_mutex())

    def stop(self) -> None:
        if timer := self._timers.pop(os.getpid(), None):
            timer.stop()
