"""The insert path: validates a vector, and writes it to its table's log exactly once."""

import hashlib
from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

import msgspec
import pyarrow as pa
from xxhash import xxh3_128_digest

from rgma.errors import PermanentError, RGMAError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.ingest.producers import ProducerService
from rgma_servlet.ingest.vector_validator import VectorValidator
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.sessions.instances import PRODUCER_KINDS
from rgma_servlet.sql.insert_parser import ParsedInserts
from rgma_servlet.store.log_retention import LogRetention
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.validation.vectors import Payload, ValidationResult
from rgma_servlet.wal.records import IdempotencyRecord, Vector
from rgma_servlet.wal.table_log import LogWrite, TableLog


class InsertOptions(msgspec.Struct, frozen=True, gc=False):
    """The parameters of an insert other than its tuples."""

    # The raw request body. Its digest distinguishes a retry from a different insert with the same key.
    body: bytes
    # The idempotency key. Without one, a retry is stored again.
    key: str | None = None
    # If set, `key` names a series of inserts, and this is the sequence number within it.
    number: int | None = None
    # When the publisher made its first attempt, in epoch microseconds. It is the default RgmaTimestamp.
    call_time: int | None = None
    # Whether the valid rows are stored when others are invalid.
    skips_invalid_rows: bool = False

    def build_idempotency_record(self, owner: str, producer_name: str | None) -> IdempotencyRecord | None:
        """Return the record that identifies a retry by the user `owner`, or None if there is no key."""
        if self.key is None:
            return None
        # The key of a series is random, so it is valid for any producer. A user's key is scoped to the producer's name.
        scope = [owner, producer_name, self.key] if self.number is None else [owner, self.key]
        return IdempotencyRecord(hash_scope(format_scope(scope)), self.number or 0, xxh3_128_digest(self.body))


def format_scope(scope: Sequence[str | None]) -> str:
    return ascii(scope)


def hash_scope(scope_text: str) -> bytes:
    """Return the series of an idempotency record. Stored records depend on this and on `format_scope`."""
    return hashlib.sha256(scope_text.encode()).digest()[:16]


class InsertResult(NamedTuple):
    stored_count: int
    # The error of each skipped row.
    rejected: list[PermanentError]


class PreparedInsert(NamedTuple):
    """A validated vector that is ready to be written to `log`."""

    log: TableLog
    validated: ValidationResult
    # None if there is nothing to write.
    vector: Vector | None
    waits_for_sync: bool = True


class InsertService:
    """In each method, a `producer_id` of None selects the principal's token producer."""

    def __init__(
        self,
        authorizer: Authorizer,
        producer_service: ProducerService,
        vector_validator: VectorValidator,
        log_writer: LogWriter,
        log_retention: LogRetention,
    ) -> None:
        self._authorizer = authorizer
        self._producer_service = producer_service
        self._vector_validator = vector_validator
        self._log_writer = log_writer
        self._log_retention = log_retention

    def insert(
        self,
        principal: Principal,
        producer_id: str | None,
        table_name: str,
        tuples: Payload,
        options: InsertOptions,
    ) -> InsertResult:
        """Validate `tuples`, and write them to the table's log as one vector.

        After a `PermanentError` nothing is stored. After a `TemporaryError`, a retry with the same key is safe.
        """
        prepared_insert = self.prepare_insert(principal, producer_id, table_name, tuples, options)
        self.write_inserts([prepared_insert])
        return InsertResult(len(prepared_insert.validated.batch), prepared_insert.validated.rejected)

    def insert_sql(
        self,
        principal: Principal,
        producer_id: str | None,
        statements: ParsedInserts,
        options: InsertOptions,
    ) -> InsertResult:
        """Execute INSERT `statements` as one vector for each table.

        All tables are validated before any is written, so a permanent error stores nothing.
        """
        prepared_inserts, rejected = [], list(statements.rejected)
        for rows in statements.rows_by_table:
            try:
                prepared_insert = self.prepare_insert(principal, producer_id, rows.table, rows.payload, options)
            except PermanentError as error:
                raise _renumber_error(error, rows.row_numbers) from None
            prepared_inserts.append(prepared_insert)
            rejected += [_renumber_error(error, rows.row_numbers) for error in prepared_insert.validated.rejected]
        return InsertResult(self.write_inserts(prepared_inserts), sorted(rejected, key=lambda error: error.row or 0))

    def prepare_insert(
        self,
        principal: Principal,
        producer_id: str | None,
        table_name: str,
        tuples: Payload,
        options: InsertOptions,
    ) -> PreparedInsert:
        """Authorize and validate `tuples`, and check that the log has space. Nothing is written to the log."""
        producer = self._producer_service.resolve_producer(principal, producer_id, table_name)
        log, _view = self._authorizer.resolve_name(principal, table_name)
        idempotency_record = options.build_idempotency_record(producer.owner, producer.name)
        try:
            authorized_table = self._authorizer.authorize_insert(principal, table_name)
            log.check_not_quarantined()  # Before any other table of the request is written.
            validated, vector = self._vector_validator.validate_insert(
                producer, authorized_table, tuples, options.call_time, options.skips_invalid_rows
            )
            self._log_retention.enforce_size_limit(log)
        except RGMAError:
            # A retry of a stored insert must succeed even if a precondition, such as the declaration, no longer holds.
            if not (earlier_append := idempotency_record and log.find_append(idempotency_record)):
                raise
            log.wait_until_durable(earlier_append)
            return PreparedInsert(log, ValidationResult(pa.record_batch({}), []), vector=None)
        if not vector.row_count:
            return PreparedInsert(log, validated, vector=None)
        vector = replace(vector, idempotency_record=idempotency_record)
        return PreparedInsert(log, validated, vector, PRODUCER_KINDS[producer.kind].is_durable)

    def write_inserts(self, prepared_inserts: list[PreparedInsert]) -> int:
        """Write `prepared_inserts` in order with one sync, and return the total number of tuples.

        Raises `key_conflict`, before writing any, if one has the idempotency key of a different insert.
        """
        writes = [
            LogWrite(log, vector, memoryview(validated.batch.serialize()), waits_for_sync)
            for log, validated, vector, waits_for_sync in prepared_inserts
            if vector
        ]
        self._log_writer.write_request(writes)
        return sum(len(prepared_insert.validated.batch) for prepared_insert in prepared_inserts)

    def has_stored_insert(self, principal: Principal, table_name: str, options: InsertOptions) -> bool:
        """Return whether the principal's token producer has already stored an insert with the key in `options`."""
        producer = self._producer_service.ensure_token_producer(principal, table_name)
        if not (idempotency_record := options.build_idempotency_record(producer.owner, producer.name)):
            return False
        log, _view = self._authorizer.resolve_name(principal, table_name)
        return log.find_append(idempotency_record) is not None


def _renumber_error(error: PermanentError, row_numbers: Sequence[int]) -> PermanentError:
    """Convert `error.row` from an index in one table's rows to the row's number in the request."""
    if error.row is not None:
        error.row = row_numbers[error.row]
    return error
