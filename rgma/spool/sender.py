"""Background threads that sync a spool's log and send it to the servlet, exactly once."""

import copy
import logging
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rgma.codec import request_body
from rgma.codec.request_body import Body
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.heartbeats import HeartbeatScheduler
from rgma.insert_ids import InsertId
from rgma.producer import ACCESS_ERROR_CODES, AsyncProducer, Producer
from rgma.runtime.threads import run_blocking
from rgma.spool import calls
from rgma.spool.calls import Declaration, EncodedInsert, MergedInsert, OpenProducer, UndecodableCall
from rgma.spool.directory import Refusal, SpoolDirectory, SpoolState
from rgma.transport.client import Transport

log = logging.getLogger("rgma")

_MAX_BATCH_BYTES = 2 << 20
# How long calls may wait before a sync, which lets later calls join their batch.
_SYNC_INTERVAL_SECONDS = 0.1
_MAX_DEAD_LETTERS = 1000
# These errors are not caused by a tuple, so they block the spool instead of dead-lettering it.
_BLOCKING_CODES = (*ACCESS_ERROR_CODES, ErrorCode.RETIRED)
# Names that start with Rgma are reserved, so no table has this column.
_INVALID_BODY, _ = request_body.encode_rows([(0,)], ["RgmaProbe"])


