"""Grid membership: joining a registry, heartbeats, and listing and retiring sites."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import jwt

from rgma.credentials import TokenFile, find_bearer_token
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.runtime.threads import run_blocking
from rgma.serialization import to_dict
from rgma.transport.client import Transport
from rgma.transport.pool import ConnectionPool
from rgma.transport.tls import TlsConnector
from rgma_servlet.auth.tokens import TokenService
from rgma_servlet.catalog import Catalog, Replica
from rgma_servlet.catalog.entries import SITE, TOKEN, Entry, Heartbeat, PrimaryCatalog, Proposal
from rgma_servlet.catalog.postgres import PostgresCatalog
from rgma_servlet.catalog.remote import RemoteCatalog
from rgma_servlet.common.circuit_breaker import CircuitBreakers
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.file_replicator import FileReplicator
from rgma_servlet.common.settings import SELF, Settings
from rgma_servlet.model.sites import Site
from rgma_servlet.model.tables import build_unknown_name_error
from rgma_servlet.sessions.instances import LIVE
from rgma_servlet.sessions.tracker import SessionTracker

log = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 10.0
HEARTBEAT_TIMEOUT_SECONDS = 3 * _HEARTBEAT_INTERVAL_SECONDS
_JOIN_TIMEOUT_SECONDS = 10.0


def _get_registry_token(settings: Settings) -> str | TokenFile:
    configured_token = (
        TokenFile(settings.token_file) if settings.token_file else os.environ.get("RGMA_TOKEN", "").strip()
    )
    if token := configured_token or find_bearer_token():
        return token
    reason = "joining a registry requires a site token in RGMA_TOKEN: `rgma token create NAME --role site`"
    raise PermanentError(ErrorCode.BAD_SETTING, reason)


def open_replica(
    settings: Settings, local_catalog: Catalog, file_replicator: FileReplicator, clock: Clock, exit_stack: ExitStack
) -> Replica:
    """Open the catalog replica for the registry or database in `settings`.

    A servlet that has joined before starts from its local copy, even if the registry is unreachable. A cluster node
    cannot, because its local copy dates from the creation of the site.
    """
    primary_catalog: PrimaryCatalog = local_catalog
    tls_connector = TlsConnector(settings.ca_file)
    breakers = exit_stack.enter_context(closing(CircuitBreakers(tls_connector)))
    if settings.registry and settings.registry != (SELF,):
        remote_catalog = RemoteCatalog(settings.registry, _get_registry_token(settings), tls_connector, breakers)
        primary_catalog = exit_stack.enter_context(closing(remote_catalog))
    elif settings.database:
        primary_catalog = exit_stack.enter_context(closing(PostgresCatalog(settings.database, clock)))
    elif local_catalog.is_copy and settings.registry:
        local_catalog.join_grid(local_catalog.read_snapshot().grid_id, is_copy=False)
        local_catalog.skip_table_ids()
    elif local_catalog.is_copy:
        reason = (
            "this data directory follows a registry or a shared database; pass --registry or --database as before, "
            f"or, if the registry is permanently lost, --registry {SELF} to replace it"
        )
        raise PermanentError(ErrorCode.BAD_SETTING, reason)
    replica = Replica(local_catalog, primary_catalog, file_replicator, breakers)
    if settings.log or (replica.has_remote_primary and not local_catalog.is_copy):
        transport = Transport(None, None, ConnectionPool(TlsConnector(None)), _JOIN_TIMEOUT_SECONDS)
        run_blocking(transport.retry(lambda: _join_grid(replica)))
    return replica


async def _join_grid(replica: Replica) -> None:
    try:
        replica.refresh()
    except TemporaryError as error:
        if error.code == ErrorCode.REGISTRY_REFUSED:
            raise PermanentError(error.code, error.reason) from None
        raise


class Membership:
    def __init__(
        self, settings: Settings, replica: Replica, token_service: TokenService, tracker: SessionTracker, clock: Clock
    ) -> None:
        self._settings = settings
        self._replica = replica
        self._token_service = token_service
        self._tracker = tracker
        self._clock = clock
        self.is_registry = not isinstance(replica.primary, RemoteCatalog)
        self._url: str | None = None
        self._registered_site: Site | None = None
        self._register_lock = threading.Lock()
        self._next_heartbeat_time = 0.0

    def announce_url(self, url: str) -> None:
        """Register this site at `url`, unless `public_url` is set.

        If the registry is unreachable and the site is already in the catalog, the `site` job retries later.
        """
        self._url = self._settings.public_url or url
        try:
            self.register_site()
        except TemporaryError as error:
            if self._replica.has_remote_primary and self._replica.site_id not in self._replica.sites:
                raise
            log.warning("%s; continuing with the local copy of the catalog", error)

    def register_site(self) -> None:
        """Write this site's entry to the catalog.

        It is written once per start and per new token, so that two copies of a data directory do not keep overwriting
        each other's entry.
        """
        replica = self._replica
        with self._register_lock:
            if self._url is None or (site := self._create_local_site(self._url)) == self._registered_site:
                return
            replica.refresh()
            if self.is_registry and (local_tokens := replica.list_unshared_entries(TOKEN)):
                replica.commit(Proposal(local_tokens))
            self._update_site(
                site.id, lambda stored_site: replace(site, is_retired=bool(stored_site and stored_site.is_retired))
            )
            self._registered_site = site

    def poll_catalog(self) -> None:
        """Long-poll the registry for catalog updates, with a heartbeat if one is due. Runs as a job with no delay."""
        now, heartbeat = self._clock.monotonic(), None
        if now >= self._next_heartbeat_time or not self._replica.is_connected:
            heartbeat, self._next_heartbeat_time = self._create_heartbeat(), now + _HEARTBEAT_INTERVAL_SECONDS
        wait_seconds = self._next_heartbeat_time - now if self._replica.is_connected else 0
        self._replica.refresh(wait_seconds, heartbeat)

    async def wait_for_update(self, version: int, wait_seconds: float) -> None:
        """Wait for a catalog newer than `version`, for up to `wait_seconds` and until the next heartbeat is due."""
        await self._replica.wait_for_change(version, min(wait_seconds, _HEARTBEAT_INTERVAL_SECONDS))

    def get_primary_catalog(self) -> PrimaryCatalog:
        """Return the primary catalog. Raises `PermanentError` (`not_a_registry`) unless this servlet is a registry."""
        if not self.is_registry:
            raise PermanentError(
                ErrorCode.NOT_A_REGISTRY, f"{self._settings.name} is not a registry; use its registry's URL"
            )
        self.register_site()
        return self._replica.primary

    def list_sites(self) -> list[dict[str, Any]]:
        """Return the rows of `GET /v1/sites`. Remote states are "unknown" while the registry is unreachable."""
        try:
            heartbeats = self._replica.primary.get_heartbeats()
        except RGMAError:
            heartbeats = None
        return [
            self._describe_site(site, heartbeats)
            for site in sorted(self._replica.sites.values(), key=lambda listed_site: listed_site.name)
        ]

    def set_retired(self, name: str, retired: bool) -> None:
        """Retire or reinstate the site with this name or id. Queries and streams skip a retired site."""
        # Several sites can have had one name, so prefer a site whose state would change.
        sites = sorted(self._replica.sites.values(), key=lambda candidate: candidate.is_retired == retired)
        matches = (candidate for candidate in sites if candidate.id == name or candidate.name.lower() == name.lower())
        if (site := next(matches, None)) is None:
            raise build_unknown_name_error("site", name, (candidate.name for candidate in sites))
        if retired and site.id == self._replica.site_id:
            raise PermanentError(
                ErrorCode.BAD_REQUEST, f"{site.name} cannot retire itself; send the request to another site"
            )
        self._update_site(site.id, lambda stored_site: replace(stored_site or site, is_retired=retired))

    def _describe_site(self, site: Site, heartbeats: dict[str, tuple[float, int]] | None) -> dict[str, Any]:
        idle_seconds, producer_count = (heartbeats or {}).get(site.id, (None, None))
        if site.id == self._replica.site_id:
            idle_seconds, producer_count = 0.0, self._create_heartbeat().producers
        is_live = idle_seconds is not None and idle_seconds < HEARTBEAT_TIMEOUT_SECONDS
        state = "retired" if site.is_retired else "live" if is_live else "unknown" if heartbeats is None else "silent"
        fields = {"name": site.name, "id": site.id, "url": site.url, "registry": site.token_id is None}
        return fields | {"state": state, "silence": idle_seconds, "producers": producer_count}

    def get_heartbeats(self) -> dict[str, tuple[float, int]]:
        """Return, by site id, the seconds since its last heartbeat and its number of live producers."""
        heartbeats = self.get_primary_catalog().get_heartbeats()
        return heartbeats | {self._replica.site_id: (0.0, self._create_heartbeat().producers)}

    def _create_heartbeat(self) -> Heartbeat:
        live_count = sum(producer.state == LIVE for producer in list(self._tracker.producers.values()))
        return Heartbeat(self._replica.site_id, live_count)

    def _create_local_site(self, url: str) -> Site:
        token_id = None
        if not self.is_registry:
            token = _get_registry_token(self._settings)
            token_id = _parse_token_id(token if isinstance(token, str) else token.get_token())
        return Site(self._replica.site_id, self._settings.name, url, self._token_service.public_key, token_id)

    def _update_site(self, site_id: str, transform: Callable[[Site | None], Site]) -> None:
        """Replace a site's catalog entry with `transform(entry)`, retrying after a concurrent catalog change."""
        replica = self._replica
        while True:
            version, sites = replica.version, replica.sites
            site = transform(sites.get(site_id))
            other_sites = [
                other_site for other_site in sites.values() if other_site.id != site.id and not other_site.is_retired
            ]
            if not site.is_retired and any(other_site.name.lower() == site.name.lower() for other_site in other_sites):
                reason = f"the grid has another site called {site.name}; choose another --name, or retire that one"
                raise PermanentError(ErrorCode.NAME_CONFLICT, reason)
            if site == sites.get(site_id) or replica.commit(Proposal([Entry(SITE, site.id, to_dict(site))], version)):
                return


def _parse_token_id(token: str) -> str:
    try:
        return str(jwt.decode(token, options={"verify_signature": False}).get("jti"))
    except jwt.PyJWTError:
        raise PermanentError(
            ErrorCode.BAD_SETTING, "the registry token (RGMA_TOKEN or token_file) is not a valid JWT"
        ) from None
