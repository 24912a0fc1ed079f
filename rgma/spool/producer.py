"""`SpoolingProducer`: appends a publisher's calls to a spool."""

import contextlib
import hashlib
import math
import os
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from rgma.codec import request_body, wire
from rgma.codec.request_body import Body
from rgma.durations import Duration, to_seconds
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.heartbeats import HeartbeatScheduler
from rgma.insert_ids import InsertId, encode_insert
from rgma.producer import BaseProducer, Rejection
from rgma.spool import calls
from rgma.spool.directory import Refusal, SpoolDirectory
from rgma.spool.sender import SpoolSender
from rgma.transport.client import Transport

_CLOSE_TIMEOUT_SECONDS = 5.0


class SpoolingProducer(BaseProducer[None]):
    """A producer that appends to a local log, from which a background thread sends the tuples exactly once.

    Created by `Grid.producer(spool=...)`. Thread-safe. Only `flush` and `close` wait for the servlet. A forked child
    needs its own spool, and gets `PermanentError` (`spool_in_use`) from this one.
    """

    def __init__(
        self,
        transport: Transport,
        heartbeat_scheduler: HeartbeatScheduler,
        definition: dict[str, Any],
        directory: Path,
        max_size: int,
    ) -> None:
        self._options = definition
        self._max_size = max_size
        self._retry_timeout = transport.retry_timeout
        self._pid = os.getpid()
        self._write_lock = threading.Lock()
        self._pack = wire.create_packer()
        self._is_closed = False
        with contextlib.ExitStack() as exit_stack:
            self._directory = exit_stack.enter_context(contextlib.closing(SpoolDirectory(directory, max_size)))
            # Reopening the spool with the same definition gives the same producer id.
            open_call = calls.OpenProducer(
                hashlib.sha256(wire.pack([self._directory.log.id, definition])).hexdigest()[:16], definition
            )
            self._sender = SpoolSender(
                self._directory, transport.clone_without_retries(), heartbeat_scheduler, open_call
            )
            exit_stack.pop_all()
        self._append_call([calls.OPEN, *open_call])

    @property
    def id(self) -> str | None:
        """The producer's id, or None until the servlet has responded."""
        return self._sender.producer.id if self._sender.producer else None

    @property
    def pending(self) -> int:
        """The number of calls that the servlet has not acknowledged."""
        return self._directory.log.end - self._sender.state.sent_until

    def insert(
        self,
        table: str,
        rows: Any,
        *,
        columns: Sequence[str] | None = None,
        on_error: str = "skip",
        key: str | None = None,
    ) -> list[Rejection]:
        """Append `rows` to the spool, and return an empty list. The parameters are those of `Producer.insert`.

        `on_error` is ignored: rows that the servlet rejects are written to `refused.jsonl`, and returned by `flush`.

        Raises `TemporaryError` (`spool_full`) if the spool has reached `spool_size`, and `PermanentError` if this
        insert alone exceeds it (`too_large`) or `key` is invalid. Nothing is stored in these cases.
        """
        call_time = time.time_ns() // 1000
        if type(rows) is list and key is None and not isinstance(columns, str):
            if rows:
                column_names = None if columns is None else list(columns)
                self._append_call([calls.ROWS, str(table), column_names, call_time, rows], enforce_quota=True)
        else:
            self._append_body(str(table), encode_insert(rows, columns, key)[0], call_time, key)
        return []

    def insert_sql(
        self, statements: str | Iterable[str], *, on_error: str = "skip", key: str | None = None
    ) -> list[Rejection]:
        """Append INSERT statements to the spool. The other parameters and the errors are those of `insert`."""
        self._append_body(None, request_body.encode_statements(statements), time.time_ns() // 1000, key)
        return []

    def sync(self) -> None:
        """Sync the spool to disk, so that it survives a power failure. Raises `TemporaryError` (`disk_error`)."""
        self._check_open()
        self._directory.log.sync()

    def flush(self, timeout: Duration | None = None) -> list[Refusal]:
        """Wait until the servlet has acknowledged every call, and return up to 1,000 of the latest rejections.

        Each rejection since the previous flush has `table`, `code`, `reason`, `values` and `columns`.

        Raises `TemporaryError` after the duration `timeout`; or, if that is None, when sending has failed for the
        connection's `retry_for`. Raises `PermanentError` if the servlet rejects the token or the producer. Unsent
        tuples stay in the spool.
        """
        self._check_open()
        if timeout is None:
            self._wait_until_sent(math.inf, self._retry_timeout)
        else:
            self._wait_until_sent(to_seconds(timeout, "timeout"), math.inf)
        dead_letters = self._sender.dead_letters
        return [dead_letters.popleft() for _ in range(len(dead_letters))]

    def close(self) -> None:
        """Send for up to 5 seconds, and close the spool. Unsent calls are sent when it is next opened."""
        if not self._is_closed and self._pid == os.getpid():
            with self._write_lock:
                self._is_closed = True
            with contextlib.suppress(RGMAError):
                self._wait_until_sent(_CLOSE_TIMEOUT_SECONDS, 0)
            self._sender.stop()
            self._directory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rgma.SpoolingProducer {self._directory.path}>"

    @property
    def _definition(self) -> dict[str, Any]:
        return self._options

    def _set_declaration(self, table: str, declaration: dict[str, Any] | None) -> None:
        self._append_call([calls.DECLARE, str(table), declaration])

    def _append_body(self, table: str | None, body: Body, call_time: int, key: str | None) -> None:
        if key is not None:
            InsertId.from_key(key, body, call_time)  # Reject an invalid key now, while the caller still has the tuples.
        self._append_call([calls.BODY, table, body.content_type, call_time, body.data, key], enforce_quota=True)

    def _append_call(self, call: list[Any], enforce_quota: bool = False) -> None:
        self._check_open()
        with self._write_lock:
            payload, log = self._pack(call), self._directory.log
            if enforce_quota and log.size + len(payload) > self._max_size:
                self._enforce_quota(len(payload))
            log.append(payload, log.end)
        if not self._sender.append_event.is_set():
            self._sender.append_event.set()

    def _enforce_quota(self, size: int) -> None:
        log, limit = self._directory.log, f"spool_size ({self._max_size:,} bytes)"
        if size > self._max_size:
            raise PermanentError(ErrorCode.TOO_LARGE, f"an insert of {size:,} bytes exceeds {limit}")
        log.roll()
        log.trim(self._sender.state.sent_until)
        if log.size + size > self._max_size:
            cause = self._sender.error or "tuples are inserted faster than the servlet accepts them"
            raise TemporaryError(
                ErrorCode.SPOOL_FULL, f"nothing was stored: {self._directory.path} has reached {limit}; {cause}"
            )

    def _wait_until_sent(self, timeout: float, retry_timeout: float) -> None:
        """Wait up to `timeout` seconds in total, and up to `retry_timeout` seconds since the last success."""
        sender, end, deadline = self._sender, self._directory.log.end, time.monotonic() + timeout
        with sender.progress:
            initial_attempts, last_success_time = sender.attempt_count, time.monotonic()
            sender.request_flush()
            while sender.state.sent_until < min(end, self._directory.log.end):
                now, error = time.monotonic(), sender.error if sender.attempt_count > initial_attempts else None
                last_success_time = last_success_time if error else now
                if (
                    isinstance(error, PermanentError)
                    or (error and now - last_success_time >= retry_timeout)
                    or now >= deadline
                ):
                    cause = sender.error or TemporaryError(ErrorCode.BUSY, "timed out")
                    raise type(cause)(cause.code, f"{cause}; the tuples stay in the spool {self._directory.path}")
                sender.progress.wait(min(deadline - now, 1.0))

    def _check_open(self) -> None:
        if self._is_closed:
            raise PermanentError(ErrorCode.PRODUCER_CLOSED, "this producer is closed")
        if self._pid != os.getpid():
            raise PermanentError(ErrorCode.SPOOL_IN_USE, "a forked process needs a separate spool")
