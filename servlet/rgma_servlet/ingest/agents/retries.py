"""Detects a resent remote-write request, and limits how long one table can make any agent resend its requests."""

import threading
from collections.abc import Callable
from copy import replace
from functools import lru_cache, partial
from typing import NamedTuple

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from rgma_servlet.auth.principal import Principal
from rgma_servlet.catalog import Replica
from rgma_servlet.common.clock import Clock
from rgma_servlet.ingest.agents.naming import derive_table_name
from rgma_servlet.ingest.agents.points import Points
from rgma_servlet.ingest.agents.seen_requests import SeenRequests
from rgma_servlet.ingest.inserts import InsertOptions, InsertService, format_scope, hash_scope
from rgma_servlet.query.delete_filter import DeleteFilter
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.wal.deduplication import EMPTY_DIGEST
from rgma_servlet.wal.records import IdempotencyRecord
from rgma_servlet.wal.table_log import TableLog

# A default Telegraf fills a batch in about this time, and from then on its newer points are delayed too.
MAX_BLOCKING_SECONDS = 300
# An identical request in the same or the next window of uptime counts as a retry.
_RETRY_WINDOW_SECONDS = 600
_MASK_LIFETIME_SECONDS = 1200
_MAX_MASK_COUNT = 1024


class WriteIdentity(NamedTuple):
    """Identifies one measurement's points in a request. A write with the identity of an earlier one is its retry."""

    user: str
    table_id: int
    # The log record of the table's last DELETE, if there was one. After a DELETE, the same points are stored again.
    deletions: tuple[int, ...]
    # The request's digest and the measurement.
    request_key: str


class RetryDetector:
    """Remote write has no idempotency key, so this derives one from the request.

    It also remembers which rows of a partly rejected request were stored, because a user may resend it after a GRANT.
    """

    def __init__(
        self,
        authorizer: Authorizer,
        insert_service: InsertService,
        delete_filter: DeleteFilter,
        tracker: SessionTracker,
        clock: Clock,
    ) -> None:
        self._authorizer = authorizer
        self._insert_service = insert_service
        self._delete_filter = delete_filter
        self._tracker = tracker
        self._clock = clock
        self._first_window = self.get_window()
        self.seen_requests = SeenRequests()
        self._lock = threading.Lock()  # Guards changes to stored_masks.
        # Each mask of stored rows, with the monotonic time at which it was recorded. Oldest first.
        self.stored_masks: dict[WriteIdentity, tuple[float, pa.Array]] = {}

    def identify_write(self, principal: Principal, table_name: str, request_key: str) -> WriteIdentity:
        log = self._authorizer.authorize_insert(principal, table_name).log
        return WriteIdentity(principal.name, log.table.id, self._find_last_deletion(log), request_key)

    def get_window(self) -> int:
        return int(self._tracker.get_uptime() // _RETRY_WINDOW_SECONDS)

    def try_find_last_deletion(self, log: TableLog) -> tuple[int, ...] | None:
        """Return `WriteIdentity.deletions`, or None if that would have to wait for the store."""
        return self._find_last_deletion(log) if self._delete_filter.is_current(log) else None

    def may_have_unseen_keys(self, log: TableLog, window: int) -> bool:
        """Return whether `log` may have valid keys from before the servlet started, which `seen_requests` lacks."""
        return log.recovered_end > 0 and window - 1 <= self._first_window

    def build_insert_options(
        self, principal: Principal, identity: WriteIdentity, points: Points, is_pending: pa.Array | None
    ) -> InsertOptions:
        """Return options with the key under which an earlier attempt was stored, or else with a new key.

        `is_pending` is a mask of the `points` to insert. None means all.
        """
        options = InsertOptions(b"", skips_invalid_rows=True)
        window = self.get_window()
        self.seen_requests.add_digest(identity.request_key.removesuffix(points.name), window)
        keys = [_format_key(identity.request_key, number, identity.deletions) for number in (window - 1, window)]
        if is_pending is not None and is_pending.false_count:
            rows_digest = xxh3_128_hexdigest(bytes(is_pending.to_pylist()))
            keys += [f"{key} {rows_digest}" for key in keys]
        *earlier_options, new_options = (replace(options, key=key) for key in keys)
        is_stored = partial(self._insert_service.has_stored_insert, principal, derive_table_name(points.name))
        return next(filter(is_stored, earlier_options), new_options)

    def find_stored_rows(self, identity: WriteIdentity) -> pa.Array | None:
        """Return the mask that `record_stored_rows` recorded, unless it has expired or been evicted."""
        entry = self.stored_masks.get(identity)
        return entry[1] if entry and self._clock.monotonic() - entry[0] < _MASK_LIFETIME_SECONDS else None

    def record_stored_rows(self, identity: WriteIdentity, is_stored: pa.Array) -> None:
        with self._lock:
            self.stored_masks.pop(identity, None)
            self.stored_masks[identity] = self._clock.monotonic(), is_stored
            if len(self.stored_masks) > _MAX_MASK_COUNT:
                del self.stored_masks[next(iter(self.stored_masks))]

    def _find_last_deletion(self, log: TableLog) -> tuple[int, ...]:
        deletions = self._delete_filter.get_deletions_from(log, 0)
        return (deletions[-1].record,) if deletions else ()


@lru_cache(maxsize=8192)
def get_record_builder(
    owner: str, producer_name: str | None, measurement: str, window: int, deletions: tuple[int, ...]
) -> Callable[[str], IdempotencyRecord]:
    """Return a function from a request's digest to the idempotency record of all its points of `measurement`.

    The record is that of `build_insert_options`. Only the digest, which starts the key, is formatted for each request.
    """
    scope = format_scope([owner, producer_name, _format_key(measurement, window, deletions)])
    key_start = len(format_scope([owner, producer_name, ""])) - len("']")
    prefix, suffix = scope[:key_start], scope[key_start:]
    return lambda digest: IdempotencyRecord(hash_scope(prefix + digest + suffix), 0, EMPTY_DIGEST)


def _format_key(request_key: str, window: int, deletions: tuple[int, ...]) -> str:
    return f"{request_key} {window} {list(deletions)}"


class BlockingTableTracker:
    """Measures for how long each table's temporary errors have made agents resend other points."""

    def __init__(self, replica: Replica, clock: Clock) -> None:
        self._replica = replica
        self._clock = clock
        self._lock = threading.Lock()
        # By table name: the times of the first and last error. Ordered by the last.
        self._error_times: dict[str, tuple[float, float]] = {}

    def record_error(self, name: str) -> float:
        """Record an error of the table `name`, and return the seconds for which it has been failing."""
        now = self._clock.monotonic()
        with self._lock:
            while self._error_times:
                oldest_name, (_, last_time) = next(iter(self._error_times.items()))
                if now - last_time <= MAX_BLOCKING_SECONDS:
                    break
                del self._error_times[oldest_name]
            first_time, _ = self._error_times.pop(name, (now, now))
            self._error_times[name] = first_time, now
        return now - first_time

    def has_errors(self) -> bool:
        return bool(self._error_times)

    def record_success(self, name: str) -> None:
        # Without the registry, the table still fails for the points that need a new column.
        if self._error_times and self._replica.is_connected:
            with self._lock:
                self._error_times.pop(name.lower(), None)