class SpoolSender:
    """Sends a spool's calls. `current_producer` is the id and definition with which the spool is now open."""

    def __init__(
        self,
        directory: SpoolDirectory,
        transport: Transport,
        heartbeat_scheduler: HeartbeatScheduler,
        current_producer: OpenProducer,
    ) -> None:
        self._current_producer = current_producer
        self._directory = directory
        self._transport = transport
        self._heartbeat_scheduler = heartbeat_scheduler
        self._batch_bytes = _MAX_BATCH_BYTES
        self.state = directory.load_state()
        self.producer: Producer | None = None
        self.progress = threading.Condition()  # Notified when `state` or `error` changes.
        # The error of the last attempt, if it failed.
        self.error: RGMAError | None = None
        self.attempt_count = 0
        self.dead_letters: deque[Refusal] = deque(maxlen=_MAX_DEAD_LETTERS)
        # Set on a new call, when a caller waits for calls to be sent, and on stop.
        self.append_event, self._flush_event, self._stop_event = threading.Event(), threading.Event(), threading.Event()
        self._sync_event = threading.Event()
        # Two threads, so that the log is synced even while a request is blocked.
        self._threads = [
            threading.Thread(target=target, name="rgma-spool", daemon=True)
            for target in (self._run_sync_loop, self._run_send_loop)
        ]
        for thread in self._threads:
            thread.start()

    def request_flush(self) -> None:
        """Sync the log, and wake the sending thread even if it is backing off."""
        self._directory.log.sync()
        self._flush_event.set()
        self._sync_event.set()

    def stop(self) -> None:
        self._stop_event.set()
        if self.producer and self.state.sent_until == self._directory.log.end:
            self.producer.close()
        self._transport.abort()
        for event in (self.append_event, self._sync_event, self._flush_event):
            event.set()
        for thread in self._threads:
            thread.join()
        if self.producer:
            self.producer.close()

    def _run_sync_loop(self) -> None:
        while self.append_event.wait() and not self._stop_event.wait(_SYNC_INTERVAL_SECONDS):
            self.append_event.clear()
            try:
                self._directory.log.sync()
            except TemporaryError as error:
                log.error("the spool %s has lost its newest tuples: %s", self._directory.path, error)
            self._sync_event.set()

    def _run_send_loop(self) -> None:
        backoff_delays = self._transport.create_backoff()
        while not self._stop_event.is_set():
            self._sync_event.clear()
            self._flush_event.clear()
            if self.state.sent_until == self._directory.log.synced:
                if not self._stop_event.is_set():
                    self._sync_event.wait()
                continue
            error: RGMAError | None = None
            try:
                self._send_batch()
                backoff_delays = self._transport.create_backoff()
            except OSError as failure:
                error = TemporaryError(
                    ErrorCode.DISK_ERROR, f"cannot use the spool {self._directory.path}: {failure.strerror}"
                )
            except RGMAError as failure:
                error = failure
            except Exception as failure:  # Otherwise the thread would exit, and flush() would block forever.
                error = PermanentError(ErrorCode.INTERNAL, f"the spool's sender has failed: {failure!r}")
            if error and not self.error and not self._stop_event.is_set():
                log.warning("%s; tuples wait in the spool %s", error, self._directory.path)
            with self.progress:
                self.error, self.attempt_count = error, self.attempt_count + 1
                self.progress.notify_all()
            if error and not self._stop_event.is_set():
                self._flush_event.wait(next(backoff_delays))

    def _send_batch(self) -> None:
        directory, state = self._directory, copy.deepcopy(self.state)
        stop = state.in_flight_until if state.in_flight_until > state.sent_until else None
        count, operations = self._read_batch(state.sent_until, stop)
        if state.in_flight_until == state.sent_until:
            state.in_flight_until += count
            directory.save_state(state)
            self.state = copy.deepcopy(state)
        dead_letters = [
            dead_letter for operation in operations for dead_letter in self._send_operation(operation, state)
        ]
        if dead_letters:
            state.dead_letter_bytes = directory.append_dead_letters(dead_letters, state.dead_letter_bytes)
            path, first_reason = directory.dead_letter_path, dead_letters[0].reason
            log.warning("wrote %d rejection(s) to %s; the first: %s", len(dead_letters), path, first_reason)
        state.sent_until, state.split_vectors = state.in_flight_until, []
        directory.save_state(state)
        directory.log.trim(state.sent_until)
        self.dead_letters += dead_letters
        self.state = state

    def _read_batch(self, start: int, stop: int | None) -> tuple[int, list[calls.Operation]]:
        """Return the number of calls in the next batch, and its operations."""
        records = self._directory.log.read(start, self._batch_bytes if stop is None else _MAX_BATCH_BYTES, stop)
        return len(records), calls.decode_operations([record.payload for record in records])

    def _send_operation(self, operation: calls.Operation, state: SpoolState) -> list[Refusal]:
        if isinstance(operation, OpenProducer):
            if state.producer != list(operation):
                state.producer, self.producer = list(operation), None
            return []
        if isinstance(operation, UndecodableCall):
            reason = f"this call's values cannot be sent: {operation.reason}"
            return [Refusal(None, ErrorCode.BAD_ROW, reason, operation.payload_repr)]
        name = (operation.table or "").lower()
        if isinstance(operation, Declaration):
            return self._send_declaration(operation, state)
        number = state.next_sequence_numbers[name] = state.next_sequence_numbers.get(name, -1) + 1
        # Statements may write to any table, so they have a separate series.
        return self._send_insert(operation, state, InsertId(state.series + ("" if name else "-sql"), number, 0))

    def _get_producer(self, state: SpoolState) -> Producer:
        if self.producer is None:
            assert state.producer is not None
            try:
                self.producer = self._open_producer(*state.producer)
            except PermanentError as error:
                _raise_if_blocking(error)
                # If the servlet rejects the recorded producer, its tuples are sent through the current one.
                self.producer = self._open_producer(*self._current_producer)
                state.producer = list(self._current_producer)
        return self.producer

    def _open_producer(self, producer_id: str, definition: dict[str, Any]) -> Producer:
        opening = AsyncProducer.open(self._transport, self._heartbeat_scheduler, producer_id, definition)
        return Producer(run_blocking(opening))

    def _send_declaration(self, operation: Declaration, state: SpoolState) -> list[Refusal]:
        producer = self._get_producer(state)
        state.declarations.pop(operation.table, None)
        try:
            if operation.fields is None:
                producer.undeclare_table(operation.table)
            else:
                state.declarations[operation.table] = operation.fields
                producer.declare_table(operation.table, **operation.fields)
        except PermanentError as error:
            _raise_if_blocking(error)
            return [Refusal(operation.table, error.code, f"in its declaration: {error}", operation.fields)]
        return []

    def _send_insert(
        self, operation: MergedInsert | EncodedInsert, state: SpoolState, insert_id: InsertId
    ) -> list[Refusal]:
        if _format_vector_id(operation, insert_id) in state.split_vectors:
            return self._insert_halves(operation.split_in_half(), state, insert_id)
        producer = self._get_producer(state)
        if isinstance(operation, MergedInsert):
            body, insert_id = operation.encode_body(), insert_id._replace(call_time=operation.call_times[-1])
        else:
            body = Body(operation.content_type, operation.data)
            insert_id = insert_id._replace(call_time=operation.call_time)
        try:
            if isinstance(operation, EncodedInsert) and operation.key:
                insert_id = InsertId.from_key(operation.key, body, operation.call_time)
            rejections = _send_with_declarations(producer, operation.table, body, insert_id, state.declarations)
        except PermanentError as error:
            _raise_if_blocking(error)
            if error.code == ErrorCode.TOO_LARGE and (halves := operation.split_in_half()):
                # The limit may have been higher for an earlier attempt, whose response was lost.
                tables = [operation.table] if operation.table else state.declarations
                if not any(_is_stored(producer, table, insert_id) for table in tables):
                    self._save_split(operation, state, insert_id, len(body.data))
                    return self._insert_halves(halves, state, insert_id)
                # Statements may be stored in only some of their tables, so they are dead-lettered.
                if operation.table:
                    log.warning(
                        "a vector for %s is already stored; any rows rejected from it are unknown", operation.table
                    )
                    return []
            columns, rows = _get_rows(operation)
            return [Refusal(operation.table, error.code, error.message, row, columns) for row in rows]
        columns, rows = _get_rows(operation) if rejections else (None, [])
        # Row indices do not map to statements, so the first rejection carries all statements.
        if operation.table is None:
            return [
                Refusal(
                    None, rejection["code"], _format_reason(rejection), rows if rejection is rejections[0] else None
                )
                for rejection in rejections
            ]
        return [
            Refusal(operation.table, rejection["code"], _format_reason(rejection), rows[rejection["row"]], columns)
            for rejection in rejections
        ]

    def _save_split(
        self, operation: MergedInsert | EncodedInsert, state: SpoolState, insert_id: InsertId, body_size: int
    ) -> None:
        """Persist the split, so that no retry sends the complete vector, even if the limit rises."""
        state.split_vectors.append(_format_vector_id(operation, insert_id))
        checkpoint = replace(self.state, split_vectors=list(state.split_vectors))
        self._directory.save_state(checkpoint)
        self.state = checkpoint
        if isinstance(operation, MergedInsert):
            self._batch_bytes = min(self._batch_bytes, body_size // 2)

    def _insert_halves(
        self, halves: Sequence[MergedInsert | EncodedInsert], state: SpoolState, insert_id: InsertId
    ) -> list[Refusal]:
        return [
            dead_letter
            for index, half in enumerate(halves)
            for dead_letter in self._send_insert(
                half, state, InsertId(f"{insert_id.series}/{insert_id.number}/{index}", None, 0)
            )
        ]


def _format_vector_id(operation: MergedInsert | EncodedInsert, insert_id: InsertId) -> str:
    return f"{operation.table}/{insert_id.series}/{insert_id.number}"


def _is_stored(producer: Producer, table: str, insert_id: InsertId) -> bool:
    """Probe with an invalid body: a servlet reports a validation error only if no stored vector has `insert_id`."""
    try:
        producer.send_body(table, _INVALID_BODY, insert_id, "raise")
    except PermanentError as error:
        _raise_if_blocking(error)
        return error.code == ErrorCode.KEY_CONFLICT
    return True


def _send_with_declarations(
    producer: Producer, table: str | None, body: Body, insert_id: InsertId, declarations: dict[str, Any]
) -> list[dict[str, Any]]:
    """Send `body`, and repeat a declaration only if the servlet lacks it.

    The declaration may have been rejected, or made by an earlier process.
    """
    untried = {name: fields for name, fields in declarations.items() if not table or name.lower() == table.lower()}
    while True:
        try:
            return producer.send_body(table, body, insert_id, "skip")
        except PermanentError as error:
            candidate_tables = [name for name in untried if table or name.lower() in error.reason.lower()]
            if error.code not in (ErrorCode.NOT_DECLARED, ErrorCode.UNKNOWN_TABLE) or not candidate_tables:
                raise
        producer.declare_table(candidate_tables[-1], **untried.pop(candidate_tables[-1]))


def _raise_if_blocking(error: PermanentError) -> None:
    if error.code in _BLOCKING_CODES:
        raise error


def _get_rows(operation: MergedInsert | EncodedInsert) -> tuple[list[str] | None, list[Any]]:
    return (operation.columns, operation.rows) if isinstance(operation, MergedInsert) else operation.decode_rows()


def _format_reason(rejection: dict[str, Any]) -> str:
    return f"column {rejection['column']}: {rejection['reason']}" if "column" in rejection else str(rejection["reason"])
