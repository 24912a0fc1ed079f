"""Executes DELETE across the grid: at each site that may store matching tuples or runs a republisher of the table."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from rgma.errors import PermanentError
from rgma.serialization import to_dict
from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient, PeerConnection, combine_site_errors
from rgma_servlet.grid.rpc_messages import DeleteRequest, SiteState
from rgma_servlet.model.republishers import ARCHIVER
from rgma_servlet.query.distributed.executor import DistributedQueryExecutor
from rgma_servlet.query.distributed.mediator import Mediator
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.sql.selection import SelectionCompiler
from rgma_servlet.statements.delete.executor import DeleteExecutor, DeleteResult
from rgma_servlet.statements.delete.local import DeleteCheck, LocalDeleteExecutor, merge_bounds, parse_delete

_TIMEOUT_SECONDS = 600.0


class DeletePlan(NamedTuple):
    """The ids of the active sites that a DELETE affects."""

    table_name: str
    # The sites that may store matching tuples, and those that run a republisher or an archiver of the table.
    origin_sites: set[str]
    republisher_sites: set[str]
    archiver_sites: set[str]
    # Counts the matching tuples in history, including those that remain only in another site's archiver.
    count_sql: str


class DeletePlanner:
    def __init__(
        self,
        peers: PeerClient,
        coverage: Coverage,
        schema: SchemaManager,
        authorizer: Authorizer,
        selection_compiler: SelectionCompiler,
    ) -> None:
        self._peers = peers
        self._coverage = coverage
        self._schema = schema
        self._authorizer = authorizer
        self._selection_compiler = selection_compiler

    def create_plan(self, principal: Principal, request: DeleteRequest) -> DeletePlan:
        """Authorize and plan the DELETE. Raises `TemporaryError` if the registry is unreachable."""
        statement = parse_delete(request.sql)
        authorized_table = self._authorizer.authorize_delete(principal, statement.name)
        self._peers.replica.refresh()  # A stale catalog could omit a site, whose tuples would then never be deleted.
        table = authorized_table.log.table
        condition = self._selection_compiler.compile_delete(statement.condition, request.params, table, request.now)
        region = self._selection_compiler.compile_rule(condition, table).region
        republishers = [
            republisher
            for republisher in self._schema.list_republishers()
            if republisher.source_id == table.id and self._peers.is_active(republisher.site)
        ]
        count_condition = " AND ".join(filter(None, (authorized_table.table.row_rule, condition)))
        return DeletePlan(
            table.name,
            origin_sites=set(self._coverage.find_sites(table, region)),
            republisher_sites={republisher.site for republisher in republishers},
            archiver_sites={republisher.site for republisher in republishers if republisher.type == ARCHIVER},
            count_sql=f"SELECT count(*) FROM {quote_identifier(table.name)} WHERE {count_condition}",
        )


class DistributedDeleteExecutor(DeleteExecutor):
    def __init__(
        self,
        planner: DeletePlanner,
        peers: PeerClient,
        mediator: Mediator,
        local_executor: LocalDeleteExecutor,
        query_executor: DistributedQueryExecutor,
    ) -> None:
        self._planner = planner
        self._peers = peers
        self._mediator = mediator
        self._local_executor = local_executor
        self._query_executor = query_executor

    def delete_tuples(self, principal: Principal, request: DeleteRequest) -> DeleteResult:
        """Delete nothing unless every site responds and can evaluate the condition.

        If a site fails after that check, a retry with the same idempotency key completes the DELETE.
        """
        plan = self._planner.create_plan(principal, request)
        requests = self._check_at_sites(principal, replace(request, key=request.key or secrets.token_hex(16)), plan)
        history_count = 0
        if plan.archiver_sites:
            with suppress(PermanentError):
                history_count = self._query_executor.fetch_count(principal, plan.count_sql)

        def delete_at_sites(sites: set[str]) -> dict[str, DeleteResult]:
            site_requests = {site: requests[site] for site in sites}
            delete_locally = self._local_executor.delete_tuples
            return self._call_sites(principal, "delete", site_requests, delete_locally, DeleteResult._make)

        # An archiver deletes a retired site's tuples at its local DELETE record, which must precede any restatement.
        has_retired_sites = bool(self._peers.replica.sites.keys() - self._peers.active_sites)
        results = delete_at_sites(plan.archiver_sites) if has_retired_sites else {}
        results |= delete_at_sites(requests.keys() - results.keys())
        # A repeated request deletes nothing, but waits until the site's republishers have applied remote deletions.
        repeated_results = delete_at_sites(plan.republisher_sites)
        deleted_count = sum(result.deleted_count for result in results.values())
        warnings = [
            warning for result in (*results.values(), *repeated_results.values()) for warning in result.warnings
        ]
        return DeleteResult(max(deleted_count, history_count), list(dict.fromkeys(warnings)))

    def _check_at_sites(
        self, principal: Principal, request: DeleteRequest, plan: DeletePlan
    ) -> dict[str, DeleteRequest]:
        """Check the condition at every affected site, and return the request that deletes at each, by site id."""
        sites = plan.origin_sites | plan.republisher_sites
        states, failures = self._mediator.fetch_site_states(principal, plan.table_name, sites)
        if failures:
            raise combine_site_errors(list(failures.values()), "DELETE needs every site that may hold such tuples")
        requests, check_locally = dict.fromkeys(states, request), self._local_executor.check_delete
        checks = self._call_sites(principal, "check-delete", requests, check_locally, DeleteCheck._make)
        return _build_site_requests(request, states, checks)

    def _call_sites[T](
        self,
        principal: Principal,
        route: str,
        requests: Mapping[str, DeleteRequest],
        run_locally: Callable[[Principal, DeleteRequest], T],
        decode_result: Callable[[list[Any]], T],
    ) -> dict[str, T]:
        def call_remote(peer: PeerConnection) -> T:
            content = to_dict(requests[peer.site_id])
            response = peer.send_request("site", route, content=content, extra_timeout=_TIMEOUT_SECONDS)
            return decode_result(response["result"])

        def call_local() -> T:
            return run_locally(principal, requests[self._peers.local_site_id])

        return self._peers.call_sites(principal, requests, call_remote, call_local).require_all()


def _build_site_requests(
    request: DeleteRequest, states: Mapping[str, SiteState], checks: Mapping[str, DeleteCheck]
) -> dict[str, DeleteRequest]:
    """Return each site's request, with the time range of its matching tuples, wherever they are stored.

    The ranges of a retired site go to every site, so that each roll-up reads them from some log.
    """
    ranges = [epoch_bounds for check in checks.values() for epoch_bounds in check.epoch_bounds]
    epochs_by_site = {site: {*state.epochs, *state.imported_epochs} for site, state in states.items()}
    active_epochs = set[int]().union(*epochs_by_site.values())
    requests = {}
    for site, epochs in epochs_by_site.items():
        time_range = merge_bounds(bounds for epoch, *bounds in ranges if epoch in epochs or epoch not in active_epochs)
        requests[site] = replace(request, checked_until=checks[site].checked_until, time_range=time_range)
    return requests
