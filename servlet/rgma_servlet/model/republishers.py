"""The catalog's definitions of republishers (archivers, roll-ups and watches), which read a table's log."""

from dataclasses import dataclass
from typing import Annotated, Any

from rgma.serialization import Key, to_dict

ARCHIVER, ROLLUP, WATCH = "archiver", "rollup", "watch"
# The kind of archiver that stores nothing.
STREAM = "stream"
# Republisher ids are above all table ids.
MIN_REPUBLISHER_ID = 1 << 61

# A column of a roll-up's table: the number of source tuples in a revision. A revision with 0 removes its row.
COUNT = "RgmaCount"
# A column of a watch's table, and its values.
EVENT, ENTER, LEAVE, STALE = "event", "enter", "leave", "stale"


@dataclass(frozen=True)
class RepublisherDefinition:
    """A republisher, stored in the definition of the table that it writes to."""

    # Random. It also names the republisher's tables in the store.
    id: Annotated[int, Key("id")]
    type: Annotated[str, Key("sort")]
    name: Annotated[str, Key("name")]
    sql: Annotated[str, Key("sql")]
    options: Annotated[dict[str, Any], Key("options")]
    # The name of the source table or view, and the id of that table.
    source: Annotated[str, Key("source")]
    source_id: Annotated[int, Key("source_id")]
    # The first record that it reads from the source's local log. It reads earlier tuples from the stores.
    start_record: Annotated[int, Key("start")]
    # The principal that created it, with whose privileges it reads.
    owner: Annotated[str, Key("owner")]
    groups: Annotated[list[str], Key("groups")]
    roles: Annotated[list[str], Key("roles")]
    # The id of the site where it runs. It reads remote sites' logs from `created_at`, in epoch microseconds.
    site: Annotated[str, Key("site")]
    created_at: Annotated[int, Key("created")]
    is_paused: Annotated[bool, Key("paused")] = False

    @property
    def is_stream_stored(self) -> bool:
        """Whether this archiver stores the tuples that it reads from a log."""
        return bool(self.options["query"] == "continuous" and self.options["kind"] != STREAM)

    @property
    def is_for_producers(self) -> bool:
        """Whether this archiver stores only the tuples that producers direct to its store, with their retention."""
        return bool(self.options.get("producers"))

    def to_wire(self, site_name: str) -> dict[str, Any]:
        """Return the fields of the definition that the HTTP API shows."""
        fields = to_dict(self) | {"site": site_name}
        return {key: fields[key] for key in ("name", "sort", "sql", "owner", "source", "options", "site")}

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __hash__(self) -> int:
        return self.id
