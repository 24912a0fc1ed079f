"""Token sources, and redaction of secrets in text."""

import math
import os
import re
import time
from pathlib import Path

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError

# Matches a complete or truncated JWT, and the credentials in a URL.
_SECRET_PATTERN = re.compile(r"eyJ[\w-]{8,}(?:\.[\w-]*){0,2}|(?<=://)[^\s/:@]*:[^\s/]*(?=@)")
_MAX_FILE_BYTES = 64 << 10
# A file modified this recently may be partly written.
_WRITE_GRACE_SECONDS = 2.0
# Streams retry indefinitely, so a file that stays unavailable must eventually be a permanent error.
_MAX_UNAVAILABLE_SECONDS = 120.0


def redact_secrets(text: str) -> str:
    return _SECRET_PATTERN.sub("[hidden]", text)


def is_printable_ascii(token: str) -> bool:
    return token.isascii() and token.isprintable()


def find_bearer_token() -> str | TokenFile | None:
    """Return the token in BEARER_TOKEN, else the file in BEARER_TOKEN_FILE, as in WLCG token discovery."""
    if (token := os.environ.get("BEARER_TOKEN", "").strip()) and is_printable_ascii(token):
        return token
    return TokenFile(path) if (path := os.environ.get("BEARER_TOKEN_FILE")) else None


class TokenFile:
    """A token file that another process rotates. It is read for every request, which takes microseconds."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._last_token: str | None = None
        self._unavailable_since = math.inf

    def get_token(self) -> str:
        """Return the token in the file; or the last one read, while the file is being replaced."""
        try:
            self._last_token, _ = self._read_file()
        except RGMAError:
            if self._last_token is None:
                raise
        return self._last_token

    def classify_rejection(self, rejection: RGMAError, rejected_token: str) -> RGMAError:
        """Return the servlet's `rejection` of a token, or a temporary error if a rotation may have caused it."""
        try:
            token, modified_time = self._read_file()
        except RGMAError as read_error:
            return read_error
        if token != rejected_token:
            return TemporaryError(ErrorCode.TOKEN_CHANGED, f"{rejection.reason}, and the token file has changed")
        if abs(time.time() - modified_time) < _WRITE_GRACE_SECONDS:
            return TemporaryError(ErrorCode.NO_TOKEN, f"{rejection.reason}; the token file may be partially written")
        return rejection

    def _read_file(self) -> tuple[str, float]:
        try:
            with open(self._path, "rb", buffering=0) as file:
                token = file.read(_MAX_FILE_BYTES).decode("utf-8-sig", "replace").strip()
                modified_time = os.fstat(file.fileno()).st_mtime
        except OSError as error:
            raise self._build_read_error(str(error.strerror)) from None
        if not token or not is_printable_ascii(token):
            raise self._build_read_error(
                "it contains characters other than printable ASCII" if token else "it is empty"
            )
        self._unavailable_since = math.inf
        return token, modified_time

    def _build_read_error(self, cause: str) -> RGMAError:
        self._unavailable_since = min(self._unavailable_since, now := time.monotonic())
        error_class = TemporaryError if now - self._unavailable_since < _MAX_UNAVAILABLE_SECONDS else PermanentError
        return error_class(ErrorCode.NO_TOKEN, redact_secrets(f"cannot get a token from {self._path}: {cause}"))
