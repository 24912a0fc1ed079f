"""Opens explicit producers without the library, whose heartbeat thread would compete with the benchmark's client."""

import os
from collections.abc import Iterable
from contextlib import closing

from benchmarks.dataset import TABLE
from benchmarks.small_requests.connection import Connection
from benchmarks.small_requests.messages import build_api_request
from benchmarks.systems.servlet import Servlet


def open_producers(servlet: Servlet, predicates: Iterable[str]) -> list[str]:
    """Open one producer per predicate, declare TABLE with it, and return the producers' paths."""
    paths = []
    with closing(Connection(servlet.port)) as connection:
        for predicate in predicates:
            producer = connection.call_api(build_api_request(servlet, f"producers/{os.urandom(8).hex()}", {}, "PUT"))
            path = f"producers/{producer['id']}"
            connection.call_api(build_api_request(servlet, f"{path}/tables/{TABLE}", {"predicate": predicate}, "PUT"))
            paths.append(path)
    return paths
