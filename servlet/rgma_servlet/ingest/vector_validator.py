"""Validates an insert's tuples against their table, the publisher's row rule and the producer's declaration."""

import math
from collections.abc import Callable, Hashable
from copy import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError, format_value
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.ingest.declarations import DeclarationService
from rgma_servlet.model.tables import SERIES, Table
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer
from rgma_servlet.schema.insert_rules import check_tags
from rgma_servlet.sessions.instances import PRODUCER_KINDS, Producer
from rgma_servlet.sql.selection import Condition
from rgma_servlet.sql.value_tests import ValueTest
from rgma_servlet.validation.columns import RowErrors
from rgma_servlet.validation.vectors import (
    ColumnPayload,
    Payload,
    ValidationResult,
    ValidationRules,
    validate_vector,
)
from rgma_servlet.wal.records import Vector


class RowCheck(NamedTuple):
    """A row rule or a declared predicate. Its result for a row depends only on the values in `column_names`."""

    # Adds an error for each row of the batch that fails the check.
    apply: Callable[[pa.RecordBatch, RowErrors], None]
    column_names: tuple[str, ...]
    # Checks with equal keys accept the same rows.
    key: Hashable
    needs_duckdb: bool = False
    # If the check has an equivalent in Python.
    value_tests: list[ValueTest] | None = None


class InsertContract(NamedTuple):
    """What a producer's tuples for one table must satisfy, and how they are stored."""

    row_checks: list[RowCheck]
    # The header of their log records, with a `row_count` of 0.
    vector: Vector


class VectorValidator:
    """`max_clock_skew` is the number of seconds by which an RgmaTimestamp may be ahead of the servlet's clock."""

    def __init__(
        self, authorizer: Authorizer, declaration_service: DeclarationService, max_clock_skew: float, clock: Clock
    ) -> None:
        self._authorizer = authorizer
        self._declaration_service = declaration_service
        self._max_clock_skew = max_clock_skew
        self._clock = clock

    def validate_insert(
        self,
        producer: Producer,
        authorized_table: AuthorizedTable,
        tuples: Payload,
        call_time: int | None,
        skips_invalid_rows: bool,
    ) -> tuple[ValidationResult, Vector]:
        """Return the valid `tuples` as an Arrow batch, and the header of their log record.

        `call_time` is the default RgmaTimestamp in epoch microseconds, and None means now. Raises `not_declared`, or
        the error of the first invalid row unless `skips_invalid_rows` is set.
        """
        row_checks, vector = self.build_contract(producer, authorized_table)
        now, predicates = self._clock.now(), [row_check.apply for row_check in row_checks]
        default_timestamp = (call_time or now) if producer.auto_timestamp else None
        rules = ValidationRules(now, self._max_clock_skew, default_timestamp, skips_invalid_rows, predicates)
        validated = validate_vector(tuples, authorized_table.log.table.truncate_columns(vector.column_count), rules)
        return validated, replace(vector, row_count=len(validated.batch))

    def build_contract(self, producer: Producer, authorized_table: AuthorizedTable) -> InsertContract:
        """Raises `not_declared` if `producer` has not declared the table."""
        log = authorized_table.log
        table = log.table
        if (declaration := producer.declarations.get(table.id)) is None:
            reason = f"this producer has not declared {table.name}; call declare_table"
            raise PermanentError(ErrorCode.NOT_DECLARED, reason)
        self._declaration_service.ensure_coverage(log, producer, declaration)
        row_checks = self._build_row_rule_checks(producer.owner, authorized_table, table)
        if declaration.predicate and producer.tuple_checking:
            condition = self._declaration_service.compile_predicate(log, declaration.predicate)
            description = f"the declared predicate {declaration.predicate}"
            row_checks.append(_build_condition_check(description, ErrorCode.OUTSIDE_PREDICATE, condition))
        kind = PRODUCER_KINDS[producer.kind]
        vector = Vector(
            producer_id=int(producer.id, 16),
            row_count=0,
            column_count=len(table.columns),
            history=kind.history,
            latest=kind.latest and bool(table.key),
            history_retention=to_microseconds(declaration.history_retention) if declaration.history_retention else None,
            latest_retention=to_microseconds(declaration.latest_retention) if declaration.latest_retention else None,
            store=declaration.store,
        )
        return InsertContract(row_checks, vector)

    def validate_dry_run(
        self, principal: Principal, planned_table: Table, tuples: ColumnPayload
    ) -> list[PermanentError]:
        """Return the errors that `tuples` would have once the table is created or altered to be `planned_table`."""
        row_checks = []
        if planned_table.row_rule:
            authorized_table = self._authorizer.authorize_insert(principal, planned_table.name)
            row_checks = self._build_row_rule_checks(principal.name, authorized_table, planned_table)
        now = self._clock.now()
        rules = ValidationRules(now, self._max_clock_skew, now, True, [row_check.apply for row_check in row_checks])
        return validate_vector(tuples, planned_table, rules).rejected

    def _build_row_rule_checks(self, publisher: str, authorized_table: AuthorizedTable, table: Table) -> list[RowCheck]:
        if not (row_filter := self._authorizer.get_row_filter(authorized_table)):
            return []
        if authorized_table.suspension_reason:
            # Temporary, so that publishers keep their tuples until the table's owner has acted.
            raise TemporaryError(ErrorCode.GRANT_SUSPENDED, authorized_table.suspension_reason)
        description = f"what {publisher} may publish, {authorized_table.table.row_rule}"
        row_checks = [_build_condition_check(description, ErrorCode.FORBIDDEN, row_filter)]
        if tags := authorized_table.rule_tags:
            apply_check = partial(check_tags, table, tags)
            row_checks.append(RowCheck(apply_check, (SERIES.name, *tags), key=apply_check))
        return row_checks


