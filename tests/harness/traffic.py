"""Background publishers and consumers that write an audit log while a test injects faults into their servlet."""

import itertools
import random
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import rgma
from tests.harness.audit_log import AuditLog, Stream, Vector, Violation
from tests.harness.load import COLUMNS, COLUMNS_WITH_TIMESTAMP, connect_with_load_table, open_declared_producer
from tests.harness.servlets import wait_until
from tests.harness.spanning_traffic import HttpPublisher, send_statements

SELECT_ROWS = "SELECT host, v FROM load"
_TIMEOUT_SECONDS = 60
_BASE_TIMESTAMP = 1e9
# A publisher switches to a new key after this many tuples, so that a loss of old keys from latest is detectable.
_TUPLES_PER_HOST = 40


class TrafficHaltedError(Exception):
    """The run cannot continue. The audit log has the reason."""


class SiteConnections(NamedTuple):
    retrying: rgma.Grid
    # Raises the first temporary error instead of retrying.
    fail_fast: rgma.Grid


class Traffic:
    """Publishers, consumers and queries on threads. As a context manager, it asserts no violations on exit.

    With `abandon_inserts`, some failed inserts are never retried. The servlet must then restart between
    `stop_publishing` and `collect_results`, or it might store one of them after the consumers have finished.
    With `span_tables`, there are also publishers of small requests, most of which write to two tables.
    """

    # The maximum pause between a publisher's vectors.
    _max_pause_seconds = 0.02

    def __init__(self, servlet, url=None, seed=0, abandon_inserts=False, span_tables=False):
        self.audit_log = AuditLog()
        self.retry_count = 0
        self._sites = self._connect_sites(servlet, url)
        self.grid = connect_with_load_table(servlet, url=url, retry_for=_TIMEOUT_SECONDS)
        self._rng = random.Random(seed)
        self._abandon_inserts = abandon_inserts
        self._newest_by_kind = {}
        self._stop_event, self._close_event = threading.Event(), threading.Event()
        # The last tuple of each site, at which the consumers stop.
        self._end_markers = {site: (f"end {site}", 0) for site in self._sites}
        self._publishers = self._create_publishers()
        self._spans_tables = span_tables
        self._consumers = self._create_consumers()
        if span_tables:
            self._publishers += self._create_spanning_publishers(self._list_urls(servlet, url), servlet.token)
        for thread in self._consumers + self._publishers:
            thread.start()

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        try:
            if not exception_type:
                self.stop_publishing()
                self.collect_results()
                assert self.audit_log.find_violations() == []
        finally:
            self.close()

    def add_workload(self, name, run_operation):
        """Call `run_operation` with a random generator repeatedly, until `stop_publishing`."""

        def run_workload(rng):
            while not self._stop_event.wait(rng.random() * self._max_pause_seconds):
                run_operation(rng)

        self._publishers.append(thread := self._create_thread(name, run_workload))
        thread.start()

    def wait_for_progress(self, vector_count=3):
        """Wait until `vector_count` more vectors have been sent, and a consumer has received a new tuple."""
        delivered = self.audit_log.streams["committing"].delivered
        target_count, delivered_count = len(self.audit_log.vectors) + vector_count, len(delivered)
        self.wait_until(lambda: len(self.audit_log.vectors) >= target_count and len(delivered) > delivered_count)

    def wait_for_publisher(self, name):
        """Wait until the publisher `name` has started another vector."""
        vectors = self.audit_log.vectors
        start = len(vectors)
        self.wait_until(lambda: any(vector.publisher == name for vector in vectors[start:]))

    def wait_for_vectors(self, vector_count):
        target_count = len(self.audit_log.vectors) + vector_count
        self.wait_until(lambda: len(self.audit_log.vectors) >= target_count)

    def wait_until(self, condition):
        """Return the first truthy value of `condition`. Raises `TrafficHaltedError` on a violation or a timeout."""
        try:
            value = wait_until(lambda: self.audit_log.recorded_violations or condition(), _TIMEOUT_SECONDS)
        except AssertionError:
            self._record_violation("failed", "the traffic", f"no progress in {_TIMEOUT_SECONDS} s")
        if self.audit_log.recorded_violations:
            raise TrafficHaltedError(*map(str, self.audit_log.recorded_violations))
        return value

    def stop_publishing(self):
        self._stop_event.set()
        self.wait_until(lambda: not any(thread.is_alive() for thread in self._publishers))

    def collect_results(self):
        for site, end_marker in self._end_markers.items():
            self.audit_log.vectors.append(Vector(end_marker[0], "full", [end_marker], True, site))
            producer = open_declared_producer(self._sites[site].retrying)
            producer.insert("load", [(*end_marker, _BASE_TIMESTAMP)], columns=COLUMNS_WITH_TIMESTAMP)
        self._wait_for_consumers()
        self.audit_log.history = list(map(tuple, self.grid.history(SELECT_ROWS)))
        self.audit_log.latest = list(map(tuple, self.grid.latest(SELECT_ROWS)))
        if self._spans_tables:
            self.audit_log.mirror = list(map(tuple, self.grid.history("SELECT host, v FROM mirror")))

    def close(self):
        self._stop_event.set()
        self._close_event.set()

    def _record_violation(self, kind, location, detail):
        self.audit_log.recorded_violations.append(Violation(kind, location, detail))

    def _wait_for_consumers(self):
        """Wait for the consumers to finish. The timeout restarts on any progress, because one may lag far behind."""

        def get_progress():
            delivered_counts = [len(stream.delivered) for stream in self.audit_log.streams.values()]
            return [thread.is_alive() for thread in self._consumers], delivered_counts

        while any((before := get_progress())[0]):
            self.wait_until(lambda: get_progress() != before)

    def _connect_sites(self, servlet, url):
        return {"": self._open_connections(servlet, url)}

    def _list_urls(self, servlet, url):
        return [url or servlet.url]

    @staticmethod
    def _open_connections(servlet, url):
        return SiteConnections(servlet.connect(url, retry_for=_TIMEOUT_SECONDS), servlet.connect(url, retry_for=0))

    def _create_publishers(self):
        retrying, fail_fast = self._sites[""]
        return [
            *(self._create_publisher("", retrying, kind, kind) for kind in ("full", "history", "latest", "resilient")),
            *(self._create_publisher("", fail_fast, kind, f"fail-fast {kind}") for kind in ("full", "resilient")),
            self._create_thread("queries", self._run_queries, fail_fast),
        ]

    def _create_consumers(self):
        grids = itertools.cycle(connections.retrying for connections in self._sites.values())
        return [
            self._create_consumer("committing", next(grids), self._consume_with_commits),
            self._create_consumer("own cursor", next(grids), self._consume_with_stored_cursor),
            self._create_consumer("filtered", next(grids), self._consume_filtered, lambda row: row[1] % 3 == 0),
        ]

    def _create_thread(self, name, function, *arguments):
        def run_and_record_errors(rng):
            try:
                function(rng, *arguments)
            except Exception as error:
                self._record_violation("failed", name, repr(error))

        return threading.Thread(target=run_and_record_errors, args=[random.Random(self._rng.random())], daemon=True)

    def _create_publisher(self, site, grid, kind, name):
        is_fail_fast = grid is self._sites[site].fail_fast
        producer = open_declared_producer(grid, kind=kind)
        insert = partial(self._insert_with_retries, producer, is_fail_fast)
        return self._create_thread(name, self._run_publisher, name, insert, self._choose_vector_size, kind, site)

    def _create_spanning_publishers(self, urls, token):
        self.grid.execute(f"CREATE TABLE mirror ({COLUMNS})")
        (producer := open_declared_producer(self.grid)).declare_table("mirror")
        create_http_publisher = partial(HttpPublisher, urls, token, self._close_event)
        site = next(iter(self._sites))

        def create_publisher(name, send, max_size, is_mirrored):
            def insert(_rng, rows):
                send(rows)
                return True

            # Before any fault, because an agent's first write changes the schema.
            self._publish_tuples(self._rng, Vector(name, "full", [(name, 0)], False, site, is_mirrored), insert)
            arguments = name, insert, lambda rng: rng.randint(1, max_size), "full", site, is_mirrored
            return self._create_thread(name, self._run_publisher, *arguments)

        return [
            create_publisher("statements", partial(send_statements, producer), 3, is_mirrored=True),
            create_publisher("agent", create_http_publisher().send_lines, 5, is_mirrored=True),
            create_publisher("json", create_http_publisher().send_json, 1, is_mirrored=False),
        ]

    def _run_publisher(self, rng, name, insert, choose_size, kind, site, is_mirrored=False):
        values = itertools.count()
        while not self._stop_event.wait(rng.random() * self._max_pause_seconds):
            tuples = [(f"{name}/{v // _TUPLES_PER_HOST}", v) for v in itertools.islice(values, choose_size(rng))]
            self._publish_tuples(rng, Vector(name, kind, tuples, False, site, is_mirrored), insert)

    def _publish_tuples(self, rng, vector, insert):
        self.audit_log.vectors.append(vector)
        vector.is_acknowledged = insert(rng, [(host, v, _BASE_TIMESTAMP + v) for host, v in vector.tuples])
        if vector.is_acknowledged:
            self._newest_by_kind[vector.kind] = vector.tuples[-1]

    def _choose_vector_size(self, rng):
        """Mostly a size that is stored as rows. Larger ones are stored as Arrow, and the largest bypass the loop."""
        return rng.choices([rng.randint(1, 20), rng.randint(33, 60), 900], weights=[190, 9, 1])[0]

    def _insert_with_retries(self, producer, is_fail_fast, rng, rows):
        key, should_abandon = None, self._abandon_inserts and rng.random() < 0.25
        while not self._close_event.is_set():
            try:
                producer.insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP, key=key)
                return True
            except rgma.TemporaryError as error:
                if not is_fail_fast:
                    raise
                key = error.key
            if should_abandon:
                break
            self.retry_count += 1
            time.sleep(0.03)
        return False

    def _run_queries(self, rng, grid):
        """Check that each query sees the tuples that were acknowledged before it."""
        while not self._stop_event.wait(rng.random() * self._max_pause_seconds * 12):
            query_type = rng.choice(["history", "latest"])
            row, run_query = self._newest_by_kind.get(query_type), getattr(grid, query_type)
            with suppress(rgma.TemporaryError):
                if row and not list(run_query(f"{SELECT_ROWS} WHERE host = ? AND v >= ?", row)):
                    self._record_violation("lost", f"a {query_type} query during the run", str(row))

    def _create_consumer(self, name, grid, function, *matches):
        stream = self.audit_log.streams[name] = Stream(*matches)
        steps = function(grid, stream)
        next(steps)  # Opens the consumer before anything is published.

        def run_consumer(_):
            pending_markers = set(self._end_markers.values())
            while pending_markers and not self._close_event.is_set():
                count = len(stream.delivered)
                next(steps)
                pending_markers.difference_update(stream.delivered[count:])

        return self._create_thread(name, run_consumer)

    def _pop_rows(self, consumer):
        """Often pop fewer rows than a frame has, so that cursors point inside vectors."""
        return list(map(tuple, consumer.pop(self._rng.choice([7, 1000]), timeout=0.1)))

    def _maybe_roll_back(self, stream, rows):
        if should_roll_back := bool(rows) and self._rng.random() < 0.15:
            stream.rolled_back.update(rows)
        return should_roll_back

    def _consume_with_commits(self, grid, stream):
        """Commit after each batch. At random, close before the commit, and reopen the name."""
        while True:
            with grid.continuous(SELECT_ROWS, name="committing") as consumer:
                yield
                while not self._maybe_roll_back(stream, rows := self._pop_rows(consumer)):
                    if rows:
                        consumer.commit()
                        stream.delivered += rows
                    yield

    def _consume_with_stored_cursor(self, grid, stream):
        """Store the cursor with the results. The name and the occasional commits only retain the log."""
        cursor = None
        while True:
            with grid.continuous(SELECT_ROWS, name="own cursor", cursor=cursor) as consumer:
                cursor = consumer.cursor
                yield
                while not self._maybe_roll_back(stream, rows := self._pop_rows(consumer)):
                    stream.delivered += rows
                    cursor = consumer.cursor
                    if self._rng.random() < 0.2:
                        consumer.commit()
                    yield

    def _consume_filtered(self, grid, stream):
        with grid.continuous(f"{SELECT_ROWS} WHERE v % 3 = 0") as consumer:
            while True:
                yield
                stream.delivered += self._pop_rows(consumer)
