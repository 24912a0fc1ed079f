"""The mediator's planning time as a function of the number of producers in the grid."""

import gc
from contextlib import closing
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks.grid.reporting import measure_interleaved, print_heading, print_row
from benchmarks.grid.simulated import SimulatedSite
from benchmarks.result_checks import IncorrectResultError
from rgma.serialization import to_dict
from rgma_servlet.api_types import SqlRequest
from rgma_servlet.application import Servlet
from rgma_servlet.auth.principal import ADMIN, Principal
from rgma_servlet.catalog.entries import COVERAGE, SITE, Entry, Proposal
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.settings import Settings
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.model.sites import Site
from rgma_servlet.query.distributed.mediator import Mediator, TableScan
from rgma_servlet.sql.pushdown import build_tuple_scan
from rgma_servlet.wal.table_log import TableLog

_PRINCIPAL = Principal("admin", roles=frozenset([ADMIN]))
_QUERIES = (
    ("history", "site = 'site000'"),
    ("history", "host = 'wn0000.site000'"),
    ("history", "load1 > 4"),
    ("latest", "load1 > 4"),
)
# A single plan is too fast to time accurately.
_PLANS_PER_RUN = 10


def report_planning_time(producer_counts: list[int], site_count: int, repeats: int) -> None:
    """Print planning times.

    Each producer count has its own table in one catalog, so that the timings can be interleaved.
    """
    title = f"Planning over {site_count} sites, medians of {repeats}. Target: under 5 times that of the smallest."
    print_heading(title, "Query", "Producers", "Sites chosen", "Plan, ms", "Ratio")
    with (
        TemporaryDirectory(prefix="rgma-benchmark-") as directory,
        closing(Servlet(Settings.load(None, {"data": directory}), Clock())) as servlet,
    ):

        def create_mediator() -> Mediator:
            return Mediator(
                servlet.grid.peers,
                Coverage(servlet.replica, servlet.tables.schema),
                servlet.queries.site_state_service,
                servlet.tables.authorizer,
            )

        def plan_with_new_mediator(scan: TableScan) -> None:
            create_mediator().create_plan(scan)

        logs = {producer_count: _create_table(servlet, f"load{producer_count}") for producer_count in producer_counts}
        _register_sites(servlet, logs, site_count)
        mediator = create_mediator()
        for query_type, condition in _QUERIES:
            scans = [_create_table_scan(servlet, log, query_type, condition) for log in logs.values()]
            selected_counts = [_count_selected_sites(mediator, scan) for scan in scans]
            gc.freeze()  # As in the server: keep full collections from scanning imported modules.
            durations = measure_interleaved([partial(_plan_repeatedly, mediator, scan) for scan in scans], repeats)
            plan_durations = [seconds / _PLANS_PER_RUN for seconds in durations]
            _print_durations(f"{query_type}, `{condition}`", producer_counts, selected_counts, plan_durations)
        # A new mediator has not cached the catalog entries.
        durations = measure_interleaved([partial(plan_with_new_mediator, scan) for scan in scans], min(repeats, 3))
        _print_durations("the same, as a servlet's first plan", producer_counts, selected_counts, durations)


def _print_durations(
    label: str, producer_counts: list[int], selected_counts: list[int], durations: list[float]
) -> None:
    for producer_count, selected_count, seconds in zip(producer_counts, selected_counts, durations, strict=True):
        print_row(label, producer_count, selected_count, seconds * 1000, seconds / durations[0])


def _create_table(servlet: Servlet, name: str) -> TableLog:
    sql = f"CREATE TABLE {name} (site TEXT, host TEXT, load1 DOUBLE, PRIMARY KEY (site, host))"
    list(servlet.statements.dispatcher.execute_statement(_PRINCIPAL, SqlRequest(sql)))
    return servlet.tables.authorizer.authorize_select(_PRINCIPAL, name).log


def _register_sites(servlet: Servlet, logs: dict[int, TableLog], site_count: int) -> None:
    """Add simulated sites to the catalog. They need no URL, because planning without archivers sends no requests."""
    entries = []
    for site_index in range(site_count):
        site = SimulatedSite(site_index, logs[min(logs)], servlet.tables.schema)
        site_record = Site(site.id, site.name, "", servlet.auth.token_service.public_key)
        entries.append(Entry(SITE, site.id, to_dict(site_record)))
        for producer_count, log in logs.items():
            if site_producer_count := len(range(site_index, producer_count, site_count)):
                coverage_entry = site.build_coverage_entry(site_producer_count)
                entries.append(Entry(COVERAGE, f"{log.table.id}/{site.id}", coverage_entry))
    servlet.replica.commit(Proposal(entries))


def _create_table_scan(servlet: Servlet, log: TableLog, query_type: str, condition: str) -> TableScan:
    """Build the scan outside the timed section: a query is compiled once, at a cost independent of the grid size."""
    region = servlet.tables.selection_compiler.compile_predicate(condition, log.table).region
    authorized_table = servlet.tables.authorizer.authorize_select(_PRINCIPAL, log.table.name)
    return TableScan(_PRINCIPAL, authorized_table, query_type, build_tuple_scan(log.table, region, condition))


def _count_selected_sites(mediator: Mediator, scan: TableScan) -> int:
    selected_sites = {source_scan.site for source_scan in mediator.create_plan(scan).source_scans}
    if SimulatedSite.format_id(0) not in selected_sites:
        raise IncorrectResultError(f"the plan skips site000, which can match {scan.pushdown.sql}")
    return len(selected_sites)


def _plan_repeatedly(mediator: Mediator, scan: TableScan) -> None:
    for _ in range(_PLANS_PER_RUN):
        mediator.create_plan(scan)
