"""Producers: declarations, and inserts that are safe to retry."""

import contextlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from rgma.codec import request_body, wire
from rgma.codec.request_body import Body
from rgma.durations import Duration, to_seconds
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.heartbeats import HEARTBEAT_TIMEOUT_SECONDS, HeartbeatScheduler
from rgma.insert_ids import InsertId, encode_insert
from rgma.runtime.adapters import BlockingWrapper, make_blocking
from rgma.runtime.interface import Mutex
from rgma.runtime.threads import run_blocking
from rgma.transport.client import RESPONSE_TIMEOUT_SECONDS, ProxySizeLimitError, Transport, build_path
from rgma.transport.pool import Exchange

ACCESS_ERROR_CODES = (ErrorCode.UNAUTHORIZED, ErrorCode.NO_TOKEN, ErrorCode.BAD_URL, ErrorCode.BAD_CERTIFICATE)
_CLOSE_TIMEOUT_SECONDS = 5.0
# From this termination interval on, a third of it is enough time to retry a heartbeat.
_MIN_LONG_LEASE_SECONDS = 600.0
# How long an insert waits for the response to a cancelled one, which it could otherwise overtake in the servlet.
_CANCELLED_INSERT_TIMEOUT_SECONDS = 5.0


def generate_id() -> str:
    return os.urandom(8).hex()


class Rejection(NamedTuple):
    """A row that an insert with `on_error="skip"` did not store.

    `row` is its zero-based index, `column` the invalid column or None, `code` and `reason` the error, and `values` the
    row as it was passed (None for `insert_sql`).
    """

    row: int
    column: str | None
    code: str
    reason: str
    values: Any


class ProducerOptions(NamedTuple):
    """The fields of the request that opens a producer. A spool hashes them in this order."""

    kind: str
    name: str | None
    termination_interval: Duration
    auto_timestamp: bool
    tuple_checking: bool
    store: str | None
    replace: bool


class _RequestQueue:
    """A producer's requests that must keep their order. `mutex` admits one at a time, and guards the other state."""

    def __init__(self, mutex: Mutex) -> None:
        self.mutex = mutex
        # The request whose response was still due when its caller was cancelled, and how long to wait for it.
        self._cancelled_exchange: Exchange | None = None
        self._cancelled_deadline = 0.0
        self._series = os.urandom(16).hex()
        self._next_number = 0

    def allocate_insert_id(self, call_time: int) -> InsertId:
        self._next_number += 1
        return InsertId(self._series, self._next_number - 1, call_time)

    def record_cancelled_request(self, exchange: Exchange) -> None:
        self._cancelled_exchange = exchange
        self._cancelled_deadline = time.monotonic() + _CANCELLED_INSERT_TIMEOUT_SECONDS

    async def wait_for_cancelled_request(self) -> None:
        if exchange := self._cancelled_exchange:
            exchange.timeout = max(self._cancelled_deadline - time.monotonic(), 0)
            with contextlib.suppress(RGMAError), exchange:
                await exchange.read_body()
            self._cancelled_exchange = None

    async def close(self) -> None:
        """Close the connection of a cancelled request. The caller must not hold `mutex`."""
        if exchange := self._cancelled_exchange:
            exchange.interrupt()
            await self.mutex.run(self.wait_for_cancelled_request)


