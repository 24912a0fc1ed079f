"""Runs a closed-loop client against a server, and checks that the server stored what it acknowledged."""

import os
import signal
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from benchmarks.dataset import HOST_COUNT
from benchmarks.result_checks import check_count_between
from benchmarks.small_requests.usage import UsageMonitor
from benchmarks.systems.base import HttpSystem
from benchmarks.systems.servlet import Servlet

_WARM_UP_STEP_SECONDS = 1
_MAX_WARM_UP_STEPS = 20

# The number of values that each request adds, by table and column.
ValueCounts = Mapping[tuple[str, str], int]


@dataclass(frozen=True)
class ClientResult:
    """`start_time` and `end_time` are Unix times. `max_in_flight` bounds the requests abandoned at `end_time`."""

    request_count: int
    start_time: float
    end_time: float
    p99_seconds: float
    max_in_flight: int = 0
    interval_rates: Sequence[float] = ()
    query_count: int = 0


# Sends requests for the given number of seconds, and raises if any fails.
Client = Callable[[int], ClientResult]


@dataclass(frozen=True)
class LoadResult:
    rounds: Sequence[ClientResult]
    seconds: float
    cpu_seconds: float
    peak_rss_bytes: int

    @property
    def request_count(self) -> int:
        return sum(result.request_count for result in self.rounds)

    @property
    def rate(self) -> float:
        return self.request_count / self.seconds


def compute_p99(samples: Sequence[float]) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[-1]


def measure_loads(
    clients: Mapping[HttpSystem, Client], value_counts: ValueCounts, round_seconds: Sequence[int]
) -> list[LoadResult]:
    """Measure the systems in alternating rounds, so that a change in the machine's speed affects all of them.

    A system is suspended outside its rounds, so its background work counts against itself.
    """
    with ExitStack() as exit_stack:
        for system in clients:
            os.kill(system.pid, signal.SIGSTOP)
            exit_stack.callback(os.kill, system.pid, signal.SIGCONT)
        measurements = [_run_rounds(system, client, value_counts, round_seconds) for system, client in clients.items()]
        for measurement in measurements:
            exit_stack.callback(measurement.close)
        *_, results = zip(*measurements, strict=True)
    return [result for result in results if result]


def _run_rounds(
    system: HttpSystem, client: Client, value_counts: ValueCounts, round_seconds: Sequence[int]
) -> Generator[LoadResult | None]:
    """Yield None after the warm-up and after each round but the last, and then the result."""
    with _resume_system(system):
        warm_ups = _run_warm_up(client)
        check_stored(system, value_counts, warm_ups)
    rounds: list[ClientResult] = []
    with UsageMonitor(system.pid) as usage:
        for seconds in round_seconds:
            yield None
            with _resume_system(system):
                rounds.append(client(seconds))
                # R-GMA acknowledges from its log. Its count is timed, so that a backlog in its store lowers the rate.
                if isinstance(system, Servlet) and len(rounds) == len(round_seconds):
                    check_stored(system, value_counts, warm_ups + rounds)
                    rounds[-1] = replace(rounds[-1], end_time=time.time())
    if not isinstance(system, Servlet):
        with _resume_system(system):
            check_stored(system, value_counts, warm_ups + rounds)
    total_seconds = sum(result.end_time - result.start_time for result in rounds)
    yield LoadResult(rounds, total_seconds, usage.cpu_seconds, usage.peak_rss_bytes)


@contextmanager
def _resume_system(system: HttpSystem) -> Iterator[None]:
    os.kill(system.pid, signal.SIGCONT)
    yield
    os.kill(system.pid, signal.SIGSTOP)


def _run_warm_up(client: Client) -> list[ClientResult]:
    """Run `client` until every host has sent a request, so that the creation of series is not timed."""
    results: list[ClientResult] = []
    while len(results) < _MAX_WARM_UP_STEPS and sum(result.request_count for result in results) < HOST_COUNT:
        results.append(client(_WARM_UP_STEP_SECONDS))
    return results


def check_stored(system: HttpSystem, value_counts: ValueCounts, results: Sequence[ClientResult]) -> None:
    min_requests = sum(result.request_count for result in results)
    max_requests = min_requests + sum(result.max_in_flight for result in results)
    for (table, column), count in value_counts.items():
        check_count_between(system.count_values(table, column), min_requests * count, max_requests * count)
