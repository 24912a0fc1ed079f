"""Table definitions: columns, primary key, retention, grants, views and republishers."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import pyarrow as pa

from rgma.codec.arrow import TYPES
from rgma.errors import PermanentError, format_value
from rgma.serialization import Key, from_dict, to_dict
from rgma_servlet.model.agent_keys import FIELD, AgentKey
from rgma_servlet.model.grants import Grant, View
from rgma_servlet.model.republishers import ROLLUP, RepublisherDefinition

RESERVED_PREFIX = "rgma"

# The kind of value that each SQL type holds.
VALUE_KINDS = {
    "INTEGER": "integer",
    "INT": "integer",
    "BIGINT": "integer",
    "REAL": "double",
    "FLOAT": "double",
    "DOUBLE": "double",
    "BOOLEAN": "boolean",
    "CHAR": "text",
    "VARCHAR": "text",
    "TEXT": "text",
    "DATE": "date",
    "TIME": "time",
    "TIMESTAMP": "timestamp",
}


def build_unknown_name_error(
    object_type: str, name: object, known_names: Iterable[str], location: str = ""
) -> PermanentError:
    """Return the error `unknown_{object_type}` for `name`, suggesting the closest of `known_names`."""
    name = name[:200] if isinstance(name, str) else format_value(name)
    spellings = {known_name.lower(): known_name for known_name in known_names}
    close_matches = difflib.get_close_matches(name.lower(), spellings, 1)
    hint = f"; did you mean {spellings[close_matches[0]]}?" if close_matches else ""
    return PermanentError(f"unknown_{object_type}", f"there is no {object_type} {name}{location}{hint}")


@dataclass(frozen=True)
class Column:
    name: Annotated[str, Key("name")]
    type: Annotated[str, Key("type")]
    length: Annotated[int | None, Key("length")] = None
    is_required: Annotated[bool, Key("required")] = False

    @cached_property
    def kind(self) -> str:
        return VALUE_KINDS[self.type]

    @property
    def arrow_type(self) -> pa.DataType:
        return TYPES[self.kind]

    @property
    def sql_type(self) -> str:
        return self.type if self.length is None else f"{self.type}({self.length})"


# An agent's measurement and tags, as text.
SERIES = Column("series", "TEXT", is_required=True)
TIMESTAMP = Column("RgmaTimestamp", "TIMESTAMP")
INSERT_TIME = Column("RgmaInsertTime", "TIMESTAMP")
PRODUCER = Column("RgmaProducer", "TEXT")
TUPLE_ID = Column("RgmaTupleId", "TEXT")
# The columns that `SELECT *` omits.
METADATA = (INSERT_TIME, PRODUCER, TUPLE_ID)


@dataclass(frozen=True)
class Table:
    """A table's definition. Columns are only appended, so a column count identifies an earlier version of the table."""

    name: Annotated[str, Key("name")]
    columns: Annotated[tuple[Column, ...], Key("columns")]
    key: Annotated[tuple[str, ...], Key("key")]
    # The number of columns at creation. A tuple may omit the later ones.
    initial_column_count: Annotated[int, Key("first_width")]
    # In seconds. None means unlimited.
    history_retention: Annotated[float | None, Key("history_retention")] = None
    latest_retention: Annotated[float | None, Key("latest_retention")] = None
    # Whether tuples with the same key and timestamp are parts of one point, whose values a latest query merges.
    merge_fields: Annotated[bool, Key("merge_fields")] = False
    # Assigned by the catalog and never reused: a table that is dropped and created again has a new id.
    id: Annotated[int, Key("id")] = 0
    # The user who created it. The registry's tables have no owner.
    owner: Annotated[str | None, Key("owner")] = None
    grants: Annotated[tuple[Grant, ...], Key("grants")] = ()
    views: Annotated[tuple[View, ...], Key("views")] = ()
    # ROLLUP or WATCH if the table is the output of its first republisher, which is then its only writer.
    generator_type: Annotated[str | None, Key("made_by")] = None
    # The roll-up or watch that generates this table, if any, and the table's archivers.
    republishers: Annotated[tuple[RepublisherDefinition, ...], Key("followers")] = ()
    # Set only on one principal's copy of the definition: the condition on the tuples that it may access.
    row_rule: Annotated[str | None, Key("rule")] = None
    agent_keys: Annotated[tuple[AgentKey, ...], Key("agent_keys")] = ()

    @cached_property
    def columns_by_agent_key(self) -> dict[tuple[str, str], str]:
        """Column names, by the role and name of an agent's key."""
        return {(key.role, key.name): key.column for key in self.agent_keys}

    @cached_property
    def tag_columns(self) -> frozenset[str]:
        """The names of the columns whose values, in an agent's points, are determined by the primary key `series`."""
        return frozenset(key.column for key in self.agent_keys if key.role != FIELD and self.has_series_key)

    @property
    def has_series_key(self) -> bool:
        return [name.lower() for name in self.key] == [SERIES.name]

    @property
    def generator(self) -> RepublisherDefinition | None:
        """The roll-up or watch whose output this table is, or None."""
        return self.republishers[0] if self.generator_type and self.republishers else None

    @property
    def is_revised(self) -> bool:
        """Whether a tuple replaces the one with the same key and timestamp."""
        return self.generator_type == ROLLUP

    def has_producer_archiver(self, site: str, store: str, table_kind: str | None = None) -> bool:
        """Return whether the producers of `site` have an archiver to the external `store`, of `table_kind` if given."""
        return any(
            republisher.options["store"] == store and table_kind in (None, republisher.options["kind"])
            for republisher in self.republishers
            if republisher.site == site and republisher.is_for_producers
        )

    @cached_property
    def published_columns(self) -> tuple[Column, ...]:
        """The columns that a publisher can set and `SELECT *` returns."""
        return (*self.columns, TIMESTAMP)

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([(column.name, column.arrow_type) for column in self.published_columns])

    @cached_property
    def _row_type(self) -> pa.DataType:
        return pa.struct(self.schema)

    def build_batch(self, rows: Iterable[Iterable[Any]]) -> pa.RecordBatch:
        """Return `rows`, which have a valid value for each published column, as a batch."""
        return pa.RecordBatch.from_struct_array(pa.array(list(map(tuple, rows)), self._row_type))

    @cached_property
    def _columns_by_name(self) -> dict[str, Column]:
        return {column.name.lower(): column for column in (*self.published_columns, *METADATA)}

    def get_column(self, name: object) -> Column:
        """Return the column `name`, in any case. Raises `PermanentError` (`unknown_column`) if there is none."""
        if isinstance(name, str) and (column := self._columns_by_name.get(name.lower())):
            return column
        known_names = (column.name for column in self._columns_by_name.values())
        raise build_unknown_name_error("column", name, known_names, f" in {self.name}")

    def truncate_columns(self, column_count: int) -> Table:
        """Return the definition with only its first `column_count` columns."""
        return self if column_count == len(self.columns) else replace(self, columns=self.columns[:column_count])

    def to_dict(self) -> dict[str, Any]:
        return to_dict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Table:
        return from_dict(cls, fields)
