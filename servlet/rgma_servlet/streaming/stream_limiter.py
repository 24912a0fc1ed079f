"""Limits the number of requests that wait for new tuples, and ends them at shutdown."""

from collections.abc import Iterator
from contextlib import contextmanager

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.schema.manager import SchemaManager


class StreamLimiter:
    def __init__(self, schema: SchemaManager, max_streams: int) -> None:
        self._schema = schema
        self._max_streams = max_streams
        self.open_count = 0
        self.is_stopping = False

    def check_running(self) -> None:
        """Raise `TemporaryError` (`stopping`) once `stop` has been called."""
        if self.is_stopping:
            raise TemporaryError(ErrorCode.STOPPING, "the servlet is stopping")

    def stop(self) -> None:
        """Fail all waiting reads with `stopping`, so that their clients reconnect to the next servlet."""
        self.is_stopping = True
        for log in self._schema.list_logs():
            log.wake_readers()

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Reserve one of `max_streams` slots for the block, or raise `TemporaryError` (`busy`). Call on the loop."""
        if self.open_count >= self._max_streams:
            raise TemporaryError(ErrorCode.BUSY, f"open streams are at the limit max_streams ({self._max_streams:,})")
        self.open_count += 1
        try:
            yield
        finally:
            self.open_count -= 1
