"""The encodings and the summary that a segment gets for its data."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rgma_servlet.model.tables import TIMESTAMP, Column, Table
from rgma_servlet.store import merging, segment_writer, summaries
from rgma_servlet.store.relations import RelationSchema
from rgma_servlet.store.segment_files import SegmentFiles

SCHEMA = RelationSchema(Table("t", (Column("host", "TEXT"), Column("load", "DOUBLE")), ("host",), 2), "history")
ROW_COUNT = 120_000


def write_segment(directory, key_count):
    """Write a random load for each key at irregular times. Return the segment and its first row group's columns."""
    rng = random.Random(1)
    times = [index * 10**7 + rng.randrange(10**6) for index in range(ROW_COUNT // key_count)]
    columns = {
        "host": [f"host{index % key_count}" for index in range(ROW_COUNT)],
        "load": [rng.random() for _ in range(ROW_COUNT)],
        TIMESTAMP.name: pa.array([time for time in times for _ in range(key_count)], TIMESTAMP.arrow_type),
        "RgmaRecord": pa.arange(0, ROW_COUNT),
    }
    batch = SCHEMA.concat_batches([pa.record_batch(columns)])
    segment = segment_writer.write_batch(SegmentFiles(directory), SCHEMA, batch)
    row_group = pq.read_metadata(directory / segment.name).row_group(0)
    return segment, {chunk.path_in_schema: chunk for chunk in map(row_group.column, range(row_group.num_columns))}


def test_long_series_share_timestamps_and_get_summary(tmp_path):
    segment, chunks = write_segment(tmp_path, key_count=30)
    assert chunks[TIMESTAMP.name].total_compressed_size < ROW_COUNT
    assert not chunks["load"].has_dictionary_page
    assert segment.summary_range[1] < segment.size // 100


def test_short_series_get_no_summary(tmp_path):
    segment, _ = write_segment(tmp_path, key_count=2000)
    assert segment.summary_range is None


def test_long_repeated_key_among_distinct_ones_is_not_decoded_all_at_once(tmp_path):
    keys = pa.array([*(f"a{index:07}" for index in range(20_000)), "z" * 1000])
    hosts = pa.DictionaryArray.from_arrays(pa.array([min(index, 20_000) for index in range(ROW_COUNT)], "int32"), keys)
    numbers = pa.arange(0, ROW_COUNT)
    columns = {"host": hosts, TIMESTAMP.name: numbers.cast(TIMESTAMP.arrow_type), "RgmaRecord": numbers}
    segment = segment_writer.write_batch(SegmentFiles(tmp_path), SCHEMA, pa.record_batch(columns))
    metadata = pq.read_metadata(tmp_path / segment.name)
    assert metadata.num_rows == ROW_COUNT
    assert max(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)) < 25 << 20


def write_loads(directory, loads):
    numbers = pa.arange(0, len(loads))
    columns = {"host": [f"host{index % 5}" for index in range(len(loads))], "load": pa.array(loads, pa.float64())}
    columns |= {TIMESTAMP.name: numbers.cast(TIMESTAMP.arrow_type), "RgmaRecord": numbers}
    batch = SCHEMA.concat_batches([pa.record_batch(columns)])
    return segment_writer.write_batch(SegmentFiles(directory), SCHEMA, batch)


def test_summary_ignores_nulls_and_has_null_for_a_run_without_values(tmp_path):
    loads = [None if index % 5 in (0, 3) or index % 7 == 0 else float(index % 11 - 4) for index in range(20_000)]
    segment = write_loads(tmp_path, loads)
    names = [f"Rgma{function} load" for function in ("Count", "Sum", "Min", "Max")]
    summary = summaries.read_summary(tmp_path / segment.name, segment, names).select(names)
    runs = [[load for load in loads[index::5] if load is not None] for index in range(5)]
    expected = [(len(run), sum(run), min(run), max(run)) if run else (0, None, None, None) for run in runs]
    assert [tuple(row.values()) for row in summary.to_pylist()] == expected


@pytest.mark.parametrize("second_loads", [[3.0, 4.0], [3.0, None], [None, None]])
def test_merged_column_is_required_only_if_it_is_in_every_input(tmp_path, second_loads):
    segments = [write_loads(tmp_path, loads) for loads in ([1.0, 2.0], second_loads)]
    path = tmp_path / merging.merge_segments(None, SegmentFiles(tmp_path), SCHEMA, segments).name
    assert pq.read_schema(path).field("load").nullable == (None in second_loads)
    assert pq.read_table(path)["load"].to_pylist() == [1, 2, *second_loads]


def test_decoded_size_counts_each_copy_of_repeating_text(tmp_path):
    schema = RelationSchema(Table("t", (Column("id", "INTEGER"), Column("note", "TEXT")), ("id",), 2), "history")
    numbers, notes = pa.arange(0, 10_000), [str(index % 3) * 500 for index in range(10_000)]
    columns = {"id": numbers, "note": notes, TIMESTAMP.name: numbers.cast(TIMESTAMP.arrow_type), "RgmaRecord": numbers}
    segment = segment_writer.write_batch(SegmentFiles(tmp_path), schema, pa.record_batch(columns))
    assert segment.decoded_size > 500 * 10_000
    assert pq.read_table(tmp_path / segment.name)["note"].to_pylist() == notes
