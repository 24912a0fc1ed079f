"""Single-use login codes. A console URL carries a code instead of a token, so browser history holds no credential."""

import secrets
import threading
from typing import NamedTuple

from rgma_servlet.auth.principal import build_unauthorized_error
from rgma_servlet.common.clock import Clock

_CODE_LIFETIME_SECONDS = 600
_MAX_CODES_PER_PRINCIPAL = 16


class _PendingLogin(NamedTuple):
    principal_name: str
    token: str
    expires_at: float


class LoginCodeService:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._logins_by_code: dict[str, _PendingLogin] = {}

    def issue_code(self, principal_name: str, token: str) -> str:
        """Return a new code for `token`. At the per-principal limit, evict that principal's oldest code."""
        code, now = secrets.token_urlsafe(24), self._clock.monotonic()
        with self._lock:
            logins = {key: login for key, login in self._logins_by_code.items() if login.expires_at > now}
            principal_codes = [key for key, login in logins.items() if login.principal_name == principal_name]
            if len(principal_codes) >= _MAX_CODES_PER_PRINCIPAL:
                del logins[principal_codes[0]]
            logins[code] = _PendingLogin(principal_name, token, now + _CODE_LIFETIME_SECONDS)
            self._logins_by_code = logins
        return code

    def redeem_code(self, code: str) -> str:
        """Invalidate `code` and return its token.

        Raises `PermanentError` (`unauthorized`) if it is unknown or expired.
        """
        with self._lock:
            login = self._logins_by_code.pop(code, None)
        if login is None or login.expires_at <= self._clock.monotonic():
            reason = "this link has been used, or is over 10 minutes old; run `rgma console` for another"
            raise build_unauthorized_error(reason)
        return login.token
