"""The result of checking a data directory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rgma.log.repair import LogScan, format_record_range
from rgma_servlet.maintenance import paths
from rgma_servlet.model.tables import Table
from rgma_servlet.store.manifest import TableRecord
from rgma_servlet.wal.commit_recovery import CommitLogScan


@dataclass
class StoreReport:
    errors: list[str] = field(default_factory=list)
    is_upgrade_pending: bool = False
    # By table id. It is None if there is no readable manifest.
    records: dict[int, TableRecord] | None = None
    # The files that the manifest lists, but that are missing or have a wrong checksum.
    corrupt_names: set[str] = field(default_factory=set)
    # By table id.
    positions: dict[int, int] = field(default_factory=dict)


@dataclass
class TableReport:
    table: Table
    log: LogScan
    # The numbers of the records that earlier repairs marked as lost.
    lost_records: list[int]

    def list_lost_records(self) -> list[int]:
        """Return the numbers of the records that are marked as lost, or that a repair will mark."""
        return [*self.lost_records, *(number for item in self.log.corruptions for number in item.lost_records)]


@dataclass
class CheckReport:
    directory: Path
    # By id. A dropped table is None.
    catalog_tables: dict[int, Table | None]
    journal: LogScan
    # The last uptime in the journal, in seconds.
    uptime: float
    store: StoreReport
    deduplication_errors: list[str]
    deduplication_positions: dict[int, int]
    commit_log: CommitLogScan
    tables: list[TableReport] = field(default_factory=list)
    # Corruption that only restoring a backup can fix.
    unrepairable_errors: list[str] = field(default_factory=list)

    @property
    def record_count(self) -> int:
        return sum(log.end - log.first for log in self._logs)

    def list_problems(self) -> Iterator[str]:
        """Yield a message for each problem."""
        yield from self.unrepairable_errors
        yield from self.store.errors
        yield from self.deduplication_errors
        yield from map(str, self.commit_log.corruptions)
        yield from (str(corruption) for log in self._logs for corruption in log.corruptions)
        readers = [(paths.STORE_DIRECTORY, self.store.positions)] if not self.store.errors else []
        readers += [(paths.DEDUPLICATION_INDEX, self.deduplication_positions)] if not self.deduplication_errors else []
        for file_name, positions in readers:
            for table_report in self.tables:
                if missing_records := range(positions.get(table_report.table.id, 0), table_report.log.first):
                    yield (
                        f"{self.directory / file_name} lacks {format_record_range(missing_records)} "
                        f"of {table_report.table.name}, and so does "
                        f"{table_report.log.directory}: files are missing or date from different times"
                    )

    @property
    def _logs(self) -> list[LogScan]:
        return [self.journal, *(table_report.log for table_report in self.tables)]
