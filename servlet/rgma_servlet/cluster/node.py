"""One servlet of a clustered site: as a standby it keeps a working copy current, until it takes over."""

import logging
import time
from contextlib import ExitStack, closing

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.backend import StorageBackend
from rgma_servlet.catalog import Catalog
from rgma_servlet.cluster.database import READY, VERSION, SiteDatabase, SiteRow
from rgma_servlet.cluster.deduplication import PostgresDeduplicationIndex
from rgma_servlet.cluster.file_replication import PostgresFileReplicator
from rgma_servlet.cluster.jetstream import JetStream
from rgma_servlet.cluster.jetstream_log_manager import JetStreamLogManager
from rgma_servlet.cluster.lease import Lease
from rgma_servlet.cluster.replica_monitor import ReplicaMonitor
from rgma_servlet.cluster.store_replication import PostgresStoreReplicator
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.data_directory import DataDirectory
from rgma_servlet.common.file_replicator import FileReplicator
from rgma_servlet.common.settings import Settings
from rgma_servlet.grid.membership import open_replica
from rgma_servlet.maintenance import paths
from rgma_servlet.maintenance.restore import reject_unfinished_restore
from rgma_servlet.maintenance.upgrade import cluster_changes
from rgma_servlet.model.tables import Table
from rgma_servlet.wal.log_manager import JOURNAL_LOG_NAME

log = logging.getLogger(__name__)

_FILE_REFRESH_INTERVAL_SECONDS = 5.0
_STORE_REFRESH_INTERVAL_SECONDS = 1.0


class Cluster:
    """The data directory and the connections to a site's JetStream cluster and database."""

    def __init__(self, settings: Settings, exit_stack: ExitStack) -> None:
        assert settings.database
        self.settings = settings
        self.directory = exit_stack.enter_context(closing(DataDirectory(settings.data)))
        reject_unfinished_restore(self.directory.path)
        self.database = exit_stack.enter_context(closing(SiteDatabase(settings.database, settings.name)))
        self.jetstream = exit_stack.enter_context(closing(JetStream(settings.log, settings.ca_file)))
        self.jetstream.check_all_versions()
        self.file_replicator = PostgresFileReplicator(self.database, self.directory.path)
        self.store_replicator = PostgresStoreReplicator(self.database, self.directory.path)

    def create_lease(self, site: SiteRow) -> Lease:
        return Lease(self.jetstream, site.id, self.settings.takeover_after)

    def create_log_manager(self, site: SiteRow, term: int) -> JetStreamLogManager:
        return JetStreamLogManager(self.jetstream, site.id, term, self.settings.segment_size)

    def update_catalog(self, file_replicator: FileReplicator) -> dict[int, Table | None]:
        """Refresh the local catalog from the primary catalog, and return its tables.

        A standalone servlet's catalog becomes the primary here.
        """
        with closing(Catalog(self.directory.path / paths.CATALOG, Clock())) as catalog, ExitStack() as exit_stack:
            return open_replica(self.settings, catalog, file_replicator, Clock(), exit_stack).tables

    def claim_directory(self, site: SiteRow) -> None:
        """Mark the data directory as a working copy, whose files will be overwritten.

        Raises `bad_setting` if it has a standalone servlet's data.
        """
        path = self.directory.path
        if not (path / paths.CLUSTER_MARKER).exists() and (path / paths.CATALOG).exists():
            reason = f"{path} has a standalone servlet's data; use `rgma move --in`, or a new directory"
            raise PermanentError(ErrorCode.BAD_SETTING, reason)
        files.write_atomically(path / paths.CLUSTER_MARKER, site.id.encode())


