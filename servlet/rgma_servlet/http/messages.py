"""The request and the response that a connection exchanges with the application."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import parse_qsl, unquote

import httptools
import msgspec

from rgma.errors import RGMAError

type Headers = tuple[tuple[str, str], ...]


class RequestHandler(Protocol):
    def try_start_batched(self, request: Request) -> bool:
        """Take the complete `request`, and later call `respond` or `serve_alone` on its connection; or return False."""

    async def handle_request(self, request: Request) -> Response: ...


class Connection(Protocol):
    """What the application can ask of the connection on which the current request arrived."""

    remote_address: str

    @property
    def silent_seconds(self) -> float:
        """The time for which `receive_body` has been waiting without getting data."""

    async def receive_body(self, max_bytes: int) -> None:
        """Wait until the request's body is complete or exceeds `max_bytes`.

        Raises `TemporaryError` (`request_timeout`) if it stalls, and `PermanentError` if the client disconnects.
        """

    def respond(self, response: Response, extra_headers: Headers) -> None:
        """Answer a request that was batched. The body must be small, and `response` must not be modified later."""

    def serve_alone(self) -> None:
        """Pass a request that was batched to `RequestHandler.handle_request`."""

    def abort_upload(self, error: RGMAError) -> None:
        """Make `receive_body` raise `error`."""

    def send_chunk(self, chunk: bytes) -> None:
        """Add `chunk` to the response that is being streamed. It is dropped if the client is not reading."""

    def cancel_on_disconnect(self) -> None:
        """Cancel the current handler as soon as the client disconnects. Otherwise it runs to its end."""


@dataclass(frozen=True, slots=True, eq=False)
class Target:
    """A request's URL. Equal URLs usually share one instance, which is compared by identity."""

    # Percent-decoded.
    path: str
    query_string: str
    # The first value of each query parameter.
    arguments: Mapping[str, str]

    @classmethod
    def parse(cls, text: bytes) -> Target:
        url = httptools.parse_url(text)
        query_string = (url.query or b"").decode(errors="replace")
        arguments = frozendict(reversed(parse_qsl(query_string, keep_blank_values=True)))
        return cls(unquote(url.path or b"/"), query_string, arguments)


class Request(msgspec.Struct, eq=False):
    """A request whose head has arrived. Its connection appends to `body_chunks` until `is_complete`."""

    connection: Connection
    method: str
    target: Target
    # By lower-case name.
    headers: dict[str, str]
    keeps_alive: bool
    body_chunks: list[bytes] = msgspec.field(default_factory=list)
    body_size: int = 0
    is_complete: bool = False
    # Whether a batch view has already declined it.
    was_batched: bool = False


class Response(msgspec.Struct, eq=False):
    status: int
    headers: Headers = ()
    # An iterable is sent chunk by chunk. The application runs a blocking one in a thread pool.
    body: bytes | Iterable[bytes] | AsyncGenerator[bytes] = b""
