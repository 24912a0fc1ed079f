"""Merges the status reports of all sites."""

from typing import Any

from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.monitoring.status import StatusService


class GridStatusService:
    def __init__(self, peers: PeerClient, status_service: StatusService) -> None:
        self._peers = peers
        self._status_service = status_service

    def list_instances(self, principal: Principal) -> dict[str, Any]:
        """Return the body of /v1/instances. `missing` has the names of the sites that did not respond."""
        reports_by_site, failed_sites = self._peers.call_sites(
            principal,
            self._peers.active_sites,
            lambda link: link.send_request("status", method="GET"),
            lambda: self._status_service.build_report(principal),
        )
        reports = reports_by_site.values()
        return {
            "producers": [producer for report in reports for producer in report["producers"]],
            "consumers": [consumer for report in reports for consumer in report["consumers"]],
            "problems": [problem | {"site": report["name"]} for report in reports for problem in report["problems"]],
            "missing": sorted(map(self._peers.get_site_name, failed_sites)),
        }
