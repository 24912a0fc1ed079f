"""A producer's kinds, states and identity."""

import gc
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

from rgma.runtime.threads import _Timer, run_blocking
from rgma.transport.connection import Connection
from tests.harness.load import (
    SECONDS_PER_DAY,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    open_declared_producer,
    publish_values,
    query_history_values,
    query_latest_values,
)
from tests.harness.servlets import wait_until


def get_state(grid, producer):
    return "".join(row.state for row in grid.latest("SELECT state FROM RgmaProducers WHERE id = ?", [producer.id]))


def list_instances(grid):
    status = grid.status()
    return status["producers"] + status["consumers"]


def advance_clock(servlet, seconds):
    servlet.clock.advance(seconds)
    servlet.run_jobs("expiry", "journal")


@pytest.mark.parametrize("kind", ["full", "history", "latest", "resilient", "stream"])
def test_each_kind_serves_its_query_types(load_table, kind):
    consumer = load_table.open_consumer()
    with open_declared_producer(load_table.grid, load_table.name, kind=kind) as producer:
        publish_values(producer, 1, 2, table=load_table.name)
    assert drain_values(consumer) == [1, 2]
    for query_type, values in (("history", [1, 2]), ("latest", [2])):
        result = getattr(load_table.grid, query_type)(f"{load_table.sql} ORDER BY v")
        is_stored = kind in ("full", query_type)
        assert [row.v for row in result] == (values if is_stored else [])
        assert [producer.id in warning for warning in result.warnings] == ([] if is_stored else [True])


