"""Stateful test: after any sequence of calls, restarts and idle periods, the servlet matches a simple model."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import rgma
from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    NO_REPLAY_SETTINGS,
    SECONDS_PER_DAY,
    connect_with_load_table,
    drain_values,
    expect_error,
    pop_exactly,
    query_history_values,
    query_latest_values,
)
from tests.harness.servlets import EmbeddedServlet

pytestmark = pytest.mark.usefixtures("fast_retries")

TERMINATION_INTERVAL_SECONDS = 1000
# No sum of these is close to the termination interval, so elapsed real time cannot affect the outcome.
IDLE_DURATIONS = st.sampled_from([400, 700, 1100])
KINDS = st.sampled_from(["full", "history", "latest", "resilient", "stream"])
HOSTS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3)
# The hosts that each consumer selects, by consumer name.
CONSUMERS = {"all": ["a", "b", "c"], "some": ["a"], None: ["a", "b"]}
INDICES = st.integers(0, 5)


@dataclass
class ProducerModel:
    producer: rgma.Producer
    state: str = "live"
    idle_seconds: int = 0
    is_declared: bool = True
    handle: str | None = None


@dataclass
class ConsumerModel:
    consumer: rgma.Consumer | None
    # Positions in the model's log.
    read_position: int
    committed_position: int


class LifeCycleMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.servlet = EmbeddedServlet(Path(self.temporary_directory.name, "data"), **NO_REPLAY_SETTINGS)
        self.grid = connect_with_load_table(self.servlet)
        self.values = itertools.count()
        self.producer_models, self.consumer_models = [], {}
        # `log` holds (kind, row) pairs, and `inserts` holds the arguments of each stored insert.
        self.log, self.inserts = [], []

    def teardown(self):
        try:
            self.check_queries()
            for name in CONSUMERS:
                self.open_consumer(name)
                self.read_and_check(name, len(self.log))
                assert drain_values(self.consumer_models[name].consumer) == []
        finally:
            self.servlet.close()
            self.temporary_directory.cleanup()

    def activate_producer(self, index):
        """Return a live producer's model. Reconnect a disconnected producer, and replace a closed one."""
        producer_model = self.producer_models[index % len(self.producer_models)]
        if producer_model.handle:
            producer, producer_model.handle = self.grid.reconnect(producer_model.handle), None
            assert producer.id == producer_model.producer.id
            producer_model.producer = producer
        elif producer_model.state == "closed":
            with expect_error("producer_closed"):
                producer_model.producer.show_sign_of_life()
            self.open_producer(producer_model.producer.kind)
            producer_model = self.producer_models[-1]
        producer_model.state, producer_model.idle_seconds = "live", 0
        return producer_model

    @initialize(kind=KINDS, names=st.sets(st.sampled_from(list(CONSUMERS))))
    def open_initial_instances(self, kind, names):
        self.open_producer(kind)
        for name in CONSUMERS:
            if name in names:
                self.open_consumer(name)

    @rule(kind=KINDS)
    def open_producer(self, kind):
        producer = self.grid.producer(kind, termination_interval=TERMINATION_INTERVAL_SECONDS)
        self.producer_models.append(ProducerModel(producer))
        producer.declare_table("load")

    @rule(index=INDICES)
    def change_declaration(self, index):
        producer_model = self.activate_producer(index)
        if producer_model.is_declared:
            producer_model.producer.undeclare_table("load")
        else:
            producer_model.producer.declare_table("load")
        producer_model.is_declared = not producer_model.is_declared

    @rule(index=INDICES, vectors=st.lists(HOSTS, min_size=1, max_size=3), timestamp_offset=st.integers(0, 2))
    def insert(self, index, vectors, timestamp_offset):
        producer_model = self.activate_producer(index)
        for hosts in vectors:
            rows, key = [(host, next(self.values), 1e9 + timestamp_offset) for host in hosts], f"key{len(self.inserts)}"
            if producer_model.is_declared:
                producer_model.producer.insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP, key=key)
                self.log += [(producer_model.producer.kind, row) for row in rows]
                self.inserts.append((rows, key))
            else:
                with expect_error("not_declared"):
                    producer_model.producer.insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP, key=key)

    @precondition(lambda self: self.inserts)
    @rule(index=INDICES, insert_index=INDICES)
    def retry_insert(self, index, insert_index):
        rows, key = self.inserts[insert_index % len(self.inserts)]
        self.activate_producer(index).producer.insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP, key=key)

    @rule(index=INDICES, should_close=st.booleans())
    def close_or_disconnect_producer(self, index, should_close):
        producer_model = self.activate_producer(index)
        if should_close:
            producer_model.producer.close()
            producer_model.state = "closed"
        else:
            producer_model.handle, producer_model.state = producer_model.producer.disconnect(), "disconnected"

    @rule(name=st.sampled_from(list(CONSUMERS)))
    def open_consumer(self, name):
        previous_model = self.consumer_models.get(name)
        if previous_model and name is None:
            return
        sql = f"SELECT v FROM load WHERE host IN ({', '.join(map(repr, CONSUMERS[name]))})"
        start = previous_model.committed_position if previous_model else len(self.log)
        consumer = self.grid.continuous(sql, name=name, termination_interval=7 * SECONDS_PER_DAY)
        self.consumer_models[name] = ConsumerModel(consumer, start, start)
        if previous_model and previous_model.consumer:
            with expect_error("taken_over"):
                previous_model.consumer.commit()

    def list_open_consumers(self):
        return [name for name, consumer_model in self.consumer_models.items() if consumer_model.consumer]

    def read_and_check(self, name, count):
        self.servlet.run_jobs("sync")  # Makes the tuples of stream producers visible.
        consumer_model = self.consumer_models[name]
        unread_entries = enumerate(self.log[consumer_model.read_position :], consumer_model.read_position + 1)
        expected = [
            (next_position, v) for next_position, (_, (host, v, _)) in unread_entries if host in CONSUMERS[name]
        ][:count]
        assert [row.v for row in pop_exactly(consumer_model.consumer, len(expected))] == [v for _, v in expected]
        consumer_model.read_position = expected[-1][0] if expected else consumer_model.read_position

    @precondition(list_open_consumers)
    @rule(index=INDICES, count=st.integers(1, 4), commit=st.booleans())
    def consume_rows(self, index, count, commit):
        names = self.list_open_consumers()
        self.read_and_check(name := names[index % len(names)], count)
        if commit:
            self.consumer_models[name].consumer.commit()
            self.consumer_models[name].committed_position = self.consumer_models[name].read_position

    @precondition(list_open_consumers)
    @rule(index=INDICES, drop=st.booleans())
    def close_consumer(self, index, drop):
        names = self.list_open_consumers()
        consumer_model = self.consumer_models[name := names[index % len(names)]]
        consumer_model.consumer.close()
        consumer_model.consumer = None
        if name and drop:
            self.grid.drop_consumer(name)
        if name is None or drop:
            del self.consumer_models[name]

    @rule(seconds=IDLE_DURATIONS, wall_clock_step=st.sampled_from([0, 3600, -3600]))
    def advance_clock(self, seconds, wall_clock_step):
        self.servlet.clock.advance(seconds)
        self.servlet.clock.step_wall_clock(wall_clock_step)
        self.servlet.run_jobs()
        for producer_model in self.producer_models:
            producer_model.idle_seconds += seconds
            if producer_model.idle_seconds > TERMINATION_INTERVAL_SECONDS and producer_model.state != "closed":
                producer_model.state = "expired"

    @rule(outage_seconds=st.sampled_from([0, 5 * TERMINATION_INTERVAL_SECONDS]))
    def restart(self, outage_seconds):
        self.servlet.stop()
        self.servlet.clock.advance(outage_seconds)
        self.servlet.start()

    @rule()
    def check_queries(self):
        assert query_history_values(self.grid) == [v for kind, (_, v, _) in self.log if kind in ("full", "history")]
        by_time = sorted((row for kind, row in self.log if kind in ("full", "latest")), key=lambda row: row[2])
        assert query_latest_values(self.grid) == {host: v for host, v, _ in by_time}
        registry = self.grid.latest("SELECT id, state FROM RgmaProducers")
        assert dict(list(registry)) == {
            producer_model.producer.id: producer_model.state for producer_model in self.producer_models
        }

    @invariant()
    def check_states(self):
        status = self.grid.status()
        assert {producer["id"]: (producer["state"], bool(producer["tables"])) for producer in status["producers"]} == {
            producer_model.producer.id: (producer_model.state, producer_model.is_declared)
            for producer_model in self.producer_models
        }
        assert {consumer["name"]: consumer["state"] for consumer in status["consumers"]} == {
            name: "live" if consumer_model.consumer else "disconnected"
            for name, consumer_model in self.consumer_models.items()
        }


TestLifeCycles = LifeCycleMachine.TestCase
TestLifeCycles.settings = settings(max_examples=12, stateful_step_count=30)
