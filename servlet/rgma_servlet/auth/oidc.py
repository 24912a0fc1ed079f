"""Verifies tokens from an external OpenID Connect issuer, with the subject and group claims of the WLCG profile."""

import json
import logging
import math
import threading
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import jwt
lazy import requests

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.auth.principal import Principal, VerifiedToken, build_unauthorized_error
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.model.names import is_valid_name
lazy from rgma_servlet.common import http_session

log = logging.getLogger(__name__)

# Local names cannot contain a colon, so an external subject cannot impersonate a local principal.
NAME_PREFIX = "oidc:"

_ALGORITHMS = ["RS256", "ES256"]
_CLOCK_LEEWAY_SECONDS = 60
_FETCH_TIMEOUT_SECONDS = 5.0
_MAX_DOCUMENT_BYTES = 1 << 20
_CHUNK_BYTES = 64 << 10
# An unknown key id triggers a fetch of the issuer's keys, at most once per interval.
_MIN_FETCH_INTERVAL_SECONDS = 10.0
_REFRESH_INTERVAL_SECONDS = 3600.0
# How long cached keys stay valid while the issuer is unreachable.
_KEY_LIFETIME_SECONDS = 2 * 86400.0


class OidcIssuer:
    """An OpenID Connect issuer. Keys are discovered only through the configured `url`, never a URL in a token."""

    def __init__(self, url: str, audiences: Sequence[str], clock: Clock) -> None:
        self.url = url
        self._audiences = list(audiences)
        self._clock = clock
        self._fetch_lock = threading.Lock()
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._last_fetch_time = self._last_attempt_time = -math.inf

    def verify_token(self, token: str) -> VerifiedToken:
        """Verify the signature, issuer and audience of `token`. The caller must check its expiry.

        Raises `PermanentError` (`unauthorized`) or `TemporaryError` (`issuer_unreachable`).
        """
        options: Any = {"require": ["iss", "aud", "exp", "sub"], "verify_exp": False, "verify_iat": False}
        try:
            key = self._get_key(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key,
                _ALGORITHMS,
                options,
                audience=self._audiences,
                issuer=self.url,
                leeway=_CLOCK_LEEWAY_SECONDS,
            )
        except jwt.InvalidAudienceError:
            raise build_unauthorized_error(
                f"the token is for another audience than {' or '.join(self._audiences)}"
            ) from None
        except jwt.MissingRequiredClaimError as error:
            raise build_unauthorized_error(f"the token lacks the claim {error.claim}") from None
        except jwt.ImmatureSignatureError:
            raise build_unauthorized_error("the token is not valid yet") from None
        except jwt.PyJWTError:
            raise build_unauthorized_error(f"{self.url} did not sign that token") from None
        groups, expires_at = claims.get("wlcg.groups", []), claims["exp"]
        is_well_formed = isinstance(groups, list) and type(expires_at) in (int, float) and 0 <= expires_at < 1e11
        if not is_well_formed or not all(is_valid_name(name) for name in (claims["sub"], *groups)):
            raise build_unauthorized_error("the token's sub, exp or wlcg.groups is malformed")
        return VerifiedToken(Principal(NAME_PREFIX + claims["sub"], frozenset(groups)), to_microseconds(expires_at))

    def refresh_keys(self) -> None:
        """Fetch the keys again if they are stale. Runs as a job, so that withdrawn keys stop being accepted."""
        if self._clock.monotonic() - self._last_fetch_time > _REFRESH_INTERVAL_SECONDS:
            with self._fetch_lock:
                self._fetch_keys()

    def _get_key(self, key_id: str | None) -> jwt.PyJWK:
        if not self._has_key(key_id):
            with self._fetch_lock:
                if self._clock.monotonic() - self._last_attempt_time > _MIN_FETCH_INTERVAL_SECONDS:
                    self._fetch_keys()
                elif self._last_attempt_time > self._last_fetch_time and not self._has_key(key_id):
                    raise self._build_unreachable_error()
        if not self._has_key(key_id):
            raise build_unauthorized_error(f"{self.url} does not list the key that signed that token")
        return self._keys[key_id]

    def _has_key(self, key_id: str | None) -> bool:
        return key_id in self._keys and self._clock.monotonic() - self._last_fetch_time < _KEY_LIFETIME_SECONDS

    def _fetch_keys(self) -> None:
        try:
            keys = _fetch_key_set(self.url).keys
        except (OSError, ValueError, LookupError, TypeError, AttributeError, jwt.PyJWTError) as error:
            self._last_attempt_time = self._clock.monotonic()
            log.warning("cannot get the keys of %s: %s", self.url, http_session.describe_request_error(error))
            raise self._build_unreachable_error() from None
        self._keys = {key.key_id: key for key in keys if key.public_key_use != "enc"}
        self._last_fetch_time = self._last_attempt_time = self._clock.monotonic()

    def _build_unreachable_error(self) -> TemporaryError:
        return TemporaryError(ErrorCode.ISSUER_UNREACHABLE, f"the servlet cannot get the keys of {self.url}")


def _fetch_key_set(issuer_url: str) -> jwt.PyJWKSet:
    with http_session.create_session() as session:
        discovery_document = _fetch_json(session, f"{issuer_url.rstrip('/')}/.well-known/openid-configuration")
        if missing_fields := [name for name in ("issuer", "jwks_uri") if name not in discovery_document]:
            raise ValueError(f"the discovery document lacks {' and '.join(missing_fields)}")
        if discovery_document["issuer"] != issuer_url:
            raise ValueError(f"the discovery document names another issuer: {discovery_document['issuer']!r}")
        if urlsplit(discovery_document["jwks_uri"]).scheme not in ("https", urlsplit(issuer_url).scheme):
            raise ValueError("jwks_uri does not use https")
        return jwt.PyJWKSet.from_dict(_fetch_json(session, discovery_document["jwks_uri"]))


def _fetch_json(session: requests.Session, url: str) -> Any:
    body = b""
    with session.get(url, timeout=_FETCH_TIMEOUT_SECONDS, stream=True, hooks={"response": _check_status}) as response:
        for chunk in response.iter_content(_CHUNK_BYTES):
            if len(body := body + chunk) > _MAX_DOCUMENT_BYTES:
                raise ValueError(f"{url} exceeds the limit of {_MAX_DOCUMENT_BYTES:,} bytes")
    return json.loads(body)


def _check_status(response: requests.Response, **_send_options: Any) -> None:
    """Reject errors, and redirects, which could downgrade https to http.

    This is a hook because requests reads the complete body of a redirect even with `allow_redirects=False`.
    """
    if response.status_code >= 300:
        response.close()
        raise ValueError(f"{response.url} returned HTTP status {response.status_code}")
