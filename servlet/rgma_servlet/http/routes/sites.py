"""Routes for the sites of a grid."""

import logging

from rgma_servlet.api_types import RetireSiteRequest
from rgma_servlet.auth.principal import ADMIN, MONITOR
from rgma_servlet.grid.membership import Membership
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.http.workers import Pool

log = logging.getLogger(__name__)


def build_routes(membership: Membership) -> ApiBlueprint:
    blueprint = ApiBlueprint("sites")
    route = blueprint.define_route

    @route("GET", "/sites", role=MONITOR, needs_current_catalog=True, pool=Pool.QUERIES)
    def list_sites(call: Call) -> object:
        """List the grid's servlets, with the last heartbeat that the registry received from each."""
        return {"sites": membership.list_sites()}

    @route("PATCH", "/sites/<site>", RetireSiteRequest, role=ADMIN, needs_current_catalog=True)
    def retire_site(call: Call, request: RetireSiteRequest, site: str) -> None:
        """Retire a site, so that queries and streams no longer need it, or reinstate it."""
        membership.set_retired(site, request.retired)
        log.warning("%s %s site %r", call.principal.name, "retired" if request.retired else "reinstated", site)

    return blueprint
