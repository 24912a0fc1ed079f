"""The library leaves the state of its caller's process alone."""

import gc
import subprocess
import sys
import time

PUBLISH_AND_CONSUME_SCRIPT = """
import gc, logging, signal, socket, sys

def get_process_state():
    signal_handlers = list(map(signal.getsignal, signal.valid_signals()))
    interpreter_state = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval()
    return interpreter_state, signal_handlers, socket.getdefaulttimeout(), list(logging.root.handlers)

initial_state, gc_calls = get_process_state(), []
for name in ("disable", "enable", "freeze", "set_threshold", "collect"):
    setattr(gc, name, lambda *_, name=name: gc_calls.append(name))

import rgma

table, spool_directory = sys.argv[1:]
with rgma.connect() as grid, grid.continuous(f"SELECT v FROM {table}") as consumer:
    with grid.producer(spool=spool_directory) as producer:
        producer.declare_table(table)
        producer.insert(table, [(value,) for value in range(5000)])
        assert producer.flush() == []
    assert next(consumer) == (0,)
    assert len(consumer.pop(5000)) == 4999
    assert len(list(grid.history(f"SELECT v FROM {table}"))) == 5000
    assert get_process_state() == initial_state
assert gc_calls == [], gc_calls
assert not {"asyncio", "http.client", "pyarrow", "requests", "urllib3"} & set(sys.modules)
"""


def test_library_does_not_tune_the_interpreter(shared_servlet, create_table, tmp_path):
    command = [sys.executable, "-c", PUBLISH_AND_CONSUME_SCRIPT, create_table("v INTEGER"), tmp_path / "spool"]
    environment = {"RGMA_URL": shared_servlet.url, "RGMA_TOKEN": shared_servlet.token}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_large_pop_triggers_at_most_two_collections(grid, create_table):
    table, row_count, collection_phases = create_table("n INTEGER"), 20_000, []

    def record_phase(phase, _info):
        collection_phases.append(phase)

    with grid.continuous(f"SELECT * FROM {table}") as consumer, grid.producer() as producer:
        producer.declare_table(table)
        producer.insert(table, [(n, time.time() - n) for n in range(row_count)], columns=["n", "RgmaTimestamp"])
        gc.collect()
        gc.callbacks.append(record_phase)
        try:
            rows = consumer.pop(row_count)
        finally:
            gc.callbacks.remove(record_phase)
    assert len(rows) == row_count
    assert collection_phases.count("start") <= 2


def test_replacing_the_previous_rows_avoids_a_collection_per_pop(grid, create_table):
    table, pop_count, batch_size = create_table("n INTEGER"), 20, 10_000
    with grid.continuous(f"SELECT n FROM {table}") as consumer, grid.producer() as producer:
        producer.declare_table(table)
        producer.insert(table, [(n,) for n in range(pop_count * batch_size)])
        initial_count = sum(generation["collections"] for generation in gc.get_stats())
        for _ in range(pop_count):
            rows = consumer.pop(batch_size, timeout=5)
            assert len(rows) == batch_size
        collection_count = sum(generation["collections"] for generation in gc.get_stats()) - initial_count
    assert collection_count < pop_count / 2