class BaseProducer[R](ABC):
    """The interface shared by all producers. `R` is None, or in the asyncio client a coroutine that returns None."""

    @property
    @abstractmethod
    def _definition(self) -> dict[str, Any]: ...

    @property
    def name(self) -> str | None:
        """The name passed to `Grid.producer`, or None."""
        return self._definition["name"]  # type: ignore[no-any-return]

    @property
    def kind(self) -> str:
        """One of "full", "history", "latest", "resilient" and "stream"."""
        return str(self._definition["kind"])

    @property
    def termination_interval(self) -> float:
        """The number of seconds without a request or heartbeat after which the producer expires."""
        return to_seconds(self._definition["termination_interval"], "termination_interval")

    def declare_table(
        self,
        table: str,
        predicate: str | None = None,
        *,
        create: str | None = None,
        cleanup: str | None = None,
        cleanup_interval: Duration | None = None,
        history_retention: Duration | None = None,
        latest_retention: Duration | None = None,
        store: str | None = None,
    ) -> R:
        """Declare that this producer inserts into `table`. A later declaration replaces this one.

        Parameters:
        - `predicate`: an SQL condition that every inserted row must satisfy.
        - `create`: a CREATE TABLE statement, executed if the table does not exist. An existing table must begin with
          those columns and have that primary key.
        - `cleanup`: an SQL condition that selects which of this producer's tuples to delete.
        - `cleanup_interval`: the duration between clean-ups. Defaults to 60 seconds.
        - `history_retention`, `latest_retention`: durations that override the table's, for later inserts.
        - `store`: the name of a PostgreSQL store for the history of these tuples. Defaults to the producer's.

        Raises `PermanentError` if the servlet rejects the declaration. With a spool, `flush` reports that instead.
        """
        declaration = {
            "predicate": predicate,
            "create": create,
            "cleanup": cleanup,
            "cleanup_interval": cleanup_interval,
            "history_retention": history_retention,
            "latest_retention": latest_retention,
            "store": store,
        }
        return self._set_declaration(table, declaration)

    def undeclare_table(self, table: str) -> R:
        """Remove this producer's declaration of `table`. No tuples are deleted."""
        return self._set_declaration(table, None)

    @abstractmethod
    def _set_declaration(self, table: str, declaration: dict[str, Any] | None) -> R: ...


