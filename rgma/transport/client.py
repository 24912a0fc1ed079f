"""HTTP requests to a servlet, with authentication, retries and error conversion."""

import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote, urlsplit

from rgma import errors, local
from rgma.codec import wire
from rgma.codec.request_body import Body
from rgma.credentials import TokenFile, find_bearer_token, is_printable_ascii
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.transport.pool import Address, ConnectionPool, Exchange, check_url
from rgma.transport.proxies import is_loopback
from rgma.transport.response import ResponseParser

log = logging.getLogger("rgma")

_DEFAULT_RETRY_SECONDS = 120.0
# A mistyped URL, or a query that needs an unreachable site, should not take two minutes to fail.
_SHORT_RETRY_SECONDS = 10.0
RESPONSE_TIMEOUT_SECONDS = 60.0
_MSGPACK_FIELD_VALUE = wire.MSGPACK.encode()


def build_path(*segments: object) -> str:
    """Return the `/v1/` path with these segments, each percent-encoded."""
    return "/v1/" + "/".join(map(_quote_segment, map(str, segments)))


@lru_cache(maxsize=1024)
def _quote_segment(segment: str) -> str:
    return quote(segment, safe="", errors="replace")


def generate_backoff_delays() -> Iterator[float]:
    """Yield exponential back-off delays in seconds, with jitter so that publishers do not all retry at once."""
    max_delay = 0.05
    while True:
        yield random.uniform(max_delay / 2, max_delay)
        max_delay = min(max_delay * 2, 3.0)


class ProxySizeLimitError(PermanentError):
    """HTTP status 413 from a reverse proxy: the request did not reach the servlet."""


def create_unexpected_response_error(url: str, status: int) -> RGMAError:
    """Return the error for a response that came from a proxy, or from a server that is not a servlet."""
    if status == 413:
        advice = "send smaller vectors, or raise the proxy's limit (client_max_body_size in nginx)"
        return ProxySizeLimitError(
            ErrorCode.TOO_LARGE, f"a proxy at {url} rejected the request with HTTP status 413; {advice}"
        )
    if status >= 500 or status in (408, 429):
        return TemporaryError(ErrorCode.UNREACHABLE, f"{url} returned HTTP status {status}")
    return PermanentError(ErrorCode.BAD_URL, f"{url} did not return a servlet response (HTTP status {status})")


class Endpoint(NamedTuple):
    """The URL and token that requests use. The repr omits the token."""

    url: str
    token: str | None

    def __repr__(self) -> str:
        return f"<rgma.Endpoint {self.url}>"


