"""The supervisor, which maintains a runner for each local republisher in the schema."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma.republishers import Restated
from rgma_servlet.api_types import RestateRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.model.republishers import ARCHIVER, ROLLUP, RepublisherDefinition
from rgma_servlet.model.tables import build_unknown_name_error
from rgma_servlet.query.sources import ArchiveSource, SourceResolver
from rgma_servlet.republishers.archiver import Archiver
from rgma_servlet.republishers.rollup import RollupRunner
from rgma_servlet.republishers.runner import Runner
from rgma_servlet.republishers.watch import Watch
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.table_log import TableLog

log = logging.getLogger(__name__)

# This many runners can block on an unresponsive store before others are delayed. Threads start on demand.
_MAX_THREADS = 64

# Takes a definition, the logs of its source and target tables, and the local runner that writes the source, if any.
type RunnerFactory = Callable[[RepublisherDefinition, TableLog, TableLog, Runner | None], Runner]


def describe_failure(runner: Runner) -> str | None:
    """Return a message with the republisher's name and error, or None if it is running or paused."""
    error = None if runner.definition.is_paused else runner.get_error()
    return None if error is None else f"{runner.definition} is failing: {error}"


class RepublisherSupervisor:
    """Creates and removes runners as the schema changes, and runs their steps on a thread pool."""

    def __init__(
        self,
        schema: SchemaManager,
        create_runner: RunnerFactory,
        source_resolver: SourceResolver,
        store: Store,
        site_id: str,
        clock: Clock,
    ) -> None:
        self._schema = schema
        self._create_runner = create_runner
        self._source_resolver = source_resolver
        self._store = store
        self._site_id = site_id
        self._clock = clock
        self._executor = ThreadPoolExecutor(_MAX_THREADS, "republisher")
        # By republisher id. A step's result is the monotonic time before which the next must not start.
        self._step_futures: dict[int, Future[float]] = {}
        self._removal_future: Future[None] | None = None
        self._removal_lock = threading.Lock()
        self._dropped_runners: list[Runner] = []
        # Copy-on-write, under the schema lock.
        self.runners: dict[int, Runner] = {}
        # Remains set while there are runners, so that only a servlet with republishers polls them.
        self.wakeup_event = threading.Event()
        self._reconcile_runners()
        schema.add_listener(self._reconcile_runners)
        for orphan_id in store.list_republisher_ids() - self.runners.keys():  # Left by a crash during a drop.
            store.drop_table(orphan_id)

    def submit_steps(self) -> None:
        """Background job: submit a step for each runner that is idle and has waited since its last step."""
        self._request_steps()
        now = self._clock.monotonic()
        self._step_futures = {
            republisher_id: future
            for republisher_id, future in self._step_futures.items()
            if not future.done() or future.result() > now
        }
        for republisher_id, runner in self.runners.items():
            if republisher_id not in self._step_futures and runner.needs_steps:
                self._step_futures[republisher_id] = self._executor.submit(self._run_step, runner)
        # In the pool, since an unresponsive store would otherwise block the scheduling of every runner.
        if self._dropped_runners and (self._removal_future is None or self._removal_future.done()):
            self._removal_future = self._executor.submit(self.remove_dropped_runners)

    def remove_dropped_runners(self) -> None:
        """Stop the runners of dropped republishers, and remove their stored data."""
        with self._removal_lock:
            while self._dropped_runners:
                runner = self._dropped_runners.pop(0)
                runner.stop()
                try:
                    runner.drop_storage()
                except RGMAError as error:  # Leftover state is harmless, so continue with the other drops.
                    log.warning("could not remove the state of %s: %s", runner.definition, error)

    def list_visible(self, principal: Principal) -> list[Runner]:
        return [
            runner
            for runner in self.runners.values()
            if principal.can_view(*self._schema.get_republisher_owners(runner.definition))
        ]

    def find_by_name(self, republisher_type: str, name: str) -> Runner | None:
        matching = (
            runner
            for runner in self.runners.values()
            if (runner.definition.type, runner.definition.name.lower()) == (republisher_type, name.lower())
        )
        return next(matching, None)

    def get_authorized_runner(self, principal: Principal, republisher_type: str, name: str) -> Runner:
        """Return a runner that `principal` may change, as the owner of the republisher or of its source table.

        Raises `PermanentError` (`unknown_follower`) if it does not exist or `principal` is not authorized.
        """
        runner = self.find_by_name(republisher_type, name)
        if runner is None or not principal.can_modify(*self._schema.get_republisher_owners(runner.definition)):
            definitions = (runner.definition for runner in self.list_visible(principal))
            known_names = (definition.name for definition in definitions if definition.type == republisher_type)
            error = build_unknown_name_error(republisher_type, name, known_names)
            error.code = ErrorCode.UNKNOWN_FOLLOWER.value
            raise error
        return runner

    def describe_opened(self, runner: Runner) -> dict[str, Any]:
        """Return the status of `runner`, with a warning if it, or the archiver of a roll-up's store, is failing."""
        status, definition = runner.get_status(), runner.definition
        has_archiver = definition.type == ROLLUP and definition.options["store"]
        archiver = self.find_by_name(ARCHIVER, definition.name) if has_archiver else None
        failures = filter(None, map(describe_failure, filter(None, (runner, archiver))))
        return status | {"warnings": [*status.get("warnings", ()), *failures]}

    def list_by_source(self, table_id: int) -> list[Runner]:
        return [runner for runner in self.runners.values() if runner.definition.source_id == table_id]

    def list_retention_holds(self, table_id: int) -> Iterator[tuple[int, str]]:
        """Yield (first retained record, display name) for each local republisher that reads the table's log."""
        for runner in self.runners.values():
            if runner.definition.source_id == table_id:
                yield runner.resume_record, str(runner.definition)
            elif runner.target.table.id == table_id and (record := runner.retained_target_record) is not None:
                yield record, str(runner.definition)

    def flush_runner(self, runner: Runner) -> None:
        """Catch up `runner`, after the republishers upstream of it. Their errors are ignored: their owners see them."""
        upstream = runner.source.table.generator
        if upstream and (upstream_runner := self.runners.get(upstream.id)):
            with suppress(RGMAError):
                self.flush_runner(upstream_runner)
        runner.catch_up()

    def restate_windows(self, principal: Principal, name: str, request: RestateRequest) -> Restated:
        """Recompute a range of the windows of the roll-up `name`, and catch up the republishers that derive from it."""
        runner, now = self.get_authorized_runner(principal, ROLLUP, name), self._clock.now()
        assert isinstance(runner, RollupRunner)
        if (since := request.start.to_timestamp(now)) >= (until := request.end.to_timestamp(now)):
            raise PermanentError(ErrorCode.BAD_REQUEST, "start must be before end")
        window_count, warnings = runner.restate_windows(since, until)
        return Restated(window_count, warnings + self.catch_up_downstream(principal, runner.target.table.id))

    def catch_up_downstream(self, principal: Principal, table_id: int) -> list[str]:
        """Catch up every republisher that derives from the table. Return warnings about those that could not."""
        warnings = []
        for runner in self.list_by_source(table_id):
            definition, runner_warnings = runner.definition, []
            try:
                runner.catch_up()
            except RGMAError as error:
                if definition.id not in self.runners:  # Dropped concurrently.
                    continue
                runner_warnings.append(f"{definition} will catch up later: {error}")
            if isinstance(runner, RollupRunner):
                runner_warnings += runner.pop_unreported_warnings()
            if runner_warnings and runner not in self.list_visible(principal):
                runner_warnings = [f"another user's {definition.type} is not corrected"]
            warnings += runner_warnings
            if runner.target is not runner.source:
                warnings += self.catch_up_downstream(principal, runner.target.table.id)
        return warnings

    @contextmanager
    def lock_watches(self) -> Iterator[None]:
        """Lock all watches. A watch commits to the store and then publishes, and a backup must see both or neither."""
        with ExitStack() as locks:
            for runner in self.runners.values():
                if isinstance(runner, Watch):
                    locks.enter_context(runner.lock)
            yield

    def close(self) -> None:
        for runner in (*self.runners.values(), *self._dropped_runners):
            runner.request_stop()
        self._store.engine.stop_queries()
        self._executor.shutdown()

    def _run_step(self, runner: Runner) -> float:
        wait_seconds = runner.run_step()
        return self._clock.monotonic() + wait_seconds

    def _reconcile_runners(self) -> None:
        runners: dict[int, Runner] = {}
        # In creation order, so a lower roll-up precedes those that read it.
        for target in sorted(self._schema.list_logs(), key=lambda table_log: table_log.table.id):
            for definition in target.table.republishers:
                if definition.site == self._site_id:
                    runner = self.runners.get(definition.id) or self._create_local_runner(definition, target, runners)
                    runner.reader.definition = definition
                    runners[definition.id] = runner
        archivers: dict[tuple[int, str], list[ArchiveSource]] = {}
        for runner in runners.values():
            if isinstance(runner, Archiver) and runner.is_queryable:
                archivers.setdefault((runner.definition.source_id, runner.table_kind), []).append(runner)
        dropped_runners = [runner for republisher_id, runner in self.runners.items() if republisher_id not in runners]
        self.runners, self._source_resolver.archivers = runners, archivers
        for runner in dropped_runners:
            runner.request_stop()
            self._dropped_runners.append(runner)
        self._request_steps()

    def _request_steps(self) -> None:
        if self.runners or self._dropped_runners:
            self.wakeup_event.set()

    def _create_local_runner(
        self, definition: RepublisherDefinition, target: TableLog, runners: dict[int, Runner]
    ) -> Runner:
        source = self._schema.get_log(definition.source_id)
        assert source is not None  # A table cannot be dropped while another derives from it.
        upstream_runner = runners.get(source.table.generator.id) if source.table.generator else None
        return self._create_runner(definition, source, target, upstream_runner)
