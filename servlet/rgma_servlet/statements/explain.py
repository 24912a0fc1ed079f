"""EXPLAIN: lists the sources that a query would read or skip, with the reason for each."""

import re
from collections.abc import Iterator
from copy import replace

import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.api_types import QueryRequest
from rgma_servlet.auth.principal import MONITOR, Principal
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.query.compiler import QueryCompiler
from rgma_servlet.query.distributed.executor import DistributedQueryExecutor
from rgma_servlet.query.distributed.mediator import ExplainRow
from rgma_servlet.query.frames import Frame, create_single_frame_result
from rgma_servlet.schema.authorization import AuthorizedTable
from rgma_servlet.streaming.consumers import ConsumerService

# What the SQL scanner skips. A regular expression avoids scanning every query in full just to read its first keyword.
_WHITESPACE_OR_COMMENT = r"(?:[\s\ufeff]|--[^\n]*+|/\*(?s:.*?)\*/)"
_EXPLAIN_PATTERN = re.compile(
    rf"{_WHITESPACE_OR_COMMENT}*+EXPLAIN\b(?:{_WHITESPACE_OR_COMMENT}++(LATEST|HISTORY|CONTINUOUS)\b)?", re.IGNORECASE
)
_COLUMN_NAMES = ("table", "site", "archiver", "chosen", "reason", "runs")
_SCHEMA = pa.schema([(name, pa.bool_() if name == "chosen" else pa.string()) for name in _COLUMN_NAMES])

type Row = dict[str, object]


def is_explain(sql: str) -> bool:
    return _EXPLAIN_PATTERN.match(sql) is not None


class ExplainService:
    def __init__(
        self,
        peers: PeerClient,
        coverage: Coverage,
        compiler: QueryCompiler,
        distributed_executor: DistributedQueryExecutor,
        consumer_service: ConsumerService,
    ) -> None:
        self._peers = peers
        self._coverage = coverage
        self._compiler = compiler
        self._distributed_executor = distributed_executor
        self._consumer_service = consumer_service

    def explain_query(self, principal: Principal, request: QueryRequest) -> Iterator[Frame] | None:
        """Return the plan as a result, or None if the SQL is not `EXPLAIN [type] SELECT ...`."""
        if not (prefix_match := _EXPLAIN_PATTERN.match(request.sql)):
            return None
        query_type = (prefix_match[1] or request.type).lower()
        request = replace(request, type=query_type, sql=request.sql[prefix_match.end() :])
        explain = self._explain_continuous if query_type == "continuous" else self._explain_one_time
        rows = explain(principal, request)
        return create_single_frame_result(pa.RecordBatch.from_pylist(rows, _SCHEMA), [])

    def _explain_one_time(self, principal: Principal, request: QueryRequest) -> list[Row]:
        query, rows = self._compiler.bind_query(principal, request), []
        for table_scan, plan in self._distributed_executor.plan_query(query).table_plans:
            pushdown_sources = [
                (source_scan.site, source_scan.archiver.name if source_scan.archiver else None)
                for source_scan in plan.source_scans
                if not source_scan.needs_merge
            ]
            explain_rows = [
                *plan.explain_rows,
                *(ExplainRow(site, None, True, str(error)) for site, error in plan.failures.items()),
            ]
            sql_by_source = dict.fromkeys(pushdown_sources, table_scan.pushdown.sql)
            rows += self._format_rows(principal, table_scan.authorized_table, explain_rows, sql_by_source)
        return rows

    def _explain_continuous(self, principal: Principal, request: QueryRequest) -> list[Row]:
        query, authorized_table = self._consumer_service.parse_query(principal, request.sql, request.params)
        chosen_sites = self._coverage.find_sites(authorized_table.log.table, query.region)
        skipped_sites = filter(self._peers.is_active, self._peers.replica.sites.keys() - {*chosen_sites})
        explain_rows = [ExplainRow(site, None, True, "its coverage may match the query") for site in chosen_sites]
        explain_rows += [
            ExplainRow(site, None, False, "its coverage cannot match the query so far") for site in skipped_sites
        ]
        return self._format_rows(
            principal, authorized_table, explain_rows, {(site, None): query.text for site in chosen_sites}
        )

    def _format_rows(
        self,
        principal: Principal,
        authorized_table: AuthorizedTable,
        explain_rows: list[ExplainRow],
        sql_by_source: dict[tuple[str, str | None], str],
    ) -> list[Row]:
        table = authorized_table.table
        if table.row_rule and not principal.has_role(MONITOR):
            reason = f"{principal.name} may read only some rows of {table.name}, and a plan would reveal others"
            raise PermanentError(ErrorCode.FORBIDDEN, reason)
        rows: list[Row] = [
            {
                "table": table.name,
                "site": self._peers.get_site_name(site),
                "archiver": archiver,
                "chosen": is_chosen,
                "reason": reason,
                "runs": sql_by_source.get((site, archiver)) if is_chosen else None,
            }
            for site, archiver, is_chosen, reason in explain_rows
        ]
        return sorted(rows, key=lambda row: (not row["chosen"], row["site"]))
