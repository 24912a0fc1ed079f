"""The authenticated identity of a request, and its roles."""

from dataclasses import dataclass

import msgspec

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

ADMIN, CREATOR, MONITOR, SITE = "admin", "creator", "monitor", "site"
ROLES = (ADMIN, CREATOR, MONITOR, SITE)


class Principal(msgspec.Struct, frozen=True, cache_hash=True):
    """An authenticated identity. Tokens with the same name, groups and roles yield equal principals.

    Objects are owned by `name`.
    """

    name: str
    groups: frozenset[str] = frozenset()
    roles: frozenset[str] = frozenset()

    @property
    def is_admin(self) -> bool:
        return ADMIN in self.roles

    def has_role(self, role: str) -> bool:
        return self.is_admin or role in self.roles

    def can_view(self, *owners: str | None) -> bool:
        """Return whether the principal may view an object owned by any of `owners`."""
        return self.name in owners or self.has_role(MONITOR)

    def can_modify(self, *owners: str | None) -> bool:
        """Return whether the principal may modify an object owned by any of `owners`."""
        return self.name in owners or self.is_admin

    def require_role(self, role: str, action: str) -> None:
        """Raise `PermanentError` (`forbidden`) unless the principal has `role`. `action` is used in the message."""
        if not self.has_role(role):
            reason = f"{self.name} may not {action}; this requires a token with the role {role}"
            raise PermanentError(ErrorCode.FORBIDDEN, reason)


@dataclass(frozen=True)
class VerifiedToken:
    """The claims of a token whose signature has been verified."""

    principal: Principal
    # Epoch microseconds, or None if the token never expires.
    expires_at: int | None
    # Set only for tokens issued by the grid, which can be revoked.
    token_id: str | None = None
    # Set if another servlet sends the request on behalf of the principal.
    delegating_site_id: str | None = None


def build_unauthorized_error(reason: str) -> PermanentError:
    return PermanentError(ErrorCode.UNAUTHORIZED, reason)
