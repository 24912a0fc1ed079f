"""RPCs that fetch how complete the data of a site or of an archiver is."""

from collections.abc import Callable, Iterable
from functools import partial

from rgma.serialization import from_dict, to_dict
from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.peers import PeerClient, PeerConnection, PeerResponses
from rgma_servlet.grid.rpc_messages import ArchiverState, ArchiverStateRequest, SiteState, SiteStateRequest


def fetch_site_states(
    peers: PeerClient,
    principal: Principal,
    request: SiteStateRequest,
    sites: Iterable[str],
    get_local_state: Callable[[Principal, SiteStateRequest], SiteState] | None = None,
) -> PeerResponses[SiteState]:
    """Fetch the state of a table from each of `sites` concurrently.

    Pass `get_local_state` if `sites` may include the local site. Unreachable sites are returned as `failures`.
    """
    return peers.call_sites(
        principal,
        sites,
        lambda peer: from_dict(SiteState, peer.send_request("site", "state", content=to_dict(request))),
        partial(get_local_state, principal, request) if get_local_state else None,
    )


def fetch_archiver_state(
    peer: PeerConnection, request: ArchiverStateRequest, extra_timeout: float = 0
) -> ArchiverState:
    """Fetch the state of an archiver that runs at `peer`, which first catches it up. `extra_timeout` is in seconds."""
    response = peer.send_request("site", "archiver", content=to_dict(request), extra_timeout=extra_timeout)
    return from_dict(ArchiverState, response)
