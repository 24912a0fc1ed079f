"""Forwards a request about a republisher to its owner site, the one site that runs it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlglot import exp

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.model.republishers import RepublisherDefinition
from rgma_servlet.republishers.supervisor import RepublisherSupervisor
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sql.parsing import parse_select

# Equal to the client library's timeout for an archiver's first copy of history.
_TIMEOUT_SECONDS = 3600.0


class RequestForwarder:
    def __init__(self, schema: SchemaManager, supervisor: RepublisherSupervisor, peers: PeerClient) -> None:
        self._schema = schema
        self._supervisor = supervisor
        self._peers = peers

    def find_remote_owner_site(self, republisher_type: str, name: str, sql: str | None = None) -> str | None:
        """Return the remote site that runs the republisher or would run it, or None if that is the local site.

        A republisher that reads the table of a roll-up or a watch runs at the same site as that roll-up or watch.
        """
        if self._peers.is_single_site:
            return None
        definition = self._schema.find_republisher(republisher_type, name)
        if definition is None and sql:
            definition = self._find_source_republisher(sql)
        return definition.site if definition and definition.site != self._peers.local_site_id else None

    def forward_request(
        self, principal: Principal, site: str, method: str, path_segments: list[str], content: object
    ) -> Any:
        """Send the request to `site` as `principal`. Raises `PermanentError` (`retired`) if the site is retired."""
        if not self._peers.is_active(site):
            site_name = self._peers.get_site_name(site)
            reason = f"{path_segments[1]} belongs to site {site_name}, which is retired; it can only be dropped"
            raise PermanentError(ErrorCode.RETIRED, reason)
        return self._peers.connect_site(site, principal).send_request(
            *path_segments, content=content, extra_timeout=_TIMEOUT_SECONDS, method=method
        )

    def forward_drop(
        self, principal: Principal, site: str, path_segments: list[str], drop_locally: Callable[[], None]
    ) -> None:
        """Forward a drop to `site`, or call `drop_locally` if the site is unreachable or retired.

        The fallback exists because a republisher at an unavailable site prevents the trimming of the other sites' logs.
        """
        try:
            self.forward_request(principal, site, "DELETE", path_segments, None)
        except (TemporaryError, PermanentError) as error:
            if error.code not in (ErrorCode.SITE_UNREACHABLE, ErrorCode.RETIRED):
                raise
            drop_locally()

    def list_statuses(
        self, principal: Principal, republisher_type: str, collection_name: str, local_only: bool
    ) -> list[dict[str, Any]]:
        """Return the status of each republisher that `principal` may see, as its owner site reports it."""
        runners = self._supervisor.list_visible(principal)
        statuses = [runner.get_status() for runner in runners if runner.definition.type == republisher_type]
        if local_only:
            return statuses
        remote_definitions = [
            definition
            for definition in self._schema.list_republishers()
            if definition.type == republisher_type
            and definition.site != self._peers.local_site_id
            and principal.can_view(*self._schema.get_republisher_owners(definition))
        ]
        sites = filter(self._peers.is_active, {definition.site for definition in remote_definitions})
        responses, errors = self._peers.call_sites(
            principal, sites, lambda peer: peer.send_request(collection_name, method="GET")[collection_name]
        )
        statuses += [status for site_statuses in responses.values() for status in site_statuses]
        return statuses + [
            self._describe_unavailable(definition, errors.get(definition.site))
            for definition in remote_definitions
            if definition.site not in responses
        ]

    def _describe_unavailable(self, definition: RepublisherDefinition, error: TemporaryError | None) -> dict[str, Any]:
        unknown_fields = dict.fromkeys(("lag", "lag_records", "lost_records"))
        state: dict[str, Any] = {
            "state": "unreachable" if error else "retired",
            "last_error": error and str(error),
            "sources": [],
        }
        return definition.to_wire(self._peers.get_site_name(definition.site)) | unknown_fields | state

    def _find_source_republisher(self, sql: str) -> RepublisherDefinition | None:
        with suppress(PermanentError):  # The request's validation reports this error later.
            source = parse_select(sql, None).find(exp.Table)
            schema_entry = source and self._schema.find_by_name(source.name)
            return schema_entry[0].table.generator if schema_entry else None
        return None
