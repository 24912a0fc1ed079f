"""The messages between servlets. Their routes require a site's credentials, so the values are not validated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self, TypedDict

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.serialization import Key, from_dict


class TimeRange(NamedTuple):
    """The tuples of `epochs` (None for all) with `since <= RgmaTimestamp < until`. The fields are sent by position."""

    epochs: list[int] | None = None
    since: int | None = None
    until: int | None = None


class SiteState(NamedTuple):
    """How complete a site's local data of one table is."""

    # The epochs of its log, and those of the tuples that were imported from that log or another.
    epochs: Annotated[list[int], Key("epochs")]
    imported_epochs: Annotated[list[int], Key("imported")]
    # History has every tuple with a timestamp of `complete_since` or later, and none before `oldest_timestamp`.
    complete_since: Annotated[int, Key("whole_from")]
    oldest_timestamp: Annotated[int, Key("oldest")]
    is_latest_complete: Annotated[bool, Key("is_latest_whole")]
    # The other fields are valid until this count changes.
    cleanup_count: Annotated[int, Key("cleanups")]


class OriginCoverage(TypedDict):
    """Which tuples of one origin site an archiver has."""

    epochs: list[int]
    # The timestamp from which it has all of them.
    whole_from: int


class ArchiverState(NamedTuple):
    """How complete an archiver is, after it has caught up. Timestamps are in epoch microseconds."""

    # By site id, for the remote sites that it reads.
    origins: Annotated[dict[str, OriginCoverage], Key("sites")]
    # It has no tuple before this timestamp.
    oldest_timestamp: Annotated[int, Key("oldest")]
    warnings: Annotated[list[str], Key("warnings")]
    # By site id, where no tuple is missing since the initial copy: the timestamp from which that copy was complete.
    start_bounds: Annotated[dict[str, int], Key("start_bounds")]
    # The time of the initial copy, or None if it has not run.
    copy_time: Annotated[int | None, Key("copy_time")]
    # Its retention has removed no tuple from this timestamp on.
    retained_since: Annotated[int, Key("retained_since")]
    # It lacks tuples inserted before this time that had been trimmed from a log. None if it lacks none.
    trimmed_until: Annotated[int | None, Key("trimmed_until")]


class PeerRequest:
    """Base class of the request bodies. The sender encodes one with `to_dict`."""

    @classmethod
    def parse_body(cls, body: object) -> Self:
        """Build the request from a decoded body, in which null stands for an absent key.

        Raises `PermanentError` (`bad_request`) if a key is unknown or a required key is absent.
        """
        if not isinstance(body, dict):
            raise PermanentError(ErrorCode.BAD_REQUEST, f"the request must be an object, not {type(body).__name__}")
        try:
            return from_dict(cls, {key: value for key, value in body.items() if value is not None})
        except TypeError as error:
            raise PermanentError(ErrorCode.BAD_REQUEST, f"invalid peer request: {error}") from None


@dataclass(frozen=True)
class SiteStateRequest(PeerRequest):
    table: Annotated[str, Key("table")]
    # If history is complete from this timestamp, `oldest_timestamp` is not computed.
    since: Annotated[int | None, Key("since")] = None


@dataclass(frozen=True)
class ArchiverStateRequest(PeerRequest):
    table: Annotated[str, Key("table")]
    archiver_id: Annotated[int, Key("archiver")]


@dataclass(frozen=True)
class ActiveConsumersRequest(PeerRequest):
    """Asks which of the consumers `ids` still read from `site`."""

    site: Annotated[str, Key("site")]
    ids: Annotated[list[str], Key("ids")]


@dataclass(frozen=True)
class ProducerIdsRequest(PeerRequest):
    names: Annotated[list[str], Key("names")]


