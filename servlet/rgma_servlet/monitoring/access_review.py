"""The summary of who has access, which an administrator reviews, above all after a restore."""

from typing import Any, NamedTuple

from rgma_servlet.auth.principal import Principal
from rgma_servlet.auth.tokens import TokenService
from rgma_servlet.catalog import TokenRecord
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.clock import Clock
from rgma_servlet.grid.membership import Membership
from rgma_servlet.model.sites import Site
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.statements import show


class AccessReview(NamedTuple):
    valid_tokens: list[TokenRecord]
    grants: list[dict[str, Any]]
    trusted_remote_sites: list[Site]
    issuer_url: str | None
    is_registry: bool


class AccessReviewService:
    def __init__(
        self,
        token_service: TokenService,
        authorizer: Authorizer,
        replica: Replica,
        membership: Membership,
        issuer_url: str | None,
        clock: Clock,
    ) -> None:
        self._token_service = token_service
        self._authorizer = authorizer
        self._replica = replica
        self._membership = membership
        self._issuer_url = issuer_url
        self._clock = clock

    def review_access(self, principal: Principal) -> AccessReview:
        now = self._clock.now()
        tokens = [
            record
            for record in self._token_service.list_records()
            if record.revoked_at is None and (record.expires_at is None or record.expires_at > now)
        ]
        sites = [
            site
            for site in self._replica.sites.values()
            if site.id != self._replica.site_id and self._token_service.is_site_trusted(site.id)
        ]
        grants = show.list_grants(self._authorizer, principal).to_pylist()
        return AccessReview(tokens, grants, sites, self._issuer_url, self._membership.is_registry)
