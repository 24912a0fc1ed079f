"""The client side of a continuous query: fetching rows, tracking the cursor, and committing."""

import contextlib
import logging
import math
import struct
import time
from collections.abc import Coroutine, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, Self

from rgma.codec import packed_columns
from rgma.cursor import Cursor
from rgma.durations import Duration, to_seconds
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.forking import register_child_callback
from rgma.heartbeats import HEARTBEAT_TIMEOUT_SECONDS, HeartbeatScheduler
from rgma.producer import generate_id
from rgma.runtime.adapters import BlockingWrapper, make_blocking
from rgma.runtime.threads import run_blocking
from rgma.transport.client import RESPONSE_TIMEOUT_SECONDS, Transport, build_path
from rgma.transport.pool import Exchange

log = logging.getLogger("rgma")

_MAX_POLL_SECONDS = 20.0
# After an empty poll, the next may be this long. The servlet then sends keep-alives within the usual response timeout.
_MAX_IDLE_POLL_SECONDS = 1200.0
_RESPONSE_MARGIN_SECONDS = 15.0
_COMMIT_INTERVAL_SECONDS = 0.1
_COMMIT_RETRY_SECONDS = 1.0
_CLOSE_TIMEOUT_SECONDS = 5.0


class _Frame:
    """One batch of rows from the servlet, with the data to compute the cursor after any row."""

    def __init__(self, start_cursor: str, content: dict[str, Any]) -> None:
        self.count: int = content["count"]
        self.column_names = tuple([column["name"] for column in content["columns"]])
        self._packed_columns = content.get("packed", [])
        # Timestamp arithmetic lets the garbage collector run, so it must be done before `pop` builds the rows.
        self.rows = packed_columns.unpack_rows(self.column_names, self._packed_columns, convert_eagerly=True)
        self.has_more: bool = content.get("more", False)
        self._start_cursor = start_cursor
        self._end_cursor: str = content["cursor"]
        self._row_offsets: list[bytes] | None = content.get("places")

    def rewind(self, row: int) -> None:
        """Restart `rows` at index `row`."""
        self.rows = islice(packed_columns.unpack_rows(self.column_names, self._packed_columns), row, None)

    def get_cursor_after(self, count: int) -> str:
        """Return the encoded cursor after the first `count` rows."""
        if count == self.count:
            return self._end_cursor
        if count == 0:
            return self._start_cursor
        if self._row_offsets is None:
            cursor = Cursor.decode(self._start_cursor)
            assert cursor.snapshot
            result_id, row = cursor.snapshot
            return cursor._replace(snapshot=(result_id, row + count)).encode()
        record, row = (struct.unpack_from("<q", offsets, 8 * (count - 1))[0] for offsets in self._row_offsets)
        end_cursor = Cursor.decode(self._end_cursor)
        return end_cursor._replace(position=end_cursor.position._replace(record=record, row=row + 1)).encode()


class _Prefetch(NamedTuple):
    """A request, sent in advance, for the frame after `cursor`."""

    cursor: str
    exchange: Exchange


# The rows that a pop will return, still unbuilt; and the frame and row count that are the position after them.
type _Batch = tuple[list[Iterator[Any]], _Frame, int]


def _collect_rows(chunks: list[Iterator[Any]]) -> list[Any]:
    """Build the rows in one instruction, during which the garbage collector cannot start.

    The interpreter checks for a pending collection after a call to `list`, but not after unpacking. So a caller that
    replaces its previous rows with these frees as many objects before the next check, and no collection runs.
    """
    return [*chain.from_iterable(chunks)]


