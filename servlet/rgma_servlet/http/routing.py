"""Declares the API's routes, in Flask blueprints.

A view that is a plain function is a Flask view, which runs in a thread pool. A view that is a coroutine function runs
on the event loop, and must pass anything that blocks or takes over a millisecond to `Call.run_blocking`.
"""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import flask

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet import api_types
from rgma_servlet.auth.authenticator import Authenticator
from rgma_servlet.auth.principal import VerifiedToken
from rgma_servlet.common.settings import Settings
from rgma_servlet.grid.rpc_messages import PeerRequest
from rgma_servlet.http import decoding, encoding, wsgi
from rgma_servlet.http.messages import Request, Response
from rgma_servlet.http.workers import Pool, Workers
from rgma_servlet.sql import limits

# A pseudo-role: the token must be one that another servlet signed to act for a principal.
PEER = "peer"
CALL_ENVIRON_KEY = "rgma.call"
# The caches of matched routes are large because each producer inserts at a separate path.
MAX_CACHED_PATHS, MAX_CACHED_PATH_LENGTH = 50_000, 200


class Route(NamedTuple):
    method: str
    rule: str
    view: Callable[..., Any]
    # A request class, which is decoded for the view, or the name of a body type that the view decodes itself.
    request_type: type[Any] | str | None
    response_schema: str
    # The role that the token must have. With None, the service checks grants and ownership.
    role: str | None
    # Whether to refresh the catalog from the registry first, so that the view sees every acknowledged change.
    needs_current_catalog: bool
    # The pool for its blocking work.
    pool: Pool
    runs_on_loop: bool

    @property
    def summary(self) -> str:
        """The view's docstring on one line, for the OpenAPI description."""
        return " ".join((self.view.__doc__ or "").split())

    def authorize(self, verified_token: VerifiedToken) -> None:
        """Raise `PermanentError` (`forbidden`) unless `verified_token` has the route's role."""
        if self.role == PEER and verified_token.delegating_site_id is None:
            raise PermanentError(ErrorCode.FORBIDDEN, f"only another servlet may {self.method} {self.rule}")
        if self.role not in (None, PEER):
            verified_token.principal.require_role(str(self.role), f"{self.method} {self.rule}")


class CallContext(NamedTuple):
    """What all calls share."""

    authenticator: Authenticator
    workers: Workers
    settings: Settings


class Call:
    """An authenticated HTTP request, as passed to a view."""

    __slots__ = ("_context", "body", "principal", "request", "response_type", "route", "verified_token")

    def __init__(
        self, context: CallContext, route: Route, verified_token: VerifiedToken, request: Request, body: bytes
    ) -> None:
        self._context = context
        self.route = route
        self.verified_token = verified_token
        self.principal = verified_token.principal
        self.request = request
        self.body = body
        # The content type that the client accepts.
        self.response_type = encoding.negotiate_content_type(request)

    @property
    def is_from_site(self) -> bool:
        """Whether another servlet sent the request. It needs only the local result, and merges the sites itself."""
        return self.verified_token.delegating_site_id is not None

    def check_token(self) -> None:
        """Raise if the token is no longer valid. Long-running requests call this repeatedly."""
        self._context.authenticator.check_validity(self.verified_token)

    def run_blocking[T](self, function: Callable[[], T]) -> Awaitable[T]:
        """Run `function` in the route's thread pool."""
        return self._context.workers.run(self.route.pool, len(self.body), function)

    def decode_request(self) -> tuple[Any, ...]:
        """Return the body as an instance of the route's request class, in a tuple that is empty if it has none."""
        request_type, settings = self.route.request_type, self._context.settings
        if not isinstance(request_type, type):
            return ()
        content = decoding.decode_body(self.request, self.body)
        if issubclass(request_type, PeerRequest):
            return (request_type.parse_body(content),)
        request = api_types.parse_request(request_type, content)
        for sql in api_types.iterate_sql_texts(request):
            limits.check_size(sql, settings.max_sql_length, settings.max_sql_depth)
        return (request,)

    def build_response(self, result: object) -> Response:
        """Encode what a view has returned, unless it is already a response."""
        return result if isinstance(result, Response) else encoding.build_response(self.response_type, result or {})


class ApiBlueprint(flask.Blueprint):
    """A blueprint whose routes need a token. `pool` and `needs_current_catalog` are defaults for its routes."""

    def __init__(
        self, name: str, url_prefix: str = "/v1", pool: Pool = Pool.GENERAL, needs_current_catalog: bool = False
    ) -> None:
        super().__init__(name, __name__, url_prefix=url_prefix)
        self._pool = pool
        self._needs_current_catalog = needs_current_catalog
        self.routes_by_endpoint: dict[str, Route] = {}

    def define_route[View: Callable[..., object]](
        self,
        method: str,
        rule: str,
        request_type: type | str | None = None,
        response_schema: str = "Object",
        role: str | None = None,
        needs_current_catalog: bool = False,
        pool: Pool | None = None,
    ) -> Callable[[View], View]:
        """Return a decorator that registers a view.

        The view takes the `Call`, then the decoded request if the route has a request class, then the path arguments.
        """

        def register_view(view: View) -> View:
            runs_on_loop, endpoint = inspect.iscoroutinefunction(view), f"{method} {rule}".replace(".", "_")
            self.routes_by_endpoint[f"{self.name}.{endpoint}"] = Route(
                method,
                f"{self.url_prefix}{rule}",
                view,
                request_type,
                response_schema,
                role,
                needs_current_catalog or self._needs_current_catalog,
                pool or self._pool,
                runs_on_loop,
            )
            flask_view = None if runs_on_loop else _call_view
            self.add_url_rule(rule, endpoint, flask_view, methods=[method], provide_automatic_options=False)
            return view

        return register_view


def _call_view(**path_arguments: str) -> flask.Response:
    call: Call = flask.request.environ[CALL_ENVIRON_KEY]
    return wsgi.to_flask_response(call.build_response(call.route.view(call, *call.decode_request(), **path_arguments)))
