"""The life cycle of a producer: opening, table declarations, heartbeats and state changes."""

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma.serialization import to_dict
from rgma_servlet.api_types import (
    DEFAULT_CLEANUP_INTERVAL_SECONDS,
    ChangeProducerRequest,
    DeclareTableRequest,
    OpenProducerRequest,
)
from rgma_servlet.auth.principal import Principal
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.ingest.declarations import DeclarationService
from rgma_servlet.registry.expiry import enforce_instance_limit, get_token_producer_name
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.instances import (
    LIVE,
    CleanupRule,
    Declaration,
    Producer,
    build_cleanup_id,
    compute_instance_id,
)
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.wal.table_log import TableLog

_PRODUCER_ID_PATTERN = re.compile(r"[0-9a-f]{16}")


class ProducerService:
    def __init__(
        self,
        tracker: SessionTracker,
        schema: SchemaManager,
        authorizer: Authorizer,
        declaration_service: DeclarationService,
        replica: Replica,
        max_producers: int,
    ) -> None:
        self._tracker = tracker
        self._schema = schema
        self._authorizer = authorizer
        self._declaration_service = declaration_service
        self._replica = replica
        self._max_producers = max_producers

    def open_producer(self, principal: Principal, requested_id: str, request: OpenProducerRequest) -> Producer:
        """Reattach to the principal's producer with `requested_id` or `request.name`, or create one.

        Raises `name_conflict` if the named producer has other options and `request.replace` is false, and `busy` at
        `max_producers`.
        """
        if not _PRODUCER_ID_PATTERN.fullmatch(requested_id):
            raise PermanentError(ErrorCode.BAD_REQUEST, "a producer id must be 16 random lower-case hexadecimal digits")
        with self._tracker.lock:
            producer = _build_producer(principal, request.seed or self._create_seed(principal, requested_id), request)
            if producer.id in self._tracker.producers:
                existing_producer = self.record_heartbeat(principal, producer.id)
                return self._restore_lost_declarations(principal, existing_producer, request.declarations)
            if request.seed and producer.id != requested_id:
                raise PermanentError(ErrorCode.FORBIDDEN, f"producer {requested_id} was not opened by {principal.name}")
            self._check_owner_site(producer)
            if named_producer := self._find_named_producer(principal, request.name):
                if not request.replace:
                    _check_same_options(named_producer, producer)
                return self._save_producer(_inherit_identity(producer, named_producer))
            enforce_instance_limit(self._tracker, self._tracker.producers, self._max_producers, "max_producers")
            declarations = self._declaration_service.restore_declarations(principal, request.declarations)
            return self._save_producer(replace(producer, declarations=declarations))

    def resolve_producer(self, principal: Principal, producer_id: str | None, table_name: str) -> Producer:
        """Return the producer of an insert into `table_name`, and record its heartbeat. None is the token producer."""
        if producer_id is None:
            return self.ensure_token_producer(principal, table_name)
        return self.record_heartbeat(principal, producer_id)

    def ensure_token_producer(self, principal: Principal, table_name: str) -> Producer:
        """Return the principal's token producer, with `table_name` declared.

        It is the `full` producer that serves the inserts that name no producer.
        """
        table_id = self._authorizer.authorize_insert(principal, table_name).table.id
        producer = self._open_token_producer(principal)
        if table_id in producer.declarations:
            return producer
        return self.declare_table(principal, producer.id, table_name, DeclareTableRequest())

    def try_declare_token_tables(self, principal: Principal, table_names: Iterable[str]) -> None:
        """Declare the tables for the principal's token producer, at about the cost of declaring one.

        It reports no error, so call `ensure_token_producer` for each table afterwards.
        """
        producer = self._find_named_producer(principal, get_token_producer_name(principal.name))
        logs: dict[int, TableLog] = {}
        for table_name in table_names:
            with suppress(RGMAError):
                log = self._authorizer.authorize_insert(principal, table_name).log
                if not (producer and log.table.id in producer.declarations):
                    logs[log.table.id] = log
        if len(logs) < 2:
            return
        with suppress(RGMAError):
            producer = self._open_token_producer(principal)
            declarations = self._declaration_service.prepare_default_declarations(principal, producer, [*logs.values()])
            self._save_declarations(principal, producer.id, declarations)

    def record_heartbeat(self, principal: Principal, producer_id: str) -> Producer:
        """Record a heartbeat, which every call counts as, and return the producer.

        A producer in any state becomes live. Raises `unknown_producer` unless it exists and belongs to `principal`.
        """
        producer = self._get_producer(principal, producer_id)
        self._tracker.record_heartbeat(producer_id)
        if producer.state == LIVE:
            return producer
        return self.update_producer(principal, producer_id, ChangeProducerRequest())

    def try_record_heartbeat(
        self, principal: Principal, producer_id: str, request: ChangeProducerRequest
    ) -> Producer | None:
        """As `update_producer`, without blocking. Return None if `request` changes the producer."""
        producer = self._get_producer(principal, producer_id)
        if request.state != producer.state or request.termination_interval not in (None, producer.termination_interval):
            return None
        self._tracker.record_heartbeat(producer_id)
        return producer

    def update_producer(self, principal: Principal, producer_id: str, request: ChangeProducerRequest) -> Producer:
        """Set the producer's state, and its termination interval if `request` has one."""
        with self._tracker.lock:
            producer = self._get_producer(principal, producer_id)
            interval = request.termination_interval or producer.termination_interval
            return self._save_producer(replace(producer, state=request.state, termination_interval=interval))

    def declare_table(
        self, principal: Principal, producer_id: str, table_name: str, request: DeclareTableRequest
    ) -> Producer:
        """Save the producer's declaration and clean-up rule for `table_name`, replacing any earlier ones."""
        producer = self.record_heartbeat(principal, producer_id)
        log, declaration = self._declaration_service.prepare_declaration(principal, producer, table_name, request)
        if request.cleanup is None:
            return self._save_declarations(principal, producer_id, {log: declaration})
        with self._tracker.lock:
            existing_rule = self._tracker.cleanups.get(build_cleanup_id(producer_id, log.table.id))
            cleanup_rule = CleanupRule(
                producer_id=producer_id,
                table_id=log.table.id,
                predicate=request.cleanup,
                interval=request.cleanup_interval or DEFAULT_CLEANUP_INTERVAL_SECONDS,
                declared_at_uptime=existing_rule.declared_at_uptime if existing_rule else self._tracker.get_uptime(),
                owner=principal.name,
                groups=sorted(principal.groups),
                roles=sorted(principal.roles),
            )
            return self._save_declarations(principal, producer_id, {log: declaration}, cleanup_rule)

    def undeclare_table(self, principal: Principal, producer_id: str, table_name: str) -> Producer:
        """Remove the producer's declaration of `table_name`. Its tuples and its clean-up rule remain."""
        with self._tracker.lock:
            producer = self.record_heartbeat(principal, producer_id)
            log, _view = self._authorizer.resolve_name(principal, table_name)
            return self._save_producer(producer.remove_declaration(log.table.id))

    def describe_producer(self, producer: Producer) -> dict[str, Any]:
        """Return the producer's id, and the fields of a request that would reopen it."""
        declarations = {
            log.table.name: to_dict(declaration) | {"mark": _format_log_epoch(log)}
            for table_id, declaration in producer.declarations.items()
            if (log := self._schema.get_log(table_id))
        }
        return {
            "id": producer.id,
            "seed": producer.seed,
            "name": producer.name,
            "termination_interval": producer.termination_interval,
            **_describe_options(producer),
            "declarations": declarations,
        }

    def _create_seed(self, principal: Principal, requested_id: str) -> str:
        """Return a seed that includes this site's id, so that no two sites derive the same producer id.

        A stored producer whose seed has no site id retains that seed.
        """
        is_stored = compute_instance_id(Producer, principal.name, requested_id) in self._tracker.producers
        return requested_id if is_stored else f"{requested_id}@{self._replica.site_id}"

    def _check_owner_site(self, producer: Producer) -> None:
        """Only the site that opened a producer has its clean-ups and can deduplicate its retries."""
        site = self._replica.sites.get(producer.seed.partition("@")[2])
        if site and site.id != self._replica.site_id and not site.is_retired:
            reason = f"producer {producer.id} belongs to site {site.name}; reconnect at {site.url}"
            raise PermanentError(ErrorCode.OTHER_SITE, f"{reason}, or open a new producer here")

    def _open_token_producer(self, principal: Principal) -> Producer:
        name = get_token_producer_name(principal.name)
        if named_producer := self._find_named_producer(principal, name):
            return self.record_heartbeat(principal, named_producer.id)
        return self.open_producer(principal, secrets.token_hex(8), OpenProducerRequest(name=name))

    def _save_declarations(
        self, principal: Principal, producer_id: str, declarations: dict[TableLog, Declaration], *rules: CleanupRule
    ) -> Producer:
        """Add `declarations` to the producer, and replace its clean-up rules for their tables with `rules`."""
        with self._tracker.lock:
            for log in declarations:
                log.check_available()
            producer = self._get_producer(principal, producer_id)
            added = {log.table.id: declaration for log, declaration in declarations.items()}
            producer = replace(producer, declarations=producer.declarations | added)
            unused_ids = {build_cleanup_id(producer_id, table_id) for table_id in added} - {rule.id for rule in rules}
            removed_rules = list(filter(None, map(self._tracker.cleanups.get, unused_ids)))
            self._tracker.save(producer, *rules, removed=removed_rules)
            return producer

    def _find_named_producer(self, principal: Principal, name: str | None) -> Producer | None:
        return None if name is None else self._tracker.find_by_name(Producer, principal.name, name)

    def _get_producer(self, principal: Principal, producer_id: str) -> Producer:
        producer = self._tracker.producers.get(producer_id)
        if producer is None or producer.owner != principal.name:
            raise PermanentError(ErrorCode.UNKNOWN_PRODUCER, f"there is no producer {producer_id:.40}")
        return producer

    def _save_producer(self, producer: Producer) -> Producer:
        self._tracker.record_heartbeat(producer.id)
        if producer != self._tracker.producers.get(producer.id):
            self._tracker.save(producer)
        return producer

    def _restore_lost_declarations(
        self, principal: Principal, producer: Producer, client_declarations: dict[str, DeclareTableRequest]
    ) -> Producer:
        """Restore the declarations that `producer` made after the backup from which the servlet was restored."""
        lost_declarations = {
            name: request
            for name, request in client_declarations.items()
            if request.log_epoch
            and (schema_entry := self._schema.find_by_name(name))
            and _is_from_another_epoch(request.log_epoch, schema_entry[0])
        }
        declarations = self._declaration_service.restore_declarations(principal, lost_declarations)
        return self._save_producer(replace(producer, declarations=declarations | producer.declarations))


