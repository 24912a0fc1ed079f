"""Serves the query fragments that other sites request."""

from collections.abc import Iterator
from functools import partial
from threading import Event

import pyarrow as pa

from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.rpc_messages import (
    FragmentRequest,
)
from rgma_servlet.query.compiler import QueryCompiler
from rgma_servlet.query.frames import Frame, mark_unconverted
from rgma_servlet.query.local_fragment import FragmentExecutor
from rgma_servlet.query.results import ResultService
from rgma_servlet.query.worker_pool import QueryWorkerPool
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.store.segment_store import Store


class FragmentService:
    def __init__(
        self,
        fragment_executor: FragmentExecutor,
        authorizer: Authorizer,
        compiler: QueryCompiler,
        result_service: ResultService,
        store: Store,
        max_queries: int,
    ) -> None:
        self._fragment_executor = fragment_executor
        self._authorizer = authorizer
        self._compiler = compiler
        self._result_service = result_service
        self._store = store
        # Not the pool of users' queries: with a shared pool, two saturated sites would deadlock.
        self._worker_pool = QueryWorkerPool(max_queries)

    def execute_fragment(self, principal: Principal, request: FragmentRequest) -> Iterator[Frame | None]:
        """Yield None once a second while the fragment runs, and then its frames. The rows keep DuckDB's types."""
        frames = yield from self._worker_pool.run_task(partial(self._run_fragment, principal, request))
        yield from frames

    def _run_fragment(self, principal: Principal, request: FragmentRequest, cancel_event: Event) -> Iterator[Frame]:
        fragment = self._fragment_executor.prepare_fragment(principal, request)
        authorized_table = self._authorizer.authorize_select(principal, request.table)
        if request.sql:
            stored_columns = self._compiler.compile_query(principal, request.sql, None)[0].stored_columns
        else:
            stored_columns = frozenset(column.name.lower() for column in authorized_table.log.table.published_columns)

        def create_frames(batches: Iterator[pa.RecordBatch]) -> Iterator[Frame]:
            fields = {"warnings": fragment.warnings}
            return self._result_service.create_frames(principal, [authorized_table], batches, fields, mark_unconverted)

        return self._store.read_query(fragment.build_select, stored_columns, cancel_event, create_frames)
