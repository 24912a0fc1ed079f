"""Migrates a stopped site's data from a data directory into a cluster, and back.

At most one of the two can ever serve.
"""

import time
from contextlib import ExitStack, closing
from pathlib import Path

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.backend import StorageBackend
from rgma_servlet.cluster.database import MOVED_OUT, READY, SiteRow
from rgma_servlet.cluster.deduplication import PostgresDeduplicationIndex
from rgma_servlet.cluster.node import Cluster, Standby, require_ready_site
from rgma_servlet.common.file_replicator import FileReplicator
from rgma_servlet.common.settings import Settings
from rgma_servlet.maintenance import paths
from rgma_servlet.maintenance.upgrade import upgrade_directory
from rgma_servlet.wal.deduplication import SqliteDeduplicationIndex
from rgma_servlet.wal.log_manager import JOURNAL_LOG_NAME, TABLE_LOGS_DIRECTORY, FileLogManager

_MOVE_IN_TERM = 1
_LEASE_POLL_SECONDS = 0.1


def move_into_cluster(settings: Settings) -> None:
    """Migrate `settings.data` into the cluster.

    After a failure the directory is still authoritative, and the call can be repeated.
    """
    if not (settings.data / paths.CATALOG).exists():
        raise PermanentError(ErrorCode.BAD_SETTING, f"{settings.data} is not a servlet's data directory")
    with ExitStack() as exit_stack:
        cluster = Cluster(settings, exit_stack)
        directory, site = cluster.directory.path, cluster.database.read_site()
        if not (marker_path := directory / paths.CLUSTER_MARKER).exists():
            site = _reset_site(cluster, site)
            upgrade_directory(directory, settings.store_memory)
            cluster.update_catalog(FileReplicator())
            cluster.database.fence_earlier_terms(_MOVE_IN_TERM)
            _copy_to_cluster(cluster, site)
            files.write_atomically(marker_path, site.id.encode())
        elif not (site and _can_resume_move_in(site, marker_path)):
            raise PermanentError(ErrorCode.BAD_SETTING, f"{directory} holds only a working copy of a site in a cluster")
        cluster.database.fence_earlier_terms(_MOVE_IN_TERM)
        files.create_directory(moved_directory := directory / paths.MIGRATED_FILES / site.id)
        index_paths = paths.list_database_files(directory / paths.DEDUPLICATION_INDEX)
        for path in (directory / JOURNAL_LOG_NAME, directory / TABLE_LOGS_DIRECTORY, *index_paths):
            if path.exists():
                path.rename(moved_directory / path.name)
        cluster.database.set_state(READY)


def move_out_of_cluster(settings: Settings) -> None:
    """Migrate the site from the cluster into `settings.data`.

    The cluster keeps an unused copy until the site is moved in again.
    """
    with ExitStack() as exit_stack:
        cluster = Cluster(settings, exit_stack)
        site, marker_path = cluster.database.read_site(), cluster.directory.path / paths.CLUSTER_MARKER
        if not (site and _can_resume_move_out(site, marker_path)):
            standby = Standby(cluster, site := require_ready_site(site, settings.name), exit_stack)
            while not standby.try_acquire_lease():
                if standby.lease.is_contested:
                    reason = f"a servlet of {settings.name} is active; stop the standbys, and then the active servlet"
                    raise PermanentError(ErrorCode.IN_USE, reason)
                time.sleep(_LEASE_POLL_SECONDS)
            # If the lease is lost, the term has ended, and fencing rejects the final state change.
            standby.lease.start_renewal(lambda: None)
            _copy_from_cluster(cluster, standby.take_over(allow_missing_logs=True), exit_stack)
            files.write_atomically(marker_path, f"{site.id} {standby.lease.term}".encode())
            cluster.database.set_state(MOVED_OUT)
        marker_path.unlink()
        files.sync_path(marker_path.parent)


def _can_resume_move_in(site: SiteRow, marker_path: Path) -> bool:
    """Return whether an interrupted call copied this directory completely, and the cluster has never served it."""
    return site.state != READY and marker_path.read_text() == site.id and site.term == _MOVE_IN_TERM


def _can_resume_move_out(site: SiteRow, marker_path: Path) -> bool:
    """Return whether an interrupted call finished everything except the removal of `marker_path`."""
    return site.state == MOVED_OUT and marker_path.exists() and marker_path.read_text() == f"{site.id} {site.term}"


def _copy_from_cluster(cluster: Cluster, storage: StorageBackend, exit_stack: ExitStack) -> None:
    directory = cluster.directory.path
    local_logs = FileLogManager(directory, cluster.settings.segment_size)
    for name in local_logs.list_names():  # Left by a failed attempt.
        local_logs.remove_log(name)
    for path in paths.list_database_files(directory / paths.DEDUPLICATION_INDEX):
        path.unlink()
    for name in storage.logs.list_names():
        storage.logs.open(name)
        for captured_file in storage.logs.capture_files(name, exit_stack):
            files.create_directory((directory / captured_file.name).parent)
            with files.create_private_file(directory / captured_file.name) as file:
                file.writelines(captured_file.chunks)
    storage.deduplication_index.copy_to(directory / paths.DEDUPLICATION_INDEX)
    cluster.store_replicator.export_store()
    upgrade_directory(directory, cluster.settings.store_memory)  # Marks its format.
    cluster.update_catalog(FileReplicator())
    for path in (*directory.rglob("*"), directory):
        files.sync_path(path)


def _reset_site(cluster: Cluster, site: SiteRow | None) -> SiteRow:
    if site and site.state == READY:
        reason = f"the cluster has a site {cluster.settings.name} already; to replace it, first `rgma move --out`"
        raise PermanentError(ErrorCode.NAME_CONFLICT, reason)
    if site:
        logs = cluster.create_log_manager(site, site.term)
        for name in logs.list_names():
            logs.remove_log(name)
        cluster.create_lease(site).delete()
        cluster.database.drop_schema()
    return cluster.database.ensure_site(MOVED_OUT)


def _copy_to_cluster(cluster: Cluster, site: SiteRow) -> None:
    directory, logs = cluster.directory.path, cluster.create_log_manager(site, _MOVE_IN_TERM)
    local_logs = FileLogManager(directory, cluster.settings.segment_size)
    for name in local_logs.list_names():
        with closing(local_logs.open(name)) as source:
            logs.import_log(name, source)
    with closing(SqliteDeduplicationIndex(directory / paths.DEDUPLICATION_INDEX)) as deduplication_index:
        PostgresDeduplicationIndex(cluster.database).copy_from(deduplication_index)
    with cluster.database.open_write_transaction() as session:
        cluster.store_replicator.import_store(session)
    for path in paths.list_replicated_files(directory):
        cluster.file_replicator.replicate(path)
