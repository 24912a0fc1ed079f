"""Parsers of external input either round-trip the data or raise a permanent error."""

import csv
import gzip
import io
import json
import tempfile
from contextlib import ExitStack, closing, suppress
from itertools import batched
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rgma import PermanentError
from rgma.cursor import Cursor, Position, RetentionCutoff
from rgma_cli.loader import source
from rgma_cli.loader.formats import InputFile
from rgma_cli.loader.matching import ColumnMapping, ColumnMatcher
from rgma_servlet.http import compression
from rgma_servlet.sql import row_policies
from rgma_servlet.sql.grant_parser import parse_access_statement
from rgma_servlet.sql.selection import SelectionCompiler
from tests.sql.test_parsers import TABLE, generate_mutations

ACCESS_STATEMENTS = [
    "GRANT SELECT, INSERT ON TABLE t TO ann, GROUP '/atlas', PUBLIC WHERE a = current_user;",
    'REVOKE ALL PRIVILEGES ON t FROM "ann", GROUP ops',
    "CREATE VIEW IF NOT EXISTS w AS SELECT a, b FROM t WHERE b > 1 -- end",
    "DROP VIEW IF EXISTS w",
    "SHOW GRANTS",
]
RULES = ["a = current_user OR member_of('ops') AND b > 1", "NOT member_of(a) OR a LIKE current_user || '%'"]
FILES = [
    'a,b,RgmaTimestamp\r\n"x,""y""\n",1.5e3,2024-01-01T00:00:00Z\n\nz,,1700000000\n',
    "a\tb\nx\t1\n",
    '{"a": "x\\u00e9", "b": 1.5}\n{"A": "y", "b": null, "RgmaTimestamp": 1}\n',
    '[{"a": "x", "b": -1},\n {"a": "y", "RgmaTimestamp": "2024-01-01"}]',
]
TEXTS = st.text(st.sampled_from("'\"\\,;\t\r\n {[]?-") | st.characters(codec="utf-8", exclude_characters="\0"))
NUMBERS = st.integers(0, 2**63 - 1)
CURSORS = st.builds(
    Cursor,
    TEXTS.filter(len),  # A site's id is never empty.
    st.builds(Position, NUMBERS, NUMBERS, NUMBERS, NUMBERS),
    st.none() | st.tuples(TEXTS, NUMBERS),
    st.booleans(),
    st.lists(NUMBERS | st.builds(Position, NUMBERS, NUMBERS, NUMBERS, NUMBERS), max_size=2).map(
        lambda positions: tuple((f"other site {number}", position) for number, position in enumerate(positions))
    ),
    st.none() | st.builds(RetentionCutoff, NUMBERS, st.none() | NUMBERS, st.none() | NUMBERS),
)


def test_mutated_access_statements_raise_only_permanent_errors():
    for text in generate_mutations(ACCESS_STATEMENTS, 4000):
        with suppress(PermanentError):
            parse_access_statement(text)


def test_mutated_rules_raise_only_permanent_errors():
    for index, text in enumerate(generate_mutations(RULES, 1000)):
        with suppress(PermanentError):
            row_policies.bind_rule(text, TABLE, "ann", ["ops"] * (index % 2))


def test_names_and_groups_cannot_inject_sql_into_rule():
    with closing(SelectionCompiler(64 << 20)) as selection_compiler:

        @settings(max_examples=60)
        @given(TEXTS, st.lists(TEXTS, max_size=3), TEXTS)
        def check_rule(name, groups, other_text):
            texts = [name, *groups, other_text]
            batch = pa.RecordBatch.from_pylist([{"a": text} for text in texts], TABLE.schema)
            bound_rule = row_policies.bind_rule("a = current_user OR member_of(a)", TABLE, name, groups)
            mask = selection_compiler.compile_predicate(bound_rule, TABLE).evaluate(batch)
            assert mask.to_pylist() == [text in (name, *groups) for text in texts]

        check_rule()


