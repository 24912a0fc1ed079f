"""Creates the tables, columns and key mappings that an agent's points need."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma_servlet.auth.principal import CREATOR, Principal
from rgma_servlet.catalog import Replica
from rgma_servlet.ingest.agents.column_mapping import (
    RowGroup,
    add_keys,
    arrange_points,
    group_unmapped_rows,
    sort_new_columns,
)
from rgma_servlet.ingest.agents.naming import derive_table_name
from rgma_servlet.ingest.agents.points import Points, build_mask
from rgma_servlet.ingest.vector_validator import VectorValidator
from rgma_servlet.model.tables import SERIES, Table
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.ddl import DdlService
from rgma_servlet.schema.manager import SchemaManager, TableEdit
from rgma_servlet.sql.ddl_parser import check_name

log = logging.getLogger(__name__)

# Bounds the time for which one commit holds the schema's lock and the store's.
_MAX_TABLES_PER_COMMIT = 100
# After this many iterations, `_plan_table` no longer reconsiders points that another invalid point displaced.
_MAX_EXACT_ITERATIONS = 8


class TablePlan(NamedTuple):
    # Has a column for every key of the points that are not in `errors`.
    table: Table
    # By row.
    errors: dict[int, RGMAError]


class _TableChange(NamedTuple):
    measurement_index: int
    edit: TableEdit


class AgentColumnMapper:
    def __init__(
        self,
        schema: SchemaManager,
        authorizer: Authorizer,
        ddl: DdlService,
        vector_validator: VectorValidator,
        replica: Replica,
    ) -> None:
        self._schema = schema
        self._authorizer = authorizer
        self._ddl = ddl
        self._vector_validator = vector_validator
        self._replica = replica

    def map_keys(self, principal: Principal, measurements: Sequence[Points]) -> list[TablePlan | RGMAError]:
        """Give every key of the valid points a column in its measurement's table, which is created if necessary.

        Return each measurement's plan, or the error that rejects all its points.
        """
        outcomes: dict[int, TablePlan | RGMAError] = {}
        pending_indexes = deque(range(len(measurements)))
        while pending_indexes:
            # By lower-case table name. A second measurement for a table is planned after the first is committed.
            changes: dict[str, _TableChange] = {}
            while pending_indexes and len(changes) < _MAX_TABLES_PER_COMMIT:
                points = measurements[index := pending_indexes[0]]
                if (name := derive_table_name(points.name)).lower() in changes:
                    break
                pending_indexes.popleft()
                outcomes[index], edit = self._try_plan_edit(principal, points, self._ddl.check_agent_keys)
                if edit:
                    changes[name.lower()] = _TableChange(index, edit)
            try:
                # Planned again if another request or site changed the table first.
                pending_indexes.extendleft(reversed(self._commit_changes(principal, list(changes.values()))))
            except RGMAError as error:
                # Points that fit the existing columns need not wait for the catalog.
                check_table = partial(self._reject_new_columns, error)
                for index, _ in changes.values():
                    outcomes[index], _ = self._try_plan_edit(principal, measurements[index], check_table)
        return [outcomes[index] for index in range(len(measurements))]

    def _try_plan_edit(
        self, principal: Principal, points: Points, check_table: Callable[[Principal, Table, Table], None]
    ) -> tuple[TablePlan | RGMAError, TableEdit | None]:
        """Return the outcome for `points`, and the edit that must be committed first, if there is one."""
        name = derive_table_name(points.name)
        # Read before the checks, so that the edit is out of date if the table or its grants change after them.
        stored = name_entry[0].table if (name_entry := self._schema.find_by_name(name)) else None
        try:
            base = self._authorizer.authorize_insert(principal, name).table if stored else _build_table(principal, name)
            if not (groups := group_unmapped_rows(points, base)):
                return TablePlan(base, {}), None
            plan = self._plan_table(principal, base, points, groups, partial(check_table, principal))
        except RGMAError as error:
            return error, None
        columns, agent_keys = plan.table.columns, plan.table.agent_keys
        if agent_keys == base.agent_keys:
            return plan, None
        if stored:
            return plan, TableEdit(stored, replace(stored, columns=columns, agent_keys=agent_keys))
        return plan, TableEdit(None, replace(plan.table, initial_column_count=len(columns), owner=principal.name))

    def _commit_changes(self, principal: Principal, changes: list[_TableChange]) -> list[int]:
        """Commit the edits of `changes` together. Return the measurement indexes of those that were out of date."""
        if not changes:
            return []
        # The agent would time out before a request to the registry did.
        if self._replica.has_remote_primary and not self._replica.is_connected:
            reason = "a new table or column needs the registry, which cannot be reached"
            raise TemporaryError(ErrorCode.NO_REGISTRY, reason)
        applied_edits = self._schema.apply_edits([change.edit for change in changes])
        for before, after in applied_edits:
            if before and after and after.columns != before.columns:
                log.info("%s added columns to %s", principal.name, before.name)
        return [index for index, edit in changes if edit not in applied_edits]

    def _reject_new_columns(self, error: RGMAError, principal: Principal, base: Table, planned: Table) -> None:
        self._ddl.check_agent_keys(principal, base, planned)
        if len(planned.columns) > len(base.columns):
            raise error

    def _plan_table(
        self,
        principal: Principal,
        base: Table,
        points: Points,
        groups: list[RowGroup],
        check_table: Callable[[Table, Table], None],
    ) -> TablePlan:
        """Plan the columns that `groups` add to `base`. `check_table(base, planned)` raises if they are not allowed.

        A column's name and type are permanent, so only the points that will be stored may determine them.
        """
        final_errors: dict[int, RGMAError] = {}
        for iteration in count():
            table, errors = _add_groups(base, groups, check_table)
            rows = sorted(row for group in groups for row in group.rows if row not in errors)
            if not (row_errors := self._validate_rows(principal, table, points, rows)):
                break
            if iteration < _MAX_EXACT_ITERATIONS:
                # A later group may be invalid only because this one took its column.
                first_group = next(group for group in groups if not row_errors.keys().isdisjoint(group.rows))
                final_errors |= {row: row_errors[row] for row in first_group.rows if row in row_errors}
            else:
                final_errors |= row_errors | errors
            groups = [
                RowGroup(group.keys, remaining_rows)
                for group in groups
                if (remaining_rows := [row for row in group.rows if row not in final_errors])
            ]
            groups.sort(key=lambda group: group.rows[0])
        return TablePlan(sort_new_columns(table, points, len(base.columns)), final_errors | errors)

    def _validate_rows(
        self, principal: Principal, table: Table, points: Points, rows: list[int]
    ) -> dict[int, RGMAError]:
        """Return the errors that the sorted `rows` of `points` would have in `table`."""
        if not rows:
            return {}
        columns, errors = arrange_points(points.filter_rows(build_mask(len(points.series), rows)), table)
        row_errors = self._vector_validator.validate_dry_run(principal, table, columns)
        errors = {error.row or 0: error for error in row_errors} | errors
        return {rows[index]: error for index, error in errors.items()}


def _build_table(principal: Principal, name: str) -> Table:
    """Return the initial definition of a new table, with id 0."""
    principal.require_role(CREATOR, "create tables")
    return Table(check_name(name, "table"), (SERIES,), (SERIES.name,), 1, merge_fields=True)


def _add_groups(base: Table, groups: list[RowGroup], check_table: Callable[[Table, Table], None]) -> TablePlan:
    """Add the keys of each group in turn, as if it were a request of its own."""
    table = base
    errors: dict[int, RGMAError] = {}
    for group in groups:
        try:
            planned = add_keys(table, group.keys, len(base.columns))
            check_table(base, planned)
            table = planned
        except RGMAError as error:
            errors |= dict.fromkeys(group.rows, error)
    return TablePlan(table, errors)
