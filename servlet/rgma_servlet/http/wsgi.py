"""Calls the Flask application for a request that the event loop has received."""

import io
import sys
from collections.abc import Iterable, Mapping
from typing import Any, cast

import flask
from werkzeug.wsgi import ClosingIterator, FileWrapper

from rgma_servlet.http.messages import Request, Response

# The connection frames the body and dates the response.
_CONNECTION_HEADERS = ("Content-Length", "Date")
# A larger file is streamed, so that a client that does not read holds no copy of it.
_MAX_CHUNK_BYTES = 64 << 10


def call_flask(app: flask.Flask, request: Request, extra_environ: Mapping[str, object]) -> Response:
    """Return the response of `app`. The request's body is not part of the environ: see `Call.body`."""
    environ = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in request.headers.items()} | {
        "REQUEST_METHOD": "GET" if request.method == "HEAD" else request.method,
        "PATH_INFO": request.target.path.encode().decode("latin-1"),
        "QUERY_STRING": request.target.query_string.encode().decode("latin-1"),
        "HTTP_HOST": "localhost",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(),
        "wsgi.errors": sys.stderr,
        "wsgi.file_wrapper": lambda file, _: FileWrapper(file, _MAX_CHUNK_BYTES),
        **extra_environ,
    }
    response, is_streamed = Response(0), False

    def start_response(status: str, headers: list[tuple[str, str]], *_: Any) -> Any:
        nonlocal is_streamed
        response.status = int(status[:3])
        response.headers = tuple(header for header in headers if header[0] not in _CONNECTION_HEADERS)
        length = dict(headers).get("Content-Length")
        is_large_file = "Accept-Ranges" in dict(headers) and int(length or 0) > _MAX_CHUNK_BYTES
        is_streamed = response.status not in (204, 304) and (length is None or is_large_file)

    response.body = chunks = ClosingIterator(app(environ, start_response))
    if not is_streamed:
        try:
            response.body = b"".join(chunks)
        finally:
            chunks.close()
    return response


def to_flask_response(response: Response) -> flask.Response:
    return flask.Response(cast(bytes | Iterable[bytes], response.body), response.status, response.headers)
