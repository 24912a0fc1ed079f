"""Applies row rules and declared predicates to small inserts, without a call into Arrow for each of them."""

from collections import defaultdict
from collections.abc import Hashable

import msgspec

from rgma_servlet.ingest.insert_plans import InsertPlan
from rgma_servlet.ingest.vector_validator import RowCheck
from rgma_servlet.validation.columns import RowErrors
from rgma_servlet.validation.rows import Row, RowConverter

_MAX_CACHED_VALUES = 100_000
_MAX_CACHED_VALUE_BYTES = 256
_MAX_CHECKS_ON_LOOP = 16
_encode_values = msgspec.msgpack.Encoder().encode

# A check's key, and the encoded values that it reads from a row.
type _CheckedValues = tuple[Hashable, bytes]


class Evaluation(msgspec.Struct):
    """A check of the rows of one vector whose result is not cached."""

    row_check: RowCheck
    converter: RowConverter
    rows: dict[_CheckedValues, Row]
    # Cleared by `RowChecker.evaluate_checks` if a row fails.
    is_accepted: bool = True


class RowChecker:
    """Most rules read key columns, whose values recur, so accepted values are cached.

    The other rows of a group commit are evaluated together, as one Arrow batch for each check.
    """

    def __init__(self) -> None:
        self._accepted_values: set[_CheckedValues] = set()

    def list_evaluations(self, plan: InsertPlan, rows: list[Row]) -> list[Evaluation]:
        """Return what remains to be evaluated of the plan's checks on `rows`."""
        evaluations = []
        for row_check, get_values in plan.row_checks:
            unchecked_rows = {}
            for row in rows:
                if (values := (row_check.key, _encode_values(get_values(row)))) not in self._accepted_values:
                    unchecked_rows[values] = row
            if unchecked_rows:
                evaluations.append(Evaluation(row_check, plan.converter, unchecked_rows))
        return evaluations

    def evaluate_checks(self, evaluations: list[Evaluation]) -> bool:
        """Set `is_accepted` on each of `evaluations`, and return whether all are accepted."""
        groups: defaultdict[tuple[Hashable, RowConverter], list[Evaluation]] = defaultdict(list)
        for evaluation in evaluations:
            groups[evaluation.row_check.key, evaluation.converter].append(evaluation)
        for (_, converter), group in groups.items():
            row_owners = [evaluation for evaluation in group for _ in evaluation.rows]
            batch = converter.table.build_batch(row for evaluation in group for row in evaluation.rows.values())
            group[0].row_check.apply(batch, row_errors := RowErrors(skip_bad_rows=True))
            for row in row_errors.by_row:
                row_owners[row].is_accepted = False
        if len(self._accepted_values) > _MAX_CACHED_VALUES:
            self._accepted_values = set()
        accepted = [evaluation for evaluation in evaluations if evaluation.is_accepted]
        self._accepted_values.update(
            [
                values
                for evaluation in accepted
                for values in evaluation.rows
                if len(values[1]) <= _MAX_CACHED_VALUE_BYTES
            ]
        )
        return len(accepted) == len(evaluations)


def can_evaluate_on_loop(evaluations: list[Evaluation]) -> bool:
    """Return whether `evaluations` may run on the event loop."""
    distinct_checks = {evaluation.row_check.key: evaluation.row_check for evaluation in evaluations}.values()
    return len(distinct_checks) <= _MAX_CHECKS_ON_LOOP and not any(check.needs_duckdb for check in distinct_checks)
