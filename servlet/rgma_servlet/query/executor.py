"""The interface that the local and the distributed query executor implement."""

from collections.abc import Iterator, Mapping
from threading import Event
from typing import Protocol

import pyarrow as pa

from rgma_servlet.query.compiler import BoundQuery
from rgma_servlet.query.results import BatchConverter


class BatchConsumer[T](Protocol):
    def __call__(
        self, batches: Iterator[pa.RecordBatch], fields: Mapping[str, object], convert_batch: BatchConverter = ...
    ) -> T:
        """Take the result's `batches`, which are valid only during the call, and the `fields` of its first frame.

        `convert_batch` replaces `to_result_batch`.
        """


class QueryExecutor(Protocol):
    def execute_query[T](self, query: BoundQuery, cancel_event: Event, consume_batches: BatchConsumer[T]) -> T:
        """Run `query` under `max_query_time` and return the result of `consume_batches`.

        Setting `cancel_event` interrupts the query.
        """
