"""Decompresses request bodies within a size limit."""

import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile

import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

IDENTITY, SNAPPY = "identity", "snappy"
_SNAPPY_CODEC = pa.Codec(SNAPPY)
_CHUNK_BYTES = 64 << 10
_GZIP_WBITS = 16 + zlib.MAX_WBITS


def parse_encoding(header: str) -> str:
    if (encoding := header.lower()) not in _DECOMPRESSORS:
        raise _build_bad_request(f"a request may be compressed with gzip or snappy, not {encoding:.40}")
    return encoding


def decompress_body(encoding: str, chunks: list[bytes], max_bytes: int) -> bytes | None:
    """Return the body that arrived in `chunks`, or None if it expands beyond `max_bytes`."""
    # InfluxDB's client declares gzip for a request without a body too.
    return _DECOMPRESSORS[encoding](chunks, max_bytes) if chunks else b""


def get_snappy_size(chunks: list[bytes]) -> int:
    """Return the uncompressed size, with which Snappy's block format starts as a varint."""
    start = bytes(islice(chain.from_iterable(chunks), 5))
    varint_length = 1 + len(list(takewhile(lambda byte: byte & 0x80, start)))
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(start[:varint_length]))


def _decompress_gzip(chunks: list[bytes], max_bytes: int) -> bytes | None:
    output_chunks, size = [], 0
    for chunk in _iterate_gzip(chunks):
        if (size := size + len(chunk)) > max_bytes:
            return None
        output_chunks.append(chunk)
    return b"".join(output_chunks)


def _iterate_gzip(chunks: list[bytes]) -> Iterator[bytes]:
    decompressor = zlib.decompressobj(_GZIP_WBITS)
    try:
        for chunk in chunks:
            while chunk:
                if decompressor.eof:  # Concatenated gzip members form one stream.
                    decompressor = zlib.decompressobj(_GZIP_WBITS)
                yield decompressor.decompress(chunk, _CHUNK_BYTES)
                chunk = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
        yield decompressor.flush()
    except zlib.error as error:
        raise _build_bad_request(f"the request is not valid gzip: {error}") from None
    if not decompressor.eof:
        raise _build_bad_request("the request is not valid gzip: it is truncated")


def _decompress_snappy(chunks: list[bytes], max_bytes: int) -> bytes | None:
    if (size := get_snappy_size(chunks)) > max_bytes:
        return None
    try:
        return bytes(_SNAPPY_CODEC.decompress(b"".join(chunks), size, asbytes=True)) if size else b""
    except OSError:
        raise _build_bad_request("the request is not valid snappy") from None


def _build_bad_request(reason: str) -> PermanentError:
    return PermanentError(ErrorCode.BAD_REQUEST, reason)


_DECOMPRESSORS: dict[str, Callable[[list[bytes], int], bytes | None]] = {
    IDENTITY: lambda chunks, _: b"".join(chunks),
    "gzip": _decompress_gzip,
    SNAPPY: _decompress_snappy,
}
