"""History and latest equal a simple reference through random operations, with tiny segments, row groups and caches."""

import random
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta

import pytest

from rgma.codec import wire
from rgma_servlet.store import compaction, encodings, merging, segment_writer, table_state, transaction
from tests.harness.load import drain_values

HISTORY_RETENTION, LATEST_RETENTION, PRODUCER_RETENTION = 4500, 3500, 1500
# Every time is a multiple of this, and no retention is, so that real time cannot cross an expiry during the test.
TICK = 1000


@dataclass(frozen=True)
class Line:
    key: tuple
    time: int
    # By column name. `n` numbers the lines.
    values: dict
    retention: int | None


class Reference:
    def __init__(self, merges_fields):
        self.merges_fields = merges_fields
        self.history = []
        # By key. A tombstone has no values.
        self.latest = {}
        self.changes = []

    def insert(self, line, now):
        self.history.append(line)
        if self._update_latest(line) and not is_expired(line, LATEST_RETENTION, now):
            self.changes.append(line.values["n"])

    def delete(self, is_match):
        points = {(line.key, line.time) for line in self.history if self.merges_fields and is_match(line.values)}
        self.history = [line for line in self.history if not is_match(line.values)]
        for key, point in list(self.latest.items()):
            if point.values and (is_match(point.values) or (key, point.time) in points):
                self.latest[key] = replace(point, values={})
                for line in self.history if self.merges_fields else ():
                    if (line.key, line.time) == (key, point.time):
                        self._update_latest(replace(line, retention=point.retention))

    def purge(self, now):
        self.history = [line for line in self.history if not is_expired(line, HISTORY_RETENTION, now)]
        for key, point in self.latest.items():
            if is_expired(point, LATEST_RETENTION, now):
                self.latest[key] = replace(point, values={})

    def _update_latest(self, line):
        existing = self.latest.get(line.key)
        if existing and line.time < existing.time:
            return False
        is_same_point = self.merges_fields and existing and existing.time == line.time
        self.latest[line.key] = replace(line, values=existing.values | line.values) if is_same_point else line
        return True


def is_expired(line, retention, now):
    return line.time + (line.retention or retention) <= now


def to_rows(lines, columns, retention, now):
    live_lines = (line for line in lines if line.values and not is_expired(line, retention, now))
    return sorted((line.values["n"], *line.key, *map(line.values.get, columns)) for line in live_lines)


@pytest.mark.parametrize("seed", range(6))
def test_store_matches_reference(start_embedded, monkeypatch, seed):
    rng, merges_fields, cache_size = random.Random(seed), seed % 3 == 2, (0, 1500)[seed % 2]
    for module, name, value in (
        (segment_writer, "MIN_SORTED_ROWS", 12),
        (encodings, "_MIN_SAMPLED_ROWS", 12),
        (segment_writer, "_ROW_GROUP_ROWS", 8),
        (merging, "_MIN_READ_ROWS", 2),
        (table_state, "MAX_CACHED_BYTES", cache_size),
        (transaction, "MAX_CACHED_BYTES", cache_size),
        (transaction, "_MIN_CHUNK_BYTES", 1200),
        (compaction, "_MIN_SEGMENT_BYTES", 3000),
        (compaction, "_RETENTION_DIVISOR", 1),
    ):
        monkeypatch.setattr(module, name, value)
    servlet, reference, columns = start_embedded(), Reference(merges_fields), ["a"]
    grid = servlet.connect()
    grid.execute(
        "CREATE TABLE t (site TEXT, slot INTEGER, n INTEGER, a INTEGER, PRIMARY KEY (site, slot)) WITH ("
        f"history_retention = '{HISTORY_RETENTION}s', latest_retention = '{LATEST_RETENTION}s', "
        f"merge_fields = {merges_fields})"
    )
    start_time, now, line_count = wire.from_micros(servlet.clock.now()), 0, 0
    producers = {retention: grid.producer(termination_interval=86400) for retention in (None, PRODUCER_RETENTION)}
    for retention, producer in producers.items():
        producer.declare_table("t", history_retention=retention, latest_retention=retention)
    consumer = grid.continuous("SELECT n AS v FROM t", snapshot=True, name="changes") if seed == 0 else None

    def insert_lines():
        nonlocal line_count
        retention, rows = rng.choice([None, None, None, PRODUCER_RETENTION]), []
        for _ in range(rng.randint(1, 20)):
            line_count += 1
            values = {name: rng.randrange(9) for name in columns if rng.random() < 0.6}
            key = rng.choice("pqrs"), rng.randrange(3 + now // TICK)
            line = Line(key, now - TICK * rng.choice([0, 0, 0, 1, 2, 5]), values | {"n": line_count}, retention)
            reference.insert(line, now)
            rows.append((*key, line_count, *map(values.get, columns), start_time + timedelta(seconds=line.time)))
        producers[retention].insert("t", rows, columns=["site", "slot", "n", *columns, "RgmaTimestamp"])

    def delete_lines():
        name, value = rng.choice(columns), rng.choice([None, *range(9)])
        remainder = rng.randrange(2)
        grid.execute(f"DELETE FROM t WHERE {name} IS NOT DISTINCT FROM ? AND n % 2 = ?", [value, remainder])
        reference.delete(lambda values: values.get(name) == value and values["n"] % 2 == remainder)

    def add_column():
        columns.append(f"c{len(columns)}")
        grid.execute(f"ALTER TABLE t ADD COLUMN {columns[-1]} INTEGER")

    def advance_time():
        nonlocal now
        servlet.clock.advance(TICK)
        now += TICK

    def purge_expired():
        servlet.run_jobs("apply", "retention")
        reference.purge(now)

    def flush_tails():
        servlet.run_jobs("apply")
        for stored_table in servlet.servlet.storage.store.list_tables():
            rng.choice([stored_table.flush, stored_table.release_memory])()

    def compact_segments():
        storage = servlet.servlet.storage
        for stored_table in storage.store.list_tables():
            for kind in stored_table.committed.segments:
                storage.compactor.compact_relation(stored_table, kind, min_input_count=2)
        storage.store.segment_files.remove_obsolete_files()

    def restart_servlet():
        purge_expired()  # The reference does not model which purges a restart undoes.
        servlet.restart()

    def check_queries():
        sql = f"SELECT n, site, slot, {', '.join(columns)} FROM t"
        expected_history = to_rows(reference.history, columns, HISTORY_RETENTION, now)
        expected_latest = to_rows(reference.latest.values(), columns, LATEST_RETENTION, now)
        assert sorted(grid.history(sql)) == expected_history
        assert sorted(grid.latest(sql)) == expected_latest
        site, since = rng.choice("pqrs"), now - TICK
        recent_numbers = {line.values["n"] for line in reference.history if line.time >= since}
        for query, expected in ((grid.history, expected_history), (grid.latest, expected_latest)):
            assert sorted(query(f"{sql} WHERE site = ?", [site])) == [row for row in expected if row[1] == site]
        recent_rows = grid.history("SELECT n FROM t ORDER BY n", since=start_time + timedelta(seconds=since))
        assert [row.n for row in recent_rows] == [row[0] for row in expected_history if row[0] in recent_numbers]

    weights = {insert_lines: 30, flush_tails: 16, check_queries: 10, compact_segments: 6, advance_time: 4}
    weights |= {purge_expired: 4, add_column: 2, restart_servlet: 1, delete_lines: 0 if consumer else 6}
    for operation in rng.choices(list(weights), list(weights.values()), k=160):
        operation()
    check_queries()
    if consumer:
        with closing(consumer):
            assert drain_values(consumer) == reference.changes
