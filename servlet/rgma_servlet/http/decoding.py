"""Decodes request bodies and headers into the arguments of the services."""

from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa

from rgma.codec import arrow, wire
from rgma.codec.packed_columns import unpack_column
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.common import strict_json
from rgma_servlet.common.buffers import join_buffers
from rgma_servlet.common.remote_calls import Pinned
from rgma_servlet.common.request_memory import reserve_memory
from rgma_servlet.http.arrow_decoding import decode_arrow
from rgma_servlet.http.messages import Request
from rgma_servlet.sql.insert_parser import ParsedInserts, parse_inserts
from rgma_servlet.validation.vectors import ColumnPayload, RowPayload
lazy from rgma_servlet.ingest.inserts import InsertOptions  # Worker processes do not need DuckDB.

_PYTHON_DECODED_TYPES = ("text", "integer", "double", "timestamp")
_MAX_UNCOUNTED_BYTES = 64 << 10
_CONTAINER_BYTES = 64
_CONTAINERS_PER_RESERVATION = 1 << 16
_MAX_PACKED_COLUMNS = 4096


class _PackedColumn(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    data: memoryview
    nulls: memoryview = memoryview(b"")


class _PackedVector(msgspec.Struct, forbid_unknown_fields=True):
    packed: Annotated[list[_PackedColumn], msgspec.Meta(max_length=_MAX_PACKED_COLUMNS)]
    columns: Annotated[list[str], msgspec.Meta(max_length=_MAX_PACKED_COLUMNS)] | None = None


_PACKED_VECTOR_DECODER = msgspec.msgpack.Decoder(_PackedVector)


def _build_bad_request(reason: str) -> PermanentError:
    return PermanentError(ErrorCode.BAD_REQUEST, reason)


@lru_cache(maxsize=64)
def _parse_media_type(header: str | None) -> str:
    return (header or "").partition(";")[0].strip().lower()


def get_media_type(request: Request) -> str:
    return _parse_media_type(request.headers.get("content-type"))


def decode_body(request: Request, body: bytes) -> Any:
    return _decode_content(get_media_type(request), body)


def _decode_content(media_type: str, body: bytes) -> Any:
    """Decode a msgpack or JSON body. Any other content type is read as JSON, because `curl -d` declares a form."""
    is_msgpack = media_type == wire.MSGPACK
    try:
        if is_msgpack:
            return _unpack_msgpack(body or b"\x80")
        return strict_json.decode_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except (ValueError, TypeError, ArithmeticError) as error:
        cause = str(error) or type(error).__name__
        format_name = "msgpack" if is_msgpack else "JSON"
        raise _build_bad_request(f"the request is not valid {format_name}: {cause:.200}") from None


def _unpack_msgpack(body: bytes) -> Any:
    """Reserve memory for the maps and lists of a large body as they are created: each can take one byte to encode."""
    if len(body) <= _MAX_UNCOUNTED_BYTES:
        return wire.unpack(body)
    container_count = 0

    def count_container[T](container: T) -> T:
        nonlocal container_count
        container_count += 1
        if container_count % _CONTAINERS_PER_RESERVATION == 0:
            reserve_memory(container_count * _CONTAINER_BYTES)
        return container

    return wire.unpack(body, object_hook=count_container, list_hook=count_container)


def parse_integer(text: str | None, name: str) -> int | None:
    """Parse a non-negative integer of up to 18 digits. `name` is the header or parameter, for the error message."""
    if text is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise _build_bad_request(f"{name} must be a non-negative integer, not {text!r:.40}")
    return int(text)


def parse_insert_options(request: Request, body: bytes) -> InsertOptions:
    headers, on_error = request.headers, request.target.arguments.get("on_error", "raise")
    if on_error not in ("raise", "skip"):
        raise _build_bad_request(f"on_error must be raise or skip, not {on_error!r:.40}")
    key = headers.get("idempotency-key")
    return InsertOptions(
        body,
        unquote(key, errors="surrogateescape") if key else None,
        parse_integer(headers.get("rgma-sequence"), "Rgma-Sequence"),
        parse_integer(headers.get("rgma-time"), "Rgma-Time"),
        on_error == "skip",
    )


def try_decode_columns(media_type: str, body: bytes) -> ColumnPayload | None:
    """As `decode_tuples` for Arrow and for fully packed columns, which need no Python object per value. Else None."""
    if media_type == wire.ARROW:
        return decode_arrow(body)
    if media_type != wire.MSGPACK:
        return None
    try:
        vector = _PACKED_VECTOR_DECODER.decode(body)
    except msgspec.DecodeError, UnicodeError:
        return None
    # The copies are aligned, as Arrow requires.
    packed = [
        {"type": column.type, "data": join_buffers(column.data), "nulls": join_buffers(column.nulls)}
        for column in vector.packed
    ]
    return ColumnPayload(vector.columns, _unpack_columns(packed))


def decode_pinned_tuples(media_type: str, body: bytes) -> Pinned[ColumnPayload | RowPayload]:
    return Pinned(decode_tuples(media_type, body))


def decode_tuples(media_type: str, body: bytes, as_lists: bool = False) -> ColumnPayload | RowPayload:
    """Decode a vector. With `as_lists`, packed columns become Python lists where they can, instead of Arrow arrays."""
    if media_type == wire.ARROW:
        return decode_arrow(body)
    content = _decode_content(media_type, body)
    if isinstance(content, list):
        return RowPayload(None, content)
    if isinstance(content, dict) and isinstance(names := content.get("columns"), list | None):
        call_times = None
        if "called" in content:
            (call_times,) = _unpack_columns([{"type": "timestamp", "data": content.pop("called")}])
        if content.keys() - {"columns"} == {"rows"} and isinstance(content["rows"], list):
            return RowPayload(names, content["rows"], call_times)
        if content.keys() - {"columns"} == {"packed"} and isinstance(content["packed"], list):
            return ColumnPayload(names, _unpack_columns(content["packed"], as_lists), call_times)
    raise _build_bad_request(
        'the request must be a list of rows, such as [{"host": "wn1"}], or {"columns": [...], "rows": [...]}'
    )


def decode_statements(media_type: str, body: bytes, skip_bad_rows: bool) -> ParsedInserts:
    content = _decode_content(media_type, body)
    if not isinstance(content, dict) or not isinstance(statements := content.get("statements"), list):
        raise _build_bad_request('the request must be {"statements": ["INSERT ...", ...]}')
    return parse_inserts(statements, (), skip_bad_rows)


def _unpack_to_list(column: dict[str, Any]) -> list[Any] | pa.Array:
    """Unpack a column to a list.

    Values that Python cannot represent stay in Arrow, so that validation can report their row.
    """
    if column["type"] in _PYTHON_DECODED_TYPES and type(column["data"]) is bytes and not column.get("nulls"):
        with suppress(ValueError, OverflowError):
            return list(unpack_column(column))
    return arrow.unpack_array(column)


def _unpack_columns(packed: list[Any], as_lists: bool = False) -> list[Any]:
    try:
        if any("picks" in column for column in packed if isinstance(column, dict)):
            # Dictionary indexes would let a small request expand without limit.
            raise ValueError("picks are valid only in results")
        unpack = _unpack_to_list if as_lists else arrow.unpack_array
        values = [column if isinstance(column, list) else unpack(column) for column in packed]
        for array in values:
            if not isinstance(array, list) and array.type == arrow.TYPES["time"]:
                array.validate(full=True)  # The one type whose range is not checked later.
    except KeyError:
        raise _build_bad_request(f"a packed column needs data, and one of the types {', '.join(arrow.TYPES)}") from None
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise _build_bad_request(f"a packed column is malformed: {error!s:.200}") from None
    if len(set(map(len, values))) > 1:
        raise _build_bad_request("the packed columns differ in length")
    return values
