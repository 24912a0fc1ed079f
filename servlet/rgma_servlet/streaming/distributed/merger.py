"""Merges a consumer's site readers into one stream. Each frame has one site's rows, and a cursor for all sites."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from rgma.cursor import Cursor
from rgma.errors import PermanentError
from rgma_servlet.query.frames import Frame
from rgma_servlet.streaming.distributed.site_readers import FetchRequest, LocalSiteReader, PendingFetch, SiteReader

# How long a read with no wait time gives the sites to report that they have no rows.
_NO_WAIT_TIMEOUT_SECONDS = 5.0


class StreamSources(NamedTuple):
    """Looked up again after every wake-up, because sites can join and permissions can change."""

    readers: dict[str, SiteReader]
    permission_hash: str


class _ClientRead:
    """The state of one pop request."""

    def __init__(self, cursor: Cursor, max_count: int | None, wait_seconds: float) -> None:
        self.cursor = cursor
        self.max_count = max_count
        self.is_long_poll = bool(wait_seconds)
        self.start_time = time.monotonic()
        self.deadline = self.start_time + (wait_seconds or _NO_WAIT_TIMEOUT_SECONDS)
        # For a read with no wait time: the sites that have reported no rows since it started.
        self.exhausted_sites: set[str] = set()

    def create_fetch_request(self, site: str, permission_hash: str) -> FetchRequest:
        return FetchRequest(self.cursor.site_positions.get(site), self.max_count, permission_hash)

    def merge_cursor(self, site: str, site_cursor: str) -> Cursor:
        return self.cursor.move_to(site, Cursor.decode(site_cursor).position, self.cursor.site_positions)


class StreamMerger:
    """Its methods run on the event loop."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self.local_reader = LocalSiteReader(self.wake_waiters)
        self._newest_read: _ClientRead | None = None
        # By site id: the monotonic time at which its rows were last delivered.
        self._last_delivery_times: dict[str, float] = {}
        # The sites whose last frame had "more" set.
        self._sites_with_backlog: set[str] = set()

    def wake_waiters(self) -> None:
        self._changed.set()

    async def read_frame(
        self,
        cursor: Cursor,
        max_count: int | None,
        wait_seconds: float,
        get_sources: Callable[[], Awaitable[StreamSources]],
    ) -> tuple[Cursor, Frame | None]:
        """Return the new cursor and the next frame, which is None if no rows arrive within `wait_seconds`.

        If `wait_seconds` is 0, None means that no reachable site has rows. The least recently served site has priority.
        """
        read = _ClientRead(cursor, max_count, wait_seconds)
        self._newest_read = read  # Supersedes an earlier read, whose client has abandoned it.
        self.wake_waiters()
        while True:
            readers, permission_hash = await get_sources()
            if self._newest_read is not read:
                break
            sites = readers.keys() - read.exhausted_sites
            for site in sorted(sites, key=lambda site_id: self._last_delivery_times.get(site_id, 0.0)):
                if frame := self._poll_reader(site, readers[site], read, permission_hash):
                    fields = {"cursor": read.cursor.encode(), "more": bool(self._sites_with_backlog & readers.keys())}
                    return read.cursor, replace(frame, fields=fields, encoded={})
            if not await self._wait_for_fetch(read, [readers[site] for site in readers.keys() - read.exhausted_sites]):
                break
        return read.cursor, None

    def _poll_reader(self, site: str, reader: SiteReader, read: _ClientRead, permission_hash: str) -> Frame | None:
        """Return the reader's rows if it has a completed fetch that is valid for `read`, and advance `read.cursor`.

        Starts the next fetch when one is needed.
        """
        fetch_request = read.create_fetch_request(site, permission_hash)
        pending_fetch = reader.pending_fetch
        if pending_fetch and pending_fetch.fetch_request != fetch_request:
            pending_fetch = None
        if pending_fetch is None or not pending_fetch.task.done():
            if pending_fetch is None or (pending_fetch.is_long_poll and not read.is_long_poll):
                reader.start_fetch(fetch_request, read.is_long_poll)
            return None
        if self._is_stale(site, pending_fetch, read):
            reader.start_fetch(fetch_request, is_long_poll=False)
            return None
        if (frame := self._consume_fetch(site, reader, read)) is None:
            return None
        if read.is_long_poll or site in self._sites_with_backlog:  # Prefetch while the client processes this frame.
            reader.start_fetch(
                read.create_fetch_request(site, permission_hash), is_long_poll=site not in self._sites_with_backlog
            )
        # The empty response predates this read, so fetch again.
        elif not frame.row_count and pending_fetch.start_time < read.start_time:
            reader.start_fetch(read.create_fetch_request(site, permission_hash), is_long_poll=False)
        elif not frame.row_count:
            read.exhausted_sites.add(site)
        return frame if frame.row_count else None

    def _consume_fetch(self, site: str, reader: SiteReader, read: _ClientRead) -> Frame | None:
        """Advance `read` past the reader's completed fetch, and return its frame.

        Return None after a temporary error.
        """
        self._sites_with_backlog.discard(site)
        try:
            frame = reader.collect_frame()
        except PermanentError as error:
            error.cursor = error.cursor and read.merge_cursor(site, error.cursor).encode()
            raise
        if frame:
            read.cursor = read.merge_cursor(site, frame.fields["cursor"])
            if frame.fields["more"]:
                self._sites_with_backlog.add(site)
            if frame.row_count:
                self._last_delivery_times[site] = time.monotonic()
        return frame

    def _is_stale(self, site: str, pending_fetch: PendingFetch, read: _ClientRead) -> bool:
        if error := pending_fetch.task.exception():  # An error that predates this read may no longer apply.
            return isinstance(error, PermanentError) and pending_fetch.start_time < read.start_time
        # The site found no superseding tuples, but another site's frame delivered since then may have had one.
        other_delivery_times = (
            delivery_time for other_site, delivery_time in self._last_delivery_times.items() if other_site != site
        )
        return read.cursor.changes_only and any(
            delivery_time > pending_fetch.start_time for delivery_time in other_delivery_times
        )

    async def _wait_for_fetch(self, read: _ClientRead, readers: list[SiteReader]) -> bool:
        """Wait until a fetch completes or a failed site can be retried. Return False if `read` is finished."""
        now = time.monotonic()
        if now >= read.deadline or not (read.is_long_poll or any(reader.error is None for reader in readers)):
            return False
        if not any(reader.pending_fetch and reader.pending_fetch.task.done() for reader in readers):
            retry_times = [reader.retry_time for reader in readers if not reader.pending_fetch]
            timer = asyncio.get_running_loop().call_later(min([read.deadline, *retry_times]) - now, self.wake_waiters)
            self._changed.clear()
            try:
                await self._changed.wait()
            finally:
                timer.cancel()
        return True