def test_state_transitions_retain_tuples(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producers = closed, disconnected, idle, active = [open_declared_producer(grid) for _ in range(4)]
    for value, producer in enumerate(producers):
        publish_values(producer, value)
    closed.close()
    disconnected.disconnect()
    advance_clock(servlet, 400)
    assert [get_state(grid, producer) for producer in producers] == ["closed", "disconnected", "live", "live"]
    publish_values(active, 4)
    advance_clock(servlet, 400)
    assert [get_state(grid, producer) for producer in producers] == ["closed", "expired", "expired", "live"]
    idle.show_sign_of_life()
    assert get_state(grid, idle) == "live"
    assert query_history_values(grid) == [0, 1, 2, 3, 4]
    for ended_producer in (closed, disconnected):
        with expect_error("producer_closed"):
            publish_values(ended_producer, 5)


def test_heartbeats_are_automatic_and_use_current_interval(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, consumer = grid.producer(), grid.continuous(SELECT_ALL, termination_interval=0.1)
    producer.set_termination_interval(0.1)
    for _ in range(2):
        advance_clock(servlet, 100)
        wait_until(lambda: all(instance["silence"] < 50 for instance in list_instances(grid)))
    assert consumer.pop(timeout=0) == []


@pytest.mark.parametrize(("termination_interval", "expected_delays"), [(600, [400, 20, 400]), (60, [20, 1, 20])])
def test_failed_heartbeat_is_retried_early(shared_servlet, monkeypatch, termination_interval, expected_delays):
    scheduled_calls = []
    with shared_servlet.connect() as grid:
        monkeypatch.setattr(_Timer, "call_later", lambda _, delay, job: scheduled_calls.append((delay, job)))
        producer = grid.producer(termination_interval=termination_interval)
        with monkeypatch.context() as outage:
            outage.setattr(Connection, "write", Mock(side_effect=OSError))
            run_blocking(scheduled_calls[-1][1]())
        run_blocking(scheduled_calls[-1][1]())
        producer.close()
    assert [delay for delay, _ in scheduled_calls] == expected_delays


@pytest.mark.parametrize("close_method", ["close", "grid", "garbage collection"])
def test_heartbeat_thread_stops_with_producer(shared_servlet, close_method):
    grid, existing_threads = shared_servlet.connect(), set(threading.enumerate())
    producer = grid.producer(termination_interval=0.01)
    (thread,) = (thread for thread in set(threading.enumerate()) - existing_threads if thread.name == "rgma-heartbeats")
    if close_method == "garbage collection":
        del producer
        gc.collect()
    else:
        (producer if close_method == "close" else grid).close()
    wait_until(lambda: not thread.is_alive())


@pytest.mark.parametrize(
    ("idle_seconds", "expected_state"),
    [(0, "disconnected"), (SECONDS_PER_DAY, "expired"), (30 * SECONDS_PER_DAY, "removed")],
)
def test_handle_transfers_identity_and_declarations_to_another_process(start_embedded, idle_seconds, expected_state):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid, kind="history", declaring={"predicate": "host = 'a'"})
    publish_values(producer, 1)
    handle = producer.disconnect()
    advance_clock(servlet, idle_seconds)
    assert get_state(grid, producer) == expected_state
    script = (
        "import rgma, sys; p = rgma.connect(sys.argv[1], token=sys.argv[2]).reconnect(sys.argv[3]);"
        "print(p.kind, p.insert('load', [('a', 2), ('b', 3)], on_error='skip')[0].code)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, servlet.url, servlet.token, handle], text=True)
    assert output.split() == ["history", "outside_predicate"]
    assert sorted(grid.history("SELECT v, RgmaProducer FROM load")) == [(1, producer.id), (2, producer.id)]
    assert get_state(grid, producer) == "live"


def test_client_reopens_producer_that_servlet_removed(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid, declaring={"predicate": "host = 'a'"})
    advance_clock(servlet, 8 * SECONDS_PER_DAY)
    assert grid.status()["producers"] == []
    publish_values(producer, 1)
    with expect_error("outside_predicate"):
        publish_values(producer, 2, host="b")
    assert list(grid.history("SELECT v, RgmaProducer FROM load")) == [(1, producer.id)]


def test_named_producer_always_reattaches_unless_options_differ(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    with open_declared_producer(grid, name="sensor") as first:
        publish_values(first, 1)
    advance_clock(servlet, 100 * SECONDS_PER_DAY)
    servlet.restart()
    reopened = grid.producer(name="sensor")
    publish_values(reopened, 2)
    with expect_error("name_conflict", "kind='full'"):
        grid.producer("latest", name="sensor")
    replaced = grid.producer("latest", name="sensor", replace=True)
    publish_values(replaced, 3)
    assert first.id == reopened.id == replaced.id
    assert (query_history_values(grid), query_latest_values(grid)) == ([1, 2], {"a": 3})


@pytest.mark.parametrize("option", ["auto_timestamp", "tuple_checking"])
def test_named_producer_conflicts_on_each_option_and_keeps_replaced_value(start_embedded, option):
    grid = start_embedded().connect()
    producer = grid.producer(name="sensor")
    with expect_error("name_conflict", f"{option}=True"):
        grid.producer(name="sensor", **{option: False})
    assert grid.producer(name="sensor", replace=True, **{option: False}).id == producer.id
    with expect_error("name_conflict", f"{option}=False"):
        grid.producer(name="sensor")


def test_undeclaring_stops_inserts_and_keeps_tuples(load_table):
    load_table.publish_values(1)
    load_table.producer.undeclare_table(load_table.name)
    with expect_error("not_declared"):
        load_table.publish_values(2)
    load_table.producer.declare_table(load_table.name)
    load_table.publish_values(3)
    assert query_history_values(load_table.grid, load_table.name) == [1, 3]


@pytest.mark.parametrize("step", [3600, -3600])
def test_wall_clock_step_expires_no_instance(start_embedded, step):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, _consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL)
    servlet.clock.step_wall_clock(step)
    servlet.run_jobs()
    assert [instance["state"] for instance in list_instances(grid)] == ["live", "live"]
    producer.close()
    assert get_state(grid, producer) == "closed"


def test_expiry_excludes_downtime_and_accumulates_across_restarts(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    idle_producer, active_producer = open_declared_producer(grid), open_declared_producer(grid)
    for expected in ("live", "live", "expired"):
        servlet.stop()
        servlet.clock.advance(5000)
        servlet.start()
        advance_clock(servlet, 250)
        assert (get_state(grid, idle_producer), get_state(grid, active_producer)) == (expected, "live")
        publish_values(active_producer, 1)
