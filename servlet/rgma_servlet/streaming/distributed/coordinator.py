"""Coordinates distributed continuous queries: chooses the sites that a consumer reads, and maintains its proxies."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.common.thread_pool import ThreadPool
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.model.tables import Table
from rgma_servlet.schema.authorization import get_owner_principal
from rgma_servlet.sessions.instances import EXPIRED, Consumer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.streaming.distributed.merger import StreamMerger
from rgma_servlet.streaming.distributed.site_readers import RemoteReaderContext, RemoteSiteReader
from rgma_servlet.streaming.plans import StreamPlan, StreamPlanner

_BACKGROUND_THREADS = 4
# With more consumers than this, each run of `reconcile_readers` continues where the previous one stopped.
_MAX_CONSUMERS_PER_RUN = 250


class DistributedStream:
    """The in-memory state of one consumer session: its merger, and its remote readers by site id."""

    def __init__(self, session_token: str, sql: str) -> None:
        self.identity = session_token, sql
        self.merger = StreamMerger()
        self.readers: dict[str, RemoteSiteReader] = {}
        # The catalog version from which `readers` was built.
        self.catalog_version = -1


class StreamCoordinator:
    """Owns the `DistributedStream` of each consumer."""

    def __init__(
        self,
        peers: PeerClient,
        coverage: Coverage,
        planner: StreamPlanner,
        tracker: SessionTracker,
        open_pool: ThreadPool,
    ) -> None:
        self._peers = peers
        self._coverage = coverage
        self._planner = planner
        self._tracker = tracker
        self._background_executor = ThreadPoolExecutor(_BACKGROUND_THREADS, "proxy")
        self._reader_context = RemoteReaderContext(peers, tracker, open_pool, self._background_executor)
        self._unreconciled_ids: deque[str] = deque()
        self._lock = threading.Lock()  # Guards `_streams_by_consumer`.
        self._streams_by_consumer: dict[str, DistributedStream] = {}

    def get_stream(self, consumer: Consumer, plan: StreamPlan) -> DistributedStream:
        """Return the consumer's stream, with a reader for each remote site whose coverage now overlaps the query."""
        catalog_version = self._peers.replica.version
        with self._lock:
            stream = self._streams_by_consumer.get(consumer.id)
            # Use the tracker's copy, because `consumer` may predate a commit.
            saved_consumer = self._tracker.consumers.get(consumer.id, consumer)
            identity = saved_consumer.session_token, saved_consumer.sql
            if identity != (consumer.session_token, consumer.sql):
                raise PermanentError(ErrorCode.TAKEN_OVER, f"consumer {consumer.name} was taken over by another client")
            if stream is None or stream.identity != identity:
                for reader in stream.readers.values() if stream else ():
                    reader.detach_proxy()
                stream = self._streams_by_consumer[consumer.id] = DistributedStream(*identity)
            if stream.catalog_version != catalog_version:
                create_reader = partial(
                    RemoteSiteReader, stream.merger.wake_waiters, self._reader_context, saved_consumer, plan
                )
                sites = self._coverage.find_remote_sites(plan.log.table, plan.query.region)
                stream.readers = {site: stream.readers.get(site) or create_reader(site) for site in sites}
                stream.catalog_version = catalog_version
            for reader in stream.readers.values():
                reader.consumer = saved_consumer
            return stream

    def find_source_sites(self, table: Table, query: ContinuousQuery) -> set[str]:
        return set(self._coverage.find_sites(table, query.region))

    def reconcile_readers(self) -> None:
        """Create, update and close proxies, so that each site pins its log even for a disconnected consumer."""
        if self._peers.is_single_site:
            return
        consumer_ids = self._unreconciled_ids
        if not consumer_ids:
            consumer_ids.extend(list(self._tracker.consumers))
        for _ in range(min(len(consumer_ids), _MAX_CONSUMERS_PER_RUN)):
            consumer = self._tracker.consumers.get(consumer_ids.popleft())
            if consumer and not consumer.is_proxy and consumer.state != EXPIRED:
                with suppress(PermanentError):  # The client gets this error at its next read.
                    plan = self._planner.get_plan(get_owner_principal(consumer), consumer)
                    for reader in self.get_stream(consumer, plan).readers.values():
                        reader.schedule_reconcile(self._tracker.get_idle_seconds(consumer.id))
        with self._lock:
            for removed_id in self._streams_by_consumer.keys() - self._tracker.consumers.keys():
                for reader in self._streams_by_consumer.pop(removed_id).readers.values():
                    reader.close_proxy()

    def close(self) -> None:
        self._background_executor.shutdown(wait=False, cancel_futures=True)

    def filter_consumers_of_site(self, site: str, consumer_ids: list[str]) -> list[str]:
        """Return those of `consumer_ids` that still need a proxy at `site`."""
        return [
            consumer.id
            for consumer in map(self._tracker.consumers.get, consumer_ids)
            if consumer and self._may_read_site(consumer, site)
        ]

    def _may_read_site(self, consumer: Consumer, site: str) -> bool:
        if (table := self._peers.replica.tables.get(consumer.table_id)) is None:
            return False
        try:
            query = self._planner.get_plan(get_owner_principal(consumer), consumer).query
        except PermanentError:  # The revoked privilege may be granted again.
            return True
        site_coverage = self._coverage.get_by_site(table).get(site)
        return site_coverage is None or site_coverage.overlaps_region(query.region)
