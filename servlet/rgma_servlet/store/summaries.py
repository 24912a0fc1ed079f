"""A segment's summary: aggregates of its rows by key, from which a query can compute its own without a scan.

The summary has a row for each run of consecutive rows that agree in the dimensions, which are the key and tag columns.
A key may have several runs. The runs are in the file's order, so the summary is also an index of its rows.

It is an Arrow IPC stream inside the segment's file, where Parquet readers ignore it.
"""

from collections.abc import Collection, Mapping
from functools import reduce
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rgma_servlet.sql.summary_query import ROW_COUNT, format_state_name, list_dimensions, list_state_functions
from rgma_servlet.store import batches, scans
from rgma_servlet.store.relations import RelationSchema, Segment

# With shorter runs, a summary would be a noticeable part of the file.
_MIN_RUN_ROWS = 128
# A scan of fewer rows is as fast as reading a summary.
_MIN_SUMMARIZED_ROWS = 16_384
_MAX_COLUMN_COUNT = 256
_MAX_ROW_RANGES = 1024
_BYTES_PER_CODE = 128
# In DuckDB, NaN is the greatest value.
_UFUNCS: Mapping[str, np.ufunc] = frozendict(sum=np.add, min=np.fmin, max=np.maximum)
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class SummaryBuilder:
    """Summarizes the row groups of a segment with the columns `column_names`, unless that would not pay."""

    def __init__(self, schema: RelationSchema, column_names: Collection[str]) -> None:
        self._dimensions = [name for name in list_dimensions(schema.table) if name in column_names]
        self._functions = {
            name: functions for name, functions in list_state_functions(schema.table).items() if name in column_names
        }
        self._parts: list[pa.Table] = []
        self._row_count = self._run_count = 0
        self._is_abandoned = schema.row_key is not None or not schema.key or len(column_names) > _MAX_COLUMN_COUNT

    def add_row_group(self, row_group: pa.RecordBatch) -> None:
        """`row_group` must have all the segment's columns."""
        if self._is_abandoned:
            return
        is_run_start = _find_run_starts(row_group, self._dimensions)
        self._row_count += len(row_group)
        self._run_count += is_run_start.true_count
        if self._run_count * _MIN_RUN_ROWS > self._row_count:
            self._is_abandoned, self._parts = True, []
        else:
            self._parts.append(self._aggregate_runs(row_group, is_run_start))

    def write_summary(self, file: pa.NativeFile) -> tuple[int, int] | None:
        """Append the summary to `file`, and return its offset and size. Return None if the segment gets none."""
        if self._is_abandoned or self._row_count < _MIN_SUMMARIZED_ROWS:
            return None
        summary = pa.concat_tables(self._parts).combine_chunks()
        inexact_sums = [
            format_state_name("sum", name)
            for name, functions in self._functions.items()
            if "sum" in functions and _may_sum_overflow(summary, name)
        ]
        summary, stream = summary.drop_columns(inexact_sums), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, summary.schema, options=_WRITE_OPTIONS) as writer:
            writer.write_table(summary)
        return file.tell(), file.write(stream.getvalue())

    def _aggregate_runs(self, row_group: pa.RecordBatch, is_run_start: pa.Array) -> pa.Table:
        starts = pc.indices_nonzero(is_run_start).view(pa.int64())
        columns = {name: batches.decode_dictionary(row_group[name].take(starts)) for name in self._dimensions}
        columns[ROW_COUNT] = pa.array(np.diff(starts, append=len(row_group)))
        for name, functions in self._functions.items():
            states = _reduce_runs(row_group[name], starts.to_numpy(), functions)
            columns |= {format_state_name(function, name): states[function] for function in functions}
        return pa.table(columns)


def read_summary(path: Path, segment: Segment, names: Collection[str]) -> pa.RecordBatch:
    """Return those of the columns `names` that the summary of `segment` has, and always its row counts."""
    assert segment.summary_range
    offset, size = segment.summary_range
    with pa.OSFile(str(path)) as file:
        stream = file.read_at(size, offset)
    stored_names = pa.ipc.open_stream(stream).schema.names
    indices = [index for index, name in enumerate(stored_names) if name in names or name == ROW_COUNT]
    options = pa.ipc.IpcReadOptions(included_fields=indices, use_threads=False)
    return pa.ipc.open_stream(stream, options=options).read_next_batch()


