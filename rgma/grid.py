"""`connect` and `Grid`: the entry points of the client library."""

import os
from collections.abc import Generator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self, overload

from rgma import backups
from rgma.codec import request_body, wire
from rgma.consumer import AsyncConsumer, Consumer
from rgma.credentials import TokenFile, redact_secrets
from rgma.durations import Duration, to_seconds
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.heartbeats import HeartbeatScheduler
from rgma.producer import AsyncProducer, Producer, ProducerOptions, generate_id
from rgma.republishers import Archiver, AsyncArchiver, AsyncRepublisher, AsyncRollup, AsyncWatch, Rollup, Watch
from rgma.result import AsyncResult, Result
from rgma.runtime.adapters import BlockingWrapper, Opening, make_blocking
from rgma.runtime.interface import Runtime
from rgma.runtime.threads import ThreadRuntime, run_blocking
from rgma.submissions import AsyncSubmission, Submission
from rgma.transport.client import Endpoint, Transport, build_path
from rgma.transport.discovery import split_urls
from rgma.transport.failover import FailoverTransport
from rgma.transport.pool import ConnectionPool
from rgma.transport.tls import TlsConnector
lazy from rgma.spool import SpoolingProducer

PathName = str | os.PathLike[str]
Params = Sequence[Any] | Mapping[str, Any] | None
ProducerNames = Sequence[str] | None
TimeBound = Duration | datetime | None


def connect(
    url: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    token_file: PathName | None = None,
    ca_file: PathName | None = None,
    retry_for: Duration | None = None,
) -> Grid:
    """Return a connection to the grid. Nothing is sent until the first call.

    Parameters:
    - `url`: the servlet's URL. Defaults to RGMA_URL, then to the user's local servlet. Several URLs, as a list or
      comma-separated, are one site's servlet and its standbys: calls go to the active one.
    - `token`, `token_file`: the bearer token, or a file that is reread for each request. They default to RGMA_TOKEN and
      RGMA_TOKEN_FILE; then, except for the local servlet, to BEARER_TOKEN and BEARER_TOKEN_FILE.
    - `ca_file`: a PEM file or hashed directory of the CAs to trust instead of the system's. Defaults to RGMA_CA_FILE.
    - `retry_for`: the duration for which a call retries temporary errors. Defaults to 2 minutes; or to 10 seconds if
      the servlet has never responded, or a query needs an unreachable site.

    A duration is a number of seconds, a `timedelta`, or text such as "90s", "10m", "2h" or "7d".

    Raises `PermanentError` if `url` (`bad_url`), `token` (`unauthorized`) or `retry_for` (`bad_request`) is malformed.
    """
    return Grid(create_transport(ThreadRuntime(), url, token, token_file, ca_file, retry_for))


def create_transport(
    runtime: Runtime,
    url: str | Sequence[str] | None,
    token: str | None,
    token_file: PathName | None,
    ca_file: PathName | None,
    retry_for: Duration | None,
) -> Transport:
    """Return the transport for the arguments of `connect`."""
    if url in (None, ""):
        url = os.environ.get("RGMA_URL") or None
    urls = [] if url is None else split_urls(url)
    if not (token or token_file):
        token, token_file = os.environ.get("RGMA_TOKEN"), os.environ.get("RGMA_TOKEN_FILE")
    token_source = (token or "").strip() or (TokenFile(token_file) if token_file else None)
    connection_pool = ConnectionPool(TlsConnector(ca_file or os.environ.get("RGMA_CA_FILE") or None), runtime)
    retry_timeout = None if retry_for is None else to_seconds(retry_for, "retry_for")
    if len(urls) > 1:
        return FailoverTransport.from_urls(urls, token_source, connection_pool, retry_timeout)
    return Transport(urls[0] if urls else None, token_source, connection_pool, retry_timeout)


