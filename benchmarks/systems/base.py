"""The interfaces that system drivers implement for the workloads."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import pyarrow
import requests

from benchmarks.dataset import TABLE, Row
from benchmarks.job_records import JobRecord
from benchmarks.processes import LOOPBACK, find_free_port, find_program, is_listening, run_server
from benchmarks.result_checks import ResultRow, compute_site_totals
from benchmarks.shapes import Shape, ShapedRow


class System(ABC):
    """A server with one empty table, and a client connected to it."""

    program: ClassVar[str]
    debian_package: ClassVar[str]
    syncs_before_reply: ClassVar[bool]
    description: ClassVar[str]  # The client and configuration, for the report.
    max_tuple_count: ClassVar[int | None] = None  # Keeps a slow system from dominating the run time.

    def __init__(self, directory: Path, cleanup: ExitStack, settings: dict[str, str]) -> None:
        self.settings = settings
        self.directory = directory
        self.cleanup = cleanup
        self.port = find_free_port()

    @classmethod
    @contextmanager
    def run_temporary(cls, **settings: str) -> Iterator[Self]:
        """Start the system in a temporary directory. Stop it and delete the directory when the `with` block exits."""
        with TemporaryDirectory(prefix="rgma-benchmark-") as directory, ExitStack() as cleanup:
            system = cls(Path(directory), cleanup, settings)
            system.start()
            os.sync()  # Flush the previous system's dirty pages before timing this one.
            yield system

    def launch_server(self, *arguments: str, is_ready: Callable[[], bool] | None = None, **popen_options: Any) -> None:
        command = [find_program(self.program) or self.program, *arguments]
        is_ready = is_ready or (lambda: is_listening(self.port))
        self.pid = self.cleanup.enter_context(run_server(command, self.directory, is_ready, **popen_options))

    def open_http_session(self) -> requests.Session:
        session = self.cleanup.enter_context(requests.Session())
        session.trust_env = False  # Proxy lookup slows each request and is unnecessary on loopback.
        session.verify = self.settings.get("ca_file", True)
        return session

    @abstractmethod
    def start(self) -> None:
        """Launch the server, connect, and create the table."""

    @abstractmethod
    def get_version(self) -> str: ...

    @abstractmethod
    def insert(self, vector: list[Row]) -> None:
        """Encode and send `vector`, timestamped with the time of the call, and wait for the response."""

    @abstractmethod
    def query_site_totals(self) -> Sequence[ResultRow]:
        """Return site, count(*) and sum(load1) for each site, over all stored tuples."""

    def connect_publisher(self) -> None:  # noqa: B027
        """Open a new connection in a forked process, instead of sharing the parent's."""

    def finish_inserts(self, count: int, tables: Sequence[str] = (TABLE,)) -> None:  # noqa: B027
        """Run any step after the last response that counts towards the insert time. Only R-GMA has one."""

    def wait_until_visible(self, count: int) -> None:  # noqa: B027
        """Wait until `count` tuples are visible to queries. Not timed."""

    def optimize_for_reads(self) -> None:  # noqa: B027
        """Run the maintenance that speeds up reads, such as indexing or compaction. Not timed."""


class RelationalSystem(System):
    """A system that accepts Arrow tables and INSERT statements."""

    @abstractmethod
    def insert_arrow(self, table: pyarrow.Table) -> None: ...

    @abstractmethod
    def insert_sql(self, statements: list[str]) -> None:
        """Execute `statements` in one transaction."""


class MultiSchemaSystem(System):
    """A system that supports the dataset variants in `benchmarks.shapes`, and concurrent publishers."""

    @abstractmethod
    def create_tables(self, shape: Shape) -> None: ...

    @abstractmethod
    def insert_into(self, shape: Shape, table: str, vector: list[ShapedRow]) -> None: ...

    @abstractmethod
    def query_site_totals(self, table: str = TABLE) -> Sequence[ResultRow]: ...

    @abstractmethod
    def select_all(self, table: str = TABLE) -> Iterator[ResultRow]: ...


class JobRecordSystem(System):
    """A system that stores the dataset in `benchmarks.job_records`."""

    def create_job_table(self) -> None:
        """Create the table, if the system needs a schema."""

    @abstractmethod
    def insert_jobs(self, vector: list[JobRecord]) -> None: ...

    @abstractmethod
    def query_job_totals(self, count: int) -> Sequence[ResultRow]:
        """Return site, count(*) and sum(wall_seconds) for each site, once `count` records are visible."""


class HttpSystem(System):
    """A system that accepts tuples over HTTP. All such drivers use `http.client`, so client overhead is equal."""

    url: str
    _http: HTTPConnection | None = None

    @abstractmethod
    def count_values(self, table: str, column: str) -> int:
        """Return the number of stored tuples of `table` that have a value in `column`."""

    @abstractmethod
    def insert_over_http(self, vector: list[Row]) -> None:
        """Like `insert`, but through `send_post`."""

    def send_post(self, target: str, body: bytes, headers: dict[str, str]) -> None:
        self._http = self._http or self.cleanup.enter_context(closing(HTTPConnection(LOOPBACK, self.port)))
        self._http.request("POST", target, body, headers)
        response = self._http.getresponse()
        response_body = response.read()
        if response.status >= 300:
            raise ConnectionError(f"HTTP status {response.status}: {response_body!r}")


class QueryableSystem(System):
    """A system that supports latest and history queries."""

    @abstractmethod
    def query_latest(self) -> Sequence[ResultRow]:
        """Return the user-defined columns of each host's newest tuple."""

    @abstractmethod
    def query_host_history(self, site: str, host: str) -> Sequence[ResultRow]:
        """Return the timestamp, in the system's native format, and the four values of each tuple of `host`."""

    def get_history_bytes(self) -> int:
        """Return the disk usage of the tuples in bytes, excluding logs that are eventually truncated."""
        return get_directory_size(self.directory / "data")


class StreamingSystem(System):
    """A system that can replay the inserted tuples in order."""

    replay_batch_size: ClassVar[int] = 10_000

    @abstractmethod
    def replay(self, count: int) -> Iterator[Sequence[ResultRow]]:
        """Yield the first `count` tuples in batches, as typed rows of the user-defined columns."""


class MessageBroker(StreamingSystem):
    """A streaming system without queries. Its contents are verified by replaying them."""

    @abstractmethod
    def count_messages(self) -> int: ...

    def query_site_totals(self) -> Sequence[ResultRow]:
        return compute_site_totals(chain.from_iterable(self.replay(self.count_messages())))


def get_directory_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
