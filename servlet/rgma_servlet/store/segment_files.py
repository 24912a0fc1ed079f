"""The directory of segment files: their checksums, and their removal once no reader needs them."""

import hashlib
import secrets
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma.log import CORRUPTION_ADVICE
from rgma_servlet.store.relations import RelationSchema, Segment

_MAX_DICTIONARY_BYTES = 1 << 20


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def find_corruption(directory: Path, segment: Segment) -> str | None:
    """Return how the file of `segment` in `directory` differs from its manifest entry, or None if it does not."""
    try:
        return None if compute_checksum(directory / segment.name) == segment.checksum else "has a wrong checksum"
    except FileNotFoundError:
        return "is missing"


def _list_small_dictionaries(metadata: pq.FileMetaData) -> list[str]:
    """Return the columns to read as dictionaries. Each batch gets a copy of its row group's, so that must be small."""
    chunks = map(metadata.row_group(0).column, range(metadata.num_columns))
    return [
        chunk.path_in_schema
        for chunk in chunks
        if chunk.has_dictionary_page and chunk.total_uncompressed_size <= _MAX_DICTIONARY_BYTES
    ]


class SegmentReplica(Protocol):
    """The durable copy of the files, in a cluster."""

    def download_file(self, name: str) -> None:
        """Replace the local file `name`, if the replica has it."""

    def remove_files(self, names: Collection[str]) -> None: ...


class SegmentFiles:
    """It is thread-safe."""

    def __init__(self, directory: Path, replica: SegmentReplica | None = None) -> None:
        self.directory = directory
        self._replica = replica
        files.create_directory(directory)
        # Neither DuckDB nor Arrow would detect every corrupt page, so a file is verified before its first query.
        self.verified_names: set[str] = set()
        # Guards the next two attributes. A reader also holds it between reading a relation and pinning its segments.
        self.lock = threading.RLock()
        self._pin_counts: Counter[str] = Counter()
        self._obsolete_names: set[str] = set()

    def create_path(self, schema: RelationSchema) -> Path:
        return self.directory / f"{schema.table.id}-{schema.kind}-{secrets.token_hex(8)}.parquet"

    def verify_segment(self, segment: Segment) -> Path:
        """Return the path of `segment`. Raises `TemporaryError` (`disk_error`) if the file is corrupt."""
        path = self.directory / segment.name
        if segment.name not in self.verified_names or (self._replica and not path.exists()):
            if (corruption := find_corruption(self.directory, segment)) and self._replica:
                self._replica.download_file(segment.name)
                corruption = find_corruption(self.directory, segment)
            if corruption:
                raise TemporaryError(ErrorCode.DISK_ERROR, f"{segment.name} {corruption}; {CORRUPTION_ADVICE}")
            self.verified_names.add(segment.name)
        return path

    def read_batches(self, segment: Segment, schema: RelationSchema, max_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield all rows of the file, including removed ones."""
        # The rows will get a new checksum, which must not cover corruption that happened since the last verification.
        self.verified_names.discard(segment.name)
        path = self.verify_segment(segment)
        metadata = pq.read_metadata(path)
        encoded_names = schema.encoded_names.intersection(_list_small_dictionaries(metadata))
        with pq.ParquetFile(path, metadata=metadata, read_dictionary=encoded_names, pre_buffer=False) as file:
            for row_group in range(file.num_row_groups):
                yield from file.iter_batches(max_row_count, [row_group], use_threads=False)

    def pin_files(self, names: Iterable[str]) -> None:
        with self.lock:
            self._pin_counts.update(names)

    def unpin_files(self, names: Iterable[str]) -> None:
        with self.lock:
            self._pin_counts -= Counter(names)

    def discard_files(self, names: Iterable[str]) -> None:
        """Schedule the removal of files that the manifest does not list."""
        with self.lock:
            self._obsolete_names.update(names)

    def discard_other_files(self, retained_names: Collection[str]) -> None:
        self.discard_files(path.name for path in self.directory.iterdir() if path.name not in retained_names)

    def remove_obsolete_files(self) -> None:
        with self.lock:
            names = self._obsolete_names - self._pin_counts.keys()
        for name in names:
            (self.directory / name).unlink(missing_ok=True)
            self.verified_names.discard(name)
        if names and self._replica:
            self._replica.remove_files(names)
        with self.lock:
            self._obsolete_names -= names
