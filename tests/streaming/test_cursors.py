"""Start positions of streams, and resuming from cursors."""

import sys
from contextlib import contextmanager

import pytest

import rgma
from rgma.codec import wire
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    get_time_ago,
    open_declared_producer,
    pop_exactly,
    publish_values,
    run_trim_jobs,
)
from tests.harness.servlets import wait_until


def test_start_position_is_fixed_when_consumer_opens(load_table):
    load_table.publish_values(1)
    consumer = load_table.open_consumer()
    load_table.publish_values(2, 3)
    assert drain_values(consumer) == [2, 3]
    assert consumer.pop(timeout=0.01) == []


@pytest.mark.parametrize("where", ["true", "v % 3 <> 1"])
def test_cursor_after_any_row_returns_only_remaining_rows(load_table, where):
    consumer = load_table.open_consumer(where)
    for values in (range(4), [4], range(5, 8), range(8, 11)):
        load_table.insert([("a", value) for value in values])
    expected = [value for value in range(11) if where == "true" or value % 3 != 1]
    for index, value in enumerate(expected):
        assert drain_values(load_table.open_consumer(where, cursor=consumer.cursor)) == expected[index:]
        assert (next(consumer) if index % 2 else consumer.pop(1)[0]).v == value
    assert drain_values(load_table.open_consumer(where, cursor=consumer.cursor)) == []


def test_cursor_resumes_inside_a_vector_that_spans_several_frames(load_table):
    consumer = load_table.open_consumer()
    load_table.insert([("a", value) for value in range(70_000)])
    read_count = 0
    for count in (32_767, 1, 1, 37_230):
        assert [row.v for row in pop_exactly(consumer, count)] == list(range(read_count, read_count + count))
        read_count += count
        assert load_table.open_consumer(cursor=consumer.cursor).pop(1)[0].v == read_count


def test_malformed_or_foreign_cursor_is_rejected(load_table, create_table, start_embedded):
    cursor = load_table.open_consumer().cursor
    for invalid_cursor in ("", "garbage", cursor[:-3], cursor.swapcase(), wire.encode_opaque("cursor", [1, 2])):
        with expect_error("bad_cursor"):
            load_table.open_consumer(cursor=invalid_cursor)
    with pytest.raises(rgma.GapError, match="another table"):
        load_table.grid.continuous(f"SELECT * FROM {create_table()}", cursor=cursor)
    with pytest.raises(rgma.GapError, match="another servlet"):
        connect_with_load_table(start_embedded()).continuous(SELECT_ALL, cursor=cursor)
    load_table.grid.execute(f"DROP TABLE {load_table.name}")
    load_table.grid.execute(f"CREATE TABLE {load_table.name} (host TEXT, v DOUBLE)")
    with pytest.raises(rgma.GapError, match="dropped"):
        load_table.open_consumer(cursor=cursor)


def test_since_rewinds_by_insert_time_within_retained_log(start_embedded):
    servlet = start_embedded(segment_size=1, replay_window=2500)
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid)
    for value in range(4):
        producer.insert("load", [{"host": "a", "v": value, "RgmaTimestamp": get_time_ago(100_000)}])
        servlet.clock.advance(1000)
    for since, expected in (
        (500, []),
        (1500, [3]),
        (3500, [1, 2, 3]),
        (get_time_ago(-500), [1, 2, 3]),
        ("7d", [0, 1, 2, 3]),
    ):
        with grid.continuous(SELECT_ALL, since=since) as consumer:
            assert drain_values(consumer) == expected

    run_trim_jobs(servlet)
    assert drain_values(grid.continuous(SELECT_ALL, since=2900)) == [2, 3]
    with pytest.raises(rgma.GapError, match="only reaches back"):
        grid.continuous(SELECT_ALL, since=3500)


def test_stream_producer_tuple_is_readable_when_insert_returns(start_embedded):
    grid = connect_with_load_table(start_embedded())
    consumer = grid.continuous(SELECT_ALL)
    publish_values(open_declared_producer(grid, kind="stream"), 1)
    assert drain_values(consumer) == [1]


def test_an_evaluation_error_stops_one_consumer_at_its_tuple(load_table):
    failing_consumer, other_consumer = load_table.open_consumer("CAST(host AS INTEGER) > 0"), load_table.open_consumer()
    load_table.insert([("1", 1), ("wn2", 2), ("3", 3)])
    assert [row.v for row in failing_consumer.pop()] == [1]
    with expect_error("evaluation_failed", "host=wn2") as exc_info:
        failing_consumer.pop()
    assert drain_values(other_consumer) == [1, 2, 3]
    assert drain_values(load_table.open_consumer("CAST(host AS INTEGER) > 0", cursor=exc_info.value.cursor)) == [3]


def test_stale_prefetch_does_not_hide_new_rows(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid)
    publish_values(producer, 1)
    consumer = grid.continuous(SELECT_ALL, snapshot=True)
    stream_service, served_frames = servlet.servlet.streaming.stream_service, []
    original_pop = stream_service.pop_frame

    async def pop_and_record(*arguments, **options):
        served_frames.append(frame := await original_pop(*arguments, **options))
        return frame

    stream_service.pop_frame = pop_and_record
    assert consumer.pop(1)[0].v == 1
    wait_until(lambda: len(served_frames) == 2)
    publish_values(producer, 2)
    assert [row.v for row in consumer.pop(timeout=0)] == [2]


@contextmanager
def inject_keyboard_interrupt(function, call):
    """Raise `KeyboardInterrupt` when the library's call number `call` (from 1) of `function` returns."""
    calls = []

    def profile_hook(frame, event, argument):
        name = argument.__name__ if event == "c_return" else event == "return" and frame.f_code.co_name
        if name == function and frame.f_globals["__name__"].startswith("rgma."):
            calls.append(name)
            if len(calls) == call:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(profile_hook)
        try:
            yield
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize(
    ("function", "call"), [("write", 3), ("receive", 3), ("_gather_rows", 1), ("_collect_rows", 1)]
)
def test_interrupted_pop_redelivers_rows(start_embedded, function, call):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    grid = connect_with_load_table(servlet)
    consumer = grid.continuous(SELECT_ALL)
    publish_values(open_declared_producer(grid), *range(6))
    assert consumer.pop(1)[0].v == 0
    cursor_before = consumer.cursor
    with inject_keyboard_interrupt(function, call):
        consumer.pop()
    run_trim_jobs(servlet)
    assert drain_values(grid.continuous(SELECT_ALL, cursor=cursor_before)) == drain_values(consumer) == [1, 2, 3, 4, 5]


def test_interrupted_iteration_redelivers_row(load_table):
    consumer = load_table.open_consumer()
    load_table.insert([("a", value) for value in range(3)])
    assert next(consumer).v == 0
    with inject_keyboard_interrupt("next", 1):
        next(consumer)
    assert drain_values(consumer) == [1, 2]
