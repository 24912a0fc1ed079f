"""Consumer lifecycle: opening, session takeover, cursor validation, commits and closing."""

import math
import secrets
from collections.abc import Callable
from copy import replace
from functools import lru_cache, partial
from typing import Any

from rgma.codec import wire
from rgma.cursor import Cursor, Position, SitePosition, decode_site_position
from rgma.error_codes import ErrorCode
from rgma.errors import GapError, PermanentError
from rgma_servlet.api_types import CommitCursorRequest, OpenConsumerRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.grid.rpc_messages import LagRequest, StartPositionRequest
from rgma_servlet.registry.expiry import ends_with_connection, enforce_instance_limit
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.instances import DISCONNECTED, EXPIRED, LIVE, Consumer, compute_instance_id
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.sql.selection import ContinuousQuery, SelectionCompiler
from rgma_servlet.streaming.plans import StreamPlanner
from rgma_servlet.streaming.start_positions import StartPositionResolver
from rgma_servlet.wal.table_log import TableLog

_DEFAULT_NAMED_TERMINATION_INTERVAL_SECONDS = 7 * 86400.0
_DEFAULT_UNNAMED_TERMINATION_INTERVAL_SECONDS = 600.0
_MAX_CACHED_CURSOR_LENGTH = 4096

_decode_cached_cursor = lru_cache(maxsize=256)(Cursor.decode)


def decode_cursor(text: str) -> Cursor:
    """As `Cursor.decode`, but cached, because the streams at one position all present the same cursor."""
    return _decode_cached_cursor(text) if len(text) <= _MAX_CACHED_CURSOR_LENGTH else Cursor.decode(text)


def _get_sort_key(cursor: Cursor) -> tuple[int, int, int, float]:
    log_id, _, record, row = cursor.position  # Record numbers continue across epochs.
    return log_id, record, row, cursor.snapshot[1] if cursor.snapshot else math.inf


def is_after(position: SitePosition, other_position: SitePosition | None) -> bool:
    """Return whether `position` is a log position later than `other_position`.

    Any log position is later than a start time or None.
    """
    return isinstance(position, Position) and (
        not isinstance(other_position, Position) or position[2:] > other_position[2:]
    )


def _advance_local_position(cursor: Cursor, consumer: Consumer) -> Consumer:
    """Return `consumer` at `cursor`, unless it is already there or beyond."""
    is_later = _get_sort_key(cursor) > _get_sort_key(consumer.cursor)
    return replace(consumer, cursor=cursor, skipped_from=cursor) if is_later else consumer


def _get_default_termination_interval(request: OpenConsumerRequest) -> float:
    if request.name is None:
        return _DEFAULT_UNNAMED_TERMINATION_INTERVAL_SECONDS
    return _DEFAULT_NAMED_TERMINATION_INTERVAL_SECONDS


def _derive_consumer_id(site: str, owner: str, session_token: str, name: str | None) -> str:
    """Return an id that depends on `site`, so that the same request at another site gets a different id."""
    return compute_instance_id(Consumer, owner, ascii([site, session_token, name]))


