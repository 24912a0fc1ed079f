"""The store loses no tuple in a crash at any file operation of a flush or a compaction, or on a full disk."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import rgma
from tests.faults import shim
from tests.faults.disk import DiskModel
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    connect_with_load_table,
    open_declared_producer,
    query_history_values,
    query_latest_values,
    run_trim_jobs,
)
from tests.harness.servlets import EmbeddedServlet
from tests.store.segments import compact_when_idle, flush_table, list_row_counts, list_segments

pytestmark = [pytest.mark.skipif(not shim.IS_AVAILABLE, reason="needs Linux and a C compiler"), pytest.mark.long]

# The creation of this directory marks the start of the operation in the trace.
MARKER = "operation"


def check_tuples(servlet):
    grid = servlet.connect(retry_for=0)
    assert (query_history_values(grid), query_latest_values(grid)) == ([1, 3, 4, 5], {"a": 5, "b": 4})


def flush_and_trim(servlet):
    flush_table(servlet)
    run_trim_jobs(servlet)
    servlet.run_jobs("flush")


def compact_segments(servlet):
    compact_when_idle(servlet)
    assert list_row_counts(servlet) == [3]


def flush_and_compact_on_full_disk(servlet):
    """Repeat both with a little more free space each time, so that they fail at each of their writes."""
    control, storage = shim.map_control(Path(os.environ["SHIM_CONTROL"])), servlet.servlet.storage
    for operation in (lambda: flush_table(servlet), storage.compactor.compact_tables):
        servlet.clock.advance(10)
        for free_bytes in range(0, 1 << 20, 1000):
            control.free_bytes = free_bytes
            try:
                operation()
                break
            except rgma.TemporaryError as error:
                assert error.code == "disk_error"
            finally:
                control.free_bytes = shim.UNLIMITED
            check_tuples(servlet)
            storage.store.segment_files.remove_obsolete_files()
        assert 10_000 < free_bytes < 100_000


def run_operation(data, operation):
    """In a process with the shim: write two segments, a DELETE and a tail. Run `operation`, and exit as in a crash."""
    servlet = EmbeddedServlet(Path(data), **NO_REPLAY_SETTINGS)
    producer = open_declared_producer(grid := connect_with_load_table(servlet))
    for rows in ([("a", 1), ("c", 2)], [("a", 3), ("b", 4)]):
        producer.insert("load", rows)
        flush_and_trim(servlet)
    grid.execute("DELETE FROM load WHERE v = 2")
    servlet.run_jobs("apply")
    producer.insert("load", [("a", 5)])
    (servlet.data / MARKER).mkdir()
    operation(servlet)
    os._exit(0)


def trace_operation(work_directory, operation):
    """Return the data directory, the file operations of `run_operation`, and the index of the marker among them."""
    data = work_directory.resolve() / "data"
    disk, tracer = DiskModel(data), shim.Shim(work_directory, data)
    script = f"import sys, {__name__} as test; test.run_operation(sys.argv[1], test.{operation.__name__})"
    environment = os.environ | tracer.environment
    subprocess.run([sys.executable, "-c", script, data], env=environment, cwd=Path(__file__).parents[2], check=True)
    disk.replay_calls(calls := tracer.drain_calls())
    assert [path for path in disk.find_differences() if not path.name.endswith("-shm")] == []
    return data, calls, next(index for index, call in enumerate(calls) if call.path.name == MARKER)


def restore_crash_states(data, calls, first_index):
    """Write to `data` each distinct state that a crash from the call `first_index` on can leave, and yield."""
    seen_states = set()
    for index in range(first_index, len(calls) + 1):
        if {(call.kind, call.path) for call in calls[index - 2 : index + 1]} == {("w", calls[index - 1].path)}:
            continue  # Of consecutive writes to one file, the first and the last suffice: a torn loss mixes the others.
        for loses_power, rng in ((False, None), (True, None), (True, random.Random(index))):
            shutil.rmtree(data)
            (disk := DiskModel(data)).replay_calls(calls[:index])
            if loses_power:
                disk.lose_power(rng)
            disk.write_to_disk()
            paths = (path for name in ("store", "logs") for path in (data / name).rglob("*") if path.is_file())
            if (state := frozenset((path, path.read_bytes()) for path in paths)) not in seen_states:
                seen_states.add(state)
                yield


def check_recovery(data):
    with closing(EmbeddedServlet(data, **NO_REPLAY_SETTINGS)) as servlet:
        check_tuples(servlet)
        flush_and_trim(servlet)
        listed_names = {segment.name for kind in ("history", "latest") for segment in list_segments(servlet, kind)}
        assert set(os.listdir(data / "store" / "segments")) == listed_names
        check_tuples(servlet)


@pytest.mark.parametrize("operation", [flush_and_trim, compact_segments])
def test_store_recovers_from_a_crash_at_any_file_operation(tmp_path, operation):
    data, calls, marker_index = trace_operation(tmp_path, operation)
    traced_steps = {(call.kind, call.path.suffix) for call in calls[marker_index:]}
    assert {(kind, suffix) for kind in "ws" for suffix in (".parquet", ".sqlite")} | {("u", ".parquet")} <= traced_steps
    for _ in restore_crash_states(data, calls, marker_index):
        check_recovery(data)


def test_full_disk_fails_a_flush_or_a_compaction_without_harm(tmp_path):
    data, calls, _ = trace_operation(tmp_path, flush_and_compact_on_full_disk)
    for _ in restore_crash_states(data, calls, len(calls)):
        check_recovery(data)
