"""The backup file format. A backup is written and read in one pass, one block at a time.

    backup  "RGMA-BAK", version u32, checksum; blocks
    block   kind, compressed length u32, length u32, Zstandard-compressed payload, checksum

Integers are little-endian. Each checksum is the 64-bit XXH3 of all preceding bytes, which detects a missing, duplicated
or reordered block. Block H comes first and holds JSON with the backup's start time. F holds a file's name, D holds a
chunk of that file, and E ends the backup.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
from xxhash import xxh3_64

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

# In version 1, the store was a dump of a DuckDB database.
VERSION = 2
HEADER, FILE, DATA, END = b"H", b"F", b"D", b"E"
MAX_PAYLOAD_BYTES = 1 << 20
_MAGIC = b"RGMA-BAK"
_FILE_HEADER, _BLOCK_HEADER = struct.Struct("<8sI"), struct.Struct("<cII")


class BackupEncoder:
    """Incremental encoder: each method returns the next bytes of the backup."""

    def __init__(self) -> None:
        self._checksum = xxh3_64()
        self._codec = pa.Codec("zstd", 1)

    def encode_header(self, header: dict[str, Any]) -> bytes:
        file_header = self._append_checksum(_FILE_HEADER.pack(_MAGIC, VERSION))
        return file_header + self.encode_block(HEADER, json.dumps(header).encode())

    def encode_block(self, kind: bytes, payload: bytes = b"") -> bytes:
        compressed = self._codec.compress(payload, asbytes=True)
        return self._append_checksum(_BLOCK_HEADER.pack(kind, len(compressed), len(payload)) + compressed)

    def _append_checksum(self, data: bytes) -> bytes:
        self._checksum.update(data)
        self._checksum.update(digest := self._checksum.digest())
        return data + digest


class Block(NamedTuple):
    kind: bytes
    payload: bytes


class _ChecksumReader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._checksum = xxh3_64()
        self._verified_offset = 0

    def read_exactly(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise self.build_error("is truncated")
        self._checksum.update(data)
        return data

    def verify_checksum(self) -> None:
        if self._checksum.digest() != self.read_exactly(8):
            raise self.build_error("fails its checksum")
        self._verified_offset = self._file.tell()

    def build_error(self, problem: str) -> PermanentError:
        reason = f"{self._path} {problem}, in the block at offset {self._verified_offset}"
        return PermanentError(ErrorCode.BAD_BACKUP, reason)


def read_blocks(path: Path) -> Iterator[Block]:
    """Yield the blocks of the backup at `path`, each after verifying its checksum.

    The backup is complete only if the iteration ends without an error. Raises `PermanentError` (`bad_backup` or
    `newer_format`).
    """
    with path.open("rb") as file:
        reader = _ChecksumReader(path, file)
        if not file.peek(len(_MAGIC)).startswith(_MAGIC):
            raise PermanentError(ErrorCode.BAD_BACKUP, f"{path} is not a backup created by `rgma backup`")
        _, version = _FILE_HEADER.unpack(reader.read_exactly(_FILE_HEADER.size))
        reader.verify_checksum()
        if version > VERSION:
            reason = f"{path} was written by a newer R-GMA (backup format {version})"
            raise PermanentError(ErrorCode.NEWER_FORMAT, reason)
        while (block := _read_block(reader)).kind != END:
            yield block
        if file.read(1):
            raise reader.build_error("has data after its end block")


def parse_member_path(path: Path, block: Block) -> PurePosixPath:
    """Return the relative path that an F block names. Raises `PermanentError` if it escapes the data directory."""
    name = block.payload.decode(errors="surrogateescape")
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise PermanentError(ErrorCode.BAD_BACKUP, f"{path} contains a file with the unsafe name {name!r:.200}")
    return PurePosixPath(name)


def _read_block(reader: _ChecksumReader) -> Block:
    kind, compressed_length, length = _BLOCK_HEADER.unpack(reader.read_exactly(_BLOCK_HEADER.size))
    if kind not in (HEADER, FILE, DATA, END) or length > MAX_PAYLOAD_BYTES or compressed_length > 2 * MAX_PAYLOAD_BYTES:
        raise reader.build_error("has an invalid block header")
    compressed = reader.read_exactly(compressed_length)
    reader.verify_checksum()
    return Block(kind, pa.decompress(compressed, length, "zstd", asbytes=True))
