"""Stores small, valid vectors from the event loop. Anything else is left to `InsertService`, which reports errors."""

from collections.abc import Sequence

from rgma_servlet.common.clock import Clock
from rgma_servlet.ingest.group_commit import GroupCommitter, OutcomeCallback, SmallInsert
from rgma_servlet.ingest.insert_plans import InsertPlan
from rgma_servlet.ingest.inserts import InsertOptions
from rgma_servlet.ingest.row_checks import RowChecker
from rgma_servlet.validation.vectors import ColumnPayload, RowPayload


class SmallInsertService:
    def __init__(self, row_checker: RowChecker, committer: GroupCommitter, clock: Clock) -> None:
        self._row_checker = row_checker
        self._committer = committer
        self._clock = clock

    def try_insert(
        self, plan: InsertPlan, tuples: ColumnPayload | RowPayload, options: InsertOptions, on_outcome: OutcomeCallback
    ) -> bool:
        """Submit `tuples` for the next group commit. Return False, with no effect, if they are invalid or too many."""
        given_rows = tuples.rows if type(tuples) is RowPayload else _transpose_columns(tuples)
        if len(given_rows) > plan.max_row_count or tuples.call_times is not None:
            return False
        now, producer = self._clock.now(), plan.producer
        default_timestamp = (options.call_time or now) if producer.auto_timestamp else None
        rows = plan.converter.convert_rows(tuples.names, given_rows, default_timestamp, now + plan.max_clock_skew)
        if not rows or (plan.value_tests and not plan.passes_value_tests(rows)):
            return False
        idempotency_record = options.build_idempotency_record(producer.owner, producer.name) if options.key else None
        evaluations = self._row_checker.list_evaluations(plan, rows) if plan.row_checks else ()
        writes = [plan.build_write(rows, idempotency_record)]
        self._committer.submit(SmallInsert(writes, evaluations, len(rows), len(options.body), on_outcome))
        return True


def _transpose_columns(tuples: ColumnPayload | RowPayload) -> Sequence[object]:
    """Return the rows, or none if validating a column needs Arrow."""
    assert isinstance(tuples, ColumnPayload)
    return list(zip(*tuples.values, strict=True)) if all(type(values) is list for values in tuples.values) else ()
