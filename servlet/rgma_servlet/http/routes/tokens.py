"""Routes for tokens, and for the review of access after a restore."""

import logging
from typing import Any

from rgma.codec import wire
from rgma.serialization import to_dict
from rgma_servlet.api_types import ConfirmAccessRequest, CreateTokenRequest
from rgma_servlet.auth.login_codes import LoginCodeService
from rgma_servlet.auth.principal import ADMIN
from rgma_servlet.auth.restore_lock import RestoreLock, RestoreState
from rgma_servlet.auth.tokens import TokenService
from rgma_servlet.catalog import TokenRecord
from rgma_servlet.http.credentials import extract_token
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.monitoring.access_review import AccessReviewService

log = logging.getLogger(__name__)


def build_token_routes(token_service: TokenService, login_code_service: LoginCodeService) -> ApiBlueprint:
    blueprint = ApiBlueprint("tokens")
    route = blueprint.define_route

    @route("POST", "/tokens", CreateTokenRequest, role=ADMIN)
    def create_token(call: Call, request: CreateTokenRequest) -> object:
        """Issue a token. The response's `token` is the only copy."""
        token, record = token_service.create_token(request.name, request.groups, request.roles, request.expires_in)
        log.info("%s issued token %s to %s", call.principal.name, record.id, record.name)
        return _describe_token(record) | {"token": token}

    @route("GET", "/tokens", role=ADMIN, needs_current_catalog=True)
    def list_tokens(call: Call) -> object:
        """List the records of the issued tokens. The tokens themselves are not stored."""
        return {"tokens": list(map(_describe_token, token_service.list_records()))}

    @route("DELETE", "/tokens/<name>", role=ADMIN, needs_current_catalog=True)
    def revoke_tokens(call: Call, name: str) -> object:
        """Revoke all tokens of a name, or one token by its id. Their open streams are closed."""
        revoked = token_service.revoke_tokens(name)
        log.info("%s revoked the tokens %s", call.principal.name, ", ".join(record.id for record in revoked))
        return {"tokens": list(map(_describe_token, revoked))}

    @route("POST", "/sign-ins")
    def create_sign_in(call: Call) -> object:
        """Issue a single-use `code`, valid for 10 minutes.

        The link `/#code=CODE` signs a browser in with this token.
        """
        return {"code": login_code_service.issue_code(call.principal.name, extract_token(call.request))}

    @route("GET", "/keys")
    def get_public_keys(call: Call) -> object:
        """Get the JSON Web Key Set that verifies the grid's tokens."""
        return token_service.get_jwks()

    @route("GET", "/caller")
    def describe_principal(call: Call) -> object:
        """Get the token's name, groups and roles. Grants are matched against the name and the groups."""
        return {
            "name": call.principal.name,
            "groups": sorted(call.principal.groups),
            "roles": sorted(call.principal.roles),
        }

    return blueprint


def build_access_routes(restore_lock: RestoreLock, access_review_service: AccessReviewService) -> ApiBlueprint:
    blueprint = ApiBlueprint("access")
    route = blueprint.define_route

    @route("GET", "/access", role=ADMIN, needs_current_catalog=True)
    def review_access(call: Call) -> object:
        """List the valid tokens, grants and trusted remote sites, the external issuer and any unconfirmed restore."""
        review = access_review_service.review_access(call.principal)
        return {
            "tokens": list(map(_describe_token, review.valid_tokens)),
            "grants": review.grants,
            "sites": [
                {"name": site.name, "url": site.url, "token": site.token_id} for site in review.trusted_remote_sites
            ],
            "issuer": review.issuer_url,
            "is_registry": review.is_registry,
            "unconfirmed_restore": _describe_restore(restore_lock.get_state()),
        }

    @route("POST", "/access/confirm", ConfirmAccessRequest, role=ADMIN)
    def confirm_access(call: Call, request: ConfirmAccessRequest) -> object:
        """Accept the tokens and grants of a restored servlet.

        With `sites_only`, accept only tokens with the role `site`.
        """
        restore_lock.confirm(request.sites_only)
        log.info("%s confirmed access, with sites_only=%s", call.principal.name, request.sites_only)
        return {"unconfirmed_restore": _describe_restore(restore_lock.get_state())}

    return blueprint


def _describe_token(record: TokenRecord) -> dict[str, Any]:
    record_fields = to_dict(record)
    times = {name: record_fields[name] for name in ("created", "expires", "revoked")}
    fields = {name: record_fields[name] for name in ("id", "name", "groups", "roles")}
    return fields | {name: time and wire.from_micros(time) for name, time in times.items()}


def _describe_restore(state: RestoreState | None) -> dict[str, Any] | None:
    return {"backup_time": state.backup_time, "sites_confirmed": state.are_sites_confirmed} if state else None
