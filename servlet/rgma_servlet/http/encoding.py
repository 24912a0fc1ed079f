"""Encodes results and errors as HTTP responses, in the content type that the client accepts."""

import io
import logging
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from itertools import batched, repeat
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from werkzeug.wsgi import ClosingIterator

from rgma.codec import arrow, wire
from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma_servlet.http.messages import Headers, Request, Response
from rgma_servlet.query.frames import Frame, is_unconverted

log = logging.getLogger(__name__)

JSON = "application/json"
JSON_LINES = "application/x-ndjson"
_COMPRESSION_THRESHOLD_ROWS = 1000
_JSON_VALUES_PER_SLICE = 4096
# Up to this many, a datetime for each value costs less than formatting them with Arrow.
_MAX_CONVERTED_TIMESTAMPS = 16
_JSON_ENCODER = msgspec.json.Encoder(decimal_format="number")
_JSON_HEADERS, _MSGPACK_HEADERS = (("Content-Type", JSON),), (("Content-Type", wire.MSGPACK),)
_HEADERS_BY_STATUS: dict[int, Headers] = {401: (("WWW-Authenticate", "Bearer"),), 503: (("Retry-After", "1"),)}


def negotiate_content_type(request: Request) -> str:
    accept = request.headers.get("accept", "")
    return wire.MSGPACK if wire.MSGPACK in accept else wire.ARROW if wire.ARROW in accept else JSON


def build_response(content_type: str, content: object, status: int = 200) -> Response:
    headers = _MSGPACK_HEADERS if content_type == wire.MSGPACK else _JSON_HEADERS
    return Response(status, headers, _encode_content(content_type, content))


def build_error_response(content_type: str, error: RGMAError) -> Response:
    return build_status_response(content_type, {"error": error.to_wire()}, error.http_status)


def build_status_response(content_type: str, content: object, status: int) -> Response:
    """As `build_response`, with the headers that HTTP defines for the error `status`."""
    response = build_response(content_type, content, status)
    response.headers += _HEADERS_BY_STATUS.get(status, ())
    return response


def build_raw_response(content_type: str, body: bytes | Iterator[bytes] | AsyncGenerator[bytes]) -> Response:
    return Response(200, (("Content-Type", content_type),), body)


def to_rgma_error(error: Exception) -> RGMAError:
    """Return `error` if it is an `RGMAError`. Otherwise log it and return a `TemporaryError` for the client."""
    if isinstance(error, RGMAError):
        return error
    if isinstance(error, OSError):
        log.error("a request failed: %s", error)
        return TemporaryError(ErrorCode.DISK_ERROR, f"the servlet cannot use its disk: {error.strerror}")
    log.error("a request failed", exc_info=error)
    # Temporary, because a permanent error guarantees that nothing was stored.
    return TemporaryError(ErrorCode.INTERNAL, f"the servlet failed ({type(error).__name__}); its log has the details")


def get_frame_type(content_type: str) -> str:
    """Return the content type of a response with a single frame. Arrow is only for streams of frames."""
    return content_type if content_type == wire.MSGPACK else JSON


def build_frame_response(content_type: str, frame: Frame) -> Response:
    content_type = get_frame_type(content_type)
    return build_raw_response(content_type, _encode_frame(content_type, frame))


def get_padding(content_type: str) -> bytes:
    """Return the byte that may precede a JSON or MessagePack frame as a keepalive."""
    return wire.KEEP_ALIVE_BYTE if content_type == wire.MSGPACK else b" "


def build_deferred_response(content_type: str, read_frame: Callable[[], Awaitable[Frame]]) -> Response:
    """Return a response whose status is sent before `read_frame` is called. Its body is the frame or the error."""
    content_type = get_frame_type(content_type)

    async def generate_body() -> AsyncGenerator[bytes]:
        try:
            body = _encode_frame(content_type, await read_frame())
        except Exception as error:
            body = _encode_stream_error(content_type, error)
        yield body

    return build_raw_response(content_type, generate_body())


async def build_continuous_response(
    content_type: str, frames: AsyncGenerator[Frame], is_first_frame_only: bool
) -> Response:
    """Return a response that streams `frames` from the event loop. Frames with rows must be encoded already.

    The first frame is awaited before the status is sent, so an early error gets an ordinary error response.
    """
    first_frame = await anext(frames)
    if is_first_frame_only and content_type != wire.ARROW:
        await frames.aclose()
        return build_frame_response(content_type, first_frame)
    return build_raw_response(_get_stream_type(content_type), _encode_continuous(content_type, first_frame, frames))


