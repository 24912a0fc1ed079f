"""The aggregate states that a roll-up has accumulated and not yet published, in memory or spilled to disk."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.engine.connections import register_incoming
from rgma_servlet.republishers.definitions import DefinitionBuilder
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.republishers.sorted_runs import SortedRuns
from rgma_servlet.sql.rollups import CompiledRollup
from rgma_servlet.store.segment_store import Store

# Without `max_elements`, more states than this are spilled.
MAX_MEMORY_STATES = 200_000
# Spilled states are published in batches of at least this many, because each batch has a fixed cost.
_MIN_BATCH_STATES = 40_000
_MAX_SPILL_MICROS = to_microseconds(60)


def aggregate_tuples(store: Store, plan: CompiledRollup, tuples: pa.Table) -> pa.Table:
    """Return the aggregate state of each window and group of `tuples`."""
    return _run_query(store, plan.build_states_sql, tuples)


def _run_query(store: Store, build_sql: Callable[[str], str], rows: pa.Table) -> pa.Table:
    with store.open_session() as connection, register_incoming(connection, rows):
        return connection.sql(build_sql("incoming")).to_arrow_table()


class OpenWindows:
    """Aggregates a roll-up's input by `plan`, and decides when to flush. Call `reset` before any other method."""

    plan: CompiledRollup

    def __init__(
        self,
        reader: LogReader,
        definition_builder: DefinitionBuilder,
        store: Store,
        create_runs: Callable[[list[str]], SortedRuns],
        clock: Clock,
    ) -> None:
        self._reader = reader
        self._definition_builder = definition_builder
        self._store = store
        self._create_runs = create_runs
        self._clock = clock
        self._permission_hash: str | None = None
        self._states: list[pa.Table] = []
        self._runs: SortedRuns | None = None
        self._opened_at = self._last_input_at = clock.monotonic()
        self._opened_timestamp = clock.now()

    @property
    def is_spilled(self) -> bool:
        return self._runs is not None

    @property
    def is_empty(self) -> bool:
        """It needs no lock."""
        return not (self.is_spilled or any(self._states))

    @property
    def has_large_window_ended(self) -> bool:
        """Whether there are many states, and the clock has passed the end of the period or minute in which they began.

        A flush at any other time would split a window, and so write each of its rows twice.
        """
        interval = min(self.plan.period, _MAX_SPILL_MICROS)
        return self._is_large and self._clock.now() // interval != self._opened_timestamp // interval

    def is_flush_due(self, is_input_pending: bool) -> bool:
        """Return whether no input has arrived for `idle_flush` seconds, or the oldest state is one `period` old.

        `is_input_pending` is whether a lower roll-up has unpublished states, for which many states wait.
        """
        now, options = self._clock.monotonic(), self._reader.definition.options
        is_idle = now - self._last_input_at >= options["idle_flush"] and not (is_input_pending and self._is_large)
        return bool(is_idle or now - self._opened_at >= options["period"])

    def reset(self) -> None:
        """Discard the states, and compile the plan again."""
        self._compile_plan()
        self.clear()
        self._opened_at = self._last_input_at = self._clock.monotonic()

    def clear(self) -> None:
        runs, self._runs, self._states = self._runs, None, []
        if runs:
            runs.close()

    def refresh_plan(self) -> None:
        """Recompile if the owner's permissions have changed. Raises `PermanentError` for an unusable row rule."""
        if self._reader.authorize_source().permission_hash != self._permission_hash:
            self._compile_plan()

    def add_tuples(self, batches: list[pa.Table]) -> None:
        self.add_states([aggregate_tuples(self._store, self.plan, tuples) for tuples in batches])

    def add_states(self, states: list[pa.Table]) -> None:
        """Add results of `aggregate_tuples`, in each of which a window and group occurs once."""
        self._last_input_at = self._clock.monotonic()
        if not (self.is_spilled or self._states):
            self._opened_at, self._opened_timestamp = self._last_input_at, self._clock.now()
        self._states += states

    def merge_states(self) -> pa.Table:
        """Return one state for each window and group in memory."""
        if len(self._states) == 1:
            return self._states[0]
        return _run_query(self._store, self.plan.build_merge_sql, pa.concat_tables(self._states))

    def merge_spilled_states(self) -> Iterator[pa.Table]:
        """Yield one state for each window and group, in batches that ascend by window and then by group."""
        parts: list[pa.Table] = []
        for states in self._spill_states().read_key_ranges():
            parts.append(_run_query(self._store, self.plan.build_merge_sql, states))
            if sum(map(len, parts)) >= _MIN_BATCH_STATES:
                yield pa.concat_tables(parts)
                parts = []
        if parts:
            yield pa.concat_tables(parts)

    def try_limit_memory(self) -> bool:
        """Merge the states in memory if there are too many, and spill them if more than half of the limit remain.

        Return False if they must be flushed instead: with `max_elements`, or because no more can be spilled.
        """
        max_elements: int | None = self._reader.definition.options["max_elements"]
        limit = max_elements or MAX_MEMORY_STATES
        if self.is_spilled:  # A sort needs a copy of the run, which also has the input that exceeds the limit.
            limit //= 2
        if sum(map(len, self._states)) <= limit:
            return True
        if not self.is_spilled:  # Otherwise few would merge.
            self._states = [self.merge_states()]
            if len(self._states[0]) <= limit // 2:
                return True
        return max_elements is None and not self._spill_states().is_full

    @property
    def _is_large(self) -> bool:
        return self._runs is not None and self._runs.row_count + sum(map(len, self._states)) > MAX_MEMORY_STATES

    def _spill_states(self) -> SortedRuns:
        runs = self._runs = self._runs or self._create_runs(self.plan.sort_columns)
        if self._states:
            runs.add_run(pa.concat_tables(self._states))
            self._states = []
        return runs

    def _compile_plan(self) -> None:
        permission_hash = self._reader.authorize_source().permission_hash
        self.plan = self._definition_builder.compile_rollup_definition(self._reader.definition)
        self._permission_hash = permission_hash