def _build_producer(principal: Principal, seed: str, request: OpenProducerRequest) -> Producer:
    """Return a live producer with the options in `request` and no declarations."""
    return Producer(
        id=compute_instance_id(Producer, principal.name, seed),
        owner=principal.name,
        seed=seed,
        name=request.name,
        kind=request.kind,
        termination_interval=request.termination_interval,
        auto_timestamp=request.auto_timestamp,
        tuple_checking=request.tuple_checking,
        store=request.store,
    )


def _inherit_identity(producer: Producer, predecessor: Producer) -> Producer:
    """Return `producer` with everything that persists when the name of `predecessor` is opened again."""
    return replace(
        producer,
        id=predecessor.id,
        seed=predecessor.seed,
        declarations=predecessor.declarations,
        active_since=predecessor.active_since,
    )


def _describe_options(producer: Producer) -> dict[str, object]:
    """Return the options that a named producer keeps unless it is replaced, by their names in the HTTP API."""
    return {
        "kind": producer.kind,
        "auto_timestamp": producer.auto_timestamp,
        "tuple_checking": producer.tuple_checking,
        "store": producer.store,
    }


def _check_same_options(existing_producer: Producer, requested_producer: Producer) -> None:
    requested_options = _describe_options(requested_producer)
    for option_name, value in _describe_options(existing_producer).items():
        if value != requested_options[option_name]:
            reason = (
                f"producer {existing_producer.name} exists with {option_name}={value!r}; "
                "open it with the same options, or pass replace=True"
            )
            raise PermanentError(ErrorCode.NAME_CONFLICT, reason)


def _format_log_epoch(log: TableLog) -> str | None:
    """Return the ids of the log and of its current epoch, or None if the log is quarantined."""
    return None if log.quarantine_reason else f"{log.segments.id}/{log.segments.lineage.epochs[-1].id}"


def _is_from_another_epoch(log_epoch: str, log: TableLog) -> bool:
    """Return whether `log` has been restored or repaired since `_format_log_epoch` returned `log_epoch` for it."""
    return _format_log_epoch(log) not in (None, log_epoch) and log_epoch.startswith(f"{log.segments.id}/")
