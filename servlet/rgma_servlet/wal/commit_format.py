"""The commit log's file format, and the distinction between a clean end, a torn tail and corruption.

All integers are little-endian. Checksums are 64-bit XXH3. The file header and each frame fill whole 512-byte sectors.

    file          file header, frames, zeros
    file header   "RGMA-COM", version u32, salt u64, checksum; zeros
    frame         frame header, payload, zeros, one byte 0xFF
    frame header  payload length u32, zero sectors u32, payload checksum, header checksum
    payload       msgpack list of `SegmentWrite`s, each a list of its fields

A frame is written over zeros, and only after the previous frame is synced, so only the last frame can be torn.
`zero sectors`: the number of the frame's sectors that contain only zeros. A torn write can only increase it.
`salt`: a random seed for the header checksums, so that bytes in a payload cannot be mistaken for a frame header.
"""

import struct
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest as checksum

from rgma.log import format
from rgma.log.format import SECTOR_BYTES, ZERO_SECTOR
from rgma.log.repair import Corruption

VERSION = 1
_MAGIC, _END_MARKER = b"RGMA-COM", b"\xff"
_FILE_HEADER = struct.Struct("<8sIQ")
_FRAME_FIELDS = struct.Struct("<IIQ")
_FRAME_HEADER_SIZE = _FRAME_FIELDS.size + 8
_FRAME_OVERHEAD = _FRAME_HEADER_SIZE + len(_END_MARKER)


class SegmentWrite(msgspec.Struct, array_like=True, gc=False):
    """Records as they were written to a segment file of a table's log."""

    # The directory of the table's log, and the id of that log, which differs if the table id has been reused.
    table_id: int
    log_id: int
    # The number of the segment's first record, which is its file name.
    segment: int
    offset: int
    data: bytes


class FileScan(NamedTuple):
    # From all intact frames, including those after a corrupt one.
    writes: list[SegmentWrite]
    corruptions: list[Corruption]


def encode_file_header(salt: int) -> bytes:
    return format.append_checksum(_FILE_HEADER.pack(_MAGIC, VERSION, salt)).ljust(SECTOR_BYTES, b"\0")


def encode_frame(salt: int, writes: list[SegmentWrite]) -> bytes:
    payload = msgspec.msgpack.encode(writes)
    body = payload + bytes(-(_FRAME_OVERHEAD + len(payload)) % SECTOR_BYTES) + _END_MARKER
    fields = _FRAME_FIELDS.pack(len(payload), _count_zero_sectors(body), checksum(payload))
    return fields + checksum(fields, salt).to_bytes(8, "little") + body


def scan_file(path: Path, may_be_torn: bool) -> FileScan:
    """Decode the file at `path`. `may_be_torn` is False if a frame was written to a later file."""
    data, scan = path.read_bytes(), FileScan([], [])
    if not data.startswith(format.append_checksum(data[: _FILE_HEADER.size])):
        return FileScan([], [Corruption(path, 0, "the commit log's header fails its checksum")])
    _, version, salt = _FILE_HEADER.unpack_from(data)
    format.check_version(path, version, VERSION)
    offset, end = SECTOR_BYTES, len(data.rstrip(b"\0"))
    while offset < end:
        size = SECTOR_BYTES
        if header := _decode_frame_header(data, offset, salt):
            length, _, payload_checksum = header
            size = _get_frame_size(length)
            payload = data[offset + _FRAME_HEADER_SIZE : offset + _FRAME_HEADER_SIZE + length]
            if checksum(payload) == payload_checksum:
                scan.writes.extend(msgspec.msgpack.decode(payload, type=list[SegmentWrite]))
                offset += size
                continue
        later_offsets = range(offset + size, end, SECTOR_BYTES)
        next_offset = next((start for start in later_offsets if _decode_frame_header(data, start, salt)), end)
        if not (may_be_torn and next_offset == end and _is_torn(data[offset : offset + size], header)):
            scan.corruptions.append(Corruption(path, offset, "a commit fails its checksum"))
        offset = next_offset
    return scan


def _decode_frame_header(data: bytes, offset: int, salt: int) -> tuple[int, ...] | None:
    fields = data[offset : offset + _FRAME_FIELDS.size]
    is_intact = data.startswith(checksum(fields, salt).to_bytes(8, "little"), offset + _FRAME_FIELDS.size)
    return _FRAME_FIELDS.unpack(fields) if is_intact else None


def _is_torn(frame: bytes, header: tuple[int, ...] | None) -> bool:
    """Return whether an unreadable `frame` lacks its end or a sector. Without a `header`, it is its first sector."""
    body = frame[_FRAME_HEADER_SIZE:]
    if header is None:
        return not any(body)
    length, zero_sector_count, _ = header
    return len(frame) < _get_frame_size(length) or not frame[-1] or _count_zero_sectors(body) > zero_sector_count


def _get_frame_size(payload_length: int) -> int:
    size = _FRAME_OVERHEAD + payload_length
    return size + -size % SECTOR_BYTES


def _count_zero_sectors(body: bytes) -> int:
    if len(body) < SECTOR_BYTES:
        return 0
    starts = range(SECTOR_BYTES - _FRAME_HEADER_SIZE, len(body), SECTOR_BYTES)
    return sum(map(body.startswith, repeat(ZERO_SECTOR), starts))
