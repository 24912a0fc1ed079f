"""Caches the checks that an insert passes whatever its tuples are, so that the event loop need not repeat them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from rgma.errors import RGMAError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.clock import to_microseconds
from rgma_servlet.common.settings import Settings
from rgma_servlet.common.thread_pool import ThreadPool
from rgma_servlet.ingest.producers import ProducerService
from rgma_servlet.ingest.vector_validator import RowCheck, VectorValidator
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.instances import PRODUCER_KINDS, Producer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.validation.rows import Row, RowConverter
from rgma_servlet.wal.records import IdempotencyRecord, Vector, encode_rows
from rgma_servlet.wal.table_log import LogWrite, TableLog

_MAX_CACHED_PLANS = 50_000
_THREAD_COUNT = 4
# In one vector, counting omitted columns. Converting this many takes about half a millisecond.
_MAX_VALUES = 2048
# Above this, the record has an Arrow body, which costs its readers less.
_MAX_ROWS_IN_ROW_BODY = 32


class InsertPlan(msgspec.Struct, frozen=True):
    """Shows that a principal's live `producer` has declared the table of `log`, and may insert into it."""

    log: TableLog
    producer: Producer
    converter: RowConverter
    # The row rule and the predicate. The next two fields have the same checks, in the forms for single rows.
    all_checks: list[RowCheck]
    # The index of a column, and a test of its value.
    value_tests: list[tuple[int, Callable[[Any], bool]]]
    # The checks that have no value tests, each with the function that returns the values that it reads from a row.
    row_checks: list[tuple[RowCheck, Callable[[Row], object]]]
    # The header of the log records, with a `row_count` of 0 and a row body.
    vector: Vector
    waits_for_sync: bool
    # In microseconds.
    max_clock_skew: int
    max_row_count: int
    # The versions of the schema and of the catalog before the checks were made.
    versions: tuple[int, int]

    def passes_value_tests(self, rows: list[Row]) -> bool:
        for index, test in self.value_tests:
            for row in rows:
                if (value := row[index]) is None or not test(value):
                    return False
        return True

    def build_write(self, rows: list[Row], idempotency_record: IdempotencyRecord | None) -> LogWrite:
        vector = replace(self.vector, row_count=len(rows), idempotency_record=idempotency_record)
        if len(rows) <= _MAX_ROWS_IN_ROW_BODY:
            return LogWrite(self.log, vector, encode_rows(rows), self.waits_for_sync)
        body = memoryview(self.converter.table.build_batch(rows).serialize())
        return LogWrite(self.log, replace(vector, has_row_body=False), body, self.waits_for_sync)


class InsertPlanner:
    """A plan is valid until its producer or the catalog changes. A `producer_id` of None is the token producer."""

    def __init__(
        self,
        producer_service: ProducerService,
        authorizer: Authorizer,
        vector_validator: VectorValidator,
        tracker: SessionTracker,
        schema: SchemaManager,
        replica: Replica,
        settings: Settings,
    ) -> None:
        self._producer_service = producer_service
        self._authorizer = authorizer
        self._vector_validator = vector_validator
        self._tracker = tracker
        self._schema = schema
        self._replica = replica
        self._max_clock_skew = to_microseconds(settings.max_clock_skew)
        self._max_log_size = settings.max_log_size
        self._pool = ThreadPool("plans", _THREAD_COUNT)
        self._plans: dict[tuple[Principal, str | None, str], InsertPlan] = {}
        # By table id. All the plans for one version of a table share its converter.
        self._converters: dict[int, RowConverter] = {}

    def find_plan(self, principal: Principal, producer_id: str | None, table_name: str) -> InsertPlan | None:
        """Return the cached plan, if `renew_plan` accepts it."""
        plan = self._plans.get((principal, producer_id, table_name))
        return plan if plan and self.renew_plan(plan) else None

    def renew_plan(self, plan: InsertPlan) -> bool:
        """Return whether an insert may still use `plan`. If so, record its producer's heartbeat."""
        producer, log = plan.producer, plan.log
        if (
            plan.versions != (self._schema.version, self._replica.applied_version)
            or self._tracker.producers.get(producer.id) is not producer
            or log.quarantine_reason
            or log.segments.size >= self._max_log_size
        ):
            return False
        self._tracker.record_heartbeat(producer.id)
        return True

    async def ensure_plans(
        self, principal: Principal, producer_id: str | None, table_names: Iterable[str]
    ) -> dict[str, InsertPlan] | None:
        """Return a plan for each table, or None if an insert into one of them would fail."""
        plans = {name: self.find_plan(principal, producer_id, name) for name in table_names}
        if missing_names := [name for name, plan in plans.items() if plan is None]:
            try:
                if producer_id is None and len(missing_names) > 1:  # One journal record for all the declarations.
                    await self._pool.run(self._producer_service.try_declare_token_tables, principal, missing_names)
                new_plans = await self._pool.run(
                    list, map(partial(self._build_plan, principal, producer_id), missing_names)
                )
            except RGMAError:
                return None
            if len(self._plans) > _MAX_CACHED_PLANS:
                self._plans = {}
            for name, plan in zip(missing_names, new_plans, strict=True):
                if plan.log.quarantine_reason or plan.log.segments.size >= self._max_log_size:
                    return None
                plans[name] = self._plans[principal, producer_id, name] = plan
        return cast(dict[str, InsertPlan], plans)

    def _build_plan(self, principal: Principal, producer_id: str | None, table_name: str) -> InsertPlan:
        versions = self._schema.version, self._replica.applied_version
        producer = self._producer_service.resolve_producer(principal, producer_id, table_name)
        authorized_table = self._authorizer.authorize_insert(principal, table_name)
        row_checks, vector = self._vector_validator.build_contract(producer, authorized_table)
        log = authorized_table.log
        table = log.table.truncate_columns(vector.column_count)
        if (converter := self._converters.get(table.id)) is None or converter.table is not table:
            converter = self._converters[table.id] = RowConverter(table)
        return InsertPlan(
            log,
            producer,
            converter,
            row_checks,
            [(converter.get_slot(name)[0], test) for check in row_checks for name, test in check.value_tests or ()],
            [
                (check, converter.build_column_getter(check.column_names))
                for check in row_checks
                if not check.value_tests
            ],
            replace(vector, has_row_body=True),
            PRODUCER_KINDS[producer.kind].is_durable,
            self._max_clock_skew,
            _MAX_VALUES // vector.column_count,
            versions,
        )
