"""Schedules survive late runs, slow tasks and steps of the wall clock that APScheduler reads."""

import logging
import threading
import time
from contextlib import closing
from datetime import datetime, timedelta

import pytest
from apscheduler.executors import base as apscheduler_executors
from apscheduler.schedulers import base as apscheduler_schedulers

from rgma_servlet.common import scheduler as scheduler_module
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.scheduler import Scheduler, Timer
from tests.harness.servlets import AdjustableClock, wait_until

HOUR = 3600
YEAR = 365 * 24 * HOUR


@pytest.fixture
def step_wall_clock(monkeypatch):
    """A function that steps `datetime.now()` by a number of seconds, in every module that schedules by it."""

    class SteppedDatetime(datetime):
        offset = timedelta()

        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + cls.offset

    def step_by(seconds):
        SteppedDatetime.offset += timedelta(seconds=seconds)

    for module in (apscheduler_schedulers, apscheduler_executors, scheduler_module):
        monkeypatch.setattr(module, "datetime", SteppedDatetime)
    return step_by


@pytest.fixture
def clock():
    return AdjustableClock()


@pytest.fixture
def scheduler(clock):
    """A scheduler whose thread has not started."""
    with closing(Scheduler(clock)) as scheduler:
        yield scheduler


@pytest.fixture
def count_calls_after(scheduler, clock):
    """A function that advances the clock, and returns how often an hourly callback has been called."""
    calls = []
    scheduler.call_every(HOUR, lambda: calls.append(None), first_delay=HOUR)

    def advance_and_count(seconds):
        clock.advance(seconds)
        scheduler.dispatch_due_calls()
        return len(calls)

    return advance_and_count


def test_late_call_happens_once_and_later_calls_keep_their_times(count_calls_after):
    assert [count_calls_after(hours * HOUR) for hours in (0.9, 9.6, 0.4, 0.2)] == [0, 1, 1, 2]


def test_late_task_runs_on_its_thread(scheduler, clock):
    thread_names = []
    cancel = scheduler.repeat_in_thread(HOUR, lambda: thread_names.append(threading.current_thread().name), "hourly")
    clock.advance(HOUR / 2)  # APScheduler's default is to skip a run that is over a second late.
    scheduler.dispatch_due_calls()
    cancel()
    assert thread_names == ["hourly_0"]


def test_missed_due_times_are_not_enumerated(scheduler, clock):
    calls = []
    scheduler.call_every(1, lambda: calls.append(None), first_delay=0)
    clock.advance(YEAR / 10)
    start_time = time.process_time()
    scheduler.dispatch_due_calls()
    assert calls == [None]
    assert time.process_time() - start_time < 1


@pytest.mark.parametrize("step_seconds", [-YEAR, -HOUR / 2, HOUR / 2, YEAR])
def test_wall_clock_step_changes_no_due_time(scheduler, count_calls_after, step_wall_clock, step_seconds):
    timer = Timer(scheduler, HOUR)
    step_wall_clock(step_seconds)
    assert (count_calls_after(0.9 * HOUR), timer.is_due) == (0, False)
    assert (count_calls_after(0.2 * HOUR), timer.is_due) == (1, True)
    assert [count_calls_after(hours * HOUR) for hours in (0.8, 0.2)] == [1, 2]


def test_running_scheduler_does_not_stall_after_wall_clock_steps(step_wall_clock):
    runs = []
    with closing(Scheduler(Clock())) as scheduler:
        cancel = scheduler.repeat_in_thread(0.01, lambda: runs.append(None), "frequent")
        scheduler.start()
        for step_seconds in (-YEAR, 2 * YEAR, -HOUR):
            step_wall_clock(step_seconds)
            expected_count = len(runs) + 3
            wait_until(lambda count=expected_count: len(runs) >= count, timeout=10)
        cancel()


def test_forward_step_during_a_dispatch_delays_a_call_by_at_most_its_interval(
    scheduler, count_calls_after, step_wall_clock, monkeypatch
):
    process_jobs = scheduler._apscheduler.process_jobs

    def step_then_process_jobs():
        step_wall_clock(YEAR)
        return process_jobs()

    with monkeypatch.context() as patch:
        patch.setattr(scheduler._apscheduler, "process_jobs", step_then_process_jobs)
        call_count = count_calls_after(0)
    assert [count_calls_after(0), count_calls_after(HOUR)] == [call_count, call_count + 1]


def test_slow_task_does_not_overlap_and_logs_nothing(scheduler, clock, caplog):
    caplog.set_level(logging.WARNING)
    runs, unblock_event = [], threading.Event()

    def run_slowly():
        runs.append(None)
        unblock_event.wait()

    cancel = scheduler.repeat_in_thread(1, run_slowly, "slow")
    for _ in range(3):
        clock.advance(1)
        scheduler.dispatch_due_calls()
    unblock_event.set()
    cancel()
    assert (len(runs), caplog.messages) == (1, [])


def test_interval_counts_from_the_end_of_a_slow_run(scheduler, clock):
    run_count = 0

    def run_slowly():
        nonlocal run_count
        clock.advance(HOUR * 0.9)
        run_count += 1

    def get_seconds_until_due():
        (job,) = scheduler._apscheduler.get_jobs()
        return (job.next_run_time - scheduler._compute_wall_time(0)).total_seconds()

    cancel = scheduler.repeat_in_thread(HOUR, run_slowly, "slow")
    scheduler.dispatch_due_calls()
    wait_until(lambda: run_count == 1 and get_seconds_until_due() > HOUR * 0.99)
    cancel()
    assert run_count == 1


def test_task_may_use_the_scheduler_while_it_is_cancelled(scheduler):
    timers = []

    def start_timer():
        wait_until(lambda: not scheduler._apscheduler.get_jobs())
        timers.append(Timer(scheduler, 0))

    cancel = scheduler.repeat_in_thread(HOUR, start_timer, "stopping")
    scheduler.dispatch_due_calls()
    cancel()
    assert [timer.is_due for timer in timers] == [True]


def test_timer_stays_due_until_restarted_or_cancelled(scheduler, clock):
    timer = Timer(scheduler, HOUR)
    clock.advance(HOUR)
    assert [timer.is_due, timer.is_due] == [True, True]
    timer.start(HOUR)
    assert not timer.is_due
    timer.cancel()
    clock.advance(HOUR)
    assert not timer.is_due
