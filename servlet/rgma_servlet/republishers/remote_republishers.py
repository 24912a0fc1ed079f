"""The republishers at other sites that read the local logs, and the records that they still need."""

from collections.abc import Callable, Iterator

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.model.republishers import RepublisherDefinition
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.wal.table_log import TableLog


class RemoteRepublishers:
    def __init__(
        self,
        schema: SchemaManager,
        peers: PeerClient,
        coverage: Coverage,
        create_reader: Callable[[RepublisherDefinition, TableLog], LogReader],
    ) -> None:
        self._schema = schema
        self._peers = peers
        self._coverage = coverage
        self._create_reader = create_reader
        # By republisher id. After a restart, a republisher retains the entire log until it reports its position.
        self._committed_records: dict[int, int] = {}

    def get_reader(self, republisher_id: int) -> LogReader:
        """Return the republisher's reader. Raises `TemporaryError` (`busy`) if the local catalog lacks it."""
        for reader in self._list_readers():
            if reader.definition.id == republisher_id:
                return reader
        raise TemporaryError(ErrorCode.BUSY, f"this site's catalog replica has no republisher {republisher_id}")

    def find_start_record(self, reader: LogReader, from_log_start: bool) -> int:
        """Return the first record that can affect a republisher, by default among those since its creation."""
        first_record = self._coverage.find_first_record(reader.source, reader.region)
        if from_log_start:
            return first_record
        return max(first_record, reader.source.find_first_record_at(reader.definition.created_at))

    def set_committed_record(self, republisher_id: int, record: int) -> None:
        self._committed_records[republisher_id] = record

    def list_retention_holds(self, table_id: int) -> Iterator[tuple[int, str]]:
        """Yield (first retained record, display name) for each remote republisher that reads the table."""
        log = self._schema.get_log(table_id)
        local_coverage = log and self._coverage.get_by_site(log.table).get(self._peers.local_site_id)
        for reader in self._list_readers():
            definition = reader.definition
            if local_coverage and reader.source is log and local_coverage.overlaps_region(reader.region):
                name = f"{definition} at site {self._peers.get_site_name(definition.site)}"
                yield max(self._committed_records.get(definition.id, 0), reader.source.segments.first), name

    def _list_readers(self) -> Iterator[LogReader]:
        peers = self._peers
        for definition in () if peers.is_single_site else self._schema.list_republishers():
            is_remote = definition.site != peers.local_site_id and peers.is_active(definition.site)
            source = self._schema.get_log(definition.source_id)
            if is_remote and source and not definition.is_for_producers:
                yield self._create_reader(definition, source)
