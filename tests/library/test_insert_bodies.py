"""A small vector is sent as plain rows, which changes neither its outcome nor the detection of a repeat."""

import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rgma.codec import wire
from rgma.insert_ids import encode_insert
from tests.formats.archives import extract_archive, find_archives
from tests.harness.load import expect_error, expect_temporary_error, open_declared_producer, query_history_values

# The first insert is stored, but its response is lost. The second has the caller's key.
RELEASED_CLIENT_SCRIPT = """
import sys, rgma
url, token, table = sys.argv[1:]
producer = rgma.connect(url, token=token, retry_for=0).producer()
producer.declare_table(table)
print("ready", flush=True)
input()
try:
    producer.insert(table, [("a", 1.0)])
except rgma.TemporaryError as error:
    print(error.key)
producer.insert(table, [("a", 2.0)], key="second")
"""
COLUMN_NAMES = ["t", "i", "d", "b"]
COLUMN_VALUES = [st.text(st.characters(), max_size=3), st.integers(), st.floats(), st.booleans()]
VALID_ROWS = st.tuples(*COLUMN_VALUES)
ANY_ROWS = st.tuples(*[st.one_of(st.none(), *COLUMN_VALUES)] * len(COLUMN_NAMES))


@pytest.mark.parametrize(
    ("rows", "key", "expected_field"),
    [
        ([("a", 1, 0.5, True, None)] * 16, None, "rows"),
        ([{"host": "a"}], None, "rows"),
        ([("a", 1)] * 17, None, "packed"),
        ([("a", 1)], "mine", "packed"),
        ([("a", datetime.now(UTC))], None, "packed"),
        ([{("not", "text"): 1}], None, "packed"),
    ],
)
def test_encoding_depends_on_size_types_and_key(rows, key, expected_field):
    assert wire.pack(expected_field) in encode_insert(rows, None, key)[0].data


def test_plain_and_packed_rows_have_the_same_outcome(grid, create_table):
    tables = [create_table("t TEXT, i INTEGER, d DOUBLE, b BOOLEAN") for _ in range(2)]
    plain_producer, packed_producer = (open_declared_producer(grid, table) for table in tables)

    @settings(max_examples=60)
    @given(st.lists(VALID_ROWS, max_size=16) | st.lists(ANY_ROWS, max_size=3), st.booleans())
    def compare_rejections(rows, use_dicts):
        rows = [dict(zip(COLUMN_NAMES, row, strict=True)) for row in rows] if use_dicts else rows
        plain_rejections = plain_producer.insert(tables[0], rows, on_error="skip")
        assert plain_rejections == packed_producer.insert(tables[1], rows, on_error="skip", key=os.urandom(8).hex())

    compare_rejections()
    plain_rows, packed_rows = (sorted(map(repr, grid.history(f"SELECT t, i, d, b FROM {table}"))) for table in tables)
    assert plain_rows == packed_rows != []


def test_generated_key_of_plain_rows_works_in_a_spool(shared_servlet, load_table, start_proxy, tmp_path):
    proxy, table = start_proxy(shared_servlet), load_table.name
    producer = open_declared_producer(shared_servlet.connect(proxy.url, retry_for=0), table)
    proxy.disconnect_after(0)
    with expect_temporary_error("unreachable") as caught:
        producer.insert(table, [("a", 1)])
    with open_declared_producer(load_table.grid, table, spool=tmp_path) as spooling_producer:
        spooling_producer.insert(table, iter([("a", 1)]), key=caught.value.key)
        with expect_error("key_conflict"):
            spooling_producer.insert(table, [("a", 2)], key=caught.value.key)
        assert spooling_producer.flush() == []
    assert query_history_values(load_table.grid, table) == [1]


@pytest.mark.parametrize("archive_path", find_archives("client"), ids=lambda path: path.name)
def test_inserts_of_a_released_client_are_recognized(archive_path, shared_servlet, load_table, start_proxy, tmp_path):
    proxy, directory = start_proxy(shared_servlet), extract_archive(archive_path, tmp_path / "client")
    command = [sys.executable, "-c", RELEASED_CLIENT_SCRIPT, proxy.url, shared_servlet.token, load_table.name]
    with subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        proxy.disconnect_after(0)
        generated_key = process.communicate("\n")[0].strip()
    assert process.returncode == 0
    load_table.insert([("a", 1.0)], key=generated_key)
    load_table.insert([("a", 2.0)], key="second")
    assert query_history_values(load_table.grid, load_table.name) == [1, 2]