class AsyncConsumer:
    """A continuous query, created by `Grid.continuous`. It resumes after any servlet outage.

    Read rows (named tuples) with `pop` or by iterating. Iterating over a named consumer commits automatically, but only
    the rows after which the next one was requested. A cancelled or interrupted read loses no row. As a context manager,
    it calls `close` on exit. It is not thread-safe, but the tasks of the asyncio client can share it.

    Attributes: `id`; `name`, or None.
    """

    def __init__(
        self,
        transport: Transport,
        heartbeat_scheduler: HeartbeatScheduler,
        name: str | None,
        session_token: str,
        response: dict[str, Any],
    ) -> None:
        self._transport = transport
        self._session_token = session_token
        self.id: str = response["id"]
        self.name = name
        self._is_closed = False
        # Clear while a task is reading. Other tasks wait for it, or they would fetch the same rows.
        self._idle_event = transport.runtime.create_event()
        self._idle_event.set()
        self._backoff_delays: Iterator[float] | None = None
        self._prefetch: _Prefetch | None = None
        self._last_poll: Exchange | None = None
        # The position. It never moves over a row until the caller is certain to receive it.
        self._frame, self._delivered_count = _Frame(response["cursor"], response), 0
        self._committed_cursor = self.cursor
        self._next_commit_time = 0.0
        # The frame and row count when the caller last requested a row. All earlier rows have been processed.
        self._processed_position: tuple[_Frame, int] | None = None
        self._termination_interval: float = response["termination_interval"]
        self._heartbeat = heartbeat_scheduler.start(
            self._send_heartbeat, min(self._termination_interval / 3, _MAX_POLL_SECONDS)
        )
        register_child_callback(self, AsyncConsumer._discard_parent_state)

    @classmethod
    async def open(
        cls, transport: Transport, heartbeat_scheduler: HeartbeatScheduler, definition: dict[str, Any]
    ) -> Self:
        """Open the consumer on the servlet. Applications call `Grid.continuous`."""
        session_token = generate_id()
        response = await transport.call("POST", build_path("consumers"), definition | {"holder": session_token})
        return cls(transport, heartbeat_scheduler, definition["name"], session_token, response)

    @property
    def columns(self) -> list[str]:
        """The column names."""
        return list(self._frame.column_names)

    @property
    def cursor(self) -> str:
        """An opaque string for the position after the last row returned. Pass it to `Grid.continuous` to resume."""
        return self._frame.get_cursor_after(self._delivered_count)

    @property
    def sources(self) -> Coroutine[Any, Any, list[dict[str, Any]]]:
        """One dict per source site: `site`, whether it is `reachable`, and the cursor's `lag` in seconds."""
        return self._fetch_sources()

    async def pop(self, max_count: int = 1000, timeout: Duration | None = None) -> list[Any]:
        """Return up to `max_count` rows as soon as any is available, or an empty list after `timeout`.

        `timeout` is a duration; None waits indefinitely. Temporary errors are retried until the timeout.

        Raises `GapError` if unread tuples are no longer in the log. Raises `PermanentError` if the consumer is closed
        (`consumer_closed`), another client has opened its name (`taken_over`), or the query fails on a tuple; in the
        last case the error's `cursor` is the position after that tuple.
        """
        deadline = self._check_pop(max_count, timeout)
        if not await self._begin_read(deadline):
            return []
        try:
            batch = self._slice_frame(max_count) or await self._gather_rows(max_count, deadline)
        finally:
            self._idle_event.set()
        return self._deliver_rows(batch)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._is_closed:
            if self._idle_event.is_set() and self._delivered_count < self._frame.count and not self._mark_processed():
                self._delivered_count += 1
                return next(self._frame.rows)
            await self._begin_read(math.inf)
            try:
                await self._prepare_row()
            except PermanentError:
                if not self._is_closed:  # Another task ends the iteration by closing the consumer.
                    raise
            finally:
                self._idle_event.set()
        raise StopAsyncIteration

    async def commit(self) -> None:
        """Store `cursor` on the servlet as the position from which this consumer's name resumes.

        Raises `PermanentError` (`consumer_closed`, `taken_over`), or `TemporaryError` after `retry_for`.
        """
        self._check_open()
        await self._commit_cursor(self.cursor, None)
        self._processed_position = None

    async def close(self) -> None:
        """Close the consumer. A named one keeps its committed position; an unnamed one is removed.

        Servlet errors are ignored. In a forked child, the parent's consumer stays open.
        """
        if self._is_closed:
            return
        self._is_closed = True
        self._discard_prefetch()
        if self._last_poll:
            self._last_poll.interrupt()
        await self._heartbeat.stop()
        with contextlib.suppress(RGMAError):
            await self._commit_processed(_CLOSE_TIMEOUT_SECONDS)
            if not self._heartbeat.is_inherited:
                await self._transport.retry(lambda: self._request_once("close"), _CLOSE_TIMEOUT_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<rgma.Consumer {self.name or self.id}>"

    def _check_open(self) -> None:
        if self._is_closed:
            raise PermanentError(ErrorCode.CONSUMER_CLOSED, "this consumer is closed")

    def _check_pop(self, max_count: int, timeout: Duration | None) -> float:
        """Validate the arguments of `pop`, and return its deadline."""
        if not isinstance(max_count, int) or max_count < 1:
            raise PermanentError(ErrorCode.BAD_REQUEST, f"max_count must be 1 or more, not {max_count!r}")
        self._check_open()
        return math.inf if timeout is None else time.monotonic() + to_seconds(timeout, "timeout")

    async def _begin_read(self, deadline: float) -> bool:
        """Wait until no other task is reading, and clear `_idle_event`. Return False if `deadline` passes first."""
        while not self._idle_event.is_set():
            await self._idle_event.wait_for(min(deadline - time.monotonic(), _MAX_POLL_SECONDS))
            if time.monotonic() >= deadline:
                return False
        self._idle_event.clear()
        return True

    def _slice_frame(self, count: int) -> _Batch | None:
        """Return the next `count` rows if the current frame has them all."""
        frame, end = self._frame, self._delivered_count + count
        return ([islice(frame.rows, count)], frame, end) if end <= frame.count else None

    async def _gather_rows(self, max_count: int, deadline: float) -> _Batch:
        """Fetch the frames for one pop. The position moves only over empty frames, so cancellation loses no row."""
        if self._delivered_count == self._frame.count:
            await self._wait_for_rows(deadline)
        frame, start = self._frame, self._delivered_count
        chunks: list[Iterator[Any]] = []
        while True:
            chunk_size = min(max_count, frame.count - start)
            chunks.append(islice(frame.rows, chunk_size))
            max_count -= chunk_size
            if not (max_count and frame.has_more and frame.count):
                break
            try:
                frame, start = await self._fetch_frame(frame.get_cursor_after(frame.count), 0, self.cursor), 0
            except RGMAError:  # It recurs at the next call, and must not discard the rows already collected.
                break
        return chunks, frame, start + chunk_size

    def _deliver_rows(self, batch: _Batch) -> list[Any]:
        frame, delivered_count = self._frame, self._delivered_count
        try:
            chunks, self._frame, self._delivered_count = batch
            return _collect_rows(chunks)
        except BaseException:
            self._restore_position(frame, delivered_count)
            raise

    def _mark_processed(self) -> bool:
        """Record that the caller has processed the rows returned so far. Return whether a commit is due."""
        if self.name is None:
            return False
        self._processed_position = self._frame, self._delivered_count
        return time.monotonic() > self._next_commit_time

    async def _prepare_row(self) -> None:
        """Send the requests that an iteration needs before its next row."""
        if self._delivered_count == self._frame.count:
            await self._wait_for_rows(math.inf, auto_commit=self.name is not None)
        else:
            await self._commit_processed(0)

    def _restore_position(self, frame: _Frame, delivered_count: int) -> None:
        """Rewind over the rows that an exception, such as KeyboardInterrupt, prevented from being returned."""
        self._frame, self._delivered_count = frame, delivered_count
        frame.rewind(delivered_count)

    async def _wait_for_rows(self, deadline: float, auto_commit: bool = False) -> None:
        """Wait until a row is available, or until `deadline` on the monotonic clock."""
        max_poll_seconds = _MAX_POLL_SECONDS
        while self._delivered_count == self._frame.count:
            self._check_open()
            if auto_commit:
                self._processed_position = self._frame, self._delivered_count
                await self._commit_processed(0)
            max_wait_seconds = (
                _COMMIT_RETRY_SECONDS if auto_commit and self._committed_cursor != self.cursor else max_poll_seconds
            )
            try:
                wait_seconds = min(max(deadline - time.monotonic(), 0), max_wait_seconds)
                self._frame, self._delivered_count = await self._fetch_frame(self.cursor, wait_seconds), 0
                self._backoff_delays, max_poll_seconds = None, _MAX_IDLE_POLL_SECONDS
            except TemporaryError as error:
                max_poll_seconds = _MAX_POLL_SECONDS
                if error.code == ErrorCode.TOKEN_CHANGED or self._is_closed:
                    continue
                if self._backoff_delays is None:
                    log.warning("%s; the continuous query will resume automatically", error)
                    self._backoff_delays = self._transport.create_backoff()
                await self._transport.runtime.sleep(
                    min(next(self._backoff_delays), max(deadline - time.monotonic(), 0))
                )
            if time.monotonic() >= deadline:
                return

    async def _fetch_frame(self, cursor: str, wait_seconds: float, delivered_cursor: str | None = None) -> _Frame:
        """Return the frame after `cursor`. `delivered_cursor` is the caller's position, if that is before `cursor`."""
        if not (content := await self._receive_prefetch(cursor)):
            action, timeout = "pop", wait_seconds + _RESPONSE_MARGIN_SECONDS
            if wait_seconds > _MAX_POLL_SECONDS:
                action, timeout = "pop?keep_alive=true", RESPONSE_TIMEOUT_SECONDS
            self._last_poll = await self._send_request(
                action, timeout, cursor=cursor, wait=wait_seconds, reached=delivered_cursor
            )
            if self._is_closed:  # By another task, while this one was connecting.
                self._last_poll.interrupt()
            content = await self._transport.receive(self._last_poll)
        if content["more"] and content["count"] and not self._is_closed:
            # The servlet builds the next frame while the caller processes this one.
            with contextlib.suppress(TemporaryError):
                exchange = await self._send_request(
                    "pop", _RESPONSE_MARGIN_SECONDS, cursor=content["cursor"], reached=delivered_cursor or cursor
                )
                self._prefetch = _Prefetch(content["cursor"], exchange)
        return _Frame(cursor, content)

    async def _receive_prefetch(self, cursor: str) -> dict[str, Any] | None:
        """Return the prefetched frame after `cursor` if it has rows. An empty frame or an error may be stale."""
        if self._prefetch is None or self._prefetch.cursor != cursor:
            self._discard_prefetch()
            return None
        exchange, self._prefetch = self._prefetch.exchange, None
        with contextlib.suppress(RGMAError):
            if (content := await self._transport.receive(exchange))["count"]:
                return dict(content)
        return None

    def _discard_prefetch(self) -> None:
        prefetch, self._prefetch = self._prefetch, None
        if prefetch:
            prefetch.exchange.close()

    def _discard_parent_state(self) -> None:
        """Only the parent may read its prefetched response, or commit the rows that it has processed."""
        self._discard_prefetch()
        self._processed_position = None

    async def _commit_cursor(self, cursor: str, retry_for: float | None) -> None:
        await self._transport.retry(lambda: self._request_once("commit", cursor=cursor), retry_for)
        self._committed_cursor = cursor

    async def _commit_processed(self, retry_for: float) -> None:
        if self._processed_position:
            frame, row_count = self._processed_position
            if (cursor := frame.get_cursor_after(row_count)) != self._committed_cursor:
                with contextlib.suppress(TemporaryError):  # A later commit covers this one.
                    await self._commit_cursor(cursor, retry_for)
        self._next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS

    async def _fetch_sources(self) -> list[dict[str, Any]]:
        response = await self._transport.retry(lambda: self._request_once("sources", cursor=self.cursor))
        return list(response["sources"])

    async def _send_heartbeat(self) -> None:
        # A pending poll counts as a heartbeat, unless the consumer could expire before a lost connection is detected.
        if (poll := self._last_poll) and poll.is_open and self._termination_interval > 2 * poll.timeout:
            return
        await self._transport.receive(await self._send_request("heartbeat", HEARTBEAT_TIMEOUT_SECONDS))

    async def _request_once(self, action: str, **content: object) -> Any:
        return await self._transport.receive(await self._send_request(action, _RESPONSE_MARGIN_SECONDS, **content))

    async def _send_request(self, action: str, timeout: float, **content: object) -> Exchange:
        target = f"{build_path('consumers', self.id)}/{action}"
        return await self._transport.send("POST", target, content | {"holder": self._session_token}, None, timeout)


class Consumer(BlockingWrapper[AsyncConsumer]):
    __doc__ = AsyncConsumer.__doc__

    commit = make_blocking(AsyncConsumer.commit)
    close = make_blocking(AsyncConsumer.close)

    def __init__(self, wrapped: AsyncConsumer) -> None:
        super().__init__(wrapped)
        self.id, self.name = wrapped.id, wrapped.name

    @property
    def columns(self) -> list[str]:
        """The column names."""
        return self._wrapped.columns

    @property
    def cursor(self) -> str:
        """An opaque string for the position after the last row returned. Pass it to `Grid.continuous` to resume."""
        return self._wrapped.cursor

    @property
    def sources(self) -> list[dict[str, Any]]:
        """One dict per source site: `site`, whether it is `reachable`, and the cursor's `lag` in seconds."""
        return run_blocking(self._wrapped.sources)

    def pop(self, max_count: int = 1000, timeout: Duration | None = None) -> list[Any]:
        # The rows are built outside the coroutine: returning them through `run_blocking` would start a collection.
        consumer = self._wrapped
        deadline = consumer._check_pop(max_count, timeout)
        batch = consumer._slice_frame(max_count) or run_blocking(consumer._gather_rows(max_count, deadline))
        return consumer._deliver_rows(batch)

    pop.__doc__ = AsyncConsumer.pop.__doc__

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        consumer = self._wrapped
        if consumer._is_closed:
            raise StopIteration
        if consumer._delivered_count == consumer._frame.count:
            run_blocking(consumer._prepare_row())
        elif self.name is not None:  # `_mark_processed`, inlined because this runs for each row.
            consumer._processed_position = consumer._frame, consumer._delivered_count
            if time.monotonic() > consumer._next_commit_time:
                run_blocking(consumer._prepare_row())
        delivered_count = consumer._delivered_count
        try:
            consumer._delivered_count = delivered_count + 1
            return next(consumer._frame.rows)
        except BaseException:
            consumer._restore_position(consumer._frame, delivered_count)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
