"""Consecutive vectors of a log as one Arrow batch, with metadata columns that are computed on demand."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, groupby

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.model.tables import INSERT_TIME, PRODUCER, Column, Table
from rgma_servlet.wal import packed_bodies, samples
from rgma_servlet.wal.records import LogEntry, Vector, decode_rows


class Span:
    """The tuples of the vectors among `entries`, in log order. Its length is the number of tuples."""

    def __init__(self, entries: Iterable[LogEntry], table: Table) -> None:
        # A roll-up's record may have no rows, only an attachment for higher roll-ups.
        self._vectors = [
            (entry, entry.content) for entry in entries if isinstance(entry.content, Vector) and entry.content.row_count
        ]
        self._table = table
        self._row_ends = list(accumulate(vector.row_count for _, vector in self._vectors))

    def __len__(self) -> int:
        return self._row_ends[-1] if self._row_ends else 0

    @cached_property
    def tuples(self) -> pa.RecordBatch:
        """The table's columns and RgmaTimestamp. Columns added since a vector was written are NULL in it."""
        batches = [flatten_batch(batch, self._table) for batch in self.list_batches()]
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)

    def list_batches(self) -> list[pa.RecordBatch]:
        """Return the tuples as consecutive batches, each with only the columns that were written.

        Text columns may be dictionary-encoded, and share their indices.
        """
        batches: list[pa.RecordBatch] = []
        for _, group in groupby(self._vectors, _get_body_format):
            bodies = [(vector, entry.body) for entry, vector in group]
            first_vector = bodies[0][0]
            table = self._table.truncate_columns(first_vector.column_count)
            if first_vector.has_sample_body:
                batches += samples.decode_batches([(vector.row_count, body) for vector, body in bodies], table)
            elif first_vector.has_packed_body:
                batches += packed_bodies.decode_batches(bodies, table)
            elif first_vector.has_row_body:
                batches.append(table.build_batch(decode_rows(bodies)))
            else:
                batches += (pa.ipc.read_record_batch(pa.py_buffer(body), table.schema) for _, body in bodies)
        return batches

    def expand_per_vector(self, get_value: Callable[[LogEntry, Vector], object], arrow_type: pa.DataType) -> pa.Array:
        """Return the result of `get_value` for each vector, repeated for each of its tuples."""
        return _repeat_values([get_value(entry, vector) for entry, vector in self._vectors], self._row_ends, arrow_type)

    @cached_property
    def record_numbers(self) -> pa.Array:
        return self.expand_per_vector(lambda entry, _: entry.number, pa.int64())

    @cached_property
    def provenance_columns(self) -> dict[str, pa.Array]:
        """Each tuple's insert time, producer and identity, under the column names that stores use."""
        return {
            INSERT_TIME.name: self.build_metadata_column(INSERT_TIME),
            "RgmaHolder": self._expand_producer_ids(int, pa.uint64()),
            "RgmaEpoch": self.expand_per_vector(lambda entry, _: entry.epoch, pa.int64()),
            "RgmaRecord": self.record_numbers,
            "RgmaRow": self.row_indices,
        }

    @cached_property
    def row_indices(self) -> pa.Array:
        """The index of each tuple within its vector."""
        indices = pa.arange(0, len(self))
        if len(self._row_ends) == 1:
            return indices
        return pc.subtract(indices, _repeat_values([0, *self._row_ends[:-1]], self._row_ends, pa.int64()))

    def list_latest_records(self) -> list[int]:
        """Return the record numbers of the vectors whose producers store latest tuples."""
        return [entry.number for entry, vector in self._vectors if vector.latest]

    def build_metadata_column(self, column: Column) -> pa.Array:
        """Return the values of the metadata `column`: the insert time, the producer id or the tuple id."""
        if column == INSERT_TIME:
            return self.expand_per_vector(lambda entry, _: entry.time, column.arrow_type)
        if column == PRODUCER:
            return self._expand_producer_ids("{:016x}".format, pa.string())
        epochs = self.expand_per_vector(lambda entry, _: f"{entry.epoch:016x}", pa.string())
        id_components = self.record_numbers.cast(pa.string()), self.row_indices.cast(pa.string())
        return pc.binary_join_element_wise(epochs, *id_components, "-")

    def _expand_producer_ids(self, convert: Callable[[int], object], arrow_type: pa.DataType) -> pa.Array:
        parts = [
            part
            for _, vector in self._vectors
            for part in vector.parts or [(vector.producer_id, vector.row_count, None)]
        ]
        row_ends = list(accumulate([part[1] for part in parts]))
        return _repeat_values([convert(part[0]) for part in parts], row_ends, arrow_type)


def flatten_batch(batch: pa.RecordBatch, table: Table) -> pa.RecordBatch:
    """Return a batch of `Span.list_batches` with the schema of `table`. The columns that it lacks are NULL."""
    if batch.schema == table.schema:
        return batch
    arrays = {
        name: array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array
        for name, array in zip(batch.schema.names, batch.columns, strict=True)
    }
    columns = [
        arrays[field.name] if field.name in arrays else pa.nulls(len(batch), field.type) for field in table.schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=table.schema)


def _repeat_values(values: Sequence[object], row_ends: Sequence[int], arrow_type: pa.DataType) -> pa.Array:
    """Return an array that has each of `values` up to its index in `row_ends`."""
    if values.count(values[0]) == len(values):
        return pa.repeat(pa.scalar(values[0], arrow_type), row_ends[-1])
    run_values = pa.array(values, arrow_type)
    if len(values) == row_ends[-1]:
        return run_values
    return pc.run_end_decode(pa.RunEndEncodedArray.from_arrays(pa.array(row_ends, pa.int64()), run_values))


def _get_body_format(entry_and_vector: tuple[LogEntry, Vector]) -> tuple[int, bool, bool, bool]:
    vector = entry_and_vector[1]
    return vector.column_count, vector.has_row_body, vector.has_packed_body, vector.has_sample_body
