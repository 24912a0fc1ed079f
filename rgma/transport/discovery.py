"""Discovery of a site's active servlet through `/health`.

Requests go only to a servlet that has reported itself active. So the site id is known before anything is stored, no
token or large body reaches a standby, and an unresponsive servlet does not delay the checks of the others.
"""

import json
import os
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from rgma import errors, local
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.runtime.interface import Event
from rgma.transport.client import create_unexpected_response_error
from rgma.transport.pool import Address, ConnectionPool, check_url

SITE_HEADER = "Rgma-Site"
DIFFERENT_SITES_REASON = (
    "the URLs given are of different sites; several URLs are for one site's active servlet and its standbys"
)
# Error codes after which another servlet is tried, in priority order for the combined error.
FAILOVER_CODES = (ErrorCode.OTHER_SITE, ErrorCode.STANDBY, ErrorCode.STOPPING, ErrorCode.UNREACHABLE)

_HEALTH_TIMEOUT_SECONDS = 5.0
# How long to wait for one URL before also probing the next.
_PROBE_STAGGER_SECONDS = 0.25
_PROBE_INTERVAL_SECONDS = 1.0
_ABORT_CHECK_SECONDS = 0.25
_FINAL_PROBE_TIMEOUT_SECONDS = 0.5


def split_urls(value: str | Sequence[str]) -> list[str]:
    """Return the distinct URLs in a comma-separated string or a sequence. Raises `PermanentError` (`bad_url`)."""
    texts = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise PermanentError(ErrorCode.BAD_URL, "url must be a servlet's URL, or a list of one or more")
    urls = [url.strip() if "," in text else url for text in texts for url in text.split(",")]
    for url in urls:
        check_url(url)
    return list(dict.fromkeys(url.rstrip("/") for url in urls))


class NoActiveServletError(TemporaryError):
    """Every URL has just been probed, and none is active."""