class ConsumerService:
    """Manages this site's consumers. Their state is stored in the session tracker."""

    def __init__(
        self,
        site_id: str,
        tracker: SessionTracker,
        schema: SchemaManager,
        authorizer: Authorizer,
        selection_compiler: SelectionCompiler,
        start_resolver: StartPositionResolver,
        planner: StreamPlanner,
        wake_consumer: Callable[[str], None],
        max_consumers: int,
        clock: Clock,
    ) -> None:
        self._site_id = site_id
        self._tracker = tracker
        self._schema = schema
        self._authorizer = authorizer
        self._max_consumers = max_consumers
        self._selection_compiler = selection_compiler
        self._start_resolver = start_resolver
        self._planner = planner
        self._wake_consumer = wake_consumer
        self._clock = clock
        self._parse_query_cached = lru_cache(maxsize=256)(self._parse_query)

    def open_consumer(self, principal: Principal, request: OpenConsumerRequest, is_proxy: bool = False) -> Consumer:
        """Create a consumer, or reattach to an existing one and take over its session. Idempotent per session token.

        `is_proxy` marks a proxy for another site's consumer. Raises `GapError` if the start position is not in the log.
        """
        if request.since is not None and (request.snapshot or request.cursor is not None):
            raise PermanentError(ErrorCode.BAD_REQUEST, "since cannot be combined with cursor or snapshot")
        client_cursor = None if request.cursor is None else Cursor.decode(request.cursor)
        if client_cursor and request.snapshot and not client_cursor.changes_only:
            raise PermanentError(ErrorCode.BAD_CURSOR, "this cursor does not come from a consumer with snapshot=True")
        request = replace(request, snapshot=True) if client_cursor and client_cursor.changes_only else request
        query, authorized_table = self.parse_query(principal, request.sql, request.params)
        log, session_token, owner = authorized_table.log, request.session_token or secrets.token_hex(8), principal.name
        self._planner.share_query(log, query)
        client_cursor = client_cursor and self._start_resolver.localize_cursor(authorized_table, query, client_cursor)
        # A snapshot is slow and takes the store's lock, so take it before the tracker's lock.
        is_new = not self._find_reattachable(owner, session_token, request, query)
        start = None
        if is_new and not client_cursor:
            start = self._create_start_cursor(principal, authorized_table, query, request)
        with self._tracker.lock:
            existing_consumer = self._find_reattachable(owner, session_token, request, query)
            if (
                existing_consumer
                and existing_consumer.session_token == session_token
                and existing_consumer.state != DISCONNECTED
            ):
                return existing_consumer  # A retry of a request whose response was lost.
            if client_cursor:
                start = self._get_resume_cursor(log, existing_consumer, self.get_local_cursor(client_cursor))
                start = start._replace(other_positions=client_cursor.other_positions)
            elif existing_consumer:
                start = existing_consumer.grid_cursor
            if start is None:
                reason = f"consumer {request.name} was dropped while being opened"
                raise PermanentError(ErrorCode.UNKNOWN_CONSUMER, reason)
            remote_positions, start = dict(start.other_positions), self.get_local_cursor(start)
            self.validate_cursor(log, start)
            replaced_consumer = (
                None if request.name is None else self._tracker.find_by_name(Consumer, owner, request.name)
            )
            if replaced_consumer:
                consumer_id = replaced_consumer.id
            else:
                enforce_instance_limit(self._tracker, self._tracker.consumers, self._max_consumers, "max_consumers")
                consumer_id = _derive_consumer_id(self._site_id, owner, session_token, request.name)
            skipped_from = start
            if existing_consumer and existing_consumer.cursor == start:
                skipped_from = existing_consumer.skipped_from
            consumer = Consumer(
                id=consumer_id,
                owner=owner,
                name=request.name,
                session_token=session_token,
                table_id=query.table.id,
                source=query.table.name,
                column_count=len(query.table.columns),
                sql=query.text,
                termination_interval=request.termination_interval or _get_default_termination_interval(request),
                max_lag=request.max_lag,
                cursor=start,
                skipped_from=skipped_from,
                remote_positions=remote_positions,
                groups=sorted(principal.groups),
                roles=sorted(principal.roles),
                is_proxy=is_proxy,
            )
            self._tracker.record_heartbeat(consumer.id)
            self._tracker.save(consumer)
        if replaced_consumer:
            self._wake_consumer(consumer_id)
        return consumer

    def parse_query(
        self, principal: Principal, sql: str, params: object = None
    ) -> tuple[ContinuousQuery, AuthorizedTable]:
        query = self._parse_query_cached(self._schema.version, principal, sql, wire.pack(params))
        return query, self._authorizer.authorize_select(principal, query.table.name)

    def resolve_position(self, principal: Principal, request: StartPositionRequest) -> Position:
        """Return the start position in the local log, for a consumer at another site."""
        query, authorized_table = self.parse_query(principal, request.sql)
        return self._start_resolver.resolve_local_position(authorized_table, query, request)

    def get_lag(self, principal: Principal, request: LagRequest) -> dict[str, Any]:
        """Return the lag of the local log behind the request's position, which may also be a start time or None."""
        position = None if request.position is None else decode_site_position(request.position)
        if not isinstance(position, Position):
            position = self.resolve_position(principal, StartPositionRequest(request.sql, position, position is None))
        return self.parse_query(principal, request.sql)[1].log.get_lag(position.record)

    def get_local_cursor(self, cursor: Cursor) -> Cursor:
        """Return `cursor` with only this site's position.

        Raises `GapError` if it lists several sites but not this one.
        """
        if not cursor.other_positions:
            return cursor
        if not isinstance(position := cursor.site_positions.get(self._site_id), Position):
            raise GapError(ErrorCode.GAP, "cursor has no position for this servlet; open a new consumer with it")
        return cursor.move_to(self._site_id, position, {})

    def release_remote_retention(self, consumer: Consumer, processed_cursor: Cursor) -> None:
        """Advance an unnamed consumer's remote positions to `processed_cursor`, so those sites can trim."""
        self._tracker.advance_consumer(consumer.id, partial(self._advance_remote_positions, processed_cursor))

    def record_heartbeat(self, owner: str, consumer_id: str, session_token: str | None) -> Consumer:
        """Record activity by the consumer's client, and return the consumer. It does not block.

        The caller must call `mark_live` if the consumer is not live. Raises `PermanentError` if it does not exist, is
        closed, or was taken over. A `session_token` of None skips the last two checks.
        """
        consumer = self._get_consumer(owner, consumer_id, session_token)
        if session_token and consumer.state == DISCONNECTED:  # A delayed request must not undo the close.
            raise PermanentError(ErrorCode.CONSUMER_CLOSED, f"consumer {consumer.name} was closed; open it again")
        self._tracker.record_heartbeat(consumer_id)
        return consumer

    def mark_live(self, consumer: Consumer) -> Consumer:
        """Make an expired or disconnected consumer live again, and return it."""
        if consumer.state == LIVE:
            return consumer
        with self._tracker.lock:
            consumer = replace(self._get_consumer(consumer.owner, consumer.id, consumer.session_token), state=LIVE)
            self._tracker.save(consumer)
            return consumer

    def validate_cursor(self, log: TableLog, cursor: Cursor) -> None:
        """Raise `GapError` unless `cursor` is a position of this site that `log` still retains."""
        position, name = cursor.position, log.table.name
        if cursor.origin != self._site_id:
            raise GapError(ErrorCode.GAP, "this cursor comes from another servlet, or another data directory")
        if position.log != log.segments.id:
            raise GapError(ErrorCode.GAP, f"this cursor comes from another table, or from a {name} that was dropped")
        if not log.contains_position(position):
            # The record at which the cursor's epoch diverges from the log, if known.
            fork_record = log.segments.lineage.get_epoch_end(position.epoch, log.end)
            resume_cursor = None
            if fork_record is not None:
                resume_cursor = cursor._replace(position=log.get_position(log.skip_lost_records(fork_record))).encode()
            reason = f"this cursor is ahead of the log of {name}, which was restored or repaired"
            raise GapError(ErrorCode.GAP, reason, cursor=resume_cursor)
        if position.record < log.segments.first:
            trimmed_count = log.segments.first - position.record
            reason = (
                f"the log of {name} no longer holds the tuples after this cursor: {trimmed_count:,} "
                "vectors were trimmed. Read them with a history query, and start again without this cursor "
                "(drop a named consumer first)"
            )
            raise GapError(ErrorCode.GAP, reason)

    def begin_read(
        self, consumer: Consumer, log: TableLog, encoded_cursor: str | None, processed_cursor: str | None
    ) -> Cursor:
        """Return the validated cursor at which a read of `log` starts. It does not block.

        For an unnamed consumer, this also releases the log up to the earlier of that cursor and `processed_cursor`.
        """
        cursor = consumer.cursor
        if encoded_cursor is not None:
            cursor = self._get_resume_cursor(log, consumer, decode_cursor(encoded_cursor))
        self.validate_cursor(log, cursor)
        if consumer.name is None and cursor != consumer.cursor:
            released_cursor = cursor
            if processed_cursor is not None:
                released_cursor = min(cursor, decode_cursor(processed_cursor), key=_get_sort_key)
            self._tracker.advance_consumer(consumer.id, partial(_advance_local_position, released_cursor))
        return cursor

    def skip_records(self, consumer: Consumer, start: Cursor, end: Cursor) -> None:
        """Advance a consumer that is at `start` to `end`, so that it no longer pins the non-matching records."""

        def advance_consumer(current: Consumer) -> Consumer:
            # The records may match the query of a consumer that has just replaced it.
            is_unchanged = current.cursor == start and current.sql == consumer.sql
            is_same_session = current.session_token == consumer.session_token
            return replace(current, cursor=end) if is_unchanged and is_same_session else current

        if start != end:
            self._tracker.advance_consumer(consumer.id, advance_consumer)

    def commit_cursor(self, owner: str, consumer_id: str, request: CommitCursorRequest) -> None:
        """Durably advance the consumer to `request.cursor`. An earlier cursor has no effect."""
        with self._tracker.lock:
            consumer = self.record_heartbeat(owner, consumer_id, request.session_token)
            log, grid_cursor = self._planner.get_log(consumer), Cursor.decode(request.cursor)
            cursor = self._get_resume_cursor(log, consumer, self.get_local_cursor(grid_cursor))
            self.validate_cursor(log, cursor)
            consumer = self._advance_remote_positions(grid_cursor, _advance_local_position(cursor, consumer))
            self._tracker.save(replace(consumer, state=LIVE))

    def close_consumer(self, owner: str, consumer_id: str, session_token: str | None) -> None:
        """Remove an unnamed or proxy consumer. A named consumer is marked disconnected and keeps its position."""
        with self._tracker.lock:
            consumer = self._get_consumer(owner, consumer_id, session_token)
            if consumer.name is None or consumer.is_proxy:
                # The next start removes a connection's consumer in any case.
                self._tracker.save(removed=[consumer], sync=not ends_with_connection(consumer))
            else:
                self._tracker.record_heartbeat(consumer_id)
                self._tracker.save(replace(consumer, state=DISCONNECTED))
        self._wake_consumer(consumer.id)

    def drop_consumer(self, principal: Principal, name: str) -> None:
        """Remove the consumer with this name or id. An administrator may drop any user's consumer by id."""
        with self._tracker.lock:
            consumer = self._tracker.find_by_name(Consumer, principal.name, name) or self._tracker.consumers.get(name)
            if consumer and principal.can_modify(consumer.owner):
                self._tracker.save(removed=[consumer])
                self._wake_consumer(consumer.id)

    def get_snapshots_in_use(self) -> set[str]:
        """Return the ids of the result files that unexpired consumers are reading as snapshots."""
        cursors = [consumer.cursor for consumer in list(self._tracker.consumers.values()) if consumer.state != EXPIRED]
        return {cursor.snapshot[0] for cursor in cursors if cursor.snapshot}

    def _get_consumer(self, owner: str, consumer_id: str, session_token: str | None) -> Consumer:
        consumer = self._tracker.consumers.get(consumer_id)
        if consumer is None or consumer.owner != owner:
            raise PermanentError(ErrorCode.UNKNOWN_CONSUMER, f"consumer {consumer_id:.40} has been closed or dropped")
        if session_token not in (None, consumer.session_token):
            reason = f"consumer {consumer.name} was taken over by another client that opened it"
            raise PermanentError(ErrorCode.TAKEN_OVER, reason)
        return consumer

    def _advance_remote_positions(self, grid_cursor: Cursor, consumer: Consumer) -> Consumer:
        """Return `consumer` with those remote positions of `grid_cursor` that are later than its own."""
        positions = consumer.remote_positions
        advanced_positions = {
            site: position
            for site, position in grid_cursor.site_positions.items()
            if site != self._site_id and is_after(position, positions.get(site))
        }
        return replace(consumer, remote_positions=positions | advanced_positions) if advanced_positions else consumer

    @staticmethod
    def _get_resume_cursor(log: TableLog, consumer: Consumer | None, cursor: Cursor) -> Cursor:
        """Return the consumer's stored cursor if `cursor` lies in the range that it skipped, and otherwise `cursor`."""
        if consumer is None or cursor.snapshot or cursor == consumer.cursor:
            return cursor
        is_in_skipped_range = (
            _get_sort_key(consumer.skipped_from) <= _get_sort_key(cursor) <= _get_sort_key(consumer.cursor)
        )
        # After a restore or a repair, the same record numbers may refer to different tuples.
        if (
            is_in_skipped_range
            and log.contains_position(cursor.position)
            and log.contains_position(consumer.cursor.position)
        ):
            return consumer.cursor._replace(retention_cutoff=cursor.retention_cutoff)
        return cursor._replace(changes_only=consumer.cursor.changes_only)

    def _find_reattachable(
        self, owner: str, session_token: str, request: OpenConsumerRequest, query: ContinuousQuery
    ) -> Consumer | None:
        """Return the existing consumer that `request` resumes, or None.

        Raises if the name has a different definition and `request.replace` is false.
        """
        if request.name is None:
            return self._tracker.consumers.get(_derive_consumer_id(self._site_id, owner, session_token, None))
        named_consumer: Consumer | None = self._tracker.find_by_name(Consumer, owner, request.name)
        if named_consumer is None:
            return None
        is_same_query = (named_consumer.sql, named_consumer.cursor.changes_only) == (query.text, request.snapshot)
        if is_same_query and named_consumer.table_id == query.table.id:
            return named_consumer
        if request.replace:
            return None
        if is_same_query:
            raise GapError(
                ErrorCode.GAP,
                f"consumer {named_consumer.name} read a table that was dropped; pass replace=True to recreate it",
            )
        definition = f"{named_consumer.sql:.200}{' with snapshot=True' if named_consumer.cursor.changes_only else ''}"
        raise PermanentError(
            ErrorCode.NAME_CONFLICT,
            f"consumer {named_consumer.name} exists as {definition}; pass replace=True to change it",
        )

    def _create_start_cursor(
        self,
        principal: Principal,
        authorized_table: AuthorizedTable,
        query: ContinuousQuery,
        request: OpenConsumerRequest,
    ) -> Cursor:
        if request.snapshot:
            return self._start_resolver.create_snapshot_cursor(principal, authorized_table, query)
        now = self._clock.now()
        return self._start_resolver.create_start_cursor(
            principal, authorized_table, query, request.since and request.since.to_timestamp(now), now
        )

    def _parse_query(
        self, _schema_version: int, principal: Principal, sql: str, packed_params: bytes
    ) -> ContinuousQuery:
        return self._selection_compiler.compile_continuous_query(
            sql, wire.unpack(packed_params), lambda name: self._authorizer.authorize_select(principal, name).table
        )
