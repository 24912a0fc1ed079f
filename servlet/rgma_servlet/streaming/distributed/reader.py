"""Reads a consumer's stream from every site whose coverage may match its query."""

from collections.abc import Callable

from rgma.cursor import Position
from rgma_servlet.api_types import PopRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.model.tables import Table
from rgma_servlet.query.frames import Frame
from rgma_servlet.sessions.instances import Consumer
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.streaming.consumers import ConsumerService, decode_cursor
from rgma_servlet.streaming.distributed.coordinator import StreamCoordinator
from rgma_servlet.streaming.distributed.merger import StreamSources
from rgma_servlet.streaming.distributed.site_readers import SiteReader, attach_proxies
from rgma_servlet.streaming.local_reader import LocalStreamReader, get_wait_seconds
from rgma_servlet.streaming.plans import StreamPlanner
from rgma_servlet.streaming.reader import ReadContext, StreamReader
from rgma_servlet.streaming.scan import replace_cursor
from rgma_servlet.streaming.thread_pools import StreamThreadPools


class DistributedStreamReader(StreamReader):
    def __init__(
        self,
        peers: PeerClient,
        coordinator: StreamCoordinator,
        consumer_service: ConsumerService,
        planner: StreamPlanner,
        local_reader: LocalStreamReader,
        pools: StreamThreadPools,
    ) -> None:
        self._peers = peers
        self._coordinator = coordinator
        self._consumer_service = consumer_service
        self._planner = planner
        self._local_reader = local_reader
        self._pools = pools

    def attach_consumer(self, principal: Principal, consumer: Consumer) -> None:
        readers = self._coordinator.get_stream(consumer, self._planner.get_plan(principal, consumer)).readers
        # A start time instead of a log position marks a site that was unreachable.
        attach_proxies(
            [reader for site, reader in readers.items() if not isinstance(consumer.remote_positions.get(site), int)]
        )

    def find_source_sites(self, table: Table, query: ContinuousQuery) -> set[str]:
        return self._coordinator.find_source_sites(table, query)

    async def read_frame(
        self, context: ReadContext, consumer_id: str, request: PopRequest, should_stop_waiting: Callable[[], bool]
    ) -> Frame:
        peers, local_reader, catalog_version = self._peers, self._local_reader, self._peers.replica.version

        def is_outdated() -> bool:
            return peers.replica.version != catalog_version or should_stop_waiting()

        consumer, plan, _ = await local_reader.authorize_read(context, consumer_id, request.session_token)
        cursor = consumer.grid_cursor if request.cursor is None else decode_cursor(request.cursor)
        processed_cursor = cursor if request.processed_cursor is None else decode_cursor(request.processed_cursor)
        stream = self._coordinator.get_stream(consumer, plan)
        if not (stream.readers or cursor.other_positions) or peers.local_site_id not in cursor.site_positions:
            return await local_reader.read_frame(context, consumer_id, request, is_outdated)
        if consumer.name is None:
            self._consumer_service.release_remote_retention(consumer, processed_cursor)
        local_cursor = self._consumer_service.get_local_cursor(cursor)
        # Only the merged frame is encoded, because its cursor differs.
        local_context = context._replace(encode_frame=_skip_encoding)

        async def read_local_frame(position: Position, max_count: int | None, wait_seconds: float) -> Frame:
            nonlocal catalog_version
            catalog_version = peers.replica.version
            local_request = PopRequest(
                local_cursor._replace(position=position).encode(),
                consumer.session_token,
                wait_seconds,
                max_count,
                self._consumer_service.get_local_cursor(processed_cursor).encode(),
            )
            return await local_reader.read_frame(local_context, consumer_id, local_request, is_outdated)

        async def get_sources() -> StreamSources:
            current_consumer, plan, _ = await local_reader.authorize_read(context, consumer_id, consumer.session_token)
            readers: dict[str, SiteReader] = {
                peers.local_site_id: stream.merger.local_reader,
                **self._coordinator.get_stream(current_consumer, plan).readers,
            }
            return StreamSources(readers, plan.permission_hash)

        if cursor.snapshot:
            frame = await read_local_frame(cursor.position, request.max_count, 0)
            end_cursor = decode_cursor(frame.fields["cursor"])._replace(other_positions=cursor.other_positions)
            frame = replace_cursor(frame, end_cursor)
        else:
            stream.merger.local_reader.read_frame = read_local_frame
            end_cursor, merged_frame = await stream.merger.read_frame(
                cursor, request.max_count, get_wait_seconds(request, consumer), get_sources
            )
            if merged_frame is None:
                return plan.get_empty_frame(end_cursor, False)
            frame = merged_frame
        await self._pools.scans.run(context.encode_frame, frame)
        return frame


def _skip_encoding(_frame: Frame) -> bytes:
    return b""