class ActiveServletResolver:
    """Finds and caches the URL of the active servlet.

    Threads share it without a lock, because a fork could leave one held. A race costs at most one extra search.
    """

    def __init__(self, urls: list[str], connections: ConnectionPool) -> None:
        self.urls = urls
        self.has_responded = False
        self.runtime = connections.runtime
        self._connections = connections.create_child()
        self._data_directory = local.get_default_data_directory()
        self._active_url: str | None = None
        # The result of the latest search. Unlike `_active_url`, a failed request does not reset it.
        self._last_found_url: str | None = None
        self._next_index = 0
        # By process id: the event that the latest search sets when it ends.
        self._searches: dict[int, Event] = {}
        self._errors_by_url: dict[str, RGMAError] = {}
        # A dict, because its atomic setdefault lets only one thread set the site id.
        self._first_seen: dict[str, str] = {}

    @property
    def site(self) -> str:
        """The site id. Available after `get_active_url` has returned."""
        return self._first_seen["site"]

    async def get_active_url(self, caller_connections: ConnectionPool) -> str:
        """Return the cached active URL, or wait for a search, unless `caller_connections` is aborted.

        Concurrent callers share one search, which continues if they are cancelled. Raises `RGMAError` if no servlet is
        active.
        """
        if url := self._active_url:
            return url
        if (search := self._searches.get(os.getpid())) is None or search.is_set():
            search = self.runtime.create_event()
            self.runtime.spawn("rgma-discovery", partial(self._run_search, search))
            self._searches[os.getpid()] = search
        while not (caller_connections.is_aborted or await search.wait_for(_ABORT_CHECK_SECONDS)):
            pass
        if search.is_set() and (url := self._last_found_url):
            return url
        raise self._build_error()

    def report_failure(self, url: str, error: RGMAError) -> None:
        """Record `error` for `url`. If `url` is still the active URL, the next request probes again."""
        self._errors_by_url[url] = error
        if self._active_url == url:
            self._next_index, self._active_url = self.urls.index(url) + 1, None

    async def switch_if_replaced(self, unresponsive_url: str) -> bool:
        """Switch to another servlet if one has taken over from `unresponsive_url`. Return whether it did."""
        other_urls = [url for url in self.urls if url != unresponsive_url]
        successor_url = await self._find_active_url(other_urls, _HEALTH_TIMEOUT_SECONDS)
        # Two URLs may lead to the same servlet, which is merely slow.
        if not successor_url or await self._find_active_url([unresponsive_url], _FINAL_PROBE_TIMEOUT_SECONDS):
            return False
        self._active_url = successor_url
        return True

    def describe_errors(self) -> str:
        """Return the last error of each URL, as one message."""
        messages = ((url, str(error)) for url in self.urls if (error := self._errors_by_url.get(url)))
        return "; ".join(text if url in text else f"{url}: {text}" for url, text in messages)

    def close(self) -> None:
        """Abort the health probes that are in flight."""
        probe_connections, self._connections = self._connections, self._connections.create_child()
        probe_connections.abort()

    def _build_error(self) -> RGMAError:
        url_errors = list(self._errors_by_url.copy().values())
        codes = [error.code for error in url_errors]
        if len(url_errors) == len(self.urls) and all(isinstance(error, PermanentError) for error in url_errors):
            return PermanentError(codes[0], self.describe_errors())
        code = next((code for code in FAILOVER_CODES if code in codes), ErrorCode.UNREACHABLE)
        return NoActiveServletError(code, f"no servlet is active: {self.describe_errors()}")

    async def _run_search(self, search: Event) -> None:
        rotated_urls, url = self.urls[self._next_index :] + self.urls[: self._next_index], None
        try:
            if url := await self._find_active_url(rotated_urls, _HEALTH_TIMEOUT_SECONDS):
                self._active_url = url
        finally:
            self._last_found_url = url
            search.set()

    async def _find_active_url(self, urls: list[str], timeout: float) -> str | None:
        """Return the first of `urls` that reports itself active within `timeout` seconds, or None.

        While any URL has not responded, those that have are probed again.
        """
        connections, result_event = self._connections, self.runtime.create_event()
        probe_results: deque[tuple[str, str | RGMAError]] = deque()

        async def run_probe(url: str) -> None:
            try:
                probe_results.append((url, await self._fetch_site_id(connections, url)))
            except RGMAError as error:
                probe_results.append((url, error))
            result_event.set()

        probe_schedule = deque((0.0, url) for url in urls)
        pending_urls, deadline = set(urls), time.monotonic() + timeout
        while pending_urls and (now := time.monotonic()) < deadline and not connections.is_aborted:
            if probe_schedule and probe_schedule[0][0] <= now:
                self.runtime.spawn("rgma-health", partial(run_probe, probe_schedule.popleft()[1]))
            result_event.clear()
            if not probe_results:
                await result_event.wait_for(_PROBE_STAGGER_SECONDS)
            if not probe_results:
                continue
            url, probe_result = probe_results.popleft()
            if isinstance(probe_result, str) and self._first_seen.setdefault("site", probe_result) == probe_result:
                self._errors_by_url.pop(url, None)
                return url
            self._errors_by_url[url] = (
                TemporaryError(ErrorCode.OTHER_SITE, DIFFERENT_SITES_REASON)
                if isinstance(probe_result, str)
                else probe_result
            )
            pending_urls.discard(url)
            probe_schedule.append((time.monotonic() + _PROBE_INTERVAL_SECONDS, url))
        for url in pending_urls:
            self._errors_by_url[url] = TemporaryError(ErrorCode.UNREACHABLE, f"cannot reach {url}: timed out")
        return None

    async def _fetch_site_id(self, connections: ConnectionPool, url: str) -> str:
        """Return the site id at `url`, or raise if that servlet is not active.

        A servlet with a failing disk counts as active, because it can still answer queries.
        """
        local_servlet = local.find_running_servlet(self._data_directory)
        address = Address(url, local_servlet.certificate if local_servlet and local_servlet.url == url else None)
        headers = {"Accept": "application/json"}
        with await connections.send(address, "GET", "/health", None, headers, _HEALTH_TIMEOUT_SECONDS) as exchange:
            response = await exchange.read_head()
            status, site = response.status, response.headers.get(SITE_HEADER.lower().encode())
            body = await exchange.read_body()
        try:
            health = json.loads(body)
            reported_error = errors.from_wire(health["error"]) if "error" in health else None
            is_stopping = not reported_error and "stopping" in health["obstacles"]
        except ValueError, LookupError, TypeError:
            raise create_unexpected_response_error(url, status) from None
        if isinstance(reported_error, PermanentError):  # A servlet never rejects /health, so the URL's path is wrong.
            raise create_unexpected_response_error(url, status)
        self.has_responded = True
        if reported_error or is_stopping:
            raise reported_error or TemporaryError(ErrorCode.STOPPING, "the servlet is stopping")
        if not site:
            raise PermanentError(ErrorCode.BAD_URL, f"{url}/health returned no {SITE_HEADER} header")
        return site.decode("latin-1")
