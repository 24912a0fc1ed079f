"""Decoders of the stored formats. They share no code with the product, so they do not follow a change to it."""

import base64
import sqlite3
import struct
import zlib
from contextlib import closing

import msgpack
import pyarrow as pa
from xxhash import xxh3_64, xxh3_64_intdigest


def decode_msgpack(data):
    return msgpack.unpackb(data, strict_map_key=False)


def decode_sealed(kind, text):
    """Return the content of an opaque string, such as a cursor."""
    data = base64.urlsafe_b64decode(f"{text}==")
    assert data[-4:] == zlib.crc32(kind.encode() + data[:-4]).to_bytes(4)
    version, content = decode_msgpack(data[:-4])
    assert version == 1
    return content


def query_sqlite(path, sql, *params):
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        return connection.execute(sql, params).fetchall()


def read_log(directory):
    """Return the payloads of a segment log, verifying every header, footer and checksum."""
    payloads = []
    for path in sorted(directory.glob("*.log")):
        data = path.read_bytes()
        magic, version, _log_id, record_number, checksum = struct.unpack_from("<8sIQQQ", data)
        assert (magic, version, checksum) == (b"RGMA-LOG", 1, xxh3_64_intdigest(data[:28]))
        offset = 36
        while data[offset : offset + 4] == b"RGR1":
            length, number, _epoch, _synced, _blanks, *checksums = struct.unpack_from("<I6Q", data, offset + 4)
            payload, footer_offset = data[offset + 56 : offset + 56 + length], offset + 56 + length
            assert checksums == [xxh3_64_intdigest(payload), xxh3_64_intdigest(data[offset : offset + 48])]
            assert (number, *struct.unpack_from("<Q8s", data, footer_offset)) == (record_number, number, b"RGMA-END")
            payloads.append(payload)
            offset, record_number = footer_offset + 16, record_number + 1
        assert not data[offset:].strip(b"\0")
    return payloads


def split_table_record(payload):
    """Return the header list and the body of a record of a table's log."""
    header_end = 4 + int.from_bytes(payload[:4], "little")
    return decode_msgpack(payload[4:header_end]), payload[header_end + -header_end % 8 :]


def read_backup(path):
    """Return the content of the header block, and the files by name."""
    data, files = path.read_bytes(), {}
    assert struct.unpack_from("<8sIQ", data)[:2] == (b"RGMA-BAK", 2)
    header, name, kind, offset = None, None, None, 20
    while kind != b"E":
        kind, stored_length, length = struct.unpack_from("<cII", data, offset)
        end = offset + 9 + stored_length
        assert data[end : end + 8] == xxh3_64(data[:end]).digest()
        payload, offset = pa.decompress(data[offset + 9 : end], length, "zstd", asbytes=True), end + 8
        match kind:
            case b"H":
                header = payload
            case b"F":
                files[name := payload.decode()] = b""
            case b"D":
                files[name] += payload
    assert offset == len(data)
    return header, files