@dataclass(frozen=True)
class FragmentRequest(PeerRequest):
    """One site's fragment of a query, on its local tuples or on those of one of its archivers."""

    type: Annotated[str, Key("type")]
    table: Annotated[str, Key("table")]
    # The fields of each `TimeRange`.
    ranges: Annotated[Sequence[tuple[list[int] | None, int | None, int | None]], Key("ranges")]
    archiver_id: Annotated[int | None, Key("archiver")] = None
    producers: Annotated[list[int] | None, Key("producers")] = None
    # The SELECT to run on the tuples. If None, they are returned as stored, for the requesting site to merge.
    sql: Annotated[str | None, Key("sql")] = None
    columns: Annotated[list[str] | None, Key("columns")] = None
    condition: Annotated[str | None, Key("condition")] = None
    key_condition: Annotated[str | None, Key("key_condition")] = None
    # The fields of a `layout.LogRanges`: the log records to read.
    log_ranges: Annotated[Sequence[Any] | None, Key("window")] = None
    # Only the tuples with these keys, as an Arrow stream.
    keys: Annotated[bytes | None, Key("keys")] = None
    # The `SiteState.cleanup_count` on which the plan is based.
    cleanup_count: Annotated[int | None, Key("cleanups")] = None
    first_frame_only: Annotated[bool, Key("first_frame_only")] = True


@dataclass(frozen=True)
class StartPositionRequest(PeerRequest):
    """Asks for a stream's start position: the end of the log, `time`, or the first tuple that may match."""

    sql: Annotated[str, Key("sql")]
    time: Annotated[int | None, Key("time")] = None
    from_first_match: Annotated[bool, Key("first")] = False
    changes_only: Annotated[bool, Key("changes_only")] = False


@dataclass(frozen=True)
class LagRequest(PeerRequest):
    """Asks for the lag of a consumer of `sql` at `position`, an encoded `SitePosition` or None."""

    sql: Annotated[str, Key("sql")]
    position: Annotated[Any, Key("place")]


@dataclass(frozen=True)
class LogShippingRequest(PeerRequest):
    """Asks for the log records after `position`, for a republisher at the requesting site."""

    republisher_id: Annotated[int, Key("follower")]
    # If None, only the start position is returned: that of the republisher's creation time or, with `from_log_start`,
    # of the first tuple.
    position: Annotated[Any, Key("position")] = None
    from_log_start: Annotated[bool, Key("is_late")] = False
    # The record from which the republisher would resume.
    resume_record: Annotated[int | None, Key("reached")] = None
    # If set, nothing is read: the reply waits up to this many seconds for a new record.
    wait: Annotated[float | None, Key("wait")] = None


@dataclass(frozen=True)
class BackfillRequest(PeerRequest):
    """The next batch of unstored tuples in a range of log records, for a new archiver at another site."""

    republisher_id: Annotated[int, Key("follower")]
    start_record: Annotated[int, Key("start_record")]
    end_record: Annotated[int, Key("end_record")]


@dataclass(frozen=True)
class DeleteRequest(PeerRequest):
    """A DELETE to execute at one site. `sql`, `params` and `key` are those of the user's statement."""

    sql: Annotated[str, Key("sql")]
    # The value of now() in the condition, the same at every site.
    now: Annotated[int, Key("now")]
    params: Annotated[Any, Key("params")] = None
    key: Annotated[str | None, Key("key")] = None
    # From the grid-wide check: where this site's log ended, and the timestamps of its tuples that match.
    checked_until: Annotated[int | None, Key("checked_until")] = None
    time_range: Annotated[Sequence[int | None] | None, Key("time_range")] = None


@dataclass(frozen=True)
class CatalogUpdatesRequest(PeerRequest):
    version: Annotated[int, Key("version")]
    wait: Annotated[float, Key("wait")] = 0
    heartbeat: Annotated[Any, Key("report")] = None


@dataclass(frozen=True)
class CatalogCommitRequest(PeerRequest):
    entries: Annotated[Any, Key("entries")]
    base_version: Annotated[int | None, Key("based_on")] = None
    key: Annotated[Any, Key("key")] = None


@dataclass(frozen=True)
class StatementLookupRequest(PeerRequest):
    key: Annotated[Any, Key("key")]


@dataclass(frozen=True)
class CatalogMergeRequest(PeerRequest):
    grid_id: Annotated[str, Key("grid")]
    version: Annotated[int, Key("version")]
    entries: Annotated[Any, Key("entries")]