class FrameStream:
    """A streamed response. Read it with `Transport.read_frame`, and close its `exchange`."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.unpacker = wire.create_unpacker()


class Transport:
    """Sends requests to the servlet at `url`, or to the user's local servlet if `url` is None."""

    def __init__(
        self, url: str | None, token: str | TokenFile | None, connection_pool: ConnectionPool, retry_for: float | None
    ) -> None:
        if url is not None:
            check_url(url)
        if isinstance(token, str) and not is_printable_ascii(token):
            raise PermanentError(ErrorCode.UNAUTHORIZED, "token must contain only printable ASCII characters")
        self._url = url and url.rstrip("/")
        self._token = token
        self._bearer_token = None if token else find_bearer_token()
        self._data_directory = local.get_default_data_directory()
        self._retry_for = retry_for
        self._has_responded = False
        self._local_urls: set[str | None] = set()
        self._connection_pool = connection_pool
        self.runtime = connection_pool.runtime

    async def call(self, method: str, target: str, content: object = None) -> Any:
        """Send a request with retries, and return the decoded response."""
        return await self.retry(lambda: self.call_once(method, target, content))

    async def retry[T](self, attempt: Callable[[], Awaitable[T]], retry_for: float | None = None) -> T:
        """Repeat `attempt` while it raises `TemporaryError`, for `retry_for` seconds from the first failure."""
        deadline = None
        while True:
            try:
                return await attempt()
            except TemporaryError as error:
                if deadline is None:
                    deadline = time.monotonic() + (self._get_retry_timeout(error) if retry_for is None else retry_for)
                    backoff_delays = self.create_backoff()
                    log.info("%s; retrying", error)
                    if error.code == ErrorCode.TOKEN_CHANGED:  # Not an outage, so retry even with a timeout of 0.
                        continue
                if (remaining_seconds := deadline - time.monotonic()) <= 0:
                    raise
            await self.runtime.sleep(min(next(backoff_delays), remaining_seconds))

    def create_backoff(self) -> Iterator[float]:
        return generate_backoff_delays()

    async def call_once(
        self,
        method: str,
        target: str,
        content: object = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = RESPONSE_TIMEOUT_SECONDS,
    ) -> Any:
        return await self.receive(await self.send(method, target, content, headers, timeout))

    async def send(
        self, method: str, target: str, content: object, headers: Mapping[str, str] | None, timeout: float
    ) -> Exchange:
        """Send a request without reading the response. Pass the result to `receive`."""
        return await self._send_to(self._url, method, target, content, headers or {}, timeout)

    async def receive(self, exchange: Exchange) -> Any:
        with exchange:
            self._check_response(exchange, await exchange.read_head())
            data = await exchange.read_body()
        content = wire.unpack(data.lstrip(wire.KEEP_ALIVE_BYTE) or _raise_empty_response())
        if "error" in content:  # After keep-alive bytes, the servlet can no longer change the HTTP status.
            raise self._decode_error(exchange, content)
        return content

    async def open_stream(self, target: str) -> FrameStream:
        """Send a GET request whose response is a series of frames."""
        return FrameStream(await self.send("GET", target, None, None, RESPONSE_TIMEOUT_SECONDS))

    async def read_frame(self, stream: FrameStream) -> dict[str, Any]:
        """Return the next frame. The last one is marked by its content, so the end of `stream` is an error."""
        exchange = stream.exchange
        self._check_response(exchange, await exchange.read_head())
        while (frame := next(stream.unpacker, None)) is None:
            stream.unpacker.feed(await exchange.read_body(is_partial=True) or _raise_empty_response())
        if "error" in frame:
            raise self._decode_error(exchange, frame)
        return frame  # type: ignore[no-any-return]

    async def get_endpoint(self) -> Endpoint:
        return await self.retry(self._find_endpoint)

    def close(self) -> None:
        self._connection_pool.close()

    @property
    def retry_timeout(self) -> float:
        """The retry timeout in seconds: `retry_for`, or its default."""
        return _DEFAULT_RETRY_SECONDS if self._retry_for is None else self._retry_for

    def clone_without_retries(self) -> Transport:
        """Return a transport to the same servlet that does not retry, and can be aborted independently."""
        return Transport(self._url, self._token, self._connection_pool.create_child(), 0)

    def abort(self) -> None:
        """Make the requests in flight, and all later ones, fail. Thread-safe."""
        self._connection_pool.abort()

    def _get_retry_timeout(self, error: TemporaryError) -> float:
        if self._retry_for is not None:
            return self._retry_for
        return (
            _DEFAULT_RETRY_SECONDS
            if self._has_responded and error.code != ErrorCode.SITE_UNREACHABLE
            else _SHORT_RETRY_SECONDS
        )

    async def _find_endpoint(self) -> Endpoint:
        address, token = self._resolve_endpoint(await self._get_current_url())
        return Endpoint(address.url, token)

    async def _get_current_url(self) -> str | None:
        """Return the URL for the next request, or None for the user's local servlet."""
        return self._url

    async def _send_to(
        self, url: str | None, method: str, target: str, content: object, headers: Mapping[str, str], timeout: float
    ) -> Exchange:
        address, token = self._resolve_endpoint(url)
        body = content if isinstance(content, Body) else Body(wire.MSGPACK, wire.pack(content or {}))
        request_headers = {"Accept": wire.MSGPACK, "Content-Type": body.content_type, **headers}
        if token:
            request_headers["Authorization"] = f"Bearer {token}"
        return await self._connection_pool.send(
            address, method, target, None if method == "GET" else body.data, request_headers, timeout
        )

    def _resolve_endpoint(self, url: str | None) -> tuple[Address, str | None]:
        token = _read_token(self._token)
        if url and token and not url.startswith("https:"):
            return Address(url), token
        # Looked up for every request: the servlet may have exited, or restarted on another port.
        local_servlet = local.find_running_servlet(self._data_directory)
        if local_servlet and url in (None, local_servlet.url):
            self._local_urls.add(url)
            return Address(local_servlet.url, local_servlet.certificate), token or local_servlet.token
        # A starting or stopping servlet has its port but no discoverable token, and would return a permanent error.
        if url is None or (url in self._local_urls and local_servlet is None):
            reason = f"no servlet is running in {self._data_directory}; start one with `rgma serve`, or set RGMA_URL"
            raise TemporaryError(ErrorCode.UNREACHABLE, reason)
        return Address(url), token or _read_token(self._get_bearer_token(url))

    def _get_bearer_token(self, url: str) -> str | TokenFile | None:
        """Other services accept this token too, so it is never sent unencrypted beyond loopback."""
        if self._bearer_token is None or self._local_urls & {None, url}:
            return None
        return self._bearer_token if url.startswith("https:") or is_loopback(urlsplit(url).hostname) else None

    def _decode_error(self, exchange: Exchange, content: dict[str, Any]) -> RGMAError:
        error = errors.from_wire(content["error"])
        source = self._token or self._get_bearer_token(exchange.url)
        if error.code == ErrorCode.UNAUTHORIZED and isinstance(source, TokenFile):
            return source.classify_rejection(error, exchange.headers["Authorization"].removeprefix("Bearer "))
        return error

    def _check_response(self, exchange: Exchange, response: ResponseParser) -> None:
        if response.headers.get(b"content-type") != _MSGPACK_FIELD_VALUE:
            raise create_unexpected_response_error(exchange.url, response.status)
        self._has_responded = True


def _read_token(source: str | TokenFile | None) -> str | None:
    return source.get_token() if isinstance(source, TokenFile) else source


def _raise_empty_response() -> NoReturn:
    raise TemporaryError(ErrorCode.UNREACHABLE, "the connection closed before the end of the response")
