"""The segment file format, and the distinction between a torn tail and corruption.

All integers are little-endian. Checksums are 64-bit XXH3.

    segment  "RGMA-LOG", version u32, log id u64, first record number u64, checksum; records
    record   header, payload, footer
    header   "RGR1", payload length u32, number u64, epoch u64, synced u64, zero sectors u64,
             payload checksum, header checksum
    footer   number u64, "RGMA-END"

Header and footer sizes are multiples of 8 bytes, so padded payloads stay aligned and are read without a copy.
`synced`: every record with a lower number was on disk when this record was written.
`zero sectors`: the number of file sectors that the payload fills with zeros. A torn write can only increase it. A
record that cannot be torn has its payload length here.
"""

import struct
from collections.abc import Container
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

VERSION = 1
_SEGMENT_HEADER = struct.Struct("<8sIQQ")
_HEADER = struct.Struct("<4sIQQQQQ")
_HEADER_WITH_CHECKSUM = struct.Struct(f"{_HEADER.format}Q")
_FOOTER = struct.Struct("<Q8s")
_SEGMENT_MAGIC, _HEADER_MAGIC, _FOOTER_MAGIC = b"RGMA-LOG", b"RGR1", b"RGMA-END"

SECTOR_BYTES = 512
ZERO_SECTOR = bytes(SECTOR_BYTES)
_SECTORS_PER_SCAN = 4096
SEGMENT_HEADER_SIZE = _SEGMENT_HEADER.size + 8
HEADER_SIZE = _HEADER_WITH_CHECKSUM.size
RECORD_OVERHEAD = HEADER_SIZE + _FOOTER.size
CORRUPTION_ADVICE = "with the servlet stopped, run `rgma check`"


class Record(NamedTuple):
    number: int
    payload: memoryview
    epoch: int


class LogCorruptionError(PermanentError):
    """A log file is corrupt. The code is `log_damaged`; `detail` describes the corruption."""

    detail = ""

    @classmethod
    def from_location(cls, path: Path | str, offset: int, detail: str) -> LogCorruptionError:
        reason = f"{path} is corrupt at offset {offset}: {detail}. The file was not modified; {CORRUPTION_ADVICE}"
        error = cls(ErrorCode.LOG_DAMAGED, reason)
        error.detail = detail
        return error


class SegmentHeader(NamedTuple):
    log_id: int
    first: int


class RecordHeader(NamedTuple):
    length: int
    number: int
    epoch: int
    synced: int
    zero_sector_count: int
    checksum: int

    @property
    def size(self) -> int:
        """The size of the complete record, in bytes."""
        return self.length + RECORD_OVERHEAD


def get_segment_path(directory: Path, first: int) -> Path:
    return directory / f"{first:020}.log"


def list_segment_paths(directory: Path, nonempty_paths: Container[Path] = ()) -> tuple[list[Path], list[Path]]:
    """Return the segment paths, oldest first; and separately the trailing empty ones, which a failed roll leaves."""
    paths, empty_paths = sorted(directory.glob("[0-9]" * 20 + ".log")), []
    while len(paths) > 1 and paths[-1] not in nonempty_paths and paths[-1].stat().st_size <= SEGMENT_HEADER_SIZE:
        empty_paths.append(paths.pop())
    return paths, empty_paths


def check_version(path: Path | str, version: int, max_version: int) -> None:
    if version > max_version:
        raise PermanentError(ErrorCode.NEWER_FORMAT, f"{path} was written by a newer R-GMA (log format {version})")


def append_checksum(data: bytes) -> bytes:
    return data + checksum(data).to_bytes(8, "little")


def encode_segment_header(header: SegmentHeader) -> bytes:
    return append_checksum(_SEGMENT_HEADER.pack(_SEGMENT_MAGIC, VERSION, *header))


def decode_segment_header(path: Path, data: bytes) -> SegmentHeader:
    if len(data) < SEGMENT_HEADER_SIZE or append_checksum(data[: _SEGMENT_HEADER.size]) != data[:SEGMENT_HEADER_SIZE]:
        raise LogCorruptionError.from_location(path, 0, "the segment header fails its checksum")
    _, version, *fields = _SEGMENT_HEADER.unpack_from(data)
    check_version(path, version, VERSION)
    return SegmentHeader(*fields)


