"""msgpack encoding of Python values, and checksummed opaque strings such as cursors and handles."""

import base64
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import msgpack

from rgma.errors import PermanentError

MSGPACK = "application/msgpack"
# msgpack's nil, which a servlet sends as a keep-alive before a slow response.
KEEP_ALIVE_BYTE = b"\xc0"
ARROW = "application/vnd.apache.arrow.stream"

_ISO_TYPES: dict[int, Any] = {1: datetime, 2: date, 3: time}
_HUGE_INTEGER = 4
_UNSUPPORTED = 5
_DURATION = 6
_DECIMAL = 7


@dataclass(frozen=True)
class UnsupportedValue:
    """A placeholder for a value with no SQL type, so that the servlet can report its row and column."""

    description: str

    def __repr__(self) -> str:
        return self.description


def _encode_extension(value: object) -> object:
    for code, value_type in _ISO_TYPES.items():
        # pandas' NaT is a datetime that is not equal to itself.
        if isinstance(value, value_type) and value == value:
            if getattr(value, "nanosecond", 0) and value.tzinfo:
                return value.isoformat()  # Text preserves the nanoseconds, for the servlet to validate.
            return msgpack.ExtType(code, value.isoformat().encode())
    if isinstance(value, timedelta):
        return msgpack.ExtType(_DURATION, b"%d" % (value // MICROSECOND))
    if isinstance(value, Decimal):
        return msgpack.ExtType(_DECIMAL, str(value).encode())
    if isinstance(value, int):
        return msgpack.ExtType(_HUGE_INTEGER, hex(value).encode())
    if isinstance(value, Mapping):
        return dict(value)
    if (dtype := getattr(value, "dtype", None)) is not None and getattr(dtype, "char", "g") in "?bBhHiIlLqQefd":
        return value.tolist()  # type: ignore[attr-defined]  # NumPy's numbers, and arrays of them
    return msgpack.ExtType(_UNSUPPORTED, ascii(value)[:100].encode())


def _decode_extension(code: int, data: bytes) -> object:
    if code in _ISO_TYPES:
        return _ISO_TYPES[code].fromisoformat(data.decode())
    if code == _DURATION:
        return MICROSECOND * int(data)
    if code == _DECIMAL:
        return Decimal(data.decode())
    return int(data, 16) if code == _HUGE_INTEGER else UnsupportedValue(data.decode())


# Lone surrogates are transmitted too, so that the servlet can reject them with their row and column.
_UNPACK_OPTIONS = {
    "timestamp": 3,
    "ext_hook": _decode_extension,
    "unicode_errors": "surrogatepass",
    "strict_map_key": False,
}


def create_packer() -> Callable[[object], bytes]:
    """Return a reusable pack function, which is not thread-safe. Creating one costs more than packing a tuple."""
    pack_value: Callable[[object], bytes] = msgpack.Packer(
        default=_encode_extension, datetime=True, unicode_errors="surrogatepass"
    ).pack
    return pack_value


def pack(value: object) -> bytes:
    return create_packer()(value)


def pack_array_header(length: int) -> bytes:
    if length < 16:
        return bytes([0x90 | length])
    return b"\xdc" + length.to_bytes(2) if length < 1 << 16 else b"\xdd" + length.to_bytes(4)


def pack_binary_header(size: int) -> bytes:
    """Return the bytes that `pack` writes before `size` bytes of binary data."""
    tag, length = (0xC4, 1) if size < 1 << 8 else (0xC5, 2) if size < 1 << 16 else (0xC6, 4)
    return bytes([tag]) + size.to_bytes(length)


def unpack(data: bytes | memoryview, **hooks: Callable[[Any], object]) -> Any:
    return msgpack.unpackb(data, **_UNPACK_OPTIONS, **hooks)


def unpack_many(values: Sequence[bytes | memoryview]) -> list[Any]:
    """Unpack several values as one array, which takes a third of the time for small values."""
    return list(unpack(b"".join([pack_array_header(len(values)), *values])))


def create_unpacker() -> Any:
    return msgpack.Unpacker(max_buffer_size=0, **_UNPACK_OPTIONS)


def encode_opaque(kind: str, content: object) -> str:
    """Encode `content` as an opaque, URL-safe string. Its checksum covers `kind`, and detects corruption."""
    body = pack([1, content])
    checksum = zlib.crc32(kind.encode() + body).to_bytes(4)
    return base64.urlsafe_b64encode(body + checksum).decode().rstrip("=")


def decode_opaque(kind: str, text: object) -> Any:
    """Decode a string from `encode_opaque`. Raises `PermanentError` (`bad_<kind>`) if it is invalid or too new."""
    try:
        raw = base64.urlsafe_b64decode(f"{text}==")
    except ValueError:
        raw = b""
    if len(raw) <= 4 or zlib.crc32(kind.encode() + raw[:-4]).to_bytes(4) != raw[-4:]:
        raise PermanentError(f"bad_{kind}", f"{text!r:.60} is not a {kind} issued by R-GMA")
    version, content = unpack(raw[:-4])
    if version != 1:
        raise PermanentError(f"bad_{kind}", f"this {kind} comes from a newer R-GMA; upgrade to use it")
    return content


EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


def to_micros(timestamp: datetime) -> int:
    return (timestamp - EPOCH) // MICROSECOND


def from_micros(micros: int) -> datetime:
    return EPOCH + MICROSECOND * micros
