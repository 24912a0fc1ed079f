"""Seeded random operations, compared with a reference model in plain DuckDB or Python."""

import itertools
import random
from functools import partial
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pytest

from rgma_servlet.sessions.instances import PRODUCER_KINDS
from tests.harness.load import SECONDS_PER_DAY, SELECT_ALL, query_history_values, query_latest_values
from tests.republishers.scenario import HOUR

RAW_AGGREGATES = "count(*) n, count(v) c, sum(v) s, min(v) lo, max(v) hi, avg(v) m, stddev(v) d"
MERGED_AGGREGATES = "sum(n) n, sum(c) c, sum(s) s, min(lo) lo, max(hi) hi, avg(m) m, stddev(d) d"
LEVELS = {
    "tens": (10, "load", RAW_AGGREGATES),
    "minutes": (60, "tens", MERGED_AGGREGATES),
    "fives": (300, "minutes", MERGED_AGGREGATES),
}


@pytest.mark.usefixtures("cache_size", "low_spill_threshold")
@pytest.mark.parametrize(("seed", "max_elements"), [(1, 60), (2, None)])
def test_three_rollup_levels_equal_aggregates_of_raw_tuples(scenario, grid, seed, max_elements):
    generator, tuples = random.Random(seed), []

    def insert_vector():
        values = [None, *map(float, range(9))]
        vector = [
            (generator.choice("abc"), generator.choice(values), generator.randrange(-200, 400)) for _ in range(25)
        ]
        scenario.insert_tuples(*vector)
        tuples.extend(vector)

    def delete_tuples():
        host, min_value = generator.choice("abc"), generator.randrange(9)
        grid.execute("DELETE FROM load WHERE host = ? AND v >= ?", [host, min_value])
        tuples[:] = [row for row in tuples if row[0] != host or row[1] is None or row[1] < min_value]

    def toggle_pause():
        rollup = generator.choice(rollups)
        (rollup.resume if rollup.status()["state"] == "paused" else rollup.pause)()

    def assert_rollups_match():
        for rollup in rollups:
            rollup.resume()
        rollups[-1].flush()
        raw = duckdb.from_arrow(pa.table(list(zip(*tuples, strict=True)), names=["host", "v", "t"]))
        for name, (period, _, _) in LEVELS.items():
            expected = (
                raw.aggregate(f"host, floor(t / {period}) * {period} AS w, {RAW_AGGREGATES}")
                .order("host, w")
                .fetchall()
            )
            actual = grid.history(f"SELECT * FROM {name} ORDER BY host, RgmaTimestamp")
            actual = [(row.host, (row.RgmaTimestamp - scenario.start).total_seconds(), *row[1:-1]) for row in actual]
            assert actual == [pytest.approx(row, abs=1e-9) for row in expected]

    insert_vector()
    rollups = [
        grid.rollup(
            name, f"SELECT host, {aggregates} FROM {source} GROUP BY host", period=period, max_elements=max_elements
        )
        for name, (period, source, aggregates) in LEVELS.items()
    ]
    for _ in range(2):
        steps = [insert_vector] * 5 + [delete_tuples, scenario.step_runners, toggle_pause] * 2
        steps.append(scenario.servlet.restart)
        for step in generator.sample(steps, len(steps)):
            step()
            for stored_table in scenario.servlet.servlet.storage.store.list_tables():
                stored_table.flush()
        assert_rollups_match()


class PublishedTuple(NamedTuple):
    time: int
    v: float
    host: str
    kind: str


