"""The parser of HTTP responses, however the bytes are split or truncated."""

import pytest

from rgma.transport.response import ProtocolError, ResponseParser, TlsRequiredError

HEAD = b"HTTP/1.1 200 OK\r\nRgma-Site: x: y\r\n"
SIZED_RESPONSE = HEAD + b"Content-Length: 5\r\n\r\nhello"
CHUNKED_RESPONSE = HEAD + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"


def parse_response(*parts):
    """Feed `parts` and then the end of the stream, until the response is complete."""
    response = ResponseParser()
    for part in [*filter(None, parts), b""]:
        if not response.is_complete:
            response.feed(part)
    return response.status, response.headers[b"rgma-site"], b"".join(response.chunks), response.is_keep_alive


@pytest.mark.parametrize(
    ("raw_response", "status", "is_keep_alive"),
    [
        (SIZED_RESPONSE, 200, True),
        (CHUNKED_RESPONSE, 200, True),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED_RESPONSE, 200, True),
        (SIZED_RESPONSE.replace(b"200 OK", b"503 Service Unavailable"), 503, True),
        (SIZED_RESPONSE.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n"), 200, False),
        (SIZED_RESPONSE.replace(b"HTTP/1.1", b"HTTP/1.0"), 200, False),
        (HEAD + b"\r\nhello", 200, False),
    ],
)
def test_response_is_parsed_at_every_split(raw_response, status, is_keep_alive):
    for index in range(len(raw_response)):
        assert parse_response(raw_response[:index], raw_response[index:]) == (status, b"x: y", b"hello", is_keep_alive)


@pytest.mark.parametrize("raw_response", [SIZED_RESPONSE, CHUNKED_RESPONSE])
def test_every_truncation_is_an_error(raw_response):
    for end in range(len(raw_response)):
        with pytest.raises(ProtocolError, match="closed before the end"):
            parse_response(raw_response[:end])


@pytest.mark.parametrize("extra_bytes", [b"garbage", SIZED_RESPONSE])
def test_bytes_after_the_response_prevent_reuse(extra_bytes):
    assert parse_response(SIZED_RESPONSE + extra_bytes) == (200, b"x: y", b"hello", False)


@pytest.mark.parametrize(
    ("raw_response", "error_class", "message"),
    [
        (SIZED_RESPONSE.replace(b": 5", b": -5"), ProtocolError, "not valid HTTP"),
        (b"SSH-2.0-OpenSSH\r\n", ProtocolError, "not valid HTTP"),
        (b"\x15\x03\x03\x00\x02\x02\x32", TlsRequiredError, "not valid HTTP"),
        (HEAD + b"a: " + b"b" * (1 << 20), ProtocolError, "headers exceed"),
    ],
    ids=["length", "protocol", "tls", "size"],
)
def test_invalid_response_is_an_error(raw_response, error_class, message):
    with pytest.raises(error_class, match=message):
        parse_response(raw_response)