class AsyncProducer(BaseProducer[Coroutine[Any, Any, None]]):
    """A producer, created by `Grid.producer` or `Grid.reconnect`. `id` identifies it in the grid.

    The threads of the blocking client, or the tasks of the asyncio client, can share it. Concurrent inserts into one
    table are sent one at a time, and so are concurrent calls of `insert_sql`. Heartbeats are sent automatically. As a
    context manager, it calls `close` on exit. After `close` or `disconnect`, requests raise `PermanentError`
    (`producer_closed`).
    """

    def __init__(self, transport: Transport, heartbeat_scheduler: HeartbeatScheduler, response: dict[str, Any]) -> None:
        self._transport = transport
        self._heartbeat_scheduler = heartbeat_scheduler
        self.id: str = response.pop("id")
        # The id and the definition are enough to recreate this producer on a servlet that has removed it.
        self._current_definition = response
        self._final_state: str | None = None
        self._opener_pid = os.getpid()
        self._queues: dict[tuple[int, str], _RequestQueue] = {}
        self._start_heartbeat()

    @classmethod
    async def open(
        cls, transport: Transport, heartbeat_scheduler: HeartbeatScheduler, producer_id: str, definition: dict[str, Any]
    ) -> Self:
        """Open the producer on the servlet. Applications call `Grid.producer`."""
        response = await transport.call("PUT", build_path("producers", producer_id), definition)
        return cls(transport, heartbeat_scheduler, response)

    async def insert(
        self,
        table: str,
        rows: Any,
        *,
        columns: Sequence[str] | None = None,
        on_error: str = "raise",
        key: str | None = None,
    ) -> list[Rejection]:
        """Insert `rows` into the declared `table` as one vector, and return the rows that were skipped.

        Parameters:
        - `rows`: an iterable of tuples, lists or dicts; an Arrow table; or a data frame.
        - `columns`: the column names for tuples or lists. Defaults to the table's columns, in order.
        - `on_error`: with "raise", one invalid row rejects the vector. With "skip", the valid rows are stored.
        - `key`: an idempotency key. For 7 days, the same key with the same rows stores nothing again.

        Raises `PermanentError` if nothing was stored; its `row` and `column` locate an invalid value, and
        `key_conflict` means that `key` was used with different rows. Raises `TemporaryError` after `retry_for`: the
        outcome is then unknown, and the call can be repeated safely with `key=error.key`. The outcome of a cancelled
        or interrupted call is unknown too; if it may have sent anything, its exception also has `key`.
        """
        call_time = time.time_ns() // 1000
        body, rows = encode_insert(rows, columns, key)
        return await self._insert_body(table, body, rows, on_error, key, call_time)

    async def insert_sql(
        self, statements: str | Iterable[str], *, on_error: str = "raise", key: str | None = None
    ) -> list[Rejection]:
        """Insert the rows of INSERT statements with literal values, as one vector per table.

        `on_error`, `key`, the return value and the errors are those of `insert`.
        """
        call_time = time.time_ns() // 1000
        body = request_body.encode_statements(statements)
        return await self._insert_body(None, body, None, on_error, key, call_time)

    async def clean(self, table: str) -> int:
        """Apply this producer's `cleanup` predicate for `table` now, and return the number of tuples deleted."""
        return int((await self._request_with_retries("POST", ("tables", table, "clean")))["removed"])

    async def show_sign_of_life(self) -> None:
        """Send a heartbeat now, which restarts the termination interval."""
        await self._request_with_retries("PATCH", ())

    async def set_termination_interval(self, interval: Duration) -> None:
        """Set the duration without a request or heartbeat after which the producer expires."""
        content = {"termination_interval": to_seconds(interval, "termination_interval")}
        await self._update_definition("PATCH", (), content)
        previous_heartbeat = self._heartbeat
        self._start_heartbeat()
        await previous_heartbeat.stop()

    async def disconnect(self) -> str:
        """Stop the heartbeats, and return a handle for `Grid.reconnect`. The handle contains no token."""
        self._check_open()
        await self._set_final_state("disconnected")
        return wire.encode_opaque("handle", [self.id, self._definition])

    async def close(self) -> None:
        """Close the producer. Its tuples remain. In a forked child, the parent's producer stays open."""
        if not self._final_state:
            await self._set_final_state("closed")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<rgma.Producer {self.name or self.id}, {self.kind}>"

    @property
    def _definition(self) -> dict[str, Any]:
        return self._current_definition

    async def _set_final_state(self, state: str) -> None:
        self._final_state = state
        await self._heartbeat.stop()
        if state == "closed" and self._opener_pid != os.getpid():
            return
        for (pid, _), queue in list(self._queues.items()):
            if pid == os.getpid():
                await queue.close()
        # No tuple depends on this request: if it is lost, the producer expires.
        with contextlib.suppress(RGMAError):
            target = build_path("producers", self.id)
            attempt = partial(
                self._transport.call_once, "PATCH", target, {"state": state}, timeout=_CLOSE_TIMEOUT_SECONDS
            )
            await self._transport.retry(attempt, min(_CLOSE_TIMEOUT_SECONDS, self._transport.retry_timeout))

    def _check_open(self) -> None:
        if self._final_state:
            raise PermanentError(ErrorCode.PRODUCER_CLOSED, f"this producer is {self._final_state}")
        if self._heartbeat.is_inherited:
            self._start_heartbeat()

    def _start_heartbeat(self) -> None:
        # As with a DHCP lease: late renewals cost the servlet little, and frequent retries outlast an outage.
        lease_seconds = self.termination_interval
        interval = lease_seconds * (2 if lease_seconds >= _MIN_LONG_LEASE_SECONDS else 1) / 3
        self._heartbeat = self._heartbeat_scheduler.start(self._send_heartbeat, interval, interval / 20)

    async def _send_heartbeat(self) -> None:
        if not self._final_state:
            await self._request_once("PATCH", build_path("producers", self.id), timeout=HEARTBEAT_TIMEOUT_SECONDS)

    async def _set_declaration(self, table: str, declaration: dict[str, Any] | None) -> None:
        await self._update_definition("DELETE" if declaration is None else "PUT", ("tables", table), declaration)

    def _get_queue(self, name: str) -> _RequestQueue:
        # One per process, or a forked child's inserts would look like retries of its parent's.
        key = os.getpid(), name
        return self._queues.get(key) or self._queues.setdefault(
            key, _RequestQueue(self._transport.runtime.create_mutex())
        )

    async def _update_definition(self, method: str, path_segments: tuple[str, ...], content: object = None) -> None:
        async def send_update() -> None:
            definition = await self._request_with_retries(method, path_segments, content)
            del definition["id"]
            self._current_definition = definition

        # One at a time, so that the last response has every change.
        await self._get_queue("definition").mutex.run(send_update)

    async def _request_with_retries(self, method: str, path_segments: tuple[str, ...], content: object = None) -> Any:
        self._check_open()
        return await self._transport.retry(
            lambda: self._request_once(method, build_path("producers", self.id, *path_segments), content)
        )

    async def _request_once(
        self,
        method: str,
        target: str,
        content: object = None,
        headers: Any = None,
        timeout: float = RESPONSE_TIMEOUT_SECONDS,
        queue: _RequestQueue | None = None,
        can_reopen: bool = True,
    ) -> Any:
        exchange = await self._transport.send(method, target, content, headers, timeout)
        exchange.survives_cancellation = queue is not None
        try:
            return await self._transport.receive(exchange)
        except PermanentError as error:
            # A servlet may have removed the producer, or lost its later declarations in a restore.
            if not can_reopen or error.code not in (ErrorCode.UNKNOWN_PRODUCER, ErrorCode.NOT_DECLARED):
                raise
        finally:
            if queue and exchange.is_open:
                queue.record_cancelled_request(exchange)
        await self._transport.call_once("PUT", build_path("producers", self.id), self._definition, timeout=timeout)
        return await self._request_once(method, target, content, headers, timeout, queue, can_reopen=False)

    async def send_body(
        self, table: str | None, body: Body, insert_id: InsertId, on_error: str, queue: _RequestQueue | None = None
    ) -> list[dict[str, Any]]:
        """Send an encoded vector, or statements if `table` is None, with retries. Return the rejected rows."""
        target = _build_insert_path(self.id, table if table is None else str(table))
        target += "" if on_error == "raise" else f"?on_error={quote(str(on_error))}"
        is_in_doubt = False

        async def send_once() -> Any:
            nonlocal is_in_doubt
            try:
                return await self._request_once("POST", target, body, insert_id.to_headers(), queue=queue)
            except TemporaryError:
                is_in_doubt = True
                raise

        try:
            return list((await self._transport.retry(send_once))["rejected"])
        except PermanentError as error:
            # Rejected before the servlet could check for the earlier attempt, which it may have stored.
            if is_in_doubt and (error.code in ACCESS_ERROR_CODES or isinstance(error, ProxySizeLimitError)):
                raise TemporaryError(error.code, f"{error}; an earlier attempt may have been stored") from error
            raise

    async def _insert_body(
        self, table: str | None, body: Body, rows: Any, on_error: str, key: str | None, call_time: int
    ) -> list[Rejection]:
        self._check_open()
        queue = self._get_queue("statements" if table is None else f"table {table}".lower())

        async def send_in_order() -> list[dict[str, Any]]:
            await queue.wait_for_cancelled_request()
            insert_id = queue.allocate_insert_id(call_time) if key is None else InsertId.from_key(key, body, call_time)
            try:
                return await self.send_body(table, body, insert_id, on_error, queue)
            except PermanentError:
                raise
            except BaseException as error:  # The outcome is unknown, as after a cancellation.
                error.key = insert_id.to_key(body)  # type: ignore[attr-defined]
                raise

        return [
            Rejection(
                rejection["row"],
                rejection.get("column"),
                rejection["code"],
                rejection["reason"],
                _get_row(rows, rejection["row"]),
            )
            for rejection in await queue.mutex.run(send_in_order)
        ]


