"""Stores small requests of valid lines from the event loop. Anything else is left to `AgentWriter`."""

import asyncio
from array import array
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import batched
from typing import cast

import msgspec
from msgspec.structs import replace

from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.ingest.agents import line_syntax
from rgma_servlet.ingest.agents.naming import derive_table_name
from rgma_servlet.ingest.agents.point_index import PendingWrite, PointIndex, TableMarks
from rgma_servlet.ingest.agents.retries import BlockingTableTracker
from rgma_servlet.ingest.agents.series_cache import ConvertedLines, Line, SeriesCache, TableSeries
from rgma_servlet.ingest.group_commit import GroupCommitter, Outcome, OutcomeCallback, SmallInsert
from rgma_servlet.ingest.insert_plans import InsertPlan, InsertPlanner
from rgma_servlet.ingest.row_checks import Evaluation, RowChecker
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.table_log import LogWrite

# The vectorised parser's fixed cost for a measurement equals that of converting about this many lines one by one.
_MAX_LINES_PER_MEASUREMENT = 500
# In one request, counting omitted columns.
_MAX_VALUES = 1 << 18
# Other requests get the event loop after this many lines.
_LINES_PER_SLICE = 128
_MAX_CACHED_DESTINATIONS = 50_000
_COMMENT_START = ord("#")


class _Destination(msgspec.Struct):
    """What a principal's lines of one measurement share, for as long as its plan is valid."""

    plan: InsertPlan
    series: TableSeries
    marks: TableMarks


class LineBatch(msgspec.Struct):
    """What the requests share that one principal has sent at the same time, with the same precision."""

    principal: Principal
    precision: str
    # Those that have been checked for this batch, by masked measurement.
    destinations: dict[bytes, _Destination]


