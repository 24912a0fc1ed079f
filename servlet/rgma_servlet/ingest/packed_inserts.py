"""Stores valid vectors of packed columns without converting them. Anything else is left to `InsertService`."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rgma_servlet.common.clock import Clock
from rgma_servlet.common.request_memory import BYTES_PER_VALUE, MAX_EXPANSION, MAX_UNRESERVED_BYTES
from rgma_servlet.ingest.group_commit import GroupCommitter, OutcomeCallback, SmallInsert
from rgma_servlet.ingest.insert_plans import InsertPlan, InsertPlanner
from rgma_servlet.ingest.inserts import InsertOptions
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.validation.packed import PackedTuples, try_decode_packed, try_validate_packed
from rgma_servlet.wal.packed_bodies import encode_body
from rgma_servlet.wal.table_log import LogWrite

# Validating a larger body would hold the GIL for over 10 ms at a time.
MAX_BODY_BYTES = 8 << 20
# Validating and syncing this much takes about a millisecond.
MAX_LOOP_BODY_BYTES = 128 << 10
# A byte of a list can be a Python object, and takes this many times as long as a byte of a packed column.
_LIST_BYTE_COST = 4
_MAX_TESTED_VALUES = 64


class PackedInsertService:
    def __init__(self, planner: InsertPlanner, committer: GroupCommitter, log_writer: LogWriter, clock: Clock) -> None:
        self._planner = planner
        self._committer = committer
        self._log_writer = log_writer
        self._clock = clock

    def try_submit(self, plan: InsertPlan, options: InsertOptions, on_outcome: OutcomeCallback) -> bool:
        """On the event loop, submit the vector in `options.body` for the next group commit.

        Return False, with no effect, if it needs a thread or full validation.
        """
        if not (prepared := self._try_prepare_write(plan, options, MAX_LOOP_BODY_BYTES)):
            return False
        write, row_count = prepared
        self._committer.submit(SmallInsert([write], (), row_count, len(options.body), on_outcome))
        return True

    def try_insert(self, plan: InsertPlan, options: InsertOptions) -> int | None:
        """In a thread, store the vector in `options.body`, and return its row count.

        Return None, with no effect, if it needs full validation.
        """
        if not (
            self._planner.renew_plan(plan) and (prepared := self._try_prepare_write(plan, options, MAX_BODY_BYTES))
        ):
            return None
        write, row_count = prepared
        self._log_writer.write_request([write])
        return row_count

    def _try_prepare_write(
        self, plan: InsertPlan, options: InsertOptions, max_cost: int
    ) -> tuple[LogWrite, int] | None:
        """Return the write and its row count. `max_cost` limits the work, in bytes of packed columns."""
        body_size, table, producer = len(options.body), plan.converter.table, plan.producer
        if plan.row_checks or body_size > max_cost or not (vector := try_decode_packed(options.body)):
            return None
        if body_size + (_LIST_BYTE_COST - 1) * vector.list_size > max_cost:
            return None
        now = self._clock.now()
        default_timestamp = (options.call_time or now) if producer.auto_timestamp else None
        tuples = try_validate_packed(vector, table, default_timestamp, now + plan.max_clock_skew)
        if not tuples or not all(_passes_value_test(tuples, index, test) for index, test in plan.value_tests):
            return None
        fixed_size = tuples.row_count * len(table.published_columns) * BYTES_PER_VALUE
        if fixed_size > max(MAX_EXPANSION * body_size, MAX_UNRESERVED_BYTES):
            return None  # Full validation reserves memory for the NULLs.
        header = replace(
            plan.vector,
            row_count=tuples.row_count,
            idempotency_record=options.build_idempotency_record(producer.owner, producer.name),
            has_row_body=False,
            has_packed_body=True,
            decoded_size=fixed_size + sum(map(len, (*tuples.texts.values(), *tuples.lists.values()))),
        )
        return LogWrite(plan.log, header, encode_body(tuples, table), plan.waits_for_sync), tuples.row_count


def _passes_value_test(tuples: PackedTuples, index: int, test: Callable[[Any], bool]) -> bool:
    """Return True only for a text column with few distinct values, such as a producer's site, that all pass."""
    if (data := tuples.texts.get(index)) is None:
        return False
    distinct_values = set(data.decode().split("\0"))
    return len(distinct_values) <= _MAX_TESTED_VALUES and all(map(test, distinct_values))
