"""Authenticates bearer tokens."""

import threading

import jwt

from rgma.codec import wire
from rgma.errors import PermanentError, RGMAError
from rgma_servlet.auth.oidc import OidcIssuer
from rgma_servlet.auth.principal import SITE, VerifiedToken, build_unauthorized_error
from rgma_servlet.auth.restore_lock import RestoreLock
from rgma_servlet.auth.tokens import TokenService
from rgma_servlet.common.clock import Clock

_MAX_TOKEN_LENGTH = 16 << 10
# Signatures are verified again after this interval, in case the signing key has been withdrawn.
_SIGNATURE_CACHE_SECONDS = 600
_MAX_CACHED_TOKENS = 20_000


class Authenticator:
    """Verifies tokens from the grid or from the configured OpenID Connect issuer, and caches the signature checks."""

    def __init__(
        self, token_service: TokenService, issuer: OidcIssuer | None, restore_lock: RestoreLock, clock: Clock
    ) -> None:
        self._token_service = token_service
        self._issuer = issuer
        self._restore_lock = restore_lock
        self._clock = clock
        self._cache_lock = threading.Lock()  # Guards changes to _verified_tokens.
        # By token, oldest first: its claims, and the monotonic time at which its signature must be verified again.
        self._verified_tokens: dict[str, tuple[VerifiedToken, float]] = {}

    def find_valid_token(self, token: str) -> VerifiedToken | None:
        """Return the claims of `token` if it was verified recently and is still valid. It does not block."""
        entry = self._verified_tokens.get(token)
        if entry is None or self._clock.monotonic() >= entry[1]:
            return None
        try:
            self.check_validity(entry[0])
        except RGMAError:
            return None
        return entry[0]

    def authenticate(self, token: str) -> VerifiedToken:
        """Verify `token` and return its claims.

        Raises `PermanentError` (`unauthorized`) if it is malformed, untrusted, expired or revoked.
        """
        if len(token) > _MAX_TOKEN_LENGTH or not token.isascii():
            raise build_unauthorized_error("the token is malformed")
        if verified_token := self.find_valid_token(token):
            return verified_token
        verified_token = self._verify_token(token)
        with self._cache_lock:
            self._verified_tokens.pop(token, None)
            self._verified_tokens[token] = verified_token, self._clock.monotonic() + _SIGNATURE_CACHE_SECONDS
            if len(self._verified_tokens) > _MAX_CACHED_TOKENS:
                del self._verified_tokens[next(iter(self._verified_tokens))]
        self.check_validity(verified_token)
        return verified_token

    def check_validity(self, verified_token: VerifiedToken) -> None:
        """Raise if the token has expired or been revoked, or if a restore is unconfirmed.

        Streams call this before each frame.
        """
        if verified_token.expires_at is not None and self._clock.now() >= verified_token.expires_at:
            raise build_unauthorized_error(f"the token expired at {wire.from_micros(verified_token.expires_at):%F %T}Z")
        if verified_token.token_id and self._token_service.is_revoked(verified_token.token_id):
            raise build_unauthorized_error("the token has been revoked")
        site_id = verified_token.delegating_site_id
        if site_id and not self._token_service.is_site_trusted(site_id):
            raise build_unauthorized_error("the site has been retired, or the token with which it joined is revoked")
        if self._restore_lock.get_state() and verified_token.token_id != self._token_service.admin_token_id:
            self._restore_lock.check_confirmed(is_site=site_id is None and SITE in verified_token.principal.roles)

    def _verify_token(self, token: str) -> VerifiedToken:
        try:
            claimed_issuer = jwt.decode(token, options={"verify_signature": False}).get("iss")
        except jwt.PyJWTError:
            raise build_unauthorized_error("the token is malformed") from None
        try:
            return self._verify_signature(token, claimed_issuer)
        except PermanentError:
            # The grid's catalog may still supply a token issued after the backup.
            self._restore_lock.check_confirmed()
            raise

    def _verify_signature(self, token: str, claimed_issuer: object) -> VerifiedToken:
        if self._token_service.is_known_issuer(claimed_issuer):
            return self._token_service.verify_token(token)
        if self._issuer and claimed_issuer == self._issuer.url:
            return self._issuer.verify_token(token)
        raise build_unauthorized_error("the token comes from an issuer that this servlet does not trust")
