"""The servlet's Prometheus counters and histograms. Label values come from the code, never from a request."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_SYNC_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)


class CommitCounters(Collector):
    """Plain numbers, because the library's metrics would add a tenth to the CPU time of a single insert."""

    def __init__(self) -> None:
        self.vector_count = self.tuple_count = 0
        self._sync_counts = [0] * (len(_SYNC_BUCKETS) + 1)
        self._sync_seconds = 0.0

    def record_sync(self, seconds: float) -> None:
        self._sync_counts[bisect_left(_SYNC_BUCKETS, seconds)] += 1
        self._sync_seconds += seconds

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("rgma_inserted_vectors", "Vectors stored, not counting retries.", self.vector_count)
        yield CounterMetricFamily("rgma_inserted_tuples", "Tuples stored, not counting retries.", self.tuple_count)
        buckets = list(zip([*map(str, _SYNC_BUCKETS), "+Inf"], accumulate(self._sync_counts), strict=True))
        yield HistogramMetricFamily(
            "rgma_sync_seconds", "The duration of a group commit's sync.", buckets, self._sync_seconds
        )


class Counters:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.commits = CommitCounters()
        self.registry.register(self.commits)
        create_counter = partial(Counter, registry=self.registry)
        self.queries = create_counter("rgma_queries", "Queries and statements received.", ["type"])
        self.errors = create_counter("rgma_errors", "Requests rejected or failed.", ["code"])
        self.null_samples = create_counter("rgma_null_samples", "NaNs and infinities from Prometheus.")
        self.dropped_points = create_counter("rgma_dropped_points", "Agents' points that were not stored.")
        for query_type in ("latest", "history", "continuous", "statement"):
            self.queries.labels(query_type)
