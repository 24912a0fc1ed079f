"""Tracks which sites have stopped sending heartbeats, so that /health never waits for the registry."""

from rgma_servlet.common.clock import Clock
from rgma_servlet.grid.membership import HEARTBEAT_TIMEOUT_SECONDS, Membership
from rgma_servlet.grid.peers import PeerClient


class SiteMonitor:
    def __init__(self, membership: Membership, peers: PeerClient, clock: Clock) -> None:
        self._membership = membership
        self._peers = peers
        self._clock = clock
        # By site id, on the monotonic clock. Replaced as a whole, so readers need no lock.
        self._last_heartbeats: dict[str, float] = {}

    def refresh_sites(self) -> None:
        """Fetch the sites' states from the registry. While it is unreachable, the previous states are retained."""
        now, last_heartbeats = self._clock.monotonic(), {}
        for site in [] if self._peers.is_single_site else self._membership.list_sites():
            site_id = site["id"]
            if site["state"] == "silent" and site["silence"] is not None:
                last_heartbeats[site_id] = now - site["silence"]
            elif site["state"] == "silent" or (site["state"] == "unknown" and site_id in self._last_heartbeats):
                # A registry that has just restarted has no heartbeats yet, so the timeout starts now.
                last_heartbeats[site_id] = self._last_heartbeats.get(site_id, now)
        self._last_heartbeats = last_heartbeats

    def get_silent_sites(self) -> dict[str, float]:
        """Return the seconds since the last heartbeat of each silent site that is not retired, by site name."""
        now = self._clock.monotonic()
        return {
            self._peers.get_site_name(site_id): now - last_heartbeat
            for site_id, last_heartbeat in self._last_heartbeats.items()
            if now - last_heartbeat >= HEARTBEAT_TIMEOUT_SECONDS and self._peers.is_active(site_id)
        }
