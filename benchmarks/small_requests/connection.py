"""A minimal HTTP/1.1 client on a raw socket, which costs a few microseconds per response."""

import re
import socket
from typing import Any

import msgspec

from benchmarks.processes import LOOPBACK, TIMEOUT_SECONDS
from benchmarks.result_checks import IncorrectResultError
from benchmarks.small_requests.messages import Request

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class ResponseParser:
    """Parses successive responses that have a Content-Length or a chunked body. Raises on a status other than 2xx."""

    def __init__(self) -> None:
        self.body = b""  # The part of the current response's body that has been received.
        self._buffer = b""
        self._head = b""
        self._content_length: int | None = None

    def feed_bytes(self, data: bytes) -> bool:
        """Parse `data`, and return whether it completes the response."""
        self._buffer += data
        if not self._head and not self._parse_head():
            return False
        if self._content_length is None:
            is_complete = self._parse_chunks()
        else:
            self.body, self._buffer = self.body + self._buffer, b""
            is_complete = len(self.body) >= self._content_length
        if is_complete:
            head, self._head = self._head, b""
            if not head.startswith(b"HTTP/1.1 2"):
                raise IncorrectResultError(f"got {head.splitlines()[0].decode()}: {self.body!r}")
        return is_complete

    def _parse_head(self) -> bool:
        head, separator, remainder = self._buffer.partition(b"\r\n\r\n")
        if separator:
            self._head, self._buffer, self.body = head, remainder, b""
            match = _CONTENT_LENGTH.search(head)
            self._content_length = int(match[1]) if match else 0 if head.startswith(b"HTTP/1.1 204") else None
        return bool(separator)

    def _parse_chunks(self) -> bool:
        while True:
            size_digits, separator, remainder = self._buffer.partition(b"\r\n")
            if not separator or len(remainder) < (size := int(size_digits, 16)) + 2:
                return False
            self.body, self._buffer = self.body + remainder[:size], remainder[size + 2 :]
            if size == 0:
                return True


class Connection(ResponseParser):
    def __init__(self, port: int) -> None:
        super().__init__()
        self.socket = socket.create_connection((LOOPBACK, port), TIMEOUT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def receive_available(self) -> bool:
        """Read from the socket once, and return whether the response is complete."""
        if not (data := self.socket.recv(65536)):
            raise ConnectionError("the server closed the connection")
        return self.feed_bytes(data)

    def receive_response(self) -> None:
        while not self.receive_available():
            pass

    def exchange_bytes(self, request: bytes) -> None:
        self.socket.sendall(request)
        self.receive_response()

    def call_api(self, request: Request) -> Any:
        self.exchange_bytes(request.encode())
        return msgspec.json.decode(self.body)
