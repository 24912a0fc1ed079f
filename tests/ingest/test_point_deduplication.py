"""A line that changes nothing in its point is not stored again, and the newer of two points in a microsecond wins."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from rgma.errors import TemporaryError
from rgma_servlet.ingest.agents import point_index, small_writes
from rgma_servlet.ingest.agents.point_index import PointIndex
from rgma_servlet.ingest.agents.stored_points import StoredPointReader
from rgma_servlet.store.log_writer import LogWriter
from tests.harness.disks import block_sync
from tests.harness.load import drain_values, get_log_range, query_history_values, run_trim_jobs
from tests.http.calls import call_api

SECOND = 10**9
# In nanoseconds. It is not at the start of a minute.
TIME = 1_700_000_010 * SECOND


@pytest.fixture(params=["event loop", "thread pool"])
def start_servlet(request, start_embedded, monkeypatch):
    if request.param == "thread pool":
        monkeypatch.setattr(small_writes, "_MAX_LINES_PER_MEASUREMENT", 0)
    return start_embedded


@pytest.fixture
def servlet(start_servlet):
    return start_servlet()


def post_lines(servlet, lines, token=None):
    """Each line ends with its time in nanoseconds after `TIME`, unless it has no space after its fields."""
    sections = [line.split(" ") for line in lines]
    body = "\n".join(" ".join([*line[:2], *(str(TIME + int(offset)) for offset in line[2:])]) for line in sections)
    return call_api(servlet, "POST", "/write", body.encode(), Authorization=f"Token {token or servlet.token}").status


def write_lines(servlet, *lines, token=None):
    assert post_lines(servlet, lines, token) == 204


def query_history(grid, columns="v", table="m"):
    """Return the tuples in order of insertion."""
    order = "split_part(RgmaTupleId, '-', 2)::INTEGER, split_part(RgmaTupleId, '-', 3)::INTEGER"
    rows = grid.history(f"SELECT {columns} FROM {table} ORDER BY {order}")
    return [row[0] if len(row) == 1 else tuple(row) for row in rows]


def query_latest(grid, table="m"):
    return [row.v for row in grid.latest(f"SELECT v FROM {table} ORDER BY series")]


def count_store_reads():
    return patch.object(StoredPointReader, "_open_scan", autospec=True, side_effect=StoredPointReader._open_scan)


def test_resent_line_in_a_larger_batch_is_stored_streamed_and_rolled_up_once(servlet):
    grid = servlet.connect()
    write_lines(servlet, "m v=0 0")
    rollup = grid.rollup("sums", "SELECT sum(v) AS v FROM m", period="1d")
    with grid.continuous("SELECT v FROM m") as consumer:
        write_lines(servlet, f"m v=1 {SECOND}")
        write_lines(servlet, f"m v=1 {SECOND}", f"m v=2 {2 * SECOND}")
        assert drain_values(consumer) == [1, 2]
    rollup.flush()
    assert (query_history(grid), query_history_values(grid, "sums")) == ([0, 1, 2], [3])


def test_value_that_returns_to_an_earlier_one_is_latest(servlet):
    for value in (1, 0, 1):
        write_lines(servlet, f"m v={value}i 0")
    assert (query_history(grid := servlet.connect()), query_latest(grid)) == ([1, 0, 1], [1])


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([[1, 1]], [1]),
        ([[1, 0], [1, 0]], [1, 0]),
        ([[1, 0], [1, 0, 1]], [1, 0, 1]),
        ([[1, 0, 1], [1, 0, 1]], [1, 0, 1]),
        ([[1], [0, 1]], [1, 0, 1]),
    ],
    ids=str,
)
def test_several_values_for_a_point_in_one_request(servlet, requests, expected):
    write_lines(servlet, "m,host=other v=9 0")
    for values in requests:
        write_lines(servlet, *(f"m v={value} 0" for value in values))
    assert query_history(servlet.connect())[1:] == expected


def test_line_is_compared_with_the_merged_fields_of_its_point(servlet):
    for line in ("m,x=1,y=2 a=1,b=2 0", "m,x=1,y=2 c=3 0", "m,y=2,x=1 c=3.0,a=1 0", "m,x=1,y=2 b=2,c=4 0"):
        write_lines(servlet, line)
    assert query_history(servlet.connect(), "a, b, c") == [(1, 2, None), (None, None, 3), (None, 2, 4)]


def test_lines_without_a_timestamp_are_always_new(servlet):
    for _ in range(2):
        write_lines(servlet, "m v=1", "m v=1", "m v=2 0")
    assert query_history_values(servlet.connect(), "m") == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("order", [(100, 900), (900, 100)], ids=["in order", "reversed"])
@pytest.mark.parametrize("separation", ["one request", "two requests", "restart"])
def test_newer_point_in_a_microsecond_wins_and_both_are_stored_once(servlet, order, separation):
    grid = servlet.connect()
    write_lines(servlet, f"m v=0 {-SECOND}")
    watch = grid.watch("high", "SELECT * FROM m WHERE v > 500")
    lines = [f"m v={nanoseconds} {nanoseconds}" for nanoseconds in order]
    if separation != "one request":
        write_lines(servlet, lines[0])
    if separation == "restart":
        servlet.restart()
    for request in (lines if separation == "one request" else lines[1:], lines, lines[:1], lines[1:]):
        write_lines(servlet, *request)
        watch.flush()
        assert (query_latest(grid), query_latest(grid, "high")) == ([900], [900])
    is_late = order == (900, 100) and separation != "one request"
    sql = f"SELECT v, epoch_us(RgmaTimestamp) - {TIME // 1000} FROM m WHERE v > 0 ORDER BY v"
    assert list(grid.history(sql)) == [(100, -1 if is_late else 0), (900, 0)]


def test_equal_values_at_different_nanoseconds_are_different_points(servlet):
    for offsets in ([0], [1, 2], [0, 1, 2, 3], [2]):
        write_lines(servlet, *(f"m v=1 {offset}" for offset in offsets))
    assert query_history(servlet.connect()) == [1] * 4


def test_resent_points_are_recognised_after_the_log_is_trimmed(start_servlet):
    servlet = start_servlet(segment_size=1, replay_size=1)
    grid, lines = servlet.connect(), ["m v=2 900", "m v=1 100"]
    write_lines(servlet, *lines)
    for number in range(3):
        write_lines(servlet, f"m,host=other v=0 {number * SECOND}")
    servlet.restart()
    run_trim_jobs(servlet)
    assert get_log_range(grid, "m")[0] > 0
    write_lines(servlet, *lines)
    assert (query_history(grid), query_latest(grid)) == ([1, 2, 0, 0, 0], [2, 0])


def test_resent_lines_are_recognised_after_a_crash(start_process):
    servlet, lines = start_process(), ["m v=0 0", f"m v=1 {SECOND + 900}"]
    for line in lines:
        write_lines(servlet, line)
    servlet.restart()
    for _ in range(3):
        write_lines(servlet, *lines, f"m v=2 {SECOND + 100}")
    assert (query_history(grid := servlet.connect()), query_latest(grid)) == ([0, 1, 2], [1])


def test_only_deleted_points_are_stored_again(servlet):
    grid, lines = servlet.connect(), ["m,host=a v=1 0", "m,host=b v=2 0"]
    write_lines(servlet, f"m,host=a v=0 {-SECOND}")
    write_lines(servlet, *lines)
    grid.execute("DELETE FROM m WHERE host = 'a'")
    for _ in range(2):
        write_lines(servlet, *lines)
    assert (query_history(grid), query_latest(grid)) == ([2, 1], [1, 2])


def test_point_that_history_does_not_retain_is_streamed_once(servlet):
    grid = servlet.connect()
    grid.execute("CREATE TABLE m (series TEXT PRIMARY KEY) WITH (merge_fields = true, history_retention = '1m')")
    write_lines(servlet, "m v=1 0")
    with grid.continuous("SELECT v FROM m") as consumer:
        for count in (2, 3, 3):
            write_lines(servlet, *(f"m v={value} {(value - 1) * SECOND}" for value in range(1, count + 1)))
            servlet.run_jobs("apply", "retention")
            if count == 3:
                servlet.restart()
        assert drain_values(consumer) == [2, 3]


@pytest.mark.parametrize("key", ["", ", PRIMARY KEY (site)", ", PRIMARY KEY (job)"])
def test_lines_for_an_ordinary_table_are_stored_once(servlet, key):
    grid = servlet.connect()
    grid.execute(f"CREATE TABLE m (site TEXT, host TEXT, job BIGINT, v DOUBLE, w DOUBLE{key})")
    lines = ["m,site=RAL,host=a job=1i,v=1,w=1 0", "m,site=RAL,host=b job=2i,v=1 0", "m,site=RAL job=3i 0"]
    for request in (lines[:1], lines, lines[:1], lines[1:]):
        write_lines(servlet, *request)
    servlet.restart()
    for _ in range(3):
        write_lines(servlet, *lines)
    # Without merge_fields, a line replaces the whole tuple.
    write_lines(servlet, "m,site=RAL,host=a job=1i,v=1 0")
    assert query_history(grid, "job, w") == [(1, 1), (2, None), (3, None), (1, None)]


def test_accepted_lines_of_a_partly_rejected_request_are_stored_once(servlet):
    write_lines(servlet, "m v=0 0")
    lines = [f"m v=1 {SECOND}", f'm v="text" {2 * SECOND}']
    for value in (2, 3):
        lines.append(f"m v={value} {(value + 1) * SECOND + 5}")
        assert post_lines(servlet, lines) == 400
    write_lines(servlet, *lines[2:], f"m v=4 {2 * SECOND}")
    assert query_history(servlet.connect()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("select_rule", "copy_count"), [(None, 1), ("WHERE secret < 5", 1), ("", 0)])
def test_line_is_compared_only_with_values_that_its_publisher_may_read(servlet, select_rule, copy_count):
    grid = servlet.connect()
    token = grid.create_token("agent")["token"]
    write_lines(servlet, f"m secret=6 {-SECOND}")
    write_lines(servlet, "m secret=7 0")
    grid.execute("GRANT INSERT ON m TO agent")
    if select_rule is not None:
        grid.execute(f"GRANT SELECT ON m TO agent {select_rule}")
    for _ in range(2):
        write_lines(servlet, "m secret=7 0", token=token)
    write_lines(servlet, "m secret=8 0")
    write_lines(servlet, "m secret=7 0", token=token)
    assert query_history(grid, "secret") == [6, 7, *[7] * copy_count, 8, 7]


def test_duplicate_outside_the_insert_rule_is_rejected_like_any_other_line(servlet):
    grid = servlet.connect()
    token = grid.create_token("agent")["token"]
    write_lines(servlet, "m,site=CERN v=1 0")
    grid.execute("GRANT INSERT ON m TO agent WHERE site = 'RAL'")
    assert [post_lines(servlet, [f"m,site=CERN v={value} 0"], token) for value in (1, 2)] == [403, 403]


@pytest.mark.parametrize("should_fail", [False, True], ids=["first copy is stored", "first copy fails"])
def test_duplicate_is_acknowledged_only_once_a_copy_is_durable(servlet, should_fail, monkeypatch):
    write_lines(servlet, "m v=0 0")
    monkeypatch.setattr(LogWriter, "is_sync_fast", False)
    get_table_marks, is_duplicate_started = PointIndex.get_table_marks, threading.Event()

    def signal_start(index, log):
        is_duplicate_started.set()
        return get_table_marks(index, log)

    with ThreadPoolExecutor() as pool:
        with block_sync(servlet.data / "logs", should_fail) as sync_started:
            first = pool.submit(post_lines, servlet, [f"m v=1 {SECOND}"])
            assert sync_started.wait(30)
            monkeypatch.setattr(PointIndex, "get_table_marks", signal_start)
            duplicate = pool.submit(post_lines, servlet, [f"m v=1 {SECOND}"])
            assert is_duplicate_started.wait(30)
            assert call_api(servlet, "GET", "/v1/caller").status == 200
            assert not duplicate.done()
        assert (first.result(), duplicate.result()) == (503 if should_fail else 204, 204)
    assert query_history(servlet.connect()) == [0, 1]


def test_concurrent_overlapping_requests_store_each_point_once(servlet):
    write_lines(servlet, "m v=-1 -1000", "n v=-1 -1000")

    def send_windows(tables):
        for start in range(20):
            times = range(start, start + 3)
            write_lines(servlet, *(f"{table} v={time} {time * SECOND}" for table in tables for time in times))

    with ThreadPoolExecutor() as pool:
        list(pool.map(send_windows, ["mn", "nm", "m", "n"]))
    grid = servlet.connect()
    assert query_history_values(grid, "m") == query_history_values(grid, "n") == list(range(-1, 22))


def test_backfill_before_the_oldest_tuple_needs_no_read_of_the_store_after_a_restart(servlet):
    write_lines(servlet, "m v=0 0")
    servlet.restart()
    with count_store_reads() as open_scan:
        for hour in range(1, 5):
            write_lines(servlet, f"m v={hour} {-hour * 3600 * SECOND}")
    assert (open_scan.call_count, query_history(servlet.connect())) == (0, [0, 1, 2, 3, 4])


def test_unreadable_store_delays_other_tables_only_for_a_while(servlet):
    write_lines(servlet, "m v=1 0")
    statuses, read_tuples = [], StoredPointReader.read_tuples

    def read_other_tables(reader, log, *arguments):
        if log.table.name == "m":
            raise TemporaryError("disk_error", "unreadable")
        return read_tuples(reader, log, *arguments)

    with patch.object(StoredPointReader, "read_tuples", read_other_tables):
        for _ in range(3):
            statuses.append(post_lines(servlet, ["m v=1 0", "other v=1 0"]))
            servlet.clock.advance(160)
    assert (statuses, query_history(servlet.connect(), table="other")) == ([503, 503, 400], [1])


def test_new_points_need_no_read_of_the_store(servlet):
    def write_flush(host, time):
        write_lines(servlet, *(f"m,host={host} {fields} {time}" for fields in ("a=1,b=2", "c=3", 'd="x"')))

    with count_store_reads() as open_scan:
        for step in range(5):
            write_flush("ahead", (300 + step) * SECOND)
            write_flush("behind", step * SECOND)
            write_flush("ahead", (step * 200 - 86_400) * SECOND)  # A backfill.
    assert (open_scan.call_count, len(query_history(servlet.connect(), "a"))) == (0, 45)


def test_lines_of_a_point_in_separate_small_requests_need_no_read_of_the_store(start_embedded):
    write_lines(servlet := start_embedded(), "m a=0,b=0 0")
    with count_store_reads() as open_scan:
        for fields in ("a=1", "b=2"):
            write_lines(servlet, f"m {fields} {SECOND}")
    assert (open_scan.call_count, len(query_history(servlet.connect(), "a"))) == (0, 3)


def test_usual_retry_needs_no_read_of_the_store(start_embedded):
    write_lines(servlet := start_embedded(), "m a=0,b=0 0", "n a=0,b=0 0")
    lines = []
    with count_store_reads() as open_scan:
        for step in (1, 2, 700):
            lines += (f"{table} {field}={step} {step * SECOND + step}" for table in "mn" for field in "ab")
            for _ in range(2):
                write_lines(servlet, *lines)
    assert open_scan.call_count == 0
    write_lines(servlet, *reversed(lines))  # The store must have the same nanoseconds.
    expected = [(0, 0), (1, None), (None, 1), (2, None), (None, 2), (700, None), (None, 700)]
    assert [query_history(servlet.connect(), "a, b", table) for table in "mn"] == [expected] * 2


def test_resent_line_is_stored_after_an_insert_has_changed_its_point(servlet):
    grid = servlet.connect()
    write_lines(servlet, "m v=0 0")
    write_lines(servlet, f"m v=1 {SECOND}")
    grid.execute("INSERT INTO m (series, v, RgmaTimestamp) VALUES ('m', 2, '2023-11-14T22:13:31Z')")
    assert query_latest(grid) == [2]
    write_lines(servlet, f"m v=1 {SECOND}")
    assert (query_history(grid), query_latest(grid)) == ([0, 1, 2, 1], [1])


def test_marks_are_reloaded_after_a_restart(servlet):
    write_lines(servlet, f"m,host=ahead v=0 {20 * SECOND}", "m,host=behind v=0 0")
    servlet.restart()
    with count_store_reads() as open_scan:
        for step in range(1, 9):
            write_lines(servlet, f"m,host=behind v={step} {step * SECOND}")
    assert open_scan.call_count == 2
    write_lines(servlet, f"m,host=ahead v=0 {20 * SECOND}")
    assert query_history(servlet.connect()) == [0, *range(9)]


def test_random_requests_match_a_model_within_small_memory_limits(servlet, monkeypatch):
    monkeypatch.setattr(point_index, "_MAX_MARK_COUNT", 6)
    monkeypatch.setattr(point_index, "_MAX_BUCKET_COUNT", 2)
    rng, grid = random.Random(1), servlet.connect()
    times = [second * SECOND + nanoseconds for second in (0, 1, 1000, 2000) for nanoseconds in (0, 1, 999)]
    write_lines(servlet, "m,host=z a=0,b=0 0")
    points, expected_lines = {}, [("z", 0, 0)]
    for step in range(60):
        if step % 25 == 24:
            servlet.restart()
        servlet.clock.advance(rng.choice([0, 0, 700]))
        keys = rng.sample([(host, time) for host in "pqrs" for time in times], rng.randint(1, 4))
        request = [(host, time, rng.choice("ab"), rng.randrange(2)) for host, time in keys]
        for host, time, field, value in request:
            if (point := points.setdefault((host, time), {})).get(field) != value:
                point[field] = value
                expected_lines.append((host, *(value if name == field else None for name in "ab")))
        for _ in range(rng.randint(1, 2)):
            write_lines(servlet, *(f"m,host={host} {field}={value} {time}" for host, time, field, value in request))
        index = servlet.servlet.ingest.small_line_writer._point_index
        buckets = [bucket for table in index._tables.values() for bucket in table.buckets.values()]
        assert len(buckets) <= 2 and sum(len(bucket.marks) for bucket in buckets) == index._mark_count <= 6
    assert Counter(query_history(grid, "host, a, b")) == Counter(expected_lines)