async def _encode_continuous(
    content_type: str, first_frame: Frame, frames: AsyncGenerator[Frame]
) -> AsyncGenerator[bytes]:
    async with aclosing(frames):
        try:
            header = _encode_arrow_schema(first_frame) if content_type == wire.ARROW else b""
            yield header + _encode_frame(content_type, first_frame)
            async for frame in frames:
                yield _encode_frame(content_type, frame)
        except Exception as error:
            yield _encode_stream_error(content_type, error)


def build_stream_response(
    content_type: str,
    stream: Iterator[Frame | None],
    check_token: Callable[[], None],
    is_first_frame_only: bool = False,
    get_schema: Callable[[], pa.Schema] | None = None,
) -> Response:
    """Return a response that streams the frames of `stream`, calling `check_token` before each.

    The first item is computed before the status is sent, so an early error gets an ordinary error response. An item of
    None means that the result is not ready: a keepalive is sent, because only a write detects a disconnected client.
    Arrow's keepalive is an empty batch, so it needs the result's schema from `get_schema`.
    """
    checked_frames = _check_each_frame(stream, check_token, is_first_frame_only and content_type != wire.ARROW)
    first_frame = next(checked_frames)
    header, keepalive, trailer = b"", get_padding(content_type), b""
    if content_type == wire.ARROW:
        schema = first_frame.rows.schema if first_frame else get_schema()  # type: ignore[misc]
        header = _encode_arrow_schema(first_frame) if first_frame else schema.serialize().to_pybytes()
        keepalive, trailer = _encode_arrow_batch(pa.RecordBatch.from_pylist([], schema), None), arrow.END_OF_STREAM
    elif first_frame and (is_first_frame_only or first_frame.fields.get("end")):
        checked_frames.close()
        return build_frame_response(content_type, first_frame)

    def encode_frames() -> Iterator[bytes]:
        try:
            yield header + (_encode_frame(content_type, first_frame) if first_frame else keepalive)
            for frame in checked_frames:
                yield _encode_frame(content_type, frame) if frame else keepalive
            yield trailer
        except Exception as error:
            yield _encode_stream_error(content_type, error)

    return build_raw_response(_get_stream_type(content_type), ClosingIterator(encode_frames(), checked_frames.close))


def _get_stream_type(content_type: str) -> str:
    return JSON_LINES if content_type == JSON else content_type


def _check_each_frame(
    stream: Iterator[Frame | None], check_token: Callable[[], None], is_first_frame_only: bool
) -> Generator[Frame | None]:
    try:
        for frame in stream:
            check_token()
            yield frame
            if frame and is_first_frame_only:
                return
    finally:
        if isinstance(stream, Generator):
            stream.close()


def _encode_stream_error(content_type: str, error: Exception) -> bytes:
    # Arrow has no error message, and its readers accept a truncated stream. This invalid length makes them fail.
    prefix = b"\xff\xff\xff\xff\xff\xff\xff\x7f" if content_type == wire.ARROW else b""
    return prefix + _encode_content(content_type, {"error": to_rgma_error(error).to_wire()})


def _build_arrow_metadata(frame: Frame) -> dict[str, bytes]:
    return {"rgma": _JSON_ENCODER.encode(frame.fields)}


def _encode_arrow_schema(first_frame: Frame) -> bytes:
    return bytes(first_frame.rows.schema.with_metadata(_build_arrow_metadata(first_frame)).serialize())


def _encode_arrow_batch(batch: pa.RecordBatch, metadata: dict[str, bytes] | None) -> bytes:
    """Return the stream message of `batch`. Only a writer can attach `metadata`, and it first writes the schema."""
    sink = io.BytesIO()
    writer = pa.ipc.new_stream(sink, batch.schema)
    writer.write_batch(batch, custom_metadata=metadata)
    sink.seek(batch.schema.serialize().size)
    return sink.read()


def _encode_content(content_type: str, content: object) -> bytes:
    if content_type == wire.MSGPACK:
        return wire.pack(content)
    return _JSON_ENCODER.encode_lines([content])


