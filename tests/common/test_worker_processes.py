"""Calls into worker processes, and their life cycle."""

import os
import pickle
import signal
import subprocess
import sys
from operator import itemgetter, truediv

import pyarrow as pa
import pytest

from rgma.errors import TemporaryError
from rgma_servlet.common.remote_calls import Pinned
from rgma_servlet.common.request_memory import CURRENT_REQUEST, RequestMemory, reserve_memory, reserve_table_memory
from rgma_servlet.common.worker_processes import MIN_OFFLOADED_BYTES, WorkerProcessPool
from tests.harness.load import expect_error, expect_temporary_error
from tests.harness.servlets import wait_until

MAX_REQUEST_SIZE = 8 << 20
BUSY_WORKER_PROGRAM = """
from rgma_servlet.common.worker_processes import MIN_OFFLOADED_BYTES, WorkerProcessPool
with WorkerProcessPool(1).reserve_executor(MIN_OFFLOADED_BYTES) as execute:
    execute(exec, "import signal; print('busy', flush=True); signal.pause()")
"""


@pytest.fixture(scope="module")
def pool():
    return WorkerProcessPool(MAX_REQUEST_SIZE, idle_timeout=5)


@pytest.fixture
def execute(pool):
    with pool.reserve_executor(MIN_OFFLOADED_BYTES) as execute:
        yield execute


def get_worker_pid(pool, body_size=MIN_OFFLOADED_BYTES):
    with pool.reserve_executor(body_size) as execute:
        return execute(os.getpid)


def has_process(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_only_large_bodies_use_a_process_which_is_reused_unless_reserved(pool):
    assert get_worker_pid(pool, MIN_OFFLOADED_BYTES - 1) == os.getpid()
    pid = get_worker_pid(pool)
    with pool.reserve_executor(MIN_OFFLOADED_BYTES) as execute:
        assert execute(os.getpid) == pid
        assert get_worker_pid(pool) not in (pid, os.getpid())


def test_pinned_value_stays_in_the_worker(execute):
    first, second = execute(Pinned, [1, 2]), execute(Pinned, [3])
    assert (first.apply_function(itemgetter(1)), second.apply_function(len)) == (2, 1)
    first.apply_function(list.append, 4)
    assert first.apply_function(list) == [1, 2, 4]


def test_array_slice_is_transferred_without_the_rest_of_its_buffers(execute):
    array = pa.arange(0, 100_000)[500:503]
    assert execute(pa.Array.to_pylist, array) == [500, 501, 502]
    assert execute(pa.Array.get_total_buffer_size, array) < 100


def test_unexpected_exception_has_the_worker_traceback(execute):
    pid = execute(os.getpid)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        execute(truediv, 1, 0)
    assert execute(os.getpid) == pid


def test_reservations_apply_to_the_calling_request(execute):
    reserved_sizes = []
    with CURRENT_REQUEST.set(RequestMemory(MAX_REQUEST_SIZE, reserved_sizes.append)):
        execute(reserve_memory, 5 << 20)
        reserve_table_memory("first", 6 << 20)
        execute(reserve_table_memory, "second", 7 << 20)
        assert reserved_sizes == [5 << 20, 6 << 20, 13 << 20]
        with expect_error("too_large"):
            execute(reserve_memory, 4 * MAX_REQUEST_SIZE + 1)


def test_refused_reservation_raises_in_the_caller(execute):
    def refuse_reservation(_size):
        raise TemporaryError("busy", "no memory")

    with CURRENT_REQUEST.set(RequestMemory(MAX_REQUEST_SIZE, refuse_reservation)), expect_temporary_error("busy"):
        execute(reserve_memory, 5 << 20)


def test_worker_is_replaced_after_a_crash_or_an_interrupted_message(pool):
    pids = [get_worker_pid(pool)]
    with pytest.raises(RuntimeError, match="exited"), pool.reserve_executor(MIN_OFFLOADED_BYTES) as execute:
        execute(os._exit, 1)
    pids.append(get_worker_pid(pool))
    with pytest.raises(pickle.PicklingError), pool.reserve_executor(MIN_OFFLOADED_BYTES) as execute:
        execute(len, [bytes(1 << 20), lambda: None])
    pids.append(get_worker_pid(pool))
    os.kill(pids[-1], signal.SIGKILL)
    os.waitid(os.P_PID, pids[-1], os.WEXITED | os.WNOWAIT)
    assert len({*pids, get_worker_pid(pool)}) == 4
    assert not any(map(has_process, pids))


def test_idle_worker_exits():
    pid = get_worker_pid(WorkerProcessPool(MAX_REQUEST_SIZE, idle_timeout=0.01))
    wait_until(lambda: not has_process(pid))


def test_busy_worker_exits_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", BUSY_WORKER_PROGRAM], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"busy\n"
        parent.kill()
        assert parent.communicate(timeout=30)[0] == b""  # The pipe ends only when the worker has exited too.
