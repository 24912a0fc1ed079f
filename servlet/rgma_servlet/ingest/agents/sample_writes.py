"""Stores valid remote write requests for existing columns as compact records. `AgentWriter` takes any other."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from rgma.errors import PermanentError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.ingest.agents import remote_write
from rgma_servlet.ingest.agents.naming import derive_table_name
from rgma_servlet.ingest.agents.remote_write import IrregularRequestError, Samples
from rgma_servlet.ingest.agents.retries import BlockingTableTracker, RetryDetector, WriteIdentity, get_record_builder
from rgma_servlet.ingest.agents.sample_scanner import scan_samples
from rgma_servlet.ingest.agents.series_encoder import CacheBudget, SeriesEncoder
from rgma_servlet.ingest.group_commit import GroupCommitter, Outcome, SmallInsert
from rgma_servlet.ingest.insert_plans import InsertPlan, InsertPlanner
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.validation.columns import RowErrors
from rgma_servlet.validation.values import ConversionError
from rgma_servlet.wal import samples as sample_body
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.spans import flatten_batch
from rgma_servlet.wal.table_log import LogWrite

# Prometheus's default of 2,000 samples takes about 300 KiB, and about two milliseconds.
_MAX_BYTES_ON_LOOP = 512 << 10
# Above this, one call into the protobuf runtime holds the GIL for more than 10 ms.
_MAX_BODY_BYTES = 8 << 20
# A smaller request is decoded in less time than it takes to pass its commit to a thread and back.
_MIN_OVERLAPPED_SAMPLES = 250
_BYTES_PER_DESTINATION = 4 << 10

type BlockingRunner = Callable[[Callable[[], Any]], Awaitable[Any]]


class _Destination(NamedTuple):
    """A principal's table, until its plan ends. The cached series have passed the plan's checks."""

    # As the request spells it, which is part of its idempotency key.
    name: str
    plan: InsertPlan
    encoder: SeriesEncoder
    # Whether a row rule or the predicate reads a column that the series does not determine.
    checks_each_sample: bool


class _PreparedWrite(NamedTuple):
    write: LogWrite
    non_finite_count: int


class SampleWriter:
    """`max_decoded_size` is in bytes, for the tuples of one request."""

    def __init__(
        self,
        planner: InsertPlanner,
        committer: GroupCommitter,
        log_writer: LogWriter,
        retry_detector: RetryDetector,
        blocking_tables: BlockingTableTracker,
        max_decoded_size: int,
        clock: Clock,
    ) -> None:
        self._planner = planner
        self._committer = committer
        self._log_writer = log_writer
        self._retry_detector = retry_detector
        self._blocking_tables = blocking_tables
        self._max_decoded_size = max_decoded_size
        self._clock = clock
        self._budget = CacheBudget()
        self._destinations: dict[tuple[Principal, str], _Destination] = {}

    async def try_write(self, principal: Principal, name: str, body: bytes, run_blocking: BlockingRunner) -> int | None:
        """Store the WriteRequest `body` in the table for `name`, and return how many values are NaN or infinite.

        Return None, with nothing stored, if it needs `AgentWriter`. After a `TemporaryError`, a retry is safe.
        """
        with suppress(ConversionError, PermanentError):
            if len(body) <= _MAX_BODY_BYTES and (destination := await self._ensure_destination(principal, name)):
                non_finite_count = await self._write_request(destination, body, run_blocking)
                self._blocking_tables.record_success(destination.plan.log.table.name)
                return non_finite_count
        return None

    async def _ensure_destination(self, principal: Principal, name: str) -> _Destination | None:
        table_name = derive_table_name(name)
        if not (plans := await self._planner.ensure_plans(principal, None, [table_name])):
            return None
        if self._budget.is_exhausted:
            self._budget, self._destinations = CacheBudget(), {}
        plan, destination = plans[table_name], self._destinations.get((principal, name))
        if destination is None or destination.plan is not plan:
            encoder = SeriesEncoder(plan.converter, self._budget)
            checked_names = {column_name.lower() for check in plan.all_checks for column_name in check.column_names}
            checks_each_sample = not checked_names.isdisjoint(map(str.lower, [*encoder.field_names, TIMESTAMP.name]))
            destination = self._destinations[principal, name] = _Destination(name, plan, encoder, checks_each_sample)
            self._budget.cached_bytes += _BYTES_PER_DESTINATION + len(name)
        return destination

    async def _write_request(self, destination: _Destination, body: bytes, run_blocking: BlockingRunner) -> int:
        write_on_thread = partial(self._write_on_thread, destination, body)
        with suppress(IrregularRequestError):
            if len(body) <= _MAX_BYTES_ON_LOOP and not any(check.needs_duckdb for check in destination.plan.all_checks):
                return await self._write_on_loop(destination, body)
            return int(await run_blocking(partial(write_on_thread, scan_samples)))
        split_samples = partial(remote_write.split_samples, max_size=self._max_decoded_size)
        return int(await run_blocking(partial(write_on_thread, split_samples)))

    async def _write_on_loop(self, destination: _Destination, body: bytes) -> int:
        samples = scan_samples(body)
        write, non_finite_count = self._prepare_write(destination, body, samples)
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        row_count = len(samples.label_sets)
        needs_thread = row_count >= _MIN_OVERLAPPED_SAMPLES
        self._committer.submit(SmallInsert([write], (), row_count, len(write.body), future.set_result, needs_thread))
        # At once, so that this shard sends its next request while the others' are decoded.
        self._committer.start_commit()
        if not isinstance(outcome := await asyncio.shield(future), int):
            raise outcome or ConversionError
        return non_finite_count

    def _write_on_thread(self, destination: _Destination, body: bytes, split: Callable[[bytes], Samples]) -> int:
        write, non_finite_count = self._prepare_write(destination, body, split(body))
        self._log_writer.write_request([write])
        return non_finite_count

    def _prepare_write(self, destination: _Destination, body: bytes, samples: Samples) -> _PreparedWrite:
        plan, encoder = destination.plan, destination.encoder
        has_null_values = not np.isfinite(samples.bits.view(np.float64)).all()
        is_too_late = samples.times.max() > self._clock.now() + plan.max_clock_skew
        if is_too_late or (has_null_values and encoder.value_column.is_required):
            raise ConversionError
        row_count, series = len(samples.bits), encoder.encode_series(samples.label_sets)
        decoded_size = sample_body.estimate_decoded_size(series.blocks, plan.vector.column_count)
        if decoded_size > self._max_decoded_size:
            raise ConversionError
        encoded_body = sample_body.encode_body(series.blocks, series.skipped_count, samples.bits, samples.times)
        if plan.all_checks and (series.new_series or destination.checks_each_sample):
            _check_rows(plan, row_count, encoded_body)
        encoder.cache_series(series)
        vector = replace(
            plan.vector, row_count=row_count, has_row_body=False, has_sample_body=True, decoded_size=decoded_size
        )
        write = LogWrite(plan.log, vector, encoded_body, plan.waits_for_sync)
        self._add_idempotency_records(write, destination, xxh3_128_hexdigest(body))
        if not has_null_values:
            return _PreparedWrite(write, 0)
        return _PreparedWrite(write, remote_write.count_non_finite(sample_body.decode_fields(pa.array(samples.bits))))

    def _add_idempotency_records(self, write: LogWrite, destination: _Destination, digest: str) -> None:
        """Give `write` the records that `AgentWriter` would, so that each detects retries of the other's requests."""
        detector, log, producer, name = self._retry_detector, write.log, destination.plan.producer, destination.name
        window, deletions = detector.get_window(), detector.try_find_last_deletion(log)
        if (
            deletions is None
            or WriteIdentity(producer.owner, log.table.id, deletions, digest + name) in detector.stored_masks
        ):
            raise ConversionError
        previous_record, record = (
            get_record_builder(producer.owner, producer.name, name, number, deletions)(digest)
            for number in (window - 1, window)
        )
        assert isinstance(write.content, Vector)
        write.content = replace(write.content, idempotency_record=record)
        # Read first: a concurrent attempt that this one does not see in `seen_requests` is appended after it.
        synced_end = log.segments.synced
        if detector.seen_requests.add_digest(digest, window) or detector.may_have_unseen_keys(log, window):
            write.earlier_records = [previous_record]
        else:
            write.first_possible_record = synced_end


def _check_rows(plan: InsertPlan, row_count: int, encoded_body: bytes) -> None:
    """Raise `ConversionError` if a sample fails the row rule or the predicate."""
    table, row_errors = plan.converter.table, RowErrors(skip_bad_rows=False)
    batch = flatten_batch(next(sample_body.decode_batches([(row_count, encoded_body)], table)), table)
    for check in plan.all_checks:
        check.apply(batch, row_errors)
    if row_errors.by_row:
        raise ConversionError