@given(CURSORS, st.data())
def test_cursor_round_trips_and_detects_corruption(cursor, data):
    text = cursor.encode()
    assert Cursor.decode(text) == cursor
    offset = data.draw(st.integers(0, len(text)))
    with suppress(PermanentError):
        assert Cursor.decode(text[:offset] + data.draw(TEXTS) + text[offset + data.draw(st.integers(0, 3)) :]) == cursor


def test_cursor_encoding_without_retention_cutoff_is_stable():
    text = "kgGTgrAwMTIzNDU2Nzg5YWJjZGVmlAECAwSwZmVkY2JhOTg3NjU0MzIxMAXAwhmNmKE"
    cursor = Cursor("0123456789abcdef", Position(1, 2, 3, 4), other_positions=(("fedcba9876543210", 5),))
    assert (Cursor.decode(text), cursor.encode()) == (cursor, text)


def decompress_body(body, limit, chunk_size):
    with patch.object(compression, "_CHUNK_BYTES", chunk_size):
        return compression.decompress_body("gzip", list(map(bytes, batched(body, chunk_size, strict=False))), limit)


@given(st.lists(st.binary(), min_size=1, max_size=3), st.integers(1, 200), st.integers(1, 64), st.data())
def test_gzip_body_is_decoded_completely_or_rejected(members, copies, chunk_size, data):
    body = b"".join(gzip.compress(member * copies, mtime=0) for member in members)
    content = b"".join(member * copies for member in members)
    assert decompress_body(body, max(len(content), len(body)), chunk_size) == content
    assert decompress_body(body, len(content) - 1, chunk_size) is None
    with pytest.raises(PermanentError, match="truncated"):
        decompress_body(body[: -data.draw(st.integers(1, 19))], 1 << 30, chunk_size)
    corrupted_body = bytearray(body)
    corrupted_body[data.draw(st.integers(0, len(body) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(PermanentError):
        assert decompress_body(bytes(corrupted_body), 1 << 30, chunk_size) == content


def read_rows(text, block_size):
    """Parse `text` as an input file. A small `block_size` puts block boundaries at every offset in a row."""
    matcher = ColumnMatcher(TABLE, ColumnMapping([], [], []), source.FormatOptions())
    with tempfile.TemporaryFile() as file, patch.object(source, "BLOCK_SIZE", block_size), ExitStack() as exit_stack:
        file.write(text.encode(errors="surrogatepass"))
        file.seek(0)
        chunks = InputFile(file, source.FormatOptions(), exit_stack).read_chunks(matcher.is_known)
        vectors = [matcher.build_vector(chunk, skip_invalid=False).vector for chunk in chunks]
        return [row for vector in vectors for row in vector.select(["a", "b"]).to_pylist()]


def create_csv_writer(delimiter, line_end):
    def write_rows(rows):
        text = io.StringIO()
        writer = csv.DictWriter(text, "ab", delimiter=delimiter, lineterminator=line_end, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    return write_rows


WRITERS = {
    "csv": create_csv_writer(",", "\r\n"),
    "tsv": create_csv_writer("\t", "\n"),
    "jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "json": lambda rows: json.dumps(rows, indent=1),
}


@pytest.mark.parametrize("file_format", WRITERS)
@settings(max_examples=50)
@given(
    st.lists(st.fixed_dictionaries({"a": TEXTS, "b": st.floats(allow_nan=False, allow_infinity=False)}), max_size=5),
    st.integers(1, 100),
)
def test_input_file_round_trips_rows(file_format, rows, block_size):
    assert read_rows(WRITERS[file_format](rows), block_size) == rows


def test_mutated_files_raise_only_permanent_errors():
    for index, text in enumerate(generate_mutations(FILES, 1000)):
        with suppress(PermanentError):
            read_rows(text, 1 << 20 if index % 2 else 16)
