"""Client for the registry's catalog, with failover between the registry's servlets."""

from collections.abc import Sequence
from typing import Any

from rgma.credentials import TokenFile
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.runtime.threads import run_blocking
from rgma.serialization import to_dict
from rgma.transport.client import Transport, build_path
from rgma.transport.pool import ConnectionPool
from rgma.transport.tls import TlsConnector
from rgma_servlet.catalog.entries import (
    COMMIT_TIMEOUT_SECONDS,
    REFRESH_TIMEOUT_SECONDS,
    Entry,
    Heartbeat,
    Proposal,
    StatementKey,
    Update,
)
from rgma_servlet.common.circuit_breaker import CircuitBreaker, CircuitBreakers

# Errors caused by this site. Some are temporary, but the registry is up and keeps changing in the meantime.
_LOCAL_ERROR_CODES = (ErrorCode.NO_TOKEN, ErrorCode.BAD_CERTIFICATE, ErrorCode.BAD_URL)
_TOKEN_ERROR_CODES = (ErrorCode.UNAUTHORIZED, ErrorCode.NO_TOKEN, ErrorCode.TOKEN_CHANGED)


class _RegistryClient(Transport):
    def __init__(self, url: str, token: str | TokenFile, connections: ConnectionPool, breaker: CircuitBreaker) -> None:
        super().__init__(url, token, connections, 0)
        self._breaker = breaker

    def send_request(self, action: str, content: dict[str, Any], timeout: float) -> Any:
        with self._breaker.guard_call(self._connection_pool.interrupt, content.get("wait", 0)):
            return run_blocking(self.call_once("POST", build_path("registry", action), content, timeout=timeout))


class RemoteCatalog:
    """A `PrimaryCatalog` at one of `urls`. Raises `TemporaryError` if none of them accepts a request."""

    def __init__(
        self, urls: Sequence[str], token: str | TokenFile, tls_connector: TlsConnector, breakers: CircuitBreakers
    ) -> None:
        self._registries = [
            _RegistryClient(url, token, ConnectionPool(tls_connector), breakers.get_breaker(url)) for url in urls
        ]
        self._preferred_index = 0

    def fetch_updates(self, version: int, wait: float = 0, heartbeat: Heartbeat | None = None) -> Update:
        timeout = wait + (REFRESH_TIMEOUT_SECONDS if version and not heartbeat else COMMIT_TIMEOUT_SECONDS)
        reply = self._send_with_failover("updates", timeout, version=version, wait=wait, report=heartbeat)
        grid_id, current_version, entries = reply["update"]
        return Update(grid_id, current_version, entries and list(map(Entry._make, entries)))

    def commit(self, proposal: Proposal) -> bool:
        return bool(self._send_with_failover("commit", COMMIT_TIMEOUT_SECONDS, **to_dict(proposal))["done"])

    def has_run(self, key: StatementKey) -> bool:
        return bool(self._send_with_failover("statements", REFRESH_TIMEOUT_SECONDS, key=key)["done"])

    def merge(self, replica_contents: Update) -> None:
        self._send_with_failover("merge", COMMIT_TIMEOUT_SECONDS, **to_dict(replica_contents))

    def get_heartbeats(self) -> dict[str, tuple[float, int]]:
        return dict(self._send_with_failover("heartbeats", REFRESH_TIMEOUT_SECONDS)["heard"])

    def stop_waiting(self) -> None:
        for registry in self._registries:
            registry.abort()

    def close(self) -> None:
        for registry in self._registries:
            registry.close()

    def _send_with_failover(self, action: str, timeout: float, **content: object) -> Any:
        failures: list[RGMAError] = []
        registry_count, start_index = len(self._registries), self._preferred_index
        for index in (position % registry_count for position in range(start_index, start_index + registry_count)):
            try:
                reply = self._registries[index].send_request(action, content, timeout)
            except RGMAError as error:
                if error.code == ErrorCode.KEY_CONFLICT:
                    raise
                failures.append(error)
            else:
                self._preferred_index = index
                return reply
        # Always temporary: the user's request is valid, and an operator can fix the servlet's token.
        token_errors = [error for error in failures if error.code in _TOKEN_ERROR_CODES]
        is_rejected = token_errors or all(isinstance(error, PermanentError) for error in failures)
        code = ErrorCode.REGISTRY_REFUSED if is_rejected else ErrorCode.NO_REGISTRY
        problem = "rejects this site" if is_rejected else "cannot be reached"
        if (cause := (token_errors or failures)[0]).code in _LOCAL_ERROR_CODES:
            problem = "request failed"
        raise TemporaryError(code, f"the registry {problem}: {cause}")
