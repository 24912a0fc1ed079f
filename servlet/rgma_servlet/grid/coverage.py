"""Coverage: which tuples of a table each site may store, as a list of boxes (value ranges by column).

A site extends its coverage before it accepts tuples outside it. Coverage never shrinks, because tuples outlive their
producers. Each box records the site's log position at the time it was added.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.catalog import Replica
from rgma_servlet.catalog.entries import COVERAGE, Entry, Proposal
from rgma_servlet.model.tables import Table
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sql import regions
from rgma_servlet.sql.regions import UNBOUNDED_REGION, Box, Region
from rgma_servlet.wal.table_log import TableLog

# After each multiple of this count, new boxes omit one more column. 10,000 hosts of a site then reduce to one site box.
_BOXES_PER_COLUMN = 128


class SiteCoverage(NamedTuple):
    """One site's coverage of one table. `hull` is the bounding box of `boxes`."""

    boxes: Region
    hull: Box
    # (epoch, record) at which each box was added.
    log_positions: list[tuple[int, int]]

    def overlaps_region(self, region: Region) -> bool:
        candidate_boxes = [box for box in region if regions.boxes_overlap(box, self.hull)]
        # The newest boxes are the widest.
        return any(
            regions.boxes_overlap(box, covered_box) for box in candidate_boxes for covered_box in reversed(self.boxes)
        )


_FULL_COVERAGE = SiteCoverage(UNBOUNDED_REGION, {}, [(0, 0)])


