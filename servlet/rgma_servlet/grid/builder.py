"""Builds the services through which a servlet knows and calls the other sites."""

from typing import NamedTuple

from rgma.transport.tls import TlsConnector
from rgma_servlet.auth.tokens import TokenService
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.build_context import BuildContext, JobSpec
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.membership import Membership
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.grid.site_monitor import SiteMonitor
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.tracker import SessionTracker


class GridServices(NamedTuple):
    membership: Membership
    peers: PeerClient
    coverage: Coverage
    site_monitor: SiteMonitor
    jobs: list[JobSpec]


def build_grid_services(
    context: BuildContext, replica: Replica, tracker: SessionTracker, schema: SchemaManager, token_service: TokenService
) -> GridServices:
    settings, clock = context.settings, context.clock
    membership = Membership(settings, replica, token_service, tracker, clock)
    peers = PeerClient(settings.name, replica, token_service, TlsConnector(settings.ca_file), clock)
    context.exit_stack.callback(peers.close)
    coverage = Coverage(replica, schema)
    schema.run_for_each_log(coverage.cover_legacy_tuples)
    site_monitor = SiteMonitor(membership, peers, clock)
    jobs = [JobSpec("site", 5, membership.register_site), JobSpec("site-states", 5, site_monitor.refresh_sites)]
    if replica.has_remote_primary:
        jobs.append(JobSpec("catalog", 0, membership.poll_catalog))
    return GridServices(membership, peers, coverage, site_monitor, jobs)
