"""The thread pools that do the blocking work of requests, and the limits on the work that they accept."""

import threading
from collections.abc import Callable
from enum import Enum, auto

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.common.request_memory import CURRENT_REQUEST, RequestMemory
from rgma_servlet.common.settings import KIB, Settings
from rgma_servlet.common.thread_pool import ThreadPool
from rgma_servlet.http import uploads

_THREADS_PER_POOL = 12
_LARGE_BODY_THREADS = 4
# For each pool: the small bodies of the requests that it has accepted, each with an estimate for its other state.
_MAX_QUEUED_BYTES = 64 << 20
_BYTES_PER_REQUEST = 4 * KIB


class Pool(Enum):
    """Each kind of work has its own threads, so that it cannot starve the others."""

    GENERAL = auto()
    INSERTS = auto()
    QUERIES = auto()
    # With a shared pool, two saturated sites that call each other would deadlock.
    PEERS = auto()
    # Flushes, first copies, forwarded requests and backups, which can take an hour.
    MAINTENANCE = auto()
    # Bodies that may wait for memory to be decoded in.
    LARGE_BODIES = auto()


class _DecodingQuota:
    """Bytes that are being decoded. Any amount is granted while usage is below `limit`, so none starves."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._released = threading.Condition()  # Guards `_used`.
        self._used = 0

    def acquire(self, size: int) -> None:
        with self._released:
            if not self._released.wait_for(lambda: self._used < self._limit, uploads.MAX_WAIT_SECONDS):
                raise TemporaryError(ErrorCode.BUSY, "the servlet is busy with other large requests")
            self._used += size

    def release(self, size: int) -> None:
        with self._released:
            self._used -= size
            self._released.notify_all()


class _Reservation:
    """The amount of the decoding quota that one request holds."""

    def __init__(self, quota: _DecodingQuota) -> None:
        self._quota = quota
        self._size = 0

    def grow_to(self, size: int) -> None:
        """Reserve `size` bytes if that is over twice the current reservation, so that a request rarely waits twice."""
        if size > 2 * self._size:
            self.release()  # Otherwise the request could wait for its own reservation.
            self._quota.acquire(size)
            self._size = size

    def release(self) -> None:
        if self._size:
            self._quota.release(self._size)
            self._size = 0


class Workers:
    def __init__(self, settings: Settings) -> None:
        # A request waits on its thread while its query runs.
        thread_counts = dict.fromkeys((Pool.QUERIES, Pool.PEERS), settings.max_queries + _THREADS_PER_POOL)
        thread_counts[Pool.LARGE_BODIES] = _LARGE_BODY_THREADS
        self.pools = {pool: ThreadPool(pool.name.lower(), thread_counts.get(pool, _THREADS_PER_POOL)) for pool in Pool}
        self._queued_bytes = dict.fromkeys(Pool, 0)
        self._max_request_size = settings.max_request_size
        # Decoding needs ten times a body's size or more, so fewer bodies are decoded at once than are buffered.
        self._decoding_quota = _DecodingQuota(settings.max_request_size // 2)

    async def run[T](self, pool: Pool, body_size: int, function: Callable[[], T]) -> T:
        """Run `function` for a request with a body of `body_size` bytes. Raises `busy` if the pool is overloaded."""
        is_large = body_size > uploads.MAX_SMALL_BODY_BYTES
        if is_large and pool is Pool.INSERTS:
            pool = Pool.LARGE_BODIES
        if self._queued_bytes[pool] > _MAX_QUEUED_BYTES:
            raise TemporaryError(ErrorCode.BUSY, "too many requests are waiting for a thread")
        size = _BYTES_PER_REQUEST + (0 if is_large else body_size)  # A large body has a reservation of its own.
        self._queued_bytes[pool] += size
        try:
            return await self.pools[pool].run(self._run_with_quota, body_size if is_large else 0, function)
        finally:
            self._queued_bytes[pool] -= size

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()

    def _run_with_quota[T](self, reserved_bytes: int, function: Callable[[], T]) -> T:
        reservation = _Reservation(self._decoding_quota)
        try:
            reservation.grow_to(reserved_bytes)
            with CURRENT_REQUEST.set(RequestMemory(self._max_request_size, reservation.grow_to)):
                return function()
        finally:
            reservation.release()
