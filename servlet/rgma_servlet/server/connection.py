"""One HTTP/1.1 connection on the event loop. llhttp parses its requests, which are answered in order."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache, partial
from http import HTTPStatus
from itertools import repeat
from typing import Protocol, cast
from urllib.parse import quote

import httptools

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma_servlet.common.settings import KIB
from rgma_servlet.http.messages import Headers, Request, RequestHandler, Response, Target
from rgma_servlet.server.head_cache import HeadCache

log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 128 * KIB
# Reading pauses when this much of a body has arrived before the handler asks for it.
_READ_AHEAD_BYTES = 64 * KIB
# An upload that is slower than this on average times out.
_MIN_UPLOAD_BYTES_PER_SECOND = 512
# Up to this size, copying a body behind its head costs less than a second write.
_MAX_COPIED_BYTES = 32 * KIB
_MAX_CACHED_TARGET_BYTES = 200
_STATUSES_WITHOUT_BODY = (204, 304)
_HEADER_ENCODINGS = repeat("latin-1")

# The cache is large because each producer inserts at a separate path.
_parse_cached_target = lru_cache(maxsize=50_000)(Target.parse)


class ConnectionOwner(Protocol):
    connections: set[HttpConnection]
    head_cache: HeadCache
    # In seconds: for a request's head, and for a pause within its body.
    request_timeout: float
    # The Date header of the current second, with its line ending.
    date_line: bytes
    is_stopping: bool


class HttpConnection(asyncio.Protocol):
    """Implements `messages.Connection`. The `on_*` methods are the parser's callbacks."""

    def __init__(self, owner: ConnectionOwner, handler: RequestHandler, loop: asyncio.AbstractEventLoop) -> None:
        self._owner = owner
        self._handler = handler
        self._loop = loop
        # The parser calls these built-in methods directly, which is much cheaper than calling a Python method.
        self._url_fragments: list[bytes] = []
        self._raw_headers: dict[bytes, bytes] = {}
        self.on_url, self.on_header = self._url_fragments.append, self._raw_headers.__setitem__
        # So `_url_fragments` is empty only between requests.
        self.on_message_begin = partial(self._url_fragments.append, b"")
        self._parser = httptools.HttpRequestParser(self)
        # The bytes received since the last head or part of a body ended. This also limits trailers.
        self._head_size = 0
        # The request whose body is arriving. It is not in `_requests` if it has already been answered.
        self._incoming: Request | None = None
        # The requests that await a response. The first is being handled.
        self._requests: deque[Request] = deque()
        self._is_handling = False
        self._task: asyncio.Task[None] | None = None
        self._cancels_on_disconnect = False
        self._closes_after_body = False
        self._has_received_eof = False
        self._is_reading = True
        self._is_chunked = False
        self._max_buffered_bytes = _READ_AHEAD_BYTES
        self._body_waiter: asyncio.Future[None] | None = None
        self._write_waiter: asyncio.Future[None] | None = None
        self._last_data_time = 0.0
        # The loop time at which the owner calls `expire`.
        self.deadline = math.inf

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.remote_address: str = (transport.get_extra_info("peername") or ("",))[0]
        self._owner.connections.add(self)
        self.deadline = self._loop.time() + self._owner.request_timeout

    def connection_lost(self, _error: Exception | None) -> None:
        self.abort_upload(_build_disconnect_error())
        self.resume_writing()
        if not self._is_handling:
            self._release()
        elif self._task and self._cancels_on_disconnect:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._requests or self._url_fragments or len(data) > _MAX_COPIED_BYTES:
            self._parse_data(data)
        else:
            head, _, body = data.partition(b"\r\n\r\n")
            cached = self._owner.head_cache.heads.get(head)
            if cached and cached.content_length == len(body):
                request = Request(self, cached.method, cached.target, cached.headers, True, [body], len(body), True)
                self._requests.append(request)
            elif self._parse_data(data) and self._requests:
                self._owner.head_cache.add_head(head, body, self._requests[0])
        if self._is_handling:
            self._control_flow(len(data))
        elif self._requests and not self._transport.is_closing():
            self._start_request()

    def eof_received(self) -> bool:
        """Return True to answer the requests of a client that has only shut down its sending side, as `nc -N` does."""
        is_answerable = self._requests and not (self._incoming or self._cancels_on_disconnect)
        if not is_answerable or self._transport.get_extra_info("sslcontext"):  # asyncio cannot half-close TLS.
            return False
        self._requests[-1].keeps_alive, self._has_received_eof = False, True
        return True

    def pause_writing(self) -> None:
        self._write_waiter = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._write_waiter and not self._write_waiter.done():
            self._write_waiter.set_result(None)
        self._write_waiter = None

    def on_headers_complete(self) -> None:
        parser, url = self._parser, b"".join(self._url_fragments)
        if parser.should_upgrade():
            return
        target = _parse_cached_target(url) if len(url) <= _MAX_CACHED_TARGET_BYTES else Target.parse(url)
        headers = self._decode_headers()
        # HTTP/1.0 has no chunked encoding, so only closing the connection can end a streamed response.
        keeps_alive = parser.should_keep_alive() and ("connection" not in headers or parser.get_http_version() == "1.1")
        self._incoming = request = Request(self, parser.get_method().decode(), target, headers, keeps_alive)
        self._requests.append(request)
        self._head_size = 0

    def on_body(self, chunk: bytes) -> None:
        self._head_size = 0
        if self._requests and (request := self._incoming):  # The body of an answered request is discarded.
            request.body_chunks.append(chunk)
            request.body_size += len(chunk)

    def on_message_complete(self) -> None:
        if self._incoming:
            self._incoming.is_complete = True
            self._incoming, self._head_size = None, 0
            self._url_fragments.clear()
            self._raw_headers.clear()  # Including the trailers of a chunked body.
        if self._closes_after_body:
            self._transport.close()

    @property
    def silent_seconds(self) -> float:
        return self._loop.time() - self._last_data_time if self._body_waiter else 0.0

    async def receive_body(self, max_bytes: int) -> None:
        request = self._requests[0]
        if request.is_complete or request.body_size > max_bytes:
            return
        if self._transport.is_closing():
            raise _build_disconnect_error()
        if request.headers.pop("expect", "").lower() == "100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._max_buffered_bytes, self._body_waiter = max_bytes, self._loop.create_future()
        self._last_data_time = self._loop.time()
        self.deadline = self._last_data_time + self._owner.request_timeout
        self._set_reading(True)
        try:
            await self._body_waiter
        finally:
            self._max_buffered_bytes, self._body_waiter, self.deadline = _READ_AHEAD_BYTES, None, math.inf

    def respond(self, response: Response, extra_headers: Headers) -> None:
        request, owner = self._requests[0], self._owner
        if owner.is_stopping:
            request.keeps_alive = False
        if not self._transport.is_closing():
            head, tail = _encode_shared_response(response, extra_headers, request.keeps_alive)
            self._transport.write(head + owner.date_line + tail)
        if self._write_waiter:
            self._write_waiter.add_done_callback(lambda _: self._finish_request(request))
        else:
            self._finish_request(request)

    def serve_alone(self) -> None:
        # An eager start saves an iteration of the loop.
        task = asyncio.Task(self._answer_request(self._requests[0]), loop=self._loop, eager_start=True)
        self._task = None if task.done() else task

    def abort_upload(self, error: RGMAError) -> None:
        if self._body_waiter and not self._body_waiter.done():
            self._body_waiter.set_exception(error)

    def send_chunk(self, chunk: bytes) -> None:
        if chunk and not (self._write_waiter or self._transport.is_closing()):
            self._transport.writelines((b"%x\r\n" % len(chunk), chunk, b"\r\n") if self._is_chunked else (chunk,))

    def cancel_on_disconnect(self) -> None:
        self._cancels_on_disconnect = True
        if self._has_received_eof:  # Until something is written, this cannot be distinguished from a disconnect.
            self._transport.close()
        if self._transport.is_closing():
            raise asyncio.CancelledError

    def expire(self) -> None:
        """End the wait for the client: reject a stalled upload, or close the connection."""
        if self._body_waiter:
            self._requests[0].keeps_alive = False
            reason = f"the request body did not arrive within request_timeout ({self._owner.request_timeout:g} s)"
            self.abort_upload(TemporaryError(ErrorCode.REQUEST_TIMEOUT, reason))
        else:
            self._transport.close()

    @property
    def is_busy(self) -> bool:
        """Whether a request is being handled, or its response is still being sent."""
        return bool(self._is_handling or self._transport.get_write_buffer_size())

    def abort(self) -> None:
        self._transport.abort()

    def _parse_data(self, data: bytes) -> bool:
        """Return whether the parser accepts `data` as it is."""
        self._head_size += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserInvalidURLError:
            self._escape_url(data)
        except httptools.HttpParserError:
            self._reject_stream(HTTPStatus.BAD_REQUEST)
        else:
            if self._head_size <= _MAX_HEAD_BYTES:
                return True
            self._reject_stream(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        return False

    def _control_flow(self, received_bytes: int) -> None:
        """After data has arrived while a handler runs: wake the handler, and pause reading if it has enough."""
        request = self._requests[0]
        is_full = request.body_size > self._max_buffered_bytes
        if self._body_waiter and not self._body_waiter.done():
            self._last_data_time = now = self._loop.time()
            extended_deadline = self.deadline + received_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
            self.deadline = min(extended_deadline, now + self._owner.request_timeout)
            if is_full or request.is_complete:
                self._body_waiter.set_result(None)
            elif received_bytes > _READ_AHEAD_BYTES:
                # Otherwise libuv reads up to 8 MB from this socket before it serves any other.
                self._set_reading(False)
                self._loop.call_soon(self._set_reading, True)
        # Reading continues behind a complete request, to detect a disconnect.
        if len(self._requests) > 1 or (is_full and not request.is_complete):
            self._set_reading(False)

    def _set_reading(self, is_reading: bool) -> None:
        if is_reading != self._is_reading and not self._transport.is_closing():
            self._is_reading = is_reading
            (self._transport.resume_reading if is_reading else self._transport.pause_reading)()

    def _decode_headers(self) -> dict[str, str]:
        """Of repeated headers, the last is used. The parser rejects a repeated Content-Length."""
        values = map(str, map(bytes.rstrip, self._raw_headers.values()), _HEADER_ENCODINGS, strict=False)
        return dict(zip(_decode_header_names(b"\n".join(self._raw_headers)), values, strict=False))

    def _start_request(self) -> None:
        request = self._requests[0]
        self._is_handling, self.deadline = True, math.inf
        if not (request.is_complete and self._handler.try_start_batched(request)):
            self.serve_alone()

    async def _answer_request(self, request: Request) -> None:
        try:
            response = await self._handler.handle_request(request)
            # A client that still waits for 100 Continue may or may not send its body.
            if not request.is_complete and "expect" in request.headers:
                request.keeps_alive, request.is_complete = False, True
            if isinstance(response.body, bytes):
                self._write_response(request, response)
            else:
                await self._stream_response(request, response, cast(AsyncGenerator[bytes], response.body))
            if self._write_waiter:
                await self._write_waiter
        except Exception:
            log.exception("a response failed")
            self._transport.abort()
        finally:
            self._task, self._cancels_on_disconnect = None, False
            request.body_chunks.clear()
            self._finish_request(request)

    def _finish_request(self, request: Request) -> None:
        self._requests.popleft()
        self._is_handling, self.deadline = False, self._loop.time() + self._owner.request_timeout
        if not request.keeps_alive:
            # Closing while the body still arrives would reset the connection, and the response could be lost.
            self._closes_after_body = True
            if request.is_complete:
                self._transport.close()
        if self._transport.is_closing():
            self._release()
            return
        if self._requests:  # Pipelined. A direct call would recurse once for each request.
            self._is_handling = True
            self._loop.call_soon(self._start_request)
        if not self._is_reading and len(self._requests) < 2:
            self._set_reading(True)

    def _write_response(self, request: Request, response: Response) -> None:
        if self._transport.is_closing():
            return
        body = response.body
        assert isinstance(body, bytes)
        head = self._encode_head(request, response)
        if response.status in _STATUSES_WITHOUT_BODY:
            self._transport.write(head + b"\r\n")
        elif request.method == "HEAD":
            self._transport.write(b"%bcontent-length: %d\r\n\r\n" % (head, len(body)))
        elif len(body) <= _MAX_COPIED_BYTES:
            self._transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        else:
            self._transport.writelines((b"%bcontent-length: %d\r\n\r\n" % (head, len(body)), body))

    async def _stream_response(self, request: Request, response: Response, chunks: AsyncGenerator[bytes]) -> None:
        transport = self._transport
        self._is_chunked = is_chunked = request.keeps_alive or self._parser.get_http_version() == "1.1"
        self._cancels_on_disconnect = True
        framing = b"transfer-encoding: chunked\r\n\r\n" if is_chunked else b"\r\n"
        if not transport.is_closing():
            transport.write(self._encode_head(request, response) + framing)
        async with aclosing(chunks):
            async for chunk in chunks:  # The next chunk is produced while the previous one is being sent.
                while self._write_waiter:
                    await self._write_waiter
                if transport.is_closing() or request.method == "HEAD":
                    return
                self.send_chunk(chunk)
        if is_chunked and not transport.is_closing() and request.method != "HEAD":
            transport.write(b"0\r\n\r\n")

    def _encode_head(self, request: Request, response: Response) -> bytes:
        if self._owner.is_stopping:
            request.keeps_alive = False
        return _encode_headers(response.status, response.headers, request.keeps_alive) + self._owner.date_line

    def _decline_upgrade(self, remaining_data: bytes) -> None:
        """Parse the request again without its Upgrade header, with which the parser skips the body.

        Java's HTTP client and `curl --http2` offer an upgrade to HTTP/2 with their first request.
        """
        headers = self._decode_headers()
        if headers.pop("upgrade", None) is None:
            return self._reject_stream(HTTPStatus.BAD_REQUEST)
        request_line = b"%b %b HTTP/1.1\r\n" % (self._parser.get_method(), b"".join(self._url_fragments))
        head = request_line + _join_headers(tuple(headers.items())) + b"\r\n"
        return self._parse_again(head + remaining_data)

    def _escape_url(self, data: bytes) -> None:
        """Parse the request again with its URL percent-encoded. curl sends non-ASCII characters as they are typed."""
        request_line, line_end, remaining_data = data.partition(b"\r\n")
        if request_line.isascii() or self._requests:
            return self._reject_stream(HTTPStatus.BAD_REQUEST)
        return self._parse_again(quote(request_line, safe=bytes(range(128))).encode() + line_end + remaining_data)

    def _parse_again(self, data: bytes) -> None:
        self._url_fragments.clear()
        self._raw_headers.clear()
        self._parser, self._head_size = httptools.HttpRequestParser(self), 0
        self._parse_data(data)

    def _reject_stream(self, status: HTTPStatus) -> None:
        """Close a connection whose bytes are not HTTP."""
        if not self._is_handling and not self._transport.is_closing():
            self._transport.write(_encode_headers(status, (), False) + b"content-length: 0\r\n\r\n")
        self._transport.close()

    def _release(self) -> None:
        self._owner.connections.discard(self)
        self._requests.clear()
        self._incoming = None


@lru_cache(maxsize=64)
def _decode_header_names(joined_names: bytes) -> list[str]:
    return joined_names.decode().lower().split("\n")


@lru_cache(maxsize=256)
def _encode_headers(status: int, headers: Headers, keeps_alive: bool) -> bytes:
    status_line = f"HTTP/1.1 {status:d} {HTTPStatus(status).phrase}\r\n".encode()
    return status_line + _join_headers(headers if keeps_alive else (*headers, ("connection", "close")))


@lru_cache(maxsize=256)
def _encode_shared_response(response: Response, extra_headers: Headers, keeps_alive: bool) -> tuple[bytes, bytes]:
    """Return the bytes before and after the Date header."""
    assert isinstance(response.body, bytes)
    head = _encode_headers(response.status, response.headers + extra_headers, keeps_alive)
    has_body = response.status not in _STATUSES_WITHOUT_BODY
    return head, b"content-length: %d\r\n\r\n%b" % (len(response.body), response.body) if has_body else b"\r\n"


def _join_headers(headers: Headers) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers).encode("latin-1")


def _build_disconnect_error() -> PermanentError:
    return PermanentError(ErrorCode.BAD_REQUEST, "the connection closed before the request body was complete")
