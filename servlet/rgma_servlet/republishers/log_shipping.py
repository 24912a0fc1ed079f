"""Log shipping: serves the local logs to republishers at other sites, filtered and pre-aggregated locally."""

from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from rgma.codec import arrow
from rgma.cursor import Position
from rgma.error_codes import ErrorCode
from rgma.errors import GapError
from rgma_servlet.common.notifications import wait_for_condition
from rgma_servlet.grid.rpc_messages import BackfillRequest, LogShippingRequest
from rgma_servlet.model.republishers import ARCHIVER, ROLLUP, RepublisherDefinition
from rgma_servlet.republishers.backfill import read_local_batch
from rgma_servlet.republishers.definitions import DefinitionBuilder
from rgma_servlet.republishers.log_reader import LogReader, combine_masks
from rgma_servlet.republishers.open_windows import aggregate_tuples
from rgma_servlet.republishers.remote_republishers import RemoteRepublishers
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sql.rollups import CompiledRollup
from rgma_servlet.store import apply_records
from rgma_servlet.store.applier import read_batch
from rgma_servlet.store.segment_store import Store
from rgma_servlet.streaming.stream_limiter import StreamLimiter
from rgma_servlet.wal.records import Cleanup, LogEntry, LostRecord
from rgma_servlet.wal.spans import Span
from rgma_servlet.wal.table_log import TableLog

_BATCH_BYTES = 16 << 20


class ShippingRead(NamedTuple):
    reader: LogReader
    has_row_rule: bool
    start_record: int
    # The number of requested records before `start_record`, which have been trimmed.
    trimmed_count: int


class LogShipper:
    """Serves `/site/feed` and `/site/backfill`."""

    def __init__(
        self,
        republishers: RemoteRepublishers,
        schema: SchemaManager,
        definition_builder: DefinitionBuilder,
        stream_limiter: StreamLimiter,
        store: Store,
    ) -> None:
        self._republishers = republishers
        self._schema = schema
        self._definition_builder = definition_builder
        self._stream_limiter = stream_limiter
        self._store = store
        self._get_plan = lru_cache(maxsize=256)(self._compile_plan)

    def begin_read(self, request: LogShippingRequest) -> ShippingRead:
        """Authorize the republisher, record its committed position, and find the record at which it continues."""
        reader = self._republishers.get_reader(request.republisher_id)
        log, authorized_table = reader.source, reader.authorize_source()
        log.sync()
        requested_record = (
            self._republishers.find_start_record(reader, request.from_log_start)
            if request.position is None
            else _find_resume_record(log, Position(*request.position))
        )
        start_record = max(requested_record, log.segments.first)
        committed_record = start_record if request.resume_record is None else min(start_record, request.resume_record)
        self._republishers.set_committed_record(request.republisher_id, committed_record)
        has_row_rule = authorized_table.table.row_rule is not None
        return ShippingRead(reader, has_row_rule, start_record, start_record - requested_record)

    async def wait_for_records(self, read: ShippingRead, timeout: float) -> int:
        """Wait up to `timeout` seconds for records from `read.start_record` on, and return the end of the log."""
        log = read.reader.source

        def has_records() -> bool:
            self._stream_limiter.check_running()
            log.check_available()
            return log.end > read.start_record

        with self._stream_limiter.acquire_slot():
            await wait_for_condition(log.wakeup_listeners, has_records, timeout)
        return log.end

    def ship_records(self, request: LogShippingRequest) -> dict[str, Any]:
        """Return the next batch: its record groups ("runs"), the "position" after them and the "lost" record count."""
        reader, has_row_rule, start_record, trimmed_count = self.begin_read(request)
        log = reader.source
        with reader.delete_lock:
            entries = read_batch(log, start_record, _BATCH_BYTES)[0] if request.position else []
        groups = [self._encode_group(reader, group) for group in apply_records.group_records(entries, log.table)]
        next_record = start_record + len(entries)
        return {
            "runs": list(filter(None, groups)),
            "position": log.get_position(next_record),
            "end": log.end,
            "lag": log.get_lag(next_record)["lag"],
            "lost": trimmed_count + sum(isinstance(entry.content, LostRecord) for entry in entries),
            "epochs": log.segments.lineage.epoch_ids,
            "is_ruled": has_row_rule,
        }

    def read_backfill(self, request: BackfillRequest) -> tuple[bytes | None, int, int | None]:
        """Return a `BackfillBatch`, with its tuples as an Arrow stream."""
        reader = self._republishers.get_reader(request.republisher_id)
        batch = read_local_batch(reader, self._store, request.start_record, request.end_record)
        ipc_stream = arrow.to_ipc(batch.tuples, compressed=True) if batch.tuples else None
        return ipc_stream, batch.next_record, batch.trimmed_until

    def _encode_group(self, reader: LogReader, group: Span | LogEntry) -> dict[str, Any] | None:
        if isinstance(group, Span):
            tuples = self._prepare_tuples(reader, group)
            return {"tuples": arrow.to_ipc(tuples, compressed=True)} if tuples and len(tuples) else None
        if not isinstance(cleanup := group.content, Cleanup):
            return None
        deletion = reader.get_deletion_at(group.number)
        since, until = (deletion.since, deletion.until) if deletion else (None, None)
        return {"removal": Cleanup(cleanup.producer_ids, cleanup.condition, None, since, until), "time": group.time}

    def _prepare_tuples(self, reader: LogReader, span: Span) -> pa.Table | None:
        """Return aggregate states for a roll-up, and tuples otherwise.

        Of a tuple that the republisher does not select or may not read, at most the key and the times are sent.
        """
        definition = reader.definition
        if definition.type == ROLLUP:
            plan = self._get_plan(self._schema.version, definition)
            selection_mask = reader.compute_selection_mask(span.tuples, plan.condition)
            mask = combine_masks(selection_mask, reader.compute_undeleted_mask(span))
            tuples = span.tuples if mask is None else span.tuples.filter(mask)
            return aggregate_tuples(self._store, plan, pa.table(tuples))
        if definition.type == ARCHIVER and not definition.is_stream_stored:
            return None
        return reader.select_tuples(span)

    def _compile_plan(self, _schema_version: int, definition: RepublisherDefinition) -> CompiledRollup:
        return self._definition_builder.compile_rollup_definition(definition)


def _find_resume_record(log: TableLog, position: Position) -> int:
    """Return the record to resume from. After a restore the republisher may be ahead, and resumes at the fork."""
    fork_record = log.segments.lineage.get_epoch_end(position.epoch, log.end)
    if position.log != log.segments.id or fork_record is None:
        raise GapError(ErrorCode.GAP, f"the republisher has read another copy of the log of {log.table.name}")
    return min(position.record, fork_record)
