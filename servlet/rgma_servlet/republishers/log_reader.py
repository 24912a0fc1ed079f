"""A republisher's view of its source log, at its own site or a remote one, with its owner's privileges."""

import threading
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.model.republishers import ROLLUP, WATCH, RepublisherDefinition
from rgma_servlet.query.delete_filter import DeleteFilter
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer, get_owner_principal
from rgma_servlet.sql import regions
from rgma_servlet.sql.selection import Condition, wrap_in_try
from rgma_servlet.store import layout, rows
from rgma_servlet.store.layout import HISTORY, LATEST
from rgma_servlet.store.progress import Deletion
from rgma_servlet.wal.spans import Span
from rgma_servlet.wal.table_log import TableLog


def combine_masks(*masks: pa.Array | None) -> pa.Array | None:
    """Return the conjunction of the boolean `masks`, with NULL as false. None means that all rows are selected."""
    present_masks = [mask.fill_null(False) for mask in masks if mask is not None]
    return reduce(pc.and_, present_masks) if present_masks else None


class LogReader:
    """Filters the tuples of a source log by a republisher's condition, its owner's row rule, and DELETEs."""

    def __init__(
        self, definition: RepublisherDefinition, source: TableLog, authorizer: Authorizer, delete_filter: DeleteFilter
    ) -> None:
        # Replaced when the republisher is paused or resumed, or its options change.
        self.definition = definition
        self.source = source
        self._authorizer = authorizer
        self._delete_filter = delete_filter

    @property
    def owner(self) -> Principal:
        return get_owner_principal(self.definition)

    @property
    def has_latest_semantics(self) -> bool:
        """Whether an unselected tuple still replaces its key's previous tuple."""
        return self.definition.type == WATCH or (
            self.definition.type != ROLLUP and self.definition.options["kind"] == LATEST
        )

    @property
    def table_kind(self) -> str:
        return LATEST if self.has_latest_semantics else HISTORY

    @property
    def region(self) -> regions.Region:
        """The region of the source table that can affect the republisher's output."""
        region = self._authorizer.get_rule_region(self.source, self.definition.options.get("condition"))
        is_keyed = self.has_latest_semantics or self.definition.options.get("query") == LATEST
        return regions.project_region(region, self.source.table.key) if is_keyed else region

    @property
    def delete_lock(self) -> threading.Lock:
        """The lock that a DELETE holds from its last scan of the source log until its record is written."""
        return self._delete_filter.get_write_lock(self.source)

    def authorize_source(self) -> AuthorizedTable:
        """Return the source with the owner's row rule. Raises `PermanentError` if the owner can no longer read it."""
        authorized_table = self._authorizer.authorize_select(self.owner, self.definition.source)
        if authorized_table.log is not self.source:
            raise PermanentError(ErrorCode.UNKNOWN_TABLE, f"view {self.definition.source} has been dropped")
        return authorized_table

    def compile_condition(self, condition: str | None) -> Condition | None:
        return self._authorizer.get_rule_condition(self.source, condition)

    def compute_selection_mask(self, batch: pa.RecordBatch, condition: str | None) -> pa.Array | None:
        """Return the mask of the tuples that satisfy `condition` and the owner's row rule, or None for all tuples."""
        filters = self._authorizer.get_row_filter(self.authorize_source()), self.compile_condition(condition)
        return combine_masks(*(row_filter.evaluate(batch) for row_filter in filters if row_filter))

    def build_selection_sql(self, condition: str | None) -> str:
        """Return the SQL equivalent of `compute_selection_mask`."""
        conditions = filter(None, (self.authorize_source().table.row_rule, condition))
        return " AND ".join(map(wrap_in_try, conditions)) or "true"

    def compute_undeleted_mask(self, span: Span) -> pa.Array | None:
        return self._delete_filter.get_retained_mask(self.source, span)

    def get_deletion_at(self, record: int) -> Deletion | None:
        return self._delete_filter.get_deletion_at(self.source, record)

    def conform_to_schema(self, tuples: pa.Table) -> pa.Table:
        """Add NULL columns that a remote site's `tuples` lack, since schema changes reach sites at different times.

        Raises `TemporaryError` (`busy`) if `tuples` has a column that the local catalog lacks.
        """
        table = self.source.table
        if unknown_columns := {*tuples.column_names} - {*table.schema.names, *layout.BOOKKEEPING, layout.REMOVED}:
            reason = f"column {min(unknown_columns)} is not in this site's catalog replica yet"
            raise TemporaryError(ErrorCode.BUSY, reason)
        for column in table.columns:
            if column.name not in tuples.column_names:
                tuples = tuples.append_column(column.name, pa.nulls(len(tuples), column.arrow_type))
        return tuples.select([*table.schema.names, *layout.BOOKKEEPING, layout.REMOVED])

    def select_tuples(self, span: Span) -> pa.Table:
        """Return the tuples of `span` for an archiver or a watch, in stored form.

        Those that are unselected, hidden or deleted are omitted, or become tombstones under latest semantics.
        """
        table, is_watch = self.source.table, self.definition.type == WATCH
        tuples = rows.to_stored_form(span, table, self.table_kind, use_producer_retention=is_watch)
        condition = None if is_watch else self.definition.options["condition"]
        mask = combine_masks(self.compute_selection_mask(span.tuples, condition), self.compute_undeleted_mask(span))
        if mask is None:
            return tuples
        if self.has_latest_semantics:
            return rows.convert_to_tombstones(tuples, table, pc.invert(mask))
        return tuples.filter(mask)