def _build_condition_check(description: str, code: str, condition: Condition) -> RowCheck:
    apply_check = partial(_check_condition, description, code, condition)
    return RowCheck(
        apply_check, tuple(condition.column_names), condition, condition.needs_duckdb, condition.value_tests
    )


def _check_condition(
    description: str, code: str, condition: Condition, batch: pa.RecordBatch, row_errors: RowErrors
) -> None:
    """Add an error with `code` for each row that does not satisfy `condition`, which `description` names."""
    is_satisfied = _evaluate_condition(condition, batch, 0, row_errors)
    if is_satisfied.true_count == len(batch):
        return
    column_names = condition.column_names

    def describe_violation(row: int) -> str:
        if row in row_errors.by_row:
            return ""  # Only a row's first error is reported, and its values may not be printable.
        values = ", ".join(f"{name} is {format_value(batch[name][row].as_py())}" for name in column_names)
        return f"the tuple is outside {description:.300} ({values})"

    column = column_names[0] if len(column_names) == 1 else None
    row_errors.add_errors_where(pc.invert(is_satisfied.fill_null(False)), column, describe_violation, code)


def _evaluate_condition(condition: Condition, batch: pa.RecordBatch, first_row: int, row_errors: RowErrors) -> pa.Array:
    """Return a mask of the rows that satisfy `condition`.

    Rows on which its evaluation raises are found by bisection and added to `row_errors`, numbered from `first_row`.
    """
    try:
        return condition.evaluate(batch)
    except PermanentError as error:
        if len(batch) == 1:
            row_errors.add_error(first_row, None, f"in the declared predicate: {error.reason}", error.code)
            return pa.nulls(1, pa.bool_())
    middle = len(batch) // 2
    first_half = _evaluate_condition(condition, batch[:middle], first_row, row_errors)
    if not row_errors.skip_bad_rows and min(row_errors.by_row, default=math.inf) < first_row + middle:
        second_half = pa.nulls(len(batch) - middle, pa.bool_())  # Only the first error will be reported.
    else:
        second_half = _evaluate_condition(condition, batch[middle:], first_row + middle, row_errors)
    return pa.concat_arrays([first_half, second_half])
