"""Accepts connections on the event loop, times them out, and closes them at shutdown."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from email.utils import formatdate
from functools import partial

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.http import encoding
from rgma_servlet.http.messages import Request, RequestHandler, Response
from rgma_servlet.server.connection import HttpConnection
from rgma_servlet.server.head_cache import HeadCache

LISTEN_BACKLOG = 4096
_TICK_SECONDS = 1.0
_SHUTDOWN_POLL_SECONDS = 0.005
_ACCEPT_RETRY_SECONDS = 0.1
_TLS_HANDSHAKE_BYTE = b"\x16"


class HttpServer:
    """Passes each request to `handler`. It implements `ConnectionOwner`."""

    def __init__(self, handler: RequestHandler, request_timeout: float) -> None:
        self._handler = handler
        self.request_timeout = request_timeout
        self.connections: set[HttpConnection] = set()
        self.head_cache = HeadCache()
        self.date_line = b""
        self.is_stopping = False
        self._handshakes: set[asyncio.Task[None]] = set()

    async def start(self, listener: socket.socket, tls_context: ssl.SSLContext | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._tick()
        if tls_context:
            self._stop_accepting: Callable[[], object] = asyncio.create_task(
                self._accept_tls(listener, tls_context)
            ).cancel
        else:
            server = await self._loop.create_server(self._create_connection, sock=listener, backlog=LISTEN_BACKLOG)
            self._stop_accepting = server.close

    async def stop(self, timeout: float) -> bool:
        """Stop accepting, and give the requests in flight `timeout` seconds. Return whether all of them finished."""
        loop = self._loop
        deadline, self.is_stopping = loop.time() + timeout, True
        self._stop_accepting()
        self._tick_handle.cancel()
        while any(connection.is_busy for connection in self.connections) and loop.time() < deadline:
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
        is_finished = not any(connection.is_busy for connection in self.connections)
        for connection in list(self.connections):
            connection.abort()
        return is_finished

    def _create_connection(self) -> HttpConnection:
        return HttpConnection(self, self._handler, self._loop)

    async def _accept_tls(self, listener: socket.socket, tls_context: ssl.SSLContext) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                try:
                    client_socket, _ = await self._loop.sock_accept(listener)
                except OSError:  # For example, the process has no free file descriptor.
                    await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                    continue
                self._handshakes.add(handshake := asyncio.create_task(self._start_tls(client_socket, tls_context)))
                handshake.add_done_callback(self._handshakes.discard)

    async def _start_tls(self, client_socket: socket.socket, tls_context: ssl.SSLContext) -> None:
        """Perform the handshake. A client that sends plain HTTP gets an error that says so."""
        try:
            async with asyncio.timeout(self.request_timeout):
                await self._wait_until_readable(client_socket)
                if client_socket.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE_BYTE:
                    await self._loop.connect_accepted_socket(self._create_connection, client_socket, ssl=tls_context)
                else:
                    create_connection = partial(HttpConnection, self, _PlainRequestRejecter(), self._loop)
                    await self._loop.connect_accepted_socket(create_connection, client_socket)
        except OSError:
            client_socket.close()

    async def _wait_until_readable(self, client_socket: socket.socket) -> None:
        is_readable = asyncio.Event()
        self._loop.add_reader(client_socket.fileno(), is_readable.set)
        try:
            await is_readable.wait()
        finally:
            self._loop.remove_reader(client_socket.fileno())

    def _tick(self) -> None:
        # One pass over all connections each second costs less than a timer for each request.
        now = self._loop.time()
        self.date_line = f"date: {formatdate(usegmt=True)}\r\n".encode()
        self._tick_handle = self._loop.call_later(min(_TICK_SECONDS, self.request_timeout), self._tick)
        for connection in [connection for connection in self.connections if connection.deadline < now]:
            connection.expire()


class _PlainRequestRejecter:
    def try_start_batched(self, request: Request) -> bool:
        return False

    async def handle_request(self, request: Request) -> Response:
        request.keeps_alive = False
        error = PermanentError(ErrorCode.BAD_URL, "this servlet requires TLS; use https")
        return encoding.build_error_response(encoding.negotiate_content_type(request), error)
