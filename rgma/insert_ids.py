"""The identity of an insert across retries, and the keys with which a caller repeats it."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from rgma.codec import request_body, wire
from rgma.codec.request_body import Body
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

_GENERATED_KEY_PREFIX = "rgma:"


class InsertId(NamedTuple):
    """Identifies an insert across retries: a series, a sequence number, and the first call's time in microseconds."""

    series: str
    number: int | None
    call_time: int

    def to_headers(self) -> dict[str, str]:
        series, number, call_time = self
        if not (series.isascii() and series.isalnum()):  # `quote` is slow, and a generated series does not need it.
            series = quote(series, errors="replace")
        headers = {"Idempotency-Key": series, "Rgma-Time": str(call_time)}
        if number is not None:
            headers["Rgma-Sequence"] = str(number)
        return headers

    def to_key(self, body: Body) -> str:
        """Return the `key` with which a caller can repeat the insert of `body`."""
        # The servlet stores a series only as ranges of sequence numbers, so the key includes a digest of the body.
        return (
            self.series
            if self.number is None
            else _GENERATED_KEY_PREFIX + wire.encode_opaque("key", [*self, _compute_digest(body)])
        )

    @classmethod
    def from_key(cls, key: str, body: Body, call_time: int) -> InsertId:
        """Parse a key from `to_key`, or wrap a caller's key. Raises `PermanentError` (`bad_key`, `key_conflict`)."""
        if not isinstance(key, str) or not key:
            raise PermanentError(ErrorCode.BAD_KEY, f"key must be a non-empty string, not {key!r}")
        if not key.startswith(_GENERATED_KEY_PREFIX):
            return cls(key, None, call_time)
        *fields, digest = _decode_key(key)
        if digest != _compute_digest(body):
            raise PermanentError(ErrorCode.KEY_CONFLICT, "this key belongs to an insert of different tuples")
        return cls(*fields)


def _compute_digest(body: Body) -> bytes:
    return hashlib.sha256(body.data).digest()[:12]


def encode_insert(rows: Any, columns: Sequence[str] | None, key: str | None) -> tuple[Body, Any]:
    """Return the result of `encode_rows`, in the encoding that any earlier insert with `key` had.

    The servlet recognizes a repeated insert by its body. So the body for a caller's key is always stable, and a
    generated key's digest selects between the two encodings.
    """
    body, rows = request_body.encode_rows(rows, columns, is_stable=key is not None)
    is_generated_key = isinstance(key, str) and key.startswith(_GENERATED_KEY_PREFIX)
    if key and is_generated_key and isinstance(rows, list) and _decode_key(key)[-1] != _compute_digest(body):
        return request_body.encode_rows(rows, columns, is_stable=False)
    return body, rows


def _decode_key(key: str) -> Any:
    return wire.decode_opaque("key", key.removeprefix(_GENERATED_KEY_PREFIX))
