"""Many open streams on raw sockets, served by one epoll loop."""

import random
import select
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

import msgspec

import rgma
from benchmarks.processes import TIMEOUT_SECONDS, wait_until
from benchmarks.result_checks import IncorrectResultError, check_count
from benchmarks.small_requests.connection import Connection
from benchmarks.small_requests.messages import build_api_request
from benchmarks.systems.servlet import Servlet

# As in the Python and C clients: the wait of a pop, and of one that follows an empty pop.
_POP_WAIT_SECONDS, _IDLE_POP_WAIT_SECONDS = 20, 1200


class _Frame(msgspec.Struct):
    cursor: str = ""
    rows: list[msgspec.Raw] = []
    error: object = None


_decode_frame = msgspec.json.Decoder(_Frame).decode


class Stream(Connection, ABC):
    row_count = 0

    @abstractmethod
    def __init__(self, servlet: Servlet, sql: str) -> None:
        super().__init__(servlet.port)

    @abstractmethod
    def receive_frames(self) -> None:
        """Read from the socket once, and add to `row_count`."""

    def request_rows(self) -> None:
        """Send the next request, if this kind of stream needs one."""

    def _count_rows(self, encoded_frame: bytes) -> _Frame:
        frame = _decode_frame(encoded_frame)
        if frame.error:
            raise IncorrectResultError(f"the stream ended with {frame.error}")
        self.row_count += len(frame.rows)
        return frame


class QueryStream(Stream):
    """A continuous `POST /v1/query`."""

    def __init__(self, servlet: Servlet, sql: str) -> None:
        super().__init__(servlet, sql)
        self.socket.sendall(build_api_request(servlet, "query", {"type": "continuous", "sql": sql}).encode())
        while not self.body:
            self.receive_available()

    def receive_frames(self) -> None:
        is_complete = self.receive_available()
        *frames, self.body = self.body.split(b"\n")
        for frame in frames:
            self._count_rows(frame)
        if is_complete:
            raise IncorrectResultError("the servlet ended a continuous query")


class PopStream(Stream):
    """A consumer that long-polls."""

    def __init__(self, servlet: Servlet, sql: str) -> None:
        super().__init__(servlet, sql)
        consumer = self.call_api(build_api_request(servlet, "consumers", {"sql": sql}))
        self._servlet, self._path = servlet, f"consumers/{consumer['id']}/pop"
        self._next_cursor: str | None = consumer["cursor"]  # None while a pop is pending.
        # It starts at a random point of an idle pop, so that even a short measurement has its share of renewals.
        self._wait_seconds = random.Random(consumer["id"]).uniform(0, _IDLE_POP_WAIT_SECONDS)
        self._is_idle = True
        self.request_rows()

    def receive_frames(self) -> None:
        if self.receive_available():
            frame = self._count_rows(self.body)
            self._next_cursor, self._is_idle = frame.cursor, not frame.rows
            self._wait_seconds = _IDLE_POP_WAIT_SECONDS if self._is_idle else _POP_WAIT_SECONDS

    def request_rows(self) -> None:
        if self._next_cursor:
            path = f"{self._path}?keep_alive=true" if self._is_idle else self._path
            content = {"cursor": self._next_cursor, "wait": self._wait_seconds}
            self.socket.sendall(build_api_request(self._servlet, path, content).encode())
            self._next_cursor = None


class StreamGroup:
    """Streams that each receive exactly one row of every insert. It is closed with `servlet`."""

    def __init__(self, servlet: Servlet) -> None:
        self._servlet = servlet
        self._epoll = servlet.cleanup.enter_context(select.epoll())
        self._streams: dict[int, Stream] = {}
        self._insert_count = 0

    def open_streams(self, stream_type: type[Stream], queries: Iterable[str]) -> None:
        # The status for a token that owns no instances omits the producers and consumers, so it is small.
        token = self._servlet.grid.create_token("observer")["token"]
        observer = self._servlet.cleanup.enter_context(rgma.connect(self._servlet.url, token=token))
        for sql in queries:
            stream = stream_type(self._servlet, sql)
            self._servlet.cleanup.callback(stream.close)
            self._streams[stream.fileno()] = stream
            self._epoll.register(stream, select.EPOLLIN)
            self._poll_streams(0)

        def are_all_open() -> bool:
            self._poll_streams(0)
            return bool(observer.status()["open_streams"] == len(self._streams))

        wait_until(are_all_open, "the streams to open")

    def serve_streams(self, seconds: float) -> None:
        """Read empty frames and renew expired pops for `seconds`."""
        deadline = time.monotonic() + seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            self._poll_streams(remaining_seconds)

    def time_delivery(self, connection: Connection, insert: bytes) -> float:
        """Send the request `insert` on `connection`, and return the seconds until every stream has its row."""
        self._insert_count += 1
        pending = set(self._streams)
        start_time = time.perf_counter()
        connection.socket.sendall(insert)
        while pending:
            if time.perf_counter() - start_time > TIMEOUT_SECONDS:
                raise TimeoutError(f"{len(pending):,} streams received no row within {TIMEOUT_SECONDS} s")
            for descriptor, _ in self._epoll.poll(1, len(self._streams)):
                stream = self._streams[descriptor]
                stream.receive_frames()
                if stream.row_count < self._insert_count:
                    stream.request_rows()
                else:
                    pending.discard(descriptor)
        seconds = time.perf_counter() - start_time
        connection.receive_response()
        for stream in self._streams.values():
            check_count(stream.row_count, self._insert_count)
            stream.request_rows()
        return seconds

    def _poll_streams(self, timeout: float) -> None:
        for descriptor, _ in self._epoll.poll(timeout):
            self._streams[descriptor].receive_frames()
            self._streams[descriptor].request_rows()
