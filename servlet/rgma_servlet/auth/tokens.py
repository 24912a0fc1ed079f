"""Tokens issued by the grid: JWTs that any site signs with Ed25519 and other sites verify with its public key."""

import secrets
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from jwt.algorithms import OKPAlgorithm

from rgma import files, local
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.serialization import to_dict
from rgma_servlet.auth.principal import ADMIN, Principal, VerifiedToken, build_unauthorized_error
from rgma_servlet.catalog import Replica, TokenRecord
from rgma_servlet.catalog.entries import TOKEN, Entry, Proposal
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.common.file_replicator import FileReplicator

KEY_FILE = "signing.key"
_ALGORITHM, _AUDIENCE = "EdDSA", "rgma"
_ISSUER_PREFIX = "rgma:"
# Long enough to tolerate clock skew between sites.
_DELEGATION_LIFETIME_SECONDS = 3600


class TokenService:
    """Issues, verifies and revokes tokens. The catalog stores a record of each token, never the token itself."""

    def __init__(self, data_directory: Path, replica: Replica, file_replicator: FileReplicator, clock: Clock) -> None:
        self._file_replicator = file_replicator
        self._replica = replica
        self._clock = clock
        self.issuer = _ISSUER_PREFIX + replica.site_id
        private_key = _load_or_create_signing_key(data_directory / KEY_FILE)
        self._signing_key = jwt.Key.load(private_key, _ALGORITHM)
        file_replicator.replicate(data_directory / KEY_FILE)
        self.public_key: dict[str, Any] = OKPAlgorithm.to_jwk(private_key.public_key(), as_dict=True)
        self.admin_token_id = self._ensure_admin_token(data_directory / local.TOKEN_FILE)
        file_replicator.replicate(data_directory / local.TOKEN_FILE)

    def create_token(
        self, name: str, groups: Collection[str], roles: Collection[str], lifetime_seconds: float | None
    ) -> tuple[str, TokenRecord]:
        """Sign a token, commit its record to the catalog and return both. A lifetime of None means no expiry."""
        token, record = self._sign_token(name, groups, roles, lifetime_seconds)
        self._replica.commit(Proposal([_build_entry(record)]))
        return token, record

    def create_delegation_token(self, principal: Principal, site_id: str) -> str:
        """Return a token with which this servlet acts on behalf of `principal`. It is valid only at `site_id`."""
        claims = {
            "iss": self.issuer,
            "aud": _ISSUER_PREFIX + site_id,
            "sub": principal.name,
            "act": {"sub": self.issuer},
            "groups": sorted(principal.groups),
            "roles": sorted(principal.roles),
            "exp": self._clock.now() // 1_000_000 + _DELEGATION_LIFETIME_SECONDS,
        }
        return jwt.encode(claims, self._signing_key, _ALGORITHM, {"kid": self.issuer})

    def _sign_token(
        self, name: str, groups: Collection[str], roles: Collection[str], lifetime_seconds: float | None
    ) -> tuple[str, TokenRecord]:
        now = self._clock.now() // 1_000_000
        claims: dict[str, Any] = {"iss": self.issuer, "aud": _AUDIENCE, "sub": name, "jti": secrets.token_hex(8)}
        claims |= {"iat": now, "groups": sorted(set(groups)), "roles": sorted(set(roles))}
        if lifetime_seconds is not None:
            claims["exp"] = now + max(round(lifetime_seconds), 1)
        expires_at = None if lifetime_seconds is None else to_microseconds(claims["exp"])
        site_id = self._replica.site_id
        record = TokenRecord(
            claims["jti"], site_id, name, claims["groups"], claims["roles"], to_microseconds(now), expires_at
        )
        return jwt.encode(claims, self._signing_key, _ALGORITHM, {"kid": self.issuer}), record

    def list_records(self) -> list[TokenRecord]:
        return sorted(self._replica.tokens.values(), key=lambda record: (record.name, record.created_at))

    def revoke_tokens(self, name_or_id: str) -> list[TokenRecord]:
        """Revoke the token with this id, or all tokens with this name, and return their records.

        Raises `PermanentError` if no token matches, or if only the servlet's admin token does.
        """
        matching_records = [record for record in self.list_records() if name_or_id in (record.id, record.name)]
        if not matching_records:
            raise PermanentError(ErrorCode.UNKNOWN_TOKEN, "no token has that name or id; see `rgma token list`")
        # In a cluster, a deleted token file would be restored from its replica.
        is_replicated = self._file_replicator.has_replicas
        revocable_records = [
            record
            for record in matching_records
            if record.expires_at is not None or (is_replicated and record.id == name_or_id)
        ]
        if not revocable_records:
            remedy = "revoke it by its id" if is_replicated else f"remove {local.TOKEN_FILE}"
            reason = f"to replace the servlet's admin token, {remedy} and restart the servlet"
            raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        revoked_records = list(map(self._mark_revoked, revocable_records))
        self._replica.commit(Proposal(list(map(_build_entry, revoked_records))))
        return revoked_records

    def is_revoked(self, token_id: str) -> bool:
        return (record := self._replica.tokens.get(token_id)) is not None and record.revoked_at is not None

    def is_site_trusted(self, site_id: str) -> bool:
        """Return whether the site is registered, is not retired, and joined with a token that is not revoked."""
        site = self._replica.sites.get(site_id)
        return site is not None and not site.is_retired and not (site.token_id and self.is_revoked(site.token_id))

    def is_known_issuer(self, issuer: object) -> bool:
        return issuer == self.issuer or str(issuer).removeprefix(_ISSUER_PREFIX) in self._replica.sites

    def verify_token(self, token: str) -> VerifiedToken:
        """Verify the signature of `token`. The caller must check expiry and revocation on each use."""
        options: Any = {"require": ["sub"], "verify_exp": False, "verify_iat": False}
        try:
            site_id = str(jwt.decode(token, options={"verify_signature": False})["iss"]).removeprefix(_ISSUER_PREFIX)
            key = jwt.PyJWK(self._get_public_keys_by_site()[site_id], _ALGORITHM)
            claims = jwt.decode(token, key, [_ALGORITHM], options, audience=[_AUDIENCE, self.issuer])
        except jwt.PyJWTError, KeyError:
            reason = "this servlet did not sign that token, and no other site of its grid did"
            raise build_unauthorized_error(reason) from None
        if claims["aud"] == self.issuer:
            principal = Principal(claims["sub"], frozenset(claims["groups"]), frozenset(claims["roles"]))
            return VerifiedToken(principal, to_microseconds(claims["exp"]), delegating_site_id=site_id)
        # A token issued after the backup that this servlet was restored from has no record, so it could not be revoked.
        if (record := self._replica.tokens.get(claims.get("jti", ""))) is None or record.issuer != site_id:
            raise build_unauthorized_error("this servlet has no record of that token")
        principal = Principal(record.name, frozenset(record.groups), frozenset(record.roles))
        return VerifiedToken(principal, record.expires_at, record.id)

    def get_jwks(self) -> dict[str, Any]:
        """Return the public keys of all sites as a JSON Web Key Set."""
        keys = self._get_public_keys_by_site().items()
        return {
            "keys": [key | {"kid": _ISSUER_PREFIX + site_id, "alg": _ALGORITHM, "use": "sig"} for site_id, key in keys]
        }

    def _get_public_keys_by_site(self) -> dict[str, dict[str, Any]]:
        keys_by_site = {site_id: site.key for site_id, site in self._replica.sites.items()}
        return keys_by_site | {self._replica.site_id: self.public_key}

    def _mark_revoked(self, record: TokenRecord) -> TokenRecord:
        return replace(record, revoked_at=record.revoked_at or self._clock.now())

    def _ensure_admin_token(self, path: Path) -> str:
        """Return the id of the admin token in `path`, creating one if it is missing or invalid.

        It is the only token that never expires. A new one revokes its predecessors. Only a registry replicates its
        admin token's record to other sites.
        """
        try:
            token_id = self.verify_token(path.read_text(errors="replace").strip()).token_id
            if token_id and not self.is_revoked(token_id):
                return token_id
        except FileNotFoundError, PermanentError:
            pass
        previous_records = [
            record
            for record in self.list_records()
            if record.expires_at is None and record.issuer == self._replica.site_id
        ]
        token, record = self._sign_token(ADMIN, (), [ADMIN], None)
        for changed_record in (*map(self._mark_revoked, previous_records), record):
            self._replica.store_unshared_entry(_build_entry(changed_record))
        files.write_atomically(path, f"{token}\n".encode())
        return record.id


def _build_entry(record: TokenRecord) -> Entry:
    return Entry(TOKEN, record.id, to_dict(record))


def _load_or_create_signing_key(path: Path) -> Ed25519PrivateKey:
    if not path.exists():
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        files.write_atomically(path, pem)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except ValueError, TypeError:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        reason = f"{path} is not an Ed25519 key; restore it, or remove it, which invalidates every token"
        raise PermanentError(ErrorCode.BAD_SETTING, reason)
    return key