class Coverage:
    """Reads the coverage of all sites from the catalog, and extends the local site's."""

    def __init__(self, replica: Replica, schema: SchemaManager) -> None:
        self._replica = replica
        self.local_site_id = replica.site_id
        self._schema = schema
        self._extend_lock = threading.Lock()
        # By table id: the catalog's value, and its decoded form.
        self._coverage_cache: dict[int, tuple[dict[str, Any], dict[str, SiteCoverage]]] = {}
        # By table id: the predicates that the local coverage is known to include.
        self._covered_predicates: dict[int, set[str | None]] = {}
        self._last_notified_version: object = None
        replica.add_listener(self._wake_streams)

    def get_by_site(self, table: Table) -> dict[str, SiteCoverage]:
        """Return the coverage of `table` by site id, including retired sites."""
        if table.owner is None:  # A registry table: each servlet lists its local producers and consumers.
            return dict.fromkeys([self.local_site_id, *self._replica.sites], _FULL_COVERAGE)
        if table.generator:
            return {table.generator.site: _FULL_COVERAGE}
        stored_by_site = self._replica.coverage.get(table.id, {})
        cached_stored_by_site, coverage_by_site = self._coverage_cache.get(table.id, ({}, {}))
        if stored_by_site is not cached_stored_by_site:
            coverage_by_site = {
                site_id: coverage_by_site[site_id]
                if stored_boxes is cached_stored_by_site.get(site_id)
                else _decode_coverage(stored_boxes)
                for site_id, stored_boxes in stored_by_site.items()
            }
            self._coverage_cache[table.id] = stored_by_site, coverage_by_site
        return coverage_by_site

    def find_sites(self, table: Table, region: Region) -> list[str]:
        """Return the ids of the active sites that may store tuples of `table` in `region`."""
        sites = self._replica.sites
        matching_sites = (
            site_id
            for site_id, site_coverage in self.get_by_site(table).items()
            if site_coverage.overlaps_region(region)
        )
        return [site_id for site_id in matching_sites if site_id not in sites or not sites[site_id].is_retired]

    def find_remote_sites(self, table: Table, region: Region) -> list[str]:
        return [site_id for site_id in self.find_sites(table, region) if site_id != self.local_site_id]

    def ensure_covered(self, log: TableLog, predicate: str | None, region: Region) -> None:
        """Extend the local coverage to include `region`. Call before accepting a tuple that satisfies `predicate`.

        May acquire the schema's lock. Raises `PermanentError` (`retired`) if this site is retired.
        """
        self._check_not_retired()
        if predicate not in (covered_predicates := self._covered_predicates.setdefault(log.table.id, set())):
            if self._find_uncovered_boxes(log.table, region):
                self._extend_coverage([log], region)
            covered_predicates.add(predicate)

    def ensure_fully_covered(self, logs: Sequence[TableLog]) -> None:
        """As `ensure_covered` without a predicate, for all of `logs` in one commit."""
        self._check_not_retired()
        if logs := [log for log in logs if self._find_uncovered_boxes(log.table, UNBOUNDED_REGION)]:
            self._extend_coverage(logs, UNBOUNDED_REGION)

    def cover_legacy_tuples(self, log: TableLog) -> None:
        """Give full coverage to a log from a data directory that predates coverage tracking."""
        if (
            log.end
            and self.local_site_id not in self.get_by_site(log.table)
            and not log.table.generator
            and not self._replica.has_remote_primary
        ):
            self._extend_coverage([log], UNBOUNDED_REGION, 0)

    def find_first_record(self, log: TableLog, region: Region) -> int:
        """Return a record number before which the local log has no tuple in `region`."""
        local_coverage = self.get_by_site(log.table).get(self.local_site_id)
        log_end, lineage = log.end, log.segments.lineage
        boxes = zip(local_coverage.boxes, local_coverage.log_positions, strict=True) if local_coverage else ()
        log_positions = [
            log_position
            for box, log_position in boxes
            if any(regions.boxes_overlap(box, region_box) for region_box in region)
        ]
        # After a restore, the log may have diverged from the one that the box's position refers to.
        return min(
            (min(record, lineage.get_epoch_end(epoch, log_end) or 0) for epoch, record in log_positions),
            default=log_end,
        )

    def _find_uncovered_boxes(self, table: Table, region: Region) -> Region:
        local_coverage = self.get_by_site(table).get(self.local_site_id)
        covered_boxes = local_coverage.boxes if local_coverage else ()
        return [box for box in region if not any(regions.box_contains(covered, box) for covered in covered_boxes)]

    def _check_not_retired(self) -> None:
        if (site := self._replica.sites.get(self.local_site_id)) and site.is_retired:
            reason = f"site {site.name} has been retired, so no query would find its tuples"
            raise PermanentError(ErrorCode.RETIRED, reason)

    def _extend_coverage(self, logs: Sequence[TableLog], region: Region, record: int | None = None) -> None:
        replica = self._replica
        with self._extend_lock:
            try:
                replica.refresh()
                while True:
                    version = replica.version
                    if not (entries := [entry for log in logs if (entry := self._build_entry(log, region, record))]):
                        return
                    # A commit that timed out may still be applied. The version check stops it from dropping boxes.
                    replica.commit(Proposal(entries, version))
            except TemporaryError as error:
                if replica.has_remote_primary:
                    error.reason = f"this site's coverage must first be extended at the registry, and {error.reason}"
                raise

    def _build_entry(self, log: TableLog, region: Region, record: int | None) -> Entry | None:
        """Return the entry that extends the local coverage of `log` to `region`, or None if it includes `region`."""
        if not (new_boxes := self._find_uncovered_boxes(log.table, region)):
            return None
        stored_boxes = list(self._replica.coverage.get(log.table.id, {}).get(self.local_site_id, ()))
        position = log.get_position(log.end if record is None else record)
        for box in new_boxes:
            coarse_box = _coarsen_box(box, [stored_box for _, _, stored_box in stored_boxes])
            stored_boxes.append([position.epoch, position.record, coarse_box])
        return Entry(COVERAGE, f"{log.table.id}/{self.local_site_id}", stored_boxes)

    def _wake_streams(self) -> None:
        """After a catalog change, wake all streams so that they look for new source sites and recheck their tokens."""
        replica = self._replica
        if self._last_notified_version != replica.version:
            self._last_notified_version = replica.version
            for log in self._schema.list_logs():
                log.wake_readers()


def _decode_coverage(stored_boxes: list[Any]) -> SiteCoverage:
    boxes = [regions.decode_box(box) for _, _, box in stored_boxes]
    return SiteCoverage(boxes, regions.compute_hull(boxes), [(epoch, record) for epoch, record, _ in stored_boxes])


def _coarsen_box(box: Box, existing_boxes: Sequence[dict[str, Any]]) -> Box:
    """Return `box` without its highest-cardinality columns: one fewer per `_BOXES_PER_COLUMN` existing boxes."""
    if not (dropped_column_count := len(existing_boxes) // _BOXES_PER_COLUMN):
        return box
    columns_by_cardinality = sorted(
        box, key=lambda name: len({str(existing_box.get(name)) for existing_box in existing_boxes})
    )
    return {name: box[name] for name in columns_by_cardinality[: max(len(box) - dropped_column_count, 0)]}
