"""The client side of log shipping: the remote logs that a republisher reads, and its position in each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from rgma.codec import arrow
from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma.runtime.threads import run_blocking
from rgma.serialization import to_dict
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.threads import run_in_background
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient, PeerConnection, PeerResponses, combine_site_errors
from rgma_servlet.grid.rpc_messages import LogShippingRequest, SiteStateRequest
from rgma_servlet.grid.site_states import fetch_site_states
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.store import layout
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.records import Cleanup

# Each long poll also reports the committed position, up to which the site may trim.
_LONG_POLL_SECONDS = 5.0
# The minimum time between two attempts to read the stores for pending sites.
_PENDING_RETRY_SECONDS = 2.0

# By site: its "position"; the epochs of its "log"; the "epochs" of all its tuples, including imported ones; and
# "whole_from", the timestamp from which no tuple is missing.
SitePositions = dict[str, dict[str, Any]]


class RemoteRemoval(NamedTuple):
    """A DELETE or a clean-up from a remote log."""

    cleanup: Cleanup
    time: int
    # It applies only to tuples of these epochs.
    epochs: list[int]

    @property
    def condition(self) -> str:
        return f"{layout.build_epoch_condition(self.epochs)} AND {layout.build_cleanup_condition(self.cleanup)}"


class RemoteBatch(NamedTuple):
    groups: list[pa.Table | RemoteRemoval]
    lost_count: int


class RemoteLogSources:
    """A republisher's remote sources. The runner's lock guards every method except `describe_*` and `stop`."""

    def __init__(self, reader: LogReader, peers: PeerClient, coverage: Coverage, clock: Clock) -> None:
        self._reader = reader
        self._peers = peers
        self._coverage = coverage
        self._clock = clock
        # The positions in the republisher's committed state, which the runner sets after each commit.
        self.committed_positions: SitePositions = {}
        # Copy-on-write. It runs ahead of the committed state, like the runner's local position.
        self.site_positions: SitePositions = {}
        # The sites that were unreachable at the start. Their logs are not read until their stores have been.
        self.pending_sites: list[str] = []
        self._next_pending_retry = 0.0
        self.failures: dict[str, TemporaryError] = {}
        self._lags: dict[str, dict[str, Any]] = {}
        # By site: a long poll that completes when there are new records, or when the site is reachable again.
        self._long_polls: dict[str, tuple[PeerConnection, Future[Any]]] = {}

    @property
    def local_site_name(self) -> str:
        return self._peers.get_site_name(self._peers.local_site_id)

    def list_sites(self) -> list[str]:
        """Return the sites with matching tuples, and the pending sites, some of which may only have an archiver."""
        return list(dict.fromkeys([*self._list_sources(), *filter(self._peers.is_active, self.pending_sites)]))

    def get_state(self) -> dict[str, Any]:
        """Return the fields that `load_state` reads from the republisher's committed state."""
        return {"sites": self.site_positions, "pending_sites": self.pending_sites}

    def list_epochs(self, active_only: bool = False) -> list[int]:
        """Return the epochs of all remote tuples, according to the committed state."""
        site_positions = (
            site_position
            for site, site_position in self.committed_positions.items()
            if self._peers.is_active(site) or not active_only
        )
        return [epoch for site_position in site_positions for epoch in site_position["epochs"]]

    def load_state(self, state: Mapping[str, Any], allow_partial: bool) -> None:
        """Restore the positions from `state`, or fetch a start position from every site for a new republisher.

        With `allow_partial`, unreachable sites become pending. Without it, they raise `TemporaryError`.
        """
        self.site_positions, self.pending_sites = state.get("sites", {}), state.get("pending_sites", [])
        if "sites" not in state:
            self.failures = {}
            self.pending_sites = list(self._fetch_start_positions(self.list_sites()))
            if not allow_partial:
                self.check_reachable()

    def defer_site(self, site: str, error: TemporaryError) -> None:
        self.failures = self.failures | {site: error}
        if site not in self.site_positions and site not in self.pending_sites:
            self.pending_sites = [*self.pending_sites, site]

    def list_covered_sites(self) -> set[str]:
        """Return every site that may have published to the source table, including the local and retired ones."""
        return set(self._coverage.get_by_site(self._reader.source.table))

    def list_unreachable_sites(self) -> set[str]:
        return self.failures.keys() & self._peers.active_sites

    def has_retired_site(self) -> bool:
        return not all(map(self._peers.is_active, self.list_covered_sites()))

    def list_unread_retired_sites(self) -> list[str]:
        """Return the retired sites that may have published matching tuples, and in whose logs it has no position."""
        known_sites = {*self._peers.active_sites, *self.site_positions, *self.pending_sites}
        coverage, region = self._coverage.get_by_site(self._reader.source.table), self._reader.region
        return [site for site in coverage.keys() - known_sites if coverage[site].overlaps_region(region)]

    def adopt_position(self, site: str, positions: list[dict[str, Any]]) -> None:
        """Adopt the furthest of other republishers' `positions`, which are values of their `site_positions`."""
        if positions:
            furthest = max(positions, key=lambda position: position["position"][2])
            epochs = sorted({epoch for position in positions for epoch in position["epochs"]})
            site_position = furthest | {"epochs": epochs, "whole_from": MAX_TIMESTAMP_MICROS}
            self.site_positions = self.site_positions | {site: site_position}

    def include_pending_sites(self, force: bool, load_stored_tuples: Callable[[list[str]], None]) -> None:
        """Call `load_stored_tuples` with the pending sites that are reachable again or retired.

        The callback must commit `get_state()`.
        """
        now = self._clock.monotonic()
        if not self.pending_sites or (now < self._next_pending_retry and not force):
            return
        saved_state, is_active = (self.site_positions, self.pending_sites), self._peers.is_active
        due_sites = [site for site in self.pending_sites if force or not is_active(site) or self._has_new_data(site)]
        failures = self._fetch_start_positions(list(filter(is_active, due_sites)))
        if not (included_sites := [site for site in due_sites if site not in failures]):
            return
        self._next_pending_retry = now + _PENDING_RETRY_SECONDS
        self.pending_sites = [site for site in self.pending_sites if site not in included_sites]
        try:
            load_stored_tuples(included_sites)
        except TemporaryError as error:
            if error.code != ErrorCode.SITE_UNREACHABLE:
                raise
            # Nothing has been committed, and the other sites' logs must still be read.
            self.site_positions, self.pending_sites = saved_state
            self.failures = self.failures | dict.fromkeys(included_sites, error)

    def fetch_batches(self, force: bool) -> Iterator[RemoteBatch]:
        """Yield the batches that the sites have now, advancing `site_positions` with each.

        Unless `force` is set, only the sites whose long poll has reported new records are read.
        """
        sites, end_records = self.list_sites(), dict[str, int]()
        self.failures = {site: error for site, error in self.failures.items() if site in sites}
        due_sites = [site for site in sites if site not in self.pending_sites and (force or self._has_new_data(site))]
        while due_sites:
            responses, errors = self._fetch_from_sites(due_sites)
            self.failures = {site: error for site, error in self.failures.items() if site not in responses} | errors
            due_sites = []
            for site, response in responses.items():
                previous_position = self.site_positions.get(site)
                complete_since = previous_position["whole_from"] if previous_position else MIN_TIMESTAMP_MICROS
                self._update_position(site, response, complete_since)
                if self.site_positions[site] != previous_position:
                    yield RemoteBatch([self._decode_group(site, group) for group in response["runs"]], response["lost"])
                if response["position"][2] < end_records.setdefault(site, response["end"]):
                    due_sites.append(site)
        for site in sites:
            if site not in self._long_polls or self._long_polls[site][1].done():
                peer = self._peers.connect_site(site, self._reader.owner)
                wait_seconds = _LONG_POLL_SECONDS if site in self._lags and site not in self.failures else 0
                request = self._build_request(site, from_log_start=True, wait_seconds=wait_seconds)
                self._long_polls[site] = peer, run_in_background(partial(self._send_request, request, peer))

    def check_reachable(self) -> None:
        if self.failures:
            raise combine_site_errors(list(self.failures.values()))

    def describe_sources(self) -> list[dict[str, Any]]:
        return self._peers.describe_sources(self.list_sites(), self._lags, self.failures)

    def describe_failures(self) -> str | None:
        """Return the errors of the unreachable sites as one message, or None if there are none."""
        failures = self.failures.copy()
        return "; ".join(str(error) for site, error in failures.items() if self._peers.is_active(site)) or None

    def stop(self) -> None:
        for peer, _ in list(self._long_polls.values()):
            peer.abort()

    def _list_sources(self) -> list[str]:
        reader = self._reader
        if self._peers.is_single_site or reader.definition.is_for_producers:
            return []
        return self._coverage.find_remote_sites(reader.source.table, reader.region)

    def _fetch_start_positions(self, sites: list[str]) -> dict[str, TemporaryError]:
        """Add to `site_positions` each log's position at the republisher's creation. Return the errors, by site."""
        responses, failures = self._fetch_from_sites(sites, from_log_start=False)
        request = SiteStateRequest(self._reader.definition.source, None)
        states = fetch_site_states(self._peers, self._reader.owner, request, responses)
        for site in states.results.keys() & self._list_sources():
            state = states.results[site]
            self._update_position(site, responses[site] | {"lost": 0}, state.complete_since, state.imported_epochs)
        failures |= states.failures
        self.failures = {site: error for site, error in self.failures.items() if site not in sites} | failures
        return failures

    def _has_new_data(self, site: str) -> bool:
        """Return whether `site` should be read. Only its long poll waits for it, so it cannot block other sites."""
        if site not in self._long_polls or not (long_poll := self._long_polls[site][1]).done():
            return False
        if isinstance(error := long_poll.exception(), TemporaryError):
            self.failures[site] = error
            return False
        site_position = self.site_positions.get(site)
        is_state_unknown = site in self.failures or site not in self._lags
        return (
            bool(error)
            or is_state_unknown
            or site_position is None
            or long_poll.result()["end"] != site_position["position"][2]
        )

    def _fetch_from_sites(self, sites: list[str], from_log_start: bool = True) -> PeerResponses[dict[str, Any]]:
        return self._peers.call_sites(
            self._reader.owner,
            sites,
            lambda peer: self._send_request(self._build_request(peer.site_id, from_log_start, None), peer),
        )

    def _build_request(self, site: str, from_log_start: bool, wait_seconds: float | None) -> LogShippingRequest:
        site_position, committed_position = self.site_positions.get(site), self.committed_positions.get(site)
        committed_record = committed_position["position"][2] if committed_position else 0
        return LogShippingRequest(
            self._reader.definition.id,
            site_position and site_position["position"],
            from_log_start,
            committed_record,
            wait_seconds,
        )

    @staticmethod
    def _send_request(request: LogShippingRequest, peer: PeerConnection) -> Any:
        return run_blocking(peer.send_long_poll("site", "feed", content=to_dict(request), wait=request.wait or 0))

    def _update_position(
        self, site: str, response: dict[str, Any], complete_since: int, imported_epochs: Sequence[int] = ()
    ) -> None:
        epochs = sorted({*response["epochs"], *imported_epochs, *self.site_positions.get(site, {}).get("epochs", ())})
        complete_since = MAX_TIMESTAMP_MICROS if response["lost"] or response["is_ruled"] else complete_since
        site_position = {
            "position": response["position"],
            "epochs": epochs,
            "log": response["epochs"],
            "whole_from": complete_since,
        }
        self.site_positions = self.site_positions | {site: site_position}
        self._lags[site] = {"lag": response["lag"], "lag_records": response["end"] - response["position"][2]}

    def _decode_group(self, site: str, group: dict[str, Any]) -> pa.Table | RemoteRemoval:
        if "tuples" in group:
            return arrow.from_ipc(group["tuples"])
        return RemoteRemoval(Cleanup(*group["removal"]), group["time"], self.site_positions[site]["epochs"])
