"""Runs queries on worker threads, so that the request thread can detect a client that disconnects."""

import threading
from collections.abc import Callable, Generator
from concurrent import futures

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError

_KEEP_ALIVE_INTERVAL_SECONDS = 1.0


class QueryWorkerPool:
    def __init__(self, max_queries: int) -> None:
        self._max_queries = max_queries
        self._executor = futures.ThreadPoolExecutor(max_queries, "query")
        self._lock = threading.Lock()
        self._running_count = 0

    def run_task[T](self, task: Callable[[threading.Event], T]) -> Generator[None, None, T]:
        """Run `task(cancel_event)` on a worker thread and return its result, yielding once a second meanwhile.

        Closing the generator sets `cancel_event`. Raises `TemporaryError` (`busy`) if `max_queries` tasks are running.
        """
        with self._lock:
            if self._running_count >= self._max_queries:
                reason = f"concurrent queries are at the limit max_queries ({self._max_queries:,})"
                raise TemporaryError(ErrorCode.BUSY, reason)
            self._running_count += 1
        cancel_event = threading.Event()
        future = self._executor.submit(self._run_and_release, task, cancel_event)
        try:
            while not futures.wait([future], _KEEP_ALIVE_INTERVAL_SECONDS).done:
                yield
        finally:
            cancel_event.set()
        return future.result()

    def _run_and_release[T](self, task: Callable[[threading.Event], T], cancel_event: threading.Event) -> T:
        try:
            return task(cancel_event)
        finally:
            with self._lock:
                self._running_count -= 1
