"""The catalog's entries, and the interface of the primary catalog."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

from rgma.serialization import Key

TABLE, TOKEN, SITE, COVERAGE = "table", "token", "site", "coverage"
# The version of an entry that is local to one servlet and is never replicated.
LOCAL_VERSION = 0
# Every query first refreshes from the primary catalog, and proceeds with the replica after this timeout.
REFRESH_TIMEOUT_SECONDS = 3.0
# Also applies to the first update, which holds the complete catalog.
COMMIT_TIMEOUT_SECONDS = 20.0


class Entry(NamedTuple):
    """A table, token, site or coverage record. Servlets send the fields by position, so their order is fixed."""

    kind: Annotated[str, Key("kind")]
    id: Annotated[str, Key("id")]
    # None for a dropped table. Its entry remains, so that its id is never reused, and so that a log is deleted only
    # for this tombstone, never for a missing entry.
    content: Annotated[Any, Key("content")]
    # The catalog's version when the entry last changed. Versions are strictly increasing epoch microseconds.
    version: Annotated[int, Key("version")] = LOCAL_VERSION
    # The version of that change in the catalog where it was first committed. It differs from `version` after a merge.
    origin_version: Annotated[int, Key("written")] = LOCAL_VERSION


class StatementKey(NamedTuple):
    """The idempotency key of a statement."""

    key: Annotated[str, Key("key")]
    # A hash of the statement, which distinguishes a retry from another use of the key.
    digest: Annotated[str, Key("digest")]


class Proposal(NamedTuple):
    """Entries to commit in one transaction."""

    entries: Annotated[list[Entry], Key("entries")]
    # If set, the commit fails when an entry of the same kind is newer than this version, because names are unique
    # within a kind. Coverage has no names, so only the proposed entries are compared.
    base_version: Annotated[int | None, Key("based_on")] = None
    key: Annotated[StatementKey | None, Key("key")] = None


class Update(NamedTuple):
    """The entries that changed after a requested version, up to `version`."""

    # The id of the servlet that created this catalog.
    grid_id: Annotated[str, Key("grid")]
    version: Annotated[int, Key("version")]
    # None if the catalog never had the requested version, because it was restored or replaced another.
    entries: Annotated[list[Entry] | None, Key("entries")]


class Heartbeat(NamedTuple):
    """A site's id and its number of live producers. Servlets send the fields by position."""

    site: str
    producers: int


@dataclass(frozen=True)
class TokenRecord:
    """An issued token. Times are epoch microseconds."""

    id: Annotated[str, Key("id")]
    # The id of the site that signed it.
    issuer: Annotated[str, Key("issuer")]
    name: Annotated[str, Key("name")]
    groups: Annotated[list[str], Key("groups")]
    roles: Annotated[list[str], Key("roles")]
    created_at: Annotated[int, Key("created")]
    expires_at: Annotated[int | None, Key("expires")]
    revoked_at: Annotated[int | None, Key("revoked")] = None


class PrimaryCatalog(Protocol):
    """The source of truth for entries: the servlet's local catalog, one in PostgreSQL, or the registry's."""

    def fetch_updates(self, version: int, wait: float = 0, heartbeat: Heartbeat | None = None) -> Update:
        """Return the entries newer than `version`, waiting up to `wait` seconds for any. Records `heartbeat`."""

    def commit(self, proposal: Proposal) -> bool:
        """Commit `proposal`. Returns False if its base version is stale. A repeated idempotency key changes nothing."""

    def has_run(self, key: StatementKey) -> bool:
        """Return whether `key` is committed. Raises `PermanentError` (`key_conflict`) if its digest differs."""

    def merge(self, replica_contents: Update) -> None:
        """Adopt the entries of `replica_contents` whose `origin_version` is later than that of the stored entry."""

    def stop_waiting(self) -> None:
        """Interrupt the waits of `fetch_updates`, for shutdown."""

    def get_heartbeats(self) -> dict[str, tuple[float, int]]:
        """Return, by site id, the seconds since the last heartbeat and the number of live producers in it."""
