"""Query warnings about producers whose kind does not store tuples for the query's type."""

from collections import defaultdict
from contextlib import suppress

from rgma.errors import RGMAError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.model.republishers import ARCHIVER
from rgma_servlet.model.tables import Table
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer, get_owner_principal
from rgma_servlet.sessions.instances import PRODUCER_KINDS, Instance, Producer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.sql.conditions import TextConstraints, may_overlap
from rgma_servlet.wal.table_log import TableLog

_MAX_NAMED_PRODUCERS = 10


class ProducerWarnings:
    def __init__(self, tracker: SessionTracker, authorizer: Authorizer) -> None:
        self._authorizer = authorizer
        # By table id and query type: the producers that store nothing for it. Modified under the tracker's lock.
        self._non_storing_producers: defaultdict[tuple[int, str], dict[str, Producer]] = defaultdict(dict)
        for producer in tracker.producers.values():
            self._update_index(None, producer)
        tracker.add_listener(self._update_index)

    def get_warnings(
        self, principal: Principal, authorized_table: AuthorizedTable, query_type: str, constraints: TextConstraints
    ) -> list[str]:
        """Return warnings about producers whose tuples might match `constraints`, but are not stored for `query_type`.

        Producers that `principal` may not see get one anonymous warning. It does not depend on the query, which could
        otherwise be used to probe their predicates.
        """
        if self._is_archived(authorized_table.log.table, query_type):
            return []
        log, missing_description = authorized_table.log, f"no {query_type} tuples of {authorized_table.table.name}"
        non_storing_producers = list(self._non_storing_producers[log.table.id, query_type].values())
        visible_producers = [
            producer for producer in non_storing_producers if principal.can_view(producer.owner, log.table.owner)
        ]
        matching_producers = [producer for producer in visible_producers if self._may_match(producer, log, constraints)]
        warnings = [
            f"producer {producer.name or producer.id} is of kind {producer.kind}, and keeps {missing_description}"
            for producer in matching_producers[:_MAX_NAMED_PRODUCERS]
        ]
        if (unnamed_count := len(matching_producers) - _MAX_NAMED_PRODUCERS) > 0:
            warnings.append(f"{unnamed_count:,} more producers keep {missing_description}")
        if len(visible_producers) < len(non_storing_producers):
            warnings.append(f"some producers of other users keep {missing_description}")
        return warnings

    def _is_archived(self, table: Table, query_type: str) -> bool:
        """Return whether an archiver at any site stores every new tuple of `table`."""
        for republisher in table.republishers:
            options = republisher.options
            if republisher.type == ARCHIVER and (options["kind"], options["query"]) == (query_type, "continuous"):
                with suppress(RGMAError):
                    owner = get_owner_principal(republisher)
                    rule = self._authorizer.authorize_select(owner, republisher.source).table.row_rule
                    if not (republisher.is_for_producers or options["condition"] or republisher.is_paused or rule):
                        return True
        return False

    def _may_match(self, producer: Producer, log: TableLog, constraints: TextConstraints) -> bool:
        predicate = producer.declarations[log.table.id].predicate
        if not (constraints and predicate and producer.tuple_checking):
            return True
        text_columns = {column.name.lower() for column in log.table.columns if column.kind == "text"}
        condition = self._authorizer.get_rule_condition(log, predicate)
        return condition is None or may_overlap(condition.text_constraints, constraints, text_columns)

    def _update_index(self, old_instance: Instance | None, new_instance: Instance | None) -> None:
        if isinstance(old_instance, Producer):
            for key in _get_index_keys(old_instance):
                del self._non_storing_producers[key][old_instance.id]
        if isinstance(new_instance, Producer):
            for key in _get_index_keys(new_instance):
                self._non_storing_producers[key][new_instance.id] = new_instance


def _get_index_keys(producer: Producer) -> list[tuple[int, str]]:
    """Return each (table id, query type) for which `producer` stores no tuples."""
    kind = PRODUCER_KINDS[producer.kind]
    query_types = [name for name, is_stored in (("history", kind.history), ("latest", kind.latest)) if not is_stored]
    return [(table_id, query_type) for table_id in producer.declarations for query_type in query_types]
