"""Serves small inserts on the event loop, without a task, so that concurrent ones share a group commit.

What follows from a request's URL and headers alone, such as its route, token and formats, is cached as an endpoint.
Concurrent requests are first all read, then all converted, then committed and answered. Each stage then runs with warm
CPU caches, and an endpoint's token and grants are checked once for the batch.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import msgspec

from rgma.transport.discovery import SITE_HEADER
from rgma_servlet.auth.authenticator import Authenticator
from rgma_servlet.auth.principal import Principal
from rgma_servlet.http.credentials import extract_token
from rgma_servlet.http.messages import Headers, Request, Response
from rgma_servlet.http.routing import Route
from rgma_servlet.http.uploads import MAX_SMALL_BODY_BYTES, BodyReader
from rgma_servlet.ingest.group_commit import GroupCommitter, Outcome, OutcomeCallback

_SITE_HEADER_KEY = SITE_HEADER.lower()
_MAX_CACHED_BYTES = 48 << 20
# Apart from its key.
_BYTES_PER_ENDPOINT = 1024
# The loop runs a callback once before it polls the sockets again, and once after.
_MAX_IDLE_ITERATIONS = 2
# A batch of this many requests has amortised its fixed cost, and waits for no more.
_TARGET_REQUEST_COUNT = 64
# Converting this much takes about 10 ms. A request's fixed cost is counted as bytes too.
_MAX_BATCH_BYTES, _BYTES_PER_REQUEST = 128 << 10, 256
# While requests arrive one at a time, one in this many still waits for others, to notice when that changes.
_PROBE_INTERVAL = 16

type _EndpointKey = tuple[str | None, ...]


class BatchView(Protocol):
    """Stores the bodies that one principal sends with one URL and one set of formats."""

    def start_batch(self) -> None:
        """Discard the results of the checks that `try_start_now` has made for the previous batch."""

    def try_start_now(self, request: Request, body: bytes, on_outcome: OutcomeCallback) -> bool:
        """As `try_start`, but also return False if that would have to wait."""

    async def try_start(self, request: Request, body: bytes, on_outcome: OutcomeCallback) -> bool:
        """Submit `body` for a group commit. Return False, with no effect, if it needs the route's own view."""

    def get_response(self, tuple_count: int) -> Response:
        """Return the response to a success. Other requests may share it."""


# Takes the principal, a request and its path arguments. It returns None if such requests need the route's own view.
type BatchViewFactory = Callable[[Principal, Request, Mapping[str, str]], BatchView | None]


class _Endpoint(msgspec.Struct):
    token: str
    view: BatchView
    # The last batch for which `token` was checked.
    batch_number: int = 0


class BatchServer:
    """`view_factories` are by the rule of their POST route. `build_error_response` also counts and logs the error.

    `site_headers` are added to each response.
    """

    def __init__(
        self,
        view_factories: Mapping[str, BatchViewFactory],
        committer: GroupCommitter,
        authenticator: Authenticator,
        body_reader: BodyReader,
        build_error_response: Callable[[Request, Exception], Response],
        site_headers: Headers,
    ) -> None:
        self._view_factories = view_factories
        self._committer = committer
        self._authenticator = authenticator
        self._body_reader = body_reader
        self._build_error_response = build_error_response
        self._site_headers = site_headers
        self._endpoints: dict[_EndpointKey, _Endpoint] = {}
        self._cached_bytes = 0
        self._queue: deque[tuple[_Endpoint, Request]] = deque()
        self._batch_number = 0
        # How many more lone requests are served without waiting for others.
        self._immediate_count = 0

    def try_start(self, request: Request) -> bool:
        """Implements `RequestHandler.try_start_batched`, for a request whose endpoint is cached."""
        if not (endpoint := self._endpoints.get(_build_endpoint_key(request))):
            return False
        self._queue.append((endpoint, request))
        if self._immediate_count:
            self._immediate_count -= 1
            self._serve_batch()
        elif len(self._queue) == 1:
            asyncio.get_running_loop().call_soon(self._await_arrivals, 1, 0)
        return True

    async def try_serve(
        self, route: Route, path_arguments: Mapping[str, str], principal: Principal, request: Request, body: bytes
    ) -> Response | None:
        """Serve an authenticated request that `try_start` has not taken, and cache its endpoint.

        Return None if it needs the route's own view.
        """
        build_view = self._view_factories.get(route.rule)
        if not build_view or request.method != "POST" or request.was_batched or len(body) > MAX_SMALL_BODY_BYTES:
            return None
        if not (view := build_view(principal, request, path_arguments)):
            return None
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        if not await view.try_start(request, body, future.set_result):
            return None
        asyncio.get_running_loop().call_soon(self._committer.start_commit)
        self._cache_endpoint(_build_endpoint_key(request), _Endpoint(extract_token(request), view))
        if isinstance(outcome := await asyncio.shield(future), Exception):
            raise outcome
        return None if outcome is None else msgspec.structs.replace(view.get_response(outcome))

    def _await_arrivals(self, previous_count: int, idle_count: int) -> None:
        request_count = len(self._queue)
        idle_count = idle_count + 1 if request_count == previous_count else 0
        if idle_count < _MAX_IDLE_ITERATIONS and request_count < _TARGET_REQUEST_COUNT:
            asyncio.get_running_loop().call_soon(self._await_arrivals, request_count, idle_count)
        else:
            self._immediate_count = _PROBE_INTERVAL - 1 if request_count == 1 else 0
            self._serve_batch()

    def _serve_batch(self) -> None:
        queue, remaining_bytes = self._queue, _MAX_BATCH_BYTES
        self._batch_number = batch_number = self._batch_number + 1
        while queue and remaining_bytes > 0:
            endpoint, request = queue.popleft()
            view = endpoint.view
            on_outcome = partial(self._respond, view, request)
            try:
                if endpoint.batch_number != batch_number and self._authenticator.find_valid_token(endpoint.token):
                    endpoint.batch_number = batch_number
                    view.start_batch()
                body = self._body_reader.get_small_body(request) if endpoint.batch_number == batch_number else None
                remaining_bytes -= len(body or b"") + _BYTES_PER_REQUEST
                if body is None or not view.try_start_now(request, body, on_outcome):
                    request.connection.serve_alone()
            except Exception as error:
                on_outcome(error)
        if queue:
            asyncio.get_running_loop().call_soon(self._serve_batch)
        self._committer.start_commit()

    def _respond(self, view: BatchView, request: Request, outcome: Outcome) -> None:
        if isinstance(outcome, int):
            request.connection.respond(view.get_response(outcome), self._site_headers)
        elif outcome:
            request.connection.respond(self._build_error_response(request, outcome), self._site_headers)
        else:
            request.was_batched = True
            request.connection.serve_alone()

    def _cache_endpoint(self, key: _EndpointKey, endpoint: _Endpoint) -> None:
        if key not in self._endpoints:
            if self._cached_bytes > _MAX_CACHED_BYTES:
                self._endpoints, self._cached_bytes = {}, 0
            self._endpoints[key] = endpoint
            self._cached_bytes += _BYTES_PER_ENDPOINT + 2 * sum(map(len, filter(None, key)))


def _build_endpoint_key(request: Request) -> _EndpointKey:
    target, headers = request.target, request.headers
    return (
        request.method,
        target.path,
        target.query_string,
        headers.get("authorization"),
        headers.get("accept"),
        headers.get("content-type"),
        headers.get(_SITE_HEADER_KEY),
    )
