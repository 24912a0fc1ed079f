"""Golden tests of the bytes that a cluster stores in JetStream and PostgreSQL. The literals are from release 0.1.0."""

import duckdb
import pytest

from rgma_servlet.cluster import message_format
from rgma_servlet.maintenance.upgrade import cluster_changes

PREVIOUS_HEADER = message_format.MessageHeader(sequence=4, term=2, end=10, size=500, marker_sequence=1, part_count=1)
TERM = 3
BATCH_OF_TWO_RECORDS = [
    "0100000000000000 0500000000000000 0300000000000000 0c00000000000000 7402000000000000"
    "0100000000000000 0000000000000000 0100000000000000 3000000000000000 ea6fad06cc47df28"
    "0200000000000000 0300000000000000 0900000000000000 6162630000000000 6465666768696a6b 6c00000000000000"
]
RECORD_IN_TWO_MESSAGES = [
    "0100000000000000 0500000000000000 0300000000000000 0a00000000000000 5c02000000000000"
    "0100000000000000 0000000000000000 0200000000000000 1800000000000000 3d6e9aa299cd1d7c"
    "0100000000000000 1300000000000000 3031323334353637",
    "0100000000000000 0600000000000000 0300000000000000 0b00000000000000 bc02000000000000"
    "0100000000000000 0100000000000000 0200000000000000 1000000000000000 b588c5dc6c48a981"
    "3839616263646566 58595a0000000000",
]
SEGMENT_MARKER = (
    "0100000000000000 0500000000000000 0300000000000000 0a00000000000000 4402000000000000"
    "0100000000000000 0000000000000000 0000000000000000 0000000000000000 dd869ee3b849b927"
)
COMPRESSED_RECORD = (
    "0100000000000000 0500000000000000 0300000000000000 0b00000000000000 240a000000000000"
    "0100000000000000 0000000000000000 0100000000000000 e007000000000000 08404cc4ac9247e2"
    "28b52ffd60e006850000300100d0070061031000cc7f21c68005"
)


def decode_payloads(hex_messages):
    decoded = [
        message_format.decode_message("stream", sequence, bytes.fromhex(text))
        for sequence, text in enumerate(hex_messages, 5)
    ]
    return list(map(bytes, message_format.unpack_payloads(decoded)))


@pytest.mark.parametrize(
    ("payloads", "max_message_bytes", "expected_hex"),
    [([b"abc", b"defghijkl"], 1024, BATCH_OF_TWO_RECORDS), ([b"0123456789abcdefXYZ"], 104, RECORD_IN_TWO_MESSAGES)],
)
def test_jetstream_messages(payloads, max_message_bytes, expected_hex):
    messages = message_format.pack_messages(payloads, PREVIOUS_HEADER, TERM, max_message_bytes)
    assert list(map(message_format.encode_message, messages)) == list(map(bytes.fromhex, expected_hex))
    assert decode_payloads(expected_hex) == payloads


def test_segment_marker():
    marker = message_format.Message(PREVIOUS_HEADER.create_successor(TERM))
    assert message_format.encode_message(marker) == bytes.fromhex(SEGMENT_MARKER)


def test_compressed_message_is_read():
    """Its bytes depend on the version of Zstandard, so only decoding is tested."""
    assert decode_payloads([COMPRESSED_RECORD]) == [b"a" * 2000]


def test_recorded_statement_of_old_store_is_replayed():
    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE t (n INTEGER)")
        cluster_changes.replay_statements(connection, 2 * b"\x93\xb8INSERT INTO t VALUES (?)\x91\x05\x80")
        assert connection.execute("FROM t").fetchall() == [(5,), (5,)]
