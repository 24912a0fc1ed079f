"""The part of the status report that lists the tables, with their producers, consumers and clean-up rules."""

from collections.abc import Iterable
from typing import Any

from rgma_servlet.auth.principal import Principal
from rgma_servlet.ingest.cleanups import CleanupService
from rgma_servlet.model.tables import Table
from rgma_servlet.registry.registry_tables import Registry
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.instances import CleanupRule, Consumer, Producer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.streaming.distributed.proxy_consumers import parse_parent_consumer
from rgma_servlet.wal.table_log import TableLog


class TableStatusService:
    def __init__(
        self, tracker: SessionTracker, schema: SchemaManager, registry: Registry, cleanup_service: CleanupService
    ) -> None:
        self._tracker = tracker
        self._schema = schema
        self._registry = registry
        self._cleanup_service = cleanup_service

    def format_summary(self) -> str:
        table_count = sum(log.table.owner is not None for log in self._schema.list_logs())
        return (
            f"tables {table_count:,}, producers {len(self._tracker.producers):,}, "
            f"consumers {len(self._tracker.consumers):,}"
        )

    def describe_visible(self, principal: Principal) -> dict[str, list[dict[str, Any]]]:
        def filter_visible[T: (Table, Producer, Consumer, CleanupRule)](items: Iterable[T]) -> list[T]:
            return [item for item in list(items) if principal.can_view(item.owner)]

        logs = {log.table.id: log for log in self._schema.list_logs()}
        return {
            "tables": [_describe_log(logs[table.id]) for table in filter_visible(log.table for log in logs.values())],
            "producers": list(map(self._describe_instance, filter_visible(self._tracker.producers.values()))),
            "consumers": list(map(self._describe_consumer, filter_visible(self._tracker.consumers.values()))),
            "cleanups": [
                {
                    "producer": rule.producer_id,
                    "table": self._schema.get_table_name(rule.table_id),
                    "predicate": rule.predicate,
                    "interval": rule.interval,
                    "error": self._cleanup_service.errors.get(rule.id),
                }
                for rule in filter_visible(self._tracker.cleanups.values())
            ],
        }

    def _describe_instance(self, instance: Producer | Consumer) -> dict[str, Any]:
        return self._registry.build_row(instance) | {"silence": self._tracker.get_idle_seconds(instance.id)}

    def _describe_consumer(self, consumer: Consumer) -> dict[str, Any]:
        parent_id = parse_parent_consumer(consumer).id if consumer.is_proxy else None
        lag = get_consumer_lag(self._schema, consumer)
        return self._describe_instance(consumer) | lag | {"stands_in_for": parent_id}


def get_consumer_lag(schema: SchemaManager, consumer: Consumer) -> dict[str, Any]:
    """Return `lag_records`, and `lag` in seconds. Both are None if the consumer's table has been dropped."""
    log = schema.get_log(consumer.table_id)
    return log.get_lag(consumer.cursor.position.record) if log else {"lag_records": None, "lag": None}


def _describe_log(log: TableLog) -> dict[str, Any]:
    first = log.segments.first
    end = first if log.quarantine_reason else log.end  # No record of a quarantined log is readable.
    return {"name": log.table.name, "log_size": log.segments.size, "log_first": first, "log_end": end}
