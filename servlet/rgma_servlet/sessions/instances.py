"""The immutable records that the session tracker journals: producers, consumers and clean-up rules."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, NamedTuple

from rgma.cursor import Cursor, SitePosition, decode_site_position
from rgma.serialization import Key, from_dict

LIVE, DISCONNECTED, CLOSED, EXPIRED = "live", "disconnected", "closed", "expired"


class ProducerKind(NamedTuple):
    """Whether a producer's inserts are synced before they are acknowledged, and which query types see them."""

    is_durable: bool
    history: bool
    latest: bool


PRODUCER_KINDS = {
    "full": ProducerKind(is_durable=True, history=True, latest=True),
    "history": ProducerKind(is_durable=True, history=True, latest=False),
    "latest": ProducerKind(is_durable=True, history=False, latest=True),
    "resilient": ProducerKind(is_durable=True, history=False, latest=False),
    "stream": ProducerKind(is_durable=False, history=False, latest=False),
}


class Declaration(NamedTuple):
    """A producer's declaration of one table. Retentions are in seconds, and None selects the table's.

    The journal stores the fields by position, so their order is fixed. HTTP responses use the keys.
    """

    predicate: Annotated[str | None, Key("predicate")] = None
    history_retention: Annotated[float | None, Key("history_retention")] = None
    latest_retention: Annotated[float | None, Key("latest_retention")] = None
    store: Annotated[str | None, Key("store")] = None


def _decode_declarations(stored: dict[int, list[Any]]) -> dict[int, Declaration]:
    return {table_id: Declaration(*values) for table_id, values in stored.items()}


def _decode_positions(stored: dict[str, list[int] | int]) -> dict[str, SitePosition]:
    return {site_id: decode_site_position(position) for site_id, position in stored.items()}


@dataclass(frozen=True, slots=True)
class Producer:
    """A producer, with the tables that it has declared."""

    # Identifies the type in the journal, and is hashed into ids. It never changes.
    TYPE_TAG: ClassVar[str] = "Producer"

    # From `compute_instance_id`. Logs and stores hold it as an integer.
    id: Annotated[str, Key("id")]
    owner: Annotated[str, Key("owner")]
    # The random text from which `id` is derived. With it, a client can reopen a producer that has been removed.
    seed: Annotated[str, Key("seed")]
    name: Annotated[str | None, Key("name")]
    # A key of PRODUCER_KINDS.
    kind: Annotated[str, Key("kind")]
    # The seconds without a heartbeat after which it expires.
    termination_interval: Annotated[float, Key("termination_interval")]
    auto_timestamp: Annotated[bool, Key("auto_timestamp")]
    tuple_checking: Annotated[bool, Key("tuple_checking")]
    store: Annotated[str | None, Key("store")]
    state: Annotated[str, Key("state")] = LIVE
    # By table id.
    declarations: Annotated[dict[int, Declaration], Key("declarations", decode=_decode_declarations)] = field(
        default_factory=dict
    )
    # Only for a token producer: the servlet's uptime at its first request since it was last closed.
    active_since: Annotated[float | None, Key("active_since")] = None

    def remove_declaration(self, table_id: int) -> Producer:
        """Return a copy without the declaration of `table_id`."""
        declarations = self.declarations.copy()
        declarations.pop(table_id, None)
        return replace(self, declarations=declarations)


@dataclass(frozen=True, slots=True)
class Consumer:
    """A continuous query, with its committed position."""

    TYPE_TAG: ClassVar[str] = "Consumer"

    id: Annotated[str, Key("id")]
    owner: Annotated[str, Key("owner")]
    name: Annotated[str | None, Key("name")]
    # Identifies the client that opened it last. No other client may read or commit.
    session_token: Annotated[str, Key("holder")]
    table_id: Annotated[int, Key("table_id")]
    # The table or view that the query names.
    source: Annotated[str, Key("source")]
    # The table's column count when it was opened, so that `SELECT *` keeps its columns for a running program.
    column_count: Annotated[int, Key("width")]
    sql: Annotated[str, Key("sql")]
    termination_interval: Annotated[float, Key("termination_interval")]
    max_lag: Annotated[float | None, Key("max_lag")]
    # The position at which it resumes in the local log, which is retained from there.
    cursor: Annotated[Cursor, Key("cursor", Cursor.encode, Cursor.decode)]
    # No tuple between this position and `cursor` matches, so all cursors in that range are equivalent.
    skipped_from: Annotated[Cursor, Key("quiet_from", Cursor.encode, Cursor.decode)]
    state: Annotated[str, Key("state")] = LIVE
    # The position at which it resumes at each remote site.
    remote_positions: Annotated[dict[str, SitePosition], Key("others", decode=_decode_positions)] = field(
        default_factory=dict
    )
    # The owner's groups and roles when it was opened, with which it reads at remote sites.
    groups: Annotated[list[str], Key("groups")] = field(default_factory=list)
    roles: Annotated[list[str], Key("roles")] = field(default_factory=list)
    # Whether it is the proxy of a remote site's consumer, and so reads only this site.
    is_proxy: Annotated[bool, Key("is_relayed")] = False

    @property
    def grid_cursor(self) -> Cursor:
        """The cursor at which it resumes, with the positions of all sites."""
        return self.cursor._replace(other_positions=tuple(self.remote_positions.items()))


@dataclass(frozen=True, slots=True)
class CleanupRule:
    """A clean-up predicate. It is stored separately from its producer, which it outlives."""

    TYPE_TAG: ClassVar[str] = "CleanupRule"

    producer_id: Annotated[str, Key("producer_id")]
    table_id: Annotated[int, Key("table_id")]
    predicate: Annotated[str, Key("predicate")]
    interval: Annotated[float, Key("interval")]
    # The servlet's uptime in seconds when it was declared.
    declared_at_uptime: Annotated[float, Key("since")]
    # The principal that declared it. It removes only the tuples that this principal may publish.
    owner: Annotated[str, Key("owner")]
    groups: Annotated[list[str], Key("groups")]
    roles: Annotated[list[str], Key("roles")]

    @property
    def id(self) -> str:
        return build_cleanup_id(self.producer_id, self.table_id)


def compute_instance_id(instance_type: type[Producer | Consumer], owner: str, seed: str) -> str:
    """Return 16 hexadecimal digits derived from `owner` and the client's `seed`.

    A retry gets the same id, and another owner gets a different one.
    """
    return hashlib.sha256(ascii([instance_type.TYPE_TAG, owner, seed]).encode()).hexdigest()[:16]


def build_cleanup_id(producer_id: str, table_id: int) -> str:
    return f"{producer_id}/{table_id}"


Instance = Producer | Consumer | CleanupRule
_TYPES_BY_TAG: dict[str, type[Instance]] = {cls.TYPE_TAG: cls for cls in (Producer, Consumer, CleanupRule)}


def decode_instance(type_tag: str, fields: dict[str, Any]) -> Instance:
    return from_dict(_TYPES_BY_TAG[type_tag], fields)
