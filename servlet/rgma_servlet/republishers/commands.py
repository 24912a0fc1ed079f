"""Commands that open, pause and drop archivers, roll-ups and watches. Each is a schema change."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.api_types import OpenArchiverRequest, OpenRollupRequest, OpenWatchRequest
from rgma_servlet.auth.principal import CREATOR, Principal
from rgma_servlet.common.clock import to_microseconds
from rgma_servlet.model.republishers import ARCHIVER, ROLLUP, WATCH, RepublisherDefinition
from rgma_servlet.model.tables import Table
from rgma_servlet.republishers.definitions import DefinitionBuilder
from rgma_servlet.republishers.runner import Runner
from rgma_servlet.republishers.supervisor import RepublisherSupervisor
from rgma_servlet.schema.manager import SchemaManager, TableEdit, reject_reserved_name
from rgma_servlet.sql.ddl_parser import check_name
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.store import layout
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS

log = logging.getLogger(__name__)

# The options that can change in place. Any other change recreates the republisher, which loses its data.
_MUTABLE_OPTIONS = {
    ARCHIVER: {"retention", "cleanup", "cleanup_interval", "interval"},
    ROLLUP: {"max_elements", "idle_flush", "history_retention", "store"},
    WATCH: set(),
}
# What 0.1.0 stored for a roll-up that was opened without `max_elements`. The same call must still open it.
_FORMER_DEFAULT_MAX_ELEMENTS = 200_000


def _find_differences(old: RepublisherDefinition, new: RepublisherDefinition) -> set[str]:
    options = {
        name for name in old.options.keys() | new.options.keys() if old.options.get(name) != new.options.get(name)
    }
    return options - {"condition", "scope", "functions", "whole_from"} | ({"query"} if old.sql != new.sql else set())


def _update_republisher(
    table: Table, republisher_id: int, update: Callable[[RepublisherDefinition], RepublisherDefinition]
) -> Table:
    updated = (
        update(definition) if definition.id == republisher_id else definition for definition in table.republishers
    )
    return replace(table, republishers=tuple(updated))


def _remove_republisher(table: Table, republisher_id: int) -> Table:
    remaining = (definition for definition in table.republishers if definition.id != republisher_id)
    return replace(table, republishers=tuple(remaining))


def _apply_mutable_options(table: Table, old: RepublisherDefinition, new: RepublisherDefinition) -> Table:
    options = new.options
    if old.type == ARCHIVER:  # Tuples that it has already removed stay missing, which the mediator must know.
        completeness_bounds = [
            old.options.get("whole_from", MIN_TIMESTAMP_MICROS),
            MAX_TIMESTAMP_MICROS if old.options["cleanup"] else MIN_TIMESTAMP_MICROS,
        ]
        if old.options["retention"]:
            completeness_bounds.append(new.created_at - to_microseconds(old.options["retention"]) + 1)
        options = options | {"whole_from": max(completeness_bounds)}
    if (retention := options.get("history_retention")) != old.options.get("history_retention"):
        table = replace(table, history_retention=retention)
    return _update_republisher(table, old.id, lambda definition: replace(definition, options=options))


def _build_conflict_error(definition: RepublisherDefinition, differences: set[str]) -> PermanentError:
    reason = f"{definition} exists with a different {min(differences)}"
    return PermanentError(ErrorCode.NAME_CONFLICT, f"{reason}; open it with the same definition, or pass replace=True")


def _check_droppable(definition: RepublisherDefinition) -> None:
    if definition.is_for_producers:
        reason = f"archiver {definition.name} has the only copy of producers' tuples; drop its table instead"
        raise PermanentError(ErrorCode.IN_USE, reason)


class RepublisherCommands:
    """Opens, pauses and drops republishers. Opening is idempotent for an identical definition.

    A different definition raises `PermanentError` (`name_conflict`) unless the request sets `replace`.
    """

    def __init__(
        self, schema: SchemaManager, definition_builder: DefinitionBuilder, supervisor: RepublisherSupervisor
    ) -> None:
        self._schema = schema
        self._definition_builder = definition_builder
        self._supervisor = supervisor

    def open_archiver(self, principal: Principal, name: str, request: OpenArchiverRequest) -> Runner:
        build_definition = partial(self._definition_builder.build_archiver, principal, name, request)
        build_edit = partial(self._build_add_archiver_edit, build_definition)
        return self._open_republisher(principal, build_definition(), request.replace, build_edit)

    def open_rollup(self, principal: Principal, name: str, request: OpenRollupRequest) -> Runner:
        """Open a roll-up. If the request names a store, also open an archiver of the same name that writes to it."""
        rollup, archiver = self._supervisor.find_by_name(ROLLUP, name), self._supervisor.find_by_name(ARCHIVER, name)
        archives_rollup = rollup and archiver and archiver.source is rollup.target
        if request.store is not None and archiver and not archives_rollup:
            reason = f"archiver {name} exists, and this roll-up's store needs that name"
            raise PermanentError(ErrorCode.NAME_CONFLICT, reason)
        is_store_archiver = archives_rollup and rollup and rollup.definition.options["store"]
        build_table = partial(self._definition_builder.build_rollup_table, principal, name, request)
        runner = self._open_with_table(principal, build_table, request.replace)
        if archiver and is_store_archiver and archiver.definition.options["store"] != request.store:
            self.drop_republisher(principal, ARCHIVER, name)
        if request.store is not None:
            archiver_request = OpenArchiverRequest(f"SELECT * FROM {quote_identifier(name)}", store=request.store)
            self.open_archiver(principal, name, archiver_request)
        return runner

    def open_watch(self, principal: Principal, name: str, request: OpenWatchRequest) -> Runner:
        build_table = partial(self._definition_builder.build_watch_table, principal, name, request)
        return self._open_with_table(principal, build_table, request.replace)

    def open_store(self, principal: Principal, table: Table, store: str) -> None:
        """Open the archivers that write producers' tuples of `table` to `store`. Creating them needs the admin role."""
        for table_kind in layout.get_table_kinds(table):
            if not table.has_producer_archiver(self._definition_builder.site, store, table_kind):
                build_definition = partial(
                    self._definition_builder.build_producer_archiver, principal, table.name, store, table_kind
                )
                existing = self._supervisor.find_by_name(ARCHIVER, (requested := build_definition()).name)
                if existing and _find_differences(existing.definition, requested):
                    reason = (
                        f"archiver {requested.name} exists, and store {store} needs that name for producers' tuples"
                    )
                    raise PermanentError(ErrorCode.NAME_CONFLICT, f"{reason}; a table's producers can use one store")
                build_edit = partial(self._build_add_archiver_edit, build_definition)
                self._open_republisher(principal, requested, False, build_edit)

    def set_paused(self, principal: Principal, republisher_type: str, name: str, is_paused: bool) -> Runner:
        runner = self._supervisor.get_authorized_runner(principal, republisher_type, name)
        update = partial(replace, is_paused=is_paused)
        self._edit_target_table(runner, lambda table: _update_republisher(table, runner.definition.id, update))
        with runner.lock:  # Waits for a step in progress to finish.
            return runner

    def drop_republisher(self, principal: Principal, republisher_type: str, name: str) -> None:
        """Drop a republisher, and the table of a roll-up or a watch. Does nothing if it does not exist."""
        if self._supervisor.find_by_name(republisher_type, name) is None:
            return
        runner = self._supervisor.get_authorized_runner(principal, republisher_type, name)
        _check_droppable(runner.definition)
        self._remove_runner(runner)
        log.info("%s dropped %s", principal.name, runner.definition)

    def drop_remote_republisher(self, principal: Principal, republisher_type: str, name: str) -> None:
        """Drop a republisher whose site is unreachable. That site removes its data at its next catalog refresh."""

        def build_edit() -> TableEdit:
            definition = self._schema.find_republisher(republisher_type, name)
            tables = (table_log.table for table_log in self._schema.list_logs())
            table = next((table for table in tables if definition in table.republishers), None)
            if definition is None or table is None:
                return TableEdit(None, None)
            if not principal.can_modify(*self._schema.get_republisher_owners(definition)):
                raise PermanentError(ErrorCode.UNKNOWN_FOLLOWER, f"there is no {republisher_type} {name}")
            _check_droppable(definition)
            if republisher_type == ARCHIVER:
                return TableEdit(table, _remove_republisher(table, definition.id))
            return self._schema.build_drop_edit(table)

        if self._schema.apply_change(build_edit):
            log.info("%s dropped %s %s", principal.name, republisher_type, name)

    def _remove_runner(self, runner: Runner) -> None:
        if runner.definition.type == ARCHIVER:
            self._edit_target_table(runner, lambda table: _remove_republisher(table, runner.definition.id))
        else:
            self._schema.apply_change(lambda: self._schema.build_drop_edit(runner.target.table))
        self._supervisor.remove_dropped_runners()

    def _edit_target_table(self, runner: Runner, update: Callable[[Table], Table]) -> None:
        def build_edit() -> TableEdit:
            runner.target.check_available()
            return TableEdit(runner.target.table, update(runner.target.table))

        self._schema.apply_change(build_edit)

    def _build_add_archiver_edit(self, build_definition: Callable[[], RepublisherDefinition]) -> TableEdit:
        definition = build_definition()
        source = self._schema.get_log(definition.source_id)
        assert source is not None
        return TableEdit(source.table, replace(source.table, republishers=(*source.table.republishers, definition)))

    def _open_with_table(self, principal: Principal, build_table: Callable[[], Table], should_replace: bool) -> Runner:
        (definition,) = build_table().republishers
        reject_reserved_name(definition.name)
        if should_replace:  # Check before the existing republisher is dropped.
            principal.require_role(CREATOR, "create tables")

        def build_add_edit() -> TableEdit:
            principal.require_role(CREATOR, "create tables")
            if self._schema.find_by_name(definition.name):
                raise PermanentError(ErrorCode.TABLE_EXISTS, f"a table or view {definition.name} exists already")
            return TableEdit(None, build_table())

        return self._open_republisher(principal, definition, should_replace, build_add_edit)

    def _open_republisher(
        self,
        principal: Principal,
        requested: RepublisherDefinition,
        should_replace: bool,
        build_add_edit: Callable[[], TableEdit],
    ) -> Runner:
        """Create, update or attach to the republisher `requested`.

        `build_add_edit` rebuilds the definition under the schema lock, which prevents a concurrent drop of its source.
        """
        republisher_type, name = requested.type, check_name(requested.name, requested.type)
        existing = self._supervisor.find_by_name(republisher_type, name)
        if existing and (differences := self._find_conflicts(principal, existing, requested, should_replace)):
            if not should_replace:
                raise _build_conflict_error(requested, differences)
            if differences <= _MUTABLE_OPTIONS[republisher_type]:
                self._edit_target_table(
                    existing, lambda table: _apply_mutable_options(table, existing.definition, requested)
                )
            elif existing.target.table.id == requested.source_id and republisher_type != ARCHIVER:
                raise PermanentError(ErrorCode.BAD_DEFINITION, f"{republisher_type} {name} cannot read its own table")
            elif (store := requested.options.get("store")) and "store" not in differences:
                reason = f"{republisher_type} {name} owns a table in store {store}, which no other definition can reuse"
                raise PermanentError(ErrorCode.NAME_CONFLICT, f"{reason}; choose another name, or drop both first")
            else:
                self.drop_republisher(principal, republisher_type, name)

        def build_edit_if_absent() -> TableEdit:
            if (current := self._supervisor.find_by_name(republisher_type, name)) is None:
                if self._schema.find_republisher(republisher_type, name):  # The retry is forwarded to that site.
                    raise TemporaryError(ErrorCode.BUSY, f"another site has just opened {republisher_type} {name}")
                return build_add_edit()
            # It existed before, or a concurrent call has just created it.
            if differences := self._find_conflicts(principal, current, requested, should_replace):
                raise _build_conflict_error(requested, differences)
            return TableEdit(None, None)

        if self._schema.apply_change(build_edit_if_absent):
            log.info("%s opened %s %s as %.2000r", principal.name, republisher_type, name, requested.sql)
            self._start_runner(self._supervisor.get_authorized_runner(principal, republisher_type, name))
        return self._supervisor.get_authorized_runner(principal, republisher_type, name)

    def _find_conflicts(
        self, principal: Principal, existing: Runner, requested: RepublisherDefinition, should_replace: bool
    ) -> set[str]:
        if not principal.can_modify(existing.definition.owner):
            raise PermanentError(ErrorCode.NAME_CONFLICT, f"{requested} belongs to another user")
        differences = _find_differences(existing.definition, requested)
        limits = {definition.options.get("max_elements") for definition in (existing.definition, requested)}
        if limits == {_FORMER_DEFAULT_MAX_ELEMENTS, None} and not should_replace:
            differences.remove("max_elements")
        return differences

    def _start_runner(self, runner: Runner) -> None:
        """Run the first step, so that stored tuples are copied before the client can delete them.

        After a temporary error the background job retries. After a permanent error the republisher is removed.
        """
        try:
            runner.process_input()
        except TemporaryError:
            return
        except PermanentError:
            self._remove_runner(runner)
            raise