class RunIndex:
    """Locates a segment's rows by their values in the dimensions that `summary` has."""

    def __init__(self, summary: pa.RecordBatch) -> None:
        self._offsets = np.cumulative_sum(summary[ROW_COUNT].to_numpy(), include_initial=True)
        self._size: int = summary.nbytes
        # By column name: a code for each distinct value, and the code of each run.
        self._columns: dict[str, tuple[dict[str, int], NDArray[np.int32]]] = {}
        for name in set(summary.schema.names) - {ROW_COUNT}:
            encoded = summary[name].dictionary_encode(null_encoding="encode")
            self._columns[name] = dict(zip(encoded.dictionary.to_pylist(), count())), encoded.indices.to_numpy()

    def estimate_size(self) -> int:
        return self._size + _BYTES_PER_CODE * sum(len(codes) for codes, _ in self._columns.values())

    def find_row_ranges(self, text_values: scans.TextValues) -> list[tuple[int, int]] | None:
        """Return the start and the end of each run that has `text_values`. No run crosses a row group's end.

        Return None if the index lacks one of the columns, or if there are many runs.
        """
        if not text_values.keys() <= self._columns.keys():
            return None
        mask = np.ones(len(self._offsets) - 1, np.bool_)
        for name, values in text_values.items():
            codes, run_codes = self._columns[name]
            is_permitted = np.zeros(len(codes), np.bool_)
            is_permitted[[codes[value] for value in values if value in codes]] = True
            mask &= is_permitted.take(run_codes)
        if len(runs := mask.nonzero()[0]) > _MAX_ROW_RANGES:
            return None
        return list(zip(self._offsets[runs].tolist(), self._offsets[1:][runs].tolist(), strict=True))


def _reduce_runs(values: pa.Array, starts: NDArray[np.int64], functions: Collection[str]) -> dict[str, pa.Array]:
    """Return the count and the `functions` of each run of the 64-bit `values`, by function."""
    if values.null_count:
        counts = np.add.reduceat(values.is_valid().to_numpy(zero_copy_only=False), starts, dtype=np.int64)
    else:
        counts = np.diff(starts, append=len(values))
    # Without the NULLs, each run that has a value starts where the previous one ends.
    has_values = counts > 0
    number_type = pa.float64() if values.type == pa.float64() else pa.int64()
    numbers, offsets = values.drop_null().view(number_type).to_numpy(), (counts.cumsum() - counts)[has_values]
    indices = pa.array(has_values.cumsum() - 1, mask=~has_values)
    with np.errstate(over="ignore", invalid="ignore"):  # `_may_sum_overflow` omits such sums.
        return {"count": pa.array(counts)} | {
            function: pa.array(ufunc.reduceat(numbers, offsets)).view(values.type).take(indices)
            for function, ufunc in _UFUNCS.items()
            if function in functions
        }


def _find_run_starts(batch: pa.RecordBatch, names: list[str]) -> pa.Array:
    """Return the mask of the first row, and of each that differs from the previous one in the columns `names`."""
    differences = [pa.repeat(False, len(batch) - 1)]
    for array in map(batch.column, names):
        values = array.indices if isinstance(array, pa.DictionaryArray) else array
        is_different = pc.not_equal(values[1:], values[:-1])
        if values.null_count:
            is_different = pc.coalesce(is_different, pc.xor(values[1:].is_valid(), values[:-1].is_valid()))
        differences.append(is_different)
    return pa.concat_arrays([pa.array([True]), reduce(pc.or_, differences)])


def _may_sum_overflow(summary: pa.Table, name: str) -> bool:
    """Arrow's integer sums wrap around at 64 bits, while DuckDB's have 128."""
    low, high = (summary[format_state_name(function, name)] for function in ("min", "max"))
    magnitude = max(-(pc.min(low).as_py() or 0), pc.max(high).as_py() or 0)
    limit = 2**63 if low.type == pa.int64() else 1e290
    return bool(magnitude * pc.max(summary[ROW_COUNT]).as_py() >= limit)