class SmallLineWriter:
    """Its methods submit a request's new lines for the next group commit, or return False with no effect."""

    def __init__(
        self,
        planner: InsertPlanner,
        row_checker: RowChecker,
        committer: GroupCommitter,
        point_index: PointIndex,
        blocking_tables: BlockingTableTracker,
        clock: Clock,
    ) -> None:
        self._planner = planner
        self._row_checker = row_checker
        self._committer = committer
        self._point_index = point_index
        self._blocking_tables = blocking_tables
        self._clock = clock
        self._series_cache = SeriesCache(clock)
        # By principal and masked measurement.
        self._destinations: dict[tuple[Principal, bytes], _Destination] = {}

    def start_batch(self, principal: Principal, precision: str) -> LineBatch:
        return LineBatch(principal, precision, {})

    def try_write_now(self, batch: LineBatch, body: bytes, on_outcome: OutcomeCallback) -> bool:
        """As `try_write`, for a short request whose destinations are cached."""
        if body.count(b"\n") > _LINES_PER_SLICE:
            return False
        unit, vectors = line_syntax.PRECISIONS[batch.precision], []
        for measurement, lines in _group_lines(body).items():
            destination = batch.destinations.get(measurement) or self._renew_destination(batch, measurement)
            converted = ConvertedLines([], [], {})
            if not (destination and destination.series.convert_lines(lines, unit, converted)):
                return False
            vectors.append((destination, converted))
        return self._try_submit(vectors, len(body), on_outcome)

    async def try_write(self, principal: Principal, precision: str, body: bytes, on_outcome: OutcomeCallback) -> bool:
        unit, lines_by_measurement = line_syntax.PRECISIONS[precision], _group_lines(body)
        if not (destinations := await self._build_destinations(principal, lines_by_measurement)):
            return False
        vectors, slice_line_count, value_count = [], 0, 0
        for destination, lines in zip(destinations, lines_by_measurement.values(), strict=True):
            if (value_count := value_count + len(lines) * destination.plan.vector.column_count) > _MAX_VALUES:
                return False
            converted = ConvertedLines([], [], {})
            for lines_slice in batched(lines, _LINES_PER_SLICE, strict=False):
                if (slice_line_count := slice_line_count + len(lines_slice)) > _LINES_PER_SLICE:
                    await asyncio.sleep(0)
                    slice_line_count = len(lines_slice)
                if not destination.series.convert_lines(lines_slice, unit, converted):
                    return False
            vectors.append((destination, converted))
        return self._try_submit(vectors, len(body), on_outcome)

    def _renew_destination(self, batch: LineBatch, measurement: bytes) -> _Destination | None:
        destination = self._destinations.get((batch.principal, measurement))
        if not (destination and self._planner.renew_plan(destination.plan)):
            return None
        batch.destinations[measurement] = destination
        return destination

    async def _build_destinations(
        self, principal: Principal, masked_measurements: Iterable[bytes]
    ) -> list[_Destination] | None:
        table_names = {masked: _decode_table_name(masked) for masked in masked_measurements}
        # The escaped spelling of such a measurement would be a second group, which would reorder a series' lines.
        if any(b"=" in masked for masked in table_names):
            return None
        if not (plans := await self._planner.ensure_plans(principal, None, table_names.values())):
            return None
        if len(self._destinations) > _MAX_CACHED_DESTINATIONS:
            self._destinations = {}
        destinations = []
        for masked, table_name in table_names.items():
            plan = plans[table_name]
            self._destinations[principal, masked] = destination = _Destination(
                replace(plan, vector=replace(plan.vector, nanoseconds=b"")),
                self._series_cache.get_table_series(plan.converter),
                self._point_index.get_table_marks(plan.log),
            )
            destinations.append(destination)
        return destinations

    def _try_submit(
        self, vectors: list[tuple[_Destination, ConvertedLines]], body_size: int, on_outcome: OutcomeCallback
    ) -> bool:
        summaries, now = [], self._clock.now()
        evaluations: list[Evaluation] = []
        for destination, converted in vectors:
            plan, rows = destination.plan, converted.rows
            default_timestamp = now if plan.producer.auto_timestamp else None
            missing_count = plan.converter.complete_rows(rows, default_timestamp, now + plan.max_clock_skew)
            if missing_count is None or (plan.value_tests and not plan.passes_value_tests(rows)):
                return False
            if plan.row_checks:
                evaluations += self._row_checker.list_evaluations(plan, rows)
            seed = plan.vector.producer_id ^ plan.log.other_write_count
            summaries.append((destination.marks, seed, converted.summaries))
        if not (vectors and (pending_write := self._point_index.try_start_write(summaries))):
            return False
        writes, line_count, resent_rows = [], 0, pending_write.resent_rows
        for index, (destination, converted) in enumerate(vectors):
            if index in resent_rows:
                converted = converted.drop_rows(resent_rows[index])
            if converted.rows:
                writes.append(_build_write(destination.plan, converted))
                line_count += len(converted.rows)
        on_outcome = partial(self._finish_write, pending_write, writes, on_outcome)
        if writes:
            self._committer.submit(SmallInsert(writes, evaluations, line_count, body_size, on_outcome))
        else:
            on_outcome(0)
        return True

    def _finish_write(
        self, pending_write: PendingWrite, writes: list[LogWrite], on_outcome: OutcomeCallback, outcome: Outcome
    ) -> None:
        self._point_index.finish_write(pending_write, is_durable := isinstance(outcome, int))
        if is_durable and self._blocking_tables.has_errors():
            for write in writes:
                self._blocking_tables.record_success(write.log.table.name)
        on_outcome(outcome)


def _build_write(plan: InsertPlan, converted: ConvertedLines) -> LogWrite:
    write = plan.build_write(converted.rows, None)
    if converted.nanoseconds:
        nanoseconds = array("H", [converted.nanoseconds.get(row, 0) for row in range(len(converted.rows))])
        write.content = replace(cast(Vector, write.content), nanoseconds=nanoseconds.tobytes())
    return write


def _group_lines(body: bytes) -> dict[bytes, list[Line]]:
    """Split each line into its sections, and group the lines by their masked measurement.

    Return none if a line is malformed, or if there are so many that the vectorised parser is faster.
    """
    lines_by_measurement: dict[bytes, list[Line]] = {}
    texts = line_syntax.mask_separators(body).split(b"\n")
    for text in filter(None, texts):
        if (text := text.strip(b" \t\r")) and text[0] != _COMMENT_START:
            if not 2 <= len(line := text.split(b" ")) <= 3:
                return {}
            lines_by_measurement.setdefault(line[0].partition(b",")[0], []).append(line)
    return lines_by_measurement if len(texts) <= _MAX_LINES_PER_MEASUREMENT * len(lines_by_measurement) else {}


@lru_cache(maxsize=4096)
def _decode_table_name(masked_measurement: bytes) -> str:
    return derive_table_name(line_syntax.unmask_text(masked_measurement.replace(line_syntax.QUOTE_MARKER, b"")))