class Producer(BlockingWrapper[AsyncProducer], BaseProducer[None]):
    __doc__ = AsyncProducer.__doc__

    insert = make_blocking(AsyncProducer.insert)
    insert_sql = make_blocking(AsyncProducer.insert_sql)
    clean = make_blocking(AsyncProducer.clean)
    show_sign_of_life = make_blocking(AsyncProducer.show_sign_of_life)
    set_termination_interval = make_blocking(AsyncProducer.set_termination_interval)
    disconnect = make_blocking(AsyncProducer.disconnect)
    close = make_blocking(AsyncProducer.close)
    send_body = make_blocking(AsyncProducer.send_body)

    def __init__(self, wrapped: AsyncProducer) -> None:
        super().__init__(wrapped)
        self.id = wrapped.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _definition(self) -> dict[str, Any]:
        return self._wrapped._definition

    def _set_declaration(self, table: str, declaration: dict[str, Any] | None) -> None:
        run_blocking(self._wrapped._set_declaration(table, declaration))


@lru_cache(maxsize=1024)
def _build_insert_path(producer_id: str, table: str | None) -> str:
    return build_path("producers", producer_id, *(("statements",) if table is None else ("tables", table, "tuples")))


def _get_row(rows: Any, index: int) -> Any:
    if rows is None:
        return None
    return rows[index] if isinstance(rows, list) else rows.slice(index, 1).to_pylist()[0]
