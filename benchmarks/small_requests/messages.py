"""Pre-formatted HTTP requests that carry the same tuples to each system."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

import msgspec

from benchmarks.dataset import COLUMNS, HOST_COUNT, TABLE, Row, generate_rows
from benchmarks.processes import LOOPBACK
from benchmarks.systems.base import HttpSystem
from benchmarks.systems.servlet import Servlet
from rgma.codec.request_body import encode_rows

# wrk replaces this in each request with the current time in microseconds, which it makes strictly increasing.
MICROSECONDS_PLACEHOLDER = "<microseconds>"
TIMESTAMP_SUFFIX = f" {MICROSECONDS_PLACEHOLDER}000"
_SAMPLES_PER_HOST = 10


@dataclass(frozen=True)
class Request:
    target: str
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)
    method: str = "POST"

    def add_headers(self, headers: dict[str, str]) -> Self:
        return replace(self, headers=self.headers | headers)

    def encode_head(self) -> bytes:
        """Encode the request line and every header except Content-Length."""
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        return f"{self.method} {self.target} HTTP/1.1\r\nHost: {LOOPBACK}\r\n{headers}".encode()

    def encode(self) -> bytes:
        return b"%bContent-Length: %d\r\n\r\n%b" % (self.encode_head(), len(self.body), self.body)


@cache
def get_rows() -> list[Row]:
    """Return the rows that publishers send in rotation."""
    return generate_rows(_SAMPLES_PER_HOST * HOST_COUNT)


def build_authorization(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


def build_api_request(servlet: Servlet, path: str, content: object, method: str = "POST") -> Request:
    headers = build_authorization(servlet.token) | {"Content-Type": "application/json"}
    return Request(f"/v1/{path}", msgspec.json.encode(content), headers, method)


def build_json_insert(servlet: Servlet, rows: Iterable[Row], table_path: str = f"tables/{TABLE}") -> Request:
    return build_api_request(servlet, f"{table_path}/tuples", [dict(zip(COLUMNS, row, strict=True)) for row in rows])


def build_json_inserts(servlet: Servlet) -> list[Request]:
    return [build_json_insert(servlet, [row]) for row in get_rows()]


def build_msgpack_insert(servlet: Servlet, rows: list[Row], table: str = TABLE) -> Request:
    """Encode `rows` as the Python client does."""
    body, _ = encode_rows(rows, None)
    headers = build_authorization(servlet.token) | {"Content-Type": body.content_type}
    return Request(f"/v1/tables/{table}/tuples", body.data, headers)


def build_line_write(system: HttpSystem, lines: str) -> Request:
    headers = build_authorization(system.token) if isinstance(system, Servlet) else {}
    # `db` is the InfluxDB driver's database. R-GMA ignores it.
    return Request("/write?db=benchmark", lines.encode(), headers | {"Content-Type": "text/plain; charset=utf-8"})
