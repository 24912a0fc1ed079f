"""A guard that suspends the trimming of a log while it is being copied."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class TrimGuard:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Held throughout a trim, so it is acquired before the log's lock.
        self._suspension_count = 0

    def run_unless_suspended(self, trim: Callable[[], None]) -> None:
        with self._lock:
            if not self._suspension_count:
                trim()

    @contextmanager
    def suspend_trimming(self) -> Iterator[None]:
        with self._lock:
            self._suspension_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._suspension_count -= 1
