"""Routes for consumers, which read a continuous query by long polling."""

from functools import partial

from rgma_servlet.api_types import (
    CommitCursorRequest,
    ConsumerSessionRequest,
    DropConsumerRequest,
    OpenConsumerRequest,
    PopRequest,
)
from rgma_servlet.common.counters import Counters
from rgma_servlet.http import encoding
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.http.workers import Pool
from rgma_servlet.streaming.consumers import ConsumerService
from rgma_servlet.streaming.reader import ReadContext
from rgma_servlet.streaming.service import StreamService


def build_routes(stream_service: StreamService, consumer_service: ConsumerService, counters: Counters) -> ApiBlueprint:
    blueprint = ApiBlueprint("consumers", pool=Pool.QUERIES)
    route = blueprint.define_route

    @route("POST", "/consumers", OpenConsumerRequest, "Frame", needs_current_catalog=True)
    async def open_consumer(call: Call, request: OpenConsumerRequest) -> object:
        """Open a consumer, or take over the one with this name. The response has its `id`, `holder` and `cursor`."""
        counters.queries.labels("continuous").inc()
        frame = await stream_service.open_consumer(_create_read_context(call), request, is_proxy=call.is_from_site)
        return encoding.build_frame_response(call.response_type, frame)

    @route("DELETE", "/consumers", DropConsumerRequest)
    def drop_consumer(call: Call, request: DropConsumerRequest) -> None:
        """Delete a named consumer and its committed cursor."""
        consumer_service.drop_consumer(call.principal, request.name)

    @route("POST", "/consumers/<consumer>/pop", PopRequest, "Frame")
    async def pop_rows(call: Call, request: PopRequest, consumer: str) -> object:
        """Get the rows after `cursor`, or after the committed cursor. If there are none, wait for up to `wait`.

        With `?keep_alive=true`, the status is sent at once, and padding is sent during the wait.
        """
        connection, context = call.request.connection, _create_read_context(call)
        connection.cancel_on_disconnect()
        if call.request.target.arguments.get("keep_alive") == "true" and not call.is_from_site:
            send_padding = partial(connection.send_chunk, encoding.get_padding(call.response_type))
            pop_frame = partial(stream_service.pop_with_keep_alives, context, consumer, request, send_padding)
            return encoding.build_deferred_response(call.response_type, pop_frame)
        frame = await stream_service.pop_frame(context, consumer, request, call.is_from_site)
        return encoding.build_frame_response(call.response_type, frame)

    @route("POST", "/consumers/<consumer>/sources", PopRequest, needs_current_catalog=True)
    def list_consumer_sources(call: Call, request: PopRequest, consumer: str) -> object:
        """List the consumer's source sites, with whether each is reachable and the lag of `cursor` behind it."""
        return {"sources": stream_service.get_source_status(call.principal, consumer, request)}

    @route("POST", "/consumers/<consumer>/commit", CommitCursorRequest)
    async def commit_cursor(call: Call, request: CommitCursorRequest, consumer: str) -> None:
        """Commit `cursor` as the position from which the consumer resumes."""
        await stream_service.commit_cursor(call.principal.name, consumer, request)

    @route("POST", "/consumers/<consumer>/heartbeat", ConsumerSessionRequest)
    async def record_consumer_heartbeat(call: Call, request: ConsumerSessionRequest, consumer: str) -> None:
        """Record a heartbeat, which restarts the consumer's termination interval."""
        await stream_service.record_heartbeat(call.principal.name, consumer, request.session_token)

    @route("POST", "/consumers/<consumer>/close", ConsumerSessionRequest)
    async def close_consumer(call: Call, request: ConsumerSessionRequest, consumer: str) -> None:
        """Close the consumer. A named consumer can be reopened at its committed cursor."""
        await stream_service.close_consumer(call.principal.name, consumer, request.session_token)

    return blueprint


def _create_read_context(call: Call) -> ReadContext:
    encode_frame = encoding.FRAME_ENCODERS[encoding.get_frame_type(call.response_type)]
    return ReadContext(call.principal, call.check_token, encode_frame)
