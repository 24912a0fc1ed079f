"""The entry point for latest and history queries."""

from collections.abc import Iterator
from functools import partial
from threading import Event

import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.api_types import QueryRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.query.compiler import BoundQuery, QueryCompiler
from rgma_servlet.query.distributed.mediator import Mediator
from rgma_servlet.query.executor import QueryExecutor
from rgma_servlet.query.frames import Frame
from rgma_servlet.query.results import ResultService
from rgma_servlet.query.worker_pool import QueryWorkerPool


class QueryService:
    def __init__(
        self,
        compiler: QueryCompiler,
        mediator: Mediator,
        local_executor: QueryExecutor,
        distributed_executor: QueryExecutor,
        result_service: ResultService,
        max_queries: int,
    ) -> None:
        self._compiler = compiler
        self._mediator = mediator
        self._local_executor = local_executor
        self._distributed_executor = distributed_executor
        self._result_service = result_service
        self._worker_pool = QueryWorkerPool(max_queries)

    def execute_query(self, principal: Principal, request: QueryRequest) -> Iterator[Frame | None]:
        """Yield None once a second while the query runs, and then the frames of its result.

        Raises `TemporaryError` (`busy`) if `max_queries` queries are running.
        """
        if request.cursor is not None or request.snapshot:
            raise PermanentError(ErrorCode.BAD_REQUEST, "cursor and snapshot are valid only for continuous queries")
        frames = yield from self._worker_pool.run_task(partial(self._run_query, principal, request))
        yield from frames

    def get_result_schema(self, principal: Principal, request: QueryRequest) -> pa.Schema:
        return self._compiler.get_result_schema(principal, request.sql, request.params)

    def _run_query(self, principal: Principal, request: QueryRequest, cancel_event: Event) -> Iterator[Frame]:
        query = self._compiler.bind_query(principal, request)
        create_frames = partial(self._result_service.create_frames, principal, query.authorized_tables)
        return self._choose_executor(query).execute_query(query, cancel_event, create_frames)

    def _choose_executor(self, query: BoundQuery) -> QueryExecutor:
        # Chosen per query, because a site can join a grid while it runs.
        return (
            self._distributed_executor if self._mediator.requires_distributed_execution(query) else self._local_executor
        )
