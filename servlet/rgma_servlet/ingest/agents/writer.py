"""Stores an agent's points through the insert path. A point that is rejected does not affect the others."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_hexdigest

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.catalog import Replica
from rgma_servlet.ingest.agents.column_mapper import AgentColumnMapper, TablePlan
from rgma_servlet.ingest.agents.column_mapping import arrange_points
from rgma_servlet.ingest.agents.deduplication import LineDeduplicator
from rgma_servlet.ingest.agents.dropped_points import DroppedPoints, DroppedPointsTracker
from rgma_servlet.ingest.agents.naming import derive_table_name
from rgma_servlet.ingest.agents.points import ParsedRequest, Points, Rejection, build_mask
from rgma_servlet.ingest.agents.retries import MAX_BLOCKING_SECONDS, BlockingTableTracker, RetryDetector, WriteIdentity
from rgma_servlet.ingest.inserts import InsertOptions, InsertService, PreparedInsert
from rgma_servlet.ingest.producers import ProducerService
from rgma_servlet.model.tables import Table

# These errors apply to the whole request. After too_large, Telegraf splits the batch.
_REQUEST_ERROR_CODES = (ErrorCode.TOO_LARGE, ErrorCode.BUSY, ErrorCode.STOPPING)


class WriteResult(NamedTuple):
    # The points that are stored, by this request or by an earlier attempt.
    point_count: int
    rejections: list[Rejection]


@dataclass
class _TableWrite:
    """One measurement's points in a request."""

    points: Points
    # Only for remote write, like `is_duplicate`.
    identity: WriteIdentity | None = None
    # By row.
    errors: dict[int, RGMAError] = field(default_factory=dict)
    # A mask of the rows that an earlier attempt stored.
    is_duplicate: pa.Array | None = None
    prepared_insert: PreparedInsert | None = None

    @property
    def table_name(self) -> str:
        return derive_table_name(self.points.name)

    @property
    def accepted_count(self) -> int:
        return len(self.points.series) - len(self.errors)

    def build_accepted_mask(self) -> pa.Array:
        is_valid = pc.invert(build_mask(len(self.points.series), list(self.errors)))
        return is_valid if self.is_duplicate is None else pc.or_(is_valid, self.is_duplicate)

    def build_pending_mask(self) -> pa.Array | None:
        """Return a mask of the rows that remain to be stored. None means all rows."""
        if self.is_duplicate is not None:
            return pc.and_not(self.build_accepted_mask(), self.is_duplicate)
        return self.build_accepted_mask() if self.errors else None

    def list_rejections(self) -> list[Rejection]:
        """Return a rejection for each error code, whose error names the series of its first row."""
        rejections = {}
        point_counts = Counter(error.code for error in self.errors.values())
        for row, error in sorted(self.errors.items()):
            if error.code not in rejections:
                column = f"{error.column}: " if error.column else ""
                reason = f"{self.points.series[row].as_py():.200}: {column}{error.reason}"
                series_error = type(error)(error.code, reason)
                rejections[error.code] = Rejection(self.points.name, point_counts[error.code], series_error)
        return list(rejections.values())


