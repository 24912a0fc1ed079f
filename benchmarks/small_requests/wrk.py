"""A client that sends pre-formatted requests with wrk."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.result_checks import IncorrectResultError
from benchmarks.small_requests.load import Client, ClientResult
from benchmarks.small_requests.messages import MICROSECONDS_PLACEHOLDER, Request
from benchmarks.systems.base import HttpSystem

INTERVAL_SECONDS = 10
_RESPONSE_TIMEOUT_SECONDS = 30
_SCRIPT = Path(__file__).with_name("replay.lua")


def create_wrk_client(system: HttpSystem, requests: Sequence[Request], connection_count: int) -> Client:
    """Return a client that sends `requests` in rotation, and compresses them if they have Content-Encoding."""
    templates_path = system.directory / "requests.bin"
    with templates_path.open("wb") as file:
        for request in requests:
            head = request.encode_head()
            file.write(b"%d %d\n%b%b" % (len(head), len(request.body), head, request.body))
    encoding = requests[0].headers.get("Content-Encoding", "identity")
    sent_count = 0

    def run_wrk(seconds: int) -> ClientResult:
        nonlocal sent_count
        command = [
            *f"wrk -t 1 -c {connection_count} -d {seconds} --timeout {_RESPONSE_TIMEOUT_SECONDS}".split(),
            *("--script", _SCRIPT, system.url, "--"),
            *(templates_path, sent_count, MICROSECONDS_PLACEHOLDER, INTERVAL_SECONDS, encoding),
        ]
        output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout
        result = parse_summary(output.splitlines()[-1], connection_count, seconds)
        sent_count += result.request_count
        return result

    return run_wrk


def parse_summary(line: bytes, connection_count: int, seconds: int) -> ClientResult:
    """Parse the last line that replay.lua prints. Its times are in microseconds."""
    summary = json.loads(line)
    if summary["status_errors"] or summary["socket_errors"]:
        raise IncorrectResultError(
            f"wrk got {summary['status_errors']:,} error responses and {summary['socket_errors']:,} socket errors"
        )
    interval_counts = [summary["interval_counts"].get(str(index), 0) for index in range(seconds // INTERVAL_SECONDS)]
    return ClientResult(
        request_count=summary["requests"],
        start_time=(summary["end"] - summary["duration"]) / 1e6,
        end_time=summary["end"] / 1e6,
        p99_seconds=summary["p99"] / 1e6,
        max_in_flight=connection_count,
        interval_rates=[count / INTERVAL_SECONDS for count in interval_counts],
    )
