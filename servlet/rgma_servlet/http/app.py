"""Handles every request on the event loop: routes and authenticates it, receives its body, and calls its view.

Every route requires a token, except /health, /ping and the console's files.
"""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import lru_cache, partial

from werkzeug.exceptions import HTTPException, MethodNotAllowed

from rgma.credentials import redact_secrets
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma.transport.discovery import DIFFERENT_SITES_REASON, SITE_HEADER
from rgma_servlet.application import Servlet
from rgma_servlet.auth.principal import VerifiedToken
from rgma_servlet.common.settings import KIB
from rgma_servlet.grid.peers import CATALOG_VERSION_HEADER
from rgma_servlet.http import decoding, encoding, wsgi
from rgma_servlet.http.batch_server import BatchServer
from rgma_servlet.http.builder import build_flask_app
from rgma_servlet.http.credentials import extract_token
from rgma_servlet.http.messages import Request, Response
from rgma_servlet.http.routes import agents, batches
from rgma_servlet.http.routing import (
    CALL_ENVIRON_KEY,
    MAX_CACHED_PATH_LENGTH,
    MAX_CACHED_PATHS,
    Call,
    CallContext,
    Route,
)
from rgma_servlet.http.uploads import BodyReader
from rgma_servlet.http.workers import Pool, Workers

log = logging.getLogger(__name__)

_WARNING_ERROR_CODES = (ErrorCode.BUSY, ErrorCode.LOG_FULL, ErrorCode.DISK_ERROR, ErrorCode.STORE_ERROR)
_STALE_CATALOG_ERROR_CODES = (
    ErrorCode.UNAUTHORIZED,
    ErrorCode.FORBIDDEN,
    ErrorCode.UNKNOWN_TABLE,
    ErrorCode.UNKNOWN_COLUMN,
    ErrorCode.BAD_ROW,
    ErrorCode.RETIRED,
)
_MAX_LOOP_DECODED_BYTES = 16 * KIB
_NON_BLOCKING_BODY_TYPES = (bytes, AsyncGenerator)
_SITE_HEADER_KEY, _VERSION_HEADER_KEY = SITE_HEADER.lower(), CATALOG_VERSION_HEADER.lower()


