"""Pool of persistent HTTP connections. A request can be sent well before its response is read."""

import os
import ssl
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, Self
from urllib.parse import quote, urlsplit

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.runtime.interface import Runtime
from rgma.runtime.threads import ThreadRuntime
from rgma.transport.connection import Connection
from rgma.transport.proxies import TunnelDeniedError, find_https_proxy, open_tunnel
from rgma.transport.response import ResponseParser, TlsRequiredError
from rgma.transport.tls import TlsConnector, check_fingerprint

_CONNECT_TIMEOUT_SECONDS = 5.0
_MAX_IDLE_CONNECTIONS = 256
# A body up to this size is copied, so that one system call sends it together with the headers.
_MAX_JOINED_BODY_BYTES = 128 << 10


class Address(NamedTuple):
    url: str
    # If set, only the certificate with this fingerprint is accepted.
    pinned_fingerprint: str | None = None


def check_url(url: str) -> None:
    """Raise `PermanentError` (`bad_url`) unless `url` is an http(s) URL with no credentials, query or fragment."""
    try:
        url_parts = urlsplit(url)
        is_valid = url_parts.scheme in ("http", "https") and _parse_url(url).host and url_parts.port != 0
    except ValueError:
        is_valid = False
    # Error messages quote the URL, so it must not be able to contain a secret.
    if not is_valid or not url.isprintable() or set(url) & set(" @?#"):
        reason = "url must have the form http://host:8480, with no user name, password or query"
        raise PermanentError(ErrorCode.BAD_URL, reason)


class _Origin(NamedTuple):
    """The parts of a URL, in ASCII. `authority` is the value of the Host header."""

    is_https: bool
    host: str
    port: int
    authority: str
    path: str


@lru_cache(maxsize=1024)
def _parse_url(url: str) -> _Origin:
    parts = urlsplit(url)
    is_https, host = parts.scheme == "https", parts.hostname or ""
    host = host if host.isascii() else host.encode("idna").decode()
    authority = (f"[{host}]" if ":" in host else host) + (f":{parts.port}" if parts.port else "")
    path = quote(parts.path, safe="/%:!$&'()*+,;=")
    return _Origin(is_https, host, parts.port or (443 if is_https else 80), authority, path)


def _convert_error(url: str, error: Exception, route: str = "") -> RGMAError:
    """Return the `RGMAError` for a socket, TLS or HTTP error. `route` describes the proxy, if there is one."""
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = error.verify_message.rstrip(".")
        advice = "" if "mismatch" in cause else "; set ca_file or RGMA_CA_FILE to the CAs to trust"
        return PermanentError(ErrorCode.BAD_CERTIFICATE, f"{url} is not trusted: {cause}{advice}")
    if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
        return PermanentError(ErrorCode.BAD_URL, f"{url} does not use TLS")
    if isinstance(error, TlsRequiredError):
        return PermanentError(ErrorCode.BAD_URL, f"{url} requires TLS; use https")
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return TemporaryError(ErrorCode.UNREACHABLE, f"cannot reach {url}{route}: {cause}")


class Exchange:
    """A request that has been sent. As a context manager, it calls `close` on exit.

    Reading raises `RGMAError` if the connection fails, or is silent for `timeout` seconds.
    """

    # If set, a cancelled `with` block leaves the exchange open, so that its response can still be read.
    survives_cancellation = False

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        timeout: float,
        connection: Connection,
        idle_connections: list[Connection],
        in_flight: set[Exchange],
    ) -> None:
        self.url = url
        self.headers = headers
        self.timeout = timeout
        self._connection = connection
        self._idle_connections = idle_connections
        self._in_flight = in_flight
        in_flight.add(self)

    @property
    def is_open(self) -> bool:
        return self in self._in_flight

    async def read_head(self) -> ResponseParser:
        """Return the response's `status` and `headers`, which are valid until `close`."""
        response = self._connection.response
        try:
            while not response.status:
                await self._connection.read(self.timeout)
        except OSError as error:
            raise _convert_error(self.url, error) from None
        return response

    async def read_body(self, is_partial: bool = False) -> bytes:
        """Return the rest of the body; or with `is_partial`, its next part, which is empty only at the end."""
        response = self._connection.response
        try:
            while not (response.is_complete or (is_partial and response.chunks)):
                await self._connection.read(self.timeout)
        except OSError as error:
            raise _convert_error(self.url, error) from None
        data = b"".join(response.chunks)
        response.chunks.clear()
        return data

    def interrupt(self) -> None:
        """Make a waiting read or write fail. Thread-safe."""
        if self.is_open:
            self._connection.interrupt()

    def close(self) -> None:
        """Return the connection to the pool if the whole response has been read. Otherwise close it."""
        if self not in self._in_flight:
            return
        self._in_flight.discard(self)
        response = self._connection.response
        is_reusable = response.is_complete and response.is_keep_alive and not response.chunks
        if is_reusable and len(self._idle_connections) < _MAX_IDLE_CONNECTIONS:
            self._idle_connections.append(self._connection)
        else:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if not (exception_type and self.survives_cancellation) or issubclass(exception_type, Exception):
            self.close()


