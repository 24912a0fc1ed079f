"""Incremental parsing of HTTP responses, with llhttp."""

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

_MAX_HEAD_BYTES = 1 << 20
_TLS_ALERT = b"\x15\x03"


class ProtocolError(OSError):
    """The response is not valid HTTP, or is truncated."""


class TlsRequiredError(ProtocolError):
    """The server responded to a plain request with a TLS alert."""


class ResponseParser:
    """The state of a connection's current response. Call `reset` before each request.

    `status` is 0 until all `headers` have arrived. Their names are in lower case. `chunks` holds the parts of the body
    that the caller has not removed.
    """

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.on_body = self.chunks.append
        self._parser = HttpResponseParser(self)
        self.reset()

    def reset(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.is_complete = False
        self.is_keep_alive = False
        self._head_bytes = 0

    def feed(self, data: bytes | memoryview) -> None:
        """Parse received bytes; empty `data` is the end of the stream. Raises `ProtocolError`."""
        if not data:
            if not self.status or b"content-length" in self.headers or b"transfer-encoding" in self.headers:
                raise ProtocolError("the connection closed before the end of the response")
            self.is_complete = True
            return
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self.is_keep_alive = False
            if not self.is_complete:
                error_class = TlsRequiredError if not self.status and data[:2] == _TLS_ALERT else ProtocolError
                raise error_class(f"the response is not valid HTTP: {error}") from None
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                raise ProtocolError(f"the response's headers exceed {_MAX_HEAD_BYTES:,} bytes")

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ProtocolError("the server sent a second response")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:  # An interim response, such as 100 Continue.
            self.headers.clear()
        else:
            self.status, self.is_keep_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = self.status != 0