class Standby:
    """Maintains the working copy, the data directory's copy of the site's state in PostgreSQL, until a takeover."""

    def __init__(self, cluster: Cluster, site: SiteRow, exit_stack: ExitStack) -> None:
        cluster.claim_directory(site)
        cluster_changes.remove_old_working_copy(cluster.directory.path)
        self._cluster = cluster
        self._site = site
        self.lease = cluster.create_lease(site)
        exit_stack.callback(self.lease.release)
        self._next_file_refresh = self._next_store_refresh = 0.0

    def refresh_working_copy(self) -> None:
        if time.monotonic() >= self._next_file_refresh:
            self._refresh_files()
        if time.monotonic() >= self._next_store_refresh and self._site.version == VERSION:
            self._cluster.store_replicator.update_local_files()
            self._next_store_refresh = time.monotonic() + _STORE_REFRESH_INTERVAL_SECONDS

    def try_acquire_lease(self) -> bool:
        """Return whether the lease was acquired. Raises first if the database, which it would need, is unreachable."""
        self._site = self._validate_site(self._cluster.database.read_site())
        return self.lease.try_acquire(self._site.term)

    def take_over(self, allow_missing_logs: bool = False) -> StorageBackend:
        """Fence the previous servlet, finish the working copy and return the site's storage.

        Requires the lease, and can be repeated after a `TemporaryError`. Raises `log_damaged` if the logs are missing,
        unless `allow_missing_logs` is set.
        """
        cluster, term = self._cluster, self.lease.term
        # Checked first, so that a servlet with a wrong `log` setting cannot fence a correctly configured one.
        if not (logs := cluster.create_log_manager(self._site, term)).has_log(JOURNAL_LOG_NAME):
            if self._site.term and not allow_missing_logs:
                reason = (
                    f"this JetStream cluster does not have the logs of {cluster.settings.name}; check the setting log. "
                    "If they are lost, `rgma move --out` recovers the remaining data"
                )
                raise PermanentError(ErrorCode.LOG_DAMAGED, reason)
            logs.open(JOURNAL_LOG_NAME)
        cluster.database.fence_earlier_terms(term)
        self._site = self._validate_site(cluster.database.read_site())
        self._refresh_files()
        self._finish_store()
        return StorageBackend(
            cluster.directory,
            logs,
            PostgresDeduplicationIndex(cluster.database),
            cluster.file_replicator,
            cluster.store_replicator,
            self.lease.is_held,
            ReplicaMonitor(cluster.jetstream, self._site.id).check_replicas,
        )

    def _validate_site(self, site: SiteRow | None) -> SiteRow:
        return require_ready_site(site if site and site.id == self._site.id else None, self._cluster.settings.name)

    def _refresh_files(self) -> None:
        directory = self._cluster.directory.path
        if not (directory / paths.CLUSTER_MARKER).exists():  # The working copy has been deleted.
            files.create_directory(directory)
            self._cluster.claim_directory(self._site)
        for sidecar_path in paths.list_database_files(directory / paths.CATALOG)[:-1]:
            sidecar_path.unlink()
        self._cluster.file_replicator.update_local_files(list(paths.list_replicated_files(directory)))
        self._next_file_refresh = time.monotonic() + _FILE_REFRESH_INTERVAL_SECONDS

    def _finish_store(self) -> None:
        """After fencing: upgrade an old store, and make both copies have exactly the files that the manifest lists."""
        cluster = self._cluster
        if self._site.version < VERSION:
            self._upgrade_store()
        else:
            with cluster.database.open_write_transaction() as session:
                cluster_changes.drop_changes(session)
        cluster.store_replicator.remove_local_manifest()
        cluster.store_replicator.remove_unlisted_files()
        cluster.store_replicator.update_local_files()

    def _upgrade_store(self) -> None:
        """One transaction changes the database. Until it commits, the previous release can take over again."""
        cluster = self._cluster
        tables = cluster.update_catalog(cluster.file_replicator)
        with cluster.database.open_read_transaction() as session:
            cluster_changes.convert_changes(session, tables, cluster.directory.path, cluster.settings.store_memory)
        with cluster.database.open_upgrade_transaction() as session:
            cluster.store_replicator.import_store(session)
            cluster_changes.clear_changes(session)
        log.info("upgraded the store of %s", cluster.settings.name)


def require_ready_site(site: SiteRow | None, name: str) -> SiteRow:
    """Return `site`. Raises `bad_setting` unless it exists and is in state READY."""
    if site is None:
        raise PermanentError(ErrorCode.BAD_SETTING, f"the database does not contain the site {name}")
    if site.state != READY:
        reason = f"site {name} was moved out of this cluster, or only partly moved in; see `rgma move --help`"
        raise PermanentError(ErrorCode.BAD_SETTING, reason)
    return site