class AgentWriter:
    def __init__(
        self,
        column_mapper: AgentColumnMapper,
        retry_detector: RetryDetector,
        deduplicator: LineDeduplicator,
        producer_service: ProducerService,
        insert_service: InsertService,
        dropped_points: DroppedPointsTracker,
        blocking_tables: BlockingTableTracker,
        replica: Replica,
    ) -> None:
        self._column_mapper = column_mapper
        self._retry_detector = retry_detector
        self._deduplicator = deduplicator
        self._producer_service = producer_service
        self._insert_service = insert_service
        self._dropped_points = dropped_points
        self._replica = replica
        self._blocking_tables = blocking_tables

    def get_dropped_points(self) -> list[DroppedPoints]:
        """Return a bounded list of the points that were not stored, by table and user, most recent drop first."""
        return self._dropped_points.get_records()

    def write_lines(self, principal: Principal, parsed: ParsedRequest, is_atomic: bool) -> WriteResult:
        """Store every valid line that changes its point, or with `is_atomic` none unless all are valid.

        After a `TemporaryError` the agent must resend the request. No line is then stored, unless a log write failed.
        """
        writes = [] if is_atomic and parsed.rejections else self._prepare_writes(principal, parsed.points, None)
        with self._deduplicator.lock_tables(write.prepared_insert.log for write in writes if write.prepared_insert):
            writes = [self._drop_duplicates(principal, write) for write in writes]
            return self._commit_writes(principal, parsed, writes, is_atomic)

    def write_points(self, principal: Principal, parsed: ParsedRequest, request: bytes) -> WriteResult:
        """As `write_lines`, for an agent that resends a request unchanged. `request` identifies a retry."""
        writes = self._prepare_writes(principal, parsed.points, xxh3_128_hexdigest(request))
        return self._commit_writes(principal, parsed, writes, is_atomic=False)

    def _drop_duplicates(self, principal: Principal, write: _TableWrite) -> _TableWrite:
        if write.prepared_insert:
            points = write.points.filter_rows(write.build_accepted_mask()) if write.errors else write.points
            try:
                write.prepared_insert = self._deduplicator.drop_duplicates(principal, points, write.prepared_insert)
            except RGMAError as error:  # The lines are valid, so the agent must keep them.
                return _reject_points(write.points, TemporaryError(error.code, error.reason))
        return write

    def _commit_writes(
        self, principal: Principal, parsed: ParsedRequest, writes: list[_TableWrite], is_atomic: bool
    ) -> WriteResult:
        rejections = parsed.rejections + [rejection for write in writes for rejection in write.list_rejections()]
        if is_atomic and rejections:
            if isinstance(error := rejections[0].error, TemporaryError):
                raise error
            unstored_points = [Rejection(points.name, len(points.series), error) for points in parsed.points]
            rejections = parsed.rejections + unstored_points
            self._record_drops(principal, rejections)
            return WriteResult(0, rejections)
        # Nothing is stored before a retry, which would repeat the lines that have no timestamp.
        if retryable_error := self._find_retryable_error(writes, rejections):
            raise retryable_error
        self._store_writes(writes)
        self._record_drops(principal, rejections)
        return WriteResult(sum(write.accepted_count for write in writes), rejections)

    def _prepare_writes(
        self, principal: Principal, measurements: list[Points], digest: str | None
    ) -> list[_TableWrite]:
        version = self._replica.applied_version
        writes = self._map_and_validate(principal, measurements, digest)
        # A grant may be newer than this site's catalog, and the agent will not resend a rejected point.
        is_forbidden = any(error.code == ErrorCode.FORBIDDEN for write in writes for error in write.errors.values())
        can_be_stale = is_forbidden and self._replica.has_remote_primary
        if can_be_stale and self._replica.try_refresh() and self._replica.applied_version != version:
            return self._map_and_validate(principal, measurements, digest)
        return writes

    def _map_and_validate(
        self, principal: Principal, measurements: list[Points], digest: str | None
    ) -> list[_TableWrite]:
        plans = list(zip(measurements, self._column_mapper.map_keys(principal, measurements), strict=True))
        table_names = [
            plan.table.name
            for points, plan in plans
            if isinstance(plan, TablePlan) and len(plan.errors) < len(points.series)
        ]
        self._producer_service.try_declare_token_tables(principal, table_names)
        return [self._prepare_write(principal, points, plan, digest) for points, plan in plans]

    def _prepare_write(
        self, principal: Principal, points: Points, plan: TablePlan | RGMAError, digest: str | None
    ) -> _TableWrite:
        if isinstance(plan, RGMAError):
            return _reject_points(points, plan)
        write = _TableWrite(points, errors=plan.errors)
        try:
            self._validate_points(principal, write, plan.table, digest)
        except RGMAError as error:
            return _reject_points(points, error)
        return write

    def _validate_points(self, principal: Principal, write: _TableWrite, table: Table, digest: str | None) -> None:
        """Set the other attributes of `write` from its `points` and `errors`. `digest` identifies a retry, if given."""
        points, name = write.points, write.table_name
        if not write.accepted_count:
            return
        if digest:
            write.identity = self._retry_detector.identify_write(principal, name, digest + points.name)
            write.is_duplicate = self._retry_detector.find_stored_rows(write.identity)
        while True:  # The idempotency key depends on the rows, so they are prepared again without the invalid ones.
            is_pending = write.build_pending_mask()
            if is_pending is not None and not is_pending.true_count:
                return
            columns, errors = arrange_points(points if is_pending is None else points.filter_rows(is_pending), table)
            if not errors:
                options = InsertOptions(b"", skips_invalid_rows=True)
                if write.identity:
                    options = self._retry_detector.build_insert_options(principal, write.identity, points, is_pending)
                prepared_insert = self._insert_service.prepare_insert(principal, None, name, columns, options)
                if not (errors := {error.row or 0: error for error in prepared_insert.validated.rejected}):
                    write.prepared_insert = prepared_insert
                    return
            rows = range(len(points.series)) if is_pending is None else pc.indices_nonzero(is_pending).to_pylist()
            write.errors |= {rows[index]: error for index, error in errors.items()}

    def _find_retryable_error(self, writes: list[_TableWrite], rejections: list[Rejection]) -> RGMAError | None:
        """Return the error for which the agent must resend the request, if there is one.

        An agent resends its oldest batch until it succeeds. A table that has delayed other points for
        `MAX_BLOCKING_SECONDS` therefore has its own points dropped.
        """
        errors = {
            derive_table_name(rejection.name).lower(): rejection.error
            for rejection in rejections
            if isinstance(rejection.error, TemporaryError)
        }
        for write in writes:
            if write.prepared_insert and write.table_name.lower() not in errors:
                self._blocking_tables.record_success(write.table_name)
        if errors and any(write.accepted_count for write in writes):
            errors = {
                name: error
                for name, error in errors.items()
                if self._blocking_tables.record_error(name) < MAX_BLOCKING_SECONDS
            }
        return next(iter(errors.values()), None)

    def _store_writes(self, writes: list[_TableWrite]) -> None:
        try:
            self._insert_service.write_inserts([write.prepared_insert for write in writes if write.prepared_insert])
        except PermanentError as error:  # A table has just been dropped, and the retry creates it again.
            raise TemporaryError(error.code, error.reason) from None
        for write in writes:
            if write.identity and (write.errors or write.is_duplicate is not None):
                self._retry_detector.record_stored_rows(write.identity, write.build_accepted_mask())

    def _record_drops(self, principal: Principal, rejections: Iterable[Rejection]) -> None:
        for name, point_count, error in rejections:
            self._dropped_points.record_drop(derive_table_name(name), principal.name, point_count, error)


def _reject_points(points: Points, error: RGMAError) -> _TableWrite:
    """Return a write in which every point has `error`, or raise `error` if it applies to the whole request."""
    if error.code in _REQUEST_ERROR_CODES:
        raise error
    return _TableWrite(points, errors=dict.fromkeys(range(len(points.series)), error))
