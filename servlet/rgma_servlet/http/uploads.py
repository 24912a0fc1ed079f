"""Receives request bodies on the event loop, within `max_request_size`, `max_uploads` and `max_in_flight_size`.

A stalled upload blocks nobody. It occupies no thread, and it is aborted when another request needs its slot or memory.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.common.settings import KIB, Settings
from rgma_servlet.common.thread_pool import ThreadPool
from rgma_servlet.http import compression
from rgma_servlet.http.messages import Request

# Bodies up to this size never wait for memory. `max_uploads` bounds their total.
MAX_SMALL_BODY_BYTES = 256 * KIB
MAX_WAIT_SECONDS = 10.0
# Copying this much takes about as long as passing it to a thread and back.
_MAX_LOOP_JOINED_BYTES = 2 << 20
# Prometheus's usual requests are below this, and take half a millisecond at most.
_MAX_LOOP_DECOMPRESSED_BYTES = 512 * KIB
# One token name can reserve a quarter of `max_in_flight_size`.
_SHARE_COUNT = 4
_STALL_THRESHOLD_SECONDS = 2.0


class BodyReader:
    """`pool` joins and decompresses the large bodies."""

    def __init__(self, settings: Settings, pool: ThreadPool) -> None:
        self._max_request_size = settings.max_request_size
        self._max_small_size = min(MAX_SMALL_BODY_BYTES, settings.max_request_size)
        self._max_uploads = settings.max_uploads
        self._max_in_flight_size = settings.max_in_flight_size
        self._pool = pool
        # The requests whose bodies are being received, by token name, oldest first.
        self._uploads: dict[str, dict[Request, asyncio.Future[None] | None]] = {}
        self._upload_count = 0
        # The token name and the reserved bytes of each large request.
        self._reservations: dict[Request, tuple[str, int]] = {}

    def get_small_body(self, request: Request) -> bytes | None:
        """Return the body if it is complete, and small also after decompression."""
        if request.body_size > self._max_small_size or not request.is_complete:
            return None
        if "content-encoding" not in request.headers:
            return b"".join(request.body_chunks)
        try:
            encoding = compression.parse_encoding(request.headers["content-encoding"])
            return compression.decompress_body(encoding, request.body_chunks, self._max_small_size)
        except PermanentError:
            return None  # `read_body` reports it.

    async def read_body(self, request: Request, token_name: str) -> bytes:
        """Receive and decompress the body. The memory of a large one stays reserved until `release_body`."""
        encoding = compression.parse_encoding(request.headers.get("content-encoding", compression.IDENTITY))
        max_size, small_size = self._max_request_size, self._max_small_size
        self._check_size(content_length := int(request.headers.get("content-length", 0)))
        with self._track_upload(request, token_name):
            await request.connection.receive_body(small_size)
            is_small = request.body_size <= small_size
            if (
                is_small
                and (body := compression.decompress_body(encoding, request.body_chunks, small_size)) is not None
            ):
                return body
            size = content_length if content_length and encoding == compression.IDENTITY else max_size
            if encoding == compression.SNAPPY and request.is_complete:
                size = min(request.body_size + compression.get_snappy_size(request.body_chunks), max_size)
            await self._reserve_memory(request, token_name, size)
            await request.connection.receive_body(max_size)
        self._check_size(request.body_size)
        chunks, request.body_chunks = request.body_chunks, []
        if encoding == compression.IDENTITY and request.body_size <= _MAX_LOOP_JOINED_BYTES:
            return b"".join(chunks)
        decompress = partial(compression.decompress_body, encoding, chunks, max_size)
        body = decompress() if size <= _MAX_LOOP_DECOMPRESSED_BYTES else await self._pool.run(decompress)
        if body is None:
            raise self._build_size_error()
        return body

    def release_body(self, request: Request) -> None:
        if self._reservations.pop(request, None):
            for uploads in self._uploads.values():
                for memory_waiter in uploads.values():
                    if memory_waiter and not memory_waiter.done():
                        memory_waiter.set_result(None)

    @contextmanager
    def _track_upload(self, request: Request, token_name: str) -> Iterator[None]:
        if self._upload_count >= self._max_uploads:
            busiest_name = max(self._uploads, key=lambda name: len(self._uploads[name]))
            reason = f"too many requests are still being sent; the limit is max_uploads ({self._max_uploads:,})"
            self._abort_upload(next(iter(self._uploads[busiest_name])), busiest_name, reason)
        self._uploads.setdefault(token_name, {})[request] = None
        self._upload_count += 1
        try:
            yield
        finally:
            self._remove_upload(request, token_name)

    def _abort_upload(self, request: Request, token_name: str, reason: str) -> None:
        error = TemporaryError(ErrorCode.BUSY, reason)
        if (memory_waiter := self._uploads[token_name][request]) and not memory_waiter.done():
            memory_waiter.set_exception(error)
        request.connection.abort_upload(error)
        self._remove_upload(request, token_name)
        self._reservations.pop(request, None)

    def _remove_upload(self, request: Request, token_name: str) -> None:
        if request in (uploads := self._uploads.get(token_name, {})):
            del uploads[request]
            self._upload_count -= 1
            if not uploads:
                del self._uploads[token_name]

    async def _reserve_memory(self, request: Request, token_name: str, size: int) -> None:
        """Any size is granted while usage is below the limits, so that the largest requests do not starve."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + MAX_WAIT_SECONDS
        reason = (
            "too many large requests are in flight: each token name may use a quarter of max_in_flight_size "
            f"({self._max_in_flight_size:,} bytes)"
        )
        while blocking_requests := self._find_blocking_requests(token_name):
            stalled = max(blocking_requests, key=lambda other: other.connection.silent_seconds)
            if stalled.connection.silent_seconds >= _STALL_THRESHOLD_SECONDS:
                self._abort_upload(stalled, self._reservations[stalled][0], reason)
            elif loop.time() >= deadline or request not in self._uploads.get(token_name, ()):
                raise TemporaryError(ErrorCode.BUSY, reason)
            else:
                self._uploads[token_name][request] = memory_waiter = loop.create_future()
                with suppress(TimeoutError):
                    await asyncio.wait_for(memory_waiter, _STALL_THRESHOLD_SECONDS / 4)
        self._reservations[request] = token_name, size

    def _find_blocking_requests(self, token_name: str) -> list[Request]:
        """Return the requests whose reservations keep `token_name` from making one; none if it can."""
        sizes: Counter[str] = Counter()
        for name, size in self._reservations.values():
            sizes[name] += size
        if sizes[token_name] >= self._max_in_flight_size / _SHARE_COUNT:
            return [request for request, (name, _) in self._reservations.items() if name == token_name]
        return list(self._reservations) if sizes.total() >= self._max_in_flight_size else []

    def _check_size(self, size: int) -> None:
        if size > self._max_request_size:
            raise self._build_size_error()

    def _build_size_error(self) -> PermanentError:
        reason = f"the request exceeds max_request_size ({self._max_request_size:,} bytes); send smaller vectors"
        return PermanentError(ErrorCode.TOO_LARGE, reason)
