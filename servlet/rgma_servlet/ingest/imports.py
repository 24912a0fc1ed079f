"""Imports exported tuples into history with their original identities, which makes an import idempotent."""

import pyarrow as pa
import pyarrow.compute as pc

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.grid import Grid
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.grid.rpc_messages import SiteStateRequest
from rgma_servlet.grid.site_states import fetch_site_states
from rgma_servlet.model.tables import INSERT_TIME, METADATA, PRODUCER, TIMESTAMP, TUPLE_ID, Table
from rgma_servlet.schema.authorization import Authorizer, has_owner_rights
from rgma_servlet.sql.regions import UNBOUNDED_REGION
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.segment_store import Store
from rgma_servlet.validation.columns import RowErrors, convert_column
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS
from rgma_servlet.validation.vectors import ColumnPayload, RowPayload, ValidationRules, validate_vector
from rgma_servlet.wal.table_log import TableLog

_ColumnsByName = dict[str, pa.Array]
_METADATA_PATTERNS = {
    PRODUCER: r"^[0-9a-f]{16}$",
    TUPLE_ID: r"^(?P<epoch>[0-7][0-9a-f]{15})-(?P<record>\d{1,18})-(?P<row>\d{1,18})$",
}


class ImportService:
    def __init__(
        self,
        authorizer: Authorizer,
        peers: PeerClient,
        coverage: Coverage,
        applier: Applier,
        store: Store,
        max_clock_skew: float,
        clock: Clock,
    ) -> None:
        self._peers = peers
        self._coverage = coverage
        self._authorizer = authorizer
        self._applier = applier
        self._store = store
        self._max_clock_skew = max_clock_skew
        self._clock = clock

    def import_tuples(
        self,
        principal: Principal,
        table_name: str,
        exported: ColumnPayload | RowPayload,
        keep_for: float | None,
        is_from_site: bool,
    ) -> int:
        """Import `exported`, and return the number of tuples that were not in history yet.

        They are retained for `keep_for` seconds, or indefinitely if it is None. They bypass the log, because streams
        and roll-ups have already processed them. With `is_from_site`, another site forwarded them, and they are not
        forwarded again. Raises `forbidden` unless `principal` owns the table or is an administrator.
        """
        log, now = self._authorizer.authorize_insert(principal, table_name).log, self._clock.now()
        if not has_owner_rights(principal, log.table):
            reason = f"only the owner of {table_name} or an administrator may import into it"
            raise PermanentError(ErrorCode.FORBIDDEN, reason)
        data_columns, metadata = _validate_export(exported, log.table, ValidationRules(now, self._max_clock_skew, None))
        # Most exports are older than the table's retention, which would remove them again immediately.
        retention = MAX_TIMESTAMP_MICROS if keep_for is None else to_microseconds(keep_for)
        expiry_time = min(now + retention, MAX_TIMESTAMP_MICROS)
        tuples, imported_count = pa.table(data_columns | _build_internal_columns(metadata, expiry_time)), 0
        if not (is_from_site or self._peers.is_single_site):
            epochs = tuples["RgmaEpoch"].combine_chunks()
            imported_count, is_remaining = self._forward_to_origin_sites(
                principal, log, pa.table(data_columns | metadata), epochs, keep_for
            )
            if not len(tuples := tuples.filter(is_remaining)):
                return imported_count
        if {*tuples["RgmaEpoch"].unique().to_pylist()} - {*log.segments.lineage.epoch_ids}:
            self._coverage.ensure_covered(log, None, UNBOUNDED_REGION)
        self._applier.catch_up(log)
        return imported_count + self._store.import_rows(log.table, tuples)

    def _forward_to_origin_sites(
        self, principal: Principal, log: TableLog, exported: pa.Table, epochs: pa.Array, keep_for: float | None
    ) -> tuple[int, pa.Array]:
        """Forward each tuple to the site that has the tuples of its log epoch, so that none is stored at two sites.

        Return the number imported remotely, and a mask of the tuples that remain.
        """
        table_name, remote_sites = log.table.name, self._coverage.find_remote_sites(log.table, UNBOUNDED_REGION)
        site_states = fetch_site_states(self._peers, principal, SiteStateRequest(table_name), remote_sites)
        imported_count, is_remaining = 0, pa.repeat(True, len(exported))
        for site, state in site_states.require_all().items():
            site_epochs = pa.array([*state.epochs, *state.imported_epochs], pa.int64())
            belongs_to_site = pc.and_(is_remaining, pc.is_in(epochs, site_epochs))
            if belongs_to_site.true_count:
                site_tuples = exported.filter(belongs_to_site)
                with (peer := self._peers.connect_site(site, principal)).translate_errors():
                    imported_count += Grid(peer).import_tuples(table_name, site_tuples, keep_for=keep_for)
                is_remaining = pc.and_not(is_remaining, belongs_to_site)
        return imported_count, is_remaining


def _validate_export(
    exported: ColumnPayload | RowPayload, table: Table, rules: ValidationRules
) -> tuple[_ColumnsByName, _ColumnsByName]:
    """Validate `exported`, and return its data columns and its metadata columns."""
    exported_columns = {}
    if isinstance(exported, ColumnPayload):
        exported_columns = dict(zip(exported.names or (), exported.values, strict=False))
    row_errors, metadata = RowErrors(skip_bad_rows=False), {}
    for column in METADATA:
        if column.name not in exported_columns:
            reason = f"these tuples have no {column.name}, so they are not an export"
            raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        metadata[column.name] = values = convert_column(exported_columns.pop(column.name), column, row_errors)
        pattern = _METADATA_PATTERNS.get(column)
        is_valid = pc.match_substring_regex(values, pattern) if pattern else values.is_valid()
        is_invalid = pc.invert(is_valid.fill_null(False))
        row_errors.add_errors_where(is_invalid, column.name, lambda _: "the value is not valid in an export")
    if row_errors.by_row:
        raise row_errors.by_row[min(row_errors.by_row)]
    batch = validate_vector(ColumnPayload(list(exported_columns), list(exported_columns.values())), table, rules).batch
    return dict(zip(batch.schema.names, batch.columns, strict=True)), metadata


def _build_internal_columns(metadata: _ColumnsByName, expiry_time: int) -> _ColumnsByName:
    identity = pc.extract_regex(metadata[TUPLE_ID.name], _METADATA_PATTERNS[TUPLE_ID])
    return {
        INSERT_TIME.name: metadata[INSERT_TIME.name],
        "RgmaHolder": _parse_hex(metadata[PRODUCER.name], pa.uint64()),
        "RgmaEpoch": _parse_hex(identity.field("epoch"), pa.int64()),
        "RgmaRecord": identity.field("record").cast(pa.int64()),
        "RgmaRow": identity.field("row").cast(pa.int64()),
        "RgmaExpires": pa.repeat(pa.scalar(expiry_time, TIMESTAMP.arrow_type), len(identity)),
    }


def _parse_hex(digits: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    return pc.binary_join_element_wise("0x", digits, "").cast(arrow_type)
