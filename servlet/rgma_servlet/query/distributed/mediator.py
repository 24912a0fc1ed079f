"""The query planner for the grid: chooses the sites and archivers that a latest or history query reads.

An archiver is chosen for tuples that their origin site no longer stores, or to avoid a network transfer.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from rgma.codec import wire
from rgma.errors import TemporaryError
from rgma.serialization import to_dict
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.threads import run_in_background
from rgma_servlet.grid import site_states
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient, PeerConnection, PeerResponses, collect_responses
from rgma_servlet.grid.rpc_messages import (
    ArchiverState,
    ArchiverStateRequest,
    OriginCoverage,
    ProducerIdsRequest,
    SiteState,
    SiteStateRequest,
    TimeRange,
)
from rgma_servlet.model.republishers import ARCHIVER, RepublisherDefinition
from rgma_servlet.model.tables import build_unknown_name_error
from rgma_servlet.query.compiler import BoundQuery
from rgma_servlet.query.distributed.time_partitioning import DataSource, TimePartition, partition_time_range
from rgma_servlet.query.site_state import SiteStateService
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer
from rgma_servlet.sql import regions
from rgma_servlet.sql.conditions import implies_condition
from rgma_servlet.sql.pushdown import PushdownQuery
from rgma_servlet.store import layout
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS

_PRODUCER_ID_PATTERN = re.compile(r"[0-9a-f]{16}")
_NO_COVERAGE_REASON = "its coverage cannot match the query"
_NO_TUPLES_REASON = "it has no tuples of the table"


class TableScan(NamedTuple):
    """What a query needs to read from one table."""

    principal: Principal
    authorized_table: AuthorizedTable
    query_type: str
    pushdown: PushdownQuery
    since: int | None = None
    until: int | None = None
    # If set, only tuples published at these sites are needed.
    sites: Collection[str] | None = None
    # If set, only the archivers with these ids may be read.
    archivers: Collection[int] | None = None
    # The tuples of these sites are excluded, even if a site is retired or may have a newer tuple for a key.
    excluded_sites: Collection[str] = ()

    @property
    def time_bounds(self) -> tuple[int, int]:
        return (
            MIN_TIMESTAMP_MICROS if self.since is None else self.since,
            MAX_TIMESTAMP_MICROS if self.until is None else self.until,
        )


class SourceScan(NamedTuple):
    """A read of the tuples published at one site, or of one archiver at that site."""

    site: str
    archiver: RepublisherDefinition | None
    ranges: list[TimeRange]
    # True if other scans may return duplicates or newer tuples of its keys. Pushdown then runs after the merge.
    needs_merge: bool


class ExplainRow(NamedTuple):
    """One row of EXPLAIN output."""

    site: str
    archiver: str | None
    is_chosen: bool
    reason: str


@dataclass
class Plan:
    source_scans: list[SourceScan] = field(default_factory=list)
    explain_rows: list[ExplainRow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # By site id: the errors of required sites that did not respond during planning.
    failures: dict[str, TemporaryError] = field(default_factory=dict)
    # Sites that are queried only because the registry cannot confirm that their coverage is unchanged.
    unconfirmed_sites: set[str] = field(default_factory=set)
    # By site id, where the plan depends on the content of that site's store: its clean-up count at planning time.
    cleanup_counts: dict[str, int] = field(default_factory=dict)

    def skip_sites(self, sites: Iterable[str], reason: str) -> None:
        self.explain_rows += [ExplainRow(site, None, False, reason) for site in sites]


class ProducerFilter(NamedTuple):
    """The producers that a query is restricted to."""

    ids: list[int]
    # The sites of those producers. None if the site of any is unknown.
    sites: set[str] | None
    warnings: list[str]


class Mediator:
    def __init__(
        self, peers: PeerClient, coverage: Coverage, site_state_service: SiteStateService, authorizer: Authorizer
    ) -> None:
        self._peers = peers
        self._coverage = coverage
        self._site_state_service = site_state_service
        self._authorizer = authorizer

    def requires_distributed_execution(self, query: BoundQuery) -> bool:
        """Return whether `query` is restricted to producers, or may have to read another site."""
        if query.request.producers is not None:
            return True
        if self._peers.is_single_site:
            return False
        tables = [authorized_table.log.table for authorized_table in query.authorized_tables]
        sites = {site for table in tables for site in self._coverage.get_by_site(table)}
        sites |= {republisher.site for table in tables for republisher in table.republishers}
        return bool(sites - {self._peers.local_site_id}) or not self._peers.replica.is_connected

    def resolve_producers(self, principal: Principal, names: list[str]) -> ProducerFilter:
        """Look up producer names or ids at all active sites.

        Raises `PermanentError` (`unknown_producer`) for a name that no site has, or a site's error if one is
        unreachable.
        """

        def fetch_producer_ids(peer: PeerConnection) -> dict[str, list[str]]:
            return dict(peer.send_request("site", "producers", content=to_dict(ProducerIdsRequest(names)))["ids"])

        find_local_ids = partial(self._site_state_service.find_producer_ids, principal, names)
        ids_by_site, failures = self._peers.call_sites(
            principal, self._peers.active_sites, fetch_producer_ids, find_local_ids
        )
        ids = {
            producer_id
            for ids_by_name in ids_by_site.values()
            for producer_ids in ids_by_name.values()
            for producer_id in producer_ids
        }
        # A servlet eventually removes an unnamed producer, but its tuples remain. So an unknown id is accepted.
        unknown_names = set(names).difference(*ids_by_site.values())
        for name in sorted(unknown_names):
            if not _PRODUCER_ID_PATTERN.fullmatch(name):
                unknown_error = build_unknown_name_error("producer", name, (), f" that {principal.name} can see")
                raise next(iter(failures.values()), unknown_error)
        warnings = [
            f"{error}; it may have a producer with that name" for error in failures.values() if set(names) - ids
        ]
        sites = None if unknown_names else {site for site, ids_by_name in ids_by_site.items() if ids_by_name}
        return ProducerFilter(sorted(int(hex_id, 16) for hex_id in ids | unknown_names), sites, warnings)

    def fetch_site_states(
        self, principal: Principal, table: str, sites: Iterable[str], since: int | None = None
    ) -> PeerResponses[SiteState]:
        """Return the state of `table` at each of `sites`, which may include the local site."""
        request, get_local_state = SiteStateRequest(table, since), self._site_state_service.get_site_state
        return site_states.fetch_site_states(self._peers, principal, request, sites, get_local_state)

    def create_plan(self, table_scan: TableScan) -> Plan:
        """Choose the source scans for `table_scan`. Unreachable sites are recorded in the plan's `failures`."""
        plan, table = Plan(), table_scan.authorized_table.log.table
        origin_sites, retired_sites, needs_merge = self._select_origin_sites(table_scan, plan)
        archivers = [
            archiver
            for archiver in self._find_archivers(table_scan)
            if {*origin_sites, *retired_sites} - {archiver.site}
        ]
        if not archivers:
            self._add_origin_scans(table_scan, plan, origin_sites, needs_merge)
            return plan
        states, plan.failures = self.fetch_site_states(
            table_scan.principal, table_scan.authorized_table.table.name, origin_sites, table_scan.since
        )
        plan.cleanup_counts = {site: state.cleanup_count for site, state in states.items()}
        incomplete_sites = [
            *retired_sites,
            *(site for site in origin_sites if self._may_be_incomplete(table_scan, states.get(site))),
        ]
        # Unaggregated tuples need not cross the network if a local archiver has them.
        prefers_local_archiver = table_scan.query_type == layout.HISTORY and not table_scan.pushdown.is_reducing
        candidate_archivers = [
            archiver
            for archiver in archivers
            if {*incomplete_sites} - {archiver.site}
            or (prefers_local_archiver and archiver.site == self._peers.local_site_id)
        ]
        archiver_states = self._fetch_archiver_states(table_scan, plan, candidate_archivers, incomplete_sites)
        if table_scan.query_type == layout.LATEST:
            self._add_origin_scans(table_scan, plan, list(states), needs_merge or bool(archiver_states))
            for archiver in archiver_states:
                self._add_source_scan(
                    plan, archiver.site, archiver, [TimeRange(None, table_scan.since, table_scan.until)], True
                )
        else:
            self._partition_history(table_scan, plan, [*origin_sites, *retired_sites], states, archiver_states)
        used_archiver_ids = {source_scan.archiver.id for source_scan in plan.source_scans if source_scan.archiver}
        unused_archivers = [
            archiver
            for archiver in table.republishers
            if archiver in archivers and archiver.id not in used_archiver_ids and archiver.site not in plan.failures
        ]
        plan.explain_rows += [
            ExplainRow(archiver.site, archiver.name, False, "other sources have all of its tuples")
            for archiver in unused_archivers
        ]
        return plan

    def _select_origin_sites(self, table_scan: TableScan, plan: Plan) -> tuple[list[str], list[str], bool]:
        """Return the active and retired sites that may have matching tuples, and whether a key may be at several."""
        table, peers, region = table_scan.authorized_table.log.table, self._peers, self._get_visible_region(table_scan)
        coverage_by_site = {
            site: site_coverage
            for site, site_coverage in self._coverage.get_by_site(table).items()
            if site not in table_scan.excluded_sites
        }
        matching_sites = [site for site, coverage in coverage_by_site.items() if coverage.overlaps_region(region)]
        needs_merge = False
        if table_scan.query_type == layout.LATEST and matching_sites:
            # A tuple that does not match may still supersede one that does.
            key_region = regions.project_region(region, table.key)
            key_sites = [site for site, coverage in coverage_by_site.items() if coverage.overlaps_region(key_region)]
            hulls = [coverage_by_site[site].hull for site in key_sites]
            # The registry tables are keyed by random ids, so no key occurs at two sites.
            are_keys_disjoint = table.owner is None or any(regions.are_disjoint(hulls, name) for name in table.key)
            if needs_merge := len(key_sites) > 1 and not are_keys_disjoint:
                matching_sites = key_sites
        skipped_sites = [site for site in peers.replica.sites.keys() - {*matching_sites} if peers.is_active(site)]
        if not peers.replica.is_connected and table_scan.sites is None and not table.generator:
            plan.unconfirmed_sites = {*skipped_sites} - {peers.local_site_id}
            needs_merge = table_scan.query_type == layout.LATEST
            plan.warnings.append("the registry cannot be reached, so newly joined sites are not queried")
        skipped_sites = [site for site in skipped_sites if site not in plan.unconfirmed_sites]
        plan.skip_sites((site for site in skipped_sites if site in coverage_by_site), _NO_COVERAGE_REASON)
        plan.skip_sites((site for site in skipped_sites if site not in coverage_by_site), _NO_TUPLES_REASON)
        retired_sites = [site for site in matching_sites if not peers.is_active(site)]
        plan.skip_sites(retired_sites, "it is retired")
        origin_sites = [site for site in (*matching_sites, *plan.unconfirmed_sites) if peers.is_active(site)]
        if table_scan.sites is not None and not needs_merge:
            plan.skip_sites({*origin_sites} - {*table_scan.sites}, "it has none of the producers")
            origin_sites = [site for site in origin_sites if site in table_scan.sites]
        return origin_sites, retired_sites, needs_merge

    def _get_visible_region(self, table_scan: TableScan) -> regions.Region:
        """Return the query's region intersected with that of its view or row rule, so that hidden sites are skipped."""
        rule = self._authorizer.get_row_filter(table_scan.authorized_table)
        region = table_scan.pushdown.region
        return regions.intersect_regions(region, rule.region) if rule else region

    def _find_archivers(self, table_scan: TableScan) -> Iterable[RepublisherDefinition]:
        log, region = table_scan.authorized_table.log, self._get_visible_region(table_scan)
        # An archiver may have the only copy of a tuple that supersedes a matching one.
        if table_scan.query_type == layout.LATEST:
            region = regions.project_region(region, log.table.key)
        for republisher in log.table.republishers:
            is_eligible = (
                republisher.type == ARCHIVER
                and republisher.options["kind"] == table_scan.query_type
                and not republisher.is_for_producers
            )
            if (
                is_eligible
                and self._peers.is_active(republisher.site)
                and (table_scan.archivers is None or republisher.id in table_scan.archivers)
            ):
                archived_region = self._authorizer.get_rule_region(log, republisher.options["condition"])
                if any(regions.boxes_overlap(box, query_box) for box in archived_region for query_box in region):
                    yield republisher

    def _fetch_archiver_states(
        self, table_scan: TableScan, plan: Plan, archivers: Sequence[RepublisherDefinition], incomplete_sites: list[str]
    ) -> dict[RepublisherDefinition, ArchiverState]:
        """Return each archiver's coverage by origin site, after it has caught up. Failures are added to `plan`."""

        def fetch_archiver_state(archiver: RepublisherDefinition) -> ArchiverState:
            request = ArchiverStateRequest(table_scan.authorized_table.table.name, archiver.id)
            if archiver.site == self._peers.local_site_id:
                return self._site_state_service.get_archiver_state(table_scan.principal, request)
            peer = self._peers.connect_site(archiver.site, table_scan.principal)
            return site_states.fetch_archiver_state(peer, request)

        archiver_states, failures = collect_responses(
            {candidate: run_in_background(partial(fetch_archiver_state, candidate)) for candidate in archivers}
        )
        for archiver, error in failures.items():
            if {*incomplete_sites} - {archiver.site}:
                error.reason = f"archiver {archiver.name} may hold tuples that the query needs, and {error.reason}"
                plan.failures.setdefault(archiver.site, error)
        plan.warnings += [warning for state in archiver_states.values() for warning in state.warnings]
        return archiver_states

    def _add_origin_scans(self, table_scan: TableScan, plan: Plan, origin_sites: list[str], needs_merge: bool) -> None:
        for site in origin_sites:
            self._add_source_scan(plan, site, None, [TimeRange(None, table_scan.since, table_scan.until)], needs_merge)

    def _partition_history(
        self,
        table_scan: TableScan,
        plan: Plan,
        origin_sites: list[str],
        states: dict[str, SiteState],
        archiver_states: dict[RepublisherDefinition, ArchiverState],
    ) -> None:
        """Assign each range of an origin's timestamps to one complete source, or to all that may have part of it."""
        ranges: defaultdict[tuple[str, RepublisherDefinition | None, bool], list[TimeRange]] = defaultdict(list)
        importing_site_by_epoch = {epoch: site for site, state in states.items() for epoch in state.imported_epochs}
        for site in origin_sites:
            sources = self._find_data_sources(
                table_scan, site, states.get(site), archiver_states, importing_site_by_epoch
            )
            sources_by_cost = sorted(sources, key=partial(self._get_source_cost, table_scan))
            partitions = partition_time_range(sources_by_cost, *table_scan.time_bounds)
            for partition in partitions:
                source = partition.source
                ranges[source.site, source.archiver, partition.needs_merge].append(
                    _to_time_range(table_scan, partition)
                )
                if source.archiver:
                    reason = self._format_reason(site, table_scan, partition)
                    plan.explain_rows.append(ExplainRow(source.site, source.archiver.name, True, reason))
            if site in states and all(partition.source.archiver for partition in partitions):
                plan.skip_sites([site], "an archiver is read instead" if partitions else "it has no tuples in range")
        for (source_site, source_archiver, needs_merge), scan_ranges in ranges.items():
            self._add_source_scan(
                plan, source_site, source_archiver, scan_ranges, needs_merge, is_explained=source_archiver is not None
            )

    @staticmethod
    def _find_data_sources(
        table_scan: TableScan,
        site: str,
        state: SiteState | None,
        archiver_states: dict[RepublisherDefinition, ArchiverState],
        importing_site_by_epoch: dict[int, str],
    ) -> Iterator[DataSource]:
        """Yield the data sources that have tuples published at `site`.

        `importing_site_by_epoch` maps the epoch of imported tuples to the site that now stores them.
        """
        if state:
            yield DataSource(site, None, None, state.complete_since, state.oldest_timestamp)
        for archiver, archiver_state in archiver_states.items():
            origin_state = archiver_state.origins.get(site, OriginCoverage(epochs=[], whole_from=MAX_TIMESTAMP_MICROS))
            epochs = {*origin_state["epochs"], *(state.imported_epochs if state else ())}
            # The scan of the origin site already includes the archivers at that site.
            if archiver.site != site and (
                origin_epochs := [epoch for epoch in epochs if importing_site_by_epoch.get(epoch, site) == site]
            ):
                # The archiver is known to be complete only if the origin site responded.
                is_complete = (
                    state
                    and not state.imported_epochs
                    and implies_condition(table_scan.pushdown.condition, archiver.options["condition"])
                )
                yield DataSource(
                    archiver.site,
                    archiver,
                    origin_epochs,
                    origin_state["whole_from"] if is_complete else MAX_TIMESTAMP_MICROS,
                    archiver_state.oldest_timestamp,
                )

    def _get_source_cost(self, table_scan: TableScan, source: DataSource) -> int:
        """Return a sort key. Local sources are cheapest for unaggregated tuples; else origins precede archivers."""
        if source.site == self._peers.local_site_id and not table_scan.pushdown.is_reducing:
            return -1
        return bool(source.archiver)

    def _format_reason(self, origin: str, table_scan: TableScan, partition: TimePartition) -> str:
        bounds = zip(("from", "before"), (partition.since, partition.until), table_scan.time_bounds, strict=True)
        range_text = "".join(
            f" {preposition} {wire.from_micros(bound).isoformat()}"
            for preposition, bound, query_bound in bounds
            if bound != query_bound
        )
        suffix = "; duplicates are removed" if partition.needs_merge else ""
        return f"it holds the tuples of {self._peers.get_site_name(origin)}{range_text}{suffix}"

    @staticmethod
    def _may_be_incomplete(table_scan: TableScan, state: SiteState | None) -> bool:
        if state is None:
            return True
        if table_scan.query_type == layout.LATEST:
            return not state.is_latest_complete
        return state.complete_since > table_scan.time_bounds[0]

    @staticmethod
    def _add_source_scan(
        plan: Plan,
        site: str,
        archiver: RepublisherDefinition | None,
        ranges: list[TimeRange],
        needs_merge: bool,
        is_explained: bool = False,
    ) -> None:
        plan.source_scans.append(SourceScan(site, archiver, ranges, needs_merge))
        if not is_explained:
            if archiver:
                reason = "it may hold latest tuples that a site lacks"
            elif site in plan.unconfirmed_sites:
                reason = "the registry cannot confirm its coverage"
            else:
                reason = "its coverage may match the query"
            reason += "; its tuples are first merged with others" if needs_merge else ""
            plan.explain_rows.append(ExplainRow(site, archiver.name if archiver else None, True, reason))


def _to_time_range(table_scan: TableScan, partition: TimePartition) -> TimeRange:
    """Convert `partition` to a `TimeRange`, which is unbounded at each end where the query is unbounded."""
    since, until = table_scan.time_bounds
    return TimeRange(
        partition.source.epochs,
        table_scan.since if partition.since == since else partition.since,
        table_scan.until if partition.until == until else partition.until,
    )
