"""Builds the services that issue and verify tokens."""

from pathlib import Path
from typing import NamedTuple

from rgma_servlet.auth.authenticator import Authenticator
from rgma_servlet.auth.login_codes import LoginCodeService
from rgma_servlet.auth.oidc import OidcIssuer
from rgma_servlet.auth.restore_lock import RestoreLock
from rgma_servlet.auth.tokens import TokenService
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.build_context import BuildContext, JobSpec


class AuthServices(NamedTuple):
    token_service: TokenService
    restore_lock: RestoreLock
    authenticator: Authenticator
    login_code_service: LoginCodeService
    jobs: list[JobSpec]


def build_auth_services(context: BuildContext, data_path: Path, replica: Replica) -> AuthServices:
    settings, clock = context.settings, context.clock
    token_service = TokenService(data_path, replica, context.file_replicator, clock)
    issuer = OidcIssuer(settings.issuer, settings.audience, clock) if settings.issuer else None
    restore_lock = RestoreLock(data_path, replica, context.file_replicator)
    authenticator = Authenticator(token_service, issuer, restore_lock, clock)
    jobs = [JobSpec("issuer-keys", 60, issuer.refresh_keys)] if issuer else []
    return AuthServices(token_service, restore_lock, authenticator, LoginCodeService(clock), jobs)