class AsyncGrid:
    """A connection to the grid, which appears as one SQL database. Created by `connect`.

    The threads of the blocking client, or the tasks of the asyncio client, can share it.

    Every method that calls the servlet raises `PermanentError` if the request is rejected, and `TemporaryError` if it
    still fails after `retry_for`. A duration is a number of seconds, a `timedelta`, or text such as "10m". As a context
    manager, it calls `close` on exit.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._heartbeat_scheduler = HeartbeatScheduler(transport.runtime)

    async def execute(self, sql: str, params: Params = None) -> AsyncResult:
        """Execute one SQL statement of any type, and return its result. A SELECT is a history query.

        `params` is a sequence for `?` placeholders, or a mapping for `$name` placeholders.
        """
        request = {"sql": sql, "params": params, "key": os.urandom(16).hex()}
        return await AsyncResult.fetch(self._transport, build_path("sql"), request)

    async def latest(
        self,
        sql: str,
        params: Params = None,
        *,
        since: TimeBound = None,
        until: TimeBound = None,
        producers: ProducerNames = None,
        allow_partial: bool = False,
    ) -> AsyncResult:
        """Run a SELECT over the newest tuple of each primary key.

        The parameters are those of `history`. WHERE, `since` and `until` apply after the newest tuples are chosen.
        """
        return await self._run_query(
            "latest", sql, params, since=since, until=until, producers=producers, allow_partial=allow_partial
        )

    async def history(
        self,
        sql: str,
        params: Params = None,
        *,
        since: TimeBound = None,
        until: TimeBound = None,
        producers: ProducerNames = None,
        allow_partial: bool = False,
    ) -> AsyncResult:
        """Run a SELECT over all retained tuples.

        Parameters:
        - `params`: a sequence for `?` placeholders, or a mapping for `$name`. A list value fills `IN (?)`.
        - `since`, `until`: select `since <= RgmaTimestamp < until`. Each is an aware `datetime`, or a duration before
          now.
        - `producers`: select only the tuples of these producers, by id or by the name of one of the caller's.
        - `allow_partial`: list unreachable sites in the result's `missing`, instead of raising `TemporaryError`
          (`site_unreachable`).

        Raises `PermanentError` (`too_large`) if the query exceeds the servlet's memory or disk limit.
        """
        return await self._run_query(
            "history", sql, params, since=since, until=until, producers=producers, allow_partial=allow_partial
        )

    def continuous(
        self,
        sql: str,
        params: Params = None,
        *,
        name: str | None = None,
        cursor: str | None = None,
        since: TimeBound = None,
        snapshot: bool = False,
        termination_interval: Duration | None = None,
        max_lag: Duration | None = None,
        producers: ProducerNames = None,
        replace: bool = False,
    ) -> Opening[AsyncConsumer]:
        """Open a continuous query on one table. By default it starts at the next tuple inserted.

        Parameters:
        - `params`, `producers`: as for `history`.
        - `name`: makes the consumer durable. It resumes from its last commit, and takes over from any client that has
          the name open.
        - `cursor`: start after this `Consumer.cursor`, even if `name` has a committed position.
        - `since`: start at this `RgmaInsertTime`: an aware `datetime`, or a duration before now.
        - `snapshot`: deliver the latest tuples first, and then each tuple that becomes its key's latest.
        - `termination_interval`: the duration without a request after which the consumer stops retaining the log.
          Defaults to 7 days with a name, and 10 minutes without.
        - `max_lag`: a duration; older tuples are not retained for this consumer.
        - `replace`: if `name` exists with a different query, start again instead of raising.

        Raises `GapError` if the start position is no longer in the log.
        """
        definition = {
            "sql": sql,
            "params": params,
            "name": name,
            "cursor": cursor,
            "since": since,
            "snapshot": snapshot,
            "termination_interval": termination_interval,
            "max_lag": max_lag,
            "producers": producers,
            "replace": replace,
        }
        return Opening(AsyncConsumer.open(self._transport, self._heartbeat_scheduler, definition))

    async def drop_consumer(self, name: str) -> None:
        """Remove the named consumer and its committed position. Does nothing if there is none."""
        await self._transport.call("DELETE", build_path("consumers"), {"name": name})

    def producer(
        self,
        kind: str = "full",
        *,
        name: str | None = None,
        termination_interval: Duration = 600,
        auto_timestamp: bool = True,
        tuple_checking: bool = True,
        store: str | None = None,
        replace: bool = False,
    ) -> Opening[AsyncProducer]:
        """Open a producer. The parameters are those of `rgma.Grid.producer`, except that there is no spool."""
        options = ProducerOptions(kind, name, termination_interval, auto_timestamp, tuple_checking, store, replace)
        return Opening(AsyncProducer.open(self._transport, self._heartbeat_scheduler, generate_id(), options._asdict()))

    def reconnect(self, handle: str) -> Opening[AsyncProducer]:
        """Reopen the producer whose `Producer.disconnect` returned `handle`, with a token of the same name.

        Raises `PermanentError` (`bad_handle`) if `handle` is invalid.
        """
        producer_id, definition = wire.decode_opaque("handle", handle)
        return Opening(AsyncProducer.open(self._transport, self._heartbeat_scheduler, producer_id, definition))

    async def archiver(
        self,
        name: str,
        sql: str | None = None,
        *,
        kind: str = "history",
        store: str | None = None,
        query: str = "continuous",
        interval: Duration | None = None,
        retention: Duration | None = None,
        cleanup: str | None = None,
        cleanup_interval: Duration | None = None,
        replace: bool = False,
    ) -> AsyncArchiver:
        """Create or reopen an archiver, which stores the tuples of `sql`: `SELECT * FROM t [WHERE ...]`.

        Returns after the retained history has been copied. Without `sql`, returns a handle to an existing archiver.

        Parameters:
        - `kind`: what it stores: "history", "latest", or "stream" for nothing.
        - `store`: the name of a PostgreSQL store to use instead of the embedded one.
        - `query`: "continuous" follows the table; "history" and "latest" copy that query's result.
        - `interval`: the duration between repeated copies. By default the result is copied once.
        - `retention`: the duration for which tuples are stored. Unlimited by default.
        - `cleanup`, `cleanup_interval`: a predicate that selects tuples to delete, and the duration between its runs.
        - `replace`: allow a different definition. A change to anything but `retention`, `cleanup`, `cleanup_interval`
          or `interval` drops the stored tuples.
        """
        options = {"kind": kind, "store": store, "query": query, "interval": interval, "retention": retention}
        return await self._open_republisher(
            AsyncArchiver, name, sql, replace, **options, cleanup=cleanup, cleanup_interval=cleanup_interval
        )

    async def rollup(
        self,
        name: str,
        sql: str | None = None,
        *,
        period: Duration | None = None,
        max_elements: int | None = None,
        idle_flush: Duration | None = None,
        history_retention: Duration | None = None,
        store: str | None = None,
        replace: bool = False,
    ) -> AsyncRollup:
        """Create or reopen a roll-up, which maintains the table `name` with the aggregates of `sql` per time window.

        Returns after the retained history has been aggregated. Without `sql`, returns a handle to an existing roll-up.

        Parameters:
        - `period`: the duration of a window. Required with `sql`.
        - `max_elements`: the number of open windows above which they are written early. By default there is no limit.
        - `idle_flush`: the duration without input after which open windows are written. Defaults to 1 second.
        - `history_retention`: the history retention of the table `name`, as a duration.
        - `store`: the name of a PostgreSQL store in which an archiver of the same name also stores the rows.
        - `replace`: allow a different definition. A change to `sql` or `period` drops the existing rows.
        """
        options = {"period": period, "max_elements": max_elements, "idle_flush": idle_flush, "store": store}
        return await self._open_republisher(
            AsyncRollup, name, sql, replace, **options, history_retention=history_retention
        )

    async def watch(
        self,
        name: str,
        sql: str | None = None,
        *,
        hold: Duration = 0,
        stale_after: Duration | None = None,
        replace: bool = False,
    ) -> AsyncWatch:
        """Create or reopen a watch, which publishes `enter`, `leave` and `stale` events to the table `name`.

        It evaluates `sql` on each key's latest tuple. Without `sql`, returns a handle to an existing watch.

        Parameters:
        - `hold`: the duration for which a key must match the WHERE clause before `enter`.
        - `stale_after`: the duration without a tuple after which a key is `stale`. By default, never.
        - `replace`: allow a different definition, which drops the existing events.
        """
        return await self._open_republisher(AsyncWatch, name, sql, replace, hold=hold, stale_after=stale_after)

    async def archivers(self) -> list[dict[str, Any]]:
        """Return the status of each archiver, including its `state`, `lag` in seconds and `last_error`."""
        return await self._list_republishers(AsyncArchiver)

    async def rollups(self) -> list[dict[str, Any]]:
        """Return the status of each roll-up, including its `state`, `lag` in seconds and `last_error`."""
        return await self._list_republishers(AsyncRollup)

    async def watches(self) -> list[dict[str, Any]]:
        """Return the status of each watch, including its `state`, `lag` in seconds and `last_error`."""
        return await self._list_republishers(AsyncWatch)

    async def submit(
        self, report: bytes | PathName, mapping: str = "rteval", *, name: str | None = None
    ) -> AsyncSubmission:
        """Upload a report, which the servlet stores and converts to tuples in the background.

        `report` is the content as bytes, or the path of a file; either may be gzip-compressed. `mapping` names the
        servlet's rules for the conversion. `name` labels the submission, and defaults to the file's name.
        """
        return await AsyncSubmission.send(self._transport, report, mapping, name)

    async def submission(self, submission_id: str) -> AsyncSubmission:
        """Return a handle to an existing submission. The id is not checked until the first call."""
        return AsyncSubmission(self._transport, submission_id)

    async def submissions(self) -> list[dict[str, Any]]:
        """Return the status of each of the caller's submissions; or of all submissions, for the monitor role."""
        return list((await self._transport.call("GET", build_path("submissions")))["submissions"])

    async def import_tuples(self, table: str, exported: Any, *, keep_for: Duration | None = None) -> int:
        """Import exported tuples into the history of `table`, and return the number that were not already there.

        `exported` is an Arrow table that includes all metadata columns. `keep_for` is the duration for which the
        imported tuples are retained.
        """
        target = build_path("tables", table, "import")
        if keep_for is not None:
            target += f"?keep_for={to_seconds(keep_for, 'keep_for'):f}"
        return int(
            (await self._transport.call("POST", target, request_body.encode_rows(exported, None)[0]))["imported"]
        )

    async def cancel_cleanup(self, producer_id: str, table: str) -> None:
        """Cancel the clean-up predicate of a producer for `table`, which otherwise outlives the producer."""
        await self._transport.call("DELETE", build_path("producers", producer_id, "tables", table, "cleanup"))

    async def describe(self, table: str) -> dict[str, Any]:
        """Return the name, columns, primary key and retention of `table`."""
        return dict(await self._transport.call("GET", build_path("tables", table)))

    async def status(self) -> dict[str, Any]:
        """Return the servlet's problems, tables, republishers, producers, consumers, clean-up rules and jobs."""
        return dict(await self._transport.call("GET", build_path("status")))

    async def sites(self) -> list[dict[str, Any]]:
        """Return the grid's sites, each with the state that it last reported to the registry."""
        return list((await self._transport.call("GET", build_path("sites")))["sites"])

    async def retire_site(self, name: str, *, retired: bool = True) -> None:
        """Retire the site `name`, so that queries and streams no longer need it. `retired=False` reinstates it."""
        await self._transport.call("PATCH", build_path("sites", name), {"retired": retired})

    async def create_token(
        self, name: str, *, groups: Sequence[str] = (), roles: Sequence[str] = (), expires_in: Duration = "90d"
    ) -> dict[str, Any]:
        """Issue a token for the principal `name` with `groups` and `roles`, valid for the duration `expires_in`.

        The `token` field of the result is the only copy of the secret.
        """
        request = {"name": name, "groups": groups, "roles": roles, "expires_in": expires_in}
        return dict(await self._transport.call("POST", build_path("tokens"), request))

    async def tokens(self) -> list[dict[str, Any]]:
        """Return the metadata of the issued tokens, without their secrets."""
        return list((await self._transport.call("GET", build_path("tokens")))["tokens"])

    async def revoke_token(self, name_or_id: str) -> list[dict[str, Any]]:
        """Revoke all tokens of a name, or one token by id, and return their metadata. Their open streams end."""
        if redact_secrets(name_or_id) != name_or_id:  # The token would be sent in a URL, which proxies log.
            raise PermanentError(
                ErrorCode.BAD_REQUEST, "pass the token's name or id, not the token; see `rgma token list`"
            )
        return list((await self._transport.call("DELETE", build_path("tokens", name_or_id)))["tokens"])

    async def review_access(self) -> dict[str, Any]:
        """Return the valid `tokens`, the `grants`, the trusted `sites` and `issuer`, and any `unconfirmed_restore`."""
        return dict(await self._transport.call("GET", build_path("access")))

    async def confirm_access(self, *, sites_only: bool = False) -> dict[str, Any] | None:
        """Confirm the tokens, grants and sites of a restored servlet; with `sites_only`, only the sites.

        Returns the description of the restore if it is still unconfirmed, else None.
        """
        response = await self._transport.call("POST", build_path("access", "confirm"), {"sites_only": sites_only})
        return dict(restore) if (restore := response["unconfirmed_restore"]) else None

    async def caller(self) -> dict[str, Any]:
        """Return the name, groups and roles of this connection's token."""
        return dict(await self._transport.call("GET", build_path("caller")))

    async def console_link(self) -> str:
        """Return a URL that signs a browser in to the web console with this connection's token.

        The URL works once, within 10 minutes.
        """
        code = (await self._transport.call("POST", build_path("sign-ins")))["code"]
        return f"{(await self.endpoint()).url}/#code={code}"

    async def endpoint(self) -> Endpoint:
        """Return the `url` and the `token` that requests currently use."""
        return await self._transport.get_endpoint()

    async def backup(self, file: PathName) -> int:
        """Download a backup of the servlet to the path `file`, and return its size in bytes.

        The file is created or replaced atomically. Raises `PermanentError` (`bad_request`) if its directory does not
        exist, or if it exists and is not a regular file.
        """
        return await backups.download_backup(self._transport, Path(file))

    async def close(self) -> None:
        """Stop all heartbeats and close the idle HTTP connections."""
        self._heartbeat_scheduler.stop()
        try:
            await self._transport.runtime.cancel_jobs()
        finally:
            self._transport.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _open_republisher[R: AsyncRepublisher](
        self, republisher_class: type[R], name: str, sql: str | None, replace: bool, **options: object
    ) -> R:
        if sql is None:
            return republisher_class(self._transport, name)
        return await republisher_class.open(self._transport, name, options | {"sql": sql, "replace": replace})

    async def _list_republishers(self, republisher_class: type[AsyncRepublisher]) -> list[dict[str, Any]]:
        collection_name = republisher_class.collection_name
        return list((await self._transport.call("GET", build_path(collection_name)))[collection_name])

    async def _run_query(self, query_type: str, sql: str, params: Params, **options: object) -> AsyncResult:
        request = {"type": query_type, "sql": sql, "params": params, **options}
        return await AsyncResult.fetch(self._transport, build_path("query"), request)


