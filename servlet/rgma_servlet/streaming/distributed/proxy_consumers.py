"""Garbage collection of proxy consumers, which read the local log for a parent consumer at another site.

The parent's site closes its proxies, but that request can be lost, and an orphaned proxy would pin the log for days.
"""

import random
from collections import defaultdict
from typing import NamedTuple

from rgma.serialization import to_dict
from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.peers import PeerClient, PeerConnection
from rgma_servlet.grid.rpc_messages import ActiveConsumersRequest
from rgma_servlet.model.names import MAX_NAME_LENGTH
from rgma_servlet.sessions.instances import Consumer
from rgma_servlet.sessions.tracker import SessionTracker

_SERVLET_PRINCIPAL = Principal("servlet")
# With more proxies than this, each run checks a random sample.
_MAX_PROXIES_PER_RUN = 1000


class ParentConsumer(NamedTuple):
    """The site and id of the consumer that a proxy reads for."""

    site: str
    id: str


def format_proxy_session_token(site: str, consumer: Consumer) -> str:
    """Return the session token for a proxy of `consumer`. It encodes the parent's site and id."""
    return f"{site}/{consumer.id}/{consumer.session_token}"[:MAX_NAME_LENGTH]


def parse_parent_consumer(proxy: Consumer) -> ParentConsumer:
    site, _, rest = proxy.session_token.partition("/")
    return ParentConsumer(site, rest.partition("/")[0])


class ProxyConsumerCollector:
    def __init__(self, peers: PeerClient, tracker: SessionTracker) -> None:
        self._peers = peers
        self._tracker = tracker

    def drop_orphans(self) -> None:
        """Drop the proxies that their parents no longer need.

        Those of an unreachable site remain until it is retired.
        """
        peers, tracker = self._peers, self._tracker
        proxies = [consumer for consumer in list(tracker.consumers.values()) if consumer.is_proxy]
        proxies = random.sample(proxies, min(len(proxies), _MAX_PROXIES_PER_RUN))
        proxies_with_parents = [(proxy, parse_parent_consumer(proxy)) for proxy in proxies]
        parent_ids_by_site: dict[str, list[str]] = defaultdict(list)
        for _, (site, consumer_id) in proxies_with_parents:
            parent_ids_by_site[site].append(consumer_id)

        def fetch_live_parent_ids(peer: PeerConnection) -> set[str]:
            request = ActiveConsumersRequest(peers.local_site_id, parent_ids_by_site[peer.site_id])
            return set(peer.send_request("site", "consumers", content=to_dict(request))["ids"])

        active_sites = set(filter(peers.is_active, parent_ids_by_site))
        live_ids_by_site = peers.call_sites(_SERVLET_PRINCIPAL, active_sites, fetch_live_parent_ids).results
        live_ids_by_site |= {site: set() for site in parent_ids_by_site.keys() - active_sites}
        if orphans := [
            proxy
            for proxy, (site, parent_id) in proxies_with_parents
            if site in live_ids_by_site and parent_id not in live_ids_by_site[site]
        ]:
            with tracker.lock:  # A proxy whose session token has changed now belongs to another parent.
                proxy_pairs = ((proxy, tracker.consumers.get(proxy.id)) for proxy in orphans)
                unchanged_proxies = [
                    current_proxy
                    for orphan, current_proxy in proxy_pairs
                    if current_proxy and current_proxy.session_token == orphan.session_token
                ]
                tracker.save(removed=unchanged_proxies)
