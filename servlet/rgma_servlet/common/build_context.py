"""The types that the builders of all packages share: the context that they take, and the jobs that they return."""

from collections.abc import Callable
from contextlib import ExitStack
from threading import Event
from typing import NamedTuple

from rgma_servlet.common.clock import Clock
from rgma_servlet.common.counters import Counters
from rgma_servlet.common.file_replicator import FileReplicator
from rgma_servlet.common.scheduler import Scheduler
from rgma_servlet.common.settings import Settings


class BuildContext(NamedTuple):
    """Passed to each package's `builder` module, and no further: a service takes only the values that it uses."""

    settings: Settings
    clock: Clock
    scheduler: Scheduler
    counters: Counters
    file_replicator: FileReplicator
    # Closes the servlet's resources, in reverse order of creation.
    exit_stack: ExitStack


class JobSpec(NamedTuple):
    """A job as its package declares it. The servlet creates the `Job`."""

    # Public: it appears in /health, and in /metrics as the label `job_name`.
    name: str
    # In seconds.
    period: float
    task: Callable[[], None]
    wakeup_event: Event | None = None
    # With `wakeup_event`: the seconds between two runs however often it is set, so that one run serves many events.
    min_delay: float = 0.0