class ConnectionPool:
    """Idle connections by address, and the exchanges in flight. `runtime` defaults to a `ThreadRuntime`."""

    def __init__(self, tls_connector: TlsConnector, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or ThreadRuntime()
        self.is_aborted = False
        self._tls_connector = tls_connector
        self._in_flight: set[Exchange] = set()
        # Keyed by process id too, because a forked child must not use its parent's connections.
        self._idle_connections: defaultdict[tuple[int, Address], list[Connection]] = defaultdict(list)

    async def send(
        self, address: Address, method: str, target: str, body: bytes | None, headers: Mapping[str, str], timeout: float
    ) -> Exchange:
        """Send a request on an idle or new connection. `timeout` is in seconds, for each socket operation.

        The caller must ensure that `target` and `headers` contain no control characters.
        """
        origin, idle_connections = _parse_url(address.url), self._idle_connections[os.getpid(), address]
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        length_field = "" if body is None else f"Content-Length: {len(body)}\r\n"
        head = f"{method} {origin.path}{target} HTTP/1.1\r\nHost: {origin.authority}\r\n{fields}{length_field}\r\n"
        connection = _take_open_connection(idle_connections) or await self._connect(address, origin)
        connection.response.reset()
        # Registered before the write, so that a waiting write can be interrupted.
        exchange = Exchange(address.url, headers, timeout, connection, idle_connections, self._in_flight)
        try:
            if body and len(body) > _MAX_JOINED_BODY_BYTES:
                await connection.write(head.encode(), timeout)
                await connection.write(body, timeout)
            else:
                await connection.write(head.encode() + (body or b""), timeout)
        except BrokenPipeError, ConnectionResetError, ssl.SSLEOFError:
            pass  # A servlet may reject a request before reading all of it. The response is still readable.
        except BaseException as error:
            exchange.close()
            if isinstance(error, OSError):
                raise _convert_error(address.url, error) from None
            raise
        if self.is_aborted:
            exchange.interrupt()
        return exchange

    def create_child(self) -> ConnectionPool:
        """Return a pool that shares the idle connections, but can be aborted independently."""
        child_pool = ConnectionPool(self._tls_connector, self.runtime)
        child_pool._idle_connections = self._idle_connections
        return child_pool

    def abort(self) -> None:
        """Interrupt the exchanges in flight, and all later ones."""
        self.is_aborted = True
        self.interrupt()

    def interrupt(self, url: str | None = None) -> None:
        """Make the exchanges in flight fail: all of them, or those to `url`."""
        for exchange in self._in_flight.copy():
            if url in (None, exchange.url):
                exchange.interrupt()

    def close(self) -> None:
        for idle_connections in list(self._idle_connections.values()):
            while connection := _take_open_connection(idle_connections):
                connection.close()

    async def _connect(self, address: Address, origin: _Origin) -> Connection:
        proxy = find_https_proxy(origin.host) if origin.is_https and not address.pinned_fingerprint else None
        route = f" through the proxy {proxy.host}:{proxy.port}" if proxy else ""
        # Loaded first, so that an invalid CA file is reported even if the servlet is down.
        tls_context = self._tls_connector.get_context(address.pinned_fingerprint) if origin.is_https else None
        try:
            peer = proxy or origin
            connection = await Connection.open(peer.host, peer.port, self.runtime, _CONNECT_TIMEOUT_SECONDS)
            try:
                if proxy:
                    await open_tunnel(connection, proxy, origin.host, origin.port, _CONNECT_TIMEOUT_SECONDS)
                if tls_context:
                    certificate = await connection.start_tls(tls_context, origin.host, _CONNECT_TIMEOUT_SECONDS)
                    check_fingerprint(certificate, address.pinned_fingerprint, address.url)
            except BaseException:
                connection.close()
                raise
        except TunnelDeniedError as error:
            raise PermanentError(ErrorCode.BAD_URL, f"cannot reach {address.url}{route}: {error}") from None
        except (OSError, UnicodeError) as error:
            raise _convert_error(address.url, error, route) from None
        return connection


def _take_open_connection(idle_connections: list[Connection]) -> Connection | None:
    while True:
        try:
            connection = idle_connections.pop()
        except IndexError:
            return None
        if not connection.is_closed_by_peer():
            return connection
        connection.close()
