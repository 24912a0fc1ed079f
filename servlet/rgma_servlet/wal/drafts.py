"""Writes a large record to a file of its own, so that the table's log is locked only to link that file."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64

from rgma import files
from rgma.log import format

# Every other sync waits for all the data that the disk is writing, so a draft is synced in parts.
_BYTES_PER_SYNC = 1 << 20
_PAYLOAD_OFFSET = format.SEGMENT_HEADER_SIZE + format.HEADER_SIZE


class SegmentDraft:
    """A future segment with one record, whose payload is `prefix_size` bytes and `body`. Raises `OSError`."""

    def __init__(self, directory: Path, prefix_size: int, body: bytes | memoryview) -> None:
        self.prefix_size = prefix_size
        self._body = memoryview(body)
        self._path = directory / f"{secrets.token_hex(8)}.draft"
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            for start in range(0, len(body), _BYTES_PER_SYNC):
                part = self._body[start : start + _BYTES_PER_SYNC]
                files.write_buffers(self._descriptor, [part], _PAYLOAD_OFFSET + prefix_size + start)
                files.sync_file(self._descriptor)
        except BaseException:
            self.close()
            raise

    def complete(self, header: format.SegmentHeader, epoch: int, prefix: bytes) -> int:
        """Write and sync everything around the body. Return the size of the file."""
        checksum, length, number = xxh3_64(prefix), len(prefix) + len(self._body), header.first
        checksum.update(self._body)
        # The record is synced before it is linked, so no number of zero sectors means that it is torn.
        record_header = format.RecordHeader(length, number, epoch, number, length, checksum.intdigest())
        start = format.encode_segment_header(header), format.encode_header(record_header), prefix
        files.write_buffers(self._descriptor, start, 0)
        files.write_buffers(self._descriptor, [format.encode_footer(number)], _PAYLOAD_OFFSET + length)
        files.sync_file(self._descriptor)
        return format.SEGMENT_HEADER_SIZE + record_header.size

    def replace_file(self, path: Path) -> int:
        """Rename the draft to `path`, without syncing the directory. The caller owns the returned descriptor."""
        self._path.replace(path)
        descriptor, self._descriptor = self._descriptor, -1
        return descriptor

    def close(self) -> None:
        """Remove the file, unless it has become a segment."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
            with suppress(OSError):  # The next start removes it.
                self._path.unlink()