def encode_record(offset: int, number: int, epoch: int, synced: int, payload: bytes) -> list[bytes]:
    """Return the header, payload and footer of a record that will be written at `offset` in its segment."""
    zero_sector_count = 0
    if len(payload) >= SECTOR_BYTES:
        sectors = range(-(offset + HEADER_SIZE) % SECTOR_BYTES, len(payload), SECTOR_BYTES)
        for start in range(0, len(sectors), _SECTORS_PER_SCAN):  # `sum` holds the GIL until it returns.
            scanned_sectors = sectors[start : start + _SECTORS_PER_SCAN]
            zero_sector_count += sum(map(payload.startswith, repeat(ZERO_SECTOR), scanned_sectors))
    fields = _HEADER.pack(_HEADER_MAGIC, len(payload), number, epoch, synced, zero_sector_count, checksum(payload))
    return [fields + checksum(fields).to_bytes(8, "little"), payload, _FOOTER.pack(number, _FOOTER_MAGIC)]


def encode_header(header: RecordHeader) -> bytes:
    return append_checksum(_HEADER.pack(_HEADER_MAGIC, *header))


def encode_footer(number: int) -> bytes:
    return _FOOTER.pack(number, _FOOTER_MAGIC)


def decode_header(data: bytes, offset: int = 0) -> RecordHeader | None:
    """Return the record header at `offset`, or None if it is truncated or fails its checksum."""
    header = data[offset : offset + HEADER_SIZE]
    if len(header) < HEADER_SIZE or append_checksum(header[:-8]) != header:
        return None
    return RecordHeader(*_HEADER.unpack_from(header)[1:])


def decode_record(data: bytes, offset: int, number: int) -> tuple[Record, int] | None:
    """Return record `number` and its size in bytes, or None unless it is intact at `offset`."""
    # decode_header is inlined, because the call would double the cost of a spool's one-tuple records.
    start = offset + HEADER_SIZE
    if start > len(data):
        return None
    _, length, stored_number, epoch, _, _, payload_checksum, header_checksum = _HEADER_WITH_CHECKSUM.unpack_from(
        data, offset
    )
    if stored_number != number or checksum(data[offset : start - 8]) != header_checksum:
        return None
    payload = memoryview(data)[start : start + length]
    if (
        not data.startswith(_FOOTER.pack(number, _FOOTER_MAGIC), start + length)
        or checksum(payload) != payload_checksum
    ):
        return None
    return Record(number, payload, epoch), length + RECORD_OVERHEAD


def find_next_record(data: bytes, offset: int, number: int, stop: int | None) -> tuple[int, int] | None:
    """Return the offset and number of the first intact record after the unreadable one at `offset`, or None."""
    # A payload may contain bytes that look like a record, so it is skipped if its length is known.
    if (header := decode_header(data, offset)) and header.number == number:
        offset += header.size
    while (offset := data.find(_HEADER_MAGIC, offset)) >= 0:
        header = decode_header(data, offset)
        if (
            header
            and number <= header.number < (stop or number + len(data))
            and decode_record(data, offset, header.number)
        ):
            return offset, header.number
        offset += 1
    return None


def is_last_record(data: bytes, offset: int, number: int) -> bool:
    """Return whether its header or footer shows that the unreadable record at `offset` is the last in the file."""
    header = decode_header(data, offset)
    return data.endswith(_FOOTER.pack(number, _FOOTER_MAGIC)) or (
        header is not None and offset + header.size == len(data)
    )


def is_torn(data: bytes, offset: int, number: int) -> bool:
    """Return whether the unreadable record at `offset` is a write torn by a crash, rather than corruption.

    A torn write was never acknowledged, so it and everything after it can be truncated. It either lacks its end or,
    because a disk may write sectors in any order, has more zero sectors than its header records.
    """
    if _is_known_synced(data, offset, number):
        return False
    header = decode_header(data, offset)
    end = offset + (header.size if header else HEADER_SIZE)
    has_footer = data.find(_FOOTER.pack(number, _FOOTER_MAGIC), offset) >= 0
    is_complete = has_footer or (header is not None and len(data.rstrip(b"\0")) >= end)
    sectors = range(offset - offset % SECTOR_BYTES, end, SECTOR_BYTES)
    zero_sector_count = sum(not data[max(start, offset) : start + SECTOR_BYTES].strip(b"\0") for start in sectors)
    return not is_complete or zero_sector_count > (header.zero_sector_count if header else 0)


def _is_known_synced(data: bytes, offset: int, number: int) -> bool:
    """Return whether the header of a later record shows that record `number` had been synced."""
    while (offset := data.find(_HEADER_MAGIC, offset + 1)) >= 0:
        if (later_header := decode_header(data, offset)) and later_header.synced > number:
            return True
    return False
