"""The archiver: copies a table's tuples, with their identities, to an archive table that has its own retention."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import GapError, RGMAError, TemporaryError
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.grid.rpc_messages import ArchiverState
from rgma_servlet.model.republishers import STREAM
from rgma_servlet.model.tables import Table
from rgma_servlet.query.sources import PURGE_MARGIN_MICROS, ArchiveGap, ArchiveSnapshot
from rgma_servlet.republishers.archive_purger import ArchivePurger
from rgma_servlet.republishers.archive_query import ArchiveQuery
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.republishers.remote_sources import RemoteLogSources, RemoteRemoval
from rgma_servlet.republishers.runner import Runner
from rgma_servlet.schema.authorization import has_owner_rights
from rgma_servlet.store import apply_records, layout, rows
from rgma_servlet.store.applier import read_batch
from rgma_servlet.store.archive.interface import ArchiveTable, ArchiveTransaction, ScanFilter, State
from rgma_servlet.store.layout import LATEST
from rgma_servlet.store.progress import MAX_TIMESTAMP_LEAD_MICROS
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.records import Cleanup, LogEntry, LostRecord
from rgma_servlet.wal.spans import Span


class Archiver(Runner):
    """Runs one archiver.

    Keys of its stored state: "next", the next log record; "copied" and "copied_elsewhere", the local and remote records
    up to which it has copied stored tuples; "copy_time" and "cleanup_time"; "start_bound", the timestamp from which its
    first copy of local tuples was complete; "has_skipped", whether a row rule or a repair has excluded tuples; and
    "trimmed_until", as in `BackfillBatch`.
    """

    poll_interval_seconds = 0.5
    max_batch_bytes = 24 << 20
    allows_partial_start = True

    def __init__(
        self,
        reader: LogReader,
        remote_sources: RemoteLogSources,
        archive_table: ArchiveTable,
        query: ArchiveQuery,
        purger: ArchivePurger,
        clock: Clock,
    ) -> None:
        super().__init__(reader, remote_sources, reader.source)
        self.id = reader.definition.id
        self.archive_table = archive_table
        self.table_kind = reader.table_kind
        self.serves_producers = reader.definition.is_for_producers
        self._query = query
        self._purger = purger
        self._clock = clock
        self._table = reader.source.table
        self._dead_letter_count = 0
        # While paused or failing: the roll-up rows that unprocessed records remove, and where that scan ended.
        self._pending_removals: list[pa.Table] = []
        self._scanned_until_record = 0

    @property
    def _options(self) -> dict[str, Any]:
        return self.definition.options

    @property
    def start_record(self) -> int:
        """A roll-up's own archiver starts at record 0, since the log has the first windows even after expiry."""
        rollup = self.source.table.generator if self.source.table.is_revised else None
        is_rollup_store = rollup and rollup.options["store"] and rollup.name.lower() == self.definition.name.lower()
        return 0 if is_rollup_store and self.source.segments.first == 0 else super().start_record

    @property
    def is_queryable(self) -> bool:
        # A stream archiver stores nothing, and producers' latest tuples are always in the embedded store too.
        return self._options["kind"] != STREAM and not (self.serves_producers and self.table_kind == LATEST)

    def has_remote_tuples(self) -> bool:
        list_epochs = self.remote_sources.list_epochs
        return bool(self.run_locked(list_epochs) if self.state is None else list_epochs())

    def get_archiver_state(self) -> ArchiverState:
        with self.lock:
            snapshot, warnings = self.get_snapshot(force=True)
            options, state = self._options, self.state or {}
            oldest_timestamp = complete_since = MIN_TIMESTAMP_MICROS
            if options["retention"] is not None:
                oldest_timestamp = self._clock.now() - to_microseconds(options["retention"])
                complete_since = oldest_timestamp + PURGE_MARGIN_MICROS
            complete_since = max(complete_since, options.get("whole_from", MIN_TIMESTAMP_MICROS))
            is_complete = snapshot and not warnings and self.definition.is_stream_stored and not options["cleanup"]
            sites, start_bounds = {}, {}
            if is_complete and (local_start_bound := self._get_local_start_bound(state)) is not None:
                start_bounds[self.definition.site] = local_start_bound
            for site, site_position in state.get("sites", {}).items():
                is_current = is_complete and site not in self.remote_sources.failures
                site_bound = max(site_position["whole_from"], complete_since) if is_current else MAX_TIMESTAMP_MICROS
                sites[site] = site_position | {"whole_from": site_bound}
                if site_bound < MAX_TIMESTAMP_MICROS:
                    was_log_empty = state.get("copied_elsewhere", {}).get(site) == 0
                    start_bounds[site] = MIN_TIMESTAMP_MICROS if was_log_empty else site_position["whole_from"]
            warnings += [
                f"archiver {self.definition.name} may lack tuples: {error}"
                for error in self.remote_sources.failures.values()
            ]
            gap = snapshot.gap if snapshot else None
            return ArchiverState(
                origins=sites,
                oldest_timestamp=oldest_timestamp,
                warnings=[*warnings, gap.warning] if gap else warnings,
                start_bounds=start_bounds,
                copy_time=state.get("copy_time"),
                retained_since=complete_since,
                trimmed_until=state.get("trimmed_until"),
            )

    def get_snapshot(self, force: bool = False) -> tuple[ArchiveSnapshot | None, list[str]]:
        name = self.definition.name
        with self.lock:
            halt_reason = "is paused" if self.definition.is_paused else None
            try:
                self.run_locked(self._add_new_columns)
                self.run_locked(lambda: self._process_unless_paused(force))
            except TemporaryError as error:
                reason = f"archiver {name} holds tuples that the query needs: {error}"
                raise TemporaryError(error.code, reason) from None
            except RGMAError:
                halt_reason = "has stopped"
            warnings = [f"archiver {name} {halt_reason}, so some of its tuples may be missing"] if halt_reason else []
            # The count is omitted, since the reader may not be authorized to see those tuples.
            if self._dead_letter_count:
                warnings.append(f"archiver {name} lacks tuples that its store rejected")
            if not self.state or self.state["copied"] is None:
                return None, warnings
            pending_removals = self._scan_pending_removals() if halt_reason and self._table.is_revised else None
            epochs = self.remote_sources.list_epochs()
            snapshot = ArchiveSnapshot(
                self.archive_table, self._table, self.resume_record, epochs, pending_removals, self._get_gap()
            )
            return snapshot, warnings

    def list_dead_letters(self, limit: int) -> tuple[int, list[dict[str, Any]]]:
        """Return the number of rows that the store rejected, and the first `limit` of them."""
        self.run_locked(lambda: None)
        return self.archive_table.list_dead_letters(limit)

    def retry_dead_letters(self) -> int:
        """Insert the dead-letter rows again. Return how many were inserted."""

        def retry_rows() -> int:
            inserted_count = self.archive_table.retry_dead_letters(self._table)
            self._dead_letter_count = self.archive_table.list_dead_letters(0)[0]
            return inserted_count

        return self.run_locked(retry_rows)

    def stop(self) -> None:
        super().stop()
        self._query.schedule.cancel()
        self._purger.cancel_schedules()

    def drop_storage(self) -> None:
        self.archive_table.drop_storage()

    def get_status(self) -> dict[str, Any]:
        gap = self._get_gap()
        warnings = [gap.warning] if gap else []
        warnings += self._purger.cleanup_warnings if self._options["cleanup"] else []
        return super().get_status() | {"set_aside": self._dead_letter_count, "warnings": warnings}

    def _get_local_start_bound(self, state: State) -> int | None:
        """Return the timestamp from which it has every local tuple, or None if it may have skipped some."""
        # A state from 0.1.0 has no "start_bound", and does not record a row rule. The table's owner never had one.
        is_skipping_recorded = "start_bound" in state or has_owner_rights(self.reader.owner, self.source.table)
        if not is_skipping_recorded or state.get("has_skipped"):
            return None
        default_bound = state["copy_time"] + MAX_TIMESTAMP_LEAD_MICROS if state["copied"] else MIN_TIMESTAMP_MICROS
        return int(state.get("start_bound", default_bound))

    def _get_gap(self) -> ArchiveGap | None:
        trimmed_until, retention = (self.state or {}).get("trimmed_until"), self._options["retention"]
        # An archiver with a condition does not suppress the warnings about producers, so it needs none of its own.
        if trimmed_until is None or self._options["condition"]:
            return None
        gap_end = trimmed_until + MAX_TIMESTAMP_LEAD_MICROS
        if retention is not None and gap_end < self._clock.now() - to_microseconds(retention):
            return None
        warning = (
            f"archiver {self.definition.name} lacks the tuples of {self._table.name} that were inserted up to "
            f"{wire.from_micros(trimmed_until).isoformat()} by a producer that keeps no {self.table_kind} tuples"
        )
        return ArchiveGap(gap_end, warning)

    def _scan_pending_removals(self) -> pa.Table | None:
        """Return the roll-up rows that unprocessed log records remove.

        The store has no trace of such a row, so this archiver's earlier revision would otherwise appear to be the
        newest.
        """
        record = max(self._scanned_until_record, self.resume_record, self.source.segments.first)
        while entries := read_batch(self.source, record, self.max_batch_bytes)[0]:
            spans = [group for group in apply_records.group_records(entries, self._table) if isinstance(group, Span)]
            self._pending_removals += filter(len, map(self._extract_removals, spans))
            self._scanned_until_record = record = entries[-1].number + 1
        return pa.concat_tables(self._pending_removals) if self._pending_removals else None

    def _extract_removals(self, span: Span) -> pa.Table:
        tuples = rows.to_stored_form(span, self._table, self.table_kind, use_producer_retention=False)
        return tuples.filter(tuples[layout.REMOVED].is_valid())

    def _build_storage_table(self) -> Table:
        if self.serves_producers:
            return self.source.table
        retention = self._options["retention"]
        return replace(self.source.table, history_retention=retention, latest_retention=retention)

    def _load_state(self) -> State:
        self._table = self._build_storage_table()
        state = self.archive_table.open(self._table)
        self._dead_letter_count = self.archive_table.list_dead_letters(0)[0]
        if state is None:
            return {"next": self.start_record, "copied": None, "copy_time": 0, "cleanup_time": self._clock.now()}
        # After a restore, an external store may be ahead of the log. It keeps those tuples, and resumes at the fork.
        if (fork_record := self.source.segments.lineage.get_epoch_end(state["epoch"], self.source.end)) is None:
            raise GapError(ErrorCode.GAP, f"its store was loaded from another copy of the log of {self._table.name}")
        return state | {name: min(state[name], fork_record) for name in ("next", "copied") if state[name] is not None}

    def _add_new_columns(self) -> None:
        table = self._build_storage_table()
        if table.columns != self._table.columns:
            self.archive_table.open(table)
        self._table = table

    def _process_sources(self, force: bool) -> None:
        self._add_new_columns()
        assert self.state is not None
        now, interval = self._clock.now(), self._options["interval"]
        if self.state["copied"] is None:
            self._copy_query_result(None, now)
        self.consume_local_log()
        self.consume_remote_logs(force)
        if interval and self._query.schedule.is_due(interval, self.state["copy_time"], now):
            start_records = {self.definition.site: self.state["copied"], **self.state.get("copied_elsewhere", {})}
            self._copy_query_result(start_records, now)
        cleanup, cleanup_interval = self._options["cleanup"], self._options["cleanup_interval"]
        if cleanup and self._purger.cleanup_schedule.is_due(cleanup_interval, self.state["cleanup_time"], now):
            self._purger.run_cleanup(self._table, cleanup, partial(self._begin_transaction, cleanup_time=now))
        self._purger.purge_expired_if_due(self._table)

    @contextmanager
    def _begin_transaction(self, **fields: object) -> Iterator[ArchiveTransaction]:
        """Yield a transaction that commits with the state, updated by `fields`."""
        state: State = {**(self.state or {}), **fields, **self.remote_sources.get_state()}
        if self._lost_record_count or self.reader.authorize_source().table.row_rule:
            state["has_skipped"] = True
        state["epoch"] = self.source.get_position(state["next"]).epoch
        with self.archive_table.begin_transaction(self._table, state) as transaction:
            yield transaction
        self.state, self._dead_letter_count = state, self.archive_table.list_dead_letters(0)[0]

    def _process_local_entries(self, entries: list[LogEntry]) -> None:
        self._add_new_columns()
        skip_fields = {"has_skipped": True} if any(isinstance(entry.content, LostRecord) for entry in entries) else {}
        with self._begin_transaction(next=entries[-1].number + 1, **skip_fields) as transaction:
            for group in apply_records.group_records(entries, self._table):
                if isinstance(group, Span):
                    self._add_span(transaction, group)
                elif isinstance(cleanup := group.content, Cleanup):
                    is_delete = cleanup.producer_ids is None
                    if is_delete or self.serves_producers:
                        transaction.remove_tuples(self.build_local_cleanup_condition(cleanup), group.time, ScanFilter())
                    if is_delete:
                        transaction.erase_superseded_rows()
        self._pending_removals, self._scanned_until_record = [], 0

    def _process_remote_groups(self, groups: list[pa.Table | RemoteRemoval]) -> None:
        self._add_new_columns()
        with self._begin_transaction() as transaction:
            for group in groups:
                if not isinstance(group, RemoteRemoval):
                    self._add_tuples(transaction, self.reader.conform_to_schema(group), None)
                elif group.cleanup.producer_ids is None:
                    transaction.remove_tuples(group.condition, group.time, ScanFilter())
                    transaction.erase_superseded_rows()

    def _add_span(self, transaction: ArchiveTransaction, span: Span) -> None:
        if not self.definition.is_stream_stored:
            # A copy drops a removed roll-up row, as after a DELETE.
            if self._table.is_revised and self.is_queryable:
                self._add_tuples(transaction, self._extract_removals(span), None)
            return
        # Tuples that a later DELETE matches are removed when its record is processed, which also writes tombstones.
        tuples = rows.to_stored_form(span, self._table, self.table_kind, use_producer_retention=self.serves_producers)
        if self.serves_producers:
            store = self._options["store"]
            is_for_this_store = span.expand_per_vector(
                lambda _, vector: vector.store == store and getattr(vector, self.table_kind), pa.bool_()
            )
            self._add_tuples(transaction, tuples.filter(is_for_this_store), None)
        else:
            self._add_tuples(transaction, tuples, self._compute_selection_mask(span.tuples))

    def _add_tuples(self, transaction: ArchiveTransaction, tuples: pa.Table, selection_mask: pa.Array | None) -> None:
        if selection_mask is not None and selection_mask.false_count:
            # An unselected tuple must still remove the row it replaces.
            if self.table_kind == LATEST or self._table.is_revised:
                tuples = rows.convert_to_tombstones(tuples, self._table, pc.invert(selection_mask))
            else:
                tuples = tuples.filter(selection_mask)
        if len(tuples):
            transaction.add_tuples(rows.keep_newest_per_row_key(tuples, self._table, self.table_kind))

    def _copy_query_result(self, start_records: dict[str, int] | None, now: int) -> None:
        """Copy the tuples of the query's current result that were read since `start_records` (by site; None for all).

        The copy is one transaction, so a crash duplicates no tuple.
        """
        if start_records is None:
            self._adopt_retired_positions()
        end_records = self._get_end_records()
        state_fields: State = {"copied": self.next_record, "copied_elsewhere": end_records, "copy_time": now}
        end_records = {self.definition.site: self.next_record, **end_records}
        self._copy_ranges(self.get_consumed_ranges(start_records), end_records, state_fields)

    def _load_stored_tuples(self, sites: list[str]) -> None:
        assert self.state is not None
        self._adopt_retired_positions()
        remote_ends = self._get_end_records()
        end_records = {site: remote_ends[site] for site in sites if site in remote_ends}
        other_ends = {site: end for site, end in remote_ends.items() if site not in sites}
        # The other sites' ranges are empty. Tuples that were imported at one of `sites` have epochs outside all ranges.
        log_ranges = self.get_consumed_ranges({self.definition.site: self.next_record, **other_ends})
        log_ranges = log_ranges._replace(includes_other_logs=True)
        state_fields: State = {"copied_elsewhere": self.state["copied_elsewhere"] | end_records}
        # It lacks the tuples that expired from those sites' history before now.
        if self.definition.is_stream_stored:
            state_fields["copy_time"] = self._clock.now()
        excluded_sites = self.remote_sources.list_covered_sites().difference(sites)
        self._copy_ranges(log_ranges, end_records, state_fields, excluded_sites)

    def _adopt_retired_positions(self) -> None:
        """Adopt retired sites' epochs from older archivers, or copies of their tuples would be treated as local."""
        retired_sites = self.remote_sources.list_unread_retired_sites()
        if not retired_sites or not self.is_queryable or self.serves_producers:
            return
        states = self._query.fetch_older_archiver_states()
        for site in retired_sites:
            positions = [dict(state.origins[site]) for state in states if site in state.origins]
            self.remote_sources.adopt_position(site, positions)

    def _get_end_records(self) -> dict[str, int]:
        return {
            site: site_position["position"][2] for site, site_position in self.remote_sources.site_positions.items()
        }

    def _copy_ranges(
        self,
        log_ranges: layout.LogRanges,
        end_records: dict[str, int],
        state_fields: State,
        excluded_sites: Collection[str] = (),
    ) -> None:
        """Commit the stored tuples in `log_ranges`, and the unstored ones before `end_records`, with `state_fields`."""
        if self.serves_producers or self._options["kind"] == STREAM:
            with self._begin_transaction(**state_fields):
                return
        has_remote_sources = bool(self.remote_sources.site_positions)
        with self._query.open_result(log_ranges, end_records, excluded_sites, has_remote_sources) as result:
            if self.definition.is_stream_stored:
                trim_times = filter(None, (result.trimmed_until, (self.state or {}).get("trimmed_until")))
                state_fields["trimmed_until"] = max(trim_times, default=None)
                if self.definition.site in end_records:
                    start_bound = result.local_complete_since if self.next_record else MIN_TIMESTAMP_MICROS
                    state_fields["start_bound"] = start_bound
            self._add_new_columns()
            with self._begin_transaction(**state_fields) as transaction:
                for batch in result.batches:
                    self._check_running()
                    tuples = rows.mark_removals(pa.table(batch), self._table, self.table_kind)
                    self._add_tuples(transaction, tuples, self._compute_selection_mask(batch))

    def _compute_selection_mask(self, batch: pa.RecordBatch) -> pa.Array | None:
        return self.reader.compute_selection_mask(batch, self._options["condition"])