class Application:
    def __init__(self, servlet: Servlet) -> None:
        self.flask_app, self._routes_by_endpoint = build_flask_app(servlet)
        self._url_adapter = self.flask_app.url_map.bind("")
        self._match_cached = lru_cache(maxsize=MAX_CACHED_PATHS)(self._match_route)
        self._authenticator = servlet.auth.authenticator
        self._replica = servlet.replica
        self._counters = servlet.counters
        self._workers = Workers(servlet.settings)
        self._body_reader = BodyReader(servlet.settings, self._workers.pools[Pool.GENERAL])
        self._call_context = CallContext(self._authenticator, self._workers, servlet.settings)
        self._site_id = servlet.replica.site_id
        self._site_headers = ((SITE_HEADER, self._site_id),)
        self._batch_server = BatchServer(
            batches.build_view_factories(servlet.ingest),
            servlet.ingest.group_committer,
            self._authenticator,
            self._body_reader,
            self._handle_error,
            self._site_headers,
        )
        self.try_start_batched = self._batch_server.try_start

    async def handle_request(self, request: Request) -> Response:
        try:
            # Reject a request addressed to another site: otherwise a retried insert could be stored at both.
            if request.headers.get(_SITE_HEADER_KEY, self._site_id) != self._site_id:
                raise PermanentError(ErrorCode.OTHER_SITE, DIFFERENT_SITES_REASON)
            path = request.target.path
            match_route = self._match_cached if len(path) <= MAX_CACHED_PATH_LENGTH else self._match_route
            route, path_arguments = match_route(request.method, path)
            if route:
                response = await self._serve_route(route, request, path_arguments)
            else:
                response = await self._workers.run(
                    Pool.GENERAL, 0, partial(wsgi.call_flask, self.flask_app, request, {})
                )
            if not isinstance(response.body, _NON_BLOCKING_BODY_TYPES):
                response.body = self._workers.pools[route.pool if route else Pool.GENERAL].iterate(response.body)
        except HTTPException as error:
            response = self._handle_error(request, await self._convert_routing_error(request, error))
        except Exception as error:
            response = self._handle_error(request, error)
        response.headers += self._site_headers
        return response

    def close(self) -> None:
        self._workers.close()

    def _match_route(self, method: str, path: str) -> tuple[Route | None, Mapping[str, str]]:
        """Return the route and the path arguments. The route is None for a Flask view that needs no token."""
        endpoint, path_arguments = self._url_adapter.match(path, method)
        return self._routes_by_endpoint.get(endpoint), path_arguments

    async def _serve_route(self, route: Route, request: Request, path_arguments: Mapping[str, str]) -> Response:
        token = extract_token(request)
        verified_token = self._authenticator.find_valid_token(token) or await self._verify_token(token)
        if route.role:
            route.authorize(verified_token)
        principal = verified_token.principal
        log.debug("%s %s by %s", route.method, route.rule, principal.name)
        try:
            if (body := self._body_reader.get_small_body(request)) is None:
                body = await self._body_reader.read_body(request, principal.name)
            if response := await self._batch_server.try_serve(route, path_arguments, principal, request, body):
                return response
            call = Call(self._call_context, route, verified_token, request, body)
            if not self._replica.has_remote_primary:
                return call.build_response(await self._call_view(call, path_arguments))
            if self._needs_catalog_refresh(call):
                await self._workers.run(route.pool, 0, self._replica.try_refresh)
                call.check_token()
            call_view = partial(self._call_view, call, path_arguments)
            return call.build_response(await self._retry_after_catalog_refresh(route.pool, call_view))
        finally:
            self._body_reader.release_body(request)

    def _call_view(self, call: Call, path_arguments: Mapping[str, str]) -> Awaitable[object]:
        route = call.route
        if not route.runs_on_loop:
            return call.run_blocking(partial(wsgi.call_flask, self.flask_app, call.request, {CALL_ENVIRON_KEY: call}))
        if isinstance(route.request_type, type):
            return _decode_and_call_view(call, path_arguments)
        result: Awaitable[object] = route.view(call, **path_arguments)
        return result

    async def _verify_token(self, token: str) -> VerifiedToken:
        authenticate = partial(self._workers.run, Pool.GENERAL, 0, partial(self._authenticator.authenticate, token))
        return await self._retry_after_catalog_refresh(Pool.GENERAL, authenticate)

    def _needs_catalog_refresh(self, call: Call) -> bool:
        """Return whether the route requires a current catalog, or the calling site's catalog is newer."""
        if not call.is_from_site:
            return call.route.needs_current_catalog
        version = decoding.parse_integer(call.request.headers.get(_VERSION_HEADER_KEY), CATALOG_VERSION_HEADER)
        return (version or 0) > self._replica.applied_version

    async def _retry_after_catalog_refresh[T](self, pool: Pool, operation: Callable[[], Awaitable[T]]) -> T:
        """Run `operation`. If a stale catalog may have caused its error, refresh the catalog and retry once.

        The retry is safe because an operation that raises `PermanentError` has stored nothing.
        """
        replica = self._replica
        version = replica.applied_version
        try:
            return await operation()
        except PermanentError as error:
            may_be_stale = error.code in _STALE_CATALOG_ERROR_CODES and replica.has_remote_primary
            is_refreshed = may_be_stale and await self._workers.run(pool, 0, replica.try_refresh)
            if not is_refreshed or replica.applied_version == version:
                raise
        return await operation()

    async def _convert_routing_error(self, request: Request, error: HTTPException) -> RGMAError:
        """Return `not_found` or `method_not_allowed`, or the authentication error if the request has no valid token."""
        try:
            await self._verify_token(extract_token(request))
        except RGMAError as authentication_error:
            return authentication_error
        code = ErrorCode.METHOD_NOT_ALLOWED if isinstance(error, MethodNotAllowed) else ErrorCode.NOT_FOUND
        path = redact_secrets(request.target.path[:200])
        return PermanentError(code, f"there is no {request.method} {path}; see /v1/openapi.json")

    def _handle_error(self, request: Request, exception: Exception) -> Response:
        """Count and log `exception`, and return its response."""
        error = encoding.to_rgma_error(exception)
        self._counters.errors.labels(error.code).inc()
        remote_address = request.connection.remote_address
        if error.code == ErrorCode.UNAUTHORIZED:
            log.warning("rejected a token from %s: %s", remote_address, error)
        elif error.code in _WARNING_ERROR_CODES:
            log.warning("temporarily rejected a request from %s: %s", remote_address, error)
        else:  # Omit the message, which may quote a tuple.
            log.debug("rejected a %s request from %s: %s", request.method, remote_address, error.code)
        if request.target.path in agents.INFLUXDB_PATHS:
            return agents.build_influxdb_error(request.target.path, error)
        return encoding.build_error_response(encoding.negotiate_content_type(request), error)


async def _decode_and_call_view(call: Call, path_arguments: Mapping[str, str]) -> object:
    is_small = len(call.body) <= _MAX_LOOP_DECODED_BYTES
    arguments = call.decode_request() if is_small else await call.run_blocking(call.decode_request)
    return await call.route.view(call, *arguments, **path_arguments)