class Grid(BlockingWrapper[AsyncGrid]):
    __doc__ = AsyncGrid.__doc__

    execute = make_blocking(AsyncGrid.execute, Result)
    latest = make_blocking(AsyncGrid.latest, Result)
    history = make_blocking(AsyncGrid.history, Result)
    continuous = make_blocking(AsyncGrid.continuous, Consumer)
    drop_consumer = make_blocking(AsyncGrid.drop_consumer)
    reconnect = make_blocking(AsyncGrid.reconnect, Producer)
    archiver = make_blocking(AsyncGrid.archiver, Archiver)
    rollup = make_blocking(AsyncGrid.rollup, Rollup)
    watch = make_blocking(AsyncGrid.watch, Watch)
    archivers = make_blocking(AsyncGrid.archivers)
    rollups = make_blocking(AsyncGrid.rollups)
    watches = make_blocking(AsyncGrid.watches)
    submit = make_blocking(AsyncGrid.submit, Submission)
    submission = make_blocking(AsyncGrid.submission, Submission)
    submissions = make_blocking(AsyncGrid.submissions)
    import_tuples = make_blocking(AsyncGrid.import_tuples)
    cancel_cleanup = make_blocking(AsyncGrid.cancel_cleanup)
    describe = make_blocking(AsyncGrid.describe)
    status = make_blocking(AsyncGrid.status)
    sites = make_blocking(AsyncGrid.sites)
    retire_site = make_blocking(AsyncGrid.retire_site)
    create_token = make_blocking(AsyncGrid.create_token)
    tokens = make_blocking(AsyncGrid.tokens)
    revoke_token = make_blocking(AsyncGrid.revoke_token)
    review_access = make_blocking(AsyncGrid.review_access)
    confirm_access = make_blocking(AsyncGrid.confirm_access)
    caller = make_blocking(AsyncGrid.caller)
    console_link = make_blocking(AsyncGrid.console_link)
    endpoint = make_blocking(AsyncGrid.endpoint)
    backup = make_blocking(AsyncGrid.backup)
    close = make_blocking(AsyncGrid.close)

    def __init__(self, transport: Transport) -> None:
        super().__init__(AsyncGrid(transport))

    @overload
    def producer(self, kind: str = ..., *, spool: None = ..., **options: Any) -> Producer: ...

    @overload
    def producer(self, kind: str = ..., *, spool: PathName, **options: Any) -> SpoolingProducer: ...

    def producer(  # type: ignore[misc]
        self,
        kind: str = "full",
        *,
        name: str | None = None,
        termination_interval: Duration = 600,
        auto_timestamp: bool = True,
        tuple_checking: bool = True,
        store: str | None = None,
        replace: bool = False,
        spool: PathName | None = None,
        spool_size: int = 1 << 30,
    ) -> Producer | SpoolingProducer:
        """Open a producer. Call its `declare_table` before inserting.

        Parameters:
        - `kind`: "full" stores history and latest tuples; "history" and "latest" store one of them; "resilient" and
          "stream" store neither. All serve continuous queries. All but "stream" sync an insert to disk before it
          returns.
        - `name`: opening the same name again returns the same producer, with its declarations.
        - `termination_interval`: the duration without a request or heartbeat after which the producer expires.
        - `auto_timestamp`: if False, a row without `RgmaTimestamp` is an error instead of getting the time of the call.
        - `tuple_checking`: if False, rows are not checked against the declared predicate.
        - `store`: the name of a PostgreSQL store for the history of this producer's tuples.
        - `replace`: required to change `kind`, `auto_timestamp` or `tuple_checking` under an existing `name`.
        - `spool`: a directory. Inserts are appended to a log there and sent in the background, so they never wait for
          the servlet. Raises `PermanentError` (`spool_in_use`) if another producer has it open.
        - `spool_size`: the maximum size of that log, in bytes.
        """
        options = ProducerOptions(kind, name, termination_interval, auto_timestamp, tuple_checking, store, replace)
        grid = self._wrapped
        if spool is None:
            return Producer(run_blocking(grid.producer(**options._asdict())))
        return SpoolingProducer(grid._transport, grid._heartbeat_scheduler, options._asdict(), Path(spool), spool_size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