def _encode_frame(content_type: str, frame: Frame) -> bytes:
    if (encoded := frame.encoded.get(content_type)) is None:
        if content_type == wire.ARROW:
            encoded = _encode_arrow_batch(_get_record_batch(frame), _build_arrow_metadata(frame))
        else:
            content = _build_packed_frame(frame) if content_type == wire.MSGPACK else _build_json_frame(frame)
            encoded = _encode_content(content_type, content)
        frame.encoded[content_type] = encoded
    return encoded


# One function for each content type, so that the streams that share a frame can tell which encodings they need.
FRAME_ENCODERS = {name: partial(_encode_frame, name) for name in (JSON, wire.MSGPACK, wire.ARROW)}


def _get_record_batch(frame: Frame) -> pa.RecordBatch:
    if not frame.forwarded_rows:
        return frame.rows
    fields = zip(frame.rows.schema, frame.forwarded_rows["packed"], strict=True)
    arrays = [
        pa.array(column, field.type) if isinstance(column, list) else arrow.unpack_array(column)
        for field, column in fields
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=frame.rows.schema)


def _describe_columns(rows: pa.RecordBatch) -> list[dict[str, str]]:
    return [{"name": field.name, "type": arrow.get_type_name(field.type)} for field in rows.schema]


def _build_packed_frame(frame: Frame) -> dict[str, Any]:
    content = frame.fields | {"columns": _describe_columns(frame.rows), "count": len(frame.rows)}
    if frame.forwarded_rows:
        return content | frame.forwarded_rows
    if is_unconverted(frame.rows):
        should_compress = len(frame.rows) > _COMPRESSION_THRESHOLD_ROWS
        content["packed"] = [arrow.to_ipc(pa.table(frame.rows), compressed=should_compress)]
    elif len(frame.rows):
        content["packed"] = list(map(arrow.pack_array, frame.rows.columns))
        content["places"] = frame.row_offsets and list(map(arrow.get_raw_bytes, frame.row_offsets))
    return content


def _build_json_frame(frame: Frame) -> dict[str, Any]:
    batch = _get_record_batch(frame)
    values = zip(*map(_to_json_values, batch.columns), strict=True) if len(batch) else ()
    rows = _encode_json_rows(batch.schema.names, values)
    is_first = "total" in frame.fields or "id" in frame.fields
    return ({"columns": _describe_columns(frame.rows)} if is_first else {}) | {"rows": rows} | frame.fields


def _encode_json_rows(names: list[str], rows: Iterable[tuple[Any, ...]]) -> msgspec.Raw:
    """Encode `rows` as a list of objects. Slices let the event loop take the GIL, and their memory is reused."""
    encoded_slices = [
        _JSON_ENCODER.encode(list(map(dict, map(zip, repeat(names), row_slice))))[1:-1]
        for row_slice in batched(rows, 1 + _JSON_VALUES_PER_SLICE // (len(names) or 1), strict=False)
    ]
    return msgspec.Raw(b"[%b]" % b",".join(encoded_slices))


def _to_json_values(array: pa.Array) -> list[Any]:
    if array.type == arrow.TYPES["timestamp"]:
        if len(array) <= _MAX_CONVERTED_TIMESTAMPS:
            with suppress(OverflowError):
                return list[Any](array.to_pylist())
        # Format as msgspec does, without creating a datetime per value.
        texts = pc.binary_replace_slice(array.view(pa.timestamp("us")).cast(pa.string()), 10, 11, "T")
        array = pc.binary_join_element_wise(pc.replace_substring(texts, ".000000", ""), "Z", "")
    values: list[Any] = array.to_pylist()
    # JSON has no literal for infinity or NaN. The sum rules them out for less than one call into Arrow.
    if array.type == pa.float64() and not math.isfinite(sum(filter(None, values))):
        for row_index in pc.indices_nonzero(pc.invert(pc.is_finite(array))).to_pylist():
            values[row_index] = {"inf": "Infinity", "-inf": "-Infinity"}.get(str(values[row_index]), "NaN")
    return _convert_to_seconds(values) if _has_intervals(array.type) else values


def _has_intervals(arrow_type: pa.DataType) -> bool:
    return _has_intervals(arrow_type.value_type) if arrow_type.num_fields else pa.types.is_duration(arrow_type)


def _convert_to_seconds(intervals: list[Any]) -> list[Any]:
    """The API gives an interval in seconds, where msgspec would write an ISO 8601 duration."""
    return [
        None if item is None else _convert_to_seconds(item) if isinstance(item, list) else item.total_seconds()
        for item in intervals
    ]