@pytest.mark.parametrize("seed", [1, 2])
def test_history_and_latest_match_reference_model_with_overlapping_archivers(scenario, grid, seed):
    """Timestamps are multiples of a day and each retention ends mid-day, so the real clock has no effect."""
    generator, values, today = random.Random(seed), itertools.count(), 0
    grid.execute("ALTER TABLE load SET (history_retention = '36h')")
    grid.archiver("odd", f"{SELECT_ALL} WHERE v % 2 = 1", retention=4.5 * SECONDS_PER_DAY)
    grid.archiver("ab", f"{SELECT_ALL} WHERE host < 'c'", retention=2.5 * SECONDS_PER_DAY)
    grid.archiver("newest", SELECT_ALL, kind="latest")
    tuples, deleted = [], set()

    def is_retained(row):
        age = today - row.time
        return (
            (age < 1.5 and PRODUCER_KINDS[row.kind].history)
            or (age < 4.5 and row.v % 2)
            or (age < 2.5 and row.host < "c")
        )

    for iteration in range(12):
        kind = generator.choice(list(PRODUCER_KINDS))
        vector = [
            PublishedTuple(today - generator.randrange(4), next(values), generator.choice("abcd"), kind)
            for _ in range(6)
        ]
        scenario.insert_tuples(*((row.host, row.v, row.time * SECONDS_PER_DAY) for row in vector), producer=kind)
        tuples += vector
        if iteration % 4 == 1:
            grid.execute(f"DELETE FROM load WHERE v % 5 = {(remainder := generator.randrange(5))}")
            deleted |= {row for row in tuples if row.v % 5 == remainder}
        if generator.random() < 0.4:
            scenario.advance_clock(SECONDS_PER_DAY)
            today += 1
        run_retention = partial(scenario.servlet.run_jobs, "apply", "retention")
        generator.choice([scenario.step_runners, run_retention, lambda: None])()
        assert query_history_values(grid) == [row.v for row in tuples if row not in deleted and is_retained(row)]
        newest = {row.host: row for row in sorted(tuples)}
        assert query_latest_values(grid) == {host: row.v for host, row in newest.items() if row not in deleted}


@pytest.mark.usefixtures("cache_size")
@pytest.mark.parametrize(("seed", "hold"), [(1, 0), (2, 1.5)])
def test_watch_events_match_reference_model(scenario, grid, seed, hold):
    """Times are in hours. Several vectors arrive within each hour, with or without a flush between them."""
    generator, stale_after = random.Random(seed), 2.5
    watch = grid.watch("hot", f"{SELECT_ALL} WHERE v > 2", hold=hold * HOUR, stale_after=stale_after * HOUR)
    newest, last_arrival, matching_since, expected = {}, {}, {}, {host: [] for host in "abcdef"}

    def get_last_event(host):
        return expected[host][-1] if expected[host] else "leave"

    for hour in range(10):
        for _ in range(2):
            vector = [
                (generator.choice("abcdef"), generator.randrange(9), hour - generator.randrange(3)) for _ in range(2)
            ]
            scenario.insert_tuples(*vector)
            for host, v, time in vector:
                if time < newest.get(host, time):
                    continue
                newest[host], last_arrival[host] = time, hour
                matching_since[host] = matching_since.get(host, hour) if v > 2 else None
                if matching_since[host] is None:
                    del matching_since[host]
                event = "enter" if host in matching_since and hour - matching_since[host] >= hold else "leave"
                expected[host] += [event] * (event != get_last_event(host))
            if generator.random() < 0.3:
                watch.flush()
        scenario.advance_clock(HOUR)
        watch.flush()
        for host in last_arrival:
            if host in matching_since and hour + 1 - matching_since[host] >= hold and get_last_event(host) != "enter":
                expected[host].append("enter")
            if hour + 1 - last_arrival[host] >= stale_after and get_last_event(host) != "stale":
                expected[host].append("stale")
                matching_since.pop(host, None)
    actual = {host: [] for host in expected}
    with grid.continuous("SELECT * FROM hot", since=SECONDS_PER_DAY) as consumer:
        for row in consumer.pop(timeout=0):
            actual[row.host].append(row.event)
    assert actual == expected
    assert dict(list(grid.latest("SELECT host, event FROM hot"))) == {
        host: get_last_event(host) for host in expected if get_last_event(host) != "leave"
    }
